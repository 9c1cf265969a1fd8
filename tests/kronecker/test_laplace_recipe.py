"""The manual's Laplace approximation gives what dense float64 algebra gives."""

import jax
import numpy as np
import pytest
import scipy.special

from tests.kronecker.networks import dense_gauss_newton
from tests.oracles import error, in_float64, standard_promotion
from tests.test_readme import ROOT, run_page

pytestmark = [pytest.mark.system, pytest.mark.slow]


def test_laplace(monkeypatch):
    with standard_promotion(), jax.default_matmul_precision("highest"):
        page = run_page(ROOT / "docs" / "kfac.md", monkeypatch)
        logits = np.float64(page.forward(page.best, 3 * page.x[:10], None))
        J = in_float64(jax.jacrev, page.forward, page.best, 3 * page.x[:10], None)
    K, flat = np.float64(page.K.to_dense()), np.float64(page.flat)
    G = dense_gauss_newton(page.forward, page.criterion, page.best, page.x, page.labels)
    assert np.trace(K) == pytest.approx(np.trace(G), rel=1e-4)

    def log_evidence(prior):
        occam = np.linalg.slogdet(page.count * K / prior + np.eye(len(K)))[1]
        return -(prior * flat @ flat + occam) / 2

    assert page.prior == pytest.approx(max(np.logspace(-2, 2, 17), key=log_evidence))
    covariance = np.linalg.inv(page.count * K + float(page.prior) * np.eye(len(K)))
    assert error(page.variances, np.diag(covariance)) < 1e-4
    noise = np.random.default_rng(0).standard_normal((20_000, len(K)))
    changes = noise @ np.linalg.cholesky(covariance).T
    expected = scipy.special.softmax(logits + np.einsum("ncp,sp->snc", J, changes), -1).mean(0)
    # A probability's standard error is at most 0.016 over the recipe's 1,000 samples.
    np.testing.assert_allclose(page.probabilities, expected, atol=0.05)
    assert abs(expected - scipy.special.softmax(logits, -1)).max() > 0.15
