"""What the solvers get out of each product, on lenet."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.linalg import eigh_tridiagonal

import hvp
from models import lenet
from tests.oracles import standard_promotion

pytestmark = pytest.mark.system

TOL = 1e-3
BUDGET = 100


def ideal_products(H: hvp.Operator, k: int, key: jax.Array, most: int = 60) -> int:
    """The first step at which Lanczos, never restarted, has the top k to `TOL`."""
    run = hvp.lanczos(H, most, key=key, progress=False)
    alpha, beta = np.asarray(run.alpha, float), np.asarray(run.beta, float)
    for steps in range(k, most):
        values, vectors = eigh_tridiagonal(alpha[:steps], beta[: steps - 1])
        if (np.abs(beta[steps - 1] * vectors[-1, -k:]) <= TOL * np.abs(values[-k:])).all():
            return steps
    raise RuntimeError(f"Lanczos needs more than {most} steps")


def logits(params: Any, images: jax.Array) -> Any:
    return lenet.LeNet().apply({"params": params}, images)


def cross_entropy(params: Any, images: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy(logits(params, images), targets).mean()


def trained_lenet(steps: int = 100) -> tuple[Any, jax.Array, jax.Array]:
    _, params, images, targets = lenet.problem()
    adam = optax.adam(1e-3)

    @jax.jit
    def step(params: Any, state: Any, *data: jax.Array) -> Any:
        updates, state = adam.update(jax.grad(cross_entropy)(params, *data), state)
        return optax.apply_updates(params, updates), state

    state = adam.init(params)
    for _ in range(steps):
        params, state = step(params, state, images, targets)
    return params, images, targets


@jax.jit
def exact_trace(params: Any, images: jax.Array) -> jax.Array:
    """The logits are piecewise linear in each weight, so the diagonal is Gauss-Newton's."""

    def of_one(image: jax.Array) -> jax.Array:
        p = jax.nn.softmax(logits(params, image[None])[0])
        slopes = jax.jacrev(lambda w: jax.nn.log_softmax(logits(w, image[None])[0]))(params)
        return p @ sum(jnp.sum(s.reshape(len(p), -1) ** 2, 1) for s in jax.tree.leaves(slopes))

    with jax.default_matmul_precision("highest"):
        return jax.lax.map(of_one, images).mean()


def trace_errors(seeds: int, probes: int) -> dict[str, float]:
    """Relative errors at `BUDGET` products. Hutchinson's follows from the spread of `probes`."""
    params, images, targets = trained_lenet()
    H = hvp.Hessian(cross_entropy, params, images, targets, precision="highest")
    truth = float(exact_trace(params, images))
    with warnings.catch_warnings(action="ignore", category=hvp.ConvergenceWarning):
        runs = [
            hvp.trace(H, rtol=0, max_products=BUDGET, key=jax.random.key(seed), progress=False)
            for seed in range(seeds)
        ]
    errors = np.array([run.value for run in runs]) - truth

    rng, samples = np.random.default_rng(0), []
    for _ in range(probes // 10):
        signs = rng.choice([-1.0, 1.0], (H.shape[0], 10))
        samples.append(np.sum(signs * np.asarray(H @ signs), axis=0))
    return {
        "trace": float(np.sqrt(np.mean(errors**2)) / truth),
        "Hutchinson": float(np.sqrt(np.mean((np.array(samples) - truth) ** 2) / BUDGET) / truth),
    }


def test_top_ten_of_lenet_in_twice_the_ideal_products():
    H, key = hvp.Hessian(*lenet.problem(), precision="highest"), jax.random.key(0)
    result = hvp.eigsh(H, 10, tol=TOL, key=key, progress=False)
    assert result.ok
    assert result.products <= 2 * ideal_products(H, 10, key)


@pytest.mark.slow
def test_trace_of_trained_lenet_has_a_fifth_of_hutchinsons_error():
    with standard_promotion():  # for Adam
        errors = trace_errors(seeds=3, probes=50)
    assert errors["trace"] <= errors["Hutchinson"] / 5
