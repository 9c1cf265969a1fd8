"""The forms that long column sums take on a GPU, and those that are derived from others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._compiler.config import Target
from hvp._compiler.ir.graph import trace
from hvp._compiler.ir.interpreter import Interpreter
from hvp._compiler.ir.structure import eliminate_common_subexpressions
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.product.derived_sums import derive_sums
from hvp._compiler.passes.stage.column_sums import set_apart
from tests.oracles import error, exact_product, flat, normal, random_like, weights

LONG, SHORT = (8192, 64), (32, 32, 256)


def shared(x):
    y = jnp.sin(x)
    return [y.sum(0), y.T @ x]


def stored_in_float16(x):
    y = jnp.sin(x).astype(np.float16)
    return [(y.astype(np.float32) * 2).sum(0), y.astype(np.float32).T @ x]


@pytest.mark.parametrize(
    ("function", "shape", "stored"),
    [
        (shared, LONG, [("float32", LONG)]),
        (stored_in_float16, LONG, [("float16", LONG)]),
        (lambda x: [jnp.sin(x).sum(0)], LONG, []),
        (lambda x: shared(x.T), LONG, []),
        (lambda x: [x.sum((0, 1))], SHORT, [("float32", (32, 256))]),
        (lambda x: [x[:, 0] @ x], LONG, [("float32", (8192, 8))]),
        (
            lambda x: [jnp.einsum("abc,abd->cd", x, x[..., :1])],
            SHORT,
            [("float32", (32, 32, 1, 8))],
        ),
        (
            lambda x: [jnp.einsum("abd,abc->dc", x[..., :1], x)],
            SHORT,
            [("float32", (32, 32, 1, 8))],
        ),
    ],
)
def test_what_is_stored_on_the_way(function, shape, stored):
    x = normal(0, *shape)
    fenced = set_apart(trace(function, [x]), Context(Target.of()))
    barriers = [step for step in fenced.equations if step.primitive.name == "optimization_barrier"]
    assert [(step.invars[0].aval.dtype, step.invars[0].aval.shape) for step in barriers] == stored
    found, expected = jax.jit(lambda x: Interpreter()(fenced, [x]))(x), jax.jit(function)(x)
    assert [x.shape for x in found] == [x.shape for x in expected]
    assert error(flat(found), flat(expected)) < 1e-3


@pytest.mark.parametrize(
    ("terms", "is_derived"),
    [
        (lambda g, row, t, s: -(t * row + g * s), True),
        (lambda g, row, t, s: s * g - 3 * (t / row), True),
        (lambda g, row, t, s: t * g, False),
        (lambda g, row, t, s: t * g[:, :1], False),
        (lambda g, row, t, s: t + s, False),
        (lambda g, row, t, s: t + t[::-1], False),
    ],
)
def test_a_sum_is_derived_only_through_factors_of_whole_columns(terms, is_derived):
    def sums(g, row, t, s):
        return [t.sum(0), terms(g, row, t, s).sum(0)]

    arrays = [normal(i, *shape) for i, shape in enumerate([LONG, (1, 64)] * 2)]
    graph = trace(sums, arrays, ["data"] * 2 + ["vector"] * 2)
    derived = derive_sums(graph, Context(Target.of()))
    assert (derived is not graph) == is_derived
    assert error(flat(Interpreter()(derived, arrays)), flat(sums(*map(np.float64, arrays)))) < 1e-5


@pytest.mark.system
@pytest.mark.usefixtures("gpu_rewrites")
@pytest.mark.parametrize(("precision", "most"), [("highest", 1e-5), ("fast", 2e-3)])
def test_batch_norm_in_training(precision, most):
    def loss(p, x):
        h = x @ p["first"]
        h = (h - h.mean(0, keepdims=True)) / jnp.sqrt(h.var(0, keepdims=True) + 1e-5)
        return jnp.mean(jnp.sin(jax.nn.silu(h * p["scale"] + p["bias"]) @ p["last"]))

    params = weights(0, first=(5, 64), scale=(1, 64), bias=(1, 64), last=(64, 3))
    x, v = normal(1, 4096, 5), random_like(params)
    H = hvp.Hessian(loss, params, x, precision=precision)
    assert "column sums derived from others" in H.plan.rewrites
    assert error(H @ v, exact_product(loss, params, v, x)) < most


def test_the_sum_of_a_centred_value_shares_no_operand_with_other_kernels():
    def centre(x):
        centred = jnp.sin(x) - jnp.sin(x).mean(0, keepdims=True)
        return [centred.sum(0), jnp.tanh(centred)]

    x = normal(0, *LONG)
    fenced = set_apart(eliminate_common_subexpressions(trace(centre, [x])), Context(Target.of()))
    producers = fenced.producers()
    centring = producers[producers[fenced.outputs[0]].invars[0]]
    assert {producers[var].primitive.name for var in centring.invars} == {"optimization_barrier"}
    assert [fenced.readers[var] for var in (*centring.invars, *centring.outvars)] == [1, 1, 1]
    total, rest = jax.jit(lambda x: Interpreter()(fenced, [x]))(x)
    assert np.abs(total).max() < 1e-3
    assert error(rest, centre(x)[1]) < 1e-6
