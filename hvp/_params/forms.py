"""The forms in which callers hand vectors over, and get them back: flat, block or tree."""

import collections
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from hvp._params.segments import Segment
from hvp._params.trees import Structure, is_array, list_paths, show_path
from hvp._runtime.caches import memoize


class LeafType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any

    @staticmethod
    def of(leaf: Any) -> "LeafType | None":
        """None for a leaf that is not an array."""
        if isinstance(leaf, jax.Array):
            return LeafType(leaf.shape, leaf.dtype)
        if is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
            return LeafType(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
        return None

    @property
    def is_inexact(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.inexact))


class ArrayForm(enum.Enum):
    FLAT = "(n,)"
    BLOCK = "(n, k)"


@dataclass(frozen=True)
class Template:
    """A tree form: a structure, its leaves' types, and the position of each segment in it."""

    structure: Structure
    types: tuple[LeafType | None, ...]
    positions: tuple[int, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.structure.treedef, self.types, self.positions))

    @property
    def is_one_array(self) -> bool:
        return self.structure.paths == ("",)

    def fill(self, counted: Sequence[jax.Array], place: Callable[..., jax.Array]) -> list[Any]:
        """All leaves, given those that count: zero for other arrays, None for the rest.

        `place(zeros, (path, shape))` shards the zeros.
        """

        def zeros(path: str, kind: LeafType | None) -> Any:
            if kind is None or kind.dtype == jax.dtypes.float0:
                return None
            return place(jnp.zeros(kind.shape, kind.dtype), (path, kind.shape))

        given = dict(zip(self.positions, counted, strict=True))
        leaves = enumerate(zip(self.structure.paths, self.types, strict=True))
        return [given[i] if i in given else zeros(*leaf) for i, leaf in leaves]


Form = ArrayForm | Template


def require_real(dtype: DTypeLike, what: str) -> None:
    if not any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"{what} must hold real numbers, but its dtype is {dtype}.")


@memoize
def match_tree(
    own: Template,
    segments: tuple[Segment, ...],
    structure: Structure,
    types: tuple[LeafType | None, ...],
    name: str,
) -> Template:
    """Find the leaves that count in a caller's tree, by path."""
    paths, own_paths = structure.paths, own.structure.paths
    if paths == own_paths:
        positions = own.positions
    elif _is_in_order(own.structure, structure) and len(paths) in (len(segments), len(own_paths)):
        positions = own.positions if len(paths) == len(own_paths) else tuple(range(len(paths)))
    else:
        index = {path: position for position, path in enumerate(paths)}
        known = set(own_paths)
        missing = [segment.path for segment in segments if segment.path not in index]
        strangers = [p for p, kind in zip(paths, types, strict=True) if kind and p not in known]
        faults = [f"it lacks {list_paths(missing)}"] if missing else []
        faults += [f"it has {list_paths(strangers)}, which params has not"] if strangers else []
        if len(index) < len(paths) or len(known) < len(own_paths):
            faults.append("two leaves have the same '/'-joined path")
        if faults:
            raise ValueError(
                f"{name} does not match params: {'; '.join(faults)}. Pass a tree like params, "
                f"or a flat array of shape ({sum(segment.size for segment in segments)},)."
            )
        positions = tuple(index[segment.path] for segment in segments)

    for segment, position in zip(segments, positions, strict=True):
        kind, what = types[position], f"{show_path(segment.path)} of {name}"
        if kind is None:
            raise TypeError(f"{what} must be an array of shape {segment.shape}, but is no array.")
        require_real(kind.dtype, what)
        if kind.shape != segment.shape:
            raise ValueError(f"{what} has shape {kind.shape}, but in params it is {segment.shape}.")
    return Template(structure, types, positions)


def _is_in_order(own: Structure, given: Structure) -> bool:
    """Whether a plain list is given for parameters that have an order, as PyTorch's have."""
    kinds, waiting = set(), [own.treedef]
    while waiting:
        kinds.add(((node := waiting.pop()).node_data() or (None,))[0])
        waiting += node.children()
    is_list = (given.treedef.node_data() or (None,))[0] in (list, tuple)
    is_flat = is_list and given.paths == tuple(map(str, range(len(given.paths))))
    return is_flat and collections.OrderedDict in kinds and dict not in kinds
