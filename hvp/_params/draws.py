"""Random vectors. An entry depends on its flat index alone, so sharding changes no result."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from hvp._params import vectors
from hvp._params.space import Space, Vector
from hvp._runtime.caches import light_jit
from hvp._runtime.types import Array

_MOST_INDICES = 2**32

Law = Callable[[jax.Array], jax.Array]  # from random bits to entries


def normal(space: Space, seed: Array, draw: int | jax.Array) -> Vector:
    """The Gaussian vector numbered `draw` in the sequence that two seed words fix."""
    return _sample(gaussian, space, seed, draw)


def signs(space: Space, seed: Array, draw: int | jax.Array) -> Vector:
    """Like `normal`, with entries ±1."""
    return _sample(sign, space, seed, draw)


def normal_block(space: Space, seed: Array, first: int | jax.Array, count: int) -> Vector:
    """The Gaussian vectors numbered from `first` on."""
    return jax.vmap(lambda draw: normal(space, seed, draw))(
        first + jnp.arange(count, dtype=jnp.int32)
    )


def sign_block(space: Space, seed: Array, first: int | jax.Array, count: int) -> Vector:
    return jax.vmap(lambda draw: signs(space, seed, draw))(
        first + jnp.arange(count, dtype=jnp.int32)
    )


def uneven_block(space: Space, seed: Array, first: int | jax.Array, count: int) -> Vector:
    """Vectors as long as those of signs, whose entries are uniform and so never cancel exactly."""

    def one(draw: jax.Array) -> Vector:
        vector = _sample(_uniform, space, seed, draw)
        return vectors.scale(math.sqrt(space.size) / vectors.norm(vector), vector)

    return jax.vmap(one)(first + jnp.arange(count, dtype=jnp.int32))


def _sample(law: Law, space: Space, seed: Array, draw: int | jax.Array) -> Vector:
    words = words_of(seed, draw)
    pieces: list[jax.Array] = []
    for number, start in enumerate(starts_of(space)):
        if pieces:
            # In turn, and with `start` as data, pieces of one shape share one small kernel. Left
            # alone, XLA joins them all in one, which is slow to compile.
            words, start, pieces[-1] = jax.lax.optimization_barrier((words, start, pieces[-1]))  # noqa: PLW2901
        pieces.append(piece(law, space, number, words, start))
    return space.masked(tuple(pieces))


def with_zeros(
    law: Law, space: Space, words: Array, place: Sharding | None
) -> tuple[Vector, Vector]:
    """A random vector and a zero one, outside jit and off any mesh.

    Pieces of one shape share a program. One for all of a large model's takes minutes to compile.
    """
    placed, starts = jax.device_put((words, starts_of(space)), place)
    pairs = [
        piece_and_zeros(law, space, space.first_like(i), placed, x) for i, x in enumerate(starts)
    ]
    random, zeros = zip(*pairs, strict=True)
    return random, zeros


@functools.partial(light_jit, static_argnums=(0, 1, 2))
def piece_and_zeros(
    law: Law, space: Space, number: int, words: jax.Array, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    random = piece(law, space, number, words, start)
    return random, jnp.zeros_like(random)


def words_of(seed: Array, draw: int | jax.Array) -> jax.Array:
    return jax.random.key_data(jax.random.fold_in(_key(seed), draw))


def starts_of(space: Space) -> tuple[np.uint32, ...]:
    """What tells each piece from the others of its shape."""
    numbers = tuple(map(np.uint32, range(len(space.piece_shapes))))
    return space.piece_starts if space.size < _MOST_INDICES else numbers


def piece(law: Law, space: Space, number: int, words: jax.Array, start: Any) -> jax.Array:
    """One piece of a vector, from `words_of` and `starts_of`, before any mask."""
    if space.size < _MOST_INDICES:
        bits = _hash(words, start + space.ranks(number))
    else:  # The indices have no room in 32 bits. Such a vector is always stored leaf by leaf.
        key = jax.random.fold_in(_key(words), start)
        bits = jax.random.bits(key, space.piece_shapes[number], np.uint32)
    return law(bits).astype(space.dtype)


def _key(words: Array) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")


def _hash(words: jax.Array, bits: jax.Array) -> jax.Array:
    """Three keyed rounds of MurmurHash3's finalizer.

    Threefry, which makes the key, would double the time to compile a solver of many pieces.
    """
    for word in (words[0], words[1], words[0] + words[1]):
        bits ^= word
        bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _uniform(bits: jax.Array) -> jax.Array:
    """The middles of 2²³ equal steps across (−1, 1)."""
    return ((bits >> 9).astype(np.float32) + 0.5) * 2.0**-22 - 1


def gaussian(bits: jax.Array) -> jax.Array:
    return math.sqrt(2) * jax.lax.erf_inv(_uniform(bits))


def sign(bits: jax.Array) -> jax.Array:
    return 1 - 2 * (bits >> 31).astype(np.float32)
