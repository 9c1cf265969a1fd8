"""Other convolutions and matmuls that equal a given convolution.

*Folding* treats neighbouring positions as more channels, under a banded kernel: more arithmetic,
but at the width where cuDNN is fast. *Patches* turn a convolution of plain data into one matmul
with its windows, which are cut out once. A transposed convolution is first split into *phases*: the
outputs that meet the same taps, which together are a plain convolution with more channels.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.config import Thresholds


@dataclass(frozen=True)
class Convolution:
    """With channels last: `image` is (batch, *space, in) and `kernel` is (*space, in, out)."""

    image: jax.Array
    kernel: jax.Array
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    extents: tuple[int, ...]  # of the output
    groups: int
    tuned: Thresholds


def _geometry(conv: Convolution, axis: int, factor: int) -> tuple[int, int, int]:
    """After a fold: the output's extent, the input positions in one step, and the taps."""
    taps, stride = conv.kernel.shape[axis], conv.strides[axis]
    if factor == 1:
        return conv.extents[axis], 1, taps
    groups = -(-conv.extents[axis] // factor)
    reach = (factor - 1) * stride + (taps - 1) * conv.dilation[axis] + 1
    step = reach if groups == 1 else factor * stride
    return groups, step, -(-reach // step)


def folded_sizes(conv: Convolution, factors: Sequence[int]) -> tuple[int, int, int]:
    """After folds along all axes: the taps, the input channels and the output positions."""
    groups, steps, taps = zip(*(_geometry(conv, *fold) for fold in enumerate(factors)), strict=True)
    return math.prod(taps), math.prod(steps) * conv.kernel.shape[-2], math.prod(groups)


def fold(conv: Convolution, axis: int, factor: int) -> Convolution:
    """The convolution whose every output holds `factor` neighbours along one spatial axis."""
    if factor == 1:
        return conv
    groups, step, new_taps = _geometry(conv, axis, factor)
    shape, before = conv.image.shape, conv.padding[axis][0]
    edges = [(0, 0)] * len(shape)
    edges[axis + 1] = (before, (groups + new_taps - 1) * step - shape[axis + 1] - before)
    image = _pad(conv.image, edges).reshape(*shape[: axis + 1], -1, step, *shape[axis + 2 :])
    image = jnp.moveaxis(image, axis + 2, -2)

    kernel = _banded(conv, axis, new_taps, step, factor, lambda source: source)
    image = image.reshape(*image.shape[:-2], -1)
    return _along(conv, axis, image, kernel, strides=1, padding=(0, 0), dilation=1, extents=groups)


def in_phases(conv: Convolution, axis: int, spacing: int) -> Convolution:
    """A plain convolution, folded by `spacing`, for one whose inputs lie `spacing` apart."""
    if spacing == 1:
        return conv
    stride, before = conv.strides[axis], conv.padding[axis][0]
    reach = (spacing - 1) * stride + (conv.kernel.shape[axis] - 1) * conv.dilation[axis]
    # The inputs that the first group of outputs meets.
    first = -(before // spacing)
    taps = max(1, (reach - before) // spacing - first + 1)
    groups = -(-conv.extents[axis] // spacing)
    padding = (-first, (groups - 1) * stride + first + taps - conv.image.shape[axis + 1])
    kernel = _banded(conv, axis, taps, 1, spacing, lambda x: (x + first) * spacing + before)
    return _along(conv, axis, conv.image, kernel, padding=padding, dilation=1, extents=groups)


def _banded(
    conv: Convolution,
    axis: int,
    new_taps: int,
    step: int,
    factor: int,
    position: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """The kernel from `new_taps` groups of `step` inputs to `factor` outputs along an axis.

    `position` says where each of those inputs lies, counted from the first output's first tap.
    """
    # band[t, a, :, b, :] says whether tap t joins input a to output b.
    kernel = jnp.moveaxis(conv.kernel, axis, -3)
    *others, taps, inputs, outputs = kernel.shape
    tap, source, goal = (
        lax.broadcasted_iota(np.int32, (taps, new_taps * step, 1, factor, 1), dimension)
        for dimension in (0, 1, 3)
    )
    band = position(source) == goal * conv.strides[axis] + tap * conv.dilation[axis]
    spread = kernel.reshape(*others, taps, 1, inputs, 1, outputs)
    kernel = jnp.where(lax.expand_dims(band, range(len(others))), spread, 0).sum(len(others))
    return jnp.moveaxis(
        kernel.reshape(*others, new_taps, step * inputs, factor * outputs), -3, axis
    )


def _along(
    conv: Convolution, axis: int, image: jax.Array, kernel: jax.Array, **entries: Any
) -> Convolution:
    """A convolution of other arrays, with some settings changed for one axis."""
    changes: dict[str, Any] = {
        name: (*getattr(conv, name)[:axis], entry, *getattr(conv, name)[axis + 1 :])
        for name, entry in entries.items()
    }
    return replace(conv, image=image, kernel=kernel, **changes)


def unfold(result: jax.Array, axis: int, factor: int, extent: int) -> jax.Array:
    if factor == 1:
        return result
    result = jnp.moveaxis(result.reshape(*result.shape[:-1], factor, -1), -2, axis + 2)
    result = result.reshape(*result.shape[: axis + 1], -1, *result.shape[axis + 3 :])
    if result.shape[axis + 1] == extent:
        return result
    return lax.slice_in_dim(result, 0, extent, axis=axis + 1)


def convolve(conv: Convolution, bias: jax.Array | None, arithmetic: dict[str, Any]) -> jax.Array:
    # Padding below zero or past the kernel's reach makes a negative one, here or in the gradient,
    # and with some of those XLA reads outside the image on a CPU.
    reach = np.multiply(np.subtract(conv.kernel.shape[:-2], 1), conv.dilation)
    padding = np.clip(conv.padding, 0, reach[:, None])
    # cuDNN pads both ends alike. XLA would add the rest to a kept image in every product.
    padding = padding.min(axis=1, keepdims=True).repeat(2, axis=1)
    excess = map(tuple, np.subtract(conv.padding, padding).tolist())
    # cuDNN reads kernels as (out, *space, in). Stored so, a residual is not transposed each time.
    rank = conv.image.ndim
    channels_last = (0, rank - 1, *range(1, rank - 1))
    result = lax.conv_general_dilated(
        _pad(conv.image, [(0, 0), *excess, (0, 0)]),
        jnp.moveaxis(conv.kernel, -1, 0),
        conv.strides,
        padding.tolist(),
        rhs_dilation=conv.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(*(channels_last,) * 3),
        feature_group_count=conv.groups,
        **arithmetic,
    )
    return result if bias is None else result + lax.expand_dims(bias, range(rank - 1))


def is_tiled(conv: Convolution) -> bool:
    """Whether the windows lie side by side, so that the patches are only the image rearranged."""
    return conv.kernel.shape[:-2] == tuple(conv.strides) and max(conv.dilation) == 1


def _windows(conv: Convolution) -> list[jax.Array]:
    """Arrays that, joined along the channels, hold each output's inputs in the kernel's order."""
    image, window = _pad(conv.image, [(0, 0), *conv.padding, (0, 0)]), conv.kernel.shape[:-2]

    def part(starts: Sequence[int], stops: Sequence[int], steps: Sequence[int]) -> jax.Array:
        ends = (len(image), *stops, image.shape[-1])
        return lax.slice(image, (0, *starts, 0), ends, (1, *steps, 1))

    if is_tiled(conv):
        rank, pairs = len(window), list(zip(conv.extents, window, strict=True))
        whole = part([0] * rank, list(map(math.prod, pairs)), [1] * rank)
        tiles = whole.reshape(len(image), *itertools.chain(*pairs), -1)
        tiles = tiles.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1)
        return [tiles.reshape(len(image), *conv.extents, -1)]
    reach = np.multiply(np.subtract(conv.extents, 1), conv.strides) + 1
    firsts = (np.multiply(taps, conv.dilation) for taps in itertools.product(*map(range, window)))
    return [part(first.tolist(), (first + reach).tolist(), conv.strides) for first in firsts]


def multiply_patches(
    conv: Convolution, bias: jax.Array | None, arithmetic: dict[str, Any]
) -> jax.Array:
    views, outputs = _windows(conv), conv.kernel.shape[-1]
    kernel = conv.kernel.reshape(-1, outputs)
    if bias is not None:
        views.append(jnp.ones_like(views[0][..., :1]))
        kernel = lax.concatenate([kernel, bias[None].astype(kernel.dtype)], 0)
    patches = lax.concatenate(views, conv.image.ndim - 1).reshape(-1, len(kernel))
    # Fast matmuls need aligned rows, and split a long sum evenly. XLA would pad in each product.
    count = len(patches)
    spare_columns, spare_rows = -len(kernel) % 8, -count % 1024 if count > 2**16 else 0
    patches = _pad(patches, [(0, spare_rows), (0, spare_columns)])
    result = lax.dot(patches, _pad(kernel, [(0, spare_columns), (0, 0)]), **arithmetic)
    return result[:count].reshape(len(conv.image), *conv.extents, outputs)


def _pad(array: jax.Array, edges: list[tuple[int, int]]) -> jax.Array:
    if not any(low or high for low, high in edges):
        return array
    return lax.pad(array, np.zeros((), array.dtype), [(low, high, 0) for low, high in edges])
