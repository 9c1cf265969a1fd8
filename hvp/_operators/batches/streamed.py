"""A curvature matrix over batches that a loader delivers again for every product.

Each pass is checked to give the same data as the first.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.options import Options
from hvp._compiler.plan.linearization import Linearization
from hvp._operators.batches.group import Summary, add_summary
from hvp._operators.batches.one_batch import OneOfMany, Shortcut, try_shortcuts
from hvp._operators.batches.source import BatchSource
from hvp._operators.kronecker.squares import Visit
from hvp._operators.terms import Term
from hvp._params.space import Space, Vector
from hvp._problems.batches.batch import Batch
from hvp._problems.batches.feeding import bytes_on_a_device, send
from hvp._problems.batches.problem import MOST_SIGNATURES, BatchProblem, Prepared, no_batches_error
from hvp._problems.batches.reading import Tally
from hvp._problems.batches.sampling import MOST_SAMPLED, Reservoir
from hvp._problems.contents import Ledger, leaf_of
from hvp._results.checkpoints import Contents
from hvp._runtime.caches import light_jit
from hvp._runtime.devices import to_device
from hvp._runtime.xla import is_traced

_IN_FLIGHT = 2  # batches; the next one is loaded and sent while the device works on these
_SAMPLES_IN_LIMIT = 32
# Of the mean. A lighter batch could be far larger than the sum, which its scales would then lose.
_LEAST_TRIAL_WEIGHT = 0.25


class Sent(NamedTuple):
    """A batch on the device, with its programs."""

    inputs: list[jax.Array]
    weight: float
    linearization: Linearization
    places: tuple[int, ...]  # of the batch among the inputs
    size: int  # in bytes


class _Turn(NamedTuple):
    batch: Sent
    values: list[jax.Array]  # Whoever is given the turn adds the batch's loss.
    load_next: Callable[[], Sent | None]


class Passes:
    """The loader, with the programs for the batches it has given and a record of its first pass."""

    def __init__(self, problem: BatchProblem, options: Options) -> None:
        self.problem, self._options = problem, options
        self._prepared: dict[Hashable, Prepared] = {}  # by signature
        self.first: Tally | None = None
        self._in_split_precision: Tally | None = None  # if that gives another loss
        self.first_values: list[float] = []  # the losses of the batches in the first pass
        self.order: list[int] = []  # the checksums of the batches in the last pass
        self.keeps_order, self.sample = True, Reservoir[Sent]()
        self.shortcuts: dict[Linearization, Shortcut | None] = {}

    @property
    def divisor(self) -> float:
        assert self.first is not None
        return self.first.weight if self.problem.is_mean else 1.0

    @property
    def mean_weight(self) -> float:
        assert self.first is not None
        return self.first.weight / len(self.first_values)

    @property
    def linearizations(self) -> list[Linearization]:
        return list(dict.fromkeys(x.linearization for x in self._prepared.values()))

    def turns(self, takes_shortcuts: bool = False) -> Iterator[_Turn]:
        """One pass. At its end it raises if the data were not those of the first."""
        weights, digests, running = list[float](), [], collections.deque[Vector]()
        batches = map(self._send, self.problem.read())
        batch = next(batches, None)
        while batch is not None:
            turn = _Turn(batch, [], functools.cache(lambda: next(batches, None)))
            yield turn
            running.append((turn.values[0], _checksum([batch.inputs[i] for i in batch.places])))
            weights.append(batch.weight)
            if len(running) > _IN_FLIGHT:  # or the whole dataset would queue up on the device
                digests.append(jax.device_get(running.popleft()))
            batch = turn.load_next()
        digests += jax.device_get(list(running))
        values, order = [float(x) for x, _ in digests], [int(x) for _, x in digests]
        tally = Tally.of(weights, values, order)
        if self.first is None:
            if not weights:
                raise no_batches_error()
            self.first, self.first_values = tally, values
        noise = max(linearization.plan.eps for linearization in self.linearizations)
        is_whole = not self.problem.batches.left_out
        if takes_shortcuts and any(x and x.is_split for x in self.shortcuts.values()):
            known = filter(None, (self.first, self._in_split_precision))
            if not any(x.has_loss_of(tally, noise) for x in known):
                # Near a loss of zero, rounding is as good a reason as a change. A true pass tells.
                for batch, losses, _ in self.turns():
                    losses.append(OneOfMany(batch.linearization, batch.inputs).value)
                self._in_split_precision = tally
            tally = replace(tally, value=self.first.value)
        self.first.require_same(tally, noise, self.problem.is_mean, is_whole)
        self.keeps_order &= order == (self.order or order)
        self.order = order

    def sampled(self, batch_bytes: int) -> int:
        """How many batches of this size the sample holds."""
        limit = self._options.memory_limit or self.problem.memory
        return min(max(limit // _SAMPLES_IN_LIMIT // max(batch_bytes, 1), 1), MOST_SAMPLED)

    def contents(self) -> Contents:
        """From a pass that computes nothing else."""
        ledger = Ledger(self.problem.weighting)
        for sent in map(self._send, self.problem.read()):
            reading = ledger.read(sent.linearization.written, sent.inputs, sent.places)
            ledger.add(reading, [leaf_of(sent.inputs[x]) for x in reading.batch], sent.weight)
        return ledger.contents()

    def _send(self, batch: Batch) -> Sent:
        signature, size, batch = batch.signature, bytes_on_a_device(batch), send(batch)
        if (prepared := self._prepared.get(signature)) is None:
            held = self.sampled(size) + _IN_FLIGHT - 1
            prepared = self.problem.prepare(batch, replace(self._options, batches_held=held))
            if len(self._prepared) < MOST_SIGNATURES:
                self._prepared[signature] = prepared
        numbered = enumerate(batch.positions, len(prepared.before))
        places = tuple(place for place, position in numbered if position not in batch.derived)
        inputs = [*prepared.before, *map(to_device, batch.arrays), *prepared.after]
        _require_concrete([batch.weight, *inputs])
        return Sent(inputs, float(batch.weight), prepared.linearization, places, size)


def _require_concrete(arrays: Sequence[object]) -> None:
    if is_traced(arrays):
        raise TypeError(
            "A streamed operator reads its batches on the host (A.traceable is False), so it "
            "cannot be built or used under jit, vmap or grad. Pass a list of batches that fits."
        )


@light_jit
def _checksum(arrays: list[jax.Array]) -> jax.Array:
    """A sum of hashes of entries and their places in an example, so the same in any order."""
    total = jnp.uint32(0)
    for number, given in enumerate(arrays):
        array = given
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


class Streamed(BatchSource):
    traceable = False

    def __init__(self, problem: BatchProblem, options: Options, why: str = "") -> None:
        self._passes = passes = Passes(problem, options)
        total: Summary | None = None
        counts = collections.Counter[Linearization]()
        for number, (batch, values, _) in enumerate(passes.turns()):
            space = problem.space  # which the first batch has settled
            once = batch.linearization.run_once(batch.inputs, len(space.piece_shapes))
            values.append(once.value)
            total = add_summary(total, _number(batch.weight, space), once.value, once.gradient)
            del once
            counts[batch.linearization] += 1
            passes.sample.offer(number, batch, passes.sampled(batch.size))
        sample = passes.sample.first(MOST_SAMPLED)
        least = _LEAST_TRIAL_WEIGHT * passes.mean_weight
        for inputs, weight, linearization, *_ in sorted(sample, key=lambda x: -x.weight):
            shortcuts = linearization.shortcuts
            if linearization in passes.shortcuts or not shortcuts or weight < least:
                continue
            if shortcuts.are_worth_trying(counts[linearization]):
                passes.shortcuts[linearization] = try_shortcuts(linearization, inputs, space, False)
        ways = [(x, passes.shortcuts.get(x)) for x in passes.linearizations]
        self._is_in_full_range = False
        note = f"{len(passes.order)} batches are streamed from the host for each product{why}"
        super().__init__(problem, _divide(total, _number(passes.divisor, space)), ways, note)

    @property
    def batch_count(self) -> int:
        return len(self._passes.order)

    @property
    def keeps_order(self) -> bool:
        return self._passes.keeps_order

    def terms(self, sample: int | None = None) -> Iterator[Term]:
        passes = self._passes
        if sample is None:
            turns: Iterable[_Turn] = passes.turns(not self.is_exact)
        else:
            turns = (_Turn(x, [], lambda: None) for x in passes.sample.first(sample))
        for batch, values, load_next in turns:
            shortcut = passes.shortcuts.get(batch.linearization)
            one = OneOfMany(
                batch.linearization,
                batch.inputs,
                is_exact=self.is_exact,
                shortcut=shortcut.in_full_range()
                if shortcut and self._is_in_full_range
                else shortcut,
                meanwhile=load_next,
            )
            weight = _number(batch.weight / passes.divisor, self.space)
            yield Term(weight, one.multiply)
            if sample is None:
                values.append(one.value)
            del one

    def in_full_range(self) -> Self:
        return self._replace(_is_in_full_range=True)

    def multiply(self, given: Vector, is_block: bool) -> Vector:
        _require_concrete(given)
        return super().multiply(given, is_block)

    def _batch_values(self) -> list[float]:
        return self._passes.first_values

    def _has_inputs(self) -> bool:
        return True

    def _each_batch(self, visit: Visit) -> None:
        for batch, values, _ in self._passes.turns():
            visit(batch.linearization, batch.inputs, batch.weight / self._passes.divisor)
            values.append(OneOfMany(batch.linearization, batch.inputs).value)

    def contents(self) -> Contents:
        return self._passes.contents()


def _number(value: float, space: Space) -> jax.Array:
    return to_device(np.array(value, space.dtype))


_divide = light_jit(lambda tree, divisor: jax.tree.map(lambda x: x / divisor, tree))
