"""Narrow convolutions, reshaped to fill the tensor cores.

*Folding* treats neighbouring columns as more channels, under a banded kernel: more arithmetic, but
at the width where cuDNN is fast. *Patches* turn a convolution of plain data into one matmul with
its windows, which are cut out once.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.graph import Equation
from hvp._compiler.interpreter import Value
from hvp._compiler.target import Target

FULL_WIDTH = 64  # channels
_WIDEST_ROW = 128  # channels, when a whole row is folded
_MOST_PATCH_ENTRIES = 256
_MOST_PATCH_TAPS = 64


@dataclass(frozen=True)
class _Convolution:
    """With channels last: `image` is (batch, *space, in) and `kernel` is (*space, in, out)."""

    image: Any
    kernel: Any
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    extents: tuple[int, ...]  # of the output


def reshape_convolution(
    equation: Equation, operands: list[Value], target: Target
) -> tuple[Any, str] | None:
    params, (image, kernel) = equation.params, operands
    image_axes, kernel_axes, out_axes = params["dimension_numbers"]
    out = equation.outvars[0].aval
    is_plain = params["feature_group_count"] == params["batch_group_count"] == 1
    if not is_plain or set(params["lhs_dilation"]) != {1} or 0 in (out.size, image.array.size):
        return None
    if not jnp.issubdtype(out.dtype, jnp.floating):
        return None
    conv = _Convolution(
        lax.transpose(image.array, (image_axes[0], *image_axes[2:], image_axes[1])),
        lax.transpose(kernel.array, (*kernel_axes[2:], kernel_axes[1], kernel_axes[0])),
        params["window_strides"],
        params["padding"],
        params["rhs_dilation"],
        tuple(out.shape[axis] for axis in out_axes[2:]),
    )
    *window, inputs, outputs = conv.kernel.shape
    if math.prod(window) == 1:
        return None

    columns = _columns_to_fold(conv)
    folded = _fold(conv, columns) if columns > 1 else conv
    uses_patches = not image.marked and _patches_are_small(folded)
    # The CPU has no tensor cores to fill, so there the extra arithmetic must buy a matmul.
    if not uses_patches and (columns == 1 or target.platform != "gpu"):
        return None
    arithmetic = {"precision": params["precision"], "preferred_element_type": out.dtype}
    result = (_multiply_patches if uses_patches else _convolve)(folded, arithmetic)

    result = result.reshape(*result.shape[:-2], -1, outputs)
    result = lax.slice_in_dim(result, 0, conv.extents[-1], axis=result.ndim - 2)
    order = np.argsort((out_axes[0], *out_axes[2:], out_axes[1]))
    how = [f"folded by {columns}"] * (columns > 1) + ["as patches"] * uses_patches
    name = f"conv {'×'.join(map(str, window))} {inputs}→{outputs}"
    return lax.transpose(result, order.tolist()), f"{name} {', '.join(how)}"


def _columns_to_fold(conv: _Convolution) -> int:
    *_, inputs, outputs = conv.kernel.shape
    channels, width = max(inputs * conv.strides[-1], outputs), conv.extents[-1]
    if 2 * channels > FULL_WIDTH or conv.dilation[-1] > 4:
        return 1
    if width * channels <= _WIDEST_ROW:
        return width
    return min(16, 2 ** int(math.log2(FULL_WIDTH / channels)))


def _fold(conv: _Convolution, columns: int) -> _Convolution:
    """The convolution whose every output column holds `columns` of the original's."""
    *rows, taps, inputs, outputs = conv.kernel.shape
    stride, dilation = conv.strides[-1], conv.dilation[-1]
    groups = -(-conv.extents[-1] // columns)
    reach = (columns - 1) * stride + (taps - 1) * dilation + 1
    step = reach if groups == 1 else columns * stride
    new_taps = -(-reach // step)

    width, left = conv.image.shape[-2], conv.padding[-1][0]
    right = (groups + new_taps - 1) * step - width - left
    image = _pad(conv.image, [(0, 0)] * (conv.image.ndim - 2) + [(left, right), (0, 0)])
    image = image.reshape(*image.shape[:-2], -1, step * inputs)

    # band[t, a, b]: tap t joins input column a to output column b.
    tap, source, goal = (
        lax.broadcasted_iota(np.int32, (taps, new_taps * step, 1, columns, 1), axis)
        for axis in (0, 1, 3)
    )
    band = lax.expand_dims(source == goal * stride + tap * dilation, range(len(rows)))
    spread = conv.kernel.reshape(*rows, taps, 1, inputs, 1, outputs)
    kernel = jnp.where(band, spread, 0).sum(len(rows))
    return replace(
        conv,
        image=image,
        kernel=kernel.reshape(*rows, new_taps, step * inputs, columns * outputs),
        strides=(*conv.strides[:-1], 1),
        padding=(*conv.padding[:-1], (0, 0)),
        dilation=(*conv.dilation[:-1], 1),
        extents=(*conv.extents[:-1], groups),
    )


def _convolve(conv: _Convolution, arithmetic: dict[str, Any]) -> Any:
    rank = conv.image.ndim
    channels_last = (0, rank - 1, *range(1, rank - 1))
    kernel_axes = (rank - 1, rank - 2, *range(rank - 2))
    return lax.conv_general_dilated(
        conv.image,
        conv.kernel,
        conv.strides,
        conv.padding,
        rhs_dilation=conv.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(channels_last, kernel_axes, channels_last),
        **arithmetic,
    )


def _patches_are_small(conv: _Convolution) -> bool:
    *window, inputs, outputs = conv.kernel.shape
    taps = math.prod(window)
    return taps <= _MOST_PATCH_TAPS and taps * inputs <= min(_MOST_PATCH_ENTRIES, 2.5 * outputs)


def _multiply_patches(conv: _Convolution, arithmetic: dict[str, Any]) -> Any:
    *window, _, outputs = conv.kernel.shape
    image = _pad(conv.image, [(0, 0), *conv.padding, (0, 0)])
    views = []
    for taps in itertools.product(*map(range, window)):
        starts = np.multiply(taps, conv.dilation)
        stops = starts + np.multiply(np.subtract(conv.extents, 1), conv.strides) + 1
        views.append(
            lax.slice(
                image,
                (0, *starts.tolist(), 0),
                (len(image), *stops.tolist(), image.shape[-1]),
                (1, *conv.strides, 1),
            )
        )
    patches = lax.concatenate(views, image.ndim - 1)
    spare = -patches.shape[-1] % 8  # the fast matmul kernels need aligned rows
    patches = _pad(patches, [(0, 0)] * (image.ndim - 1) + [(0, spare)])
    kernel = _pad(conv.kernel.reshape(-1, outputs), [(0, spare), (0, 0)])
    return lax.dot_general(patches, kernel, (((image.ndim - 1,), (0,)), ((), ())), **arithmetic)


def _pad(array: Any, edges: list[tuple[int, int]]) -> Any:
    if not any(low or high for low, high in edges):
        return array
    return lax.pad(array, np.zeros((), array.dtype), [(low, high, 0) for low, high in edges])
