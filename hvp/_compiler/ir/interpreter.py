"""Runs a graph under JAX's tracing, so that subclasses can watch or replace equations on the way.

Calls are inlined. Loops, branches, checkpoints and sharded calls are rebuilt through JAX's public
functions, which lets a replacement reach into their bodies and lifts out the data hidden there.
Every other equation is bound as it is.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal

from hvp._compiler.ir.calls import called, is_plain_call
from hvp._compiler.ir.dependence import (
    among,
    has_scalar_test,
    loop_flags,
    output_flags,
    scan_counts,
    while_counts,
)
from hvp._compiler.ir.graph import (
    ArrayType,
    Atom,
    Body,
    Equation,
    Graph,
    Operand,
    from_jaxpr,
    trace,
    types_of,
)
from hvp._compiler.ir.primitives import PLAIN_CALLS
from hvp._runtime.types import PyTree

Known = dict[Atom, PyTree]
"""The values of a graph's variables so far."""


class Value(NamedTuple):
    """An array, and whether it depends on the inputs that were marked."""

    array: Operand
    marked: bool = False


def bind(equation: Equation, arrays: Sequence[Operand], **changes: object) -> list[Operand]:
    """Apply an equation's primitive to other arrays, with some parameters changed."""
    primitive = equation.primitive
    result = primitive.bind(*arrays, **primitive.get_bind_params({**equation.params, **changes}))
    return list(result) if primitive.multiple_results else [result]


def bind_some(
    equation: Equation, arrays: Sequence[Operand]
) -> Callable[[dict[int, Operand]], list[Operand]]:
    """An equation as a function of some operands, by position, so as to differentiate in those."""
    return lambda changed: bind(equation, [changed.get(*pair) for pair in enumerate(arrays)])


def arrays_of(values: Sequence[Value]) -> list[Operand]:
    return [value.array for value in values]


def mark(arrays: Sequence[Operand], flags: Sequence[bool]) -> list[Value]:
    return list(map(Value, arrays, flags))


def read(known: dict[Atom, Value], atom: Atom) -> Value:
    return Value(own_copy(atom)) if isinstance(atom, Literal) else known[atom]


class Interpreter:
    def __call__(self, graph: Graph, arguments: Sequence[Operand]) -> list[Operand]:
        flags = among(graph.arguments, set(graph.moving))
        return arrays_of(self.run(graph, mark(arguments, flags)))

    def traced(self, graph: Graph, types: Sequence[ArrayType] | None = None) -> Graph:
        """The graph of a whole run, which closes over only the arrays that it reads."""
        types = types_of(graph.arguments) if types is None else types
        names = graph.input_names[len(graph.closure) :]
        found = trace(lambda *arrays: self(graph, arrays), types, names)
        return replace(found, output_names=graph.output_names).pruned()

    def run(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        known = dict(zip(graph.inputs, [*map(Value, graph.closure), *arguments], strict=True))
        for equation in graph.equations:
            results = self.step(equation, [read(known, atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(known, atom) for atom in graph.outputs]

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        # The user's line goes along, for error messages.
        with equation.ctx.manager, source_info_util.user_context(equation.source_info.traceback):
            if is_plain_call(equation):
                return self._run_body(called(equation), operands)
            if equation.primitive.name == "remat2":
                return self._checkpoint(equation, operands)
            rebuild = _REBUILDERS.get(equation.primitive.name)
            arrays = rebuild(self, equation, operands) if rebuild else None
            if arrays is None:
                arrays = self.apply(equation, operands)
            return mark(arrays, output_flags(equation, [value.marked for value in operands]))

    def apply(self, equation: Equation, operands: list[Value]) -> list[Operand]:
        """Evaluate one equation without entering any body. Subclasses replace some here."""
        return bind(equation, arrays_of(operands))

    def _run_body(self, jaxpr: Body, operands: Sequence[Value]) -> list[Value]:
        return self.run(from_jaxpr(jaxpr), operands)

    def _body_function(self, jaxpr: Body, flags: Sequence[bool]) -> Callable[..., list[Operand]]:
        return lambda *arrays: arrays_of(self._run_body(jaxpr, mark(arrays, flags)))

    def _checkpoint(self, equation: Equation, operands: list[Value]) -> list[Value]:
        params, arrays = equation.params, arrays_of(operands)
        flags = [value.marked for value in operands]
        if not params["differentiated"]:
            body = jax.checkpoint(
                self._body_function(params["jaxpr"], flags),
                policy=params["policy"],
                prevent_cse=params["prevent_cse"] is not False,
            )
            return mark(body(*arrays), output_flags(equation, flags))
        if params["prevent_cse"] is not False:
            # All that is left of a differentiated checkpoint is that XLA must not undo it.
            arrays = lax.optimization_barrier(arrays)
        return self._run_body(params["jaxpr"], mark(arrays, flags))

    def _scan(self, equation: Equation, operands: list[Value]) -> list[Operand] | None:
        counts = scan_counts(equation)
        if counts is None:
            return None
        params, arrays = equation.params, arrays_of(operands)
        fixed, carried = counts
        flags = loop_flags(params["jaxpr"], [value.marked for value in operands], fixed, carried)
        body = self._body_function(params["jaxpr"], flags)

        def advance(
            carry: list[Operand], slices: list[Operand]
        ) -> tuple[list[Operand], list[Operand]]:
            results = body(*arrays[:fixed], *carry, *slices)
            return results[:carried], results[carried:]

        carry, stacked = lax.scan(
            advance,
            arrays[fixed : fixed + carried],
            arrays[fixed + carried :],
            length=params["length"],
            reverse=params["reverse"],
            unroll=params["unroll"],
        )
        return [*carry, *stacked]

    def _while(self, equation: Equation, operands: list[Value]) -> list[Operand] | None:
        params, arrays = equation.params, arrays_of(operands)
        tested, fixed, carried = while_counts(equation)
        marked = [value.marked for value in operands]
        flags = loop_flags(params["body_jaxpr"], marked[tested:], fixed, carried)
        test = self._body_function(params["cond_jaxpr"], [*marked[:tested], *flags[fixed:]])
        body = self._body_function(params["body_jaxpr"], flags)
        if not has_scalar_test(equation):
            return None
        return lax.while_loop(
            lambda carry: test(*arrays[:tested], *carry)[0],
            lambda carry: body(*arrays[tested : tested + fixed], *carry),
            arrays[tested + fixed :],
        )

    def _cond(self, equation: Equation, operands: list[Value]) -> list[Operand] | None:
        if equation.params.get("branches_platforms") is not None:
            return None  # chosen at lowering, and its other branches may not lower at all
        index, *arrays = arrays_of(operands)
        flags = [value.marked for value in operands[1:]]
        branches = [self._body_function(branch, flags) for branch in equation.params["branches"]]
        return lax.switch(jnp.asarray(index), branches, *arrays)

    def _shard_map(self, equation: Equation, operands: list[Value]) -> list[Operand] | None:
        params = equation.params
        if "newly_manual_axes" not in params:
            return None
        body = self._body_function(params["jaxpr"], [value.marked for value in operands])
        mapped = jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=list(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )
        return mapped(*arrays_of(operands))

    def _jit(self, equation: Equation, operands: list[Value]) -> list[Operand]:
        """A call that places its operands or results, and so cannot be inlined."""
        params = equation.params
        ins, outs = (
            [x if isinstance(x, jax.sharding.Sharding) else None for x in params[name]]
            for name in ("in_shardings", "out_shardings")
        )
        body = self._body_function(params["jaxpr"], [value.marked for value in operands])
        return jax.jit(body, in_shardings=tuple(ins), out_shardings=outs)(*arrays_of(operands))


def evaluate(equation: Equation, arrays: Sequence[Operand]) -> list[Operand]:
    """The results of one equation, unchanged."""
    return arrays_of(Interpreter().step(equation, [Value(array) for array in arrays]))


def lookup(known: Known, atom: Atom) -> PyTree:
    return atom.val if isinstance(atom, Literal) else known[atom]


def evaluate_in(equation: Equation, known: Known) -> None:
    results = evaluate(equation, [lookup(known, atom) for atom in equation.invars])
    known.update(zip(equation.outvars, results, strict=True))


_REBUILDERS = {
    "scan": Interpreter._scan,
    "while": Interpreter._while,
    "cond": Interpreter._cond,
    "shard_map": Interpreter._shard_map,
    "jit": Interpreter._jit,
}


def is_entered(equation: Equation) -> bool:
    """Whether an interpreter runs the equation's bodies."""
    name = equation.primitive.name
    return name in _REBUILDERS or name in PLAIN_CALLS or name == "remat2"


def own_copy(literal: Atom) -> Operand:
    """A literal can share memory with the user's NumPy array, which may change before compiling."""
    is_shared = isinstance(literal.val, np.ndarray) and not literal.aval.weak_type
    return np.array(literal.val, literal.aval.dtype)[()] if is_shared else literal.val
