"""One call by the user: its functions, parameters and arguments, split into arrays and the rest."""

import gc
import random
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from hvp._compiler.config import Target
from hvp._compiler.frontend.guard import Summary, summarize
from hvp._compiler.ir.graph import Name
from hvp._compiler.ir.structure import content_of
from hvp._params.layout import sharding_of
from hvp._params.segments import Segment
from hvp._params.selection import space_of
from hvp._params.space import Vector
from hvp._params.trees import is_array, list_paths, take_apart
from hvp._runtime import notice, processes, residency
from hvp._runtime.caches import Recent
from hvp._runtime.devices import to_device
from hvp._runtime.types import Array, Function, PyTree, Wrt
from hvp._runtime.xla import is_top_level

Built = TypeVar("Built")


class Frozen(NamedTuple):
    """In a PyTorch loss's arguments, it marks an array that is a parameter and does not count."""

    array: jax.Array


class Translated(NamedTuple):
    """As one of a call's arguments, it marks a PyTorch loss, whose tables are widened too."""

    shared: list[jax.Array | Frozen]  # by all batches


class Call:
    """`arrays` are the inputs of every graph, and `counted` the positions of the parameters."""

    def __init__(
        self,
        functions: dict[str, Function],
        params: PyTree,
        args: Sequence[PyTree],
        wrt: Wrt,
        beside: jax.NamedSharding | None = None,
    ) -> None:
        """`beside` is the sharding of data that is yet to come."""
        require_functions(functions)
        self.functions = functions
        self.is_translated = any(type(x) is Translated for x in args)
        taken = [take_apart(container) for container in (params, *args)]
        if residency.demand.is_active:
            for owner, (leaves, _) in enumerate(taken):
                residency.refuse_host_arrays(leaves, "the arguments" if owner else "params")
        self._structures = [structure for _, structure in taken]
        given = [sharding_of(leaf) for leaves, _ in taken[1:] for leaf in leaves]
        self.space = space_of(*taken[0], wrt, beside=[*given, beside])
        # A Python float that does not count stays static.
        own, paths = taken[0][0], self._structures[0].paths
        floats = [i for i in self.space.positions if not is_array(own[i])]
        self._float_paths = [paths[position] for position in floats]
        for position in floats:
            own[position] = to_device(own[position])

        self.arrays: list[jax.Array] = []
        self.owners: list[int] = []  # for each array: 0 if it is in params, i + 1 if in args[i]
        self._leaves: list[list[Any]] = []  # with a _Slot in place of each array
        for owner, (leaves, _) in enumerate(taken):
            self._leaves.append([self._set_aside(leaf, owner) for leaf in leaves])
        self.counted = [self._leaves[0][i].index for i in self.space.positions]
        self.types = tuple(map(jax.typeof, self.arrays))
        self.target = Target.of(self.arrays[self.counted[0]])
        if self.space.layout.mesh is not None:
            self.target = self.target.on_mesh(self.space.layout, self.arrays, self.owners)

    @property
    def names(self) -> list[Name]:
        """Of the arrays, as the inputs of a graph."""
        counted = set(self.counted)
        return ["parameters" if i in counted else "data" for i in range(len(self.arrays))]

    @property
    def weights(self) -> frozenset[int]:
        """The positions of all parameters among the arrays, whether they count or not."""
        roles = zip(self._leaves[0], self._structures[0].roles, strict=True)
        found = [leaf for leaf, role in roles if role.is_trainable]
        if self.is_translated:
            args = [x.build(own) for x, own in zip(self._structures, self._leaves, strict=True)][1:]
            marked = jax.tree.leaves(args, lambda x: type(x) is Frozen)
            found += [x.array for x in marked if type(x) is Frozen]
        return frozenset(x.index for x in found if type(x) is _Slot)

    @staticmethod
    def is_traced_argument(leaf: object) -> bool:
        if isinstance(leaf, np.integer | np.bool_):
            return False  # static like Python's own, since they may set a shape or choose a branch
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.dtype.kind not in "OSUMm"
        return isinstance(leaf, jax.Array | float)

    def _set_aside(self, leaf: object, owner: int) -> object:
        """Moves an array to `arrays`, and returns its slot. Any other leaf is returned as it is."""
        if not isinstance(leaf, jax.Array):
            if not self.is_traced_argument(leaf) or (owner == 0 and not is_array(leaf)):
                return leaf
            leaf = to_device(leaf)
        self.arrays.append(leaf)
        self.owners.append(owner)
        return _Slot(len(self.arrays) - 1)

    def rebuild(self, arrays: Sequence[Array]) -> list[PyTree]:
        """Fresh copies of params and of each argument, around other arrays."""
        return [
            structure.build([arrays[x.index] if type(x) is _Slot else x for x in leaves])
            for structure, leaves in zip(self._structures, self._leaves, strict=True)
        ]

    def count_outputs(self, size: int) -> None:
        """Extend the space by one last piece, which stands for the first function's outputs."""
        space = self.space
        place = space.layout.sharding() if space.layout.is_concrete else None
        zeros = jax.device_put(np.zeros(size, space.dtype), place)
        self.counted.append(len(self.arrays))
        self.arrays.append(zeros)
        self.owners.append(0)
        self.types += (jax.typeof(zeros),)
        layout = replace(space.layout, apart=(*space.layout.apart, len(space.segments)))
        segments = (*space.segments, Segment("the outputs", (size,)))
        self.space = replace(space, segments=segments, layout=layout)

    def like_params(self, vector: Vector) -> Vector:
        """A vector that is sharded like the parameters, also where the layout cannot tell how."""
        if not self.space.layout.is_open:
            return vector
        leaves = [self.arrays[i] for i in self.counted]
        return self.space.follow(vector, self.space.from_leaves(leaves))

    def recall(
        self, options: Hashable, build: Callable[[], tuple[Built, list[jax.Array]]]
    ) -> tuple[Built, list[jax.Array]]:
        """What `build` returns (something traced, and its data), reused while it is still good."""
        try:
            built, data = self._recall(options, build)
        except jax.errors.JAXTypeError as error:
            if self._float_paths:
                error.add_note(
                    f"The Python floats {list_paths(self._float_paths)} of params count, so they "
                    "are traced. Leave out with wrt those that are settings."
                )
            raise
        if processes.is_global([data, self.arrays]):
            processes.require_same(
                [*data, *self.arrays],
                "An array that the loss reads, and that is not on the mesh,",
                "Join each process's own data with jax.make_array_from_process_local_data, or "
                "pass it to from_batches with sharding=.",
            )
        return built, data

    def _recall(
        self, options: Hashable, build: Callable[[], tuple[Built, list[jax.Array]]]
    ) -> tuple[Built, list[jax.Array]]:
        statics = [x for leaves in self._leaves for x in leaves if type(x) is not _Slot]
        statics += [item for structure in self._structures for item in structure.statics]
        # Under a transformation a trace also depends on the named axes, which no key can see.
        summary = summarize([*self.functions.values(), *statics]) if is_top_level() else None
        if summary is None:
            return _built(build)
        key = _Key(
            options,
            self.space,
            self.target,
            self.types,
            tuple(structure.treedef for structure in self._structures),
            tuple(type(x) is _Slot for leaves in self._leaves for x in leaves),
            _jax_settings(),
            summary.key,
        )
        cached = _traces.get(key)
        if cached is not None and cached.contents == summary.contents:
            return cached.built, cached.data(summary)
        generators = _global_generators()
        built, data = _built(build)
        if generators == _global_generators():
            _traces.put(key, _CachedTrace(key, summary, built, data))
        return built, data


def require_functions(functions: dict[str, Function]) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(
                f"{name} must be a function, but is a {type(function).__name__}. Pass the "
                "function itself, not its value, and before params."
            )


def _built(build: Callable[[], Built]) -> Built:
    # Tracing makes millions of objects, and searching them for cycles would add a quarter to it.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with notice.compiling():
            return build()
    finally:
        if was_collecting:
            gc.enable()


def shared_copy(data: Array) -> jax.Array:
    """Closed-over data on the device. All living traces of the same NumPy data share one copy."""
    if isinstance(data, jax.Array | jax.Ref) or np.ndim(data) == 0:
        return to_device(data)
    key = content_of(data), jax.default_device.value, _jax_settings()
    if (copy := _copies.get(key)) is None:
        copy = to_device(data)
        if not isinstance(copy, jax.core.Tracer) and not copy.committed:
            _copies[key] = copy
    return copy


@dataclass(slots=True)
class _Slot:
    index: int


class _Key:
    """A long tuple that is hashed once."""

    def __init__(self, *parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and other._parts == self._parts


class _CachedTrace:
    """A trace. It does not keep the user's arrays alive, and is dropped when one of them dies."""

    def __init__(self, key: _Key, summary: Summary, built: Any, data: list[jax.Array]) -> None:
        self.built, self.contents = built, summary.contents
        places = {id(item): _Slot(index) for index, item in enumerate(summary.pinned)}
        self._data = [places.get(id(item), item) for item in data]

        def watch(item: object) -> object:
            try:
                return weakref.ref(item, lambda _: _traces.discard(key))
            except TypeError:
                return item  # held instead, so that its id stays its own

        self._watched = [watch(item) for item in summary.pinned]

    def data(self, summary: Summary) -> list[Any]:
        return [summary.pinned[x.index] if type(x) is _Slot else x for x in self._data]


_traces: Recent[_CachedTrace] = Recent(32)
_copies: weakref.WeakValueDictionary[Hashable, jax.Array] = weakref.WeakValueDictionary()


def _jax_settings() -> Hashable:
    config: Any = jax.config
    return (
        config.jax_enable_x64,
        config.jax_default_matmul_precision,
        config.jax_default_prng_impl,
        config.jax_threefry_partitionable,
        config.jax_numpy_dtype_promotion,
        config.jax_numpy_rank_promotion,
        jax.sharding.get_abstract_mesh(),
    )


def _global_generators() -> Hashable:
    """A loss that draws from these gives another trace each time, so none is reused."""
    return random.getstate(), repr(np.random.get_state(legacy=False))  # noqa: NPY002
