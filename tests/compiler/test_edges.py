"""A graph network's matmuls move to its nodes, and only where that keeps the answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from benchmarks import workloads
from tests.compiler.cases import bound
from tests.oracles import (
    error,
    exact_product,
    normal,
    random_like,
    standard_promotion,
    to_float64,
    weights,
)

NODES, EDGES, WIDTH = 6, 20, 4
SOURCES, TARGETS = np.random.default_rng(0).integers(NODES - 1, size=(2, EDGES), dtype=np.int32)
PADDED = np.where(np.arange(EDGES) % 4 == 0, NODES + 1, TARGETS).astype(np.int32)
PARAMS = weights(
    0,
    x=(NODES, WIDTH),
    edges=(EDGES, WIDTH),
    w=(WIDTH, WIDTH),
    joint=(3 * WIDTH, WIDTH),
    b=(WIDTH,),
)


@pytest.fixture(autouse=True)
def small_graphs(configure):
    configure(fewest_edge_entries=1)


def moves(layer):
    """Where the matmuls went, in a float64 Hessian whose product is stock autodiff's."""

    def loss(p):
        return jnp.sum(jnp.sin(layer(p)))

    v = random_like(PARAMS)
    with jax.enable_x64():
        H = hvp.Hessian(loss, to_float64(PARAMS))
        found = np.asarray(H @ v)
    assert error(found, exact_product(loss, PARAMS, v)) < 1e-11
    return moves_in(H)


def moves_in(H):
    return {word for word in ("gathered", "summed") if word in " ".join(H.plan.rewrites)}


def joined(p, axis=1):
    return jnp.concatenate([p["x"][SOURCES], p["edges"], jnp.cos(p["x"])[TARGETS]], axis)


def filled(p, value):
    return p["x"].at[PADDED].get(mode="fill", fill_value=value) @ p["w"]


def summed(messages, index=TARGETS, **options):
    return jax.ops.segment_sum(messages, index, NODES, **options)


def mean_of_messages(p):
    degrees = summed(jnp.ones((EDGES, 1), p["w"].dtype), TARGETS % 3)
    return jnp.where(degrees > 0, summed(p["edges"] @ p["w"], TARGETS % 3) / degrees, 0)


GATHERED = {
    "index": lambda p: p["x"][SOURCES] @ p["w"],
    "negative index": lambda p: p["x"][-1 - SOURCES] @ p["w"],
    "take": lambda p: jnp.take(p["x"], SOURCES, 0) @ p["w"],
    "clipped": lambda p: jnp.take(p["x"], PADDED, 0, mode="clip") @ p["w"],
    "filled with zeros": lambda p: filled(p, 0),
    "weight turned": lambda p: jnp.einsum("ei,oi->eo", p["x"][SOURCES], p["w"]),
    "joined": lambda p: joined(p) @ p["joint"],
    "unused node of NaN": lambda p: p["x"].at[-1].set(np.nan)[SOURCES] @ p["w"],
}
SUMMED = {
    "plain": lambda p: summed(p["edges"] @ p["w"]),
    "bias": lambda p: summed(p["edges"] @ p["w"] + p["b"][None]),
    "bias first": lambda p: summed(jnp.broadcast_to(p["b"], (EDGES, WIDTH)) + p["edges"] @ p["w"]),
    "dropped edges": lambda p: summed(p["edges"] @ p["w"] + p["b"][None], PADDED),
    "clipped": lambda p: summed(p["edges"] @ p["w"] + p["b"][None], PADDED, mode="clip"),
    "onto the nodes": lambda p: p["x"].at[TARGETS].add(p["edges"] @ p["w"]),
    "mean with a node of no edge": mean_of_messages,
    "of gathered rows": lambda p: summed(p["x"][SOURCES] @ p["w"]),
}
LEFT = {
    "filled with ones": lambda p: filled(p, 1),
    "columns": lambda p: p["w"][:, SOURCES % WIDTH].T @ p["w"],
    "parts of rows": lambda p: p["x"][SOURCES, :2] @ p["w"][:2, :2],
    "few rows": lambda p: p["x"][SOURCES[:NODES]] @ p["w"],
    "summed over the edges": lambda p: jnp.einsum("ei,eo->io", p["x"][SOURCES], p["edges"]),
    "joined along the edges": lambda p: joined(p, 0) @ p["w"],
    "wider result": lambda p: p["x"][SOURCES] @ p["joint"].T,
    "a term for each edge": lambda p: summed(p["edges"] @ p["w"] + p["edges"][:, :1]),
    "maximum": lambda p: jax.ops.segment_max(p["edges"] @ p["w"], np.arange(EDGES) % 5, 5),
}


@pytest.mark.parametrize("name", GATHERED)
def test_a_matmul_moves_before_a_gather(name):
    assert moves(GATHERED[name]) == {"gathered"}


@pytest.mark.parametrize("name", SUMMED)
def test_a_matmul_moves_after_a_sum(name):
    assert "summed" in moves(SUMMED[name])


@pytest.mark.parametrize("name", LEFT)
def test_other_matmuls_stay(name):
    assert not moves(LEFT[name])


@pytest.mark.parametrize("precision", ["mixed", "fast"])
def test_a_whole_network(precision, gpu_rewrites):
    loss, params, *args = workloads.problem("graph", tiny=True, width=8)
    v = random_like(params)
    H = hvp.Hessian(loss, params, *args, precision=precision)
    with standard_promotion():
        expected = exact_product(loss, params, v, *args)
    assert error(H @ v, expected) < bound(precision, 1e-5)
    assert moves_in(H) == {"gathered", "summed"}


def test_pytorch(torch):
    torch.manual_seed(0)
    model = torch.nn.ModuleList(torch.nn.Linear(n * WIDTH, WIDTH) for n in (1, 2, 1))
    graph = (
        torch.tensor(normal(0, NODES, WIDTH)),
        *torch.tensor(np.stack([SOURCES, TARGETS])).long(),
    )

    def loss(model, x, sources, targets):
        x = model[0](x)
        ends = torch.cat([x[sources], x.index_select(0, targets)], -1)
        return x.index_add(0, targets, model[2](model[1](ends).tanh())).sin().sum()

    H = hvp.Hessian(loss, model, *graph, precision="highest")
    v = torch.randn(H.shape[0])
    reference = hvp.Hessian(loss, model, *graph, method="pytorch", precision="highest")
    assert error(H @ v, reference @ v) < 1e-5
    assert moves_in(H) == {"gathered", "summed"}
