"""Attention in plain JAX, a block of queries at a time. It runs anywhere, at any precision.

A name that ends in t is a tangent. g and d are the cotangents of the sums U and n, and
Z = E∘(g·Vᵀ + d) is that of the scores.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.ir.blocks import in_blocks, rows_of
from hvp._compiler.ir.graph import Operand
from hvp._compiler.kernels.operands import Arrays, Form, Mask, Weights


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
            scores, _ = self._scores(q, k, weights, first, size)
            winner = jnp.argmax(scores, -1, keepdims=True).astype(np.int32)
            others = jnp.where(_columns(scores) == winner, -np.inf, scores)
            return [winner, scores.max(-1, keepdims=True), others.max(-1, keepdims=True)], []

        return in_blocks(block, q.shape[-2], self.form.rows)[0]

    def sums(self, primals: Arrays, tangents: Arrays, weights: Weights) -> Arrays:
        """U and n from q, k and v. With tangents, the tangents of both."""
        q, k, v = primals

        def block(first: Operand, size: int) -> tuple[Arrays, Arrays]:
            e, moving = self._exponentials(q, k, weights, first, size)
            if not tangents:
                return [self._times(e, v), e.sum(-1, keepdims=True)], []
            qt, kt, vt = tangents
            et = moving * self._tangent(rows_of(q, first, size), rows_of(qt, first, size), k, kt)
            return [self._times(et, v) + self._times(e, vt), et.sum(-1, keepdims=True)], []

        return in_blocks(block, q.shape[-2], self.form.rows)[0]

    def pullback(self, primals: Arrays, tangents: Arrays, weights: Weights) -> Arrays:
        """The cotangents of q, k and v, from those three, g and d. With tangents, theirs."""
        queries, k, v = primals[:3]

        def block(first: Operand, size: int) -> tuple[Arrays, Arrays]:
            e, moving = self._exponentials(queries, k, weights, first, size)
            q, g, d = (rows_of(primals[i], first, size) for i in (0, 3, 4))
            z = moving * (self._times(g, v.mT) + d)
            if not tangents:
                return [self._times(z, k)], [self._by_key(z, q, k), self._by_key(e, g, v)]
            qt, gt, dt = (rows_of(tangents[i], first, size) for i in (0, 3, 4))
            kt, vt = tangents[1:3]
            st = self._tangent(q, qt, k, kt)
            zt = z * st + moving * (self._tangent(g, gt, v, vt) + dt)
            return [self._times(zt, k) + self._times(z, kt)], [
                self._by_key(zt, q, k) + self._by_key(z, qt, k),
                self._by_key(moving * st, g, v) + self._by_key(e, gt, v),
            ]

        by_query, by_key = in_blocks(block, queries.shape[-2], self.form.rows)
        return [*by_query, *by_key]

    def _scores(
        self, q: jax.Array, k: jax.Array, weights: Weights, first: Operand, size: int
    ) -> tuple[jax.Array, jax.Array]:
        q, top, *leaves = (rows_of(x, first, size) for x in (q, weights.top, *weights.leaves))
        # An exponent's error is absolute, so large scores need every digit.
        scores = jnp.matmul(q, k.mT, precision=lax.Precision.HIGHEST)
        return masked_scores(scores, self.form.mask, leaves, top)

    def _exponentials(
        self, q: jax.Array, k: jax.Array, weights: Weights, first: Operand, size: int
    ) -> tuple[jax.Array, jax.Array]:
        """E, and E without the entries that a mask has replaced."""
        scores, keep = self._scores(q, k, weights, first, size)
        is_winner = _columns(scores) == rows_of(weights.winner, first, size)
        e = jnp.exp(jnp.where(is_winner, -np.inf, scores - rows_of(weights.shift, first, size)))
        return e, jnp.where(keep, e, 0)

    def _times(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(a, b, precision=self.precision)

    def _tangent(self, a: jax.Array, at: jax.Array, b: jax.Array, bt: jax.Array) -> jax.Array:
        """Of a·bᵀ, in one matmul so that the large result is written once."""
        return self._times(jnp.concatenate([at, a], -1), jnp.concatenate([b, bt], -1).mT)

    def _by_key(self, matrix: jax.Array, rows: jax.Array, like: jax.Array) -> jax.Array:
        return summed_like(self._times(matrix.mT, rows), like)


def summed_like(array: jax.Array, like: jax.Array) -> jax.Array:
    """The sum over the heads that share a key."""
    shared = [axis for axis in range(array.ndim - 2) if like.shape[axis] < array.shape[axis]]
    return array.sum(shared, keepdims=True) if shared else array


def _columns(scores: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(np.int32, scores.shape, scores.ndim - 1)
