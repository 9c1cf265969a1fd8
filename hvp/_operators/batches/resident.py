"""A curvature matrix over batches that stay on the device: one loop for each batch shape."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.options import Batching, Options
from hvp._compiler.plan.linearization import Linearization, LinearPart
from hvp._operators.blocks import Multiply, for_each
from hvp._operators.kronecker.squares import Visit
from hvp._operators.sources import Compiled, Origin, keeps_inputs
from hvp._operators.terms import Carry, Step, Term, fold_on_host
from hvp._params import vectors
from hvp._params.space import Vector, zero_vector
from hvp._problems.batches.batch import Batch
from hvp._problems.batches.feeding import bytes_on_a_device, send, stack
from hvp._problems.batches.problem import BatchProblem, Prepared
from hvp._problems.batches.sampling import MOST_SAMPLED, rank_of
from hvp._problems.contents import Ledger
from hvp._results.checkpoints import Contents
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.checksums import Condensed, checksums
from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_top_level

_QUEUED_BATCHES = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Group:
    """Batches of one shape. A residual that differs among them is stacked, or else listed."""

    residuals: list[Any]
    weights: jax.Array
    is_stacked: tuple[bool, ...] = field(metadata={"static": True})
    linear_part: LinearPart = field(metadata={"static": True})

    def scan(
        self, step: Callable[[PyTree, Multiply, jax.Array], PyTree], start: PyTree, is_exact: bool
    ) -> tuple[PyTree, PyTree]:
        """`lax.scan` of `step(carry, multiply, weight)`, where `multiply` is one batch's."""
        common, varying = (_only(self.residuals, self.is_stacked, flag) for flag in (False, True))
        is_listed = [isinstance(x, list) for x in varying]
        stacked, listed = (_only(varying, is_listed, flag) for flag in (False, True))

        def advance(carry: PyTree, batch: Sequence[jax.Array], turn: Any) -> PyTree:
            weight, *own = batch
            residuals = _merge(self.is_stacked, _merge(is_listed, _at(listed, turn), own), common)
            return step(carry, lambda v: self.linear_part(residuals, v, is_exact), weight)

        return _over_rows(advance, start, (self.weights, *stacked))

    def at(self, turn: int, is_exact: bool) -> tuple[jax.Array, Multiply]:
        place = jax.device_put(np.int32(turn))

        def own(x: Any) -> jax.Array:
            return x[turn] if isinstance(x, list) else _one_batch((x,), place)[0]

        found = [own(x) if y else x for x, y in zip(self.residuals, self.is_stacked, strict=True)]
        return own(self.weights), lambda v: self.linear_part(found, v, is_exact)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Origins:
    """What a checkpoint needs to know of a group."""

    origin: Origin
    weights: jax.Array  # as they were given
    shapes: tuple[tuple[int, tuple[int, ...]], ...] = field(metadata={"static": True})  # by place
    derived: tuple[int, ...] = field(metadata={"static": True})  # places

    @staticmethod
    def of(
        linearization: Linearization,
        inputs: list[jax.Array],
        weights: jax.Array,
        span: range,
        first: Batch,
    ) -> "_Origins":
        """`span` has the places of the stacks."""
        derived = tuple(x for x, i in zip(span, first.positions, strict=True) if i in first.derived)
        shapes = tuple((place, inputs[place].shape[1:]) for place in span if place not in derived)
        axes = dict.fromkeys(derived, 1) | {place: 1 + len(x[:1]) for place, x in shapes}
        return _Origins(Origin.of(linearization, inputs, axes), weights, shapes, derived)

    def enter(self, ledger: Ledger, residuals: list[jax.Array]) -> None:
        inputs, shapes = self.origin.inputs(residuals), dict(self.shapes)
        rows = {place: checksums(inputs[place], 1 + len(x[:1])) for place, x in self.shapes}
        derived = {place: checksums(inputs[place], 1) for place in self.derived}
        for turn, weight in enumerate(processes.to_host(self.weights)):
            for place, sums in derived.items():
                inputs[place] = Condensed(sums[turn])
            reading = ledger.read(self.origin.written, inputs, shapes)
            ledger.add(reading, [(shapes[x], rows[x][turn]) for x in reading.batch], weight)


class Resident(Compiled):
    is_over_batches = keeps_order = True
    # These lie outside the pytree: each group's inputs, and its losses with the batches' numbers.
    __slots__ = ("_inputs", "_values")

    def __init__(self, problem: BatchProblem, batches: Sequence[Batch], options: Options) -> None:
        """Raises MemoryError, before it allocates, if the batches do not fit."""
        groups, numbers = _group(problem, batches, options)
        space = problem.space
        self.is_compiled = any(prepared.linearization.is_queued for prepared, _ in groups)
        if self.is_compiled:  # A trial gives no weight to the batches that it does not compare.
            numbers = [number for number in numbers if batches[number].weight]
            groups = [(x, [batch for batch in y if batch.weight]) for x, y in groups]
            groups = [(prepared, members) for prepared, members in groups if members]
        given = [stack([batch.weight for batch in members]) for _, members in groups]
        weights = _normalize(given, problem.is_mean, space.dtype)
        self._groups, summaries, errors, kept = [], [], [], []
        self._origins: list[_Origins] = []
        self._weighting = problem.weighting
        self.total_weight = 1.0 if problem.is_mean else float(len(numbers))
        self._values: tuple[list[jax.Array], list[int]] = [], numbers
        for (prepared, members), shares, own in zip(groups, weights, given, strict=True):
            linearization = prepared.linearization
            columns = zip(*(batch.arrays for batch in members), strict=True)
            stacked = [stack(leaves, members[0].sharding) for leaves in columns]
            error, values, summary, computed = (
                _scan_batches if self.is_compiled else _linearize_all
            )(
                linearization,
                len(space.piece_shapes),
                prepared.before,
                stacked,
                prepared.after,
                shares,
            )
            errors.append(error)
            self._values[0].append(values)
            inputs = [*prepared.before, *stacked, *prepared.after]
            span = range(len(prepared.before), len(prepared.before) + len(stacked))
            residuals = [inputs[position] for position in linearization.shared] + computed
            is_stacked = (*(i in span for i in linearization.shared), *linearization.varying)
            self._groups.append(_Group(residuals, shares, is_stacked, linearization.each))
            self._origins.append(_Origins.of(linearization, inputs, own, span, members[0]))
            summaries.append(summary)
            kept.append((prepared, stacked))
        if keeps_inputs(options):
            self._inputs = kept
        value, gradient = _total(summaries)
        note = f"{len(batches)} batches stay on the device; loops over them: {len(groups)}"
        linearizations = [prepared.linearization for prepared, _ in groups]
        super().__init__(space, value, problem.like_params(gradient), linearizations, errors, note)

    def _batch_values(self) -> list[float]:
        values, numbers = self._values
        return list(np.concatenate(jax.device_get(values))[np.argsort(numbers)])

    def _each_batch(self, visit: Visit) -> None:
        for (prepared, stacked), group in zip(self._inputs, self._groups, strict=True):
            for turn, weight in enumerate(processes.to_host(group.weights)):
                batch = _one_batch(tuple(stacked), jax.device_put(np.int32(turn)))
                inputs = [*prepared.before, *batch, *prepared.after]
                visit(prepared.linearization, inputs, float(weight))

    def for_compiling(self) -> Self:
        return super().for_compiling()._replace(_origins=[], _weighting=None)

    def contents(self) -> Contents:
        if not self._origins:
            return {"is_computed": True}
        ledger = Ledger(self._weighting)
        for origins, group in zip(self._origins, self._groups, strict=True):
            origins.enter(ledger, group.residuals)
        return ledger.contents()

    def multiply(self, given: Vector, is_block: bool) -> Vector:
        return for_each(self._product, given, is_block, self.block_size, not is_top_level())

    def _product(self, vector: Vector) -> Vector:
        def add(total: Vector, multiply: Multiply, weight: jax.Array) -> tuple[Vector, None]:
            return _add(total, weight, multiply(vector)), None

        total = zero_vector(self.space) if is_top_level() else self.space.zeros()
        for group in self._groups:
            total, _ = group.scan(add, total, self.is_exact)
        return self.space.follow(total, self.gradient)

    @property
    def batch_count(self) -> int:
        return sum(len(group.weights) for group in self._groups)

    def _term(self, number: jax.Array, weight: jax.Array, multiply: Multiply) -> Term:
        def product(given: Vector, is_block: bool) -> Vector:
            return for_each(multiply, given, is_block, self.block_size, not is_top_level())

        return Term(number, weight, product)

    def terms(self, sample: int | None = None) -> Iterator[Term]:
        listed = list(enumerate((x, turn) for x in self._groups for turn in range(len(x.weights))))
        if sample is not None:
            listed = sorted(listed, key=lambda x: rank_of(x[0]))[: min(sample, MOST_SAMPLED)]
        for number, (group, turn) in listed:
            yield self._term(jax.device_put(np.int32(number)), *group.at(turn, self.is_exact))

    def fold(self, step: Step[Carry], start: Carry) -> tuple[Carry, PyTree]:
        if is_top_level():
            return fold_on_host(self, step, start)

        def advance(carry: PyTree, multiply: Multiply, weight: jax.Array) -> PyTree:
            found, row = step(carry[0], self._term(carry[1], weight, multiply))
            return (found, carry[1] + 1), row

        carry, rows = (start, jnp.int32(0)), []
        for group in self._groups:
            carry, row = group.scan(advance, carry, self.is_exact)
            rows.append(row)
        return carry[0], jax.tree.map(lambda *parts: jnp.concatenate(parts), *rows)


def _group(
    problem: BatchProblem, batches: Sequence[Batch], options: Options
) -> tuple[list[tuple[Prepared, list[Batch]]], list[int]]:
    """The groups, and the number of each of their batches."""
    everything = sum(map(bytes_on_a_device, batches))
    by_signature: dict[Hashable, Prepared] = {}
    groups: dict[Hashable, tuple[Prepared, list[Batch]]] = {}
    numbers: dict[Hashable, list[int]] = {}
    # Only now is it known which leaves vary, also for the first batch.
    for number, batch in enumerate(map(problem.drop_unread, batches)):
        if (signature := batch.signature) not in by_signature:
            # Each shape is planned as if all the data had it, so that together they fit.
            batching = Batching(copies=everything / max(bytes_on_a_device(batch), 1))
            by_signature[signature] = problem.prepare(send(batch), options, batching)
        prepared = by_signature[signature]
        # Signatures that differ only in what the loss never reads share a loop.
        same = (prepared.linearization, batch.sharding, *map(id, prepared.before))
        groups.setdefault(same, (prepared, []))[1].append(batch)
        numbers.setdefault(same, []).append(number)
    return list(groups.values()), [x for members in numbers.values() for x in members]


def _over_rows(
    advance: Callable[[PyTree, Sequence[jax.Array], Any], PyTree], start: PyTree, stacks: Vector
) -> tuple[PyTree, PyTree]:
    """`lax.scan`, which also hands over the turn. Outside a trace, the host runs the loop."""
    turns = np.arange(len(stacks[0]), dtype=np.int32)
    if not is_top_level():
        return jax.lax.scan(lambda carry, x: advance(carry, *x), start, (stacks, turns))
    found = []
    for turn in turns:
        start, row = advance(start, _one_batch(stacks, jax.device_put(turn)), turn)
        found.append(row)
        if len(found) % _QUEUED_BATCHES == 0:  # or a CPU would allocate for all batches at once
            jax.block_until_ready(start)
    return start, jax.tree.map(lambda *rows: stack(rows), *found)


def _at(lists: Sequence[Any], turn: Any) -> Sequence[jax.Array]:
    if not lists or is_top_level():
        return [items[turn] for items in lists]
    return jax.lax.switch(turn, [lambda row=row: row for row in zip(*lists, strict=True)])


@functools.partial(jit, donate_argnums=0)
def _add(total: PyTree, weight: jax.Array, term: PyTree) -> PyTree:
    # Under jit a batch without weight cannot be left out beforehand, and its mean may be NaN.
    return jax.tree.map(lambda t, x: t + jnp.where(weight == 0, 0, weight * x), total, term)


def _only(items: Sequence[jax.Array], flags: Sequence[bool], wanted: bool) -> list[jax.Array]:
    return [item for item, flag in zip(items, flags, strict=True) if flag == wanted]


def _merge(
    flags: Sequence[bool], flagged: Sequence[jax.Array], others: Sequence[jax.Array]
) -> list[jax.Array]:
    sources = {True: iter(flagged), False: iter(others)}
    return [next(sources[flag]) for flag in flags]


def _scan_batches(
    linearization: Linearization,
    pieces: int,
    before: list[jax.Array],
    stacked: list[jax.Array],
    after: list[jax.Array],
    weights: jax.Array,
) -> tuple[jax.Array | None, jax.Array, PyTree, list[jax.Array]]:
    """The worst float16 error, the values, the weighted value and gradient, and the residuals."""
    varying, listed = linearization.varying, list[list[jax.Array]]()

    def linearize(arrays: Sequence[jax.Array]) -> tuple[PyTree, list[jax.Array], PyTree]:
        error, value, gradient, residuals = linearization.run_once(
            [*before, *arrays, *after], pieces
        )
        summary = (value.astype(weights.dtype), gradient)
        return summary, _only(residuals, varying, False), (error, _only(residuals, varying, True))

    def advance(carry: PyTree, batch: Sequence[jax.Array], turn: Any) -> PyTree:
        summary, common, (error, own) = linearize(batch[1:])
        if is_top_level():
            listed.append(own)
        total = _add(carry[0] or _zeros_like(summary), batch[0], summary)
        return (total, common), (summary[0], error, None if listed else own)

    start = (None,) if is_top_level() else _zeros_like(linearize([x[0] for x in stacked])[:2])
    (summary, common), (values, errors, own) = _over_rows(advance, start, (weights, *stacked))
    own = list(map(list, zip(*listed, strict=True))) if listed else own
    return None if errors is None else errors.max(), values, summary, _merge(varying, own, common)


def _shares(weights: list[jax.Array], is_mean: bool, dtype: np.dtype) -> list[jax.Array]:
    weights = [part.astype(dtype) for part in weights]
    total = sum(part.sum() for part in weights) if is_mean else 1
    return [part / total for part in weights]


_zeros_like = jit(lambda tree: jax.tree.map(jnp.zeros_like, tree))
_one_batch = jit(vectors.row)
_linearize_all = jit(_scan_batches, static_argnums=(0, 1))
_normalize = jit(_shares, static_argnums=(1, 2))
_total = jit(lambda summaries: jax.tree.map(lambda *terms: sum(terms), *summaries))
