"""Passes over a loader, each checked to give the same data as the first."""

import collections
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.options import Batching, Options
from hvp._compiler.plan.linearization import Linearization
from hvp._problems.batches.batch import Batch
from hvp._problems.batches.feeding import send
from hvp._problems.batches.problem import MOST_SIGNATURES, BatchProblem, Prepared, no_batches_error
from hvp._problems.batches.tally import Tally
from hvp._problems.contents import Ledger, leaf_of
from hvp._results.checkpoints import Contents
from hvp._runtime.caches import jit
from hvp._runtime.devices import to_device

_IN_FLIGHT = 2  # batches; the next one is loaded and sent while the device works on these

_Total = TypeVar("_Total")


class Digest(NamedTuple):
    """What shows that a batch is the one seen before."""

    value: jax.Array
    checksum: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sent:
    """A batch on the device, with its programs."""

    inputs: list[jax.Array]
    weight: jax.Array
    scales: list[jax.Array]  # what products in float16 need beside the inputs
    linearization: Linearization = field(metadata={"static": True})
    places: tuple[int, ...] = field(metadata={"static": True})  # of the batch among the inputs

    def checksum(self) -> jax.Array:
        """A sum of hashes of entries and their places in an example, so the same in any order."""
        total = jnp.uint32(0)
        for number, position in enumerate(self.places):
            array = self.inputs[position]
            if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
                array = jax.random.key_data(array)
            if jnp.issubdtype(array.dtype, jnp.inexact):
                array = jax.lax.bitcast_convert_type(jnp.real(array).astype(np.float32), np.uint32)
            bits = array.astype(np.uint32)
            # Each axis has its own multiplier, so that padding with zeros changes nothing.
            place = jnp.uint32(2 * number + 1)
            for axis in range(1, bits.ndim):
                index = jax.lax.broadcasted_iota(np.uint32, bits.shape, axis)
                place = place * np.uint32(0x9E3779B1) + 2 * index
            mixed = (bits ^ (bits >> 16)) * place * np.uint32(0x85EBCA6B)
            total += jnp.sum(mixed ^ (mixed >> 13), dtype=np.uint32)
        return total


class Passes:
    """The loader, with the programs for the batches it has given and a record of its first pass."""

    def __init__(self, problem: BatchProblem, options: Options) -> None:
        self.problem, self._options = problem, options
        self._prepared: dict[tuple[Hashable, bool], Prepared] = {}  # by signature and is_half
        self._scales: dict[tuple[Hashable, int], list[jax.Array]] = {}  # by signature and turn
        self.first: Tally | None = None
        self.first_values: list[float] = []  # the losses of the batches in the first pass
        self.order: list[int] = []  # the checksums of the batches in the last pass
        self.keeps_order = True

    @property
    def divisor(self) -> float:
        assert self.first is not None
        return self.first.weight if self.problem.is_mean else 1.0

    @property
    def linearizations(self) -> list[Linearization]:
        """Those that give the products."""
        pairs = self._prepared.items()
        return [x.linearization for (_, is_half), x in pairs if is_half == bool(self._scales)]

    def run(
        self,
        add: Callable[[_Total, Sent], tuple[_Total, Digest]],
        start: Callable[[], _Total],
        may_narrow: bool = False,
    ) -> _Total:
        """Add up one pass."""
        total, is_half = start(), may_narrow and bool(self._scales)
        weights: list[float] = []
        digests: list[Digest] = []
        running: collections.deque[Digest] = collections.deque()
        for turn, batch in enumerate(self.problem.read()):
            scales = self._scales.get((batch.signature, turn)) if is_half else None
            total, digest = add(total, self._send(batch, scales))
            running.append(digest)
            weights.append(float(batch.weight))
            if len(running) > _IN_FLIGHT:  # or the whole dataset would queue up on the device
                digests.append(jax.device_get(running.popleft()))
        digests += jax.device_get(list(running))
        values = [float(digest.value) for digest in digests]
        order = [int(digest.checksum) for digest in digests]
        tally = Tally.of(weights, values, order)
        if self.first is None:
            if not weights:
                raise no_batches_error()
            self.first, self.first_values = tally, values
        noise = max(known.linearization.plan.eps for known in self._prepared.values())
        is_whole = not self.problem.batches.left_out
        self.first.require_same(tally, noise, self.problem.is_mean, is_whole)
        self.keeps_order &= order == (self.order or order)
        self.order = order
        if not self.keeps_order:
            self._scales = {}
        # The scales were those of other batches.
        return self.run(add, start) if is_half and not self.keeps_order else total

    def find_scales(self) -> list[jax.Array | None]:
        """Try float16 on each batch, and give the errors. A loader that shuffles gets no scales."""
        scales, errors = {}, []
        for turn, batch in enumerate(self.problem.read()):
            if [int(_checksum(self._send(batch, None)))] != self.order[turn : turn + 1]:
                self.keeps_order = False
                return []
            sent = self._send(batch, [])
            tried = sent.linearization.run_once(sent.inputs, len(self.problem.space.piece_shapes))
            scales[batch.signature, turn] = tried.computed
            errors.append(tried.error)
        self._scales = scales
        return errors

    def contents(self) -> Contents:
        """From a pass that computes nothing else."""
        ledger = Ledger(self.problem.weighting)
        for batch in self.problem.read():
            sent = self._send(batch, None)
            reading = ledger.read(sent.linearization.written, sent.inputs, sent.places)
            leaves = [leaf_of(sent.inputs[place]) for place in reading.batch]
            ledger.add(reading, leaves, float(batch.weight))
        return ledger.contents()

    def _send(self, batch: Batch, scales: list[jax.Array] | None) -> Sent:
        key, batch = (batch.signature, scales is not None), send(batch)
        prepared = self._prepared.get(key)
        if prepared is None:
            batching = Batching(is_streamed=True, is_repeated=scales is not None)
            prepared = self.problem.prepare(batch, self._options, batching)
            if len(self._prepared) < MOST_SIGNATURES:
                self._prepared[key] = prepared
        numbered = enumerate(batch.positions, len(prepared.before))
        places = tuple(place for place, position in numbered if position not in batch.derived)
        inputs = [*prepared.before, *map(to_device, batch.arrays), *prepared.after]
        require_concrete([batch.weight])
        weight = to_device(np.array(float(batch.weight), self.problem.space.dtype))
        return Sent(inputs, weight, scales or [], prepared.linearization, places)


def require_concrete(arrays: Iterable[object]) -> None:
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        raise TypeError(
            "A streamed operator reads its batches on the host (A.traceable is False), so it "
            "cannot be built or used under jit, vmap or grad. Pass a list of batches that fits."
        )


_checksum = jit(Sent.checksum)
