"""Small networks in many spellings, each as `(forward, params, x)`, and dense oracles for them."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from tests import oracles
from tests.oracles import normal, weights

EXAMPLES, CLASSES = 5, 3
LABELS = np.arange(EXAMPLES) % CLASSES
TOKENS = np.random.default_rng(0).integers(0, 6, (EXAMPLES, 4), np.int32)


def cross_entropy(logits, *_):
    labels = jax.nn.one_hot(np.arange(len(logits)) % logits.shape[-1], logits.shape[-1])
    labels = labels.reshape(len(logits), *[1] * (logits.ndim - 2), -1)
    return -jnp.mean(jnp.sum(labels * jax.nn.log_softmax(logits), -1))


def squared(outputs, *_):
    return jnp.mean(outputs**2)


def dense_gauss_newton(forward, criterion, params, *args):
    params, args = oracles.to_float64((params, args))
    with oracles.float64_on_cpu(), oracles.standard_promotion():
        flat, unravel = ravel_pytree(params)

        @jax.jit
        def matrix(flat):
            outputs = forward(unravel(flat), *args)
            J = jax.jacrev(lambda w: forward(unravel(w), *args).ravel())(flat)
            C = jax.hessian(criterion)(outputs, *args).reshape(outputs.size, -1)
            return J.T @ C @ J

        return np.asarray(matrix(flat))


def leaf_of_each_entry(params):
    leaves = jax.tree.leaves(params)
    return np.repeat(np.arange(len(leaves)), [leaf.size for leaf in leaves])


def traces(matrix, params):
    """Of each leaf's block."""
    return np.bincount(leaf_of_each_entry(params), np.diag(matrix))


def on_leaves(matrix, params):
    """Without the blocks between different leaves."""
    owner = leaf_of_each_entry(params)
    return np.where(owner[:, None] == owner, matrix, 0)


def _dense():
    def forward(p, x):
        h = jnp.tanh(x @ p["a"].T + p["b"])
        h = jnp.tanh(jnp.einsum("ntd,hdk->tnhk", h, p["c"] / 2))
        h = jnp.tanh(jnp.einsum("hkj,tnhk->ntjh", p["heads"], h))
        return h.reshape(len(x) * 4, -1).dot(p["out"]).reshape(len(x), 4, -1).mean(1)

    params = weights(0, a=(3, 2), b=(3,), c=(2, 3, 2), heads=(2, 2, 2), out=(4, CLASSES))
    return forward, params, normal(1, EXAMPLES, 4, 2)


def _convolutions():
    def forward(p, x):
        h = lax.conv_general_dilated(x, p["a"], (2, 1), ((1, 0), (2, 1)), rhs_dilation=(1, 2))
        h = jnp.tanh(h + p["b"][:, None, None])
        h = jnp.tanh(lax.conv_general_dilated(h, p["c"], (1, 1), "SAME", feature_group_count=2))
        h = lax.conv_transpose(h.transpose(0, 2, 3, 1), p["d"], (2, 2), "VALID", None, None, True)
        return jnp.tanh(h).mean((1, 2))

    params = weights(0, a=(4, 2, 2, 2), b=(4,), c=(2, 2, 1, 2), d=(2, 2, CLASSES, 2))
    return forward, params, normal(1, EXAMPLES, 2, 4, 3)


def language_model(spelling="scan"):
    def block(h, p):
        scaled = h * lax.rsqrt(jnp.mean(h**2, -1, keepdims=True)) * (1 + p["scale"])
        q, v = (scaled @ w for w in jnp.split(p["qv"], 2, axis=1))
        return h + jax.nn.softmax(q @ scaled.mT) @ v + p["bias"], None

    def forward(p, tokens):
        h = p["embed"][tokens] + p["places"][jnp.arange(tokens.shape[1])]
        if spelling == "scan":
            h = lax.scan(jax.checkpoint(jax.jit(block)), h, p["blocks"])[0]
        else:
            for i in range(2):
                h = block(h, jax.tree.map(lambda x, i=i: x[i], p["blocks"]))[0]
        return h[:, 2:] @ p["embed"].T

    blocks = weights(1, scale=(2, 3), qv=(2, 3, 6), bias=(2, 3))
    return forward, weights(0, embed=(6, 3), places=(7, 3)) | {"blocks": blocks}, TOKENS


def recurrent(spelling="scan"):
    def forward(p, x):
        def cell(h, x):
            return jnp.tanh(x @ p["in"] + h @ p["loop"] + p["b"]), None

        h = jnp.zeros((len(x), 3), x.dtype)
        if spelling == "scan":
            return lax.scan(cell, h, x.swapaxes(0, 1))[0]
        for step in range(x.shape[1]):
            h = cell(h, x[:, step])[0]
        return h

    return forward, weights(0, loop=(3, 3), b=(3,), **{"in": (2, 3)}), normal(1, EXAMPLES, 4, 2)


def _flat():
    forward, params, x = _dense()
    flat, unravel = ravel_pytree(params)
    return lambda w, x: forward(unravel(w.astype(flat.dtype)), x), flat, x


class _Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        h = nn.Embed(6, 4)(tokens)
        start = jnp.tile(self.param("start", nn.initializers.normal(1), (1, 1, 4)), (len(h), 1, 1))
        h = nn.LayerNorm()(jnp.concatenate([start, h], 1)[:, :4])
        h = h + nn.MultiHeadDotProductAttention(2)(h)
        cell, zero = nn.OptimizedLSTMCell(2), jnp.zeros((len(h), 2), h.dtype)
        return nn.Dense(CLASSES)(nn.RNN(cell)(h, initial_carry=(zero, zero))[:, -1])


def _linen():
    return _Linen().apply, jax.jit(_Linen().init)(jax.random.key(0), TOKENS), TOKENS


def _equinox():
    keys = jax.random.split(jax.random.key(0), 3)
    layers = (
        eqx.nn.Embedding(6, 2, key=keys[0]),
        eqx.nn.Conv1d(2, 2, 2, key=keys[1]),
        eqx.nn.Linear(6, CLASSES, key=keys[2]),
    )

    def forward(layers, tokens):
        def one(row):
            return layers[2](jnp.tanh(layers[1](jax.vmap(layers[0])(row).T)).ravel())

        return jax.vmap(one)(tokens)

    return forward, layers, TOKENS


def _irregular():
    def forward(p, x):
        unit = p["normed"] / jnp.linalg.norm(p["normed"], axis=0)
        h = jnp.tanh(x @ unit + x @ p["normed"])
        h = (h - 0.1) * (p["gain"] * lax.rsqrt(jnp.arange(1, 6, dtype=x.dtype)))
        h = lax.cond(x.sum() < 1e9, lambda: h @ p["branch"], lambda: h[:, :3])
        return h * jax.nn.softplus(p["temperature"])

    params = weights(0, normed=(2, 5), gain=(5,), branch=(5, 3), temperature=(), unused=(2,))
    return forward, params, normal(1, EXAMPLES, 2)


NETWORKS = {
    "dense": _dense,
    "convolutions": _convolutions,
    "language model": language_model,
    "recurrent": recurrent,
    "flat": _flat,
    "linen": _linen,
    "equinox": _equinox,
    "irregular": _irregular,
}
