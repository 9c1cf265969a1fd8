"""The first guess: the eigenvectors of a sample of the batches, which cost no pass."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hvp._operators import by_batch, interface
from hvp._operators.base import Operator
from hvp._params.space import Vector
from hvp._solvers.block_passes import rows
from hvp._solvers.block_passes.subspace import Subspace

_BATCHES_FOR_EACH_SAMPLED = 8
_FEWEST_STEPS = 8  # which find the norm


class Guess(NamedTuple):
    vectors: list[Vector]
    norm: float
    mean: float  # of all eigenvalues
    products: float  # by the sample's share of the batches


def most_products(count: int) -> float:
    """What a guess of that many vectors can cost."""
    return _steps(count) / _BATCHES_FOR_EACH_SAMPLED


def _steps(count: int) -> int:
    return 2 * count + _FEWEST_STEPS


def from_sample(
    A: Operator, which: str, count: int, capacity: int, draw: Callable[[], Vector]
) -> Guess:
    """Thick-restart Lanczos, for so few steps that its error is about the sample's own."""
    batches = by_batch.batch_count(A) or 1
    size = by_batch.sample_size(A, max(1, batches // _BATCHES_FOR_EACH_SAMPLED))
    sample, chain = by_batch.sample_of(A, size), Subspace(interface.space_of(A), which)
    following, mean, norm = draw(), 0.0, 0.0
    for step in range(_steps(count)):
        if len(chain.basis) == capacity:
            following = rows.without(chain.space, chain.basis, following)
            chain.shrink((count + capacity) // 2)
        chain.append(following, draw)
        following = interface.apply(sample, chain.basis[-1])
        chain.enter({len(chain.products): following})
        if not np.isfinite(chain.projected).all():
            return Guess([draw() for _ in range(count)], 0.0, 0.0, (step + 1) * size / batches)
        mean = mean if step else float(chain.projected[0, 0])
        norm = max(norm, float(np.linalg.norm(chain.projected, 2)))
    best = chain.pairs().coordinates[:count]
    chain.products.clear()
    return Guess(list(map(chain.vector, best)), norm, mean, _steps(count) * size / batches)
