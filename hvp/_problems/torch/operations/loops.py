"""Loops that PyTorch runs step by step, that a recording holds whole, and that become a `scan`.

They are the recurrent layers, and the recursion of connectionist temporal classification (CTC).
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch.nn import functional

Recorder = Callable[[Any, tuple[Any, ...], Callable[[], Any]], Any]
"""Runs a function, and records in its place an operation on these operands."""
Tensor = Any

recorder: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar("recorder", default=None)

IMPOSSIBLE = -1e30  # as a score of CTC, since -inf would make the derivatives NaN
KINDS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}

# These are only ever traced, so they need shapes and no values.
torch.library.define(
    "hvp::recurrent",
    "(Tensor x, Tensor[] states, Tensor[] weights, str kind, bool batch_first, int ways)"
    " -> Tensor[]",
)
torch.library.define("hvp::ctc", "(Tensor emissions, Tensor may_skip, Tensor lengths) -> Tensor")
torch.library.register_fake(
    "hvp::ctc", lambda emissions, *_: emissions.new_empty(emissions.shape[1:])
)


@torch.library.register_fake("hvp::recurrent")
def _shapes(
    x: Any, states: list[Any], weights: list[Any], kind: str, batch_first: bool, ways: int
) -> list[Any]:
    return [x.new_empty(*x.shape[:2], ways * states[0].shape[-1]), *map(torch.empty_like, states)]


def as_one(operation: Any, operands: tuple[Any, ...], run: Callable[[], Any]) -> Any:
    """It calls the `Recorder`, if there is one."""
    record = recorder.get()
    return run() if record is None else record(operation, operands, run)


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


def _recurrent(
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
            _run(kind, x, [s[i] for s in states], i > first, *weights[i * each : (i + 1) * each])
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


def final_scores(emissions: Tensor, may_skip: Tensor, lengths: Tensor) -> Tensor:
    """Each state's score at its example's last frame. `emissions` is (frames, examples, states).

    A state is a place in a target that has a blank before and after each label. Its score is the
    log probability of the alignments that have reached it. Both forms below keep the best score
    near zero and add the shifts last, since rounding large scores would spoil the derivatives.
    """
    operands = emissions, may_skip, lengths
    return as_one(torch.ops.hvp.ctc.default, operands, functools.partial(_ctc_loop, *operands))


def _ctc_loop(emissions: Tensor, may_skip: Tensor, lengths: Tensor) -> Tensor:
    scores, shifts = torch.full_like(emissions[0], IMPOSSIBLE), 0
    scores[:, 0] = 0
    for frame, emitted in enumerate(emissions):
        padded = functional.pad(scores, (2, 0), value=IMPOSSIBLE)
        skipped = padded[:, :-2].where(may_skip, IMPOSSIBLE)
        new = torch.stack([scores, padded[:, 1:-1], skipped]).logsumexp(0) + emitted
        new = new.where(frame < lengths[:, None], scores)
        shift = new.detach().amax(1, keepdim=True)
        scores, shifts = (new - shift).masked_fill(new < IMPOSSIBLE / 2, IMPOSSIBLE), shifts + shift
    return scores + shifts


def _ctc_scan(emissions: jax.Array, may_skip: jax.Array, lengths: jax.Array) -> jax.Array:
    def step(scores: jax.Array, given: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        frame, emitted = given
        padded = jnp.pad(scores, ((0, 0), (2, 0)), constant_values=IMPOSSIBLE)
        skipped = jnp.where(may_skip, padded[:, :-2], IMPOSSIBLE)
        new = jax.nn.logsumexp(jnp.stack([scores, padded[:, 1:-1], skipped]), 0) + emitted
        new = jnp.where(frame < lengths[:, None], new, scores)
        shift = lax.stop_gradient(new).max(1, keepdims=True)
        return jnp.where(new < IMPOSSIBLE / 2, IMPOSSIBLE, new - shift), shift

    start = jnp.full(emissions.shape[1:], IMPOSSIBLE, emissions.dtype).at[:, 0].set(0)
    scores, shifts = lax.scan(step, start, (jnp.arange(len(emissions)), emissions))
    return scores + shifts.sum(0)


LOOPS: dict[str, Callable[..., Any]] = {"recurrent": _recurrent, "ctc": _ctc_scan}
