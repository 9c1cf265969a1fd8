"""Operators and linear maps that users write, and the algebra of maps."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from tests.oracles import dense_hessian, error, flat, normal, small_network, squared_loss

PARAMS, X, Y = small_network()
ENTRIES = np.float32([9, 5, *np.linspace(1, 2, 78)])
B = normal(0, 80)
WIDE = normal(1, 5, 24)


class Diagonal(hvp.Operator):
    d: jax.Array

    @property
    def shape(self):
        return (len(self.d),) * 2

    def matvec(self, v):
        return self.d * v


class Dense(hvp.LinearMap):
    matrix: jax.Array

    @property
    def shape(self):
        return self.matrix.shape

    def matvec(self, v):
        return self.matrix @ v


def mean_of_density(A):
    spread = hvp.density(A, steps=10, probes=2)
    return jnp.sum(spread.nodes * spread.weights) / 2


SOLVES = {
    "eigsh": (lambda A: hvp.eigsh(A, 2).values, ENTRIES[:2]),
    "cg": (lambda A: hvp.cg(A, B).x, B / ENTRIES),
    "minres": (lambda A: hvp.minres(A, B, preconditioner=A).x, B / ENTRIES),
    "nystrom": (lambda A: hvp.cg(A, B, preconditioner=hvp.nystrom(A, 4)).x, B / ENTRIES),
    "lanczos": (lambda A: hvp.lanczos(A, 3, v0=B).alpha[0], B**2 @ ENTRIES / (B @ B)),
    "density": (mean_of_density, ENTRIES.mean()),
    "trace": (lambda A: hvp.trace(A, max_products=19, rtol=0.1).value, ENTRIES.sum()),
    "diagonal": (lambda A: hvp.diagonal(A, max_products=3).value, ENTRIES),
}


@pytest.mark.parametrize("name", SOLVES)
@pytest.mark.parametrize("how", ["checked for NaN", pytest.param("jit", marks=pytest.mark.system)])
def test_every_solver_takes_a_subclass(name, how):
    solve, expected = SOLVES[name]
    with jax.debug_nans(True):
        found = (jax.jit(solve) if how == "jit" else solve)(Diagonal(jnp.asarray(ENTRIES)))
    assert error(found, expected) < (0.1 if name == "trace" else 1e-3)


def test_a_subclass_is_a_pytree_with_the_algebra(compilations):
    D = Diagonal(d=jnp.arange(24.0))
    assert [leaf.shape for leaf in jax.tree.leaves(D)] == [(24,)]
    assert repr(D) == "Diagonal(n=24, dtype=float32, eps=1e-06)"
    A = (2 * D - hvp.Hessian(squared_loss, PARAMS, X, Y, precision="highest")).shift(1.0)
    expected = np.diag(2 * np.arange(24) + 1) - dense_hessian(squared_loss, PARAMS, X, Y)
    assert error(flat(A @ PARAMS), expected @ flat(PARAMS)) < 1e-5
    slope = jax.grad(lambda D: (D @ B[:24]).sum())(D)
    np.testing.assert_allclose(slope.d, B[:24])
    stacked = Diagonal(jnp.stack([D.d, -D.d]))
    np.testing.assert_allclose(jax.vmap(lambda A: A @ B[:24])(stacked)[1], -D.d * B[:24])
    other = Diagonal(D.d + 1)
    D @ B[:24]
    compilations.clear()
    other @ B[:24]
    assert compilations == []


def test_other_ways_to_write_one():
    @dataclasses.dataclass(frozen=True)
    class Decorated(hvp.Operator):
        shape: tuple[int, int]
        factor: float = 3.0

        def matvec(self, v):
            return self.factor * v

    class Assigned(hvp.Operator):
        def __init__(self, n):
            self.shape, self.parts = (n, n), {"a": jnp.ones(n), "b": 2 * jnp.ones(n)}

        def matvec(self, v):
            return (self.parts["a"] + self.parts["b"]) * v

    class Listed(hvp.Operator):
        shape: tuple[int, int]
        eps: float
        name: ClassVar[str] = "no field"

        def matvec(self, v):
            return 3 * v

    class Inherited(Diagonal):
        power: int = 1

        def matvec(self, v):
            return self.d**self.power * v

    class OnHost(hvp.Operator):
        shape, traceable = (2, 2), False

        def matvec(self, v):
            return 3 * np.asarray(v)

    root = jnp.full(2, 3**0.5)
    for A in (Decorated((2, 2)), Assigned(2), Listed((2, 2), 1e-4), Inherited(root, 2), OnHost()):
        np.testing.assert_allclose(A.to_dense(), 3 * np.eye(2), rtol=1e-6)
    assert Listed((2, 2), 1e-4).eps == 1e-4


SCALE = 2.0


def test_a_global_that_matvec_reads_is_never_stale(monkeypatch):
    class Scaled(hvp.Operator):
        shape = (2, 2)

        def matvec(self, v):
            return SCALE * v

    assert (Scaled().shift(1.0) @ np.ones(2))[0] == 3
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert (Scaled().shift(1.0) @ np.ones(2))[0] == 6


def test_a_subclass_inherits_from_the_operators_that_it_holds():
    class Twice(hvp.Operator):
        inner: hvp.Operator
        shape = (24, 24)

        def matvec(self, v):
            return self.inner @ (self.inner @ v)

    A = Twice(hvp.Hessian(squared_loss, PARAMS, X, Y, precision="fast"))
    assert A.eps == 2e-3
    square = np.linalg.matrix_power(dense_hessian(squared_loss, PARAMS, X, Y), 2)
    solved = hvp.cg(A, B[:24], damping=0.1, tol=1e-5)
    assert error((square + 0.1 * np.eye(24)) @ np.asarray(solved.x), B[:24]) < 2e-5


def test_maps_of_any_shape():
    M, H = Dense(jnp.asarray(WIDE)), hvp.Hessian(squared_loss, PARAMS, X, Y, precision="highest")
    dense = dense_hessian(squared_loss, PARAMS, X, Y)
    chain = M @ H - 2 * M
    expected = WIDE @ dense - 2 * WIDE
    assert isinstance(chain, hvp.LinearMap)
    assert not isinstance(chain, hvp.Operator)
    assert (chain.shape, chain.T.shape) == ((5, 24), (24, 5))
    assert error(chain.to_dense(), expected) < 1e-5
    assert error(chain @ PARAMS, expected @ flat(PARAMS)) < 1e-5
    assert error(chain.T @ B[:5], B[:5] @ expected) < 1e-5
    assert error(WIDE[:2, :5] @ chain, WIDE[:2, :5] @ expected) < 1e-5
    assert error(chain.to_scipy().rmatvec(B[:5]), B[:5] @ expected) < 1e-5
    assert error(flat((H @ H) @ PARAMS), dense @ dense @ flat(PARAMS)) < 1e-5
    gram = jax.jit(lambda M: hvp.as_operator(M @ M.T).to_dense())(M)
    assert error(gram, WIDE @ WIDE.T) < 1e-5
    assert error(hvp.as_operator(M.T @ M) @ B[:24], WIDE.T @ WIDE @ B[:24]) < 1e-5


class Shapeless(hvp.Operator):
    def matvec(self, v):
        return v


class Short(Diagonal):
    def matvec(self, v):
        return v[1:]


class Oblong(Shapeless):
    shape = (2, 3)


TRIANGLE = np.triu(normal(2, 40, 40), 1) + np.eye(40, dtype=np.float32)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: Shapeless() @ B, TypeError, "Shapeless must define shape"),
        (lambda: Short(ENTRIES) @ B, ValueError, r"Short.matvec must return.*\(80,\)"),
        (lambda: Oblong() @ B[:3], ValueError, "Derive it from LinearMap"),
        (lambda: hvp.Operator(), TypeError, "matvec"),
        (lambda: hvp.eigsh(Dense(TRIANGLE), 1), TypeError, "as_operator"),
        (lambda: hvp.cg(Diagonal(B) @ Diagonal(B), B), TypeError, "as_operator"),
        (lambda: hvp.as_operator(Dense(WIDE)), ValueError, "square"),
        (lambda: Dense(WIDE) @ Dense(WIDE), ValueError, "Cannot multiply"),
        (lambda: np.ones((80, 3)) @ Diagonal(B), ValueError, "write A @ V"),
        (lambda: jnp.ones((80, 3)) @ Diagonal(B), ValueError, "write A @ V"),
        (lambda: hvp.as_operator(Dense(TRIANGLE)), ValueError, "must be symmetric"),
        (lambda: hvp.as_operator(lambda v: TRIANGLE @ v, 40), ValueError, "must be symmetric"),
        (lambda: hvp.as_operator(jnp.cumsum, 100_000), ValueError, "must be symmetric"),
        (lambda: hvp.as_operator(np.cumsum, 9, traceable=False), ValueError, "must be symmetric"),
    ],
)
def test_what_is_wrong_is_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize(
    "function",
    [
        lambda v: jnp.asarray(TRIANGLE + TRIANGLE.T, jnp.bfloat16) @ v.astype(jnp.bfloat16),
        lambda v: 0 * v,
        lambda v: 1e-30 * v,
        lambda v: np.nan * v,
    ],
)
def test_noise_zero_and_nan_pass_for_symmetric(function):
    assert hvp.as_operator(function, 40).shape == (40, 40)


@pytest.mark.usefixtures("float64")
def test_the_wider_dtype_wins():
    narrow, wide = Diagonal(ENTRIES), hvp.as_operator(np.eye(80) * 1e-9)
    for A in (narrow + wide, wide + narrow, narrow @ wide):
        assert A.dtype == (A @ B).dtype == np.float64
    assert ((narrow + wide) @ np.ones(80))[0] == 9 + 1e-9


def test_an_operator_over_batches_has_its_own_class():
    def losses(params, batch):
        return jnp.sum((batch @ params) ** 2, axis=1)

    def mean(outputs, batch):
        return outputs.mean()

    w, batches = jnp.ones((3, 1)), [np.asarray(X)]
    for kind, functions in (
        (hvp.Hessian, [lambda *both: losses(*both).mean()]),
        (hvp.GaussNewton, [losses, mean]),
        (hvp.EmpiricalFisher, [losses]),
    ):
        assert type(kind.from_batches(*functions, w, batches)) is kind


def test_blocks_of_an_operation_without_a_rule_for_vmap(configure):
    configure(off=frozenset({"experts"}))
    x, sizes = normal(0, 6, 2), np.int32([4, 2])
    H = hvp.Hessian(lambda w: jnp.sum(jax.lax.ragged_dot(x, w, sizes) ** 2) / 2, np.ones((2, 2, 1)))
    expected = np.zeros((4, 4))
    expected[:2, :2], expected[2:, 2:] = x[:4].T @ x[:4], x[4:].T @ x[4:]
    assert error(H.to_dense(), expected) < 2e-3
