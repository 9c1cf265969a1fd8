"""Which values of a graph depend on given inputs, followed through loops and branches."""

import itertools
from collections.abc import Iterable, Sequence

from jax.extend.core import Literal

from hvp._compiler.ir.calls import called
from hvp._compiler.ir.graph import Atom, Body, Equation, Graph, from_jaxpr, variables
from hvp._compiler.ir.primitives import PLAIN_CALLS


def dependents(graph: Graph, sources: Iterable[Atom]) -> set[Atom]:
    """The variables whose value can change with `sources`."""
    reached = set(sources)
    for equation in graph.equations:
        flags = output_flags(equation, among(equation.invars, reached))
        reached.update(var for var, flag in zip(equation.outvars, flags, strict=True) if flag)
    return reached


def downstream(graph: Graph, sources: Iterable[Atom]) -> set[Atom]:
    """The variables that cannot be computed before `sources` are known."""
    reached = set(sources)
    for equation in graph.equations:
        if not reached.isdisjoint(variables(equation.invars)):
            reached.update(equation.outvars)
    return reached


def output_flags(equation: Equation, flags: Sequence[bool]) -> list[bool]:
    """For each result of an equation, whether it depends on a flagged operand."""
    name, params = equation.primitive.name, equation.params
    if not any(flags):
        return [False] * len(equation.outvars)
    if name == "optimization_barrier":
        return list(flags)
    if name in PLAIN_CALLS or name in ("remat2", "shard_map"):
        return _body_flags(called(equation), flags)
    if name == "scan" and (counts := scan_counts(equation)):
        fixed, carried = counts
        settled = loop_flags(params["jaxpr"], flags, fixed, carried)
        return settled[fixed : fixed + carried] + _body_flags(params["jaxpr"], settled)[carried:]
    if name == "while":
        tested, fixed, carried = while_counts(equation)
        carry = loop_flags(params["body_jaxpr"], flags[tested:], fixed, carried)[fixed:]
        if not _body_flags(params["cond_jaxpr"], [*flags[:tested], *carry])[0]:
            return carry
    if name == "cond" and not flags[0]:
        each = [_body_flags(branch, flags[1:]) for branch in params["branches"]]
        return [any(column) for column in zip(*each, strict=True)]
    return [True] * len(equation.outvars)


def loop_flags(body: Body, flags: Sequence[bool], fixed: int, carried: int) -> list[bool]:
    """The flags of a loop body's inputs, once they have spread through the carry."""
    settled = list(flags)
    while True:
        results = _body_flags(body, settled)
        late = [fixed + i for i in range(carried) if results[i] and not settled[fixed + i]]
        if not late:
            return settled
        for position in late:
            settled[position] = True


def scan_counts(equation: Equation) -> tuple[int, int] | None:
    """How many operands of a scan are fixed and how many are carried; None if unclear.

    Read from the ranks, because the parameters that say so differ between JAX releases.
    """
    body = from_jaxpr(equation.params["jaxpr"])
    inputs = body.arguments
    if (len(inputs), len(body.outputs)) != (len(equation.invars), len(equation.outvars)):
        return None
    if not all(hasattr(atom.aval, "shape") for atom in (*inputs, *body.outputs)) or any(
        "Ref" in type(atom.aval).__name__ for atom in inputs
    ):
        return None

    def whole(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = whole(equation.outvars, body.outputs)
    return whole(equation.invars, inputs) - carried, carried


def while_counts(equation: Equation) -> tuple[int, int, int]:
    """How many operands of a while loop belong to its test, to its body, and to its carry."""
    return equation.params["cond_nconsts"], equation.params["body_nconsts"], len(equation.outvars)


def has_scalar_test(equation: Equation) -> bool:
    """False for a while loop that `vmap` gave one test for each example."""
    return bool(from_jaxpr(equation.params["cond_jaxpr"]).outputs[0].aval.shape == ())


def _body_flags(jaxpr: Body, flags: Sequence[bool]) -> list[bool]:
    body = from_jaxpr(jaxpr)
    return among(body.outputs, dependents(body, itertools.compress(body.arguments, flags)))


def among(atoms: Sequence[Atom], reached: set[Atom]) -> list[bool]:
    return [not isinstance(atom, Literal) and atom in reached for atom in atoms]
