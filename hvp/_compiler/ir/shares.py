"""How much of a value each device holds.

On a mesh's Explicit axes, the value's type says so. On Auto axes only XLA knows, so we estimate it
from the shape: a value shaped like a parameter is split like that parameter, and a value with a
batch axis is split like the batch.

That estimate leaves out the weights that XLA gathers for a moment.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import jax

from hvp._compiler.ir.graph import Atom, bytes_of
from hvp._params.layout import Layout, sharding_of, ways_of

Extents = tuple[int, ...]


@dataclass(frozen=True)
class Shares:
    by_extents: tuple[tuple[Extents, int], ...] = ()  # into how many ways such arrays are split
    by_axis: tuple[tuple[int, int], ...] = ()  # the same, for the lengths of the data's split axes

    @staticmethod
    def of(layout: Layout, arrays: Sequence[jax.Array], owners: Sequence[int]) -> "Shares":
        if not layout.mesh.auto_axes:
            return Shares()
        by_extents: dict[Extents, int] = {}
        by_axis: dict[int, int] = {}
        for array, owner in zip(arrays, owners, strict=True):
            sharding, shape = sharding_of(array), array.shape
            ways = layout.mesh.size if layout.is_open else ways_of(sharding)
            # A scan over stacked layers sees them one at a time.
            for seen in (shape, shape[1:]) if owner == 0 and len(shape) > 2 else (shape,):
                by_extents[_extents(seen)] = min(ways, by_extents.get(_extents(seen), ways))
            if owner and ways > 1 and sharding is not None and shape:
                shard = (0, *shape[1:]) if layout.is_open else sharding.shard_shape(shape)
                by_axis.update((a, ways) for a, b in zip(shape, shard, strict=True) if a != b)
        return Shares(tuple(by_extents.items()), tuple(by_axis.items()))

    def bytes_of(self, atom: Atom) -> int:
        whole = bytes_of(atom)
        return whole and whole // self._ways(atom.aval)

    @cached_property
    def _known(self) -> dict[Extents, int]:
        return dict(self.by_extents)

    def _ways(self, aval: jax.core.ShapedArray) -> int:
        typed = ways_of(aval.sharding) if any(aval.sharding.spec) else 1
        if not self.by_extents:
            return typed
        along = (ways for length, ways in self.by_axis if any(n % length == 0 for n in aval.shape))
        return max(typed, self._known.get(_extents(aval.shape)) or max(along, default=1))


def _extents(shape: Sequence[int]) -> Extents:
    """The same for an array and its transposes."""
    return tuple(sorted(extent for extent in shape if extent != 1))
