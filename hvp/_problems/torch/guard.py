"""Building on a translation only where it gives PyTorch's own results on the values at hand.

Every batch runs in PyTorch once. Its loss, and the gradient over all batches, are compared with
those of what was built. A program that is new also has its products tried.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple

import jax
import numpy as np
import torch

from hvp._compiler.options import Curvature, Options
from hvp._problems.batches.problem import Data, no_batches_error
from hvp._problems.protocol import Evidence, NoSecondDerivative, Result
from hvp._problems.torch import rounding, vectors
from hvp._problems.torch.binding import Binder, Bound, Recorded, signature_of
from hvp._problems.torch.containers import Tensor, tensors_of
from hvp._problems.torch.double_backward import Derivatives
from hvp._problems.torch.loss import Computed, Loss, Passes, Run, Weighted, Weights
from hvp._problems.torch.padding import Padded, Padding
from hvp._problems.torch.rounding import Comparison, Reference
from hvp._problems.torch.translation import Untranslatable
from hvp._runtime.caches import Recent
from hvp._runtime.frames import caller_level
from hvp._runtime.tensors import to_tensor
from hvp._runtime.types import PyTree

Build = Callable[[Binder, PyTree, Iterable[Bound]], Result]
"""Takes the parameters and the bound batches, which are a list unless they are streamed."""

_MOST_PROGRAMS = 16  # Each takes seconds to compile, which faster products do not earn back.
_GROWTH = 30
_FAINT = 1e-2  # A parameter is as good as zero at this share of its usual size.
_LAST_SHARE = 1 / 8  # of the parameters, in which products are compared if memory is short
_PRODUCT_ERRORS = 5  # A leaf may be off by so many times the error of the whole product.

_noises: Recent[tuple[np.ndarray, np.ndarray]] = Recent(64)  # each with the sizes that had it
_tried: Recent[np.ndarray] = Recent(256)  # for each program, the largest its inputs have been


class _Untried(NamedTuple):
    place: int  # among the bound batches
    batch: Sequence[Any]
    program: Hashable


class Guard(Generic[Result]):
    """It raises `Untranslatable` if the translation is missing, or gives other results."""

    def __init__(
        self,
        loss: Loss,
        passes: Passes,
        build: Build[Result],
        options: Options,
        data: Data | None,
        padding: Padding,
    ) -> None:
        self._data, self._padding = data, padding
        self._loss, self._passes, self._build, self._binder = loss, passes, build, Binder(loss)
        is_mean = data is not None and data.is_mean
        self._is_streamed = data is not None and data.batches.is_loader
        self._most_programs = math.inf if data and data.must_compile else _MOST_PROGRAMS
        is_jacobian = options.curvature is Curvature.JACOBIAN
        self._tries_products = options.method == "autodiff" and not is_jacobian
        self._trials = _Trials(loss, self._binder, is_mean)
        self._reference = Reference(loss, passes, {}, _value_and_gradient, is_mean)
        self._programs: set[Hashable] = set()
        self._general: dict[Hashable, tuple[Bound, Recorded] | None] = {}  # by signature
        self._is_first_pass = True

    def result(self) -> Result:
        with self._loss.peers.in_step():
            return self._result()

    def _result(self) -> Result:
        if self._is_streamed:
            return self._checked(_Loader(self._one_pass))
        read, untried = [], []
        for place, weighted in enumerate(self._passes()):
            padded = self._padded(weighted)
            recorded, is_due = self._read(padded.batch, weighted)
            read.append((padded, recorded, weighted.weight))
            untried += [_Untried(place, padded.batch, recorded.program)] * is_due
        if not read:
            raise no_batches_error()
        self._padding.end_pass()
        self._binder.translations(read[0][1])  # Without a translation, shapes cost nothing.
        self._warn_of_programs()
        bounds = [padded.finish(self._binder.bind(x, weight), x) for padded, x, weight in read]
        if untried:
            self._reference.measure_ahead()
        # This comes first, so that two linearizations never need memory at once.
        try:
            self._try(untried, bounds)
        except Untranslatable as error:
            reason = str(error)
        else:
            return self._checked(bounds)
        self._checked(bounds)  # which names a plainer cause, if there is one
        raise Untranslatable(reason)

    def _one_pass(self) -> Iterator[Bound]:
        is_first = self._is_first_pass
        try:
            yield from map(self._bind_streamed, self._passes())
        except Untranslatable as reason:
            if is_first:
                raise
            raise ValueError(
                f"batches changed between passes: one now has no translation, because {reason}. "
                "Pass list(batches), or method='pytorch'."
            ) from None
        finally:
            self._padding.end_pass()
        self._is_first_pass = False

    def _bind_streamed(self, weighted: Weighted) -> Bound:
        """After the first pass, PyTorch runs only the batches whose values may change the path."""
        padded = self._padded(weighted)
        batch, signature = padded.batch, signature_of(padded.batch)
        if not self._is_first_pass and (known := self._general.get(signature)):
            tensors = tensors_of(batch)
            bound = known[0].with_data([tensors[i] for i in known[1].data_places], weighted.weight)
            return padded.finish(bound, known[1])
        recorded, is_due = self._read(batch, weighted)
        bound = self._binder.bind(recorded, weighted.weight)
        finished = padded.finish(bound, recorded)
        self._warn_of_programs()
        self._try([_Untried(0, batch, recorded.program)] * is_due, [finished])
        if signature is not None:
            bare = replace(bound, data=[]), replace(recorded, data=[])
            known = self._general.setdefault(signature, bare)
            if not (known and recorded.serves_any_values and _is_same(known[1], recorded)):
                self._general[signature] = None
        return finished

    def _padded(self, weighted: Weighted) -> Padded:
        """What is built is compared with PyTorch on the caller's batch, never on a padded one."""
        if not self._padding.is_short(weighted.batch):
            return self._padding.pad(weighted.batch)
        if self._is_first_pass:
            # The first run must be recorded, to put back what the loss overwrites.
            run = self._loss.run if self._programs else self._loss.record
            self._reference.add(run(weighted.batch), weighted.weight)
        padded = self._padding.pad(weighted.batch)
        return padded._replace(batch=[*padded.batch])  # a new list, even if it is not padded

    def _read(self, batch: Sequence[Any], given: Weighted) -> tuple[Recorded, bool]:
        """Runs a batch in PyTorch, and says whether its products are still to be tried."""
        run = self._loss.record(batch)
        recorded = self._binder.read(run, batch)
        if self._is_first_pass:
            self._programs.add(recorded.program)
            if len(self._programs) > self._most_programs:
                raise Untranslatable(
                    f"its batches make over {self._most_programs} programs to compile, by their "
                    "shapes or by the values that it reads from them. To avoid that, pad them to a "
                    "few lengths that the loss masks, and keep counts as tensors"
                )
            if batch is given.batch:  # or else `_padded` has added it
                self._reference.add(run, given.weight)
        peers = self._loss.peers
        peers.require_same("what the loss computes", recorded.program)
        is_due = self._tries_products and self._trials.is_due(recorded, run.has_hooks)
        return recorded, any(peers.gather("whether to try products", is_due))

    def _warn_of_programs(self) -> None:
        if self._data is not None:
            other_way = "" if self._data.must_compile else " Or pass method='pytorch'."
            self._data.batches.warn_of_programs(len(self._programs), other_way)

    def _try(self, untried: list[_Untried], bounds: list[Bound]) -> None:
        def evidence_of(params: PyTree, chosen: list[Bound]) -> Evidence:
            given = _Loader(chosen.__iter__) if self._is_streamed else chosen
            return self._build(self._binder, params, given).evidence()._replace(gradient=())

        if untried:
            self._trials.run(untried, bounds, evidence_of)

    def _checked(self, bounds: Iterable[Bound]) -> Result:
        built = self._build(self._binder, self._binder.params(), bounds)
        evidence = built.evidence()  # for which a loader may only now be read
        self._loss.require_connected()
        self._compare(evidence)
        del self._reference  # which holds a gradient, while later passes hold this guard
        return built

    def _compare(self, evidence: Evidence) -> None:
        reference, parameters = self._reference, self._loss.parameters
        space, expected = parameters.space, reference.values
        rtol = rounding.tolerance(space.dtype, evidence.is_rounded)
        found = vectors.to_leaves(space, evidence.gradient, parameters.chosen, copy=False)
        leaves = Comparison(found, reference.sums.totals(), rtol)
        del found
        if self._loss.curvature is Curvature.JACOBIAN:
            values = Comparison([to_tensor(evidence.values[0], expected[0])], expected, rtol)
        else:
            own = np.array([x.item() for x in expected])
            values = Comparison.of_losses(jax.device_get(evidence.values), own, rtol)

        # Rounding that was measured on these programs need not be measured again, as long as it
        # explains no more than it did then, both in itself and relative to the results.
        key = frozenset(self._programs), space, evidence.is_rounded
        sizes = np.append(values.sizes.max(), leaves.sizes)
        recalled = None
        if reference.noise is None and (known := _noises.get(key)) is not None:
            shares = np.divide(sizes, known[1], out=np.ones_like(sizes), where=sizes < known[1])
            reference.noise = recalled = known[0] * shares
        fault = reference.fault_in(leaves, values, evidence.is_rounded, self._loss.peers)
        if fault == -1:
            number = values.first_fault(0 if reference.noise is None else reference.noise[0])
            number = int(values.misses.argmax()) if number is None else number  # another's fault
            place = f" in batch {number}" * (len(expected) > 1)
            miss = values.misses[number]
            raise Untranslatable(f"its translation's value is off by {miss:.1e}{place}")
        if fault is not None:
            place = repr(space.segments[fault].path or "params")
            raise Untranslatable(f"its translation has another gradient in {place}")
        if reference.noise is not None and reference.noise is not recalled:
            _noises.put(key, (reference.noise, sizes))


def _is_same(a: Recorded, b: Recorded) -> bool:
    """Whether two batches' runs differ in nothing but their data."""
    return a.program == b.program and all(
        x.equal(y) for x, y in zip(a.others, b.others, strict=True)
    )


def _value_and_gradient(run: Run) -> list[Tensor]:
    found = Derivatives(run, with_products=False)
    return [found.value, *vectors.masked(run.loss.parameters.space, found.gradient)]


class _Loader:
    def __init__(self, start: Callable[[], Iterator[Bound]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Bound]:
        return self._start()


class _Trial(NamedTuple):
    weights: Weights
    recorded: dict[int, Recorded]
    reference: Reference


class _Trials:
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
        untried: Sequence[_Untried],
        bounds: Sequence[Bound],
        evidence_of: Callable[[PyTree, list[Bound]], Evidence],
    ) -> None:
        """The other batches get no weight, so that the programs are those that will be needed."""
        trials = self._trials(untried)
        kinds = self._first, [(bool(x.weights), list(x.recorded)) for x in trials]
        if any(other != kinds for other in self._loss.peers.gather("the trials", kinds)):
            raise Untranslatable("its products cannot be compared alike in all processes")
        for trial in trials:
            chosen = [replace(bound, weight=0.0) for bound in bounds]
            for place, recorded in trial.recorded.items():
                others = self._binder.bind(recorded).others
                chosen[place] = replace(bounds[place], others=others, weight=1.0)
            try:
                self._compare(evidence_of(self._binder.params(trial.weights), chosen), trial)
            except FloatingPointError:  # float16's range may not suffice at made-up weights
                if not trial.weights:
                    raise
        for key, sizes in self._pending.items():
            _tried.put(key, sizes)

    def _trials(self, untried: Sequence[_Untried]) -> list[_Trial]:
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
        except Exception:  # noqa: BLE001 (a loss may refuse made-up weights in any way)
            filled = None
        return [trial for trial in (at_hand, filled) if trial]

    def _smaller_trials(self, untried: Sequence[_Untried]) -> list[_Trial]:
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

    def _trial(self, untried: Sequence[_Untried], weights: Weights) -> _Trial | None:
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
                reference.add(run, 1.0)
                batches.append(Weighted(batch, 1.0))
                found[place] = recorded
            del run
        reference.measure_ahead()
        return _Trial(weights, found, reference) if found else None

    def _compare(self, evidence: Evidence, trial: _Trial) -> None:
        space, expected = self._space, trial.reference.sums.totals()
        chosen, first, peers = self._chosen, self._first, self._loss.peers
        least, fault = rounding.tolerance(space.dtype, evidence.is_rounded), None
        for eps, multiply in evidence.products:
            zeros = map(torch.zeros_like, chosen[:first])
            v = itertools.chain(zeros, vectors.direction(space, chosen, first))
            product = multiply(peers.placed(vectors.to_vector(space, v), "PyTorch's random draws"))
            found = vectors.to_leaves(space, product, chosen, copy=False)[first:]
            leaves = Comparison(found, expected, max(least, _PRODUCT_ERRORS * eps))
            del found, product
            fault = trial.reference.fault_in(leaves, None, evidence.is_rounded, peers)
            if fault is None:
                return
        if fault is not None:
            place = repr(space.segments[first + fault].path or "params")
            raise Untranslatable(f"its translation has another second derivative in {place}")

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
