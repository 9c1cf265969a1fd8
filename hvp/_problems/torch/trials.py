"""Trying the products of a new translation against PyTorch's double backward."""

import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from hvp._compiler.kernels import trust
from hvp._params.space import Vector
from hvp._problems.protocol import Evidence, NoSecondDerivative
from hvp._problems.torch import hooks, rounding, vectors
from hvp._problems.torch.binding import Binder, Bound, Recorded
from hvp._problems.torch.containers import Tensor
from hvp._problems.torch.double_backward import Derivatives
from hvp._problems.torch.loss import Computed, Loss, Run, Weighted, Weights
from hvp._problems.torch.rounding import Comparison, Reference
from hvp._problems.torch.translation import Untranslatable
from hvp._runtime.caches import Recent
from hvp._runtime.frames import caller_level
from hvp._runtime.types import PyTree

_GROWTH = 30
_FAINT = 1e-2  # A parameter is as good as zero at this share of its usual size.
_LAST_SHARE = 1 / 8  # of the parameters, in which products are compared if memory is short
_PRODUCT_ERRORS = 5  # A leaf may be off by so many times the error of the whole product.
_OWN_ERRORS = 30  # It may be further from a true product, where no shaking measures its rounding.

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
    """They compare the products of a new translation with PyTorch's double backward.

    That is done at the weights at hand, and again with their zeros filled in, since a layer that
    starts at zero hides terms that appear in training. The verdict then holds for all weights. It
    holds for other inputs until one grows a lot, as the weight of a penalty does that starts at 0.
    """

    def __init__(self, loss: Loss, binder: Binder, is_mean: bool) -> None:
        self._loss, self._binder, self._is_mean = loss, binder, is_mean
        self._space, self._chosen = loss.parameters.space, loss.parameters.chosen
        self._seeds = {x: seed for seed, x in enumerate(loss.parameters.counted, 1) if x.numel()}
        self._first = 0  # of the parameters in which products are compared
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
        trials = self._trials(untried)
        kinds = self._first, [(bool(x.weights), list(x.recorded)) for x in trials]
        if any(other != kinds for other in self._loss.peers.gather("the trials", kinds)):
            raise Untranslatable("its products cannot be compared alike in all processes")
        if trials and not self._first:
            trust.expect_a_comparison()
        agreed, vouch = not self._first, None
        for trial in trials:
            chosen = [replace(bound, weight=0.0) for bound in bounds]
            for place, recorded in trial.recorded.items():
                others = self._binder.bind(recorded).others
                chosen[place] = replace(bounds[place], others=others, weight=1.0)
            evidence = evidence_of(self._binder.params(trial.weights), chosen)
            agreed, vouch = self._compare(evidence, trial) and agreed, evidence.vouch
            del evidence
        if agreed and vouch:
            vouch()
        for key, sizes in self._pending.items():
            _tried.put(key, sizes)

    def _trials(self, untried: Sequence[Untried]) -> list[_Trial]:
        """PyTorch's side of all of them comes first, before JAX takes memory that it keeps."""
        fits = True
        try:
            at_hand = self._trial(untried, {})
            if at_hand and not np.isfinite(rounding.norms(at_hand.reference.sums.totals())).all():
                # At a norm's zero PyTorch gives NaN. Just beside it, a smooth loss shows its value.
                size = rounding.tolerance(self._space.dtype, is_rounded=False) / 10
                beside = self._trial(untried, self._nudged(size))
                at_hand = beside and at_hand._replace(reference=beside.reference)
        except NoSecondDerivative:
            return []
        except torch.OutOfMemoryError:
            at_hand, fits = None, False
        if not fits:  # Outside the handler, the error no longer holds the run's memory.
            return self._smaller_trials(untried)
        try:
            filled = self._trial(untried, weights) if (weights := self._filled()) else None
        except Untranslatable:
            raise
        except Exception:  # noqa: BLE001 (a loss may refuse made-up weights in any way)
            filled = None
        return [trial for trial in (at_hand, filled) if trial]

    def _smaller_trials(self, untried: Sequence[Untried]) -> list[_Trial]:
        """The last layers need a part of the graph, and in a deep model are like all the others."""
        count, trials = len(self._chosen), []
        if self._first < (first := count - math.ceil(count * _LAST_SHARE)):
            self._first = first
            if not (trials := self._trials(untried)):
                return []
        compared = f"a product in its last {count - first} of {count} tensors of parameters"
        warnings.warn(
            "PyTorch's double backward does not fit in memory, so only the translation's loss and "
            f"gradient are compared with PyTorch's, and {compared if trials else 'no product'}.",
            RuntimeWarning,
            stacklevel=caller_level(),
        )
        return trials

    def _trial(self, untried: Sequence[Untried], weights: Weights) -> _Trial | None:
        """None if no batch takes its own path at these weights."""

        def read(run: Run) -> list[Tensor]:
            found = Derivatives(run, with_products=True, first=self._first)
            product = found.multiply_once(vectors.direction(self._space, self._chosen, self._first))
            return [found.value, *vectors.masked(self._space, product, self._first)]

        batches, found = list[Weighted](), dict[int, Recorded]()
        reference = Reference(self._loss, lambda: batches, weights, read, self._is_mean)
        for place, batch, program in untried:
            run = self._loss.record(batch, weights)
            if (recorded := self._binder.read(run, batch)).program == program:
                hooks.add_watched(reference, run, 1.0)
                batches.append(Weighted(batch, 1.0))
                found[place] = recorded
            del run
        reference.measure_ahead()
        return _Trial(weights, found, reference) if found else None

    def _compare(self, evidence: Evidence, trial: _Trial) -> bool:
        """Whether the first of the products is shown to be right. It raises if none agrees."""
        space, reference, peers = self._space, trial.reference, self._loss.peers
        least, fault = rounding.tolerance(space.dtype, evidence.is_rounded), None
        products = list(evidence.products)
        reference.measure_meanwhile(evidence.is_rounded)
        for number, (eps, multiply) in enumerate(products):
            found = self._sketches(multiply)
            leaves = Comparison(found, reference.sums.totals(), max(least, _PRODUCT_ERRORS * eps))
            fault = reference.fault_in(leaves, None, evidence.is_rounded, peers)
            if fault is not None:
                continue
            if number or not reference.is_narrow:
                return number == 0
            # PyTorch's 16 bits can be off by more than a faulty kernel is, and true products not.
            if len(products) == 1:
                return False
            own = Comparison(found, self._sketches(products[-1][1]), _OWN_ERRORS * eps)
            return all(peers.gather("a comparison", own.first_fault() is None))
        if fault is not None:
            place = repr(space.segments[self._first + fault].path or "params")
            raise Untranslatable(f"its translation has another second derivative in {place}")
        return False

    def _sketches(self, multiply: Callable[[Vector], Vector]) -> list[Tensor]:
        """Of the product with the trials' direction, for each leaf that is compared."""
        space, chosen, first = self._space, self._chosen, self._first
        zeros = map(torch.zeros_like, chosen[:first])
        v = itertools.chain(zeros, vectors.direction(space, chosen, first))
        placed = self._loss.peers.placed
        product = multiply(placed(vectors.to_vector(space, v), "PyTorch's random draws"))
        leaves = vectors.to_leaves(space, product, chosen, copy=False)[first:]
        return [rounding.sketch(x).clone() for x in leaves]  # A view would hold the product.

    def _filled(self) -> Weights:
        def is_filled(x: Tensor) -> Tensor:
            value = self._loss.weight_of(x)
            return (value == 0) | (value.abs().max() < _FAINT * _usual_size(x))

        def filled(x: Tensor) -> Tensor:
            value = self._loss.weight_of(x)
            return torch.where(is_filled(x), self._noise(x).to(value), value)

        return Computed((x for x in self._seeds if is_filled(x).any()), filled)

    def _nudged(self, size: float) -> Weights:
        weight_of = self._loss.weight_of
        return Computed(self._seeds, lambda x: (weight_of(x) + size * self._noise(x)).to(x))

    def _noise(self, x: Tensor) -> Tensor:
        """It has the size at which such a parameter usually starts."""
        return vectors.noise_like([x], self._seeds[x])[0] * _usual_size(x)


def _usual_size(x: Tensor) -> float:
    return 0.3 * (len(x) / x.numel()) ** 0.5 if x.ndim else 0.3


def _sizes(tensors: Sequence[Tensor]) -> np.ndarray:
    """Of floating-point tensors and masks. Other integers are indices, whose size says nothing."""
    numbers = (x if x.is_floating_point() else x.any().float() for x in tensors)
    return rounding.norms(numbers)
