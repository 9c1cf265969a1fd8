"""The vector space that an operator acts on, and the way from callers' vectors into it and back."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from hvp._params.forms import ArrayForm, Form, LeafType, Template, match_tree, require_real
from hvp._params.layout import Layout
from hvp._params.pieces import Pieces, Vector
from hvp._params.segments import Segment
from hvp._params.trees import is_array, take_apart
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.devices import tied_sharding
from hvp._runtime.tensors import to_arrays
from hvp._runtime.types import Array, PyTree
from hvp._runtime.xla import is_top_level, is_traced

__all__ = ["Space", "Vector", "jit_on_mesh", "rebuild", "zero_vector"]


@dataclass(frozen=True)
class Space(Pieces):
    template: Template  # the tree form of the parameters; for NNX, of their `Param`s
    whole: Template | None = None  # all of an NNX object, if it has other variables

    @classmethod
    @functools.lru_cache(maxsize=128)
    def flat(cls, size: int, dtype: DTypeLike) -> "Space":
        """The space of plain arrays of one length."""
        dtype = np.dtype(dtype)
        template = Template(take_apart(0)[1], (LeafType((size,), dtype),), (0,))
        return cls(dtype, (Segment("", (size,)),), Layout(), template)

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.dtype, self.segments, self.template, self.layout))

    @property
    def positions(self) -> tuple[int, ...]:
        """Where each segment's leaf is among all the leaves of the parameters."""
        return (self.whole or self.template).positions

    @property
    def is_plain(self) -> bool:
        """Whether its vectors are just flat arrays, with no tree of parameters behind them."""
        return self.template.is_one_array and self.segments[0].shape == (self.size,)

    def is_shaped_like_params(self, array: Array) -> bool:
        return self.template.is_one_array and array.shape == self.segments[0].shape

    def is_flat_already(self, form: Form, arrays: Sequence[jax.Array]) -> bool:
        """Whether what `accept` returned is one flat array of the space's own type."""
        is_flat = form is ArrayForm.FLAT or (self.is_plain and form is self.template)
        return is_flat and arrays[0].dtype == self.dtype and not jax.typeof(arrays[0]).weak_type

    def to_vector(self, given: PyTree, name: str, *, block: bool = False) -> tuple[Vector, Form]:
        """Check a caller's vector and bring it into the library's form."""
        arrays, form = self.accept(given, name, block=block)
        return self.from_accepted(form, arrays), form

    def from_accepted(self, form: Form, arrays: Sequence[jax.Array]) -> Vector:
        """`from_form`, as a program of its own."""
        return _from_form(self, form, arrays)

    def from_vector(self, vector: Vector, form: Form) -> PyTree:
        """A vector in a caller's form: one that `to_vector` returned, or `self.template`."""
        return rebuild(form, _to_form(self, form, vector))

    def accept(self, given: PyTree, name: str, *, block: bool = False) -> tuple[list[Any], Form]:
        """Check a caller's vector, without computing. `from_form` takes what this returns."""
        given = to_arrays(given)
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
            return self._on_device([leaves[i] for i in tree.positions], tree, name), tree

        if given.dtype != self.dtype:
            require_real(given.dtype, name)
        form: Form
        if self.is_shaped_like_params(given):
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
        return self._on_device([given], form, name), form

    def from_form(self, form: Form, arrays: Sequence[jax.Array]) -> Vector:
        if form is ArrayForm.FLAT:
            return self.from_flat(arrays[0])
        if form is ArrayForm.BLOCK:
            return jax.vmap(self.from_flat, in_axes=1)(arrays[0])
        return self.from_leaves(arrays)

    def to_form(self, form: Form, vector: Vector) -> list[Any]:
        """The arrays of a vector in a caller's form. `rebuild` takes what this returns."""
        if isinstance(form, Template):
            leaves = map(self.layout.place, self.to_leaves(vector), (s.leaf for s in self.segments))
            return form.fill(list(leaves), self.layout.place)
        if form is ArrayForm.BLOCK:
            return [jax.vmap(self.to_flat, out_axes=1)(vector)]
        return [self.to_flat(vector)]

    def form_to_leaves(self, form: Form, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """`to_leaves(enter(...))`, without joining a tree only to cut it again."""
        if not isinstance(form, Template):
            return self.to_leaves(self.from_form(form, arrays))
        pairs = zip(self.segments, arrays, strict=True)
        return [s.masked(self.layout.place(x, s.leaf)) for s, x in pairs]

    def leaves_to_form(self, form: Form, leaves: Sequence[jax.Array]) -> list[Any]:
        """`to_form(from_leaves(...))`, likewise."""
        if not isinstance(form, Template):
            return self.to_form(form, self.from_leaves(leaves))
        counted = [x.astype(self.dtype) for x in self.form_to_leaves(form, leaves)]
        return form.fill(counted, self.layout.place)

    def untied(self, array: Array) -> Array:
        """A mesh cannot read what is tied to one device, as a GPU's tensor is, but by the host."""
        is_tied = self.layout.is_concrete and not is_traced(array) and tied_sharding(array)
        return np.asarray(jax.device_get(array)) if is_tied else array

    def _on_device(self, arrays: list[Any], form: Form, name: str) -> list[Any]:
        if self.is_global:
            processes.require_same(arrays, name, "Give all of them the same, or a global array.")

        def send(array: Any, segment: Segment) -> jax.Array:
            if isinstance(array := self.untied(array), jax.Array):
                return array
            array = np.array(array, self.dtype)
            if not (self.layout.is_concrete and isinstance(form, Template)):
                return jax.device_put(array)
            sharding = self.layout.sharding(segment.leaf)
            assert sharding is not None
            return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

        pairs = zip(arrays, self.segments, strict=False)
        return [send(x, segment) for x, segment in pairs]


def rebuild(form: Form, arrays: Sequence[Any]) -> Any:
    return form.structure.build(arrays) if isinstance(form, Template) else arrays[0]


def jit_on_mesh(function: Callable[..., Any], static_argnums: Any = 0) -> Callable[..., Any]:
    """`jit` for a function of a space and of arrays that need not be on its mesh yet."""
    compiled = jit(function, static_argnums=static_argnums)

    def call(space: Space, *arguments: PyTree) -> PyTree:
        if not (space.layout.is_concrete and is_top_level()):
            return compiled(space, *arguments)
        with jax.set_mesh(space.layout.mesh):
            return compiled(space, *arguments)

    return call


zero_vector = jit_on_mesh(Space.zeros)
_from_form = jit_on_mesh(Space.from_form, (0, 1))
_to_form = jit_on_mesh(Space.to_form, (0, 1))
