"""Attention in plain JAX, a tile of the scores at a time. It runs anywhere, at any precision.

A name that ends in t is a tangent. g and d are the cotangents of the sums U and n, and
Z = E∘(g·Vᵀ + d) is that of the scores.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.ir.blocks import block_size, in_blocks, rows_of
from hvp._compiler.ir.graph import Operand
from hvp._compiler.kernels.operands import ZERO, Arrays, Form, Mask, Named, Weights
from hvp._compiler.kernels.spans import lowest_live_bias

_Terms = Callable[[jax.Array, jax.Array, Named], tuple[Arrays, Arrays]]
"""A tile's terms of the sums by query and by key.

It takes E, then E without the entries that a mask has replaced, and the tile's operands.
"""

_NAMES = "qkvgd"
_FLATTEST = 4  # the keys of a tile for each of its queries


def masked_scores(
    scores: jax.Array, mask: Mask, leaves: Arrays, top: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The scores after masks and bias, and where they still depend on the queries and keys."""
    keep, bias = mask.spread(leaves, jnp.zeros((), scores.dtype))
    return (jnp.where(keep, scores, 0) + bias) - top, keep


@dataclass(frozen=True)
class Blockwise:
    form: Form
    precision: lax.PrecisionLike

    def winners(self, q: jax.Array, k: jax.Array, weights: Weights) -> Arrays:
        """Each row's winner, its score, and the next largest score."""

        def block(first: Operand, size: int) -> tuple[Arrays, Arrays]:
            own, top, *leaves = (rows_of(x, first, size) for x in (q, weights.top, *weights.leaves))
            scores, _ = self._scores(own, k, leaves, top)
            winner = jnp.argmax(scores, -1, keepdims=True).astype(np.int32)
            others = jnp.where(_columns(scores) == winner, -np.inf, scores)
            return [winner, scores.max(-1, keepdims=True), others.max(-1, keepdims=True)], []

        return in_blocks(block, q.shape[-2], self.form.rows)[0]

    def sums(self, primals: Arrays, tangents: Arrays, weights: Weights) -> Arrays:
        """U and n from q, k and v. With tangents, the tangents of both."""

        def terms(e: jax.Array, moving: jax.Array, x: Named) -> tuple[Arrays, Arrays]:
            if not tangents:
                return [self._times(e, x["v"]), e.sum(-1, keepdims=True)], []
            et = moving * self._tangent(x, "q", "k")
            return [
                self._times(et, x["v"]) + self._times(e, x["vt"]),
                et.sum(-1, keepdims=True),
            ], []

        return self._over_tiles(terms, primals, tangents, weights)

    def pullback(self, primals: Arrays, tangents: Arrays, weights: Weights) -> Arrays:
        """The cotangents of q, k and v, from those three, g and d. With tangents, theirs."""

        def terms(e: jax.Array, moving: jax.Array, x: Named) -> tuple[Arrays, Arrays]:
            q, k, v, g, d = (x[name] for name in _NAMES)
            z = moving * (self._times(g, v.mT) + d)
            if not tangents:
                return [self._times(z, k)], [self._by_key(z, q, k), self._by_key(e, g, v)]
            st = self._tangent(x, "q", "k")
            zt = z * st + moving * (self._tangent(x, "g", "v") + x["dt"])
            return [self._times(zt, k) + self._times(z, x["kt"])], [
                self._by_key(zt, q, k) + self._by_key(z, x["qt"], k),
                self._by_key(moving * st, g, v) + self._by_key(e, x["gt"], v),
            ]

        return self._over_tiles(terms, primals, tangents, weights)

    def _over_tiles(
        self, terms: _Terms, primals: Arrays, tangents: Arrays, weights: Weights
    ) -> Arrays:
        """The sums by query, and then those by key. It skips any tile that the mask hides."""
        given = dict(zip(_NAMES, primals, strict=False))
        given |= {name + "t": x for name, x in zip(_NAMES, tangents, strict=False)}
        by_key = {name: given.pop(name) for name in list(given) if name[0] in "kv"}
        length, keys, mask = given["q"].shape[-2], by_key["k"].shape[-2], self.form.mask
        rows, columns = tile_shape(self.form.rows, length, keys)
        may_skip = columns < keys and mask.bias != ZERO
        floor = lowest_live_bias(*lax.stop_gradient(primals[:2])) if may_skip else None

        def strip(first: Operand, height: int) -> tuple[Arrays, Arrays]:
            own, winner, shift, top, whole_leaves = jax.tree.map(
                lambda x: rows_of(x, first, height), (given, *weights[:3], list(weights.leaves))
            )

            def tile(left: Operand, width: int) -> tuple[Arrays, Arrays]:
                leaves = [rows_of(leaf, left, width, axis=-1) for leaf in whole_leaves]

                def compute() -> tuple[Arrays, Arrays]:
                    x = own | {name: rows_of(array, left, width) for name, array in by_key.items()}
                    scores, keep = self._scores(x["q"], x["k"], leaves, top)
                    is_winner = _columns(scores) == winner - left
                    e = jnp.exp(jnp.where(is_winner, -np.inf, scores - shift))
                    return terms(e, jnp.where(keep, e, 0), x)[::-1]

                if floor is None:
                    return compute()
                _, bias = mask.spread(leaves, jnp.zeros((1,) * top.ndim, top.dtype))
                is_hidden = (bias.max(-1, keepdims=True) - top < floor).all()
                zeros = functools.partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(compute))
                return lax.cond(is_hidden, zeros, compute)

            return in_blocks(tile, keys, columns)[::-1]

        of_queries, of_keys = in_blocks(strip, length, rows)
        return [*of_queries, *of_keys]

    def _scores(
        self, q: jax.Array, k: jax.Array, leaves: Arrays, top: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        # An exponent's error is absolute, so large scores need every digit.
        scores = jnp.matmul(q, k.mT, precision=lax.Precision.HIGHEST)
        return masked_scores(scores, self.form.mask, leaves, top)

    def _times(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(a, b, precision=self.precision)

    def _tangent(self, x: Named, a: str, b: str) -> jax.Array:
        """Of a·bᵀ, in one matmul so that the large result is written once."""
        left, right = [x[a + "t"], x[a]], [x[b], x[b + "t"]]
        return self._times(jnp.concatenate(left, -1), jnp.concatenate(right, -1).mT)

    def _by_key(self, matrix: jax.Array, rows: jax.Array, like: jax.Array) -> jax.Array:
        return summed_like(self._times(matrix.mT, rows), like)


def tile_shape(rows: int, length: int, keys: int) -> tuple[int, int]:
    """As many scores as `rows` whole rows have. A flat tile's matmuls would leave a GPU idle."""
    if rows >= length or keys <= _FLATTEST * rows:
        return rows, keys
    height = block_size(length, math.isqrt(rows * keys))
    return height, block_size(keys, rows * keys // height)


def summed_like(array: jax.Array, like: jax.Array) -> jax.Array:
    """The sum over the heads that share a key."""
    shared = [axis for axis in range(array.ndim - 2) if like.shape[axis] < array.shape[axis]]
    return array.sum(shared, keepdims=True) if shared else array


def _columns(scores: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(np.int32, scores.shape, scores.ndim - 1)
