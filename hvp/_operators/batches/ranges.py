"""Whether a batch suits the scales of float16 that another batch's trial chose.

An overflow shows in the product. An underflow does not, so some entries of each residual are read
before it is narrowed, and compared with those of the trial.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators.narrowed import MOST_SHRINKING, is_in_range
from hvp._params.space import Vector
from hvp._runtime.caches import light_jit

_ENTRIES = 256  # that show a residual's size; reading all would take a kernel for each
# These are shares of the trial's largest entry. A softmax has many of both kinds, and its trial has
# shown that they do no harm. The gap between the two keeps chance from condemning a batch.
_FAINT, _LOST = 2.0**-14, 2.0**-22
_FEW = 4  # entries


class Usual(NamedTuple):
    """Each has a number for each residual."""

    typical: jax.Array  # the median of the sizes that are not zero, or 0 if it is sparse
    largest: jax.Array
    faint: jax.Array  # a count


@light_jit
def sizes(arrays: list[jax.Array]) -> jax.Array:
    """A row for each array."""

    def some(x: jax.Array) -> jax.Array:
        stride = max(x.size // _ENTRIES - 1, 1) | 1
        found = jax.lax.slice(x.ravel(), [0], [min(x.size, _ENTRIES * stride)], [stride])
        found = found.astype(np.float32)
        return jnp.pad(found, (0, missing)) if (missing := _ENTRIES - len(found)) else found

    def of_all(arrays: list[jax.Array]) -> jax.Array:
        joined = jax.lax.concatenate([jnp.zeros(0, np.float32), *map(some, arrays)], 0)
        return jnp.abs(joined).reshape(-1, _ENTRIES)

    # XLA can follow these slices, and JAX's types cannot.
    for mesh in {jax.typeof(x).sharding.mesh for x in arrays}:
        if mesh.explicit_axes:
            whole = jax.NamedSharding(mesh, jax.P())
            return jax.sharding.auto_axes(of_all, out_sharding=whole)(arrays)
    return of_all(arrays)


def _count_below(sizes: jax.Array, bounds: jax.Array) -> jax.Array:
    return jnp.sum((sizes > 0) & (sizes < bounds[:, None]), axis=1, dtype=np.int32)


@light_jit
def usual(sizes: jax.Array) -> Usual:
    counts, largest = jnp.sum(sizes > 0, axis=1, dtype=np.int32), sizes.max(axis=1)
    middles = jnp.take_along_axis(jnp.sort(sizes), _ENTRIES - 1 - counts[:, None] // 2, axis=1)
    typical = jnp.where(counts >= 2 * _FEW, middles[:, 0], 0)
    return Usual(typical, largest, _count_below(sizes, _FAINT * largest))


@functools.partial(light_jit, static_argnums=0)
def is_sound(
    is_block: bool, given: Vector, product: Vector, gain: jax.Array, sizes: jax.Array, usual: Usual
) -> jax.Array:
    test = functools.partial(is_in_range, gain)
    are_in_range = (jax.vmap(test) if is_block else test)(given, product)
    are_large = sizes.max(axis=1) * MOST_SHRINKING >= usual.typical
    are_whole = _count_below(sizes, _LOST * usual.largest) <= 2 * usual.faint + _FEW
    return are_in_range.all() & (are_large & are_whole).all()
