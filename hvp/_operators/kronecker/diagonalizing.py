"""From the summed factors to each layer's eigenvectors and eigenvalues."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators.kronecker.statistics import Bases, Sums
from hvp._runtime.caches import jit

_BYTES_AT_ONCE = 2**30  # of factors; their eigenvectors and the workspace take several times that
_ROUNDINGS = 4


class _Orientation(NamedTuple):
    inputs: jax.Array
    slopes: jax.Array
    rows: jax.Array  # over which `inputs` is summed


def diagonalize(
    sums: Sums, rows: Mapping[tuple[int, bool], int], count: int
) -> tuple[list[Bases], dict[int, jax.Array]]:
    """Takes the factors of `count` layers out of `sums`, so that each is freed once it is done."""

    def taken(key: tuple[int, bool]) -> _Orientation:
        inputs = sums.inputs.pop(key)
        summed = jax.device_put(np.array(rows[key], inputs.dtype))
        return _Orientation(inputs, sums.slopes.pop(key), summed)

    found, waiting = [], []
    for number in range(count):
        waiting.append([taken(key) for key in ((number, False), (number, True)) if key in rows])
        if number == count - 1 or sum(x.nbytes for x in jax.tree.leaves(waiting)) > _BYTES_AT_ONCE:
            found += _diagonalized(waiting)
            waiting.clear()
    return [bases for bases, _ in found], dict(enumerate(values for _, values in found))


@jit
def _diagonalized(layers: list[list[_Orientation]]) -> list[tuple[Bases, jax.Array]]:
    found = []
    for trace, factors in map(_normalized, layers):
        (a, left), (g, right) = map(_spectrum, factors)
        found.append(((left, right), trace[:, None, None] * a[:, :, None] * g[:, None]))
    return found


def _normalized(layer: list[_Orientation]) -> tuple[jax.Array, list[jax.Array]]:
    """A layer's trace, and its two factors with a trace of 1.

    The Kronecker products of two orientations are replaced by the one with the same partial traces.
    """

    def trace_of(factor: jax.Array) -> jax.Array:
        return factor.sum(-1) if factor.ndim == 2 else jnp.trace(factor, axis1=1, axis2=2)

    def scaled(factor: jax.Array, share: jax.Array) -> jax.Array:
        below = total * trace_of(factor)
        by = jnp.where(below > 0, share / below, 0)
        return factor * by.reshape(-1, *[1] * (factor.ndim - 1))

    traces = [trace_of(a) / count * trace_of(g) for a, g, count in layer]
    total = functools.reduce(jnp.add, traces)
    sides = ([pair[side ^ turn] for turn, pair in enumerate(layer)] for side in (0, 1))
    return total, [functools.reduce(jnp.add, map(scaled, side, traces)) for side in sides]


def _spectrum(factor: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    if factor.ndim == 2 or factor.shape[-1] == 1:
        return factor.reshape(len(factor), -1), None
    values, axes = jnp.linalg.eigh(factor)
    # What rounding leaves of a zero would outweigh a small damping.
    noise = _ROUNDINGS * np.finfo(factor.dtype).eps * values[:, -1:]
    return jnp.where(values > noise, values, 0), axes
