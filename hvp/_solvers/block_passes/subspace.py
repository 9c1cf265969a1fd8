"""Orthonormal vectors with their products, and the best eigenpairs that they span."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hvp._params.space import Space, Vector
from hvp._solvers.block_passes import rows


class Pairs(NamedTuple):
    """Ritz pairs, the most wanted first."""

    values: np.ndarray
    coordinates: np.ndarray  # a row for each pair


def _empty() -> np.ndarray:
    return np.zeros((0, 0))


@dataclass
class Subspace:
    space: Space
    which: str
    basis: list[Vector] = field(default_factory=list)
    products: list[Vector] = field(default_factory=list)  # The newest rows may still lack theirs.
    projected: np.ndarray = field(default_factory=_empty)  # basis[i]·products[j]
    # The covariance of the products' errors, in units of one cheap product's.
    covariance: np.ndarray = field(default_factory=_empty)
    by_batch: np.ndarray | None = None  # each batch's own `projected`, if that is known
    # The coordinates of some earlier vectors, which follow every change of the basis.
    landmarks: np.ndarray | None = None

    def append(self, vector: Vector, draw: Callable[[], Vector]) -> None:
        """A random direction takes the place of one that is not new, or not finite."""
        vector, length = rows.normalized(vector)
        clean_rounds = 0
        while clean_rounds < 2:
            if not 0 < length < np.inf:
                vector, clean_rounds = draw(), 0
            vector, length = rows.normalized(rows.without(self.space, self.basis, vector))
            length = length if length > 1e-4 else 0
            clean_rounds = clean_rounds + 1 if length else 0
        self.basis.append(vector)

    def enter(self, new: dict[int, Vector], is_exact: bool = False) -> None:
        """Take in the products of these rows, which may replace earlier ones."""
        added = len(self.basis) - len(self.products)
        self.products += [()] * added
        self.projected = np.pad(self.projected, (0, added))
        self.covariance = np.pad(self.covariance, (0, added))
        if self.landmarks is not None:
            self.landmarks = np.pad(self.landmarks, ((0, 0), (0, added)))
        for i, product in new.items():
            self.products[i] = product
        for i, product in new.items():
            self.projected[:, i] = rows.overlaps(self.basis, product)
            self.projected[i] = rows.overlaps(self.products, self.basis[i])
            self.covariance[i] = self.covariance[:, i] = 0
            self.covariance[i, i] = not is_exact

    def pairs(self, leading: int | None = None) -> Pairs:
        """Within the span of all rows, or of the leading ones."""
        block = np.s_[:leading, :leading]
        # Each entry is known from two products, and the more accurate one counts more.
        variances, axes = np.linalg.eigh(self.covariance[block])
        doubt = np.maximum(variances, 1e-12)[:, None]
        weighted = doubt / (doubt + doubt.T) * (axes.T @ self.projected[block] @ axes)
        values, turn = np.linalg.eigh(weighted + weighted.T)
        places = np.arange(len(values))
        merit = {
            "largest": values,
            "smallest": -values,
            "magnitude": np.abs(values),
            "both": -np.minimum(2 * places[::-1], 2 * places + 1),
        }[self.which]
        order = np.argsort(-merit, kind="stable")
        padding = ((0, 0), (0, len(self.products) - len(values)))
        return Pairs(values[order], np.pad((axes @ turn).T[order], padding))

    def vector(self, coordinates: np.ndarray) -> Vector:
        return rows.combine(self.space, coordinates, self.basis)

    def residual(self, value: float, coordinates: np.ndarray) -> Vector:
        weights = np.append(coordinates, -value * coordinates)
        return rows.combine(self.space, weights, self.products + self.basis[: len(coordinates)])

    def shrink(self, count: int) -> None:
        """Keep the span of the best pairs, in a basis that needs no row twice."""
        self.change_basis(np.linalg.qr(self.pairs().coordinates[:count])[1])

    def change_basis(self, new: np.ndarray) -> None:
        """Each old row is freed as soon as no later one is made of it."""
        for old in (self.basis, self.products):
            made = []
            for i, weights in enumerate(new):
                used = np.flatnonzero(weights)
                made.append(rows.combine(self.space, weights[used], [old[j] for j in used]))
                for j in np.flatnonzero(~new[i + 1 :].any(axis=0)):
                    old[j] = ()
            old[:] = made
        self.projected, self.covariance = (
            new @ x @ new.T for x in (self.projected, self.covariance)
        )
        if self.by_batch is not None:
            self.by_batch = new @ self.by_batch @ new.T
        if self.landmarks is not None:
            self.landmarks = self.landmarks @ new.T
