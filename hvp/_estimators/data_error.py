"""The standard error of a trace that comes from sampling the data, not the probes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp import _processes as processes
from hvp._caches import jit
from hvp._results.checkpoints import Checkpoint
from hvp._solvers import arguments, draws

_MOST_PROBES = 32


def probes_for(A: Any, budget: int) -> tuple[int, int]:
    """How many blocks of how many probes to spend: at most a quarter of the budget, or two."""
    probes = max(2, min(_MOST_PROBES, budget // 4))
    width = max(1, min(probes, arguments.affordable_vectors(A) // 3))
    return probes // width, width


def data_stderr(
    A: Any, seed: jax.Array, blocks: int, width: int, checkpoint: Checkpoint | None
) -> jax.Array:
    if A.traceable and checkpoint is None:
        return _on_device(A, seed, blocks, width)
    sequel = checkpoint and checkpoint.sequel()
    values: list[jax.Array] = []
    if sequel and sequel.read_identity() == sequel.identity:
        values, weights = sequel.restore(_types(A, sequel.saved_at // width, width, seed))
    while len(values) < blocks:
        number = arguments.on_device(np.int32(len(values)), A._space)
        probes = _probes(A._space, seed, number, width)
        block, weights = _quadratics(A, probes) if A.traceable else A._batch_quadratics(probes)
        values.append(block)
        if sequel and (len(values) == blocks or sequel.is_due((len(values) + 1) * width)):
            sequel.save(len(values) * width, _beside(seed, (values, weights)))
    return _from_blocks(values, weights)


def _types(A: Any, blocks: int, width: int, seed: jax.Array) -> Any:
    """Of what is known after some blocks."""

    def kind(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, A.dtype, sharding=seed.sharding)

    return [kind(A._batch_count, width)] * blocks, kind(A._batch_count)


def _beside(seed: jax.Array, arrays: Any) -> Any:
    """On all the devices that hold the seed."""
    return jax.device_put(processes.to_host(arrays), seed.sharding)


def _draw(space: Any, seed: jax.Array, number: jax.Array, width: int) -> Any:
    return draws.sign_block(space, seed, arguments.MOST_PRODUCTS + number * width, width)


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
_quadratics = jit(lambda A, probes: A._batch_quadratics(probes))
_on_device = jit(_measure, static_argnums=(2, 3))
_from_blocks = jit(_spread)
