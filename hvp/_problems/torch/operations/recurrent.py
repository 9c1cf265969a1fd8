"""PyTorch's recurrent layers as one operation each, which becomes a `scan`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

KINDS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}

# It is only ever traced, so it needs shapes and no values.
torch.library.define(
    "hvp::recurrent",
    "(Tensor x, Tensor[] states, Tensor[] weights, str kind, bool batch_first, int ways)"
    " -> Tensor[]",
)


@torch.library.register_fake("hvp::recurrent")
def _shapes(
    x: Any, states: list[Any], weights: list[Any], kind: str, batch_first: bool, ways: int
) -> list[Any]:
    return [x.new_empty(*x.shape[:2], ways * states[0].shape[-1]), *map(torch.empty_like, states)]


def operands_of(function: Any, args: Sequence[Any]) -> tuple[Any, ...] | None:
    """Of `hvp::recurrent`. None for packed sequences, dropout, projections and the like."""
    if function not in KINDS or len(args) != 9 or not isinstance(args[3], bool):
        return None
    x, states, weights, has_biases, layers, dropout, is_training, is_two_way, batch_first = args
    states, ways = states if isinstance(states, list | tuple) else [states], 1 + is_two_way
    is_plain = len(weights) == layers * ways * (2 + 2 * has_biases) and not (
        dropout and is_training
    )
    if not is_plain or torch.is_autocast_enabled(x.device.type):
        return None
    return x, states, weights, KINDS[function], batch_first, ways


def recurrent(
    x: jax.Array,
    states: Sequence[jax.Array],
    weights: Sequence[jax.Array],
    kind: str,
    batch_first: bool,
    ways: int,
) -> list[jax.Array]:
    """The last layer's outputs, and then the final states of all layers."""
    cells = len(states[0])
    each, finals = len(weights) // cells, []
    x = x.swapaxes(0, 1) if batch_first else x
    for first in range(0, cells, ways):
        runs = [
            _run(
                kind,
                x,
                [state[i] for state in states],
                i > first,
                *weights[i * each : (i + 1) * each],
            )
            for i in range(first, first + ways)
        ]
        finals += [final for final, _ in runs]
        x = jnp.concatenate([outputs for _, outputs in runs], -1)
    return [x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*finals, strict=True))]


def _run(
    kind: str,
    x: jax.Array,
    state: list[jax.Array],
    is_reversed: bool,
    input_weight: jax.Array,
    hidden_weight: jax.Array,
    input_bias: Any = 0,
    hidden_bias: Any = 0,
) -> tuple[list[jax.Array], jax.Array]:
    sigmoid = jax.nn.sigmoid

    def step(state: list[jax.Array], given: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        recalled = state[0] @ hidden_weight.T + hidden_bias
        if kind == "lstm":
            admit, forget, new, emit = jnp.split(given + recalled, 4, -1)
            memory = sigmoid(forget) * state[1] + sigmoid(admit) * jnp.tanh(new)
            state = [sigmoid(emit) * jnp.tanh(memory), memory]
        elif kind == "gru":
            reset, keep, _ = jnp.split(given + recalled, 3, -1)
            new = jnp.tanh(
                jnp.split(given, 3, -1)[2] + sigmoid(reset) * jnp.split(recalled, 3, -1)[2]
            )
            state = [sigmoid(-keep) * new + sigmoid(keep) * state[0]]
        else:
            state = [getattr(jax.nn, kind)(given + recalled)]
        return state, state[0]

    return jax.lax.scan(step, state, x @ input_weight.T + input_bias, reverse=is_reversed)
