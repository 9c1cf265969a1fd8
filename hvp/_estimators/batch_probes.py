"""Sums over the diagonal of A = Σ w_b·A_b, with probes of its own for each batch b.

Σ w_b·z_b ∘ A_b·z_b costs as much as one product, but the batches' errors are independent and
cancel. Each batch gets at least two probes in a pass. Their scatter is the probes' noise alone,
however the batches differ, and a loader may group the examples anew for the next pass.

The first pass shows how many probes the goal takes. Its entries are uneven, since a term that
couples two of them would hide from a few signs. If it takes many, they begin again as signs, which
are more accurate. If it still does, a subspace is taken out as in `probing`.
"""

import collections
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._estimators import probing
from hvp._estimators.data_error import Spread
from hvp._estimators.sums import (
    FEWEST_PROBES,
    LARGEST_EXACT,
    Estimate,
    Inputs,
    Sums,
    are_within,
    goals,
)
from hvp._operators import by_batch, interface
from hvp._operators.base import Operator
from hvp._operators.terms import Term
from hvp._operators.traits import student_factor
from hvp._params import draws, vectors
from hvp._params.space import Vector
from hvp._results.status import Status
from hvp._runtime.caches import light_jit
from hvp._runtime.types import Array
from hvp._runtime.xla import is_top_level
from hvp._solvers.core import arguments
from hvp._solvers.core.solver import first_status

NAME = "probing each batch"

_FEWEST_BATCHES = 16  # With fewer, a first pass says too little of the error to plan by.
_MOST_IN_A_PASS = 64  # Shared probes take about as many for their subspace and their error bar.
_FEWEST_BEFORE_DEFLATING = 16  # Only those probes show the error from the data.
_FEWEST_TO_DEFLATE_WITH = 32  # A smaller subspace seldom makes up for the probes that it costs.
_SHORT_VECTOR_BYTES = 2**24
_QUEUED_BLOCKS = 2


class Tally(NamedTuple):
    """Of independent blocks of samples. Nothing is kept squared, so any scale stays in range."""

    total: Vector
    lost: Vector  # to rounding in the total, as in Kahan's summation
    error: Vector  # the total's standard error
    # This is the root of the sum of the entries' squares. It shows which blocks matter even
    # where a sum's few samples happen to agree. For single entries it is the error, and left out.
    energy: Vector
    concentration: Vector  # Σ (a block's share of the energy²)², which is 1/blocks if all are equal
    drawn: jax.Array  # the number of the next probe
    has_signs: jax.Array


class State(NamedTuple):
    """Checkpoints hold the names of its fields and of theirs, so those must stay."""

    tally: Tally
    basis: Vector
    known: Vector  # of diag(A − R), as in `probing`
    magnitude: jax.Array
    spread: Spread
    probes: jax.Array  # for each batch, in the tally
    products: jax.Array
    is_deflated: jax.Array
    is_exact: jax.Array


class Next(NamedTuple):
    """What a state calls for."""

    status: jax.Array
    products: jax.Array
    blocks: jax.Array  # for each batch in the next pass
    wants_exact: jax.Array
    wants_signs: jax.Array
    wants_subspace: jax.Array


@dataclass(frozen=True)
class Method:
    sums: Sums
    width: int
    capacity: int  # of the subspace
    subspace_width: int
    has_exact: bool

    def begin(self, inputs: Inputs, rows: int) -> State:
        """The basis has `rows` zeros. Only a loop on the device needs them before a subspace."""
        zeros, zero, count = self.sums.zeros(), jnp.zeros((), self.sums.space.dtype), jnp.int32(0)
        energy = () if self.sums.detail == "entry" else zeros
        # The subspace draws its vectors from the low numbers.
        first, has_signs = jnp.int32(arguments.MOST_PRODUCTS), jnp.bool_(not energy)
        tally = Tally(zeros, zeros, zeros, energy, zeros, first, has_signs)
        basis, no = vectors.zeros(self.sums.space, rows), jnp.bool_(False)
        return State(tally, basis, zeros, zero, Spread(zero, zero, zero), count, count, no, no)

    def probes(self, seed: Array, tally: Tally) -> Vector:
        if self.sums.detail == "entry":
            return draws.sign_block(self.sums.space, seed, tally.drawn, self.width)
        uneven = draws.uneven_block(self.sums.space, seed, tally.drawn, self.width)
        return tuple(jnp.where(tally.has_signs, jnp.sign(x), x) for x in uneven)

    def afresh(self, inputs: Inputs, state: State) -> State:
        """Without its probes, and with signs from now on."""
        tally = self.begin(inputs, 0).tally
        tally = tally._replace(drawn=state.tally.drawn, has_signs=jnp.bool_(True))
        return state._replace(tally=tally, probes=jnp.int32(0))

    def begin_exactly(self, inputs: Inputs, products: jax.Array, rows: int) -> State:
        return self.begin(inputs, rows)._replace(products=products, is_exact=jnp.bool_(True))

    def deflated(self, inputs: Inputs, state: State, subspace: probing.Subspace) -> State:
        return self.afresh(inputs, state)._replace(
            basis=subspace.basis,
            known=subspace.known,
            magnitude=subspace.magnitude,
            products=state.products + subspace.products,
            is_deflated=jnp.bool_(True),
        )

    def review(self, inputs: Inputs, state: State) -> Next:
        value, stderr, noise, freedom = self._estimate(inputs, state)
        is_fresh, left = state.probes == 0, inputs.max_products - state.products
        if self.sums.detail == "entry":
            is_accurate = is_sure = wants_exact = jnp.bool_(False)
            wanted = jnp.int32(arguments.MOST_PRODUCTS)
        else:
            asked = goals(inputs, value, inputs.atol)
            bounds = tuple(map(jnp.maximum, asked, noise))
            is_accurate = ~is_fresh & are_within(stderr, bounds)
            growth = jnp.stack(list(map(_growth, bounds, stderr, freedom))).max()
            is_sure = jnp.stack([x.min() for x in freedom[: len(asked)]]).min() >= FEWEST_PROBES
            more = jnp.ceil((growth - 1) * state.probes.astype(growth.dtype))
            wanted = jnp.minimum(more, arguments.MOST_PRODUCTS).astype(jnp.int32)
            can_repeat = self.has_exact & ~state.is_exact & (state.products <= left)
            is_hopeless = inputs.is_too_noisy | ((inputs.atol == 0) & (inputs.rtol < inputs.noise))
            wants_exact = can_repeat & (is_hopeless | ~are_within(noise, asked))
        is_spent = jnp.less(left, self.width)
        status = first_status(
            (~jnp.isfinite(vectors.norm(value)), Status.NON_FINITE),
            # When the budget ends the run, the error bar has not chosen its own moment to be small.
            (is_accurate & (is_sure | is_spent) & ~wants_exact, Status.CONVERGED),
            (is_spent, Status.MAX_PRODUCTS),
        )
        is_long = ~is_fresh & ~state.is_deflated & (wanted > _MOST_IN_A_PASS)
        wants_signs = is_long & ~state.tally.has_signs & (left >= _FEWEST_TO_DEFLATE_WITH)
        is_long &= (left >= _FEWEST_TO_DEFLATE_WITH) & (self.capacity > 0)
        is_long &= ~are_within(stderr, noise)  # Signs alone read a diagonal matrix exactly.
        missing = (self.sums.detail != "entry") * _FEWEST_BEFORE_DEFLATING - state.probes
        # Signs can stop the run only once each batch has had many, or a subspace is out.
        at_first = jnp.where(state.tally.has_signs & ~state.is_deflated, missing, 0)
        wanted = jnp.where(is_fresh, at_first, jnp.where(is_long, missing, wanted))
        most = jnp.minimum(left, _MOST_IN_A_PASS) // self.width
        blocks = jnp.clip(-(-wanted // self.width), 1, most)
        wants_subspace = is_long & (missing <= 0) & ~wants_exact & ~wants_signs
        return Next(status, state.products, blocks, wants_exact, wants_signs, wants_subspace)

    def _estimate(self, inputs: Inputs, state: State) -> tuple[Vector, Vector, Vector, Vector]:
        """The values, their errors, the products' noise, and the errors' degrees of freedom."""
        tally, probes = state.tally, jnp.maximum(state.probes, 1).astype(state.magnitude.dtype)
        mean = vectors.divide(tally.total, probes)
        freedom = tuple((self.width - 1) / x for x in tally.concentration)  # as by Satterthwaite
        student = tuple(student_factor(x + 1) for x in freedom)
        stderr = vectors.multiply(student, vectors.divide(tally.error, probes))
        eps = jnp.where(state.is_exact, inputs.eps, inputs.noise)
        noise = self.sums.rounding(eps, state.known, state.magnitude, mean)
        return vectors.add(state.known, 1, mean), stderr, noise, freedom

    def finish(self, inputs: Inputs, state: State) -> tuple[Estimate, jax.Array]:
        """Also gives the error from the data."""
        value, stderr, noise, _ = self._estimate(inputs, state)
        stderr, status = jax.tree.map(jnp.maximum, stderr, noise), self.review(inputs, state).status
        outcome = Estimate(value, stderr, status, state.products).checked()
        return outcome, state.spread.stderr


def _growth(bound: jax.Array, stderr: jax.Array, freedom: jax.Array) -> jax.Array:
    """By what factor the probes must grow. It aims high, since a further pass costs more."""
    margin = jnp.minimum(1 + 2.5 * jnp.sqrt(2 / freedom), 2)
    for_accuracy = jnp.where(stderr <= bound, 0, margin * (stderr / bound) ** 2)
    return jnp.maximum(for_accuracy, margin * FEWEST_PROBES / freedom).max()


def prepare(A: Operator, sums: Sums, budget: int, saved: dict[str, Any]) -> Method | None:
    """None where shared probes are better, or a saved run began with those."""
    count, has_exact = by_batch.batch_count(A), sums.have_exact(A)
    if count is None or saved.get("the method", NAME) != NAME:
        return None
    if saved:
        return Method(sums, saved["width"], saved["capacity"], saved["subspace_width"], has_exact)
    room, blocks = arguments.affordable_vectors(A), 3 + arguments.temporaries(A, 2)
    room -= 5 * (sums.detail == "entry") + arguments.temporaries(A, 2)
    is_readable = sums.space.size <= min(budget, LARGEST_EXACT)
    if count < _FEWEST_BATCHES or is_readable or room < 2 * blocks:
        return None
    # A short product costs little more than its launch, so a wider block is nearly free.
    is_long = interface.traits_of(A).is_own_program or sums.space.vector_bytes > _SHORT_VECTOR_BYTES
    width = 2 if is_long else max(2, min(8, budget // 10, room // (2 * blocks)))
    subspace_width, capacity, _ = probing.sizes(A, sums, budget, room - blocks * width)
    return Method(sums, width, capacity, subspace_width, has_exact)


def one_pass(method: Method, A: Operator, inputs: Inputs, state: State, blocks: Any) -> State:
    """It uses up the state's tally. `blocks` is a Python number if the host runs the pass."""
    nothing, queued = _zeros_like((state.magnitude,) * 2), collections.deque[Any]()

    def step(tally: Tally, term: Term) -> tuple[Tally, Any]:
        def add(_: Any, carry: tuple[Tally, Any]) -> tuple[Tally, Any]:
            block = _draw(method, inputs.seed, carry[0], state.basis)
            product = term.multiply(block, True)
            return _absorb(method, *carry, term.weight, product, inputs.seed, state.basis)

        row = nothing
        if is_top_level():
            for turn in range(blocks):
                tally, row = add(turn, (tally, row))
                queued.append(row)
                # The device stays busy. With no limit, a CPU would allocate for many at once.
                if len(queued) > _QUEUED_BLOCKS:
                    jax.block_until_ready(queued.popleft())
        else:
            tally, row = jax.lax.fori_loop(0, blocks, add, (tally, row))
        return tally, (term.weight, *row)

    tally, rows = by_batch.fold(A, step, state.tally)
    counts = state.probes, state.products, state.is_deflated
    if is_top_level():
        blocks = arguments.on_device(np.int32(blocks), method.sums.space)
    spread, probes, products = _end_pass(method.width, state.spread, *counts, blocks, *rows)
    return state._replace(tally=tally, spread=spread, probes=probes, products=products)


@functools.partial(light_jit, static_argnums=0)
def _draw(method: Method, seed: Array, tally: Tally, basis: Vector) -> Vector:
    return method.sums.space.constrain(vectors.project_out(method.probes(seed, tally), basis))


@functools.partial(light_jit, static_argnums=0, donate_argnums=1)
def _absorb(
    method: Method,
    tally: Tally,
    row: tuple[jax.Array, jax.Array],
    weight: jax.Array,
    product: Vector,
    seed: Array,
    basis: Vector,
) -> tuple[Tally, tuple[jax.Array, jax.Array]]:
    """`row` has the batch's own sum of samples, and its error. Only a trace has a use for it."""
    sums, width = method.sums, method.width
    probes = method.probes(seed, tally)
    # Under jit a batch without weight cannot be left out beforehand, and its mean may be NaN.
    product = tuple(jnp.where(weight == 0, 0, x) for x in vectors.project_out(product, basis))
    unit = jnp.stack([jnp.abs(x).max(initial=0) for x in product]).max()
    entries = vectors.divide(vectors.multiply(probes, product), unit)
    samples = jax.vmap(sums.of)(entries)

    def variances(block: Vector) -> Vector:
        return tuple(width * x.var(axis=0, ddof=1) for x in block)

    total = tuple(unit * x.sum(axis=0) for x in samples)
    error = tuple(unit * jnp.sqrt(x) for x in variances(samples))
    squares = tuple(jnp.sum(x**2, axis=0) for x in entries)
    energy = tuple(weight * unit * jnp.sqrt(x) for x in sums.of(squares))
    row = row[0] + total[0].sum(), jnp.hypot(row[1], error[0].sum())

    added = vectors.add(tally.lost, weight, total)
    new_total = vectors.add(tally.total, 1, added)
    new_energy = tuple(map(jnp.hypot, tally.energy or tally.error, energy))
    shares = (jnp.where(x > 0, new / x, 0) ** 2 for new, x in zip(energy, new_energy, strict=True))
    return Tally(
        new_total,
        vectors.add(added, -1, vectors.add(new_total, -1, tally.total)),
        tuple(map(jnp.hypot, tally.error, vectors.scale(weight, error))),
        new_energy if tally.energy else (),
        tuple(x * (1 - s) ** 2 + s**2 for x, s in zip(tally.concentration, shares, strict=True)),
        tally.drawn + width,
        tally.has_signs,
    ), row


@functools.partial(light_jit, static_argnums=0)
def _end_pass(
    width: int,
    spread: Spread,
    probes: jax.Array,
    products: jax.Array,
    is_deflated: jax.Array,
    blocks: jax.Array,
    *rows: jax.Array,
) -> tuple[Spread, jax.Array, jax.Array]:
    added = width * blocks
    # The batches' shares of the subspace are not known, so only whole traces count.
    spread = vectors.select(is_deflated, spread, spread.with_pass(added, *rows))
    return spread, probes + added, products + added


_zeros_like = light_jit(vectors.zeros_like)
