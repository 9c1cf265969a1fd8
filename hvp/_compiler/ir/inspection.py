"""Printing a graph, and verifying that it is well formed."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from jax.extend.core import Literal

from hvp._compiler.ir.graph import Atom, Graph, bodies, is_jaxpr, variables


def lines_of(graph: Graph) -> Iterator[str]:
    """Values are numbered as they first appear, so the order of unnamed inputs does not count."""
    numbered: dict[Atom, str] = {}

    def show(atom: Atom) -> str:
        dtype, shape = getattr(atom.aval, "dtype", None), getattr(atom.aval, "shape", ())
        if isinstance(atom, Literal):
            return f"{np.asarray(atom.val, dtype).tolist()}:{dtype}"
        return numbered.setdefault(atom, f"%{len(numbered)}:{dtype}{list(shape)}")

    def joined(atoms: Sequence[Atom]) -> str:
        return " ".join(map(show, atoms))

    for name in dict.fromkeys(graph.input_names):
        yield f"{name}: {joined(graph.inputs_named(name))}"
    for equation in graph.equations:
        plain = sorted((name, x) for name, x in equation.params.items() if not is_jaxpr(x))
        settings = re.sub(r"0x[0-9a-f]+", "an address", str(plain))
        operands = joined(equation.invars)
        yield f"{joined(equation.outvars)} = {equation.primitive.name} {operands} {settings}"
        for body in bodies(equation):
            yield from ("    " + line for line in lines_of(body))
    for name in dict.fromkeys(graph.output_names):
        yield f"return {name}: {joined(graph.outputs_named(name))}"
    if not graph.output_names:
        yield f"return {joined(graph.outputs)}"


def verify(graph: Graph, before: Graph, maker: str) -> None:
    if fault := next(_faults(graph, before), None):
        raise ValueError(f"After the pass {maker}, {fault}.")


def _faults(graph: Graph, before: Graph) -> Iterator[str]:
    defined = set(graph.inputs)
    if len(defined) < len(graph.inputs) or len(graph.input_names) not in (0, len(defined)):
        yield "the inputs and their names do not pair up"
    for equation in graph.equations:
        if not defined.issuperset(variables(equation.invars)):
            yield f"{equation.primitive.name} reads a value before it is defined"
        if not defined.isdisjoint(equation.outvars):
            yield f"{equation.primitive.name} defines a value a second time"
        defined.update(equation.outvars)
    if not defined.issuperset(variables(graph.outputs)):
        yield "the graph returns a value that it does not define"
    was, now = ((x.output_names, [y.aval.shape for y in x.outputs]) for x in (before, graph))
    if was != now:
        yield f"the results are {now}, but were {was}"
