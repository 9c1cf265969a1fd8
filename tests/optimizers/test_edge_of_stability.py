"""Full-batch gradient descent on real digits. Run with -s for the figures in the manual."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hvp
from models.mnist import digits
from tests.oracles import float64_on_cpu, to_float64

pytestmark = pytest.mark.system

STEPS, EVERY, TOL = 3000, 20, 1e-3


def problem(pool, widths):
    images, labels = digits(500)
    side = 28 // pool
    x = images.reshape(500, side, pool, side, pool).mean((2, 4)).reshape(500, -1)
    draw = np.random.default_rng(0).standard_normal
    params = [
        {"w": np.float32(draw((a, b)) / np.sqrt(3 * a)), "b": np.zeros(b, np.float32)}
        for a, b in itertools.pairwise((side**2, *widths, 10))
    ]
    return params, x, np.eye(10, dtype=np.float32)[labels]


def loss(params, x, y):
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["w"] + layer["b"][None])
    return jnp.mean(jnp.sum((x @ params[-1]["w"] + params[-1]["b"][None] - y) ** 2, axis=1)) / 2


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def train(steps, every, verify_every, rate, params, x, y):
    """The parameters that were measured, and the states that say what was found."""
    tracker = hvp.track_sharpness(every=every, verify_every=verify_every, precision="highest")
    tx = optax.chain(tracker, optax.sgd(rate))

    def step(carry, _):
        params, state = carry
        grads = jax.grad(loss)(params, x, y)
        updates, state = tx.update(grads, state, params, value_fn=loss, x=x, y=y)
        return (optax.apply_updates(params, updates), state), None

    def stretch(carry, _):
        following = jax.lax.scan(step, carry, length=every)[0]
        return following, (carry[0], following[1][0]._replace(vectors=()))

    return jax.lax.scan(stretch, (params, tx.init(params)), length=steps // every)[1]


@jax.jit
def from_cold(trajectory, x, y):
    def solve(params):
        found = hvp.eigsh(hvp.Hessian(loss, params, x, y, precision="highest"), 1, tol=TOL)
        return found.values[0], found.products

    return jax.lax.map(solve, trajectory)


@pytest.mark.parametrize("rate", [0.2, 0.3, 0.4])
def test_sharpness_settles_at_the_edge_for_half_the_products(rate):
    params, x, y = problem(2, (32, 32))
    trajectory, states = jax.device_get(train(STEPS, EVERY, 10, rate, params, x, y))
    cold, cold_products = jax.device_get(from_cold(trajectory, x, y))
    share = states.values[:, 0] * rate / 2
    settled, off = share[-1000 // EVERY :], np.abs(states.values[:, 0] / cold - 1)
    print(
        f"\nrate {rate}: from {share[0]:.2f} to {settled.min():.3f}-{settled.max():.3f} of the "
        f"edge; products {states.products.mean():.1f} warm, {cold_products.mean():.1f} cold; "
        f"{np.sum(off > 2 * TOL)} of {len(off)} off, by at most {off.max():.1e}"
    )
    assert states.converged.all()
    assert np.ptp(share) > 0.2
    # The run is chaotic, so its rare spikes differ from one processor to the next.
    assert np.quantile(np.abs(settled - 1), 0.9) < 0.1
    assert states.products.sum() <= cold_products.sum() / 2
    assert np.mean(off > 2 * TOL) <= 0.03
    assert off.max() < 0.05


def test_crossing_eigenvalues_are_the_dense_ones():
    params, x, y = problem(7, (8,))
    x, y = 3 * x[:50], y[:50]
    trajectory, states = jax.device_get(train(1000, 1, 1, 0.5, params, x, y))
    window = slice(-300, None)
    points, x, y = to_float64((jax.tree.map(lambda leaf: leaf[window], trajectory), x, y))
    with float64_on_cpu():

        def hessian(params):
            flat, unravel = jax.flatten_util.ravel_pytree(params)
            return jax.hessian(lambda w: loss(unravel(w), x, y))(flat)

        values, vectors = np.linalg.eigh(jax.lax.map(hessian, points))
    turns = np.abs(np.sum(vectors[1:, :, -1] * vectors[:-1, :, -1], axis=1)) < 0.5**0.5
    off = np.abs(states.values[window, 0] / values[:, -1] - 1)
    print(
        f"\nn = {values.shape[1]}: the top eigenvector changed {turns.sum()} times; "
        f"{np.sum(off > 2 * TOL)} of {len(off)} off, by at most {off.max():.1e}"
    )
    assert turns.sum() >= 5
    assert off.max() < 2 * TOL
