"""Telling a wrong translation from one that only rounds differently.

Most results agree to a few hundred roundings, and pass at once. The rest are judged by how far
PyTorch's own result moves when each of its steps is shaken by a little more than it rounds. That
shows whatever magnifies rounding: a ReLU or an expert that flips, the cancellation on a saturated
softmax or near a minimum, and 16-bit arithmetic.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from hvp._problems.torch.containers import Tensor, is_plain, tensors_of
from hvp._problems.torch.loss import Loss, Passes, Run, Weights
from hvp._problems.torch.recording import Watcher
from hvp._problems.torch.vectors import Sums, widened
from hvp._runtime.noise import TF32_NOISE, rounding_noise

_MARGIN = 3  # A difference may be so many times what shaking did.
_LEAST_DRAWS = 3  # One draw can be small by chance.
_ROUNDINGS = 8  # in a long sum of float32 or float64 terms
_SHARE_OF_THE_WHOLE = 1e-2  # A leaf can be all rounding, as is the bias before a norm.
_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "convolution"}
_SUMS = _MATMULS | {"convolution_backward", "sum", "mean"}

Read = Callable[[Run], Sequence[Tensor]]
"""Computes a batch's own result, such as its loss, and then the tensors that are summed."""


def tolerance(dtype: np.dtype, is_rounded: bool) -> float:
    """The relative difference that needs no explanation. `is_rounded` stands for TF32."""
    return 5 * TF32_NOISE if is_rounded and dtype == np.float32 else 100 * rounding_noise(dtype)


class Comparison:
    """Of some tensors with those that PyTorch gives. Each is judged by itself."""

    def __init__(self, found: Sequence[Tensor], expected: Sequence[Tensor], rtol: float) -> None:
        self.misses, self.sizes = distances(found, expected), norms(expected)
        # Where only PyTorch has no finite derivative, it has nothing to say.
        self.misses[~np.isfinite(self.sizes)] = 0
        self.sizes[~np.isfinite(self.sizes)] = 0
        self._allowed = rtol * (self.sizes + _SHARE_OF_THE_WHOLE * np.linalg.norm(self.sizes))

    @classmethod
    def of_losses(cls, found: np.ndarray, expected: np.ndarray, rtol: float) -> "Comparison":
        """A loss is a mean, and so more accurate. It must be finite in both or in neither."""
        self, is_finite = cls.__new__(cls), np.isfinite(expected)
        found, self.sizes = np.asarray(found, float), np.where(is_finite, np.abs(expected), 0)
        with np.errstate(invalid="ignore"):
            unmatched = np.where(np.isfinite(found), np.inf, 0)
            self.misses = np.where(is_finite, np.abs(found - expected), unmatched)
        self._allowed = rtol / 10 * (self.sizes + 0.1)
        return self

    def first_fault(self, noise: np.ndarray | float = 0.0) -> int | None:
        faults = np.flatnonzero(~(self.misses <= self._allowed + _MARGIN * noise))
        return int(faults[0]) if len(faults) else None


def norms(tensors: Iterable[Tensor]) -> np.ndarray:
    found = [torch.linalg.vector_norm(x, dtype=torch.float64) for x in tensors]
    if not found:
        return np.empty(0)
    return torch.stack([x.to(found[0].device) for x in found]).cpu().numpy()


def distances(found: Sequence[Tensor], expected: Sequence[Tensor]) -> np.ndarray:
    return norms(a.to(widened(a.dtype)) - b for a, b in zip(found, expected, strict=True))


class _Shaking(Watcher):
    def __init__(self, seed: int, sign: int, is_rounded: bool) -> None:
        super().__init__()
        self._sign, self._is_rounded = sign, is_rounded
        self._generator = functools.cache(lambda x: torch.Generator(x).manual_seed(seed))

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        # What does not depend on the parameters may well be exact, as masks and positions are.
        is_rounding = name in _MATMULS or any(x.requires_grad for x in tensors_of(args))
        is_fresh = not any(x.alias_info for x in function._schema.returns)
        if not (is_rounding and is_fresh) or name == "_unsafe_view":
            return result
        for x in tensors_of(result):
            if x.is_floating_point() and is_plain(x) and not x._is_zerotensor():
                # A logarithm of a probability has the probability's error, however small it is.
                x.copy_(self.shake(x, name in _SUMS, least=1 if name == "_log_softmax" else 0))
                if name == "_log_softmax" and x.numel():
                    x.add_(self._of_normalizers(x, args[1]))
        return result

    def _of_normalizers(self, x: Tensor, axis: int) -> Tensor:
        """The error of a row's sum is common to the row, so it does not average out later."""
        noise = torch.empty_like(x.detach().sum(axis, keepdim=True))
        size = torch.finfo(widened(x.dtype)).eps * (x.numel() / noise.numel()) ** 0.5
        return self._sign * size * noise.normal_(generator=self._generator(x.device))

    def shake(self, x: Tensor, is_sum: bool = True, least: float = 0) -> Tensor:
        """Zeros and huge values stay, and nothing grows past 1, which may be a bound.

        A parameter is shaken as a sum is, in place of the sums that it enters.
        """
        size = torch.finfo(x.dtype).eps * (_ROUNDINGS if is_sum and x.element_size() >= 4 else 0.5)
        size = TF32_NOISE if self._is_rounded and is_sum and x.dtype == torch.float32 else size
        wide = x.to(widened(x.dtype))
        # The work is done in place, since new memory for a large tensor takes longer than the sums.
        sizes = wide.abs()
        is_small, has_room = sizes <= 1, sizes < torch.finfo(x.dtype).max / 2
        sizes.add_(least).masked_fill_(has_room.logical_not_(), 0)
        moved = torch.empty_like(wide).normal_(generator=self._generator(x.device))
        moved.mul_(self._sign * size).mul_(sizes).add_(wide)
        bounds = sizes.copy_(is_small).reciprocal_()  # 1 or infinity
        return moved.clamp_max_(bounds).clamp_min_(bounds.neg_()).to(x.dtype)


class Reference:
    """PyTorch's own results over some batches, by which those of a translation are judged."""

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
        rounds = -(-_LEAST_DRAWS // len(self.values))
        batches = itertools.chain.from_iterable(self._passes() for _ in range(rounds))
        of_value, squares = 0.0, 0.0
        for seed, (batch, weight) in enumerate(batches):
            found = self._spread(batch, is_rounded, seed)
            of_value = max(of_value, found[0])
            squares = squares + (found[1:] * weight / self.sums.divisor) ** 2
            yield np.append(of_value, np.sqrt(squares))

    def _spread(self, batch: Sequence[Any], is_rounded: bool, seed: int) -> np.ndarray:
        """How far shaking moves each result. One of its two signs flips whatever is near a kink."""
        loss, weights = self._loss, self._weights
        still = self._read(loss.run(batch, weights))
        values = {x: weights.get(x, loss.weight_of(x)) for x in loss.parameters.counted}

        def moves(sign: int) -> np.ndarray:
            shaking = _Shaking(seed, sign, is_rounded)
            shaken = {x: shaking.shake(y) for x, y in values.items()}
            run = loss.run(batch, shaken, lambda *_: shaking)
            with shaking:
                moved = self._read(run)
            return np.nan_to_num(distances(moved, still), posinf=0)

        return np.maximum(moves(1), moves(-1))
