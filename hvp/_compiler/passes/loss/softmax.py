"""Softmax, log-softmax and logsumexp, with derivatives that stay accurate when they saturate.

If one probability p is nearly 1, JAX's derivatives contain 1 − p, which rounding destroys. Here
each row's largest term, its *winner*, is kept apart from the sum of the others, so 1 − p is that
sum's share and nothing is subtracted.

The winner is read with a masked sum beside the sum of the others. XLA makes both in one pass over
the logits, and the mask comes from one index a row, so a product moves no more memory than before.

A sum that `psum` completes keeps JAX's accuracy, as does one that divides anything but its own
terms. In logsumexp(x) − x[y], the gradient is mended only if both terms are in the same body.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.ir.graph import Atom, Equation
from hvp._compiler.ir.interpreter import bind
from hvp._compiler.ir.patterns import Matcher, View, named, op
from hvp._compiler.passes.loss.exponentials import (
    LOG_SUM,
    SUM,
    ExponentialSum,
    find_log_softmax,
    find_softmax,
)
from hvp._compiler.passes.loss.substitution import PatternRule, Split, Substitute, Values

# A winner dominates if it is this many times the rest. Otherwise nothing cancels, and the usual
# formulas are the more accurate. No ratio of small integers, so that ties are far from the border.
_DOMINANCE = np.pi


class _Logarithm(NamedTuple):
    """log Σ = shift + remainder, where the shift is the winner's exponent if that dominates."""

    dominates: jax.Array
    shift: jax.Array
    remainder: jax.Array


class _Terms:
    """A sum of exponentials, as its winner and the rest. Sums keep their axes, with length 1."""

    def __init__(
        self,
        found: ExponentialSum,
        unshifted: View | None,
        values: Values,
        own_branch: bool = False,
    ) -> None:
        self.axes = found.axes
        self.dtype = np.float64 if found.exponent.atom.aval.dtype == np.float64 else np.float32
        masks, weights = [], []
        for name, view, outer in found.factors():
            array = _in_frame(values[view.atom], view, outer)
            if name == "exponent":
                self.given = self.exponent = array.astype(self.dtype)
                if own_branch:
                    array = _in_frame(values.on_own_branch(view.atom), view, outer)
                    self.exponent = array.astype(self.dtype)
            elif name == "weight":
                weights.append(array.astype(self.dtype))
            else:
                masks.append(array if name == "keep" else ~array)
        self.mask = functools.reduce(jnp.logical_and, masks) if masks else None
        weight = (
            _spread_like(functools.reduce(jnp.multiply, weights), self.given) if weights else None
        )

        # Before the largest logit is subtracted, the search shares the pass that finds that logit.
        score = self.given if unshifted is None else unshifted.arrange(values[unshifted.source])
        score = lax.stop_gradient(score)
        if weight is not None:
            score = score.astype(self.dtype) + jnp.log(jnp.abs(lax.stop_gradient(weight)))
        self.is_winner = self.masked(_first_largest(self.masked(score, -np.inf), self.axes), False)

        hidden = _where(self.is_winner, -np.inf, jnp.zeros_like(self.exponent))
        self.others = lax.exp(self.exponent + hidden)
        self.winner_exponent, self.winner_weight = self.at_winner(self.exponent), None
        if weight is not None:
            self.others, self.winner_weight = self.others * weight, self.at_winner(weight)
        elif masks:  # 0 where a row is masked whole
            self.winner_weight = self.is_winner.any(self.axes, keepdims=True).astype(self.dtype)
        self.rest = self.masked(self.others).sum(self.axes, keepdims=True)
        if "extra" in found.match:
            extra = found.match["extra"]
            spread = extra.arrange(values[extra.source]).astype(self.dtype)
            self.rest = self.rest + spread.reshape(self.rest.shape)

    def masked(self, array: jax.Array, fill: float = 0) -> jax.Array:
        return array if self.mask is None else _where(self.mask, array, fill)

    def at_winner(self, array: jax.Array) -> jax.Array:
        return _where(self.is_winner, array, 0).sum(self.axes, keepdims=True)

    def _winner(self, exponent: jax.Array) -> jax.Array:
        power = lax.exp(exponent)
        return power if self.winner_weight is None else power * self.winner_weight

    def _size_and_dominance(self) -> tuple[jax.Array, jax.Array]:
        winner, rest = lax.stop_gradient((self._winner(self.winner_exponent), self.rest))
        dominates = (lax.abs(winner) > _DOMINANCE * lax.abs(rest)) & lax.is_finite(winner)
        return lax.abs(winner + rest), dominates

    def softmax(self, is_masked: bool) -> jax.Array:
        size, dominates = self._size_and_dominance()
        # Second derivatives hold the sum's third power, so it is scaled to 1 first.
        scale = 1 / size
        winner, rest = self._winner(self.winner_exponent) * scale, self.rest * scale
        inverse = lax.reciprocal(winner + rest)
        share = lax.select(dominates, 1 - rest * inverse, winner * inverse)
        others = self.masked(self.others) if is_masked else self.others
        return _where(self.is_winner, share, others * (inverse * scale))

    def logarithm(self, of_magnitude: bool) -> _Logarithm:
        size, dominates = self._size_and_dominance()
        level = jnp.log(_where((size > 0) & lax.is_finite(size), size, 1))
        shift = lax.select(dominates, self.winner_exponent, level)
        winner = self._winner(_where(dominates, 0, self.winner_exponent - level))
        rest = self.rest * lax.exp(-shift)
        base = lax.select(dominates, winner, winner + rest)
        excess = _where(dominates, rest, 0)
        if self.winner_weight is not None:
            excess = excess / _where(dominates, winner, 1)
        remainder = lax.log(lax.abs(base) if of_magnitude else base) + lax.log1p(excess)
        return _Logarithm(dominates, shift, remainder)

    def split_logarithm(self, of_magnitude: bool) -> tuple[jax.Array, jax.Array]:
        """The shift, read from the exponent as the rest of the graph has it, and the remainder."""
        dominates, shift, remainder = self.logarithm(of_magnitude)
        return lax.select(
            dominates, self.at_winner(self.given), lax.stop_gradient(shift)
        ), remainder

    def log_softmax(self, of_magnitude: bool) -> jax.Array:
        dominates, shift, remainder = self.logarithm(of_magnitude)
        return _where(self.is_winner & dominates, 0, self.exponent - shift) - remainder


def _in_frame(array: jax.Array, view: View, outer: list[View]) -> jax.Array:
    array = jnp.broadcast_to(array, view.strides.shape)
    for term in outer:
        array = term.arrange(array)
    return array


def _where(mask: jax.Array, chosen: jax.Array | float, other: jax.Array | float) -> jax.Array:
    """`jnp.where` without its inner `jit`, which is slow to differentiate."""
    whole = max((x for x in (chosen, other) if isinstance(x, jax.Array)), key=jnp.size)

    def spread(x: jax.Array | float) -> jax.Array:
        if not isinstance(x, jax.Array):
            return lax.full_like(whole, x)
        return x if x is whole else _spread_like(x, whole)

    return lax.select(spread(mask), spread(chosen), spread(other))


def _placement(array: jax.Array) -> jax.sharding.NamedSharding | None:
    """What an array that is combined with this one must be told about Explicit axes."""
    sharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None


def _spread_like(array: jax.Array, whole: jax.Array) -> jax.Array:
    return jnp.broadcast_to(array, whole.shape, out_sharding=_placement(whole))


def _first_largest(score: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """A mask with exactly one entry in each row, also where several are largest."""
    mask = None
    for axis in axes:
        candidates = score if mask is None else _where(mask, score, -np.inf)
        others = tuple(other for other in axes if other != axis)
        best = candidates.max(others, keepdims=True) if others else candidates
        index = lax.expand_dims(lax.argmax(best, axis, np.int32), [axis])
        places = lax.broadcasted_iota(np.int32, score.shape, axis, out_sharding=_placement(score))
        is_here = places == index
        mask = is_here if mask is None else mask & is_here
    assert mask is not None
    return mask


def _like(array: jax.Array, atom: Atom) -> jax.Array:
    return array.reshape(atom.aval.shape).astype(atom.aval.dtype)


def _unshifted(found: ExponentialSum, matcher: Matcher) -> View | None:
    parts = found.shift_in(matcher)
    return parts[0] if parts else None


def _log_of_sum(
    found: ExponentialSum, unshifted: View | None, values: Values, dtype: np.dtype
) -> Split:
    """In the arrangement in which the sum's reader has it."""
    total = found.match["total"]
    parts = _Terms(found, unshifted, values, own_branch=True).split_logarithm("abs" in found.match)
    large, small = (total.arrange(x.reshape(total.source.aval.shape)).astype(dtype) for x in parts)
    return Split(large, small, additions=2)  # the largest logit comes back, then the label's goes


def rewrite_softmax(matcher: Matcher, equation: Equation) -> Substitute | None:
    (out,) = equation.outvars
    if not (result := find_softmax(matcher, out)):
        return None
    found, is_masked = result
    unshifted = _unshifted(found, matcher)
    return Substitute(
        "softmax kept accurate when saturated",
        lambda values: _like(_Terms(found, unshifted, values).softmax(is_masked), out),
    )


def rewrite_log_softmax(matcher: Matcher, equation: Equation) -> Substitute | None:
    (out,) = equation.outvars
    if not (found := find_log_softmax(matcher, out)):
        return None
    unshifted, of_magnitude = _unshifted(found, matcher), "abs" in found.match
    is_private = all(map(matcher.has_one_reader, found.match.all("outer")))
    return Substitute(
        "log-softmax kept accurate when saturated",
        lambda values: _like(_Terms(found, unshifted, values).log_softmax(of_magnitude), out),
        covers=(found.match["log"],) if is_private else (),
    )


def rewrite_logsumexp(matcher: Matcher, equation: Equation) -> Substitute | None:
    (out,) = equation.outvars
    match = matcher.match(LOG_SUM, out)
    if not match or not (found := ExponentialSum(match)).is_worthwhile:
        return None
    unshifted = _unshifted(found, matcher)
    return Substitute(
        "softmax normalizer (logsumexp) kept accurate when saturated",
        lambda values: _log_of_sum(found, unshifted, values, out.aval.dtype),
        branches=(found.exponent.atom,),
    )


_QUOTIENT = op("log", named("quotient", op("div", named("numerator"), named("denominator"))))
_EXPONENTIAL = op("exp", named("exponent"))


def rewrite_log_of_quotient(matcher: Matcher, equation: Equation) -> Substitute | None:
    """log(exp(x[label]) / Σ exp(x)), with the label chosen before or after the exponential."""
    (out,) = equation.outvars
    if not (match := matcher.match(_QUOTIENT, out)) or find_softmax(matcher, match["quotient"]):
        return None
    below = matcher.match(named("total", SUM), match["denominator"])
    if not below or not (found := ExponentialSum(below)).is_worthwhile:
        return None
    above = _logarithm_of(matcher, match["numerator"], out.aval.dtype)
    if above is None or "weight" in below or "extra" in below:  # the sum might be negative
        return None
    unshifted = _unshifted(found, matcher)

    def compute(values: Values) -> jax.Array:
        large, small, _ = _log_of_sum(found, unshifted, values, out.aval.dtype)
        top = above.compute(values)
        assert top is not None
        if isinstance(top, Split):
            small, top = small - top.small, top.large
        return match["quotient"].arrange((top - large) - small)

    branches = (found.exponent.atom, *above.branches)
    return Substitute("log-softmax kept accurate when saturated", compute, branches)


def _logarithm_of(matcher: Matcher, view: View, dtype: np.dtype) -> Substitute | None:
    """For an exponential, entries gathered from one, or a sum of them."""
    if match := matcher.match(_EXPONENTIAL, view):
        exponent = match["exponent"].atom
        return Substitute("", lambda values: view.arrange(values[exponent]).astype(dtype))
    if match := matcher.match(op("gather", named("source"), named("indices")), view):
        gather, inner = view.equation, _logarithm_of(matcher, match["source"], dtype)
        fill = gather.params["fill_value"]
        if inner is None or inner.branches or not (fill is None or np.isnan(fill)):
            return None
        return Substitute(
            "",
            lambda values: view.arrange(
                bind(gather, [inner.compute(values), values[gather.invars[1]]])[0]
            ),
        )
    match = matcher.match(named("total", SUM), view)
    if not match or not (found := ExponentialSum(match)).is_worthwhile:
        return None
    unshifted = _unshifted(found, matcher)
    return Substitute(
        "", lambda values: _log_of_sum(found, unshifted, values, dtype), (found.exponent.atom,)
    )


RULES = (
    PatternRule(("div", "mul"), rewrite_softmax),
    PatternRule(("sub",), rewrite_log_softmax),
    PatternRule(("log",), rewrite_logsumexp),
    PatternRule(("log",), rewrite_log_of_quotient),
)
