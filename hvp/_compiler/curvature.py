"""The curvature matrices, as derivatives of functions of a list of arrays."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

Arrays = list[Any]
Function = Callable[[Arrays], Arrays]


class Curvature(enum.Enum):
    HESSIAN = "Hessian"
    GAUSS_NEWTON = "GaussNewton"
    EMPIRICAL_FISHER = "EmpiricalFisher"


@dataclass(frozen=True)
class Differentiation:
    reverse_only: bool  # for functions that have no forward mode
    separated: bool  # so that no loop mixes values and tangents; costs memory

    def __str__(self) -> str:
        return "reverse-over-reverse" if self.reverse_only else "forward-over-reverse"


def multiply(
    curvature: Curvature,
    how: Differentiation,
    forward: Function,
    criterion: Function,
    point: Arrays,
    v: Arrays,
) -> tuple[Any, Arrays, Arrays]:
    """The value, gradient and curvature-vector product of `criterion(forward(point))`."""
    if curvature is Curvature.HESSIAN:
        return _hessian(how, lambda p: criterion(forward(p)), point, v)

    outputs, jv, pull_back = _jacobian(how, forward, point, v)
    if curvature is Curvature.GAUSS_NEWTON:
        value, slope, weighted = _hessian(how, criterion, outputs, jv)
    else:
        (losses,) = outputs
        value, slope = losses.mean(), [jnp.full_like(losses, 1 / len(losses))]
        weighted = [jv[0] / len(losses)]
    return value, pull_back(slope)[0], pull_back(weighted)[0]


def _hessian(
    how: Differentiation, function: Function, point: Arrays, v: Arrays
) -> tuple[Any, Arrays, Arrays]:
    def gradient(p: Arrays) -> tuple[Arrays, Any]:
        value, slope = jax.value_and_grad(lambda q: function(q)[0])(p)
        return slope, value

    if how.reverse_only:
        slope, pull_back, value = jax.vjp(gradient, point, has_aux=True)
        return value, slope, pull_back(v)[0]
    if how.separated:
        slope, push_forward, value = jax.linearize(gradient, point, has_aux=True)
        return value, slope, push_forward(v)
    slope, product, value = jax.jvp(gradient, (point,), (v,), has_aux=True)
    return value, slope, product


def _jacobian(
    how: Differentiation, forward: Function, point: Arrays, v: Arrays
) -> tuple[Arrays, Arrays, Callable[[Arrays], Any]]:
    """The outputs, J·v, and the function u ↦ Jᵀ·u."""
    if how.reverse_only:
        outputs, pull_back = jax.vjp(forward, point)
        _, push_forward = jax.vjp(pull_back, [jnp.zeros_like(output) for output in outputs])
        return outputs, push_forward((v,))[0], pull_back
    outputs, push_forward = jax.linearize(forward, point)
    return outputs, push_forward(v), jax.linear_transpose(push_forward, point)
