"""Large matmuls with their operands laid out as cuBLAS's fast kernels read them.

Those load rows in 16-byte pieces, so an odd length (a vocabulary of 50,257, or 197 tokens) is
padded with zeros. They also need the batch axes first, and XLA would move those of a stored operand
in every product.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.config import Target
from hvp._compiler.ir.graph import Equation, Graph
from hvp._compiler.ir.interpreter import Value, bind
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.loss.substitution import EachEquation

_ALIGNMENT = 8  # entries of float16

Axes = tuple[int, ...]


class _Operand(NamedTuple):
    array: jax.Array
    batch: Axes
    contracted: Axes

    @property
    def free(self) -> Axes:
        return tuple(i for i in range(self.array.ndim) if i not in (*self.batch, *self.contracted))

    def size(self, axes: Axes) -> int:
        return math.prod(self.array.shape[axis] for axis in axes)


def align_matmuls(graph: Graph, context: Context) -> Graph:
    return EachEquation(["dot_general"], _aligned, context).edit(graph)


def _aligned(
    equation: Equation, operands: list[Value], target: Target
) -> tuple[jax.Array, str] | None:
    out = equation.outvars[0].aval
    contracted, batch = equation.params["dimension_numbers"]
    left, right = map(_Operand, (x.array for x in operands), batch, contracted)
    is_batched = left.size(left.batch) > 1
    least = target.tuned.batched_matmul if is_batched else target.tuned.plain_matmul
    sides = left.size(left.free), right.size(right.free), left.size(left.contracted)
    is_large = out.size * sides[2] >= least.multiplications and min(sides) >= least.side
    if not is_large or not jnp.issubdtype(out.dtype, jnp.floating):
        return None

    pair = [_batch_first(x) if is_batched else x for x in (left, right)]
    is_moved = pair[0] is not left or pair[1] is not right
    spare, lengths = [[0] * x.array.ndim for x in pair], set()
    for side, axis in _odd_sides(pair) if is_batched else _rows(pair):
        length = pair[side].array.shape[axis]
        if length >= least.padded and length % _ALIGNMENT:
            lengths.add(length)
            spare[side][axis] = -length % least.multiple
            if axis in pair[side].contracted:
                partner = pair[1 - side].contracted[pair[side].contracted.index(axis)]
                spare[1 - side][partner] = spare[side][axis]
    if not lengths and not is_moved:
        return None

    arrays, *numbers = zip(*pair, strict=True)
    (result,) = bind(equation, [*map(_padded, arrays, spare)], dimension_numbers=(*numbers[::-1],))
    if not lengths:
        return result, "matmul operands kept in cuBLAS's layout"
    description = f"matmul rows of {' and '.join(map(str, sorted(lengths)))} aligned"
    return lax.slice(result, (0,) * out.ndim, out.shape), description


def _batch_first(operand: _Operand) -> _Operand:
    """As a stack of matrices. The last axis stays last if it can, which makes the copy cheap."""
    batch, free, contracted = operand.batch, operand.free, operand.contracted
    ends_free = max(free, default=-1) > max(contracted, default=-1)
    order = (*batch, *contracted, *free) if ends_free else (*batch, *free, *contracted)
    if order == tuple(range(len(order))):
        return operand
    moved = (tuple(map(order.index, axes)) for axes in (batch, contracted))
    return _Operand(lax.transpose(operand.array, order), *moved)


def _rows(pair: list[_Operand]) -> set[tuple[int, int]]:
    """The rows of both operands and of the result, as (operand, axis)."""
    ends = {(side, x.array.ndim - 1) for side, x in enumerate(pair)}
    rows = ends | {(1, axis) for axis in pair[1].free[-1:]}
    return {(side, axis) for side, axis in rows if axis not in pair[side].batch}


def _odd_sides(pair: list[_Operand]) -> set[tuple[int, int]]:
    """The longest axis of each odd side. Every side is a row in one of the derivatives."""
    sides = (0, pair[0].free), (1, pair[1].free), (0, pair[0].contracted)
    return {
        (side, max(axes, key=pair[side].array.shape.__getitem__))
        for side, axes in sides
        if axes and pair[side].size(axes) % _ALIGNMENT
    }


def _padded(array: jax.Array, spare: list[int]) -> jax.Array:
    if not any(spare):
        return array
    return lax.pad(array, np.zeros((), array.dtype), [(0, extra, 0) for extra in spare])
