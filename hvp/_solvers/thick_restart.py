"""Thick-restart Lanczos, followed by a search for eigenvalues that it has missed.

One chain of Lanczos vectors sees each eigenvalue once, and only if its start overlaps the
eigenvector. So when the wanted pairs have converged they are locked, and a new chain starts from
a random vector orthogonal to them. Either it finds a better pair, which is converged and locked in
turn, or it shows that there is none.

The argument for none: the chain's newest vector is p(A)·v₀ for a known polynomial p, and has unit
length. An eigenvector with eigenvalue x therefore overlaps v₀ by at most 1/|p(x)|, and |p| only
grows beyond the Ritz values. A random v₀ overlaps a fixed vector by less than δ/√n with
probability below δ. So |p| ≥ √n/δ at the edge of the wanted values clears all that lies beyond.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._params import draws, vectors
from hvp._params.space import Space, Vector
from hvp._params.vectors import matmul
from hvp._results.status import RUNNING, Status
from hvp._runtime.caches import jit
from hvp._runtime.types import Array, PyTree
from hvp._solvers.core import recurrence
from hvp._solvers.core.recurrence import Chain
from hvp._solvers.core.solver import Solver, first_status, when
from hvp._solvers.ritz import Pairs, edges, presentation, rank, retained, ritz_pairs

MISS_PROBABILITY = 1e-3  # δ
_RANDOM_SHARE = 1e-2  # of a warm start that no check follows


class Inputs(NamedTuple):
    tol: Array
    eps: Array  # of the best products
    noise: Array  # of the products that the chain is made of
    error: Array  # a bound on how far those are from the best, relative to ‖A‖
    max_products: Array
    patience: Array  # the cheap products after which true ones take over
    verify: jax.Array | np.bool_
    seed: Array


class Check(NamedTuple):
    """log|p| at the upper and the lower edge, by the pivots of (edge − projected matrix)."""

    edges: jax.Array
    carried: jax.Array  # what elimination takes off the next pivot
    growth: jax.Array
    cleared: jax.Array


class State(NamedTuple):
    chain: Chain
    size: jax.Array  # rows of the basis in use
    locked: jax.Array  # of these, the leading ones that hold locked pairs: none, or all wanted
    projected: jax.Array  # VᵀAV over the rows that are not locked
    link: jax.Array  # VᵀA·chain.vector
    drift: jax.Array  # by column, what AV has along V that `projected` leaves out
    values: jax.Array  # of the locked pairs
    residuals: jax.Array
    check: Check
    norm: jax.Array  # the largest Ritz value so far, in magnitude
    next_review: jax.Array
    products: jax.Array
    status: jax.Array
    audit: PyTree = None  # of `CertifiedRestart`

    @property
    def done(self) -> jax.Array:
        return self.status != RUNNING


class Eigenpairs(NamedTuple):
    values: jax.Array
    residuals: jax.Array
    converged: jax.Array
    block: Vector
    status: jax.Array
    ok: jax.Array
    products: jax.Array
    data_stderr: jax.Array | None = None


def targets_of(inputs: Inputs, values: jax.Array, norm: jax.Array) -> jax.Array:
    """The residuals at which pairs with these values have converged."""
    return jnp.maximum(inputs.tol * jnp.abs(values), inputs.eps * norm)


def rows_kept(wanted: int, capacity: int, size: int) -> int:
    """The most Ritz vectors that a restart keeps. A basis of the whole space never fills up."""
    return size if capacity == size else wanted + (capacity - wanted) // 2


@dataclass(frozen=True)
class ThickRestart(Solver[Inputs, State]):
    name = "eigsh"
    holds_its_request = True

    space: Space
    wanted: int
    which: str
    capacity: int
    keeps_tail: bool  # or makes it from the basis in each step, which saves a vector

    def init(self, inputs: Inputs, start: Vector | None) -> State:
        basis = vectors.zeros(self.space, self.capacity)
        guess = start and self._mixture(start, len(start[0]))
        return self._begin(inputs, guess, basis, jnp.zeros((), jnp.int32))

    def _begin_again(self, inputs: Inputs, state: State) -> State:
        """A warm start from the locked pairs, of which nothing else is believed."""
        basis = state.chain.basis
        assert basis is not None
        guess = self._mixture(basis, self.wanted)
        return self._begin(inputs, guess, basis, state.products)._replace(audit=state.audit)

    def _mixture(self, block: Vector, count: int) -> Vector:
        """Of the leading rows, which are read one by one so that they are never copied together."""
        # Unequal weights, so that given vectors cannot cancel.
        weights = jnp.linspace(1, 2, count, dtype=self.space.dtype)

        def add_row(i: jax.Array, total: Vector) -> Vector:
            return vectors.add(total, weights[i], vectors.unit(vectors.row(block, i)))

        return vectors.unit(jax.lax.fori_loop(0, count, add_row, self.space.zeros()))

    def _begin(
        self, inputs: Inputs, guess: Vector | None, basis: Vector, products: jax.Array
    ) -> State:
        vector = vectors.unit(draws.normal(self.space, inputs.seed, products))
        first_review = 2 * self.wanted + 4
        if guess is not None:
            share = jnp.where(inputs.verify, 0, _RANDOM_SHARE).astype(self.space.dtype)
            # The result of a failed run is NaN, and must not poison all that follow it.
            vector = vectors.select(
                vectors.norm(guess) > 0, vectors.add(guess, share, vector), vector
            )
            first_review = self.wanted

        def zeros(*shape: int) -> jax.Array:
            return jnp.zeros(shape, self.space.dtype)

        count, capacity = jnp.zeros((), jnp.int32), self.capacity
        return State(
            chain=self._stored(recurrence.begin(self.space, vector, None)._replace(basis=basis)),
            size=count,
            locked=count,
            projected=zeros(capacity, capacity),
            link=zeros(capacity),
            drift=zeros(capacity, capacity),
            values=zeros(capacity),
            residuals=zeros(capacity),
            check=Check(zeros(2), zeros(2), zeros(2), jnp.ones(2, bool)),
            norm=zeros(),
            next_review=jnp.minimum(products + min(first_review, capacity), inputs.max_products),
            products=products,
            status=count + RUNNING,
        )

    def _stored(self, chain: Chain) -> Chain:
        return chain if self.keeps_tail else chain._replace(tail=())

    def request(self, inputs: Inputs, state: State) -> Vector:
        return state.chain.vector

    def step(self, inputs: Inputs, state: State, product: Vector) -> State:
        chain, (alpha, beta, drift) = recurrence.extend(
            state.chain, state.size, product, state.link
        )
        assert drift is not None
        here = jnp.arange(self.capacity, dtype=jnp.int32) == state.size
        column = jnp.where(here, alpha + drift, state.link)
        projected = jnp.where(here[:, None], column[None], state.projected)

        check = state.check
        pivots = check.edges - alpha - check.carried
        growth = check.growth + jnp.log(jnp.abs(pivots)) - jnp.log(beta)
        goal = math.log(math.sqrt(self.space.size) / MISS_PROBABILITY)
        cleared = check.cleared | (growth >= goal) | (beta == 0)
        has_news = (cleared.all() & ~check.cleared.all()) | chain.needs_repair | ~jnp.isfinite(beta)
        return state._replace(
            chain=self._stored(chain),
            size=state.size + 1,
            projected=jnp.where(here[None], column[:, None], projected),
            link=jnp.where(here, beta, 0),
            drift=jnp.where(here[None], jnp.where(here, 0, drift)[:, None], state.drift),
            check=Check(check.edges, beta * (beta / pivots), growth, cleared),
            next_review=jnp.where(has_news, 0, state.next_review),
            products=state.products + 1,
        )

    def review_is_due(self, state: State) -> jax.Array:
        return state.products >= state.next_review

    def review_is_next(self, state: State) -> jax.Array:
        return state.products + 1 >= state.next_review

    def review(self, inputs: Inputs, state: State) -> State:
        is_finite = jnp.isfinite(state.link).all() & jnp.isfinite(state.projected).all()
        is_complete = state.size == min(self.space.size, self.capacity + 1)
        index = jnp.arange(self.capacity, dtype=jnp.int32)
        is_locked, in_use = index < state.locked, index < state.size
        values, rotation = ritz_pairs(state.projected, is_locked, in_use)
        values = jnp.where(is_locked, state.values, values)
        norm = jnp.maximum(state.norm, jnp.max(jnp.abs(values)))
        targets = targets_of(inputs, values, norm)

        links = jnp.where(is_complete, 0, matmul(state.link, rotation))
        residuals = self._residuals(state, rotation, links, inputs.noise * norm)
        residuals = jnp.hypot(residuals, inputs.error * norm)
        pairs = Pairs(values, jnp.where(is_locked, state.residuals, residuals), rotation, links)

        count = rows_kept(self.wanted, self.capacity, self.space.size)
        kept = retained(self.which, values, is_locked, in_use, count, self.wanted)
        # A locked pair gives way only to one that is better by more than both can be wrong.
        margins = 2 * targets
        merit = rank(
            self.which,
            values[kept],
            in_use[kept],
            self.wanted,
            jnp.where(is_locked, margins, 0)[kept],
        )
        wanted = kept[jnp.argsort(merit)[: self.wanted]]

        # Locking drops the links, and they return in the residual of any pair found later. So
        # together they must stay below the strictest target, with room to spare.
        allowed = 0.7 * jnp.min(targets[wanted])
        unsettled = vectors.norm((links[wanted],))
        is_settled = (unsettled <= allowed) & (state.size >= self.wanted)
        has_newcomer = ~is_locked[wanted].all()
        is_sure = jnp.where(has_newcomer, ~inputs.verify, state.check.cleared.all())
        status = first_status(
            (~is_finite, Status.NON_FINITE),
            (is_complete | (is_settled & is_sure), Status.CONVERGED),
            (state.products >= inputs.max_products, Status.MAX_PRODUCTS),
        )
        is_over = status != RUNNING
        locks = is_over | (is_settled & has_newcomer)

        new_edges, is_open = edges(self.which, values[wanted], margins[wanted])
        fresh = Check(new_edges, jnp.zeros_like(new_edges), jnp.zeros_like(new_edges), ~is_open)
        shown = wanted[presentation(self.which, values[wanted])]
        order = jnp.where(locks, kept.at[: self.wanted].set(shown), kept)
        state = when(
            locks | (state.size == self.capacity),
            lambda s: self._restart(s, pairs, order, locks),
            state._replace(norm=norm, status=status),
        )
        state = state._replace(check=vectors.select(locks, fresh, state.check))
        state = when(state.chain.needs_repair & ~is_over, lambda s: self._repair(inputs, s), state)

        steps = self._steps_to_next_review(state, unsettled / allowed, has_newcomer & ~locks)
        return state._replace(next_review=jnp.minimum(state.products + steps, inputs.max_products))

    def _steps_to_next_review(
        self, state: State, excess: jax.Array, is_converging: jax.Array
    ) -> jax.Array:
        """A review costs as much as several cheap products, and a late one wastes dear ones."""
        room = self.capacity - state.size
        # A residual seldom falls faster than this a step, so an earlier review would be in vain.
        steps = jnp.clip(jnp.nan_to_num(jnp.log(excess) / math.log(2.5)), 1, self.capacity)
        steps = jnp.maximum(jnp.ceil(steps).astype(jnp.int32), state.products // 16)
        # A full basis needs a review anyway.
        return jnp.where(is_converging & (steps + 2 < room), steps, room)

    def _residuals(
        self, state: State, rotation: jax.Array, links: jax.Array, floor: Array
    ) -> jax.Array:
        drift = matmul(state.drift, rotation)
        is_locked = (jnp.arange(self.capacity, dtype=jnp.int32) < state.locked)[:, None]
        lengths = jax.vmap(vectors.norm, in_axes=1)
        coupling = lengths((jnp.where(is_locked, drift, 0),))
        asymmetry = lengths((jnp.where(is_locked, 0, drift),))
        # Drift at the level of the declared noise is accounted for by the floor.
        coupling = jnp.where(coupling > floor, coupling, 0)
        asymmetry = jnp.where(asymmetry > 4 * floor, asymmetry, 0)
        return jnp.hypot(links, jnp.hypot(coupling, asymmetry))

    def _restart(self, state: State, pairs: Pairs, order: jax.Array, locks: jax.Array) -> State:
        """Keep the Ritz vectors in `order`, or only the wanted ones if they are to be locked."""
        count, capacity = len(order), self.capacity
        assert state.chain.basis is not None
        rotation = jnp.pad(pairs.rotation[:, order], ((0, 0), (0, capacity - count)))
        values, residuals, links = (
            jnp.pad(array[order], (0, capacity - count))
            for array in (pairs.values, pairs.residuals, pairs.links)
        )
        links = jnp.where(locks, 0, links)
        basis = vectors.rotate(self.space, rotation.T[:count], state.chain.basis)
        chain = Chain(
            # A zero vector makes the repair draw a random one.
            vectors.scale(jnp.where(locks, 0, 1), state.chain.vector),
            vectors.combine(links, basis) if self.keeps_tail else (),
            basis,
            state.chain.needs_repair | locks,
        )
        gaps, row = state.check.edges[:, None] - values[None], links[None]
        carried = jnp.sum(jnp.where(row == 0, 0, row * (row / gaps)), axis=1)
        # Not the diagonal of Ritz values, or the errors of `eigh` would add up over restarts.
        projected = matmul(rotation.T, state.projected, rotation)
        return state._replace(
            chain=chain,
            size=jnp.where(locks, self.wanted, count).astype(jnp.int32),
            locked=jnp.where(locks, self.wanted, state.locked),
            projected=jnp.where(locks, 0, (projected + projected.T) / 2),
            link=links,
            drift=jnp.where(locks, 0, matmul(state.drift, rotation)),
            values=values,
            residuals=residuals,
            check=state.check._replace(carried=carried),
        )

    def _repair(self, inputs: Inputs, state: State) -> State:
        random = draws.normal(self.space, inputs.seed, state.products)
        chain, factor = recurrence.repair(state.chain, state.size, random)
        # A chain that ran out of directions has shown every eigenvalue that its start overlaps.
        is_exhausted = (factor == 0) & (state.size > state.locked)
        check = state.check._replace(
            carried=state.check.carried * factor**2, cleared=state.check.cleared | is_exhausted
        )
        return state._replace(chain=chain, link=factor * state.link, check=check)

    def finish(self, inputs: Inputs, state: State) -> Eigenpairs:
        values = state.values[: self.wanted]
        poison = jnp.where(state.status == Status.NON_FINITE, jnp.nan, 1).astype(values.dtype)
        values = poison * values
        # The recurrence's residual falls for ever, while the true one stops at the noise.
        floor = inputs.eps * state.norm
        residuals = poison * jnp.maximum(state.residuals[: self.wanted], floor)
        converged = residuals <= targets_of(inputs, values, state.norm)
        is_short = (state.status == Status.CONVERGED) & ~converged.all()
        status = jnp.where(is_short, jnp.int32(Status.STAGNATED), state.status)
        ok = status == Status.CONVERGED
        order = presentation(self.which, values)  # true products can swap values that are close
        pairs = values[order], residuals[order], converged[order]
        return Eigenpairs(*pairs, (order,), status, ok, state.products)

    def reopen(self, inputs: Inputs, state: State, multiply: Callable[[Vector], Vector]) -> State:
        return _reopened(self, inputs, state)

    def held_to_tol(self, inputs: Inputs, state: State) -> State:
        """Pairs that were locked at a looser tol are converged again."""
        is_loose = self._doubtful(inputs, state).any() & (state.locked == self.wanted)
        has_room = state.products + self.wanted <= inputs.max_products
        return when(is_loose & has_room, lambda s: self._begin_again(inputs, s), state)

    def _doubtful(self, inputs: Inputs, state: State) -> jax.Array:
        """Which of the locked pairs are not known to have converged."""
        return (state.residuals > targets_of(inputs, state.values, state.norm))[: self.wanted]

    def is_dead_end(self, state: State) -> jax.Array:
        return state.status == Status.MAX_PRODUCTS  # its pairs were locked before they converged

    def hand_over(self, state: State, outcome: Eigenpairs) -> Eigenpairs:
        """`block` comes with the rows' order. Each piece is freed before the next is cut."""
        block = []
        for piece in state.chain.basis or ():
            block.append(_rows_in_order(piece, outcome.status, *outcome.block))
            if not isinstance(piece, jax.core.Tracer):
                piece.delete()
        return outcome._replace(block=tuple(block))


_rows_in_order = jit(
    lambda piece, status, order: jnp.where(status == Status.NON_FINITE, jnp.nan, piece[order])
)
_reopened = jit(
    lambda solver, inputs, state: solver.held_to_tol(inputs, state),
    static_argnums=0,
    donate_argnums=2,
)
