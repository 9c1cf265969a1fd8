"""What the curvature operators have in common, whether over one batch or many."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.frontend.fresh import has_own_rules
from hvp._compiler.plan.linearization import Linearization
from hvp._compiler.plan.report import Plan
from hvp._compiler.plan.trial import MOST_TRIAL_ERROR
from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.blocks import in_blocks
from hvp._operators.fields import default
from hvp._operators.products import BuiltIn, Products
from hvp._params.space import Space, Vector, zero_vector
from hvp._params.trees import list_paths
from hvp._problems.protocol import Evidence
from hvp._runtime.caches import jit
from hvp._runtime.noise import rounding_noise
from hvp._runtime.types import Scalar

_ERROR_MARGIN = 2  # a trial of a few products finds less than the largest error


class Planned(BuiltIn, Operator):
    """The products of a curvature matrix. A subclass knows where its data are."""

    def __init__(self, space: Space, value: jax.Array, gradient: Vector, plan: Plan) -> None:
        self._space, self.value, self.gradient, self.plan = space, value, gradient, plan
        self._is_exact, self._exact_block_size = False, 0
        self._trial_error: jax.Array | None = None

    @default
    def eps(self) -> float:
        if self._is_exact:
            return rounding_noise(self.dtype)
        error = self._trial_error
        is_known = isinstance(error, jax.Array) and not isinstance(error, jax.core.Tracer)
        measured = _ERROR_MARGIN * float(np.max(jax.device_get(error))) if is_known else 0
        return max(self.plan.eps, measured)

    @property
    def block_size(self) -> int:
        return (self._is_exact and self._exact_block_size) or self.plan.block_size

    def _apply_block(self, block: Vector) -> Vector:
        return in_blocks(self._apply, block, self.block_size)

    def _operands(self) -> list[Products]:
        return []

    def _exact(self) -> Self:
        return self._replace(_is_exact=True) if self._exact_block_size else self

    def _error_bound(self) -> Scalar | None:
        if self.plan.precision is None:
            return None  # the linearization is not exact either, and .eps leaves that out
        if self._trial_error is None:
            return self.eps
        return jnp.maximum(self.plan.eps, _ERROR_MARGIN * self._trial_error)

    def _settled(self) -> Self:
        return self._replace(_space=self._space.settled(self.gradient))

    def _for_compiling(self) -> Self:
        return self._replace(plan=self.plan.of_program)

    def _own_plan(self) -> Plan:
        return self.plan

    def _own_callbacks(self) -> tuple[str, ...]:
        return self.plan.callbacks

    def _non_finite_hint(self) -> str:
        if not np.isfinite(jax.device_get(self.value)):
            return "The loss itself is not finite: look at the parameters and the data."
        cause = (
            "A likely cause is a norm, square root or logarithm at zero, such as the norm of a "
            "zero bias; optax.safe_norm has derivatives there."
        )
        if paths := self._non_finite_paths(self.gradient):
            return f"The gradient is not finite in {list_paths(paths)}. {cause}"
        # A finite operator maps zero to zero, and ∞·0 shows where a second derivative is infinite.
        if paths := self._non_finite_paths(interface.apply(self, zero_vector(self._space))):
            return f"The second derivatives are not finite in {list_paths(paths)}. {cause}"
        return ""

    def _non_finite_paths(self, vector: Vector) -> list[str]:
        flags = jax.device_get(_are_finite(self._space, vector))
        pairs = zip(self._space.segments, flags, strict=True)
        return [segment.path or "params" for segment, is_finite in pairs if not is_finite]


class Compiled(Planned):
    """One whose products are the compiler's programs."""

    def __init__(
        self,
        space: Space,
        value: jax.Array,
        gradient: Vector,
        linearizations: Sequence[Linearization],
        errors: Sequence[jax.Array | None] = (),
        note: str | None = None,
    ) -> None:
        """There is a linearization for each shape of batch. `errors` are from float16's trials."""
        super().__init__(
            space, value, gradient, _joint_plan([x.plan for x in linearizations], note)
        )
        self._exact_block_size = _exact_block_size(linearizations)
        self._has_own_rules = any(
            has_own_rules(g) for x in linearizations for g in x.written.graphs
        )
        found = [error for error in errors if error is not None]
        # Under jit the error is not known yet. Where it is too large, the products are NaN.
        is_traced = any(isinstance(error, jax.core.Tracer) for error in found)
        self._trial_error = jnp.stack(found).max() if is_traced else None
        if found and not is_traced:
            eps = _accepted_eps(float(max(jax.device_get(found))))
            self.plan = replace(self.plan, eps=max(self.plan.eps, eps))

    def evidence(self) -> Evidence:
        is_rounded = self.plan.precision is None and self.plan.arithmetic == "TF32"
        both = (A for A in (self, interface.exact(self)) if A is not None)
        products = ((A.eps, functools.partial(interface.apply, A)) for A in both)
        return Evidence(self._batch_values(), self.gradient, is_rounded, products)

    def _batch_values(self) -> Sequence[Any]:
        """The loss of each batch, in the order in which they were read."""
        return [self.value]


def _joint_plan(plans: Sequence[Plan], note: str | None) -> Plan:
    if note is None:
        return plans[0]
    largest = max(plans, key=lambda plan: plan.peak_bytes)
    return replace(
        largest,
        eps=max(plan.eps for plan in plans),
        block_size=min(plan.block_size for plan in plans),
        overlaps_kernels=all(plan.overlaps_kernels for plan in plans),
        has_long_products=any(plan.has_long_products for plan in plans),
        spare_bytes=min(plan.spare_bytes for plan in plans),
        notes=(*largest.notes, note),
    )


def _exact_block_size(linearizations: Sequence[Linearization]) -> int:
    """For true float32 products, or 0 if there are none apart from the operator's own."""
    twins = [x.each.twin for x in linearizations if x.plan.eps > rounding_noise(np.float32)]
    return min((twin.block_size if twin else 0 for twin in twins), default=0)


def _accepted_eps(error: float) -> float:
    if error > MOST_TRIAL_ERROR:
        raise FloatingPointError(
            f"precision='fast' is off by {error:.0%} or more on a trial product: the values in "
            "this loss span too wide a range for float16. Use precision='mixed'."
        )
    # In coarse steps, so that operators at nearby points share their compiled solvers.
    return next(eps for eps in (2e-3, 5e-3, 1e-2, 2e-2, 5e-2, 0.1) if eps >= _ERROR_MARGIN * error)


_are_finite = jit(
    lambda space, v: [jnp.isfinite(x).all() for x in space.by_segment(v)], static_argnums=0
)
