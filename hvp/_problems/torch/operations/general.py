"""ATen's general operations in JAX, by name. A result is then cast to the dtype that PyTorch gave.

Arguments have ATen's names, since some come as keywords.
"""

# ruff: noqa: A002

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.passes.loss.widening import is_narrower, widen
from hvp._problems.torch.operations.activations import clamp, flat_where

Array = jax.Array
Dims = int | Sequence[int] | None

TYPED = frozenset(
    """_efficientzerotensor arange cumprod cumsum empty empty_like empty_strided full full_like
    mean prod scalar_tensor sum""".split()
)
"""These are always told the dtype of their result."""


def dtype_of(name: str) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(name))


def _axes(x: Array, dim: Dims) -> Any:
    """For ATen, no axis means all of them."""
    return dim if x.ndim and dim != () else None


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, dim: Dims = None, keepdim: bool = False, dtype: str = "") -> Array:
        return function(x.astype(dtype_of(dtype)) if dtype else x, _axes(x, dim), keepdims=keepdim)

    return reduce


def _extreme(value: Any, place: Any, of_two: Any) -> Callable[..., Any]:
    """Along an axis the gradient goes to one winner. Over everything, ties share it."""

    def find(x: Array, dim: Any = None, keepdim: bool = False) -> Any:
        if not isinstance(dim, int):
            return value(x) if dim is None else of_two(x, dim)
        index = place(x, dim, keepdims=True)
        found = jnp.take_along_axis(x, index, dim), index
        return found if keepdim else tuple(part.squeeze(dim) for part in found)

    return find


def _comparison(compare: Callable[..., Array]) -> Callable[..., Array]:
    """In a widened model, a number such as -10000 can come back rounded or not. Both equal it.

    Infinity is looked for in float32 too, so that a table that overflows stays as written.
    """

    def run(x: Array, other: Any) -> Array:
        if isinstance(other, int | float) and is_narrower(x.dtype):
            with np.errstate(over="ignore"):
                rounded = float(np.float32(other).astype(x.dtype))
            if rounded != other or math.isinf(other):
                return jnp.where(x == rounded, compare(0, 0), compare(widen(x), other))
        return compare(x, other)

    return run


def _divide(a: Array, b: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "trunc":
        return jnp.sign(a) * jnp.sign(b) * (jnp.abs(a) // jnp.abs(b))
    return jnp.floor_divide(a, b) if rounding_mode else jnp.true_divide(a, b)


def _power(base: Array, exponent: Any) -> Array:
    is_whole = isinstance(exponent, float) and exponent.is_integer()
    return jnp.power(base, int(exponent) if is_whole else exponent)


def _norm(
    x: Array, ord: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    if ord == 0 or math.isinf(ord):
        reduce: Any = jnp.count_nonzero if ord == 0 else jnp.max if ord > 0 else jnp.min
        return reduce(_absolute(x), _axes(x, dim), keepdims=keepdim)
    if ord != 2:
        powers = flat_where(x == 0, lambda size: _power(size, ord), _absolute(x))
        total = jnp.sum(powers, _axes(x, dim), keepdims=keepdim)
        return flat_where(total == 0, lambda total: _power(total, 1 / ord), total)
    squares = jnp.sum((x * x.conj()).real, _axes(x, dim), keepdims=keepdim)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def _absolute(x: Array) -> Array:
    """Its slope at 0 is 0."""
    return _norm(jnp.stack([x.real, x.imag]), dim=0) if jnp.iscomplexobj(x) else x * jnp.sign(x)


def _hypot(a: Array, b: Array) -> Array:
    """`jnp.hypot` takes absolute values, so it has no curvature where one side is 0."""
    scale = lax.stop_gradient(jnp.maximum(abs(a), abs(b)))
    scale = jnp.where((scale == 0) | jnp.isinf(scale), 1, scale)
    return scale * _norm(jnp.stack([a / scale, b / scale]), dim=0)


def _variance(x: Array, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Array:
    return jnp.var(x, _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


def _deviation(x: Array, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Array:
    """PyTorch finds exactly 0 for equal entries, whatever the rounding of their mean."""
    variance = _variance(x, dim, correction, keepdim)
    if not jnp.iscomplexobj(x):
        variance *= jnp.ptp(lax.stop_gradient(x), _axes(x, dim), keepdims=keepdim) != 0
    return flat_where(variance == 0, jnp.sqrt, variance)


def _with_mean(spread: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    return lambda x, dim=None, correction=None, keepdim=False: (
        spread(x, dim, correction, keepdim),
        jnp.mean(x, _axes(x, dim), keepdims=keepdim),
    )


def _item(results: Sequence[Any], place: int) -> Any:
    """A result that is seldom used is given as a function, which spares tracing it."""
    return results[place]() if callable(results[place]) else results[place]


def _along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), index)


def _indices(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _expand(x: Array, size: Sequence[int]) -> Array:
    own = (1,) * (len(size) - x.ndim) + x.shape
    return jnp.broadcast_to(
        x, [old if new == -1 else new for old, new in zip(own, size, strict=True)]
    )


def _squeeze(x: Array, dim: Dims = None) -> Array:
    if dim is None or not x.ndim:
        return x.squeeze()
    return x.squeeze([axis for axis in np.atleast_1d(dim).tolist() if x.shape[axis] == 1])


def _cat(arrays: Sequence[Array], dim: int = 0) -> Array:
    return jnp.concatenate([x for x in arrays if x.shape != (0,)] or arrays[:1], dim)


def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    reached = tuple(
        slice(None if axis == dim % x.ndim else n) for axis, n in enumerate(index.shape)
    )
    return jnp.take_along_axis(x[reached], index, dim)


def _scatter(method: str) -> Callable[..., Array]:
    def scatter(x: Array, dim: int, index: Array, source: Any) -> Array:
        places = list(jnp.indices(index.shape, sparse=True))
        places[dim] = index
        source = source[tuple(map(slice, index.shape))] if np.ndim(source) else source
        return getattr(x.at[tuple(places)], method)(jnp.asarray(source).astype(x.dtype))

    return scatter


def _scatter_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool = True
) -> Array:
    method, neutral = _SCATTERED[reduce]
    if jnp.issubdtype(x.dtype, jnp.integer) and neutral:
        neutral = np.iinfo(x.dtype).max if neutral > 0 else np.iinfo(x.dtype).min
    start = x if include_self else _scatter("set")(x, dim, index, neutral)
    result = _scatter(method)(start, dim, index, source)
    if reduce != "mean":
        return result
    return result / jnp.maximum(_scatter("add")(jnp.full_like(x, include_self), dim, index, 1), 1)


_SCATTERED = {
    "sum": ("add", 0), "mean": ("add", 0), "amax": ("max", -np.inf), "amin": ("min", np.inf),
}  # fmt: skip


def _masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    places = jnp.cumsum(mask.ravel()).reshape(mask.shape) - 1
    return jnp.where(mask, source.ravel()[places], x) if source.size else x


def _unfold(x: Array, dim: int, size: int, step: int) -> Array:
    windows = jnp.arange(0, x.shape[dim] - size + 1, step)[:, None] + jnp.arange(size)
    return jnp.moveaxis(x[_along(x, dim, windows)], dim % x.ndim + 1, -1)


def _diagonal_scatter(
    x: Array, source: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Array:
    steps = np.arange(source.shape[-1])
    moved = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    moved = moved.at[..., steps + max(-offset, 0), steps + max(offset, 0)].set(source)
    return jnp.moveaxis(moved, (-2, -1), (dim1, dim2))


def _addresses(size: Sequence[int], stride: Sequence[int], storage_offset: Any = None) -> Array:
    steps = map(jnp.multiply, jnp.indices(size, sparse=True), stride)
    return sum(steps, jnp.asarray(storage_offset or 0))


def _as_strided_scatter(x: Array, source: Array, *view: Any, order: Sequence[int]) -> Array:
    """The backward of an update to a slice runs this. `order` is that of x's axes in memory."""
    stored = x.transpose(order)
    updated = stored.ravel().at[_addresses(*view)].set(source)
    return updated.reshape(stored.shape).transpose(np.argsort(order).tolist())


def _histogram(x: Array, bins: int = 100, min: float = 0, max: float = 0) -> Array:
    return jnp.histogram(x, bins, None if min == max else (min, max))[0]


def _index_put(x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    if len(indices) == 1 and indices[0].dtype == bool and values.size == 1:
        mask = indices[0].reshape(indices[0].shape + (1,) * (x.ndim - indices[0].ndim))
        return jnp.where(mask, x + values if accumulate else values, x)
    place = x.at[_indices(indices)]
    return place.add(values) if accumulate else place.set(values)


def _pad(x: Array, pad: Sequence[int], value: float = 0) -> Array:
    edges = [(pad[i], pad[i + 1], 0) for i in range(0, len(pad), 2)]
    edges += [(0, 0, 0)] * (x.ndim - len(edges))
    return lax.pad(x, np.array(value, x.dtype), edges[::-1])


def _topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    index = jnp.moveaxis(lax.top_k(jnp.moveaxis(x if largest else -x, dim, -1), k)[1], -1, dim)
    return jnp.take_along_axis(x, index, dim), index


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    index = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, index, dim), index


def _arange(start: float, end: float | None = None, step: float = 1, *, dtype: str) -> Array:
    start, end = (0, start) if end is None else (start, end)
    kind = np.float32 if is_narrower(dtype_of(dtype)) else dtype_of(dtype)
    return start + step * jnp.arange(math.ceil((end - start) / step), dtype=kind)


def _slice(start: int | None, end: int | None, step: int) -> slice:
    return slice(start, None if end is not None and end >= 2**31 - 1 else end, step)


_COMPARED = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip
_RENAMED = {
    "mul": "multiply", "neg": "negative", "bitwise_not": "invert",
    "mm": "matmul", "bmm": "matmul", "mv": "matmul", "dot": "matmul", "permute": "transpose",
    "view": "reshape", "_unsafe_view": "reshape", "unsqueeze": "expand_dims", "repeat": "tile",
}  # fmt: skip
_SAME = """acos acosh asin asinh atan atanh bitwise_and bitwise_or bitwise_xor ceil cos cosh
exp exp2 expm1 flip floor fmod isinf isnan log log10 log1p log2 logaddexp logical_and logical_not
logical_or logical_xor maximum minimum remainder round sign sin sinh sqrt tan tanh trunc where"""

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _SAME.split()},
    **{name: getattr(jnp, own) for name, own in _RENAMED.items()},
    **{name: _comparison(getattr(jnp, own)) for name, own in _COMPARED.items()},
    **{
        name: _reduction(getattr(jnp, name))
        for name in "sum mean prod amax amin any all argmax argmin".split()
    },
    **dict.fromkeys(("alias", "clone", "detach", "_to_copy", "lift_fresh_copy"), lambda x, **_: x),
    "getitem": _item,
    "stop_gradient": lax.stop_gradient,
    "keep_rounding": lambda x: lax.reduce_precision(x, (kind := jnp.finfo(x)).nexp, kind.nmant),
    # Arithmetic
    "abs": _absolute,
    "add": lambda a, b, alpha=1: jnp.add(a, b if alpha == 1 else alpha * b),
    "sub": lambda a, b, alpha=1: jnp.subtract(a, b if alpha == 1 else alpha * b),
    "div": _divide,
    "pow": _power,
    "clamp": clamp,
    "atan2": lambda y, x: flat_where((x == 0) & (y == 0), jnp.arctan2, y, x),
    "hypot": _hypot,
    "xlogy": lambda x, y: x * jnp.log(jnp.where((x == 0) & ((y <= 0) | (y == np.inf)), 1, y)),
    "special_xlog1py": lambda x, y: x * jnp.log1p(jnp.where((x == 0) & (y <= -1), 0, y)),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: lax.rsqrt(x * 1.0),
    "erf": jax.scipy.special.erf,
    "erfc": jax.scipy.special.erfc,
    "erfinv": jax.scipy.special.erfinv,
    "lgamma": jax.scipy.special.gammaln,
    "digamma": jax.scipy.special.digamma,
    # Reductions
    "max": _extreme(jnp.max, jnp.argmax, jnp.maximum),
    "min": _extreme(jnp.min, jnp.argmin, jnp.minimum),
    "logsumexp": _reduction(jax.nn.logsumexp),
    "var": _variance,
    "std": _deviation,
    "var_mean": _with_mean(_variance),
    "std_mean": _with_mean(_deviation),
    "linalg_vector_norm": _norm,
    "cumsum": lambda x, dim, dtype: jnp.cumsum(x.astype(dtype_of(dtype)), dim),
    "cumprod": lambda x, dim, dtype: jnp.cumprod(x.astype(dtype_of(dtype)), dim),
    "logcumsumexp": lambda x, dim: lax.cumlogsumexp(x, dim % x.ndim),
    "histc": _histogram,
    "topk": _topk,
    "sort": _sort,
    # New arrays
    "arange": _arange,
    "scalar_tensor": lambda value, dtype: jnp.full((), value, dtype_of(dtype)),
    "full": lambda size, value, dtype: jnp.full(size, value, dtype_of(dtype)),
    "full_like": lambda x, value, dtype: jnp.full(x.shape, value, dtype_of(dtype)),
    "empty_like": lambda x, dtype: jnp.zeros(x.shape, dtype_of(dtype)),
    **dict.fromkeys(
        ("empty", "empty_strided", "_efficientzerotensor"),
        lambda size, *_, dtype: jnp.zeros(size, dtype_of(dtype)),
    ),
    "new_empty_strided": lambda x, size, *_, **__: jnp.zeros(size),
    "_new_zeros_with_same_feature_meta": lambda x, other, self_num_batch_dims=0: jnp.zeros(
        x.shape[:self_num_batch_dims] + other.shape
    ),
    "triu_indices": lambda rows, columns, offset=0, **_: np.stack(
        np.triu_indices(rows, offset, columns)
    ),
    "resize": jnp.resize,  # What an observer adds to a buffer, it then overwrites.
    "copy": lambda x, source, *_: jnp.broadcast_to(source, x.shape),
    # Arrangement
    "expand": _expand,
    "squeeze": _squeeze,
    "cat": _cat,
    "roll": lambda x, shifts, dims=(): jnp.roll(x, tuple(shifts), tuple(dims) or None),
    "constant_pad_nd": _pad,
    "split_with_sizes": lambda x, sizes, dim=0: jnp.split(
        x, list(itertools.accumulate(sizes))[:-1], dim
    ),
    "diagonal": jnp.diagonal,
    "unfold": _unfold,
    # Indexing
    "select": lambda x, dim, index: lax.index_in_dim(x, index % x.shape[dim], dim % x.ndim, False),
    "slice": lambda x, dim=0, start=None, end=None, step=1: x[
        _along(x, dim, _slice(start, end, step))
    ],
    "select_scatter": lambda x, source, dim, index: x.at[_along(x, dim, index)].set(source),
    "slice_scatter": lambda x, source, dim=0, start=None, end=None, step=1: x.at[
        _along(x, dim, _slice(start, end, step))
    ].set(source),
    "as_strided": lambda x, *view, order: x.transpose(order).ravel()[_addresses(*view)],
    "as_strided_scatter": _as_strided_scatter,
    "diagonal_scatter": _diagonal_scatter,
    "index": lambda x, indices: x[_indices(indices)],
    "index_put": _index_put,
    "index_select": lambda x, dim, index: x[_along(x, dim, index.reshape(-1))],
    "gather": _gather,
    "scatter": _scatter("set"),
    "scatter_add": _scatter("add"),
    "scatter_reduce": _scatter_reduce,
    "masked_scatter": _masked_scatter,
}
