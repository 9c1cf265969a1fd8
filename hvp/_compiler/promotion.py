"""The same graph in a wider floating-point type, for differences that 16 bits cannot resolve."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.graph import Equation, Graph, bodies
from hvp._compiler.interpreter import Interpreter, Value, arrays_of, bind
from hvp._compiler.primitives import CUSTOM_CALLS
from hvp._compiler.residency import is_callback

_FIXED_TYPES = ("bitcast_convert_type", "ffi_call", "dot_product_attention")


class Evaluator(Interpreter):
    """For a graph that will not be differentiated again: no derivative rules, and no prints."""

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        if equation.primitive.name in CUSTOM_CALLS:
            return self._run_body(equation.params["call_jaxpr"], operands)
        if equation.primitive.name.startswith("debug_") and not equation.outvars:
            return []
        return super().step(equation, operands)


def is_narrower(dtype: Any, wide: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and np.dtype(dtype).itemsize < wide.itemsize


def has_narrower(graph: Graph, wide: np.dtype) -> bool:
    made = (var for equation in graph.walk() for var in equation.outvars)
    return any(is_narrower(getattr(var.aval, "dtype", bool), wide) for var in made)


class Promoter(Evaluator):
    """Marked values are computed in the wide type. The rest, such as masks, stay as they were."""

    def __init__(self, wide: np.dtype) -> None:
        self._wide = wide
        self.left_narrow: set[str] = set()

    def run(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        return self._widen(super().run(graph, inputs))

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        return super().step(equation, self._widen(operands))

    def apply(self, equation: Equation, operands: list[Value]) -> list[Any]:
        name, params, arrays = equation.primitive.name, equation.params, arrays_of(operands)
        declared = [getattr(atom.aval, "dtype", bool) for atom in equation.invars]
        if any(operand.marked for operand in operands):
            if name == "reduce_precision":
                return arrays
            if name == "scatter-add":
                options = {key: params[key] for key in ("indices_are_sorted", "unique_indices")}
                options.update(dimension_numbers=params["dimension_numbers"], mode=params["mode"])
                return [lax.scatter_add(*arrays, **options)]
            if not (
                name.startswith(_FIXED_TYPES) or is_callback(equation) or any(bodies(equation))
            ):
                changes = {
                    key: self._wide
                    for key, value in params.items()
                    if isinstance(value, np.dtype) and is_narrower(value, self._wide)
                }
                return bind(equation, arrays, **changes)
            if any(is_narrower(dtype, self._wide) for dtype in declared):
                self.left_narrow.add(name)
        narrow = [
            lax.convert_element_type(array, dtype) if is_narrower(dtype, self._wide) else array
            for array, dtype in zip(arrays, declared, strict=True)
        ]
        return bind(equation, narrow)

    def _widen(self, values: Sequence[Value]) -> list[Value]:
        return [
            Value(lax.convert_element_type(value.array, self._wide), value.marked)
            if is_narrower(getattr(value.array, "dtype", bool), self._wide)
            else value
            for value in values
        ]
