"""Keeping a custom_jvp's rule for the second derivative, inside a scan.

Some JAX releases replace the function there by its body once they have differentiated it. A
rounding with a straight-through rule then passes the gradient on, but not its tangent.
"""

from collections.abc import Sequence

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from hvp._compiler.ir.graph import Body, Equation, Name, Operand, from_jaxpr, trace, types_of
from hvp._compiler.ir.interpreter import Interpreter, Value, arrays_of, bind
from hvp._compiler.ir.primitives import RULED_CALL


class KeepingRules(Interpreter):
    """For a graph that is about to be differentiated. Any other interpreter undoes what it adds."""

    def __init__(self, marks_tangents: bool = False) -> None:
        self._marks_tangents, self._scans = marks_tangents, int(marks_tangents)

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        is_scan = equation.primitive.name == "scan"
        self._scans += is_scan
        results = super().step(equation, operands)
        self._scans -= is_scan
        return results

    def apply(self, equation: Equation, operands: list[Value]) -> list[Operand]:
        is_at_risk = self._scans and equation.primitive.name == "custom_jvp_call"
        # What a rule does to a tangent must stay open, so that JAX can transpose it.
        is_linear = self._marks_tangents and any(operand.marked for operand in operands)
        if not is_at_risk or is_linear or equation.effects:
            return super().apply(equation, operands)
        arrays = arrays_of(operands)
        return _ruled.bind(*arrays, jaxpr=jax.make_jaxpr(lambda *x: bind(equation, x))(*arrays))


def _call(*arrays: Operand, jaxpr: Body) -> list[Operand]:
    return Interpreter()(from_jaxpr(jaxpr), arrays)


def _tangents(
    arrays: Sequence[Operand], dots: Sequence[Operand], *, jaxpr: Body
) -> tuple[list[Operand], list[Operand]]:
    moving = {i: dot for i, dot in enumerate(dots) if not isinstance(dot, ad.Zero)}

    def with_tangents(*given: Operand) -> list[Operand]:
        def of_moving(*moved: Operand) -> list[Operand]:
            changed = dict(zip(moving, moved, strict=True))
            return _call(*map(changed.get, range(len(arrays)), given), jaxpr=jaxpr)

        values, slopes = jax.jvp(of_moving, tuple(given[i] for i in moving), given[len(arrays) :])
        return [*values, *slopes]

    operands = [*arrays, *moving.values()]
    names: list[Name] = ["data" if i < len(arrays) else "vector" for i in range(len(operands))]
    results = KeepingRules(marks_tangents=True)(trace(with_tangents, operands, names), operands)
    values, slopes = results[: len(results) // 2], results[len(results) // 2 :]
    return values, [
        ad.Zero(jax.typeof(x)) if jax.typeof(x).dtype == jax.float0 else x for x in slopes
    ]


def _batched(
    arrays: Sequence[Operand], axes: Sequence[int | None], *, jaxpr: Body
) -> tuple[list[Operand], list[int]]:
    results = jax.vmap(lambda *x: _call(*x, jaxpr=jaxpr), tuple(axes))(*arrays)
    return results, [0] * len(results)


_ruled = Primitive(RULED_CALL)
_ruled.multiple_results = True
_ruled.def_impl(_call)
_ruled.def_abstract_eval(lambda *_, jaxpr: types_of(from_jaxpr(jaxpr).outputs))
ad.primitive_jvps[_ruled] = _tangents
batching.primitive_batchers[_ruled] = _batched
mlir.register_lowering(_ruled, mlir.lower_fun(_call))
