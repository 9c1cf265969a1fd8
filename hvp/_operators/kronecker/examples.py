"""Which example each output belongs to, and each row of each site.

The squares of the examples' gradients add up to the Gauss-Newton matrix only if the criterion keeps
the examples apart, and each row's slope comes from one example. Sizes give a first guess at that,
which every batch puts to a test: when each example's cotangent is scaled by its own power of two,
each row's slope must scale by its owner's. The same test measures the owners if the guess fails.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._params.space import Vector

Shape = tuple[int, ...]

_EXPONENTS = np.arange(-16, 16)
SCALES = np.concatenate([2.0**_EXPONENTS, -(2.0**_EXPONENTS)])  # they change no rounding
_NEGLIGIBLE = 1e-6  # of a site's largest slope
_MOST_PADDING, _FEW_ROWS = 4, 2**12  # a table may list that many times the rows, or that many


@dataclass(frozen=True)
class Examples:
    """Index i along an output's axis belongs to the example `i // run % count`."""

    count: int
    places: tuple[tuple[int, int], ...]  # the axis and the run, for each output

    def spread(self, values: Any, shapes: Sequence[Shape]) -> list[Any]:
        """Arrays that broadcast to the outputs, from one value for each example."""
        if self.count == 1:
            return [values.reshape((1,) * len(shape)) for shape in shapes]
        return [
            values[np.arange(shape[axis]) // run % self.count].reshape(_along(axis, shape))
            for shape, (axis, run) in zip(shapes, self.places, strict=True)
        ]

    def scaled(self, values: jax.Array, vector: Vector) -> Vector:
        factors = self.spread(values.astype(vector[0].dtype), [x.shape for x in vector])
        return tuple(map(jnp.multiply, factors, vector))

    def joined(self, vector: Vector) -> jax.Array:
        """The outputs as one row for each example."""
        parts = zip(vector, self._folded(vector), strict=True)
        rows = [x.reshape(shape).swapaxes(0, 1).reshape(self.count, -1) for x, shape in parts]
        return jnp.concatenate(rows, axis=1)

    def apart(self, rows: jax.Array, like: Vector) -> Vector:
        return tuple(jax.linear_transpose(self.joined, like)(rows)[0])

    def _folded(self, vector: Vector) -> Iterator[Shape]:
        for x, (axis, run) in zip(vector, self.places, strict=True):
            after = run * math.prod(x.shape[axis + 1 :])
            yield x.size // max(self.count * after, 1), self.count, after


@dataclass(frozen=True)
class Regular:
    """Row i of a site belongs to the example `i // run % count`."""

    run: int


@dataclass(frozen=True)
class Listed:
    """A table of shape (groups, examples, width) lists the rows, padded with one past the last."""

    width: int


Owners = Regular | Listed | None
"""None stands for rows that serve several examples, or that fit no table."""


class Rows(NamedTuple):
    """The rows of a site, as far as sizes tell."""

    site: int
    groups: int
    steps: Shape  # of the scans that use the same weights at each step
    axes: Shape

    @property
    def total(self) -> int:
        return math.prod(self.steps + self.axes)


class Layout(NamedTuple):
    examples: Examples
    owners: tuple[tuple[int, Owners], ...]  # by site
    is_coupled: bool = False  # whether the criterion has made the batch into one example


def likely_count(outputs: Sequence[Shape], given: Sequence[Shape]) -> int:
    """The outputs' first axis, unless that seems to join the examples and their tokens."""
    length = math.gcd(*(shape[0] if shape else 1 for shape in outputs)) or 1
    if any(shape[:1] == (length,) for shape in given):
        return length
    firsts = (shape[0] for shape in given if len(shape) > 1 and shape[0] > 1)
    return next((size for size in firsts if not length % size), length)


def candidates(outputs: Sequence[Shape], likely: int, sizes: Collection[int]) -> list[Examples]:
    """The ways in which the outputs may hold one of these numbers of examples, likeliest first."""

    def places(shape: Shape, count: int) -> list[tuple[int, int]]:
        whole = [(axis, 1) for axis, size in enumerate(shape) if size == count]
        is_joined = bool(shape) and shape[0] > count and not shape[0] % count
        return [*whole, (0, shape[0] // count), (0, 1)] if is_joined else whole

    found = [_leading(outputs, likely)]
    for count in sorted(set(sizes) - {0, 1}, reverse=True):
        if all(each := [places(shape, count) for shape in outputs]):
            found += [
                Examples(count, tuple(x[min(number, len(x) - 1)] for x in each))
                for number in range(max(map(len, each)))
            ]
    return list(dict.fromkeys(found))


def _leading(outputs: Sequence[Shape], count: int) -> Examples:
    return Examples(count, tuple((0, max(math.prod(x[:1]) // count, 1)) for x in outputs))


def guessed(examples: Examples, sites: Sequence[Rows]) -> Layout:
    """A site whose sizes suggest nothing is left out."""
    count, owners = examples.count, []
    for rows in sites:
        sizes = rows.steps + rows.axes
        order = [*range(len(rows.steps), len(sizes)), *range(len(rows.steps))]
        fitting = sorted((i for i in order if not sizes[i] % count), key=lambda i: sizes[i] > count)
        if rows.total and not rows.total % count:
            start = fitting[0] if fitting and count > 1 else 0
            owners.append((rows.site, Regular(math.prod(sizes[start:]) // count)))
    return Layout(examples, tuple(owners))


def as_one(outputs: Sequence[Shape], sites: Sequence[Rows]) -> Layout:
    """The layout that always holds, with the whole batch as one example."""
    owners = tuple((rows.site, Regular(max(rows.total, 1))) for rows in sites)
    return Layout(_leading(outputs, 1), owners, is_coupled=True)


def by_example(rows: jax.Array, owners: Owners, table: jax.Array | None, count: int) -> jax.Array:
    """From (groups, rows, size) to (examples, groups, rows, size). Shared rows stay together."""
    groups, _, size = rows.shape
    if owners is None:
        return rows[None]
    if isinstance(owners, Regular):
        folded = rows.reshape(groups, -1, count, owners.run, size)
        return jnp.moveaxis(folded, 2, 0).reshape(count, groups, -1, size)
    return jax.vmap(lambda x, i: x.at[i].get(mode="fill", fill_value=0), out_axes=1)(rows, table)


def mismatch(
    plain: jax.Array, scaled: jax.Array, scales: jax.Array, owners: Owners, table: jax.Array | None
) -> jax.Array:
    """How far the rows' slopes, of shape (groups, rows), are from following their owners."""
    if isinstance(owners, Regular):
        undone = 1 / scales[np.arange(plain.shape[1]) // owners.run % len(scales)][None]
    else:
        unlisted = jnp.full(plain.shape[1], 2.0**31, plain.dtype)  # they must have no slope
        undone = jax.vmap(lambda i: unlisted.at[i].set(1 / scales[:, None], mode="drop"))(table)
    gap, size = (jnp.max(jnp.abs(x), initial=0) for x in (scaled * undone - plain, plain))
    return jnp.where(gap == 0, 0, gap / size)


Probe = Callable[[list[list[np.ndarray]]], tuple[float, Mapping[int, np.ndarray]]]
"""From scales along each axis of each output, to the criterion's coupling and the rows' slopes."""


class Measurement:
    """The owners of one batch's rows."""

    def __init__(self, probe: Probe, outputs: Sequence[Shape], tolerance: float) -> None:
        self._probe, self._outputs, self._tolerance = probe, outputs, tolerance
        self._plain = self._scaled(_leading(outputs, 1), np.ones(1))[1]

    def layout(
        self, options: Sequence[Examples], sites: Sequence[Rows], before: Layout | None
    ) -> tuple[Layout, dict[int, np.ndarray]]:
        """The layout in which the fewest sites mix examples, and its tables.

        Owners only get more general than those measured `before`, so that compiling ends.
        """
        best, to_beat = None, -1
        for examples in options:
            labels = self._labels(examples)
            if labels is not None and len(labels) > to_beat:
                best, to_beat = (examples, labels), len(labels)
            elif best is None:  # a criterion may keep things apart that are no examples
                to_beat = len(sites) // 2
            if to_beat == len(sites):
                break
        if best is None:
            return as_one(self._outputs, sites), {}
        examples, labels = best
        earlier = dict(before.owners) if before and before.examples == examples else {}
        owners, tables = dict(guessed(examples, sites).owners), dict[int, np.ndarray]()
        for site, plain in self._plain.items():
            if site not in labels or earlier.get(site, ()) is None:
                owners[site] = None
                continue
            clear = np.abs(plain) > _NEGLIGIBLE * np.abs(plain).max(initial=0)
            known = earlier.get(site, owners.get(site))
            found = _regular(np.where(clear, labels[site], -1), examples.count, known)
            if isinstance(known, Listed) or found is None:
                least = known.width if isinstance(known, Listed) else 0
                table = _table(labels[site], examples.count, least)
                owners[site] = None if table is None else Listed(table.shape[-1])
                tables |= {} if table is None else {site: table}
            else:
                owners[site] = found
        return Layout(examples, tuple(sorted(owners.items()))), tables

    def _labels(self, examples: Examples) -> dict[int, np.ndarray] | None:
        """Each row's example or -1, for the sites that mix none. None if the criterion does."""
        labels = {site: np.zeros(x.shape, int) for site, x in self._plain.items()}
        unit, base = 1, len(SCALES)
        while unit < examples.count:  # each backward pass tells one digit
            digits = np.arange(examples.count) // unit % base
            coupling, slopes = self._scaled(examples, SCALES[digits])
            if not coupling <= self._tolerance:
                return None
            for site in list(labels):
                if (digit := self._digit(self._plain[site], slopes[site])) is None:
                    del labels[site]
                else:
                    labels[site] += unit * digit
            unit *= base
        return {
            site: np.where((self._plain[site] != 0) & (x < examples.count), x, -1)
            for site, x in labels.items()
        }

    def _digit(self, plain: np.ndarray, scaled: np.ndarray) -> np.ndarray | None:
        with np.errstate(all="ignore"):
            ratio = np.nan_to_num(scaled / plain, nan=1)
            exponent = np.clip(np.rint(np.log2(np.abs(ratio))), *_EXPONENTS[[0, -1]])
            digit = exponent.astype(int) - _EXPONENTS[0] + len(_EXPONENTS) * (ratio < 0)
            gap = np.abs(scaled / SCALES[digit] - plain).max(initial=0)
        return digit if gap <= self._tolerance * np.abs(plain).max(initial=0) else None

    def _scaled(self, examples: Examples, values: np.ndarray) -> tuple[float, Mapping[int, Any]]:
        factors = [[np.ones(size) for size in shape] for shape in self._outputs]
        if examples.count > 1:
            spread = examples.spread(values, self._outputs)
            for own, (axis, _), x in zip(factors, examples.places, spread, strict=True):
                own[axis] = x.ravel()
        return self._probe(factors)


def _regular(labels: np.ndarray, count: int, preferred: Owners) -> Regular | None:
    total = labels.shape[1]
    each = 0 if total % count else total // count
    runs = [run for run in range(each, 0, -1) if not each % run]
    for run in [preferred.run, *runs] if isinstance(preferred, Regular) else runs:
        if ((labels < 0) | (labels == np.arange(total) // run % count)).all():
            return Regular(run)
    return None


def _table(labels: np.ndarray, count: int, least: int) -> np.ndarray | None:
    groups, total = labels.shape
    most = max(int(np.bincount(x[x >= 0], minlength=1).max()) for x in labels)
    width = least if 0 < most <= least else max(most, 2 * least, 1)
    if count * width > max(_MOST_PADDING * total, _FEW_ROWS):
        return None
    table = np.full((groups, count, width), total, np.int32)
    for own, x in zip(table, labels, strict=True):
        rows = np.argsort(x, kind="stable")[np.sum(x < 0) :]
        own[x[rows], np.arange(len(rows)) - np.searchsorted(x[rows], x[rows])] = rows
    return table


def _along(axis: int, shape: Shape) -> Shape:
    return tuple(size if i == axis else 1 for i, size in enumerate(shape))
