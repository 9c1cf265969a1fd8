"""Keeping a custom_jvp's rule for the second derivative, inside a scan.

Some JAX releases replace the function there by its body once they have differentiated it. A
rounding with a straight-through rule then passes the gradient on, but not its tangent.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from hvp._compiler.ir.graph import (
    Body,
    Equation,
    Name,
    Operand,
    from_jaxpr,
    is_inexact,
    trace,
    types_of,
)
from hvp._compiler.ir.interpreter import Interpreter, Value, arrays_of, bind, bind_some
from hvp._compiler.ir.own_rules import run_custom_vjp
from hvp._compiler.ir.primitives import CUSTOM_CALLS, RULED_CALL


class KeepingRules(Interpreter):
    """For a graph that is about to be differentiated. Any other interpreter undoes what it adds."""

    def __init__(self, is_in_scan: bool = False, marks_tangents: bool = False) -> None:
        self._scans, self._marks_tangents = int(is_in_scan), marks_tangents

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        is_scan = equation.primitive.name == "scan"
        self._scans += is_scan
        results = super().step(equation, operands)
        self._scans -= is_scan
        return results

    def apply(self, equation: Equation, operands: list[Value]) -> list[Operand]:
        name, arrays = equation.primitive.name, arrays_of(operands)
        # What a rule does to a tangent must stay open, so that JAX can transpose it.
        is_linear = self._marks_tangents and any(operand.marked for operand in operands)
        if self._scans and name in CUSTOM_CALLS and not is_linear and _scan_drops_rules():
            if name == "custom_jvp_call":
                return _ruled.bind(
                    *arrays, jaxpr=jax.make_jaxpr(lambda *x: bind(equation, x))(*arrays)
                )
            if _has_rule_in_its_rules(equation):
                return run_custom_vjp(KeepingRules(is_in_scan=True), equation, operands)
        return super().apply(equation, operands)


@functools.cache
def _scan_drops_rules() -> bool:
    def loss(x: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda y, _: (jax.nn.relu(y) * y, None), x, length=2)[0]

    return not trace(lambda x: [jax.grad(loss)(x)], [jnp.float32(1)]).contains("custom_jvp_call")


def _has_rule_in_its_rules(call: Equation) -> bool:
    """Whether the rules of a custom_vjp call a custom_jvp."""
    first, count = call.params["num_consts"], len(call.invars)
    moving = [i for i in range(first, count) if is_inexact(call.invars[i])]

    def both_ways(*given: Operand) -> list[Operand]:
        function = bind_some(call, given[:count])
        results, pull_back = jax.vjp(function, {i: given[i] for i in moving})
        return [*results, *pull_back(list(given[count:]))[0].values()]

    # JAX meets the same error again, if it has to differentiate this call.
    with contextlib.suppress(Exception):
        graph = trace(both_ways, types_of([*call.invars, *call.outvars]))
        return bool(moving) and graph.contains("custom_jvp_call")
    return False


def _call(*arrays: Operand, jaxpr: Body) -> list[Operand]:
    return Interpreter()(from_jaxpr(jaxpr), arrays)


def _tangents(
    arrays: Sequence[Operand], dots: Sequence[Operand], *, jaxpr: Body
) -> tuple[list[Operand], list[Operand]]:
    moving = {i: dot for i, dot in enumerate(dots) if not isinstance(dot, ad.Zero)}

    outputs = from_jaxpr(jaxpr).outputs
    has_slope = list(map(is_inexact, outputs))

    def with_tangents(*given: Operand) -> list[Operand]:
        def of_moving(*moved: Operand) -> list[Operand]:
            changed = dict(zip(moving, moved, strict=True))
            return _call(*map(changed.get, range(len(arrays)), given), jaxpr=jaxpr)

        values, slopes = jax.jvp(of_moving, tuple(given[i] for i in moving), given[len(arrays) :])
        return [*values, *itertools.compress(slopes, has_slope)]

    operands = [*arrays, *moving.values()]
    names: list[Name] = ["data" if i < len(arrays) else "vector" for i in range(len(operands))]
    results = KeepingRules(True, marks_tangents=True)(
        trace(with_tangents, operands, names), operands
    )
    slopes, zeros = iter(results[len(outputs) :]), (x.aval.to_tangent_aval() for x in outputs)
    pairs = zip(has_slope, zeros, strict=True)
    return results[: len(outputs)], [next(slopes) if x else ad.Zero(kind) for x, kind in pairs]


def _batched(
    arrays: Sequence[Operand], axes: Sequence[int | None], *, jaxpr: Body
) -> tuple[list[Operand], list[int]]:
    results = jax.vmap(lambda *x: _call(*x, jaxpr=jaxpr), tuple(axes))(*arrays)
    return results, [0] * len(results)


_ruled = Primitive(RULED_CALL)
_ruled.multiple_results = True
_ruled.def_impl(_call)
_ruled.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))
ad.primitive_jvps[_ruled] = _tangents
batching.primitive_batchers[_ruled] = _batched
mlir.register_lowering(_ruled, mlir.lower_fun(_call))
