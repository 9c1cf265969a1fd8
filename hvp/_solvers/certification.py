"""Eigenpairs of the true float32 operator, from cheap products and a few true ones.

Thick-restart Lanczos runs on the cheap products. The residual that it gives a pair includes a bound
on their error, and where even that meets the tolerance, no true product is needed. Each other pair
is *audited*: one true product gives its value and its residual.

A pair that fails is *corrected* by a new chain, which starts from it with that true product. The
better vector is the old one plus small multiples of the later Lanczos vectors, so the errors of
their cheap products shrink by the same small factors (the argument of inexact Krylov methods).
Then it is audited again. If that gains too little, true products take over.
"""

import enum
import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hvp._params import vectors
from hvp._params.space import Vector
from hvp._results.status import RUNNING, Status
from hvp._solvers.core.recurrence import Chain
from hvp._solvers.core.solver import first_status, when
from hvp._solvers.thick_restart import Inputs, State, ThickRestart, targets_of

_NEVER = jnp.iinfo("int32").max
_LOST = 0.25  # with a residual above this share of its value, cheap products have not found a pair
_WEAK_COUPLING = 0.3  # of a pair's target


class Phase(enum.IntEnum):
    # Checkpoints hold these numbers.
    SEARCH = 0
    CORRECT = 1
    AUDIT = 2
    EXACT = 3


class Audit(NamedTuple):
    phase: jax.Array
    pending: jax.Array  # for each locked pair, whether it is yet to be audited
    cursor: jax.Array  # the first to consider next, so that all get their turn
    earlier: jax.Array  # each one's residual when it last failed, or 0
    is_cut_short: jax.Array  # whether cheap products ran out of budget or patience


@dataclass(frozen=True)
class CertifiedRestart(ThickRestart):
    has_exact = True

    def init(self, inputs: Inputs, start: Vector | None) -> State:
        zero, flags = jnp.zeros((), jnp.int32), jnp.zeros(self.wanted, bool)
        audit = Audit(zero, flags, zero, jnp.zeros(self.wanted, self.space.dtype), flags[0])
        return super().init(self._in_phase(inputs, zero), start)._replace(audit=audit)

    def _in_phase(self, inputs: Inputs, phase: jax.Array) -> Inputs:
        """The inputs as the chain sees them. Cheap products leave enough budget for an audit."""
        is_exact = phase == Phase.EXACT.value
        cheap = jnp.clip(inputs.max_products - self.wanted, self.wanted, inputs.patience)
        return inputs._replace(
            noise=jnp.where(is_exact, inputs.eps, inputs.noise),
            error=jnp.where(is_exact, 0, inputs.error),
            max_products=jnp.where(is_exact, inputs.max_products, cheap),
            verify=inputs.verify & (phase != Phase.CORRECT.value),
        )

    def review(self, inputs: Inputs, state: State) -> State:
        return self._concluded(
            inputs, super().review(self._in_phase(inputs, state.audit.phase), state)
        )

    def _concluded(self, inputs: Inputs, state: State) -> State:
        """When a cheap chain has ended, begin the audit that its pairs need."""
        audit, is_cut = state.audit, state.status == Status.MAX_PRODUCTS
        has_ended = (is_cut | (state.status == Status.CONVERGED)) & (
            audit.phase < Phase.AUDIT.value
        )
        pending = self._doubtful(inputs, state) | (is_cut & self._has_room(inputs, state))
        begins = has_ended & pending.any()
        can_audit = state.products < inputs.max_products
        begun = audit._replace(phase=jnp.int32(Phase.AUDIT), pending=pending, is_cut_short=is_cut)
        return state._replace(
            audit=vectors.select(begins, begun, audit),
            next_review=jnp.where(begins, _NEVER, state.next_review),
            status=first_status(
                (begins & can_audit, RUNNING), (begins, Status.MAX_PRODUCTS), (True, state.status)
            ),
        )

    def _has_room(self, inputs: Inputs, state: State) -> jax.Array:
        """For a new chain, and for auditing what it finds."""
        return state.products + 2 * self.wanted + 2 <= inputs.max_products

    def wants_exact(self, state: State) -> jax.Array:
        return state.audit.phase >= Phase.AUDIT.value

    def _next_pair(self, audit: Audit) -> jax.Array:
        turns = (jnp.arange(self.wanted, dtype=jnp.int32) - audit.cursor) % self.wanted
        return jnp.argmin(jnp.where(audit.pending, turns, self.wanted)).astype(jnp.int32)

    def exact_request(self, inputs: Inputs, state: State) -> Vector:
        assert state.chain.basis is not None
        pair = vectors.row(state.chain.basis, self._next_pair(state.audit))
        return vectors.select(state.audit.phase == Phase.AUDIT.value, pair, state.chain.vector)

    def exact_step(self, inputs: Inputs, state: State, product: Vector) -> State:
        is_audit = state.audit.phase == Phase.AUDIT.value
        state = when(is_audit, lambda s: self._audit(inputs, s, product), state)
        extends = ~is_audit | (state.audit.phase == Phase.CORRECT.value)
        return when(extends, lambda s: self.step(inputs, s, product), state)

    def _audit(self, inputs: Inputs, state: State, product: Vector) -> State:
        audit, index = state.audit, self._next_pair(state.audit)
        vector = self.exact_request(inputs, state)
        value = vectors.dot(vector, product)
        residual = vectors.norm(vectors.add(product, -value, vector))
        fails, has_room = (
            residual > targets_of(inputs, value, state.norm),
            self._has_room(inputs, state),
        )
        earlier = audit.earlier[index]
        is_futile = (residual > _LOST * jnp.abs(value)) | ((earlier > 0) & (residual > earlier / 2))
        gives_up = has_room & (audit.is_cut_short | (fails & is_futile)) & jnp.isfinite(residual)
        corrects = has_room & fails & ~gives_up
        audit = Audit(
            phase=first_status(
                (gives_up, Phase.EXACT), (corrects, Phase.CORRECT), (True, Phase.AUDIT)
            ),
            pending=audit.pending.at[index].set(False),
            cursor=index + 1,
            earlier=audit.earlier.at[index].set(jnp.where(fails, residual, earlier)),
            is_cut_short=~gives_up & (audit.is_cut_short | (fails & ~has_room)),
        )
        products = state.products + jnp.where(corrects, 0, 1)  # the chain counts it otherwise
        is_left = audit.pending.any()
        status = first_status(
            (~jnp.isfinite(residual), Status.NON_FINITE),
            (gives_up | corrects | (is_left & (products < inputs.max_products)), RUNNING),
            (is_left | audit.is_cut_short, Status.MAX_PRODUCTS),
            (True, Status.CONVERGED),
        )
        state = state._replace(
            values=state.values.at[index].set(value),
            residuals=state.residuals.at[index].set(residual),
            products=products,
            status=status,
            audit=audit,
        )
        # Were the row read in the loop that overwrites it, XLA would copy the whole basis.
        chain = state.chain._replace(vector=vectors.select(corrects, vector, state.chain.vector))
        state = state._replace(chain=chain)
        state = when(corrects, lambda s: self._unlock(inputs, s, index, product), state)
        return when(gives_up, lambda s: self._begin_again(inputs, s), state)

    def _unlock(self, inputs: Inputs, state: State, index: jax.Array, product: Vector) -> State:
        """Begin a chain at the pair that is its vector. The last of the others takes its row."""
        basis, last = state.chain.basis, self.wanted - 1
        assert basis is not None
        basis = vectors.set_row(basis, index, vectors.row(basis, last))
        is_other = jnp.arange(self.capacity, dtype=jnp.int32) < last
        values, residuals, coupling = (
            jnp.where(is_other, array, 0)
            for array in (
                state.values.at[index].set(state.values[last]),
                state.residuals.at[index].set(state.residuals[last]),
                vectors.overlaps(basis, product),
            )
        )
        # The others stay locked, and keep their audits, unless the pair must turn against them.
        target = targets_of(inputs, state.values[index], state.norm)
        stay_locked = vectors.norm((coupling,)) <= _WEAK_COUPLING * target
        link = jnp.where(stay_locked, 0, coupling)
        tail = vectors.combine(link, basis) if self.keeps_tail else ()
        return state._replace(
            chain=Chain(state.chain.vector, tail, basis, jnp.zeros((), bool)),
            size=jnp.int32(last),
            locked=jnp.where(stay_locked, last, 0).astype(jnp.int32),
            projected=jnp.diag(jnp.where(stay_locked, 0, values)),
            link=link,
            drift=jnp.zeros_like(state.drift),
            values=values,
            residuals=residuals,
            check=state.check._replace(cleared=jnp.ones(2, bool)),
            next_review=state.products + min(3, self.capacity - last),
        )

    def held_to_tol(self, inputs: Inputs, state: State) -> State:
        """Whatever a looser tol let pass, the audit finds."""
        audit, is_done = state.audit, state.status == Status.CONVERGED
        is_exact = audit.phase == Phase.EXACT.value
        state = when(is_exact, functools.partial(super().held_to_tol, inputs), state)
        is_auditing = (audit.phase == Phase.AUDIT.value) & ~is_done
        audit = audit._replace(
            phase=jnp.where(is_done & ~is_exact, Phase.SEARCH.value, audit.phase),
            pending=audit.pending | (is_auditing & self._doubtful(inputs, state)),
        )
        return self._concluded(inputs, state._replace(audit=audit))
