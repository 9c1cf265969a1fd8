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

    def reduce(arrays: Any, starts: Any, combine: Any, edges: Any = edges) -> Any:
        lead = (1,) * (jax.tree.leaves(arrays)[0].ndim - rank - 1)
        window, steps, gaps = ((*lead, *sizes, 1) for sizes in (kernel, stride, dilation))
        around = [*[(0, 0)] * len(lead), *edges, (0, 0)]
        moved = jax.tree.map(lambda array: jnp.moveaxis(array, len(lead), -1), arrays)
        starts = jax.tree.map(lambda start, array: np.array(start, array.dtype), starts, arrays)
        found = lax.reduce_window(moved, starts, combine, window, steps, around, None, gaps)
        return jax.tree.map(lambda array: jnp.moveaxis(array, -1, len(lead)), found)

    return reduce, edges


def _max_pool(
    rank: int,
    x: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Array, Callable[[], Array]]:
    reduce = _windows(x, rank, kernel, stride, padding, dilation, ceil_mode)[0]

    def winners() -> Array:
        return reduce((lax.stop_gradient(x), _places(x, rank)), (-np.inf, x.size), _first_winner)[1]

    return reduce(x, -np.inf, lax.max), winners


def _places(x: Array, rank: int) -> Array:
    """PyTorch numbers the entries within each image."""
    image = x.shape[-rank:]
    return jnp.broadcast_to(jnp.arange(math.prod(image)).reshape(image), x.shape)


def _first_winner(one: Sequence[Array], other: Sequence[Array]) -> tuple[Array, Array]:
    (a, i), (b, j) = one, other
    stays = (a > b) | ((a == b) & (i < j))
    return lax.select(stays, a, b), lax.select(stays, i, j)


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


def _adaptive_max_pool(x: Array, sizes: Sizes) -> tuple[Array, Callable[[], Array]]:
    def pool(x: Array) -> Array:
        return _adaptive_pool(_first_largest, x, sizes)

    def winners() -> Array:
        """The pool's derivative picks each winner's entry from a tangent."""
        wide = lax.stop_gradient(x).astype(jnp.promote_types(x.dtype, np.float32))
        return jax.jvp(pool, (wide,), (_places(x, len(sizes)).astype(wide.dtype),))[1]

    return pool(x), winners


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


def _embedding_renorm(weight: Array, indices: Array, max_norm: float, norm_type: Any) -> Array:
    rows = weight[indices]
    lengths = jnp.linalg.vector_norm(lax.stop_gradient(rows), axis=-1, keepdims=True, ord=norm_type)
    factors = jnp.where(lengths > max_norm, max_norm / (lengths + 1e-7), 1)
    return weight * jnp.ones_like(weight[:, :1]).at[indices].set(factors)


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


LAYERS: dict[str, Callable[..., Any]] = {
    "addmm": _addmm,
    "convolution": _convolution,
    "embedding": _embedding,
    "embedding_renorm": _embedding_renorm,
    "_trilinear": _trilinear,
    **{f"max_pool{n}d_with_indices": functools.partial(_max_pool, n) for n in (2, 3)},
    **{f"avg_pool{n}d": functools.partial(_average_pool, n) for n in (2, 3)},
    **{f"_adaptive_avg_pool{n}d": functools.partial(_adaptive_pool, jnp.mean) for n in (2, 3)},
    **dict.fromkeys(("adaptive_max_pool2d", "adaptive_max_pool3d"), _adaptive_max_pool),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "_safe_softmax": _safe_softmax,
}
