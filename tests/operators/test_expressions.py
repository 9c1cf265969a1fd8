"""The algebra of operators: expressions of any depth, and their factors and shifts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._solvers.core import identity
from tests.oracles import error, normal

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
