"""Arithmetic on lists of vectors, with the coefficients on the host.

A list grows and shrinks without a copy, and no program depends on its length.
"""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators.blocks import row_of
from hvp._params import draws, vectors
from hvp._params.space import Space, Vector, jit_on_mesh, zero_vector
from hvp._runtime import processes
from hvp._runtime.caches import light_jit
from hvp._runtime.types import Array
from hvp._solvers.core.arguments import on_device

_GROUP = 8  # vectors that one program reads


def _groups(rows: Sequence[Vector]) -> Iterator[list[Vector]]:
    for first in range(0, len(rows), _GROUP):
        yield [rows[min(i, len(rows) - 1)] for i in range(first, first + _GROUP)]


def queued_overlaps(rows: Sequence[Vector], vector: Vector) -> list[jax.Array]:
    """Inner products that the host does not wait for. `fetched` reads them."""
    return [_overlaps(group, vector) for group in _groups(rows)]


def fetched(queued: list[jax.Array], count: int) -> np.ndarray:
    return np.concatenate(processes.to_host(queued), axis=-1, dtype=float)[..., :count]


def overlaps(rows: Sequence[Vector], vector: Vector) -> np.ndarray:
    return fetched(queued_overlaps(rows, vector), len(rows))


def combine(space: Space, weights: np.ndarray | list[float], rows: Sequence[Vector]) -> Vector:
    padded = np.pad(weights, (0, -len(rows) % _GROUP)).astype(space.dtype).reshape(-1, _GROUP)
    total = zero_vector(space)
    for own, group in zip(on_device(list(padded), space), _groups(rows), strict=True):
        total = _add(total, own, group)
    return total


def without(space: Space, rows: Sequence[Vector], vector: Vector) -> Vector:
    """What is left of a vector beside orthonormal rows."""
    if not rows:
        return vector
    return combine(space, np.append(-overlaps(rows, vector), 1), [*rows, vector])


def normalized(vector: Vector) -> tuple[Vector, float]:
    """The unit vector, and the length that it had."""
    unit, length = _normalized(vector)
    return unit, float(processes.to_host(length))


def random(space: Space, seed: Array, draw: int) -> Vector:
    return normalized(_normal(space, *on_device((seed, np.int32(draw)), space)))[0]


def row(space: Space, block: Vector, index: int) -> Vector:
    return row_of(*on_device((block, np.int32(index)), space))


def _added(total: Vector, weights: jax.Array, group: list[Vector]) -> Vector:
    for i, vector in enumerate(group):
        total = vectors.add(total, weights[i], vector)
    return total


_add = light_jit(_added, donate_argnums=0)
_overlaps = light_jit(lambda group, vector: jnp.stack([vectors.dot(x, vector) for x in group]))
_normalized = light_jit(lambda vector: (vectors.unit(vector), vectors.norm(vector)))
_normal = jit_on_mesh(lambda space, seed, draw: space.constrain(draws.normal(space, seed, draw)))
