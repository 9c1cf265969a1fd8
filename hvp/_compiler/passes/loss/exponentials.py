"""Recognizing a sum of exponentials, and the softmax or log-softmax that is built on it."""

from collections.abc import Iterator
from dataclasses import dataclass

from hvp._compiler.ir.graph import Atom, is_real
from hvp._compiler.ir.patterns import (
    Match,
    Matcher,
    Pattern,
    View,
    constant,
    in_place,
    named,
    one_of,
    op,
    repeated,
    such_that,
    through,
)
from hvp._compiler.ir.strides import Strides


def _masked_or_weighted(inner: Pattern) -> Pattern:
    term = named("term", inner)
    return one_of(
        op("select_n", named("keep", such_that(_is_boolean)), constant(0), term),
        op("select_n", named("drop", such_that(_is_boolean)), term, constant(0)),
        op("mul", named("weight"), term),
    )


def _is_boolean(view: View) -> bool:
    return bool(view.atom.aval.dtype == bool)


def _is_reciprocal(view: View) -> bool:
    return view.equation is not None and view.equation.params.get("y") == -1


_TERMS = named("term", repeated(_masked_or_weighted, op("exp", named("exponent")), most=3))
_PLAIN_SUM = named("sum", op("reduce_sum", _TERMS))
SUM = one_of(_PLAIN_SUM, op("add", _PLAIN_SUM, named("extra")))
"""Σ weight·exp(exponent) over the entries that the masks keep, plus an optional extra term."""

_TOTAL = named("total", SUM)
LOG_SUM = op("log", one_of(_TOTAL, named("abs", in_place(op("abs", _TOTAL)))))

_RECIPROCAL = one_of(
    op("div", constant(1), _TOTAL), such_that(_is_reciprocal, op("integer_pow", _TOTAL))
)
_QUOTIENT = one_of(
    op("div", named("numerator"), _TOTAL),
    op("mul", named("numerator"), named("outer", _RECIPROCAL)),
)
_LOG = named("log", LOG_SUM)
_DIFFERENCE = op(
    "sub", named("logits"), one_of(_LOG, named("outer", op("add", _LOG, named("shift"))))
)


@dataclass(frozen=True)
class ExponentialSum:
    """A match of `SUM`. Its *frame* is the shape of the array that is summed."""

    match: Match

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(self.match["sum"].equation.params["axes"])

    @property
    def frame(self) -> tuple[int, ...]:
        return self.match["term"].strides.shape

    @property
    def exponent(self) -> View:
        return self.match["exponent"]

    @property
    def is_worthwhile(self) -> bool:
        """An extra term must have one entry for each sum, and each sum several terms."""
        sums = self.match["sum"]
        terms = self.match["term"].atom.aval.size
        is_plain = "extra" not in self.match or _keeps_order(sums)
        return is_plain and terms > sums.source.aval.size > 0 and is_real(self.exponent.atom)

    def factors(self) -> Iterator[tuple[str, View, list[View]]]:
        """Each mask, weight and the exponent, with the views that take it into the frame."""
        views: list[View] = []
        for name, view in self.match.parts:
            if name == "term":
                views = [view, *views]
            elif name in ("keep", "drop", "weight", "exponent"):
                yield name, view, views

    def shift_in(self, matcher: Matcher) -> tuple[View, View] | None:
        """x and m, if the exponent is x − m and m is the same for all terms of a sum."""
        if not all(view.is_in_place for view in (*self.match.all("term"), self.exponent)):
            return None
        found = matcher.match(op("sub", named("x"), named("m")), self.exponent)
        if found and found["m"].strides.is_constant_along(self.axes):
            return found["x"], found["m"]
        return None

    def is_spread_back(self, *views: View) -> bool:
        """Whether the views, outermost first, give each term its own sum, in the frame's order."""
        kept = [axis for axis in range(len(self.frame)) if axis not in self.axes]
        expected = Strides.of(self.match["sum"].source.aval.shape).broadcast(self.frame, kept)
        strides = through(views)
        return strides is not None and strides.reshaped(self.frame) == expected


def find_softmax(matcher: Matcher, value: Atom | View) -> tuple[ExponentialSum, bool] | None:
    """The sum by which a value's terms are divided, and whether its masks apply to them too."""
    for match in matcher.matches(_QUOTIENT, value):
        found, numerator = ExponentialSum(match), match["numerator"]
        if not found.is_worthwhile or not found.is_spread_back(*_views_of_total(match, "outer")):
            continue
        terms, strides = match.all("term"), numerator.strides.reshaped(found.frame)
        if numerator.source is terms[0].source and strides == terms[0].strides:
            return found, True
        # jax.nn.softmax(where=) masks the sum, and then the quotient.
        is_bare = numerator.source is terms[-1].source and "weight" not in match
        if is_bare and all(x.is_in_place for x in terms) and strides == terms[-1].strides:
            return found, False
    return None


def find_log_softmax(matcher: Matcher, value: Atom | View) -> ExponentialSum | None:
    """The sum in z − log Σ exp(z), or in x − (log Σ exp(x − m) + m)."""
    for match in matcher.matches(_DIFFERENCE, value):
        found, logits = ExponentialSum(match), match["logits"]
        if not found.is_worthwhile or not all(x.is_in_place for x in match.all("term")):
            continue
        if not found.is_spread_back(*_views_of_total(match, "outer", "log")):
            continue
        if "shift" not in match:
            if logits.is_same(found.exponent):
                return found
        elif parts := found.shift_in(matcher):
            x, m = parts
            is_same_shift = match["shift"].source is m.source
            is_lined_up = through([match["outer"], match["shift"]]) == m.strides
            if logits.is_same(x) and is_same_shift and is_lined_up:
                return found
    return None


def _views_of_total(match: Match, *outer: str) -> list[View]:
    return [*match.all(*outer), match["total"], *([match["sum"]] if "extra" in match else [])]


def _keeps_order(view: View) -> bool:
    shape = view.source.aval.shape
    return view.strides.reshaped(shape) == Strides.of(shape)
