"""Checksums of arrays that are the same on the host, on any device and under any sharding.

They are sums of integers, so the order of the additions does not matter. Checkpoints hold them, so
their values must never change.
"""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._runtime import processes
from hvp._runtime.caches import light_jit
from hvp._runtime.tensors import to_array
from hvp._runtime.xla import is_top_level

_SMALL_BYTES = 2**18  # up to here, a copy costs less than compiling a checksum


class Condensed(NamedTuple):
    """The `checksums` of a large array, which stand for it."""

    sums: jax.Array


def digest(*values: object) -> str:
    """Of values that have the same `repr` in every process."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def checksum(array: Any) -> int:
    return int(checksums(array, 0))


def checksums(array: Any, axes: int) -> np.ndarray:
    """One for each index of the first `axes` axes. Padding with zeros does not change them."""
    with jax.transfer_guard("allow"), jax.ensure_compile_time_eval():
        if hasattr(type(array), "__torch_function__"):
            # JAX would halve a wide type.
            is_wide = array.element_size() >= 8
            array = array.to_dense().numpy(force=True) if is_wide else to_array(array)
        if isinstance(array, jax.Array) and (_is_key(array) or array.nbytes > _SMALL_BYTES):
            array = Condensed(_sums_on_device(array, axes))
        if isinstance(array, Condensed):
            return np.asarray(processes.to_host(array.sums))
        with np.errstate(over="ignore"):
            return np.asarray(_sums(np.asarray(processes.to_host(array)), axes))


def for_later(arrays: Sequence[Any], axes: Mapping[int, int] | None = None) -> list[Any]:
    """Small stand-ins that give the same `checksums`, even after the arrays have been donated.

    `axes` has the argument of `checksums` by an array's place, where that is not 0.
    """

    def stand_in(place: int, array: Any) -> Any:
        if array is None:
            return None
        if not _is_key(array) and array.size * array.dtype.itemsize > _SMALL_BYTES:
            return Condensed(_sums_on_device(array, (axes or {}).get(place, 0)))
        return array

    found = list(itertools.starmap(stand_in, enumerate(arrays)))
    return _copies(found) if is_top_level() else found


def mixed(bits: Any) -> Any:
    """A one-to-one map of 32 bits, which keeps zero."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    return bits ^ (bits >> 15)


def places(shape: Sequence[int], axes: int = 0, xp: Any = jnp) -> Any:
    """A hash of each entry's index in all but the first `axes` axes, which broadcasts."""
    place = xp.ones([1] * len(shape), np.uint32)
    for axis in range(axes, len(shape)):
        along = [size if other == axis else 1 for other, size in enumerate(shape)]
        index = xp.arange(shape[axis], dtype=np.uint32).reshape(along)
        place = mixed(place * np.uint32(0x9E3779B1) + index)
    return place


def _sums(array: Any, axes: int) -> Any:
    xp: Any = np if isinstance(array, np.ndarray) else jnp
    if _is_key(array):
        array = jax.random.key_data(array)
    if array.dtype.kind == "c":
        array = xp.stack([array.real, array.imag], axis=-1)
    if array.dtype.itemsize == 8:
        bits = array.view(np.uint64)
        bits = bits.astype(np.uint32) + mixed((bits >> 32).astype(np.uint32))
    elif jnp.issubdtype(array.dtype, jnp.floating):
        bits = array.astype(np.float32).view(np.uint32)
    else:
        bits = array.astype(np.uint32)
    terms = mixed(mixed(bits) * (places(bits.shape, axes, xp) | np.uint32(1)))
    return terms.sum(tuple(range(axes, bits.ndim)), dtype=np.uint32)


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


_sums_on_device = light_jit(_sums, static_argnums=1)
_copies = light_jit(lambda tree: jax.tree.map(lambda array: array.copy(), tree))
