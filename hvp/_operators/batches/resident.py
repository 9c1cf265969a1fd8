"""A curvature matrix over batches that stay on the device, in one group for each shape.

As many batches as fit keep their linearization, and the others are linearized again in each pass.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.options import Options
from hvp._compiler.plan.linearization import Linearization
from hvp._compiler.plan.stages import Keeping
from hvp._operators.batches.group import Group
from hvp._operators.batches.one_batch import Shortcut, try_shortcuts
from hvp._operators.batches.source import BatchSource
from hvp._operators.kronecker.squares import Visit
from hvp._operators.sources import keeps_inputs
from hvp._operators.terms import Carry, Step, Term
from hvp._problems.batches.batch import Batch
from hvp._problems.batches.feeding import bytes_on_a_device, send, stack
from hvp._problems.batches.problem import BatchProblem, Prepared
from hvp._problems.batches.sampling import MOST_SAMPLED, rank_of
from hvp._problems.contents import Ledger
from hvp._results.checkpoints import Contents
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.devices import to_device
from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_top_level

_SOLVER_VECTORS = 24  # which must be left for all batches to be kept
_BLOCK_SOLVER_VECTORS = 96  # and for some, since passes that are few save more than kept batches

_Shape = tuple[Prepared, list[Batch]]


class Resident(BatchSource):
    keeps_order = True
    # Outside the pytree lie a mark of the original, and the losses with their batches' numbers.
    __slots__ = ("_inputs", "_values")

    def __init__(self, problem: BatchProblem, batches: Sequence[Batch], options: Options) -> None:
        """Raises MemoryError, before it allocates, if the batches do not fit."""
        shapes, numbers = _by_shape(problem, batches, options)
        space = problem.space
        is_by_host = any(prepared.linearization.is_run_by_host for prepared, _ in shapes)
        self.is_compiled = is_by_host and not space.is_global
        if self.is_compiled:  # A trial gives no weight to the batches that it does not compare.
            numbers = [number for number in numbers if batches[number].weight]
            shapes = [(x, [batch for batch in y if batch.weight]) for x, y in shapes]
            shapes = [(prepared, members) for prepared, members in shapes if members]
        ways = [(x.linearization, self._shortcut(problem, x, y, shapes)) for x, y in shapes]
        counts, kept_bytes = _kept(ways, [len(x) for _, x in shapes], space.vector_bytes)
        parts = [
            (prepared, part, shortcut, is_kept)
            for (prepared, members), (_, shortcut), count in zip(shapes, ways, counts, strict=True)
            for part, is_kept in ((members[:count], True), (members[count:], False))
            if part
        ]
        given = [stack([batch.weight for batch in part[1]]) for part in parts]
        shares = _normalize(given, problem.is_mean, space.dtype)
        self._groups, values, summaries = list[Group](), [], []
        for part, share, weights in zip(parts, shares, given, strict=True):
            prepared, members, shortcut, is_kept = part
            group = Group.of(prepared, members, share, weights, shortcut)
            group, own, summary = group.linearized(space, is_kept, self.is_compiled)
            self._groups.append(group)
            values.append(own)
            summaries.append(summary)
        self._values, self._weighting = (values, numbers), problem.weighting
        if keeps_inputs(options):
            self._inputs = True
        value, gradient = _total(summaries)
        note = (
            f"{len(batches)} batches stay on the device, {sum(counts)} with their linearization; "
            f"loops over them: {len(parts)}"
        )
        summary = value, problem.like_params(gradient)
        super().__init__(problem, summary, ways, note, kept_bytes if any(counts) else None)

    def _shortcut(
        self, problem: BatchProblem, prepared: Prepared, members: list[Batch], shapes: list[_Shape]
    ) -> Shortcut | None:
        linearization, space = prepared.linearization, problem.space
        shortcuts = linearization.shortcuts
        if not (self.is_compiled and shortcuts and shortcuts.are_worth_trying(len(members))):
            return None
        plain, sizes = [(x.linearization, None) for x, _ in shapes], [len(x) for _, x in shapes]
        is_kept = _kept(plain, sizes, space.vector_bytes)[0] == sizes
        # One of little weight could be far larger than the sum, which its scales would then lose.
        middle = len(members) // 2
        heaviest = max([*members[middle:], *members[:middle]], key=lambda x: float(x.weight))
        inputs = [*prepared.before, *map(to_device, send(heaviest).arrays), *prepared.after]
        return try_shortcuts(linearization, inputs, space, is_kept)

    @property
    def batch_count(self) -> int:
        return sum(len(group.weights) for group in self._groups)

    def terms(self, sample: int | None = None) -> Iterator[Term]:
        listed = list(enumerate((x, turn) for x in self._groups for turn in range(len(x.weights))))
        if sample is not None:
            listed = sorted(listed, key=lambda x: rank_of(x[0]))[: min(sample, MOST_SAMPLED)]
        for _, (group, turn) in listed:
            yield group.term(turn, self.is_exact)

    def fold(self, step: Step[Carry], start: Carry) -> tuple[Carry, PyTree]:
        if is_top_level():
            return super().fold(step, start)
        rows = []
        for group in self._groups:
            start, row = group.scan(step, start, self.is_exact)
            rows.append(row)
        return start, jax.tree.map(lambda *parts: jnp.concatenate(parts), *rows)

    def _batch_values(self) -> list[float]:
        values, numbers = self._values
        return list(np.concatenate(processes.to_host(values))[np.argsort(numbers)])

    def _each_batch(self, visit: Visit) -> None:
        for group in self._groups:
            for turn, weight in enumerate(processes.to_host(group.weights)):
                visit(group.linearization, group.inputs(turn), float(weight))

    def in_full_range(self) -> Self:
        groups = [
            replace(x, shortcut=x.shortcut and x.shortcut.in_full_range()) for x in self._groups
        ]
        return self._replace(_groups=groups)

    def for_compiling(self) -> Self:
        groups = [group.for_compiling() for group in self._groups]
        return super().for_compiling()._replace(_groups=groups, _weighting=None)

    def contents(self) -> Contents:
        if self._weighting is None:
            return {"is_computed": True}
        ledger = Ledger(self._weighting)
        for group in self._groups:
            group.enter(ledger)
        return ledger.contents()


def _by_shape(
    problem: BatchProblem, batches: Sequence[Batch], options: Options
) -> tuple[list[_Shape], list[int]]:
    """The batches that share their programs, and the number of each."""
    everything = sum(map(bytes_on_a_device, batches))
    by_signature: dict[Hashable, Prepared] = {}
    shapes: dict[Hashable, _Shape] = {}
    numbers: dict[Hashable, list[int]] = {}
    # Only now is it known which leaves vary, also for the first batch.
    for number, batch in enumerate(map(problem.drop_unread, batches)):
        if (signature := batch.signature) not in by_signature:
            held = everything / max(bytes_on_a_device(batch), 1)
            by_signature[signature] = problem.prepare(
                send(batch), replace(options, batches_held=held)
            )
        prepared = by_signature[signature]
        # Signatures that differ only in what the loss never reads share a loop.
        same = (prepared.linearization, batch.sharding, *map(id, prepared.before))
        shapes.setdefault(same, (prepared, []))[1].append(batch)
        numbers.setdefault(same, []).append(number)
    return list(shapes.values()), [x for members in numbers.values() for x in members]


def _kept(
    ways: Sequence[tuple[Linearization, Shortcut | None]], sizes: list[int], vector_bytes: int
) -> tuple[list[int], int]:
    """How many batches of each shape keep their linearization, and the bytes that they take."""

    def bytes_of(keeping: Keeping, count: int) -> int:
        return count and keeping.common_bytes + count * keeping.own_bytes

    plans, keepings = [x.plan for x, _ in ways], [Group.keeping_of(*way) for way in ways]
    sizes = [size * (plan.memory != "recompute") for size, plan in zip(sizes, plans, strict=True)]
    spare = min(min(x.spare_bytes, x.memory_limit - x.peak_bytes) for x in plans)
    spare -= max((x.plan.residual_bytes for x, y in ways if y and y.scales is not None), default=0)
    everything = sum(map(bytes_of, keepings, sizes))
    if everything <= max(spare - _SOLVER_VECTORS * vector_bytes, spare // 8):
        return sizes, everything
    room, counts = spare - _BLOCK_SOLVER_VECTORS * vector_bytes, list[int]()
    for keeping, size in zip(keepings, sizes, strict=True):
        fitting = (room - keeping.common_bytes) // max(keeping.own_bytes, 1)
        counts.append(min(max(fitting, 0), size))
        room -= bytes_of(keeping, counts[-1])
    return counts, sum(map(bytes_of, keepings, counts))


def _shares(weights: list[jax.Array], is_mean: bool, dtype: np.dtype) -> list[jax.Array]:
    weights = [part.astype(dtype) for part in weights]
    total = sum(part.sum() for part in weights) if is_mean else 1
    return [part / total for part in weights]


_normalize = jit(_shares, static_argnums=(1, 2))
_total = jit(lambda summaries: jax.tree.map(lambda *terms: sum(terms), *summaries))
