"""The one record of what is known of a matrix, beside its products."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from hvp._compiler.plan.report import Plan
from hvp._operators.terms import OverBatches
from hvp._params.space import Vector
from hvp._runtime.types import Array, PyTree, Scalar
from hvp._runtime.xla import is_traced


class Allowance(NamedTuple):
    """What may be spent on a diagonal."""

    passes: int  # backward passes over the data; with none, only a closed form will do
    samples: int  # of those, if it cannot be exact
    seed: Array
    after_batch: Callable[[int], None] | None = None  # It is told how many are done.


class Diagonal(NamedTuple):
    value: Vector
    stderr: Vector  # zero where it is exact
    passes: jax.Array

    def changed(self, change: Callable[[Vector], Vector]) -> "Diagonal":
        """With the same change to its entries and their errors."""
        return Diagonal(change(self.value), change(self.stderr), self.passes)


def student_factor(draws: Any) -> Any:
    """Widens the standard error of a mean, so that two of them cover 95% with few draws too."""
    return 1 + 1.2 / (draws - 1) + 1.4 / (draws - 1) ** 2 + 3 / (draws - 1) ** 4


ReadDiagonal = Callable[[Allowance], Diagonal | None]
"""Gives the diagonal without products, or None if it finds that it cannot."""


class Traits(NamedTuple):
    """Making one reads no array and computes nothing, so whatever would is a function."""

    # A matrix inherits these from its operands, at any depth.
    plans: tuple[Plan, ...] = ()  # whose `spare_bytes` are beside a vector and its product
    scalars: tuple[jax.Array | Vector, ...] = ()  # its factors, shifts and diagonal shifts
    callbacks: tuple[str, ...] = ()  # the kinds of host callback that a product makes
    hints: tuple[Callable[[], str], ...] = ()  # Each may say where NaN comes from, outside jit.
    releases: tuple[Callable[[], None], ...] = ()  # They free the plans' `optional_bytes`.
    has_own_rules: bool = False  # A derivative rule of the user's may cost it its symmetry.
    may_cancel: bool = False  # It is a sum, whose terms and their errors can be far larger than it.
    may_overlap_kernels: bool = False  # The memory plans allow for that.
    # Callers queue such a product from Python, which costs less than compiling it into their own.
    is_own_program: bool = False
    is_one_of_several: bool = False  # Its solvers run side by side, and so mostly compile.

    # A matrix has these only if it says so.
    is_compiled: bool = False  # A `jit` around one product would only compile it again.
    has_had_a_trial: bool = False  # Its eps is from its own products with single vectors.
    semidefinite: bool = False  # This and the next hold only if no scalar is negative.
    gram_like: bool = False
    # This gives how far a product can be from the exact one, relative to ‖A‖·‖v‖. It is unknown
    # where operands may cancel.
    error_bound: Callable[[], Scalar | None] = lambda: None
    batches: OverBatches | None = None  # if it holds just one such matrix, and only adds to that
    damped_inverse: Callable[[PyTree], Any] = lambda damping: None  # in closed form
    diagonal: ReadDiagonal | None = None
    add_product: Callable[[Vector, Vector], Vector] | None = None  # as `interface.add_product`

    @staticmethod
    def inherited(operands: Sequence["Traits"], **own: Any) -> "Traits":
        return Traits(
            plans=tuple(plan for x in operands for plan in x.plans),
            scalars=tuple(scalar for x in operands for scalar in x.scalars),
            callbacks=next((x.callbacks for x in operands if x.callbacks), ()),
            hints=tuple(hint for x in operands for hint in x.hints),
            releases=tuple(release for x in operands for release in x.releases),
            has_own_rules=any(x.has_own_rules for x in operands),
            may_cancel=any(x.may_cancel for x in operands),
            may_overlap_kernels=bool(operands) and all(x.may_overlap_kernels for x in operands),
            is_own_program=any(x.is_own_program for x in operands),
            is_one_of_several=any(x.is_one_of_several for x in operands),
            **own,
        )

    @property
    def is_queued(self) -> bool:
        """Whether small programs around the product cost less than compiling it into one."""
        return self.is_compiled and self.is_own_program

    @property
    def spare_bytes(self) -> int | None:
        """What the memory limit leaves for a solver's own vectors. None when there is no limit."""
        return min((plan.spare_bytes for plan in self.plans), default=None)

    def is_semidefinite(self) -> bool:
        """Whether it is known, from how it was built, to have no negative eigenvalue."""
        return self.semidefinite and self._has_no_negative_scalar()

    def is_gram_like(self) -> bool:
        """Whether it is positive semidefinite unless a criterion that it is built on is concave."""
        return self.gram_like and self._has_no_negative_scalar()

    def non_finite_hint(self) -> str:
        """A sentence on where NaN or infinity comes from. It is not for use under jit."""
        return next(filter(None, (hint() for hint in self.hints)), "")

    def _has_no_negative_scalar(self) -> bool:
        return not is_traced(self.scalars) and all(x >= 0 for x in jax.device_get(self.scalars))
