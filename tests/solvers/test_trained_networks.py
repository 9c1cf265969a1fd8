"""Solves with precision="fast" on trained, saturated and badly scaled networks, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import hvp
from benchmarks import workloads
from models import trained_cnn, trained_gpt
from tests.oracles import flat, float64_on_cpu, normal, standard_promotion, to_float64, weights
from tests.solvers.planted import host, relative_residual, true_residuals

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")


def assert_within_its_bounds(dense, result, which, float32_error=0.0):
    """A result is of the float32 operator, which is `float32_error` from the dense one."""
    values, norm = np.linalg.eigvalsh(dense), np.linalg.norm(dense, 2)
    k = len(result.values)
    expected = values[: -k - 1 : -1]
    if which == "both":
        expected = np.r_[expected[: k // 2], values[k // 2 - 1 :: -1]]
    bounds = host(result.residuals) + 2e-6 * norm + 2 * float32_error
    assert result.ok
    assert (true_residuals(dense, result) <= 1.01 * bounds).all()
    assert (
        np.abs(host(result.values) - expected) <= np.maximum(bounds, 1e-2 * abs(expected))
    ).all()
    return expected


@functools.partial(jax.jit, static_argnums=(0, 1))
def derivative(kind, function, params, args):
    """With the data as arguments, so that a sweep compiles it once."""
    point, unravel = ravel_pytree(params)
    return kind(lambda x: function(unravel(x), *args))(point)


def in_float64(kind, function, params, *args):
    with float64_on_cpu(), standard_promotion():  # JAX's own attention has a float32 softmax
        return np.asarray(derivative(kind, function, *to_float64((params, args))))


dense_hessian = functools.partial(in_float64, jax.hessian)


def itself(function):
    return function


def dense_gauss_newton(forward, criterion, params, *args):
    logits = in_float64(itself, forward, params, *args)
    jacobian = in_float64(jax.jacfwd, forward, params, *args).reshape(logits.size, -1)
    return jacobian.T @ dense_hessian(criterion, logits, *args) @ jacobian


def assert_solves_the_damped_system(G, dense):
    damping, b = 1e-4 * np.linalg.norm(dense, 2), flat(G.gradient).astype(np.float32)
    result = hvp.cg(G, b, damping=damping)
    assert result.status == hvp.Status.CONVERGED
    # What float32 itself adds, in products that are 1e-7 off, is a few percent of this.
    assert relative_residual(dense + damping * np.eye(len(b)), result.x, b) <= 1.1e-4


MODELS = {
    "trained-cnn": functools.partial(
        trained_cnn.problem, batch=20, channels=(2, 2), hidden=8, rate=1e-2
    ),
    "trained-gpt": functools.partial(
        trained_gpt.problem, batch=4, length=4, width=4, layers=1, heads=1, steps=1000
    ),
}


@pytest.mark.system
@pytest.mark.parametrize("name", MODELS)
def test_the_trained_models(name):
    loss, params, *args = MODELS[name]()
    assert loss(params, *args) < (1e-3 if name == "trained-cnn" else 4)
    ends = hvp.eigsh(hvp.Hessian(loss, params, *args, precision="fast"), 3, which="both")
    expected = assert_within_its_bounds(dense_hessian(loss, params, *args), ends, "both")
    np.testing.assert_allclose(ends.values, expected, rtol=1e-2)
    parts = workloads.classifier(name, tiny=True)
    G = hvp.GaussNewton(*parts, params, *args, precision="fast")
    assert_solves_the_damped_system(G, dense_gauss_newton(*parts, params, *args))


def forward(params, x, labels, decay):
    h = x @ params["a"]
    h = (h - h.mean(0, keepdims=True)) * jax.lax.rsqrt(h.var(0, keepdims=True) + 1e-5)
    return jnp.tanh(jnp.tanh(h) @ params["b"]) @ params["c"]


def criterion(logits, x, labels, decay):
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)
    return -picked.mean()


def loss(params, *args):
    penalty = sum(jnp.sum(leaf**2) for leaf in params.values())
    return criterion(forward(params, *args), *args) + args[-1] * penalty


@jax.jit
def trained(params, steps, *args):
    adam = optax.adam(3e-2)

    def step(_, carry):
        with standard_promotion():
            updates, moments = adam.update(jax.grad(loss)(carry[0], *args), carry[1])
        return optax.apply_updates(carry[0], updates), moments

    return jax.lax.fori_loop(0, steps, step, (params, adam.init(params)))[0]


def drawn(seed):
    """Trained more or less, made more sure of itself, and with inputs of unlike scales."""
    rng, x = np.random.default_rng(seed), normal(seed, 32, 6)
    labels = np.argmax(x @ normal(seed + 1, 6, 3), axis=1).astype(np.int32)
    x *= (10.0 ** rng.uniform(-1, 1, 6) if seed % 2 else np.ones(6)).astype(np.float32)
    x[:, 0] += [0, 0, 30][seed % 3]
    args = x, labels, np.float32([0, 0, 0, 1e-4][seed % 4])
    params = trained(weights(seed, a=(6, 8), b=(8, 8), c=(8, 3)), rng.choice([30, 1000]), *args)
    return params | {"c": params["c"] * np.float32(rng.choice([1, 2]))}, *args


@pytest.mark.system
@pytest.mark.slow
def test_no_result_is_outside_its_bound():
    for seed in range(30):
        problem = drawn(seed)
        H, dense = hvp.Hessian(loss, *problem, precision="fast"), dense_hessian(loss, *problem)
        assert np.linalg.norm(host(H.to_dense()) - dense, 2) <= 1.5 * H.eps * np.linalg.norm(
            dense, 2
        )
        # Normalizing a feature with a mean of 30 costs float32 itself some digits.
        exact = hvp.Hessian(loss, *problem, precision="highest")
        gap = np.linalg.norm(host(exact.to_dense()) - dense, 2)
        assert gap < 2e-4 * np.linalg.norm(dense, 2)
        assert_within_its_bounds(dense, hvp.eigsh(H, 2, which="both"), "both", gap)
        assert_within_its_bounds(dense, hvp.eigsh(H, 2), "largest", gap)
        if seed % 3 == 0:
            G = hvp.GaussNewton(forward, criterion, *problem, precision="fast")
            assert_solves_the_damped_system(G, dense_gauss_newton(forward, criterion, *problem))


def test_weight_decay_does_not_hide_broken_products():
    params = weights(0, a=(4, 6), b=(6, 2), unread=(2**9, 2**9))
    x = normal(1, 16, 4)
    x[0, 0] = 1e9  # tanh saturates, so float32 does not mind

    def decayed(params):
        fit = jnp.mean((jnp.tanh(x @ params["a"]) @ params["b"] - 1) ** 2)
        return fit + sum(jnp.sum(leaf**2) for leaf in params.values())

    assert hvp.Hessian(decayed, params, precision="fast").plan.precision == "mixed"


def test_an_error_that_is_measured_under_jit_is_not_lost():
    problem = drawn(2)
    built = jax.jit(lambda *given: hvp.Hessian(loss, *given, precision="fast"))(*problem)
    dense = dense_hessian(loss, *problem)
    gap = np.linalg.norm(host(built.to_dense()) - dense, 2) / np.linalg.norm(dense, 2)
    assert built.eps / 5 <= gap <= built.eps
    assert built.eps > 2e-3
