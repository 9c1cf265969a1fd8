"""Which entries count, and the forms that vectors take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from tests.oracles import dense_hessian, error, flat, normal, small_network, squared_loss

EXACT = {"precision": "highest"}


@pytest.fixture(scope="module")
def network():
    params, x, y = small_network()
    return params, x, y, dense_hessian(squared_loss, params, x, y)


def test_the_result_has_the_form_of_the_vector(network):
    params, x, y, dense = network
    H = hvp.Hessian(squared_loss, params, x, y, **EXACT)
    for multiply in (H.__matmul__, lambda v: hvp.hvp(squared_loss, params, v, x, y, **EXACT)):
        as_tree = multiply(params)
        assert jax.tree.structure(as_tree) == jax.tree.structure(params)
        assert error(flat(as_tree), dense @ flat(params)) < 1e-5
        as_flat = multiply(flat(params))  # NumPy float64
        assert as_flat.dtype == np.float32
        assert error(as_flat, dense @ flat(params)) < 1e-5
        assert multiply(jnp.ones(24, jnp.bfloat16)).dtype == np.float32


def test_an_array_shaped_like_params_is_a_tree():
    w, v = normal(0, 3, 2), normal(1, 3, 2)

    def loss(w):
        return jnp.sum(w**3)

    np.testing.assert_allclose(hvp.hvp(loss, w, v), 6 * w * v, rtol=1e-6)
    np.testing.assert_allclose(hvp.hvp(loss, w, v.ravel()), (6 * w * v).ravel(), rtol=1e-6)
    assert hvp.hvp(loss, jnp.array(2.0), jnp.array(1.0)) == 12


def test_float64_parameters_give_float64_products(network, float64):
    params, x, y, dense = network
    params, x, y = jax.tree.map(lambda a: np.asarray(a, np.float64), (params, x, y))
    H = hvp.Hessian(squared_loss, params, x, y, precision="fast")
    assert (H.dtype, H.eps < 1e-14) == (np.float64, True)
    assert error(H.to_dense(), dense) < 1e-13


@pytest.mark.parametrize(
    ("wrt", "entries"),
    [
        ("w2", range(16, 24)),
        ("layer/w*", range(4, 24)),
        (["b1", "*2"], [*range(4), *range(16, 24)]),
        ({"layer": True}, range(24)),
        ({"layer": {"b1": True, "w1": False, "w2": False}}, range(4)),
        ({"layer": {"b1": False, "w1": np.array([[1], [0], [1]], bool), "w2": False}},
         [*range(4, 8), *range(12, 16)]),
        ({"layer": {"b1": False, "w1": False, "w2": np.array([False, True])}}, [17, 19, 21, 23]),
        ({"layer": {"b1": False, "w1": np.eye(3, 4, dtype=bool), "w2": False}}, [4, 9, 14]),
    ],
)  # fmt: skip
def test_wrt_gives_that_block_of_the_hessian(network, wrt, entries):
    params, x, y, dense = network
    entries = list(entries)

    def loss(nested):
        return squared_loss(nested["layer"], x, y)

    nested = {"layer": params}
    H = hvp.Hessian(loss, nested, wrt=wrt, **EXACT)
    block = dense[np.ix_(entries, entries)]
    assert error(H.to_dense(), block) < 1e-5
    np.testing.assert_array_equal(H.flatten(nested), flat(params)[entries])

    expected = np.zeros(24)
    expected[entries] = block @ flat(params)[entries]
    poisoned = flat(params)
    poisoned[np.setdiff1d(range(24), entries)] = np.nan
    v = {"layer": hvp.as_operator(np.eye(24), like=params).unflatten(poisoned)}
    for product in (H @ v, hvp.hvp(loss, nested, v, wrt=wrt, **EXACT)):
        assert error(flat(product), expected) < 1e-5
        assert not np.delete(flat(product), entries).any()


def test_a_glob_matches_whole_segments():
    params = {"Dense_0": {"w": jnp.ones(2)}, "MyDense_0": {"w": jnp.ones(3)}}
    H = hvp.Hessian(lambda p: jnp.sum(p["Dense_0"]["w"] ** 2), params, wrt="Dense_0/*")
    assert H.shape == (2, 2)


def test_a_tree_needs_only_the_leaves_that_count(network):
    params, x, y, dense = network
    product = hvp.hvp(squared_loss, params, {"w2": params["w2"]}, x, y, wrt="w2", **EXACT)
    assert list(product) == ["w2"]
    assert error(flat(product), dense[16:, 16:] @ flat(params["w2"])) < 1e-5


def test_other_leaves_reach_the_loss_untouched():
    params = {
        "w": jnp.array([1.0, 2.0]),
        "step": jnp.array(123456789, jnp.int32),
        "key": jax.random.key(3),
        "activation": jnp.sin,
        "name": "net",
        "rate": 2,
    }
    draw = float(jax.random.uniform(params["key"]))

    def loss(p):
        assert (p["name"], p["rate"], p["step"].dtype) == ("net", 2, np.int32)
        scale = jnp.where(p["step"] == 123456789, jax.random.uniform(p["key"]), 0)
        return scale * jnp.sum(p["activation"](p["w"]))

    H = hvp.Hessian(loss, params)
    np.testing.assert_allclose(H @ np.ones(2), -draw * np.sin([1.0, 2.0]), rtol=1e-5)
    product = H @ params
    assert (product["step"], product["activation"]) == (0, None)


def test_arguments_are_traced_or_static_by_type(compilations):
    def loss(w, scale, power, name, flag, nothing):
        assert isinstance(scale, jax.Array)
        assert (type(power), name, flag, nothing) == (int, "cubic", True, None)
        return scale * jnp.sum(w**power)

    w = jnp.ones(2)
    assert hvp.hvp(loss, w, w, 1.0, 3, "cubic", True, None)[0] == 6
    assert hvp.hvp(loss, w, w, 1.0, 4, "cubic", True, None)[0] == 12
    compilations.clear()
    assert np.asarray(hvp.hvp(loss, w, w, 2.5, 3, "cubic", True, None))[0] == 15
    assert compilations == []


def test_a_numpy_integer_is_static():
    def loss(w, count):
        return jnp.sum(w[:count] ** 2)

    np.testing.assert_array_equal(hvp.hvp(loss, np.ones(3), np.ones(3), np.int64(2)), [2, 2, 0])


def test_aux_is_discarded(network):
    params, x, y, dense = network

    def loss(params):
        return squared_loss(params, x, y), {"note": "text", "count": jnp.arange(3)}

    assert error(hvp.Hessian(loss, params, has_aux=True, **EXACT).to_dense(), dense) < 1e-5
    assert error(hvp.hvp(loss, params, np.ones(24), has_aux=True, **EXACT), dense.sum(1)) < 1e-5


@pytest.mark.parametrize("loss", [lambda w: 1.0, jnp.sum, lambda w: jnp.sum(jnp.abs(w))])
def test_a_loss_without_curvature_gives_zero(loss):
    w = jnp.array([1.0, -2.0])
    assert not hvp.hvp(loss, w, w).any()
    assert not hvp.Hessian(loss, w, precision="fast").to_dense().any()


@pytest.mark.parametrize("shapes", [[(2,), (130, 130)], [(130, 130), (), (0,), (5,), (3, 4)]])
def test_a_long_vector_of_few_leaves_keeps_its_order(shapes):
    """On a CPU it is joined from more parts than it has leaves."""
    params = [normal(seed, *shape) for seed, shape in enumerate(shapes)]
    H = hvp.Hessian(lambda leaves: sum(jnp.sum(x**3) for x in leaves) / 6, params)
    diagonal = np.concatenate([np.ravel(x) for x in params])
    block = normal(9, len(diagonal), 2)
    assert error(H @ block, diagonal[:, None] * block) < 1e-6
    assert error(jax.grad(lambda v: jnp.sum(H @ v))(block[:, 0]), diagonal) < 1e-6
