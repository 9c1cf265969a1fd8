"""Products in float16 that stand in for those in TF32, for as long as they are as accurate."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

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

    converted: list[jax.Array]  # the residuals that are not the float32 ones themselves
    gain: jax.Array  # as in `Verdict`
    narrowing: Narrowing = field(metadata={"static": True})

    @classmethod
    def tried(
        cls, narrowing: Narrowing, float32: Sequence[jax.Array], like: Vector
    ) -> tuple[Self | None, float]:
        """None if it is not accurate enough. The error that its trial found comes with it."""
        with jax.debug_nans(False), jax.debug_infs(False):
            verdict, residuals = narrowing(float32, like)
        error = float(np.max(jax.device_get([verdict.error, verdict.typical_error])))
        converted = residuals[len(narrowing.passed(float32)) :]
        return cls(converted, verdict.gain, narrowing) if error <= MOST_ERROR else None, error

    def multiply(self, float32: Sequence[jax.Array], given: Vector) -> Vector | None:
        """None if the scales do not suit this vector."""
        shared = self.narrowing.passed(float32)
        with jax.debug_nans(False), jax.debug_infs(False):
            product = tuple(self.narrowing.multiply(*shared, *self.converted, *given))
            return product if jax.device_get(_is_in_range(self.gain, given, product)) else None


def is_in_range(gain: jax.Array, given: Vector, product: Vector) -> jax.Array:
    """An overflow anywhere reaches the product, since all steps are linear.

    A vector is normalized before it meets the scales. So if it lies mostly where the loss is flat,
    the rest of it underflows, and that shows as a product far smaller than a random vector's.
    Whoever passes a vector of few entries may want those of the product, however small they are.
    """
    size, (filled, reached) = vectors.norm(product), map(_filled, (given, product))
    is_large = size * MOST_SHRINKING >= gain * vectors.norm(given)
    return jnp.isfinite(size) & is_large & (2 * filled >= reached)


def _filled(vector: Vector) -> jax.Array:
    return jnp.stack([jnp.sum(piece != 0, dtype=np.float32) for piece in vector]).sum()


_is_in_range = light_jit(is_in_range)
