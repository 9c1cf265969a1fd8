"""Reading off the last steps of a loss what it sums over, and what it divides by.

The walk goes back from the loss for as long as its steps are linear in the parameters' effect. It
knows no framework: a `Tail` describes the steps of a JAX graph, or of a PyTorch recording.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

Node = Any
"""One value of the computation, in whatever form its `Tail` knows it."""

Kind = Literal[
    "same", "add", "choose", "bound", "mul", "div", "sum", "mean", "loop", "given", "other"
]

_MOST_TERMS = 4096
_LARGEST_GUARD = 1e-2  # that is added to a count, to avoid a division by zero


class Step(NamedTuple):
    """How a value is made. A "sum" adds the entries of its operands' product.

    A "bound" is the larger of its operands, and "choose" takes one of them by some other test.
    """

    kind: Kind
    operands: Sequence[Node] = ()
    ratio: float = 1.0  # for a sum or a mean, the entries that go into each entry of the result


class Tail(Protocol):
    def step(self, node: Node) -> Step: ...

    def moves(self, node: Node) -> bool:
        """Whether it has a derivative in the parameters."""

    def is_of_batch(self, node: Node) -> bool: ...

    def size(self, node: Node) -> int: ...

    def number(self, node: Node) -> float | None:
        """Its value, if that is written into the computation."""


class Event(NamedTuple):
    """A "count" divides by `value` times a sum over the batch, and "given" by one of its leaves."""

    kind: Literal["sum", "divisor", "factor", "count", "given"]
    value: float = 1.0
    node: Node = None


Term = tuple[Event, ...]
"""What happens to one part of the loss on its way to the result, in that order."""


def mean_of(count: int) -> list[Term]:
    return [(Event("sum", count), Event("divisor", count))]


def terms_of(tail: Tail, loss: Node) -> list[Term]:
    """The parts that depend on both the parameters and the batch."""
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
    kind, operands, ratio = tail.step(node)
    moving = [x for x in operands if tail.moves(x)]
    parts = [x for x in moving if tail.is_of_batch(x)]
    if kind in ("same", "add", "choose"):
        # Sums of whole arrays are the network's own, and may branch at every layer.
        is_few = len(parts) == 1 or all(tail.size(x) == 1 for x in parts)
        return parts if is_few else [], []
    if kind == "div" and not tail.moves(operands[1]):
        return parts, list(_divisors(tail, operands[1]))
    if kind not in ("mul", "sum", "mean"):
        return [], []
    events = [event for x in operands if not tail.moves(x) for event in _factors(tail, x)]
    if kind != "mul":
        events += mean_of(int(ratio))[0][: 1 + (kind == "mean")]
    return parts if len(moving) == 1 else [], events


def _factors(tail: Tail, node: Node) -> Iterator[Event]:
    """For a multiplier without a derivative, such as `mask / mask.sum()`."""
    kind, operands, _ = tail.step(node)
    if (number := tail.number(node)) is not None:
        yield Event("factor", abs(number))
    elif kind in ("same", "mul", "div"):
        for operand in operands[:1] if kind == "div" else operands:
            yield from _factors(tail, operand)
    if kind == "div":
        yield from (x for x in _divisors(tail, operands[1]) if x.kind != "divisor")


def _divisors(tail: Tail, node: Node) -> Iterator[Event]:
    """Nothing for a divisor that cannot be a count, such as a largest entry or a norm."""
    kind, operands, _ = tail.step(node)
    if (number := tail.number(node)) is not None:
        yield Event("divisor", abs(number))
    elif kind == "same":
        yield from _divisors(tail, operands[0])
    elif tail.size(node) != 1:
        return
    elif kind in ("sum", "mean", "loop"):
        yield Event("count", 1.0, node)
    elif kind == "given":
        yield Event("given", 1.0, node)
    elif kind in ("add", "choose", "bound", "mul", "div"):
        yield from _of_arithmetic(tail, node)


def _of_arithmetic(tail: Tail, node: Node) -> Iterator[Event]:
    kind, operands, _ = tail.step(node)
    found = [list(_divisors(tail, x)) for x in operands]
    counts = [event for events in found for event in events if event.node is not None]
    numbers = [event.value for events in found for event in events if event.node is None]
    if not all(found) or (kind == "div" and found[1][0].node is not None):
        return
    is_whole = kind == "add" and counts and max(numbers, default=0) > _LARGEST_GUARD
    if is_whole or (len(counts) > 1 and kind not in ("mul", "div")):
        yield Event("count", 1.0, node)
    elif len(counts) == 1 and kind == "div" and all(numbers):
        yield counts[0]._replace(value=counts[0].value / numbers[-1])
    elif kind == "mul":
        yield from (event for events in found for event in events)
    elif kind != "div":
        # A floor or a small addend only guards against a count of zero.
        yield from counts or found[0]
