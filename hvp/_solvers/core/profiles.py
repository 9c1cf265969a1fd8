"""Telling rounding from a change, in a vector that may have been computed anew.

A right-hand side is often a gradient, whose last digits depend on the device and on the order of
the data. Rounding moves many entries by a little of their own size. A change moves some by more,
however small they are beside the others.
"""

import jax
import jax.numpy as jnp
import numpy as np

from hvp._params.space import Space, Vector
from hvp._runtime import checksums, processes
from hvp._runtime.caches import jit

Profile = list[list[list[float]]]
"""For each vector of a block, a sum with random signs and a size for each group of entries."""

_GROUPS = 128  # shared out among the leaves, each of which has at least one
_LEAST_SHARE = 1 / 16


def profile_of(space: Space, given: Vector) -> Profile:
    return list(processes.to_host(_profiles(space, given)).tolist())


def are_alike(saved: Profile, now: Profile, noise: float) -> bool:
    if np.shape(saved) != np.shape(now):
        return False
    for (was, size), (present, new_size) in zip(np.array(saved), np.array(now), strict=True):
        scale = np.maximum(size, new_size)
        counts = np.isfinite(scale) & (scale > 0)
        changes = np.abs(was[counts] - present[counts]) / scale[counts]
        # The fewer groups have changed, the less rounding there can have been.
        share = max(np.count_nonzero(changes) / max(len(changes), 1), _LEAST_SHARE)
        if changes.any() and np.median(changes[changes > 0]) > noise * share:
            return False
    return True


def _of_leaf(leaf: jax.Array, groups: int) -> jax.Array:
    hashes = checksums.places(leaf.shape)
    signed, unit = jnp.where(hashes >> 31 == 0, leaf, -leaf), jnp.abs(leaf).max(initial=0)
    squares = jnp.square(leaf / jnp.where(unit > 0, unit, 1))

    def of_group(number: jax.Array) -> jax.Array:
        is_member = hashes % groups == number
        total, energy = (jnp.where(is_member, x, 0).sum() for x in (signed, squares))
        return jnp.stack([total, unit * jnp.sqrt(energy)])

    return jax.lax.map(of_group, jnp.arange(groups, dtype=np.uint32))


def _of_block(space: Space, given: Vector) -> jax.Array:
    def of_vector(vector: Vector) -> jax.Array:
        groups = max(1, _GROUPS // len(space.segments))
        return jnp.concatenate([_of_leaf(leaf, groups) for leaf in space.by_segment(vector)]).T

    is_block = given[0].ndim > len(space.piece_shapes[0])
    return jax.vmap(of_vector)(given) if is_block else of_vector(given)[None]


_profiles = jit(_of_block, static_argnums=0)
