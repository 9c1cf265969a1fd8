"""Telling a wrong translation from one that only rounds differently.

Most results agree to a few hundred roundings, and pass at once. The rest are judged by how far
PyTorch's own result moves when each of its steps is shaken by a little more than it rounds. That
shows whatever magnifies rounding: a ReLU or an expert that flips, the cancellation on a saturated
softmax or near a minimum, and 16-bit arithmetic.

Only sketches of large tensors are kept and compared, so that no result holds a model's memory.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch

from hvp._problems.torch.containers import NARROW, Tensor, is_plain, tensors_in
from hvp._problems.torch.loss import Computed, Loss, Passes, Run, Weighted, Weights
from hvp._problems.torch.mending import Mending
from hvp._problems.torch.peers import ALONE, Peers
from hvp._problems.torch.settings import lock
from hvp._problems.torch.vectors import Sums, widened
from hvp._runtime.noise import TF32_NOISE, rounding_noise

_MARGIN = 3  # A difference may be so many times what shaking did.
_LEAST_DRAWS = 3  # One draw can be small by chance.
_SIGNS = (1, -1)  # A batch is shaken with both, so that one flips whatever is near a kink.
_ROUNDINGS = 8  # in a long sum of float32 or float64 terms
_SHARE_OF_THE_WHOLE = 1e-2  # A leaf can be all rounding, as is the bias before a norm.
_SKETCH = 65_537  # entries; a prime, so that a row or column of a matrix is spread over them
_WIDENED_AT_ONCE = 2**17  # entries, which stay in the cache
_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "convolution"}
_SUMS = _MATMULS | {"convolution_backward", "sum", "mean"}
# These only pick among numbers. Shaken, a fill value would no longer pass a test for equality.
_EXACT = set(
    """amax amin cat clamp clamp_max clamp_min clone constant_pad_nd gather hardtanh index
    index_select masked_fill max maximum min minimum stack where""".split()
)

Read = Callable[[Run], Sequence[Tensor]]
"""Computes a batch's own result, such as its loss, and then the tensors that are summed."""


def tolerance(dtype: np.dtype, is_rounded: bool) -> float:
    """The relative difference that needs no explanation. `is_rounded` stands for TF32."""
    return 5 * TF32_NOISE if is_rounded and dtype == np.float32 else 100 * rounding_noise(dtype)


class Comparison:
    """Of some tensors with those that PyTorch gives. Each is judged by itself."""

    def __init__(self, found: Sequence[Tensor], expected: Sequence[Tensor], rtol: float) -> None:
        sketches = list(map(sketch, expected))
        self.misses, self.sizes = _distances(found, sketches), norms(sketches)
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
    found = list(map(_norm, tensors))
    if not found:
        return np.empty(0)
    return torch.stack([x.to(found[0].device) for x in found]).cpu().numpy()


def _norm(x: Tensor) -> Tensor:
    if x.is_cpu and x.layout == torch.strided and x.numel() > _WIDENED_AT_ONCE:
        # PyTorch would copy all of it to float64, and new memory takes longer than the sum.
        x = torch.stack(list(map(_norm, x.flatten().split(_WIDENED_AT_ONCE))))
    norm: Tensor = torch.linalg.vector_norm(x, dtype=torch.float64)
    return norm


def sketch(x: Tensor) -> Tensor:
    """A flat tensor that is linear in x, and has its norm to within a percent or so.

    Each of its entries is a sum of entries of x with random signs. A single wrong entry shows in
    full, and errors cannot cancel but by chance. A small tensor, or a sketch, stays as it is.
    """
    flat, dtype = x.detach().flatten(), widened(x.dtype)
    if len(flat) <= _SKETCH:
        return flat.to(dtype)
    terms = flat.new_empty(len(flat) + -len(flat) % _SKETCH, dtype=dtype)
    terms.random_(2, generator=torch.Generator(x.device).manual_seed(0)).sub_(0.5)
    terms[: len(flat)].mul_(flat)
    terms[len(flat) :].zero_()
    return 2 * terms.view(-1, _SKETCH).sum(0)


def _distances(found: Sequence[Tensor], sketches: Sequence[Tensor]) -> np.ndarray:
    """The signs of a sketch depend on its device."""
    return norms(sketch(a.to(b.device)) - b for a, b in zip(found, sketches, strict=True))


def _is_short_of_memory(device: torch.device) -> bool:
    """Whether PyTorch's runs so far would not fit beside the three quarters that JAX may take."""
    if device.type != "cuda":
        return False
    total: int = torch.cuda.get_device_properties(device).total_memory
    return torch.cuda.memory_reserved(device) > total / 4


@functools.cache
def _makes_new_values(function: Any) -> bool:
    is_alias = any(x.alias_info for x in function._schema.returns)
    return not is_alias and function.overloadpacket.__name__ != "_unsafe_view"


class _Shaking(Mending):
    """It mends more softmaxes than other runs do, so the error of those counts as noise."""

    fewest_classes = 32

    def __init__(self, seed: int, sign: int, is_rounded: bool) -> None:
        super().__init__()
        self._sign, self._is_rounded = sign, is_rounded
        self._generator = functools.cache(lambda x: torch.Generator(x).manual_seed(seed))

    def change(self, function: Any, args: Any, result: Any) -> None:
        super().change(function, args, result)
        if not _makes_new_values(function):
            return
        name = function.overloadpacket.__name__
        operands = tensors_in(args, {})
        # What does not depend on the parameters may well be exact, as masks and positions are.
        if name not in _MATMULS and not any(x.requires_grad for x in operands):
            return
        # A translation does not round a 16-bit table, so that counts where it meets the parameters.
        tables = [x for x in operands if x.dtype in NARROW and not x.requires_grad]
        if name in _EXACT and not any(x.ndim for x in tables):
            return
        # Attention adds its bias to float32 scores.
        dtype = tables[0].dtype if tables and name == "add" else None
        for x in tensors_in([result], {}):
            if x.is_floating_point() and is_plain(x) and not x._is_zerotensor():
                # A logarithm of a probability has the probability's error, however small it is.
                x.copy_(self.shake(x, name in _SUMS, 1 if name == "_log_softmax" else 0, dtype))

    def shake(self, x: Tensor, is_sum: bool = True, least: float = 0, dtype: Any = None) -> Tensor:
        """Zeros and huge values stay, and nothing grows past 1, which may be a bound.

        A parameter is shaken as a sum is, in place of the sums that it enters.
        """
        roundings = _ROUNDINGS if is_sum and x.element_size() >= 4 else 0.5
        size = torch.finfo(dtype or x.dtype).eps * roundings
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
        self.values, self.sums = list[Tensor](), Sums(is_mean)  # of sketches
        self.noise: np.ndarray | None = None  # of one value, and then of each sum
        self._draws: Iterator[tuple[int, int, Weighted]] | None = None  # with a seed and a sign
        self._still, self._earlier_squares = list[Tensor](), np.zeros(())  # for the latest batch
        self._of_value, self._squares, self.is_narrow = 0.0, np.zeros(()), False

    def add(self, run: Run, weight: float) -> None:
        value, *terms = self._read(run)
        self.values.append(value)
        self.sums.add(weight, map(sketch, terms))
        self.is_narrow |= run.is_narrow

    def measure_ahead(self) -> None:
        """16 bits always need a draw of noise, for which there may be no room once JAX has run."""
        if self.is_narrow and _is_short_of_memory(self.values[0].device):
            for _ in _SIGNS:
                self._measure(is_rounded=False)

    def measure_meanwhile(self, is_rounded: bool) -> None:
        """The draw that 16 bits need takes seconds, which can pass while XLA compiles."""
        if self.is_narrow and self.noise is None:
            self._measure(is_rounded)

    def fault_in(
        self, sums: Comparison, values: Comparison | None, is_rounded: bool, peers: Peers = ALONE
    ) -> int | None:
        """The first sum that rounding does not explain, or -1 for a value, or else None.

        No more of the noise is measured than it takes to explain them all to all `peers`.
        """
        while True:
            noise = np.zeros(1 + len(sums.sizes)) if self.noise is None else self.noise
            is_value = values is not None and values.first_fault(noise[0]) is not None
            fault = -1 if is_value else sums.first_fault(noise[1:])
            fault = next((x for x in peers.gather("a comparison", fault) if x is not None), None)
            if fault is None or not any(peers.gather("rounding", self._measure(is_rounded))):
                return fault

    def _measure(self, is_rounded: bool) -> bool:
        """Shakes once more, if a draw is left. The noise of the sums adds up in squares."""
        if self._draws is None:
            passes = [self._passes] * -(-_LEAST_DRAWS // len(self.values))
            batches = enumerate(weighted for start in passes for weighted in start())
            self._draws = ((seed, sign, x) for seed, x in batches for sign in _SIGNS)
        if (draw := next(self._draws, None)) is None:
            return False
        seed, sign, (batch, weight) = draw
        if sign == _SIGNS[0]:
            self._still = list(map(sketch, self._read(self._loss.run(batch, self._weights))))
            self._earlier_squares = self._squares
        moves = self._moves(batch, _Shaking(seed, sign, is_rounded))
        # A 16-bit loss can round to the same number under every draw.
        rounding = torch.finfo(self.values[0].dtype).eps / 4 * norms(self._still[:1])[0]
        self._of_value = max(self._of_value, moves[0], np.nan_to_num(rounding, posinf=0))
        squares = self._earlier_squares + (moves[1:] * weight / self.sums.divisor) ** 2
        self._squares = np.maximum(self._squares, squares)
        self.noise = np.append(self._of_value, np.sqrt(self._squares))
        return True

    def _moves(self, batch: Sequence[Any], shaking: _Shaking) -> np.ndarray:
        """How far shaking moves each result."""
        loss, weights = self._loss, self._weights
        shaken = Computed(
            loss.parameters.counted, lambda x: shaking.shake(weights.get(x, loss.weight_of(x)))
        )
        # Shaken probabilities do not add up to one, which a distribution would refuse.
        with lock, mock.patch.object(torch.distributions.Distribution, "_validate_args", False):
            run = loss.run(batch, shaken, lambda *_: shaking)
        with shaking:
            moved = self._read(run)
        return np.nan_to_num(_distances(moved, self._still), posinf=0)
