"""The vector space that an operator acts on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._caches import jit
from hvp._params.forms import ArrayForm, Form, LeafType, Template, match_tree, require_real
from hvp._params.segments import Segment
from hvp._params.trees import is_array, take_apart

Vector = tuple[jax.Array, ...]
"""A vector inside the library: one flat array, or one part for each segment when the parameters
are sharded. A block of vectors has one more axis, in front, on every piece."""


@dataclass(frozen=True)
class Space:
    dtype: np.dtype
    segments: tuple[Segment, ...]
    template: Template  # the tree form of the parameters; for NNX, of their `Param`s
    shardings: tuple[Any, ...] | None = None  # one for each segment; None on a single device
    whole: Template | None = None  # all of an NNX object, if it has other variables

    @classmethod
    def flat(cls, size: int, dtype: Any) -> "Space":
        """The space of plain arrays of one length."""
        dtype = np.dtype(dtype)
        template = Template(take_apart(0)[1], (LeafType((size,), dtype),), (0,))
        return cls(dtype, (Segment("", (size,)),), template)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.dtype, self.segments, self.template, self.shardings))

    @cached_property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    @property
    def positions(self) -> tuple[int, ...]:
        """Where each segment's leaf is among all the leaves of the parameters."""
        return (self.whole or self.template).positions

    @property
    def vector_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def piece_shapes(self) -> tuple[tuple[int, ...], ...]:
        if self.shardings is None:
            return ((self.size,),)
        return tuple(segment.part_shape for segment in self.segments)

    def zeros(self) -> Vector:
        return self.constrain(tuple(jnp.zeros(shape, self.dtype) for shape in self.piece_shapes))

    def constrain(self, vector: Vector) -> Vector:
        """Lay a vector, or a block of them, out over the devices like the parameters."""
        if self.shardings is None:
            return vector
        return tuple(map(_shard_like, vector, self.segments, self.shardings))

    def to_parts(self, vector: Vector) -> list[jax.Array]:
        """One array for each segment."""
        return self._cut(vector[0]) if self.shardings is None else list(vector)

    def from_parts(self, parts: Sequence[jax.Array]) -> Vector:
        parts = [part.astype(self.dtype) for part in parts]
        return (_join(parts),) if self.shardings is None else self.constrain(tuple(parts))

    def to_flat(self, vector: Vector) -> jax.Array:
        return vector[0] if self.shardings is None else _join(vector)

    def from_flat(self, flat: jax.Array) -> Vector:
        flat = flat.astype(self.dtype)
        return (flat,) if self.shardings is None else self.from_parts(self._cut(flat))

    def to_leaves(self, vector: Vector) -> list[jax.Array]:
        """The leaves that count, each in its full shape."""
        return list(map(Segment.place, self.segments, self.to_parts(vector)))

    def from_leaves(self, leaves: Sequence[jax.Array]) -> Vector:
        return self.from_parts(list(map(Segment.pick, self.segments, leaves)))

    def to_vector(self, given: Any, name: str, *, block: bool = False) -> tuple[Vector, Form]:
        """Check a caller's vector and bring it into the library's form."""
        arrays, form = self.accept(given, name, block=block)
        return _enter(self, form, arrays), form

    def from_vector(self, vector: Vector, form: Form) -> Any:
        """A vector in a caller's form: one that `to_vector` returned, or `self.template`."""
        return rebuild(form, _leave(self, form, vector))

    def accept(self, given: Any, name: str, *, block: bool = False) -> tuple[list[Any], Form]:
        """Check a caller's vector, without computing. `enter` takes what this returns."""
        if not is_array(given):
            leaves, structure = take_apart(given)
            leaves = [np.float64(leaf) if type(leaf) is float else leaf for leaf in leaves]
            types = tuple(map(LeafType.of, leaves))
            if not any(types):
                raise TypeError(
                    f"{name} must be an array of shape ({self.size},) or a tree of arrays like "
                    f"params, but is a {type(given).__name__}."
                )
            tree = match_tree(self.whole or self.template, self.segments, structure, types, name)
            return [self._on_device(leaves[position]) for position in tree.positions], tree

        if given.dtype != self.dtype:
            require_real(given.dtype, name)
        is_one_array = len(self.segments) == 1 and self.template.is_one_array
        form: Form
        if is_one_array and given.shape == self.segments[0].shape:
            form = self.template
        elif given.shape == (self.size,):
            form = ArrayForm.FLAT
        elif block and given.ndim == 2 and given.shape[0] == self.size:
            form = ArrayForm.BLOCK
        else:
            shapes = f"({self.size},)" + (f" or ({self.size}, k)" if block else "")
            raise ValueError(
                f"{name} has shape {given.shape}, but {self.size} entries of params count. Pass "
                f"an array of shape {shapes}, or a tree like params."
            )
        return [self._on_device(given)], form

    def enter(self, form: Form, arrays: Sequence[jax.Array]) -> Vector:
        if form is ArrayForm.FLAT:
            return self.from_flat(arrays[0])
        if form is ArrayForm.BLOCK:
            return jax.vmap(self.from_flat, in_axes=1)(arrays[0])
        return self.from_leaves(arrays)

    def leave(self, form: Form, vector: Vector) -> list[Any]:
        """The arrays of a vector in a caller's form. `rebuild` takes what this returns."""
        if isinstance(form, Template):
            return form.fill(self.to_leaves(vector))
        if form is ArrayForm.BLOCK:
            return [jax.vmap(self.to_flat, out_axes=1)(vector)]
        return [self.to_flat(vector)]

    def enter_to_leaves(self, form: Form, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """`to_leaves(enter(...))`, without joining a tree only to cut it again."""
        if not isinstance(form, Template):
            return self.to_leaves(self.enter(form, arrays))
        return [s.place(s.pick(x)) for s, x in zip(self.segments, arrays, strict=True)]

    def leave_from_leaves(self, form: Form, leaves: Sequence[jax.Array]) -> list[Any]:
        """`leave(from_leaves(...))`, likewise."""
        if not isinstance(form, Template):
            return self.leave(form, self.from_leaves(leaves))
        return form.fill([x.astype(self.dtype) for x in self.enter_to_leaves(form, leaves)])

    def _on_device(self, array: Any) -> Any:
        if isinstance(array, jax.Array):
            return array
        return jax.device_put(np.array(array, self.dtype))

    def _cut(self, flat: jax.Array) -> list[jax.Array]:
        stops = itertools.accumulate(segment.size for segment in self.segments)
        return [
            jax.lax.slice(flat, (stop - segment.size,), (stop,)).reshape(segment.part_shape)
            for segment, stop in zip(self.segments, stops, strict=True)
        ]


def rebuild(form: Form, arrays: Sequence[Any]) -> Any:
    return form.structure.build(arrays) if isinstance(form, Template) else arrays[0]


def _join(parts: Sequence[jax.Array]) -> jax.Array:
    return jax.lax.concatenate([_gather(part).reshape(-1) for part in parts], 0)


def _gather(part: jax.Array) -> jax.Array:
    sharding = jax.typeof(part).sharding
    if not sharding.mesh.explicit_axes:
        return part
    return jax.sharding.reshard(part, sharding.update(spec=jax.P()))


def _shard_like(piece: jax.Array, segment: Segment, sharding: Any) -> jax.Array:
    if not isinstance(sharding, jax.NamedSharding) or segment.mask is not None:
        return piece
    block_axes = (None,) * (piece.ndim - len(segment.shape))
    sharding = sharding.update(spec=jax.P(*block_axes, *sharding.spec))
    if sharding.mesh.explicit_axes:
        return jax.sharding.reshard(piece, sharding)
    return jax.lax.with_sharding_constraint(piece, sharding)


_enter = jit(Space.enter, static_argnums=(0, 1))
_leave = jit(Space.leave, static_argnums=(0, 1))
