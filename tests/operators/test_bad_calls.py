"""A wrong call raises before anything compiles, and says what to change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from tests.oracles import predict, small_network, squared_loss

PARAMS, X, Y = jax.device_get(small_network())
V = np.ones(24, np.float32)
MASK = dict.fromkeys(PARAMS, True)


def product(loss=squared_loss, params=PARAMS, v=V, **options):
    return hvp.hvp(loss, params, v, X, Y, **options)


def operator(**options):
    return hvp.Hessian(squared_loss, PARAMS, X, Y, **options)


CASES = [
    (lambda: product(v=V[:23]), ValueError, r"shape \(23,\), but 24 entries"),
    (lambda: product(v=V[:, None]), ValueError, r"shape \(24, 1\)"),
    (lambda: product(v=V.astype(complex)), TypeError, "real numbers"),
    (lambda: product(v=None), TypeError, "is a NoneType"),
    (lambda: product(v={"w1": PARAMS["w1"]}), ValueError, "lacks 'b1', 'w2'"),
    (lambda: product(v=PARAMS | {"w3": V}), ValueError, "has 'w3', which params has not"),
    (lambda: product(v=PARAMS | {"w1": PARAMS["w1"].T}), ValueError, r"'w1'.*\(4, 3\).*\(3, 4\)"),
    (lambda: product(v=PARAMS | {"w1": "text"}), TypeError, "'w1' of v must be an array"),
    (lambda: product(loss=0.5), TypeError, "loss must be a function"),
    (lambda: product(loss=lambda p, x, y: predict(p, x)), TypeError, r"\(12, 2\). Reduce it"),
    (lambda: product(loss=lambda p, x, y: p["b1"][:1]), TypeError, r"scalar.*\(1,\)"),
    (lambda: product(loss=lambda *a: (squared_loss(*a), 1)), TypeError, "has_aux=True"),
    (lambda: product(loss=lambda *a: None), TypeError, "returned None"),
    (lambda: product(loss=lambda *a: jnp.int32(1)), TypeError, "floating-point scalar"),
    (
        lambda: product(loss=lambda *a: squared_loss(*a).astype(np.complex64)),
        TypeError,
        "complex64",
    ),
    (lambda: product(has_aux=True), TypeError, "must return a pair"),
    (lambda: product(has_aux="yes"), TypeError, "has_aux must be True or False"),
    (lambda: product(precision="high"), ValueError, "'highest', 'mixed', 'fast' or None"),
    (lambda: product(method="exact"), ValueError, "'finite_difference'"),
    (lambda: product(params={"w": np.ones(2, np.complex64)}), TypeError, "'w'.*complex64.*real"),
    (lambda: product(params={"n": np.arange(3), "a": 1}), ValueError, "no floating-point"),
    (lambda: product(wrt="Dense_9/*"), ValueError, "matches no leaf.*'b1', 'w1', 'w2'"),
    (lambda: product(wrt=["w1", "typo"]), ValueError, "'typo' matches no leaf"),
    (lambda: product(wrt=[]), ValueError, "selects no entry"),
    (lambda: product(wrt=dict.fromkeys(PARAMS, False)), ValueError, "selects no entry"),
    (lambda: product(wrt={"w1": True}), ValueError, "nothing about leaf 'b1'"),
    (lambda: product(wrt=MASK | {"w9": True}), ValueError, "has 'w9'"),
    (lambda: product(wrt=MASK | {"w1": np.ones(4)}), TypeError, "'w1' is not boolean"),
    (lambda: product(wrt=MASK | {"w1": np.ones(3, bool)}), ValueError, "does not broadcast"),
    (lambda: jax.jit(lambda m: product(wrt=MASK | {"b1": m}))(V[:4] > 0), TypeError, "concrete"),
    (lambda: operator(memory_limit="6 gigs"), ValueError, "such as '6GiB'"),
    (lambda: operator(memory_limit=-1), ValueError, "positive number of bytes"),
    (lambda: operator(memory_limit=True), TypeError, "memory_limit"),
    (lambda: hvp.GaussNewton(predict, lambda z, x: z, PARAMS, X), TypeError, "criterion must"),
    (lambda: hvp.GaussNewton(lambda p: 3, jnp.sum, PARAMS), TypeError, "forward must return"),
    (lambda: hvp.EmpiricalFisher(squared_loss, PARAMS, X, Y), TypeError, "one.*loss an example"),
    (lambda: hvp.as_operator(np.ones((2, 3))), ValueError, "square"),
    (lambda: hvp.as_operator(np.eye(2), 3), ValueError, "n is 3"),
    (lambda: hvp.as_operator(np.eye(2), dtype=np.int32), ValueError, "float32 or float64"),
    (lambda: hvp.as_operator(np.eye(2), dtype=np.float64), ValueError, "jax_enable_x64"),
    (lambda: hvp.as_operator(jnp.sin), TypeError, "size of its vectors"),
    (lambda: hvp.as_operator(lambda v: v[:2], 3), ValueError, "function's result has shape"),
    (lambda: hvp.as_operator(np.asarray, 3), TypeError, "traceable=False"),
    (lambda: hvp.as_operator("matrix"), TypeError, "got a str"),
]


@pytest.mark.parametrize(("call", "kind", "message"), CASES, ids=[case[2] for case in CASES])
def test_a_wrong_call_is_refused_before_compiling(call, kind, message, compilations):
    with pytest.raises(kind, match=message):
        call()
    assert compilations == []


def test_a_closed_over_reference_is_refused():
    scale = jax.new_ref(jnp.ones(()))
    with pytest.raises(TypeError, match=r"ref\[\.\.\.\], as an argument"):
        hvp.hvp(lambda w: scale[...] * jnp.sum(w**2), V, V)


def test_an_error_in_the_loss_comes_through_unchanged():
    def loss(w):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        hvp.hvp(loss, V, V)
