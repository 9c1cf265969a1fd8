"""A curvature matrix over batches that a loader delivers again for every product.

Each pass is checked to give the same data as the first.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.options import Batching, Options
from hvp._compiler.plan.linearization import Linearization
from hvp._operators.blocks import for_each
from hvp._operators.kronecker.squares import Visit
from hvp._operators.sources import Compiled
from hvp._operators.terms import Carry, Step, Term, fold_on_host
from hvp._params.space import Space, Vector, jit_on_mesh
from hvp._problems.batches.batch import Batch
from hvp._problems.batches.feeding import send
from hvp._problems.batches.problem import MOST_SIGNATURES, BatchProblem, Prepared, no_batches_error
from hvp._problems.batches.reading import Tally
from hvp._problems.batches.sampling import Reservoir
from hvp._problems.contents import Ledger, leaf_of
from hvp._results.checkpoints import Contents
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.devices import to_device
from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_top_level, is_traced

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
        self.keeps_order, self.sample = True, Reservoir[Sent]()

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
        for batch, digests in self.each(is_half):
            total, digest = add(total, batch)
            digests.append(digest)
        # The scales were those of other batches.
        return self.run(add, start) if is_half and not self.keeps_order else total

    def each(self, is_half: bool = False) -> Iterator[tuple[Sent, list[Digest]]]:
        weights: list[float] = []
        digests: list[Digest] = []
        running: collections.deque[Digest] = collections.deque()
        for turn, batch in enumerate(self.problem.read()):
            scales = self._scales.get((batch.signature, turn)) if is_half else None
            sent, found = self._send(batch, scales), list[Digest]()
            if self.first is None:
                self.sample.offer(turn, sent)
            yield sent, found
            running.append(found[0])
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


def require_concrete(arrays: Sequence[object]) -> None:
    if is_traced(arrays):
        raise TypeError(
            "A streamed operator reads its batches on the host (A.traceable is False), so it "
            "cannot be built or used under jit, vmap or grad. Pass a list of batches that fits."
        )


_checksum = jit(Sent.checksum)


class _ProductKind(NamedTuple):
    is_block: bool
    block_size: int
    is_exact: bool


class Streamed(Compiled):
    traceable, is_over_batches = False, True

    def __init__(self, problem: BatchProblem, options: Options, why: str = "") -> None:
        self._passes = passes = Passes(problem, options)

        def add(total: PyTree, batch: Sent) -> tuple[PyTree, Digest]:
            require_concrete(batch.inputs)
            return _add_gradient(batch, total or _zero_summary(problem.space))

        total = passes.run(add, lambda: None)
        self.space = space = problem.space  # which the first batch has settled
        value, gradient = self._divided(total)
        errors = passes.find_scales() if options.precision == "fast" else []
        note = f"{len(passes.order)} batches are streamed from the host for each product{why}"
        super().__init__(space, value, gradient, passes.linearizations, errors, note)

    def _batch_values(self) -> list[float]:
        return self._passes.first_values

    def _has_inputs(self) -> bool:
        return True

    def _each_batch(self, visit: Visit) -> None:
        def add(total: PyTree, batch: Sent) -> tuple[PyTree, Digest]:
            weight = float(processes.to_host(batch.weight)) / self._passes.divisor
            visit(batch.linearization, batch.inputs, weight)
            return _add_gradient(batch, total)  # whose loss shows that the data are the same

        self._passes.run(add, lambda: _zero_summary(self.space))

    def contents(self) -> Contents:
        return self._passes.contents()

    def multiply(self, given: Vector, is_block: bool) -> Vector:
        require_concrete(given)
        zeros = functools.partial(_zeros_like, self.space, given)
        if not any(piece.size for piece in given):
            return zeros()
        how = _ProductKind(is_block, self.block_size if is_block else 1, self.is_exact)

        def add(total: Vector, batch: Sent) -> tuple[Vector, Digest]:
            return _add_product(batch, how, given, total)

        return self._divided(self._passes.run(add, zeros, may_narrow=not self.is_exact))

    @property
    def batch_count(self) -> int:
        return len(self._passes.order)

    @property
    def keeps_order(self) -> bool:
        return self._passes.keeps_order

    @property
    def total_weight(self) -> float:
        return 1.0 if self._passes.problem.is_mean else float(self.batch_count)

    def terms(self, sample: int | None = None) -> Iterator[Term]:
        def term(number: int, batch: Sent, digests: list[Digest]) -> Term:
            def multiply(given: Vector, is_block: bool) -> Vector:
                how = _ProductKind(is_block, self.block_size if is_block else 1, self.is_exact)
                product, digest = _one_product(batch, how, given)
                digests.append(digest)
                return product

            return Term(to_device(np.int32(number)), self._divided(batch.weight), multiply)

        if sample is not None:
            yield from (term(*pair, []) for pair in self._passes.sample.first(sample))
            return
        for number, (batch, digests) in enumerate(self._passes.each()):
            yield term(number, batch, digests)

    def fold(self, step: Step[Carry], start: Carry) -> tuple[Carry, PyTree]:
        return fold_on_host(self, step, start)

    def _divided(self, tree: PyTree) -> PyTree:
        return _divide(tree, to_device(np.array(self._passes.divisor, self.space.dtype)))


@functools.partial(jit, donate_argnums=0)
def _accumulate(total: PyTree, weight: jax.Array, term: PyTree) -> PyTree:
    return jax.tree.map(lambda t, x: t + weight * x.astype(t.dtype), total, term)


def _gradient_step(batch: Sent, total: PyTree) -> tuple[PyTree, Digest]:
    _, value, gradient, _ = batch.linearization.run_once(batch.inputs, len(total[1]))
    return _accumulate(total, batch.weight, (value, gradient)), Digest(value, _checksum(batch))


def _product(batch: Sent, how: _ProductKind, v: Vector) -> tuple[Vector, Digest]:
    residuals = [*(batch.inputs[i] for i in batch.linearization.shared), *batch.scales]

    def multiply(vector: Vector) -> Vector:
        return batch.linearization.each(residuals, vector, how.is_exact)

    value, *product = for_each(multiply, v, how.is_block, how.block_size, not is_top_level())
    return tuple(product), Digest(_first(value), _checksum(batch))


def _product_step(
    batch: Sent, how: _ProductKind, v: Vector, total: Vector
) -> tuple[Vector, Digest]:
    product, digest = _product(batch, how, v)
    return _accumulate(total, batch.weight, product), digest


def _summary_of_nothing(space: Space) -> tuple[jax.Array, Vector]:
    return jnp.zeros((), space.dtype), space.zeros()


def _one_program(step: Callable[..., PyTree], **options: Any) -> Callable[..., PyTree]:
    """`jit`, unless the host queues the batch's blocks."""
    jitted = jit(step, **options)
    return lambda batch, *more: (step if batch.linearization.is_queued else jitted)(batch, *more)


_add_gradient = _one_program(_gradient_step, donate_argnums=1)
_add_product = _one_program(_product_step, static_argnums=1, donate_argnums=3)
_one_product = _one_program(_product, static_argnums=1)
_first = jit(lambda values: values.ravel()[0])
_zero_summary = jit_on_mesh(_summary_of_nothing)
_zeros_like = jit_on_mesh(lambda space, v: space.constrain(tuple(map(jnp.zeros_like, v))))
_divide = jit(lambda tree, divisor: jax.tree.map(lambda x: x / divisor, tree))
