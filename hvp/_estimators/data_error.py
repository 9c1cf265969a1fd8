"""The standard error of a trace that comes from sampling the data, not the probes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._caches import jit
from hvp._solvers import arguments, vectors

_MOST_PROBES = 32


def probes_for(A: Any, budget: int) -> tuple[int, int]:
    """How many blocks of how many probes to spend: at most a quarter of the budget, or two."""
    probes = max(2, min(_MOST_PROBES, budget // 4))
    width = max(1, min(probes, arguments.affordable_vectors(A) // 3))
    return probes // width, width


def data_stderr(A: Any, seed: jax.Array, blocks: int, width: int) -> jax.Array:
    if A.traceable:
        return _on_device(A, seed, blocks, width)
    numbers = jax.device_put([np.int32(number) for number in range(blocks)])
    found = [A._batch_quadratics(_probes(A._space, seed, number, width)) for number in numbers]
    return _from_blocks([values for values, _ in found], found[0][1])


def _draw(space: Any, seed: jax.Array, number: jax.Array, width: int) -> Any:
    return vectors.sign_block(space, seed, arguments.MOST_PRODUCTS + number * width, width)


def _measure(A: Any, seed: jax.Array, blocks: int, width: int) -> jax.Array:
    values, weights = jax.lax.map(
        lambda number: A._batch_quadratics(_draw(A._space, seed, number, width)), jnp.arange(blocks)
    )
    return _spread(list(values), weights[0])


def _spread(blocks: list[jax.Array], weights: jax.Array) -> jax.Array:
    """The standard error of Σ weights·tr(H_b), if a batch's variance goes as 1/weight."""
    values = jnp.concatenate(blocks, axis=1)
    probes = values.shape[1]
    total = jnp.sum(weights)
    deviations = values - jnp.sum(weights[:, None] * values, axis=0) / total
    scale = jnp.max(jnp.abs(deviations))
    deviations /= jnp.where(scale > 0, scale, 1)
    # The square of a mean over probes is too large by the variance of that mean.
    squares = jnp.mean(deviations, axis=1) ** 2 - jnp.var(deviations, axis=1, ddof=1) / probes
    variance = total * jnp.sum(weights * squares) / (jnp.sum(weights > 0) - 1)
    return jnp.where(jnp.sum(weights > 0) > 1, scale * jnp.sqrt(jnp.maximum(variance, 0)), jnp.nan)


_probes = jit(_draw, static_argnums=(0, 3))
_on_device = jit(_measure, static_argnums=(2, 3))
_from_blocks = jit(_spread)
