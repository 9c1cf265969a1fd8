"""Finding the operation that keeps a loss from having a second derivative."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hvp._compiler.frontend.sources import LineTracker
from hvp._compiler.ir.graph import Equation, Graph, trace, types_of
from hvp._compiler.ir.interpreter import Value, bind_some
from hvp._compiler.ir.primitives import FUSIBLE, MATMULS, REDUCTIONS
from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_top_level, is_traced

_NAMES = {
    "while": "a while_loop of unknown length",
    "custom_vjp_call": "a custom_vjp",
    "custom_jvp_call": "a custom_jvp",
}

Function = Callable[[PyTree], PyTree]
Derivative = Callable[[Function, PyTree], PyTree]


class _Culprit(NamedTuple):
    equation: Equation
    moving: list[int]  # the operands that depend on the parameters
    line: str | None

    def describe(self, name: str | None = None) -> str:
        name = name or self.equation.primitive.name
        return _NAMES.get(name, name) + (f" at {self.line}" if self.line else "")


def first_order_obstacle(graph: Graph) -> str | None:
    """An operation with no reverse mode, and the user's line."""
    culprit = _find(graph, [_reverse])
    return culprit and culprit.describe()


def second_order_obstacle(graph: Graph) -> str | None:
    """An operation whose gradient cannot be differentiated, and the user's line."""
    # If each operation has one of the two modes, they do not all have the same one.
    for modes in ([_forward, _reverse], [_reverse]):
        twice = [functools.partial(_over_reverse, mode) for mode in modes]
        if culprit := _find(graph, twice):
            gradient = _differentiated(_reverse, culprit.equation, culprit.moving)
            inner = _find(gradient, modes)
            return culprit.describe(inner and inner.equation.primitive.name)
    return None


def refuse_rules_with_closures(derivative: Graph) -> None:
    """A rule is traced after the loss, when the arrays that the loss computed are gone."""
    if is_traced(derivative.closure) and is_top_level():
        raise TypeError(
            "A rule of a custom_jvp or custom_vjp closes over an array that the loss was given or "
            "has computed. Pass that array to the function as an argument."
        )


def has_unlowerable_tangent(graph: Graph) -> bool:
    """Forward mode through a custom_vjp can leave a `custom_lin`, which fails when lowered."""
    return graph.contains("custom_lin")


class _Searcher(LineTracker):
    """Tries to differentiate, by itself, each unusual equation that depends on the parameters."""

    def __init__(self, derivatives: Sequence[Derivative]) -> None:
        self._derivatives = derivatives
        self.found: _Culprit | None = None

    def visit(self, equation: Equation, operands: list[Value], results: list[Value]) -> None:
        # Its body was visited before it, so it is to blame only if nothing in there is.
        if self.found or equation.primitive.name in FUSIBLE | MATMULS | REDUCTIONS:
            return
        moving = [i for i, x in enumerate(operands) if x.marked and _is_inexact(x.array)]
        if moving and all(_fails(d, equation, moving) for d in self._derivatives):
            self.found = _Culprit(equation, moving, self.line)


def _find(graph: Graph, derivatives: Sequence[Derivative]) -> _Culprit | None:
    searcher = _Searcher(derivatives)
    searcher.traced(graph)
    return searcher.found


def _is_inexact(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(getattr(jax.typeof(array), "dtype", bool), jnp.inexact))


def _forward(function: Function, point: PyTree) -> PyTree:
    return jax.jvp(function, (point,), (point,))[1]


def _reverse(function: Function, point: PyTree) -> PyTree:
    results, pull_back = jax.vjp(function, point)
    return pull_back(results)[0]


def _over_reverse(outer: Derivative, function: Function, point: PyTree) -> PyTree:
    return outer(functools.partial(_reverse, function), point)


def _differentiated(derivative: Derivative, equation: Equation, moving: list[int]) -> Graph:
    def differentiate(*arrays: jax.Array) -> list[jax.Array]:
        def function(changed: dict[int, jax.Array]) -> list[jax.Array]:
            return list(filter(_is_inexact, bind_some(equation, arrays)(changed)))

        return jax.tree.leaves(derivative(function, {i: arrays[i] for i in moving}))

    return trace(differentiate, types_of(equation.invars), ["parameters" for _ in equation.invars])


def _fails(derivative: Derivative, equation: Equation, moving: list[int]) -> bool:
    try:
        return has_unlowerable_tangent(_differentiated(derivative, equation, moving))
    except Exception:  # noqa: BLE001 (a derivative rule can raise anything)
        return True
