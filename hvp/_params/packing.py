"""Vectors and trees as the entries of a saved file, and back."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._params.forms import LeafType, Template
from hvp._params.layout import Layout
from hvp._params.segments import Mask, Segment
from hvp._params.space import Space, Vector
from hvp._params.trees import take_apart
from hvp._runtime import processes
from hvp._runtime.types import PyTree


def pack_tree(name: str, tree: PyTree) -> dict[str, Any]:
    """The header lists the paths under `name`, and leaf i is the array `name.i`."""
    if tree is None:
        return {name: None}
    leaves, structure = take_apart(tree)
    kept = [
        (path, np.asarray(processes.to_host(leaf)))
        for path, leaf in zip(structure.paths, leaves, strict=True)
        if jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    # An .npz file cannot name bfloat16.
    wide = [leaf if leaf.itemsize >= 4 else leaf.astype(np.float32) for _, leaf in kept]
    return {name: [path for path, _ in kept]} | {f"{name}.{i}": a for i, a in enumerate(wide)}


def unpack_tree(name: str, saved: dict[str, Any]) -> Any:
    if (paths := saved[name]) is None:
        return None
    return _by_path(paths, [saved[f"{name}.{i}"] for i in range(len(paths))])


def _by_path(paths: Sequence[str], leaves: Sequence[Any]) -> Any:
    if len(set(paths)) < len(paths):
        raise ValueError("two leaves have the same '/'-joined path")
    return leaves[0] if list(paths) == [""] else dict(zip(paths, leaves, strict=True))


def flat_on_host(vector: Vector, space: Space) -> np.ndarray:
    """A vector, or each one of a block, joined on the host, so that no device holds it whole."""
    pieces = [np.asarray(processes.to_host(piece)) for piece in vector]
    front = pieces[0].shape[: pieces[0].ndim - len(space.piece_shapes[0])]
    apart = dict(zip(reversed(space.layout.apart), reversed(pieces), strict=False))
    parts, start = [], 0
    for i, segment in enumerate(space.segments):
        if i not in apart:
            parts.append(pieces[0][..., start : start + segment.size])
            start += segment.size
        elif segment.mask is None:
            parts.append(apart[i].reshape(*front, segment.size))
        else:
            parts.append(apart[i][..., np.broadcast_to(segment.mask.to_array(), segment.shape)])
    return np.concatenate(parts, axis=-1)


def recut(vector: Vector, source: Space, goal: Space) -> tuple[np.ndarray, ...]:
    """A vector or a block in the pieces of another layout. The device need not fit both."""
    flat = flat_on_host(vector, source)
    stops, front = np.cumsum([segment.size for segment in goal.segments]), flat.shape[:-1]
    if goal.is_one_flat_array:
        return (flat,)
    parts = dict(enumerate(np.split(flat, stops[:-1], axis=-1)))

    def leaf(i: int) -> np.ndarray:
        segment, part = goal.segments[i], parts.pop(i)
        if segment.mask is None:
            return part.reshape(*front, *segment.shape)
        whole = np.zeros((*front, *segment.shape), flat.dtype)
        whole[..., np.broadcast_to(segment.mask.to_array(), segment.shape)] = part
        return whole

    apart = tuple(map(leaf, goal.layout.apart))
    return (np.concatenate(list(parts.values()), axis=-1), *apart) if parts else apart


def pack_space(space: Space) -> dict[str, Any]:
    """The leaves that the entries of a flat vector belong to."""
    entries: dict[str, Any] = {"dtype": space.dtype.name, "segments": []}
    for i, segment in enumerate(space.segments):
        entries["segments"].append({"path": segment.path, "shape": list(segment.shape)})
        if segment.mask is not None:
            entries[f"mask.{i}"] = segment.mask.to_array()
    return entries


def unpack_space(saved: dict[str, Any]) -> Space:
    masks = (saved.get(f"mask.{i}") for i in itertools.count())
    segments = tuple(
        Segment(entry["path"], tuple(entry["shape"]), None if mask is None else Mask.of(mask))
        for entry, mask in zip(saved["segments"], masks, strict=False)
    )
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(saved["dtype"]))
    order, structure = take_apart(_by_path([s.path for s in segments], range(len(segments))))
    types = tuple(LeafType(segments[i].shape, dtype) for i in order)
    return Space(
        dtype, segments, Layout(), Template(structure, types, tuple(np.argsort(order).tolist()))
    )


def pack_block(name: str, block: Vector | None, space: Space) -> dict[str, Any]:
    """An `(n, k)` array, and its space."""
    return {name: None if block is None else flat_on_host(block, space).T} | pack_space(space)


def unpack_block(name: str, saved: dict[str, Any]) -> dict[str, Any]:
    """The fields `_block` and `_space` of a result."""
    space = unpack_space(saved)
    if (columns := saved[name]) is None:
        return {"_block": None, "_space": space}
    if columns.ndim != 2 or len(columns) != space.size:
        raise ValueError(f"{name} has shape {columns.shape}, for {space.size} entries")
    return {"_block": (columns.T,), "_space": space}
