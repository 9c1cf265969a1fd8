"""Each precision runs the arithmetic that it names, and `.eps` is the truth about it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._compiler.config import configured
from models import bigconv, gpt, lenet, resnet
from tests.oracles import (
    dense_hessian,
    error,
    exact_product,
    normal,
    random_like,
    small_network,
    squared_loss,
    weights,
)

PARAMS, X, Y = small_network()


def matmuls(function, *args):
    """For each matmul in the lowered program: its first operand's type, and whether it is exact."""
    lines = jax.jit(function).lower(*args).as_text().splitlines()
    return [
        (re.search(r": \(tensor<[\dx]*(\w+)>", line)[1], "HIGHEST" in line)
        for line in lines
        if "dot_general" in line and "stablehlo" in line
    ]


@pytest.mark.usefixtures("gpu_rewrites")
@pytest.mark.parametrize(
    ("precision", "product", "eps"),
    [
        ("highest", ("f32", True), 1e-6),
        ("mixed", ("f32", False), 1e-3),
        ("fast", ("f16", False), 2e-3),
    ],
)
def test_the_arithmetic_of_products(precision, product, eps):
    H = hvp.Hessian(squared_loss, PARAMS, X, Y, precision=precision)
    assert set(matmuls(lambda H, v: H @ v, H, np.ones(24, np.float32))) == {product}
    assert H.eps == eps


@pytest.mark.usefixtures("gpu_rewrites")
def test_mixed_keeps_all_values_exact_even_when_they_are_recomputed_in_a_loop():
    def loss(w):
        step = jax.checkpoint(lambda h, _: (jnp.tanh(h @ w), None))
        return jnp.sum(jax.lax.scan(step, X, length=3)[0] ** 2)

    w = normal(0, 3, 3)
    with jax.default_matmul_precision("bfloat16"):
        linearizing = matmuls(lambda w: hvp.Hessian(loss, w).gradient, w)
        exact = [
            flag for _, flag in matmuls(lambda w, v: hvp.hvp(loss, w, v, precision="mixed"), w, w)
        ]
    assert set(linearizing) == {("f32", True)}
    # Forward, recomputed and two backward; each has two tangent products.
    assert (exact.count(True), exact.count(False)) == (3, 8)


MODELS = {
    "lenet": lambda: lenet.problem(batch=16, hidden=(24, 16)),
    "bigconv": lambda: bigconv.problem(size=76, layers=2),
    "resnet": lambda: resnet.problem(batch=2, size=6, width=4, blocks=(1,)),
    "gpt": lambda: gpt.problem(batch=2, length=6, vocabulary=20, width=8, layers=1, heads=2),
}


@pytest.mark.system
@pytest.mark.usefixtures("gpu_rewrites")
@pytest.mark.parametrize("name", MODELS)
def test_fast_stays_within_its_eps(name):
    loss, params, *args = MODELS[name]()
    exact = hvp.Hessian(loss, params, *args, precision="highest")
    fast = hvp.Hessian(loss, params, *args, precision="fast")
    assert fast.plan.arithmetic == "scaled float16"
    v = random_like(params)
    # Repeated products lead to the top eigenvector, whose tangents are the largest there are.
    for _ in range(8):
        expected = np.asarray(exact @ v)
        assert 1e-6 < error(fast @ v, expected) < fast.eps
        v = expected / np.linalg.norm(expected)


def test_fast_is_right_at_any_scale():
    def loss(params, scale):
        return scale * squared_loss(params, X, Y)

    dense = dense_hessian(squared_loss, PARAMS, X, Y)
    for loss_scale, v_scale in [
        (1, 1),
        (1e-25, 1),
        (1e25, 1),
        (1, 1e-30),
        (1, 1e30),
        (1e20, 1e-20),
    ]:
        H = hvp.Hessian(loss, PARAMS, float(loss_scale), precision="fast")
        v = normal(0, 24) * np.float32(v_scale)
        assert error(H @ v, loss_scale * (dense @ v)) < H.eps
    assert error(H.to_dense(), 1e20 * dense) < H.eps
    assert not (H @ np.zeros(24)).any()
    assert np.isnan(H @ np.full(24, np.nan)).all()
    assert error(hvp.hvp(loss, PARAMS, v, 1.0, precision="fast"), dense @ v) < H.eps


def test_fast_gives_the_gradient_of_a_wide_head_in_float32():
    def loss(p, x):
        return jax.nn.logsumexp(jnp.tanh(x @ p["w"]) @ p["head"], axis=1).sum()

    params, x = weights(0, w=(4, 4), head=(4, 2**14)), normal(1, 2, 4)
    H, v = hvp.Hessian(loss, params, x, precision="fast"), random_like(params)
    steps = H._source._linear_part.program.graph.walk()
    results = (x.outvars[0].aval for x in steps if x.primitive.name == "dot_general")
    wide = {(x.size, x.dtype.name) for x in results if x.size > 2**14}
    assert wide == {(2**15, "float16"), (2**16, "float32")}
    assert error(H @ v, exact_product(loss, params, v, x)) < 1.5e-3


def test_fast_lets_a_wide_softmax_cancel_what_all_logits_share():
    """GPT-2's logits move together by far more than they differ."""

    def loss(w, x, table):
        logits = x @ w @ table + 30 * (x @ w).sum(1, keepdims=True)
        return -jnp.trace(jax.nn.log_softmax(logits))

    w, v, args = np.eye(8, dtype=np.float32), normal(2, 64), (normal(1, 8, 8), normal(0, 8, 2**14))
    H = hvp.Hessian(loss, w, *args, precision="fast")
    assert H.plan.arithmetic == "scaled float16"
    assert error(H @ v, exact_product(loss, w, v, *args)) < 1.5e-3


@pytest.mark.parametrize("layout", ["trained head", "frozen head", "rows in a scan"])
def test_fast_keeps_the_tail_of_a_wide_softmax(layout):
    # Two words are likely. The others are not, but they share a large feature, and so add up.
    head, bias = np.zeros((4, 2**15), np.float32), np.full(2**15, -18, np.float32)
    head[:3, :2], head[3, 2:], bias[:2] = normal(0, 3, 2), 30, 0
    w, x = normal(1, 64, 4) * np.array([[0.1, 0.1, 0.1, 0]], np.float32), normal(2, 2, 3, 64)
    params = {"w": w} if layout == "frozen head" else {"w": w, "head": head}

    def loss(p, x, head, bias):
        def of_rows(rows):
            logits = rows @ p["w"] @ p.get("head", head) + bias[None]
            return jax.nn.logsumexp(logits, axis=1).sum()

        return jax.lax.map(of_rows, x).sum() if layout == "rows in a scan" else of_rows(x[0])

    H, v = hvp.Hessian(loss, params, x, head, bias, precision="fast"), random_like(params)
    assert H.eps <= 3e-3
    # Repeated products lead to the vector with the largest tangents, which must not overflow.
    for _ in range(3):
        expected = exact_product(loss, params, v, x, head, bias)
        assert error(H @ v, expected) < 1.5e-3
        v = np.asarray(expected, np.float32)


def test_fast_accepts_hessians_of_rank_one():
    def loss(w, x):
        return jnp.sum((x @ w) ** 2) / 2

    for seed in range(200):
        x = normal(seed, 1, 1000)
        H = hvp.Hessian(loss, x[0], x, precision="fast")
        assert error(H @ x[0], x[0] * (x[0] @ x[0])) < H.eps


def test_fast_gives_way_to_mixed_for_a_loss_whose_range_is_too_wide():
    uneven = np.array([1e-8, 1, 1e8], np.float32)

    def loss(p):
        return jnp.sum(jnp.sin(((X @ p["a"]) * uneven[None]) @ (p["b"] / uneven[:, None])))

    params = weights(0, a=(3, 3), b=(3, 2))
    H, v = hvp.Hessian(loss, params, precision="fast"), normal(0, 15)
    assert H.plan.precision == "mixed"
    assert H.plan.notes[-1].startswith("in a trial, float16 was")
    over_batches = hvp.Hessian.from_batches(lambda p, _: loss(p), params, [X, X], precision="fast")
    with jax.numpy_dtype_promotion("standard"):
        expected = exact_product(loss, params, v)
    for A in (H, over_batches):
        assert error(A @ v, expected) < max(A.eps, 1e-5)
    under_jit = jax.jit(lambda p: hvp.Hessian(loss, p, precision="fast") @ np.ones(15))
    assert np.isnan(under_jit(params)).all()


@pytest.mark.parametrize(("groups", "dtype"), [(4, "float32"), (2, "float16")])
def test_fast_leaves_a_small_depthwise_convolution_in_float32(groups, dtype):
    def loss(p, x):
        y = jax.lax.conv_general_dilated(
            x, p["kernel"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), groups
        )
        return jnp.mean(jnp.sin(jnp.tanh(y) @ p["last"]))

    params, x = weights(0, kernel=(3, 4 // groups, 4), last=(4, 2)), normal(1, 2, 9, 4)
    H, v = hvp.Hessian(loss, params, x, precision="fast"), random_like(params)
    steps = H._source._linear_part.program.graph.walk()
    convolutions = [step for step in steps if step.primitive.name == "conv_general_dilated"]
    assert {str(step.invars[0].aval.dtype) for step in convolutions} == {dtype}
    assert error(H @ v, exact_product(loss, params, v, x)) < H.eps


@pytest.mark.parametrize("is_committed", [False, True])
def test_the_trial_of_fast_compiles_the_product_that_later_calls_run(is_committed, compilations):
    x, y = X[: 7 + 2 * is_committed], Y[: 7 + 2 * is_committed]  # shapes that no other test has
    problem = jax.device_put((PARAMS, x, y), jax.devices()[0] if is_committed else None)
    H, v = hvp.Hessian(squared_loss, *problem, precision="fast"), random_like(PARAMS)
    assert compilations.count("jit(program)") == 4  # gradient, measuring, converting, product
    compilations.clear()
    product = H @ v
    hvp.Hessian(squared_loss, *problem, precision="fast")
    assert not compilations
    assert error(product, exact_product(squared_loss, PARAMS, v, x, y)) < H.eps


@pytest.mark.system
def test_fast_on_a_mesh_of_one_device():
    place = jax.NamedSharding(
        jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x")
    )
    H = hvp.Hessian(squared_loss, *jax.device_put((PARAMS, X, Y), place), precision="fast")
    v = random_like(PARAMS)
    assert error(H @ v, exact_product(squared_loss, PARAMS, v, X, Y)) < H.eps


def test_fast_cannot_be_differentiated():
    def sharpness(params):
        return (hvp.Hessian(squared_loss, params, X, Y, precision="fast") @ np.ones(24)).sum()

    with pytest.raises(TypeError, match="precision='mixed'"):
        jax.grad(sharpness)(PARAMS)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_parameters(dtype):
    params = jax.tree.map(lambda w: jnp.asarray(w, dtype), weights(0, a=(3, 3), b=(3,)))
    x, v = X.astype(dtype), normal(1, 12)

    def loss(p, x):
        def step(h, _):
            return jax.nn.softplus(jax.nn.relu(h) @ p["a"] + p["b"][None]), None

        assert p["a"].dtype == x.dtype
        return jnp.mean(jax.lax.scan(step, x, length=2)[0] ** 2)

    expected = exact_product(loss, params, v, x)
    if dtype == jnp.bfloat16:
        as_written = hvp.Hessian(loss, params, x, precision=None)
        assert as_written.dtype == (as_written @ v).dtype == np.float32
        assert 1e-5 < error(as_written @ v, expected) < as_written.eps
    else:
        for scale in (1e-8, 1e8):  # far outside the range of float16
            assert error(hvp.hvp(loss, params, scale * v, x), scale * expected) < 2e-3

    widened = hvp.Hessian(loss, params, x, precision="highest")
    assert widened.eps == 1e-6
    assert error(widened @ v, expected) < 1e-5


@pytest.mark.gpu
def test_mixed_is_within_its_eps_on_tensor_cores():
    loss, params, *args = lenet.problem()
    v = random_like(params)
    expected = hvp.Hessian(loss, params, *args, precision="highest") @ v
    H = hvp.Hessian(loss, params, *args)
    assert H.plan.arithmetic == "TF32"
    assert 1e-5 < error(H @ v, expected) < H.eps


@pytest.mark.parametrize("memory", ["keep", "recompute"])
def test_data_of_a_16_bit_model_are_rounded_under_every_plan(memory):
    angles, w = normal(0, 300), normal(1, 3, 300)

    def loss(w, angles):
        def layer(x, row):
            return x * row * jnp.cos(angles).astype(jnp.bfloat16), None

        return jnp.sum(jax.lax.scan(layer, jnp.ones(300, jnp.bfloat16), w.astype(jnp.bfloat16))[0])

    with configured(memory=memory):
        H = hvp.Hessian(loss, w, angles, precision="highest")
    rounded = np.cos(angles).astype(jnp.bfloat16).astype(float)
    expected = (w.sum(0) - w) * rounded**3
    assert error(H @ np.ones(900, np.float32), expected.ravel()) < 1e-6


def test_fast_keeps_the_factors_of_a_normalization_in_float32(configure):
    def loss(w, x):
        h = x @ w
        return jnp.sum(jnp.sin(h * jax.lax.rsqrt(jnp.mean(h * h, axis=1, keepdims=True))))

    configure(smallest_narrowed_factor=100)
    w, x = normal(0, 3, 50), normal(1, 7, 3)
    H, v = hvp.Hessian(loss, w, x, precision="fast"), random_like(w)
    kinds = [var.aval for var in H._source._linear_part.program.graph.inputs]
    assert 0 < sum(x.size for x in kinds if x.dtype == np.float16) < 7 * 50
    assert error(H @ v, exact_product(loss, w, v, x)) < 1.5e-3


def test_a_block_of_a_16_bit_model_is_that_of_its_whole_hessian():
    def loss(params, x):
        return jnp.sum(jnp.tanh(jnp.tanh(x @ params["first"]) @ params["second"]) ** 2)

    first, second, x = (
        normal(seed, *shape).astype(jnp.bfloat16)
        for seed, shape in enumerate([(3, 4), (4, 2), (9, 3)])
    )
    params, v = {"first": first, "second": second}, normal(3, 8)
    expected = (hvp.Hessian(loss, params, x) @ np.r_[np.zeros(12), v])[12:]
    assert error(hvp.Hessian(loss, params, x, wrt="second") @ v, expected) < 1e-5
    assert error(hvp.hvp(loss, params, v, x, wrt="second"), expected) < 1e-5
