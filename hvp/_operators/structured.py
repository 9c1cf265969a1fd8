"""Operators that solvers and workflows build for themselves."""

from typing import Any, Self

import jax

from hvp._operators.base import Operator
from hvp._operators.expressions import Wrapper
from hvp._operators.products import BuiltIn, by_vector
from hvp._operators.traits import Traits
from hvp._params import vectors
from hvp._params.space import Space, Vector


class LowRankUpdate(BuiltIn, Operator):
    """multiple·I + Σᵢ weightsᵢ·uᵢuᵢᵀ."""

    def __init__(self, space: Space, multiple: jax.Array, weights: jax.Array, block: Vector):
        self._space, self._multiple, self._weights, self._block = space, multiple, weights, block

    @by_vector
    def _apply(self, vector: Vector) -> Vector:
        along = self._weights * vectors.overlaps(self._block, vector)
        return vectors.add(vectors.combine(along, self._block), self._multiple, vector)


class CheapOnly(Wrapper, Operator):
    """An operator whose solvers take its own products for exact, for a caller who checks itself."""

    def _exact(self) -> Self:
        return self


class OneOfSeveral(Wrapper, Operator):
    """An operator for solvers that run side by side, once each, and share its compiled product."""

    def _traits(self) -> Traits:
        return self._inner._traits()._replace(is_own_program=True, is_one_of_several=True)

    def _for_compiling(self) -> Any:
        return self._inner._for_compiling()
