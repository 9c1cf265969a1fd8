"""The program that runs for each vector, and its twin in true float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import jax

from hvp._compiler import pipeline
from hvp._compiler.backend import Program
from hvp._compiler.config import Target
from hvp._compiler.ir.graph import Graph
from hvp._compiler.passes.context import Context
from hvp._params.space import Vector
from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_top_level


@dataclass(frozen=True)
class Twin:
    """How to get true float32 products from an operator's residuals. It is traced on first use.

    TF32 products keep their residuals in float32, so the same graph serves at another precision.
    Residuals in float16, or computed in TF32, have lost the digits. The whole product is then
    computed again from a `snapshot` of the parameters and data.
    """

    source: Program  # equal for equal twins
    snapshot: tuple[int, ...] | None  # its place among the residuals
    block_size: int
    graph: Graph = field(compare=False)
    target: Target = field(compare=False)

    @cached_property
    def _program(self) -> Program:
        context = Context(self.target, "highest", "recompute", is_ordered=True)
        passes = pipeline.PRODUCT + (() if self.snapshot is None else pipeline.ORDER)
        return Program(pipeline.run(passes, self.graph, context), context)

    def __call__(self, residuals: Sequence[jax.Array], vector: Vector) -> Vector:
        if self.snapshot is not None:
            residuals = [residuals[position] for position in self.snapshot]
        return tuple(self._program(*residuals, *vector))


@dataclass(frozen=True)
class LinearPart:
    program: Program  # (residuals, vector) -> product
    is_half: bool
    twin: Twin | None  # None if no products are better than the program's

    def __call__(self, residuals: Sequence[jax.Array], vector: Vector, is_exact: bool) -> Vector:
        if is_exact and self.twin is not None:
            return self.twin(residuals, vector)
        arrays = *residuals, *vector
        is_guarded = self.is_half and not is_top_level()
        return tuple((undifferentiable(self.program) if is_guarded else self.program)(*arrays))


def undifferentiable(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    guarded = jax.custom_jvp(lambda *arrays: function(*arrays))

    @guarded.defjvp
    def _(primals: object, tangents: object) -> PyTree:
        raise TypeError(
            "An operator with precision='fast' cannot be differentiated, because its float16 "
            "scales hold only for its own products. Use precision='mixed'."
        )

    return guarded
