"""In a 16-bit model, operations with rules or bodies of their own are widened too."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hvp
from tests.oracles import error, normal, standard_promotion

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# Its backward rule is not its derivative, so only the rule gives the expected product.
steeper = jax.custom_vjp(jnp.sin)
steeper.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda slope, g: (3 * slope * g,))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def power(exponent, x):
    return x**exponent


power.defvjp(lambda n, x: (power(n, x), x), lambda n, x, g: (2 * n * x ** (n - 1) * g,))


@jax.custom_vjp
def with_other_results(x, scale):
    return jnp.tanh(x) * scale, jnp.exp(x), x > 0


with_other_results.defvjp(
    lambda x, scale: ((jnp.tanh(x) * scale, jnp.exp(x), x > 0), (x, scale)),
    lambda kept, g: (kept[1] * g[0] / jnp.cosh(kept[0]) + g[1], None),
)


def refusing_derivatives(x):
    """Equinox raises if these get a tangent or a cotangent, even one of zeros."""

    @eqx.filter_custom_vjp
    def both(pair):
        return jnp.sin(pair[0]) * pair[1], pair[0]

    @both.def_fwd
    def _(perturbed, pair):
        assert perturbed == (True, False)
        return (jnp.sin(pair[0]) * pair[1], pair[0]), None

    @both.def_bwd
    def _(kept, cotangents, perturbed, pair):
        assert cotangents[1] is None
        return 2 * cotangents[0] * jnp.cos(pair[0]) * pair[1], None

    return both((x, jnp.full_like(x, 0.5)))[0]


RULED = {
    "with a residual": steeper,
    "a rule that calls itself": functools.partial(power, 3),
    "other operands and results": lambda x: with_other_results(x, 2)[0],
    "refusing derivatives": refusing_derivatives,
}
BODIES = {
    "plain": lambda f, x: f(x),
    "scan": lambda f, x: lax.scan(lambda x, _: (f(x), None), x, length=1)[0],
    "checkpoint and vmap": lambda f, x: jax.checkpoint(jax.vmap(f))(x),
}
W, V = normal(0, 4, 5).astype(jnp.bfloat16), normal(1, 4, 5)


def in_float32(loss):
    """Reverse mode, since a rule that calls itself has no other."""
    return jax.vjp(jax.grad(loss), W.astype(jnp.float32))[1](V)[0]


@pytest.mark.parametrize(
    ("rule", "body"),
    [(rule, "plain") for rule in RULED]
    + [("with a residual", "scan"), ("other operands and results", "checkpoint and vmap")],
)
def test_the_product_is_that_of_float32(rule, body):
    def loss(w):
        return jnp.sum(jnp.sin(BODIES[body](RULED[rule], jnp.tanh(w) * w)) ** 2)

    with standard_promotion():
        expected, H = in_float32(loss), hvp.Hessian(loss, W, precision="highest")
        assert error(hvp.hvp(loss, W, V), expected) < 1e-5
    assert error(H @ V, expected) < 1e-5
    assert H.eps == 1e-6


def test_float16_keeps_its_range_through_a_rule():
    def loss(w):
        return jnp.sum(steeper(w) ** 2)

    product = hvp.hvp(loss, W.astype(jnp.float16), 1e-9 * V)
    assert error(product, 1e-9 * in_float32(loss)) < 1e-5


@pytest.mark.parametrize("sign", [1, -1])
def test_the_end_of_float16s_range_swallows_a_row_that_is_masked_whole(sign):
    def loss(w):
        mask = jnp.where(ROWS[:, None] == 2, sign * jnp.finfo(w.dtype).max, 0).astype(w.dtype)
        return jnp.sum((jax.nn.softmax(w - mask if sign > 0 else w + mask) * w) ** 2)

    with standard_promotion():
        assert error(hvp.hvp(loss, W.astype(jnp.float16), V), in_float32(loss)) < 1e-5


@pytest.mark.parametrize("read", [lambda z: jax.nn.log_softmax(z, 0), jnp.abs, jnp.mean])
def test_a_mask_keeps_its_size_where_the_loss_reads_that(read):
    def loss(w):
        mask = jnp.where(ROWS[:, None] == 2, -65504.0, 0).astype(w.dtype)
        return jnp.sum(jnp.tanh(read(w + mask) / 32768) * jnp.sum(w * w))

    with standard_promotion():
        assert error(hvp.hvp(loss, W.astype(jnp.float16), V), in_float32(loss)) < 1e-5


with_its_sign = jax.custom_jvp(lambda x: (jnp.sin(x), x > 0))
with_its_sign.defjvp(
    lambda x, dx: (with_its_sign(*x), (2 * jnp.cos(*x) * dx[0], np.zeros(x[0].shape, jax.float0)))
)
recomputing = jax.custom_vjp(jnp.sin)
recomputing.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),), optimize_remat=True)
ROWS = np.array([0, 2, 2, 1])
WITH_BODIES = {
    "a diagonal": jnp.diag,
    "the maxima of segments": lambda x: jax.ops.segment_max(x, ROWS, 3),
    "a scatter that subtracts": lambda x: x.at[ROWS].subtract(x * x),
    "any reduction": lambda x: lax.reduce(x, x.dtype.type(0), lambda a, b: a + b + a * b, (0,)),
    "a linear solve": lambda x: jax.scipy.sparse.linalg.cg(lambda z: z * (2 + x * x), x, tol=1e-7)[
        0
    ],
    "a custom_jvp with booleans": lambda x: jnp.where(*with_its_sign(x)[::-1], x),
    "optimize_remat": recomputing,
}


@pytest.mark.parametrize("name", WITH_BODIES)
def test_other_operations_with_bodies(name):
    def loss(w):
        return jnp.sum(jnp.sin(WITH_BODIES[name](jnp.tanh(w) * w)) ** 2)

    with standard_promotion():
        expected = jax.jvp(jax.grad(loss), (W.astype(jnp.float32),), (V,))[1]
        assert error(hvp.Hessian(loss, W, precision="highest") @ V, expected) < 1e-5


def test_ldexp_keeps_only_the_rounding_of_its_constants():
    def loss(w):
        return jnp.sum(jnp.sin(jnp.ldexp(w * w, -2)))

    with standard_promotion():
        assert error(hvp.Hessian(loss, W) @ V, in_float32(loss)) < 1.5e-2


def test_a_callback_in_a_rule_draws_a_warning():
    cosine = jax.custom_jvp(lambda x: jax.pure_callback(np.cos, jax.typeof(x), x))
    cosine.defjvp(lambda x, dx: (cosine(*x), -jnp.sin(*x) * dx[0]))
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * cosine(x),))
    with pytest.warns(RuntimeWarning, match="pure_callback is written for 16 bits"):
        hvp.hvp(lambda w: jnp.sum(sine(w) ** 2), W, V)
