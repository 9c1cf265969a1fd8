"""ATen's fake quantization in JAX. The gradient passes straight through, except where it clips."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array = jax.Array


def _quantized(x: Array, scale: Any, zero: Any, low: int, high: int) -> tuple[Array, Array]:
    """The result, and where it is not clipped. PyTorch multiplies by an inverse in float32."""
    scale, fixed = jnp.asarray(scale, np.float32), lax.stop_gradient(x)
    steps = fixed * (1 / scale)
    is_whole = jnp.issubdtype(jnp.result_type(zero), jnp.integer)
    level = jnp.round(steps) + zero if is_whole else jnp.round(steps + zero)
    is_inside = (low <= level) & (level <= high)
    rounded = lax.stop_gradient((jnp.clip(level, low, high) - zero) * scale)
    return rounded + jnp.where(is_inside, x - fixed, 0), is_inside


def _if_enabled(
    x: Array, scale: Array, zero: Array, enabled: Array, low: int, high: int
) -> tuple[Array, Array]:
    y, is_inside = _quantized(x, scale.reshape(()), zero.reshape(()).astype(int), low, high)
    is_off = enabled.reshape(()) == 0
    return jnp.where(is_off, x, y), is_inside | is_off


def _by_channel(
    x: Array, scale: Array, zero: Array, axis: int, low: int, high: int
) -> tuple[Array, Array]:
    shape = (-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return _quantized(x, scale.reshape(shape), zero.reshape(shape), low, high)


QUANTIZATION: dict[str, Callable[..., Any]] = {
    "fake_quantize_per_tensor_affine_cachemask": _quantized,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _if_enabled,
    "fake_quantize_per_channel_affine_cachemask": _by_channel,
}
