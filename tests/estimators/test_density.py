import warnings

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.stats import norm, wasserstein_distance

import hvp
from hvp import ConvergenceWarning, density
from tests.solvers.planted import N, dense_hessian, host, matrix, noisy, small_network, spectrum

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")


def distance(result, eigenvalues):
    """How far mass must move on average, as a share of the spectrum's range."""
    nodes, weights = host(result.nodes).ravel(), host(result.weights).ravel()
    return wasserstein_distance(nodes, eigenvalues, weights) / np.ptp(eigenvalues)


def test_real_network_against_dense_eigh():
    problem = small_network()
    eigenvalues = np.linalg.eigvalsh(dense_hessian(*problem))
    result = density(hvp.Hessian(*problem, precision="highest"), steps=40, probes=192)
    assert (result.ok, result.products) == (True, 40 * 192)
    assert result.nodes.shape == result.weights.shape == (192, 40)
    np.testing.assert_allclose(result.weights.sum(axis=1), 1, rtol=1e-6)
    assert len(np.unique(result.weights[:, 20])) > 180  # each block draws its own probes
    assert distance(result, eigenvalues) < 0.005
    ends = [result.nodes.min(), result.nodes.max()]
    np.testing.assert_allclose(ends, eigenvalues[[0, -1]], rtol=1e-4)

    grid, sigma = np.linspace(-1, 2, 600), np.ptp(eigenvalues) / 30
    exact = norm.pdf(grid[:, None], eigenvalues, sigma).mean(axis=1)
    assert np.trapezoid(np.abs(result.evaluate(grid, sigma) - exact), grid) < 0.05
    np.testing.assert_allclose(np.trapezoid(result.evaluate(grid), grid), 1, rtol=1e-3)


@pytest.mark.system
def test_spiked_wishart_against_dense_eigh():
    z = np.random.default_rng(0).standard_normal((2000, 2000))
    dense = np.diag(np.r_[5, 4, 3, np.zeros(1997)]) + z @ z.T / 2000
    eigenvalues = np.linalg.eigvalsh(dense)
    result = density(dense)
    assert distance(result, eigenvalues) < 0.003
    nodes, weights = host(result.nodes), host(result.weights)
    for spike in eigenvalues[-3:]:
        assert 0.2 < 2000 * weights[np.abs(nodes - spike) < 1e-3].sum() / len(nodes) < 3


@pytest.mark.parametrize("keep_basis", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        spectrum(50, -3),
        spectrum(rest=(2, 2)),
        np.zeros(N),
        np.array([1.0, -1] * 50),
        spectrum() * 1e-25,
    ],
    ids=["outliers", "twice the identity", "zero", "signs", "tiny"],
)
def test_rule_gives_the_moments_of_a_diagonal_matrix(values, keep_basis):
    result = density(np.diag(values), keep_basis=keep_basis)
    scale = np.abs(values).max() or 1
    nodes, weights, values = host(result.nodes) / scale, host(result.weights), values / scale
    assert nodes.min() >= values.min() - 1e-5
    assert nodes.max() <= values.max() + 1e-5
    for power in range(6):
        moments = np.sum(weights * nodes**power, axis=1)
        np.testing.assert_allclose(moments, np.mean(values**power), atol=2e-5)
    assert np.isfinite(result.evaluate([0.0, 2.0])).all()


def test_kept_basis_gives_an_outlier_one_node():
    dense = matrix(spectrum(50))
    assert ((density(dense, keep_basis=True).nodes > 2).sum(axis=1) == 1).all()
    assert ((density(dense).nodes > 2).sum(axis=1) > 1).all()


def test_noisy_products():
    values = spectrum(3, 2, -0.5)
    result = density(noisy(matrix(values)), key=jax.random.key(1))
    assert distance(result, values) < 0.015
    # Without a basis an outlier takes several nodes, which the noise scatters about it.
    nodes, weights = host(result.nodes), host(result.weights)
    centres = [np.average(nodes, weights=weights * (abs(nodes - end) < 0.1)) for end in (-0.5, 3)]
    np.testing.assert_allclose(centres, [-0.5, 3], atol=1e-3)
    nodes = density(noisy(matrix(values)), key=jax.random.key(1), keep_basis=True).nodes
    np.testing.assert_allclose([nodes.min(), nodes.max()], [-0.5, 3], atol=3e-3)


def test_non_finite_operator():
    with pytest.warns(ConvergenceWarning, match="NaN"):
        result = density(np.diag(spectrum(np.nan)))
    assert (result.ok, result.products) == (False, 8)
    assert np.isnan(result.nodes).all()
    assert np.isnan(result.evaluate([0.0, 2.0])).all()


def test_a_log_axis_shows_each_signs_share_where_it_lies():
    values = np.repeat([100, 1, 0, -0.1], [10, 50, 15, 25])
    ax = density(np.diag(values)).plot(Figure().subplots(), xscale="log")
    assert ax.get_xscale() == "log"
    assert [line.get_linestyle() for line in ax.lines] == ["-", "--"]
    for line, parts in zip(ax.lines, [{2: 0.1, 0: 0.5}, {-1: 0.25}], strict=True):
        decades = np.log10(line.get_xdata())
        expected = sum(share * norm.pdf(decades, centre, 0.1) for centre, share in parts.items())
        np.testing.assert_allclose(np.nan_to_num(line.get_ydata()), expected, atol=5e-3)


def test_eigenvalues_against_rank_follow_a_power_law():
    values = np.r_[100 / np.arange(1, 71), -1 / np.arange(1, 31)]
    result = density(np.diag(values), steps=N, keep_basis=True)
    ax = result.plot(Figure().subplots(), kind="rank", label="mine")
    assert [line.get_label() for line in ax.lines] == ["mine", "mine, negative"]
    assert len({line.get_color() for line in ax.lines}) == 1
    for line, largest, count in zip(ax.lines, (100, 1), (70, 30), strict=True):
        ranks, sizes = line.get_data()
        wanted = np.arange(1, count + 1)
        drawn = sizes[np.searchsorted(ranks, wanted - 0.5)]
        np.testing.assert_allclose(drawn, largest / wanted, rtol=1e-3)


@pytest.mark.parametrize("options", [{"kind": "rank"}, {"xscale": "log"}])
@pytest.mark.parametrize(("entry", "words"), [(0, "is zero"), (np.nan, "not finite")])
def test_log_axes_say_when_there_is_nothing_to_show(entry, words, options):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = density(np.diag(np.full(N, entry)))
    ax = result.plot(Figure().subplots(), **options)
    assert words in ax.texts[0].get_text()


def test_wrong_calls():
    with pytest.raises(ValueError, match="probes must be at least 1"):
        density(np.eye(N), probes=0)
    with pytest.raises(ValueError, match="at most n=100"):
        density(np.eye(N), steps=N + 1, keep_basis=True)
    with pytest.raises(ValueError, match="sigma must be positive"):
        density(np.eye(N)).evaluate([0.0], sigma=0)
    with pytest.raises(ValueError, match="kind must be"):
        density(np.eye(N)).plot(kind="ranks")
    with pytest.raises(ValueError, match="no smoothing"):
        density(np.eye(N)).plot(kind="rank", sigma=0.1)
