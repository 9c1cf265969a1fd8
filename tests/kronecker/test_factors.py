"""`KFAC.factors`, and the diagonal and trace in closed form."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import hvp
from tests.kronecker.networks import cross_entropy, language_model, squared, traces
from tests.oracles import (
    error,
    normal,
    predict,
    small_network,
    standard_promotion,
    to_float64,
    weights,
)

PARAMS, X, _ = small_network(12)


@pytest.fixture(scope="module")
def K():
    return hvp.KFAC(predict, cross_entropy, PARAMS, X, precision="highest")


@pytest.fixture(scope="module")
def stacked():
    """It has a tied embedding, two layers in one leaf under a scan, and a diagonal factor."""
    forward, params, tokens = language_model()
    options = {"largest_factor": 5, "precision": "highest"}
    with standard_promotion():
        return hvp.KFAC(forward, cross_entropy, params, tokens, **options), params


def test_factors_are_the_means_of_outer_products(K):
    p, x = to_float64((PARAMS, X))
    hidden = np.tanh(x @ p["w1"] + p["b1"])
    chances = scipy.special.softmax(hidden @ p["w2"], -1)
    curvature = chances[:, :, None] * (np.eye(2) - chances[:, None])
    back = (1 - hidden**2)[:, :, None] * p["w2"]
    first = (back @ curvature @ back.mT).mean(0)
    expected = {
        "b1": (np.ones((1, 1)), first),
        "w1": (x.T @ x / 12, first),
        "w2": (hidden.T @ hidden / 12, curvature.mean(0)),
    }
    assert list(K.factors) == list(expected)
    for layer, (A, G) in zip(K.factors.values(), expected.values(), strict=True):
        assert max(error(layer.inputs, A), error(layer.outputs, G)) < 1e-5
        for factor, axes in ((A, layer.input_vectors), (G, layer.output_vectors)):
            rotated = np.asarray(axes).T @ factor @ np.asarray(axes)
            assert error(np.diag(np.diag(rotated)), rotated) < 1e-5


def test_plain_kfac_is_the_product_of_its_factors():
    K = hvp.KFAC(predict, cross_entropy, PARAMS, X, corrected=False, precision="highest")
    layer = K.factors["w1"]
    assert error(np.kron(layer.inputs, layer.outputs), K.block("w1").to_dense()) < 1e-5


def test_eigenvectors_and_eigenvalues_give_each_block(stacked):
    K, _ = stacked
    assert {"embed", "blocks/qv[0]", "blocks/qv[1]", "blocks/bias"} <= K.factors.keys()
    assert "blocks/scale" not in K.factors
    embed, queries = K.factors["embed"], K.factors["blocks/qv[0]"]
    assert (embed.inputs.shape, embed.input_vectors, embed.outputs.shape) == ((6,), None, (3, 3))
    assert queries.inputs.shape == queries.eigenvalues.shape == (2, 3, 3)
    for layer in K.factors.values():
        dense = np.asarray(K.block(layer.path).to_dense())
        *_, rows, columns = layer.indices.shape
        left = np.eye(rows) if layer.input_vectors is None else layer.input_vectors
        blocks = zip(
            layer.indices.reshape(-1, rows * columns),
            np.reshape(left, (-1, rows, rows)),
            np.reshape(layer.output_vectors, (-1, columns, columns)),
            np.asarray(layer.eigenvalues).reshape(-1, rows * columns),
            strict=True,
        )
        for indices, left, right, values in blocks:
            axes = np.kron(left, right)
            assert error(axes * values @ axes.T, dense[np.ix_(indices, indices)]) < 1e-5


def test_a_layer_without_slopes_still_has_its_inputs():
    params = weights(0, down=(3, 2)) | {"up": np.zeros((2, 3), np.float32)}
    K = hvp.KFAC(lambda p: X @ p["down"] @ p["up"], squared, params, precision="highest")
    assert error(K.factors["down"].inputs, np.float64(X).T @ np.float64(X) / 12) < 1e-5
    assert not np.any(K.factors["down"].outputs)


def test_factors_are_saved(stacked, tmp_path):
    K, _ = stacked
    K.save(tmp_path / "k.npz")
    loaded = hvp.load(tmp_path / "k.npz").factors
    assert list(loaded) == list(K.factors)
    for name, layer in K.factors.items():
        for field in ("inputs", "outputs", "output_vectors", "eigenvalues", "indices"):
            np.testing.assert_array_equal(getattr(loaded[name], field), getattr(layer, field))


def test_a_file_of_the_first_release_gives_all_that_it_holds(K, tmp_path):
    old = hvp.load(Path(__file__).parent / "saved" / "kfac.npz")
    old.save(tmp_path / "again.npz")
    for loaded in (old, hvp.load(tmp_path / "again.npz")):
        found, expected = loaded.factors["w1"], K.factors["w1"]
        assert error(found.eigenvalues, expected.eigenvalues) < 1e-4
        assert error(abs(found.input_vectors), abs(expected.input_vectors)) < 1e-4
        assert error(hvp.diagonal(loaded).value, np.diag(K.to_dense())) < 1e-4
        with pytest.raises(ValueError, match=r"saved by an earlier release.*Build it again"):
            _ = found.inputs


EXPRESSIONS = {
    "itself": lambda K, d: K,
    "inverse": lambda K, d: K.inverse(damping=0.1),
    "root": lambda K, d: K.power(0.5),
    "sum": lambda K, d: (K.inverse(damping=1.0) - 3 * K).shift(0.5).shift(d),
    "scaled": lambda K, d: K.shift(1.0).scaled(d).scaled(-2.0),
    "block": lambda K, d: K.shift(d).block("blocks/*").shift(2.0),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_the_diagonal_and_the_trace_are_exact_with_no_products(stacked, name):
    A = EXPRESSIONS[name](stacked[0], normal(0, stacked[0].shape[0]))
    expected = np.diag(np.float64(A.to_dense()))
    found, total = hvp.diagonal(A), hvp.trace(A)
    assert error(found.value, expected) < 1e-5
    assert total.value == pytest.approx(expected.sum(), rel=1e-5)
    for result in (found, total):
        assert (result.ok, result.products, np.any(result.stderr)) == (True, 0, False)


def test_the_parts_of_the_trace_are_exact(stacked):
    K, params = stacked
    expected = traces(np.float64(K.to_dense()), params)
    values, errors = np.array(list(hvp.trace(K, by="leaf").parts.values())).T
    assert error(values, expected) < 1e-5
    assert not errors.any()
    parts = hvp.trace(K, by={"blocks": "blocks/*"}).parts
    assert parts["blocks"][0] == pytest.approx(expected[:3].sum(), rel=1e-5)


def test_the_trace_of_an_inverse_under_jit_and_grad(K):
    def total(damping, K):
        return hvp.trace(K.inverse(damping=damping)).value

    values = np.linalg.eigvalsh(np.float64(K.to_dense())) + 0.1
    value, slope = jax.jit(jax.value_and_grad(total))(0.1, K)
    np.testing.assert_allclose([value, slope], [sum(1 / values), -sum(1 / values**2)], rtol=1e-4)
    assert not jax.jit(lambda d, K: hvp.trace(K.inverse(damping=d)).ok)(-9.0, K)


def test_what_has_no_closed_form_takes_products(K):
    for A in (K + hvp.as_operator(jnp.eye(24)), hvp.as_operator(K @ K)):
        found = hvp.diagonal(A)
        assert found.products == 24
        assert error(found.value, np.diag(A.to_dense())) < 1e-5
