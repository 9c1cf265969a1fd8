"""A small convolution, max-pooling and three dense layers on real MNIST digits."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from models import mnist
from models._problem import Problem, require_at_least
from models._weights import random_variables


class LeNet(nn.Module):
    hidden: tuple[int, ...] = (120, 80)

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(3, (5, 5), padding="VALID")(images)
        x = nn.max_pool(x, (2, 2), strides=(2, 2))
        x = x.reshape(len(x), -1)
        for features in self.hidden:
            x = nn.relu(nn.Dense(features)(x))
        return nn.Dense(10)(x)


def problem(*, batch: int = 500, hidden: tuple[int, ...] = (120, 80), seed: int = 0) -> Problem:
    """Mean squared error against one-hot labels. By default, 62,528 parameters."""
    require_at_least(1, batch=batch)
    model = LeNet(hidden)
    images, labels = mnist.digits(batch, seed=seed)
    targets = np.eye(10, dtype=np.float32)[labels]
    params = random_variables(model, np.random.default_rng(seed), images)["params"]

    def loss(params: Any, images: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.squared_error(model.apply({"params": params}, images), targets).mean()

    return loss, params, jax.device_put(images), jax.device_put(targets)
