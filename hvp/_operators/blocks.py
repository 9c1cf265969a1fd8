"""A function of one vector, applied to each vector of a block."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from hvp._params.space import Vector
from hvp._params.vectors import row
from hvp._runtime.caches import light_jit

Multiply = Callable[[Vector], Vector]


def for_each(
    multiply: Multiply,
    given: Vector,
    is_block: bool,
    most: int | None = None,
    traceable: bool = True,
) -> Vector:
    """A block goes at most `most` vectors at a time, from one call site, so it is compiled once."""
    if not is_block:
        return multiply(given)
    if not traceable:
        return stacked([multiply(vector) for vector in rows(given)]) or given
    if most != 1 or len(given[0]) == 0:
        try:
            return _vectorized(multiply, given, most or len(given[0]))
        except NotImplementedError:
            pass  # some operation, such as `ragged_dot`, has no rule for `vmap`
    return jax.lax.map(multiply, given)


row_of = light_jit(row)


@light_jit
def rows(block: Vector) -> list[Vector]:
    return list(zip(*map(jnp.unstack, block), strict=True))


def _vectorized(multiply: Multiply, block: Vector, block_size: int) -> Vector:
    count = len(block[0])
    if count <= block_size:
        return jax.vmap(multiply)(block)
    rounds = -(-count // block_size)
    width = -(-count // rounds)

    def fold(piece: jax.Array) -> jax.Array:
        edges = [(0, rounds * width - count)] + [(0, 0)] * (piece.ndim - 1)
        return jnp.pad(piece, edges).reshape(rounds, width, *piece.shape[1:])

    products = jax.lax.map(jax.vmap(multiply), tuple(map(fold, block)))
    return tuple(piece.reshape(rounds * width, *piece.shape[2:])[:count] for piece in products)


@light_jit
def stacked(vectors: Sequence[Vector]) -> Vector:
    return tuple(map(jnp.stack, zip(*vectors, strict=True)))


@light_jit
def quadratics(block: Vector, products: Vector) -> jax.Array:
    """zᵀ·(A·z) for each vector z of a block."""
    pairs = zip(block, products, strict=True)
    return jnp.stack([jnp.sum(z * az, axis=tuple(range(1, z.ndim))) for z, az in pairs]).sum(0)
