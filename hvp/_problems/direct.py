"""A problem's calls with nothing kept, for those who need no linearization."""

import functools
from collections.abc import Callable, Iterable

import jax

from hvp._compiler.frontend.call import Call
from hvp._compiler.ir.graph import Name
from hvp._compiler.options import Options
from hvp._compiler.plan.single import evaluate, single_product
from hvp._params import vectors
from hvp._params.space import Vector, zero_vector
from hvp._problems.batches.problem import no_batches_error
from hvp._problems.protocol import Evidence
from hvp._runtime.caches import jit
from hvp._runtime.noise import TF32_NOISE, rounding_noise
from hvp._runtime.tensors import in_the_form_of
from hvp._runtime.types import PyTree

Calls = Callable[[], Iterable[tuple[Call, float]]]
"""Gives one pass over the batches, each with its weight."""


class Direct:
    """It computes nothing unless it is asked for evidence."""

    def __init__(self, calls: Calls, is_mean: bool, options: Options) -> None:
        self.calls, self.is_mean, self.options = calls, is_mean, options

    @staticmethod
    def of(call: Call, options: Options) -> "OneCall":
        return OneCall(call, options)

    def evidence(self) -> Evidence:
        """Every batch gives a gradient and few give a product, so each has a program of its own."""
        return self._evaluate(None, "gradient")[0]

    def _multiply(self, vector: Vector) -> Vector:
        return self._evaluate(vector, "product")[1]

    def _evaluate(self, vector: Vector | None, only: Name | None) -> tuple[Evidence, Vector]:
        """With `only`, that result stands for both the gradient and the product."""
        values, sums, total = [], None, 0.0
        for call, weight in self.calls():
            if weight:  # A trial gives none to the batches that it does not compare.
                vector = vector or zero_vector(call.space)
                value, terms = evaluate(call, vector, self.options, only)
                values.append(value)
                sums, total = _added(sums, jax.device_put(weight), terms), total + weight
        if sums is None:
            raise no_batches_error()
        if self.is_mean and total != 1:
            sums = _added(None, jax.device_put(1 / total), sums)
        return self._products(call)._replace(values=values, gradient=sums[0]), sums[-1]

    def _products(self, call: Call) -> Evidence:
        has_tf32, precision = call.target.has_tf32, self.options.precision
        is_exact = precision == "highest" or not has_tf32
        eps = rounding_noise(call.space.dtype) if is_exact else TF32_NOISE
        return Evidence((), (), has_tf32 and precision is None, [(eps, self._multiply)])


class OneCall(Direct):
    """For one batch, compiling takes longer than running, so one program gives all the evidence."""

    def __init__(self, call: Call, options: Options) -> None:
        super().__init__(lambda: [(call, 1.0)], True, options)
        self.call = call

    def products(self) -> Evidence:
        """The evidence without the value and the gradient, which would take a run of their own."""
        return self._products(self.call)

    def _evaluate(self, vector: Vector | None, only: Name | None) -> tuple[Evidence, Vector]:
        return super()._evaluate(vector, None)


class OneProduct(OneCall):
    def __init__(self, v: PyTree, call: Call, options: Options) -> None:
        super().__init__(call, options)
        self._v = v
        self.product: Callable[[], PyTree] = functools.partial(single_product, call, v, options)

    def evidence(self) -> Evidence:
        """The product comes with it."""
        space, v = self.call.space, self._v
        vector, form = space.to_vector(v, "v")
        found, product = self._evaluate(vector, None)
        self.product = lambda: in_the_form_of(v, space.from_vector(product, form))
        return found


@jit
def _added(sums: list[Vector] | None, weight: jax.Array, terms: list[Vector]) -> list[Vector]:
    if sums is None:
        return [vectors.scale(weight, term) for term in terms]
    return [vectors.add(total, weight, term) for total, term in zip(sums, terms, strict=True)]
