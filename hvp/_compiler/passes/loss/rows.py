"""Following some rows of a result back through the equations that compute it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hvp._compiler.ir.graph import Atom, Equation, Operand
from hvp._compiler.ir.interpreter import bind
from hvp._compiler.ir.patterns import IDENTITIES
from hvp._compiler.ir.primitives import ELEMENTWISE, REDUCTIONS


class Rows(NamedTuple):
    """Where a block of rows lies in an array. Its axis is cut into (outer, `length`, `inner`)."""

    axis: int
    length: int
    inner: int = 1
    offset: int = 0  # of the first block

    def around(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """The array's shape as (before, rows, after)."""
        after = self.inner * math.prod(shape[self.axis + 1 :])
        return math.prod(shape) // (self.length * after), self.length, after

    def resized(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        extent = shape[self.axis] // self.length * size
        return (*shape[: self.axis], extent, *shape[self.axis + 1 :])

    def apart(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        """A block's shape with the rows on an axis of their own, which is `axis + 1`."""
        outer = shape[self.axis] // (self.length * self.inner)
        return (*shape[: self.axis], outer, size, self.inner, *shape[self.axis + 1 :])

    def taken(self, array: jax.Array, first: Operand, size: int) -> jax.Array:
        apart = array.reshape(self.apart(array.shape, self.length))
        block = lax.dynamic_slice_in_dim(apart, first + self.offset, size, self.axis + 1)
        return block.reshape(self.resized(array.shape, size))


def rows_read(equation: Equation, rows: Rows) -> list[Rows | None] | None:
    """The rows of each operand, or None for all of it. None if the equation cannot be cut so."""
    name, params, operands = equation.primitive.name, equation.params, equation.invars
    shape, axis = equation.outvars[0].aval.shape, rows.axis

    def along(*axes: int | None) -> list[Rows | None]:
        pairs = zip(operands, axes, strict=True)
        return [
            None if i is None or x.aval.shape[i] != shape[axis] else rows._replace(axis=i)
            for x, i in pairs
        ]

    if name in ELEMENTWISE or name in IDENTITIES - {"sharding_constraint", "reshard"}:
        return along(*(axis if x.aval.ndim else None for x in operands))
    if name == "iota":
        return []
    if name == "transpose":
        return along(params["permutation"][axis])
    if name == "broadcast_in_dim":
        places = list(params["broadcast_dimensions"])
        return along(places.index(axis) if axis in places else None)
    if name in REDUCTIONS or name in ("argmax", "argmin"):
        return along(_without(operands[0], params["axes"])[axis])
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        found = _reshaped(rows, shape, operands[0].aval.shape)
        return None if found is None else [found]
    if name == "slice":
        extent = operands[0].aval.shape[axis]
        if extent == shape[axis]:
            return [rows]
        is_plain = rows.length == shape[axis] and (params["strides"] or {axis: 1})[axis] == 1
        return (
            [Rows(axis, extent, 1, rows.offset + params["start_indices"][axis])]
            if is_plain
            else None
        )
    if name == "dot_general":
        contracted, batch = params["dimension_numbers"]
        left, right = (_without(x, (*contracted[i], *batch[i])) for i, x in enumerate(operands))
        sources = [
            *zip(*batch, strict=True),
            *((i, None) for i in left),
            *((None, i) for i in right),
        ]
        return along(*sources[axis])
    if name == "gather":
        numbers = params["dimension_numbers"]
        if axis in numbers.offset_dims:
            return None
        index_axis = _without(equation.outvars[0], numbers.offset_dims).index(axis)
        pairs = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
        return along(dict(pairs).get(index_axis), index_axis)
    return None


def evaluate_rows(
    equation: Equation, rows: Rows, operands: list[Operand], first: Operand, size: int
) -> jax.Array:
    """A block of the result, from the blocks that `rows_read` names."""
    name, params, out = equation.primitive.name, equation.params, equation.outvars[0].aval
    shape = rows.resized(out.shape, size)
    changes: dict[str, Any] = {}
    if name == "iota" and params["dimension"] == rows.axis:
        positions = jnp.arange(out.shape[rows.axis], dtype=out.dtype)
        return lax.broadcast_in_dim(
            rows._replace(axis=0).taken(positions, first, size), shape, [rows.axis]
        )
    if name in ("reshape", "squeeze"):
        return lax.reshape(operands[0], shape)
    if name in ("iota", "broadcast_in_dim"):
        changes = {"shape": shape}
    elif name == "slice":
        for key, edge in (("start_indices", 0), ("limit_indices", shape[rows.axis])):
            changes[key] = (*params[key][: rows.axis], edge, *params[key][rows.axis + 1 :])
    return bind(equation, operands, **changes)[0]


def summed_axes(equation: Equation) -> tuple[int, ...]:
    """The axes of the first operand over whose blocks the result is a sum of `block_term`s."""
    if equation.primitive.name == "gather":
        indexed = equation.params["dimension_numbers"].start_index_map
        return tuple(axis for axis in indexed if equation.params["slice_sizes"][axis] == 1)
    return tuple(equation.params["axes"]) if equation.primitive.name == "reduce_sum" else ()


def block_term(
    equation: Equation, rows: Rows, operands: list[Operand], first: Operand, size: int
) -> jax.Array:
    if equation.primitive.name == "reduce_sum":
        return bind(equation, operands)[0]
    block, indices = operands
    whole, numbers = equation.invars[0].aval.shape, equation.params["dimension_numbers"]
    limits = jnp.iinfo(equation.invars[1].aval.dtype)
    # Any integer type then fits int32, and what was out of bounds still is.
    indices = jnp.clip(indices, max(limits.min, -1), min(limits.max, max(whole))).astype(jnp.int32)
    column = numbers.start_index_map.index(rows.axis)
    nearest = jnp.clip(indices[..., column], 0, whole[rows.axis] - 1)
    outer, within = jnp.divmod(nearest, rows.length * rows.inner)
    within = within - jnp.asarray(first, within.dtype) * rows.inner
    is_here = (within >= 0) & (within < size * rows.inner)
    # An index beyond the array lies as far beyond the nearest block, so the gather's mode decides.
    index = outer * (size * rows.inner) + within + (indices[..., column] - nearest)
    indices = indices.at[..., column].set(jnp.where(is_here, index, 0))
    (found,) = bind(equation, [block, indices], unique_indices=False, indices_are_sorted=False)
    places = _without(equation.outvars[0], numbers.offset_dims)
    is_here = lax.broadcast_in_dim(is_here, found.shape, places)
    return lax.select(is_here, found, jnp.zeros_like(found))


def _without(atom: Atom, axes: Any) -> list[int]:
    return [axis for axis in range(atom.aval.ndim) if axis not in axes]


def _reshaped(rows: Rows, shape: tuple[int, ...], other: tuple[int, ...]) -> Rows | None:
    stride = rows.around(shape)[2]
    for axis, extent in enumerate(other):
        inner, left = divmod(stride, math.prod(other[axis + 1 :]))
        if inner and not left and extent % (inner * rows.length) == 0:
            return rows._replace(axis=axis, inner=inner)
    return None
