"""A curvature matrix as an operator, and what it asks of the source of its products."""

import abc
from dataclasses import replace
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.options import Curvature
from hvp._compiler.plan.report import Plan
from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.fields import Fields, default
from hvp._operators.measuring import ERROR_MARGIN
from hvp._operators.products import BuiltIn
from hvp._operators.terms import OverBatches
from hvp._operators.traits import Allowance, Diagonal, Traits
from hvp._params import vectors
from hvp._params.space import Space, Vector, zero_vector
from hvp._params.trees import list_paths
from hvp._results.checkpoints import Contents
from hvp._runtime.caches import jit
from hvp._runtime.noise import rounding_noise
from hvp._runtime.types import PyTree, Scalar


class Source(Fields, abc.ABC):
    """Where the products come from. A subclass knows where its data are."""

    traceable = True
    is_over_batches = False  # If so, it is also `OverBatches`.
    has_own_rules = False
    is_compiled = False

    def __init__(self, space: Space, value: jax.Array, gradient: Vector, plan: Plan) -> None:
        self.space, self.value, self._gradient, self.plan = space, value, gradient, plan
        self.is_exact, self.exact_block_size = False, 0  # 0 if there are no better products
        self.trial_error: jax.Array | None = None

    @property
    def gradient(self) -> Vector:
        return self._gradient

    @property
    def has_had_a_trial(self) -> bool:
        """On all the data. Over batches, a trial sees only some."""
        is_known = self.trial_error is None
        return self.plan.arithmetic == "scaled float16" and is_known and not self.is_over_batches

    def spare_the_gradient(self) -> None:
        """Where memory is short, a source may free it, and compute it again on demand."""

    def try_float16(self) -> None:
        """The last step of building. It is left out for those that are only built to be checked."""

    def give_up_float16(self) -> None:
        """For good, and for all copies of this source."""

    @abc.abstractmethod
    def multiply(self, given: Vector, is_block: bool) -> Vector: ...

    def add_product(self, given: Vector, total: Vector) -> Vector:
        """total + the product with one vector, outside jit. It may consume `total`."""
        return vectors.add_into(total, interface.apply(Planned(self), given))

    @abc.abstractmethod
    def contents(self) -> Contents: ...

    def diagonal(self, allowance: Allowance) -> Diagonal | None:
        """That of a Gauss-Newton or Fisher matrix, if squared gradients can give it."""
        return None

    @property
    def block_size(self) -> int:
        return (self.is_exact and self.exact_block_size) or self.plan.block_size

    @property
    def eps(self) -> float:
        if self.is_exact:
            return rounding_noise(self.space.dtype)
        error = self.trial_error
        is_known = isinstance(error, jax.Array) and not isinstance(error, jax.core.Tracer)
        measured = ERROR_MARGIN * float(np.max(jax.device_get(error))) if is_known else 0
        return max(rounding_noise(self.space.dtype), self.plan.eps, measured)

    def in_full_range(self) -> Self:
        return self

    def settled(self) -> Self:
        space = self.space.settled(self._gradient or (self.value,))
        return self if space is self.space else self._replace(space=space)

    def for_compiling(self) -> Self:
        return self._replace(plan=self.plan.of_program)

    def error_bound(self) -> Scalar | None:
        if self.plan.precision is None:
            return None  # the linearization is not exact either, and .eps leaves that out
        if (error := self.trial_error) is None:
            return self.eps
        return jnp.maximum(self.plan.eps, ERROR_MARGIN * error)

    def non_finite_hint(self) -> str:
        if not np.isfinite(jax.device_get(self.value)):
            return "The loss itself is not finite: look at the parameters and the data."
        cause = (
            "A likely cause is a norm, square root or logarithm at zero, such as the norm of a "
            "zero bias; optax.safe_norm has derivatives there."
        )
        if paths := self._non_finite_paths(self.gradient):
            return f"The gradient is not finite in {list_paths(paths)}. {cause}"
        # A finite operator maps zero to zero, and ∞·0 shows where a second derivative is infinite.
        product = interface.apply(Planned(self), zero_vector(self.space))
        if paths := self._non_finite_paths(product):
            return f"The second derivatives are not finite in {list_paths(paths)}. {cause}"
        return ""

    def _non_finite_paths(self, vector: Vector) -> list[str]:
        flags = jax.device_get(_are_finite(self.space, vector))
        pairs = zip(self.space.segments, flags, strict=True)
        return [segment.path or "params" for segment, is_finite in pairs if not is_finite]


class Planned(BuiltIn, Operator):
    """A curvature matrix, on one batch or over many."""

    _kind: ClassVar[Curvature] = Curvature.HESSIAN  # the kind of which the least is known
    # These lie outside the pytree. On a small network, making one is a tenth of each `H @ v`.
    __slots__ = ("_known", "_stripped")

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def plan(self) -> Plan:
        """What was chosen for precision, rewrites and memory, and why. Print it."""
        return self._source.plan

    @property
    def value(self) -> jax.Array:
        """The loss at the parameters."""
        return self._source.value

    @property
    def gradient(self) -> PyTree:
        """The loss's gradient, as a tree like the parameters."""
        return self._space.from_vector(self._source.gradient, self._space.template)

    @default
    def eps(self) -> float:
        """The error of one product `A @ v`, relative to ‖A‖·‖v‖."""
        return self._source.eps

    @default
    def traceable(self) -> bool:
        """Whether products can run inside `jax.jit`."""
        return self._source.traceable

    @default
    def _space(self) -> Space:
        return self._source.space

    def _apply(self, given: Vector, is_block: bool) -> Vector:
        return self._source.multiply(given, is_block)

    def _traits(self) -> Traits:
        if hasattr(self, "_known"):
            return self._known
        source, plan = self._source, self._source.plan
        if plan.adds_in_place:
            plan = replace(plan, spare_bytes=plan.spare_bytes - 2 * source.space.vector_bytes)
        self._known: Traits = Traits(
            plans=(plan,),
            callbacks=plan.callbacks,
            hints=(source.non_finite_hint,),
            releases=(source.give_up_float16,),
            has_own_rules=source.has_own_rules,
            may_overlap_kernels=plan.overlaps_kernels,
            is_own_program=plan.has_long_products,
            is_compiled=source.is_compiled,
            has_had_a_trial=source.has_had_a_trial,
            semidefinite=self._kind is Curvature.EMPIRICAL_FISHER,  # A criterion may be concave.
            gram_like=self._kind is not Curvature.HESSIAN,
            error_bound=source.error_bound,
            batches=cast(OverBatches, source) if source.is_over_batches else None,
            diagonal=None if self._kind is Curvature.HESSIAN else source.diagonal,
            add_product=source.add_product,
        )
        return self._known

    def _own_contents(self) -> Contents:
        return self._source.contents()

    def _exact(self) -> Self:
        if not self._source.exact_block_size:
            return self
        return self._replace(_source=self._source._replace(is_exact=True))

    def _in_full_range(self) -> Self:
        source = self._source.in_full_range()
        if hasattr(self._source, "_inputs"):  # They lie outside the pytree, and still hold.
            source._inputs = self._source._inputs  # type: ignore[attr-defined]
        return self._replace(_source=source)

    def _settled(self) -> Self:
        source = self._source.settled()
        return self if source is self._source else self._replace(_source=source)

    def _for_compiling(self) -> Any:
        if not hasattr(self, "_stripped"):
            self._stripped = Planned(self._source.for_compiling())
        return self._stripped


_are_finite = jit(
    lambda space, v: [jnp.isfinite(x).all() for x in space.by_segment(v)], static_argnums=0
)
