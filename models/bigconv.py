"""Narrow convolutions on one very large image: few parameters, gigabytes of activations."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from models._problem import Problem, require_at_least
from models._weights import random_variables


class BigConv(nn.Module):
    channels: int = 16
    layers: int = 6

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.sigmoid(nn.Conv(self.channels, (5, 5), padding="VALID")(images))
        for _ in range(self.layers - 1):
            x = nn.relu(nn.Conv(self.channels, (5, 5), padding="VALID")(x))
        return x


def problem(
    *, batch: int = 1, size: int = 2000, channels: int = 16, layers: int = 6, seed: int = 0
) -> Problem:
    """Mean squared error between random images of `size` × `size` and random targets."""
    require_at_least(1, batch=batch, channels=channels, layers=layers)
    trimmed = 4 * layers
    require_at_least(trimmed + 1, size=size)
    model = BigConv(channels, layers)
    rng = np.random.default_rng(seed)
    params = random_variables(model, rng, np.zeros((1, size, size, 1), np.float32))["params"]
    images = rng.random((batch, size, size, 1), dtype=np.float32)
    targets = rng.random((batch, size - trimmed, size - trimmed, channels), dtype=np.float32)

    def loss(params: Any, images: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.squared_error(model.apply({"params": params}, images), targets).mean()

    return loss, params, jax.device_put(images), jax.device_put(targets)
