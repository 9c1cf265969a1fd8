"""A solver's steps, dispatched one by one from the host around a product that is its own program.

All solvers then share that program, which is most of what there is to compile. The vectors stay on
the device. The host reads only a few flags after each step, and has queued the next product by
then, so the device does not wait for it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from hvp._operators import blocks, interface
from hvp._operators.base import Operator
from hvp._params.space import Space, Vector
from hvp._runtime import scheduler
from hvp._runtime.caches import Recent, jit, light_jit
from hvp._runtime.types import PyTree
from hvp._solvers.core.solver import Solver

_compiled_for: Recent[bool] = Recent(64)


class Standing(NamedTuple):
    """What the host must know of a state."""

    done: int = False
    products: int = 0
    wants_exact: int = False
    is_review_due: int = False
    is_review_next: int = False  # after one more step


def standing_of(solver: Solver, state: PyTree) -> Standing:
    return read(_flags_compiled(solver, state))


def is_one_call(A: Operator) -> bool:
    """Whether a product runs on the device, and takes no pass over batches."""
    return A.traceable and not interface.passes_of(A)


def would_step(A: Operator) -> bool:
    return not interface.spans_processes(A) and interface.traits_of(A).is_own_program


def goes_by_columns(A: Operator) -> bool:
    """Whether a solver's blocks are multiplied one vector at a time, from the host."""
    return is_one_call(A) and would_step(A)


@dataclass(frozen=True)
class Steps:
    """Their matmuls are worth timing, unless the solver is one of several that compile together."""

    solver: Solver
    inputs: PyTree
    is_one_of_several: bool

    @property
    def _step(self) -> Any:
        return _light_step if self.is_one_of_several else _timed_step

    def compile_ahead(self, A: Operator, start: Vector | None, place: Sharding | None) -> None:
        """Compile all the programs of a run on one device side by side."""
        solver, inputs = self.solver, self.inputs
        how, (arrays, structure) = _How.of(solver, A, False), jax.tree.flatten((inputs, start))
        if _compiled_for.get(key := (how, place, structure, *map(jax.typeof, arrays))):
            return

        def types(program: Any, *arguments: Any) -> PyTree:
            return jax.tree.map(lambda x: x.update(sharding=place), program.eval_shape(*arguments))

        state = types(init, solver, inputs, start)
        has_reviews = jax.eval_shape(solver.review_is_due, state) is not None
        calls: list[Any] = [
            *[(review, solver, inputs, state)] * has_reviews,
            (init, solver, inputs, start),
            (_flags_compiled, solver, state),
            (finish, solver, inputs, state),
        ]
        # On a small problem, exact products are nearly always needed in the end.
        foresees_exact = solver.has_exact and self.is_one_of_several
        for kind in (how, how._replace(is_exact=True))[: 1 + foresees_exact]:
            products = types(_request, kind, inputs, state)
            calls += [(_request, kind, inputs, state)] * (not kind.is_held)
            calls.append((self._step, kind, inputs, state, products))
        # A review takes longest to compile, and the first products need not wait for it.
        jobs = [scheduler.Job(program, given) for program, *given in calls]
        scheduler.compile_ahead(jobs[has_reviews:], unawaited=jobs[:has_reviews])
        _compiled_for.put(key, True)

    def take(self, A: Operator, is_exact: bool, state: PyTree, limit: int) -> PyTree:
        """Go on until the solver is done, has used `limit` products, or wants the other kind."""
        solver, inputs = self.solver, self.inputs
        how = _How.of(solver, A, is_exact)
        is_block = solver.takes_blocks and not how.by_columns
        # A product that is queued in vain is lost, so that is risked only for a single cheap one.
        queues_ahead = is_one_call(A) and not is_exact and not solver.takes_blocks

        def multiply(state: PyTree, requests: list[Vector]) -> list[Vector]:
            requests = requests or (_requested if how.is_held else _request)(how, inputs, state)
            return [interface.apply(A, vector, is_block) for vector in requests]

        standing, requests, products = standing_of(solver, state), list[Vector](), list[Vector]()
        while not standing.done:
            if standing.is_review_due:
                requests, products = [], []
                state, flags = review(solver, inputs, state)
            elif standing.products >= limit or bool(standing.wants_exact) != is_exact:
                break
            else:
                products = products or multiply(state, requests)
                requests = []  # Each vector is freed before the next of its kind is made.
                state, requests, flags = self._step(how, inputs, state, products)
                products = []
                goes_on = standing.products + 1 < limit and not standing.is_review_next
                if queues_ahead and goes_on:
                    products = multiply(state, requests)
            standing = read(flags)
        return state


class _How(NamedTuple):
    solver: Solver
    space: Space
    is_exact: bool
    by_columns: bool

    @staticmethod
    def of(solver: Solver, A: Operator, is_exact: bool) -> "_How":
        # A block is one pass over the batches. Without those, its columns can share a program.
        return _How(solver, interface.space_of(A), is_exact, solver.takes_blocks and is_one_call(A))

    @property
    def is_held(self) -> bool:
        """Whether the product can read its vector from the state."""
        is_on_one_device = self.space.layout.mesh is None
        return self.solver.holds_its_request and not self.is_exact and is_on_one_device


def flags_of(solver: Solver, state: PyTree) -> jax.Array:
    due = solver.review_is_due(state)
    flags = state.done, state.products, solver.needs_exact(state), False if due is None else due
    return jnp.stack([jnp.asarray(x, jnp.int32) for x in (*flags, solver.review_is_next(state))])


def read(flags: jax.Array) -> Standing:
    return Standing(*jax.device_get(flags).tolist())


def _requested(how: _How, inputs: PyTree, state: PyTree) -> list[Vector]:
    request = how.space.constrain(how.solver.stages(how.is_exact)[0](inputs, state))
    return list(zip(*map(jnp.unstack, request), strict=True)) if how.by_columns else [request]


def _stepped(
    how: _How, inputs: PyTree, state: PyTree, products: list[Vector]
) -> tuple[PyTree, list[Vector], jax.Array]:
    product = blocks.stacked(products) if how.by_columns else products[0]
    state = how.solver.stages(how.is_exact)[1](inputs, state, how.space.constrain(product))
    return state, [] if how.is_held else _requested(how, inputs, state), flags_of(how.solver, state)


def _reviewed(solver: Solver, inputs: PyTree, state: PyTree) -> tuple[PyTree, jax.Array]:
    state = solver.review(inputs, state)
    return state, flags_of(solver, state)


init = light_jit(lambda solver, inputs, start: solver.init(inputs, start), static_argnums=0)
finish = light_jit(lambda solver, inputs, state: solver.finish(inputs, state), static_argnums=0)
_flags_compiled = light_jit(flags_of, static_argnums=0)
_request = light_jit(_requested, static_argnums=0)
_timed_step = jit(_stepped, static_argnums=0, donate_argnums=2)
_light_step = light_jit(_stepped, static_argnums=0, donate_argnums=2)
review = light_jit(_reviewed, static_argnums=0, donate_argnums=2)
