"""Telling whether a pass over batches gave the same data as the first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Tally:
    """Sums over one pass, which do not depend on the order of its examples."""

    weight: float
    checksum: int
    value: float
    magnitude: float

    @classmethod
    def of(
        cls, weights: Sequence[float], values: Sequence[float], checksums: Sequence[int]
    ) -> "Tally":
        """From each batch's weight, loss and checksum."""
        terms = [weight * value for weight, value in zip(weights, values, strict=True)]
        return cls(math.fsum(weights), sum(checksums) % 2**32, sum(terms), sum(map(abs, terms)))

    def require_same(self, now: "Tally", noise: float, is_mean: bool, is_whole: bool) -> None:
        """`noise` is the relative error of a loss. A pass `is_whole` unless it left batches out.

        Shuffling moves examples in and out of those, and so changes the checksum.
        """
        fix = (
            "Every product must see the same data, in any order: turn off augmentation and "
            "sampling, and shuffling if there is drop_last or padding to each batch's own length. "
            "Or pass list(batches)."
        )
        if not now.weight:
            raise ValueError(
                "batches gave nothing on a later pass, so it is spent after one. Pass "
                "list(batches), or an object whose __iter__ starts anew."
            )
        if not math.isclose(now.weight, self.weight, rel_tol=1e-6):
            raise ValueError(
                f"The data of batches changed between passes: their total weight was "
                f"{self.weight:g} and is now {now.weight:g}. {fix}"
            )
        if is_whole and now.checksum != self.checksum:
            raise ValueError(f"The data of batches changed between passes. {fix}")
        if abs(now.value - self.value) > max(1e-5, noise) * self.magnitude + 1e-7 * self.weight:
            divisor = self.weight if is_mean else 1.0
            raise ValueError(
                f"The loss changed between passes over batches, from {self.value / divisor:g} to "
                f"{now.value / divisor:g}. It depends on how examples are grouped, as with "
                "BatchNorm in training or dropout, or on a setting that has changed. Turn off "
                "shuffling, pass list(batches), or build the operator again."
            )
