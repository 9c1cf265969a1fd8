"""PyTorch's own results over some batches, against which those of a translation are judged."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hvp._problems.torch import rounding
from hvp._problems.torch.containers import Tensor
from hvp._problems.torch.loss import Loss, Run, Weights
from hvp._problems.torch.rounding import Comparison
from hvp._problems.torch.sums import Passes, Sums

Read = Callable[[Run], Sequence[Tensor]]
"""Computes a batch's own result, such as its loss, and then the tensors that are summed."""


class Reference:
    def __init__(
        self, loss: Loss, passes: Passes, weights: Weights, read: Read, is_mean: bool
    ) -> None:
        """The caller adds a run of each batch. `passes` gives them again, for shaking."""
        self._loss, self._passes, self._weights, self._read = loss, passes, weights, read
        self.values, self.sums = list[Tensor](), Sums(is_mean)
        self.noise: np.ndarray | None = None  # of one value, and then of each sum
        self._noises: Iterator[np.ndarray] | None = None

    def add(self, run: Run, weight: float) -> None:
        value, *terms = self._read(run)
        self.values.append(value)
        self.sums.add(weight, terms)

    def fault_in(self, sums: Comparison, values: Comparison | None, is_rounded: bool) -> int | None:
        """The first sum that rounding does not explain, or -1 for a value, or else None.

        No more of the noise is measured than it takes to explain them all.
        """
        self._noises = self._noises or self._measured(is_rounded)
        while True:
            noise = np.zeros(1 + len(sums.sizes)) if self.noise is None else self.noise
            is_value = values is not None and values.first_fault(noise[0]) is not None
            fault = -1 if is_value else sums.first_fault(noise[1:])
            if fault is None or (more := next(self._noises, None)) is None:
                return fault
            self.noise = more

    def _measured(self, is_rounded: bool) -> Iterator[np.ndarray]:
        """The noise of ever more batches. That of the sums adds up in squares."""
        rounds = -(-rounding.LEAST_DRAWS // len(self.values))
        batches = itertools.chain.from_iterable(self._passes() for _ in range(rounds))
        of_value, squares = 0.0, 0.0
        for seed, (batch, weight) in enumerate(batches):
            found = rounding.spread(self._loss, batch, self._weights, self._read, is_rounded, seed)
            of_value = max(of_value, found[0])
            squares = squares + (found[1:] * weight / self.sums.divisor) ** 2
            yield np.append(of_value, np.sqrt(squares))
