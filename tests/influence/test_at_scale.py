"""Top scores, self-influence, kept solutions, KFAC and checkpoints, against the dense formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp import Status
from hvp._influence import scoring
from hvp._problems.example_gradients import ExampleGradients
from tests.influence.test_influence import (  # noqa: F401 (fixtures)
    DAMPING,
    PARAMS,
    TEST,
    TRAIN,
    H,
    Loader,
    dense,
    formula,
    influence,
    losses,
    true_float32,
)
from tests.oracles import error, in_float64, normal, predict

# ruff: noqa: F811
PRIOR = {"b1": 2.0, "w1": 3.0, "w2": 4.0}


def gradients(batch):
    return in_float64(jax.jacrev, losses, PARAMS, batch)


@pytest.fixture(scope="module")
def K():
    return hvp.KFAC(predict, lambda out, x: jnp.mean((out - TRAIN[1]) ** 2), PARAMS, TRAIN[0])


@pytest.mark.parametrize("top", [4, 100])
def test_top_scores_are_the_largest_in_magnitude(H, formula, top, monkeypatch):
    monkeypatch.setattr(scoring, "_FEWEST_TO_MERGE", 1)
    result = influence(H, train=list(Loader()), top=top)
    order = np.argsort(-np.abs(formula()), axis=1)[:, :top]
    assert result.ok
    assert np.array_equal(result.indices, order)
    assert error(result.scores, np.take_along_axis(formula(), order, 1)) < 1e-4


def test_with_top_no_array_holds_all_scores(K, monkeypatch):
    widths, merged = [], scoring.merged

    def recording(old, overlaps, *rest):
        widths.append(len(overlaps) + (0 if old is None else old.values.shape[1]))
        return merged(old, overlaps, *rest)

    monkeypatch.setattr(scoring, "merged", recording)
    influence(K, train=(normal(0, 20_000, 3), normal(1, 20_000, 2)), top=3, batch_size=125)
    assert max(widths) < 8200


def test_nan_is_ranked_last_and_reported(H):
    with pytest.warns(hvp.ConvergenceWarning, match="first in number 7. They are ranked last"):
        result = influence(H, train=(TRAIN[0].at[7, 0].set(jnp.nan), TRAIN[1]), top=22)
    assert not result.ok
    assert 7 not in np.asarray(result.indices)


def test_self_influence(H, dense):
    g = gradients(TRAIN)
    expected = -np.sum(g * np.linalg.solve(dense + DAMPING * np.eye(24), g.T).T, axis=1)
    assert error(influence(H, test="self", block_size=5).scores, expected) < 1e-4
    top = influence(H, test="self", block_size=5, top=3)
    assert top.indices.tolist() == np.argsort(expected)[:3].tolist()
    assert (top.scores.shape, top.status.shape) == ((3,), (23,))


def test_kept_solutions_score_more_data_also_from_a_file(H, dense, formula, tmp_path):
    first, second = Loader()
    result = influence(H, train=first, keep_solutions=True, top=2)
    expected = np.linalg.solve(dense + DAMPING * np.eye(24), gradients(TEST).T)
    assert error(result.solutions, expected) < 1e-4
    result.save(tmp_path / "kept.npz")
    loaded = hvp.load(tmp_path / "kept.npz")
    assert np.array_equal(loaded.indices, result.indices)
    for source in (result, loaded):
        more = source.score(losses, PARAMS, second)
        assert (more.ok, more.products, more.indices) == (True, 0, None)
        assert error(more.scores, formula()[:, 12:]) < 1e-4
    with pytest.raises(ValueError, match="keep_solutions=True"):
        influence(H).score(losses, PARAMS, second)


@pytest.mark.parametrize("damping", [DAMPING, PRIOR])
def test_kfac_needs_no_solve(K, damping):
    matrix = np.asarray(K.shift(damping).to_dense(), np.float64)
    result = influence(K, damping=damping)
    assert (result.ok, result.products) == (True, 0)
    assert (
        error(result.scores, -gradients(TEST) @ np.linalg.solve(matrix, gradients(TRAIN).T)) < 1e-5
    )


def test_kfac_flags_a_test_example_with_nan(K):
    with pytest.warns(hvp.ConvergenceWarning, match="1 of 5 right-hand sides, met NaN"):
        result = influence(K, test=(jnp.array(TEST[0]).at[2, 0].set(jnp.nan), TEST[1]))
    assert (result.status[2], result.ok) == (Status.NON_FINITE, False)


def test_a_damping_by_layer_for_a_plain_matrix(dense):
    matrix = dense + np.diag(np.repeat([2, 3, 4], [4, 12, 8]))
    expected = -gradients(TEST) @ np.linalg.solve(matrix, gradients(TRAIN).T)
    assert error(influence(dense, damping=PRIOR).scores, expected) < 1e-4


def test_small_batches_of_test_examples_share_one_pass(K):
    class Counting(Loader):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    train, test = Counting(), [tuple(x[i : i + 1] for x in TEST) for i in range(5)]
    assert error(influence(K, train=train, test=test).scores, influence(K).scores) < 1e-5
    assert train.passes == 2  # the first only begins, to check the losses and the order


@pytest.mark.parametrize(("tokens", "is_reverse"), [(1, False), (64, True)])
def test_long_sequences_are_scored_by_their_gradients(tokens, is_reverse, monkeypatch):
    def sequence_losses(w, x):
        return jnp.tanh(x @ w).mean((1, 2))

    choices, choose = [], ExampleGradients._is_reverse_cheaper
    monkeypatch.setattr(
        ExampleGradients,
        "_is_reverse_cheaper",
        lambda *a: choices.append(choose(*a)) or choices[-1],
    )
    w, x = normal(0, 3, 4), normal(1, 11, tokens, 3)
    g = in_float64(jax.jacrev, sequence_losses, w, x)
    found = hvp.influence(np.eye(12), sequence_losses, w, x, x[:5], damping=0.0)
    assert error(found.scores, -g[:5] @ g.T) < 1e-5
    assert choices == [is_reverse]


class Interrupted(Loader):
    """Stops the run when it is asked for its nth batch."""

    def __init__(self, at):
        self.at, self.read = at, 0

    def __iter__(self):
        for start in range(0, 20, 4):
            self.read += 1
            if self.read == self.at:
                raise KeyboardInterrupt
            yield tuple(np.asarray(array)[start : start + 4] for array in TRAIN)


@pytest.mark.system
@pytest.mark.parametrize(
    "options", [{}, {"top": 3, "keep_solutions": True}, {"test": "self"}], ids=str
)
def test_an_interrupted_run_resumes_and_repeats_no_solve(H, options, tmp_path, monkeypatch):
    options = options | {"block_size": 3}
    counting = Interrupted(None)
    expected = influence(H, train=counting, checkpoint=tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        influence(H, train=Interrupted(counting.read - 2), checkpoint=tmp_path / "cut", **options)
    solves, solve = [], hvp._solvers.linear.solution
    monkeypatch.setattr(
        hvp._solvers.linear, "solution", lambda *a, **k: solves.append(1) or solve(*a, **k)
    )
    for _ in range(2):
        found = influence(H, train=Interrupted(None), checkpoint=tmp_path / "cut", **options)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), found, expected)
        assert len(solves) == (6 if "test" in options else 0)


@pytest.mark.system
def test_a_run_that_is_killed_within_a_solve_resumes_there(dense, formula, tmp_path, monkeypatch):
    calls = []

    def multiply(v):
        calls.append(1)
        if len(calls) == limit:
            raise SystemExit
        return (dense @ np.asarray(v)).astype(np.float32)

    limit = None
    A = hvp.as_operator(multiply, 24, traceable=False)
    options = {"checkpoint_every": 10, "batch_size": 8}
    calls.clear()
    influence(A, checkpoint=tmp_path / "whole", **options)
    limit, needed = len(calls) - 6, len(calls)
    calls.clear()
    with pytest.raises(SystemExit):
        influence(A, checkpoint=tmp_path / "cut", **options)
    assert error(influence(A, checkpoint=tmp_path / "cut", **options).scores, formula()) < 1e-4
    assert len(calls) < needed + 20
    assert not (tmp_path / "cut" / "sequel").exists()


@pytest.mark.system
def test_the_checkpoint_of_another_run_is_refused(H, tmp_path):
    influence(H, checkpoint=tmp_path)
    for changes, named in [
        ({"A": 2 * H}, "shifts and factors"),
        ({"damping": 4.0}, "damping"),
        ({"tol": 1e-5}, "tol"),
        ({"top": 2}, "top"),
        ({"train": (TRAIN[0][::-1], TRAIN[1])}, "train"),
        ({"test": "self"}, "test"),
        ({"losses": lambda p, batch: 2 * losses(p, batch)}, "gradient of losses"),
    ]:
        with pytest.raises(ValueError, match=f"another run: .*{named}"):
            influence(**{"A": H, "checkpoint": tmp_path} | changes)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"top": 0}, ValueError, "top must be at least 1"),
        ({"test": "train"}, ValueError, 'examples or "self"'),
        ({"keep_solutions": "yes"}, TypeError, "keep_solutions"),
        ({"checkpoint_every": 3}, ValueError, "needs checkpoint"),
    ],
)
def test_bad_calls(H, changes, kind, message):
    with pytest.raises(kind, match=message):
        influence(H, **changes)
