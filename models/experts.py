"""Residual layers of SwiGLU experts, whose tokens are sorted and multiplied by `ragged_dot`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from models._problem import Problem, require_at_least
from models._weights import random_variables


class Grouped(nn.Module):
    """A dense layer with a kernel for each run of rows."""

    features: int

    @nn.compact
    def __call__(self, rows: jax.Array, sizes: jax.Array) -> jax.Array:
        shape = (len(sizes), rows.shape[1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(batch_axis=0), shape)
        return lax.ragged_dot(rows, kernel, sizes)


class Experts(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, rows: jax.Array, sizes: jax.Array) -> jax.Array:
        gate, up = (Grouped(self.hidden, name=name)(rows, sizes) for name in ("gate", "up"))
        return Grouped(rows.shape[1], name="down")(nn.silu(gate) * up, sizes)


class Mixture(nn.Module):
    layers: int = 4
    experts: int = 16
    hidden: int = 1024
    top: int = 2

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.layers):
            y = nn.RMSNorm()(x)
            scores, chosen = lax.top_k(nn.Dense(self.experts, use_bias=False)(y), self.top)
            order = jnp.argsort(chosen.ravel())
            sizes = jnp.bincount(chosen.ravel(), length=self.experts).astype(jnp.int32)
            results = Experts(self.hidden)(y[order // self.top], sizes)
            results = results[jnp.argsort(order)].reshape(len(x), self.top, -1)
            x = x + jnp.sum(nn.softmax(scores)[..., None] * results, axis=1)
        return x


def problem(
    *,
    tokens: int = 8192,
    width: int = 768,
    layers: int = 4,
    experts: int = 16,
    hidden: int = 1024,
    top: int = 2,
    seed: int = 0,
) -> Problem:
    """Mean squared error on random tokens. By default, 151M parameters."""
    require_at_least(1, tokens=tokens, width=width, layers=layers, hidden=hidden, top=top)
    require_at_least(top, experts=experts)
    model, rng = Mixture(layers, experts, hidden, top), np.random.default_rng(seed)
    inputs, targets = rng.standard_normal((2, tokens, width), np.float32)
    params = random_variables(model, rng, inputs[:1])["params"]
    # The kernels were drawn as if all experts together were one layer.
    params = jax.tree.map(lambda x: x * experts**0.5 if x.ndim == 3 else x, params)

    def loss(params: Any, inputs: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.squared_error(model.apply({"params": params}, inputs), targets).mean()

    return loss, params, jax.device_put(inputs), jax.device_put(targets)
