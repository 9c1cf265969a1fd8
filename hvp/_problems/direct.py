"""A problem's calls with nothing kept, for those who need no linearization."""

import functools
from collections.abc import Callable, Iterable

import jax

from hvp._compiler.frontend.call import Call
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

    @classmethod
    def of(cls, call: Call, options: Options) -> "Direct":
        return cls(lambda: [(call, 1.0)], True, options)

    def evidence(self) -> Evidence:
        return self._evaluate(None)[0]

    def _evaluate(self, vector: Vector | None) -> tuple[Evidence, Vector]:
        """One program gives all of the evidence, so that it is compiled once."""
        values, sums, total = [], None, 0.0
        for call, weight in self.calls():
            given = zero_vector(call.space) if vector is None else vector
            value, *terms = evaluate(call, given, self.options)
            values.append(value)
            if weight:
                sums, total = _added(sums, jax.device_put(weight), terms), total + weight
        if sums is None:
            raise no_batches_error()
        is_scaled = self.is_mean and total != 1
        gradient, product = _added(None, jax.device_put(1 / total), sums) if is_scaled else sums
        has_tf32, precision = call.target.has_tf32, self.options.precision
        is_exact = precision == "highest" or not has_tf32
        eps = rounding_noise(call.space.dtype) if is_exact else TF32_NOISE
        products = [(eps, lambda v: self._evaluate(v)[1])]
        return Evidence(values, gradient, has_tf32 and precision is None, products), product


class OneProduct(Direct):
    def __init__(self, v: PyTree, call: Call, options: Options) -> None:
        super().__init__(lambda: [(call, 1.0)], True, options)
        self._v, self._call = v, call
        self._multiply: Callable[[], PyTree] = functools.partial(single_product, call, v, options)

    def evidence(self) -> Evidence:
        """The product comes with it."""
        space, v = self._call.space, self._v
        vector, form = space.to_vector(v, "v")
        found, product = self._evaluate(vector)
        self._multiply = lambda: in_the_form_of(v, space.from_vector(product, form))
        return found

    def product(self) -> PyTree:
        return self._multiply()


@jit
def _added(sums: list[Vector] | None, weight: jax.Array, terms: list[Vector]) -> list[Vector]:
    if sums is None:
        return [vectors.scale(weight, term) for term in terms]
    return [vectors.add(total, weight, term) for total, term in zip(sums, terms, strict=True)]
