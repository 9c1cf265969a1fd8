"""What a mask leaves: each row's largest bias, and the tiles that a kernel has to visit."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.ir.blocks import block_size, in_blocks, rows_of
from hvp._compiler.ir.graph import Operand
from hvp._compiler.kernels.operands import HIDDEN, Arrays, Form, Mask

GRAIN = 64  # a span counts tiles of this length
STRIP = 128  # and holds for this many queries, or keys. Kernels pad both to a multiple.
# An exponent this far below its row's largest gives 0, whatever the shift.
_NEGLIGIBLE = {"float32": 200.0, "float64": 1500.0}


def padded_length(length: int) -> int:
    return -(-length // STRIP) * STRIP


def padded(array: jax.Array, *axes: int) -> jax.Array:
    """With zeros along those axes, unless the array is broadcast along them."""
    edges = [(0, 0)] * array.ndim
    for axis in axes:
        length = array.shape[axis]
        edges[axis] = (0, padded_length(length) - length if length > 1 else 0)
    return jnp.pad(array, edges) if any(after for _, after in edges) else array


def padded_mask(mask: Mask, leaves: Arrays, q: jax.Array, k: jax.Array) -> tuple[Mask, Arrays]:
    """A mask for the padded scores, which also hides the padding."""
    leaves, bias = [padded(leaf, -2, -1) for leaf in leaves], mask.bias
    for length, trailing in ((q.shape[-2], (-1, 1)), (k.shape[-2], (1, -1))):
        if length % STRIP:
            is_real = jnp.arange(padded_length(length)) < length
            bias = ("select_n", ("leaf", len(leaves)), HIDDEN, bias)
            leaves.append(is_real.reshape(*[1] * (q.ndim - 2), *trailing))
    return Mask(mask.keep, bias), leaves


def survey_mask(q: jax.Array, k: jax.Array, leaves: Arrays, form: Form) -> tuple[jax.Array, Arrays]:
    """`top` and `spans`, with the leading axes of the queries."""
    mask, (*lead, length, _), keys, rows = form.mask, q.shape, k.shape[-2], form.rows
    if form.is_fused:
        mask, leaves = padded_mask(mask, leaves, q, k)
        length, keys = padded_length(length), padded_length(keys)
    own = jnp.broadcast_shapes((1,) * len(lead), *(leaf.shape[:-2] for leaf in leaves))
    grain = GRAIN if form.is_fused else 1
    rows = grain * block_size(length // grain, rows * math.prod(lead) // math.prod(own) // grain)

    def block(first: Operand, size: int) -> tuple[Arrays, Arrays]:
        like = jnp.zeros((*own, size, keys), q.dtype)
        keep, bias = mask.spread([rows_of(leaf, first, size) for leaf in leaves], like)
        top = bias.max(-1, keepdims=True)
        top = jnp.where(top == -np.inf, 0, top)
        if not form.is_fused:
            return [top], []
        tiles = (*own, size // GRAIN, GRAIN, keys // GRAIN, GRAIN)
        is_plain = keep & (bias == 0) & (top == 0)
        levels, is_plain = (bias - top).reshape(tiles), is_plain.reshape(tiles)
        return [top, levels.max(-1).max(-2), is_plain.all(-1).all(-2)], []

    top, *table = in_blocks(block, length, rows)[0]
    spans = []
    if form.is_fused:
        is_live, is_plain = ~(table[0] < lowest_live_bias(q, k)), table[1]
        spans = [_spans(is_live, is_plain), _spans(is_live.mT, is_plain.mT)]
    top, *spans = (jnp.broadcast_to(x, (*lead, *x.shape[-2:])) for x in (top, *spans))
    return top[..., : q.shape[-2], :], spans


def lowest_live_bias(q: jax.Array, k: jax.Array) -> jax.Array:
    """Against a row's largest. No bias can be outweighed by more than twice the largest score."""
    return -(2 * _longest_row(q) * _longest_row(k) + _NEGLIGIBLE[q.dtype.name])


def _longest_row(array: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(array).sum(-1).max())


def _spans(is_live: jax.Array, is_plain: jax.Array) -> jax.Array:
    """For each strip, the first live tile and the count, then the same for a run of plain ones."""
    strips = (*is_live.shape[:-2], -1, STRIP // GRAIN, is_live.shape[-1])
    is_live, is_plain = is_live.reshape(strips).any(-2), is_plain.reshape(strips).all(-2)
    count = is_live.shape[-1]
    places = jnp.broadcast_to(jnp.arange(count, dtype=np.int32), is_live.shape)

    def first(flags: jax.Array) -> jax.Array:
        return jnp.where(flags, places, count).min(-1, keepdims=True)

    start, stop = first(is_live), jnp.where(is_live, places + 1, 0).max(-1, keepdims=True)
    plain_start = first(is_plain)
    plain_stop = first(~is_plain & (places > plain_start))
    return jnp.concatenate(
        [start, jnp.maximum(stop - start, 0), plain_start, plain_stop - plain_start], -1
    )
