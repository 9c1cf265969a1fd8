"""Taking an interpreter into a function's own derivative rules, which inlining would lose.

JAX traces a rule only when it differentiates the call, so the interpreter runs it only then.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.tree_util import Partial

from hvp._compiler.ir.calls import called
from hvp._compiler.ir.graph import Equation, Operand, from_jaxpr, is_inexact, trace, types_of
from hvp._compiler.ir.interpreter import Interpreter, Value, arrays_of, bind_some, mark


def run_custom_jvp(runner: Interpreter, call: Equation, operands: list[Value]) -> list[Operand]:
    flags, types = [operand.marked for operand in operands], types_of(call.invars)

    def rule(primals: Sequence[Operand], tangents: Sequence[Operand]) -> tuple[Operand, Operand]:
        moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero]

        def original(*arrays: Operand) -> list[Operand]:
            of_moving = bind_some(call, arrays[: len(types)])
            along = dict(zip(moving, arrays[len(types) :], strict=True))
            values, slopes = jax.jvp(of_moving, ({i: arrays[i] for i in moving},), (along,))
            return [*values, *itertools.compress(slopes, map(is_inexact, call.outvars))]

        graph = trace(original, [*types, *(types[i] for i in moving)])
        along = [Value(tangents[i], marked=True) for i in moving]
        results = arrays_of(runner.run(graph, [*mark(primals, flags), *along]))
        slopes = iter(results[len(call.outvars) :])
        return results[: len(call.outvars)], [
            next(slopes) if is_inexact(x) else np.zeros(x.aval.shape, jax.float0)
            for x in call.outvars
        ]

    function = jax.custom_jvp(_body(runner, call, flags))
    function.defjvp(rule, symbolic_zeros=True)
    return function(*arrays_of(operands))


def run_custom_vjp(runner: Interpreter, call: Equation, operands: list[Value]) -> list[Operand]:
    """The backward rule repeats the forward one, because JAX does not show what that keeps."""
    flags, types = [operand.marked for operand in operands], types_of(call.invars)

    def forward(*primals: CustomVJPPrimal) -> tuple[list[Operand], Partial]:
        moving = [i for i, primal in enumerate(primals) if primal.perturbed]
        arrays = [primal.value for primal in primals]
        graph = trace(lambda *x: jax.vjp(bind_some(call, x), {i: x[i] for i in moving})[0], types)
        results = runner.run(graph, mark(arrays, flags))
        return arrays_of(results), Partial(functools.partial(backward, moving), arrays)

    def backward(
        moving: list[int], primals: list[Operand], cotangents: list[Operand]
    ) -> tuple[Operand, ...]:
        # A rule may refuse a cotangent, even one of zeros, for a result that the loss ignores.
        read = [i for i, cotangent in enumerate(cotangents) if type(cotangent) is not SymbolicZero]

        def original(*arrays: Operand) -> list[Operand]:
            def function(moved: dict[int, Operand]) -> list[Operand]:
                results = bind_some(call, arrays[: len(types)])(moved)
                return [results[i] for i in read]

            pull_back = jax.vjp(function, {i: arrays[i] for i in moving})[1]
            return list(pull_back(list(arrays[len(types) :]))[0].values())

        graph = trace(original, [*types, *types_of([call.outvars[i] for i in read])])
        along = [Value(cotangents[i], marked=True) for i in read]
        slopes = arrays_of(runner.run(graph, [*mark(primals, flags), *along]))
        return tuple(map(dict(zip(moving, slopes, strict=True)).get, range(len(types))))

    function = jax.custom_vjp(_body(runner, call, flags))
    function.defvjp(forward, lambda kept, cotangents: kept(cotangents), symbolic_zeros=True)
    return function(*arrays_of(operands))


def _body(runner: Interpreter, call: Equation, flags: list[bool]) -> Callable[..., list[Operand]]:
    return lambda *arrays: arrays_of(runner.run(from_jaxpr(called(call)), mark(arrays, flags)))
