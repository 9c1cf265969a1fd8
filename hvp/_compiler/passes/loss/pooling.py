"""Max- and min-pooling through the index of each window's winner.

JAX's derivatives search every window again and scatter. The index is found once, takes a byte,
and makes both derivatives a plain selection. As in JAX's gradient, the first of equals wins.
"""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.config import Target
from hvp._compiler.ir.graph import Equation, Graph
from hvp._compiler.ir.interpreter import Value
from hvp._compiler.ir.strides import first_channel_axis
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.loss.substitution import EachEquation

Shape = tuple[int, ...]
Candidate = tuple[jax.Array, jax.Array]  # a value, and its place in the window

_MOST_TAPS = 27  # of an overlapping window, to compare one by one


def pool_by_winners(graph: Graph, context: Context) -> Graph:
    return EachEquation(["reduce_window_max", "reduce_window_min"], _pooled, context).edit(graph)


def _pooled(
    equation: Equation, operands: list[Value], target: Target
) -> tuple[jax.Array, str] | None:
    params, image, out = equation.params, operands[0].array, equation.outvars[0].aval
    window, strides = params["window_dimensions"], params["window_strides"]
    dilation = params["window_dilation"]
    tiles = window == strides and set(dilation) == {1}
    if set(params["base_dilation"]) != {1} or not jnp.issubdtype(out.dtype, jnp.floating):
        return None
    if 0 in (out.size, image.size) or (not tiles and math.prod(window) > _MOST_TAPS):
        return None

    is_max = equation.primitive.name == "reduce_window_max"
    edges = [
        (low, (count + (taps - 1) * gap // stride) * stride - extent - low, 0)
        for (low, _), count, stride, taps, gap, extent in zip(
            params["padding"], out.shape, strides, window, dilation, image.shape, strict=True
        )
    ]
    if any(low or high for low, high, _ in edges):
        image = lax.pad(image, np.array(-np.inf if is_max else np.inf, image.dtype), edges)
    order = list(range(out.ndim))
    channel = first_channel_axis(image.shape)
    if target.platform == "gpu" and channel and window[channel] == 1 < window[-1]:
        order.append(order.pop(channel))  # last, as the convolutions around it have them
    image = lax.transpose(image, order)
    counts, window, strides, dilation = (
        tuple(sizes[axis] for axis in order) for sizes in (out.shape, window, strides, dilation)
    )
    spans = tuple((taps - 1) * gap + 1 for taps, gap in zip(window, dilation, strict=True))
    tiled = _Tiles.of(image, strides)
    if tiles:
        winner = _winner_of_tiles(tiled.array, tiled.places(spans), tiled.inner, is_max)
    else:
        winner = _winner(_shifts(image, counts, spans, strides, dilation), spans, is_max)
    result = _picked(tiled, winner, counts, spans, dilation)
    shape = "×".join(str(taps) for taps in window if taps > 1)
    description = f"{'max' if is_max else 'min'}-pool {shape} by winner index"
    return lax.transpose(result, np.argsort(order).tolist()), description


class _Tiles(NamedTuple):
    """An image cut into tiles as large as the strides. A window starts at each tile."""

    array: jax.Array  # an axis with a stride above 1 is split in two
    strides: Shape
    inner: list[int]  # the axes within a tile

    @staticmethod
    def of(image: jax.Array, strides: Shape) -> "_Tiles":
        shape, inner = [], []
        for extent, stride in zip(image.shape, strides, strict=True):
            shape.append(extent // stride)
            if stride > 1:
                inner.append(len(shape))
                shape.append(stride)
        typed = jax.typeof(image).sharding  # Explicit axes must be told where they end up
        outer = iter(typed.spec)
        spec = [None if axis in inner else next(outer, None) for axis in range(len(shape))]
        sharding = typed.update(spec=jax.P(*spec)) if any(spec) else None
        return _Tiles(lax.reshape(image, shape, out_sharding=sharding), strides, inner)

    def part(self, corner: Shape, counts: Shape, spans: Shape) -> "_Tiles":
        """For each window, what it covers of the tile that starts at `corner` within it."""
        starts, sizes = [], []
        for first, count, span, stride in zip(corner, counts, spans, self.strides, strict=True):
            starts += [first // stride] + [0] * (stride > 1)
            sizes += [count] + [min(stride, span - first)] * (stride > 1)
        return self._replace(array=lax.slice(self.array, starts, np.add(starts, sizes).tolist()))

    def places(self, spans: Shape, first: int = 0) -> jax.Array:
        """Where in a window each entry of a tile lies, if the tile's corner lies at `first`."""
        shape = [size if axis in self.inner else 1 for axis, size in enumerate(self.array.shape)]
        steps = [math.prod(spans[axis + 1 :]) for axis, x in enumerate(self.strides) if x > 1]
        places = lax.full(shape, first, np.int32)
        for axis, step in zip(self.inner, steps, strict=True):
            places += lax.broadcasted_iota(np.int32, shape, axis) * step
        return places.astype(_index_type(spans))


def _index_type(spans: Shape) -> type:
    return np.int8 if math.prod(spans) < 128 else np.int32


def _picked(
    tiled: _Tiles, winner: jax.Array, counts: Shape, spans: Shape, dilation: Shape
) -> jax.Array:
    """Tile by tile, so that the gradient has one term for each, with no gaps to fill."""
    winner, terms = lax.expand_dims(winner, tiled.inner), []
    by_axis = zip(spans, dilation, tiled.strides, strict=True)
    starts = (sorted({tap - tap % step for tap in range(0, n, gap)}) for n, gap, step in by_axis)
    for corner in itertools.product(*starts):
        part = tiled.part(corner, counts, spans)
        is_winner = part.places(spans, _place(corner, spans)) == winner
        terms.append(jnp.where(is_winner, part.array, 0).sum(part.inner))
    return functools.reduce(jnp.add, terms)


def _place(point: Shape, spans: Shape) -> int:
    return int(np.ravel_multi_index(point, spans))


def _winner(candidates: dict[int, jax.Array], spans: Shape, is_max: bool) -> jax.Array:
    """The place of the first that is best. NaN wins, so that it is passed on.

    Comparing each with the window's maximum would not do. XLA may compute an entry once for the
    maximum and again for the comparison, with other rounding, and then none is equal.
    """
    (_, best), *others = lax.stop_gradient(candidates).items()
    winner = lax.full_like(best, 0, _index_type(spans))
    for place, candidate in others:
        is_no_better = candidate <= best if is_max else candidate >= best
        stays = is_no_better | jnp.isnan(best)
        best, winner = jnp.where(stays, best, candidate), jnp.where(stays, winner, place)
    return winner


def _winner_of_tiles(
    tiled: jax.Array, order: jax.Array, axes: list[int], is_max: bool
) -> jax.Array:
    """As `_winner`, but by a reduction, which XLA leaves in a kernel of its own.

    On a CPU it can move comparisons into a kernel that overwrites the image while they read it.
    """

    def better(one: Candidate, other: Candidate) -> Candidate:
        (a, i), (b, j) = one, other
        is_ahead = (a > b if is_max else a < b) | ((a != a) & (b == b))
        is_level = (a == b) | ((a != a) & (b != b))
        stays = is_ahead | (is_level & (i < j))
        return lax.select(stays, a, b), lax.select(stays, i, j)

    worst = np.array(-np.inf if is_max else np.inf, tiled.dtype)
    last = np.array(np.iinfo(order.dtype).max, order.dtype)
    values = lax.stop_gradient(tiled)
    places = order + lax.full_like(values, 0, order.dtype)
    return lax.reduce((values, places), (worst, last), better, axes)[1]


def _shifts(
    image: jax.Array, counts: Shape, spans: Shape, strides: Shape, dilation: Shape
) -> dict[int, jax.Array]:
    """For each tap's place in the window, the entries that all windows have there."""
    reach = np.multiply(np.subtract(counts, 1), strides) + 1
    return {
        _place(tap, spans): lax.slice(image, tap, (reach + tap).tolist(), strides)
        for tap in itertools.product(*map(range, [0] * len(spans), spans, dilation))
    }
