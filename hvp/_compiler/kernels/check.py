"""The kernels' check of themselves against the blockwise form, once for each kind of attention."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from hvp._compiler.config import Target
from hvp._compiler.kernels.attention import COUNTS, compute
from hvp._compiler.kernels.halves import HEAD_SIZES, kernel_head_size
from hvp._compiler.kernels.operands import Arrays, Form, Mask
from hvp._runtime import xla
from hvp._runtime.caches import memoize
from hvp._runtime.devices import Device

MOST_ERROR = 5e-3  # rounding gives a tenth of this
_QUERIES, _KEYS = 300, 460  # more tiles than are in flight, and some padding


class Specimen(NamedTuple):
    """All that an attention's kernels depend on, apart from lengths."""

    mask: Mask
    leaves: tuple[tuple[str, bool, bool], ...]  # a dtype, and whether it varies by query and by key
    sizes: tuple[int, int]  # of a key and of a value
    parts: tuple[str, ...]  # that may run as kernels


def kernel_obstacle(target: Target, specimen: Specimen) -> str | None:
    """Why the kernels cannot serve, if so."""
    if target.capability[0] != 9:
        return "it needs a Hopper GPU"
    if not all(map(kernel_head_size, specimen.sizes)):
        return f"heads have more than {HEAD_SIZES[-1]} features"
    if jax.config.values["jax_enable_x64"]:
        return "jax_enable_x64 is set"
    config = target.config
    return _checked(target.device, specimen, config.is_strict) if config.checks_kernels else None


@memoize
def _checked(device: Device, specimen: Specimen, is_strict: bool) -> str | None:
    # Threads compile side by side, and are outside the caller's trace, mesh and transfer guard.
    with ThreadPoolExecutor(len(specimen.parts)) as pool:
        try:
            errors = pool.map(functools.partial(largest_error, device, specimen), specimen.parts)
            error = np.max(list(errors))
        except Exception as failure:  # Mosaic's interface changes between releases.
            if is_strict:
                raise
            return f"it raised {type(failure).__name__} with JAX {jax.__version__}"
    return None if error <= MOST_ERROR else f"its check was off by {error:.1e}"


def largest_error(device: Device, specimen: Specimen, part: str) -> float:
    rng = np.random.default_rng(0)
    key, value = specimen.sizes
    shapes = [(_QUERIES, key), (_KEYS, key), (_KEYS, value), (_QUERIES, value), (_QUERIES, 1)]
    primals, tangents = (
        [rng.standard_normal(shape, np.float32) * np.float32(key**-0.25) for shape in shapes]
        for _ in range(2)
    )
    leaves = [_leaf(rng, *kind) for kind in specimen.leaves]
    bound = functools.partial(
        compute, form=Form(specimen.mask, _QUERIES, is_fused=True), precision=lax.Precision.HIGHEST
    )

    def both(primals: Arrays, tangents: Arrays, leaves: Arrays) -> list[Arrays]:
        fixed = [] if part == "survey" else bound(*primals[:2], *leaves, part="survey")
        operands = [*primals[: COUNTS[part][0]], *tangents[: COUNTS[part][1]], *fixed, *leaves]
        results = [bound(*operands, part=part, fused=fused) for fused in (True, False)]
        # Winners may differ in a tie, but not the shift, which is the score of the next.
        return [x[1:2] for x in results] if part == "survey" else results

    with jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
        arrays = jax.device_put((primals, tangents, leaves), device)
        untuned = xla.known(xla.OPTIONS | xla.UNTIMED)  # it runs once
        found, expected = jax.device_get(jax.jit(both, compiler_options=untuned)(*arrays))
    misses = [
        np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)
        for a, b in zip(found, expected, strict=True)
    ]
    return float(np.max(misses))


def _leaf(rng: np.random.Generator, dtype: str, by_query: bool, by_key: bool) -> np.ndarray:
    """Integers are taken for positions, and the rest for flags."""
    shape = (_QUERIES if by_query else 1, _KEYS if by_key else 1)
    if dtype == "int32" and by_query != by_key:
        return np.arange(max(shape), dtype=dtype).reshape(shape)
    return (rng.random(shape) < 0.8).astype(dtype) if by_query or by_key else np.ones(shape, dtype)
