"""A 16-bit model's scores are those of the exact function at its weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._problems.example_gradients import ExampleGradients
from hvp._results.checkpoints import Checkpoint
from tests.oracles import error, normal

W, X = (normal(seed, *shape).astype(jnp.bfloat16) for seed, shape in enumerate([(3, 4), (12, 3)]))


def of_tokens(w, x):
    return jnp.tanh(x @ w) ** 2


def losses(w, x):
    return of_tokens(w, x).sum(1)


def influence(function=losses, **options):
    return hvp.influence(np.eye(W.size), function, jnp.asarray(W), X, X, damping=0.0, **options)


def exact_scores():
    x = X.astype(float)
    y = np.tanh(x @ W.astype(float))
    gradients = np.einsum("ni,nj->nij", x, 2 * y * (1 - y**2)).reshape(len(x), -1)
    return -gradients @ gradients.T


@pytest.mark.parametrize("is_reverse", [False, True])
def test_the_gradients_are_widened(is_reverse, monkeypatch):
    monkeypatch.setattr(ExampleGradients, "_is_reverse_cheaper", lambda *_: is_reverse)
    assert error(influence().scores, exact_scores()) < 1e-5


def test_so_are_those_of_tokens_and_under_jit():
    assert error(influence(of_tokens).scores.sum(2), exact_scores()) < 1e-5
    assert error(jax.jit(lambda: influence().scores)(), exact_scores()) < 1e-5


def test_frozen_parameters_are_widened_and_other_arrays_are_not():
    params = {"frozen": X[:3], "w": W[:, 0]}
    frequencies = jnp.array([7.3, 41.7, 133.1], jnp.bfloat16)

    def of_features(params, x):
        features = jnp.sin(x * frequencies[None])
        return jax.jit(lambda h: jnp.tanh(h @ params["frozen"]))(features) @ params["w"]

    A = hvp.EmpiricalFisher(of_features, params, X, wrt="w")
    found = hvp.influence(A, of_features, params, X, X, damping=1.0, tol=1e-6).scores
    J = np.tanh(np.asarray(jnp.sin(X * frequencies[None]), float) @ X[:3].astype(float))
    assert error(found, -J @ np.linalg.solve(J.T @ J / len(J) + np.eye(3), J.T)) < 1e-4


@pytest.mark.parametrize("ends_in_a_solve", [True, False])
def test_a_checkpoint_that_began_in_16_bits_goes_on_in_them(ends_in_a_solve, tmp_path, monkeypatch):
    save = Checkpoint.save

    def save_once_as_released(self, *given):
        self.identity.pop("widens", None)
        save(self, *given)
        if self.is_of_a_part == ends_in_a_solve:
            raise KeyboardInterrupt

    options = {"checkpoint": tmp_path, "checkpoint_every": 1, "block_size": 4}
    with monkeypatch.context() as released:
        never = property(lambda self: False, lambda self, value: None)
        released.setattr(ExampleGradients, "widens", never, raising=False)
        as_written = influence().scores
        released.setattr(Checkpoint, "save", save_once_as_released)
        with pytest.raises(KeyboardInterrupt):
            influence(**options)
    assert error(as_written, exact_scores()) > 1e-3
    with pytest.raises(ValueError, match="another run"):
        influence(lambda w, x: 1.5 * losses(w, x), **options)
    # Another release or device rounds such gradients in other places.
    gradient = ExampleGradients._gradient
    monkeypatch.setattr(
        ExampleGradients, "_gradient", lambda *x: tuple(1.0005 * y for y in gradient(*x))
    )
    for _ in range(2):
        found = influence(**options).scores
        assert error(found, as_written) < 1.1e-3
    assert error(found, as_written) < error(found, exact_scores()) / 2
