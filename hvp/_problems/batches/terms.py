"""Reading off the last steps of a loss what it sums over, and what it divides by.

The walk goes back from the loss for as long as its steps are linear in the parameters' effect. It
knows no framework: a `Tail` describes the steps of a JAX graph, or of a PyTorch recording.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

Node = Any
"""One value of the computation, in whatever form its `Tail` knows it."""

Kind = Literal[
    "same", "add", "choose", "bound", "mul", "div", "sum", "mean", "row", "loop", "given", "other"
]

_MOST_TERMS = 4096
_TINY = 1e-30  # The squares of scales must not overflow.
_LARGEST_GUARD = 1e-2  # that is added to a count, to avoid a division by zero


class Step(NamedTuple):
    """How a value is made. A "sum" adds the entries of its operands' product.

    A "bound" is the larger of its operands, and "choose" takes one of them by some other test. A
    "row" is taken from the first axis of its operand.
    """

    kind: Kind
    operands: Sequence[Node] = ()
    ratio: float = 1.0  # for a sum or a mean, the entries that go into each entry of the result
    rows: int | None = None  # of what is summed


class Tail(Protocol):
    def step(self, node: Node) -> Step: ...

    def moves(self, node: Node) -> bool:
        """Whether it has a derivative in the parameters."""

    def is_of_batch(self, node: Node) -> bool: ...

    def has_axes(self, node: Node) -> bool: ...

    def scalars(self) -> Iterator[Node]:
        """All values without axes that go into the loss."""

    def number(self, node: Node) -> float | None:
        """Its value, if that is written into the computation."""

    def scales(self) -> Iterator[float]:
        """The written numbers that anything is divided or multiplied by, also in a mean."""

    def divisor_rows(self) -> Iterator[int]:
        """The leading sizes of all divisors that come from the batch and have no derivative."""


class Event(NamedTuple):
    """A "count" divides by a sum over the batch, which is `value` times its node.

    "given" divides by a scalar in the batch, and "undo" multiplies by a count. A loop, or another
    divisor from the batch, is "unread", unless it has `rows` for each example. A term may end with
    the "scales" of the whole loss.
    """

    kind: Literal["sum", "divisor", "factor", "count", "given", "undo", "unread", "scales"]
    value: float = 1.0
    node: Node = None
    is_of_a_row: bool = False  # as in a Python loop over the examples
    rows: int | None = None
    scales: tuple[float, ...] = ()


Term = tuple[Event, ...]
"""What happens to one part of the loss on its way to the result, in that order."""


def mean_of(count: int) -> list[Term]:
    return [(Event("sum", count), Event("divisor", count))]


def terms_of(tail: Tail, loss: Node) -> list[Term]:
    """The parts that depend on both the parameters and the batch."""
    terms = _walk(tail, loss)
    if not all(map(_has_count, terms)):
        scales = tuple(sorted(x for x in tail.scales() if _TINY < x < 1 / _TINY))
        # An average over the examples may lie further back than the walk can go.
        unread = [Event("unread", rows=rows) for rows in set(tail.divisor_rows())]
        terms = [(*term, *unread, Event("scales", scales=scales)) for term in terms]
    if any(map(_has_count, terms)):
        return terms
    # Means may also reach the loss in ways that the walk cannot follow, as through a buffer.
    divisions = (x for x in tail.scalars() if tail.moves(x) and tail.step(x).kind == "div")
    hidden = (term for node in divisions for term in _walk(tail, node) if _has_count(term))
    return terms + [term for term in hidden if not any(event.is_of_a_row for event in term)]


def nodes_of(terms: Sequence[Term]) -> list[Node]:
    """Those whose values a batch's weight depends on."""
    return [event.node for term in terms for event in term if event.node is not None]


def _has_count(term: Term) -> bool:
    return any(event.kind == "count" for event in term)


def _walk(tail: Tail, loss: Node) -> list[Term]:
    terms: list[Term] = []
    waiting: list[tuple[Node, Term]] = [(loss, ())]
    while waiting:
        node, later = waiting.pop()
        parts, events = _before(tail, node)
        if parts and len(waiting) + len(terms) < _MOST_TERMS:
            waiting += [(part, (*events, *later)) for part in reversed(parts)]
        else:
            terms.append((*events, *later))
    return terms


def _before(tail: Tail, node: Node) -> tuple[list[Node], list[Event]]:
    """The values in which a node is linear, and what is done to them."""
    kind, operands, ratio, rows = tail.step(node)
    moving = [x for x in operands if tail.moves(x)]
    parts = [x for x in moving if tail.is_of_batch(x)]
    if kind in ("same", "add", "choose"):
        # Sums of whole arrays are the network's own, and may branch at every layer.
        is_few = len(parts) == 1 or all(_is_scalar(tail, x) for x in parts)
        return parts if is_few else [], []
    if kind == "div" and not tail.moves(operands[1]):
        unread = [Event("unread")] * tail.is_of_batch(operands[1])
        return parts, list(_divisors(tail, operands[1])) or unread
    if kind not in ("mul", "sum", "mean"):
        return [], [Event("unread")] * (kind == "loop")
    events = [event for x in operands if not tail.moves(x) for event in _factors(tail, x)]
    if kind != "mul":
        events += [Event("sum", ratio, rows=rows), Event("divisor", ratio)][: 1 + (kind == "mean")]
    return parts if len(moving) == 1 else [], events


def _is_scalar(tail: Tail, node: Node) -> bool:
    kind, operands, *_ = tail.step(node)
    return not tail.has_axes(node) or (kind == "same" and _is_scalar(tail, operands[0]))


def _factors(tail: Tail, node: Node) -> Iterator[Event]:
    """For a multiplier without a derivative, such as `mask / mask.sum()`."""
    kind, operands, *_ = tail.step(node)
    if (number := tail.number(node)) is not None:
        yield Event("factor", abs(number))
    elif kind in ("same", "mul", "div", "choose"):
        for operand in operands[:1] if kind == "div" else operands:
            yield from _factors(tail, operand)
    elif _has_count(tuple(_divisors(tail, node))):
        yield Event("undo")
    if kind == "div":
        yield from (x for x in _divisors(tail, operands[1]) if x.kind != "divisor")


def _divisors(tail: Tail, node: Node) -> Iterator[Event]:
    """Nothing for a divisor that cannot be a count, such as a largest entry or a norm."""
    kind, operands, ratio, _ = tail.step(node)
    if (number := tail.number(node)) is not None:
        yield Event("divisor", abs(number))
    elif kind == "same":
        yield from _divisors(tail, operands[0])
    elif tail.has_axes(node):
        return
    elif kind in ("add", "choose", "bound", "mul", "div"):
        yield from _of_arithmetic(tail, node)
    elif kind in ("sum", "mean", "loop") and tail.is_of_batch(node):
        yield Event("count", ratio if kind == "mean" else 1.0, node, _is_of_a_row(tail, node))
    elif kind in ("given", "row") and tail.is_of_batch(node):
        yield Event("given", 1.0, node)


def _of_arithmetic(tail: Tail, node: Node) -> Iterator[Event]:
    kind, operands, *_ = tail.step(node)
    found = [list(_divisors(tail, x)) for x in operands]
    counts = [event for events in found for event in events if event.node is not None]
    numbers = [event.value for events in found for event in events if event.node is None]
    if not all(found) or (kind == "div" and found[1][0].node is not None):
        return
    is_whole = kind == "add" and counts and max(numbers, default=0) > _LARGEST_GUARD
    if is_whole or (len(counts) > 1 and kind not in ("mul", "div")):
        yield counts[0]._replace(kind="count", node=node)
    elif len(counts) == 1 and kind == "div":
        yield counts[0]._replace(value=counts[0].value * numbers[-1], node=node)
    elif kind == "mul":
        yield from (event for events in found for event in events)
    elif kind != "div":
        # A floor or a small addend only guards against a count of zero.
        yield from counts or found[0]


def _is_of_a_row(tail: Tail, node: Node) -> bool:
    waiting, seen = [node], set[int]()
    while waiting:
        kind, operands, *_ = tail.step(waiting.pop())
        if kind == "row":
            return True
        waiting += [x for x in operands if id(x) not in seen and tail.is_of_batch(x)]
        seen.update(map(id, operands))
    return False
