"""The search for an eigenvalue beyond an edge e, one product at a time.

Let D be the span of the subspace's Ritz vectors that lie beyond e. An eigenvector beyond e that is
more than half outside D makes e − A indefinite on the complement of D. Eliminating the other Ritz
pairs (θ, x), whose residuals are r, leaves e − A − Σ r·rᵀ/(e − θ) on the complement of the whole
subspace, which is indefinite just as well. That is exact whether or not the pairs have converged,
so the search can begin while they are still being corrected.

Conjugate gradients on that matrix, from a random vector, either meet a direction of negative
curvature, which adds a Ritz value beyond e, or shrink the residual by 1/|p(e)|, with p as in
`thick_restart`. So a residual of δ/√n gives the same guarantee as there.
"""

import math
from dataclasses import dataclass

import numpy as np

from hvp._params.space import Vector
from hvp._solvers.block_passes import rows
from hvp._solvers.block_passes.subspace import Pairs, Subspace
from hvp._solvers.thick_restart import MISS_PROBABILITY


@dataclass
class Search:
    """It stays valid while rows are only added to the subspace."""

    side: int  # 1 looks above the edge, and −1 below
    edge: float
    coupling: np.ndarray  # Σ x·xᵀ/(e − θ), in the coordinates of the rows that it began with
    residual: Vector  # of unit length
    direction: Vector  # the next to multiply
    growth: float = 0.0  # log|p(e)|

    @staticmethod
    def begin(subspace: Subspace, pairs: Pairs, side: int, edge: float, start: Vector) -> "Search":
        is_within = side * pairs.values < side * edge
        within = pairs.coordinates[is_within]
        coupling = within.T / (edge - pairs.values[is_within]) @ within
        known = subspace.basis[: len(coupling)]
        start = rows.normalized(rows.without(subspace.space, known, start))[0]
        return Search(side, edge, coupling, start, start)

    def advance(self, subspace: Subspace, product: Vector) -> bool:
        """False, with no change, if the direction leads beyond the edge."""
        space, count = subspace.space, len(self.coupling)
        parts = [self.direction, product, *subspace.products[:count]]
        along = rows.overlaps(parts, self.direction)
        weights = np.concatenate([[self.edge, -1], -self.coupling @ along[2:]])
        curvature = weights @ along
        if not self.side * curvature > 0:
            return False
        rest = rows.combine(space, np.append(-weights / curvature, 1), [*parts, self.residual])
        for _ in range(2):  # Nearly all of it may cancel.
            rest = rows.without(space, subspace.basis[:count], rest)
        self.residual, ratio = rows.normalized(rest)
        self.direction = rows.combine(space, [1, ratio], [self.residual, self.direction])
        self.growth -= math.log(max(ratio, 1e-30))
        return True

    def is_clear(self, size: int) -> bool:
        return self.growth >= math.log(math.sqrt(size) / MISS_PROBABILITY)
