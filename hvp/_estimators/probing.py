"""Estimating the diagonal, or sums over it: exactly where A is large, by sampling elsewhere.

With P the projection on a subspace and R = (I − P)·A·(I − P),

    diag(A) = diag(A − R) + E[z ∘ Rz]    for z with independent entries ±1.

The subspace is a block Krylov space, so every product adds a dimension and also tells what A − R
is there. It grows for as long as that saves more probes than it costs. The probes that follow are
independent of it and of each other, which makes their standard error exact.

If the noise of cheap products is all that keeps a trace from its tolerance, it is estimated again
from true float32 ones.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hvp._estimators.sums import (
    FEWEST_PROBES,
    LARGEST_EXACT,
    Estimate,
    Inputs,
    Sums,
    are_within,
    goals,
)
from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.traits import student_factor
from hvp._params import draws, vectors
from hvp._params.space import Space, Vector
from hvp._results.status import RUNNING, Status
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._solvers.core import arguments, stepping
from hvp._solvers.core.solver import Solver, first_status, when
from hvp._solvers.core.watch import sized_as_before

_LARGEST_SUBSPACE = 128


class Deflation(NamedTuple):
    basis: Vector
    size: jax.Array
    is_growing: jax.Array
    rough_trace: jax.Array
    rough_energy: jax.Array  # ‖A‖², in the Frobenius norm
    captured: jax.Array  # ‖A‖² − ‖R‖²


class State(NamedTuple):
    block: Vector  # to multiply next
    deflation: Deflation
    scale: jax.Array  # the unit of all sums, so that their squares stay in range
    known: Vector  # of diag(A − R)
    magnitude: jax.Array  # of the terms in the total, which sets its rounding error
    mean: Vector  # of z ∘ Rz
    scatter: Vector  # Σ (z ∘ Rz − mean)²
    probes: jax.Array
    products: jax.Array
    status: jax.Array
    is_exact: jax.Array | None = None  # whether exact products have taken over from cheap ones

    @property
    def done(self) -> jax.Array:
        return self.status != RUNNING


@dataclass(frozen=True)
class _Estimator(Solver):
    sums: Sums
    width: int
    has_exact: bool = field(default=False, kw_only=True)

    @property
    def space(self) -> Space:
        return self.sums.space

    @property
    def summed_over(self) -> str:
        return self.sums.in_words

    @property
    def block_width(self) -> int:
        return self.width

    def request(self, inputs: Inputs, state: Any) -> Vector:
        return state.block

    @abc.abstractmethod
    def _begin(self, inputs: Inputs, products: jax.Array) -> Any: ...

    @abc.abstractmethod
    def _advance(self, inputs: Inputs, state: Any, product: Vector) -> Any: ...

    def init(self, inputs: Inputs, start: Vector | None) -> Any:
        state = self._begin(inputs, jnp.int32(0))
        return state._replace(is_exact=inputs.is_too_noisy) if self.has_exact else state

    def reopen(self, inputs: Inputs, state: Any, multiply: Callable[[Vector], Vector]) -> Any:
        """A run of an earlier release may have trusted products that round too badly."""
        if self.has_exact and processes.to_host(_must_begin_again(inputs, state.is_exact)):
            return stepping.init(self, inputs, None)._replace(products=state.products)
        return state

    def wants_exact(self, state: Any) -> jax.Array:
        return jnp.bool_(False) if state.is_exact is None else state.is_exact

    def exact_step(self, inputs: Inputs, state: Any, product: Vector) -> Any:
        return self._advance(inputs, state, product)

    def step(self, inputs: Inputs, state: Any, product: Vector) -> Any:
        state = self._advance(inputs, state, product)
        if not self.has_exact:
            return state
        value, stderr, status, products = self.finish(inputs, state)
        is_short = ~are_within(stderr, goals(inputs, value, inputs.atol))
        repeats = (status == Status.CONVERGED) & is_short & (2 * products <= inputs.max_products)
        return when(
            state.done & repeats,
            lambda _: self._begin(inputs, products)._replace(is_exact=jnp.bool_(True)),
            state,
        )

    def _noise(self, inputs: Inputs, state: Any) -> jax.Array:
        return jnp.where(self.wants_exact(state), inputs.eps, inputs.noise)

    def _samples(self, left: Vector, right: Vector) -> Vector:
        """For each pair of rows, the wanted sums over their entrywise product."""
        return jax.vmap(self.sums.of)(vectors.multiply(left, right))


def _summed(samples: Vector) -> Vector:
    return tuple(jnp.sum(piece, axis=0) for piece in samples)


@dataclass(frozen=True)
class Sampling(_Estimator):
    name = "sampling the diagonal"

    capacity: int  # of the subspace: a multiple of the width, and possibly 0

    def _begin(self, inputs: Inputs, products: jax.Array) -> State:
        zero, count, sums = jnp.zeros((), self.space.dtype), jnp.int32(0), self.sums.zeros()
        basis = vectors.zeros(self.space, self.capacity)
        deflation = Deflation(basis, count, jnp.bool_(self.capacity > 0), zero, zero, zero)
        block = self._probes(inputs, products)
        if self.capacity:
            random = draws.normal_block(self.space, inputs.seed, 0, self.width)
            block = vectors.orthonormal_span(random)
        return State(
            block, deflation, zero, sums, zero, sums, sums, count, products, count + RUNNING
        )

    def _probes(self, inputs: Inputs, products: jax.Array) -> Vector:
        return draws.sign_block(self.space, inputs.seed, products, self.width)

    def _advance(self, inputs: Inputs, state: State, product: Vector) -> State:
        scale = when(state.scale == 0, lambda _: vectors.norm(product), state.scale)
        product = vectors.divide(product, scale)
        is_finite = jnp.isfinite(scale) & jnp.isfinite(vectors.dot(product, product))
        was_growing = state.deflation.is_growing
        state = state._replace(scale=scale)
        if self.capacity:
            state = when(was_growing, lambda s: self._grow(inputs, s, product), state)
        state = when(~was_growing, lambda s: self._sample(inputs, s, product), state)
        state = state._replace(products=state.products + self.width)

        def draw(_: Vector) -> Vector:
            return vectors.project_out(self._probes(inputs, state.products), state.deflation.basis)

        status = first_status(
            (~is_finite, Status.NON_FINITE),
            ((state.probes >= FEWEST_PROBES) & self._is_accurate(inputs, state), Status.CONVERGED),
            (state.products + self.width > inputs.max_products, Status.MAX_PRODUCTS),
        )
        block = when(~state.deflation.is_growing, draw, state.block)
        return state._replace(block=block, status=status)

    def _grow(self, inputs: Inputs, state: State, product: Vector) -> State:
        old, width = state.deflation, self.width
        basis, size = vectors.set_rows(old.basis, old.size, state.block), old.size + width
        outside = vectors.project_out(product, basis)
        quotients = jax.vmap(vectors.dot)(state.block, product)
        core = vectors.gram(state.block, product)
        gain = jnp.sum(core**2) + 2 * vectors.dot(outside, outside)
        # The first block is random, so it also gives rough estimates.
        is_first, per_row = old.size == 0, float(self.space.size) / width
        trace = jnp.where(is_first, per_row * jnp.sum(quotients), old.rough_trace)
        energy = jnp.where(is_first, per_row * vectors.dot(product, product), old.rough_energy)
        captured = old.captured + gain

        # A probe's variance is 2‖R‖². So this block saved 2·gain/error² of them, where the error
        # is the one asked for, or the one that the budget allows if that is larger.
        left = (inputs.max_products - state.products - width).astype(gain.dtype)
        attainable = jnp.where(captured < energy / 2, 2 * (energy - captured) / left, 0)
        rtol = inputs.rtol
        if inputs.part_rtol is not None:  # Equal parts would share the trace and its variance.
            rtol = jnp.minimum(rtol, inputs.part_rtol / len(state.known[1]) ** 0.5)
        goal = jnp.maximum(self._atol(inputs, state), rtol * jnp.abs(trace))
        error = jnp.maximum(goal, self._noise(inputs, state) * jnp.sqrt(captured))
        has_paid = 2 * gain > width * jnp.maximum(error**2, attainable)
        budget = inputs.max_products - (state.products - old.size)  # less an earlier, cheap run
        has_room = (size < self.capacity) & (2 * (size + width) <= budget)
        is_growing = (is_first | has_paid) & has_room

        # Only the last block's products reach outside the subspace.
        last = vectors.add(product, jnp.where(is_growing, 0, 1), outside)
        random = draws.normal_block(self.space, inputs.seed, size, width)
        # A trace of noise gives the block full rank when A has run out of directions.
        length = vectors.norm(product)
        noise = jnp.where(length > 0, 8 * jnp.finfo(length.dtype).eps * length, 1)
        following = vectors.add(outside, noise, vectors.unit(random))
        return state._replace(
            block=vectors.orthonormal_span(following, basis),
            deflation=Deflation(basis, size, is_growing, trace, energy, captured),
            known=vectors.add(state.known, 1, _summed(self._samples(state.block, last))),
            magnitude=state.magnitude + jnp.sum(jnp.abs(quotients)),
        )

    def _sample(self, inputs: Inputs, state: State, product: Vector) -> State:
        if self.sums.detail == "total":
            samples = self._samples(state.block, product)
        else:
            outside = vectors.project_out(product, state.deflation.basis)
            samples = self._samples(self._probes(inputs, state.products), outside)
        # Merging means and scatters, unlike summing squares, loses nothing to a large mean.
        probes = state.probes + self.width
        share = self.width / probes.astype(self.space.dtype)
        mean = vectors.scale(1 / self.width, _summed(samples))
        spread = jax.vmap(lambda sample: vectors.add(sample, -1, mean))(samples)
        shift = vectors.add(mean, -1, state.mean)
        scatter = vectors.add(state.scatter, 1, _summed(vectors.multiply(spread, spread)))
        return state._replace(
            mean=vectors.add(state.mean, share, shift),
            scatter=vectors.add(scatter, self.width * (1 - share), vectors.multiply(shift, shift)),
            probes=probes,
        )

    def _atol(self, inputs: Inputs, state: State) -> jax.Array:
        return jnp.divide(inputs.atol, jnp.where(state.scale > 0, state.scale, 1))

    def _estimate(self, inputs: Inputs, state: State) -> tuple[Vector, Vector, Vector]:
        """The values, their standard errors from sampling, and the noise of the products."""
        probes = state.probes.astype(self.space.dtype)
        student = student_factor(probes)
        stderr = tuple(student * jnp.sqrt(s / (probes * (probes - 1))) for s in state.scatter)
        noise = self.sums.rounding(
            self._noise(inputs, state), state.known, state.magnitude, state.mean
        )
        return vectors.add(state.known, 1, state.mean), stderr, noise

    def _is_accurate(self, inputs: Inputs, state: State) -> jax.Array:
        if self.sums.detail == "entry":
            return jnp.bool_(False)
        value, stderr, noise = self._estimate(inputs, state)
        asked = goals(inputs, value, self._atol(inputs, state))
        return are_within(stderr, tuple(map(jnp.maximum, asked, noise)))

    def finish(self, inputs: Inputs, state: State) -> Estimate:
        value, stderr, noise = self._estimate(inputs, state)
        # When the budget ends the run, the error bar has not chosen its own moment to be small.
        is_enough = (state.status == Status.MAX_PRODUCTS) & self._is_accurate(inputs, state)
        status = first_status((is_enough, Status.CONVERGED), (True, state.status))
        stderr = jax.tree.map(jnp.maximum, stderr, noise)
        value, stderr = vectors.scale(state.scale, value), vectors.scale(state.scale, stderr)
        return Estimate(value, stderr, status, state.products).checked()

    def reopen(self, inputs: Inputs, state: State, multiply: Callable[[Vector], Vector]) -> State:
        state = super().reopen(inputs, state, multiply)
        return state._replace(status=_status_now(self.width, inputs, state))


def _with_budget(width: int, inputs: Inputs, state: State) -> jax.Array:
    """The status, given that the budget may have grown."""
    has_room = state.products + width <= inputs.max_products
    return first_status(
        ((state.status == Status.MAX_PRODUCTS) & has_room, RUNNING), (True, state.status)
    )


_status_now = jit(_with_budget, static_argnums=0)
_must_begin_again = jit(lambda inputs, is_exact: inputs.is_too_noisy & ~is_exact)


class Subspace(NamedTuple):
    basis: Vector
    known: Vector
    magnitude: jax.Array
    products: jax.Array


class Deflating(Sampling):
    """It ends with the subspace, and leaves the probes to its caller."""

    def _advance(self, inputs: Inputs, state: State, product: Vector) -> State:
        state = super()._advance(inputs, state, product)
        is_grown = ~state.deflation.is_growing
        return state._replace(status=jnp.where(is_grown, Status.CONVERGED, state.status))

    def finish(self, inputs: Inputs, state: State) -> Any:
        known = vectors.scale(state.scale, state.known)
        return Subspace((), known, state.scale * state.magnitude, state.products)

    def hand_over(self, state: State, outcome: Subspace) -> Subspace:
        return outcome._replace(basis=state.deflation.basis)


class Reading(NamedTuple):
    block: Vector
    known: Vector
    magnitude: Vector
    products: jax.Array
    done: jax.Array
    is_exact: jax.Array | None = None


class Exact(_Estimator):
    """One block of all n unit vectors."""

    name = "reading the diagonal"

    def _begin(self, inputs: Inputs, products: jax.Array) -> Reading:
        block = jax.vmap(self.space.from_flat)(jnp.eye(self.width, dtype=self.space.dtype))
        return Reading(block, self.sums.zeros(), self.sums.zeros(), products, jnp.bool_(False))

    def _advance(self, inputs: Inputs, state: Reading, product: Vector) -> Reading:
        samples = self._samples(state.block, product)
        magnitude = _summed(tuple(map(jnp.abs, samples)))
        return state._replace(
            known=_summed(samples),
            magnitude=magnitude,
            products=state.products + self.width,
            done=~state.done,
        )

    def finish(self, inputs: Inputs, state: Reading) -> Estimate:
        noise = vectors.scale(self._noise(inputs, state), state.magnitude)
        return Estimate(state.known, noise, jnp.int32(Status.CONVERGED), state.products).checked()


def prepare(A: Operator, name: str, sums: Sums, budget: int, saved: dict[str, Any]) -> Solver:
    """The method that suits the budget, the memory and a checkpoint's options."""
    has_exact, room = sums.have_exact(A), arguments.affordable_vectors(A)
    if sums.space.size <= min(budget, LARGEST_EXACT, (room - _beside_blocks(A, sums)) // 4):
        return Exact(sums, sums.space.size, has_exact=has_exact)
    width, capacity, held = sizes(A, sums, budget, room)
    interface.reserve(A, held, name, "choose fewer entries with wrt")
    solver = Sampling(sums, width, capacity, has_exact=has_exact)
    return sized_as_before(solver, saved, "width", "capacity")


def sizes(A: Operator, sums: Sums, budget: int, room: int) -> tuple[int, int, int]:
    """The width and capacity of a `Sampling` with room for so many vectors, and those it holds."""
    blocks, beside, size = 5 + arguments.temporaries(A, 5), _beside_blocks(A, sums), sums.space.size
    width = max(1, min(budget // 10, 16, size // 4, (room - beside) // (2 * blocks)))
    rows = min(budget // 2, size // 2, _LARGEST_SUBSPACE, room - beside - blocks * width)
    capacity = rows - rows % width if rows >= 2 * width else 0
    return width, capacity, capacity + blocks * width + beside


def _beside_blocks(A: Operator, sums: Sums) -> int:
    return 4 * (sums.detail == "entry") + arguments.temporaries(A, 4)
