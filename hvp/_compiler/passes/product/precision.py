"""The precision of each matmul in a product, and the noise that follows from it."""

import re
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import lax

from hvp._compiler.config import Target
from hvp._compiler.ir.graph import Equation, Graph, Operand, bodies, is_real, trace, types_of
from hvp._compiler.ir.interpreter import Interpreter, Value, arrays_of, bind
from hvp._compiler.ir.structure import eliminate_common_subexpressions
from hvp._compiler.options import Precision
from hvp._compiler.passes.product.transposes import fold_transposes
from hvp._runtime.noise import BFLOAT16_NOISE, TF32_NOISE, rounding_noise

_OPAQUE = re.compile(r"dot|matmul|mma|conv_|rnn|ffi_call")
"""The names of operations that may multiply matrices in a precision that they do not state."""


class _PrecisionSetter(Interpreter):
    """Marked values are tangents: those that depend on the vector."""

    def __init__(self, precision: Precision, target: Target) -> None:
        self._precision, self._target = precision, target
        self.noise = 0.0

    def run(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        # Done in this pass, which reaches every body, to spare tracing them all once more.
        return super().run(fold_transposes(graph), inputs)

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
        may_multiply = "precision" in params or _OPAQUE.search(equation.primitive.name)
        if may_multiply and _is_single(equation):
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


def set_precision(
    graph: Graph, data: Sequence[Operand], vector_count: int, precision: Precision, target: Target
) -> tuple[Graph, list[Operand], float]:
    """The flat graph with its precision set, its data, and the noise of its products."""
    setter = _PrecisionSetter(precision, target)

    def run(*arrays: Operand) -> list[Operand]:
        inputs = [*data, *arrays]
        first = len(inputs) - vector_count
        return arrays_of(setter.run(graph, [Value(x, i >= first) for i, x in enumerate(inputs)]))

    flat, lifted = trace(run, types_of(graph.inputs[len(data) :]))
    return eliminate_common_subexpressions(flat.pruned()), lifted, setter.noise
