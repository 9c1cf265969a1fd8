"""A mean over no examples is refused. Any other use of an empty array gives the right matrix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hvp
from tests.oracles import normal

W, X = jnp.asarray(normal(0, 3)), jnp.asarray(normal(1, 4, 3))
NONE = X[:0]
REFUSED = functools.partial(pytest.raises, ValueError, match="mean over no examples")


def losses(w, x):
    return (x @ w) ** 2


def mean(w, x):
    return losses(w, x).mean()


def scanned(w, x):
    return jax.lax.scan(lambda total, row: (total + losses(w, row), None), 0.0, x)[0] / len(x)


MEANS = {
    "mean": mean,
    "with weight decay": lambda w, x: mean(w, x) + w @ w,
    "perplexity": lambda w, x: jnp.exp(mean(w, x)),
    "over the length": lambda w, x: losses(w, x) @ jnp.ones(len(x)) / len(x),
    "weighted": lambda w, x: jnp.average(losses(w, x), weights=x[:, 0]),
    "nanmean": lambda w, x: jnp.nanmean(losses(w, x)),
    "variance": lambda w, x: jnp.var(x @ w),
    "cross-entropy": lambda w, x: optax.softmax_cross_entropy(x * w[None], x).mean(),
    "checkpointed": jax.checkpoint(mean),
    "scanned": scanned,
    "in microbatches": lambda w, x: jax.lax.map(lambda x: mean(w, x), jnp.stack([x, x])).sum(),
    "in both branches": lambda w, x: jax.lax.cond(w[0] > 0, mean, scanned, w, x),
    "over no tokens": lambda w, x: losses(w, jnp.tile(x[None], (5000, 1, 1))).mean(1).mean(),
    "closed over": lambda w, x: mean(w, np.zeros((0, 3), np.float32)),
}
HARMLESS = {
    "unused": lambda w, x: 0.0,
    "sum": lambda w, x: losses(w, x).sum(),
    "joined": lambda w, x: 0 * mean(w, jnp.concatenate([x, X])),
    "guarded count": lambda w, x: losses(w, x).sum() / jnp.maximum(x[:, 0].sum(), 1),
    "guarded mean": lambda w, x: jnp.where(len(x) > 0, mean(w, x), 0),
    "nan_to_num": lambda w, x: jnp.nan_to_num(mean(w, x)),
    "capped": lambda w, x: jnp.minimum(jnp.exp(X.sum()) / len(x), 1),
}


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_over_nothing_is_refused_also_under_jit(name):
    with REFUSED():
        hvp.Hessian(MEANS[name], W, NONE)
    with REFUSED():
        jax.jit(lambda w, x: hvp.hvp(MEANS[name], w, w, x))(W, NONE)


@pytest.mark.parametrize("name", HARMLESS)
def test_any_other_empty_array_is_harmless(name):
    def loss(w, x):
        return HARMLESS[name](w, x) + w @ w, mean(w, x)

    np.testing.assert_allclose(hvp.Hessian(loss, W, NONE, has_aux=True) @ W, 2 * W)


def test_the_other_matrices_refuse_it_too():
    with REFUSED():
        hvp.GaussNewton(lambda w, x: x @ w, lambda out, x: jnp.mean(out**2), W, NONE)
    with REFUSED():
        hvp.EmpiricalFisher(losses, W, NONE)


def test_a_mask_that_keeps_nothing_is_refused():
    with REFUSED():
        hvp.Hessian(lambda w, kept: losses(w, X).mean(where=kept), W, np.zeros(4, bool))


@pytest.mark.parametrize("method", ["autodiff", "pytorch"])
def test_in_pytorch(torch, method):
    def loss(model, x):
        return model(x).square().mean() + model.weight.square().sum()

    model, x = torch.nn.Linear(3, 1), torch.zeros(0, 3)
    with REFUSED():
        hvp.Hessian(loss, model, x, method=method)
    with REFUSED():
        hvp.hvp(loss, model, np.ones(4), x, method=method)
