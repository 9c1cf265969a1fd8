"""Message passing: a two-layer network on the joined ends of each edge, summed at its target."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from models._problem import Problem, require_at_least
from models._weights import random_variables

CLASSES = 10


class GraphNetwork(nn.Module):
    rounds: int

    @nn.compact
    def __call__(self, x: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
        nodes, width = x.shape
        for _ in range(self.rounds):
            ends = jnp.concatenate([x[sources], x[targets]], axis=-1)
            messages = nn.Dense(width)(nn.silu(nn.Dense(width)(ends)))
            received = jax.ops.segment_sum(messages, targets, nodes)
            x = nn.LayerNorm()(x + nn.Dense(width)(nn.silu(received)))
        return nn.Dense(CLASSES)(x)


def problem(
    *, nodes: int = 20_000, edges: int = 200_000, width: int = 128, rounds: int = 4, seed: int = 0
) -> Problem:
    """Cross-entropy of random labels on the nodes of a random graph."""
    require_at_least(1, nodes=nodes, edges=edges, width=width)
    model, rng = GraphNetwork(rounds), np.random.default_rng(seed)
    features = rng.standard_normal((nodes, width), dtype=np.float32)
    sources, targets = rng.integers(nodes, size=(2, edges), dtype=np.int32)
    graph = features, sources, np.sort(targets)
    labels = rng.integers(CLASSES, size=nodes, dtype=np.int32)

    def loss(params: Any, graph: tuple[jax.Array, ...], labels: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, *graph)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    params = random_variables(model, rng, *graph)["params"]
    return loss, params, jax.device_put(graph), jax.device_put(labels)
