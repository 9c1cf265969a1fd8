"""Each rewrite fires, and leaves derivatives as stock autodiff has them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hvp
from hvp._compiler.config import Alignment
from hvp._compiler.passes.loss import (
    channel_scale,
    pooling,
    softmax,
    substitution,
)
from tests.compiler.cases import quick_and_system
from tests.oracles import error, exact_product, flat, in_float64, normal, to_float64, weights

pytestmark = pytest.mark.usefixtures("gpu_rewrites")

NHWC = ("NHWC", "HWIO", "NHWC")


def checked_plan(loss, params, *args):
    """The rewrites of a float64 Hessian whose product is stock autodiff's."""
    v = normal(9, flat(params).size)
    with jax.enable_x64():
        H = hvp.Hessian(loss, *to_float64((params, *args)))
        found = np.asarray(H @ v)
    assert error(found, exact_product(loss, params, v, *args)) < 1e-11
    assert not any("left to JAX" in text for text in H.plan.rewrites)
    return "; ".join(text for text in H.plan.rewrites if "saturated" not in text)


def pool(x, window=(1, 2, 2, 1), strides=None, padding="VALID", dilation=None, sign=1):
    reducer = lax.max if sign > 0 else lax.min
    return lax.reduce_window(
        x, -sign * np.inf, reducer, window, strides or window, padding, window_dilation=dilation
    )


def conv(x, w, padding="SAME"):
    return lax.conv_general_dilated(x, w, (1, 1), padding, dimension_numbers=NHWC)


@pytest.mark.parametrize("seed", quick_and_system(range(4), range(4, 24)))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    space = "HW"[rng.integers(2) * (seed % 3 == 0) :]
    layouts = ["".join(rng.permutation(list(axes + space))) for axes in ("NC", "IO", "NC")]
    sizes = {"N": 2, "C": rng.choice([1, 3, 5, 16]), "O": rng.choice([2, 3, 8, 16])}
    extents = dict(zip(space, rng.choice([9, 14, 37, 70], len(space)), strict=True))
    taps = dict(zip(space, rng.integers(2, 5, len(space)), strict=True))
    options = {
        "window_strides": rng.choice([1, 1, 2, 3], len(space)).tolist(),
        "padding": rng.integers(-1, 4, (len(space), 2)).tolist(),
        "rhs_dilation": rng.choice([1, 1, 2], len(space)).tolist(),
        "dimension_numbers": tuple(layouts),
    }
    x = normal(seed, *((sizes | extents)[axis] for axis in layouts[0]))
    shape = [(sizes | taps | {"I": sizes["C"]})[axis] for axis in layouts[1]]
    bias = [sizes["O"] if axis == "C" else 1 for axis in layouts[2]]
    params = {"w": 0.3 * normal(1, *shape), "b": normal(2, *bias), "gain": np.float32(0.7)}

    def loss(p, x):
        image = jnp.sin(p["gain"] * x) if seed % 2 else x  # with and without a derivative
        y = lax.conv_general_dilated(image, p["w"], **options)
        y = y + p["b"] if seed % 4 < 2 else y
        return jnp.sum(jnp.sin(y) * jnp.cos(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape)))

    assert "conv" in checked_plan(loss, params, x)


@pytest.mark.parametrize("seed", quick_and_system(range(2), range(2, 14)))
def test_random_transposed_convolutions(seed):
    rng = np.random.default_rng(seed)
    options = {
        "window_strides": rng.choice([1, 1, 1, 2], 2).tolist(),
        "padding": rng.integers(-1, 5, (2, 2)).tolist(),
        "lhs_dilation": rng.permutation([rng.integers(2, 4), rng.integers(1, 5)]).tolist(),
        "rhs_dilation": rng.choice([1, 1, 2], 2).tolist(),
        "dimension_numbers": NHWC,
    }
    inputs, outputs = rng.choice([1, 3, 8], 2)
    x = normal(seed, 2, *rng.integers(9, 14, 2), inputs)
    kernel = 0.3 * normal(1, *rng.integers(1, 5, 2), inputs, outputs)
    params = {"w": kernel, "b": normal(2, 1, 1, 1, outputs), "gain": np.float32(0.7)}

    def loss(p, x):
        image = jnp.sin(p["gain"] * x) if seed % 2 else x
        y = lax.conv_general_dilated(image, p["w"], **options) + p["b"]
        return jnp.sum(jnp.sin(y) * jnp.cos(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape)))

    assert " phases" in checked_plan(loss, params, x)


@pytest.mark.parametrize("seed", quick_and_system(range(3), range(3, 14)))
def test_random_pooling_with_ties(seed):
    rng = np.random.default_rng(seed)
    window = (1, *rng.integers(2, 4, 2).tolist(), 1)
    strides = window if seed % 2 else (1, *rng.integers(1, 4, 2).tolist(), 1)
    padding = ((0, 0), *map(tuple, rng.integers(0, 2, (2, 2)).tolist()), (0, 0))
    # Few distinct values, so that most windows have a tie, and each entry is a parameter.
    image = rng.integers(3, size=(2, *rng.integers(5, 9, 2), 2)).astype(np.float32)

    def pooled(image):
        return pool(image, window, strides, padding, sign=1 if seed % 3 else -1).ravel()

    def loss(image):
        return jnp.sum(jnp.sin(pooled(image) + jnp.arange(len(pooled(image)), dtype=image.dtype)))

    # The winners are those of JAX's gradient. Its forward mode can break a tie the other way,
    # so that stock jvp(grad) is not even symmetric here.
    winners = in_float64(jax.jacrev, pooled, image)
    angles = winners @ image.ravel() + np.arange(len(winners))
    H = hvp.Hessian(loss, image)
    assert "by winner index" in H.plan.rewrites[0]
    assert error(H.gradient.ravel(), winners.T @ np.cos(angles)) < 1e-5
    assert error(H.to_dense(), -winners.T @ (np.sin(angles)[:, None] * winners)) < 1e-5


@pytest.mark.parametrize("dilation", [None, (1, 2, 1, 1), (1, 3, 5, 1)])
def test_pooling_without_ties(dilation):
    def loss(image):
        return jnp.sum(jnp.sin(pool(image, (1, 3, 2, 1), (1, 2, 2, 1), "SAME", dilation)))

    image = normal(0, 2, 7, 6, 2)
    winners = in_float64(
        jax.jacfwd, lambda x: pool(x, (1, 3, 2, 1), (1, 2, 2, 1), "SAME", dilation).ravel(), image
    )
    expected = -winners.T @ (np.sin(winners @ image.ravel())[:, None] * winners)
    assert error(hvp.Hessian(loss, image).to_dense(), expected) < 1e-5


@pytest.mark.parametrize("sign", [1, -1])
def test_pooling_over_large_windows_with_ties(sign):
    image = np.random.default_rng(0).integers(9, size=(1, 12, 6, 2)).astype(np.float32)

    def pooled(image):
        return pool(image, (1, 6, 6, 1), sign=sign).ravel()

    winners = in_float64(jax.jacrev, pooled, image)
    H = hvp.Hessian(lambda image: jnp.sum(jnp.cos(pooled(image))), image)
    assert "6×6 by winner index" in H.plan.rewrites[0]
    expected = -winners.T @ (np.cos(winners @ image.ravel())[:, None] * winners)
    assert error(H.to_dense(), expected) < 1e-5
    image[0, 3, 3, 0] = np.nan
    assert np.isnan(hvp.Hessian(lambda image: jnp.sum(jnp.cos(pooled(image))), image).value)


@pytest.mark.parametrize("is_mapped", quick_and_system([True], [False]))
def test_a_volume_is_not_overwritten_while_its_winners_are_sought(is_mapped, configure):
    """With the search written as comparisons, XLA on a CPU gave a product that was 10% off."""
    configure(platform=None, capability=None)
    params = weights(0, first=(3, 3, 3, 2, 5), second=(3, 3, 3, 5, 3))
    x, window, v = normal(1, 4, 12, 10, 12, 2), (1, 2, 2, 2, 1), normal(2, 675)

    def convolve(x, w):
        numbers = ("NDHWC", "DHWIO", "NDHWC")
        return lax.conv_general_dilated(x, w, (1, 1, 1), "SAME", dimension_numbers=numbers)

    def loss(p, x):
        h = convolve(x, p["first"])
        h = jnp.tanh(h - h.mean((0, 1, 2, 3), keepdims=True))
        h = jax.vmap(lambda one: pool(one[None], window)[0])(h) if is_mapped else pool(h, window)
        return jnp.sin(convolve(h, p["second"])).mean()

    found = hvp.hvp(loss, params, v, x, precision="highest")
    assert error(found, exact_product(loss, params, v, x)) < 1e-5


def test_pooling_passes_nan_on():
    image = np.array([1, np.nan, 3, 2], np.float32).reshape(1, 2, 2, 1)
    for strides in ((1, 2, 2, 1), (1, 1, 1, 1)):
        H = hvp.Hessian(lambda x, s=strides: jnp.sum(pool(x, strides=s) ** 3), image)
        assert np.isnan(H.value)


@pytest.mark.system
def test_a_wide_image_is_folded_both_ways_and_data_becomes_patches():
    params = weights(0, first=(5, 5, 1, 16), second=(5, 5, 16, 16))

    def loss(p, x):
        return jnp.mean(jnp.sin(conv(jnp.tanh(conv(x, p["first"])), p["second"], "VALID")))

    assert checked_plan(loss, params, normal(1, 1, 43, 44, 1)) == (
        "conv 5×5 1→16 folded by 1×4, as patches; conv 5×5 16→16 folded by 2×4"
    )


def test_a_large_batch_at_full_width_is_folded_once_more(configure):
    configure(fewest_positions_to_widen=100)

    def loss(p, x):
        return jnp.mean(jnp.sin(conv(jnp.tanh(p["gain"] * x), p["w"] / 16)))

    params = weights(0, gain=(), w=(3, 3, 64, 64))
    assert checked_plan(loss, params, normal(1, 2, 3, 17, 64)) == "conv 3×3 64→64 folded by 1×2"


@pytest.mark.parametrize(
    ("window", "outputs", "padding"),
    [((16, 16), 40, "VALID"), ((3, 2), 4, "SAME"), ((1, 5), 3, ((1, 0), (-1, 2)))],
)
def test_windows_that_lie_side_by_side_become_patches_at_any_size(window, outputs, padding):
    def loss(p, x):
        y = lax.conv_general_dilated(x, p["w"], window, padding, dimension_numbers=NHWC)
        return jnp.mean(jnp.sin(y + p["b"]))

    params = weights(0, w=(*window, 3, outputs), b=(1, 1, 1, outputs))
    assert "as patches" in checked_plan(loss, params, normal(1, 2, 35, 49, 3))


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_moves_into_the_kernel_only_in_evaluation(training):
    params = weights(0, w=(2, 2, 3, 4), scale=(1, 1, 1, 4), bias=(1, 1, 1, 4))

    def loss(p, x):
        y = conv(x, p["w"])
        mean = y.mean((0, 1, 2), keepdims=True) if training else p["bias"] ** 2
        return jnp.mean(jnp.sin((y + p["bias"] - mean) * p["scale"] + p["bias"]))

    assert ("channel scale" in checked_plan(loss, params, normal(1, 2, 5, 5, 3))) != training


@pytest.mark.parametrize("equation", ["bi,ij->bj", "ib,ji->bj", "bij,bkj->bik"])
def test_odd_rows_of_large_matmuls_are_aligned(equation, configure):
    configure(plain_matmul=Alignment(1, 1, 5, 32), batched_matmul=Alignment(1, 1, 5, 8))
    sizes = {"b": 6, "i": 7, "j": 9, "k": 5}
    left, right = ([sizes[axis] for axis in axes] for axes in equation.split("->")[0].split(","))
    params = weights(0, left=left, right=right)

    def loss(p):
        return jax.nn.logsumexp(jnp.einsum(equation, p["left"], p["right"]))

    assert "aligned" in checked_plan(loss, params)


BODIES = {
    "jit": lambda f, x: jax.jit(f)(x),
    "scan": lambda f, x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "cond": lambda f, x: lax.cond(x.sum() > -1e9, f, jnp.sin, x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
}


@pytest.mark.parametrize("body", quick_and_system(["scan"], [b for b in BODIES if b != "scan"]))
def test_rewrites_reach_into_bodies(body):
    def loss(w, x):
        def layer(h):
            return pool(jnp.tanh(conv(h, w)), strides=(1, 1, 1, 1), padding="SAME")

        return jnp.mean(BODIES[body](layer, x * w.sum()) ** 2)

    found = checked_plan(loss, 0.4 * normal(0, 3, 3, 2, 2), normal(1, 1, 6, 6, 2))
    assert found.split("; ")[:2] == ["conv 3×3 2→2 folded by 1×6", "max-pool 2×2 by winner index"]


def test_a_rewrite_that_fails_leaves_the_work_to_jax_unless_strict(monkeypatch, configure):
    def loss(x):
        return jnp.sum(pool(x) ** 3)

    monkeypatch.setattr(pooling, "_picked", fail)
    x, v = normal(0, 1, 4, 4, 1), normal(1, 16)
    with pytest.raises(KeyError, match="HVP_STRICT is set"):
        hvp.Hessian(loss, x)
    configure(is_strict=False)
    H = hvp.Hessian(loss, x)
    assert "reduce_window_max left to JAX" in repr(H.plan)
    assert error(H @ v, exact_product(loss, x, v)) < 1e-6


def fail(*_, **__):
    raise KeyError("a parameter that a new JAX has renamed")


FAILURES = {
    "finding a scale": (channel_scale, "_channel_axes", "mul", "channel scale"),
    "moving a scale": (channel_scale, "_along", "mul", "channel scale"),
    "a softmax": (softmax, "_first_largest", "log", "logsumexp"),
    "the matcher": (substitution, "Search", "edges+linear-scans", "logsumexp"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_each_pattern_fails_alone(name, monkeypatch, configure):
    configure(is_strict=False)
    module, attribute, subject, missing = FAILURES[name]
    params, x = weights(0, w=(1, 1, 2, 3), scale=(1, 1, 1, 3)), normal(1, 1, 2, 2, 2)

    def loss(p):
        return jax.nn.logsumexp(pool(conv(x.astype(p["w"].dtype), p["w"]) * p["scale"]))

    monkeypatch.setattr(module, attribute, fail)
    H, v = hvp.Hessian(loss, params, precision="highest"), normal(2, 9)
    found = "; ".join(H.plan.rewrites)
    assert f"{subject} left to JAX, because rewriting it raised KeyError" in found
    assert missing not in found
    others = {"channel scale", "logsumexp"} - {missing} if name != "the matcher" else set()
    assert all(word in found for word in ("max-pool", *others))
    assert error(H @ v, exact_product(loss, params, v)) < 1e-5


@pytest.mark.parametrize(("axis", "is_moved"), [(1, True), (2, False)])
def test_a_scale_is_moved_through_a_transpose_only_along_the_channels(axis, is_moved):
    params = weights(0, w=(1, 1, 2, 3), scale=(3,), bias=(3,))

    def loss(p, x):
        y = p["bias"].reshape(1, 1, 1, 3) + conv(x, p["w"])
        y = y.transpose(0, 3, 1, 2)
        return jnp.sin(lax.broadcast_in_dim(p["scale"], y.shape, (axis,)) * y).sum()

    assert ("channel scale" in checked_plan(loss, params, normal(1, 2, 3, 3, 2))) == is_moved
