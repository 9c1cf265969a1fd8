"""The kernels' check of themselves against the blockwise form, once for each kind of attention."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax

from hvp._compiler.config import Target
from hvp._compiler.kernels.attention import COUNTS, compute
from hvp._compiler.kernels.halves import HEAD_SIZES, kernel_head_size
from hvp._compiler.kernels.operands import Arrays, Form, Mask
from hvp._runtime import notice, scheduler, xla
from hvp._runtime.caches import Recent
from hvp._runtime.devices import Device
from hvp._runtime.scheduler import Job

MOST_ERROR = 5e-3  # rounding gives a tenth of this
_QUERIES, _KEYS = 300, 460  # more tiles than are in flight, and some padding

_Built = TypeVar("_Built")


class Specimen(NamedTuple):
    """All that an attention's kernels depend on, apart from lengths."""

    mask: Mask
    leaves: tuple[tuple[str, bool, bool], ...]  # a dtype, and whether it varies by query and by key
    sizes: tuple[int, int]  # of a key and of a value
    parts: tuple[str, ...]  # that may run as kernels


class _Check(NamedTuple):
    device: Device
    specimen: Specimen
    is_strict: bool


_verdicts: Recent[tuple[str | None]] = Recent(128)
_trusted: ContextVar[list[_Check] | None] = ContextVar("trusted", default=None)


def kernel_obstacle(target: Target, specimen: Specimen) -> str | None:
    """Why the kernels cannot serve, if so."""
    if target.capability[0] != 9:
        return "it needs a Hopper GPU"
    if not all(map(kernel_head_size, specimen.sizes)):
        return f"heads have more than {HEAD_SIZES[-1]} features"
    if jax.config.values["jax_enable_x64"]:
        return "jax_enable_x64 is set"
    if not target.config.checks_kernels:
        return None
    check = _Check(target.device, specimen, target.config.is_strict)
    if (trusted := _trusted.get()) is None or _verdicts.get(check):
        return _obstacle(check)
    trusted.append(check)
    return None


def beside_checks(build: Callable[[], _Built], jobs_of: Callable[[_Built], list[Job]]) -> _Built:
    """Builds as if the checks passed, and runs them while XLA compiles. If not, it builds again."""
    token = _trusted.set(trusted := list[_Check]())
    try:
        built = build()
    finally:
        _trusted.reset(token)
    if not trusted:
        return built
    with contextlib.suppress(Exception):  # The check, or else the first call, meets it too.
        scheduler.compile_ahead((), jobs_of(built), on_a_gpu=True)
    has_failed = any(map(_obstacle, trusted))
    scheduler.wait()
    return build() if has_failed else built


def _obstacle(check: _Check) -> str | None:
    if (verdict := _verdicts.get(check)) is None:
        # Another thread is outside the caller's trace, mesh and transfer guard.
        with ThreadPoolExecutor(1) as pool:
            try:
                error = pool.submit(largest_error, check.device, check.specimen).result()
                verdict = (None if error <= MOST_ERROR else f"its check was off by {error:.1e}",)
            except Exception as failure:  # Mosaic's interface changes between releases.
                if check.is_strict:
                    raise
                verdict = (f"it raised {type(failure).__name__} with JAX {jax.__version__}",)
        _verdicts.put(check, verdict)
    return verdict[0]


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
