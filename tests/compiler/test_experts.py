"""Grouped matmuls in tiles, against a loop over the groups in float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hvp
from benchmarks import workloads
from hvp._compiler import pipeline
from hvp._compiler.config import Target
from hvp._compiler.ir.graph import trace
from hvp._compiler.ir.interpreter import Interpreter
from hvp._compiler.ir.primitives import MATMULS
from hvp._compiler.passes.context import Context
from tests.compiler.cases import bound, quick_and_system
from tests.oracles import (
    dense_hessian,
    error,
    exact_product,
    normal,
    random_like,
    standard_promotion,
    weights,
)

ROWS = 40
X, PARAMS = normal(0, ROWS, 3), weights(1, gate=(4, 3, 6), up=(4, 3, 6), down=(4, 6, 3), scale=(6,))
PARAMS = {name: 2 * value for name, value in PARAMS.items()}
UNEVEN = np.int32([9, 0, 17, 11])
SIZES = [UNEVEN, *np.int32([[40, 0, 0, 0], [0, 0, 0, 40], [1, 1, 1, 37], [0, 1, 0, 0], [30] * 4])]


@pytest.fixture(autouse=True)
def with_short_tiles(configure):
    configure(rows_for_a_matrix=4)


def by_loop(sizes):
    """A `ragged_dot` for known sizes, which reads no row and no matrix that it does not need."""

    def dot(rows, matrices, _):
        edges = np.minimum([0, *np.cumsum(sizes)], len(rows))
        pairs = zip(itertools.pairwise(edges), matrices, strict=True)
        found = jnp.concatenate([rows[start:stop] @ matrix for (start, stop), matrix in pairs])
        return jnp.pad(found, [(0, len(rows) - len(found)), (0, 0)])

    return dot


def swiglu(dot, p, x, sizes):
    return dot(jax.nn.silu(dot(x, p["gate"], sizes)) * dot(x, p["up"], sizes), p["down"], sizes)


def joined(dot, p, x, sizes):
    gate, up = jnp.split(dot(x, jnp.concatenate([p["gate"], p["up"]], 2), sizes), 2, 1)
    return dot(jax.nn.relu(gate) * jnp.where(up > 0, up, 0) * p["scale"][None], p["down"], sizes)


def singular_at_zero(dot, p, x, sizes):
    h = dot(x, p["gate"], sizes)
    return dot(h * lax.rsqrt(jnp.sum(h * h, 1, keepdims=True)) * p["scale"][None], p["down"], sizes)


def across_rows(dot, p, x, sizes):
    h = jnp.cos(dot(x, p["gate"], sizes))
    return dot(h - h.mean(0, keepdims=True) + h[::-1], p["down"], sizes) + h[:, :3]


def in_a_scan(dot, p, x, sizes):
    step = jax.checkpoint(lambda x, _: (x + swiglu(dot, p, jnp.tanh(x), sizes), None))
    return lax.scan(step, x, length=2)[0]


def loss_of(layer, dot=lax.ragged_dot):
    return lambda p, x, sizes: jnp.sum(jnp.sin(layer(dot, p, x, sizes) + 1))


def expected_product(layer, sizes, x=X, params=PARAMS):
    return exact_product(loss_of(layer, by_loop(sizes)), params, random_like(params), x, sizes)


def tiled(function, *arrays):
    graph = trace(lambda *traced: [function(*traced)], arrays)
    return pipeline.run(pipeline.PREPARE, graph, Context(Target.of()))


@pytest.mark.parametrize(
    "layer", quick_and_system([swiglu, joined], [singular_at_zero, across_rows, in_a_scan])
)
def test_products_however_the_rows_are_routed(layer):
    for sizes in (
        SIZES if layer is swiglu else SIZES[3:4] if layer is singular_at_zero else [UNEVEN]
    ):
        H = hvp.Hessian(loss_of(layer), PARAMS, X, sizes, precision="highest")
        assert any("grouped matmul in tiles" in line for line in H.plan.rewrites)
        assert error(H @ random_like(PARAMS), expected_product(layer, sizes)) < 1e-5


def test_rows_in_no_group_are_not_read():
    def logarithmic(dot, p, x, sizes):
        return dot(jnp.log(dot(x, p["gate"], sizes) ** 2), p["down"], sizes)

    def product(sizes):
        x = np.where(np.arange(ROWS)[:, None] < sizes.sum(), X, np.nan)
        loss, v = loss_of(logarithmic), random_like(PARAMS)
        return hvp.hvp(loss, PARAMS, v, x, sizes, precision="highest")

    few = np.int32([2, 0, 1, 0])
    assert error(product(few), expected_product(logarithmic, few, X[:3])) < 1e-4
    assert not np.any(product(0 * few))


@pytest.mark.parametrize("layer", quick_and_system([swiglu], [singular_at_zero, in_a_scan]))
def test_float16(layer):
    sizes = np.int32([9, 0, 20, 11])
    H = hvp.Hessian(loss_of(layer), PARAMS, X, sizes, precision="fast")
    assert H.plan.arithmetic == "scaled float16"
    assert error(H @ random_like(PARAMS), expected_product(layer, sizes)) < bound("fast", 0)


def test_16_bit_weights():
    params, x = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), (PARAMS, X))
    H = hvp.Hessian(loss_of(swiglu), params, x, UNEVEN, precision="highest")
    assert error(H @ random_like(PARAMS), expected_product(swiglu, UNEVEN, x, params)) < 1e-5


def test_a_block_of_gauss_newton_products_over_batches():
    def forward(p, batch):
        return swiglu(lax.ragged_dot, p, *batch)

    def linearized(p):
        def mean_square(sizes):
            point = jax.tree.map(lambda x, like: x.astype(like.dtype), PARAMS, p)
            _, slopes = jax.jvp(lambda q: swiglu(by_loop(sizes), q, x, sizes), (point,), (p,))
            return jnp.mean(slopes**2)

        x = X.astype(np.float64)
        return sum(map(mean_square, SIZES[:2])) / 2

    batches = [(X, sizes) for sizes in SIZES[:2]]
    G = hvp.GaussNewton.from_batches(
        forward, lambda y, _: jnp.mean(y**2), PARAMS, batches, precision="highest"
    )
    block = normal(2, G.shape[0], 8)
    assert error(G @ block, dense_hessian(linearized, PARAMS) @ block) < 1e-5


@pytest.mark.system
@pytest.mark.parametrize(
    ("precision", "is_queued"), [("highest", False), ("highest", True), ("fast", True)]
)
def test_equal_blocks(configure, precision, is_queued):
    def blocks(dot, params, x, sizes):
        for p, own in zip(params, sizes, strict=True):
            x = x + swiglu(dot or by_loop(own), p, jnp.tanh(x), own)
        return x

    configure(fewest_equal_blocks=3, fewest_scanned_blocks=3, fewest_rolled_equations=0)
    configure(least_queued_work=0 if is_queued else np.inf)
    params = [weights(i, gate=(4, 3, 6), up=(4, 3, 6), down=(4, 6, 3)) for i in range(4)]
    H, v = (
        hvp.Hessian(loss_of(blocks), params, X, SIZES[:4], precision=precision),
        random_like(params),
    )
    assert "3 equal blocks handled as one" in H.plan.rewrites  # The first reads only data.
    expected = exact_product(lambda p, x: loss_of(blocks, None)(p, x, SIZES[:4]), params, v, X)
    assert error(H @ v, expected) < bound(precision, 1e-5)


@pytest.mark.newest
def test_the_benchmark_network_costs_its_own_matmuls(configure):
    configure(rows_for_a_matrix=256)
    shapes = (16384, 768), (16, 768, 1024), (16, 768, 1024), (16, 1024, 768)
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]

    def layer(x, gate, up, down, sizes):
        return swiglu(lax.ragged_dot, {"gate": gate, "up": up, "down": down}, x, sizes)

    graph = tiled(layer, *types, np.zeros(16, np.int32))
    assert not graph.contains("ragged_dot_general")
    assert 1 <= graph.multiplications(MATMULS) / (3 * 16384 * 768 * 1024) <= 1.5
    # The hidden values stay in the tiles.
    gathered = {x.outvars[0].aval.shape[1:] for x in graph.walk() if x.primitive.name == "gather"}
    assert (768,) in gathered
    assert (1024,) not in gathered


def test_matmuls_with_other_groups_do_not_share_tiles():
    def layer(x, sizes):
        h = jnp.sin(lax.ragged_dot(x, PARAMS["up"], sizes))
        return lax.ragged_dot(h, PARAMS["down"], sizes[::-1])

    (found,) = Interpreter()(tiled(layer, X, UNEVEN), [X, UNEVEN])
    assert error(found, layer(X, UNEVEN)) < bound("mixed", 1e-5)


@pytest.mark.newest
@pytest.mark.parametrize(
    ("left", "right", "dot", "ragged", "group", "is_tiled"),
    [
        ((3, ROWS), (5, 4, 3), (([0], [2]), ([], [])), 1, [1], True),
        ((2, 3, ROWS, 6), (3, 5, 4), (([1], [0]), ([], [])), 2, [2], True),
        ((ROWS, 3), (ROWS, 5), (([0], [0]), ([], [])), 0, [], False),
        ((2, ROWS, 3), (4, 2, 3, 5), (([2], [2]), ([0], [1])), 1, [0], False),
    ],
)
def test_other_orders_of_the_axes(left, right, dot, ragged, group, is_tiled):
    def multiply(x, w):
        numbers = lax.RaggedDotDimensionNumbers(dot, [ragged], group)
        return lax.ragged_dot_general(x, w, UNEVEN, numbers, precision="highest")

    arrays = normal(0, *left), normal(1, *right)
    graph = tiled(multiply, *arrays)
    assert graph.contains("ragged_dot_general") != is_tiled
    assert error(jax.jit(lambda: Interpreter()(graph, arrays)[0])(), multiply(*arrays)) < 1e-5


def test_an_offset_of_the_groups_is_left_to_jax():
    graph = tiled(lambda x: lax.ragged_dot(x, PARAMS["up"], UNEVEN, group_offset=(1,)), X)
    assert graph.contains("ragged_dot_general")


@pytest.mark.system
def test_the_benchmark_network():
    loss, params, *args = workloads.problem("experts", tiny=True, layers=2)
    with standard_promotion():
        H, v = hvp.Hessian(loss, params, *args, precision="highest"), random_like(params)
        assert error(H @ v, exact_product(loss, params, v, *args)) < 1e-5
