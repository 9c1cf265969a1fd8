"""The default weight of a batch: the count by which its loss divides, or else its leading size.

With that weight, the mean over batches is the loss of all the data, however they are split.

A weight is the count that the loss divides by: a sum over the batch such as `mask.sum()` or class
weights, a scalar that the batch holds, or the number of tokens or examples in a mean. Without one,
as with a count for each channel, it is the leading size. A batch whose count is 0 is left out.
"""

import math
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hvp._problems.batches.terms import Term
from hvp._runtime.frames import caller_level

_MOST_REMEMBERED = 64  # batches of different sizes, by which a term's numbers are understood
_RTOL = 1e-3  # A count may have been summed in low precision.
_POWERS = (1, -1, 2, -2)  # Residuals may be scaled by a root, before they are squared.
_FIX = "Pass weight=, a function from a batch to its count."
_OBSCURE = (
    "The loss divides a sum by a Python number that depends on the batch's values, such as a "
    "len(). Nothing shows that this counts the sum's terms, so the batches are weighted by their "
    "leading size. If it does, divide by mask.sum(), or pass weight=."
)
_DOUBTFUL = (
    "The batches are weighted by their leading size, but nothing shows that the loss divides by "
    f"that, and its examples may lie along another axis. {_FIX} If the loss sums over its batch, "
    'pass reduction="sum".'
)


class Reading(NamedTuple):
    """What was found in the loss of one batch."""

    terms: list[Term]
    sizes: frozenset[int]  # the leading sizes of its arrays
    given_numbers: frozenset[float] = frozenset()  # that Python took from the batch
    has_hidden_numbers: bool = False  # whether the batch's values may also have set others

    @property
    def size(self) -> float:
        return float(*self.sizes) if len(self.sizes) == 1 else math.nan


class _Numbers(NamedTuple):
    """The divisors of one term that are written into the computation."""

    values: tuple[float, ...] = ()
    of_means: frozenset[int] = frozenset()  # those that turn a sum into a mean
    outermost: frozenset[int] = frozenset()  # those that follow the last sum
    size: float = 0
    is_from_values: bool = False
    is_obscure: bool = False
    length: float = 1  # the number of entries that are summed
    has_unread: bool = False
    scales: tuple[float, ...] = ()  # of the whole loss


@dataclass
class _History:
    """Of the batches whose losses have terms of one form."""

    rows: dict[tuple[_Numbers, ...], list[float]] = field(default_factory=dict)
    unit: float | None = None  # which makes the first weight a number of examples
    totals: list[Any] = field(default_factory=list)  # of each term's counts


class Weigher:
    """It serves all passes over one data set, so that their weights have the same unit."""

    def __init__(self) -> None:
        self._histories: dict[Hashable, _History] = {}
        self._is_counted = self._has_warned = False

    @property
    def note(self) -> str:
        if self._is_counted:
            return "batches are weighted by the count that the loss divides by"
        return "batches are weighted by their leading size"

    def weight(self, reading: Reading, values: Sequence[Any], number: int) -> Any:
        """`values` are those of `nodes_of` the terms. Under jit they and the result are tracers."""
        size, found = reading.size, iter(values)
        terms = [
            (term, [next(found) for x in term if x.node is not None]) for term in reading.terms
        ]
        # A term that divides by nothing, such as a penalty, follows the others.
        every = [_split(term, own, reading) for term, own in terms]
        pairs = [(x, y) for x, y in every if x.of_means or x.outermost or y is not None]
        if len(pairs) == size and _is_a_loop(reading.terms, size):
            pairs = [(_by_size(size), None)]
        pairs = _distinct(pairs or every[:1])
        if all(any(x[:2] == ("divisor", 0) for x in term) for term in reading.terms):
            self._is_counted = True
            return 0.0  # The loss is a mean over nothing.
        form = tuple((len(numbers.values), count is None) for numbers, count in pairs)
        history = self._histories.setdefault(form, _History(totals=[0.0] * len(pairs)))
        fixed = self._fixed_counts(history, tuple(numbers for numbers, _ in pairs), form)
        counts = [x if own is None else x * own for x, (_, own) in zip(fixed, pairs, strict=True)]
        if any(map(math.isnan, fixed)):
            raise no_size_error(reading.sizes, number)
        weight = _agreed(counts, history.totals, number)
        if isinstance(weight, jax.core.Tracer):
            self._is_counted = True
        elif weight:
            history.unit = history.unit or (1.0 if math.isnan(size) else size / weight)
            weight *= history.unit
            self._is_counted |= not math.isclose(weight, size, rel_tol=1e-6)
            weight = weight if self._is_counted else size
        else:
            self._is_counted = True
        if self._is_counted and len(self._histories) > 1:
            raise ValueError(
                "The loss is put together in another way on some batches than on others, so the "
                f"counts that it divides by cannot be compared. {_FIX}"
            )
        return weight

    def _fixed_counts(
        self, history: _History, row: tuple[_Numbers, ...], form: Sequence[tuple[int, bool]]
    ) -> list[float]:
        """For each term, the part of its count that is written into the computation."""
        if row in history.rows:
            return history.rows[row]
        counts = []
        for place, (_, has_no_other) in enumerate(form):
            if not has_no_other:
                counts.append(1.0)
                continue
            column = [x[place] for x in (*history.rows, row)]
            *earlier, new = self._column(column)
            used = [x[place] for x in history.rows.values()]
            if not all(_is_close(x * used[0], y * earlier[0]) for x, y in zip(earlier, used)):  # noqa: B905
                raise ValueError(
                    "The loss divides by a number that at first seemed to be the size of a batch "
                    f"or a constant, and turns out to be neither. {_FIX}"
                )
            counts.append(new * used[0] / earlier[0] if used else new)
        if len(history.rows) < _MOST_REMEMBERED:
            history.rows[row] = counts
        return counts

    def _column(self, rows: list[_Numbers]) -> list[float]:
        """One term's counts in all of these batches, since in one its sizes may just coincide."""
        of_means = frozenset.intersection(*(row.of_means for row in rows))
        outermost = rows[0].outermost
        is_mean = not outermost.isdisjoint(of_means) or not outermost
        kept = of_means if is_mean else of_means | outermost
        counts = [math.prod(row.values[place] for place in kept) for row in rows]
        sizes = [row.size for row in rows]
        if any(all(row.values[i] == row.size for row in rows) for i in of_means & outermost):
            return sizes  # This is a mean over examples, whatever each of them is a mean of.
        if not is_mean and any(row.is_obscure for row in rows):
            if not all(_is_close(x * sizes[0], y * counts[0]) for x, y in zip(counts, sizes)):  # noqa: B905
                self._warn(_OBSCURE)
            return sizes
        follows_batch = len(set(counts)) > 1 or all(row.is_from_values for row in rows)
        has_no_size = any(map(math.isnan, sizes))
        if kept and all(counts) and (follows_batch or has_no_size):
            return counts
        if has_no_size or not all(counts) or _scales_with_size(rows):
            return sizes
        # The leading axis is not averaged, so a constant that fits the sum counts along another.
        found = {rows[0].values[i] for i in outermost} - {2}  # It may be a squared error's.
        fits = any(x >= 1 and all(2 * row.length % x == 0 for row in rows) for x in found)
        if (fits or of_means) and not any(row.has_unread for row in rows):
            return counts
        self._warn(_DOUBTFUL)
        return sizes

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=caller_level())


def _scales_with_size(rows: list[_Numbers]) -> bool:
    """Whether the leading axis may be averaged where the terms do not show it, as in a loop."""
    shares = [{f"{x**p / row.size:.4g}" for x in row.scales for p in _POWERS} for row in rows]
    common, do_vary = set.intersection(*shares), len({row.scales for row in rows}) > 1
    if len({row.size for row in rows}) == 1:
        return not do_vary or "1" in common
    return do_vary and bool(common)


def _by_size(size: float) -> _Numbers:
    return _Numbers(size=size, scales=(size,))


def no_size_error(sizes: frozenset[int], number: int) -> ValueError:
    return ValueError(
        f"Batch {number} has no one size, since its arrays have the leading sizes {sorted(sizes)}. "
        "Pass weight=, a function from a batch to its example count."
    )


def _is_a_loop(terms: Sequence[Term], size: float) -> bool:
    """Whether there is a term for each example, and not for each of as many heads or tasks."""
    counts = [x for term in terms for x in term if x.kind == "count"]
    divided = sum(any(x[:2] == ("divisor", size) for x in term) for term in terms)
    is_plain_mean = size == 1 and not counts
    return divided >= size and all(x.is_of_a_row for x in counts) and not is_plain_mean


def _distinct(pairs: list[tuple[_Numbers, Any]]) -> list[tuple[_Numbers, Any]]:
    """Chunks of one sum are one term, since their number and their lengths may vary."""
    keys = [(x._replace(length=1), id(y) if isinstance(y, jax.Array) else y) for x, y in pairs]
    return list(dict(zip(keys, pairs, strict=True)).values())


def _split(term: Term, values: Sequence[Any], reading: Reading) -> tuple[_Numbers, Any]:
    """A term's written divisors, or else the product of the counts that it divides by."""
    given, remaining = reading.given_numbers, iter(values)
    has_unread = any(x.kind == "unread" and x.rows != reading.size for x in term)
    term = _without_undone_means(tuple(x for x in term if x.kind != "unread"))
    counted = {i: x.value * next(remaining) for i, x in enumerate(term) if x.node is not None}
    counts = [x for i, x in counted.items() if term[i].kind == "count"]
    read = {x.value for x in term if x.kind == "factor"} & given
    if any(x.kind == "undo" for x in term) or any(type(x) is float and x in read for x in counts):
        return _by_size(reading.size), None
    sums = [i for i, event in enumerate(term) if event.kind == "sum"]
    of_means = {i for start in sums for i in _of_mean(term, start, reading.size)}
    last = max(sums, default=-1)
    # A scalar in the batch is a count only in the place of one. After a mean it is a scale.
    if not counts and all(i < last for i in of_means):
        counts = [x for i, x in counted.items() if i > last and term[i].kind == "given"][:1]
    if counts:
        return _Numbers(), math.prod(counts)
    places = [i for i, event in enumerate(term) if event.kind in ("divisor", "factor")]
    taken = {i for i in places if _as_divisor(term, i) in given and term[i].value != 1}
    outermost = [i for i in places if i > last and (term[i].kind == "divisor" or i in taken)]
    is_given = any(round(_as_divisor(term, i), 2) in given for i in outermost)
    numbers = _Numbers(
        tuple(_as_divisor(term, i) for i in places),
        frozenset(map(places.index, of_means)),
        frozenset(map(places.index, outermost)),
        reading.size,
        is_from_values=is_given or reading.has_hidden_numbers,
        is_obscure=reading.has_hidden_numbers and not is_given,
        length=math.prod(term[i].value for i in sums),
        has_unread=has_unread,
        scales=term[-1].scales if term else (),
    )
    return numbers, None


def _without_undone_means(term: Term) -> Term:
    """A mean times its own length is a sum again."""
    for i in range(len(term) - 2):
        length = term[i].value
        if [x[:2] for x in term[i : i + 3]] == [
            (kind, length) for kind in ("sum", "divisor", "factor")
        ]:
            return term[: i + 1] + term[i + 3 :]
    return term


def _as_divisor(term: Term, place: int) -> float:
    kind, value = term[place][:2]
    if kind == "divisor" or not value:
        return value
    return round(1 / value) if _is_close(1 / value, round(1 / value)) else 1 / value


def _of_mean(term: Term, start: int, size: float) -> range:
    """The places of the numbers that turn a sum into a mean over its entries or over examples."""
    length, product, stop = term[start].value, 1.0, start + 1
    while stop < len(term) and term[stop].kind in ("divisor", "factor"):
        product, stop = product * _as_divisor(term, stop), stop + 1
        if product == length:
            return range(start + 1, stop)
    by_sizes = ("divisor", size), ("divisor", term[start].rows)
    is_by_size = stop > start + 1 and term[start + 1][:2] in by_sizes
    return range(start + 1, start + 1 + is_by_size)


def _agreed(counts: list[Any], totals: list[Any], number: int) -> Any:
    """The first term's count. All terms must want the same weights, up to a factor."""
    totals[:] = [total + count for total, count in zip(totals, counts, strict=True)]
    crossed = [(counts[0] * total, x * totals[0]) for x, total in zip(counts, totals, strict=True)]
    if any(isinstance(total, jax.core.Tracer) for total in totals):
        agrees = jnp.stack([jnp.isclose(a, b, _RTOL, 0) for a, b in crossed]).all()
        return jnp.where(agrees & (counts[0] >= 0), counts[0], jnp.nan)
    if not all(0 <= count < math.inf for count in counts):
        raise ValueError(
            f"In batch {number} the loss divides by a sum that is negative or not finite, and so "
            f"cannot be its weight. {_FIX}"
        )
    if not all(_is_close(a, b) for a, b in crossed):
        raise ValueError(
            "The terms of the loss divide by different counts, so no weights make the mean over "
            "these batches the loss of all the data. Call from_batches for each term and add the "
            "operators, or choose with weight=, a function from a batch to its count."
        )
    return counts[0]


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_RTOL)
