"""Random directions that suit the parameters' scales, and the products that several tests share."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from hvp._check.trial import Leaves, Trial
from hvp._params.segments import Segment

TOLERANCE = 1e-2  # the relative error of a product that counts as a fault
_LEAST_SCALE = 1e-2  # a smaller leaf is most often a bias near zero, and added to larger numbers


def norm(array: np.ndarray) -> float:
    return math.sqrt(dot(array, array))


def dot(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.einsum("i,i", np.ravel(a), np.ravel(b), dtype=np.float64))


def inner(a: Leaves, b: Leaves) -> float:
    return sum(map(dot, a, b))


def path_of(segment: Segment) -> str:
    return segment.path or "params"


class Probes:
    """Each leaf is measured in units of its own size, so that no large one hides a small one."""

    def __init__(self, trial: Trial, segments: Sequence[Segment]) -> None:
        self.trial, self._segments = trial, segments
        self._masks = [True if s.mask is None else s.mask.to_array() for s in segments]
        self._rng = np.random.default_rng(0)
        self.eps = float(np.finfo(trial.point[0].dtype).eps)
        sizes = [norm(leaf) / math.sqrt(leaf.size or 1) for leaf in trial.point]
        self.own_scales = [size or _LEAST_SCALE for size in sizes]
        self.scales = [max(size, _LEAST_SCALE) for size in sizes]

    def direction(self, scales: Sequence[float] | None = None) -> Leaves:
        return self.counted(
            scale * self._rng.standard_normal(leaf.shape, leaf.dtype)
            for leaf, scale in zip(self.trial.point, scales or self.scales, strict=True)
        )

    def even_direction(self, seed: int) -> Leaves:
        """A direction that moves every entry by about its leaf's scale, and a zero leaf by 1."""
        rng = np.random.default_rng(seed)
        return self.counted(
            (scale if leaf.any() else 1)
            * rng.choice([-1, 1], leaf.shape).astype(leaf.dtype)
            * (1 - rng.random(leaf.shape, leaf.dtype) / 2)
            for leaf, scale in zip(self.trial.point, self.own_scales, strict=True)
        )

    def counted(self, leaves: Iterable[np.ndarray]) -> Leaves:
        """Zero outside `wrt`."""
        return [np.where(mask, leaf, 0) for leaf, mask in zip(leaves, self._masks, strict=True)]

    def sizes(self, leaves: Iterable[np.ndarray]) -> np.ndarray:
        """The norm of each leaf of a gradient or product."""
        return np.array([norm(leaf) for leaf in self.counted(leaves)]) * self.scales

    def gaps(self, a: Leaves, b: Leaves) -> np.ndarray:
        return self.sizes(map(np.subtract, a, b))

    def paths(self, flags: Iterable[bool]) -> tuple[str, ...]:
        pairs = zip(self._segments, flags, strict=True)
        return tuple(path_of(segment) for segment, flag in pairs if flag and segment.size)
