"""What every model's `problem()` has in common: its type, and the check of its sizes."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax

Problem = tuple[Callable[..., jax.Array], *tuple[Any, ...]]
"""`(loss, params, *args)`, where `loss(params, *args)` is a scalar."""


def require_at_least(minimum: int, **sizes: int) -> None:
    """Refuses sizes that would give an empty array, and with it a loss of NaN."""
    for name, size in sizes.items():
        if not isinstance(size, Integral) or size < minimum:
            raise ValueError(f"{name} must be an integer of at least {minimum}, got {size!r}")
