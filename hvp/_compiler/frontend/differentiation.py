"""The curvature matrices, as derivatives of functions of a list of arrays."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from hvp._compiler.frontend.differences import Arrays, central_difference
from hvp._compiler.options import Curvature

Function = Callable[[Arrays], Arrays]


class Mode(enum.Enum):
    FORWARD = "forward-over-reverse"
    REVERSE = "reverse-over-reverse"  # for functions that have no forward mode
    DIFFERENCES = "finite differences of the gradient"
    FORWARD_DIFFERENCES = "finite differences of a forward-mode gradient"


@dataclass(frozen=True)
class Differentiation:
    mode: Mode
    separated: bool  # values and tangents are computed in separate loops, which costs memory
    may_linearize: bool = True  # False for an operation with a jvp that cannot be split, as Pallas


def multiply(
    curvature: Curvature,
    how: Differentiation,
    forward: Function,
    criterion: Function,
    point: Arrays,
    v: Arrays,
) -> tuple[jax.Array, Arrays, Arrays]:
    """The value, gradient and curvature-vector product of `criterion(forward(point))`."""
    if curvature is Curvature.HESSIAN:
        return _hessian(how, lambda p: criterion(forward(p)), point, v)

    outputs, jv, pull_back = _jacobian(how, forward, point, v)
    if curvature is Curvature.JACOBIAN:  # whose last leaf stands for the outputs, and is not read
        product = [*pull_back([v[-1].astype(outputs[0].dtype)])[0][:-1], *jv]
        return outputs[0].sum(), [*map(jnp.zeros_like, point[:-1]), *outputs], product
    if curvature is Curvature.GAUSS_NEWTON:
        value, slope, weighted = _hessian(how, criterion, outputs, jv)
    else:
        (losses,) = outputs
        value, slope = losses.mean(), [jnp.full_like(losses, 1 / len(losses))]
        weighted = [jv[0] / len(losses)]
    return value, pull_back(slope)[0], pull_back(weighted)[0]


def _hessian(
    how: Differentiation, function: Function, point: Arrays, v: Arrays
) -> tuple[jax.Array, Arrays, Arrays]:
    def gradient(p: Arrays) -> tuple[Arrays, jax.Array]:
        value, slope = jax.value_and_grad(lambda q: function(q)[0])(p)
        return slope, value

    if how.mode is Mode.DIFFERENCES:
        return _differences(gradient, point, v)
    if how.mode is Mode.FORWARD_DIFFERENCES:
        return _differences(functools.partial(_forward_gradient, function), point, v)
    if how.mode is Mode.REVERSE:
        slope, pull_back, value = jax.vjp(gradient, point, has_aux=True)
        return value, slope, pull_back(v)[0]
    if how.separated:
        slope, push_forward, value = jax.linearize(gradient, point, has_aux=True)
        return value, slope, push_forward(v)
    slope, product, value = jax.jvp(gradient, (point,), (v,), has_aux=True)
    return value, slope, product


def _differences(
    gradient: Callable[[Arrays], tuple[Arrays, jax.Array]], point: Arrays, v: Arrays
) -> tuple[jax.Array, Arrays, Arrays]:
    slope, value = gradient(point)
    return value, slope, central_difference(lambda p: gradient(p)[0], point, slope, v)


def _forward_gradient(function: Function, point: Arrays) -> tuple[Arrays, jax.Array]:
    """One forward pass for each parameter, for a loss that has no reverse mode."""
    flat, unravel = ravel_pytree(point)

    def partial_derivative(index: jax.Array) -> jax.Array:
        axis = (jnp.arange(flat.size) == index).astype(flat.dtype)
        return jax.jvp(lambda x: function(unravel(x))[0], (flat,), (axis,))[1]

    slope = jax.lax.map(partial_derivative, jnp.arange(flat.size), batch_size=min(32, flat.size))
    return unravel(slope.astype(flat.dtype)), function(point)[0]


def _jacobian(
    how: Differentiation, forward: Function, point: Arrays, v: Arrays
) -> tuple[Arrays, Arrays, Callable[[Arrays], tuple[Arrays]]]:
    """The outputs, J·v, and the function u ↦ Jᵀ·u."""
    if how.mode is Mode.REVERSE:
        outputs, pull_back = jax.vjp(forward, point)
        _, push_forward = jax.vjp(pull_back, [jnp.zeros_like(output) for output in outputs])
        return outputs, push_forward((v,))[0], pull_back
    if not how.may_linearize:
        # Under vjp a custom_vjp runs its forward rule, and that can have a forward mode.
        outputs, jv = jax.jvp(lambda p: jax.vjp(forward, p)[0], (point,), (v,))
        return outputs, jv, jax.vjp(forward, point)[1]
    outputs, push_forward = jax.linearize(forward, point)
    return outputs, push_forward(v), jax.linear_transpose(push_forward, point)
