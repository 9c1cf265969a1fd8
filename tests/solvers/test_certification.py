"""Cheap products change the speed of a solve, and never what it certifies."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._operators.traits import Traits
from tests.solvers.planted import (
    N,
    assert_orthonormal,
    host,
    matrix,
    relative_residual,
    rotation,
    spectrum,
    true_residuals,
    vector,
)

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")

CALLS = []  # for each product, whether it was a true one
MEASURING, MEASURING_TRULY = 4, 2  # the products that measure the rounding


class Rounded(hvp.Operator):
    """A matrix whose products round it and the vector, as TF32 does, and add a fixed error."""

    dense: np.ndarray
    fixed_error: np.ndarray
    is_exact: bool = False
    is_long: bool = False
    shape = (N, N)

    @property
    def eps(self):
        return 1e-6 if self.is_exact else 1e-3

    def matvec(self, v):
        jax.debug.callback(lambda _: CALLS.append(self.is_exact), v[0])
        if self.is_exact:
            return self.dense @ v
        rounded, v = (jax.lax.reduce_precision(x, 8, 10) for x in (self.dense, v))
        return (rounded + self.fixed_error) @ v

    def _exact(self):
        return Rounded(self.dense, self.fixed_error, True, self.is_long)

    def _for_compiling(self):
        return self  # or each change in CALLS would compile it again

    def _traits(self):
        return Traits(error_bound=lambda: self.eps, is_own_program=self.is_long)


def rounded(dense, fixed_error=0.0, is_long=False):
    error = matrix(np.linspace(-1, 1, N), seed=9) * np.float32(
        fixed_error * np.linalg.norm(dense, 2)
    )
    CALLS.clear()
    return Rounded(dense, error, is_long=is_long)


def true_products(result):
    jax.block_until_ready(result)
    jax.effects_barrier()
    return sum(CALLS)


def assert_certified(dense, result, expected, tol):
    norm, true = np.linalg.norm(dense, 2), true_residuals(dense, result)
    bound = np.maximum(tol * np.abs(expected), 1e-6 * norm)
    assert result.ok
    assert (true <= 1.01 * host(result.residuals) + 1e-6 * norm).all()
    assert (host(result.residuals) <= 1.1 * bound).all()
    assert (np.abs(host(result.values) - expected) <= 2 * bound).all()
    assert_orthonormal(result.vectors)


@pytest.mark.parametrize(
    ("top", "is_long", "count"),
    [((9, 7, 5), True, 1), ((90, 70, 5), True, 2), ((9, 7, 5), False, 3)],
)
def test_pairs_that_are_not_in_doubt_share_a_long_true_product(top, is_long, count):
    dense = matrix(spectrum(*top))
    result = hvp.eigsh(rounded(dense, is_long=is_long), 3)
    assert_certified(dense, result, top, 1e-2)
    assert true_products(result) == count + MEASURING_TRULY
    uncounted = len(CALLS) - MEASURING - int(result.products)
    assert 0 <= uncounted <= is_long  # The host queues a long one ahead.


@pytest.mark.parametrize("how", ["long", "short", "jit"])
def test_rounding_far_beyond_eps_is_found_out(how):
    dense = matrix(spectrum(9, 7, 5))
    A, wrap = rounded(dense, 0.2, is_long=how == "long"), jax.jit if how == "jit" else lambda f: f
    assert_certified(dense, wrap(lambda A: hvp.eigsh(A, 3))(A), [9, 7, 5], 1e-2)
    found = wrap(lambda A: hvp.eigsh(A, 3, vectors=False))(A)
    assert found.ok
    assert (np.abs(host(found.values) - [9, 7, 5]) <= host(found.residuals)).all()


def test_estimators_measure_the_rounding():
    dense = matrix(np.r_[9, 7, 5, np.full(N - 3, 0.1)])
    A = Rounded(dense, 0.3 * np.eye(N, dtype=np.float32))
    found = hvp.trace(A)
    assert found.ok
    assert abs(found.value - np.trace(dense)) < 4 * found.stderr
    found = hvp.diagonal(A)
    assert np.linalg.norm(found.value - np.diag(dense)) < 2 * np.linalg.norm(found.stderr) + 1e-2
    assert hvp.density(A, steps=4, probes=1).nodes.max() == pytest.approx(9, rel=1e-4)


def without_its_top():
    """As when the rounding of a large mean erases a feature."""
    dense = matrix(np.r_[9, 7, 5, np.full(N - 3, 0.1)])
    top = np.linalg.eigh(dense)[1][:, -1]
    return dense, Rounded(dense, -9 * np.outer(top, top))


def test_an_eigenvalue_that_rounding_erases_is_found():
    dense, A = without_its_top()
    found = hvp.trace(A)
    assert abs(found.value - np.trace(dense)) < 4 * found.stderr
    assert hvp.density(A, steps=4, probes=1).nodes.max() == pytest.approx(9, rel=1e-4)
    for vectors in (False, True):
        assert hvp.eigsh(A, 1, vectors=vectors).values[0] == pytest.approx(9, rel=1e-4)


@pytest.mark.parametrize(("erased", "which"), [(7, "largest"), (-3, "smallest")])
def test_a_far_larger_eigenvalue_does_not_hide_an_erased_one(erased, which):
    values = np.r_[90, 7, 5, np.linspace(-0.3, 0.3, N - 5), -2, -3]
    dense = matrix(values)
    direction = np.linalg.eigh(dense)[1][:, (values < erased).sum()]
    found = hvp.eigsh(Rounded(dense, -erased * np.outer(direction, direction)), 2, which=which)
    assert np.abs(host(found.values) - erased).min() < 1e-2


@pytest.mark.parametrize("budget", [14, 18, 22])
def test_a_run_that_is_cut_short_checks_its_converged_pairs(budget):
    dense = matrix(spectrum(9, 7, 5))
    with pytest.warns(hvp.ConvergenceWarning, match="reached max_products"):
        found = hvp.eigsh(rounded(dense, 0.2, is_long=True), 3, max_products=budget)
    values, vectors = host(found.values), host(found.vectors)
    residuals = np.linalg.norm(dense @ vectors - vectors * values[None], axis=0)
    assert (residuals <= 1e-2 * values)[np.asarray(found.converged)].all()
    assert found.products <= budget


@pytest.mark.parametrize("tol", [1e-3, 1e-4, 1e-5])
@pytest.mark.parametrize("top", [(9, 7, 5), (9, 9, 9), (9, 8.999, 2), (900, 30, 2)])
def test_a_tight_tolerance_is_reached(top, tol):
    dense = matrix(spectrum(*top))
    result = hvp.eigsh(rounded(dense, 5e-4), 3, tol=tol)
    assert_certified(dense, result, top, tol)
    assert len(CALLS) == result.products + MEASURING
    if top == (9, 7, 5):
        assert true_products(result) <= 9 + MEASURING_TRULY


@pytest.mark.parametrize("low", [1e-2, 1e-4])
def test_a_low_end_within_the_noise(low):
    values = np.r_[1, 0.5, 0.2, low * np.linspace(-0.5, 3, N - 6), -low * np.array([0.8, 0.9, 1])]
    dense = matrix(values)
    result = hvp.eigsh(rounded(dense, 5e-4), 3, which="both")
    assert_certified(dense, result, values[[0, 1, 2, -3, -2, -1]], 3e-3)
    assert result.resolved.all()


def test_terms_that_cancel_are_always_audited():
    dense = matrix(spectrum(9, 7, 5))
    large = matrix(np.linspace(100, 200, N), seed=3)
    A = rounded(large + dense, 5e-4) - hvp.as_operator(large)
    result = hvp.eigsh(A, 2)
    assert result.ok
    assert (true_residuals(dense, result) <= 1e-2 * np.array([9, 7])).all()


@pytest.mark.system
@pytest.mark.parametrize("which", ["largest", "smallest", "magnitude", "both"])
def test_random_spectra_under_jit(which):
    solve = jax.jit(lambda A, tol, key: hvp.eigsh(A, 2, which=which, tol=tol, key=key))
    for seed in range(40):
        rng = np.random.default_rng(seed)
        values = np.sort(rng.choice([-1, 1], N, p=[0.2, 0.8]) * 10 ** rng.uniform(-5, 0, N) ** 1)
        values[:20] *= 10.0 ** -rng.integers(4)
        values, tol = np.sort(values), 10.0 ** -rng.integers(2, 6)
        dense = matrix(values, seed)
        expected = {
            "largest": values[:-3:-1],
            "smallest": values[:2],
            "magnitude": values[np.argsort(-np.abs(values))[:2]],
            "both": values[[-1, -2, 1, 0]],
        }[which]
        result = solve(rounded(dense, 3e-4 * (seed % 2)), np.float32(tol), jax.random.key(seed))
        assert_certified(dense, result, expected, tol)


@pytest.mark.parametrize("budget", [3, 5, 12, 20, 26])
def test_a_budget_is_kept_and_the_residuals_stay_true(budget):
    dense = matrix(spectrum(9, 7, 5))
    with pytest.warns(hvp.ConvergenceWarning, match="max_products"):
        result = hvp.eigsh(rounded(dense, 5e-4), 3, tol=1e-5, max_products=budget)
    assert result.products <= budget
    assert (true_residuals(dense, result) <= 1.01 * host(result.residuals) + 1e-5).all()


@pytest.mark.parametrize("solver", [hvp.cg, hvp.minres])
@pytest.mark.parametrize(("condition", "fixed_error"), [(1e2, 5e-4), (1e4, 0), (1e4, 5e-4)])
def test_linear_solvers_reach_the_true_residual(solver, condition, fixed_error):
    dense = matrix(np.r_[1, 0.5, 0.1, np.linspace(1, 30, N - 3) / condition])
    b = dense @ vector() + 1e-3 * vector(seed=2)
    result = solver(rounded(dense, fixed_error), b)
    assert result.ok
    assert relative_residual(dense, result.x, b) <= 1e-4
    np.testing.assert_allclose(result.residual, relative_residual(dense, result.x, b), atol=3e-6)
    if condition == 1e2:
        assert true_products(result) <= 4


def test_a_block_shares_its_true_products_under_jit():
    dense, block = matrix(spectrum(20, 10, rest=(0.1, 1))), vector(N, 3)
    block[:, 0] = rotation()[:, 0]  # which converges at once, and must wait
    result = jax.jit(lambda A, b: hvp.cg(A, b, tol=3e-5))(rounded(dense, 5e-4), block)
    assert result.ok
    assert (relative_residual(dense, result.x, block) <= 3e-5).all()
    assert true_products(result) <= 3 * 5


def test_negative_curvature_is_reported_only_if_it_is_true():
    dense = matrix(np.r_[1, 0.5, np.linspace(1e-4, 1e-2, N - 2)])
    b = dense @ vector()
    assert hvp.cg(rounded(dense, 1e-3), b).ok
    with pytest.warns(hvp.ConvergenceWarning, match="negative curvature"):
        result = hvp.cg(rounded(dense, 1e-3), b, damping=-2e-3)
    assert host(result.direction) @ dense @ host(result.direction) <= 2e-3


def test_a_trace_finer_than_the_noise():
    dense = matrix(np.r_[9, 7, 5, np.zeros(N - 3)])
    rough = hvp.trace(rounded(dense), rtol=1e-2)
    assert true_products(rough) == 2  # which measure the rounding
    fine = hvp.trace(rounded(dense), rtol=1e-5)
    assert fine.ok
    assert fine.stderr <= 21e-5
    np.testing.assert_allclose(fine.value, 21, rtol=1e-5)


def test_values_that_float32_cannot_tell_from_zero(tmp_path):
    result = hvp.eigsh(matrix(np.r_[1e6, np.linspace(0.3, 1e3, N - 1)]), 1, which="both")
    assert result.ok
    assert result.resolved.tolist() == [True, False]
    assert "resolved=[True, False]" in repr(result)
    assert "<th>resolved</th>" in result._repr_html_()
    result.save(tmp_path / "ends.npz")
    assert hvp.load(tmp_path / "ends.npz").resolved.tolist() == [True, False]
    assert jax.jit(lambda r: r.resolved)(result).tolist() == [True, False]


def test_values_are_printed_to_their_residuals():
    result = hvp.eigsh(np.diag(np.float32([3, 2, 1])), 3)
    values, residuals = jnp.array([1234.567, 0.50004, -3.21e-5]), jnp.array([0.3, 2e-3, 1e-3])
    shown = repr(dataclasses.replace(result, values=values, residuals=residuals))
    assert "values=[1234.6, 0.500, -3e-05]" in shown
