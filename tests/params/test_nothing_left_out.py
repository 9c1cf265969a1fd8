"""Every floating-point array in params counts, or is refused by name."""

import collections
import dataclasses
import functools
import types

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from flax import nnx

import hvp
from tests.oracles import error, normal, standard_promotion

X = normal(0, 5, 3)
GRAM = np.kron(X.T @ X, np.eye(2))  # the Hessian of ‖X·kernel‖²/2
EXACT = {"precision": "highest"}


def half_square(x):
    return jnp.sum(x**2) / 2


@pytest.mark.parametrize("box", [nn.with_partitioning, nn.with_logical_partitioning])
def test_a_glob_sees_through_a_linen_box(box):
    boxed = nn.Dense(2, kernel_init=box(nn.initializers.ones, (None, "model")))
    net = nn.Sequential([boxed, nn.Dense(1)])
    variables = net.init(jax.random.key(0), X)

    def loss(variables):
        return half_square(boxed.apply({"params": variables["params"]["layers_0"]}, X))

    assert hvp.Hessian(loss, variables, wrt="kernel").shape == (8, 8)
    for wrt in ("layers_0/kernel", "kernel/value"):
        assert error(hvp.Hessian(loss, variables, wrt=wrt, **EXACT).to_dense(), GRAM) < 1e-6


def test_an_nnx_module_that_is_no_pytree():
    class Net(nnx.Module, pytree=False):
        def __init__(self):
            self.layer = nnx.Linear(3, 2, use_bias=False, rngs=nnx.Rngs(0))
            self.calls = nnx.BatchStat(jnp.zeros(()))

        def __call__(self):
            self.calls[...] += 1
            return half_square(self.layer(X))

    net = Net()
    assert error(hvp.Hessian(lambda net: net(), net, **EXACT).to_dense(), GRAM) < 1e-6
    H = hvp.Hessian(lambda p: p[0]() + half_square(p[1]), (net, jnp.ones(2)), **EXACT)
    assert error(H.to_dense(), scipy.linalg.block_diag(GRAM, np.eye(2))) < 1e-6
    assert net.calls[...] == 0


@pytest.mark.parametrize("mode", ["ref", "hijax"])
def test_mutable_nnx_variables_are_refused_and_the_remedy_works(mode):
    with nnx.var_defaults(**{mode: True}):
        model = nnx.Linear(3, 2, use_bias=False, rngs=nnx.Rngs(0))
    for params in (model, nnx.state(model), [model, jnp.ones(1)]):
        with pytest.raises(TypeError, match=rf"(?i)kernel' of params is a .*{mode}.*with_vars"):
            hvp.Hessian(lambda p: 0.0, params)
    plain = nnx.with_vars(model, ref=False, hijax=False)
    assert error(hvp.Hessian(lambda m: half_square(m(X)), plain, **EXACT).to_dense(), GRAM) < 1e-6


@pytest.mark.system
def test_keras_variables_are_refused_and_the_remedy_works(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")
    with standard_promotion():
        model = keras.layers.Dense(2, use_bias=False)
        model.build(X.shape)
        for params in (model, model.trainable_variables, [jnp.ones(1), model.kernel]):
            with pytest.raises(TypeError, match="stateless_call"):
                hvp.Hessian(lambda p: 0.0, params)
        values = [v.value for v in model.trainable_variables]
        H = hvp.Hessian(lambda p: half_square(model.stateless_call(p, [], X)[0]), values, **EXACT)
    assert error(H.to_dense(), GRAM) < 1e-6


@dataclasses.dataclass(slots=True)
class Unregistered:
    kernel: object


@pytest.mark.parametrize(
    ("make", "path", "what"),
    [
        (lambda: jax.new_ref(jnp.ones(2)), "other", "jax.Ref"),
        (lambda: scipy.sparse.eye_array(2), "other", "scipy dia_array"),
        (lambda: Unregistered(jnp.ones(2)), "other/kernel", "Unregistered, which is not a pytree"),
        (lambda: types.SimpleNamespace(a=[np.ones(2)]), "other/a/0", "SimpleNamespace"),
        (lambda: collections.UserDict(a=jnp.ones(())), "other/data/a", "UserDict"),
    ],
)
def test_an_array_that_jax_cannot_see_is_refused_unless_left_out(make, path, what):
    params = {"w": jnp.ones(3), "other": make()}

    def loss(p):
        return half_square(p["w"])

    for wrt in (None, "*", ["w", path], True):
        with pytest.raises(TypeError, match=f"leaf '{path}' of params is .*{what}"):
            hvp.Hessian(loss, params, wrt=wrt)
    for wrt in ("w", {"w": True, "other": False}):
        assert hvp.Hessian(loss, params, wrt=wrt).shape == (3, 3)


def test_settings_and_functions_are_no_parameters():
    settings = types.SimpleNamespace(rate=np.float32(2), sizes=np.arange(3), dtype=jnp.float32)
    scale = functools.partial(jnp.multiply, jnp.full(3, 3.0))
    params = {"w": jnp.ones(3), "settings": settings, "scale": scale, "relu": jax.nn.relu}
    H = hvp.Hessian(lambda p: p["settings"].rate * half_square(p["scale"](p["w"])), params)
    np.testing.assert_allclose(H @ np.ones(3), 18)


def coupled(p):
    return (p["params"]["w"] @ p["head"]["w"]) ** 2 / 2


@pytest.mark.parametrize("mapping", [dict, flax.core.freeze])
def test_a_mapping_beside_params_is_refused_until_wrt_names_it(mapping):
    both = mapping({"params": {"w": jnp.ones(1)}, "head": {"w": jnp.full(1, 2.0)}})
    for wrt in (None, "w", ["params", "w"]):
        with pytest.raises(ValueError, match=r"ambiguous.*'head/w'.*wrt=\['params', 'head'\]"):
            hvp.Hessian(coupled, both, wrt=wrt)
    for wrt in (["params", "head"], ["params/w", "head/*"], "*", {"params": True, "head": True}):
        H = hvp.Hessian(coupled, both, wrt=wrt)
        np.testing.assert_allclose(H.to_dense(), [[1, 4], [4, 4]])
    for wrt in ("params", "params/w", {"params": True}, {"params": True, "head": False}):
        np.testing.assert_allclose(hvp.Hessian(coupled, both, wrt=wrt).to_dense(), [[4]])
    with pytest.raises(ValueError, match=r"wrt=\['0/params', '0/head'\]"):
        hvp.hvp(lambda p: coupled(p[0]), [both], jnp.ones(2))


def test_the_collections_of_flax_and_those_without_floats_need_no_wrt():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.variable("counters", "calls", lambda: jnp.zeros((), int))
            self.variable("cache", "last", lambda: x)
            x = self.perturb("hidden", nn.BatchNorm(use_running_average=True)(x))
            self.sow("intermediates", "hidden", x)
            return x

    with standard_promotion():
        variables = Net().init(jax.random.key(0), X, mutable=True)
        H = hvp.Hessian(lambda p: half_square(Net().apply(p["net"], X)), {"net": variables})
    assert len(variables) == 6
    assert H.shape == (6, 6)


def test_nnx_modules_under_the_key_params_are_no_linen_variables():
    both = {name: nnx.Linear(3, 3, rngs=nnx.Rngs(0)) for name in ("params", "head")}
    assert hvp.Hessian(lambda p: half_square(p["head"](p["params"](X))), both).shape == (24, 24)


def test_pytorch_modules_under_the_key_params_are_no_linen_variables(torch):
    both = {"params": torch.nn.Linear(2, 1), "head": torch.nn.Linear(1, 1)}
    H = hvp.Hessian(lambda p: p["head"](p["params"](torch.ones(2))).square().sum(), both)
    assert H.shape == (5, 5)
