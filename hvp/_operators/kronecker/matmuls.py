"""Dense layers, convolutions, embeddings and biases, each as a matrix product y = a·W.

A *row* is one application of W: an example, a token of one, or a position in its image.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hvp._compiler.ir.graph import Equation
from hvp._operators.kronecker.views import View

Arrange = Callable[[jax.Array], jax.Array]


class Matmul(NamedTuple):
    kind: str
    view: View  # of shape (groups, inputs, outputs)
    rows: tuple[int, ...]
    inputs: Arrange  # from the other operand to (groups, *rows, inputs)
    outputs: Arrange  # from an array like the result to (groups, *rows, outputs)


def dense(equation: Equation, side: int, view: View, part: tuple[int, int, int] | None) -> Matmul:
    """`part` is an axis, a start and a stop, for a view that was joined with others."""
    contracted, batched = equation.params["dimension_numbers"]
    own, other = (equation.invars[i].aval.shape for i in (side, 1 - side))
    pairs = sorted(zip(contracted[side], contracted[1 - side], strict=True))
    own_summed, other_summed = [a for a, _ in pairs], [b for _, b in pairs]
    own_free = _others(len(own), own_summed, batched[side])
    other_free = _others(len(other), other_summed, batched[1 - side])
    groups = list(range(len(batched[side])))
    first = len(groups) + (len(own_free) if side == 0 else 0)
    rows = list(range(first, first + len(other_free)))
    columns = _others(len(equation.outvars[0].aval.shape), groups, rows)

    def cut(array: jax.Array, own_axes: Sequence[int], axes: Sequence[int]) -> jax.Array:
        if part is None or part[0] not in own_axes:
            return array
        return lax.slice_in_dim(array, part[1], part[2], axis=axes[own_axes.index(part[0])])

    def inputs(x: jax.Array) -> jax.Array:
        x = cut(x, [*batched[side], *own_summed], [*batched[1 - side], *other_summed])
        return _arranged(x, batched[1 - side], other_free, other_summed)

    def outputs(y: jax.Array) -> jax.Array:
        y = cut(y, [*batched[side], *own_free], [*groups, *columns])
        return _arranged(y, groups, rows, columns)

    matrices = view.as_matrices(batched[side], own_summed)
    return Matmul("dense", matrices, tuple(other[axis] for axis in other_free), inputs, outputs)


def convolution(equation: Equation, view: View) -> Matmul | None:
    """Its inputs are patches, as in Grosse and Martens (2016)."""
    params = equation.params
    if params["batch_group_count"] != 1:
        return None
    (x_spec, w_spec, y_spec), groups = params["dimension_numbers"], params["feature_group_count"]
    features, channels, *window = (equation.invars[1].aval.shape[axis] for axis in w_spec)
    batch, _, *places = (equation.outvars[0].aval.shape[axis] for axis in y_spec)

    def grouped(array: jax.Array, spec: Sequence[int]) -> jax.Array:
        array = array.transpose(spec[0], *spec[2:], spec[1])
        return jnp.moveaxis(array.reshape(*array.shape[:-1], groups, -1), -2, 0)

    def patches(x: jax.Array) -> jax.Array:
        pairs = zip(params["padding"], params["lhs_dilation"], strict=True)
        edges = [(0, 0, 0)] * 2 + [(*ends, gap - 1) for ends, gap in pairs] + [(0, 0, 0)]
        x = lax.pad(grouped(x, x_spec), jnp.zeros((), x.dtype), edges)

        def at(tap: Sequence[int]) -> jax.Array:
            axes = zip(tap, params["rhs_dilation"], params["window_strides"], places, strict=True)
            spans = (slice(i * gap, i * gap + (n - 1) * step + 1, step) for i, gap, step, n in axes)
            return x[:, :, *spans]

        return jnp.concatenate(list(map(at, itertools.product(*map(range, window)))), axis=-1)

    view = view.transposed([w_spec[0], *w_spec[2:], w_spec[1]])
    view = view.reshaped([groups, features // groups, math.prod(window) * channels])
    matrices, rows = view.as_matrices([0], [2]), (batch, *places)
    return Matmul("convolution", matrices, rows, patches, lambda y: grouped(y, y_spec))


def embedding(equation: Equation, view: View) -> Matmul | None:
    """For a gather of whole slices along one axis, whose inputs are one-hot vectors."""
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    table, indices = (atom.aval.shape for atom in equation.invars)
    cut = [axis for axis, size in enumerate(sizes) if size != table[axis]]
    if len(cut) != 1 or sizes[cut[0]] != 1 or cut[0] not in numbers.start_index_map:
        return None
    (axis,), columns = cut, numbers.offset_dims
    rows = _others(len(equation.outvars[0].aval.shape), columns)
    is_clipped = equation.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP

    def one_hot(given: jax.Array) -> jax.Array:
        chosen = given[..., numbers.start_index_map.index(axis)].astype(int)
        chosen = jnp.clip(chosen, 0, table[axis] - 1) if is_clipped else chosen
        return jax.nn.one_hot(chosen, table[axis], dtype=equation.outvars[0].aval.dtype)[None]

    matrices = view.as_matrices([], [axis])
    return Matmul(
        "embedding", matrices, indices[:-1], one_hot, lambda y: _arranged(y, [], rows, columns)
    )


def bias(equation: Equation, side: int, view: View) -> Matmul | None:
    """For a vector that is added to many rows. Its one input is 1."""
    own, result = equation.invars[side].aval.shape, equation.outvars[0].aval
    columns = [axis for axis, size in enumerate(own) if size > 1]
    if equation.primitive.name != "add" or len(columns) > 1:
        return None
    axes = _others(result.ndim, columns)
    rows = tuple(result.shape[axis] for axis in axes)
    return Matmul(
        "bias",
        view.as_matrices([], []),
        rows,
        lambda _: jnp.ones((1, *rows, 1), result.dtype),
        lambda y: _arranged(y, [], axes, columns),
    )


def _others(rank: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in itertools.chain(*taken)]


def _arranged(
    array: jax.Array, groups: Sequence[int], rows: Sequence[int], columns: Sequence[int]
) -> jax.Array:
    count = math.prod(array.shape[axis] for axis in groups)
    sizes = [array.shape[axis] for axis in rows]
    return array.transpose([*groups, *rows, *columns]).reshape(count, *sizes, -1)
