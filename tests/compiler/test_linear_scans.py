"""An associative scan of affine steps becomes one recurrence, and no other scan does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hvp
from benchmarks import workloads
from tests.compiler.cases import bound
from tests.oracles import (
    error,
    exact_product,
    in_float64,
    normal,
    random_like,
    standard_promotion,
    to_float64,
)


def affine(a, b):
    return a[0] * b[0], b[0] * a[1] + b[1]


def scan(decays, drives, combine=affine, **options):
    return lax.associative_scan(combine, (decays, drives), **options)


def loss_of(layer):
    return lambda x: jnp.sum(jnp.sin(layer(jnp.cos(x[0]), x[1])))


def is_rewritten(layer, shape=(5, 2)):
    """In a float64 Hessian whose products are stock autodiff's."""
    loss, x = loss_of(layer), normal(0, 2, *shape)
    v = random_like(x)
    with jax.enable_x64():
        H = hvp.Hessian(loss, to_float64(x))
        found = np.asarray(H @ v)
    assert error(found, exact_product(loss, x, v)) < 1e-11
    return "recurrence" in " ".join(H.plan.rewrites)


def with_a_first_state(a, b):
    products, states = scan(a, b)
    return products * b[:1] + states


FOUND = {
    "reversed": lambda a, b: scan(a, b, reverse=True)[1],
    "last axis": lambda a, b: scan(a.T, b.T, axis=1)[1],
    "commuted": lambda a, b: scan(a, b, lambda x, y: (y[0] * x[0], y[1] + x[1] * y[0]))[1],
    "mapped": lambda a, b: scan(a, b, jax.vmap(affine))[1],
    "complex": lambda a, b: scan(lax.complex(a, b) / 2, lax.complex(b, a))[1].imag,
    "fixed decays": lambda a, b: scan(jnp.full_like(b, 0.9), a * b)[1],
    "fixed drives": lambda a, b: scan(a * b, jnp.ones_like(b))[1],
    "one array twice": lambda a, b: scan(a, a)[1] * b,
    "with a first state": with_a_first_state,
}
LEFT = {
    "sums": lambda a, b: lax.associative_scan(jnp.add, a * b),
    "the earlier decay": lambda a, b: scan(a, b, lambda x, y: affine(y, x))[1],
    "decays that add": lambda a, b: scan(a, b, lambda x, y: (x[0] + y[0], affine(x, y)[1]))[1],
    "one decay a step": lambda a, b: scan(a[:, :1], b)[1],
}


@pytest.mark.parametrize("length", [2, 16, 67])
def test_lengths(length):
    assert is_rewritten(lambda a, b: scan(a, b)[1], (length, 2))


@pytest.mark.parametrize("name", FOUND | LEFT)
def test_spellings(name):
    assert is_rewritten((FOUND | LEFT)[name]) == (name in FOUND)


def test_the_first_decay_is_never_read():
    loss, x = loss_of(lambda a, b: scan(a.at[0].set(np.inf), b)[1]), normal(0, 2, 9)
    finite, v = loss_of(lambda a, b: scan(a, b)[1]), random_like(x)
    assert error(hvp.hvp(loss, x, v), exact_product(finite, x, v)) < 1e-5


def test_products_can_be_mapped_and_differentiated():
    loss, x = loss_of(FOUND["reversed"]), normal(0, 2, 9)
    vectors = normal(1, 2, x.size)
    found = jax.grad(lambda x: jax.vmap(lambda v: v @ hvp.hvp(loss, x, v))(vectors).sum())(x)
    wide = to_float64(vectors)
    expected = in_float64(
        lambda f: jax.grad(lambda x: jnp.trace(wide @ jax.hessian(f)(x) @ wide.T)), loss, x
    )
    assert error(found.ravel(), expected) < 1e-5


@pytest.mark.parametrize("precision", ["mixed", "fast"])
def test_a_whole_network(precision, gpu_rewrites):
    loss, params, *args = workloads.problem("state-space", tiny=True)
    v = random_like(params)
    H = hvp.Hessian(loss, params, *args, precision=precision)
    with standard_promotion():
        expected = exact_product(loss, params, v, *args)
    assert error(H @ v, expected) < bound(precision, 1e-5)
    assert "associative scan done as a linear recurrence" in H.plan.rewrites
