"""A Python float among the parameters counts as in `jax.grad`, unless it is a module's setting."""

import collections
import dataclasses

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import hvp
from tests.oracles import error, flat, normal

W, X, Y = normal(0, 3), normal(1, 6, 3), normal(2, 6)
PARAMS = {"t": 0.5, "w": W}
Pair = collections.namedtuple("Pair", "t w")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    t: float
    w: jax.Array


def outputs(p, batch):
    t, w = jax.tree.leaves(p)
    return jnp.tanh(t * (batch[0] @ w))


def losses(p, batch):
    return (outputs(p, batch) - batch[1]) ** 2 / 2


def loss(p, batch=(X, Y)):
    return losses(p, batch).mean()


def dense(t=0.5):
    return jax.hessian(lambda z: loss([z[0], z[1:]]))(jnp.append(t, W))


@pytest.mark.parametrize(
    "make",
    [
        lambda t, w: {"t": t, "w": w},
        lambda t, w: [(t,), w],
        lambda t, w: flax.core.freeze({"params": {"t": t, "w": w}}),
        Pair,
        Record,
    ],
)
def test_it_counts_in_any_plain_container(make):
    v = make(2.0, X[0])
    for t in (0.5, 1.5):
        assert error(flat(hvp.hvp(loss, make(t, W), v)), dense(t) @ flat(v)) < 1e-5


def test_a_bare_float():
    assert hvp.hvp(lambda t: t**3, 2.0, 0.5) == 6
    assert hvp.Hessian(lambda t: t**3, 2.0).to_dense().tolist() == [[12]]


def test_one_that_wrt_leaves_out_stays_a_python_float():
    def branching(p):
        return loss(p) if p["t"] > 0 else 0.0

    with pytest.raises(TypeError, match=r"floats 't' of params count.*wrt"):
        hvp.Hessian(branching, PARAMS)
    H = hvp.Hessian(branching, PARAMS, wrt="w")
    assert error(H.to_dense(), dense()[1:, 1:]) < 1e-5
    assert H.gradient["t"] == 0


def test_it_widens_no_array(float64):
    def narrow(p):
        assert (p["t"] * p["w"]).dtype == np.float32
        return loss(p)

    H = hvp.Hessian(narrow, PARAMS)
    assert H.dtype == np.float32
    assert (
        error(H.to_dense(), jax.hessian(lambda z: loss([z[0], z[1:]]))(np.insert(W, 0, 0.5))) < 1e-5
    )
    assert hvp.Hessian(lambda t: t**3, 0.1).to_dense()[0, 0] == pytest.approx(0.6, rel=1e-14)


def test_the_settings_of_modules_do_not_count():
    class Scaled(eqx.Module):
        w: jax.Array
        dropout: eqx.nn.Dropout
        factors: dict

    def of_equinox(p):
        module, t = p
        return loss([t * module.factors["a"][0], module.dropout(module.w)])

    module = Scaled(jnp.asarray(W), eqx.nn.Dropout(0.0), {"a": [1.0]})
    assert error(hvp.Hessian(of_equinox, (module, 0.5)).to_dense()[-1, -1], dense()[0, 0]) < 1e-5
    assert hvp.Hessian(of_equinox, (module, 0.5)).shape == (4, 4)

    class Net(nnx.Module):
        def __init__(self):
            self.t, self.w = nnx.Param(0.5), nnx.Param(jnp.asarray(W))
            self.rate, self.rates, self.mean = 0.1, nnx.data([0.2]), nnx.BatchStat(0.3)

    H = hvp.Hessian(lambda net: loss([net.t.get_value(), net.w[...]]), Net())
    assert error(H.to_dense(), dense()) < 1e-5


def test_every_operator_and_workflow_treats_it_as_an_array():
    batch, halves = (X, Y), [(X[:3], Y[:3]), (X[3:], Y[3:])]

    def criterion(out, batch):
        return jnp.mean((out - batch[1]) ** 2) / 2

    def results(p):
        G = hvp.GaussNewton(outputs, criterion, p, batch)
        return [
            G.to_dense(),
            hvp.EmpiricalFisher(losses, p, batch).to_dense(),
            hvp.Jacobian(outputs, p, batch).to_dense(),
            hvp.Hessian.from_batches(loss, p, halves).shift({"t": 1.0, "w": 2.0}).to_dense(),
            hvp.influence(G, losses, p, batch, halves[0], damping=1.0).scores,
        ]

    for found, expected in zip(
        results(PARAMS), results(PARAMS | {"t": jnp.float32(0.5)}), strict=True
    ):
        assert error(found, expected) < 1e-5
    assert hvp.check(loss, PARAMS, batch).ok


def test_the_optax_transformations_measure_and_move_it():
    tx = optax.chain(hvp.track_sharpness(), hvp.newton_cg())
    updates, state = tx.update(jax.grad(loss)(PARAMS), tx.init(PARAMS), PARAMS, value_fn=loss)
    assert error(state[0].values[0], np.linalg.eigvalsh(dense())[-1]) < 1e-3
    assert updates["t"] != 0
    assert loss(optax.apply_updates(PARAMS, updates)) < loss(PARAMS)
