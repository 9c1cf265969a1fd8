"""A matrix over batches, taken batch by batch or on a sample of them.

An expression that holds one such matrix is a mean of matrices too, A = Σ w_b·A_b with Σ w_b = 1.
A_b is the same expression of batch b's own matrix, so shifts and other summands are in every term.
"""

from collections.abc import Callable
from typing import Any

import jax

from hvp._operators.base import Operator
from hvp._operators.interface import Matrix
from hvp._operators.products import BuiltIn, Products
from hvp._operators.terms import Carry, OverBatches, Step, Term, fold_on_host, weighted_product
from hvp._operators.traits import Traits
from hvp._params import vectors
from hvp._params.space import Space, Vector
from hvp._runtime.caches import light_jit
from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_top_level


def batch_count(A: Products) -> int | None:
    """None unless the matrix is a mean over batches. The other functions need one that is."""
    batches = A._traits().batches
    return batches.batch_count if batches else None


def keeps_order(A: Products) -> bool:
    """Whether every pass so far has given the same batches in the same order."""
    return _batches_of(A).keeps_order


def is_run_by_host(A: Products) -> bool:
    """If not, `fold` is quicker inside a `jit`, where it is a scan."""
    return not A.traceable or (_batches_of(A).is_compiled and is_top_level())


def is_quick_on_the_host(A: Products) -> bool:
    """Whether a loop on the host loses nothing against one on the device."""
    return is_top_level() and (is_run_by_host(A) or A._traits().is_own_program)


def fold(A: Products, step: Step[Carry], start: Carry) -> tuple[Carry, PyTree]:
    """One pass over the data, like `lax.scan` of `step(carry, term)` over the batches.

    Outside a trace the host calls `step` for each batch, so its arithmetic should be jitted.
    """
    batches = _batches_of(A)

    def of_whole(carry: Carry, term: Term) -> tuple[Carry, PyTree]:
        whole = _replaced(A, lambda x: _OneBatch(x._space, term.multiply, batches.total_weight))
        weight = _times(1 / batches.total_weight, term.weight)
        return step(carry, Term(weight, whole._apply))

    return batches.fold(of_whole, start)


def sample_of(A: Matrix, count: int) -> Matrix:
    """The same expression over at most `count` batches, and never over 16.

    They are spread evenly over the data, and its products read no loader. It is not traceable.
    """
    return _replaced(A, lambda x: _Sample(x, count))


def sample_size(A: Products, count: int) -> int:
    """How many batches `sample_of` takes."""
    return len(list(_batches_of(A).terms(count)))


def _batches_of(A: Products) -> OverBatches:
    batches = A._traits().batches
    assert batches is not None
    return batches


def _replaced(A: Any, change: Callable[[Products], Products]) -> Any:
    if not A._operands():
        return change(A)
    return A._with_operands(lambda x: _replaced(x, change) if x._traits().batches else x)


class _OneBatch(BuiltIn):
    traceable = False

    def __init__(
        self, space: Space, multiply: Callable[[Vector, bool], Vector], factor: float
    ) -> None:
        self._space, self._multiply, self._factor = space, multiply, factor

    def _apply(self, given: Vector, is_block: bool) -> Vector:
        return _times(self._factor, self._multiply(given, is_block))


class _Sample(BuiltIn, Operator):
    traceable = False

    def __init__(self, whole: Products, count: int) -> None:
        self._whole, self._count, self._space = whole, count, whole._space

    def _apply(self, given: Vector, is_block: bool) -> Vector:
        batches, weights = _batches_of(self._whole), []

        def over_sample(step: Step[Carry], start: Carry) -> tuple[Carry, PyTree]:
            def counting(carry: Carry, term: Term) -> tuple[Carry, PyTree]:
                weights.append(term.weight)
                return step(carry, term)

            return fold_on_host(batches, counting, start, self._count)

        total = weighted_product(over_sample, self._space, given, is_block)
        return _rescaled(total, batches.total_weight, weights)

    def _traits(self) -> Traits:
        whole = self._whole._traits()
        return Traits.inherited([whole], semidefinite=whole.semidefinite, gram_like=whole.gram_like)


def _times(factor: float, tree: PyTree) -> PyTree:
    return tree if factor == 1 else _scaled(factor, tree)


_scaled = light_jit(lambda factor, tree: jax.tree.map(lambda x: factor * x, tree), static_argnums=0)
_rescaled = light_jit(
    lambda vector, total, weights: vectors.scale(total / sum(weights), vector), static_argnums=1
)
