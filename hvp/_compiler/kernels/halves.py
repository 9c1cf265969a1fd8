"""A kernel's operands in float16, scaled for each group of heads so that nothing can overflow.

An operand x and its tangent share a scale: the longest row of x and of ẋ/pace is at most `UNIT`.
The *pace* is common to all tangents, so the two terms of a product's tangent can be summed by the
tensor cores. It is at least the largest tangent of a score.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.kernels.operands import Arrays
from hvp._compiler.kernels.spans import padded

UNIT = 2.0**13
HEAD_SIZES = (64, 128)  # smaller heads are padded

_TINY = 1e-30
_RANGE = 2.0**40  # of the pace around the tangents' sizes, where zeros leave it open


class Halves(NamedTuple):
    arrays: dict[str, jax.Array]
    sizes: dict[str, jax.Array]  # what `UNIT` stands for in q, k, v and g
    pace: jax.Array


def kernel_head_size(size: int) -> int | None:
    return next((padded_size for padded_size in HEAD_SIZES if size <= padded_size), None)


def to_halves(primals: Arrays, tangents: Arrays) -> Halves:
    """From q, k and perhaps v, g and d. The cotangent d of the rows' sums stays in float32."""
    lead = primals[1].shape[:-2]
    shared = (*(axis - len(lead) - 2 for axis, extent in enumerate(lead) if extent == 1), -2)
    values, dots = (dict(zip("qkvgd", x, strict=False)) for x in (primals, tangents))
    longest = iter(_longest_rows([*primals, *tangents], shared))
    sizes, speeds = ({name: next(longest) for name in names} for names in (values, dots))
    pace = _pace(sizes, speeds) if tangents else jnp.ones_like(sizes["k"])
    sizes = {n: jnp.maximum(x, speeds.get(n, 0) / pace) for n, x in sizes.items()}
    sizes = {name: jnp.maximum(size, _TINY) for name, size in sizes.items()}
    arrays = {}
    if "d" in values:
        sizes["v"] = jnp.maximum(sizes["v"], sizes.pop("d") / sizes["g"])
        arrays["d"] = padded(values.pop("d") / sizes["g"] / sizes["v"], -2)
        if tangents:
            arrays["dt"] = padded(dots.pop("d") / pace / sizes["g"] / sizes["v"], -2)
    for name, value in values.items():
        scaled = _tiled(value * (UNIT / sizes[name]))
        if name in "qk":
            # The scores need float32's digits, so queries and keys come in two parts.
            rounded = lax.reduce_precision(scaled, exponent_bits=5, mantissa_bits=10)
            scaled, arrays[name + "_low"] = rounded, (scaled - rounded).astype(np.float16)
        arrays[name] = scaled.astype(np.float16)
        if tangents:
            arrays[name + "t"] = _tiled(dots[name] / pace * (UNIT / sizes[name])).astype(np.float16)
    return Halves(arrays, sizes, pace)


def _longest_rows(arrays: Arrays, axes: tuple[int, ...]) -> Arrays:
    """Bounds that take no square, which could underflow.

    One from the largest entry alone is too loose for the outlying features of trained models.
    """
    found: dict[int, jax.Array] = {}
    for shape in dict.fromkeys(x.shape for x in arrays):
        # A stack takes one kernel, and launching kernels limits deep models.
        places = [place for place, x in enumerate(arrays) if x.shape == shape]
        entries = jnp.abs(jnp.stack([arrays[place] for place in places]))
        total, largest = (jnp.sqrt(f(entries, -1, keepdims=True)) for f in (jnp.sum, jnp.max))
        found.update(zip(places, (total * largest).max(axes, keepdims=True), strict=True))
    return [found[place] for place in range(len(arrays))]


def _pace(sizes: dict[str, jax.Array], speeds: dict[str, jax.Array]) -> jax.Array:
    fastest = functools.reduce(jnp.maximum, speeds.values())
    pace = jnp.maximum(speeds["q"] * sizes["k"] + sizes["q"] * speeds["k"], fastest / _RANGE)
    if "g" in sizes:
        # Otherwise both v and g could vanish beside their tangents.
        rates = [speeds[name] / jnp.maximum(sizes[name], _TINY) for name in "vg"]
        pace = jnp.maximum(pace, jnp.minimum(jnp.minimum(*rates), fastest * _RANGE))
    return jnp.maximum(pace, _TINY)


def _tiled(array: jax.Array) -> jax.Array:
    size = array.shape[-1]
    missing = (kernel_head_size(size) or size) - size
    return padded(jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]), -2)
