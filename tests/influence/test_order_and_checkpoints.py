"""Scores belong to known examples: a loader must keep its order, and a checkpoint its problem."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._solvers.core import identity
from tests.oracles import error

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((24, 3), np.float32), np.float32([0.1, *[3, -3] * 11, 3])
W = np.zeros(3, np.float32)  # at which most losses are equal, and say nothing of the order
WHOLE = {"x": X, "y": Y, "scale": 1.0}
GRADIENTS = -Y[:, None] * X


def squares(w, batch):
    return batch["scale"] * (batch["x"] @ w - batch["y"]) ** 2 / 2


def huber(w, batch):
    miss = jnp.abs(batch["x"] @ w - batch["y"])
    return jnp.where(miss < 1, miss**2 / 2, miss - 0.5)


def influence(train=WHOLE, test=WHOLE, losses=squares, w=W, **options):
    return hvp.influence(np.eye(3), losses, w, train, test, damping=0.0, **options)


class Loader:
    """It shuffles all but its first `fixed` examples."""

    def __init__(self, fixed=24, sizes=(4,), counts=(24,)):
        self.fixed, self.read = fixed, 0
        self.sizes, self.counts = itertools.cycle(sizes), itertools.cycle(counts)

    def __iter__(self):
        order = np.r_[: self.fixed, self.fixed + RANDOM.permutation(24 - self.fixed)]
        for rows in order[: next(self.counts)].reshape(-1, next(self.sizes)):
            self.read += 1
            yield WHOLE | {"x": X[rows], "y": Y[rows], "unread": RANDOM.random(len(rows))}


@pytest.mark.parametrize("fixed", [0, 4])
def test_a_loader_that_shuffles_is_refused_everywhere(fixed):
    kept = influence(keep_solutions=True)
    for name, run in [
        ("train", lambda loader: influence(train=loader)),
        ("train", lambda loader: influence(loader, "self")),
        ("train", lambda loader: kept.score(squares, W, loader)),
        ("test", lambda loader: influence(test=loader)),
    ]:
        with pytest.raises(ValueError, match=f"{name} gave other examples, or another order"):
            run(Loader(fixed))


def test_later_batches_are_compared_whenever_there_is_another_pass():
    with pytest.raises(ValueError, match="another order"):
        influence(Loader(fixed=16), block_size=12)
    for counts in ((24, 24, 20), (24, 20, 24)):
        with pytest.raises(ValueError, match="another number of examples"):
            influence(Loader(counts=counts), block_size=12)


def test_a_loader_that_keeps_its_order_costs_two_more_batches():
    train = Loader(sizes=(4, 6))
    assert error(influence(train).scores, -GRADIENTS @ GRADIENTS.T) < 1e-5
    assert train.read == 2 + 4


def test_the_order_is_checked_under_jit_too():
    class Repeating:
        def __iter__(self):
            return iter(batches)

    batches = [WHOLE | {"x": jnp.array(X[i : i + 12]), "y": Y[i : i + 12]} for i in (0, 12)]
    scores = jax.jit(lambda w: influence(Repeating(), w=w).scores)(W)
    assert error(scores, -GRADIENTS @ GRADIENTS.T) < 1e-5
    with pytest.raises(ValueError, match="another order"):
        jax.eval_shape(lambda w: influence(Loader(fixed=0), w=w).scores, W)


def test_the_checkpoint_of_another_problem_is_refused(tmp_path):
    """None of these changes the gradient of the first test example."""
    first = influence(checkpoint=tmp_path).scores
    assert (influence(w=jnp.array(W), checkpoint=tmp_path).scores == first).all()
    for changes in (
        {"losses": huber},
        {"train": WHOLE | {"scale": 5.0}},
        {"train": WHOLE | {"scale": 2}},
        {"w": np.cross(X[0], X[1])},
    ):
        with pytest.raises(ValueError, match="another run: losses on train differs"):
            influence(checkpoint=tmp_path, **changes)


def test_another_loss_with_the_same_constants_is_refused_on_other_devices(tmp_path, monkeypatch):
    def without(label):
        return lambda w, b: jnp.where(b["y"].astype(np.int32) == label, 0, squares(w, b))

    first = influence(losses=without(3), checkpoint=tmp_path).scores
    actual = identity.setting_of
    monkeypatch.setattr(identity, "setting_of", lambda x: actual(x) | {"devices": "others"})
    with pytest.raises(ValueError, match="losses on train differs"):
        influence(losses=without(-3), checkpoint=tmp_path)
    respelled = influence(losses=lambda w, b: jnp.abs(without(3)(w, b)), checkpoint=tmp_path)
    assert (respelled.scores == first).all()
