"""Under "fast", runs of elementwise steps are multiplied out, and keep their products right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._compiler.config import Target
from hvp._compiler.ir.graph import trace
from hvp._compiler.ir.interpreter import Interpreter
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.product.factors import collect_factors
from tests.compiler.cases import quick_and_system
from tests.oracles import error, exact_product, flat, normal, weights

SHAPE = (1024, 64)  # the least that is collected


@pytest.mark.parametrize("seed", range(12))
def test_random_linear_steps(seed):
    def steps(a, b, row, s, t):
        rng = np.random.default_rng(seed)
        factors, tangents = [a, b, row, 0.5, 2 + jnp.sin(a)], [s, t]
        for _ in range(16):
            one, other = (tangents[i] for i in rng.integers(-4, 0, 2) % len(tangents))
            factor = factors[rng.integers(len(factors))]
            choices = [one * factor, factor * other, one + other, one - other, -one]
            choices += [one / (2 + jnp.cos(b)), one.mean(0, keepdims=True) * a]
            tangents.append(choices[rng.integers(len(choices))])
        return [(s * a * b).sum(1), *tangents[-6:]]

    arrays = [normal(i, *((1, 64) if i == 2 else SHAPE)) for i in range(5)]
    graph = trace(steps, arrays, ["data"] * 3 + ["vector"] * 2)
    collected = collect_factors(graph, Context(Target.of()))
    assert collected is not graph
    for found, expected in zip(Interpreter()(collected, arrays), steps(*arrays), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 * max(1, np.abs(expected).max()))


def batch_norm(h):
    return (h - h.mean(0, keepdims=True)) / jnp.sqrt(h.var(0, keepdims=True) + 1e-5)


LAYERS = {
    "gelu": jax.nn.gelu,
    "silu after a norm": lambda h: jax.nn.silu(batch_norm(h)),
    "saturated": lambda h: jax.nn.gelu(30 * h) / 30,
    "gated": lambda h: jax.nn.silu(h) * h[:, ::-1],
    "in a scan": lambda h: jax.lax.scan(lambda h, _: (jax.nn.gelu(h) + h, None), h, length=9)[0],
}


@pytest.mark.parametrize("name", quick_and_system(list(LAYERS)[:2], list(LAYERS)[2:]))
def test_products_are_within_eps(name):
    def loss(p, x):
        return jnp.mean(jax.nn.logsumexp(LAYERS[name](x @ p["first"]) @ p["last"] / 64, 1))

    params, x = weights(0, first=(8, 64), last=(64, 8)), normal(1, 1024, 8)
    H, v = hvp.Hessian(loss, params, x, precision="fast"), normal(2, flat(params).size)
    assert "elementwise factors collected" in H.plan.rewrites
    assert H.plan.arithmetic == "scaled float16"
    assert error(H @ v, exact_product(loss, params, v, x)) < H.eps


def test_a_norm_cancels_the_mean_of_a_tangent():
    def loss(p, x):
        return jnp.mean(jnp.sin(batch_norm(x @ p["first"]) @ p["last"]))

    # Inputs with a mean of three deviations, whose tangents the norm must cancel.
    params, x = weights(0, first=(8, 64), last=(64, 8)), 3 + normal(1, 8192, 8)
    H, v = hvp.Hessian(loss, params, x, precision="fast"), normal(2, flat(params).size)
    assert error(H @ v, exact_product(loss, params, v, x)) < H.eps
