"""Products in float16 that stand in for those in TF32, for as long as they are as accurate."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp

from hvp._compiler.backend import Program
from hvp._compiler.plan.trial import Narrowing
from hvp._params import vectors
from hvp._params.space import Vector
from hvp._runtime.caches import light_jit

MOST_ERROR = 1.5e-3  # that a trial may find, where TF32 products alone show about half of it
MOST_SHRINKING = 16  # against the trial, before digits may be lost to underflow


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Narrowed:
    """The float16 copy of one batch's linearization."""

    residuals: list[jax.Array]
    gain: jax.Array  # as in `Verdict`
    program: Program = field(metadata={"static": True})

    @classmethod
    def tried(
        cls, narrowing: Narrowing, float32: Sequence[jax.Array], like: Vector
    ) -> tuple[Self | None, float]:
        """None if it is not accurate enough. The error that its trial found comes with it."""
        with jax.debug_nans(False), jax.debug_infs(False):
            verdict, residuals = narrowing(float32, like)
        error, typical = map(float, jax.device_get([verdict.error, verdict.typical_error]))
        if not (error <= MOST_ERROR and typical <= MOST_ERROR):
            return None, max(error, typical)
        return cls(residuals, verdict.gain, narrowing.multiply), max(error, typical)

    def multiply(self, given: Vector) -> Vector | None:
        """None if the scales do not suit this vector."""
        with jax.debug_nans(False), jax.debug_infs(False):
            product = tuple(self.program(*self.residuals, *given))
            return product if jax.device_get(_is_in_range(self.gain, given, product)) else None


def is_in_range(gain: jax.Array, given: Vector, product: Vector) -> jax.Array:
    """An overflow anywhere reaches the product, since all steps are linear.

    A vector is normalized before it meets the scales. So if it lies mostly where the loss is flat,
    the rest of it underflows, and that shows as a product far smaller than a random vector's.
    """
    size = vectors.norm(product)
    return jnp.isfinite(size) & (size * MOST_SHRINKING >= gain * vectors.norm(given))


_is_in_range = light_jit(is_in_range)
