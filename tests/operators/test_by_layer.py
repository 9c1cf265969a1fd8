"""Blocks, diagonal shifts and traces by group, against the dense Hessian in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from tests.oracles import dense_hessian, error, normal, small_network, squared_loss, weights
from tests.solvers.test_stepping import holding_a_product

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")

PROBLEM = small_network()
B1, W1, W2 = np.r_[:4], np.r_[4:16], np.r_[16:24]
PRIOR = {"b1": 3.0, "w1": np.float32([4, 5, 6, 7]), "w2": 8}
FLAT_PRIOR = np.r_[[3] * 4, [4, 5, 6, 7] * 3, [8] * 8].astype(np.float32)


@pytest.fixture(scope="module")
def H():
    return hvp.Hessian(squared_loss, *PROBLEM, precision="highest")


@pytest.fixture(scope="module")
def dense():
    return dense_hessian(squared_loss, *PROBLEM)


@pytest.mark.parametrize(
    ("wrt", "rows"),
    [
        ("w1", W1),
        (["b1", "w2"], np.r_[B1, W2]),
        ({"b1": np.arange(4) % 2 == 0, "w1": False, "w2": True}, np.r_[0, 2, W2]),
    ],
)
def test_a_block_has_those_rows_and_columns(H, dense, wrt, rows):
    assert error(H.block(wrt).to_dense(), dense[np.ix_(rows, rows)]) < 1e-5


def test_blocks_of_blocks_of_sums_and_of_batches(H, dense):
    expected = dense[np.ix_(W2, W2)]
    assert error((2 * H + H).block("w*").block("w2").to_dense(), 3 * expected) < 1e-5
    batches = hvp.Hessian.from_batches(lambda p, b: squared_loss(p, *b), PROBLEM[0], [PROBLEM[1:]])
    top = hvp.eigsh(batches.block("w2"), 1)
    assert top.values[0] == pytest.approx(np.linalg.eigvalsh(expected)[-1], rel=1e-3)
    assert top.vector(0)["w2"].shape == (4, 2)
    v = normal(0, 8)
    assert error(jax.jit(lambda H: H.block("w2") @ v)(H), expected @ v) < 1e-5


def test_many_vectors_of_a_block_are_not_widened_at_once(H, dense, monkeypatch):
    monkeypatch.setattr(type(H.block("w2")), "_MOST_WHOLE_BYTES", 3 * 24 * 4)
    V = normal(0, 8, 50)
    assert "50,24]" not in str(jax.make_jaxpr(H.block("w2").matmat)(V))
    assert error(H.block("w2").matmat(V), dense[np.ix_(W2, W2)] @ V) < 1e-5


@pytest.mark.system
def test_ten_layers_compile_the_product_once(compilations):
    def loss(params, x):
        for w in params.values():
            x = jnp.tanh(x @ w)
        return jnp.mean(x**2)

    params = weights(0, **{f"layer{i}": (5 + i, 6 + i) for i in range(10)})
    x = normal(1, 9, 5)
    H, dense = hvp.Hessian(loss, params, x), dense_hessian(loss, params, x)
    ends = np.cumsum([0, *(w.size for w in params.values())])
    compilations.clear()
    for name, start, end in zip(params, ends, ends[1:], strict=False):
        expected = np.linalg.eigvalsh(dense[start:end, start:end])[-1]
        assert hvp.eigsh(H.block(name), 1).values[0] == pytest.approx(expected, rel=1e-3)
    assert len(holding_a_product(compilations)) == 1


@pytest.mark.parametrize("shift", [PRIOR, FLAT_PRIOR], ids=["tree", "flat"])
def test_a_diagonal_shift_and_damping(H, dense, shift):
    expected, b = dense + np.diag(FLAT_PRIOR), normal(0, 24)
    assert error(H.shift(shift).to_dense(), expected) < 1e-6
    for solve in (hvp.cg, hvp.minres):
        assert error(solve(H, b, damping=shift).x, np.linalg.solve(expected, b)) < 1e-4
    assert hvp.logdet(H, damping=shift).value == pytest.approx(np.linalg.slogdet(expected)[1], 1e-4)


def test_a_number_stands_for_all_leaves_below_it():
    params = {"a": {"w": jnp.ones(2), "b": jnp.ones(1)}, "c": jnp.ones(2)}
    A = hvp.Hessian(lambda p: sum(x.sum() for x in jax.tree.leaves(p)), params)
    assert np.diag(A.shift({"a": 2.0, "c": 3}).to_dense()).tolist() == [2, 2, 2, 3, 3]


@pytest.mark.system
def test_derivatives_in_a_prior_by_layer(H, dense):
    prior, b = {"b1": 3.0, "w1": 4.0, "w2": 5.0}, normal(0, 24)
    inverse = np.linalg.inv(dense + np.diag(np.repeat([3, 4, 5], [4, 12, 8])))
    of_logdet = jax.jit(jax.grad(lambda d: hvp.logdet(H, damping=d).value))(prior)
    of_solve = jax.grad(lambda d: hvp.cg(H, b, damping=d).x @ b)(prior)
    for name, rows in zip(prior, (B1, W1, W2), strict=True):
        assert of_logdet[name] == pytest.approx(np.diag(inverse)[rows].sum(), rel=2e-3)
        assert of_solve[name] == pytest.approx(-np.sum((inverse @ b)[rows] ** 2), rel=1e-3)


def test_a_checkpoint_knows_its_diagonal(H, tmp_path):
    hvp.cg(H, FLAT_PRIOR, damping=PRIOR, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="another run"):
        hvp.cg(H, FLAT_PRIOR, damping=PRIOR | {"w2": 9}, checkpoint=tmp_path)


def test_traces_of_groups(H, dense):
    found = hvp.trace(H, by={"first": "*1", "weights": ["w1", "w2"]})
    assert list(found.parts) == ["first", "weights"]
    for (value, _), rows in zip(found.parts.values(), (np.r_[B1, W1], np.r_[W1, W2]), strict=True):
        assert value == pytest.approx(np.diag(dense)[rows].sum(), rel=1e-4)


@pytest.mark.system
def test_the_standard_error_of_a_group_counts_how_its_leaves_covary():
    """Here the errors of two leaves are always equal, so they add up rather than in quadrature."""
    coupling, params = normal(0, 150, 150), {name: jnp.zeros(150) for name in "ab"}
    H = hvp.Hessian(lambda p: p["a"] @ coupling @ p["b"] + 9 * jnp.sum(p["a"] ** 2), params)
    runs = [
        hvp.trace(H, rtol=0.1, by={"both": "*", "b": "b"}, key=jax.random.key(seed))
        for seed in range(40)
    ]
    for name, truth in (("both", 2700), ("b", 0)):
        misses = [(run.parts[name][0] - truth) / run.parts[name][1] for run in runs]
        assert 0.6 < np.sqrt(np.mean(np.square(misses))) < 1.4


def test_the_diagonal_of_gauss_newton_is_not_negative():
    x = normal(0, 80, 200) * np.geomspace(1, 1e-3, 200, dtype=np.float32)

    def estimate(sign):
        G = hvp.GaussNewton(lambda w: x @ w, lambda out: sign * jnp.sum(out**2) / 2, jnp.ones(200))
        # Under jit it is probed, and only probes can give a negative estimate.
        return np.asarray(jax.jit(lambda G: hvp.diagonal(G, max_products=32).value)(G))

    assert estimate(1).min() == 0
    assert estimate(-1).sum() == pytest.approx(-np.sum(x**2), rel=0.2)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda H: H.block("w3"), ValueError, "wrt='w3' matches no leaf.*'b1'"),
        (lambda H: H.shift({"b1": 1, "w1": 1}), ValueError, "no number or array for .*'w2'"),
        (lambda H: H.shift(PRIOR | {"w3": 1}), ValueError, "'w3', which params has not"),
        (lambda H: H.shift(PRIOR | {"w2": np.ones(3)}), ValueError, "does not broadcast"),
        (lambda H: H.shift(PRIOR | {"w2": np.nan}), ValueError, "must be finite"),
        (lambda H: H.shift(np.ones(3)), ValueError, r"shape \(3,\)"),
        (lambda H: hvp.trace(H, by={"x": "w3"}), ValueError, r"by\['x'\]='w3' matches no leaf"),
        (lambda H: hvp.trace(H, by={"x": 3}), TypeError, "names to globs"),
        (lambda H: hvp.trace(H, by={}), ValueError, "by must be"),
    ],
)
def test_wrong_calls(H, call, kind, message):
    with pytest.raises(kind, match=message):
        call(H)


def test_a_glob_takes_a_subtree_only_if_it_matches_no_leaf():
    params = {"in": {"w": jnp.ones(2), "out": jnp.ones(3)}, "out": {"w": jnp.ones(4)}}

    def loss(p):
        return sum(jnp.sum(x**3) for x in jax.tree.leaves(p))

    H = hvp.Hessian(loss, params)
    assert H.block("in").shape == hvp.Hessian(loss, params, wrt="in").shape == (5, 5)
    assert H.block("out").shape == (3, 3)
