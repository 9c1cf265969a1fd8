"""Computing a 16-bit function in float32, before it is differentiated."""

# STAND-IN, NOT THE ORIGINAL. The uncommitted widening.py was overwritten by accident at 04:28:45,
# by a file of the same name written for hvp.check (now promotion.py). This was rebuilt from the
# way objective.py uses it, only so that the package imports. Write the original over it.

from typing import Any

import jax
import numpy as np
from jax import lax

from hvp._compiler.graph import Equation, Graph
from hvp._compiler.interpreter import Interpreter, Value
from hvp._compiler.primitives import CUSTOM_CALLS
from hvp._compiler.promotion import Promoter, has_narrower, is_narrower

_WIDE = np.dtype(np.float32)


def has_half_values(graph: Graph) -> bool:
    return has_narrower(graph, _WIDE) or any(
        is_narrower(getattr(var.aval, "dtype", bool), _WIDE) for var in graph.inputs
    )


def widened_type(kind: Any) -> Any:
    return kind.update(dtype=_WIDE) if is_narrower(kind.dtype, _WIDE) else kind


def widen(array: Any) -> Any:
    is_half = is_narrower(jax.typeof(array).dtype, _WIDE)
    return lax.convert_element_type(array, _WIDE) if is_half else array


class Widener(Promoter):
    """Functions with custom derivatives keep their rules, and so their types."""

    def __init__(self) -> None:
        super().__init__(_WIDE)

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        if equation.primitive.name in CUSTOM_CALLS or equation.effects:
            return Interpreter.step(self, equation, self._widen(operands))
        return super().step(equation, operands)
