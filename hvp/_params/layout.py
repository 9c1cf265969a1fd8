"""How a vector is cut into pieces, and where the pieces lie.

One flat array is fastest, and a solver's programs grow with the number of pieces. A leaf gets a
piece of its own only if it is sharded, or if it is a large leaf of a model so large that no
temporary may have the size of a whole vector.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from hvp._params.segments import Leaf, Segment
from hvp._runtime.devices import default_memory_limit

LARGE_MODEL = 2**27  # entries
LARGE_LEAF = 2**16
_LONGEST_AXIS = 2**31 - 1  # that kernels and cuBLAS can index
_FEWEST_FLAT_VECTORS = 11  # in the default limit, so each is about a sixteenth of a GPU
_SMALLEST_WORTH_SHARDING = 2**10

AnyMesh: TypeAlias = Any  # a Mesh, or under jit an AbstractMesh
Axes: TypeAlias = str | tuple[str, ...] | None  # one entry of a PartitionSpec


@dataclass(frozen=True)
class Layout:
    apart: tuple[int, ...] = ()  # the segments that are leaf-shaped pieces, after the flat one
    mesh: AnyMesh = None  # None on one device
    shardings: tuple[tuple[Leaf, NamedSharding], ...] = ()  # of the leaves that are split

    @staticmethod
    def choose(
        segments: Sequence[Segment],
        mesh: AnyMesh,
        shardings: Sequence[tuple[Leaf, Any]],
        is_huge: bool | None = None,
    ) -> "Layout":
        layout = Layout((), mesh, tuple(pair for pair in shardings if _is_split(pair[1])))
        if is_huge is None:
            size = sum(segment.size for segment in segments)
            is_huge = size >= LARGE_MODEL and size > longest_flat_vector()

        def is_apart(segment: Segment) -> bool:
            return (
                segment.leaf in layout._by_leaf
                or (layout.is_open and segment.size >= _SMALLEST_WORTH_SHARDING)
                or (is_huge and segment.mask is None and segment.size >= LARGE_LEAF)
            )

        return replace(layout, apart=tuple(i for i, s in enumerate(segments) if is_apart(s)))

    @property
    def is_open(self) -> bool:
        """Whether XLA decides the shardings: under jit, no array tells how Auto axes split it."""
        return self.mesh is not None and not self.is_concrete and bool(self.mesh.auto_axes)

    @property
    def is_concrete(self) -> bool:
        return isinstance(self.mesh, Mesh)

    @functools.cached_property
    def _by_leaf(self) -> dict[Leaf, NamedSharding]:
        return dict(self.shardings)

    def sharding(self, leaf: Leaf | None = None) -> NamedSharding | None:
        """A leaf's sharding, or without one that of an array that each device holds whole."""
        if self.mesh is None:
            return None
        return (leaf and self._by_leaf.get(leaf)) or NamedSharding(self.mesh, PartitionSpec())

    def ways(self, leaf: Leaf) -> int:
        """Into how many shards a leaf is split. Where XLA decides, assume one for each device."""
        return _ways(self.mesh) if self.is_open else ways_of(self.sharding(leaf))

    def place(self, array: jax.Array, leaf: Leaf | None = None) -> jax.Array:
        """Under jit, shard an array like a leaf. Any further axes are in front, and stay whole."""
        sharding = self.sharding(leaf)
        if sharding is None:
            return array
        mesh = sharding.mesh
        spec = [None] * (array.ndim - len(leaf[1]) if leaf else 0) + list(sharding.spec)
        if mesh.explicit_axes:
            array = jax.sharding.reshard(array, _along(mesh, spec, mesh.explicit_axes))
        if mesh.auto_axes and not (self.is_open and leaf):
            array = jax.lax.with_sharding_constraint(array, _along(mesh, spec, mesh.auto_axes))
        return array


@functools.cache
def longest_flat_vector() -> int:
    """In float32 entries. Several processes must agree on it, whatever memory each one has."""
    if jax.process_count() > 1:
        return 0
    limit, _ = default_memory_limit(jax.devices()[0])
    return min(limit // (4 * _FEWEST_FLAT_VECTORS), _LONGEST_AXIS)


def sharding_of(leaf: object) -> NamedSharding | None:
    """What is known of an array's sharding, if it lies on a mesh of several devices."""
    if not isinstance(leaf, jax.Array):
        return None
    sharding = jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else leaf.sharding
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return None
    return sharding if _ways(sharding.mesh) > 1 or sharding.mesh.explicit_axes else None


def gathered(array: jax.Array) -> jax.Array:
    """Under jit, an array that can be sliced and reshaped freely, which Explicit axes forbid."""
    sharding = jax.typeof(array).sharding
    if not _is_split(sharding):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))


def mesh_of(shardings: Sequence[NamedSharding | None]) -> AnyMesh:
    """The mesh of a computation on arrays with these shardings."""
    meshes = [sharding.mesh for sharding in shardings if sharding is not None]
    # One traced array is enough to leave shardings unknown.
    return next((mesh for mesh in meshes if not isinstance(mesh, Mesh)), next(iter(meshes), None))


def ways_of(sharding: NamedSharding | None) -> int:
    """Into how many different shards an array is split."""
    if sharding is None:
        return 1
    return math.prod(sharding.mesh.shape[name] for entry in sharding.spec for name in _names(entry))


def _ways(mesh: AnyMesh) -> int:
    kinds = zip(mesh.axis_sizes, mesh.axis_types, strict=True)
    return math.prod(size for size, kind in kinds if kind != AxisType.Manual)


def _is_split(sharding: NamedSharding | None) -> bool:
    return sharding is not None and any(map(_names, sharding.spec))


def _names(entry: Axes) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _along(mesh: AnyMesh, spec: Sequence[Axes], axes: Sequence[str]) -> NamedSharding:
    kept = (tuple(name for name in _names(entry) if name in axes) or None for entry in spec)
    return NamedSharding(mesh, PartitionSpec(*kept))
