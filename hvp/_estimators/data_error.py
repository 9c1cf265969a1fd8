"""The standard error of a trace that comes from sampling the data, not the probes.

Where each batch has probes of its own, `Spread` reads it from those. Otherwise it takes further
products.
"""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import by_batch, interface
from hvp._operators.base import Operator
from hvp._operators.blocks import quadratics
from hvp._operators.terms import Term
from hvp._params import draws, vectors
from hvp._results.checkpoints import Checkpoint
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._solvers.core import arguments

_MOST_PROBES = 32


class Spread(NamedTuple):
    """It holds roots, so that any scale stays in range."""

    root: jax.Array  # of the estimated variance, with that estimate's sign
    resolution: jax.Array  # the root of that estimate's standard error
    weight: jax.Array  # of the passes so far

    @property
    def stderr(self) -> jax.Array:
        """A difference between the batches that the probes cannot resolve may still be there."""
        return jnp.maximum(self.root, self.resolution)

    def with_pass(
        self, probes: jax.Array, weights: jax.Array, totals: jax.Array, errors: jax.Array
    ) -> "Spread":
        """From each batch's sum over its probes, and that sum's standard error."""
        probes = probes.astype(weights.dtype)
        deviations = (totals - jnp.sum(weights * totals) / jnp.sum(weights)) / probes
        found = deviations, errors / probes, self.root, self.resolution
        unit = jnp.stack([jnp.abs(x).max() for x in found]).max()
        deviations, errors, root, resolution = vectors.divide(found, unit)
        # This is without bias if a batch's variance goes as 1/weight.
        noise = weights * (1 - weights) * errors**2
        others = jnp.sum(weights > 0, dtype=weights.dtype) - 1
        variance = jnp.where(others > 0, jnp.sum(weights * deviations**2 - noise) / others, jnp.nan)
        uncertainty = jnp.sqrt(2 * jnp.sum(noise**2)) / others
        # A pass's precision goes as the square of its probes, while their noise is the larger part.
        weight = self.weight + probes**2
        share = probes**2 / weight
        variance = share * variance + (1 - share) * root * jnp.abs(root)
        uncertainty = jnp.hypot(share * uncertainty, (1 - share) * resolution**2)
        root = jnp.sign(variance) * jnp.sqrt(jnp.abs(variance))
        return Spread(unit * root, unit * jnp.sqrt(uncertainty), weight)


def probes_for(
    A: Operator, budget: int, checkpoint: Checkpoint | None, saved: dict[str, Any]
) -> tuple[int, int]:
    """How many blocks of how many probes to spend: at most a quarter of the budget, or two.

    `saved` is from `Watch.saved_options`.
    """
    probes = max(2, min(_MOST_PROBES, budget // 4))
    width = max(2, min(probes, arguments.affordable_vectors(A) // 3))
    if checkpoint is not None and saved:
        begun = checkpoint.next_phase({}).peek().get("width")
        # With other memory free, the saved run may have set fewer probes aside.
        left = budget - saved.get("max_products", 0)
        if left >= (begun or 2):
            probes = min(probes, left)
        elif left >= 0 and saved.get("scalars") and not begun:
            return 0, 0  # version 1 set none aside for a shifted or scaled operator
        width = min(probes, begun or width)
    return probes // width, width


def data_stderr(
    A: Operator, seed: jax.Array, blocks: int, width: int, checkpoint: Checkpoint | None
) -> jax.Array:
    if not by_batch.is_run_by_host(A) and checkpoint is None:
        return _on_device(interface.for_compiling(A), seed, blocks, width)
    phase = None
    if checkpoint is not None:
        order = [part["order"] for part in checkpoint.identity["contents"]["A"] if "order" in part]
        phase = checkpoint.next_phase(
            {"batches": by_batch.batch_count(A), "width": width, "order": order}
        )
    with phase.claimed() if phase else contextlib.nullcontext():
        return _from_host(A, seed, blocks, width, phase)


def _by_batch(A: Operator, probes: Any) -> Any:
    def measure(carry: None, term: Term) -> Any:
        values = quadratics(probes, term.multiply(probes, True))
        return None, (_unless_weightless(term.weight, values), term.weight)

    return by_batch.fold(A, measure, None)[1]


def _from_host(
    A: Operator, seed: jax.Array, blocks: int, width: int, checkpoint: Checkpoint | None
) -> jax.Array:
    found: list[tuple[jax.Array, jax.Array]] = []
    if checkpoint and (saved := checkpoint.read_identity()):
        now = checkpoint.identity
        if (saved["batches"], saved["width"]) != (now["batches"], now["width"]):
            raise checkpoint.refusal("the data was cut into other batches")
        found = checkpoint.restore(_types(A, checkpoint.saved_at // width, width, seed))
        order = saved.get("order", now["order"])
        # None says that a row is not the same batch in all blocks.
        now["order"] = order if len(found) >= blocks or order == now["order"] else None
    while len(found) < blocks:
        number = arguments.on_device(np.int32(len(found)), interface.space_of(A))
        probes = _probes(interface.space_of(A), seed, number, width)
        found.append((_by_batch if by_batch.is_run_by_host(A) else _quadratics)(A, probes))
        if checkpoint and (len(found) == blocks or checkpoint.is_due((len(found) + 1) * width)):
            checkpoint.save(len(found) * width, _beside(seed, found))
    is_mixed = checkpoint is not None and checkpoint.identity["order"] is None
    return _from_blocks(found, by_batch.keeps_order(A) and not is_mixed)


def _types(A: Operator, blocks: int, width: int, seed: jax.Array) -> Any:
    """Of what is known after some blocks."""

    def kind(*shape: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, interface.space_of(A).dtype, sharding=seed.sharding)

    return [(kind(by_batch.batch_count(A), width), kind(by_batch.batch_count(A)))] * blocks


def _beside(seed: jax.Array, arrays: Any) -> Any:
    """On all the devices that hold the seed."""
    return jax.device_put(processes.to_host(arrays), seed.sharding)


def _draw(space: Any, seed: jax.Array, number: jax.Array, width: int) -> Any:
    return draws.sign_block(space, seed, arguments.MOST_PRODUCTS + number * width, width)


def _measure(A: Operator, seed: jax.Array, blocks: int, width: int) -> jax.Array:
    values, weights = jax.lax.map(
        lambda number: _by_batch(A, _draw(interface.space_of(A), seed, number, width)),
        jnp.arange(blocks, dtype=jnp.int32),
    )
    return _spread(list(zip(values, weights, strict=True)), keeps_order=True)


def _spread(blocks: list[tuple[jax.Array, jax.Array]], keeps_order: bool) -> jax.Array:
    """The standard error of Σ weights·tr(H_b), from each block's values and weights by batch."""
    if keeps_order:  # otherwise a row is another batch in each block
        blocks = [(jnp.concatenate([values for values, _ in blocks], axis=1), blocks[0][1])]
    scale = jnp.max(jnp.abs(jnp.stack([values for values, _ in blocks])))
    unit = jnp.where(scale > 0, scale, 1)
    variance = jnp.stack([_variance(values / unit, weights) for values, weights in blocks]).mean()
    return scale * jnp.sqrt(jnp.maximum(variance, 0))


def _variance(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Without bias, if a batch's variance goes as 1/weight. NaN for a single batch."""
    probes, total = values.shape[1], jnp.sum(weights)
    count = jnp.sum(weights > 0, dtype=weights.dtype)
    deviations = values - jnp.sum(weights[:, None] * values, axis=0, keepdims=True) / total
    # The square of a mean over probes is too large by the variance of that mean.
    squares = jnp.mean(deviations, axis=1) ** 2 - jnp.var(deviations, axis=1, ddof=1) / probes
    return jnp.where(count > 1, total * jnp.sum(weights * squares) / (count - 1), jnp.nan)


_probes = jit(_draw, static_argnums=(0, 3))
_quadratics = jit(_by_batch)
_on_device = jit(_measure, static_argnums=(2, 3))
_from_blocks = jit(_spread, static_argnums=1)
_unless_weightless = jit(lambda weight, values: jnp.where(weight == 0, 0, values))
