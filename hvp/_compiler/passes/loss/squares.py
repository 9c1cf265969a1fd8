"""Squares of a modulus or a norm, which are smooth at zero although their parts are not.

There JAX gives the square of a complex modulus no curvature, and that of a norm NaN.
"""

import jax
import jax.numpy as jnp

from hvp._compiler.ir.graph import Equation, is_real
from hvp._compiler.ir.patterns import Matcher, constant, named, one_of, op, such_that
from hvp._compiler.passes.loss.substitution import PatternRule, Substitute, Values

_ROOT = named("root", one_of(op("abs"), op("sqrt")))
_SQUARE = one_of(
    op("square", _ROOT),
    such_that(lambda x: x.equation and x.equation.params.get("y") == 2, op("integer_pow", _ROOT)),
    op("pow", _ROOT, constant(2)),
    op("mul", _ROOT, _ROOT),
)


def _find(matcher: Matcher, equation: Equation) -> Substitute | None:
    (out,) = equation.outvars
    match = matcher.match(_SQUARE, out)
    if not match or not is_real(out) or not all(map(match["root"].is_same, match.all("root"))):
        return None
    root = match["root"]
    (inner,) = root.equation.invars
    if root.equation.primitive.name == "abs" and is_real(inner):
        return None

    def compute(values: Values) -> jax.Array:
        x = values[inner]
        square = _unless_negative(x) if is_real(inner) else x.real**2 + x.imag**2
        return root.arrange(square).astype(out.aval.dtype)

    return Substitute("square of a norm kept smooth at zero", compute)


def _unless_negative(x: jax.Array) -> jax.Array:
    """Where there is no root, the value and its derivatives stay NaN."""
    return x * jnp.where(x < 0, jnp.nan, 1).astype(x.dtype)


RULES = (PatternRule(("square", "integer_pow", "pow", "mul"), _find),)
