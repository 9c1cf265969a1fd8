"""What a graph computes, in a form that another process can compare.

A value's digest is made of its operation and its operands' digests. So neither dead code nor the
order of the equations counts, and nor do calls, checkpoints or shardings.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from hvp._compiler.ir.calls import called
from hvp._compiler.ir.graph import Atom, Equation, Graph, from_jaxpr, is_jaxpr, is_real, trace
from hvp._compiler.ir.interpreter import bind_some
from hvp._compiler.ir.primitives import CUSTOM_CALLS, PLAIN_CALLS, is_callback
from hvp._runtime.checksums import checksum, digest

_CALLS = PLAIN_CALLS | {"remat2"}
_UNCHANGING = frozenset("copy device_put name reshard sharding_constraint".split())
_IGNORED_SETTINGS = frozenset("name precision unroll".split())
_ORDERS = 2  # of the derivatives that a curvature matrix takes


class Term(NamedTuple):
    """A value in a graph."""

    digest: str
    has_data: bool = False  # whether it depends on examples
    number: float | int | None = None  # for a constant, its value, or an array's checksum


def constant(value: Any) -> Term:
    found = 0 if value is None else checksum(value)
    return Term(digest(found), number=found)


@dataclass
class Constants:
    """Those of a function, which outlast a change of the batches' size or of JAX's release."""

    fixed: set[str] = field(default_factory=set)
    factors: set[float] = field(default_factory=set)  # these may go with the batch's size

    def note(self, operation: str, operands: Sequence[Term]) -> None:
        is_scaling = operation in ("mul", "div") and any(term.has_data for term in operands)
        for _, _, number in operands:
            if isinstance(number, int):
                self.fixed.add(f"#{number}")
            # Zeros, ones and infinities come and go with the way in which a library spells things.
            elif number is None or abs(number) in (0, 1) or not math.isfinite(number):
                continue
            elif not is_scaling:
                self.fixed.add(f"{number:.7g}")
            elif operation == "mul" or not number.is_integer():  # or it is a mean's count
                self.factors.add(number)

    def spellings(self, rows: int) -> list[list[str]]:
        """For each constant, the texts of which one must be found again."""
        scaled = ([f"{x * rows**p:.5g} n^{p}" for p in (-1, 0, 1)] for x in sorted(self.factors))
        return [*([x] for x in sorted(self.fixed)), *scaled]


class Digester:
    def __init__(self, orders: int = _ORDERS) -> None:
        self.constants = Constants()
        self.callbacks: list[object] = []
        self._orders = orders

    def outputs(self, graph: Graph, inputs: Sequence[Term]) -> list[Term]:
        known, effects = dict(zip(graph.inputs, inputs, strict=True)), list[str]()

        def read(atom: Atom) -> Term:
            if not isinstance(atom, Literal):
                return known[atom]
            value = np.asarray(atom.val, getattr(atom.aval, "dtype", None))
            term = constant(value)
            if value.ndim:
                return term
            return Term(term.digest, number=float(value) if is_real(atom) else None)

        for equation in graph.pruned().equations:
            if is_callback(equation) and not equation.outvars:
                continue  # a print
            results = self._results(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results[: len(equation.outvars)], strict=True))
            if any(isinstance(x.aval, jax.ref.AbstractRef) for x in equation.invars):
                effects += [term.digest for term in results]
        found = list(map(read, graph.outputs))
        return [*found, Term(digest(effects))] if effects else found

    def _results(self, equation: Equation, operands: list[Term]) -> list[Term]:
        """With one more for what it writes to references."""
        name, params = equation.primitive.name, equation.params
        if name in _UNCHANGING:
            return operands
        if name in _CALLS:
            return self._body(called(equation), operands)
        has_data = any(term.has_data for term in operands)
        self.constants.note(name, operands)
        if is_callback(equation):
            self.callbacks.append(params.get("callback"))
        settings: object
        if name in CUSTOM_CALLS:
            body = [term.digest for term in self._body(called(equation), operands)]
            settings = body, self._rule(equation)
        else:
            names = sorted(params.keys() - _IGNORED_SETTINGS)
            settings = [(x, self._setting(params[x], has_data)) for x in names]
        types = [(x.aval.shape, str(x.aval.dtype)) for x in equation.outvars if _is_array(x)]
        whole = digest(name, settings, types, [term.digest for term in operands])
        return [Term(f"{whole}{i}", has_data) for i in range(len(equation.outvars) + 1)]

    def _body(self, jaxpr: Any, operands: Sequence[Term]) -> list[Term]:
        graph = from_jaxpr(jaxpr)
        return self.outputs(graph, [*map(constant, graph.closure), *operands])

    def _setting(self, value: object, has_data: bool) -> object:
        if is_jaxpr(value):
            operands = [Term(str(i), has_data) for i in range(len(from_jaxpr(value).arguments))]
            return [term.digest for term in self._body(value, operands)]
        if isinstance(value, tuple | list):
            return [self._setting(item, has_data) for item in value]
        if isinstance(value, np.ndarray):
            return checksum(value)
        if isinstance(value, np.generic):
            value = value.item()
        return str(value) if isinstance(value, int | float | str | np.dtype | enum.Enum) else None

    def _rule(self, equation: Equation) -> list[str] | None:
        """A custom rule shows only in the graph of a derivative."""
        skipped = equation.params.get("num_consts", 0)
        places = [i for i, x in enumerate(equation.invars) if i >= skipped and is_real(x)]

        def slopes(*arrays: jax.Array) -> list[jax.Array]:
            def real_results(moving: dict[int, jax.Array]) -> list[jax.Array]:
                pairs = zip(bind_some(equation, arrays)(moving), equation.outvars, strict=True)
                return [result for result, var in pairs if is_real(var)]

            results, pull_back = jax.vjp(real_results, {i: arrays[i] for i in places})
            return [*results, *pull_back(results)[0].values()]

        if not self._orders:
            return None
        try:
            graph = trace(slopes, [x.aval for x in equation.invars])
        except Exception:  # noqa: BLE001 (a rule can raise anything)
            return None
        inner = Digester(self._orders - 1)
        inputs = [
            *map(constant, graph.closure),
            *(Term(str(i)) for i in range(len(graph.arguments))),
        ]
        found = [term.digest for term in inner.outputs(graph, inputs)]
        self.callbacks += inner.callbacks
        return found


def _is_array(atom: Atom) -> bool:
    return isinstance(atom.aval, jax.core.ShapedArray)
