"""ATen's activations, entrywise losses and fake quantization in JAX.

At a kink they have the derivatives that the installed PyTorch defines. PyTorch's decompositions of
these keep their values, but not their second derivatives.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch.utils._python_dispatch import _disable_current_modes

Array = jax.Array
_ATEN = torch.ops.aten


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


def _quantized(x: Array, scale: Any, zero: Any, low: int, high: int) -> tuple[Array, Array]:
    """The result, and where it is not clipped. There the gradient passes straight through."""
    scale, fixed = jnp.asarray(scale, np.float32), lax.stop_gradient(x)
    steps = fixed * (1 / scale)  # PyTorch too multiplies by an inverse in float32.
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


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    y = scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))
    return with_kink(y, x, 0.0, _ATEN.elu, alpha, scale, input_scale)


def _elu_backward(
    cotangent: Array, alpha: float, scale: float, input_scale: float, is_result: bool, x: Array
) -> Array:
    """After an ELU in place, `x` is its result."""
    left = x + alpha * scale if is_result else alpha * scale * jnp.exp(input_scale * (x < 0) * x)
    slope = jnp.where(x > 0, scale, input_scale * left)
    return cotangent * with_kink(slope, x, 0.0, _elu_slope, alpha, scale, input_scale, is_result)


def _elu_slope(x: Any, *options: float) -> Any:
    return _ATEN.elu_backward(torch.ones_like(x), *options, x)


def _hardswish(x: Array) -> Array:
    y = x * jnp.clip(x + 3, 0, 6) / 6
    return with_kink(with_kink(y, x, -3.0, _ATEN.hardswish), x, 3.0, _ATEN.hardswish)


def _rrelu(
    x: Array,
    noise: Array,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: None = None,
) -> Array:
    if training:
        raise NotImplementedError("in training, RReLU draws its slopes")
    return jnp.where(x > 0, x, x * ((lower + upper) / 2))


def _reduced(losses: Array, reduction: int) -> Array:
    return (jnp.asarray, jnp.mean, jnp.sum)[reduction](losses)


def _huber(x: Array, target: Array, reduction: int = 1, delta: float = 1) -> Array:
    residual = x - target
    size = residual * jnp.sign(residual)
    losses = jnp.where(size < delta, residual * residual / 2, delta * (size - delta / 2))
    return _reduced(losses, reduction)


def _smooth_l1(x: Array, target: Array, reduction: int = 1, beta: float = 1) -> Array:
    if beta:
        return _huber(x, target, reduction, beta) / beta
    return _reduced((x - target) * jnp.sign(x - target), reduction)


def _logs(p: Array) -> tuple[Array, Array]:
    return jnp.maximum(jnp.log(p), -100), jnp.maximum(jnp.log1p(-p), -100)


@jax.custom_jvp
def _surprise(p: Array, target: Array) -> Array:
    of_yes, of_no = _logs(p)
    return (target - 1) * of_no - target * of_yes


@_surprise.defjvp
def _surprise_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    """PyTorch bounds the slope, which keeps it finite after a sigmoid that has saturated."""
    p, target = primals
    held = jnp.where((p == 0) | (p == 1), lax.stop_gradient(p), p)
    slope = (held - target) / jnp.maximum(held * (1 - held), 1e-12)
    of_yes, of_no = _logs(held)
    return _surprise(p, target), slope * tangents[0] + (of_no - of_yes) * tangents[1]


def _binary_cross_entropy(p: Array, target: Array, weight: Any = None, reduction: int = 1) -> Array:
    losses = _surprise(p.astype(jnp.promote_types(p.dtype, "float32")), target)
    return _reduced(losses if weight is None else losses * weight, reduction)


ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "relu": jax.nn.relu,
    "hardtanh": lambda x, low=-1, high=1: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    "hardswish": _hardswish,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: (jax.nn.log_sigmoid(x), x),
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "elu": _elu,
    "elu_backward": _elu_backward,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "rrelu_with_noise": _rrelu,
    "rrelu_with_noise_functional": lambda x, noise, *args, **options: (
        _rrelu(x, noise, *args, **options),
        noise,
    ),
    "huber_loss": _huber,
    "smooth_l1_loss": _smooth_l1,
    "soft_margin_loss": lambda x, target, reduction=1: _reduced(
        jax.nn.softplus(-x * target), reduction
    ),
    "binary_cross_entropy": _binary_cross_entropy,
    "fake_quantize_per_tensor_affine_cachemask": _quantized,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _if_enabled,
    "fake_quantize_per_channel_affine_cachemask": _by_channel,
}
