"""One batch's sums, under assumptions that are replaced until its values confirm them."""

import abc
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.backend import Program
from hvp._compiler.frontend.call import Call
from hvp._compiler.frontend.objective import Objective
from hvp._compiler.options import Options
from hvp._operators.kronecker import criterion, examples, statistics
from hvp._operators.kronecker.examples import Layout, Measurement
from hvp._operators.kronecker.layers import Layer
from hvp._operators.kronecker.network import Network
from hvp._operators.kronecker.plan import Treatment
from hvp._operators.kronecker.tasks import Bases, Checks, Given, Settings, Sums, Survey, Task
from hvp._params.space import Space, Vector, jit_on_mesh
from hvp._runtime import processes
from hvp._runtime.types import Array, PyTree

_MOST_MISMATCH, _MOST_MISMATCH_IN_TF32 = 1e-3, 1e-2


class _Belief(NamedTuple):
    """About the batches of one survey. It holds until one of them refutes it."""

    layout: Layout
    tables: dict[int, np.ndarray]
    is_measured: bool


class CheckedSums(abc.ABC):
    """A subclass decides how many backward passes a batch gets."""

    _objective, _most_misfit = Objective, 1e-2

    def __init__(self, options: Options, settings: Settings, seed: Array) -> None:
        # A limit follows the free memory, and would only make equal calls trace again.
        self._options, self._settings = replace(options, memory_limit=None), settings
        self._layers: tuple[Layer, ...] | None = None
        self._refuted: set[criterion.Method] = set()
        self._beliefs: dict[Survey, _Belief] = {}
        self._latest: Network | None = None
        self._seed, self._draws = seed, 0

    @abc.abstractmethod
    def _curvature(self, survey: Survey, layout: Layout) -> tuple[criterion.Method, int]:
        """How to take the criterion's curvature, and in how many passes."""

    @abc.abstractmethod
    def _groups(self, survey: Survey, task: Task) -> int:
        """Of examples, where one pass cannot tell them apart."""

    def _wants_exact_factors(self) -> bool:
        return False

    def _admit(self, program: Program, call: Call) -> None:
        """A subclass may refuse a program here, before it is compiled."""
        return

    def _best_method(self, survey: Survey, may_be_exact: bool) -> criterion.Method:
        methods = criterion.methods(survey.outputs, may_be_exact)
        return next(x for x in methods if x not in self._refuted)

    def _of_batch(
        self,
        call: Call,
        survey: Survey,
        bases: list[Bases] | None,
        is_last: bool,
        number: int,
        meanwhile: Callable[[], object],
    ) -> tuple[Sums, Checks, Treatment]:
        """With `bases` the sums are eigenvalues. `meanwhile` runs while the device works."""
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
            checks, sums = self._run(call, statistics.batch_sums, given, task)
            meanwhile()
            checks = processes.to_host(checks)
            if not checks.is_finite:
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
            elif checks.misfit > self._most_misfit:
                self._refuted.add(task.method)
            else:
                break
        return sums, checks, Treatment(survey, task, int(given.groups))

    def _task(self, survey: Survey, layout: Layout, has_bases: bool, is_last: bool) -> Task | None:
        """None if it needs owners that the layout does not have."""
        method, passes = self._curvature(survey, layout)
        needed = list(survey.assignment.entrywise) if is_last else []
        # Factors are sums over all rows, whose owners matter only to their being exact.
        if has_bases or (method == "blocks" and (is_last or self._wants_exact_factors())):
            needed += survey.assignment.factors
        owners = dict(layout.owners)
        if not owners.keys() >= set(needed):
            return None
        layout = layout._replace(owners=tuple((site, owners[site]) for site in needed))
        return Task(method, passes, layout, is_last)

    def _given(self, call: Call, survey: Survey, task: Task, bases: list[Bases] | None) -> Given:
        count, tables = task.layout.examples.count, self._beliefs[survey].tables
        order = np.random.default_rng(self._draws).permutation(max(count, len(examples.SCALES)))
        scales = examples.SCALES[order[:count] % len(examples.SCALES)].astype(call.space.dtype)
        listed = {n: tables[n] for n, x in task.layout.owners if isinstance(x, examples.Listed)}
        return Given(bases, listed, scales, np.int32(self._groups(survey, task)))

    def _measured(self, call: Call, survey: Survey) -> _Belief:
        def probe(factors: list[list[np.ndarray]]) -> Any:
            given = jax.tree.map(lambda x: x.astype(call.space.dtype), factors)
            return processes.to_host(self._run(call, statistics.probe, given))

        layout, _, is_measured = self._beliefs[survey]
        options = list(dict.fromkeys([layout.examples, *survey.candidates]))
        measurement = Measurement(probe, survey.outputs, self._tolerance(call))
        found, tables = measurement.layout(options, survey.sites, layout if is_measured else None)
        return _Belief(found, tables, is_measured=True)

    def _survey(self, call: Call) -> Survey:
        key = "survey", self._options, self._settings, self._layers
        return call.recall(key, lambda: (self._network(call).survey, []))[0]

    def _network(self, call: Call) -> Network:
        if self._latest is None or self._latest.objective.call is not call:
            objective = self._objective(call, self._options)
            settings = self._settings._replace(is_rounded=self._is_rounded(call))
            with objective.differentiating():
                self._latest = Network(objective, self._layers, settings)
        return self._latest

    def _is_rounded(self, call: Call) -> bool:
        return self._settings.is_rounded and call.target.has_tf32 and call.space.dtype != np.float64

    def _tolerance(self, call: Call) -> float:
        return _MOST_MISMATCH_IN_TF32 if self._is_rounded(call) else _MOST_MISMATCH

    def _run(
        self, call: Call, function: Callable[..., PyTree], given: PyTree, *fixed: Hashable
    ) -> Any:
        """Runs a function on the network, `fixed`, the call's arrays, a key and `given`."""
        structure: Any
        leaves, structure = jax.tree.flatten((self._seed, np.int32(self._draws), given))
        placed = (x if isinstance(x, jax.Array) else jax.device_put(x) for x in leaves)
        arrays = [*call.arrays, *placed]

        def trace() -> tuple[tuple[Program, Any], list[jax.Array]]:
            network, count, structures = self._network(call), len(call.arrays), list[Any]()

            def run(*arrays: jax.Array) -> list[jax.Array]:
                seed, draw, given = structure.unflatten(arrays[count:])
                key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), draw)
                found = function(network, *fixed, arrays[:count], key, given)
                structures.append(jax.tree.structure(found))
                return jax.tree.leaves(found)

            with network.objective.differentiating():
                program, data = Program.trace(run, list(map(jax.typeof, arrays)))
            return (program, structures[0]), data

        key = function, fixed, structure, self._options, self._settings, self._layers
        (program, results), data = call.recall(key, trace)
        self._admit(program, call)
        return results.unflatten(program(*data, *arrays))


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


placed = jit_on_mesh(_place, (0, 1))
