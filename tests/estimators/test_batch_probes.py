"""`trace` and `diagonal` over many batches, each of which gets probes of its own."""

import functools

import jax
import numpy as np
import pytest

import hvp
from hvp._estimators import batch_probes
from tests import data_sets
from tests.checkpointing import CutOff, begin
from tests.data_sets import Counted
from tests.oracles import error, flat
from tests.scaling import networks as net

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")

system = pytest.mark.system
LEAVES = {"bias": slice(12), "head": slice(12, 132), "hidden": slice(132, None)}
N = 80
ROWS = np.random.default_rng(0).standard_normal((32, 4, N)).astype(np.float32)
ROWS *= np.random.default_rng(1).lognormal(0, 0.2, (32, 1, 1)).astype(np.float32)
TERMS = np.einsum("bri,brj->bij", *[ROWS.astype(np.float64)] * 2) / 4
TRACES = np.trace(TERMS, axis1=1, axis2=2)


@pytest.fixture
def long_products(monkeypatch):
    """As for a large model, whose batches get two probes at a time."""
    monkeypatch.setattr(batch_probes, "_SHORT_VECTOR_BYTES", 0)


def of_network(batches):
    return hvp.Hessian.from_batches(data_sets.loss, data_sets.trained()[0], batches)


def squares(w, rows):
    return ((rows @ w) ** 2).mean() / 2


def of_rows(batches=tuple(ROWS), **options):
    return hvp.Hessian.from_batches(squares, np.zeros(N, np.float32), batches, **options)


def over_keys(estimate, A, count=400, **options):
    keys = np.stack([np.zeros(count, np.uint32), np.arange(count, dtype=np.uint32)], 1)
    runs = [jax.device_get(estimate(A, key=key, **options)) for key in keys]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *runs)


def assert_calibrated(values, stderrs, truth):
    """Within three standard deviations of 95%, and of no bias."""
    count, errors = len(values), values - truth
    assert abs(np.mean(np.abs(errors) <= 2 * stderrs) - 0.95) <= 3 * np.sqrt(0.95 * 0.05 / count)
    assert abs(errors.mean()) <= 3 * errors.std() / np.sqrt(count)


@pytest.mark.usefixtures("long_products")
@pytest.mark.parametrize("direction", [[1, -1], [1, 0]])
def test_a_term_of_few_entries_in_one_batch_cannot_hide(direction):
    rows = np.tile(ROWS, (2, 4, 1))
    rows[5, 0] = np.pad(direction, (0, N - 2)) * np.sqrt(np.sum(rows**2) / 2)
    runs = over_keys(hvp.trace, of_rows(list(rows)), count=40, rtol=5e-2)
    assert (abs(runs.value - np.sum(rows**2) / (64 * 16)) < 4 * runs.stderr).all()


@pytest.mark.parametrize("shuffles", [False, True])
def test_one_percent_takes_three_passes_with_the_one_that_builds(shuffles):
    loader, truth = Counted(data_sets.batches(), shuffles), np.trace(data_sets.dense())
    H = of_network(loader)
    building, misses = loader.passes, []
    for seed in range(6):
        before = loader.passes
        found = hvp.trace(H, key=jax.random.key(seed))
        assert building + loader.passes - before <= 3
        assert found.ok
        assert found.stderr <= 0.01 * found.value
        misses.append(float(found.value) / truth - 1)
    assert np.sqrt(np.mean(np.square(misses))) < 0.02  # Honest errors of 1% fail once in 2,000.


def by_class():
    return data_sets.batches(np.argsort(data_sets.trained()[1][1].argmax(1), kind="stable"))


def of_two_sizes():
    """Sorted by class, with 96 small batches and 40 that weigh four times as much."""
    x, y = map(np.concatenate, zip(*by_class(), strict=True))
    stops = np.cumsum([7] * 96 + [28] * 39)
    return list(zip(np.split(x, stops), np.split(y, stops), strict=True))


@pytest.mark.usefixtures("long_products")
@pytest.mark.parametrize(
    ("batches", "rtol", "count"),
    [
        (data_sets.batches, 0.05, 150),
        (by_class, 0.08, 150),
        (of_two_sizes, 0.1, 100),
        pytest.param(data_sets.batches, 0.01, 150, marks=[system, pytest.mark.slow]),
    ],
)
def test_two_errors_cover_the_trace_and_its_parts(batches, rtol, count):
    runs = over_keys(hvp.trace, of_network(batches()), count, rtol=rtol, by="leaf")
    entries = np.diag(data_sets.dense())
    assert runs.ok.all()
    assert_calibrated(runs.value, runs.stderr, entries.sum())
    for name, span in LEAVES.items():
        assert_calibrated(*runs.parts[name], entries[span].sum())


@system
def test_a_tight_goal_for_the_parts_takes_a_subspace_out():
    found = hvp.trace(of_network(data_sets.batches()), by="leaf", part_rtol=4e-3)
    assert found.ok
    assert found.products < 300  # The total alone would take 180 without it, and the bias far more.
    for name, (value, stderr) in found.parts.items():
        truth = np.diag(data_sets.dense())[LEAVES[name]].sum()
        assert abs(value - truth) <= 3 * stderr <= 3 * 4e-3 * value


@pytest.mark.usefixtures("long_products")
def test_one_batch_that_dominates_is_not_judged_by_two_probes():
    rows = ROWS.copy()
    rows[5] *= 10
    runs = over_keys(hvp.trace, of_rows(list(rows)), 150, rtol=0.5)
    assert runs.products.min() >= 32
    assert_calibrated(runs.value, runs.stderr, np.square(rows, dtype=float).sum(2).mean())


def test_the_error_from_the_data_is_free_of_the_probes_noise():
    # That noise, left in, would add a third to the variance between the batches.
    runs = over_keys(hvp.trace, of_rows(), 200, rtol=0.1)
    assert (runs.products == 8).all()
    expected = TRACES.std(ddof=1) / np.sqrt(32)
    np.testing.assert_allclose(np.sqrt(np.mean(runs.data_stderr**2)), expected, rtol=0.03)


def test_a_difference_too_small_to_resolve_is_not_called_zero():
    runs = over_keys(hvp.trace, of_rows([ROWS[0]] * 32), 20, rtol=0.1)
    assert (runs.data_stderr > 0).all()
    assert (runs.data_stderr < 1.5 * runs.stderr).all()


@system
def test_a_loader_that_regroups_keeps_the_errors_honest():
    loader = Counted([(rows, rows) for rows in ROWS], shuffles=True)
    H = hvp.Hessian.from_batches(lambda w, x: squares(w, x[0]), np.zeros(N, np.float32), loader)
    runs = over_keys(hvp.trace, H, 150, rtol=0.025)
    assert_calibrated(runs.value, runs.stderr, TRACES.mean())
    expected = np.square(ROWS).sum(2).std(ddof=1) / np.sqrt(128)
    np.testing.assert_allclose(np.sqrt(np.mean(runs.data_stderr**2)), expected, rtol=0.05)


D = np.linspace(-1, 2, N, dtype=np.float32)
EXPRESSIONS = {
    "sum of batches": (lambda: of_rows(reduction="sum"), 32 * TERMS),
    "all at once": (
        lambda: (hvp.as_operator(TERMS[0]) - 2e25 * of_rows().scaled(D) / 1e25).shift(D),
        TERMS[0] - 2 * D[:, None] * TERMS * D + np.diag(D),
    ),
    "tiny": (lambda: 1e-25 * of_rows(), 1e-25 * TERMS),
    "huge": (lambda: 1e25 * of_rows(), 1e25 * TERMS),
}


@pytest.mark.parametrize(
    "name", ["all at once", *(pytest.param(x, marks=system) for x in EXPRESSIONS if x[0] != "a")]
)
def test_expressions(name):
    build, terms = EXPRESSIONS[name]
    traces = np.trace(terms, axis1=1, axis2=2)
    runs = over_keys(hvp.trace, build(), 100, rtol=0, atol=0.025 * np.abs(traces).mean() + 1e-30)
    assert_calibrated(*(np.float64(x) for x in (runs.value, runs.stderr)), traces.mean())
    assert error(np.median(runs.data_stderr), traces.std(ddof=1) / np.sqrt(32)) < 0.1


def test_a_block():
    found = hvp.trace(of_network(data_sets.batches()).block("head"), rtol=0.02)
    assert found.products <= 64
    assert abs(found.value - np.diag(data_sets.dense())[LEAVES["head"]].sum()) <= 3 * found.stderr


@pytest.mark.parametrize(
    ("budget", "passes"), [(16, 2), *(pytest.param(*x, marks=system) for x in [(60, 7), (256, 11)])]
)
def test_the_diagonal_is_honest_and_beats_shared_probes(budget, passes, monkeypatch):
    loader, truth = Counted(data_sets.batches()), np.diag(data_sets.dense())
    H = of_network(loader)
    before = loader.passes
    found = hvp.diagonal(H, max_products=budget)
    assert found.products == budget
    assert loader.passes - before <= passes
    assert 0.92 < np.mean(np.abs(found.value - truth) <= 2 * found.stderr) < 0.98
    monkeypatch.setattr(batch_probes, "prepare", lambda *_: None)
    shared = hvp.diagonal(H, max_products=budget)
    assert error(found.value, truth) < 0.8 * error(shared.value, truth)


@pytest.mark.usefixtures("long_products")
def test_many_small_terms_lose_nothing_to_rounding():
    entries = np.full((1024, 1, N), 0.1, np.float32)
    H = hvp.Hessian.from_batches(lambda w, c: c[0] @ w**2 / 2, D, list(entries))
    found = hvp.diagonal(H, max_products=64)
    assert (np.abs(found.value - entries[0, 0]) <= 2 * found.stderr).all()
    assert found.stderr.max() < 1e-6


@pytest.mark.parametrize("rtol", [0.03, pytest.param(2e-3, marks=system)])
def test_jit_and_a_loader_give_what_a_list_does(rtol):
    run, H = functools.partial(hvp.trace, rtol=rtol, max_products=20_000), of_rows()
    expected = flat(run(H))
    assert error(flat(jax.jit(run)(H)), expected) < 1e-5
    with jax.transfer_guard("disallow"):
        streamed = run(of_rows(Counted(list(ROWS))))
    assert error(flat(streamed), expected) < 1e-5


@system
def test_under_jit_a_batch_without_weight_does_not_count():
    def run(rows, weights):
        H = hvp.Hessian.from_batches(
            lambda w, x: squares(w, x[0]) / x[1],
            D,
            list(zip(rows, weights, strict=True)),
            weight=lambda x: x[1],
        )
        return hvp.trace(H, rtol=0.05), hvp.diagonal(H, max_products=16)

    found, entries = jax.jit(run)(ROWS, np.float32(np.arange(32) > 0))
    assert abs(found.value - TRACES[1:].mean()) <= 3 * found.stderr
    assert error(found.data_stderr, TRACES[1:].std(ddof=1) / np.sqrt(31)) < 0.3
    assert entries.ok


@system
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["host", "jit"])
@pytest.mark.parametrize("atol", [0, 1e-9])
def test_true_products_take_over_from_cheap_ones(wrap, atol, gpu_rewrites):
    entries = np.abs(ROWS[:, :1])
    H = hvp.Hessian.from_batches(
        lambda w, c: ((w[None] @ jax.numpy.diag(c[0])) ** 2).sum() / 2,
        D,
        list(entries),
        precision="fast",
    )
    found = wrap(lambda H: hvp.trace(H, rtol=1e-5, atol=atol))(H)
    assert found.ok
    truth = np.square(entries, dtype=float).sum() / 32
    assert abs(found.value - truth) <= 2 * found.stderr <= 2e-5 * truth < H.eps * truth


def test_the_budget_is_kept():
    with pytest.warns(hvp.ConvergenceWarning, match="reached max_products"):
        found = hvp.trace(of_rows(), rtol=1e-4, max_products=100)
    assert not found.ok
    assert 92 < found.products <= 100
    assert abs(found.value - TRACES.mean()) <= 3 * found.stderr


def test_nan_in_one_batch():
    rows = ROWS.copy()
    rows[7, 0, 0] = np.nan
    with pytest.warns(hvp.ConvergenceWarning, match="NaN"):
        found = hvp.trace(of_rows(list(rows)))
    assert (found.ok, found.products) == (False, 8)
    assert np.isnan([found.value, found.stderr, found.data_stderr]).all()


@pytest.mark.parametrize("estimate", [hvp.trace, pytest.param(hvp.diagonal, marks=system)])
def test_a_run_that_is_cut_off_at_every_save_ends_the_same(estimate, tmp_path, saves):
    H = of_rows()
    unbroken, resumed = estimate(H), None
    while resumed is None:
        saves.append(None)
        try:
            resumed = estimate(H, checkpoint=tmp_path, checkpoint_every=16)
        except CutOff:
            assert len(saves) < 20
    assert len(saves) > 4
    np.testing.assert_array_equal(flat(resumed), flat(unbroken))
    with pytest.raises(ValueError, match=r"another run.*the data have changed"):
        estimate(of_rows(list(2 * ROWS)), checkpoint=tmp_path)


@system
def test_a_run_goes_on_with_the_method_that_it_began_with(tmp_path, saves, monkeypatch):
    def run(H, folder):
        return hvp.trace(H, rtol=0.025, checkpoint=tmp_path / folder, checkpoint_every=8)

    own = hvp.trace(H := of_rows(), rtol=0.025)
    begin(lambda: run(H, "own"), saves)
    with monkeypatch.context() as patch:
        patch.setattr(batch_probes, "_FEWEST_BATCHES", 33)
        shared = hvp.trace(H, rtol=0.025)
        begin(lambda: run(H, "shared"), saves)
        np.testing.assert_array_equal(flat(run(H, "own")), flat(own))
    assert error(flat(run(H, "shared")), flat(shared)) < 1e-6
    assert own.products < shared.products


@system
@pytest.mark.parametrize("wrap", [list, net.Loader])
@pytest.mark.parametrize("placement", ["auto", "explicit"])
def test_on_a_mesh(placement, wrap):
    def run(placement):
        params, x, y = net.place(placement)
        H = hvp.Hessian.from_batches(net.batch_loss, params, wrap([(x, y), (y, x)] * 8))
        return hvp.trace(H, by="leaf", rtol=0.03), hvp.diagonal(H, max_products=80), params

    with net.on_cpu():
        (found, entries, params), (expected, plain, _) = run(placement), run(None)
    assert error(flat(found), flat(expected)) < 1e-4
    assert error(flat(entries.as_trees()), flat(plain.as_trees())) < 1e-3
    net.assert_sharded_like(entries.as_trees()[0], params)
