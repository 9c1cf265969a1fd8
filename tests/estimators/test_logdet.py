"""`logdet` against dense float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hvp
from tests.oracles import in_float64, normal, predict, small_network, weights

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")


def with_spectrum(values):
    rotation = np.linalg.qr(normal(0, len(values), len(values)).astype(float))[0]
    matrix = (rotation * values) @ rotation.T
    return ((matrix + matrix.T) / 2).astype(np.float32)


def exact(matrix, damping=0.0):
    return np.log(np.linalg.eigvalsh(matrix.astype(float)) + damping).sum()


A = with_spectrum(np.geomspace(1e-3, 1, 100))


@pytest.mark.parametrize(("size", "scale"), [(1, 3.0), (7, 1e-12), (64, 1e12)])
def test_small_matrices_are_exact_at_any_scale(size, scale):
    matrix = with_spectrum(scale * np.geomspace(1e-2, 1, size))
    found = hvp.logdet(matrix)
    assert abs(found.value - exact(matrix)) <= found.stderr < 1e-4 * abs(exact(matrix))


def test_float64_keeps_its_digits(float64):
    matrix = with_spectrum(np.geomspace(1e-5, 1, 12)).astype(float)
    assert hvp.logdet(matrix).value == pytest.approx(exact(matrix), rel=1e-11)


def test_a_tighter_tolerance_takes_more_probes():
    loose, tight = hvp.logdet(A, rtol=0.1), hvp.logdet(A, rtol=0.0, atol=1.0)
    assert tight.products > 5 * loose.products
    assert abs(tight.value - exact(A)) < 3 * tight.stderr <= 3


def test_two_standard_errors_cover_a_single_outlier():
    matrix = with_spectrum(np.concatenate([[100.0], np.ones(99)]))
    estimate = jax.jit(jax.vmap(lambda key: hvp.logdet(matrix, atol=100.0, key=key)))
    runs = estimate(jax.random.split(jax.random.key(0), 600))
    assert np.mean(np.abs(runs.value - exact(matrix)) < 2 * runs.stderr) > 0.92


@pytest.mark.system
@pytest.mark.parametrize("share", [1, 1e-2, 1e-5])
@pytest.mark.slow
def test_two_standard_errors_cover_a_trained_network(share):
    x, labels = normal(1, 120, 8), np.arange(120, dtype=np.int32) % 3
    params = weights(0, w1=(8, 20), b1=(20,), w2=(20, 3))

    def criterion(logits, *_):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    slope = jax.grad(lambda p: criterion(predict(p, x)))
    params = jax.lax.fori_loop(
        0, 2000, lambda _, p: jax.tree.map(lambda a, b: a - b, p, slope(p)), params
    )
    J = in_float64(jax.jacobian, predict, params, x)
    p = in_float64(lambda f: lambda w: jax.nn.softmax(f(w)), predict, params, x)
    centered = J - np.einsum("nc,ncw->nw", p, J)[:, None]
    dense = np.einsum("ncv,nc,ncw->vw", centered, p, centered) / len(x)
    damping = share * np.linalg.eigvalsh(dense)[-1]

    G = hvp.GaussNewton(predict, criterion, params, x, precision="fast")
    runs = [hvp.logdet(G, damping=damping, key=jax.random.key(seed)) for seed in range(60)]
    misses = np.array([(run.value - exact(dense, damping)) / run.stderr for run in runs])
    print(f"covered: {np.mean(np.abs(misses) < 2):.0%}")
    assert np.mean(np.abs(misses) < 2) >= 0.88
    assert 0.6 < misses.std() < 1.3


@pytest.mark.parametrize("lowest", [-1e-3, 0.0])
def test_one_eigenvalue_that_is_not_positive_is_found(lowest):
    with pytest.warns(hvp.ConvergenceWarning, match="Raise damping"):
        found = hvp.logdet(with_spectrum(np.append(np.linspace(0.5, 1, 99), lowest)))
    assert not found.ok
    assert np.isnan(found.value)


def test_what_cannot_be_reached_is_said():
    with pytest.warns(hvp.ConvergenceWarning, match="max_products"):
        cut = hvp.logdet(A, max_products=40)
    assert cut.products == 40
    assert abs(cut.value - exact(A)) < 2 * cut.stderr
    with pytest.warns(hvp.ConvergenceWarning, match="cannot improve"):
        assert hvp.logdet(A, rtol=1e-9, damping=1e6).status == hvp.Status.STAGNATED
    with pytest.warns(hvp.ConvergenceWarning, match="NaN"):
        assert np.isnan(hvp.logdet(jnp.full((100, 100), np.nan)).value)
    assert hvp.logdet(np.eye(100, dtype=np.float32)).value == pytest.approx(0, abs=1e-4)


def test_the_derivative_in_the_damping_under_jit_and_vmap():
    G = hvp.GaussNewton(
        lambda p, x, y: predict(p, x), lambda out, x, y: jnp.sum((out - y) ** 2), *small_network()
    )
    slope = jax.jit(jax.vmap(jax.grad(lambda damping: hvp.logdet(G, damping=damping).value)))
    dampings, values = np.float32([0.1, 3]), np.linalg.eigvalsh(np.asarray(G.to_dense(), float))
    np.testing.assert_allclose(slope(dampings), [np.sum(1 / (values + x)) for x in dampings], 2e-2)
    in_the_operator = jax.grad(lambda s: hvp.logdet(s * G, damping=1.0).value)(1.0)
    assert in_the_operator == pytest.approx(np.sum(values / (values + 1)), rel=1e-2)


def test_a_run_resumes_and_its_result_is_saved(tmp_path):
    with pytest.warns(hvp.ConvergenceWarning):
        hvp.logdet(A, max_products=100, checkpoint=tmp_path / "run")
    resumed, whole = hvp.logdet(A, checkpoint=tmp_path / "run"), hvp.logdet(A)
    assert resumed.products == whole.products
    resumed.save(tmp_path / "result.npz")
    assert hvp.load(tmp_path / "result.npz").value == pytest.approx(float(whole.value), rel=1e-5)


def test_the_derivative_in_a_diagonal_outlives_solves_that_rounding_stops():
    stiff = with_spectrum(np.concatenate([np.geomspace(1, 1e5, 20), np.zeros(80)]))
    slopes = jax.jit(jax.grad(lambda d: hvp.logdet(stiff, damping=d).value))(jnp.ones(100))
    expected = np.sum(1 / (np.linalg.eigvalsh(stiff.astype(float)) + 1))
    assert slopes.sum() == pytest.approx(expected, rel=0.05)
