"""Norms in their many spellings, and what only looks like one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hvp
from tests.compiler.cases import quick_and_system
from tests.oracles import (
    error,
    exact_product,
    flat,
    in_float64,
    normal,
    random_like,
    standard_promotion,
    weights,
)

PARAMS = weights(0, first=(3, 6), last=(6, 2))
X = normal(1, 6, 6, 3)  # equal lengths, so that shapes alone cannot tell the axes apart
KEPT = {"keepdims": True}


@pytest.fixture(autouse=True)
def _promotion():
    with standard_promotion():
        yield


def divided_by(variance):
    return lambda h: h / jnp.sqrt(variance(h) + 3)


def bare(layer, **options):
    module = layer(use_bias=False, use_scale=False, **options)
    return lambda h: module.apply(module.init(jax.random.key(0), h), h, mutable=True)[0]


def nnx_layer_norm(h):
    return nnx.LayerNorm(6, use_bias=False, use_scale=False, rngs=nnx.Rngs(0))(h)


def centred(h, axis=-1):
    return h - h.mean(axis, **KEPT)


FROM_MOMENTS = {
    "LayerNorm": bare(nn.LayerNorm),
    "BatchNorm": bare(nn.BatchNorm, use_running_average=False),
    "GroupNorm": bare(nn.GroupNorm, num_groups=2),
    "InstanceNorm": bare(nn.InstanceNorm),
    "NNX": nnx_layer_norm,
    "standardize": jax.nn.standardize,
    "products": lambda h: (
        centred(h) / jnp.sqrt((h * h).mean(-1) - h.mean(-1) * h.mean(-1))[..., None]
    ),
    "in a scan": lambda h: jax.lax.map(jax.nn.standardize, h),
}
FROM_DEVIATIONS = {
    "var": divided_by(lambda h: h.var(-1, **KEPT)),
    "std with ddof": lambda h: centred(h, (0, 2)) / h.std((0, 2), ddof=1, **KEPT),
    "a power": divided_by(lambda h: jnp.sum(centred(h, 1) ** 2.0, 1, **KEPT)),
    "a reciprocal": divided_by(lambda h: jnp.sum((h - h.sum(0) * (1 / 6)) ** 2, 0)),
    "under vmap": jax.vmap(divided_by(jnp.var)),
    "under checkpoint": jax.checkpoint(divided_by(lambda h: h.var(0))),
}
LOOKALIKES = {
    "another axis": divided_by(lambda h: jnp.mean(centred(h, 0) ** 2, 1, **KEPT)),
    "fewer axes": divided_by(lambda h: jnp.mean(centred(h, (0, 1)) ** 2, 0, **KEPT)),
    "spread along another axis": divided_by(lambda h: jnp.mean((h - h.mean(2)) ** 2, 2, **KEPT)),
    "transposed": divided_by(lambda h: jnp.mean(centred(h, 2).mT ** 2, 2, **KEPT)),
    "not the mean": divided_by(lambda h: jnp.mean((h - h.sum(0) / 5) ** 2, 0)),
    "another's mean": divided_by(lambda h: jnp.mean((h - h[::-1, ::-1].mean(0)) ** 2, 0)),
    "weighted": divided_by(lambda h: jnp.mean(centred(h) ** 2 * jnp.arange(6), -1, **KEPT)),
    "fourth power": divided_by(lambda h: jnp.mean(centred(h) ** 4, -1, **KEPT)),
    "covariance": divided_by(lambda h: jnp.mean(centred(h) * centred(h).mT, -1, **KEPT) / 9),
    "moments along two axes": divided_by(lambda h: (h**2).mean(0) - h.mean(1) ** 2),
    "moments out of line": divided_by(lambda h: (h**2).mean(0) - h.mean(0).T ** 2),
    "moments transposed": divided_by(lambda h: (h**2).mT.mean(1) - h.mean(1) ** 2),
    "a frozen mean": divided_by(lambda h: jnp.mean((h - jax.lax.stop_gradient(h.mean(0))) ** 2, 0)),
}


def loss_with(norm, offset=0.0):
    return lambda p, x: jnp.mean(jnp.sin(norm(x @ p["first"] + offset) @ p["last"]))


def is_rewritten(H):
    assert not any("left to JAX" in line for line in H.plan.rewrites)
    return any(line.startswith("variance") for line in H.plan.rewrites)


NORMS = FROM_MOMENTS | FROM_DEVIATIONS | LOOKALIKES


@pytest.mark.parametrize("name", NORMS)
def test_products_are_right_and_only_a_variance_is_rewritten(name):
    loss, v = loss_with(NORMS[name]), random_like(PARAMS)
    H = hvp.Hessian(loss, PARAMS, X, precision="highest")
    assert is_rewritten(H) == (name not in LOOKALIKES)
    assert error(H @ v, exact_product(loss, PARAMS, v, X)) < 2e-5


@pytest.mark.parametrize("name", quick_and_system(["LayerNorm"], list(FROM_MOMENTS)[1:]))
def test_a_large_mean_costs_few_digits(name):
    loss, v = loss_with(FROM_MOMENTS[name], offset=300.0), random_like(PARAMS)
    expected = exact_product(loss, PARAMS, v, X)
    with jax.default_matmul_precision("highest"):
        flat_loss = lambda x: loss({"first": x[:18].reshape(3, 6), "last": x[18:].reshape(6, 2)}, X)  # noqa: E731
        stock = jax.jvp(jax.grad(flat_loss), (flat(PARAMS).astype(np.float32),), (v,))[1]
    assert error(stock, expected) > 3e-3
    assert error(hvp.hvp(loss, PARAMS, v, X, precision="highest"), expected) < 3e-4


ACROSS_EXAMPLES = {
    "deviations": lambda h: centred(h, 0) / jnp.sqrt(h.var(0) + 1e-5),
    "moments": FROM_MOMENTS["BatchNorm"],
    "along the last axis": lambda h: jax.nn.standardize(h.T).T,
    "in a scan": lambda h: jax.lax.map(jax.nn.standardize, h.T).T,
}


def assert_regression_is_right(norm, x, bound):
    def loss(p, x, y):
        return jnp.mean((jnp.tanh(norm(x @ p["first"])) @ p["last"] - y) ** 2)

    data, v = (x, normal(5, len(x), 2)), random_like(PARAMS)
    expected = exact_product(loss, PARAMS, v, *data)
    assert error(hvp.Hessian(loss, PARAMS, *data, precision="highest") @ v, expected) < bound
    assert error(hvp.hvp(loss, PARAMS, v, *data, precision="highest"), expected) < bound


@pytest.mark.parametrize("name", quick_and_system(["deviations"], list(ACROSS_EXAMPLES)[1:]))
def test_an_input_with_a_large_mean_costs_its_digits_only_once(name):
    """Here the tangents have that mean too, and the weights' gradient multiplies by it again."""
    x = normal(2, 4000, 3) + np.float32([1000, 0, 0])
    assert_regression_is_right(ACROSS_EXAMPLES[name], x, 3e-4)


@pytest.mark.parametrize(("mean", "outlier"), [(0, -99999), (1000, 0)])
def test_an_outlier_in_the_first_example_costs_no_digits(mean, outlier):
    x = normal(2, 4000, 3) + np.float32([mean, 0, 0])
    x[0, 0] = outlier
    assert_regression_is_right(ACROSS_EXAMPLES["deviations"], x, 2e-5)


def test_the_third_derivative_and_blocks():
    loss, v = loss_with(FROM_MOMENTS["LayerNorm"]), random_like(PARAMS)

    def curvature(params):
        return v @ (hvp.Hessian(loss, params, X, precision="highest") @ np.stack([v, v], 1))[:, 1]

    def stock(f):
        return jax.grad(lambda x: v @ jax.jvp(jax.grad(f), (x,), (v.astype(np.float64),))[1])

    assert error(flat(jax.grad(curvature)(PARAMS)), in_float64(stock, loss, PARAMS, X)) < 1e-4


def test_a_mean_in_bfloat16_does_not_round_what_it_is_subtracted_from():
    def shifted(h):
        return h - h.astype(jnp.bfloat16).mean(-1, **KEPT)

    v = random_like(PARAMS)
    found = hvp.hvp(loss_with(lambda h: jax.nn.standardize(shifted(h)), 10.0), PARAMS, v, X)
    expected = exact_product(loss_with(jax.nn.standardize), PARAMS, v, X)
    assert error(found, expected) < (3e-3 if jax.default_backend() == "gpu" else 2e-5)


def test_a_model_that_computes_in_bfloat16():
    def norm(h):
        return divided_by(lambda h: h.var(-1, **KEPT))(h.astype(jnp.bfloat16)).astype(h.dtype)

    v, H = random_like(PARAMS), hvp.Hessian(loss_with(norm), PARAMS, X, precision="highest")
    assert is_rewritten(H)
    assert error(H @ v, exact_product(loss_with(NORMS["var"]), PARAMS, v, X)) < 2e-5
