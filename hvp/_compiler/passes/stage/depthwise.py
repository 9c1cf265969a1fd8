"""Depthwise convolutions and their gradients as sums of shifted images, where cuDNN is slower.

They use no tensor cores, and cuDNN has good kernels for only a few of their shapes. The derivatives
of a convolution are convolutions, so this pass comes last: until here each is a single equation.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.config import Target
from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import Atom, Equation, Graph, Operand, is_real, size_of, variables
from hvp._compiler.ir.interpreter import Value, arrays_of
from hvp._compiler.ir.primitives import ARITHMETIC
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.stage.joint_sums import sum_together

# With more taps, a kernel that also does other arithmetic runs out of registers.
_FEW_TAPS = 9
# XLA spreads a longer sum over threads, and then first writes out all its terms.
_LONGEST_LINE = 31
# A kernel's gradient holds partial sums, which at this size take three times the image's memory.
_MOST_GRADIENT_TAPS = 13 * 13
_MOST_SUMS_AT_ONCE = 28
_RUN = 8  # the neighbouring positions that a thread adds up, and the number of such runs


def write_as_sums(graph: Graph, context: Context) -> Graph:
    if any(is_summed(equation, context.target) for equation in graph.walk()):
        return _Writer(context.target).edit(graph)
    return graph


def is_left_to_cudnn(equation: Equation, target: Target) -> bool:
    return _is_depthwise(equation) and not is_summed(equation, target)


def _is_depthwise(equation: Equation) -> bool:
    if equation.primitive.name != "conv_general_dilated":
        return False
    image, _, out = _shapes(equation)
    groups = equation.params["feature_group_count"] * equation.params["batch_group_count"]
    channels = image[0] if _is_gradient(equation) else image[1]
    return groups > 1 and groups in (channels, out[1])


def is_summed(equation: Equation, target: Target) -> bool:
    if target.devices > 1 or not _is_depthwise(equation) or not (window := _window(equation)):
        return False
    atoms = (*equation.invars, *equation.outvars)
    if not all(is_real(x) and size_of(x) and x.aval.sharding.mesh.empty for x in atoms):
        return False
    taps = math.prod(window)
    if taps <= _FEW_TAPS or taps == max(window) <= _LONGEST_LINE:
        return True
    # With larger windows, cuDNN is slow only at the kernel's gradient, and not in float16.
    is_slow = _is_gradient(equation) and atoms[0].aval.dtype.itemsize > 2
    return is_slow and taps <= _MOST_GRADIENT_TAPS and max(window) <= _LONGEST_LINE


def _is_gradient(convolution: Equation) -> bool:
    """A kernel's gradient has the channels as its batch, and the taps as its result's positions."""
    return convolution.params["batch_group_count"] > 1


def _shapes(convolution: Equation) -> list[list[int]]:
    """The shapes of the operands and the result, each with its spatial axes last."""
    atoms = (*convolution.invars, *convolution.outvars)
    pairs = zip(atoms, convolution.params["dimension_numbers"], strict=True)
    return [[atom.aval.shape[axis] for axis in axes] for atom, axes in pairs]


def _window(convolution: Equation) -> list[int]:
    return _shapes(convolution)[2 if _is_gradient(convolution) else 1][2:]


class _Writer(Editor):
    def __init__(self, target: Target) -> None:
        self._target, self._stored = target, set[Atom]()

    def write(self, draft: Draft) -> None:
        graph = draft.graph
        reader = {var: x for x in graph.equations for var in variables(x.invars)}
        for equation in (x for x in graph.equations if is_summed(x, self._target)):
            (var,), has_room = equation.outvars, math.prod(_window(equation)) <= _FEW_TAPS
            # The kernel also takes the arithmetic that follows, such as the sum of two tangents.
            while has_room and graph.readers[var] == 1 and var in reader:
                after = reader[var]
                if after.primitive.name not in ARITHMETIC or size_of(*after.outvars) > size_of(var):
                    break
                (var,) = after.outvars
            self._stored.add(var)
        super().write(draft)

    def wants(self, equation: Equation) -> bool:
        return is_summed(equation, self._target) or not self._stored.isdisjoint(equation.outvars)

    def apply(self, equation: Equation, operands: list[Value]) -> list[Operand]:
        if is_summed(equation, self._target):
            arrays = [_as_sums(equation, *arrays_of(operands))]
        else:
            arrays = super().apply(equation, operands)
        # XLA would otherwise sum again for each reader, and might round each sum differently.
        results = zip(equation.outvars, arrays, strict=True)
        return [lax.optimization_barrier(x) if var in self._stored else x for var, x in results]


class _Axis(NamedTuple):
    """Position p meets tap t at p·stride + t·dilation of the padded image."""

    positions: int
    stride: int
    taps: int
    dilation: int

    @property
    def reach(self) -> int:
        return (self.positions - 1) * self.stride + 1


def _as_sums(convolution: Equation, left: jax.Array, right: jax.Array) -> jax.Array:
    params, dtype = convolution.params, convolution.outvars[0].aval.dtype
    (left_axes, right_axes, out_axes), out = params["dimension_numbers"], _shapes(convolution)[2]
    is_gradient = _is_gradient(convolution)
    batch, channel = left_axes[1::-1] if is_gradient else left_axes[:2]
    image = lax.transpose(left, (batch, *left_axes[2:], channel))
    other = lax.transpose(right, (right_axes[1], *right_axes[2:], right_axes[0]))
    outer, inner = (out[2:], params["window_strides"]), (other.shape[1:-1], params["rhs_dilation"])
    axes = list(map(_Axis, *inner, *outer) if is_gradient else map(_Axis, *outer, *inner))

    # Each channel of the image is to meet a single one of the other operand.
    image = _with_channels(image, other.shape[-1])
    if is_gradient:
        other = _with_channels(other, image.shape[-1])
    else:
        other = jnp.moveaxis(other, 0, -1).reshape(*other.shape[1:-1], -1)
    # XLA would otherwise compute the operands again for each tap.
    wide = np.float64 if np.float64 in (left.dtype, dtype) else np.float32
    image, other = map(lax.optimization_barrier, (image, other))
    pairs = zip(params["padding"], params["lhs_dilation"], strict=True)
    edges = [(0, 0, 0), *((*ends, spacing - 1) for ends, spacing in pairs), (0, 0, 0)]
    image = lax.pad(image, np.zeros((), image.dtype), edges)

    if is_gradient:
        result = _correlated(image, other.astype(wide), axes)
        result = jnp.moveaxis(result.reshape(*out[2:], out[1], out[0]), -1, 0)
    else:
        result = _convolved(image, other.astype(wide), axes)
        result = result.reshape(out[0], *out[2:], out[1], -1).sum(-1)
    order = np.argsort((out_axes[0], *out_axes[2:], out_axes[1])).tolist()
    return lax.transpose(result.astype(dtype), order)


def _with_channels(array: jax.Array, least: int) -> jax.Array:
    copies = least // array.shape[-1]
    return jnp.repeat(array, copies, -1) if copies > 1 else array


def _convolved(image: jax.Array, kernel: jax.Array, axes: Sequence[_Axis]) -> jax.Array:
    has_small_rows = len(axes) > 1 and math.prod(kernel.shape[:-1]) <= _FEW_TAPS
    views = _windows(image, axes, splits_last=has_small_rows)
    weights = lax.expand_dims(kernel, range(0, 2 * len(axes) + 1, 2))
    pairs = zip(views, jnp.split(weights, len(views), -3), strict=True)
    first, *others = (view.astype(kernel.dtype) * weight for view, weight in pairs)
    return sum(others, first).sum(range(1, 2 * len(axes), 2))


def _correlated(image: jax.Array, cotangent: jax.Array, axes: Sequence[_Axis]) -> jax.Array:
    """Each thread sums a few runs of positions for a whole row of taps, which share their loads."""
    tap_axes, length = range(1, 2 * len(axes), 2), axes[-1].positions
    runs = -(-length // _RUN)
    run, all_runs = -(-length // runs), runs * math.prod(cotangent.shape[:-2])
    together = max(count for count in range(1, _RUN + 1) if all_runs % count == 0)
    zero = np.zeros((), cotangent.dtype)

    def terms(view: jax.Array) -> jax.Array:
        products = view.astype(zero.dtype) * lax.expand_dims(cotangent, tap_axes)
        if runs * run > length:
            edges = [(0, 0, 0)] * (products.ndim - 2) + [(0, runs * run - length, 0), (0, 0, 0)]
            products = lax.pad(products, zero, edges)
        products = jnp.moveaxis(products, tap_axes, range(len(axes) + 1, 2 * len(axes) + 1))
        return products.reshape(together, all_runs // together, run, -1)

    views, sums = _windows(image, axes, splits_last=True), []
    for taps in np.array_split(range(len(views)), -(-len(views) // _MOST_SUMS_AT_ONCE)):
        some = [terms(views[tap]) for tap in taps]
        sums += sum_together(some, (0, 2))
    total = lax.concatenate(lax.optimization_barrier(sums), 1).sum(0)
    return total.reshape(len(views), -1, image.shape[-1]).swapaxes(0, 1)


def _windows(image: jax.Array, axes: Sequence[_Axis], splits_last: bool) -> list[jax.Array]:
    """Views as (batch, taps, positions, …, channels): one, or one for each tap of the last axis."""
    views, last = [image], axes[-1]
    if splits_last:
        starts = range(0, last.taps * last.dilation, last.dilation)
        views = [lax.slice_in_dim(image, x, x + last.reach, last.stride, -2) for x in starts]
        views = [jnp.expand_dims(view, -3) for view in views]
    for place in reversed(range(len(axes) - splits_last)):
        views = [_sliding(view, place + 1, axes[place]) for view in views]
    return views


def _sliding(image: jax.Array, place: int, axis: _Axis) -> jax.Array:
    """The axis at `place` becomes (taps, positions), by moves that XLA turns into indexing."""
    before, length, after = image.shape[:place], image.shape[place], image.shape[place + 1 :]
    # Copies of the axis are laid end to end, and cut into longer rows. Each starts a tap later.
    row = length + axis.dilation
    copies = -(-axis.taps * row // length)
    image = jnp.broadcast_to(jnp.expand_dims(image, place), (*before, copies, length, *after))
    image = lax.slice_in_dim(image.reshape(*before, -1, *after), 0, axis.taps * row, 1, place)
    image = image.reshape(*before, axis.taps, row, *after)
    return lax.slice_in_dim(image, 0, axis.reach, axis.stride, place + 1)
