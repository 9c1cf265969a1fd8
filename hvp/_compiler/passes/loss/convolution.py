"""Choosing how to reshape a narrow convolution, so that it fills the tensor cores."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.config import Target
from hvp._compiler.ir.boxes import Producers, placements
from hvp._compiler.ir.graph import Atom, Equation, Graph, variables
from hvp._compiler.ir.interpreter import Value, bind
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.loss import folding
from hvp._compiler.passes.loss.folding import Convolution
from hvp._compiler.passes.loss.substitution import EachEquation, require_same_type
from hvp._compiler.passes.stage.depthwise import is_summed

_COST_OF_MOVING = 1.08
_MOST_PATCH_ENTRIES = 256
_MOST_PATCH_TAPS = 64


_Run = Callable[..., jax.Array]
"""Computes a reshaped convolution, and adds a bias if it is given one."""


def reshape_convolutions(graph: Graph, context: Context) -> Graph:
    # Without cuDNN's kernels, such a network can be launched as a single CUDA graph.
    is_separable = context.is_gpu and any(is_summed(x, context.target) for x in graph.walk())
    return _Reshaper(context, is_separable).edit(graph)


class _Reshaper(EachEquation):
    """It computes a convolution again where a bias is added to it. The first is then dead code."""

    def __init__(self, context: Context, multiplies_pointwise: bool) -> None:
        super().__init__(["conv_general_dilated"], self._reshape, context)
        self._multiplies_pointwise = multiplies_pointwise
        self._runs: dict[Atom, tuple[_Run, Equation]] = {}

    def _reshape(
        self, equation: Equation, operands: list[Value], target: Target
    ) -> tuple[jax.Array, str] | None:
        if self._context.is_gpu and is_summed(equation, target):
            equation = _with_own_padding(equation, self.draft.graph.producers())
            operands = self.draft.values(equation.invars)
        if not (found := _reshaped(equation, operands, target, self._multiplies_pointwise)):
            return None
        run, description = found
        result = run()
        if description:
            self._runs[equation.outvars[0]] = run, equation
        return result, description or "conv kernel kept in cuDNN's layout"

    def wants(self, equation: Equation) -> bool:
        return super().wants(equation) or self._bias_side(equation) is not None

    def apply(self, equation: Equation, operands: list[Value]) -> list[jax.Array]:
        if (side := self._bias_side(equation)) is not None:
            with self._context.optional("add", equation.outvars[0]):
                result = self._runs[equation.invars[1 - side]][0](operands[side].array)
                require_same_type(result, equation)
                return [result]
        return super().apply(equation, operands)

    def _bias_side(self, equation: Equation) -> int | None:
        for side, atom in enumerate(equation.invars if equation.primitive.name == "add" else ()):
            is_private = self.has_one_reader(atom) and atom in self._runs
            if is_private and _is_channel_vector(equation.invars[1 - side], self._runs[atom][1]):
                return 1 - side
        return None


def _is_channel_vector(atom: Atom, convolution: Equation) -> bool:
    """Whether `atom` has one entry for each of a convolution's output channels."""
    out, channel = convolution.outvars[0].aval, convolution.params["dimension_numbers"].out_spec[1]
    shape = tuple(extent if axis == channel else 1 for axis, extent in enumerate(out.shape))
    is_plain = not out.sharding.mesh.explicit_axes
    return is_plain and (atom.aval.shape, atom.aval.dtype) == (shape, out.dtype)


def _with_own_padding(convolution: Equation, producers: Producers) -> Equation:
    """It takes over the zeros that were put around its image, as for a causal convolution."""
    (image, kernel), params = convolution.invars, convolution.params
    pad = next(map(producers.get, variables([image])), None)
    if pad is None or pad.primitive.name != "pad" or not placements(pad, producers):
        return convolution
    edges = np.take(pad.params["padding_config"], params["dimension_numbers"].lhs_spec, 0)[:, :2]
    if edges[:2].any() or edges.min() < 0 or set(params["lhs_dilation"]) != {1}:
        return convolution
    padding = tuple(map(tuple, np.add(params["padding"], edges[2:]).tolist()))
    return convolution.replace(invars=[pad.invars[0], kernel], params=params | {"padding": padding})


def _reshaped(
    equation: Equation, operands: list[Value], target: Target, multiplies_pointwise: bool
) -> tuple[_Run, str | None] | None:
    """It has no description if only the kernel's layout changes."""
    params, (image, kernel) = equation.params, operands
    image_axes, kernel_axes, out_axes = params["dimension_numbers"]
    out = equation.outvars[0].aval
    if params["batch_group_count"] > 1 or 0 in (out.size, image.array.size):
        return None
    if not jnp.issubdtype(out.dtype, jnp.floating) or out.dtype != kernel.array.dtype:
        return None
    if len(out_axes) == 2:  # It has no spatial axis.
        return None
    conv = Convolution(
        lax.transpose(image.array, (image_axes[0], *image_axes[2:], image_axes[1])),
        lax.transpose(kernel.array, (*kernel_axes[2:], kernel_axes[1], kernel_axes[0])),
        params["window_strides"],
        params["padding"],
        params["rhs_dilation"],
        tuple(out.shape[axis] for axis in out_axes[2:]),
        params["feature_group_count"],
        target.tuned,
    )
    *window, inputs, outputs = conv.kernel.shape
    is_gpu, rank = target.platform == "gpu", len(window)
    phases, extents = params["lhs_dilation"], conv.extents
    is_transposed, is_grouped = max(phases, default=1) > 1, conv.groups > 1
    if is_gpu and is_summed(equation, target):
        return _with_channels_last(conv, equation), "depthwise conv kept with channels last"
    is_pointwise = {*window, *conv.strides, *phases, conv.groups} == {1} and not np.any(
        conv.padding
    )
    if is_pointwise and multiplies_pointwise:
        return _as_a_matmul(conv, equation), "pointwise conv done as a matmul"
    if is_transposed and is_grouped:
        return None
    for axis in reversed(range(rank)):
        conv = folding.in_phases(conv, axis, phases[axis])
    has_zeros = conv.kernel.size > kernel.array.size
    if is_transposed and has_zeros and is_gpu and outputs >= conv.tuned.full_channels:
        return None  # cuDNN is fast at this width, and skips the zeros
    factors = (*(1,) * (rank - 1), _columns_to_fold(conv))
    uses_patches = not (image.marked or is_grouped) and _patches_are_small(conv, factors)
    if not uses_patches:
        if not (is_gpu or is_transposed):
            return None  # with no tensor cores to fill, the extra arithmetic must buy a matmul
        factors = _cheapest_fold(conv) if is_gpu else (1,) * rank

    folded = conv
    for axis in reversed(range(rank)):
        folded = folding.fold(folded, axis, factors[axis])
    arithmetic = {"precision": params["precision"], "preferred_element_type": out.dtype}

    def run(bias: jax.Array | None = None) -> jax.Array:
        # Added before unfolding, a bias and its gradient fuse with the folded kernels.
        if bias is not None:
            copies = math.prod((*factors, *phases))
            bias = jnp.broadcast_to(bias.reshape(1, outputs), (copies, outputs)).ravel()
        multiply = folding.multiply_patches if uses_patches else folding.convolve
        result = multiply(folded, bias, arithmetic)
        for axis in range(rank):
            result = folding.unfold(result, axis, factors[axis], conv.extents[axis])
        for axis in range(rank):
            result = folding.unfold(result, axis, phases[axis], extents[axis])
        return _finished(result, equation)

    how = [f"in {_times(phases)} phases"] * is_transposed
    how += [f"folded by {_times(factors)}"] * (max(factors) > 1) + ["as patches"] * uses_patches
    return run, f"conv {_times(window)} {inputs}→{outputs} {', '.join(how)}" if how else None


def _with_channels_last(conv: Convolution, equation: Equation) -> _Run:
    """Shifted sums take any padding and spacing, so only the layout changes."""
    last = conv.image.ndim - 1
    image_axes, kernel_axes = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    numbers = lax.ConvDimensionNumbers(image_axes, kernel_axes, image_axes)
    (result,) = bind(equation, [conv.image, conv.kernel], dimension_numbers=numbers)
    return functools.partial(_finished, result, equation)


def _as_a_matmul(conv: Convolution, equation: Equation) -> _Run:
    matrix, dtype = conv.kernel.reshape(conv.kernel.shape[-2:]), equation.outvars[0].aval.dtype
    precision = equation.params["precision"]
    result = jnp.dot(conv.image, matrix, precision=precision, preferred_element_type=dtype)
    return functools.partial(_finished, result, equation)


def _finished(result: jax.Array, equation: Equation, bias: jax.Array | None = None) -> jax.Array:
    """From channels last to the equation's own order."""
    if bias is not None:
        result = result + lax.expand_dims(bias.ravel(), range(result.ndim - 1))
    out_axes = equation.params["dimension_numbers"].out_spec
    return lax.transpose(result, np.argsort((out_axes[0], *out_axes[2:], out_axes[1])).tolist())


def _times(numbers: Sequence[int]) -> str:
    return "×".join(map(str, numbers))


def _columns_to_fold(conv: Convolution) -> int:
    """The fold along the last axis alone that reaches full width."""
    *window, inputs, outputs = conv.kernel.shape
    channels, width = max(inputs * conv.strides[-1], outputs), conv.extents[-1]
    full, most = conv.tuned.full_channels, conv.tuned.most_channels
    if 2 * channels > full or conv.groups > 1:
        return 1
    if conv.dilation[-1] > 4 or math.prod(window) == 1:
        return 1
    if width * channels <= most:
        return width
    return min(16, 2 ** int(math.log2(full / channels)))


def _cheapest_fold(conv: Convolution) -> tuple[int, ...]:
    """Folding rows too wastes less arithmetic, but moves data, and needs a large image."""
    *window, inputs, outputs = conv.kernel.shape
    tuned, full, most = conv.tuned, conv.tuned.full_channels, conv.tuned.most_channels
    plain = (*(1,) * (len(window) - 1), _columns_to_fold(conv))
    is_dense = conv.strides[-1] == conv.dilation[-1] == conv.groups == 1 and window[-1] >= 3
    is_large = len(conv.image) * math.prod(conv.extents) >= tuned.fewest_positions_to_widen
    if inputs == outputs == full and is_dense and is_large and conv.extents[-1] >= 16:
        return (*plain[:-1], most // full)  # a third off the weight gradient's time
    if plain[-1] == 1 or len(window) == 1:
        return plain

    def cost(factors: tuple[int, ...]) -> float:
        taps, inputs, groups = folding.folded_sizes(conv, factors)
        width = outputs * math.prod(factors)
        speed = np.interp(min(inputs, width), [0, full, most], [0, 1, tuned.speed_at_most_channels])
        return groups * taps * inputs * width / speed * (1 if factors == plain else _COST_OF_MOVING)

    choices = [
        (*plain[:-2], rows, columns)
        for rows, columns in itertools.product((2, 4), (2, 4, 8))
        if outputs * rows * columns <= most and min(conv.extents[-2:]) >= 8 * max(rows, columns)
    ]
    return min([plain, *choices], key=cost)


def _patches_are_small(conv: Convolution, factors: Sequence[int]) -> bool:
    taps, inputs, _ = folding.folded_sizes(conv, factors)
    most = min(_MOST_PATCH_ENTRIES, 2.5 * conv.kernel.shape[-1] * math.prod(factors))
    is_small = folding.is_tiled(conv) or (taps <= _MOST_PATCH_TAPS and taps * inputs <= most)
    return math.prod(conv.kernel.shape[:-2]) > 1 and is_small
