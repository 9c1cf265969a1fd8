"""The recursion of connectionist temporal classification, as a loop and as a `scan`.

A state is a place in a target that has a blank before and after each label. Its score is the log
probability of the alignments that have reached it. Both forms keep the best score near zero and
add the shifts last, since the rounding of large scores would spoil the derivatives.
"""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch.nn import functional

from hvp._problems.torch.operations.whole import as_one

Tensor = Any

IMPOSSIBLE = -1e30  # A score of -inf would make the derivatives NaN.

# It is only ever traced, so it needs shapes and no values.
torch.library.define("hvp::ctc", "(Tensor emissions, Tensor may_skip, Tensor lengths) -> Tensor")
torch.library.register_fake(
    "hvp::ctc", lambda emissions, *_: emissions.new_empty(emissions.shape[1:])
)


def final_scores(emissions: Tensor, may_skip: Tensor, lengths: Tensor) -> Tensor:
    """Each state's score at its example's last frame. `emissions` is (frames, examples, states)."""
    operands = emissions, may_skip, lengths
    return as_one(torch.ops.hvp.ctc.default, lambda: _loop(*operands), *operands)


def _loop(emissions: Tensor, may_skip: Tensor, lengths: Tensor) -> Tensor:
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


def scan(emissions: jax.Array, may_skip: jax.Array, lengths: jax.Array) -> jax.Array:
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
