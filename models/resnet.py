"""ResNet-18 with the CIFAR stem (one 3×3 convolution) and BatchNorm in evaluation mode."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from models._problem import Problem, require_at_least
from models._weights import random_variables

CLASSES = 10

conv = partial(nn.Conv, use_bias=False)
batch_norm = partial(nn.BatchNorm, use_running_average=True)


class Block(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = nn.relu(batch_norm()(conv(self.features, (3, 3), self.stride, padding=1)(x)))
        y = batch_norm()(conv(self.features, (3, 3), padding=1)(y))
        if x.shape != y.shape:
            x = batch_norm()(conv(self.features, (1, 1), self.stride)(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    width: int = 64
    blocks: tuple[int, ...] = (2, 2, 2, 2)

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.relu(batch_norm()(conv(self.width, (3, 3), padding=1)(images)))
        for stage, count in enumerate(self.blocks):
            for index in range(count):
                x = Block(self.width * 2**stage, stride=2 if stage > 0 and index == 0 else 1)(x)
        return nn.Dense(CLASSES)(x.mean(axis=(1, 2)))


def problem(
    *,
    batch: int = 256,
    size: int = 32,
    width: int = 64,
    blocks: tuple[int, ...] = (2, 2, 2, 2),
    seed: int = 0,
) -> Problem:
    """Cross-entropy on random colour images with random labels. By default, 11.2M parameters."""
    require_at_least(1, batch=batch, size=size, width=width)
    model = ResNet(width, blocks)
    rng = np.random.default_rng(seed)
    variables = random_variables(model, rng, np.zeros((1, size, size, 3), np.float32))
    images = rng.random((batch, size, size, 3), dtype=np.float32)
    labels = rng.integers(CLASSES, size=batch, dtype=np.int32)

    def loss(params: Any, batch_stats: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits = model.apply({"params": params, "batch_stats": batch_stats}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    params, batch_stats = variables["params"], variables["batch_stats"]
    return loss, params, batch_stats, jax.device_put(images), jax.device_put(labels)
