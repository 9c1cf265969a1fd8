"""Checksums of arrays that are the same on the host, on any device and under any sharding.

They are sums of integers, so the order of the additions does not matter. Checkpoints hold them, so
their values must never change.
"""

import hashlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from hvp._runtime import notice, processes
from hvp._runtime.caches import Recent, light_jit
from hvp._runtime.scheduler import Job, compile_ahead
from hvp._runtime.tensors import to_array
from hvp._runtime.xla import Jitted, is_top_level

_SMALL_BYTES = 2**18  # up to here, a copy costs less than compiling a checksum

_compiled_for: Recent[bool] = Recent(64)
_thread = ThreadPoolExecutor(1, "hvp checksums")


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


def for_later(arrays: Sequence[Any]) -> list[Any]:
    """Small stand-ins that give the same `checksums`, even after the arrays have been donated."""
    small, large = _by_size(arrays)
    found = {place: Condensed(_sums_on_device(x, 0)) for place, x in large.items()}
    found |= zip(
        small,
        _copies([*small.values()]) if small and is_top_level() else small.values(),
        strict=True,
    )
    return [found.get(place) for place in range(len(arrays))]


def for_later_meanwhile(arrays: Sequence[Any], most_bytes: int) -> list[Any] | Future[list[Any]]:
    """`for_later` outside jit, with no wait for XLA if copies of the arrays fit in `most_bytes`.

    The first time, another thread compiles the programs and runs them on those copies.
    """
    kinds = tuple(x if x is None else (x.aval, x.committed) for x in arrays)
    if _compiled_for.get(kinds):
        return for_later(arrays)
    # Each thread has settings of its own, and JAX compiles again for other ones.
    values: Any = jax.config
    settings = [
        jax.enable_x64(values.jax_enable_x64),
        jax.default_device(values.jax_default_device),
        jax.default_matmul_precision(values.jax_default_matmul_precision),
    ]

    def compile_and_run(arrays: Sequence[Any]) -> list[Any]:
        small, large = _by_size(arrays)
        distinct = {(x.aval, x.committed): (x, 0) for x in large.values()}
        jobs = [Job(cast(Jitted, _sums_on_device), given) for given in distinct.values()]
        with settings[0], settings[1], settings[2], notice.wanted(False):
            compile_ahead([*jobs, Job(cast(Jitted, _copies), [[*small.values()]])])
            _compiled_for.put(kinds, True)
            return for_later(arrays)

    if sum(x.nbytes for x in arrays if x is not None) > most_bytes:
        return compile_and_run(arrays)
    return _thread.submit(compile_and_run, jax.device_put(list(arrays), may_alias=False))


def _by_size(arrays: Sequence[Any]) -> tuple[dict[int, Any], dict[int, Any]]:
    """By place, those that are copied, and the others."""
    small, large = {}, {}
    for place, array in enumerate(arrays):
        if array is None:
            continue
        if _is_key(array) or array.size * array.dtype.itemsize <= _SMALL_BYTES:
            small[place] = array
        else:
            large[place] = array
    return small, large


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


def of_entries(array: jax.Array, indices: jax.Array) -> jax.Array:
    """Under jit, what these entries of a flat array add to its checksum."""
    return _sums(array, 0, mixed(np.uint32(0x9E3779B1) + indices))


def _sums(array: Any, axes: int, place: Any = None) -> Any:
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
    place = places(bits.shape, axes, xp) if place is None else place
    terms = mixed(mixed(bits) * (place | np.uint32(1)))
    return terms.sum(tuple(range(axes, bits.ndim)), dtype=np.uint32)


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


_sums_on_device = light_jit(_sums, static_argnums=1)
_copies = light_jit(lambda tree: jax.tree.map(lambda array: array.copy(), tree))
