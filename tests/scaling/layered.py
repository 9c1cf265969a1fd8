"""Runs on a network of many leaves, which stands for a large model if the thresholds are low.

The checkpoints `pieces-*.zip` and `flat-eigsh.zip` are of these runs, cut off in a release that had
LARGE_MODEL = 500 and LARGE_LEAF = 64, or its own thresholds.
"""

import jax.numpy as jnp
import numpy as np

import hvp
from tests.oracles import normal, weights

PARAMS = weights(0, **{f"w{i}": (8, 8) for i in range(8)}, **{f"w{i}b": (8,) for i in range(8)})
X = normal(1, 4, 8)


def losses(params, x):
    for i in range(8):
        x = x + jnp.tanh(x @ params[f"w{i}"] + params[f"w{i}b"][None]) / 2
    return jnp.mean(x**2, axis=1)


def loss(params, x):
    return losses(params, x).mean()


def hessian():
    return hvp.Hessian(loss, PARAMS, X, precision="highest")


def shifted():
    return hessian().shift(np.linspace(30, 31, 576, dtype=np.float32))


RUNS = {
    "eigsh": lambda **options: hvp.eigsh(hessian(), 2, basis_size=6, **options),
    "cg": lambda **options: hvp.cg(shifted(), PARAMS, tol=1e-5, **options),
    "density": lambda **options: hvp.density(hessian(), steps=6, probes=2, **options),
    "diagonal": lambda **options: hvp.diagonal(hessian(), max_products=40, **options),
    "influence": lambda **options: hvp.influence(
        hessian(),
        losses,
        PARAMS,
        X,
        X[:2],
        damping=30.0,
        block_size=1,
        keep_solutions=True,
        **options,
    ),
}
