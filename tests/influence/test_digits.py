"""The recipe that the manual teaches, on a trained network."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hvp
from models.mnist import digits
from tests.oracles import standard_promotion

Params = list[dict[str, jax.Array]]
Batch = tuple[np.ndarray, np.ndarray]
WIDTHS = (196, 64, 64, 10)
WEIGHT_DECAY = 1e-3


def forward(params: Params, batch: Batch) -> jax.Array:
    x = jnp.asarray(batch[0])
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"]


def criterion(logits: jax.Array, batch: Batch) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def losses(params: Params, batch: Batch) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(forward(params, batch), batch[1])


def small_digits(train: int, test: int) -> tuple[Batch, Batch]:
    images, labels = digits(train + test)
    x = images.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, WIDTHS[0])
    return (x[:train], labels[:train]), (x[train:], labels[train:])


@functools.partial(jax.jit, static_argnums=2)
def trained(key: jax.Array, batch: Batch, steps: int = 300) -> Params:
    """By full-batch Adam, from a start that the key decides."""
    shapes = zip(jax.random.split(key, 3), WIDTHS, WIDTHS[1:], strict=False)
    start = [
        {"kernel": jax.random.normal(key, (m, n)) * m**-0.5, "bias": jnp.zeros(n)}
        for key, m, n in shapes
    ]
    adam = optax.chain(
        optax.add_decayed_weights(WEIGHT_DECAY),
        optax.adam(optax.cosine_decay_schedule(0.01, steps)),
    )

    def step(_: int, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        params, state = carry
        updates, state = adam.update(
            jax.grad(lambda p: losses(p, batch).mean())(params), state, params
        )
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, steps, step, (start, adam.init(start)))[0]


def correlations(scores: jax.Array, reference: jax.Array) -> np.ndarray:
    """Pearson's, for each test example."""
    pairs = zip(np.asarray(scores), np.asarray(reference), strict=True)
    return np.array([np.corrcoef(row, other)[0, 1] for row, other in pairs])


@pytest.mark.system
@pytest.mark.filterwarnings("ignore::hvp.ConvergenceWarning")
def test_ten_preconditioned_products_are_near_the_converged_scores():
    train, test = small_digits(1000, 6)
    with standard_promotion():
        params = trained(jax.random.key(0), train)
        G, K = (kind(forward, criterion, params, train) for kind in (hvp.GaussNewton, hvp.KFAC))
        damping = 1e-3 * float(hvp.eigsh(G, 1, progress=False).values[0])
        options = {"damping": damping, "preconditioner": K, "progress": False}
        converged = hvp.influence(G, losses, params, train, test, **options)
        ten = hvp.influence(G, losses, params, train, test, max_products=10, **options)
    assert converged.ok
    assert ten.products <= 60
    assert correlations(ten.scores, converged.scores).min() > 0.95
