"""Saturating functions as one primitive, whose slopes are computed from the argument.

A `custom_jvp` would not do: some JAX releases drop its rule inside `scan` after one derivative.
"""

from collections.abc import Callable

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from hvp._compiler.ir.primitives import SATURATING

_Function = Callable[[jax.Array], jax.Array]
_saturating = Primitive(SATURATING)


def _primitive(function: str) -> _Function:
    return lambda x: _saturating.bind(x, function=function)


sigmoid, _sigmoid_slope = _primitive("sigmoid"), _primitive("sigmoid_slope")
tanh, _tanh_slope = _primitive("tanh"), _primitive("tanh_slope")
softplus_of_negative = _primitive("softplus")  # would overflow for a large argument
expm1 = _primitive("expm1")


def _bell(x: jax.Array) -> jax.Array:
    """σ(x)·σ(−x)."""
    small = lax.exp(-lax.abs(x))
    return small / lax.square(1 + small)


# Second derivatives are products of a value and a slope, so only those two need to be kept.
_VALUE_AND_DERIVATIVE: dict[str, tuple[_Function, _Function]] = {
    "sigmoid": (lax.logistic, _sigmoid_slope),
    "sigmoid_slope": (_bell, lambda x: _sigmoid_slope(x) * (1 - 2 * sigmoid(x))),
    "tanh": (lax.tanh, _tanh_slope),
    "tanh_slope": (lambda x: 4 * _bell(2 * x), lambda x: _tanh_slope(x) * (-2 * tanh(x))),
    "softplus": (lambda x: lax.log1p(lax.exp(x)), sigmoid),
    "expm1": (lax.expm1, lax.exp),
}


def _value(x: jax.Array, *, function: str) -> jax.Array:
    return _VALUE_AND_DERIVATIVE[function][0](x)


def _tangent(dx: jax.Array, x: jax.Array, *, function: str) -> jax.Array:
    return lax.mul(dx, _VALUE_AND_DERIVATIVE[function][1](x))


_saturating.def_impl(_value)
_saturating.def_abstract_eval(lambda x, **_: x)
ad.defjvp(_saturating, _tangent)
batching.defvectorized(_saturating)
mlir.register_lowering(_saturating, mlir.lower_fun(_value, multiple_results=False))
