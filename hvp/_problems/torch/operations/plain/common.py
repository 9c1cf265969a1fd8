"""What the spellings share."""

import math
from collections.abc import Callable
from typing import Any

import torch

Tensor = Any
Spelling = Callable[..., Any]


def wide(x: Tensor) -> Tensor:
    """PyTorch's kernels compute in at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def flat_at_zero(x: Tensor, exponent: float) -> Tensor:
    """A positive power, with derivatives of 0 at 0."""
    return x.masked_fill(x == 0, 1).pow(exponent).masked_fill(x == 0, 0)


def length(x: Tensor, p: float, dim: Any = -1) -> Tensor:
    """A norm that keeps its axis. At zero, PyTorch's own has a second derivative of NaN."""
    x = wide(x)
    if p <= 0 or p in (1, math.inf):
        return torch.linalg.vector_norm(x, p, dim, keepdim=True)
    powers = x * x if p == 2 else flat_at_zero(x.abs(), p)
    return flat_at_zero(powers.sum(dim, keepdim=True), 1 / p)
