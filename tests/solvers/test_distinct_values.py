"""`eigsh(vectors=False)` reports no ghost and misses nothing, though it keeps no basis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._solvers.distinct_values import _distinct
from tests.solvers.planted import (
    N,
    dense_hessian,
    diagonal_operator,
    host,
    matrix,
    on_host,
    small_network,
    spectrum,
)
from tests.solvers.test_certification import rounded, true_products

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")


def assert_the_distinct_ends(result, eigenvalues, which, tol):
    found, residuals, norm = host(result.values), host(result.residuals), abs(eigenvalues).max()
    assert result.ok
    steps = int(result.products)
    rounding = 1.001e-6 * (max(1, steps**0.5 / 4) * norm + steps * abs(found) / 3)
    assert (residuals <= np.maximum(tol * abs(found), rounding)).all()
    # Each value has an eigenvalue of its own, so none is a ghost.
    nearest = abs(found[:, None] - eigenvalues).argmin(axis=1)
    assert (abs(found - eigenvalues[nearest]) <= residuals).all()
    assert len(set(eigenvalues[nearest])) == len(found)
    half = len(found) // 2
    is_wanted = {
        "largest": eigenvalues > found[-1],
        "smallest": eigenvalues < found[-1],
        "magnitude": abs(eigenvalues) > abs(found[-1]),
        "both": (eigenvalues > found[half - 1]) | (eigenvalues < found[half]),
    }[which]
    margins = 2 * tol * abs(found) + 3 * residuals
    assert (abs(eigenvalues[is_wanted, None] - found) <= margins).any(axis=1).all()


def drawn_spectrum(seed):
    """Outliers of both signs over several decades, some repeated and some close, and a bulk."""
    rng = np.random.default_rng(seed)
    outliers = 10 ** rng.uniform(0, rng.uniform(0.5, 3), 8) * rng.choice([1, 1, -1], 8)
    twins = rng.choice(outliers, 3) * (1 + np.array([0, 1e-3, 3e-2]))
    return 10 ** rng.uniform(-6, 6) * np.r_[outliers, twins, rng.standard_t(6, N - 11) / 4]


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("which", "has_cheap"),
    [
        ("largest", False),
        ("both", True),
        *(
            pytest.param(*case, marks=pytest.mark.system)
            for case in [("largest", True), ("smallest", False), ("magnitude", True)]
        ),
    ],
)
def test_drawn_spectra(which, has_cheap):
    for seed in range(12):
        values, tol = drawn_spectrum(seed), [1e-2, 1e-4][seed % 2]
        A = rounded(matrix(values), fixed_error=4e-4) if has_cheap else matrix(values)
        options = {"which": which, "tol": tol, "key": jax.random.key(seed)}
        assert_the_distinct_ends(hvp.eigsh(A, 3, vectors=False, **options), values, which, tol)


@pytest.mark.optimized
def test_plain_lanczos_has_ghosts_where_this_has_none():
    values = np.r_[1e4, 1e2, 10, 5, 3, np.linspace(0, 1, 3000)]
    A = diagonal_operator(values)
    for seed in [*range(30), 221]:  # The ghosts drift apart, by chance more or less.
        found = hvp.eigsh(A, 5, vectors=False, key=jax.random.key(seed))
        assert_the_distinct_ends(found, values, "largest", 1e-4)
    plain = hvp.lanczos(A, int(found.products), keep_basis=False)
    ritz = np.linalg.eigvalsh(np.diag(plain.alpha) + np.diag(plain.beta, -1))
    assert (ritz > 9e3).sum() > 3


def test_a_trail_of_ghosts_counts_once_however_long_it_is():
    trail = 100 + 0.008 * np.array([0, 11, 3, 7, 1, 9, 5, 2, 10, 4, 8, 6])
    values = jnp.float32([*trail, 100.12, 100.2, 10])
    links = jnp.float32([1e-3, *[0] * 11, 0.02, 0, 0])  # One is closing in on the trail's end.
    kept = _distinct(values, links, jnp.full(15, 0.017), jnp.float32(0.01), 15)
    np.testing.assert_array_equal(values[kept], np.float32([100, 100.2, 10]))


def test_an_eigenvalue_that_the_start_barely_sees_is_found():
    values, key = spectrum(3, 2.9, 2, 1.5), jax.random.key(3)
    start = host(hvp.lanczos(matrix(values), 1, key=key).basis[:, 0])
    others = np.random.default_rng(0).standard_normal((N, N))
    hidden = others[0] - start * (start @ others[0])
    others[0] = hidden / np.linalg.norm(hidden) + 5e-4 * start
    axes = np.linalg.qr(others.T)[0]
    A = np.float32((axes * values) @ axes.T)
    hasty, sure = (
        hvp.eigsh(A, 1, tol=1e-2, vectors=False, key=key, verify=flag) for flag in (False, True)
    )
    assert (hasty.values[0], sure.values[0]) == pytest.approx((2.9, 3), abs=0.03)


def test_true_products_come_only_where_cheap_ones_fall_short():
    for leading, is_enough in [((9, 7, 5), True), ((900, 7, 5), False)]:
        found = hvp.eigsh(rounded(matrix(spectrum(*leading))), 3, vectors=False)
        assert_the_distinct_ends(found, spectrum(*leading), "largest", 1e-2)
        assert (true_products(found) == 2) == is_enough  # Two measure the rounding.


@pytest.mark.system
def test_a_trained_network_in_float16_and_under_jit():
    loss, params, x, y = small_network()
    gradient = jax.jit(jax.grad(loss))
    for _ in range(300):
        params = jax.tree.map(lambda w, g: w - g, params, gradient(params, x, y))
    H = hvp.Hessian(loss, params, x, y, precision="fast")
    found = jax.jit(lambda H: hvp.eigsh(H, 8, vectors=False))(H)
    expected = np.linalg.eigvalsh(dense_hessian(loss, params, x, y))
    assert_the_distinct_ends(found, expected, "largest", 1e-2)


def test_a_repeated_eigenvalue_comes_once():
    found = hvp.eigsh(matrix(spectrum(9, 9, 9, 7, 7, 5)), 3, vectors=False)
    np.testing.assert_allclose(found.values, [9, 7, 5], rtol=1e-5)
    with pytest.warns(hvp.ConvergenceWarning, match="only 2 distinct eigenvalues"):
        found = hvp.eigsh(matrix(spectrum(4, 4, rest=(1, 1))), 3, vectors=False)
    np.testing.assert_allclose(found.values, [4, 1, np.nan], rtol=1e-5)
    assert (found.ok, found.status) == (False, hvp.Status.STAGNATED)


def test_the_result_has_no_vectors_and_can_be_saved(tmp_path):
    values, calls = spectrum(9, 7, 5), []
    found = hvp.eigsh(on_host(matrix(values), calls), 3, vectors=False)
    assert found.products == len(calls)
    found.save(tmp_path / "top.npz")
    for result in (found, hvp.load(tmp_path / "top.npz")):
        assert_the_distinct_ends(result, values, "largest", 1e-4)
        assert result.vectors is None
        with pytest.raises(ValueError, match="has no eigenvectors"):
            result.vector(0)
        with pytest.raises(ValueError, match="has no eigenvectors"):
            hvp.eigsh(matrix(values), 3, init=result)


@pytest.mark.system
def test_a_checkpoint_goes_on_with_more_products_and_a_lower_tol(tmp_path):
    values = spectrum(900, 1.2, 1.1)
    options = {"vectors": False, "checkpoint": tmp_path}
    with pytest.warns(hvp.ConvergenceWarning, match="reached max_products"):
        assert hvp.eigsh(matrix(values), 3, tol=0.1, max_products=9, **options).products == 9
    for tol in (0.1, 1e-3, 1e-3):
        found = hvp.eigsh(matrix(values), 3, tol=tol, **options)
        assert_the_distinct_ends(found, values, "largest", tol)
    with pytest.raises(ValueError, match="another run"):
        hvp.eigsh(matrix(values), 3, checkpoint=tmp_path)


def test_a_run_that_is_cut_short_in_a_crowded_spectrum_stays_at_its_edge():
    values = np.r_[160, 157 * np.cos(np.pi * np.arange(31, 3030) / 3060) ** 3, np.zeros(5000)]
    with pytest.warns(hvp.ConvergenceWarning, match="reached max_products"):
        found = hvp.eigsh(diagonal_operator(values), 5, vectors=False, max_products=110)
    assert found.converged.tolist() == [True] + [False] * 4
    assert (abs(host(found.values) - values[:5]) <= 2.5 * host(found.residuals)).all()
    assert found.values.min() > 150


def test_nan_and_bad_calls():
    A = matrix(spectrum(9, 7, 5))
    with pytest.warns(hvp.ConvergenceWarning, match="met NaN"):
        found = hvp.eigsh(hvp.as_operator(A) * 3e38, 3, vectors=False)
    assert np.isnan(found.values).all()
    with pytest.raises(ValueError, match="Leave out init"):
        hvp.eigsh(A, 3, vectors=False, init=np.ones(N, np.float32))
    with pytest.raises(TypeError, match="vectors=False cannot be differentiated"):
        jax.grad(lambda s: hvp.eigsh(hvp.as_operator(A) * s, 3, vectors=False).values[0])(1.0)
