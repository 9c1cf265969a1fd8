"""The manual's recipes give what dense float64 algebra and retraining give."""

import jax
import numpy as np
import pytest
import scipy.linalg

from tests.oracles import dense_hessian, error, in_float64, standard_promotion
from tests.test_readme import ROOT, run_page

pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")]


def test_recipes(monkeypatch):
    with standard_promotion(), jax.default_matmul_precision("highest"):
        page = run_page(ROOT / "docs" / "recipes.md", monkeypatch)
        for check in (
            *(tangent_kernel, levenberg_marquardt, hypergradients, hessian_in_the_inputs),
            *(batch_sharpness, quantization, molecule),
        ):
            check(page)


def tangent_kernel(page):
    J, J_test = (
        in_float64(jax.jacrev, page.forward, page.params, x) for x in (page.x, page.x_test)
    )
    assert error(page.spectrum, np.linalg.eigvalsh(J @ J.T)[:-6:-1]) < 1e-4
    residual = np.asarray(page.y - page.forward(page.params, page.x))
    step = np.linalg.solve(J.T @ J + 0.1 * np.eye(J.shape[1]), J.T @ residual)
    assert error(page.predictions, page.forward(page.params, page.x_test) + J_test @ step) < 3e-3


def levenberg_marquardt(page):
    assert page.validation_loss(page.fitted) < 1e-3 * page.y_test.var()


def hypergradients(page):
    def retrained(name, change):
        decay = page.log_decay | {name: page.log_decay[name] + change}
        return page.validation_loss(page.train(page.best, decay))

    slopes = [(retrained(name, 0.05) - retrained(name, -0.05)) / 0.1 for name in page.log_decay]
    found = [page.hypergradient[name] for name in page.log_decay]
    assert error(np.array(found), np.array(slopes)) < 0.03


def hessian_in_the_inputs(page):
    dense = np.asarray(jax.vmap(jax.hessian(page.output_at), (0, None))(page.x, page.fitted))
    values, vectors = np.linalg.eigh(dense[0])
    assert page.bending.values[0] == pytest.approx(values[-1], rel=1e-3)
    assert abs(page.direction @ vectors[:, -1]) == pytest.approx(1, abs=1e-3)
    assert error(page.laplacians, np.trace(dense, axis1=1, axis2=2)) < 1e-3


def batch_sharpness(page):
    def curvature(*batch):
        g = in_float64(jax.grad, page.batch_loss, page.params, *batch)
        return g @ dense_hessian(page.batch_loss, page.params, *batch) @ g / (g @ g)

    assert error(page.directional, curvature(page.x, page.y)) < 1e-4
    each = list(map(curvature, np.split(page.x, 8), np.split(page.y, 8)))
    assert error(page.batch_sharpness, np.mean(each)) < 1e-4


def quantization(page):
    """Noise of a rounding's size raises the loss as predicted. Both signs cancel the gradient."""

    def rise(name):
        weights = page.fitted[name]
        noise = np.random.default_rng(0).uniform(-0.5, 0.5, (2000, *weights.shape))
        moved = weights + np.concatenate([noise, -noise]) * np.ptp(weights) / 255
        losses = jax.vmap(lambda w: page.batch_loss(page.fitted | {name: w}, page.x, page.y))(moved)
        return losses.mean() - page.batch_loss(page.fitted, page.x, page.y)

    rises = {name: float(rise(name)) for name in page.fitted}
    assert page.ranking == sorted(rises, key=rises.get, reverse=True)
    assert rises == pytest.approx({name: float(page.harm(name)) for name in rises}, rel=0.15)


def molecule(page):
    stiffness, masses = dense_hessian(page.potential, page.atoms), np.repeat(page.masses, 3)
    squares, motions = scipy.linalg.eigh(stiffness, np.diag(masses))
    assert error(page.frequencies, np.sqrt(squares[:-4:-1])) < 1e-4
    assert abs(page.motion.ravel() * masses @ motions[:, -1]) == pytest.approx(1, abs=1e-3)
