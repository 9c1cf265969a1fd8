"""Gated state-space layers: a short causal depthwise convolution, then a linear recurrence."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from models._problem import Problem, require_at_least
from models._weights import random_variables

_TAPS = 4

Step = tuple[jax.Array, jax.Array]
"""The map from a state h to decay·h + drive."""


def _compose(first: Step, second: Step) -> Step:
    return first[0] * second[0], second[0] * first[1] + second[1]


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        inner = 2 * x.shape[-1]
        normed = nn.RMSNorm()(x)
        u, gate = nn.Dense(inner)(normed), nn.Dense(inner)(normed)
        u = nn.silu(nn.Conv(inner, (_TAPS,), padding="CAUSAL", feature_group_count=inner)(u))
        decay = nn.sigmoid(nn.Dense(inner)(u))
        _, states = jax.lax.associative_scan(_compose, (decay, (1 - decay) * u), axis=1)
        return x + nn.Dense(x.shape[-1])(states * nn.silu(gate))


class StateSpace(nn.Module):
    vocabulary: int
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        for _ in range(self.layers):
            x = Layer()(x)
        return nn.Dense(self.vocabulary)(nn.RMSNorm()(x))


def problem(
    *,
    batch: int = 8,
    length: int = 2048,
    vocabulary: int = 256,
    width: int = 512,
    layers: int = 3,
    seed: int = 0,
) -> Problem:
    """Next-token cross-entropy on random tokens."""
    require_at_least(1, batch=batch, length=length, vocabulary=vocabulary, width=width)
    model, rng = StateSpace(vocabulary, width, layers), np.random.default_rng(seed)
    tokens = rng.integers(vocabulary, size=(batch, length + 1), dtype=np.int32)

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return loss, random_variables(model, rng, tokens[:1, :2])["params"], jax.device_put(tokens)
