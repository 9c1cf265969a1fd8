"""ATen's layers in JAX, spelled so that the compiler's rewrites recognize them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array = jax.Array
Sizes = Sequence[int]


def _each(sizes: Sizes | int, rank: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(sizes, rank).tolist())


def _convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    """With channels last, which is what the GPU runs. XLA cancels the moves between layers."""
    rank = x.ndim - 2
    stride, padding, dilation, extra = (
        _each(s, rank) for s in (stride, padding, dilation, output_padding)
    )
    edges, spread, window = [(p, p) for p in padding], (1,) * rank, weight.shape[2:]
    if transposed:
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(-1, *weight.shape[2:]), range(2, 2 + rank))
        reaches = [d * (n - 1) - p for d, n, p in zip(dilation, window, padding, strict=True)]
        edges = [(reach, reach + more) for reach, more in zip(reaches, extra, strict=True)]
        stride, spread = spread, stride
    space = "XYZ"[:rank]
    result = lax.conv_general_dilated(
        jnp.moveaxis(x, 1, -1),
        jnp.moveaxis(weight, (1, 0), (-2, -1)),
        stride,
        edges,
        spread,
        dilation,
        (f"N{space}C", f"{space}IO", f"N{space}C"),
        groups,
    )
    return jnp.moveaxis(result if bias is None else result + bias, -1, 1)


def _windows(
    x: Array,
    rank: int,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> tuple[Callable[..., Array], list[tuple[int, int]]]:
    """A function that reduces an array's windows, and the padding on either side of each axis."""
    kernel, stride, padding, dilation = (
        _each(s, rank) for s in (kernel, stride or kernel, padding, dilation)
    )
    edges = []
    for n, k, s, p, d in zip(x.shape[-rank:], kernel, stride, padding, dilation, strict=True):
        room = n + 2 * p - d * (k - 1) - 1
        # A last window may overhang, if it starts before the padding on the right.
        overhangs = ceil_mode and room % s and (room // s + 1) * s < n + p
        edges.append((p, p + (-room % s if overhangs else 0)))

    def reduce(array: Array, start: float, combine: Any, edges: Any = edges) -> Array:
        lead = (1,) * (array.ndim - rank - 1)
        window, steps, gaps = ((*lead, *sizes, 1) for sizes in (kernel, stride, dilation))
        around = [*[(0, 0)] * len(lead), *edges, (0, 0)]
        moved = jnp.moveaxis(array, len(lead), -1)
        found = lax.reduce_window(
            moved, np.array(start, array.dtype), combine, window, steps, around, None, gaps
        )
        return jnp.moveaxis(found, -1, len(lead))

    return reduce, edges


def _max_pool(
    rank: int,
    x: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Array]:
    return (
        _windows(x, rank, kernel, stride, padding, dilation, ceil_mode)[0](x, -np.inf, lax.max),
    )


def _average_pool(
    rank: int,
    x: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    reduce, edges = _windows(x, rank, kernel, stride, padding, (1,), ceil_mode)
    counted = [(p, p) if count_include_pad else (0, 0) for p, _ in edges]
    ones = jnp.pad(jnp.ones((1, *x.shape[-rank:]), x.dtype), [(0, 0), *counted], constant_values=1)
    rest = [(a - c, b - c) for (a, b), (c, _) in zip(edges, counted, strict=True)]
    return reduce(x, 0, lax.add) / (divisor_override or reduce(ones, 0, lax.add, rest))


def _first_largest(x: Array, axis: int) -> Array:
    return jnp.take_along_axis(x, x.argmax(axis, keepdims=True), axis).squeeze(axis)


def _adaptive_pool(reduce: Callable[[Array, int], Array], x: Array, sizes: Sizes) -> Array:
    for axis, size in reversed(list(enumerate(sizes, x.ndim - len(sizes)))):
        n = x.shape[axis]
        bounds = ((i * n // size, math.ceil((i + 1) * n / size)) for i in range(size))
        x = jnp.stack(
            [reduce(lax.slice_in_dim(x, *pair, axis=axis), axis) for pair in bounds], axis
        )
    return x


def _standardized(x: Array, axes: Sizes, eps: float) -> tuple[Array, Array, Array]:
    x = x.astype(jnp.promote_types(x.dtype, np.float32))
    mean = x.mean(axes, keepdims=True)
    scale = lax.rsqrt(jnp.square(x - mean).mean(axes, keepdims=True) + eps)
    return (x - mean) * scale, mean, scale


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(x: Array, shape: Sizes, weight: Any, bias: Any, eps: float) -> tuple[Array, ...]:
    y, mean, scale = _standardized(x, range(x.ndim - len(shape), x.ndim), eps)
    return _affine(y, weight, bias), mean, scale


def _group_norm(
    x: Array,
    weight: Any,
    bias: Any,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> tuple[Array]:
    y = _standardized(x.reshape(batch, groups, -1), [2], eps)[0].reshape(x.shape)
    return (jnp.moveaxis(_affine(jnp.moveaxis(y, 1, -1), weight, bias), -1, 1),)


def _batch_norm(
    x: Array,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array]:
    x = jnp.moveaxis(x, 1, -1)
    if training:
        y = _affine(_standardized(x, range(x.ndim - 1), eps)[0], weight, bias)
    else:
        y = _affine(x - mean, _affine(lax.rsqrt(variance + eps), weight, None), bias)
    return (jnp.moveaxis(y, -1, 1),)


def _embedding(
    weight: Array, indices: Array, padding_idx: int = -1, by_frequency: bool = False, *_: bool
) -> Array:
    if by_frequency:
        raise NotImplementedError("scale_grad_by_freq gives no function's gradient")
    rows = weight[indices]
    if padding_idx < 0:
        return rows
    return jnp.where((indices == padding_idx)[..., None], lax.stop_gradient(rows), rows)


def _embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    scales: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Array]:
    if mode not in (0, 1):
        raise NotImplementedError("only the sum and the mean of a bag are translated")
    bags = jnp.searchsorted(offsets, jnp.arange(len(indices)), side="right") - 1
    total = functools.partial(
        jax.ops.segment_sum, segment_ids=bags, num_segments=len(offsets) - include_last_offset
    )
    counts = (indices != padding_idx).astype(weight.dtype)[:, None]
    rows = _embedding(weight, indices, -1, by_frequency) * counts
    sums = total(rows if scales is None else rows * scales[:, None])
    return (sums / jnp.maximum(total(counts), 1) if mode else sums,)


def _trilinear(*args: Any) -> Array:
    """Three arrays, the axes that each lacks, and the axes to sum. `nn.Bilinear` runs this."""
    arrays, lacking, summed = args[:3], args[3:6], args[6]
    axes = range(arrays[0].ndim + len(lacking[0]))
    named = [
        (x, [i for i in axes if i not in gaps]) for x, gaps in zip(arrays, lacking, strict=True)
    ]
    return jnp.einsum(*itertools.chain(*named), [i for i in axes if i not in summed])


def _safe_softmax(x: Array, dim: int, dtype: Any = None, bias: Array | None = None) -> Array:
    """A row that is masked whole gives zeros. `bias` is what was added to the scores last."""
    return jax.nn.softmax(x, dim, where=None if bias is None else bias != -np.inf)


def _addmm(bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product + (bias if beta == 1 else beta * bias) if beta else product


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


LAYERS: dict[str, Callable[..., Any]] = {
    "addmm": _addmm,
    "convolution": _convolution,
    "embedding": _embedding,
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _embedding_bag),
    "_trilinear": _trilinear,
    **{f"max_pool{n}d_with_indices": functools.partial(_max_pool, n) for n in (2, 3)},
    **{f"avg_pool{n}d": functools.partial(_average_pool, n) for n in (2, 3)},
    **{f"_adaptive_avg_pool{n}d": functools.partial(_adaptive_pool, jnp.mean) for n in (2, 3)},
    **dict.fromkeys(
        ("adaptive_max_pool2d", "adaptive_max_pool3d"),
        lambda x, sizes: (_adaptive_pool(_first_largest, x, sizes),),
    ),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "_safe_softmax": _safe_softmax,
    "relu": jax.nn.relu,
    "hardtanh": lambda x, low=-1, high=1: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: (jax.nn.log_sigmoid(x),),
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "elu": lambda x, alpha=1, scale=1, input_scale=1: (
        scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))
    ),
}
