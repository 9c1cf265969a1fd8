"""A VGG-style classifier: 3×3 convolutions, each followed by ReLU and max-pooling."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from models._problem import Problem, require_at_least
from models._weights import random_variables

CHANNELS = (64, 128, 256, 256, 512)
CLASSES = 10


class VGG(nn.Module):
    channels: tuple[int, ...] = CHANNELS

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images
        for features in self.channels:
            x = nn.relu(nn.Conv(features, (3, 3))(x))
            x = nn.max_pool(x, (2, 2), strides=(2, 2))
        return nn.Dense(CLASSES)(x.reshape(len(x), -1))


def problem(
    *, batch: int = 512, size: int = 32, channels: tuple[int, ...] = CHANNELS, seed: int = 0
) -> Problem:
    """Cross-entropy on random colour images of `size` × `size` with random labels."""
    require_at_least(1, batch=batch)
    require_at_least(2 ** len(channels), size=size)
    model = VGG(channels)
    rng = np.random.default_rng(seed)
    params = random_variables(model, rng, np.zeros((1, size, size, 3), np.float32))["params"]
    images = rng.random((batch, size, size, 3), dtype=np.float32)
    labels = rng.integers(CLASSES, size=batch, dtype=np.int32)

    def loss(params: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return loss, params, jax.device_put(images), jax.device_put(labels)
