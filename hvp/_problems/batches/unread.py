"""One trace for batches that differ in a leaf which the loss never reads, such as a file name.

Leaves other than arrays are static, so each new value costs a trace. Once one is seen to vary, the
loss is tried with a stand-in for it. A leaf that it does read stays as it is, and so is exact.
"""

import collections
import contextlib
import enum
import functools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import jax

from hvp._compiler.ir.graph import trace
from hvp._compiler.ir.structure import content_of, structure_of
from hvp._problems.batches.batch import Batch, Unread, leaf_signature, with_leaves
from hvp._runtime.frames import caller_level
from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_top_level

_COMPARISONS = 2  # `type(x) is int` escapes a stand-in, and may not matter at one value.
_MANY_VALUES = 16


@dataclass
class _History:
    """Of the batches with one structure and the same types of arrays."""

    first: list[Hashable]  # the signatures of the first one's leaves
    unread: set[int] = field(default_factory=set)
    read: dict[int, set[Hashable]] = field(default_factory=dict)  # with the values so far


class UnreadLeaves:
    def __init__(
        self, evaluate: Callable[[PyTree], jax.Array], sample: Callable[[Batch], Batch]
    ) -> None:
        """`evaluate` is the loss of a batch, and `sample` gives the device arrays to try it on."""
        self._evaluate, self._sample = evaluate, sample
        self._histories: dict[Hashable, _History] = {}
        self._comparisons = collections.Counter[Hashable]()  # by signature and types

    def drop(self, batch: Batch) -> Batch:
        """The batch with `Unread` in the place of each such leaf."""
        traced = set(batch.positions)
        is_done = len(traced) == len(batch.leaves) or any(x is Unread for x in batch.leaves)
        if is_done or not is_top_level():
            return batch
        signatures = list(map(leaf_signature, batch.leaves))
        form = (batch.structure, batch.sharding, *((i, signatures[i]) for i in sorted(traced)))
        history = self._histories.setdefault(form, _History(signatures))
        for position, leaf in enumerate(batch.leaves):
            if position in history.read:
                _count_value(history.read[position], signatures[position], batch, position)
            elif signatures[position] != history.first[position] and not _is_a_switch(leaf):
                history.unread.add(position)
        while history.unread:
            positions = sorted(history.unread)
            bare = replace(
                batch, leaves=with_leaves(batch.leaves, positions, [Unread] * len(positions))
            )
            key = bare.signature, *(type(batch.leaves[position]) for position in positions)
            is_settled = self._comparisons[key] >= _COMPARISONS
            if is_settled or not (read := self._read_among(batch, positions)):
                self._comparisons[key] += 1
                return bare
            history.unread -= read
            history.read |= {position: set() for position in read}
        return batch

    def _read_among(self, batch: Batch, positions: list[int]) -> set[int]:
        """Some of these leaves that the loss reads, or none if it reads none."""
        sample, read = self._sample(batch), set[int]()
        stand_ins = [Unread(functools.partial(read.add, position)) for position in positions]
        # A loss can fail in any way on a leaf that it needs. Its own errors come again later.
        with contextlib.suppress(Exception):
            without = self._structure(sample, with_leaves(sample.leaves, positions, stand_ins))
            if not read and without == self._structure(sample, sample.leaves):
                return read
        return read or set(positions)

    def _structure(self, batch: Batch, leaves: list[object]) -> Hashable:
        positions = [i for i, leaf in enumerate(batch.leaves) if isinstance(leaf, jax.Array)]

        def loss(*arrays: jax.Array) -> list[jax.Array]:
            return [self._evaluate(batch.structure.build(with_leaves(leaves, positions, arrays)))]

        graph = trace(loss, [batch.leaves[position] for position in positions])
        return structure_of(graph, content_of), tuple(map(content_of, graph.closure))


def _is_a_switch(leaf: object) -> bool:
    """Whether a loss may test the leaf with `is`, which no stand-in can notice."""
    return isinstance(leaf, bool | enum.Enum) or callable(leaf)


def _count_value(values: set[Hashable], value: Hashable, batch: Batch, position: int) -> None:
    if len(values) <= _MANY_VALUES and value not in values:
        values.add(value)
        if len(values) > _MANY_VALUES:
            warnings.warn(
                f"The loss reads {batch.structure.paths[position]!r} of its batch, which is no "
                "array and takes many values, so it is traced for each. Make it an array.",
                RuntimeWarning,
                stacklevel=caller_level(),
            )
