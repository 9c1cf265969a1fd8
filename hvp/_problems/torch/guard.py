"""Building on a translation only where it gives PyTorch's own results on the values at hand.

Every batch runs in PyTorch once. Its loss, and the gradient over all batches, are compared with
those of what was built. A program that is new also has its products tried.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Generic

import jax
import numpy as np

from hvp._compiler.options import Curvature
from hvp._problems.batches.problem import no_batches_error
from hvp._problems.protocol import Evidence, Result
from hvp._problems.torch import rounding, vectors
from hvp._problems.torch.binding import Binder, Bound, Recorded, signature_of, with_data
from hvp._problems.torch.containers import Tensor, tensors_of
from hvp._problems.torch.double_backward import Derivatives
from hvp._problems.torch.loss import Loss, Run
from hvp._problems.torch.reference import Reference
from hvp._problems.torch.rounding import Comparison
from hvp._problems.torch.sums import Passes, Weighted
from hvp._problems.torch.translation import Untranslatable
from hvp._problems.torch.trials import Trials, Untried
from hvp._runtime.caches import Recent
from hvp._runtime.tensors import to_tensor
from hvp._runtime.types import PyTree

_noises: Recent[tuple[np.ndarray, np.ndarray]] = Recent(64)  # each with the sizes that had it


class Guard(Generic[Result]):
    """It raises `Untranslatable` if the translation is missing, or gives other results."""

    def __init__(
        self,
        loss: Loss,
        passes: Passes,
        build: Callable[[Binder, PyTree, Iterable[Bound]], Result],
        *,
        is_mean: bool,
        tries_products: bool,
        most_programs: float,
    ) -> None:
        """`build` takes the parameters and the bound batches, which are a list unless streamed."""
        self._loss, self._passes, self._build = loss, passes, build
        self._binder, self._most_programs = Binder(loss), most_programs
        self._trials = Trials(loss, self._binder, is_mean) if tries_products else None
        self._reference = Reference(loss, passes, {}, value_and_gradient, is_mean)
        self._programs: set[Hashable] = set()
        self._general: dict[Hashable, tuple[Bound, Recorded] | None] = {}  # by signature
        self._is_first_pass = True

    def listed(self) -> Result:
        read, untried = [], []
        for place, weighted in enumerate(self._passes()):
            recorded, is_due = self._read(weighted)
            read.append((recorded, weighted.weight))
            untried += [Untried(place, weighted.batch, recorded.program)] * is_due
        if not read:
            raise no_batches_error()
        bounds = [self._binder.bind(*pair) for pair in read]
        # This comes first, so that two linearizations never need memory at once.
        try:
            self._try(untried, bounds, list)
        except Untranslatable as error:
            reason = str(error)
        else:
            return self._checked(bounds)
        self._checked(bounds)  # which names a plainer cause, if there is one
        raise Untranslatable(reason)

    def streamed(self) -> Result:
        return self._checked(_Loader(self._one_pass))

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
        self._is_first_pass = False

    def _bind_streamed(self, weighted: Weighted) -> Bound:
        """After the first pass, PyTorch runs only the batches whose values may change the path."""
        batch, signature = weighted.batch, signature_of(weighted.batch)
        if not self._is_first_pass and (known := self._general.get(signature)):
            tensors = tensors_of(batch)
            return with_data(known[0], [tensors[i] for i in known[1].data_places], weighted.weight)
        recorded, is_due = self._read(weighted)
        bound = self._binder.bind(recorded, weighted.weight)
        self._try([Untried(0, batch, recorded.program)] * is_due, [bound], _Loader.of)
        if signature is not None:
            bare = replace(bound, data=[]), replace(recorded, data=[])
            known = self._general.setdefault(signature, bare)
            if not (known and recorded.serves_any_values and _is_same(known[1], recorded)):
                self._general[signature] = None
        return bound

    def _read(self, weighted: Weighted) -> tuple[Recorded, bool]:
        """Runs a batch in PyTorch, and says whether its products are still to be tried."""
        run = self._loss.record(weighted.batch)
        recorded = self._binder.read(run, weighted.batch)
        if self._is_first_pass:
            self._programs.add(recorded.program)
            if len(self._programs) > self._most_programs:
                raise Untranslatable(
                    f"its batches make over {self._most_programs} programs to compile, by their "
                    "shapes or by the values that it reads from them"
                )
            self._reference.add(run, weighted.weight)
        return recorded, self._trials is not None and self._trials.is_due(recorded, run.has_hooks)

    def _try(
        self,
        untried: list[Untried],
        bounds: list[Bound],
        kind: Callable[[list[Bound]], Iterable[Bound]],
    ) -> None:
        def evidence_of(params: PyTree, chosen: list[Bound]) -> Evidence:
            return self._build(self._binder, params, kind(chosen)).evidence()

        if self._trials is not None and untried:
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
        found = vectors.to_leaves(space, evidence.gradient, parameters.chosen)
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
        if (known := _noises.get(key)) is not None:
            shares = np.divide(sizes, known[1], out=np.ones_like(sizes), where=sizes < known[1])
            reference.noise = known[0] * shares
        recalled, fault = reference.noise, reference.fault_in(leaves, values, evidence.is_rounded)
        if fault == -1:
            number = values.first_fault(0 if reference.noise is None else reference.noise[0])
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


def value_and_gradient(run: Run) -> list[Tensor]:
    found = Derivatives(run, with_products=False)
    return [found.value, *vectors.masked(run.loss.parameters.space, found.gradient)]


class _Loader:
    def __init__(self, start: Callable[[], Iterator[Bound]]) -> None:
        self._start = start

    @classmethod
    def of(cls, bounds: list[Bound]) -> "_Loader":
        return cls(bounds.__iter__)

    def __iter__(self) -> Iterator[Bound]:
        return self._start()
