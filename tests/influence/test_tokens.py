"""`test_losses`, and scores for each token, against dense float64 Jacobians."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hvp
from tests.oracles import error, in_float64, normal, weights

RANDOM = np.random.default_rng(0)
ROOT = normal(0, 40, 40) / 6
A, DAMPING = ROOT @ ROOT.T, 0.5


def sentences(count, length):
    """Tokens, and a mask that leaves out some at the end."""
    lengths = RANDOM.integers(1, length, (count, 1), endpoint=True)
    return RANDOM.integers(0, 5, (count, length + 1), np.int32), np.arange(length) < lengths


TRAIN, TEST = [sentences(7, 3), sentences(5, 6), sentences(2, 3)], sentences(3, 4)


def logits(params, tokens):
    return jnp.tanh(jnp.cumsum(params["embed"][tokens[:, :-1]], 1)) @ params["head"]


def of_tokens(params, batch):
    tokens, mask = batch
    found = optax.softmax_cross_entropy_with_integer_labels(logits(params, tokens), tokens[:, 1:])
    return jnp.where(mask, found, 0)


def summed(params, batch):
    return of_tokens(params, batch).sum(1)


def last_logit(params, batch):
    return logits(params, batch[0])[:, -1, 0]


@pytest.fixture(scope="module", autouse=True)
def true_float32():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="module")
def params():
    def step(params, _):
        slopes = jax.grad(lambda p: summed(p, TRAIN[1]).mean())(params)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, slopes), None

    return jax.lax.scan(step, weights(0, embed=(5, 4), head=(4, 5)), length=100)[0]


@pytest.fixture(scope="module")
def gradients(params):
    """Of the training tokens, with zeros after a batch's last."""
    each = [in_float64(jax.jacrev, of_tokens, params, batch) for batch in TRAIN]
    return np.concatenate([np.pad(x, [(0, 0), (0, 6 - x.shape[1]), (0, 0)]) for x in each])


@pytest.fixture(scope="module")
def formula(params, gradients):
    def scores(measured=summed, test=(TEST,)):
        slopes = np.concatenate([in_float64(jax.jacrev, measured, params, x) for x in test])
        solutions = np.linalg.solve(np.float64(A) + DAMPING * np.eye(40), slopes.T)
        return -np.einsum("pi,jtp->ijt", solutions, gradients)

    return scores


@pytest.fixture(scope="module")
def influence(params):
    def run(losses=of_tokens, train=TRAIN, test=TEST, params=params, **options):
        return hvp.influence(A, losses, params, train, test, damping=DAMPING, tol=1e-5, **options)

    return run


def test_tokens_add_up_to_the_scores_of_their_sum(influence, formula):
    result = influence(batch_size=4)
    assert result.ok
    assert error(result.scores, formula()) < 1e-4
    assert error(result.scores.sum(2), influence(summed).scores) < 1e-5


def test_test_losses_are_what_is_measured(influence, formula):
    """The test examples have a form that `losses` could not read."""
    expected, test = formula(last_logit), TEST[:1]
    assert error(influence(test=test, test_losses=last_logit).scores, expected) < 1e-4
    found = influence(summed, test=test, test_losses=last_logit).scores
    assert error(found, expected.sum(2)) < 1e-4
    assert error(influence(summed, test_losses=of_tokens).scores, formula().sum(2)) < 1e-4


def test_top_ranks_examples_by_their_sums(influence, formula, monkeypatch):
    monkeypatch.setattr(hvp._influence.scoring, "_FEWEST_TO_MERGE", 1)
    result, expected = influence(top=4), formula()
    order = np.argsort(-abs(expected.sum(2)), 1)[:, :4]
    np.testing.assert_array_equal(result.indices, order)
    assert error(result.scores, np.take_along_axis(expected, order[..., None], 1)) < 1e-4


def test_self_influence(influence, formula):
    train = TRAIN[:2]
    own = np.einsum("jjt->jt", formula(last_logit, train)[:, :12])
    assert error(influence(train=train, test="self", test_losses=last_logit).scores, own) < 1e-4
    found = influence(summed, train, "self", test_losses=last_logit)
    assert error(found.scores, own.sum(1)) < 1e-4
    own = np.einsum("jjt->jt", formula(summed, train)[:, :12])
    found, order = influence(train=train, test="self", top=3), np.argsort(own.sum(1))[:3]
    np.testing.assert_array_equal(found.indices, order)
    assert error(found.scores, own[order]) < 1e-4


def test_kept_solutions_score_tokens_after_saving(influence, formula, params, tmp_path):
    expected = formula(last_logit)
    influence(test_losses=last_logit, keep_solutions=True).save(tmp_path / "kept.npz")
    kept = hvp.load(tmp_path / "kept.npz")
    assert error(kept.scores, expected) < 1e-4
    assert error(kept.score(of_tokens, params, TRAIN[1]).scores, expected[:, 7:12]) < 1e-4


@pytest.mark.system
@pytest.mark.slow
def test_under_jit(influence, formula, params):
    def scores(params):
        return influence(params=params, train=TRAIN[1:], test_losses=last_logit).scores

    assert error(jax.jit(scores)(params), formula(last_logit)[:, 7:]) < 1e-4


def test_a_loss_without_forward_mode(influence, formula):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, slope: (slope,))
    found = influence(lambda p, batch: same(of_tokens(p, batch)), TRAIN[1])
    assert error(found.scores, formula()[:, 7:12]) < 1e-4


def test_a_token_that_is_not_finite_ranks_its_example_last(influence):
    def losses(params, batch):
        return of_tokens(params, batch[:2]) * batch[2]

    factors = np.ones((5, 6), np.float32)
    factors[3, 0] = np.nan
    with pytest.warns(hvp.ConvergenceWarning, match="1 training examples, first in number 3"):
        result = influence(losses, (*TRAIN[1], factors), test_losses=summed, top=5)
    assert not result.ok
    assert result.indices[:, -1].tolist() == [3] * 3


def test_a_checkpoint_knows_what_is_measured(influence, formula, tmp_path):
    def squared_for_others(params, batch):
        """It is the same for the first test example, whose gradient a checkpoint compares."""
        found, is_first = last_logit(params, batch), (batch[0] == TEST[0][:1]).all(1)
        return jnp.where(is_first, found, found**2)

    class Interrupted:
        passes = 0

        def __iter__(self):
            self.passes += 1
            yield from TRAIN[:2]
            if self.passes == 4:
                raise KeyboardInterrupt
            yield TRAIN[2]

    options = {"train": Interrupted(), "test_losses": last_logit, "checkpoint": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        influence(**options)
    assert hvp._results.checkpoints.Checkpoint(tmp_path, None, False).peek()["standing"]["scored"]
    assert error(influence(**options).scores, formula(last_logit)) < 1e-4
    for changes, named in [
        ({"test_losses": None}, "test_losses was 'given'"),
        ({"test_losses": squared_for_others}, "test_losses on test differs"),
        ({"losses": summed}, "a score for each token"),
    ]:
        with pytest.raises(ValueError, match=f"another run: .*{named}"):
            influence(**options | changes)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"test_losses": 3}, TypeError, "test_losses must be a function"),
        ({"test_losses": lambda p, b: summed(p, b).sum()}, TypeError, "test_losses must return"),
        ({"losses": lambda p, b: logits(p, b[0])}, TypeError, r"\(examples, tokens\)"),
        ({"losses": lambda p, b: of_tokens(p, b).T}, ValueError, "returned 3 for a batch of 7"),
        (
            {"losses": lambda p, b: summed(p, b)[:, None] - summed(p, b)[None]},
            ValueError,
            "look for a broadcast",
        ),
        (
            {"test_losses": lambda p, b: summed(p, b) - summed(p, b).mean()},
            ValueError,
            "test_losses gives an example another loss alone",
        ),
    ],
)
def test_bad_calls(influence, changes, kind, message):
    with pytest.raises(kind, match=message):
        influence(**changes)
