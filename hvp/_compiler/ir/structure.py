"""Recognizing graphs, and equations, that compute the same function of their inputs."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from hvp._compiler.ir.graph import Atom, Equation, Graph, from_jaxpr, is_jaxpr, reading, renamed
from hvp._compiler.ir.primitives import CUSTOM_CALLS, FUSIBLE, MATMULS, REDUCTIONS

_PURE = (FUSIBLE | REDUCTIONS | MATMULS) - {"split"}  # unused results of a split have no name
_DIGEST_BYTES = 32

Reader = Callable[[Any], Hashable]


def structure_of(graph: Graph, by_value: Reader | None = None) -> Hashable:
    """A key that is equal for two graphs only if they compute the same function.

    Unlike a printed jaxpr, it covers the data and literals in nested bodies. Derivative rules are
    left out, since they do not change what the graph computes.

    `by_value` is for comparing two traces of one function, each of which makes its own objects.
    Data is then read with it, and settings that are not plain values (callbacks) are ignored.
    """
    numbers = {var: number for number, var in enumerate(graph.inputs)}

    def name(atom: Atom) -> Hashable:
        return _literal(atom, by_value) if isinstance(atom, Literal) else numbers[atom]

    steps = []
    for equation in graph.equations:
        primitive = equation.primitive.name if by_value else equation.primitive
        steps.append((primitive, tuple(map(name, equation.invars)), _settings(equation, by_value)))
        for var in equation.outvars:
            numbers[var] = len(numbers)
    return tuple(var.aval for var in graph.inputs), tuple(steps), tuple(map(name, graph.outputs))


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """The graph with each value computed once. Differentiating twice repeats many."""
    names: dict[Atom, Atom] = {}
    results: dict[Hashable, list[Atom]] = {}
    equations = []
    for equation in graph.equations:
        updated = reading(equation, names)
        first = results.setdefault(value_key(updated), updated.outvars)
        if first is updated.outvars:
            equations.append(updated)
        else:
            names.update(zip(equation.outvars, first, strict=True))
    return replace(graph, equations=tuple(equations), outputs=tuple(renamed(graph.outputs, names)))


def value_key(equation: Equation) -> Hashable:
    """A key that two equations of a graph share only if one can stand for the other."""
    if equation.primitive.name not in _PURE:
        return object()
    names = (_literal(x) if isinstance(x, Literal) else x for x in equation.invars)
    is_commutative = equation.primitive.name in ("add", "add_any", "mul")
    return equation.primitive, (frozenset if is_commutative else tuple)(names), _settings(equation)


def kind_of(equation: Equation, read: Reader | None = None) -> Hashable:
    """A key that two equations share if they are the same function of their variables.

    `read` tells the values of their literals apart, in place of `content_of`.
    """
    operands = (_literal(x, read) if isinstance(x, Literal) else x.aval for x in equation.invars)
    return equation.primitive, tuple(operands), _settings(equation)


def _literal(atom: Atom, by_value: Reader | None = None) -> Hashable:
    return atom.aval, (by_value or content_of)(atom.val)


def _settings(equation: Equation, by_value: Reader | None = None) -> Hashable:
    params = equation.params
    if equation.primitive.name in CUSTOM_CALLS:
        params = {"call_jaxpr": params["call_jaxpr"]}
    elif equation.primitive.name == "remat2":
        params = {**params, "policy": None}
    settings = tuple((name, _setting(value, by_value)) for name, value in sorted(params.items()))
    return settings, _setting(equation.ctx, by_value)


def _setting(value: object, by_value: Reader | None) -> Hashable:
    if is_jaxpr(value):
        body = from_jaxpr(value)
        return structure_of(body, by_value), tuple(map(by_value or content_of, body.closure))
    if isinstance(value, tuple | list):
        return tuple(_setting(item, by_value) for item in value)
    if isinstance(value, float | np.ndarray | np.generic):
        return content_of(value)
    if by_value:
        return value if isinstance(value, int | np.dtype) else None
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return value


def content_of(value: object) -> Hashable:
    """A key for an array's contents, which holds no copy of a large one."""
    if isinstance(value, jax.Array):
        return _Identity(value)  # immutable, and reading it would wait for the device
    array = np.asarray(value)
    if array.nbytes <= _DIGEST_BYTES:
        return array.dtype, array.shape, array.tobytes()
    return array.dtype, array.shape, hashlib.sha256(array.ravel().view(np.uint8).data).digest()


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value
