"""KFAC finds the layers however they are spelled, and is exact where theory says so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._operators.kronecker.checked import CheckedSums
from tests.kronecker import networks
from tests.kronecker.networks import NETWORKS, cross_entropy, dense_gauss_newton, on_leaves, squared
from tests.oracles import error, normal, standard_promotion, weights


@pytest.fixture(autouse=True)
def _standard_promotion():
    with standard_promotion():
        yield


def dense(*problem, **options):
    return np.asarray(hvp.KFAC(*problem, precision="highest", **options).to_dense(), np.float64)


KINDS = {
    "dense": {"a": "dense 2 ⊗ 3", "b": "bias 3", "heads": "dense 2 ⊗ 2, 2 blocks"},
    "convolutions": {"a": "convolution 8 ⊗ 4", "c": "convolution 4 ⊗ 1, 2 blocks", "b": "bias 4"},
    "language model": {
        "embed": "embedding 6 ⊗ 3, used 2 times",
        "places": "diagonal",
        "blocks/qv": "dense 3 ⊗ 3, 2 blocks (×2)",
        "blocks/scale": "diagonal",
    },
    "recurrent": {"loop": "dense 3 ⊗ 3", "b": "bias 3"},
    "linen": {"params/start": "diagonal", "params/OptimizedLSTMCell_0/hf/kernel": "dense 2 ⊗ 2"},
    "equinox": {"0/weight": "embedding 6 ⊗ 2", "2/weight": "dense 6 ⊗ 3", "1/bias": "bias 2"},
    "irregular": {"gain": "diagonal", "temperature": "diagonal", "unused": "diagonal"},
}


@pytest.mark.parametrize("name", NETWORKS)
def test_corrected_eigenvalues_are_the_nearest_to_gauss_newton(name):
    """EKFAC is the orthogonal projection of G on the matrices that have its eigenvectors."""
    forward, params, x = NETWORKS[name]()
    operator = hvp.KFAC(forward, cross_entropy, params, x, precision="highest")
    treatments = dict(operator.plan.leaves)
    assert treatments.items() >= KINDS.get(name, {}).items()
    assert any("groups of" in text for text in treatments.values()) == (name == "irregular")
    K = np.asarray(operator.to_dense(), np.float64)
    G, owner = (
        dense_gauss_newton(forward, cross_entropy, params, x),
        networks.leaf_of_each_entry(params),
    )
    for leaf, text in enumerate(treatments.values()):
        k, g = (matrix[np.ix_(owner == leaf, owner == leaf)] for matrix in (K, G))
        assert np.trace(k) == pytest.approx(np.trace(g), rel=1e-4, abs=1e-9)
        assert np.sum(k * k) == pytest.approx(np.sum(k * g), rel=1e-4, abs=1e-12)
        if text.startswith("diagonal"):
            np.testing.assert_allclose(k, np.diag(np.diag(g)), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("corrected", [False, True])
def test_a_linear_network_with_squared_loss_has_exact_blocks(corrected):
    def forward(p, x):
        return ((x @ p["a"] + p["b"]) @ p["c"].T).mean(1, keepdims=True) * jnp.arange(1.0, 3.0)

    params, x = weights(0, a=(4, 3), b=(3,), c=(2, 3)), normal(1, 9, 4)
    G = dense_gauss_newton(forward, squared, params, x)
    assert (
        error(dense(forward, squared, params, x, corrected=corrected), on_leaves(G, params)) < 1e-5
    )


@pytest.mark.parametrize("corrected", [False, True])
def test_one_example_has_exact_blocks(corrected):
    def forward(p, x):
        return jnp.tanh(x @ p["a"] + p["b"]) @ p["c"]

    params, x = weights(0, a=(4, 3), b=(3,), c=(3, 5)), normal(1, 1, 4)
    K = dense(forward, cross_entropy, params, x, corrected=corrected)
    assert error(K, on_leaves(dense_gauss_newton(forward, cross_entropy, params, x), params)) < 1e-5


@pytest.mark.parametrize("network", [networks.language_model, networks.recurrent])
def test_a_scan_and_a_python_loop_give_the_same_matrix(network):
    found = [
        dense(forward, cross_entropy, params, x, corrected=False)
        for forward, params, x in map(network, ("scan", "loop"))
    ]
    assert error(*found) < 1e-5


def test_flat_parameters_give_the_matrix_of_the_tree():
    found = [
        dense(forward, cross_entropy, params, x, corrected=False)
        for forward, params, x in (NETWORKS["flat"](), NETWORKS["dense"]())
    ]
    assert error(*found) < 1e-5


def test_a_large_factor_is_kept_as_its_diagonal():
    w, x = normal(0, 6, 2), normal(1, 9, 6)
    K = hvp.KFAC(
        lambda w: x @ w, squared, w, largest_factor=5, corrected=False, precision="highest"
    )
    assert dict(K.plan.leaves) == {"": "dense 6 diagonal ⊗ 2"}
    assert error(K.to_dense(), np.kron(np.diag(np.mean(x**2, 0)), np.eye(2))) < 1e-5


def through_a_reference(w, x):
    total = jax.new_ref(jnp.zeros_like(w))
    jax.ref.addupdate(total, ..., w)
    return x @ total[...]


def complex_recurrence(w, x):
    return jax.lax.scan(lambda h, row: (h * jnp.exp(1j * row), None), x + 0j, w)[0].imag


@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x: (jnp.exp(1j * x) @ (w + 1j * w.T)).real,
        lambda w, x: (jnp.exp(1j * x) @ w).imag,
        lambda w, x: jnp.fft.irfft(jnp.fft.rfft(x) * jnp.fft.rfft(w).sum(0), 3),
        complex_recurrence,
        through_a_reference,
    ],
)
def test_weights_that_leave_the_real_arrays_keep_their_diagonal(layer):
    def forward(p, x):
        return jnp.tanh(layer(p["w"], x @ p["a"]))

    params, x = weights(0, a=(2, 3), w=(3, 3)), normal(1, 5, 2)
    K = dense(forward, squared, params, x)
    G = dense_gauss_newton(forward, squared, params, x)
    assert error(K[6:, 6:], np.diag(np.diag(G)[6:])) < 1e-4
    assert np.trace(K) == pytest.approx(np.trace(G), rel=1e-4)


@pytest.mark.parametrize(
    "layer",
    [lambda h, w: h @ w.T, lambda h, w: jax.lax.dot_general(w.T, h, (((0,), (1,)), ((), ()))).T],
    ids=["right", "left"],
)
def test_a_frozen_weight_that_is_used_transposed_is_not_copied(layer, monkeypatch):
    def forward(params, x, frozen):
        return layer(x @ params, frozen)

    params, x, frozen = normal(0, 4, 5), normal(1, 9, 4), normal(2, 3, 5)
    programs = []
    monkeypatch.setattr(CheckedSums, "_admit", lambda _, program, call: programs.append(program))
    K = hvp.KFAC(
        forward, lambda out, *_: jnp.sum(out**2) / 2, params, x, frozen, precision="highest"
    )
    assert error(K.to_dense(), np.kron(x.T @ x, frozen.T @ frozen)) < 1e-5
    steps = [step for program in programs for step in program.graph.walk()]
    operands = {x.aval.shape for s in steps if s.primitive.name == "dot_general" for x in s.invars}
    assert frozen.shape in operands
    assert frozen.T.shape not in operands
