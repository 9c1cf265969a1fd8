"""The passes over the data: one for the factors, and one for the corrected eigenvalues."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.backend import Program
from hvp._compiler.frontend.call import Call
from hvp._compiler.frontend.objective import Objective
from hvp._operators.kronecker import criterion, examples
from hvp._operators.kronecker.effort import Extent
from hvp._operators.kronecker.examples import Layout, Measurement
from hvp._operators.kronecker.factors import Spectra
from hvp._operators.kronecker.layers import Layer
from hvp._operators.kronecker.plan import KroneckerPlan, Treatment, describe
from hvp._operators.kronecker.statistics import (
    Bases,
    BatchStatistics,
    Checks,
    Given,
    Settings,
    Sums,
    Survey,
    Task,
)
from hvp._params.space import Space, Vector, jit_on_mesh
from hvp._problems.batches.problem import no_batches_error
from hvp._problems.direct import Direct
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.types import Array, PyTree

_MOST_MISFIT, _MOST_CONCAVITY = 1e-2, 1e-2
_MOST_MISMATCH, _MOST_MISMATCH_IN_TF32 = 1e-3, 1e-2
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


class _Belief(NamedTuple):
    """About the batches of one survey. It holds until one of them refutes it."""

    layout: Layout
    tables: dict[int, np.ndarray]
    is_measured: bool


class Builder:
    def __init__(self, problem: Direct, settings: Settings, seed: Array) -> None:
        self._calls, self._is_mean, self._seed = problem.calls, problem.is_mean, seed
        # A limit follows the free memory, and would only make equal calls trace again.
        self._options, self._settings = replace(problem.options, memory_limit=None), settings
        self._layers: tuple[Layer, ...] | None = None
        self._refuted: set[criterion.Method] = set()
        self._beliefs: dict[Survey, _Belief] = {}
        self._treatments: dict[Treatment, None] = {}
        self._latest: BatchStatistics | None = None
        self._extent, self._draws = Extent(), 0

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
        values = _placed(space, layers, sums.diagonal, eigenvalues)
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
            sums, curved = self._of_batch(call, survey, bases, is_last, read.batches, following)
            read = read.plus(survey.output_rows, survey.work, curved)
            space, weights = call.space, weights + weight
            rows.update(survey.rows_by_factor())
            # Inputs are averaged over all rows, and the rest is weighted as the loss is.
            total = _joined(total, sums, jax.device_put(np.array(weight, space.dtype)))
        if space is None:
            raise no_batches_error()
        self._extent = read._replace(is_whole=True)
        share = np.array(1 / weights if self._is_mean else 1, space.dtype)
        return space, _joined(Sums({}, {}, {}, {}), total, jax.device_put(share)), rows

    def _of_batch(
        self,
        call: Call,
        survey: Survey,
        bases: list[Bases] | None,
        is_last: bool,
        number: int,
        meanwhile: Callable[[], object],
    ) -> tuple[Sums, float]:
        """Also the share of outputs with curvature. `meanwhile` runs while the device works."""
        self._draws += 1
        tolerance, was_measured = self._tolerance(call), False
        if survey not in self._beliefs:
            guess = examples.guessed(survey.candidates[0], survey.sites)
            self._beliefs[survey] = _Belief(guess, {}, is_measured=False)
        while True:
            belief = self._beliefs[survey]
            task = self._task(survey, belief.layout, bases is not None, is_last)
            if task is None:
                self._beliefs[survey], was_measured = self._measured(call, survey), True
                continue
            given = self._given(call, survey, task, bases)
            checks, sums = self._run(call, BatchStatistics.sums, given, task)
            findings = *checks, _is_finite(sums)
            meanwhile()
            *found, is_finite = processes.to_host(findings)
            checks = Checks(*found)
            if not (is_finite and np.isfinite(checks.misfit)):
                raise FloatingPointError(
                    f"KFAC met NaN or infinity in batch {number}, in the outputs or their "
                    "derivatives. hvp.check finds where."
                )
            pairs = zip(task.layout.owners, checks.mismatches, strict=True)
            wrong = {site for (site, _), gap in pairs if not gap <= tolerance}
            is_coupled = not checks.coupling <= tolerance
            if (wrong or is_coupled) and not was_measured:
                self._beliefs[survey], was_measured = self._measured(call, survey), True
            elif is_coupled:
                whole = examples.as_one(survey.outputs, survey.sites)
                self._beliefs[survey] = _Belief(whole, {}, is_measured=True)
            elif wrong:
                owners = tuple((n, None if n in wrong else x) for n, x in belief.layout.owners)
                layout = belief.layout._replace(owners=owners)
                self._beliefs[survey] = belief._replace(layout=layout)
            elif checks.misfit > _MOST_MISFIT:
                self._refuted.add(task.method)
            else:
                break
        if checks.concavity > _MOST_CONCAVITY:
            raise ValueError(
                "KFAC needs a criterion that is convex in the outputs, but this one has negative "
                "curvature. Let forward return the logits, and apply softmax in the criterion."
            )
        self._treatments[Treatment(survey, task, int(given.groups))] = None
        return sums, float(checks.curved)

    def _task(self, survey: Survey, layout: Layout, has_bases: bool, is_last: bool) -> Task | None:
        """None if it needs owners that the layout does not have."""
        extent, samples, count = self._extent, self._settings.samples, layout.examples.count
        is_exact = samples is None and extent.affords_exact(count, survey.size // count)
        methods = criterion.methods(survey.outputs, is_exact)
        method = next(x for x in methods if x not in self._refuted)
        needed = list(survey.assignment.entrywise) if is_last else []
        # Factors are sums over all rows, whose owners matter only to their being exact.
        if has_bases or (method == "blocks" and (is_last or extent.is_few)):
            needed += survey.assignment.factors
        owners = dict(layout.owners)
        if not owners.keys() >= set(needed):
            return None
        passes = survey.size // count if method == "blocks" else samples
        layout = layout._replace(owners=tuple((site, owners[site]) for site in needed))
        return Task(method, passes or extent.samples(layout.is_coupled), layout, is_last)

    def _given(self, call: Call, survey: Survey, task: Task, bases: list[Bases] | None) -> Given:
        count, tables = task.layout.examples.count, self._beliefs[survey].tables
        order = np.random.default_rng(self._draws).permutation(max(count, len(examples.SCALES)))
        scales = examples.SCALES[order[:count] % len(examples.SCALES)].astype(call.space.dtype)
        groups = self._extent.groups(count, task.passes, bool(survey.assignment.rough))
        listed = {n: tables[n] for n, x in task.layout.owners if isinstance(x, examples.Listed)}
        return Given(bases, listed, scales, np.int32(groups))

    def _measured(self, call: Call, survey: Survey) -> _Belief:
        def probe(factors: list[list[np.ndarray]]) -> Any:
            given = jax.tree.map(lambda x: x.astype(call.space.dtype), factors)
            return processes.to_host(self._run(call, BatchStatistics.probed, given))

        layout, _, is_measured = self._beliefs[survey]
        options = list(dict.fromkeys([layout.examples, *survey.candidates]))
        measurement = Measurement(probe, survey.outputs, self._tolerance(call))
        found, tables = measurement.layout(options, survey.sites, layout if is_measured else None)
        return _Belief(found, tables, is_measured=True)

    def _survey(self, call: Call) -> Survey:
        key = "survey", self._options, self._settings, self._layers
        survey: Survey = call.recall(key, lambda: (self._statistics(call).survey, []))[0]
        self._layers = survey.assignment.layers
        return survey

    def _statistics(self, call: Call) -> BatchStatistics:
        if self._latest is None or self._latest.objective.call is not call:
            objective = Objective(call, self._options)
            settings = self._settings._replace(is_rounded=self._is_rounded(call))
            with objective.differentiating():
                self._latest = BatchStatistics(objective, self._layers, settings)
        return self._latest

    def _is_rounded(self, call: Call) -> bool:
        return self._settings.is_rounded and call.target.has_tf32 and call.space.dtype != np.float64

    def _tolerance(self, call: Call) -> float:
        return _MOST_MISMATCH_IN_TF32 if self._is_rounded(call) else _MOST_MISMATCH

    def _run(
        self, call: Call, method: Callable[..., PyTree], given: PyTree, *fixed: Hashable
    ) -> Any:
        """Runs a method of `BatchStatistics` on `fixed`, the call's arrays, a key and `given`."""
        structure: Any
        leaves, structure = jax.tree.flatten((self._seed, np.int32(self._draws), given))
        placed = (x if isinstance(x, jax.Array) else jax.device_put(x) for x in leaves)
        arrays = [*call.arrays, *placed]

        def trace() -> tuple[tuple[Program, Any], list[jax.Array]]:
            statistics, count, structures = self._statistics(call), len(call.arrays), list[Any]()

            def run(*arrays: jax.Array) -> list[jax.Array]:
                seed, draw, given = structure.unflatten(arrays[count:])
                key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), draw)
                found = method(statistics, *fixed, arrays[:count], key, given)
                structures.append(jax.tree.structure(found))
                return jax.tree.leaves(found)

            with statistics.objective.differentiating():
                program, data = Program.trace(run, list(map(jax.typeof, arrays)))
            return (program, structures[0]), data

        key = method, fixed, structure, self._options, self._settings, self._layers
        (program, results), data = call.recall(key, trace)
        return results.unflatten(program(*data, *arrays))


_is_finite = jit(
    lambda tree: jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()
)


@functools.partial(jit, donate_argnums=0)
def _joined(total: Sums, more: Sums, weight: jax.Array) -> Sums:
    def add(old: Any, new: Any, by: Any) -> Any:
        return old | {key: old.get(key, 0) + by * array for key, array in new.items()}

    return Sums(*map(add, total, more, (1, weight, weight, weight)))


def _place(
    space: Space,
    layers: tuple[Layer, ...],
    diagonal: dict[int, jax.Array],
    eigenvalues: dict[int, jax.Array],
) -> Vector:
    leaves = [diagonal.get(*pair) for pair in enumerate(space.to_leaves(space.zeros()))]
    for number, values in eigenvalues.items():
        view = layers[number].view
        leaves[view.segment] = jnp.where(view.covered(), view.back(values), leaves[view.segment])
    return space.from_leaves(leaves)


_placed = jit_on_mesh(_place, (0, 1))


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
