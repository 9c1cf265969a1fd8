"""The terms of a matrix Σ w_b·H_b over batches b, and the one weighted loop over them."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators.blocks import row_of
from hvp._params import vectors
from hvp._params.space import Space, Vector, jit_on_mesh
from hvp._problems.batches.feeding import stack
from hvp._results.progress import begin_pass
from hvp._runtime.caches import light_jit
from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_top_level

Carry = TypeVar("Carry")

QUEUED_BATCHES = 4
_LARGE_VECTOR_BYTES = 2**24  # A block of such vectors is not copied for each batch.


class Term(NamedTuple):
    weight: jax.Array
    # It takes a vector or a block, and whether it is a block. All calls share one linearization.
    multiply: Callable[[Vector, bool], Vector]


Step = Callable[[Carry, Term], tuple[Carry, PyTree]]
Fold = Callable[[Step[Vector], Vector], tuple[Vector, PyTree]]


class OverBatches(Protocol):
    is_compiled: bool  # as in `Traits`

    @property
    def batch_count(self) -> int: ...

    @property
    def total_weight(self) -> float:
        """1 for a mean."""

    @property
    def keeps_order(self) -> bool:
        """Whether every pass so far has given the same batches in the same order."""

    def terms(self, sample: int | None = None) -> Iterator[Term]:
        """One pass outside any trace, or at most `sample` batches that are at hand."""

    def fold(self, step: Step[Carry], start: Carry) -> tuple[Carry, PyTree]:
        """Like `lax.scan` over the terms."""


def fold_on_host(
    batches: OverBatches, step: Step[Carry], start: Carry, sample: int | None = None
) -> tuple[Carry, PyTree]:
    rows, show = [], begin_pass(batches.batch_count) if sample is None else None
    for term in batches.terms(sample):
        start, row = step(start, term)
        rows.append(row)
        del term  # or two linearizations would be held at once
        if len(rows) % QUEUED_BATCHES == 0:  # or a CPU would allocate for all batches at once
            jax.block_until_ready((start, row))
        if show:
            show(len(rows))
    return start, jax.tree.map(lambda *column: stack(column), *rows)


def weighted_product(fold: Fold, space: Space, given: Vector, is_block: bool) -> Vector:
    def add(total: Vector, term: Term) -> tuple[Vector, None]:
        return add_weighted(total, term.weight, term.multiply(given, is_block)), None

    def add_by_rows(total: Vector, term: Term) -> tuple[Vector, None]:
        for place in jax.device_put(list(np.arange(len(given[0]), dtype=np.int32))):
            total = _add_to_row(
                total, place, term.weight, term.multiply(row_of(given, place), False)
            )
        return total, None

    is_large = is_block and is_top_level() and space.vector_bytes >= _LARGE_VECTOR_BYTES
    return fold(add_by_rows if is_large else add, _zeros_like(space, given))[0]


@functools.partial(light_jit, donate_argnums=0)
def add_weighted(total: PyTree, weight: jax.Array, term: PyTree) -> PyTree:
    """It uses up `total`, which is None before the first term."""
    # Under jit a batch without weight cannot be left out beforehand, and its mean may be NaN.
    weighted = jax.tree.map(lambda x: jnp.where(weight == 0, 0, weight * x), term)
    return weighted if total is None else jax.tree.map(jnp.add, total, weighted)


@functools.partial(light_jit, donate_argnums=0)
def _add_to_row(block: Vector, place: jax.Array, weight: jax.Array, term: Vector) -> Vector:
    return vectors.set_row(block, place, add_weighted(vectors.row(block, place), weight, term))


_zeros_like = jit_on_mesh(lambda space, v: space.constrain(tuple(map(jnp.zeros_like, v))))
