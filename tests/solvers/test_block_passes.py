"""`eigsh` over many batches: what it reads, and that its certificates are those of all the data."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._operators import interface
from hvp._solvers.block_passes.solver import BlockPasses
from hvp._solvers.core import arguments
from tests import data_sets
from tests.data_sets import Counted
from tests.oracles import normal
from tests.scaling import networks

N, BATCHES, SIZE = 100, 32, 100
UNSAMPLED = 2  # the number of a batch


def assert_certified(result, dense, tol, which="largest"):
    spectrum, k = np.linalg.eigvalsh(dense), len(result.values)
    truth = {
        "largest": spectrum[::-1][:k],
        "smallest": spectrum[:k],
        "magnitude": spectrum[np.argsort(-np.abs(spectrum))][:k],
        "both": np.r_[spectrum[::-1][: k // 2], spectrum[: k // 2][::-1]],
    }[which]
    values, vectors = np.asarray(result.values, float), np.asarray(result.vectors, float)
    rounding = 1e-6 * np.abs(spectrum).max()
    assert result.ok
    assert result.converged.all()
    assert np.all(
        np.linalg.norm(dense @ vectors - vectors * values, axis=0) <= result.residuals + rounding
    )
    assert np.all(result.residuals <= np.maximum(tol * np.abs(values), 1.01 * rounding))
    np.testing.assert_allclose(values, truth, rtol=tol, atol=rounding)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(k), atol=1e-5)


@functools.cache
def network(kind):
    labels = data_sets.trained()[1][1].argmax(axis=1)
    order = np.argsort(labels, kind="stable") if kind == "sorted" else slice(None)
    loader = Counted(data_sets.batches(order), shuffles=kind == "shuffled")
    H = hvp.Hessian.from_batches(data_sets.loss, data_sets.trained()[0], loader)
    return H, loader, loader.passes


@pytest.mark.parametrize(
    ("k", "tol", "verify", "most"),
    [(1, 1e-2, False, 4), (10, 1e-2, False, 6), (10, 1e-4, True, 20)],
)
@pytest.mark.parametrize("kind", ["plain", "sorted", "shuffled"])
@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def test_a_trained_network_is_read_a_few_times(kind, k, tol, verify, most):
    H, loader, building = network(kind)
    before = loader.passes
    result = hvp.eigsh(H, k, tol=tol, verify=verify)
    assert loader.passes - before + (building if kind == "plain" or k > 1 else 0) <= most
    assert_certified(result, data_sets.dense(), tol)


def loss(w, batch):
    rows, signs = batch
    return (signs * (rows @ w) ** 2).mean() / 2


class Problem:
    """The Hessian is the mean of ±x·xᵀ over the rows x."""

    def __init__(self, rows, signs=1, sizes=(SIZE,) * BATCHES, is_list=False, **options):
        rows, signs = np.float32(rows), np.float32(np.broadcast_to(signs, len(rows)))
        stops = np.cumsum(sizes)[:-1]
        batches = list(zip(np.split(rows, stops), np.split(signs, stops), strict=True))
        self.loader, self.weights = Counted(batches), np.divide(sizes, sum(sizes))
        self.terms = np.stack([np.float64(x.T) * s @ x / len(x) for x, s in batches])
        self.dense = np.tensordot(self.weights, self.terms, 1)
        given = batches if is_list else self.loader
        self.H = hvp.Hessian.from_batches(loss, np.zeros(N, np.float32), given, **options)

    def data_stderr(self, result):
        vectors = np.asarray(result.vectors, float)
        values = np.sum(vectors * (self.terms @ vectors), axis=1)
        variances = self.weights @ (values - self.weights @ values) ** 2
        return np.sqrt(variances / (len(values) - 1))


def gaussian(power=1.0):
    rows = np.random.default_rng(0).normal(size=(BATCHES * SIZE, N))
    return rows * np.arange(1, N + 1) ** (-power / 2)


@functools.cache
def plain():
    return Problem(gaussian())


@functools.cache
def indefinite(precision="highest"):
    rows = gaussian()
    rows[::2] = rows[::2, ::-1]
    return Problem(rows, np.resize([-0.8, 1], len(rows)), precision=precision)


def with_outlier(value):
    """Its eigenvector is one that no other batch touches."""
    rows = gaussian()
    rows[:, -1] = rows[UNSAMPLED * SIZE] = 0
    rows[UNSAMPLED * SIZE, -1] = np.sqrt(len(rows) * value)
    return Problem(rows)


@pytest.mark.parametrize("value", [0.37, 30])
def test_an_outlier_in_one_batch_is_found(value):
    problem = with_outlier(value)
    for seed in range(3):
        result = hvp.eigsh(problem.H, 3, tol=1e-2, key=jax.random.key(seed))
        assert_certified(result, problem.dense, 1e-2)
        assert np.abs(result.values / value - 1).min() < 1e-2
    np.testing.assert_allclose(result.data_stderr, problem.data_stderr(result), rtol=1e-3)


def test_an_outlier_at_the_other_end_is_found():
    A, dense = -(problem := with_outlier(2.0)).H, -problem.dense
    A, dense = A.shift(0.4), dense + 0.4 * np.eye(N)
    assert_certified(hvp.eigsh(A, 1, which="magnitude"), dense, 1e-4, "magnitude")


@pytest.mark.parametrize(
    "leading", [[5, 5, 5, 3, 3, 3], [5, 4.999, 4.998, 4.99, 4.9, 4.89], [2, 2, 2] + [0] * (N - 3)]
)
def test_repeated_and_clustered_values_all_come(leading):
    spectrum = np.r_[leading, 1 / np.arange(1, N + 1)][:N]
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(N, N)))[0]
    problem = Problem(np.tile(np.sqrt(N * spectrum)[:, None] * axes, (BATCHES, 1)))
    assert_certified(hvp.eigsh(problem.H, 5), problem.dense, 1e-4)


@pytest.mark.parametrize("precision", ["highest", "fast"])
@pytest.mark.parametrize("which", ["largest", "smallest", "magnitude", "both"])
def test_every_end_is_certified_in_float32(which, precision):
    problem = indefinite(precision)
    before = problem.loader.passes
    result = hvp.eigsh(problem.H, 2, which=which, tol=2e-5)
    assert problem.loader.passes - before <= 20
    assert_certified(result, problem.dense, 2e-5, which)
    np.testing.assert_allclose(result.data_stderr, problem.data_stderr(result), rtol=1e-2)


def test_true_products_are_spent_only_where_the_cheap_ones_leave_doubt(monkeypatch):
    problem, audited, audit = indefinite("fast"), [], BlockPasses._audit
    monkeypatch.setattr(BlockPasses, "_audit", lambda *x: (audited.append(x[1]), audit(*x)))
    assert_certified(hvp.eigsh(problem.H, 2), problem.dense, 1e-2)
    assert not audited
    # Nothing bounds the error of a sum, whose parts may cancel.
    result = hvp.eigsh(problem.H.shift(1.0), 2)
    assert_certified(result, problem.dense + np.eye(N), 1e-2)
    np.testing.assert_allclose(result.data_stderr, problem.data_stderr(result), rtol=1e-2)
    assert [len(pairs) for pairs in audited] == [2]


def test_unequal_batches_and_an_expression():
    problem, scales = Problem(gaussian(), sizes=[50, 150] * 16), np.linspace(1, 2, N)
    A = 2 * problem.H.scaled(scales.astype(np.float32)) + hvp.as_operator(np.eye(N, dtype="f") / 8)
    problem.terms = 2 * scales[:, None] * problem.terms * scales + np.eye(N) / 8
    result = hvp.eigsh(A, 3)
    assert_certified(result, np.tensordot(problem.weights, problem.terms, 1), 1e-4)
    np.testing.assert_allclose(result.data_stderr, problem.data_stderr(result), rtol=1e-3)


def test_a_sum_over_batches():
    problem = Problem(gaussian(), reduction="sum")
    result = hvp.eigsh(problem.H, 2)
    assert_certified(result, BATCHES * problem.dense, 1e-4)
    np.testing.assert_allclose(result.data_stderr, BATCHES * problem.data_stderr(result), rtol=1e-3)


def test_warm_starts():
    problem = plain()
    first = hvp.eigsh(problem.H, 3)
    before = problem.loader.passes
    again = hvp.eigsh(problem.H, 3, tol=2e-2, init=first, verify=False)
    assert problem.loader.passes - before == 1
    assert_certified(again, problem.dense, 2e-2)
    wrong = np.float32(np.linalg.eigh(problem.dense)[1][:, -5:-2])
    for init in (wrong, wrong[:, 0], np.ones((N, 3), "f"), np.full((N, 3), np.nan, "f")):
        assert_certified(hvp.eigsh(problem.H, 3, tol=1e-2, init=init), problem.dense, 1e-2)


@pytest.mark.parametrize(("power", "which"), [(0, "largest"), (0, "smallest")])
def test_a_useless_sample_costs_little(power, which):
    problem = Problem(gaussian(power))
    result = hvp.eigsh(problem.H, 2, which=which, tol=1e-2)
    lanczos = hvp.eigsh(problem.H, 2, which=which, tol=1e-2, basis_size=32)
    assert_certified(result, problem.dense, 1e-2, which)
    assert int(result.products) <= 1.5 * int(lanczos.products)


@pytest.mark.parametrize("precision", ["highest", "fast"])
@pytest.mark.parametrize("budget", [3, 22, 26])
def test_max_products_holds_and_residuals_stay_true(budget, precision):
    problem = indefinite(precision)
    with pytest.warns(hvp.ConvergenceWarning, match="max_products"):
        result = hvp.eigsh(problem.H, 3, tol=1e-5, max_products=budget)
    assert not result.ok
    assert result.products <= budget
    vectors = np.asarray(result.vectors, float)
    residuals = np.linalg.norm(
        problem.dense @ vectors - vectors * np.asarray(result.values), axis=0
    )
    assert np.all(residuals <= result.residuals + problem.H.eps)


def test_products_count_the_sample_by_its_share(monkeypatch):
    H, multiplied = plain().H, []
    source = type(interface.traits_of(H).batches)
    terms = source.terms

    def counted(*arguments):
        for term in terms(*arguments):
            yield term._replace(multiply=lambda *x, f=term.multiply: multiplied.append(1) or f(*x))

    monkeypatch.setattr(source, "terms", counted)
    assert int(hvp.eigsh(H, 3).products) == np.ceil(len(multiplied) / BATCHES)


@pytest.mark.parametrize("precision", ["highest", "fast"])
def test_it_holds_no_more_vectors_than_are_spare(precision, monkeypatch):
    def held():
        return sum(x.shape == (N,) for x in jax.live_arrays())

    problem, counts, original = indefinite(precision), [], BlockPasses._pass
    monkeypatch.setattr(arguments, "spare_vectors", lambda A: 32)
    monkeypatch.setattr(BlockPasses, "_pass", lambda *x: (original(*x), counts.append(held()))[0])
    gc.collect()
    before = held()
    assert_certified(hvp.eigsh(problem.H, 3, tol=2e-5), problem.dense, 2e-5)
    assert 16 < max(counts) - before <= 30


def test_lanczos_serves_where_memory_is_short(monkeypatch):
    monkeypatch.setattr(arguments, "spare_vectors", lambda A: 20)
    cut_after(0, monkeypatch)
    assert_certified(hvp.eigsh(plain().H, 3), plain().dense, 1e-4)


def test_a_list_goes_in_blocks_if_its_products_are_long(configure, monkeypatch):
    cut_after(0, monkeypatch)
    assert hvp.eigsh(Problem(gaussian(), is_list=True).H, 1).ok
    configure(long_product_bytes=0)
    problem = Problem(gaussian(), is_list=True)
    with pytest.raises(Cut):
        hvp.eigsh(problem.H, 3)
    monkeypatch.undo()
    result = hvp.eigsh(problem.H, 3)
    assert_certified(result, problem.dense, 1e-4)
    np.testing.assert_allclose(result.data_stderr, problem.data_stderr(result), rtol=1e-3)


def test_nan_in_the_data_is_reported():
    rows = gaussian()
    rows[UNSAMPLED * SIZE] = 1e30
    with pytest.warns(hvp.ConvergenceWarning, match="NaN"):
        result = hvp.eigsh(Problem(rows).H, 2)
    assert result.status == hvp.Status.NON_FINITE
    assert np.isnan(np.r_[result.values, result.data_stderr, result.vectors[0]]).all()


class Cut(Exception):
    pass


def cut_after(passes, monkeypatch):
    original, count = BlockPasses._pass, iter(range(passes + 1))

    def counted(*arguments):
        if next(count) == passes:
            raise Cut
        return original(*arguments)

    monkeypatch.setattr(BlockPasses, "_pass", counted)


@pytest.mark.parametrize("passes", [pytest.param(1, marks=pytest.mark.system), 5])
def test_a_run_resumes_between_passes(passes, tmp_path, monkeypatch):
    problem = with_outlier(0.5)
    run = functools.partial(hvp.eigsh, problem.H, 3, tol=1e-2, checkpoint=tmp_path)
    unbroken = hvp.eigsh(problem.H, 3, tol=1e-2)
    with monkeypatch.context() as patch:
        cut_after(passes, patch)
        with pytest.raises(Cut):
            run(checkpoint_every=1)
    resumed = run()
    np.testing.assert_array_equal(resumed.values, unbroken.values)
    np.testing.assert_allclose(resumed.data_stderr, unbroken.data_stderr, rtol=1e-3)
    assert resumed.products == unbroken.products + 3  # Each batch's own values are not saved.
    with pytest.raises(ValueError, match="another run"):
        run(which="smallest")
    assert_certified(run(tol=1e-4), problem.dense, 1e-4)


def test_a_run_resumes_with_the_method_that_it_began_with(tmp_path, monkeypatch):
    problem = plain()
    run = functools.partial(hvp.eigsh, problem.H, 3, checkpoint=tmp_path, checkpoint_every=4)
    with pytest.warns(hvp.ConvergenceWarning, match="max_products"):
        run(max_products=9)  # too few for blocks
    cut_after(0, monkeypatch)
    assert_certified(run(), problem.dense, 1e-4)


def test_a_run_resumes_after_lanczos_has_taken_over(tmp_path, monkeypatch):
    problem = Problem(gaussian(0))
    options = {"which": "smallest", "tol": 1e-2, "checkpoint": tmp_path, "checkpoint_every": 12}
    with pytest.warns(hvp.ConvergenceWarning, match="max_products"):
        assert hvp.eigsh(problem.H, 2, max_products=30, **options).products == 30
    cut_after(0, monkeypatch)
    assert_certified(hvp.eigsh(problem.H, 2, **options), problem.dense, 1e-2, "smallest")


@pytest.mark.parametrize("is_list", [False, True])
def test_few_batches_have_an_error_from_the_data_too(is_list, tmp_path):
    problem = Problem(gaussian()[:400], sizes=[50, 150] * 2, is_list=is_list)
    result = hvp.eigsh(problem.H, 2)
    np.testing.assert_allclose(result.data_stderr, problem.data_stderr(result), rtol=1e-3)
    assert "data_stderr=[" in repr(result)
    result.save(tmp_path / "result")
    np.testing.assert_array_equal(hvp.load(tmp_path / "result").data_stderr, result.data_stderr)
    short = hvp.eigsh(problem.H, 2, max_products=int(result.products) - 1)
    assert short.products == result.products - 2
    assert np.isnan(short.data_stderr).all()


def test_there_is_no_error_from_the_data_without_batches_or_vectors():
    assert hvp.eigsh(np.diag(np.float32([1, 2, 3])), 1).data_stderr is None
    assert hvp.eigsh(plain().H, 1, tol=0.1, vectors=False).data_stderr is None


def test_values_over_a_list_can_be_jitted_and_differentiated():
    problem = Problem(gaussian(), is_list=True)

    def top(factor):
        result = hvp.eigsh(factor * problem.H, 1)
        return result.values[0], result

    slope, result = jax.jit(jax.grad(top, has_aux=True))(jnp.float32(2))
    np.testing.assert_allclose(slope, np.linalg.eigvalsh(problem.dense)[-1], rtol=1e-4)
    np.testing.assert_allclose(result.data_stderr, 2 * problem.data_stderr(result), rtol=1e-3)


@pytest.mark.system
@pytest.mark.parametrize("placement", ["auto", "explicit"])
def test_on_a_mesh_without_implicit_transfers(placement, tmp_path):
    x, y = normal(2, 4 * BATCHES, 32), normal(3, 4 * BATCHES, 32)
    loader = Counted(list(zip(np.split(x, BATCHES), np.split(y, BATCHES), strict=True)))
    with networks.on_cpu():
        params, placed, _ = networks.place(placement)
        H = hvp.Hessian.from_batches(networks.batch_loss, params, loader, sharding=placed.sharding)
        with jax.transfer_guard_host_to_device("disallow"):
            result = hvp.eigsh(H, 1, tol=1e-2, verify=placement == "auto", checkpoint=tmp_path)
        again = hvp.eigsh(H, 1, tol=1e-2, verify=placement == "auto", checkpoint=tmp_path)
        whole = hvp.eigsh(hvp.Hessian(networks.loss, networks.PARAMS, x, y), 1)
        networks.assert_sharded_like(again.vector(0), params)
    assert result.ok
    assert abs(float(result.values[0]) - float(whole.values[0])) <= float(result.residuals[0])
    np.testing.assert_array_equal(again.values, result.values)
