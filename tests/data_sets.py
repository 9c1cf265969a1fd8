"""A trained network over 128 batches, and a loader that counts what is read from it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

from tests.oracles import dense_hessian, standard_promotion, weights

BATCHES, SIZE = 128, 14


def loss(params, batch):
    x, y = batch
    logits = jnp.tanh(x @ params["hidden"] + params["bias"][None]) @ params["head"]
    return optax.softmax_cross_entropy(logits, y).mean()


@functools.cache
def trained():
    """The parameters, and all examples as one batch."""
    images, labels = (x[: BATCHES * SIZE] for x in load_digits(return_X_y=True))
    data = (images / 16).astype(np.float32), np.eye(10, dtype=np.float32)[labels]
    start, adam = weights(0, hidden=(64, 12), bias=(12,), head=(12, 10)), optax.adam(1e-2)

    def step(carry, _):
        update, state = adam.update(jax.grad(loss)(carry[0], data), carry[1])
        return (optax.apply_updates(carry[0], update), state), None

    train = jax.jit(lambda params: jax.lax.scan(step, (params, adam.init(params)), length=150))
    with standard_promotion():
        return train(start)[0][0], data


@functools.cache
def dense():
    """The Hessian over all examples, in float64."""
    return dense_hessian(loss, *trained())


def batches(order=slice(None)):
    x, y = (array[order] for array in trained()[1])
    return list(zip(np.split(x, BATCHES), np.split(y, BATCHES), strict=True))


class Counted:
    """With `shuffles`, it groups the examples anew in each pass."""

    def __init__(self, given, shuffles=False):
        self._given, self._shuffles, self._read = given, shuffles, 0
        self._random = np.random.default_rng(0)

    @property
    def passes(self):
        return self._read / len(self._given)

    def __iter__(self):
        given = self._given
        if self._shuffles:
            stops = np.cumsum([len(x) for x, _ in given])
            order = self._random.permutation(stops[-1])
            columns = (np.concatenate(column)[order] for column in zip(*given, strict=True))
            given = zip(*(np.split(column, stops[:-1]) for column in columns), strict=True)
        for batch in given:
            self._read += 1
            yield batch
