"""A product does not rearrange what the linearization could have stored in the right layout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hvp
from hvp._compiler.config import Alignment, Target
from hvp._compiler.ir.dependence import downstream
from hvp._compiler.ir.graph import trace
from hvp._compiler.ir.interpreter import Interpreter
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.product.transposes import fold_transposes
from tests.compiler.cases import quick_and_system
from tests.oracles import error, exact_product, flat, normal, random_like, weights

pytestmark = pytest.mark.usefixtures("gpu_rewrites")


def checked_product(loss, params, *args):
    """The graph that runs for each vector, of a Hessian whose product is stock autodiff's."""
    H, v = hvp.Hessian(loss, params, *args, precision="highest"), random_like(params)
    assert error(H @ v, exact_product(loss, params, v, *args)) < 1e-5
    return H._source._linear_part.program.graph


def steps(graph, name):
    return [step for step in graph.equations if step.primitive.name == name]


def reads_only_the_linearization(graph, step):
    return downstream(graph, graph.vector).isdisjoint(step.outvars)


ATTENTIONS = {
    "heads inside": ("bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd", "bqhd", "bkhd"),
    "heads outside": ("bhqd,bhkd->bhqk", "bhqk,bhkd->bhqd", "bhqd", "bhkd"),
    "grouped": ("bqhgd,bkhd->bhgqk", "bhgqk,bkhd->bqhgd", "bqhgd", "bkhd"),
    "tokens last": ("dhbq,dhbk->hbqk", "hbqk,dhbk->dhbq", "dhbq", "dhbk"),
}


@pytest.mark.parametrize("spelling", quick_and_system(["heads inside"], list(ATTENTIONS)[1:]))
def test_attention_over_an_odd_length_has_aligned_stacks_of_matrices(spelling, configure):
    configure(batched_matmul=Alignment(1, 1, 9, 8))
    first, second, queries, keys = ATTENTIONS[spelling]
    sizes = {"b": 2, "h": 3, "g": 3, "q": 11, "k": 13, "d": 8}
    shapes = {"q": queries, "k": keys, "v": keys}
    params = {x: normal(ord(x), *map(sizes.get, axes)) for x, axes in shapes.items()}

    def loss(p):
        scores = jnp.einsum(first, p["q"], p["k"]) / 3
        return jnp.sum(jnp.sin(jnp.einsum(second, jax.nn.softmax(scores), p["v"])))

    graph = checked_product(loss, params)
    matmuls = steps(graph, "dot_general")
    assert len(matmuls) == 12
    for step in matmuls:
        assert step.params["dimension_numbers"][1] == ((0, 1), (0, 1))
        assert {11, 13}.isdisjoint(extent for x in step.invars for extent in x.aval.shape)
    assert not any(reads_only_the_linearization(graph, step) for step in steps(graph, "pad"))


def convolve(x, w, stride=1, groups=1):
    rank = x.ndim - 2
    return lax.conv_general_dilated(x, w, (stride,) * rank, "SAME", feature_group_count=groups)


def channels_first(p, x):
    rank, channel = x.ndim - 2, lambda a: a.reshape(1, -1, *[1] * (x.ndim - 2))
    h = jax.nn.silu(convolve(x, p["first"]) + channel(p["bias"]))
    h = h + jax.nn.relu(convolve(h, p["depthwise"], groups=5))
    h = jnp.tanh(h - h.mean((0, *range(2, x.ndim)), keepdims=True))
    window = (1, 1, *[2] * rank)
    h = lax.reduce_window(h, -np.inf, lax.max, window, window, "VALID")
    return jnp.sin(convolve(h, p["last"], stride=2))


def one_at_a_time(p, x):
    """As Equinox's layers are applied."""
    return jax.vmap(lambda image: channels_first(p, image[None])[0])(x)


IMAGES = {
    "2-d": (channels_first, (36, 40)),
    "under vmap": (one_at_a_time, (36, 40)),
    "1-d": (channels_first, (1440,)),
    "3-d": (channels_first, (12, 10, 12)),
}


@pytest.mark.parametrize("case", quick_and_system(["2-d"], list(IMAGES)[1:]))
def test_a_channels_first_network_keeps_its_activations_with_channels_last(case):
    network, extents = IMAGES[case]
    window = (3,) * len(extents)
    params = {
        "first": 0.3 * normal(0, 5, 2, *window),
        "bias": normal(1, 5),
        "depthwise": 0.3 * normal(2, 5, 1, *window),
        "last": 0.3 * normal(3, 3, 5, *window),
    }
    graph = checked_product(lambda p, x: network(p, x).mean(), params, normal(4, 4, 2, *extents))
    stored = [x.aval.shape for x in graph.inputs if x.aval.size == 4 * 5 * 1440]
    assert len(stored) >= 3, stored
    # relu's own rule is bound to its shape, and under vmap its result is one of those stored.
    misplaced = [shape for shape in stored if shape[-1] == extents[-1]]
    assert len(misplaced) <= (network is one_at_a_time), stored


@pytest.mark.parametrize("groups", [1, 2, 20])
def test_an_image_that_is_padded_at_one_end_is_stored_so(groups):
    params = weights(0, gain=(1, 1, 1, 40), kernel=(3, 3, 40 // groups, 40))

    def loss(p, x):
        numbers = ("NHWC", "HWIO", "NHWC")
        image = jnp.sin(x * p["gain"])
        y = lax.conv_general_dilated(
            image, p["kernel"], (2, 2), "SAME", None, None, numbers, groups
        )
        return jnp.mean(jnp.sin(y))

    graph = checked_product(loss, params, normal(1, 2, 8, 8, 40))
    assert (2, 9, 9, 40) in [x.aval.shape for x in graph.inputs]
    assert not any(reads_only_the_linearization(graph, step) for step in steps(graph, "pad"))


def test_the_gradients_of_weights_are_not_transposed():
    def loss(p, x):
        return jnp.sum(jnp.sin(jnp.tanh(x @ p["first"]) @ p["second"]))

    graph = checked_product(loss, weights(0, first=(3, 4), second=(4, 5)), normal(1, 2, 7, 3))
    assert not steps(graph, "transpose")


def stacked(a, b):
    return lax.dot_general(a, b, (((2,), (2,)), ((0,), (0,))))


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda a, b: [(stacked(a, b) + stacked(a * a, b) + stacked(a, -b)).mT], 0),
        (lambda a, b: [jnp.tensordot(a, b[0], (2, 1)).transpose(2, 0, 1)], 0),
        (lambda a, b: [jnp.tensordot(a, b[0], (2, 1)).transpose(2, 1, 0)], 1),
        (lambda a, b: [(y := stacked(a, b)).mT, y], 1),
        (lambda a, b: [(stacked(a, b) + stacked(a[:, :1], b)).mT], 1),
        (lambda a, b: [(stacked(a, b) + 1).mT], 1),
        (lambda a, b: [((y := stacked(a, b)) + y).mT], 1),
    ],
)
def test_only_a_transpose_that_matmuls_can_give_is_folded(function, left):
    arrays = normal(0, 2, 3, 4), normal(1, 2, 5, 4)
    folded = fold_transposes(trace(function, arrays), Context(Target.of()))
    assert len(steps(folded, "transpose")) == left
    found, expected = Interpreter()(folded, arrays), function(*map(jnp.asarray, arrays))
    assert [x.shape for x in found] == [x.shape for x in expected]
    assert error(flat(found), flat(expected)) < 1e-3
