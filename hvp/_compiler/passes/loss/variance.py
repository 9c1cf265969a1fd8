"""The variance in LayerNorm, BatchNorm and their like, taken about the mean and in one pass.

Flax computes mean(x²) − mean(x)², which loses its digits when the mean is large. Σc², with
c = x − mean(x), does not, but its tangent Σ2cċ has to wait for the tangent of the mean. As Σc = 0,
that tangent is also Σ2cẋ, which can be summed in the same pass as Σẋ.

The gradient relies on Σc = 0 too, so its tangent needs Σċ = 0. With inputs of a large mean m, the
rounding of mean(ẋ) would spoil that, and give an error of m²·eps. So there ċ is centred again. Only
the backward pass waits for that sum, which can share a pass with another.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive
from jax.interpreters import ad, batching, mlir

from hvp._compiler.ir.graph import Equation, is_real
from hvp._compiler.ir.patterns import Matcher, View, through
from hvp._compiler.ir.primitives import SQUARED_DEVIATION
from hvp._compiler.ir.strides import Strides
from hvp._compiler.passes.loss.substitution import PatternRule, Substitute, Values

_DESCRIPTION = "variance taken about the mean in one pass"

# c²/2, from x and c. Its derivative is right only under a sum over the axes of the mean.
_squared_deviation = Primitive(SQUARED_DEVIATION)
_squared_deviation.def_impl(lambda x, c: lax.square(c) / 2)
_squared_deviation.def_abstract_eval(lambda x, c: c)
ad.defjvp(_squared_deviation, lambda dx, x, c: lax.mul(dx, c), None)
batching.defbroadcasting(_squared_deviation)
mlir.register_lowering(_squared_deviation, mlir.lower_fun(_squared_deviation.impl, False))


class _Mean(NamedTuple):
    terms: View
    axes: tuple[int, ...]
    views: tuple[View, ...]  # from its reader to the sum

    @property
    def length(self) -> int:
        return math.prod(self.terms.strides.shape[axis] for axis in self.axes)

    def _of(self, x: jax.Array) -> jax.Array:
        return lax.expand_dims(x.sum(self.axes) / self.length, self.axes)

    def _roughly_centred(self, values: Values) -> tuple[jax.Array, jax.Array]:
        """Also gives its mean, which is zero but for the rounding of a large one."""
        x = values[self.terms.atom]
        # XLA computes c in several kernels, and some would subtract the mean without rounding it.
        bits = jnp.finfo(x.dtype)
        c = x - lax.reduce_precision(self._of(x), bits.nexp, bits.nmant - 1)
        return c, self._of(c)

    def centred(self, values: Values) -> jax.Array:
        c, rest = self._roughly_centred(values)
        return c - lax.stop_gradient(rest)

    def squared_deviations(self, values: Values) -> jax.Array:
        c, rest = self._roughly_centred(values)
        return 2 * _squared_deviation.bind(values[self.terms.atom], c - rest).sum(self.axes)


def _operands(matcher: Matcher, view: View, *primitives: str) -> list[View]:
    is_found = view.equation is not None and view.equation.primitive.name in primitives
    return matcher.operands(view.equation) if is_found else []


def _is_number(view: View, value: float) -> bool:
    is_literal = isinstance(view.source, Literal) and np.ndim(view.source.val) == 0
    return is_literal and view.source.val == np.asarray(value, view.source.aval.dtype)


def _base_of_square(matcher: Matcher, view: View) -> View | None:
    operands = _operands(matcher, view, "square", "integer_pow", "pow", "mul")
    if len(operands) == 1:
        return operands[0] if view.equation.params.get("y", 2) == 2 else None
    if operands and view.equation.primitive.name == "pow":
        return operands[0] if _is_number(operands[1], 2) else None
    return operands[0] if operands and operands[0].is_same(operands[1]) else None


def _mean(matcher: Matcher, view: View) -> _Mean | None:
    quotient, product = (_operands(matcher, view, name) for name in ("div", "mul"))
    for total, factor in filter(None, (quotient, product, product[::-1])):
        for terms in _operands(matcher, total, "reduce_sum"):
            mean = _Mean(terms, tuple(total.equation.params["axes"]), (view, total))
            is_usable = mean.length > 1 and is_real(terms.atom)
            if is_usable and _is_number(factor, mean.length if quotient else 1 / mean.length):
                return mean
    return None


def _subtracted_mean(matcher: Matcher, view: View) -> _Mean | None:
    """The mean in x − mean(x)."""
    x, subtracted = _operands(matcher, view, "sub") or (None, None)
    if x is None or subtracted is None or not (mean := _mean(matcher, subtracted)):
        return None
    shape = x.strides.shape
    kept = [axis for axis in range(len(shape)) if axis not in mean.axes]
    spread = Strides.of([shape[axis] for axis in kept]).broadcast(shape, kept)
    return mean if x.is_same(mean.terms) and through(mean.views) == spread else None


def _centring(matcher: Matcher, equation: Equation) -> Substitute | None:
    """Only spells it as the variance does, so that the two share one array."""
    (out,) = equation.outvars
    mean = _subtracted_mean(matcher, matcher.view(out))
    return mean and Substitute(None, lambda values: mean.centred(values).astype(out.aval.dtype))


def _sum_of_squares(matcher: Matcher, equation: Equation) -> Substitute | None:
    (out,), (squares,) = equation.outvars, matcher.operands(equation)
    base = _base_of_square(matcher, squares)
    mean = _subtracted_mean(matcher, base) if base else None
    if not base or not mean or set(mean.axes) != set(equation.params["axes"]):
        return None
    if through([squares, base]) != Strides.of(base.source.aval.shape):
        return None
    return Substitute(_DESCRIPTION, lambda x: mean.squared_deviations(x).astype(out.aval.dtype))


def _difference_of_moments(matcher: Matcher, equation: Equation) -> Substitute | None:
    (out,), (left, right) = equation.outvars, matcher.operands(equation)
    second, root = _mean(matcher, left), _base_of_square(matcher, right)
    if not second or not root or not (first := _mean(matcher, root)):
        return None
    x = _base_of_square(matcher, second.terms)
    if not x or not x.is_same(first.terms) or not second.terms.is_in_place:
        return None
    places = {through(second.views), through([right, *first.views])}
    if set(first.axes) != set(second.axes) or places != {Strides.of(out.aval.shape)}:
        return None

    def compute(values: Values) -> jax.Array:
        variance = first.squared_deviations(values) / first.length
        return variance.reshape(out.aval.shape).astype(out.aval.dtype)

    return Substitute(_DESCRIPTION, compute)


RULES = (
    PatternRule(("sub",), _centring),
    PatternRule(("sub",), _difference_of_moments),
    PatternRule(("reduce_sum",), _sum_of_squares),
)
