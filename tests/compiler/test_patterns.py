"""The pattern matcher, and the strides with which it follows entries through rearrangements."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hvp._compiler.ir.graph import trace
from hvp._compiler.ir.patterns import Matcher, constant, named, op
from hvp._compiler.ir.strides import Strides
from hvp._compiler.passes.loss.exponentials import find_softmax


def matcher_of(function, *shapes):
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    matcher = Matcher(trace(lambda *arrays: [function(*arrays)], types))
    return matcher, matcher.graph.outputs[0]


def entries(strides):
    """The flat index in the source of each entry."""
    index = np.zeros((), int)
    for length, stride in (run for axis in strides.axes for run in axis):
        index = np.add.outer(index, stride * np.arange(length))
    return index.reshape(strides.shape)


@pytest.mark.parametrize("seed", range(30))
def test_strides_follow_numpy(seed):
    rng = np.random.default_rng(seed)
    array, strides = np.arange(24).reshape(2, 3, 4), Strides.of((2, 3, 4))
    for step in rng.integers(3, size=6):
        if step == 0:
            order = rng.permutation(array.ndim)
            array, strides = array.transpose(order), strides.transposed(order)
        elif step == 1:
            shape = (2, *array.shape)
            strides = strides.broadcast(shape, range(1, len(shape)))
            array = np.broadcast_to(array, shape)
        else:
            shape = array.reshape(rng.choice([1, 2, 3, 4, 6]), -1, rng.choice([1, 2])).shape
            if reshaped := strides.reshaped(shape):
                array, strides = array.reshape(shape), reshaped
        np.testing.assert_array_equal(entries(strides), array)


def test_equal_arrangements_have_equal_strides():
    plain = Strides.of((2, 3, 4))
    assert plain.reshaped((6, 4)).transposed((1, 0)).reshaped((4, 2, 3)) == plain.transposed(
        (2, 0, 1)
    )
    assert Strides.of((2, 3)).transposed((1, 0)).reshaped((2, 3)) is None


def test_a_dense_layer_is_found_through_calls_casts_and_transposes():
    @jax.jit
    def layer(x, w, b):
        return b[None] + jax.jit(jnp.dot)(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16).T).astype(
            "f"
        )

    matcher, out = matcher_of(layer, (5, 3), (4, 3), (4,))
    match = matcher.match(op("add", op("dot_general", named("x"), named("w")), named("b")), out)
    assert tuple(match[name].source for name in "xwb") == matcher.graph.inputs
    assert match["x"].is_in_place
    assert match["w"].strides.place_of((4, 3), 0) == 1
    assert match["b"].strides.is_constant_along([0])
    assert not match["b"].strides.is_constant_along([1])


def test_a_body_that_is_called_twice_has_two_results():
    double = jax.jit(lambda x: x * 2)
    matcher, out = matcher_of(lambda x, y: double(x) - double(y), (3,), (3,))
    match = matcher.match(op("sub", *(op("mul", constant(2), named(x)) for x in "xy")), out)
    assert (match["x"].source, match["y"].source) == matcher.graph.inputs


def test_rounding_to_eight_bits_is_not_skipped():
    matcher, out = matcher_of(lambda x: jnp.exp(x).astype(jnp.float8_e4m3fn).astype("f"), (3,))
    assert matcher.match(op("exp"), out) is None


def test_attention_with_grouped_heads_is_a_softmax_between_two_matmuls():
    def attend(q, k, v):
        scores = jnp.einsum("gmtf,gsf->gmts", q, k).reshape(4, 5, 5)
        weights = jnp.exp(scores) / jnp.exp(scores).sum(2)[..., None]
        return jnp.einsum("gmts,gsf->gmtf", weights.reshape(2, 2, 5, 5), v)

    matcher, out = matcher_of(attend, (2, 2, 5, 3), (2, 5, 3), (2, 5, 3))
    operands = matcher.match(op("dot_general", named("side"), named("side")), out).all("side")
    (found,) = (result[0] for view in operands if (result := find_softmax(matcher, view)))
    assert found.axes == (2,)
    assert matcher.match(op("dot_general"), found.exponent) is not None
