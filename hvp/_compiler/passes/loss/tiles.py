"""A grouped matmul as one batched matmul, with each group's rows filled up to whole tiles.

On a GPU, groups of 256 rows take twice their own multiplications and two copies of their matrices,
and groups of 4,096 take 1.25 times and five copies. A negative size counts as zero.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hvp._compiler.passes.loss.widening import widen

_ALIGNMENT = 8  # rows


def tile_length(rows: int, groups: int, rows_for_a_matrix: int) -> int:
    """Longer tiles hold more spare rows, and shorter ones need more copies of the matrices."""
    best = 2 ** round(math.log2(rows_for_a_matrix * rows / groups) / 2)
    return min(max(best, _ALIGNMENT), rows + -rows % _ALIGNMENT)


class Tiles:
    """A slot for each row, in enough tiles for any sizes of the groups.

    A spare slot repeats a row, with that row's matrix. Zeros would be outside the domain of some
    functions, and their NaN would reach the matrices' gradients.
    """

    def __init__(self, sizes: jax.Array, rows: int, length: int) -> None:
        groups = min(len(sizes), rows)
        self._count, self._length = (rows + groups * (length - 1)) // length, length
        self.slots = self._count * length

        ends = jnp.minimum(jnp.cumsum(jnp.clip(sizes.astype(jnp.int32), 0, rows)), rows)
        sizes = jnp.diff(ends, prepend=jnp.int32(0))
        tile_counts = (sizes + length - 1) // length
        tile_ends = jnp.cumsum(tile_counts)
        shifts = (tile_ends - tile_counts) * length - (ends - sizes)  # from a row to its slot
        self._has_rows = ends[-1] > 0

        # Spare tiles go to the last group that has rows.
        self._owners = _group_of(jnp.minimum(_numbers(self._count), tile_ends[-1] - 1), tile_ends)
        slots, numbers = _numbers(self.slots), _numbers(rows)
        sources = slots - jnp.repeat(shifts[self._owners], length)
        last = jnp.repeat(ends[self._owners], length) - 1
        self._is_spare, self._repeated = sources > last, jnp.maximum(last, 0)
        # What has no place gets an index of its own beyond the end, so all indices are unique.
        self._sources = jnp.where(self._is_spare, rows + slots, sources)
        places = numbers + shifts[_group_of(numbers, ends)]
        self._places = jnp.where(numbers < ends[-1], places, self.slots + numbers)

    def pack(self, rows: jax.Array) -> jax.Array:
        own, repeated = _taken(rows, self._sources), lax.stop_gradient(rows)[self._repeated]
        return lax.select(lax.broadcast_in_dim(self._is_spare, own.shape, [0]), repeated, own)

    def unpack(self, slots: jax.Array) -> jax.Array:
        """The rows after the last group are zero."""
        return _taken(slots, self._places)

    def multiply(
        self,
        slots: jax.Array,
        matrices: jax.Array,
        contracted: Any,
        group_axis: int,
        **options: Any,
    ) -> jax.Array:
        """`contracted` and `options` are those of a `dot_general` of the two arrays."""
        # The gradients of a matrix's copies are added up in at least float32.
        copies = jnp.take(
            widen(matrices), self._owners, group_axis, mode="clip", indices_are_sorted=True
        )
        tiles = self._unless_empty(slots).reshape(self._count, self._length, *slots.shape[1:])
        numbers = ([axis + 1 for axis in contracted[0]], contracted[1]), ([0], [group_axis])
        products = lax.dot_general(tiles, copies.astype(matrices.dtype), numbers, **options)
        return self._unless_empty(products.reshape(self.slots, *products.shape[2:]))

    def _unless_empty(self, slots: jax.Array) -> jax.Array:
        """If all groups are empty, the repeated row is in none of them, and may hold anything."""
        return lax.select(self._has_rows, slots, jnp.zeros_like(slots))


def _numbers(stop: int) -> jax.Array:
    return lax.iota(jnp.int32, stop)


def _group_of(places: jax.Array, ends: jax.Array) -> jax.Array:
    return jnp.sum(places[:, None] >= ends[None, :-1], axis=1, dtype=jnp.int32)


def _taken(rows: jax.Array, indices: jax.Array) -> jax.Array:
    return rows.at[indices].get(mode="fill", fill_value=0, unique_indices=True)
