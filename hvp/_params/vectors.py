"""All that solvers do with vectors.

A vector is a tuple of pieces, and a block has one more axis in front on every piece. Pieces are
never ravelled or joined, so sharded ones stay sharded, and only the block axis is ever indexed.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from hvp._params.space import Space, Vector, jit_on_mesh
from hvp._runtime import checksums, processes
from hvp._runtime.caches import jit, light_jit
from hvp._runtime.types import PyTree, Scalar

_STRETCHES = 32  # in which a large flat block is rotated


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def dot(a: Vector, b: Vector) -> jax.Array:
    # Not a dot: on the CPU that sums in sequence, and loses three digits at n = 10⁶.
    return _total(jnp.sum(x * y) for x, y in zip(a, b, strict=True))


def norm(vector: Vector) -> jax.Array:
    """‖v‖ at any scale."""
    return root(squares(vector))


def squares(vector: Vector) -> tuple[jax.Array, ...]:
    """Sums of squares at three scales, which share one pass over the vector."""
    factor, most = _rescaling(vector[0]), jnp.finfo(vector[0].dtype).max

    def at(by: float) -> jax.Array:
        # The minimum keeps XLA from moving the factor out of the square.
        scaled = tuple(jnp.minimum(jnp.abs(piece) * by, most) for piece in vector)
        return dot(scaled, scaled)

    return at(1), at(factor), at(1 / factor)


def root(sums: tuple[jax.Array, ...]) -> jax.Array:
    """The norm, from `squares`."""
    factor, (plain, small, large) = _rescaling(sums[0]), map(jnp.sqrt, sums)
    unless_small = jnp.where(jnp.isinf(plain), large * factor, plain)
    return jnp.where(plain < factor**-0.4, small / factor, unless_small)


def _rescaling(like: jax.Array) -> float:
    return float(2.0 ** (5 * jnp.finfo(like.dtype).maxexp // 8))


def scale(factor: Scalar, vector: Vector) -> Vector:
    return tuple(piece * factor for piece in vector)


def divide(vector: Vector, length: Scalar) -> Vector:
    """v / length, where a zero length leaves v as it is."""
    return tuple(piece / jnp.where(length == 0, 1, length) for piece in vector)


def unit(vector: Vector) -> Vector:
    return divide(vector, norm(vector))


def add(vector: Vector, factor: Scalar, other: Vector) -> Vector:
    """vector + factor·other."""
    return tuple(x + y * factor for x, y in zip(vector, other, strict=True))


def add_into(total: Vector, other: Vector) -> Vector:
    """Their sum, in the memory of `total`. Pieces of one shape share a program."""
    return tuple(map(_add_into, total, other))


def multiply(a: Vector, b: Vector) -> Vector:
    """Entry by entry."""
    return tuple(x * y for x, y in zip(a, b, strict=True))


def select(flag: jax.Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """One of two vectors, or of two pytrees of them."""
    return jax.tree.map(lambda x, y: jnp.where(flag, x, y), chosen, otherwise)


def zeros_like(vector: Vector) -> Vector:
    # `jnp.zeros_like` drops an explicit sharding outside a mesh context.
    return tuple(jnp.where(False, piece, 0) for piece in vector)


def zeros(space: Space, rows: int) -> Vector:
    pieces = (jnp.zeros((rows, *shape), space.dtype) for shape in space.piece_shapes)
    return space.constrain(tuple(pieces))


def row(block: Vector, index: int | jax.Array) -> Vector:
    return tuple(jax.lax.dynamic_index_in_dim(piece, index, keepdims=False) for piece in block)


def set_row(block: Vector, index: int | jax.Array, vector: Vector) -> Vector:
    return set_rows(block, index, tuple(piece[None] for piece in vector))


def set_rows(block: Vector, start: int | jax.Array, new: Vector) -> Vector:
    pairs = zip(block, new, strict=True)
    return tuple(jax.lax.dynamic_update_slice_in_dim(old, part, start, 0) for old, part in pairs)


def overlaps(block: Vector, vector: Vector) -> jax.Array:
    """The inner product of each row with a vector."""
    return jax.vmap(dot, in_axes=(0, None))(block, vector)


def gram(left: Vector, right: Vector) -> jax.Array:
    """The inner product of each row of one block with each row of another."""
    if len(right[0]) > len(left[0]):
        # A CPU repacks the right operand in new memory. The barrier keeps XLA from swapping back.
        return jnp.transpose(jax.lax.optimization_barrier(gram(right, left)))

    def contract(a: jax.Array, b: jax.Array) -> jax.Array:
        axes, sharding = tuple(range(1, a.ndim)), jax.typeof(a).sharding
        whole = sharding.update(spec=jax.P()) if sharding.mesh.explicit_axes else None
        return jax.lax.dot_general(a, b, ((axes, axes), ((), ())), "highest", out_sharding=whole)

    return _total(map(contract, left, right))


def combine(weights: jax.Array, block: Vector) -> Vector:
    """Σᵢ weights[..., i]·block[i]: a vector for 1-D weights, a block for 2-D ones."""
    return tuple(jnp.tensordot(weights, piece, 1, precision="highest") for piece in block)


def rotate(space: Space, weights: jax.Array, block: Vector) -> Vector:
    """The block with `combine(weights, block)` in its leading rows, in place and piece by piece."""
    if is_rotated_in_stretches(space):
        return (_rotate_in_stretches(weights, block[0]),)
    rotated = []
    for piece in block:
        (piece,) = set_rows((piece,), 0, combine(weights, (piece,)))  # noqa: PLW2901
        if len(block) > 1:  # left alone, XLA may make all the new rows before it writes any
            weights, piece = jax.lax.optimization_barrier((weights, piece))  # noqa: PLW2901
        rotated.append(piece)
    return tuple(rotated)


def is_rotated_in_stretches(space: Space) -> bool:
    return space.is_large and space.is_one_flat_array


def _rotate_in_stretches(weights: jax.Array, block: jax.Array) -> jax.Array:
    """The new rows never exist whole, and no matmul has more entries than cuBLAS can index."""

    def rotate_columns(block: jax.Array, first: int | jax.Array, count: int) -> jax.Array:
        (new,) = combine(weights, (jax.lax.dynamic_slice_in_dim(block, first, count, 1),))
        return jax.lax.dynamic_update_slice_in_dim(block, new, first, 1)

    width, rest = divmod(block.shape[1], _STRETCHES)
    block = jax.lax.fori_loop(
        0, _STRETCHES, lambda i, x: rotate_columns(x, i * width, width), block
    )
    return rotate_columns(block, _STRETCHES * width, rest) if rest else block


def orthogonalize(
    vector: Vector, basis: Vector, count: int | jax.Array
) -> tuple[Vector, jax.Array]:
    """One Gram-Schmidt pass against the first `count` rows, and the overlaps that it removed."""
    rows = jnp.arange(len(basis[0]), dtype=jnp.result_type(count))
    removed = jnp.where(rows < count, overlaps(basis, vector), 0)
    return add(vector, -1, combine(removed, basis)), removed


def project_out(block: Vector, basis: Vector) -> Vector:
    """The block without its part along the basis, whose rows are orthonormal or zero."""
    if len(basis[0]) == 0:
        return block
    return add(block, -1, combine(gram(block, basis), basis))


def orthonormal_span(block: Vector, basis: Vector | None = None) -> Vector:
    """Orthonormal rows with the span of a block of full rank, less its part along a basis."""

    def whiten(_: Any, block: Vector) -> Vector:
        block = block if basis is None else project_out(block, basis)
        energies, axes = jnp.linalg.eigh(gram(block, block))
        least = 8 * jnp.finfo(energies.dtype).eps * energies[-1]
        return combine(axes.T / jnp.sqrt(jnp.maximum(energies, least))[:, None], block)

    # A Gram matrix resolves half the digits, so two rounds find them all and a third polishes.
    return jax.lax.fori_loop(0, 3, whiten, unit(block))


def matmul(*matrices: jax.Array) -> jax.Array:
    """A product of small matrices, in full precision also where TF32 is the default."""
    return functools.reduce(functools.partial(jnp.matmul, precision="highest"), matrices)


def checksum(space: Space, vector: Vector) -> int:
    """That of the flat vector, so it is the same in any layout."""
    if space.is_one_flat_array:
        return checksums.checksum(vector[0])
    return int(processes.to_host(_checksum_of_pieces(space, vector)))


@jit_on_mesh
def _checksum_of_pieces(space: Space, vector: Vector) -> jax.Array:
    indices = (start + space.ranks(i) for i, start in enumerate(space.piece_starts))
    return _total(map(checksums.of_entries, vector, indices))


_add_into = light_jit(lambda total, piece: total + piece, donate_argnums=0)
as_block = jit(lambda vector: tuple(piece[None] for piece in vector))
only_row = jit(lambda block: jax.tree.map(lambda leaf: leaf[0], block))
