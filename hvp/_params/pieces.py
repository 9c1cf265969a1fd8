"""Vectors as the library stores them: their pieces, and the way to leaves or one flat array."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from hvp._params import layout as layouts
from hvp._params.layout import Layout, gathered, sharding_of
from hvp._params.segments import Leaf, Segment

_FEWEST_UNFUSED, _SHORTEST_UNFUSED = 9, 2**14  # parts, and entries, of a flat piece on a CPU

Vector = tuple[jax.Array, ...]
"""A vector inside the library: a flat piece, and one for each leaf that the layout keeps apart,
which is zero outside its mask. A block of vectors has one more axis, in front, on every piece."""


@dataclass(frozen=True)
class Pieces:
    dtype: np.dtype
    segments: tuple[Segment, ...]
    layout: Layout

    @cached_property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    @cached_property
    def piece_bytes(self) -> tuple[int, ...]:
        """On each device."""
        return tuple(
            math.prod(shape) * self.dtype.itemsize // (self.layout.ways(leaf) if leaf else 1)
            for shape, leaf in zip(self.piece_shapes, self._piece_leaves, strict=True)
        )

    @property
    def vector_bytes(self) -> int:
        """On each device."""
        return sum(self.piece_bytes)

    @property
    def joined_bytes(self) -> int:
        """Of the flat piece."""
        return self.piece_bytes[0] if self._joined else 0

    @cached_property
    def piece_shapes(self) -> tuple[tuple[int, ...], ...]:
        joined = sum(self.segments[i].size for i in self._joined)
        return tuple(leaf[1] if leaf else (joined,) for leaf in self._piece_leaves)

    @cached_property
    def _joined(self) -> tuple[int, ...]:
        """The segments in the flat piece."""
        return tuple(sorted(set(range(len(self.segments))).difference(self.layout.apart)))

    @cached_property
    def _piece_leaves(self) -> tuple[Leaf | None, ...]:
        apart = (self.segments[i].leaf for i in self.layout.apart)
        return (None, *apart) if self._joined else tuple(apart)

    @property
    def is_one_flat_array(self) -> bool:
        return not self.layout.apart

    @property
    def is_large(self) -> bool:
        """Whether a vector takes so much memory that each one counts, however it is stored."""
        return self.size >= layouts.LARGE_MODEL

    def with_apart(self, apart: Sequence[int]) -> Self:
        """The same entries in other pieces."""
        return replace(self, layout=replace(self.layout, apart=tuple(apart)))

    @property
    def is_global(self) -> bool:
        """Whether vectors lie on the devices of several processes."""
        return self.layout.is_concrete and self.layout.mesh.is_multi_process

    @property
    def types(self) -> list[Any]:
        """Of a vector's pieces, for tracing."""
        return jax.make_jaxpr(self.zeros)().out_avals

    def zeros(self) -> Vector:
        return self.constrain(tuple(jnp.zeros(shape, self.dtype) for shape in self.piece_shapes))

    def constrain(self, vector: Vector) -> Vector:
        """Lay a vector, or a block of them, out over the devices like the parameters."""
        return tuple(map(self.layout.place, vector, self._piece_leaves))

    def follow(self, vector: Vector, model: Vector) -> Vector:
        """Where the layout is open, have XLA shard a vector as it does another."""
        if not self.layout.is_open:
            return vector
        # XLA shards a selection's operands alike, if it cannot see that one is never chosen.
        never = jax.lax.optimization_barrier(np.False_)
        pairs = zip(vector, jax.lax.stop_gradient(model), strict=True)
        return tuple(jnp.where(never, other, piece) for piece, other in pairs)

    def settled(self, model: Vector) -> Self:
        """A space that did not know its devices, with those of a vector that has been computed."""
        sharding = None if self.layout.is_concrete else sharding_of(model[0])
        if sharding is None or not isinstance(sharding.mesh, jax.sharding.Mesh):
            return self
        pairs = zip(self._piece_leaves, map(sharding_of, model), strict=True)
        found = Layout.choose((), sharding.mesh, [(leaf, x) for leaf, x in pairs if leaf])
        return replace(self, layout=replace(found, apart=self.layout.apart))

    def is_laid_out_like(self, other: "Pieces") -> bool:
        """Whether a space of the same size has the same entries in the same pieces."""
        apart = self.layout.apart
        return apart == other.layout.apart and (not apart or self.segments == other.segments)

    def convert(self, vector: Vector, source: "Pieces") -> Vector:
        """A vector of another space of the same size, gathered only if the leaves differ."""
        if self.is_laid_out_like(source):
            return self.constrain(tuple(piece.astype(self.dtype) for piece in vector))
        if self.segments == source.segments:
            return self.from_leaves(source.to_leaves(vector))
        return self.from_flat(source.to_flat(vector))

    def by_segment(self, vector: Vector) -> list[jax.Array]:
        """For each segment its part, or its whole leaf if that is kept apart."""
        joined = [self.segments[i] for i in self._joined]
        arrays = [*_cut(vector[0], joined), *vector[1:]] if joined else vector
        found = dict(zip(self._joined + self.layout.apart, arrays, strict=True))
        return [found[i] for i in range(len(self.segments))]

    def _from_segments(self, arrays: Sequence[jax.Array]) -> Vector:
        joined = [_join([arrays[i] for i in self._joined])] if self._joined else []
        return self.constrain((*joined, *(arrays[i] for i in self.layout.apart)))

    def to_flat(self, vector: Vector) -> jax.Array:
        if not self.layout.apart:
            return vector[0]
        parts = self.by_segment(vector)
        for i in self.layout.apart:
            parts[i] = self.segments[i].pick(gathered(parts[i]))
        return self.layout.place(_join(parts))

    def from_flat(self, flat: jax.Array) -> Vector:
        flat = gathered(flat).astype(self.dtype)
        if not self.layout.apart:
            return self.constrain((flat,))
        parts = _cut(flat, self.segments)
        for i in self.layout.apart:
            parts[i] = self.segments[i].place(parts[i])
        return self._from_segments(parts)

    def to_leaves(self, vector: Vector) -> list[jax.Array]:
        """The leaves that count, each in its full shape."""
        leaves = self.by_segment(vector)
        for i in self._joined:
            leaves[i] = self.segments[i].place(leaves[i])
        return leaves

    def from_leaves(self, leaves: Sequence[jax.Array]) -> Vector:
        arrays = [leaf.astype(self.dtype) for leaf in leaves]
        for i in self._joined:
            arrays[i] = self.segments[i].pick(gathered(arrays[i]))
        for i in self.layout.apart:
            arrays[i] = self.segments[i].masked(arrays[i])
        return self._from_segments(arrays)

    @cached_property
    def piece_starts(self) -> tuple[np.uint32, ...]:
        """With its piece's `ranks`, each adds up to the entries' indices in a flat vector."""
        apart = (self._starts[i] for i in self.layout.apart)
        return (np.uint32(0), *apart) if self._joined else tuple(apart)

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0] + [segment.size for segment in self.segments]).astype(np.uint32)

    def ranks(self, piece: int) -> jax.Array:
        if not self.layout.apart:
            return self.layout.place(jax.lax.iota(np.uint32, self.size))
        if leaf := self._piece_leaves[piece]:
            segment = self.segments[self.layout.apart[piece - bool(self._joined)]]
            return self.layout.place(segment.ranks(), leaf)
        runs = [
            self._starts[i] + jax.lax.iota(np.uint32, self.segments[i].size) for i in self._joined
        ]
        # Without the barrier, XLA would compile whatever follows once for each run.
        return self.layout.place(jax.lax.optimization_barrier(_join(runs)))

    def first_like(self, piece: int) -> int:
        """The first piece with the same shape and `ranks`, in a space that is not sharded."""
        return self.piece_shapes.index(self.piece_shapes[piece], min(piece, bool(self._joined)))

    def masked(self, vector: Vector) -> Vector:
        """Arrays of the pieces' shapes as a vector, with zeros where no entry counts."""
        first = len(vector) - len(self.layout.apart)
        apart = (self.segments[i] for i in self.layout.apart)
        return self.constrain((*vector[:first], *map(Segment.masked, apart, vector[first:])))


def _cut(flat: jax.Array, segments: Sequence[Segment]) -> list[jax.Array]:
    stops = itertools.accumulate(segment.size for segment in segments)
    return [
        jax.lax.slice(flat, (stop - segment.size,), (stop,)).reshape(segment.part_shape)
        for segment, stop in zip(segments, stops, strict=True)
    ]


def _join(parts: Sequence[jax.Array]) -> jax.Array:
    flat, missing = [gathered(part).reshape(-1) for part in parts], _FEWEST_UNFUSED - len(parts)
    is_long = sum(map(len, flat)) >= _SHORTEST_UNFUSED
    if is_long and missing > 0 and len(flat) > 1 and jax.default_backend() == "cpu":
        # XLA fuses a concatenation of fewer parts into a kernel that can take forty times as long
        # as a product. So single entries become parts, which the barrier keeps it from rejoining.
        _, i = min((len(x), i) for i, x in enumerate(flat) if len(x) > missing)
        *entries, rest = jax.lax.split(flat[i], [1] * missing + [len(flat[i]) - missing])
        flat[i : i + 1] = *jax.lax.optimization_barrier(entries), rest
    return jax.lax.concatenate(flat, 0)
