"""Padding batches of many lengths to a few shapes, since each shape has to be compiled.

The values to pad with are guesses. So PyTorch runs each batch with and without its padding, and the
batch is padded only if the results agree. It does so at weights that are moved at random, because
at the present ones a difference may hide, as it does behind a layer that starts at zero.

On a GPU an index out of range ends the process. So a batch is padded only to the lengths of another
batch, and only with 0, with values that it holds, or with the label that a cross-entropy ignores.

A batch keeps its length under a loss that averages without a mask, reads the last position, depends
on the length, has an entry for each position, or itself casts to 16 bits.
"""

import contextlib
import copy
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from hvp._compiler.frontend.call import Translated
from hvp._compiler.options import Curvature
from hvp._problems.torch import rounding, vectors
from hvp._problems.torch.binding import Bound, Recorded
from hvp._problems.torch.containers import Tensor, is_plain, leaves_of, tensors_of
from hvp._problems.torch.double_backward import Derivatives
from hvp._problems.torch.loss import Loss, Run, Weighted
from hvp._problems.torch.recording import Recording
from hvp._problems.torch.rounding import Comparison, Reference
from hvp._problems.torch.weighing import MOST_FINGERPRINTS, fingerprint, ignored_labels
from hvp._runtime.tensors import to_array
from hvp._runtime.types import PyTree

_MOST_SIZES = 3
_LEAST_SAVING = 1 / 4  # of all the entries, for which one more shape is worth compiling
_CANDIDATES = 32
_IGNORED = -100  # Hugging Face's label for padding
_MOVE = 0.1  # relative to a parameter's size

Shapes = tuple[tuple[int, ...], ...]
"""The shape of each tensor in a batch."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Filled(Bound):
    """Its `data` are padded with zeros, so that their checksums are those of the caller's batch."""

    fills: dict[int, jax.Array]  # by place in `data`; they are zero outside the padding

    def toggled(self) -> "_Filled":
        """Puts the fills into the data, or takes them out."""
        data = [x ^ self.fills[i] if i in self.fills else x for i, x in enumerate(self.data)]
        return replace(self, data=data)

    def call(self, number: int, moving: PyTree, fixed: Translated) -> list[jax.Array]:
        return Bound.call(self.toggled(), number, moving, fixed)


class Padded(NamedTuple):
    batch: Sequence[Any]
    fills: dict[int, Tensor]  # by place among the batch's tensors

    def finish(self, bound: Bound, recorded: Recorded) -> Bound:
        """For what was bound from a run of this batch."""
        places = enumerate(recorded.data_places)
        fills = {i: to_array(self.fills[place]) for i, place in places if place in self.fills}
        return _Filled(**vars(bound), fills=fills).toggled() if fills else bound


@dataclass
class _Edges:
    """What the rows of one integer tensor begin and end with, over all batches."""

    surplus: Counter[int] = field(default_factory=Counter)  # of ends over beginnings
    has_ignored: bool = False

    def add(self, x: Tensor) -> None:
        self.surplus.update(x[..., -1].flatten().tolist())
        self.surplus.subtract(x[..., 0].flatten().tolist())
        self.has_ignored |= x.min().item() == _IGNORED


class Padding:
    def __init__(self, loss: Loss, batches: Iterable[PyTree] = ()) -> None:
        """It reads the batches for their shapes. Without any, it leaves every batch as it is."""
        self._loss, self._judge = loss, _Judge(loss)
        self._edges: dict[int, _Edges] = defaultdict(_Edges)
        counts: Counter[Shapes] = Counter()
        for tensors in map(tensors_of, batches):
            if all(is_plain(x) and x.numel() for x in tensors):
                counts[_shapes(tensors)] += 1
                for place in _integer_places(tensors):
                    self._edges[place].add(tensors[place])
        self._sizes = _sizes_for(counts)
        self._guesses: list[dict[int, int]] = []
        self._accepted: dict[Hashable, dict[int, int]] = {}  # for a loader's later passes
        self.count = 0  # of the times that a batch was padded

    def is_short(self, batch: Sequence[Any]) -> bool:
        """Whether `pad` will try to lengthen it."""
        if not self._sizes or not all(map(is_plain, tensors := tensors_of(batch))):
            return False
        if (target := _target(shapes := _shapes(tensors), self._sizes)) is None:
            self._sizes.append(shapes)
        return target not in (None, shapes)

    def pad(self, batch: Sequence[Any], seen: Sequence[Recording] = ()) -> Padded:
        """`seen` are the recordings of a run of this batch, if there was one."""
        if not self._sizes:
            return Padded(batch, {})
        shapes = _shapes(tensors := tensors_of(batch))
        if self.is_short(batch) and (target := _target(shapes, self._sizes)):
            key: Hashable = (own := fingerprint(batch)) and (own, target)
            if (values := self._accepted.get(key)) is None:
                found = self._loss.peers.gather("padding", self._harmless(batch, target, seen))
                values = found[0] if all(x == found[0] for x in found) else None
            if values is not None:
                if key and len(self._accepted) < MOST_FINGERPRINTS:
                    self._accepted[key] = values
                self.count += 1
                return _padded(batch, target, values)
            self._sizes.append(shapes)  # It is compiled now, so other batches may as well have it.
        return Padded(batch, {i: torch.zeros_like(tensors[i]) for i in _integer_places(tensors)})

    def end_pass(self) -> None:
        self._judge.release()

    def _harmless(
        self, batch: Sequence[Any], target: Shapes, seen: Sequence[Recording]
    ) -> dict[int, int] | None:
        """The values to pad with."""
        # A loss may refuse made-up weights, or made-up data, in any way.
        with contextlib.suppress(Exception):
            # A recording takes several times as long as a run.
            is_known = bool(self._guesses and seen) and not any(x.is_narrow for x in seen)
            run = self._judge.moved.run(batch) if is_known else self._judge.moved.record(batch)
            if run.is_narrow:
                return None  # Rounding to 16 bits could hide a difference.
            self._guesses = self._guesses or self._guess(run, batch)
            reference = self._judge.reference(run, batch, seen if is_known else run.watchers)
            del run
            for values in self._guesses:
                with contextlib.suppress(Exception):
                    if self._judge.agrees(_padded(batch, target, values).batch, reference):
                        self._guesses.sort(key=lambda other: other is not values)
                        return values
        return None

    def _guess(self, run: Run, batch: Sequence[Any]) -> list[dict[int, int]]:
        """Zeros are tried first, and then what the caller seems to have padded with."""
        labels = {place: _IGNORED for place, x in self._edges.items() if x.has_ignored}
        labels |= ignored_labels(run, batch)
        ends = {place: x.surplus.most_common(1)[0] for place, x in self._edges.items()}
        own = {place: value for place, (value, count) in ends.items() if value and count} | labels
        return [labels] if own == labels else [labels, own]


class _Judge:
    """It compares PyTorch's runs of two batches, at moved weights and in at least float32."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._moved: Loss | None = None
        self._rtol = rounding.tolerance(loss.parameters.space.dtype, is_rounded=False)
        self._noise: np.ndarray | None = None  # relative to the size of all results
        self._needs_product = True  # for the batch at hand

    def release(self) -> None:
        self._moved = None

    @property
    def moved(self) -> Loss:
        self._moved = self._moved or self._at_moved_weights()
        return self._moved

    def reference(self, run: Run, batch: Sequence[Any], seen: Sequence[Recording]) -> Reference:
        # The gradient all around a point settles the Hessian there, unless it is stopped somewhere:
        # a divergence from the model's own detached outputs has curvature, and never a gradient.
        is_stopped = any(x.stops_gradient for x in seen)
        self._needs_product = is_stopped or run.loss.curvature is not Curvature.HESSIAN
        passes = [Weighted(batch, 1.0)]
        found = Reference(self.moved, lambda: passes, {}, self._results, is_mean=False)
        found.add(run, 1.0)
        return found

    def agrees(self, batch: Sequence[Any], reference: Reference) -> bool:
        losses, *found = self._results(self.moved.run(batch))
        own, expected = (x.flatten().numpy(force=True) for x in (losses, *reference.values))
        if own.shape != expected.shape or not np.isfinite(expected).all():
            return False
        if Comparison.of_losses(own, expected, self._rtol).first_fault() is not None:
            return False
        if not math.isfinite(size := math.hypot(*rounding.norms(reference.sums.totals()))):
            return False
        # Another length rounds differently, which may flip a ReLU and so move the gradient.
        if reference.noise is None and self._noise is not None:
            reference.noise = self._noise * size
        leaves = Comparison(found, reference.sums.totals(), self._rtol)
        if reference.fault_in(leaves, None, is_rounded=False) is not None:
            return False
        if reference.noise is not None and size:
            self._noise = reference.noise / size
        return True

    def _at_moved_weights(self) -> Loss:
        loss = self._loss.with_stand_ins()
        held = loss.snapshot.tensors
        for seed, x in enumerate(x for x in loss.parameters.chosen if x.numel()):
            value = held[x].data
            usual = 0.3 * math.prod(x.shape[1:]) ** -0.5
            size = _MOVE * value.square().mean().sqrt().clamp(min=usual)
            moved = value + size * vectors.noise_like([x], seed + 1)[0]
            held[x] = held[x]._replace(data=moved.to(value))
        return loss

    def _results(self, run: Run) -> list[Tensor]:
        found, chosen = Derivatives(run, self._needs_product), run.loss.parameters.chosen
        product = found.multiply(vectors.noise_like(chosen, seed=0)) if self._needs_product else []
        return [run.result.detach(), *found.gradient, *product]


def may_be_padded(batch: PyTree) -> bool:
    """Whether it has something like tokens or a mask."""
    tensors = (x for x in tensors_of(batch) if x.ndim in (2, 3) and is_plain(x))
    return any(not x.is_floating_point() or x.equal(x.round()) for x in tensors)


def _padded(batch: Sequence[Any], target: Shapes, values: dict[int, int]) -> Padded:
    tensors, fills = tensors_of(batch), dict[int, Tensor]()
    new, integers = {id(leaf): leaf for leaf in leaves_of(batch)}, _integer_places(tensors)
    for place, (x, shape) in enumerate(zip(tensors, target, strict=True)):
        if new[id(x)] is x and (place in integers or x.shape != shape):
            inside = tuple(map(slice, x.shape))
            fill = x.new_full(shape, values.get(place, 0) if place in integers else 0)
            fill[inside] = 0
            new[id(x)] = whole = fill.clone()
            whole[inside] = x.detach()
            whole.requires_grad_(x.requires_grad)
            fills |= {place: fill} if place in integers else {}
    return Padded(copy.deepcopy(batch, new), fills)


def _shapes(tensors: Sequence[Tensor]) -> Shapes:
    return tuple(tuple(x.shape) for x in tensors)


def _integer_places(tensors: Sequence[Tensor]) -> list[int]:
    """Only these may be padded with something other than zero."""
    is_integer = [not (x.is_floating_point() or x.is_complex()) and is_plain(x) for x in tensors]
    return [i for i, x in enumerate(tensors) if is_integer[i] and x.ndim > 1]


def _entries(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _target(shapes: Shapes, sizes: Iterable[Shapes]) -> Shapes | None:
    """The least of the sizes that a batch fits into. It keeps its own number of rows."""
    ranks, flat = list(map(len, shapes)), sum(shapes, ())
    fitting = (
        tuple(own[:1] + other[1:] for own, other in zip(shapes, size, strict=True))
        for size in sizes
        if list(map(len, size)) == ranks and all(map(int.__le__, flat, sum(size, ())))
    )
    return min(fitting, key=_entries, default=None)


def _sizes_for(counts: Counter[Shapes]) -> list[Shapes]:
    """A few of the shapes, into which all fit. There are none if padding would spare no shape."""

    def work(sizes: list[Shapes]) -> int:
        return sum(count * _entries(_target(x, sizes) or x) for x, count in counts.items())

    sizes: list[Shapes] = []
    for shapes in (ordered := sorted(counts, key=lambda x: (_entries(x), x), reverse=True)):
        sizes += [shapes] * (_target(shapes, sizes) is None)
    while 0 < len(sizes) < _MOST_SIZES:
        best = min(([*sizes, x] for x in ordered[:: 1 + len(ordered) // _CANDIDATES]), key=work)
        if work(best) >= (1 - _LEAST_SAVING) * work(sizes):
            break
        sizes = best
    return sizes if len({_target(x, sizes) for x in counts}) < len(counts) else []
