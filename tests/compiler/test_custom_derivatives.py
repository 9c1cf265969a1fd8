"""Losses for which forward-over-reverse, or any second derivative, does not exist."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.experimental.ode import odeint

import hvp
from tests.oracles import dense_hessian, error, normal, small_network, squared_loss

W, V = np.array([0.3, -0.8, 1.1], np.float32), normal(0, 3)


def with_rule(forward_calls_itself, backward):
    @jax.custom_vjp
    def sine(x):
        return jnp.sin(x)

    sine.defvjp(lambda x: ((sine if forward_calls_itself else jnp.sin)(x), x), backward)
    return lambda w: jnp.sum(sine(w) ** 2)


def loop_backward(x, g):
    return (jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (1, s[1] * jnp.cos(x)), (0, g))[1],)


def host_cosine(x):
    return jax.pure_callback(
        np.cos, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="sequential"
    )


@pytest.mark.parametrize(
    ("loss", "mode"),
    [
        (with_rule(False, loop_backward), "forward-over-reverse"),
        (with_rule(True, lambda x, g: (g * jnp.cos(x),)), "reverse-over-reverse"),
    ],
)
def test_the_mode_that_works_is_used(loss, mode):
    H = hvp.Hessian(loss, W)
    assert H.plan.mode == mode
    assert error(H @ V, 2 * np.cos(2 * W) * V) < 1e-6
    assert error(hvp.hvp(loss, W, V), 2 * np.cos(2 * W) * V) < 1e-6


def test_reverse_over_reverse_is_linearized_once():
    @jax.custom_vjp
    def square(w):
        return w @ w

    square.defvjp(lambda w: (square(w), w), lambda w, g: (2 * g * w,))
    H = hvp.Hessian(lambda w: jnp.exp(square(w)), W)
    assert (H.plan.mode, H.plan.memory) == ("reverse-over-reverse", "keep")
    assert "exponential" not in jax.jit(lambda H: H @ V).lower(H).as_text()


def test_gauss_newton_through_a_custom_vjp():
    @jax.custom_vjp
    def sine(x):
        return jnp.sin(x)

    sine.defvjp(lambda x: (sine(x), x), lambda x, g: (g * jnp.cos(x),))
    G = hvp.GaussNewton(sine, lambda z: jnp.sum(z**2), W)
    assert error(G @ V, 2 * np.cos(W) ** 2 * V) < 1e-6


@pytest.mark.system
def test_odeint():
    start, a = np.array([1.0, -0.5], np.float32), 0.5 * normal(0, 2, 2)

    def loss(a):
        times = jnp.array([0.0, 1.0])
        return jnp.sum(
            odeint(lambda y, t, a: a @ y, start, times, a, rtol=1e-6, atol=1e-6)[-1] ** 2
        )

    def closed_form(a):
        return jnp.sum((jax.scipy.linalg.expm(a) @ start.astype(a.dtype)) ** 2)

    assert error(closed_form(a), np.sum((scipy.linalg.expm(a) @ start.astype(a.dtype)) ** 2)) < 1e-2
    H = hvp.Hessian(loss, a, precision="highest")
    assert H.plan.mode == "reverse-over-reverse"
    assert error(H @ np.ones(4), dense_hessian(closed_form, a).sum(1)) < 1e-4


def test_a_custom_jvp_keeps_its_rule():
    assert hvp.hvp(lambda w: jnp.sum(jax.nn.relu(w) ** 2), np.zeros(1), np.ones(1))[0] == 0


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_custom_derivatives.py:{first + next(i for i, x in enumerate(lines) if text in x)}"


def test_a_callback_in_a_backward_rule():
    loss = with_rule(False, lambda x, g: (g * host_cosine(x),))
    with pytest.raises(TypeError, match=r"pure_callback at.*method='finite_difference'") as refusal:
        hvp.Hessian(loss, W)
    assert line_of(with_rule, "sine(w)") in str(refusal.value)

    H = hvp.Hessian(loss, W, method="finite_difference")
    assert "finite differences" in H.plan.mode
    assert error(H.to_dense(), np.diag(2 * np.cos(2 * W))) < H.eps <= 1e-3
    assert error(hvp.hvp(loss, W, V, method="finite_difference"), 2 * np.cos(2 * W) * V) < H.eps


def test_a_while_loop_of_unknown_length():
    def loss(w):
        return jax.lax.while_loop(lambda x: x.sum() < 20, lambda x: 2 * x, w**4).sum()

    with pytest.raises(TypeError, match=r"while_loop.*method='finite_difference'") as refusal:
        hvp.hvp(loss, W, V)
    assert line_of(loss, "while_loop") in str(refusal.value)
    H = hvp.Hessian(loss, W, method="finite_difference")
    assert error(H @ V, 16 * 12 * W**2 * V) < H.eps <= 1e-3
    with pytest.raises(TypeError, match="at most 10,000 parameters"):
        hvp.Hessian(loss, np.ones(10_001), method="finite_difference")


def scaled_by_a_backward_rule(w, scale):
    return with_rule(False, lambda x, g: (scale * g * jnp.cos(x),))(w)


def scaled_by_a_forward_rule(w, scale):
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvps(lambda dx, _, x: scale * dx * jnp.cos(x))
    return jnp.sum(sine(w) ** 2)


@pytest.mark.parametrize("loss", [scaled_by_a_backward_rule, scaled_by_a_forward_rule])
def test_a_rule_that_closes_over_an_argument_of_the_loss_is_refused(loss):
    with pytest.raises(TypeError, match="closes over an array"):
        hvp.hvp(loss, W, V, W)
    with pytest.raises(TypeError, match="closes over an array"):
        hvp.Hessian(loss, W, W) @ V


def test_a_rule_may_close_over_an_array_of_the_callers_jit():
    product = jax.jit(lambda x: hvp.hvp(lambda w: scaled_by_a_backward_rule(w, x), W, V))
    assert error(product(W), W * 2 * np.cos(2 * W) * V) < 1e-5


def test_the_eps_of_finite_differences_shows_kinks():
    params, x, y = small_network(2000)

    def kinked(p, x, y):
        return jnp.mean((jax.nn.relu(x @ p["w1"] + p["b1"][None]) @ p["w2"] - y) ** 2)

    found = []
    for loss in (squared_loss, kinked):
        H = hvp.Hessian(loss, params, x, y, method="finite_difference")
        found.append(H.eps)
        assert error(H.to_dense(), dense_hessian(loss, params, x, y)) < 2 * H.eps
    assert found[0] <= 1e-3 < 1e-2 <= found[1]
    with pytest.raises(TypeError, match="Build the operator outside"):
        jax.jit(lambda p: hvp.Hessian(kinked, p, x, y, method="finite_difference").value)(params)


def test_a_non_finite_product_is_traced_to_its_leaf():
    params = {"kernel": jnp.ones(3), "bias": jnp.zeros(2)}

    def loss(p):
        return sum(jnp.linalg.norm(leaf) for leaf in p.values())

    with pytest.warns(hvp.ConvergenceWarning, match=r"not finite in 'bias'.*norm"):
        assert not hvp.eigsh(hvp.Hessian(loss, params), 1).ok
    H = hvp.Hessian(lambda p: sum(jnp.sum(leaf**1.5) for leaf in p.values()), params)
    with pytest.warns(hvp.ConvergenceWarning, match="second derivatives are not finite in 'bias'"):
        hvp.cg(H, np.ones(5))


def test_mutable_references_and_prints_in_the_loss(capsys):
    def loss(w):
        total = jax.new_ref(jnp.zeros(3))
        total[...] += w**2
        total[...] *= w
        jax.debug.print("evaluated")
        return total[...].sum()

    assert error(hvp.Hessian(loss, W) @ V, 6 * W * V) < 1e-6
    assert error(hvp.hvp(loss, W, V), 6 * W * V) < 1e-6
    jax.effects_barrier()
    assert "evaluated" in capsys.readouterr().out


def test_methods_without_a_residual_refuse_an_asymmetric_hessian():
    reversed_gradient = jax.custom_vjp(lambda x: x)
    reversed_gradient.defvjp(lambda x: (x, None), lambda _, slope: (-slope,))
    w = np.ones(4, np.float32)
    H = hvp.Hessian(lambda w: jnp.sum((reversed_gradient(w[:2]) * w[2:]) ** 2), w)
    for call in (hvp.density, hvp.logdet, lambda A: hvp.funm(A, jnp.exp, w)):
        with pytest.raises(ValueError, match="must be symmetric"):
            call(H.shift(1.0))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda x, dx: (straight_through(x[0]), dx[0]))


@jax.custom_jvp
def with_its_value_as_slope(x):
    return jnp.floor(x), x > 0


@with_its_value_as_slope.defjvp
def _(x, dx):
    value, sign = with_its_value_as_slope(x[0])
    return (value, sign), (value * dx[0], np.zeros(sign.shape, jax.float0))


@jax.custom_jvp
def with_a_key(x, key):
    return jnp.round(x), jax.random.split(key)[0]


with_a_key.defjvp(lambda x, dx: (with_a_key(*x), dx))
with_a_callback = jax.custom_jvp(lambda x: (jax.debug.callback(lambda _: None, x), jnp.round(x))[1])
with_a_callback.defjvp(lambda x, dx: (with_a_callback(x[0]), dx[0]))
rounded_square = jax.custom_vjp(lambda x: straight_through(x) ** 2)
rounded_square.defvjp(
    lambda x: (straight_through(x) ** 2, x), lambda x, g: (2 * straight_through(x) * g,)
)

RULED = {
    "with a key": lambda x: with_a_key(x, jax.random.key(0))[0],
    "with a callback": with_a_callback,
    "inside a custom_vjp": lambda x: rounded_square(x) / 9,
    "straight through": straight_through,
    "relu at zero": lambda x: jax.nn.relu(x - jax.lax.stop_gradient(x)) + x,
    "a rule that calls itself": lambda x: jnp.sin(with_its_value_as_slope(x)[0]),
}
BODIES = {
    "scan": lambda f, x: jax.lax.scan(lambda x, _: (f(x), None), x, length=1)[0],
    "cond": lambda f, x: jax.lax.cond(x[0] < 100, f, jnp.sin, x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("rule", RULED)
def test_a_rule_in_a_body_serves_the_second_derivative_too(rule, body):
    def layer(x):
        return jnp.sin(RULED[rule](3 * x) * x)

    def loss(w):
        return jnp.sum(BODIES[body](layer, w) ** 3)

    w, v = normal(0, 5), normal(1, 5)
    expected = jax.jvp(jax.grad(lambda w: jnp.sum(layer(w) ** 3)), (w,), (v,))[1]
    assert error(hvp.hvp(loss, w, v), expected) < 1e-5
    assert error(hvp.Hessian(loss, w) @ v, expected) < 1e-5


@pytest.mark.parametrize("function", [jnp.logaddexp, jnp.maximum])
@pytest.mark.parametrize("is_by_operand", [False, True])
def test_a_rule_of_the_users_around_a_function_of_jaxs_is_the_users(function, is_by_operand):
    wrapped = jax.custom_jvp(function)
    if is_by_operand:
        wrapped.defjvps(lambda da, y, a, b: 3 * da * a, None)
    else:
        wrapped.defjvp(lambda x, dx: (wrapped(*x), 3 * dx[0] * x[0]))

    def loss(w):
        return jnp.sum(wrapped(w, jnp.ones_like(w)) ** 2)

    w, v = normal(0, 5), normal(1, 5)
    assert error(hvp.hvp(loss, w, v), jax.jvp(jax.grad(loss), (w,), (v,))[1]) < 1e-5
