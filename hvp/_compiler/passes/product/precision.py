"""The precision of each matmul in a product, and the noise that follows from it."""

import re
from collections.abc import Mapping

import jax
import numpy as np
from jax import lax

from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import Equation, Graph, bodies, is_real
from hvp._compiler.ir.interpreter import Value, arrays_of, bind
from hvp._compiler.ir.structure import eliminate_common_subexpressions
from hvp._compiler.passes.context import Context
from hvp._runtime.noise import BFLOAT16_NOISE, TF32_NOISE, rounding_noise

_OPAQUE = re.compile(r"dot|matmul|mma|conv_|rnn|ffi_call")
"""The names of operations that may multiply matrices in a precision that they do not state."""


def set_precision(graph: Graph, context: Context) -> Graph:
    setter = _PrecisionSetter(context)
    graph = eliminate_common_subexpressions(setter.edit(graph))
    context.findings.noise = setter.noise
    return graph


class _PrecisionSetter(Editor):
    """Marked values are tangents: those that depend on the vector."""

    def __init__(self, context: Context) -> None:
        self._precision, self._target = context.precision, context.target
        self.noise = 0.0

    def write(self, draft: Draft) -> None:
        made = draft.marked.difference(draft.graph.inputs)
        dtypes = {getattr(var.aval, "dtype", bool): var for var in made}
        self.noise = max([self.noise, *(rounding_noise(x) for x in dtypes if is_real(dtypes[x]))])
        super().write(draft)

    def wants(self, equation: Equation) -> bool:
        return _may_multiply(equation) or any(bodies(equation))

    def apply(self, equation: Equation, operands: list[Value]) -> list[jax.Array]:
        is_tangent = any(operand.marked for operand in operands)
        changes = {}
        if self._precision is not None and "precision" in equation.params and _is_single(equation):
            is_lowered = is_tangent and self._precision != "highest" and self._target.has_tf32
            changes["precision"] = (
                lax.Precision.DEFAULT if is_lowered else lax.Precision.HIGHEST,
            ) * 2
        if is_tangent:
            # Nothing is set inside a body that is not entered, so all of it counts as it is.
            inner = (step for body in bodies(equation) for step in body.walk())
            own = self._noise_of(equation, equation.params | changes)
            self.noise = max(self.noise, own, *(self._noise_of(x, x.params) for x in inner))
        return bind(equation, arrays_of(operands), **changes)

    def _noise_of(self, equation: Equation, params: Mapping[str, object]) -> float:
        noises = [rounding_noise(var.aval.dtype) for var in equation.outvars if is_real(var)]
        if _may_multiply(equation) and _is_single(equation):
            noises.append(self._matmul_noise(params.get("precision")))
        return max(noises, default=0.0)

    def _matmul_noise(self, chosen: object) -> float:
        name = getattr(chosen, "name", "")
        if chosen == (lax.Precision.HIGHEST,) * 2 or name.startswith(("F32", "F64")):
            return 0.0
        if name.startswith(("BF16", "ANY_F8")) and "_X" not in name:
            return BFLOAT16_NOISE
        if self._target.platform == "tpu":
            return BFLOAT16_NOISE
        return TF32_NOISE if self._target.has_tf32 or name else 0.0


def _is_single(equation: Equation) -> bool:
    """Whether the first operand is in single precision, which a GPU may round to TF32."""
    dtypes = [getattr(atom.aval, "dtype", None) for atom in equation.invars[:1]]
    return any(dtype in (np.float32, np.complex64) for dtype in dtypes if dtype is not None)


def _may_multiply(equation: Equation) -> bool:
    return "precision" in equation.params or bool(_OPAQUE.search(equation.primitive.name))
