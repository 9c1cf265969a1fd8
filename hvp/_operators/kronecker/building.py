"""The passes over the data: one for the factors, and one for the corrected eigenvalues."""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.frontend.call import Call
from hvp._operators.kronecker import criterion
from hvp._operators.kronecker.checked import CheckedSums, placed
from hvp._operators.kronecker.effort import Extent
from hvp._operators.kronecker.examples import Layout
from hvp._operators.kronecker.factors import Spectra
from hvp._operators.kronecker.layers import Layer
from hvp._operators.kronecker.plan import KroneckerPlan, Treatment, describe
from hvp._operators.kronecker.tasks import Bases, Settings, Sums, Survey, Task
from hvp._params.space import Space, Vector
from hvp._problems.batches.problem import no_batches_error
from hvp._problems.direct import Direct
from hvp._runtime.caches import jit
from hvp._runtime.types import Array

_MOST_CONCAVITY = 1e-2
_HELD_IN_MEMORY = 16  # batches that are read ahead take at most one part in so many
_BYTES_AT_ONCE = 2**30  # of factors; their eigenvectors and the workspace take several times that
_ROUNDINGS = 4


class Factored(NamedTuple):
    space: Space
    layers: tuple[Layer, ...]
    bases: list[Bases]
    spectra: list[Spectra]
    eigenvalues: Vector  # each in the place of one entry of its layer
    plan: KroneckerPlan


class Builder(CheckedSums):
    def __init__(self, problem: Direct, settings: Settings, seed: Array) -> None:
        super().__init__(problem.options, settings, seed)
        self._calls, self._is_mean = problem.calls, problem.is_mean
        self._treatments: dict[Treatment, None] = {}
        self._extent = Extent()

    def build(self, corrected: bool) -> Factored:
        calls = self._after_looking_ahead()
        layers, seemed_few = self._layers or (), self._extent.is_few
        has_second = corrected and bool(layers)
        space, sums, rows = self._pass(calls, None, is_last=not has_second)
        if self._extent.is_few and not seemed_few:  # as most rows are masked
            self._treatments.clear()
            space, sums, rows = self._pass(iter(self._calls()), None, is_last=not has_second)
        bases, spectra, eigenvalues = _eigenbases(sums, rows, len(layers))
        if has_second:
            eigenvalues.clear()
            sums = self._pass(iter(self._calls()), bases, is_last=True)[1]
            eigenvalues = sums.eigenvalues
        values = placed(space, layers, sums.diagonal, eigenvalues)
        plan = describe(space, list(self._treatments), self._settings.largest_factor, corrected)
        return Factored(space, layers, bases, spectra, values, plan)

    def _after_looking_ahead(self) -> Iterator[tuple[Call, float]]:
        """The first pass's batches. Some are read at once, to learn whether there are few rows."""
        calls, held, size = iter(self._calls()), collections.deque[tuple[Call, float]](), 0
        for call, weight in calls:
            held.append((call, weight))
            survey = self._survey(call)
            self._extent = self._extent.plus(survey.output_rows, survey.work)
            size += sum(x.nbytes for x, i in zip(call.arrays, call.owners, strict=True) if i == 1)
            is_enough = size * _HELD_IN_MEMORY > call.target.memory or not self._extent.is_few
            if is_enough and len(held) > 1:  # a pass holds two anyway
                break
        else:
            self._extent = self._extent._replace(is_whole=True)
        return itertools.chain((held.popleft() for _ in range(len(held))), calls)

    def _pass(
        self, calls: Iterator[tuple[Call, float]], bases: list[Bases] | None, is_last: bool
    ) -> tuple[Space, Sums, dict[tuple[int, bool], int]]:
        total, rows, weights = Sums({}, {}, {}, {}), collections.Counter[tuple[int, bool]](), 0.0
        space, read = None, Extent()
        following = functools.cache(lambda: next(calls, None))
        while (current := following()) is not None:
            following.cache_clear()
            call, weight = current
            survey = self._survey(call)
            if read.batches == self._extent.batches:
                self._extent = self._extent.plus(survey.output_rows, survey.work)
            found = self._of_batch(call, survey, bases, is_last, read.batches, following)
            sums, checks, treatment = found
            if checks.concavity > _MOST_CONCAVITY:
                raise ValueError(
                    "KFAC needs a criterion that is convex in the outputs, but this one has "
                    "negative curvature. Let forward return the logits, and apply softmax in the "
                    "criterion."
                )
            self._treatments[treatment] = None
            read = read.plus(survey.output_rows, survey.work, float(checks.curved))
            space, weights = call.space, weights + weight
            rows.update(survey.rows_by_factor())
            # Inputs are averaged over all rows, and the rest is weighted as the loss is.
            total = _added(total, sums, weight, space)
        if space is None:
            raise no_batches_error()
        self._extent = read._replace(is_whole=True)
        share = 1 / weights if self._is_mean else 1
        return space, _added(Sums({}, {}, {}, {}), total, share, space), rows

    def _curvature(self, survey: Survey, layout: Layout) -> tuple[criterion.Method, int]:
        extent, samples, count = self._extent, self._settings.samples, layout.examples.count
        is_exact = samples is None and extent.affords_exact(count, survey.size // count)
        method = self._best_method(survey, is_exact)
        passes = survey.size // count if method == "blocks" else samples
        return method, passes or extent.samples(layout.is_coupled)

    def _wants_exact_factors(self) -> bool:
        return self._extent.is_few

    def _groups(self, survey: Survey, task: Task) -> int:
        count, has_rough = task.layout.examples.count, bool(survey.assignment.rough)
        return self._extent.groups(count, task.passes, has_rough)

    def _survey(self, call: Call) -> Survey:
        survey = super()._survey(call)
        self._layers = survey.assignment.layers
        return survey


def _added(total: Sums, more: Sums, weight: float, space: Space) -> Sums:
    if weight == 1 and not any(total):  # One batch needs no program for this, and no copy.
        return more
    return _joined(total, more, jax.device_put(np.array(weight, space.dtype)))


@functools.partial(jit, donate_argnums=0)
def _joined(total: Sums, more: Sums, weight: jax.Array) -> Sums:
    def add(old: Any, new: Any, by: Any) -> Any:
        return old | {key: old.get(key, 0) + by * array for key, array in new.items()}

    return Sums(*map(add, total, more, (1, weight, weight, weight)))


class _Orientation(NamedTuple):
    inputs: jax.Array
    slopes: jax.Array
    rows: jax.Array  # over which `inputs` is summed


def _eigenbases(
    sums: Sums, rows: Mapping[tuple[int, bool], int], count: int
) -> tuple[list[Bases], list[Spectra], dict[int, jax.Array]]:
    """Takes the factors of `count` layers out of `sums`, so that each is freed once it is done."""

    def taken(key: tuple[int, bool]) -> _Orientation:
        inputs = sums.inputs.pop(key)
        summed = jax.device_put(np.array(rows[key], inputs.dtype))
        return _Orientation(inputs, sums.slopes.pop(key), summed)

    found, waiting = [], []
    for number in range(count):
        waiting.append([taken(key) for key in ((number, False), (number, True)) if key in rows])
        if number == count - 1 or sum(x.nbytes for x in jax.tree.leaves(waiting)) > _BYTES_AT_ONCE:
            found += _diagonalized(waiting)
            waiting.clear()
    return [x[0] for x in found], [x[1] for x in found], dict(enumerate(x[2] for x in found))


@jit
def _diagonalized(layers: list[list[_Orientation]]) -> list[tuple[Bases, Spectra, jax.Array]]:
    found = []
    for traces, factors in map(_normalized, layers):
        (a, left), (g, right) = map(_spectrum, factors)
        a, g = traces[0][:, None] * a, traces[1][:, None] * g
        found.append(((left, right), (a, g), a[:, :, None] * g[:, None]))
    return found


def _normalized(layer: list[_Orientation]) -> tuple[list[jax.Array], list[jax.Array]]:
    """The traces of a layer's two factors, and those factors with a trace of 1.

    The Kronecker products of two orientations are replaced by the one with the same partial traces.
    """

    def trace_of(factor: jax.Array) -> jax.Array:
        return factor.sum(-1) if factor.ndim == 2 else jnp.trace(factor, axis1=1, axis2=2)

    def scaled(factor: jax.Array, share: jax.Array) -> jax.Array:
        by = jnp.where(trace_of(factor) > 0, share / trace_of(factor), 0)
        return factor * by.reshape(-1, *[1] * (factor.ndim - 1))

    traces = [trace_of(a) / count * trace_of(g) for a, g, count in layer]
    total = functools.reduce(jnp.add, traces)
    # A layer without slopes, as LoRA's first is before training, still has its inputs.
    shares = [jnp.where(total > 0, x / total, 1 / len(layer)) for x in traces]
    first = trace_of(layer[0].inputs) / layer[0].rows
    second = jnp.where(first > 0, total / first, trace_of(layer[0].slopes))
    sides = ([pair[side ^ turn] for turn, pair in enumerate(layer)] for side in (0, 1))
    return [first, second], [functools.reduce(jnp.add, map(scaled, side, shares)) for side in sides]


def _spectrum(factor: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    if factor.ndim == 2 or factor.shape[-1] == 1:
        return factor.reshape(len(factor), -1), None
    values, axes = jnp.linalg.eigh(factor)
    # What rounding leaves of a zero would outweigh a small damping.
    noise = _ROUNDINGS * np.finfo(factor.dtype).eps * values[:, -1:]
    return jnp.where(values > noise, values, 0), axes
