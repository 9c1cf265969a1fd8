import warnings

import jax
import numpy as np
import pytest

import hvp
from hvp import ConvergenceWarning, diagonal, trace
from hvp._estimators import data_error
from tests.data_sets import Counted
from tests.scaling.runs import quadratic
from tests.solvers.planted import TF32_EPS, N, host, matrix, noisy, over_tree, spectrum, vector

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")

DECAYING = 100 / np.arange(1, N + 1) ** 2
KEYS = [np.array([0, seed], np.uint32) for seed in range(400)]


@pytest.fixture
def may_run_out():
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        yield


def with_trace(values, total):
    return values + (total - values.sum()) / N


def over_keys(estimate, *arguments, count=None, **options):
    results = [jax.device_get(estimate(*arguments, key=key, **options)) for key in KEYS[:count]]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def assert_calibrated(values, stderrs, truth):
    """Three standard deviations around 95%, for 400 runs."""
    assert 0.917 <= np.mean(np.abs(values - truth) <= 2 * stderrs) <= 0.985


@pytest.mark.parametrize(
    ("values", "rtol", "atol"),
    [
        (with_trace(spectrum(rest=(-1, 1)), -20), 0.03, 0.0),
        (with_trace(spectrum(rest=(-1, 1)), 0), 0.01, 0.5),
        (with_trace(spectrum(30, -25, 10, rest=(-1, 1)), 0), 0.01, 1.0),
        (DECAYING, 2e-4, 0.0),
    ],
    ids=["minus twenty", "zero", "zero with outliers", "decaying"],
)
def test_stops_on_an_error_bar_that_covers_the_truth(values, rtol, atol):
    runs = over_keys(trace, matrix(values), rtol=rtol, atol=atol)
    assert runs.converged.all()
    assert (runs.stderr <= np.maximum(atol, rtol * np.abs(runs.value)) * (1 + 1e-6)).all()
    assert runs.products.max() < 500
    assert_calibrated(runs.value, runs.stderr, values.sum())


@pytest.mark.usefixtures("may_run_out")
@pytest.mark.parametrize("budget", [8, 100])
def test_fixed_budget_is_kept_and_covers_the_truth(budget):
    values = spectrum(3, 2, rest=(-1, 1))
    runs = over_keys(trace, matrix(values), rtol=0, max_products=budget)
    assert (runs.products == budget).all()
    assert_calibrated(runs.value, runs.stderr, values.sum())


@pytest.mark.usefixtures("may_run_out")
def test_deflation_beats_plain_sampling():
    dense = host(matrix(DECAYING))
    hutchinson = np.sqrt(2 * (np.sum(dense**2) - np.sum(np.diag(dense) ** 2)) / 100)
    runs = over_keys(trace, dense, count=50, rtol=0, max_products=100)
    assert np.sqrt(np.mean((runs.value - DECAYING.sum()) ** 2)) < hutchinson / 100


def test_trace_of_zero_without_atol_ends_and_says_why():
    with pytest.warns(ConvergenceWarning, match="may be zero.*set atol"):
        result = trace(matrix(spectrum(rest=(-1, 1))))
    assert (result.ok, result.converged) == (False, False)
    assert result.products <= 1000


@pytest.mark.parametrize("leading", [(0,), (3, 2), (3, -3), (3e-25, 1e-25), (3e25, 1e25)])
def test_low_rank_is_exact_at_any_scale(leading):
    result = trace(matrix(spectrum(*leading, rest=(0, 0))))
    assert result.ok
    assert result.products <= 100
    assert abs(result.value - sum(leading)) <= 2 * result.stderr <= 3e-6 * np.abs(leading).sum()


def test_small_operator_is_read_exactly():
    dense = matrix(np.array([3.0, -5, 1]))
    result = trace(dense)
    assert (result.ok, result.products, result.data_stderr, result.parts) == (True, 3, None, None)
    np.testing.assert_allclose(result.value, -1, rtol=1e-6)
    np.testing.assert_array_equal(diagonal(dense).value, np.diag(dense))


def test_parts_add_up_and_cover_each_leaf():
    dense = matrix(with_trace(spectrum(30, -25, 10, rest=(-1, 1)), 50))
    runs = over_keys(trace, over_tree(dense), by="leaf", rtol=0.02)
    assert list(runs.parts) == ["layer/bias", "layer/kernel"]
    np.testing.assert_allclose(sum(value for value, _ in runs.parts.values()), runs.value, 1e-5)
    assert_calibrated(*runs.parts["layer/bias"], np.diag(dense)[:10].sum())
    assert_calibrated(*runs.parts["layer/kernel"], np.diag(dense)[10:].sum())
    whole = trace(dense, rtol=0.02, key=KEYS[0])
    np.testing.assert_allclose(
        [whole.value, whole.products], [runs.value[0], runs.products[0]], 1e-5
    )


def test_diagonal_covers_each_entry_and_beats_plain_sampling():
    dense = host(matrix(DECAYING))
    runs = over_keys(diagonal, dense, count=40)
    assert runs.ok.all()
    assert (runs.products == 256).all()
    assert_calibrated(runs.value, runs.stderr, np.diag(dense))
    plain = np.sqrt((np.sum(dense**2) - np.sum(np.diag(dense) ** 2)) / 256 / N)
    assert np.sqrt(np.mean((runs.value - np.diag(dense)) ** 2)) < plain / 100


def test_noisy_products():
    A = noisy(matrix(spectrum(3, 2, rest=(0, 0.05))))
    truth = spectrum(3, 2, rest=(0, 0.05)).sum()
    runs = over_keys(trace, A)
    assert_calibrated(runs.value, runs.stderr, truth)
    with pytest.warns(ConvergenceWarning, match='raise rtol.*precision="highest"'):
        result = trace(A, rtol=1e-6)
    np.testing.assert_allclose(result.stderr, TF32_EPS * truth, rtol=0.05)


@pytest.mark.parametrize("estimate", [trace, diagonal])
def test_non_finite_operator(estimate):
    with pytest.warns(ConvergenceWarning, match="NaN"):
        result = estimate(np.diag(spectrum(np.nan)))
    assert (result.ok, result.products) == (False, 16)
    assert np.isnan(result.value).all()
    assert np.isnan(result.stderr).all()


@pytest.mark.usefixtures("may_run_out")
def test_error_from_sampling_the_data():
    # The probes' noise, left in, would nearly double the variance between these batches.
    traces = 50 + 3 * host(vector(6))
    matrices = [matrix(with_trace(spectrum(rest=(-1.5, 1.5)), t), i) for i, t in enumerate(traces)]
    expected = np.std(traces, ddof=1) / np.sqrt(6)

    def over(batches, **options):
        return hvp.Hessian.from_batches(quadratic, np.zeros(N, np.float32), batches, **options)

    def data_stderr(H, key):
        return trace(H, max_products=132, key=key).data_stderr

    runs = over_keys(trace, over(matrices), count=200, rtol=0, max_products=132)
    assert (runs.products == 132).all()
    np.testing.assert_allclose(np.sqrt(np.mean(runs.data_stderr**2)), expected, rtol=0.12)
    largest, key = runs.data_stderr.max(), KEYS[np.argmax(runs.data_stderr)]
    np.testing.assert_allclose(data_stderr(over(matrices, reduction="sum"), key), 6 * largest, 1e-4)
    np.testing.assert_allclose(data_stderr(over(Counted(matrices)), key), largest, rtol=1e-4)
    assert np.isnan(data_stderr(over(matrices[:1]), key))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "layer"}, "by must be None or 'leaf'"),
        ({"rtol": -1}, "rtol must be finite and at least 0"),
        ({"max_products": 1}, "max_products must be at least 2"),
    ],
)
def test_wrong_calls(options, message):
    with pytest.raises(ValueError, match=message):
        trace(np.eye(N), **options)


def test_the_error_from_the_data_with_a_shuffling_loader_and_little_memory():
    scales = np.random.default_rng(0).lognormal(size=(6, 1)).astype(np.float32)
    rng = np.random.default_rng(1)

    class Shuffled:
        def __iter__(self):
            return iter(rng.permutation(scales))

    def loss(w, scale):
        return scale[0] * (w @ w) / 2

    H = hvp.Hessian.from_batches(loss, np.ones(2000, np.float32), Shuffled(), memory_limit="270kB")
    assert data_error.probes_for(H, 1000, None, {})[0] > 2
    expected = 2000 * scales.std(ddof=1) / np.sqrt(6)
    np.testing.assert_allclose(hvp.trace(H).data_stderr, expected, rtol=1e-4)


def uneven_parts():
    """One leaf has nearly all of the trace, one has little, and one has none."""
    sizes = {"large": 100, "small": 100, "zero": 20}
    factor = np.random.default_rng(0).standard_normal((220, 300)) / 17
    factor *= np.repeat([1, 0.02, 0], list(sizes.values()))[:, None]
    dense, like = np.float32(factor @ factor.T), {k: np.zeros(n, "f4") for k, n in sizes.items()}
    return hvp.as_operator(dense, like=like), np.diag(dense)[100:200].sum()


def test_part_rtol_holds_each_part_to_an_honest_error():
    A, truth = uneven_parts()

    def small_part(key, **options):
        found = hvp.trace(A, by="leaf", key=key, **options)
        return found.ok, *found.parts["small"]

    assert small_part(None)[2] > 0.2 * truth
    keys = jax.random.split(jax.random.key(0), 200)
    options = {"part_rtol": 0.15, "atol": 2e-3}
    ok, values, stderrs = np.array(jax.vmap(lambda key: small_part(key, **options))(keys))
    assert ok.all()
    assert (stderrs <= 0.15 * values).all()
    assert 0.9 < np.mean(abs(values - truth) < 2 * stderrs) < 0.99


def test_a_part_that_falls_short_is_named():
    A, _ = uneven_parts()
    with pytest.warns(hvp.ConvergenceWarning, match="'small' is .* short of part_rtol"):
        assert not hvp.trace(A, by="leaf", part_rtol=0.01).ok
    with pytest.raises(ValueError, match="part_rtol needs by"):
        hvp.trace(A, part_rtol=0.1)
