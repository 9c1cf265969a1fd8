"""Derivatives at the points where a function has none, as the installed PyTorch defines them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch.utils._python_dispatch import _disable_current_modes

Array = jax.Array


@functools.cache
def expansion(function: Callable[..., Any], point: float, *options: float) -> tuple[float, ...]:
    """The value, slope and curvature that PyTorch gives. Its releases differ, so it is asked."""
    with _disable_current_modes(), torch.inference_mode(False), torch.enable_grad():
        x = torch.tensor(point, dtype=torch.float64, device="cpu", requires_grad=True)
        value = function(x, *options)
        (slope,) = torch.autograd.grad(value, x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope + 0 * x, x)
        return value.item(), slope.item(), curvature.item()


def with_kink(y: Array, x: Array, point: float, function: Any, *options: float) -> Array:
    """`y` is PyTorch's `function` of `x`, and gets its derivatives at this point."""
    value, slope, curvature = expansion(function, point, *options)
    is_on, step = x == point, x - point
    bend = curvature / 2 * jnp.where(is_on, step, 0) if curvature else 0
    return jnp.where(is_on, value + (slope + bend) * step, y)


def flat_where(is_flat: Array, function: Callable[..., Array], *operands: Array) -> Array:
    """An entrywise function, with derivatives of zero where its own are not finite."""
    moved = [jnp.where(is_flat, 1, x) for x in operands]
    return jnp.where(is_flat, function(*lax.stop_gradient(operands)), function(*moved))


def clamp(x: Array, min: Any = None, max: Any = None) -> Array:  # noqa: A002
    """On a bound, the slope goes to the input, to the bound, or half to each."""
    for bound, is_lower in ((min, True), (max, False)):
        if bound is not None:
            slope = expansion(_clamped, 0.0, is_lower, not isinstance(bound, int | float))[1]
            low, high = (x, bound) if is_lower else (bound, x)
            if slope == 0.5:
                x = jnp.maximum(x, bound) if is_lower else jnp.minimum(x, bound)
            else:
                x = jnp.where(low < high if slope else low <= high, bound, x)
    return x


def _clamped(x: Any, is_lower: bool, is_tensor: bool) -> Any:
    bound = torch.zeros_like(x) if is_tensor else 0
    return x.clamp(min=bound) if is_lower else x.clamp(max=bound)
