"""The preconditioner that a solve over many batches builds for itself, on a sample of them."""

import math
from typing import NamedTuple

import numpy as np

from hvp._operators import by_batch, interface
from hvp._operators.base import Operator
from hvp._operators.structured import LowRankUpdate
from hvp._runtime.types import Array
from hvp._runtime.xla import is_top_level
from hvp._solvers.core import arguments
from hvp._solvers.core.driver import run
from hvp._solvers.nystrom import VECTORS_A_PROBE, Inputs, Sketch

_SAMPLED, _FEWEST_BATCHES = 16, 64
_LEAST_RANK, _MOST_RANK = 8, 32
_LEAST_BUDGET = 16
_PRODUCTS_A_COLUMN = 2  # that it may cost, which is all that an easy system can lose by it


class Sampled(NamedTuple):
    inverse: Operator
    products: Array  # what it cost, by the sample's share of the data


def from_sample(
    A: Operator, damping: Array, columns: int, held: int, max_products: int | None
) -> Sampled | None:
    """Nyström's, where it should pay. `held` counts the vectors that the solve itself needs."""
    count = by_batch.batch_count(A) or 0
    if count < _FEWEST_BATCHES or not is_top_level() or arguments.is_traced((A, damping)):
        return None
    # A short pass on the device costs less than compiling this.
    is_slow = by_batch.is_quick_on_the_host(A)
    # Without damping the system may be singular, and a preconditioner would change its solution.
    is_damped = arguments.fetch(damping)[0] > 0
    if not (is_slow and is_damped and (max_products or _LEAST_BUDGET) >= _LEAST_BUDGET):
        return None
    space, room = interface.space_of(A), arguments.affordable_vectors(A)
    share = by_batch.sample_size(A, _SAMPLED) / count
    affordable = int(_PRODUCTS_A_COLUMN * columns / share)
    rank = min(_MOST_RANK, affordable, room - held, (room - 1) // VECTORS_A_PROBE, space.size)
    if rank < _LEAST_RANK:
        return None
    sample, inputs = by_batch.sample_of(A, _SAMPLED), Inputs(damping, arguments.seed(None))
    inverse = LowRankUpdate(space, *run(Sketch(space, rank), sample, inputs))
    return Sampled(inverse, np.array(math.ceil(rank * share), np.int32))
