"""Two hidden units of a dense 4-4-2 network: columns of one kernel and rows of the next.

There are two ways to ask for their curvature:

- `Hessian(*problem())` slices inside the loss, so the other units are gone. The matrix has a row
  for every parameter of the whole network, and is zero outside the slices.
- `Hessian(*whole_problem(), wrt=masks())` holds the other units fixed. The matrix is the slices'
  block of the whole network's Hessian.

The blocks agree when the other units have no outgoing weights.
"""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from models._problem import Problem, require_at_least
from models._weights import random_variables

HIDDEN = 4
KEPT = 2


class Network(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        x = nn.tanh(nn.Dense(self.hidden)(inputs))
        return nn.Dense(2)(x)


def whole_problem(*, batch: int = 16, seed: int = 0) -> Problem:
    """Mean squared error of the whole network on random data."""
    require_at_least(1, batch=batch)
    model = Network(HIDDEN)
    rng = np.random.default_rng(seed)
    inputs = rng.standard_normal((batch, 4), dtype=np.float32)
    targets = rng.standard_normal((batch, 2), dtype=np.float32)
    params = random_variables(model, rng, inputs)["params"]

    def loss(params: Any, inputs: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.squared_error(model.apply({"params": params}, inputs), targets).mean()

    return loss, params, jax.device_put(inputs), jax.device_put(targets)


def masks() -> dict[str, Any]:
    """The `wrt` that picks the sub-model's entries. Each mask broadcasts against its leaf."""
    kept = np.arange(HIDDEN) < KEPT
    return {
        "Dense_0": {"kernel": kept[None, :], "bias": kept},
        "Dense_1": {"kernel": kept[:, None], "bias": True},
    }


def problem(*, batch: int = 16, seed: int = 0) -> Problem:
    """Mean squared error of the sub-model, as a function of the whole network's parameters."""
    model = Network(KEPT)

    def loss(params: Any, inputs: jax.Array, targets: jax.Array) -> jax.Array:
        first, second = params["Dense_0"], params["Dense_1"]
        sliced = {
            "Dense_0": {"kernel": first["kernel"][:, :KEPT], "bias": first["bias"][:KEPT]},
            "Dense_1": {"kernel": second["kernel"][:KEPT], "bias": second["bias"]},
        }
        return optax.squared_error(model.apply({"params": sliced}, inputs), targets).mean()

    return loss, *whole_problem(batch=batch, seed=seed)[1:]
