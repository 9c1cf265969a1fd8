"""Whether the kernels may serve, which is settled once for each kind of attention.

Their check takes longer to compile than a whole network. So a program is planned as if they passed,
and is planned again if they do not. The check is spared where the very products that run on the
kernels are compared with true ones anyway.
"""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax

from hvp._compiler.config import Target
from hvp._compiler.kernels import check
from hvp._compiler.kernels.halves import HEAD_SIZES, kernel_head_size
from hvp._runtime import scheduler
from hvp._runtime.caches import Recent
from hvp._runtime.devices import Device
from hvp._runtime.scheduler import Job

_Built = TypeVar("_Built")


class Check(NamedTuple):
    device: Device
    specimen: check.Specimen
    is_strict: bool


@dataclass
class _Deferral:
    owed: list[list[Check]] = field(default_factory=list)  # each as its programs keep it
    vouched: int = 0  # how many of those
    is_expected: bool = False  # whether products are going to be compared
    is_excused: bool = False

    def has_failed(self) -> bool:
        return any(_obstacle(own) for checks in self.owed for own in checks)


_verdicts: Recent[tuple[str | None]] = Recent(128)
_failed: list[Check] = []
_assumed: ContextVar[list[Check] | None] = ContextVar("assumed", default=None)
_deferral: ContextVar[_Deferral | None] = ContextVar("deferral", default=None)


def kernel_obstacle(target: Target, specimen: check.Specimen) -> str | None:
    """Why the kernels cannot serve, if so."""
    if target.capability[0] != 9:
        return "it needs a Hopper GPU"
    if not all(map(kernel_head_size, specimen.sizes)):
        return f"heads have more than {HEAD_SIZES[-1]} features"
    if jax.config.values["jax_enable_x64"]:
        return "jax_enable_x64 is set"
    if not target.config.checks_kernels:
        return None
    own = Check(target.device, specimen, target.config.is_strict)
    if (assumed := _assumed.get()) is None or _verdicts.get(own):
        return _obstacle(own)
    assumed.append(own)
    return None


def assuming(build: Callable[[], _Built]) -> tuple[_Built, list[Check]]:
    """Builds as if the checks passed, and gives those that it relies on."""
    token = _assumed.set(assumed := list[Check]())
    try:
        return build(), assumed
    finally:
        _assumed.reset(token)


def hold(checks: Sequence[Check], jobs: Callable[[], list[Job]]) -> bool:
    """Whether all pass. Those without a verdict run while XLA compiles the jobs."""
    if all(map(_verdicts.get, checks)):
        return not any(map(_obstacle, checks))
    with contextlib.suppress(Exception):  # The check, or else the first call, meets it too.
        scheduler.compile_ahead((), jobs(), on_a_gpu=True)
    has_failed = any(map(_obstacle, checks))
    scheduler.wait()
    return not has_failed


def beside_checks(build: Callable[[], _Built], jobs_of: Callable[[_Built], list[Job]]) -> _Built:
    built, checks = assuming(build)
    return built if hold(checks, lambda: jobs_of(built)) else build()


def with_checks_last(build: Callable[[], _Built]) -> _Built:
    """The checks that `build` defers run after it, unless it has made them needless."""
    token = _deferral.set(deferral := _Deferral())
    try:
        built = build()
    except Exception:
        if not deferral.has_failed():
            raise
    else:
        for checks in deferral.owed[: deferral.vouched]:
            checks.clear()  # Other programs keep theirs, since attention may weigh more there.
        if deferral.is_excused or not deferral.has_failed():
            return built
        del built
    finally:
        _deferral.reset(token)
    return build()


def defer(checks: list[Check], has_a_trial: bool) -> bool:
    """Leaves them to `with_checks_last`, if a comparison is to come."""
    deferral = _deferral.get()
    if deferral is None or not (has_a_trial or deferral.is_expected):
        return False
    deferral.owed.append(checks)
    return True


def expect_a_comparison() -> None:
    if deferral := _deferral.get():
        deferral.is_expected = True


def vouch() -> None:
    """Products on the kernels so far have agreed in every leaf, at weights that hide no term."""
    if deferral := _deferral.get():
        deferral.vouched = len(deferral.owed)


def excuse() -> None:
    """This operator's own products have agreed with true ones, which says nothing of others."""
    if deferral := _deferral.get():
        deferral.is_excused = True


def _obstacle(own: Check) -> str | None:
    if (verdict := _verdicts.get(own)) is None:
        # Another thread is outside the caller's trace, mesh and transfer guard.
        with ThreadPoolExecutor(1) as pool:
            try:
                error = pool.submit(check.largest_error, own.device, own.specimen).result()
                verdict = (
                    None if error <= check.MOST_ERROR else f"its check was off by {error:.1e}",
                )
            except Exception as failure:  # Mosaic's interface changes between releases.
                if own.is_strict:
                    raise
                verdict = (f"it raised {type(failure).__name__} with JAX {jax.__version__}",)
        _verdicts.put(own, verdict)
        _failed.extend([own] * bool(verdict[0]))
    return verdict[0]


def failures() -> int:
    """It is part of the key of whatever is kept together with its assumptions."""
    return len(_failed)
