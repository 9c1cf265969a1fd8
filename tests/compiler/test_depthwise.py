"""Depthwise convolutions as sums of shifted images, against stock autodiff in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hvp
from tests.compiler.cases import bound, quick_and_system
from tests.oracles import error, exact_product, flat, in_float64, normal, to_float64

pytestmark = pytest.mark.usefixtures("gpu_rewrites")


def convolutions(H):
    text = jax.jit(H.__matmul__).lower(jnp.zeros(H.shape[0], H.dtype)).as_text()
    return [line for line in text.splitlines() if "stablehlo.convolution" in line]


def random_layer(seed):
    rng = np.random.default_rng(seed)
    space = "XYZ"[: 1 + seed % 3]
    layouts = ["".join(rng.permutation(list(axes + space))) for axes in ("NC", "IO", "NC")]
    groups, (inputs, outputs) = rng.integers(2, 5), [(1, 1), (1, 3), (1, 1), (2, 1)][seed % 4]
    sizes = {"N": rng.integers(1, 5), "C": groups * inputs, "I": inputs, "O": groups * outputs}
    extents = dict(zip(space, rng.integers(9, 13, len(space)) + 12 * (seed % 3 == 0), strict=True))
    taps = dict(zip(space, rng.integers(1, [10, 4, 3][seed % 3], len(space)), strict=True))
    options = {
        "window_strides": rng.choice([1, 1, 2, 3], len(space)).tolist(),
        "padding": rng.integers(-1, 5, (len(space), 2)).tolist(),
        "lhs_dilation": rng.choice([1, 1, 1, 2], len(space)).tolist(),
        "rhs_dilation": rng.choice([1, 1, 2], len(space)).tolist(),
        "dimension_numbers": tuple(layouts),
        "feature_group_count": int(groups),
    }
    params = {
        "x": normal(1, *((sizes | extents)[axis] for axis in layouts[0])),
        "w": 0.3 * normal(2, *((sizes | taps)[axis] for axis in layouts[1])),
    }

    def loss(p):
        y = lax.conv_general_dilated(jnp.sin(p["x"]), p["w"], **options)
        weights = jnp.cos(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape))
        return jnp.sum(jnp.sin(y) * weights) + jnp.sum(p["w"] ** 2)

    return loss, params


def checked_convolutions(loss, params):
    """Those that are left in a float64 product, which must be stock autodiff's."""
    v = normal(9, flat(params).size)
    expected = exact_product(loss, params, v)
    with jax.enable_x64():
        H = hvp.Hessian(loss, to_float64(params))
        assert error(H @ v, expected) < 1e-11
        return convolutions(H)


def layer(window, size=13, batch=2, groups=3, inputs=1, outputs=1):
    params = {
        "x": normal(1, batch, groups * inputs, *[size] * len(window)),
        "w": 0.3 * normal(2, groups * outputs, inputs, *window),
    }

    def loss(p):
        steps = [1] * len(window)
        y = lax.conv_general_dilated(p["x"], p["w"], steps, "SAME", feature_group_count=groups)
        return jnp.sum(jnp.sin(y))

    return loss, params


@pytest.mark.parametrize("seed", quick_and_system(range(6), range(6, 48)))
def test_random_layers(seed):
    assert not checked_convolutions(*random_layer(seed))


@pytest.mark.parametrize(
    ("window", "size", "batch"), [((31,), 37, 1), ((4,), 1, 3), ((1, 11), 13, 2), ((11, 1), 5, 1)]
)
def test_windows_along_one_axis(window, size, batch):
    assert not checked_convolutions(*layer(window, size, batch))


@pytest.mark.parametrize("window", [(7, 7), (3, 3, 3)])
def test_large_windows_leave_cudnn_only_for_the_kernels_gradient(window):
    left = checked_convolutions(*layer(window, size=9))
    assert left
    assert all("batch_group_count = 1 " in line for line in left)


@pytest.mark.parametrize("sizes", [{"inputs": 2, "outputs": 2}, {"groups": 1, "outputs": 70}])
def test_other_groups_stay_convolutions(sizes):
    assert checked_convolutions(*layer((3,), **sizes))


@pytest.mark.parametrize("precision", ["mixed", "fast"])
def test_blocks_of_vectors_and_single_products(precision, configure):
    configure(smallest_narrowed_depthwise=0)
    loss, params = layer((3, 3), outputs=2)
    vectors = normal(3, flat(params).size, 2)
    expected = np.stack([exact_product(loss, params, v) for v in vectors.T], 1)
    H = hvp.Hessian(loss, params, precision=precision)
    assert error(H @ vectors, expected) < bound(precision, 1e-5)
    assert not convolutions(H)
    assert error(hvp.hvp(loss, params, vectors[:, 0]), expected[:, 0]) < bound("mixed", 1e-5)


@pytest.mark.parametrize(
    ("edges", "value"),
    [
        ([(0, 0, 0), (0, 0, 0), (3, 1, 0)], 0),
        ([(0, 0, 0), (0, 0, 0), (3, 1, 0)], 1),
        ([(0, 0, 0), (0, 0, 0), (2, -1, 0)], 0),
        ([(0, 0, 0), (0, 0, 0), (2, 0, 1)], 0),
        ([(1, 0, 0), (0, 0, 0), (2, 0, 0)], 0),
    ],
)
def test_an_image_that_was_padded(edges, value):
    params = {"x": normal(1, 2, 3, 6), "w": normal(2, 3, 1, 4)}

    def loss(p):
        x = lax.pad(p["x"], np.array(value, p["x"].dtype), edges)
        return jnp.sin(
            lax.conv_general_dilated(x, p["w"], [1], [(-1, 2)], feature_group_count=3)
        ).sum()

    assert not checked_convolutions(loss, params)


@pytest.mark.parametrize(("stride", "padding"), [(1, 0), (2, 0), (1, 1)])
def test_plain_pointwise_layers_beside_them_become_matmuls(stride, padding):
    params = {"x": normal(1, 2, 3, 6), "w": normal(2, 3, 1, 3), "mix": normal(3, 5, 3, 1)}

    def loss(p):
        y = lax.conv_general_dilated(p["x"], p["w"], [1], "SAME", feature_group_count=3)
        y = lax.conv_general_dilated(y, p["mix"], [stride], [(padding, padding)])
        return jnp.sum(jnp.sin(y + p["mix"][None, :, 0]))

    assert bool(checked_convolutions(loss, params)) == ((stride, padding) != (1, 0))


def test_layers_in_a_scan():
    params = {"x": normal(1, 2, 3, 10), "w": 0.5 * normal(2, 12, 3, 1, 4)}

    def step(x, w):
        y = lax.conv_general_dilated(x, w, [1], [(3, 0)], feature_group_count=3)
        return x + jnp.tanh(y), None

    def loss(p):
        return jnp.sum(jnp.sin(lax.scan(step, p["x"], p["w"])[0]))

    assert not checked_convolutions(loss, params)


def test_a_product_can_be_transposed():
    loss, params = layer((3,))
    v, H = jnp.asarray(normal(3, flat(params).size)), hvp.Hessian(loss, params, precision="highest")
    assert error(jax.linear_transpose(lambda v: H @ v, v)(v)[0], H @ v) < 1e-5


def test_a_convolution_without_spatial_axes():
    def loss(w, x):
        return jnp.sin(lax.conv_general_dilated(x, w, (), [], feature_group_count=3)).sum()

    w, x = normal(0, 3, 1), normal(1, 2, 3)
    expected = -(x**2 * np.sin(x * w.T)).sum(0)
    assert error(hvp.Hessian(loss, w, x) @ jnp.ones(3), expected) < 1e-3


def test_a_product_can_be_differentiated():
    loss, params = layer((3,))
    v = normal(3, flat(params).size)

    def curvature(f):
        return lambda x: jax.jvp(jax.grad(f), (x,), (v.astype(x.dtype),))[1] @ v.astype(x.dtype)

    expected = in_float64(lambda f: jax.grad(curvature(f)), loss, params)
    found = jax.grad(lambda p: (hvp.Hessian(loss, p, precision="highest") @ v) @ v)(params)
    assert error(flat(found), expected) < 1e-5


@pytest.mark.parametrize("transposed", [False, True])
def test_pytorch(torch, transposed):
    torch.manual_seed(0)
    kind = torch.nn.ConvTranspose2d if transposed else torch.nn.Conv2d
    layers = [kind(3, 6, 3, 2, 1, groups=3), torch.nn.Tanh(), kind(6, 6, (1, 4), groups=6)]
    model, x = torch.nn.Sequential(*layers), torch.randn(2, 3, 9, 9)

    def loss(model, x):
        return model(x).sin().sum()

    H = hvp.Hessian(loss, model, x, precision="highest")
    v = torch.randn(H.shape[0])
    found = H @ v
    assert not convolutions(H)
    reference = hvp.Hessian(loss, model, x, method="pytorch", precision="highest")
    assert error(found, reference @ v) < 1e-5
