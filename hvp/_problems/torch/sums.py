"""Weighted sums of PyTorch's results over batches."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from hvp._problems.torch.containers import Tensor
from hvp._problems.torch.vectors import widened


class Weighted(NamedTuple):
    batch: Sequence[Any]  # the arguments of the loss that change
    weight: float


Passes = Callable[[], Iterable[Weighted]]
"""Gives one pass over the batches."""


class Sums:
    """They are kept in at least float32."""

    def __init__(self, is_mean: bool) -> None:
        self._is_mean, self._terms, self.weight = is_mean, list[Tensor](), 0.0

    def add(self, weight: float, terms: Sequence[Tensor]) -> None:
        if self._terms:
            for total, term in zip(self._terms, terms, strict=True):
                total.add_(term, alpha=weight)
        else:
            self._terms = [term.to(widened(term.dtype)) * weight for term in terms]
        self.weight += weight

    @property
    def divisor(self) -> float:
        return self.weight if self._is_mean else 1.0

    def totals(self) -> list[Tensor]:
        return self._terms if self.divisor == 1 else [x / self.divisor for x in self._terms]
