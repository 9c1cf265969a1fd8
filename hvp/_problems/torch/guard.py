"""Building on a translation only where it gives PyTorch's own results on the values at hand.

Every batch runs in PyTorch once. Its loss, and the gradient over all batches, are compared with
those of what was built. A program that is new also has its products tried.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic

import jax
import numpy as np

from hvp._compiler.options import Curvature, Options
from hvp._problems.batches.problem import Data, no_batches_error
from hvp._problems.direct import OneCall
from hvp._problems.protocol import Evidence, Result
from hvp._problems.torch import hooks, rounding, vectors
from hvp._problems.torch.binding import Binder, Bound, Recorded, signature_of
from hvp._problems.torch.containers import tensors_of
from hvp._problems.torch.double_backward import value_and_gradient
from hvp._problems.torch.loss import Loss, Passes, Weighted
from hvp._problems.torch.padding import Padded, Padding
from hvp._problems.torch.recording import Recording
from hvp._problems.torch.rounding import Comparison, Reference
from hvp._problems.torch.translation import Untranslatable
from hvp._problems.torch.trials import Trials, Untried
from hvp._runtime.caches import Recent
from hvp._runtime.tensors import to_tensor
from hvp._runtime.types import PyTree

Build = Callable[[Binder, PyTree, Iterable[Bound]], Result]
"""Takes the parameters and the bound batches, which are a list unless they are streamed."""

_MOST_PROGRAMS = 16  # Each takes seconds to compile, which faster products do not earn back.

_noises: Recent[tuple[np.ndarray, np.ndarray]] = Recent(64)  # each with the sizes that had it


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
        self._trials = Trials(loss, self._binder, is_mean)
        self._reference = Reference(loss, passes, {}, value_and_gradient, is_mean)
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
            untried += [Untried(place, padded.batch, recorded.program)] * is_due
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
        self._try([Untried(0, batch, recorded.program)] * is_due, [finished])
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
        seen = list[Recording]()
        if self._is_first_pass:
            # The first run must be recorded, to put back what the loss overwrites.
            run = self._loss.run if self._programs else self._loss.record
            own = run(weighted.batch)
            hooks.add_watched(self._reference, own, weighted.weight)
            seen = [x for x in own.watchers if isinstance(x, Recording)]
            del own
        padded = self._padding.pad(weighted.batch, seen)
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
                hooks.add_watched(self._reference, run, given.weight)
        peers = self._loss.peers
        peers.require_same("what the loss computes", recorded.program)
        is_due = self._tries_products and self._trials.is_due(recorded, run.has_hooks)
        return recorded, any(peers.gather("whether to try products", is_due))

    def _warn_of_programs(self) -> None:
        if self._data is not None:
            other_way = "" if self._data.must_compile else " Or pass method='pytorch'."
            self._data.batches.warn_of_programs(len(self._programs), other_way)

    def _try(self, untried: list[Untried], bounds: list[Bound]) -> None:
        def evidence_of(params: PyTree, chosen: list[Bound]) -> Evidence:
            given = _Loader(chosen.__iter__) if self._is_streamed else chosen
            built = self._build(self._binder, params, given)
            found = built.products() if isinstance(built, OneCall) else built.evidence()
            return found._replace(gradient=())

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


class _Loader:
    def __init__(self, start: Callable[[], Iterator[Bound]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Bound]:
        return self._start()
