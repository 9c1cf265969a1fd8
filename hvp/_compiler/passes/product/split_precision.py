"""True float32 matmuls at 16 bits of precision, on tensor cores.

With a = a₁ + a₂ and b = b₁ + b₂ in bfloat16, a·b ≈ a₁·b₁ + a₁·b₂ + a₂·b₁, which is one matmul over
three times the length. That is 30 times as accurate as TF32, for half as much work again.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.ir.editor import Editor
from hvp._compiler.ir.graph import Equation, Graph, size_of
from hvp._compiler.ir.interpreter import Value, arrays_of, bind
from hvp._compiler.ir.primitives import ATTENTION
from hvp._compiler.passes.context import Context

_TRUE = (lax.Precision.HIGHEST,) * 2


def split_matmuls(graph: Graph, context: Context) -> Graph:
    return _Splitter(context.target.tuned.fewest_split_multiplications).edit(graph)


class _Splitter(Editor):
    def __init__(self, fewest_multiplications: float) -> None:
        self._fewest = fewest_multiplications

    def wants(self, equation: Equation) -> bool:
        if equation.primitive.name == ATTENTION:
            return bool(equation.params["form"].is_fused)
        if equation.primitive.name != "dot_general" or equation.params["precision"] != _TRUE:
            return False
        if any(x.aval.dtype != np.float32 for x in (*equation.invars, *equation.outvars)):
            return False
        summed, shape = equation.params["dimension_numbers"][0][0], equation.invars[0].aval.shape
        length = np.prod([shape[axis] for axis in summed])
        return bool(summed) and length * size_of(equation.outvars[0]) >= self._fewest

    def apply(self, equation: Equation, operands: list[Value]) -> list[jax.Array]:
        arrays = arrays_of(operands)
        if not self.wants(equation):
            return bind(equation, arrays)
        if equation.primitive.name == ATTENTION:  # Its kernels split the scores' operands too.
            return bind(equation, arrays, precision=(lax.Precision.DEFAULT,) * 2)
        (left, *_), (right, *_) = equation.params["dimension_numbers"][0]
        (a_high, a_low), (b_high, b_low) = map(_parts, arrays)
        joined = [
            lax.concatenate([a_high, a_high, a_low], left),
            lax.concatenate([b_high, b_low, b_high], right),
        ]
        return bind(equation, joined, precision=None, preferred_element_type=np.dtype(np.float32))


def _parts(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)
