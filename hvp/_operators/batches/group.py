"""Batches of one shape on the device. Under a trace a scan runs over them, and else the host."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.plan.linearization import Linearization
from hvp._compiler.plan.stages import Keeping
from hvp._operators.batches.one_batch import OneOfMany, Residuals, Shortcut, stored
from hvp._operators.blocks import row_of
from hvp._operators.terms import QUEUED_BATCHES, Carry, Step, Term, add_weighted
from hvp._params.space import Space, Vector
from hvp._problems.batches.batch import Batch
from hvp._problems.batches.feeding import stack
from hvp._problems.batches.problem import Prepared
from hvp._problems.contents import Ledger
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.checksums import Condensed, checksums
from hvp._runtime.types import PyTree

Summary = tuple[jax.Array, Vector]
"""A weighted sum of losses, and its gradient."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Group:
    before: list[jax.Array]
    stacked: list[jax.Array]
    after: list[jax.Array]
    weights: jax.Array
    given_weights: jax.Array | None
    shortcut: Shortcut | None
    # A scan keeps residuals in stacks where they vary, and the host keeps each batch's own.
    stacks: list[jax.Array] | None
    listed: list[Residuals]
    linearization: Linearization = field(metadata={"static": True})
    derived: tuple[bool, ...] = field(metadata={"static": True})  # as in `Batch`, for each array

    @classmethod
    def of(
        cls,
        prepared: Prepared,
        members: Sequence[Batch],
        weights: jax.Array,
        given_weights: jax.Array,
        shortcut: Shortcut | None,
    ) -> Self:
        first, columns = members[0], zip(*(batch.arrays for batch in members), strict=True)
        inputs = prepared.before, [stack(x, first.sharding) for x in columns], prepared.after
        derived = tuple(position in first.derived for position in first.positions)
        known = weights, given_weights, shortcut
        return cls(*inputs, *known, None, [], prepared.linearization, derived)

    @staticmethod
    def keeping_of(linearization: Linearization, shortcut: Shortcut | None) -> Keeping:
        shortcuts = linearization.shortcuts
        if shortcut and shortcut.scales is not None and shortcuts and shortcuts.float16:
            return shortcuts.float16.keeping
        return linearization.keeping

    def linearized(
        self, space: Space, is_kept: bool, is_by_host: bool
    ) -> tuple[Self, jax.Array, Summary]:
        """The first pass. It also gives each batch's loss."""
        pieces = len(space.piece_shapes)
        if not is_by_host:
            values, summary, computed = _linearize_all(self.for_compiling(), pieces, is_kept)
            inputs = [*self.before, *self.stacked, *self.after]
            shared = [inputs[place] for place in self.linearization.read]
            return replace(self, stacks=shared + computed if is_kept else None), values, summary
        varying, total = self.keeping_of(self.linearization, self.shortcut).varying, None
        listed, losses = list[Residuals](), []
        for turn in range(len(self.weights)):
            weight, *batch = row_of((self.weights, *self.stacked), jax.device_put(np.int32(turn)))
            inputs = [*self.before, *batch, *self.after]
            _, value, gradient, computed = self.linearization.run_once(inputs, pieces)
            losses.append(value)
            total = add_summary(total, weight, value, gradient)
            if is_kept:
                own = stored(self.linearization, inputs, computed, self.shortcut)
                common = _only((listed or [own])[0].arrays, varying, False)
                listed.append(
                    own._replace(arrays=_merge(varying, _only(own.arrays, varying), common))
                )
            del gradient, computed
            if len(losses) % QUEUED_BATCHES == 0:
                jax.block_until_ready(total)
        assert total is not None
        return replace(self, listed=listed), stack(losses), total

    def inputs(self, turn: int) -> list[jax.Array]:
        batch = row_of(tuple(self.stacked), jax.device_put(np.int32(turn)))
        return [*self.before, *batch, *self.after]

    def term(self, turn: int, is_exact: bool) -> Term:
        weight, *row = row_of(self._columns(), jax.device_put(np.int32(turn)))
        kept = self.listed[turn] if self.listed else None
        return Term(weight, self._batch(row, is_exact, self.shortcut, kept).multiply)

    def scan(self, step: Step[Carry], start: Carry, is_exact: bool) -> tuple[Carry, PyTree]:
        """A scan cannot leave a shortcut that fails, nor reach what the host keeps."""

        def advance(carry: Carry, row: Sequence[jax.Array]) -> tuple[Carry, PyTree]:
            batch = self._batch(row[1:], is_exact)
            batch.linearized()  # here, and not inside some loop of the step's
            return step(carry, Term(row[0], batch.multiply))

        return jax.lax.scan(advance, start, self._columns())

    def _columns(self) -> Vector:
        """The weights, and then the residuals that vary, or else the batches."""
        if self.stacks is None:
            return self.weights, *self.stacked
        return self.weights, *_only(self.stacks, self.linearization.keeping.varying)

    def _batch(
        self,
        row: Sequence[jax.Array],
        is_exact: bool,
        shortcut: Shortcut | None = None,
        kept: Residuals | None = None,
    ) -> OneOfMany:
        inputs = [*self.before, *row, *self.after]
        if self.stacks is not None:
            varying = self.linearization.keeping.varying
            inputs, kept = [], Residuals(_merge(varying, row, _only(self.stacks, varying, False)))
        return OneOfMany(
            self.linearization, inputs, is_exact=is_exact, shortcut=shortcut, kept=kept
        )

    def for_compiling(self) -> Self:
        """With only what products read."""
        bare = replace(self, given_weights=None)
        return bare if self.stacks is None else replace(bare, before=[], stacked=[], after=[])

    def enter(self, ledger: Ledger) -> None:
        """For a checkpoint."""
        inputs: list[Any] = [*self.before, *self.stacked, *self.after]
        places = range(len(self.before), len(self.before) + len(self.stacked))
        shapes = {place: inputs[place].shape[1:] for place in _only(places, self.derived, False)}
        rows = {place: checksums(inputs[place], 1 + len(x[:1])) for place, x in shapes.items()}
        derived = {place: checksums(inputs[place], 1) for place in _only(places, self.derived)}
        for turn, weight in enumerate(processes.to_host(self.given_weights)):
            for place, sums in derived.items():
                inputs[place] = Condensed(sums[turn])
            reading = ledger.read(self.linearization.written, inputs, shapes)
            ledger.add(reading, [(shapes[x], rows[x][turn]) for x in reading.batch], weight)


def add_summary(
    total: Summary | None, weight: jax.Array, value: jax.Array, gradient: Vector
) -> Summary:
    """It uses up `total`."""
    term = value.astype(weight.dtype), gradient
    found: Summary = add_weighted(total, weight, term)
    return found


def _scan_once(group: Group, pieces: int, is_kept: bool) -> tuple[jax.Array, Summary, list[Any]]:
    """Each batch's loss, their summary, and the residuals that are not inputs."""
    linearization = group.linearization
    varying = linearization.keeping.varying[len(linearization.read) :] if is_kept else ()

    def linearize(batch: Sequence[jax.Array]) -> tuple[Summary, list[jax.Array], list[jax.Array]]:
        inputs = [*group.before, *batch, *group.after]
        _, value, gradient, computed = linearization.run_once(inputs, pieces)
        summary, kept = (value.astype(group.weights.dtype), gradient), computed[: len(varying)]
        return summary, _only(kept, varying, False), _only(kept, varying)

    def advance(carry: PyTree, row: Sequence[jax.Array]) -> PyTree:
        summary, common, own = linearize(row[1:])
        return (add_summary(carry[0], row[0], *summary), common), (summary[0], own)

    start = jax.tree.map(jnp.zeros_like, linearize([x[0] for x in group.stacked])[:2])
    (summary, common), (values, own) = jax.lax.scan(advance, start, (group.weights, *group.stacked))
    return values, summary, _merge(varying, own, common)


def _only(items: Iterable[Any], flags: Sequence[bool], wanted: bool = True) -> list[Any]:
    return list(itertools.compress(items, (flag == wanted for flag in flags)))


def _merge(flags: Sequence[bool], flagged: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    sources = {True: iter(flagged), False: iter(others)}
    return [next(sources[flag]) for flag in flags]


_linearize_all = jit(_scan_once, static_argnums=(1, 2))
