"""The kernels' check of themselves against the blockwise form, on small random operands."""

import functools
import itertools
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from hvp._compiler.kernels.attention import COUNTS, compute
from hvp._compiler.kernels.operands import Arrays, Form, Mask
from hvp._runtime import notice, scheduler, xla
from hvp._runtime.devices import Device
from hvp._runtime.scheduler import Job

MOST_ERROR = 5e-3  # rounding gives a tenth of this
_QUERIES, _KEYS = 300, 460  # more tiles than are in flight, and some padding


class Specimen(NamedTuple):
    """All that an attention's kernels depend on, apart from lengths."""

    mask: Mask
    leaves: tuple[tuple[str, bool, bool], ...]  # a dtype, and whether it varies by query and by key
    sizes: tuple[int, int]  # of a key and of a value
    parts: tuple[str, ...]  # that may run as kernels


def largest_error(device: Device, specimen: Specimen) -> float:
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

    def results(parts: tuple[str, ...], fused: bool, arrays: list[Arrays]) -> list[jax.Array]:
        (primals, tangents, leaves), found = arrays, list[jax.Array]()
        surveyed = bound(*primals[:2], *leaves, part="survey")
        for part in parts:
            fixed = [] if part == "survey" else surveyed
            operands = [*primals[: COUNTS[part][0]], *tangents[: COUNTS[part][1]], *fixed, *leaves]
            own = bound(*operands, part=part, fused=fused)
            # Winners may differ in a tie, but not the shift, which is the score of the next.
            found += own[1:2] if part == "survey" else own
        return found

    with jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
        arrays = jax.device_put([primals, tangents, leaves], device)
        program = xla.Jitted(results, more_options=xla.UNTIMED, static_argnums=(0, 1))
        parts = specimen.parts[::-1]  # The last take longest to compile.
        calls = [*(((part,), True, arrays) for part in parts), (parts, False, arrays)]
        with notice.wanted(False):
            scheduler.compile_ahead([Job(program, call) for call in calls])
            *found, expected = jax.device_get([program(*call) for call in calls])
    misses = [
        np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)
        for a, b in zip(itertools.chain(*found), expected, strict=True)
    ]
    return float(np.max(misses))


def _leaf(rng: np.random.Generator, dtype: str, by_query: bool, by_key: bool) -> np.ndarray:
    """Integers are taken for positions, and the rest for flags."""
    shape = (_QUERIES if by_query else 1, _KEYS if by_key else 1)
    if dtype == "int32" and by_query != by_key:
        return np.arange(max(shape), dtype=dtype).reshape(shape)
    return (rng.random(shape) < 0.8).astype(dtype) if by_query or by_key else np.ones(shape, dtype)
