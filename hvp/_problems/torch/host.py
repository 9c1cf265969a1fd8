"""A curvature matrix whose products PyTorch computes, on the snapshot of a loss."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch

from hvp._compiler.frontend.differentiation import Mode, central_difference
from hvp._compiler.options import Curvature, Options
from hvp._compiler.plan.report import Plan
from hvp._params.space import Vector
from hvp._problems.batches.problem import Data, no_batches_error
from hvp._problems.batches.reading import Tally
from hvp._problems.batches.sampling import Reservoir
from hvp._problems.contents import Ledger, leaf_of
from hvp._problems.torch import vectors
from hvp._problems.torch.containers import Tensor, is_plain, tensors_of
from hvp._problems.torch.double_backward import Derivatives, require_differentiable
from hvp._problems.torch.loss import Loss, Passes, Weighted, Weights
from hvp._problems.torch.transcript import Transcript
from hvp._problems.torch.vectors import Sums
from hvp._problems.torch.widest import Widest
from hvp._results.checkpoints import Contents
from hvp._runtime.devices import default_memory_limit
from hvp._runtime.noise import BFLOAT16_NOISE, rounding_noise
from hvp._runtime.tensors import to_array, to_tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TorchHost:
    def __init__(
        self, loss: Loss, passes: Passes, options: Options, note: str | None, data: Data | None
    ) -> None:
        is_mean, is_over_batches = data is not None and data.is_mean, data is not None
        self._weighting = data.weighting if data else "sum"
        self._left_out = data.batches.left_out if data else set()
        self._widest = Widest(loss, may_widen=options.widens)
        self._passes, self._is_mean = passes, is_mean
        self.space = loss.parameters.space
        self._by_differences = options.method == "finite_difference"
        self._keeps_graph = not (is_over_batches or self._by_differences)
        self._is_over_batches = is_over_batches
        self._kept: tuple[list[int], Derivatives] | None = None  # with its tensors' versions
        self._first: Tally | None = None
        self._sample = Reservoir[Weighted]()
        self._order: list[int] = []
        self._transcript: Transcript | None = None
        self._tested: set[object] = set()  # the kinds of step in autograd's graphs
        self._is_narrow, self.keeps_order, self.has_hooks = False, True, False

        if not is_over_batches:
            loss.remember(list(passes()))
        sums = Sums(is_mean)
        for found, weight in self._pass(self._first_run):
            sums.add(weight, [found.value, *found.gradient])
            del found
        self._divisor, self.total_weight = sums.divisor, sums.weight / sums.divisor
        self._loss.require_connected()
        value, *gradient = sums.totals()
        self.value, self.gradient = to_array(value), vectors.to_vector(self.space, gradient)
        self.batch_count = len(self._order) if is_over_batches else None
        self.plan = self._plan(options, note)

    @property
    def _loss(self) -> Loss:
        return self._widest.loss

    @property
    def _chosen(self) -> list[Tensor]:
        return self._loss.parameters.chosen

    def multiply(self, vector: Vector) -> Vector:
        ((found, _),) = self._pass(self._later_run)  # which notices a changed loss
        return self._difference(vector) if self._by_differences else self._product(found, vector)

    def terms(self, sample: int | None) -> Iterator[tuple[float, Callable[[Vector], Vector]]]:
        if sample is not None:
            for batch, weight in self._sample.first(sample):
                yield weight / self._divisor, functools.partial(self._product_on, batch)
            return
        for found, weight in self._pass(self._later_run):
            yield weight / self._divisor, functools.partial(self._product, found)
            del found

    def _product_on(self, batch: Sequence[Any], vector: Vector) -> Vector:
        return self._product(self._later_run(batch), vector)

    def _product(self, found: Derivatives, vector: Vector) -> Vector:
        product = found.multiply(vectors.to_leaves(self.space, vector, self._chosen))
        if self._loss.curvature is Curvature.JACOBIAN:
            return (to_array(product[0]).astype(self.space.dtype),)
        return vectors.to_vector(self.space, product)

    def pull_back(self, flat: jax.Array) -> Vector:
        ((found, _),) = self._pass(self._later_run)
        return vectors.to_vector(self.space, found.pull_back([to_tensor(flat, self._chosen[0])]))

    def contents(self) -> Contents:
        ledger = Ledger(self._weighting)
        if self._transcript is not None:
            ledger.add(ledger.with_terms(self._transcript.read))
        for batch, weight in self._passes() if self._is_over_batches else ():
            tensors = tensors_of(batch)
            reading = ledger.with_terms(Transcript(self._loss.record(batch), tensors).read)
            ledger.add(reading, [leaf_of(tensors[place]) for place in reading.batch], weight)
        return ledger.contents()

    def _pass(
        self, differentiate: Callable[[Sequence[Any]], Derivatives]
    ) -> Iterator[tuple[Derivatives, float]]:
        """It raises if the data or the loss are not those of the first pass."""
        if self._kept is not None and self._kept[0] == self._versions():
            yield self._kept[1], 1.0
            return
        self._kept, kept, weights, values, order = None, None, list[float](), [], []
        for batch, weight in self._passes():
            found = differentiate(batch)
            if self._first is None and self._is_over_batches:
                self._sample.offer(len(weights), Weighted(batch, weight))
            yield found, weight
            weights.append(weight)
            values.append(found.value.sum().item())
            # A single batch is in the snapshot, and cannot change.
            order.append(_checksum(tensors_of(batch)) if self._is_over_batches else 0)
            kept = found if self._keeps_graph else None
            del found
        tally = Tally.of(weights, values, order)
        if self._first is None and not tally.weight:
            raise no_batches_error()
        self._first = self._first or tally
        noise = BFLOAT16_NOISE if self._is_narrow else 0
        self._first.require_same(tally, noise, self._is_mean, not self._left_out)
        self.keeps_order &= order == (self._order or order)
        self._order, self._kept = order, None if kept is None else (self._versions(), kept)

    def _versions(self) -> list[int]:
        """Autograd refuses a graph once a tensor in it is written to, even with the old values."""
        return [x._version for x in self._loss.snapshot.tensors if not x.is_inference()]

    def _first_run(self, batch: Sequence[Any]) -> Derivatives:
        return self._widest.use(batch, functools.partial(self._examine, batch))

    def _examine(self, batch: Sequence[Any], loss: Loss) -> Derivatives:
        """It also finds out, before any solver runs, whether PyTorch's products can be trusted."""
        run = loss.record(batch)
        self._is_narrow |= run.is_narrow
        self.has_hooks |= run.has_hooks
        has_more = not self._tested and loss.remember(run.closed_over)
        if not self._is_over_batches:  # Its graph is kept, whatever the loss may read later.
            self._transcript = Transcript(run)
        if has_more and self._keeps_graph:
            del run  # whose graph reads those tensors themselves
            run = loss.run(batch)
        if self._by_differences:
            return Derivatives(run, with_products=False)
        rules = run.own_rules - self._tested
        kinds = set(map(type, run.steps)) | rules
        if rules:
            require_differentiable(loss, batch, rules)
        is_new = not kinds <= self._tested
        found = Derivatives(run, with_products=is_new or self._keeps_graph)
        if is_new:
            found.multiply(list(map(torch.zeros_like, found.gradient)))
        self._tested |= kinds
        return found

    def _later_run(self, batch: Sequence[Any], weights: Weights | None = None) -> Derivatives:
        with_products = not self._by_differences
        return self._widest.use(batch, lambda x: Derivatives(x.run(batch, weights), with_products))

    def _difference(self, v: Vector) -> Vector:
        start = list(map(self._loss.weight_of, self._chosen))
        ((batch, _),) = self._passes()
        fixed = [a - b for a, b in zip(start, vectors.masked(self.space, start), strict=True)]

        def gradient(point: list[jax.Array]) -> list[jax.Array]:
            leaves = vectors.to_leaves(self.space, tuple(point), self._chosen)
            moved = [(a + b).to(a) for a, b in zip(fixed, leaves, strict=True)]
            found = self._later_run(batch, dict(zip(self._chosen, moved, strict=True)))
            return list(vectors.to_vector(self.space, found.gradient))

        point = list(vectors.to_vector(self.space, start))
        # The search for a step then runs as Python, and can call PyTorch.
        with jax.disable_jit():
            return tuple(central_difference(gradient, point, list(self.gradient), list(v)))

    def _plan(self, options: Options, note: str | None) -> Plan:
        if self._by_differences and self._is_narrow:
            raise ValueError(
                "Finite differences of PyTorch's gradient need float32, but this loss runs in 16 "
                "bits. Call model.float(), and take its casts to 16 bits out."
            )
        limit = options.memory_limit or default_memory_limit(self.value.device)[0]
        return Plan(
            device="cpu" if self._chosen[0].is_cpu else "gpu",
            mode=f"{Mode.DIFFERENCES.value} in PyTorch"
            if self._by_differences
            else "PyTorch's double backward",
            precision=None,
            arithmetic="16 bits" if self._is_narrow else str(self.space.dtype),
            eps=BFLOAT16_NOISE if self._is_narrow else rounding_noise(self.space.dtype),
            rewrites=(),
            memory="keep" if self._keeps_graph else "recompute",
            residual_bytes=0,
            peak_bytes=0,
            spare_bytes=limit // 2,  # The rest is for PyTorch.
            memory_limit=limit,
            block_size=1,
            overlaps_kernels=False,
            notes=(note,) if note else (),
        )


def _checksum(tensors: Sequence[Tensor]) -> int:
    """A sum of the entries' bits, and so the same in any order of the examples."""
    plain = (x.detach().contiguous() for x in tensors if is_plain(x) and not x.is_complex())
    return sum(int(x.view(_INTEGERS[x.element_size()]).sum()) for x in plain)
