"""Extreme eigenvalues from one Lanczos chain that keeps no basis.

Such a chain loses its orthogonality, and then finds each eigenvalue again and again. Yet a true
eigenvalue still lies within 2.5 residuals of every Ritz value, plus the noise (Paige, 1980). So
Ritz values that are further apart than that are different eigenvalues, and of the others only the
most accurate counts. A repeated eigenvalue cannot be told from its ghosts, and comes once.

The same chain shows that no eigenvalue was missed, by the argument in `thick_restart`. On an
interval without a root, the polynomial |p| is least at one of the ends. So an interval between two
of the values is clear if at any one step it held no Ritz value, and |p| ≥ √n/δ at both its ends.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from hvp._params import draws, vectors
from hvp._params.space import Space, Vector
from hvp._results.status import RUNNING, Status
from hvp._runtime.caches import jit
from hvp._runtime.types import Array
from hvp._solvers.core import recurrence
from hvp._solvers.core.in_place import OneChain
from hvp._solvers.core.recurrence import Chain
from hvp._solvers.core.solver import first_status, when
from hvp._solvers.ritz import edges, presentation, rank, ritz_pairs
from hvp._solvers.thick_restart import MISS_PROBABILITY, Eigenpairs, Inputs

MOST_STEPS = 2**13  # Each review decomposes a dense matrix of up to this size.
_SIZES = (64, 192, 512, 1024, 2048)  # which a review pads that matrix to
_PAIGE = 2.5
_SPREAD = 1 / 3  # of eps·|λ| a step, which is twice the most that was seen on steep spectra


class State(NamedTuple):
    chain: Chain
    alpha: jax.Array
    beta: jax.Array
    steps: jax.Array  # of this chain
    values: jax.Array  # the wanted ones, in order of rank
    links: jax.Array  # their residuals without the noise, or infinity where none is found yet
    norm: jax.Array
    is_exact: jax.Array
    next_review: jax.Array
    products: jax.Array
    status: jax.Array

    @property
    def done(self) -> jax.Array:
        return self.status != RUNNING


@dataclass(frozen=True)
class DistinctValues(OneChain[Inputs, State]):
    name = "eigsh without vectors"
    holds_its_request = True
    law = draws.gaussian

    space: Space
    size: int  # of the operator
    wanted: int
    which: str
    capacity: int  # the steps of one chain
    has_cheap: bool

    @property
    def has_exact(self) -> bool:
        return self.has_cheap

    def init(self, inputs: Inputs, start: Vector | None) -> State:
        zero = jnp.zeros((), jnp.int32)
        return self._begin(inputs, zero, is_exact=inputs.error >= inputs.tol)

    def _begin(self, inputs: Inputs, products: jax.Array, is_exact: Array | bool) -> State:
        def filled(size: int, value: float) -> jax.Array:
            return jnp.full(size, value, self.space.dtype)

        return State(
            recurrence.begin(self.space, draws.normal(self.space, inputs.seed, 0), None),
            alpha=filled(self.capacity, 0),
            beta=filled(self.capacity, 0),
            steps=jnp.zeros_like(products),
            values=filled(self.wanted, 0),
            links=filled(self.wanted, jnp.inf),
            norm=jnp.zeros((), self.space.dtype),
            is_exact=jnp.asarray(is_exact & self.has_cheap),
            next_review=jnp.minimum(products + self.wanted + 8, inputs.max_products),
            products=products,
            status=jnp.full_like(products, RUNNING),
        )

    def request(self, inputs: Inputs, state: State) -> Vector:
        return state.chain.vector

    def step(self, inputs: Inputs, state: State, product: Vector) -> State:
        chain, (alpha, beta, _) = recurrence.extend(state.chain, state.steps, product)
        return self.noted(state._replace(chain=chain), alpha, beta)

    def on_one_entry(self) -> Self:
        return replace(self, space=Space.flat(1, self.space.dtype))

    def new_draw(self, inputs: Inputs, state: State) -> tuple[jax.Array, Array, int]:
        return state.steps == 0, inputs.seed, 0

    def noted(self, state: State, alpha: jax.Array, beta: jax.Array) -> State:
        here = jnp.arange(self.capacity, dtype=jnp.int32) == state.steps
        return state._replace(
            alpha=jnp.where(here, alpha, state.alpha),
            beta=jnp.where(here, beta, state.beta),
            steps=state.steps + 1,
            next_review=jnp.where(jnp.isfinite(beta) & ~here[-1], state.next_review, 0),
            products=state.products + 1,
        )

    def wants_exact(self, state: State) -> jax.Array:
        return state.is_exact

    def review_is_due(self, state: State) -> jax.Array:
        return state.products >= state.next_review

    def review_is_next(self, state: State) -> jax.Array:
        return state.products + 1 >= state.next_review

    def review(self, inputs: Inputs, state: State) -> State:
        values, links = self._ritz_values(state)
        state = state._replace(norm=jnp.maximum(state.norm, jnp.abs(values).max()))
        # While a ghost closes in on a value, it spoils that value's residual for a few steps.
        values, links = jnp.append(state.values, values), jnp.append(state.links, links)
        noise = self._noise(inputs, state, values)
        grain = state.norm * inputs.eps
        is_distinct = _distinct(values, links, noise, grain, self.wanted + state.steps)
        is_rough = self._are_rough(inputs, state, values, links, is_distinct)
        so_far = self._with_best(state, values, links, is_distinct | is_rough)
        state = self._with_best(state, values, links, is_distinct)
        is_found = jnp.isfinite(state.links)

        residuals, targets = self._residuals_and_targets(inputs, state)
        noise = self._noise(inputs, state, state.values)
        is_settled = (~is_found | (residuals <= targets)).all()
        is_sure = self._is_clear(inputs, state, 2 * targets + noise)
        is_finite = jnp.isfinite(state.alpha).all() & jnp.isfinite(state.beta).all()
        is_full, is_cheap = state.steps == self.capacity, self.has_cheap & ~state.is_exact
        has_ended = is_settled & is_sure
        # Cheap products have shown all they can, of a value that needs more.
        is_blurred = ((state.links <= noise) & (1.1 * noise > targets)).any()
        switches = is_cheap & jnp.where(has_ended, ~is_found.all(), is_blurred | is_full)
        switches &= state.products + self.wanted <= inputs.max_products
        status = first_status(
            (~is_finite, Status.NON_FINITE),
            (switches, RUNNING),
            (has_ended & is_found.all(), Status.CONVERGED),
            (has_ended, Status.STAGNATED),
            (is_full | (state.products >= inputs.max_products), Status.MAX_PRODUCTS),
        )
        later = jnp.minimum(state.products + 2 + state.steps // 16, inputs.max_products)
        best = (so_far.values, so_far.links), (state.values, state.links)
        values, links = vectors.select(status == Status.MAX_PRODUCTS, *best)
        state = state._replace(values=values, links=links, status=status, next_review=later)
        if not self.has_cheap:
            return state
        return when(switches & is_finite, lambda s: self._begin(inputs, s.products, True), state)

    def _with_best(
        self, state: State, values: jax.Array, links: jax.Array, counts: jax.Array
    ) -> State:
        best = jnp.argsort(rank(self.which, values, counts, self.wanted))[: self.wanted]
        links = jnp.where(counts[best], links[best], jnp.inf)
        return state._replace(values=values[best], links=links)

    def _are_rough(
        self, inputs: Inputs, state: State, values: jax.Array, links: jax.Array, kept: jax.Array
    ) -> jax.Array:
        """The Ritz values that are too inaccurate to tell from a kept one, and yet lie beside it.

        In a crowded spectrum, a run that is cut short would else give values from far inside.
        """
        _, targets = self._residuals_and_targets(inputs, state._replace(values=values, links=links))
        reach = _PAIGE * links + self._noise(inputs, state, values)

        def lies_apart(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
            # A ghost is far nearer to the value that it closes in on than its residual says.
            return (~kept | (jnp.abs(values - pair[0]) > jnp.maximum(reach, pair[1] / 4))).all()

        is_apart = jax.lax.map(lies_apart, (values, links))
        is_present = jnp.arange(len(values), dtype=jnp.int32) >= self.wanted
        return is_present & is_apart & jnp.isfinite(links) & (links > targets)

    def _rounding(self, inputs: Inputs, state: State, values: jax.Array) -> jax.Array:
        """The products' errors add up like a random walk, and a value's ghosts spread steadily."""
        steps = state.steps.astype(self.space.dtype)
        walk = jnp.maximum(1, jnp.sqrt(steps) / 4)
        return (walk * state.norm + _SPREAD * steps * jnp.abs(values)) * inputs.eps

    def _error(self, inputs: Inputs, state: State) -> jax.Array:
        return jnp.where(state.is_exact, 0, inputs.error) * state.norm

    def _noise(self, inputs: Inputs, state: State, values: jax.Array) -> jax.Array:
        return jnp.maximum(self._error(inputs, state), self._rounding(inputs, state, values))

    def _residuals_and_targets(self, inputs: Inputs, state: State) -> tuple[jax.Array, jax.Array]:
        rounding = self._rounding(inputs, state, state.values)
        residuals = jnp.maximum(jnp.hypot(state.links, self._error(inputs, state)), rounding)
        return residuals, jnp.maximum(jnp.abs(state.values) * inputs.tol, rounding)

    def _ritz_values(self, state: State) -> tuple[jax.Array, jax.Array]:
        """And their links. Both are padded to the capacity, with zeros and infinities."""
        sizes = [*(size for size in _SIZES if size < self.capacity), self.capacity]
        branches = [functools.partial(_decomposed, size) for size in sizes]
        too_small = jnp.sum(jnp.array(sizes, jnp.int32) < state.steps)
        return jax.lax.switch(too_small, branches, state.alpha, state.beta, state.steps)

    def _is_clear(self, inputs: Inputs, state: State, margins: jax.Array) -> jax.Array:
        """Whether no other eigenvalue, beyond the margins of the values, would be wanted."""
        is_found, far = jnp.isfinite(state.links), 4 * state.norm
        bounds, is_open = edges(self.which, state.values, margins)
        upper = jnp.where(is_found.all(), jnp.where(is_open[0], bounds[0], far), -far)
        lower = jnp.where(is_found.all() & is_open[1], bounds[1], -far)
        values = jnp.where(is_found, state.values, far)
        order = jnp.argsort(values)
        starts = jnp.append(-far, (values + margins)[order])
        ends = jnp.append((values - margins)[order], far)
        starts = jnp.concatenate([jnp.maximum(starts, upper), starts])
        ends = jnp.concatenate([ends, jnp.minimum(ends, lower)])
        points, goal = jnp.stack([starts, ends]), math.sqrt(self.size) / MISS_PROBABILITY

        def advance(j: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            carried, growth, roots_above, is_clear = carry
            pivots, beta = points - state.alpha[j] - carried, state.beta[j]
            growth += jnp.log(jnp.abs(pivots)) - jnp.log(beta)
            roots_above += (pivots < 0).astype(jnp.int32)
            is_steep = (growth >= math.log(goal)).all(axis=0)
            is_steep |= ~inputs.verify & (j + 1 == state.steps) & is_found.all()
            is_clear |= is_steep & (roots_above[0] == roots_above[1])
            return beta * (beta / pivots), growth, roots_above, is_clear

        zeros = jnp.zeros_like(points)
        start = zeros, zeros, zeros.astype(jnp.int32), starts >= ends
        return jax.lax.fori_loop(0, state.steps, advance, start)[-1].all()

    def finish(self, inputs: Inputs, state: State) -> Eigenpairs:
        residuals, targets = self._residuals_and_targets(inputs, state)
        is_known = jnp.isfinite(state.links) & (state.status != Status.NON_FINITE)
        values, residuals = (jnp.where(is_known, x, jnp.nan) for x in (state.values, residuals))
        order = presentation(self.which, values)
        pairs = values[order], residuals[order], (residuals <= targets)[order]
        return Eigenpairs(
            *pairs, (), state.status, state.status == Status.CONVERGED, state.products
        )

    def reopen(self, inputs: Inputs, state: State, multiply: object) -> State:
        """A review finds out whether the call now asks for more."""
        status, next_review = _reopened(state)
        return state._replace(status=status, next_review=next_review)


@jit
def _reopened(state: State) -> tuple[jax.Array, jax.Array]:
    return jnp.full_like(state.status, RUNNING), jnp.where(state.done, 0, state.next_review)


def _decomposed(
    size: int, alpha: jax.Array, beta: jax.Array, steps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    rows = jnp.arange(size, dtype=jnp.int32)
    beside = jnp.diag(jnp.where(rows + 1 < steps, beta[:size], 0)[:-1], 1)
    matrix = jnp.diag(alpha[:size]) + beside + beside.T
    values, rotation = ritz_pairs(matrix, jnp.zeros(size, bool), rows < steps)
    links = jnp.where(rows < steps, jnp.abs(beta[steps - 1] * rotation[steps - 1]), jnp.inf)
    # A value has far more of the start in it than its ghosts have, and so comes before them.
    order, padding = jnp.argsort(-jnp.abs(rotation[0])), (0, len(alpha) - size)
    return jnp.pad(values[order], padding), jnp.pad(links[order], padding, constant_values=jnp.inf)


def _distinct(
    values: jax.Array, links: jax.Array, noise: jax.Array, grain: jax.Array, count: jax.Array
) -> jax.Array:
    """Which values are surely other eigenvalues than all the more accurate ones that count.

    `grain` is the rounding of one product. Of those that are as accurate as that, the first counts.
    """
    order, reach = jnp.argsort(jnp.maximum(links, grain)), _PAIGE * links + noise
    trails = _trails(values, links <= grain, 2 * grain)

    def consider(place: jax.Array, flags: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        i, (is_kept, is_taken) = order[place], flags
        is_near = jnp.abs(values - values[i]) <= reach + reach[i]
        keeps = jnp.isfinite(links[i]) & ~(is_taken & is_near).any()
        return is_kept.at[i].set(keeps), is_taken | (keeps & (trails == trails[i]))

    none = jnp.zeros(len(values), bool)
    return jax.lax.fori_loop(0, count, consider, (none, none))[0]


def _trails(values: jax.Array, is_accurate: jax.Array, gap: jax.Array) -> jax.Array:
    """A number for each value, which accurate ones share if no wider gap lies between them.

    Beside a far larger eigenvalue, each new ghost can lie a rounding further off than the last.
    """
    places = jnp.where(is_accurate, values, jnp.inf)
    order = jnp.argsort(places)
    goes_on = jnp.append(False, jnp.diff(places[order]) <= gap)
    return jnp.zeros(len(values), jnp.int32).at[order].set(jnp.cumsum(~goes_on, dtype=jnp.int32))
