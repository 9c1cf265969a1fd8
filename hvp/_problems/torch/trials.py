"""Comparing the products of a new translation with PyTorch's double backward.

That is done at the weights at hand, and again with their zeros filled in, since a layer that starts
at zero hides terms that appear in training. The verdict then holds for all weights. It holds for
other inputs until one of them grows a lot, as the weight of a penalty does that starts at zero.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from hvp._problems.protocol import Evidence, NoSecondDerivative
from hvp._problems.torch import rounding, vectors
from hvp._problems.torch.binding import Binder, Bound, Recorded
from hvp._problems.torch.containers import Tensor
from hvp._problems.torch.double_backward import Derivatives
from hvp._problems.torch.loss import Loss, Run, Weights
from hvp._problems.torch.reference import Reference
from hvp._problems.torch.sums import Weighted
from hvp._problems.torch.translation import Untranslatable
from hvp._runtime.caches import Recent
from hvp._runtime.frames import caller_level
from hvp._runtime.types import PyTree

_GROWTH = 30
_FAINT = 1e-2  # A parameter is as good as zero at this share of its usual size.
_PRODUCT_ERRORS = 5  # A leaf may be off by so many times the error of the whole product.

_tried: Recent[np.ndarray] = Recent(256)  # for each program, the largest its inputs have been


class Untried(NamedTuple):
    place: int  # among the bound batches
    batch: Sequence[Any]
    program: Hashable


class _Trial(NamedTuple):
    weights: Weights
    recorded: dict[int, Recorded]
    reference: Reference


class Trials:
    def __init__(self, loss: Loss, binder: Binder, is_mean: bool) -> None:
        self._loss, self._binder, self._is_mean = loss, binder, is_mean
        self._space, self._chosen = loss.parameters.space, loss.parameters.chosen
        self._pending: dict[Hashable, np.ndarray] = {}
        self._fixed_sizes: np.ndarray | None = None

    def is_due(self, recorded: Recorded, has_hooks: bool) -> bool:
        """Whether this batch must be among those that `run` is given next."""
        if self._fixed_sizes is None:
            self._fixed_sizes = _sizes(list(map(self._loss.weight_of, self._binder.fixed)))
        fixed = [i for own in recorded.sources for kind, i in own if kind == "fixed"]
        sizes = np.append(self._fixed_sizes[fixed], _sizes([*recorded.data, *recorded.others]))
        key = recorded.program, self._loss.curvature, self._space
        # A hook can do anything, and so no earlier verdict holds for one.
        known = self._pending.get(key, None if has_hooks else _tried.get(key))
        if known is not None and not (sizes > _GROWTH * known).any():
            return False
        self._pending[key] = sizes if known is None else np.fmax(known, sizes)
        return True

    def run(
        self,
        untried: Sequence[Untried],
        bounds: Sequence[Bound],
        evidence_of: Callable[[PyTree, list[Bound]], Evidence],
    ) -> None:
        """The other batches get no weight, so that the programs are those that will be needed."""
        v = vectors.masked(self._space, vectors.noise_like(self._chosen, seed=0))
        for trial in self._trials(untried, v):
            chosen = [replace(bound, weight=0.0) for bound in bounds]
            for place, recorded in trial.recorded.items():
                chosen[place] = self._binder.bind(recorded)
            try:
                self._compare(evidence_of(self._binder.params(trial.weights), chosen), trial, v)
            except FloatingPointError:  # float16's range may not suffice at made-up weights
                if not trial.weights:
                    raise
        for key, sizes in self._pending.items():
            _tried.put(key, sizes)

    def _trials(self, untried: Sequence[Untried], v: list[Tensor]) -> list[_Trial]:
        """PyTorch's side of all of them comes first, before JAX takes memory that it keeps."""
        try:
            at_hand = self._trial(untried, {}, v)
            if at_hand and not np.isfinite(rounding.norms(at_hand.reference.sums.totals())).all():
                # At a norm's zero PyTorch gives NaN. Just beside it, a smooth loss shows its value.
                size = rounding.tolerance(self._space.dtype, is_rounded=False) / 10
                beside = self._trial(untried, self._nudged(size), v)
                at_hand = beside and at_hand._replace(reference=beside.reference)
        except NoSecondDerivative:
            return []
        except torch.OutOfMemoryError:
            warnings.warn(
                "PyTorch's double backward does not fit in memory, so only the translation's loss "
                "and gradient are compared with PyTorch's, and no product.",
                RuntimeWarning,
                stacklevel=caller_level(),
            )
            return []
        try:
            filled = self._trial(untried, weights, v) if (weights := self._filled()) else None
        except Exception:  # noqa: BLE001 (a loss may refuse made-up weights in any way)
            filled = None
        return [trial for trial in (at_hand, filled) if trial]

    def _trial(
        self, untried: Sequence[Untried], weights: Weights, v: list[Tensor]
    ) -> _Trial | None:
        """None if no batch takes its own path at these weights."""

        def read(run: Run) -> list[Tensor]:
            found = Derivatives(run, with_products=True)
            return [found.value, *vectors.masked(self._space, found.multiply(v))]

        batches, found = list[Weighted](), dict[int, Recorded]()
        reference = Reference(self._loss, lambda: batches, weights, read, self._is_mean)
        for place, batch, program in untried:
            run = self._loss.record(batch, weights)
            if (recorded := self._binder.read(run, batch)).program == program:
                reference.add(run, 1.0)
                batches.append(Weighted(batch, 1.0))
                found[place] = recorded
            del run
        return _Trial(weights, found, reference) if found else None

    def _compare(self, evidence: Evidence, trial: _Trial, v: list[Tensor]) -> None:
        space, expected = self._space, trial.reference.sums.totals()
        least, fault = rounding.tolerance(space.dtype, evidence.is_rounded), None
        for eps, multiply in evidence.products:
            found = vectors.to_leaves(space, multiply(vectors.to_vector(space, v)), self._chosen)
            leaves = rounding.Comparison(found, expected, max(least, _PRODUCT_ERRORS * eps))
            del found
            if (fault := trial.reference.fault_in(leaves, None, evidence.is_rounded)) is None:
                return
        if fault is not None:
            place = repr(space.segments[fault].path or "params")
            raise Untranslatable(f"its translation has another second derivative in {place}")

    def _filled(self) -> Weights:
        found = {}
        for x, noise in self._noises():
            value = self._loss.weight_of(x)
            is_faint = value.abs().max() < _FAINT * _usual_size(x)
            if (is_filled := (value == 0) | is_faint).any():
                found[x] = torch.where(is_filled, noise.to(value), value)
        return found

    def _nudged(self, size: float) -> Weights:
        return {x: (self._loss.weight_of(x) + size * noise).to(x) for x, noise in self._noises()}

    def _noises(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For each parameter, noise of the size at which such a one usually starts."""
        for seed, x in enumerate(self._loss.parameters.counted, 1):
            if x.numel():
                yield x, vectors.noise_like([x], seed)[0] * _usual_size(x)


def _usual_size(x: Tensor) -> float:
    return 0.3 * (len(x) / x.numel()) ** 0.5 if x.ndim else 0.3


def _sizes(tensors: Sequence[Tensor]) -> np.ndarray:
    """Of floating-point tensors and masks. Other integers are indices, whose size says nothing."""
    numbers = (x if x.is_floating_point() else x.any().float() for x in tensors)
    return rounding.norms(numbers)
