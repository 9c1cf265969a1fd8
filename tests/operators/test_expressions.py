"""The algebra of operators: expressions of any depth, and their factors and shifts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._operators import interface
from hvp._solvers.core import identity
from tests.oracles import dense_hessian, error, flat, normal, small_network, squared_loss

V, ROTATION = normal(0, 4), np.linalg.qr(normal(1, 4, 4))[0]
DENSE = (ROTATION * np.float32([[0.5, 0.8, 0.9, 1]])) @ ROTATION.T
LOOPS = {
    "sum on the left": lambda A, B, shift: B + A,
    "difference": lambda A, B, shift: A - (-0.5 * B),
    "moving average": lambda A, B, shift: 0.9 * A + 0.1 * B,
    "shifts": lambda A, B, shift: shift(shift(-A / 1.5, 0.5), np.abs(V)),
    "Horner's scheme": lambda A, B, shift: A @ B + B,
    "powers": lambda A, B, shift: B @ A,
}


class Matrix(hvp.LinearMap):
    entries: jax.Array

    @property
    def shape(self):
        return self.entries.shape

    def matvec(self, v):
        return self.entries @ v


class Loader:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_builds_an_expression_of_any_depth(name):
    A = B = hvp.as_operator(DENSE)
    expected = DENSE.astype(float)
    for _ in range(400):
        A = LOOPS[name](A, B, hvp.Operator.shift)
        expected = LOOPS[name](expected, DENSE, lambda A, s: A + np.eye(4) * s)
    with jax.disable_jit():  # which is quicker than compiling, and the next test does that
        assert error(A.T @ V, expected.T @ V) < 1e-4


def test_a_long_sum_in_a_solver_under_jit():
    A = sum([hvp.as_operator(DENSE)] * 400)
    found = jax.jit(lambda A: hvp.cg(A, V))(A)
    assert found.ok
    assert error(found.x, np.linalg.solve(400 * DENSE, V)) < 1e-3


def test_an_expression_of_rectangular_maps_and_its_transpose():
    a, b, c = normal(2, 2, 4), normal(3, 4, 3), normal(4, 2, 3)
    M = Matrix(a) @ hvp.as_operator(DENSE).shift(2.0) @ Matrix(b) - Matrix(c) / 2
    expected = a @ (DENSE + 2 * np.eye(4)) @ b - c / 2
    assert error(M.to_dense(), expected) < 1e-6
    assert error(M.T.to_dense(), expected.T) < 1e-6


def test_checkpoints_get_the_scalars_in_the_order_of_evaluation():
    A = hvp.as_operator(DENSE)
    found = identity.scalars_of((2 * A - (3 * A).shift(4.0).block("*") / 8).shift(5.0))
    assert found == [2, 3, 4, 0.125, -1, 5]


@pytest.mark.parametrize("form", [float, np.float64, jnp.float32])
def test_a_factor_or_shift_that_leaves_no_matrix_is_refused(form):
    A = hvp.as_operator(DENSE)
    for zero in (form(0), form(1e-40)):
        with pytest.raises(ValueError, match="divisor must not be zero"):
            A / zero
        with pytest.raises(ValueError, match="divisor must not be zero"):
            jax.jit(lambda A, zero=zero: A / zero)(A)
    for bad in (form(np.nan), form(-np.inf), 1e39):
        for operation in (A.__mul__, A.__rmul__, A.__truediv__, A.shift, (A @ A).__mul__):
            with pytest.raises(ValueError, match="must be finite in float32"):
                operation(bad)
    assert not (form(0) * A @ V).any()


def test_scaled_is_the_matrix_between_two_diagonals():
    params, x, y = small_network()
    H, dense = hvp.Hessian(squared_loss, params, x, y), dense_hessian(squared_loss, params, x, y)
    by_leaf = {"b1": 2.0, "w1": np.float32([1, -2, 0, 3]), "w2": normal(5, 4, 2)}
    spread = flat({k: np.broadcast_to(d, params[k].shape) for k, d in by_leaf.items()})
    for given, d in [(by_leaf, spread), (spread, spread), (-3.0, np.full(24, 3.0))]:
        A, expected = H.scaled(given), d[:, None] * dense * d
        assert error(A.to_dense(), expected) < 1e-5
        assert error(flat(jax.jit(lambda A: A @ params)(A)), expected @ flat(params)) < 1e-5
    top = hvp.eigsh(H.scaled(by_leaf), 2)
    assert error(top.values, np.linalg.eigvalsh(spread[:, None] * dense * spread)[:-3:-1]) < 1e-4
    assert top.vector(0).keys() == params.keys()
    with pytest.raises(ValueError, match="The scale d must be finite"):
        H.scaled(by_leaf | {"b1": np.inf})


def test_scaled_keeps_true_products_and_semidefiniteness(gpu_rewrites):
    params, x, y = small_network()
    H = hvp.Hessian(squared_loss, params, x, y, precision="fast")
    assert interface.exact(H.scaled(normal(6, 24))).eps == interface.exact(H).eps < H.eps
    F = hvp.EmpiricalFisher(lambda w, x: x @ w, jnp.zeros(3), x)
    assert interface.traits_of(F.scaled(np.float32([1, -1, 2]))).is_semidefinite()


@pytest.mark.parametrize("kind", [list, Loader])
def test_scaled_keeps_the_batches(kind):
    curvatures, d = normal(7, 10, 4), np.float32([1, 5, 0, -2])
    H = hvp.Hessian.from_batches(
        lambda w, c: jnp.sum(c[0] * w**2) / 2, jnp.ones(4), kind(curvatures[:, None])
    )
    found, of_batches = hvp.trace(3 * H.scaled(d)), 3 * curvatures @ d**2
    assert error(found.value, of_batches.mean()) < 1e-5
    assert error(found.data_stderr, of_batches.std(ddof=1) / np.sqrt(10)) < 1e-3
