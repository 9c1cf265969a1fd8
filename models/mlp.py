"""Dense 10-5-5 with dropout and a penalty on each leaf's L2 norm, on NumPy float64 data.

The biases start at zero, where the norm has no derivative and `jnp.linalg.norm` gives NaN. The
convention here is that of `optax.safe_norm`: the penalty of a leaf that is exactly zero adds
nothing to the gradient or the Hessian. Near zero, its curvature grows as 1 / norm.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from models._problem import Problem, require_at_least
from models._weights import random_variables


class MLP(nn.Module):
    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        x = nn.relu(nn.Dense(5)(inputs))
        x = nn.Dropout(0.2, deterministic=False)(x)
        return nn.Dense(5)(x)


def problem(*, batch: int = 32, seed: int = 0) -> Problem:
    """Mean squared error + 0.1 × the sum of the norms. The key fixes the dropout mask."""
    require_at_least(1, batch=batch)
    model = MLP()
    rng = np.random.default_rng(seed)
    inputs, targets = rng.standard_normal((batch, 10)), rng.standard_normal((batch, 5))
    params = random_variables(model, rng, inputs)["params"]
    for layer in params.values():
        layer["bias"] = jnp.zeros_like(layer["bias"])

    def loss(params: Any, inputs: jax.Array, targets: jax.Array, key: jax.Array) -> jax.Array:
        outputs = model.apply({"params": params}, inputs, rngs={"dropout": key})
        penalty = sum(optax.safe_norm(leaf, min_norm=0.0) for leaf in jax.tree.leaves(params))
        return optax.squared_error(outputs, targets).mean() + 0.1 * penalty

    return loss, params, inputs, targets, jax.random.key(seed)
