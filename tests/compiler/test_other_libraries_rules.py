"""Derivative rules of other libraries: what works in JAX works, and a refusal says what to do."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import hvp
from tests.oracles import error, normal, standard_promotion

W, V = np.array([0.4, -1.1, 0.7], np.float32), normal(0, 3)
ONE = np.ones(1, np.float32)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def in_a_kernel(function, x):
    def kernel(source, target):
        target[...] = function(source[...])

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


@jax.custom_vjp
def cube(x):
    return in_a_kernel(lambda x: x**3, x)


cube.defvjp(
    lambda x: (in_a_kernel(lambda x: x**3, x), x),
    lambda x, g: (g * in_a_kernel(lambda x: 3 * x**2, x),),
)


def test_a_pallas_kernel_under_a_custom_vjp():
    def criterion(z):
        return jnp.sum(z**2)

    H = hvp.Hessian(lambda w: criterion(cube(w)), W)
    assert error(H @ V, 30 * W**4 * V) < 1e-6
    assert error(H.to_dense(), np.diag(30 * W**4)) < 1e-6
    assert error(hvp.GaussNewton(cube, criterion, W) @ V, 18 * W**4 * V) < 1e-6
    G = hvp.GaussNewton(jnp.sin, lambda z: cube(z).sum(), W)
    assert error(G @ V, 6 * np.sin(W) * np.cos(W) ** 2 * V) < 1e-6


def test_a_refusal_has_this_callers_line_although_jax_caches_the_callee():
    def first(m):
        return jnp.sum(abs(jnp.linalg.eigvals(m)) ** 2)

    def second(m):
        values = jnp.linalg.eigvals(m)
        return jnp.sum(values.real**3)

    m = np.array([[1, 1], [0.5, 3]], np.float32)
    with jax.default_device(jax.devices("cpu")[0]), standard_promotion():
        for loss in (first, second):
            with pytest.raises(TypeError, match=f"eig at {line_of(loss, 'eigvals')}"):
                hvp.hvp(loss, m, m)
        product = hvp.hvp(second, m, m, method="finite_difference")
    assert error(product, 6 * (m @ m).T) < 1e-3  # of trace(m³)


def test_a_rule_that_raises_its_own_kind_of_error():
    @jax.custom_jvp
    def once(x):
        return 2 * x

    @once.defjvp
    def refuse(primals, tangents):
        raise RuntimeError("Unexpected tangent")

    square = jax.custom_vjp(jnp.square)
    square.defvjp(lambda x: (x**2, x), lambda x, g: (g * once(x),))

    def loss(w):
        return jnp.sum(square(w))

    with pytest.raises(TypeError, match=f"{line_of(loss, 'square')}.*finite_difference") as refusal:
        hvp.Hessian(loss, W)
    assert "Unexpected tangent" in str(refusal.value.__cause__)
    assert error(hvp.Hessian(loss, W, method="finite_difference") @ V, 2 * V) < 1e-3


@pytest.mark.system
@pytest.mark.parametrize(
    ("adjoint", "is_refused"),
    [
        ("RecursiveCheckpointAdjoint", False),
        ("DirectAdjoint", False),
        ("BacksolveAdjoint", True),
        ("ForwardMode", True),
    ],
)
def test_diffrax(adjoint, is_refused):
    diffrax = pytest.importorskip("diffrax")
    term, steps = diffrax.ODETerm(lambda t, y, rate: -rate * y), 64
    options = {"adjoint": getattr(diffrax, adjoint)(), "max_steps": steps}

    def loss(p):
        grid = 0.0, 1.0, 1 / steps
        return diffrax.diffeqsolve(term, diffrax.Euler(), *grid, 1.0, p[0], **options).ys[0]

    exact = (1 - 1 / steps) ** (steps - 1) * ONE  # of Euler's (1 - p/steps)^steps
    with standard_promotion():
        if not is_refused:
            assert error(hvp.Hessian(loss, ONE) @ ONE, exact) < 1e-4
            return
        with pytest.raises(TypeError, match=f"{line_of(loss, 'diffeqsolve')}.*finite_difference"):
            hvp.hvp(loss, ONE, ONE)
        # The continuous adjoint is itself off by the order of a step.
        tolerance = 1 / steps if adjoint == "BacksolveAdjoint" else 1e-3
        assert error(hvp.hvp(loss, ONE, ONE, method="finite_difference"), exact) < tolerance


@pytest.mark.newest
@pytest.mark.system
def test_optimistix():
    optx = pytest.importorskip("optimistix")

    def logarithm(p):
        solver = optx.Newton(1e-6, 1e-6)
        return optx.root_find(lambda y, p: jnp.exp(y) - p[0], solver, jnp.array(1.0), p).value

    with standard_promotion():
        assert error(hvp.Hessian(logarithm, 2 * ONE) @ ONE, -ONE / 4) < 1e-4
        report = hvp.check(logarithm, 2 * ONE)
    assert report.ok
    assert {"determinism", "finite differences"} <= set(report.passed)
