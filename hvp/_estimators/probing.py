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
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.interface import space_of
from hvp._operators.traits import Allowance, Diagonal, student_factor
from hvp._params import draws, vectors
from hvp._params.space import Space, Vector
from hvp._results.status import RUNNING, Status
from hvp._runtime.caches import jit
from hvp._runtime.types import Array, Key
from hvp._solvers.core import arguments
from hvp._solvers.core.solver import Solver, first_status, when
from hvp._solvers.core.watch import sized_as_before

Detail = Literal["total", "leaf", "entry"]
Groups = tuple[tuple[int, ...], ...]  # the segments in each

_FEWEST_PROBES = 32  # before an error bar is trusted to stop the run
_LARGEST_SUBSPACE = 128
_LARGEST_EXACT = 64  # a smaller operator costs less to read off than to sample


class Inputs(NamedTuple):
    rtol: Array
    atol: Array
    eps: Array  # of exact products
    noise: Array  # of the operator's own
    max_products: Array
    seed: Array
    part_rtol: Array | None = None


class Deflation(NamedTuple):
    basis: Vector
    size: jax.Array
    is_growing: jax.Array
    rough_trace: jax.Array
    rough_energy: jax.Array  # ‖A‖², in the Frobenius norm
    captured: jax.Array  # ‖A‖² − ‖R‖²


class State(NamedTuple):
    """Sums are tuples of arrays: the total and the leaves' parts, or the pieces of a vector."""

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


class Estimate(NamedTuple):
    value: Vector
    stderr: Vector
    status: jax.Array
    products: jax.Array


@dataclass(frozen=True)
class _Estimator(Solver):
    space: Space
    detail: Detail
    width: int
    has_exact: bool = field(default=False, kw_only=True)
    groups: Groups | None = field(default=None, kw_only=True)  # in place of single leaves

    @property
    def summed_over(self) -> str:
        return self.detail if self.groups is None else f"the groups of leaves {self.groups}"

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
        return state._replace(is_exact=jnp.bool_(False)) if self.has_exact else state

    def wants_exact(self, state: Any) -> jax.Array:
        return jnp.bool_(False) if state.is_exact is None else state.is_exact

    def exact_step(self, inputs: Inputs, state: Any, product: Vector) -> Any:
        return self._advance(inputs, state, product)

    def step(self, inputs: Inputs, state: Any, product: Vector) -> Any:
        state = self._advance(inputs, state, product)
        if not self.has_exact:
            return state
        value, stderr, status, products = self.finish(inputs, state)
        is_short = ~_are_within(stderr, _goals(inputs, value, inputs.atol))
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
        sums = functools.partial(_sums, self.space, self.detail, self.groups)
        return jax.vmap(sums)(vectors.multiply(left, right))

    def _zero_sums(self) -> Vector:
        if self.detail == "entry":
            return self.space.zeros()
        shapes = [(), (len(self.groups or self.space.segments),)] if self.detail == "leaf" else [()]
        return tuple(jnp.zeros(shape, self.space.dtype) for shape in shapes)


def _sums(space: Space, detail: Detail, groups: Groups | None, entries: Vector) -> Vector:
    if detail == "entry":
        return entries
    parts = space.by_segment(entries) if detail == "leaf" else entries
    each = jnp.stack([jnp.sum(part) for part in parts])
    total = jnp.sum(each)
    if groups is not None:
        each = jnp.stack([jnp.sum(each[np.array(group)]) for group in groups])
    return (total, each) if detail == "leaf" else (total,)


def _goals(inputs: Inputs, value: Vector, atol: Array) -> Vector:
    """The standard errors that are asked for: the total's, and with `part_rtol` the parts'."""
    pairs = zip((inputs.rtol, inputs.part_rtol), value, strict=False)
    return tuple(jnp.maximum(atol, rtol * jnp.abs(x)) for rtol, x in pairs if rtol is not None)


def _are_within(stderr: Vector, bounds: Vector) -> jax.Array:
    return jnp.stack([(x <= bound).all() for x, bound in zip(stderr, bounds, strict=False)]).all()


def _summed(samples: Vector) -> Vector:
    return tuple(jnp.sum(piece, axis=0) for piece in samples)


@dataclass(frozen=True)
class Sampling(_Estimator):
    name = "sampling the diagonal"

    capacity: int  # of the subspace: a multiple of the width, and possibly 0

    def _begin(self, inputs: Inputs, products: jax.Array) -> State:
        zero, count, sums = jnp.zeros((), self.space.dtype), jnp.int32(0), self._zero_sums()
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
        length = vectors.norm(product)
        scale = jnp.where(state.scale == 0, length, state.scale)
        product = vectors.divide(product, scale)
        was_growing = state.deflation.is_growing
        state = state._replace(scale=scale)
        if self.capacity:
            state = when(was_growing, lambda s: self._grow(inputs, s, product), state)
        state = when(~was_growing, lambda s: self._sample(inputs, s, product), state)
        state = state._replace(products=state.products + self.width)

        def draw(_: Vector) -> Vector:
            return vectors.project_out(self._probes(inputs, state.products), state.deflation.basis)

        status = first_status(
            (~jnp.isfinite(length), Status.NON_FINITE),
            ((state.probes >= _FEWEST_PROBES) & self._is_accurate(inputs, state), Status.CONVERGED),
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
        if self.detail == "total":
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
        noise = [jnp.abs(a) + jnp.abs(b) for a, b in zip(state.known, state.mean, strict=True)]
        if self.detail != "entry":
            noise[0] = state.magnitude + jnp.abs(state.mean[0])
        value = vectors.add(state.known, 1, state.mean)
        return value, stderr, vectors.scale(self._noise(inputs, state), tuple(noise))

    def _is_accurate(self, inputs: Inputs, state: State) -> jax.Array:
        if self.detail == "entry":
            return jnp.bool_(False)
        value, stderr, noise = self._estimate(inputs, state)
        asked = _goals(inputs, value, self._atol(inputs, state))
        return _are_within(stderr, tuple(map(jnp.maximum, asked, noise)))

    def finish(self, inputs: Inputs, state: State) -> Estimate:
        value, stderr, noise = self._estimate(inputs, state)
        # When the budget ends the run, the error bar has not chosen its own moment to be small.
        is_enough = (state.status == Status.MAX_PRODUCTS) & self._is_accurate(inputs, state)
        status = first_status((is_enough, Status.CONVERGED), (True, state.status))
        stderr = jax.tree.map(jnp.maximum, stderr, noise)
        value, stderr = vectors.scale(state.scale, value), vectors.scale(state.scale, stderr)
        return _checked(Estimate(value, stderr, status, state.products))

    def reopen(self, inputs: Inputs, state: State, multiply: Callable[[Vector], Vector]) -> State:
        return state._replace(status=_status_now(self.width, inputs, state))


def _with_budget(width: int, inputs: Inputs, state: State) -> jax.Array:
    """The status, given that the budget may have grown."""
    has_room = state.products + width <= inputs.max_products
    return first_status(
        ((state.status == Status.MAX_PRODUCTS) & has_room, RUNNING), (True, state.status)
    )


_status_now = jit(_with_budget, static_argnums=0)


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
        return Reading(block, self._zero_sums(), self._zero_sums(), products, jnp.bool_(False))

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
        return _checked(Estimate(state.known, noise, jnp.int32(Status.CONVERGED), state.products))


def _checked(outcome: Estimate) -> Estimate:
    is_bad = (outcome.status == Status.NON_FINITE) | ~jnp.isfinite(vectors.norm(outcome.value))
    value, stderr = jax.tree.map(lambda x: jnp.where(is_bad, jnp.nan, x), outcome[:2])
    status = first_status((is_bad, Status.NON_FINITE), (True, outcome.status))
    return Estimate(value, stderr, status, outcome.products)


def without_probes(
    A: Operator,
    detail: Detail,
    allowance: Allowance,
    saved: dict[str, Any],
    groups: Groups | None = None,
) -> Estimate | None:
    """From the diagonal, if A can give that itself. A saved run of probes goes on as it began."""
    if space_of(A).size <= min(allowance.passes, _LARGEST_EXACT):
        allowance = allowance._replace(passes=0)  # Reading it from products is exact too.
    found = None if saved else interface.diagonal_of(A, allowance)
    return found and _from_diagonal(space_of(A), detail, groups, found)


@functools.partial(jit, static_argnums=(0, 1, 2))
def _from_diagonal(
    space: Space, detail: Detail, groups: Groups | None, diagonal: Diagonal
) -> Estimate:
    value, stderr = (_sums(space, detail, groups, x) for x in diagonal[:2])
    return _checked(Estimate(value, stderr, jnp.int32(Status.CONVERGED), diagonal.passes))


def prepare(
    A: Operator,
    name: str,
    detail: Detail,
    budget: int,
    rtol: Array,
    atol: Array,
    key: Key | None,
    saved: dict[str, Any],
    groups: Groups | None = None,
) -> tuple[Solver, Inputs]:
    """The method that suits the budget, the memory and a checkpoint's options, and its inputs."""
    blocks = 5 + arguments.temporaries(A, 5)
    sums = 4 * (detail == "entry") + arguments.temporaries(A, 4)  # beside the blocks and the basis
    space, room = space_of(A), arguments.affordable_vectors(A) - sums
    has_exact = detail != "entry" and interface.exact(A) is not None
    eps, noise = (np.array(x, A.dtype) for x in (arguments.least_noise(A), A.eps))
    inputs = Inputs(
        rtol,
        atol,
        eps if has_exact else noise,
        noise,
        np.array(budget, np.int32),
        arguments.seed(key),
    )
    if space.size <= min(budget, _LARGEST_EXACT, room // 4):
        return Exact(space, detail, space.size, has_exact=has_exact, groups=groups), inputs
    width = max(1, min(budget // 10, 16, space.size // 4, room // (2 * blocks)))
    rows = min(budget // 2, space.size // 2, _LARGEST_SUBSPACE, room - blocks * width)
    capacity = rows - rows % width if rows >= 2 * width else 0
    held = capacity + blocks * width + sums
    interface.reserve(A, held, name, "choose fewer entries with wrt")
    solver = Sampling(space, detail, width, capacity, has_exact=has_exact, groups=groups)
    return sized_as_before(solver, saved, "width", "capacity"), inputs
