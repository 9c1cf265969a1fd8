"""The passes over the data: one for the factors, and one for the corrected eigenvalues."""

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.ir.program import Program
from hvp._compiler.tracing.call import Call
from hvp._compiler.tracing.objective import Objective
from hvp._operators.kronecker.criterion import Method
from hvp._operators.kronecker.diagonalizing import diagonalize
from hvp._operators.kronecker.layers import Assignment, Layer
from hvp._operators.kronecker.plan import KroneckerPlan, describe
from hvp._operators.kronecker.statistics import Bases, BatchStatistics, Settings, Sums
from hvp._params.space import Space, Vector, jit_on_mesh
from hvp._problems.batches.problem import no_batches_error
from hvp._problems.direct import Direct
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.types import Array

_MOST_MISFIT, _MOST_CONCAVITY = 1e-2, 1e-2


class Factored(NamedTuple):
    space: Space
    layers: tuple[Layer, ...]
    bases: list[Bases]
    eigenvalues: Vector  # each in the place of one entry of its layer
    plan: KroneckerPlan


@dataclass(frozen=True)
class _Traced:
    program: Program
    structure: Any  # of its results
    method: Method
    assignment: Assignment
    rows: collections.Counter[tuple[int, bool]]


class Builder:
    def __init__(self, problem: Direct, settings: Settings, seed: Array) -> None:
        self._calls, self._is_mean, self._seed = problem.calls, problem.is_mean, seed
        # A limit follows the free memory, and would only make equal calls trace again.
        self._options, self._settings = replace(problem.options, memory_limit=None), settings
        self._layers: tuple[Layer, ...] | None = None
        self._refuted: frozenset[Method] = frozenset()
        self._seen: list[_Traced] = []
        self._draws = 0

    def build(self, corrected: bool) -> Factored:
        space, sums, rows = self._pass(None)
        layers, diagonal = self._layers or (), sums.diagonal
        bases, eigenvalues = diagonalize(sums, rows, len(layers))
        if corrected and layers:
            eigenvalues.clear()
            eigenvalues = self._pass(bases)[1].eigenvalues
        values = _placed(space, layers, diagonal, eigenvalues)
        assignments, methods = zip(*((x.assignment, x.method) for x in self._seen), strict=True)
        plan = describe(space, assignments, methods, self._settings, corrected)
        return Factored(space, layers, bases, values, plan)

    def _pass(self, bases: list[Bases] | None) -> tuple[Space, Sums, dict[tuple[int, bool], int]]:
        total, rows, weights = Sums({}, {}, {}, {}), collections.Counter[tuple[int, bool]](), 0.0
        space, calls = None, enumerate(self._calls())
        following = functools.cache(lambda: next(calls, None))
        while (current := following()) is not None:
            following.cache_clear()
            number, (call, weight) = current
            traced, sums = self._of_batch(call, bases, number, meanwhile=following)
            space, weights = call.space, weights + weight
            rows.update(traced.rows)
            # Inputs are averaged over all rows, and the rest is weighted as the loss is.
            total = _joined(total, sums, jax.device_put(np.array(weight, space.dtype)))
        if space is None:
            raise no_batches_error()
        share = np.array(1 / weights if self._is_mean else 1, space.dtype)
        return space, _joined(Sums({}, {}, {}, {}), total, jax.device_put(share)), rows

    def _of_batch(
        self, call: Call, bases: list[Bases] | None, number: int, meanwhile: Callable[[], object]
    ) -> tuple[_Traced, Sums]:
        """`meanwhile` runs on the host while the device works."""
        self._draws += 1
        arrays = *jax.device_put((self._seed, np.int32(self._draws))), *jax.tree.leaves(bases)
        while True:
            key = self._options, self._settings, self._layers, self._refuted, bases is None
            traced, data = call.recall(key, functools.partial(self._trace, call, bases))
            self._layers = traced.assignment.layers
            results = traced.program(*data, *call.arrays, *arrays)
            checks, sums = jax.tree.unflatten(traced.structure, results)
            findings = *_apart(checks), _is_finite(sums)
            meanwhile()
            misfit, concavity, is_finite = processes.to_host(findings)
            if not (is_finite and np.isfinite(misfit)):
                raise FloatingPointError(
                    f"KFAC met NaN or infinity in batch {number}, in the outputs or their "
                    "derivatives. hvp.check finds where."
                )
            if misfit <= _MOST_MISFIT:
                break
            self._refuted |= {traced.method}
        if concavity > _MOST_CONCAVITY:
            raise ValueError(
                "KFAC needs a criterion that is convex in the outputs, but this one has negative "
                "curvature. Let forward return the logits, and apply softmax in the criterion."
            )
        if not any(traced is known for known in self._seen):
            self._seen.append(traced)
        return traced, sums

    def _trace(self, call: Call, bases: list[Bases] | None) -> tuple[_Traced, list[jax.Array]]:
        objective, settings = Objective(call, self._options), self._settings
        if not call.target.has_tf32 or call.space.dtype == np.float64:
            settings = settings._replace(is_rounded=False)
        given: Any = jax.tree.flatten(bases)
        structures, count = list[Any](), len(call.arrays)

        def run(*arrays: jax.Array) -> list[jax.Array]:
            seed, draw, *rest = arrays[count:]
            key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), draw)
            found = statistics.sums(method, arrays[:count], key, given[1].unflatten(rest))
            structures.append(jax.tree.structure(found))
            return jax.tree.leaves(found)

        types = [jax.ShapeDtypeStruct((2,), np.uint32), jax.ShapeDtypeStruct((), np.int32)]
        with objective.differentiating():
            statistics = BatchStatistics(objective, self._layers, settings)
            method = next(x for x in statistics.methods if x not in self._refuted)
            program, data = Program.trace(run, [*call.types, *types, *map(jax.typeof, given[0])])
        return _Traced(program, structures[0], method, statistics.assignment, statistics.rows), data


_apart = jit(lambda array: tuple(array))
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
