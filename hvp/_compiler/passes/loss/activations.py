"""Sigmoid, tanh and softplus, with derivatives that stay accurate when they saturate.

JAX takes the slope of a sigmoid from its value y, as y·(1 − y), which is 0 once y rounds to 1.
Here slopes come from the argument. SiLU, GELU and binary cross-entropy are built from these.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from hvp._compiler.ir.calls import library_function
from hvp._compiler.ir.graph import Equation, is_real
from hvp._compiler.ir.patterns import Matcher, Pattern, constant, in_place, named, one_of, op
from hvp._compiler.ir.primitives import SATURATING
from hvp._compiler.passes.loss.substitution import PatternRule, Split, Substitute, Values

Pair = tuple[jax.Array, jax.Array]
_Function = Callable[[jax.Array], jax.Array]

# A `custom_jvp` would not do: some JAX releases drop its rule inside `scan` after one derivative.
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


def _logaddexp(given: Pair, own: Pair, unit: float = 1) -> Split:
    """The larger argument, and the remainder, which is computed from their `own` branches."""
    a, b = jnp.broadcast_arrays(*given)
    is_first = a > b
    gap = jnp.broadcast_to(own[0] - own[1], a.shape)
    gap = lax.select(is_first, -gap, gap)
    gap = lax.select((a == b) & ~lax.is_finite(a), lax.full_like(gap, -np.inf), gap)
    remainder = softplus_of_negative(gap * unit) / unit
    return Split(lax.select(is_first, a, b), remainder, additions=1)


def rewrite_logaddexp(matcher: Matcher, equation: Equation) -> Substitute | None:
    units = {"jax.logaddexp": 1.0, "jax.logaddexp2": float(np.log(2))}
    unit = units.get(library_function(equation) or "")
    if unit is None or not is_real(equation.outvars[0]):
        return None
    a, b = equation.invars

    def compute(values: Values) -> Split:
        own = values.on_own_branch(a), values.on_own_branch(b)
        return _logaddexp((values[a], values[b]), own, unit)

    return Substitute("softplus kept accurate when saturated", compute, (a, b))


def _of_one_argument(
    name: str, pattern: Pattern, function: Callable[[jax.Array, jax.Array], jax.Array | Split]
) -> Callable[[Matcher, Equation], Substitute | None]:
    """A rule for an elementwise pattern in "x". The function gets x, and x on its own branch."""

    def find(matcher: Matcher, equation: Equation) -> Substitute | None:
        (out,) = equation.outvars
        match = matcher.match(pattern, out)
        if not match or not is_real(out) or not all(map(match["x"].is_same, match.all("x"))):
            return None
        x, inner = match["x"].atom, match.all("inner")

        def compute(values: Values) -> jax.Array | Split:
            arrays = [values[x], values.on_own_branch(x)]
            for view in reversed(inner):
                arrays = [view.arrange(array) for array in arrays]
            return function(*(array.astype(out.aval.dtype) for array in arrays))

        branches = (x,) if name == "softplus" else ()
        return Substitute(f"{name} kept accurate when saturated", compute, branches, tuple(inner))

    return find


def _split_softplus(x: jax.Array, own: jax.Array) -> Split:
    zero = jnp.zeros_like(x)
    return _logaddexp((x, zero), (own, zero))


def _log_sigmoid(x: jax.Array, own: jax.Array) -> Split:
    large, small, additions = _split_softplus(-x, -own)
    return Split(-large, -small, additions)


_X, _ONE = named("x"), constant(1)
_EXP, _SIGMOID, _TANH, _ERF = (
    named("inner", op(name, _X)) for name in ("exp", "logistic", "tanh", "erf")
)
_ONE_PLUS_EXP = named("inner", op("add", _ONE, _EXP))
_BARE_EXP = in_place(op("exp", _X))
_EXP_OVER_ITS_SUM = op("div", _BARE_EXP, in_place(op("add", _ONE, _BARE_EXP)))
_SOFTPLUS = one_of(op("log1p", _EXP), op("log", _ONE_PLUS_EXP))
_LOG_COMPLEMENT = one_of(
    op("log", named("inner", op("sub", _ONE, _SIGMOID))),
    op("log1p", named("inner", op("neg", _SIGMOID))),
)

RULES = (
    PatternRule(("custom_jvp_call",), rewrite_logaddexp),
    *(
        PatternRule(primitives, _of_one_argument(name, pattern, function))
        for name, primitives, pattern, function in (
            ("softplus", ("log", "log1p"), _SOFTPLUS, _split_softplus),
            ("softplus", ("log",), op("log", _SIGMOID), _log_sigmoid),
            ("softplus", ("log", "log1p"), _LOG_COMPLEMENT, lambda x, y: _log_sigmoid(-x, -y)),
            ("sigmoid", ("logistic",), op("logistic", _X), lambda x, _: sigmoid(x)),
            ("sigmoid", ("sub",), op("sub", _ONE, _SIGMOID), lambda x, _: sigmoid(-x)),
            ("sigmoid", ("div",), op("div", _ONE, _ONE_PLUS_EXP), lambda x, _: sigmoid(-x)),
            ("sigmoid", ("div",), _EXP_OVER_ITS_SUM, lambda x, _: sigmoid(x)),
            ("expm1", ("expm1",), op("expm1", _X), lambda x, _: expm1(x)),
            ("erf", ("add",), op("add", _ONE, _ERF), lambda x, _: lax.erfc(-x)),
            ("tanh", ("tanh",), op("tanh", _X), lambda x, _: tanh(x)),
            ("tanh", ("add",), op("add", _ONE, _TANH), lambda x, _: 2 * sigmoid(2 * x)),
            ("tanh", ("sub",), op("sub", _ONE, _TANH), lambda x, _: 2 * sigmoid(-2 * x)),
        )
    ),
)
