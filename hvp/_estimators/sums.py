"""Sums over a diagonal: which are wanted, to what error, and the record of their estimates.

They are held as a tuple of arrays: the total and the leaves' parts, or the pieces of a vector.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.interface import space_of
from hvp._operators.measuring import MOST_CHEAP_EPS
from hvp._operators.traits import Allowance, Diagonal
from hvp._params import vectors
from hvp._params.space import Space, Vector
from hvp._results.status import Status
from hvp._runtime.caches import jit
from hvp._runtime.types import Array, Key
from hvp._solvers.core import arguments
from hvp._solvers.core.solver import first_status

Detail = Literal["total", "leaf", "entry"]
Groups = tuple[tuple[int, ...], ...]  # the segments in each

LARGEST_EXACT = 64  # a smaller operator costs less to read off than to sample
FEWEST_PROBES = 32  # before an error bar is trusted to stop the run


class Sums(NamedTuple):
    space: Space
    detail: Detail
    groups: Groups | None = None  # in place of single leaves

    @property
    def in_words(self) -> str:
        return self.detail if self.groups is None else f"the groups of leaves {self.groups}"

    def of(self, entries: Vector) -> Vector:
        if self.detail == "entry":
            return entries
        parts = self.space.by_segment(entries) if self.detail == "leaf" else entries
        each = jnp.stack([jnp.sum(part) for part in parts])
        total = jnp.sum(each)
        if self.groups is not None:
            each = jnp.stack([jnp.sum(each[np.array(group)]) for group in self.groups])
        return (total, each) if self.detail == "leaf" else (total,)

    def zeros(self) -> Vector:
        if self.detail == "entry":
            return self.space.zeros()
        shapes = [(), (len(self.groups or self.space.segments),)] if self.detail == "leaf" else [()]
        return tuple(jnp.zeros(shape, self.space.dtype) for shape in shapes)

    def rounding(self, eps: Array, known: Vector, magnitude: jax.Array, mean: Vector) -> Vector:
        """The noise of the products in known + mean. `magnitude` is as in `probing`."""
        sizes = [jnp.abs(a) + jnp.abs(b) for a, b in zip(known, mean, strict=True)]
        if self.detail != "entry":
            sizes[0] = magnitude + jnp.abs(mean[0])
        return vectors.scale(eps, tuple(sizes))

    def have_exact(self, A: Operator) -> bool:
        """Whether true float32 products can take over from cheap ones."""
        return self.detail != "entry" and interface.exact(A) is not None


class Inputs(NamedTuple):
    rtol: Array
    atol: Array
    eps: Array  # of exact products
    noise: Array  # of the operator's own
    max_products: Array
    seed: Array
    part_rtol: Array | None = None

    @property
    def is_too_noisy(self) -> jax.Array:
        """Rounding may then have erased terms, and no error bar would show those."""
        return jnp.greater(self.noise, MOST_CHEAP_EPS)


def for_probing(A: Operator, saved: dict[str, Any]) -> Operator:
    """With true products if its terms may cancel, unless a saved run began with cheap ones.

    The rounding of a linearization is the same for every probe, so no scatter would show it.
    """
    exact = interface.exact(A) if interface.traits_of(A).may_cancel else None
    if exact is None or saved.get("has_exact") or saved.get("eps", 0) > 2 * exact.eps:
        return A
    return exact


def inputs_for(
    A: Operator, sums: Sums, budget: int, rtol: Array, atol: Array, key: Key | None
) -> Inputs:
    least = arguments.least_noise(A) if sums.have_exact(A) else A.eps
    best, noise = (np.array(x, A.dtype) for x in (least, A.eps))
    return Inputs(rtol, atol, best, noise, np.array(budget, np.int32), arguments.seed(key))


def with_measured_noise(A: Operator, inputs: Inputs, width: int | None) -> Inputs:
    return inputs._replace(noise=np.array(arguments.own_noise(A, width), A.dtype))


def goals(inputs: Inputs, value: Vector, atol: Array) -> Vector:
    """The standard errors that are asked for: the total's, and with `part_rtol` the parts'."""
    pairs = zip((inputs.rtol, inputs.part_rtol), value, strict=False)
    return tuple(jnp.maximum(atol, rtol * jnp.abs(x)) for rtol, x in pairs if rtol is not None)


def are_within(stderr: Vector, bounds: Vector) -> jax.Array:
    return jnp.stack([(x <= bound).all() for x, bound in zip(stderr, bounds, strict=False)]).all()


class Estimate(NamedTuple):
    value: Vector
    stderr: Vector
    status: jax.Array
    products: jax.Array

    def checked(self) -> "Estimate":
        is_bad = (self.status == Status.NON_FINITE) | ~jnp.isfinite(vectors.norm(self.value))
        value, stderr = jax.tree.map(lambda x: jnp.where(is_bad, jnp.nan, x), self[:2])
        status = first_status((is_bad, Status.NON_FINITE), (True, self.status))
        return Estimate(value, stderr, status, self.products)


def without_probes(
    A: Operator, sums: Sums, allowance: Allowance, saved: dict[str, Any]
) -> Estimate | None:
    """From the diagonal, if A can give that itself. A saved run of probes goes on as it began."""
    if space_of(A).size <= min(allowance.passes, LARGEST_EXACT):
        allowance = allowance._replace(passes=0)  # Reading it from products is exact too.
    found = None if saved else interface.diagonal_of(A, allowance)
    return found and _from_diagonal(sums, found)


@functools.partial(jit, static_argnums=0)
def _from_diagonal(sums: Sums, diagonal: Diagonal) -> Estimate:
    value, stderr = map(sums.of, diagonal[:2])
    return Estimate(value, stderr, jnp.int32(Status.CONVERGED), diagonal.passes).checked()
