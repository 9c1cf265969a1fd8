"""A curvature matrix whose products another framework computes."""

from typing import Self

import jax
import jax.numpy as jnp

from hvp._operators.planned import Planned
from hvp._operators.symmetry import measure_asymmetry
from hvp._params.space import Vector
from hvp._problems.protocol import Host
from hvp._results.checkpoints import Contents
from hvp._runtime.xla import is_top_level

_LEAST_ASYMMETRY = 1e-3


class Hosted(Planned):
    traceable = False

    def __init__(self, host: Host) -> None:
        super().__init__(host.space, host.value, host.gradient, host.plan)
        self._host, self.asymmetry = host, 0.0
        if host.has_hooks and host.value.ndim == 0:
            found = measure_asymmetry(self)
            self.asymmetry = found if found > max(_LEAST_ASYMMETRY, 10 * self.eps) else 0.0

    def _settled(self) -> Self:
        """Every solver asks for this first."""
        if self.asymmetry:
            raise ValueError(
                f"A backward hook changes the gradient so that it is no longer any function's, and "
                f"this matrix is {self.asymmetry:.1%} from symmetric. Remove the hook."
            )
        return self

    @property
    def host(self) -> Host:
        if not is_top_level():
            raise TypeError(
                "This operator's products run in PyTorch (A.traceable is False), so it cannot be "
                "used under jit, vmap or grad. Its .plan says why."
            )
        return self._host

    def _own_contents(self) -> Contents:
        return self._host.contents()

    def _apply(self, vector: Vector) -> Vector:
        return self.host.multiply([vector])[0]

    def _apply_block(self, block: Vector) -> Vector:
        products = self.host.multiply(list(zip(*block, strict=True))) if len(block[0]) else []
        return tuple(map(jnp.stack, zip(*products, strict=True))) if products else block

    @property
    def batch_count(self) -> int | None:
        return self._host.batch_count

    @property
    def keeps_order(self) -> bool:
        return self._host.keeps_order

    def batch_quadratics(self, block: Vector) -> tuple[jax.Array, jax.Array]:
        return self.host.batch_quadratics(list(zip(*block, strict=True)))
