"""The terms of a JAX loss, and a program for the counts that they divide by."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import Literal

from hvp._compiler.backend import Program
from hvp._compiler.frontend.call import Call, shared_copy
from hvp._compiler.frontend.fresh import trace_afresh
from hvp._compiler.ir.calls import called
from hvp._compiler.ir.dependence import among, downstream, output_flags
from hvp._compiler.ir.graph import Atom, Equation, Graph, bodies, is_inexact, is_real, size_of
from hvp._compiler.ir.interpreter import Interpreter, Value, arrays_of, mark
from hvp._compiler.ir.primitives import CUSTOM_CALLS, VIEWS
from hvp._problems.batches.terms import Kind, Step, Term, mean_of, nodes_of, terms_of

_NAMES: dict[Kind, str] = {
    "same": f"{' '.join(VIEWS)} broadcast_in_dim convert_element_type name neg reshard "
    "reduce_precision sharding_constraint stop_gradient",
    "add": "add add_any concatenate stack sub",
    "bound": "max min",
    "mul": "mul",
    "div": "div",
    "loop": "scan shard_map while",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


class Counter(NamedTuple):
    """The nodes of its terms stand for the results of its program, in order."""

    terms: list[Term]
    program: Program | None
    places: list[int]  # of the program's inputs, among the data and the call's arrays


def counter_of(call: Call, evaluate: Callable[..., jax.Array]) -> tuple[Counter, list[jax.Array]]:
    """For a call whose first argument is the batch. `evaluate` takes its params and arguments."""

    def build() -> tuple[Counter, list[jax.Array]]:
        def loss(*arrays: jax.Array) -> list[jax.Array]:
            return [evaluate(*call.rebuild(arrays))]

        graph, _ = trace_afresh(loss, call.types, next(iter(call.functions.values())))
        if graph.outputs[0].aval.shape:
            return Counter(mean_of(size_of(graph.outputs[0])), None, []), []
        graph = _Opener().traced(graph)
        given = graph.arguments
        batch = [x for x, owner in zip(given, call.owners, strict=True) if owner == 1]
        terms = terms_of(_GraphTail(graph, [given[i] for i in call.counted], batch), *graph.outputs)
        if not (nodes := nodes_of(terms)):
            return Counter(terms, None, []), []
        read = graph.between(graph.inputs, nodes).used()
        places = [place for place, var in enumerate(graph.inputs) if var in read]
        program = Program(graph.between([graph.inputs[place] for place in places], nodes))
        return Counter(terms, program, places), list(map(shared_copy, graph.closure))

    return call.recall("counts", build)


class _Opener(Interpreter):
    """It lays open what hides a division: checkpoints, custom rules, and branches of scalars."""

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        name = equation.primitive.name
        has_scalar = any(size_of(x) == 1 and is_real(x) for x in equation.outvars)
        if name == "remat2" or (has_scalar and name in CUSTOM_CALLS):
            return self._run_body(called(equation), operands)
        if has_scalar and name == "cond" and not equation.effects:
            each = [arrays_of(self._run_body(x, operands[1:])) for x in equation.params["branches"]]
            chosen = [jax.lax.select_n(operands[0].array, *x) for x in zip(*each, strict=True)]
            return mark(chosen, [False] * len(chosen))
        return super().step(equation, operands)


class _GraphTail:
    def __init__(self, graph: Graph, params: Sequence[Atom], batch: Sequence[Atom]) -> None:
        self._graph, self._producers, self._batch = graph, graph.producers(), set(batch)
        self._of_batch, self._moving = downstream(graph, batch), set(params)
        for equation in graph.equations:
            if equation.primitive.name != "stop_gradient":
                flags = output_flags(equation, among(equation.invars, self._moving))
                pairs = zip(equation.outvars, flags, strict=True)
                self._moving.update(x for x, flag in pairs if flag and is_inexact(x))

    def moves(self, node: Atom) -> bool:
        return among([node], self._moving)[0]

    def is_of_batch(self, node: Atom) -> bool:
        return among([node], self._of_batch)[0]

    def has_axes(self, node: Atom) -> bool:
        return not isinstance(node, float) and bool(getattr(node.aval, "shape", True))

    def scalars(self) -> Iterator[Atom]:
        return (var for var in self._producers if not self.has_axes(var))

    def number(self, node: Atom) -> float | None:
        if isinstance(node, float):
            return node
        return float(node.val.real) if isinstance(node, Literal) else None

    def scales(self, graph: Graph | None = None) -> Iterator[float]:
        for equation in (graph or self._graph).equations:
            if equation.primitive.name in (
                "div",
                "mul",
                "convert_element_type",
                "broadcast_in_dim",
            ):
                yield from (self.number(x) or 0 for x in equation.invars if not self.has_axes(x))
            for body in bodies(equation):
                yield from self.scales(body)

    def divisor_rows(self) -> Iterator[int]:
        for x in (x.invars[1] for x in self._graph.equations if x.primitive.name == "div"):
            if self.is_of_batch(x) and not self.moves(x):
                yield math.prod(x.aval.shape[:1])

    def step(self, node: Atom) -> Step:
        if self.number(node) is not None:
            return Step("other")
        if node not in self._producers:
            return Step("given" if node in self._batch else "other")
        equation = self._producers[node]
        name, operands = equation.primitive.name, equation.invars
        if name == "reduce_sum":
            return Step("sum", operands, size_of(operands[0]) / max(size_of(node), 1))
        if name == "dot_general":
            summed = equation.params["dimension_numbers"][0][0]
            return Step("sum", operands, math.prod(operands[0].aval.shape[i] for i in summed))
        if (name == "squeeze" and 0 in equation.params["dimensions"]) or (
            name == "unstack" and not equation.params["axis"]
        ):
            return Step("row", operands)
        if name == "select_n":
            return Step("choose", operands[1:])
        if name == "integer_pow" and equation.params["y"] == -1 and not self.moves(node):
            return Step("div", [1.0, *operands])
        if name == "shard_map" and self.moves(node) and _divides_by_a_count(equation):
            raise ValueError(
                "The loss divides by a count inside shard_map, where it cannot be read. Pass "
                "weight=, a function from a batch to that count."
            )
        return Step(_KINDS.get(name, "other"), operands)


def _divides_by_a_count(shard_map: Equation) -> bool:
    (body,) = bodies(shard_map)
    varying = downstream(body, body.inputs)
    divisors = (step.invars[1] for step in body.equations if step.primitive.name == "div")
    return any(size_of(x) == 1 and among([x], varying)[0] for x in divisors)
