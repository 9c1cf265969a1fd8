"""The sums of several arrays in one kernel. JAX cannot transpose its own `reduce` of several."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Axes = tuple[int, ...]


def sum_together(arrays: Sequence[jax.Array], axes: Axes) -> list[jax.Array]:
    """The arrays have one shape and one dtype."""
    return list(_joint_sums.bind(*arrays, axes=axes))


def _reduced(*arrays: jax.Array, axes: Axes) -> list[jax.Array]:
    zeros = [np.zeros((), x.dtype) for x in arrays]
    return list(lax.reduce(list(arrays), zeros, lambda x, y: [*map(lax.add, x, y)], axes))


def _types(*kinds: Any, axes: Axes) -> list[Any]:
    return [jax.core.ShapedArray(np.delete(x.shape, axes).tolist(), x.dtype) for x in kinds]


def _derivative(primals: Any, tangents: Any, *, axes: Axes) -> tuple[Any, Any]:
    return sum_together(primals, axes), sum_together([*map(ad.instantiate_zeros, tangents)], axes)


def _transposed(cotangents: Any, *operands: Any, axes: Axes) -> list[jax.Array | None]:
    return [
        jnp.broadcast_to(lax.expand_dims(ad.instantiate_zeros(cotangent), axes), x.aval.shape)
        if ad.is_undefined_primal(x)
        else None
        for cotangent, x in zip(cotangents, operands, strict=True)
    ]


def _batched(arrays: Any, places: Any, *, axes: Axes) -> tuple[list[jax.Array], list[int]]:
    pairs = list(zip(arrays, places, strict=True))
    size = next(x.shape[place] for x, place in pairs if place is not None)
    in_front = [lax.broadcast(x, [size]) if i is None else jnp.moveaxis(x, i, 0) for x, i in pairs]
    return sum_together(in_front, tuple(axis + 1 for axis in axes)), [0] * len(arrays)


_joint_sums = Primitive("hvp_joint_sums")
_joint_sums.multiple_results = True
_joint_sums.def_impl(_reduced)
_joint_sums.def_abstract_eval(_types)
mlir.register_lowering(_joint_sums, mlir.lower_fun(_reduced, multiple_results=True))
ad.primitive_jvps[_joint_sums] = _derivative
ad.primitive_transposes[_joint_sums] = _transposed
batching.primitive_batchers[_joint_sums] = _batched
