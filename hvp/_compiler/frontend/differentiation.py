"""The curvature matrices, as derivatives of functions of a list of arrays."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from hvp._compiler.options import Curvature

Arrays = list[jax.Array]

_RATIO = 3.669  # of successive steps. With a whole number, rounded quotients could agree by chance.
_MOST_STEPS = 20
_SETTLED = 0.05  # the relative error below which quotients count as converging


class _Search(NamedTuple):
    tried: jax.Array  # how many steps
    quotient: Arrays  # at the latest step
    bend: jax.Array  # its distance from the one-sided quotients
    change: jax.Array  # between that quotient and the one before
    best_step: jax.Array
    best_error: jax.Array
    is_done: jax.Array


def central_difference(
    gradient: Callable[[Arrays], Arrays], point: Arrays, here: Arrays, v: Arrays
) -> Arrays:
    """The Hessian's product from a step that is found by trial. `here` is the point's gradient.

    The size of an entry does not tell its scale: 1e-4 may be a rate on which the loss depends
    sharply, or a bias near zero. So the usual step is shortened until successive quotients agree.
    """
    eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in point)
    dtype = jnp.float64 if any(leaf.dtype == jnp.float64 for leaf in point) else jnp.float32
    centre, v = ([leaf.astype(dtype) for leaf in leaves] for leaves in (point, v))
    length = lax.stop_gradient(_largest(v))
    length = jnp.where(length > 0, length, 1)
    unit = [leaf / length for leaf in v]

    def quotient(step: jax.Array) -> tuple[Arrays, jax.Array]:
        """The central quotient, and how far the one-sided ones are from it."""

        def gradient_at(shift: jax.Array) -> Arrays:
            leaves = zip(centre, unit, point, strict=True)
            return gradient([(x + shift * u).astype(like.dtype) for x, u, like in leaves])

        pairs = lax.map(gradient_at, jnp.stack([step, -step]))
        pairs = [pair.astype(dtype) for pair in pairs]
        bends = [(p[0] + p[1]) / 2 - g.astype(dtype) for p, g in zip(pairs, here, strict=True)]
        return [(pair[0] - pair[1]) / (2 * step) for pair in pairs], _largest(bends) / step

    # The cube root balances rounding against truncation. The mantissa gives v and √2·v different
    # steps, which is how an operator measures its error.
    usual = eps ** (1 / 3) * _scale(centre, unit) * jnp.frexp(length)[0]
    least = eps ** (1 / 3) * _smallest_moved(centre, unit) / _RATIO**3
    step = _search(quotient, unit, *lax.stop_gradient((usual, least)), enough=eps ** (2 / 3))
    leaves = zip(quotient(lax.stop_gradient(step))[0], point, strict=True)
    return [(leaf * length).astype(like.dtype) for leaf, like in leaves]


def _search(
    quotient: Callable[[jax.Array], tuple[Arrays, jax.Array]],
    like: Arrays,
    usual: jax.Array,
    least: jax.Array,
    enough: float,
) -> jax.Array:
    """The step whose quotient agrees best with both its neighbours', or else the usual one."""

    def advance(old: _Search) -> _Search:
        judged = usual * _RATIO ** (2 - old.tried).astype(usual.dtype)  # the step of `old.quotient`
        new, bend = quotient(judged / _RATIO)
        change = _largest([a - b for a, b in zip(new, old.quotient, strict=True)])
        # A longer step has ratio² times the truncation error, a shorter one ratio times the
        # rounding error.
        gap = jnp.maximum(old.change / _RATIO**2, change / _RATIO)
        size = _largest(old.quotient)
        # Zero at the usual step is the answer. At a shorter one, it is a step lost in rounding.
        is_zero = (gap == 0) & (old.tried == 2)
        divisor = jnp.where(size > 0, size, 1)
        # Steps that leap over a narrow feature agree with each other, but not with the centre.
        error = jnp.where(size > 0, jnp.maximum(gap / divisor, (old.bend / divisor) ** 2), jnp.inf)
        error = jnp.where(old.tried < 2, jnp.inf, jnp.where(is_zero, 0, error))
        is_better = error < old.best_error
        is_past_best = ~is_better & (old.best_error < _SETTLED)
        is_last = (old.tried >= _MOST_STEPS) | ((old.tried >= 2) & (judged < least))
        return _Search(
            old.tried + 1,
            new,
            bend,
            change,
            jnp.where(is_better, judged, old.best_step),
            jnp.where(is_better, error, old.best_error),
            is_past_best | is_last | (error <= enough),
        )

    zero, zeros = jnp.zeros_like(usual), [jnp.zeros_like(leaf) for leaf in like]
    start = _Search(jnp.int32(0), zeros, zero, zero, usual, zero + _SETTLED, jnp.bool_(False))
    return lax.while_loop(lambda search: ~search.is_done, advance, start).best_step


def _scale(point: Arrays, unit: Arrays) -> jax.Array:
    """The typical size of the entries that move. Tiny ones start from that of all, up to 1."""
    weights = sum(jnp.sum(u**2) for u in unit)
    weighted = sum(jnp.sum((x * u) ** 2) for x, u in zip(point, unit, strict=True))
    overall = sum(jnp.sum(x**2) for x in point) / float(sum(x.size for x in point))
    floor = jnp.where(overall > 0, jnp.minimum(overall, 1), 1)
    return jnp.sqrt(jnp.maximum(weighted / jnp.maximum(weights, 1), floor))


def _smallest_moved(point: Arrays, unit: Arrays) -> jax.Array:
    sizes = (jnp.where(u != 0, abs(x), jnp.inf) for x, u in zip(point, unit, strict=True))
    return functools.reduce(jnp.minimum, [jnp.min(size, initial=jnp.inf) for size in sizes])


def _largest(leaves: Arrays) -> jax.Array:
    return functools.reduce(jnp.maximum, [jnp.max(abs(leaf), initial=0) for leaf in leaves])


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
