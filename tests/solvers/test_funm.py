"""`funm` against dense float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp import Status
from models import trained_cnn
from tests.estimators.test_logdet import with_spectrum
from tests.oracles import dense_hessian, error, flat, normal, small_network, squared_loss
from tests.solvers.test_trained_networks import dense_gauss_newton

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")

A, B = with_spectrum(np.geomspace(1e-3, 1, 300)), normal(1, 300)
FUNCTIONS = {
    "inverse square root": (jax.lax.rsqrt, lambda x: x**-0.5),
    "exponential": (lambda x: jnp.exp(-20 * x), lambda x: np.exp(-20 * x)),
    "logarithm": (jnp.log, np.log),
}


def exact(matrix, f, b, damping=0.0):
    values, axes = np.linalg.eigh(np.asarray(matrix, float))
    return (axes * f(values + damping)) @ axes.T @ b


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_error_is_within_its_estimate_and_tol(name):
    f, reference = FUNCTIONS[name]
    for tol in (1e-2, 1e-4):
        found = hvp.funm(A, f, B, tol=tol)
        assert found.ok
        assert error(found.x, exact(A, reference, B)) <= found.error <= tol


@pytest.mark.system
@pytest.mark.slow
def test_a_trained_network_at_dampings_over_five_decades():
    _, params, images, _ = trained_cnn.problem(batch=60, channels=(2, 3), hidden=8, goal=1e-2)
    model = trained_cnn.CNN((2, 3), 8)
    problem = (
        lambda p, x: model.apply({"params": p}, x),
        lambda out, x: jax.nn.logsumexp(out, -1).mean(),
        params,
        images,
    )
    G, dense = hvp.GaussNewton(*problem, precision="fast"), dense_gauss_newton(*problem)
    top, b = np.linalg.norm(dense, 2), normal(0, len(dense))
    for f, reference in FUNCTIONS.values():
        for share, tol in ((1, 1e-4), (1e-2, 1e-4), (1e-5, 2e-2)):
            found = hvp.funm(G / top, f, b, damping=share, tol=tol)
            assert error(found.x, exact(dense / top, reference, b, share)) <= found.error <= tol


@pytest.mark.system
def test_many_more_steps_than_basis_vectors_in_float64(float64):
    values, b = np.geomspace(1e-4, 1, 2000), normal(0, 2000).astype(float)
    found = hvp.funm(hvp.as_operator(lambda v: values * v, like=b), jax.lax.rsqrt, b, tol=1e-2)
    assert found.products > 400
    assert error(found.x, b / values**0.5) <= found.error <= 1e-2


def test_a_tree_with_a_diagonal_damping_under_jit():
    problem, prior = small_network(), {"b1": 1.0, "w1": 2.0, "w2": 3.0}
    H = hvp.Hessian(squared_loss, *problem)
    found = jax.jit(lambda H: hvp.funm(H, jnp.exp, problem[0], damping=prior))(H)
    dense = dense_hessian(squared_loss, *problem) + np.diag(np.repeat([1, 2, 3], [4, 12, 8]))
    assert found.x["w1"].shape == (3, 4)
    assert error(flat(found.x), exact(dense, np.exp, flat(problem[0]))) < 1e-4


def test_each_column_of_a_block_has_its_own_outcome():
    block = np.stack([B, 0 * B, np.nan * B], 1)
    with pytest.warns(hvp.ConvergenceWarning, match="NaN"):
        found = hvp.funm(A, jnp.sqrt, block)
    assert found.status.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.NON_FINITE]
    assert error(found.x[:, 0], exact(A, np.sqrt, B)) < 1e-4
    assert (found.x[:, 1] == 0).all()
    assert np.isnan(found.x[:, 2]).all()


def test_many_samples_of_a_posterior_with_few_stiff_directions():
    """Lanczos meets the prior's eigenvalue again and again, which eigh alone cannot tell apart."""
    stiff = with_spectrum(np.concatenate([np.geomspace(1e-3, 5e4, 24), np.zeros(276)]))
    block = normal(2, 300, 24)
    found = hvp.funm(stiff, jax.lax.rsqrt, block, damping=1.0, tol=6e-3, max_products=120)
    expected = exact(stiff, lambda x: x**-0.5, block, 1.0)
    assert found.ok
    assert all(error(found.x[:, i], expected[:, i]) <= found.error[i] for i in range(24))


def test_a_column_that_ended_early_can_be_taken_further(tmp_path):
    easy = np.linalg.eigh(np.asarray(A, float))[1][:, -1] + 1e-3 * B
    block = np.stack([B, easy], 1).astype(np.float32)
    hvp.funm(A, jax.lax.rsqrt, block, tol=1e-3, checkpoint=tmp_path)
    found = hvp.funm(A, jax.lax.rsqrt, block, tol=1e-4, checkpoint=tmp_path)
    expected = exact(A, lambda x: x**-0.5, block)
    assert all(error(found.x[:, i], expected[:, i]) < 1e-4 for i in range(2))


def test_the_root_of_a_singular_matrix_is_within_its_error():
    values = np.concatenate([np.zeros(250), np.geomspace(1e-3, 10, 50)])
    block = normal(2, 300, 24)
    found = hvp.funm(with_spectrum(values), jnp.sqrt, block, tol=5e-3)
    expected = with_spectrum(values**0.5) @ block
    assert all(error(found.x[:, i], expected[:, i]) <= found.error[i] for i in range(24))


def test_what_cannot_be_reached_is_said():
    with pytest.warns(hvp.ConvergenceWarning, match="raise damping"):
        assert np.isnan(hvp.funm(A, jnp.log, B, damping=-0.01).x).all()
    with pytest.warns(hvp.ConvergenceWarning, match="magnifies"):
        assert hvp.funm(A, jnp.log, B, tol=1e-9).status == Status.STAGNATED


def test_float64_is_not_advised_to_those_who_have_it(float64):
    with pytest.warns(hvp.ConvergenceWarning, match="raise tol or damping.$"):
        hvp.funm(jnp.diag(jnp.logspace(-2, 12, 5)), jax.lax.rsqrt, jnp.ones(5))


def test_a_narrow_feature_between_the_ritz_values_counts():
    values, b = np.linspace(1, 2, 200, dtype=np.float32), normal(0, 200)

    def run(centre, width, outside, **options):
        band = np.float32([centre, width, outside])  # As data, so that all share one program.

        def f(t):
            return jnp.where(abs(t - band[0]) < band[1], 1 - band[2], band[2])

        return hvp.funm(np.diag(values), f, b, **options), np.asarray(f(values)) * b

    for outside in (0, 1):
        found, expected = run(1.24, 0.02, outside, tol=1e-2)
        assert found.ok
        assert error(found.x, expected) <= found.error
    for centre in values[[0, 60, -1]]:
        with pytest.warns(hvp.ConvergenceWarning, match="max_products"):
            found, expected = run(centre, 2e-5, 1, max_products=14)
        assert not found.ok
        assert error(found.x, expected) <= found.error
    found, expected = run(3, 0.02, 1)
    assert found.ok
    assert found.products == 14


def test_a_run_resumes_and_its_result_is_saved(tmp_path):
    with pytest.warns(hvp.ConvergenceWarning, match="max_products"):
        cut = hvp.funm(A, jnp.log, B, max_products=30, checkpoint=tmp_path / "run")
    assert error(cut.x, exact(A, np.log, B)) <= cut.error
    hvp.funm(A, jnp.log, B, checkpoint=tmp_path / "run").save(tmp_path / "result.npz")
    assert error(hvp.load(tmp_path / "result.npz").x, exact(A, np.log, B)) < 1e-4


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"f": "sqrt"}, TypeError, "f must be a function"),
        ({"f": np.sqrt}, TypeError, "jax.numpy"),
        ({"f": lambda x: jnp.stack([x, x])}, ValueError, "f must give one number"),
        ({"b": B[:3]}, ValueError, r"b has shape \(3,\)"),
        ({"max_products": 10_000}, ValueError, "at most 8,192"),
    ],
)
def test_wrong_calls(changes, kind, message):
    with pytest.raises(kind, match=message):
        hvp.funm(**{"A": A, "f": jnp.sqrt, "b": B} | changes)
