"""A `while_loop` that carries its scalars side by side in one array for each dtype.

On a GPU, XLA gives most scalars of a loop a kernel and a copy of their own. That is half of the
kernels of a MINRES step, and beside a short product it is their number that sets the time.
"""

import collections
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from hvp._runtime.types import PyTree

_Packed = tuple[dict[int, jax.Array], list[jax.Array]]  # the other leaves by position, the packs


def is_faster() -> bool:
    return jax.default_backend() == "gpu"


def while_loop(
    is_running: Callable[[PyTree], jax.Array], step: Callable[[PyTree], PyTree], start: PyTree
) -> PyTree:
    leaves, structure = jax.tree.flatten(start)
    groups = collections.defaultdict[np.dtype, list[int]](list)
    for position, leaf in enumerate(leaves):
        if leaf.ndim == 0:
            groups[np.dtype(np.int32) if leaf.dtype == bool else leaf.dtype].append(position)

    def pack(state: PyTree) -> _Packed:
        rest = dict(enumerate(jax.tree.leaves(state)))
        packs = [jnp.stack([rest.pop(i).astype(kind) for i in x]) for kind, x in groups.items()]
        return rest, packs

    def unpack(packed: _Packed) -> PyTree:
        found = dict(packed[0])
        for positions, array in zip(groups.values(), packed[1], strict=True):
            found |= {i: array[n].astype(leaves[i].dtype) for n, i in enumerate(positions)}
        return jax.tree.unflatten(structure, [found[i] for i in range(len(leaves))])

    def packed_step(packed: _Packed) -> _Packed:
        return pack(step(unpack(packed)))

    return unpack(jax.lax.while_loop(lambda x: is_running(unpack(x)), packed_step, pack(start)))
