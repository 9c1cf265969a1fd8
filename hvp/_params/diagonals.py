"""Reading a diagonal matrix: a flat vector, or a tree like params whose leaves broadcast."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._params.forms import require_real
from hvp._params.segments import Segment
from hvp._params.selection import lineage
from hvp._params.space import Space, Vector, jit_on_mesh
from hvp._params.trees import is_array, list_paths, show_path, take_apart
from hvp._runtime import processes
from hvp._runtime.tensors import to_arrays
from hvp._runtime.types import PyTree


def is_diagonal(given: PyTree) -> bool:
    """Whether a shift or a scale is meant as more than one number."""
    given = to_arrays(given)
    return bool(given.ndim) if is_array(given) else not jax.tree_util.all_leaves([given or 0])


def read_diagonal(space: Space, given: PyTree, name: str) -> Vector:
    """A number higher up the tree stands for every leaf below it."""
    given = to_arrays(given)
    if is_array(given) and (given.shape == (space.size,) or not space.template.is_one_array):
        diagonal = space.to_vector(given, name)[0]
    else:
        leaves, structure = take_apart(given)
        by_path = dict(zip(structure.paths, map(space.untied, leaves), strict=True))
        own = (space.whole or space.template).structure.paths
        known = {ancestor for path in own for ancestor in lineage(path)}
        if strangers := [path for path, x in by_path.items() if path not in known and _is_real(x)]:
            raise ValueError(f"{name} has {list_paths(strangers)}, which params has not.")
        diagonal = _spread(space, [_entry(by_path, x, space.dtype, name) for x in space.segments])
    if not is_finite(space, diagonal):
        raise ValueError(f"{name} must be finite, but holds NaN or infinity.")
    return diagonal


def is_finite(space: Space, vector: Vector) -> bool:
    """A vector that is traced is taken on trust."""
    found = _is_finite(space, vector)
    return isinstance(found, jax.core.Tracer) or bool(processes.to_host(found))


def _is_real(leaf: object) -> bool:
    return is_array(leaf) or (isinstance(leaf, numbers.Real) and not isinstance(leaf, bool))


def _entry(by_path: dict[str, Any], segment: Segment, dtype: np.dtype, name: str) -> jax.Array:
    entry = next((by_path[path] for path in lineage(segment.path) if path in by_path), None)
    if entry is None or not _is_real(entry):
        raise ValueError(f"{name} has no number or array for {show_path(segment.path)}.")
    require_real(getattr(entry, "dtype", float), name)
    try:
        np.broadcast_to(np.empty(np.shape(entry), bool), segment.shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {np.shape(entry)} for {show_path(segment.path)}, which does not "
            f"broadcast to its shape {segment.shape}."
        ) from None
    return entry if isinstance(entry, jax.Array) else jax.device_put(np.array(entry, dtype))


@jit_on_mesh
def _spread(space: Space, entries: list[jax.Array]) -> Vector:
    pairs = zip(entries, space.segments, strict=True)
    return space.from_leaves([jnp.broadcast_to(entry, segment.shape) for entry, segment in pairs])


@jit_on_mesh
def _is_finite(space: Space, vector: Vector) -> jax.Array:
    return jnp.stack([jnp.isfinite(piece).all() for piece in vector]).all()
