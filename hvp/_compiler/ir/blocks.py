"""Computing the rows of a result a block at a time."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.ir.graph import Operand

Arrays = Sequence[jax.Array]
Block = Callable[[Operand, int], tuple[Arrays, Arrays]]
"""From a block's first row and size to its rows of some results, and its terms of some sums."""


def block_size(length: int, most: int) -> int:
    """At most `most` rows. A divisor of the length spares compiling a second, shorter block."""
    most = max(1, min(most, length))
    return next((size for size in range(most, most // 2, -1) if length % size == 0), most)


def in_blocks(block: Block, length: int, size: int) -> tuple[Arrays, Arrays]:
    """The results, whose rows are their last axis but one, and the sums."""
    count, left = divmod(length, size)
    if length <= size:
        return block(0, length)
    kinds = jax.eval_shape(lambda: block(0, size)[1])

    def advance(sums: Arrays, first: Operand, size: int = size) -> tuple[Arrays, Arrays]:
        rows, terms = block(first, size)
        return list(map(jnp.add, sums, terms)), rows

    firsts = size * lax.iota(np.int32, count)
    zeros: Arrays = [jnp.zeros_like(kind) for kind in kinds]
    sums, stacks = lax.scan(advance, zeros, firsts)
    results = [lax.collapse(jnp.moveaxis(x, 0, -3), x.ndim - 3, x.ndim - 1) for x in stacks]
    if left:
        sums, last = advance(sums, count * size, left)
        results = [jnp.concatenate(pair, -2) for pair in zip(results, last, strict=True)]
    return results, sums


def rows_of(array: jax.Array, first: Operand, size: int, axis: int = -2) -> jax.Array:
    """One row stands for all."""
    if array.shape[axis] in (1, size):
        return array
    return lax.dynamic_slice_in_dim(array, first, size, array.ndim + axis)
