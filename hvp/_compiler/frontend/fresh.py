"""Tracing the user's function anew, past JAX's own caches.

JAX caches the trace of a body of `scan`, `cond`, `checkpoint` and the like by the body's identity,
so a body that reads a changed global goes stale. The caches are also keyed by a context, and here
that holds a token under which the body has not been traced yet.

JAX never drops what it cached under a token, so tokens are used again where that is safe. One that
has met no body serves any function. One that has met bodies serves the same function again, as long
as that makes new bodies on each call, as with a lambda.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from hvp._compiler.ir.calls import library_function
from hvp._compiler.ir.graph import Graph, Name, bodies, trace
from hvp._compiler.ir.primitives import CUSTOM_CALLS, PLAIN_CALLS
from hvp._runtime.caches import Recent
from hvp._runtime.types import Function

# Made on import, because a context that is added later makes every jitted function compile again.
_context = jax.make_user_context()
_clean_tokens: list[object] = []
_MOST_REMEMBERED = 20_000


class _OwnToken:
    """A token under which one function has met bodies, and what tells those bodies again."""

    def __init__(self, token: object) -> None:
        self.token: object | None = token  # None once the function has shown a cached body
        self.tracebacks: dict[int, object] = {}

    def remember(self, graph: Graph) -> bool:
        """Returns whether all bodies are new. A cached one has the same traceback objects."""
        found = [[eq.source_info.traceback for eq in body.equations] for body in _cacheable(graph)]
        tracebacks = {id(traceback): traceback for body in found for traceback in body}
        can_tell = all(found) and id(None) not in tracebacks
        are_new = can_tell and self.tracebacks.keys().isdisjoint(tracebacks)
        self.tracebacks |= tracebacks
        return are_new


_own_tokens: Recent[_OwnToken] = Recent(32)  # by the code of the user's function


class FreshTrace(NamedTuple):
    graph: Graph
    token: object | None  # for `resuming`, if the trace has derivative rules that are not JAX's


def trace_afresh(
    function: Callable[..., Sequence[jax.Array]],
    inputs: Sequence[jax.core.ShapedArray],
    users: Function,
    names: Sequence[Name] = (),
) -> FreshTrace:
    """Trace a function of arrays, which calls the function `users`."""
    key: Any = getattr(users, "__code__", type(users))
    own = _own_tokens.get(key)
    if own and len(own.tracebacks) > _MOST_REMEMBERED:
        own = None
    if own and own.token:
        # A stale body may even raise. An error of the user's own comes again below.
        with contextlib.suppress(Exception), _context(own.token):
            graph = trace(function, inputs, names)
            if own.remember(graph) and not has_own_rules(graph):
                return FreshTrace(graph, None)
        own.token, own.tracebacks = None, {}
    try:
        token = _clean_tokens.pop()
    except IndexError:
        token = object()
    with _context(token):
        graph = trace(function, inputs, names)
    if has_own_rules(graph):  # these run later, and may have bodies that do not show here
        return FreshTrace(graph, token)
    if not any(_cacheable(graph)):
        _clean_tokens.append(token)
    elif own is None:
        own = _OwnToken(token)
        own.remember(graph)
        _own_tokens.put(key, own)
    return FreshTrace(graph, None)


def resuming(token: object | None) -> contextlib.AbstractContextManager[object]:
    """The context in which to differentiate a trace: only then do its custom rules run."""
    return _context(token)


def _cacheable(graph: Graph) -> Iterator[Graph]:
    """The bodies that JAX may cache, apart from those of `jit`."""
    for equation in graph.walk():
        if equation.primitive.name not in PLAIN_CALLS | CUSTOM_CALLS:
            yield from bodies(equation)


def has_own_rules(graph: Graph) -> bool:
    calls = (equation for equation in graph.walk() if equation.primitive.name in CUSTOM_CALLS)
    return not all(map(library_function, calls))
