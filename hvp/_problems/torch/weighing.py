"""PyTorch's batches with their weights, for which a recording shows what the loss divides by."""

import hashlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from hvp._params.trees import is_array
from hvp._problems.batches.problem import MOST_SIGNATURES, Data
from hvp._problems.batches.reading import checked_weight
from hvp._problems.batches.terms import Kind, Step, mean_of, nodes_of, terms_of
from hvp._problems.batches.weighing import Reading, Weigher
from hvp._problems.torch.binding import input_value, signature_of
from hvp._problems.torch.containers import Tensor, is_plain, leaves_and_containers, tensors_of
from hvp._problems.torch.loss import Loss, Run, Weighted
from hvp._problems.torch.recording import Operation, Recording, Slot, replaced, replayed
from hvp._runtime.types import PyTree

_NAMES: dict[Kind, str] = {
    "same": "_to_copy _unsafe_view alias clone detach expand nan_to_num neg permute squeeze "
    "keep_rounding stop_gradient t transpose unsqueeze view masked_fill",
    "add": "add cat lerp rsub stack sub",
    "bound": "clamp clamp_min maximum",
    "mul": "mul",
    "div": "div",
    "sum": "dot nansum sum count_nonzero",
    "mean": "mean",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_MEAN = 1  # as ATen's `reduction`
_CROSS_ENTROPIES = "nll_loss_forward", "nll_loss2d_forward"
_MOST_HASHED_BYTES = 2**24
MOST_FINGERPRINTS = 2**16  # A loader that shuffles gives new batches without end.


class WeightedBatches:
    """Calling it gives one pass. A batch of weight 0 is left out, since its loss may be NaN."""

    def __init__(self, data: Data, loss: Loss) -> None:
        self._data, self._loss = data, loss
        self._counters: dict[Hashable, _Counter] = {}  # by signature, if they serve any values
        self._listed: dict[int, float] = {}
        self._streamed: dict[bytes, float] = {}  # by fingerprint, if it took a run

    def __call__(self) -> Iterator[Weighted]:
        data = self._data
        for number, given in enumerate(data.batches.given()):
            if data.weigher is not None:
                yield from self._weighed(data.weigher, (given,), number)
            elif weight := float(checked_weight(data.weight(given), number) if data.weight else 1):
                yield Weighted((given,), weight)
            else:
                data.batches.left_out.add(number)

    def _weighed(self, weigher: Weigher, batch: tuple[PyTree], number: int) -> Iterator[Weighted]:
        weight, run = self._listed.get(number), None
        counter = self._counters.get(signature := signature_of(batch))
        if key := self._data.batches.is_loader and counter is None and fingerprint(batch):
            weight = self._streamed.get(key)
        if weight is None and (sizes := _sizes(*batch)) != {0}:
            if counter is None:
                run = self._loss.record(batch)
                counter = _Counter(run, batch, sizes)
                if signature and counter.is_general and len(self._counters) < MOST_SIGNATURES:
                    self._counters[signature] = counter
            weight = weigher.weight(counter.reading, counter.counts(batch), number)
            if not self._data.batches.is_loader:
                self._listed[number] = weight
            elif key and len(self._streamed) < MOST_FINGERPRINTS:
                self._streamed[key] = weight
        if weight:
            with self._loss.offering(batch, run):
                del run
                yield Weighted(batch, weight)
        elif weight is not None:
            self._data.batches.left_out.add(number)


def fingerprint(batch: Sequence[Any]) -> bytes | None:
    """Equal only for equal batches. None if that cannot be told, or not quickly."""
    tensors, signature = tensors_of(batch), signature_of(batch)
    if signature is None or not all(map(is_plain, tensors)):
        return None
    if sum(x.nbytes for x in tensors) > _MOST_HASHED_BYTES:
        return None
    found = hashlib.sha256(repr(signature).encode())
    for x in tensors:
        flat = torch.empty(x.numel(), dtype=x.dtype).copy_(x.detach().flatten())
        found.update(flat.view(torch.uint8).numpy().tobytes())
    return found.digest()


def ignored_labels(run: Run, batch: Sequence[Any]) -> dict[int, int]:
    """A cross-entropy's `ignore_index`, by the place of its labels, unless those index more."""
    places = {x: i for i, x in reversed(list(enumerate(tensors_of(batch))))}
    found, indices = dict[int, int](), set[int]()
    for recording in run.watchers:
        behind = {x.slot: {places[x.tensor]} for x in recording.inputs if x.tensor in places}

        def sources(operands: object, behind: dict[Slot, set[int]] = behind) -> set[int]:
            return {place for slot in _slots_in(operands) for place in behind.get(slot, ())}

        for operation in recording.operations:
            name, named = _call_of(operation)
            if name in _CROSS_ENTROPIES:
                found |= dict.fromkeys(sources(named["target"]), named["ignore_index"])
            else:
                indices |= sources([named.get(x) for x in ("index", "indices", "target")])
                behind |= dict.fromkeys(operation.results, sources(named))
    return {place: label for place, label in found.items() if place not in indices}


def _sizes(batch: PyTree) -> frozenset[int]:
    """The leading sizes. In a batch of graphs, the examples are the graphs."""
    leaves, containers = leaves_and_containers(batch)
    for part in (*containers, *leaves):
        if isinstance(getattr(type(part), "num_graphs", None), property):
            return frozenset([part.num_graphs])
    return frozenset(x.shape[0] for x in leaves if (is_array(x) or torch.is_tensor(x)) and x.shape)


class _Counter:
    """What the loss of one run divides by, and the operations that compute that."""

    def __init__(self, run: Run, batch: Sequence[Any], sizes: frozenset[int]) -> None:
        recording, own = run.watchers[-1], {x: i for i, x in enumerate(tensors_of(batch))}
        tail = _RecordedTail(recording, own, run.watchers[:-1])
        terms = mean_of(len(run.result)) if run.result.ndim else terms_of(tail, *recording.outputs)
        reads_data = any(x.reads_data for x in run.watchers)
        numbers = {x for x in leaves_and_containers(batch)[0] if isinstance(x, int | np.integer)}
        given = frozenset(numbers | recording.read_numbers)
        self.reading, self._nodes = Reading(terms, sizes, given, reads_data), nodes_of(terms)
        self._operations, needed = tail.behind(self._nodes)
        inputs = [x for x in recording.inputs if x.slot in needed]
        self._places = {x.slot: own[x.tensor] for x in inputs if x.copy is None and x.tensor in own}
        self._fixed = {
            slot: input_value(run, x, copy) for slot, x, copy in inputs if slot not in self._places
        }
        # A criterion's other tensors may be results of the forward pass, and so of this batch.
        self.is_general = not reads_data and not (self._fixed and len(run.watchers) > 1)

    @torch.no_grad()
    def counts(self, batch: Sequence[Any]) -> list[float]:
        tensors = tensors_of(batch)
        given = self._fixed | {slot: tensors[place] for slot, place in self._places.items()}
        known = replayed(self._operations, given.items())
        return [float(known[node].item()) for node in self._nodes]


class _RecordedTail:
    def __init__(
        self, recording: Recording, batch: dict[Tensor, int], earlier: list[Recording]
    ) -> None:
        self._operations, self._loss = list(recording.operations), recording.outputs
        # What a criterion gets from the forward pass is of the batch, though it is not marked so.
        self._is_criterion = bool(earlier)
        self._reads_results = any(
            x.has_made(y.tensor) for x in earlier for y in recording.closed_over
        )
        self._producers = {slot: x for x in self._operations for slot in x.results}
        self._given = {x.slot for x in recording.inputs if x.tensor in batch}
        self._constants = {
            slot: copy
            for slot, x, copy in recording.inputs
            if copy is not None and not slot.shape and not slot.origin
        }
        self._steps: dict[Slot, Step] = {}  # of the parts of fused losses

    def moves(self, node: object) -> bool:
        return isinstance(node, Slot) and node.moves

    def is_of_batch(self, node: object) -> bool:
        return isinstance(node, Slot) and (
            node.is_of_data or self._reads_results or (self._is_criterion and node.moves)
        )

    def has_axes(self, node: object) -> bool:
        return isinstance(node, Slot) and bool(node.shape)

    def scalars(self) -> Iterator[Slot]:
        return (x for step in self.behind(self._loss)[0] for x in step.results if not x.shape)

    def number(self, node: Any) -> float | None:
        found = self._constants[node].item() if node in self._constants else node
        return float(found) if isinstance(found, int | float) else None

    def scales(self) -> Iterator[float]:
        for operation in (x for x in self._operations if x[0] is not _count_of_labels):
            args, (name, named) = operation.args, _call_of(operation)
            if name in ("mean", "std", "var") or named.get("reduction") == _MEAN:
                yield args[0].shape.numel() / max(operation.results[0].shape.numel(), 1)
            elif name in ("div", "mul") or "fill_value" in named:
                yield from filter(None, map(self.number, args if name in _KINDS else args[-1:]))

    def divisor_rows(self) -> Iterator[int]:
        for function, args, *_ in self._operations:
            if function.__name__.startswith(("div", "reciprocal")):
                x = args[function.__name__.startswith("div")]
                if self.is_of_batch(x) and not self.moves(x):
                    yield x.shape[:1].numel()

    def step(self, node: Any) -> Step:
        if node in self._steps or node not in self._producers:
            return self._steps.get(node, Step("given" if node in self._given else "other"))
        args, (name, named) = self._producers[node].args, _call_of(self._producers[node])
        if name in _CROSS_ENTROPIES and named["reduction"] == _MEAN:
            return self._of_classes(node, named)
        if named.get("reduction") in (_MEAN, _MEAN + 1) and not node.shape:
            reduction: Kind = "mean" if named["reduction"] == _MEAN else "sum"
            return Step(reduction, (), args[0].shape.numel(), *args[0].shape[:1])
        if name in ("select", "unbind") and not named["dim"]:
            return Step("row", args[:1])
        if name == "linalg_vector_norm" and named["ord"] == 1 and not node.moves:
            name = "sum"
        if name in ("sum", "mean") and not args[0].shape:
            name = "alias"
        if name == "reciprocal":
            return Step("div", [1.0, args[0]])
        if name in ("scalar_tensor", "full", "where"):
            return Step("choose", args[1:]) if name == "where" else Step("same", args[-1:])
        kind = "other" if named.get("rounding_mode") else _KINDS.get(name, "other")
        if name in ("cat", "stack"):
            return Step(kind, args[0])
        if kind in ("sum", "mean"):
            ratio = args[0].shape.numel() / max(node.shape.numel(), 1)
            return Step(kind, args[: 1 + (name == "dot")], ratio, *args[0].shape[:1])
        return Step(kind, args[:1] if kind == "same" else [x for x in args[:2] if x is not None])

    def _of_classes(self, node: Slot, named: dict[str, Any]) -> Step:
        """The mean of a cross-entropy, as its sum over a count that needs no logits."""
        total, count = Slot(-1), Slot(-1)
        total.origin, count.origin = node.origin, named["target"].origin
        labels = named["target"], named["weight"], named["ignore_index"]
        place = next(i for i, x in enumerate(self._operations) if x is self._producers[node])
        self._operations.insert(place, Operation(_count_of_labels, labels, {}, [count]))
        self._steps |= {
            node: Step("div", [total, count]),
            total: Step("sum"),
            count: Step("sum", labels[:1]),
        }
        return self._steps[node]

    def behind(self, nodes: Sequence[Slot]) -> tuple[list[Operation], set[Slot]]:
        """The operations that give these values, and all that they read."""
        if not nodes:
            return [], set()
        # A write through any view of a tensor reaches all the others.
        bases: dict[Slot, Slot] = {}
        for _, *operands, results in self._operations:
            for result in (x for x in results if x.storage):
                viewed = (x for x in _slots_in(operands) if x.storage == result.storage)
                if (base := next(viewed, None)) is not None:
                    bases[result] = bases.get(base, base)
        kept, needed = [], {bases.get(x, x) for x in nodes}
        for operation in reversed(self._operations):
            _, *operands, results = operation
            if any(bases.get(x, x) in needed for x in results):
                kept.append(operation)
                needed.update(bases.get(x, x) for x in _slots_in(operands))
        return kept[::-1], needed


def _call_of(operation: Operation) -> tuple[str, dict[str, Any]]:
    """Its name, and all of its arguments by their names."""
    function, args, kwargs, _ = operation
    named = {x.name: x.default_value for x in function._schema.arguments}
    named |= dict(zip(named, args, strict=False)) | kwargs
    return function.overloadpacket.__name__.rstrip("_"), named


def _slots_in(operands: object) -> list[Slot]:
    found: list[Slot] = []
    replaced(operands, Slot, found.append)
    return found


def _count_of_labels(labels: Tensor, weights: Tensor | None, ignored: int) -> Tensor:
    is_real = labels != ignored
    return is_real.sum() if weights is None else weights[labels[is_real]].double().sum()
