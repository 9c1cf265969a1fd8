"""Each rewrite recognizes each spelling in the graphs of this release of JAX.

A rewrite that misses its pattern leaves a right but slow or inaccurate product, so only the plan
shows it. Nothing here compiles, which lets CI run every spelling on the newest JAX too.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hvp
from tests.compiler import attentions, test_row_blocks, test_saturation, test_variance
from tests.compiler.cases import in_blocks_of, quick_and_system
from tests.oracles import standard_promotion

pytestmark = pytest.mark.newest

ATTENTIONS = attentions.MASKS | attentions.SPELLINGS
NORMS = test_variance.FROM_MOMENTS | test_variance.FROM_DEVIATIONS


def assert_applies(text, loss, *arrays, **options):
    with standard_promotion():
        plan = jax.eval_shape(lambda *x: hvp.Hessian(loss, *x, **options), *arrays).plan
    assert any(text in line for line in plan.rewrites), plan
    assert not any("left to JAX" in x or "left as written" in x for x in plan.rewrites), plan


def in_system_but(quick, cases):
    return quick_and_system(quick, [name for name in cases if name not in quick])


@pytest.mark.parametrize("has_rule", [False, True])
@pytest.mark.parametrize("name", in_system_but(["softmax's where"], ATTENTIONS))
def test_attention_with_and_without_the_custom_rule_of_softmax(name, has_rule):
    with jax.softmax_custom_jvp(has_rule), in_blocks_of(1000):
        assert_applies("attention in blocks", *attentions.problem(ATTENTIONS[name]))


@pytest.mark.parametrize("name", in_system_but(["softmax where"], test_saturation.SPELLINGS))
def test_saturated_softmax(name):
    loss = test_saturation.mean_of(test_saturation.losses_of(name))
    assert_applies("softmax", loss, *test_saturation.confident())


@pytest.mark.parametrize("name", in_system_but([], test_row_blocks.CRITERIA))
def test_cross_entropy_in_blocks(name):
    with in_blocks_of(900):
        problem = test_row_blocks.language_model(test_row_blocks.CRITERIA[name])
        assert_applies("computed in blocks", *problem)


@pytest.mark.parametrize("name", in_system_but([], NORMS))
def test_variances(name):
    loss = test_variance.loss_with(NORMS[name])
    assert_applies("variance", loss, test_variance.PARAMS, test_variance.X)


def convolve(x, w, **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, (1, 1), [(1, 1)] * 2, dimension_numbers=numbers, **options
    )


def channels_first(x, w):
    once = jnp.sin(lax.conv(x, w, (1, 1), "SAME"))
    return lax.conv(once, w, (1, 1), "SAME")


def recurrence(xs, w):
    return lax.scan(lambda h, x: (jnp.sin(h @ w + x @ w.T), None), xs[0], xs)[0]


IMAGES, KERNEL = (8, 32, 32, 8), (3, 3, 8, 8)
OTHERS = [
    ("softplus kept", jax.nn.softplus, [(5,)]),
    ("softplus kept", jax.nn.log_sigmoid, [(5,)]),
    ("softplus kept", jnp.logaddexp2, [(5,), (5,)]),
    ("sigmoid kept", jax.nn.silu, [(5,)]),
    ("tanh kept", jax.nn.gelu, [(5,)]),
    ("erf kept", lambda x: 1 + lax.erf(x), [(5,)]),
    ("expm1 kept", jax.nn.elu, [(5,)]),
    ("computed only once", lambda x: jnp.where((y := x * x + 1) >= y.max(), y, 0), [(5,)]),
    ("widened", lambda x: jnp.cos(x.astype(jnp.bfloat16)).astype(x.dtype), [(5,)]),
    ("by winner index", lambda x: nn.max_pool(x, (2, 2), (2, 2)), [IMAGES]),
    ("folded by", convolve, [IMAGES, KERNEL]),
    ("phases", lambda x, w: convolve(x, w, lhs_dilation=(2, 2)), [IMAGES, KERNEL]),
    ("as patches", lambda w: convolve(np.ones((8, 32, 32, 1), np.float32), w), [(3, 3, 1, 8)]),
    ("channel scale", lambda x, w, s: convolve(x, w) * s, [IMAGES, KERNEL, (8,)]),
    ("cuDNN's layout", channels_first, [(8, 128, 8, 8), (128, 128, 3, 3)]),
    ("channels last", channels_first, [(8, 128, 8, 8), (128, 128, 3, 3)]),
    ("depthwise", lambda x, w: convolve(x, w, feature_group_count=8), [IMAGES, (3, 3, 1, 8)]),
    ("gathered rows", lambda x, w: x[np.arange(2**15) % 9] @ w, [(9, 64), (64, 64)]),
    ("aligned", jnp.matmul, [(2048, 1025), (1025, 1025)]),
    ("out of recurrences", recurrence, [(20, 4, 6), (6, 6)]),
]


@pytest.mark.usefixtures("gpu_rewrites")
@pytest.mark.parametrize(("text", "function", "shapes"), OTHERS, ids=[x[0] for x in OTHERS])
def test_the_other_rewrites(text, function, shapes):
    params = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    assert_applies(text, lambda p: jnp.sin(function(*p)).sum(), params)
