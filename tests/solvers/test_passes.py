"""Over batches, all of a solver's vectors advance in each pass, and the bar shows the passes."""

import functools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hvp
from hvp._operators import by_batch
from hvp._operators.planned import Planned
from hvp._solvers import sample_preconditioner
from hvp._solvers.core.watch import read_watch
from tests import data_sets
from tests.checkpointing import begin
from tests.data_sets import Counted
from tests.oracles import error, flat, normal, standard_promotion

DAMPING = 0.02


@pytest.fixture(autouse=True, scope="module")
def trained():
    with standard_promotion():
        data_sets.dense()


def losses(params, batch):
    logits = jnp.tanh(batch[0] @ params["hidden"] + params["bias"][None]) @ params["head"]
    return optax.softmax_cross_entropy(logits, batch[1])


def hessian(batches):
    return hvp.Hessian.from_batches(lambda *x: losses(*x).mean(), data_sets.trained()[0], batches)


def four_batches():
    return list(zip(*(np.split(x, 4) for x in data_sets.trained()[1]), strict=True))


def damped(damping=DAMPING):
    return data_sets.dense() + damping * np.eye(len(data_sets.dense()))


def gradients(batch):
    rows = jax.jacrev(losses)(data_sets.trained()[0], batch)
    return np.float64(jax.vmap(lambda x: jax.flatten_util.ravel_pytree(x)[0])(rows))


@pytest.fixture(scope="module", params=["loader", "list with long products"])
def over_four(request):
    if request.param == "loader":
        return hessian(Counted(four_batches()))
    source = hessian(four_batches())._source
    plan = replace(source.plan, has_long_products=True, block_size=1)
    return Planned(source._replace(plan=plan, is_compiled=True))


@pytest.fixture
def widths(over_four, monkeypatch):
    """How many vectors each pass has multiplied."""
    found, kind = [], type(over_four._source)
    multiply = kind.multiply

    def noted(source, given, is_block):
        found.append(len(given[0]) if is_block else 1)
        return multiply(source, given, is_block)

    monkeypatch.setattr(kind, "multiply", noted)
    return found


def test_all_probes_of_a_density_share_each_pass(over_four, widths):
    found = hvp.density(over_four.shift(1.0), steps=3, probes=37)
    assert widths == [37] * 3
    assert error(found.nodes, hvp.density(np.float32(damped(1)), steps=3, probes=37).nodes) < 1e-4


def test_all_probes_of_a_logdet_share_each_pass(over_four, widths):
    found = hvp.logdet(over_four, damping=0.3)
    assert set(widths) == {16}
    assert abs(found.value - np.linalg.slogdet(damped(0.3))[1]) < 3 * found.stderr


def test_all_columns_share_each_pass_and_none_is_in_vain(over_four, widths):
    b = normal(0, over_four.shape[0], 3)
    assert error((over_four + over_four) @ b, 2 * data_sets.dense() @ b) < 1e-5
    assert widths == [3, 3]
    for given, width in ((b, 3), (b[:, 0], 1)):
        widths.clear()
        found = hvp.cg(over_four, given, damping=0.3)
        assert widths == [width] * (int(found.products) // width)
        assert error(found.x, np.linalg.solve(damped(0.3), given)) < 5e-4


def test_small_batches_of_test_examples_are_solved_together(over_four, widths):
    params, (x, y) = data_sets.trained()
    few, rows = [(x[:1], y[:1]), (x[1:3], y[1:3])], gradients((x[:3], y[:3]))
    expected = -rows @ np.linalg.solve(damped(0.3), rows.T)
    found = hvp.influence(over_four, losses, params, (x[:3], y[:3]), few, damping=0.3)
    assert error(found.scores, expected) < 5e-4
    twice = {"test_losses": lambda *x: 2 * losses(*x), "damping": 0.3}
    found = hvp.influence(over_four, losses, params, few, "self", **twice)
    assert error(found.scores, 2 * np.diag(expected)) < 5e-4
    assert set(widths) == {3}


@pytest.fixture(scope="module")
def counted():
    loader = Counted(data_sets.batches())
    return loader, hessian(loader), np.float32(gradients(data_sets.batches()[1]).sum(0))


def assert_solves(found, b):
    assert found.ok
    assert error(damped() @ flat(found.x), b) < 1.1e-4


@pytest.mark.parametrize("solve", [hvp.cg, hvp.minres])
def test_a_preconditioner_from_a_sample_saves_passes(solve, counted):
    loader, H, b = counted
    plain, before = solve(np.float32(data_sets.dense()), b, damping=DAMPING), loader.passes
    assert_solves(found := solve(H, b, damping=DAMPING), b)
    passes = loader.passes - before
    assert passes < int(found.products) <= passes + 2 < 0.85 * int(plain.products)


def test_a_sample_without_curvature_does_no_harm():
    scales = [np.float32([[number == 2]]) for number in range(64)]
    H = hvp.Hessian.from_batches(
        lambda w, x: (x * w[None] ** 2).sum(), jnp.ones(9), Counted(scales)
    )
    assert not (by_batch.sample_of(H, 16) @ np.ones(9)).any()
    assert error(hvp.cg(H, np.ones(9), damping=1.0).x, np.ones(9) / (1 + 2 / 64)) < 1e-5


@pytest.mark.parametrize("is_sampled", [(False, True), (True, False)], ids=str)
def test_a_solve_resumes_whatever_became_of_its_sample(
    is_sampled, counted, saves, tmp_path, monkeypatch
):
    _, H, b = counted

    def solve(has_sample, **options):
        monkeypatch.setattr(sample_preconditioner, "_FEWEST_BATCHES", 1 if has_sample else 1000)
        return hvp.minres(H, b, damping=DAMPING, checkpoint=tmp_path, **options)

    begin(lambda: solve(is_sampled[0], checkpoint_every=12), saves)
    assert_solves(solve(is_sampled[1]), b)


def test_a_solve_with_the_same_sample_resumes_bit_for_bit(counted, saves, tmp_path, monkeypatch):
    _, H, b = counted
    monkeypatch.setattr(sample_preconditioner, "_FEWEST_BATCHES", 1)
    solve = functools.partial(hvp.minres, H, b, damping=DAMPING)
    begin(lambda: solve(checkpoint=tmp_path, checkpoint_every=12), saves)
    resumed, unbroken = solve(checkpoint=tmp_path), solve()
    assert (resumed.products, (resumed.x == unbroken.x).all()) == (unbroken.products, True)


@pytest.fixture
def lines(monkeypatch):
    """Each state of the bar, however soon the next one follows."""
    from tqdm import tqdm

    found = []
    monkeypatch.setattr(
        tqdm, "update", lambda bar, n: (setattr(bar, "n", bar.n + n), found.append(str(bar)))
    )
    return found


def places(lines):
    return [x[0] for line in lines if (x := re.search(r"pass [\d/]+, batch [\d/]+", line))]


def test_the_bar_shows_each_batch_of_each_pass(over_four, lines):
    hvp.density(over_four, steps=3, progress=True)
    assert places(lines) == [f"pass {i}/3, batch {j}/4" for i in (1, 2, 3) for j in (1, 2, 3, 4)]
    assert re.search(r"density: 100%.*products \[[\d:]+, [\d:?]+ left\]", lines[-1])
    lines.clear()
    over_four @ np.ones(over_four.shape[0])
    assert not lines


def test_any_loop_with_a_bar_shows_its_passes_but_not_those_of_a_sample(over_four, lines):
    bar, v = read_watch(over_four, "mine", None, True, None, None).bar, np.ones(over_four.shape[0])
    by_batch.sample_of(over_four, 2) @ v
    by_batch.fold(over_four, lambda _, term: (term.multiply((jnp.float32(v),), False), None), None)
    bar.close()
    assert places(lines) == [f"pass 1, batch {j}/4" for j in (1, 2, 3, 4)]
    assert "left in this pass" in lines[-1]
