"""What `cg` and `minres` share: scaling, several right-hand sides, and a verified residual.

A recurrence's residual keeps falling after the true one has stopped. So whenever a method wants
to stop, one more product recomputes b − Ax. If that is not small enough the method starts afresh
from it, for as long as this helps.

With cheap products this is iterative refinement: they find each correction, and only the residual
takes a true float32 product. If a round does not halve it, or the cheap products seem to show
negative curvature, true products take over.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._params import vectors
from hvp._params.space import Space, Vector
from hvp._results.status import RUNNING, Status
from hvp._runtime.caches import jit
from hvp._runtime.types import Array, PyTree
from hvp._solvers.core.solver import Solver, first_status


class Inputs(NamedTuple):
    b: Vector
    damping: Array
    tol: Array
    eps: Array  # of the best products
    noise: Array  # of the cheap ones
    max_products: Array  # for each right-hand side
    patience: Array  # the steps after which true products take over in any case
    radius: Array | None
    preconditioner: Operator | None
    sample_cost: Array | None = None  # in products, if the preconditioner is the solve's own
    # Its checksum if there is a checkpoint, and whether that holds the same.
    sample: Array | None = None
    is_same_sample: Array | None = None

    @property
    def given_preconditioner(self) -> Operator | None:
        return self.preconditioner if self.sample_cost is None else None


class Iterate(NamedTuple):
    x: Vector
    r: Vector
    recurrence: PyTree  # the method's own; its `search` is the next vector to multiply


class Retreat(NamedTuple):
    """A system that seems singular may only be badly scaled, so the method is let try.

    If that gains too little it has only inflated x, and the earlier one is taken back.
    """

    is_trying: jax.Array
    x: Vector  # the last that was verified


class Column(NamedTuple):
    """The solve for one right-hand side, scaled so that ‖b‖ = 1."""

    iterate: Iterate
    scale: jax.Array
    residual: jax.Array  # the last verified one
    target: jax.Array  # for the recurrence's residual
    verifying: jax.Array  # whether the next product is A·x
    reason: jax.Array  # why the method wants to stop, or RUNNING
    status: jax.Array
    retreat: Retreat | None


class State(NamedTuple):
    columns: Column
    steps: jax.Array
    products: jax.Array
    done: jax.Array
    is_exact: jax.Array | None  # whether true products have taken over from cheap ones


class Solution(NamedTuple):
    x: Vector
    direction: Vector | None
    residual: jax.Array
    converged: jax.Array
    status: jax.Array
    ok: jax.Array
    products: jax.Array


@dataclass(frozen=True)
class LinearSolver(Solver[Inputs, State]):
    work_vectors: ClassVar[int]  # for each right-hand side
    can_retreat: ClassVar[bool] = False
    has_many_scalars = True

    space: Space
    columns: int | None  # None for a single vector
    has_exact: bool = False
    # Whether the run began with a preconditioner of its own. Earlier checkpoints have None for no.
    is_sampled: bool | None = None

    @abc.abstractmethod
    def blank(self, zero: Vector) -> PyTree:
        """A recurrence from which `advance` can start afresh."""

    @abc.abstractmethod
    def advance(
        self,
        inputs: Inputs,
        iterate: Iterate,
        product: Vector,
        afresh: jax.Array,
        is_bold: jax.Array,
    ) -> tuple[Iterate, jax.Array]:
        """One step, given (A + damping·I)·search, and a reason to stop or RUNNING.

        If `afresh`, ignore the product, leave x and r as they are, and restart from r. If
        `is_bold`, stop for a singular system only when there can be no doubt of it.
        """

    def is_suspect(self, search: Vector, product: Vector) -> jax.Array:
        """Whether a cheap product would end the run with a claim that only a true one can make."""
        return jnp.zeros((), bool)

    def direction(self, column: Column) -> Vector | None:
        return None

    def precondition(self, inputs: Inputs, vector: Vector) -> Vector:
        if (M := inputs.preconditioner) is None:
            return vector
        return interface.apply(M, vector, space=self.space)

    @property
    def block_width(self) -> int | None:
        return self.columns

    def _each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function) if self.takes_blocks else function

    def init(self, inputs: Inputs, start: Vector | None) -> State:
        columns = self._each(lambda b, x0: self._begin(inputs._replace(b=b), x0))(inputs.b, start)
        products = jnp.asarray(0 if inputs.sample_cost is None else inputs.sample_cost, jnp.int32)
        steps = -(-products // (self.columns or 1))
        is_exact = jnp.zeros((), bool) if self.has_exact else None
        return State(columns, steps, products, jnp.all(columns.status != RUNNING), is_exact)

    def _begin(self, inputs: Inputs, x0: Vector | None) -> Column:
        scale = vectors.norm(inputs.b)
        zero, one = vectors.zeros_like(inputs.b), jnp.ones_like(scale)
        status = first_status(
            (~jnp.isfinite(scale), Status.NON_FINITE), (scale == 0, Status.CONVERGED)
        )
        iterate = Iterate(zero, vectors.divide(inputs.b, scale), self.blank(zero))
        if x0 is None:
            iterate, reason = self.advance(
                _scaled(inputs, scale), iterate, zero, jnp.bool_(True), jnp.bool_(False)
            )
            verifying = (reason != RUNNING) | (inputs.max_products == 1)
            residual, target = jnp.inf * one, _target(inputs, one, self.has_exact)
        else:
            shrink = 1 if inputs.radius is None else inputs.radius / vectors.norm(x0)
            x0 = vectors.scale(jnp.where(shrink < 1, shrink, 1), vectors.divide(x0, scale))
            iterate, reason, verifying = iterate._replace(x=x0), jnp.int32(RUNNING), jnp.bool_(True)
            residual, target = jnp.inf * one, one
        residual = jnp.where(scale == 0, 0, residual)
        retreat = Retreat(jnp.bool_(False), zero) if self.can_retreat else None
        return Column(iterate, scale, residual, target, verifying, reason, status, retreat)

    def request(self, inputs: Inputs, state: State) -> Vector:
        return self._each(_query)(state.columns)

    def wants_exact(self, state: State) -> jax.Array:
        if state.is_exact is None:
            return jnp.zeros((), bool)
        # The columns of a block wait for each other, so that one true product serves them all.
        return state.is_exact | jnp.all(state.columns.verifying | (state.columns.status != RUNNING))

    def step(self, inputs: Inputs, state: State, product: Vector) -> State:
        return self._step_all(inputs, state, product, is_cheap=self.has_exact)

    def exact_step(self, inputs: Inputs, state: State, product: Vector) -> State:
        return self._step_all(inputs, state, product, is_cheap=False)

    def _step_all(self, inputs: Inputs, state: State, product: Vector, is_cheap: bool) -> State:
        steps = state.steps + 1
        left = inputs.max_products - steps
        is_refining = jnp.zeros((), bool) if state.is_exact is None else ~state.is_exact

        def step_column(b: Vector, column: Column, product: Vector) -> tuple[Column, jax.Array]:
            query, is_running = _query(column), column.status == RUNNING
            product = vectors.add(product, inputs.damping, query)
            new, gives_up = self._step(inputs._replace(b=b), column, product, left, is_refining)
            if not is_cheap:
                new = vectors.select(is_running, new, column) if self.columns else new
                return new, is_running & gives_up
            gives_up = ~column.verifying & self.is_suspect(query, product)
            waiting = column._replace(verifying=column.verifying | (left <= 1))
            waits = ~is_running | gives_up | (column.verifying if self.columns else False)
            return vectors.select(waits, waiting, new), is_running & gives_up

        columns, gives_up = self._each(step_column)(inputs.b, state.columns, product)
        products, done = state.products + (self.columns or 1), jnp.all(columns.status != RUNNING)
        is_exact = ~is_refining | gives_up.any() | (steps >= inputs.patience)
        if is_cheap:
            # The recurrence is of another matrix, so one true step is followed by a fresh start.
            again = is_exact & (columns.status == RUNNING)
            target, residual = (
                jnp.where(again, jnp.inf, x) for x in (columns.target, columns.residual)
            )
            columns = columns._replace(target=target, residual=residual)
        return State(columns, steps, products, done, is_exact if self.has_exact else None)

    def _step(
        self,
        inputs: Inputs,
        column: Column,
        product: Vector,
        left: Array,
        is_refining: jax.Array,
    ) -> tuple[Column, jax.Array]:
        """The next column, and whether cheap products can take it no further."""
        old, verifying = column.iterate, column.verifying
        true = vectors.add(vectors.divide(inputs.b, column.scale), -1, product)
        x = vectors.select(verifying, _representable(column), old.x)
        old = old._replace(x=x, r=vectors.select(verifying, true, old.r))
        retreat = column.retreat
        is_bold = jnp.bool_(False) if retreat is None else retreat.is_trying
        new, reason = self.advance(_scaled(inputs, column.scale), old, product, verifying, is_bold)
        length = jnp.sqrt(vectors.dot(new.r, new.r))
        seems_singular = verifying & (column.reason == Status.STAGNATED)
        is_final = verifying & (column.reason != RUNNING) & ~seems_singular
        gives_up = is_refining & verifying & (seems_singular | (length > 0.5 * column.residual))
        is_stuck = verifying & ~is_refining & (length > 0.7 * column.residual)
        if retreat is None:
            is_stuck |= seems_singular & ~is_refining
        else:
            is_stuck &= is_bold | ~seems_singular
            goes_back = is_bold & is_stuck & (length > inputs.tol)
            new = new._replace(x=vectors.select(goes_back, retreat.x, new.x))
            length = jnp.where(goes_back, column.residual, length)
            retreat = Retreat(is_bold | seems_singular, vectors.select(verifying, new.x, retreat.x))
        status = first_status(
            (~jnp.isfinite(length) | (reason == Status.NON_FINITE), Status.NON_FINITE),
            (is_final, column.reason),
            (verifying & (length <= inputs.tol), Status.CONVERGED),
            (is_stuck & seems_singular, Status.STAGNATED),
            (verifying & (left <= 1), Status.MAX_PRODUCTS),
            (is_stuck, Status.STAGNATED),
            (verifying, reason),
        )
        # The search direction is the evidence of negative curvature, so it must outlive the check.
        search = vectors.select(is_final, old.recurrence.search, new.recurrence.search)
        target = _target(inputs, length, is_refining & ~gives_up)
        return Column(
            iterate=new._replace(recurrence=new.recurrence._replace(search=search)),
            scale=column.scale,
            residual=jnp.where(verifying, length, column.residual),
            target=jnp.where(verifying, target, column.target),
            verifying=~verifying & ((length <= column.target) | (reason != RUNNING) | (left <= 1)),
            reason=reason,
            status=status,
            retreat=retreat,
        ), gives_up

    def reopen(self, inputs: Inputs, state: State, multiply: Callable[[Vector], Vector]) -> State:
        """A change in A or b that is too small to recognize can still be large in x."""
        if not jax.device_get(state.done):
            return _tightened(self, inputs, state)
        return _reopened(self, inputs, state, multiply(state.columns.iterate.x))

    def held_to_tol(self, inputs: Inputs, state: State) -> State:
        """A column that converged while others went on may have done so to a looser tol."""
        columns = state.columns
        is_loose = (columns.status == Status.CONVERGED) & (columns.residual > inputs.tol)
        if inputs.is_same_sample is not None:  # The recurrences suit only their own preconditioner.
            is_loose |= (columns.status == RUNNING) & ~inputs.is_same_sample
        return _with_reopened(state, is_loose)

    def checked_again(self, inputs: Inputs, state: State, product: Vector) -> State:
        def true_residual(b: Vector, column: Column, product: Vector) -> jax.Array:
            product = vectors.add(product, inputs.damping, column.iterate.x)
            return vectors.norm(vectors.add(vectors.divide(b, column.scale), -1, product))

        columns = state.columns
        length = self._each(true_residual)(inputs.b, columns, product)
        holds = (length <= 1.1 * inputs.tol) & (columns.residual <= inputs.tol)
        is_stale = (columns.status == Status.CONVERGED) & ~holds
        has_room = (columns.status == Status.MAX_PRODUCTS) & (state.steps + 1 < inputs.max_products)
        return _with_reopened(state, is_stale | has_room)

    def finish(self, inputs: Inputs, state: State) -> Solution:
        def unscale(column: Column) -> tuple[Vector, Vector | None, jax.Array, jax.Array]:
            x = vectors.scale(column.scale, _representable(column))
            x = vectors.select(column.scale == 0, vectors.zeros_like(x), x)
            is_bad = (column.status == Status.NON_FINITE) | ~jnp.isfinite(vectors.norm(x))
            poison = jnp.where(is_bad, jnp.nan, 1).astype(self.space.dtype)
            status = first_status((is_bad, Status.NON_FINITE), (True, column.status))
            return (
                vectors.scale(poison, x),
                self.direction(column),
                poison * column.residual,
                status,
            )

        x, direction, residual, status = self._each(unscale)(state.columns)
        is_good = converged = status == Status.CONVERGED
        if inputs.radius is not None:
            is_good |= (status == Status.BOUNDARY) | (status == Status.NEGATIVE_CURVATURE)
        return Solution(x, direction, residual, converged, status, is_good.all(), state.products)


_reopened = jit(LinearSolver.checked_again, static_argnums=0, donate_argnums=2)


_tightened = jit(LinearSolver.held_to_tol, static_argnums=0, donate_argnums=2)


def _with_reopened(state: State, flags: jax.Array) -> State:
    """The flagged columns go on, from a new verification."""
    old = state.columns
    columns = old._replace(
        residual=jnp.where(flags, jnp.inf, old.residual),
        verifying=old.verifying | flags,
        reason=jnp.where(flags, RUNNING, old.reason),
        status=jnp.where(flags, RUNNING, old.status),
    )
    return state._replace(columns=columns, done=jnp.all(columns.status != RUNNING))


def _query(column: Column) -> Vector:
    search = column.iterate.recurrence.search
    return vectors.select(column.verifying, _representable(column), search)


def _representable(column: Column) -> Vector:
    """The scaled x, without the entries that will underflow when it is scaled back."""
    tiny = jnp.finfo(column.scale.dtype).tiny
    return tuple(jnp.where(jnp.abs(x * column.scale) < tiny, 0, x) for x in column.iterate.x)


def _scaled(inputs: Inputs, scale: jax.Array) -> Inputs:
    return inputs if inputs.radius is None else inputs._replace(radius=inputs.radius / scale)


def _target(inputs: Inputs, residual: jax.Array, is_cheap: jax.Array | bool) -> jax.Array:
    """Just below tol, but low enough to show progress, and no lower than the noise lets it be.

    A round of cheap products ends above their noise, where the recurrence is still near the truth.
    """
    wanted = jnp.minimum(0.8 * inputs.tol, 0.25 * residual)
    least = jnp.where(is_cheap, jnp.minimum(3 * inputs.noise, 0.1), 0.1 * inputs.eps)
    return jnp.maximum(wanted, least * residual)
