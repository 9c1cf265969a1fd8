"""The base class of results."""

from dataclasses import dataclass

import jax


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    ok: jax.Array
    products: jax.Array
