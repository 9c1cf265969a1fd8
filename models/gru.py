"""A GRU over sequences of different lengths, read out at each one's own last step.

The read-out ends in a ReLU. Where that is dead for every sequence, the Hessian is exactly zero.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from models._problem import Problem, require_at_least
from models._weights import random_variables


class GRU(nn.Module):
    hidden: int = 8

    @nn.compact
    def __call__(self, sequences: jax.Array, lengths: jax.Array) -> jax.Array:
        # Flax's own initial state is float32 even when the data and weights are float64.
        start = jnp.zeros((len(sequences), self.hidden), sequences.dtype)
        states = nn.RNN(nn.GRUCell(self.hidden))(sequences, initial_carry=start)
        outputs = nn.relu(nn.Dense(1)(states))
        return outputs[jnp.arange(len(sequences)), lengths - 1, 0]


def problem(*, batch: int = 12, steps: int = 20, hidden: int = 8, seed: int = 0) -> Problem:
    """Mean absolute error on random sequences of three features and up to `steps` steps."""
    require_at_least(1, batch=batch, steps=steps, hidden=hidden)
    model = GRU(hidden)
    rng = np.random.default_rng(seed)
    sequences = rng.standard_normal((batch, steps, 3), dtype=np.float32)
    lengths = rng.integers(1, steps, size=batch, dtype=np.int32, endpoint=True)
    targets = rng.random(batch, dtype=np.float32)
    params = random_variables(model, rng, sequences, lengths)["params"]

    def loss(
        params: Any, sequences: jax.Array, lengths: jax.Array, targets: jax.Array
    ) -> jax.Array:
        outputs = jnp.asarray(model.apply({"params": params}, sequences, lengths))
        return jnp.abs(outputs - targets).mean()

    return loss, params, jax.device_put(sequences), jax.device_put(lengths), jax.device_put(targets)
