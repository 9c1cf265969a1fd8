"""The device that will run a program, the thresholds tuned for it, and contributors' switches."""

import contextlib
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from hvp._compiler.ir.shares import Shares
from hvp._compiler.options import MemoryPlan
from hvp._params.layout import Layout
from hvp._runtime import processes
from hvp._runtime.caches import memoize
from hvp._runtime.devices import Device, compute_capability, default_memory_limit, old_gpu_notice
from hvp._runtime.frames import caller_level
from hvp._runtime.xla import is_top_level


class Alignment(NamedTuple):
    multiplications: int  # the fewest of a matmul that is aligned
    side: int  # the least that each of a matrix's sides must have
    padded: int  # the shortest axis that is padded
    multiple: int  # to which it is padded


class Thresholds(NamedTuple):
    """The defaults were measured on Hopper GPUs."""

    # A smaller block of scores or logits leaves the device idle.
    softmax_block_bytes: int = 2**27
    # A larger block of vectors is no faster than its columns.
    vector_block_bytes: int = 2**31
    # A step from the host costs about 0.5 ms, and a product of this size about 4 ms.
    long_product_bytes: float = 2**30
    long_convolutions: float = math.inf  # multiplications
    # A larger program fills the device with each kernel, so overlapping them slows it.
    largest_overlapping_bytes: int = 2**27
    # A faster plan is passed over if it leaves a solver fewer vectors than this.
    solver_vectors: int = 24
    # Below either, the attention kernels' conversions cost more than the scores that they spare.
    shortest_fused: int = 384  # queries, and keys
    fewest_fused_scores: int = 2**23
    plain_matmul: Alignment = Alignment(multiplications=2**30, side=1, padded=256, multiple=32)
    batched_matmul: Alignment = Alignment(multiplications=2**26, side=16, padded=48, multiple=8)
    # Copying an expert's matrix takes as long as multiplying so many rows by it.
    rows_for_a_matrix: int = 256
    # cuDNN is fast from the first width, and this much faster again at the second.
    full_channels: int = 64
    most_channels: int = 128
    speed_at_most_channels: float = 1.4
    fewest_positions_to_widen: int = 2**17
    # Launching more kernels costs more than a graph with fewer features on its edges can save.
    fewest_edge_entries: int = 2**21
    # A smaller FFT is over as soon as one matmul, and one with more modes needs less arithmetic.
    fewest_fourier_entries: int = 2**16
    most_fourier_modes: int = 64  # along an axis
    # A smaller tensor saves nothing in float16.
    smallest_narrowed_factor: int = 2**16  # entries
    smallest_narrowed_depthwise: int = 2**22
    # Less work in the loss of one batch, and of all, does not repay the trial of cheaper products.
    least_work_in_a_batch: float = 2e10  # multiplications
    least_work_in_a_pass: float = 4e12
    # The same for an operator on one batch, after what the host's queueing hides of each equation.
    least_work_in_one_batch: float = 2e11
    queued_work: float = 1.5e8
    # A smaller matmul is over in true float32 before its operands have been split.
    fewest_split_multiplications: float = 2**28
    # Copying a scan's operands out of their stacks costs more than compiling a few large steps.
    longest_unrolled: int = 8
    most_unrolled_equations: int = 20_000
    fewest_unrolled_bytes: int = 2**26
    # Fewer equal blocks compile sooner than they are rolled.
    fewest_equal_blocks: int = 3
    fewest_rolled_equations: int = 200
    # The host cannot queue smaller blocks as fast as they run. Enough of those become one scan.
    least_queued_work: float = 6e7  # multiplications for each equation
    fewest_scanned_blocks: float = 9
    # XLA gives the sums of such columns too few threads, and splits only those above the last.
    fewest_column_entries: int = 2**18
    shortest_column: int = 1024
    longest_unsplit_column: int = 4096
    # From a pack of residuals that outgrows the L1 cache, XLA copies each slice by a kernel.
    largest_packed_bytes: int = 2**14
    largest_pack_bytes: int = 2**16


_THRESHOLDS = {
    "gpu": Thresholds(),
    "cpu": Thresholds(
        fewest_equal_blocks=6,  # Four queued blocks made a product 40% slower, to save a second.
        least_queued_work=2**18,
        rows_for_a_matrix=64,
        fewest_scanned_blocks=6,
        softmax_block_bytes=2**24,
        vector_block_bytes=2**28,
        long_product_bytes=2**25,
        long_convolutions=2**20,  # Inside a loop, a CPU does them ten times slower.
    ),
}
_UNTUNED = Thresholds(
    long_product_bytes=math.inf, least_queued_work=math.inf, fewest_scanned_blocks=math.inf
)


class Config(NamedTuple):
    """The environment sets the first three, and `configured` sets any."""

    off: frozenset[str] = frozenset()  # the names of passes, or "none" for all optional ones
    dump: Path | None = None
    is_strict: bool = False
    # These plan for another device than the one that runs the programs.
    platform: str | None = None
    capability: tuple[int, int] | None = None
    checks_kernels: bool = True
    queues_when_traced: bool = False
    # These force a plan, which no memory limit can do for a tiny network.
    memory: MemoryPlan | None = None
    saves_memory: bool = False
    recomputed_share: float = 0.0


_changes: list[tuple[str, Any]] = []


@contextlib.contextmanager
def configured(**changes: Any) -> Iterator[None]:
    """Changes fields of `Config` and `Thresholds` for all threads. Tests and benchmarks use it."""
    if unknown := changes.keys() - {*Config._fields, *Thresholds._fields}:
        raise TypeError(f"The compiler has no setting {', '.join(sorted(unknown))}.")
    count = len(_changes)
    _changes.extend(changes.items())
    try:
        yield
    finally:
        del _changes[count:]


def _from_environment(passes: str | None, dump: str | None, strict: str | None) -> Config:
    entries = [entry.strip() for entry in (passes or "").split(",") if entry.strip()]
    if not all(entry == "none" or entry.startswith("-") for entry in entries):
        raise ValueError(f"HVP_PASSES must be like -name,-other or be none, but is {passes!r}.")
    off = frozenset(entry.removeprefix("-") for entry in entries)
    return Config(off, Path(dump) if dump else None, strict not in (None, "", "0"))


@dataclass(frozen=True)
class Target:
    platform: str
    capability: tuple[int, int]  # of an NVIDIA GPU, and else (0, 0)
    memory: int  # the limit in bytes, for each device
    tuned: Thresholds
    config: Config
    devices: int = 1
    shares: Shares = Shares()
    memory_guess: str | None = None  # a note for the plan, if `memory` was not reported
    device: Device = None  # on which kernels check themselves

    @staticmethod
    def of(array: jax.Array | None = None) -> "Target":
        """The device of an array, or else the default one."""
        if array is not None and not isinstance(array, jax.core.Tracer):
            device = next(iter(array.sharding.addressable_devices))
        elif isinstance(device := jax.default_device.value, str | None):
            device = jax.local_devices(backend=device)[0]
        switches = map(os.environ.get, ("HVP_PASSES", "HVP_DUMP", "HVP_STRICT"))
        return _configure(device, tuple(switches), tuple(_changes))

    @property
    def has_tf32(self) -> bool:
        return self.capability >= (8, 0)

    def on_mesh(
        self, layout: Layout, arrays: Sequence[jax.Array], owners: Sequence[int]
    ) -> "Target":
        devices, memory = layout.mesh.size, self.memory
        if self.platform == "cpu":
            memory //= min(devices, jax.local_device_count("cpu"))  # they share the machine's
        if layout.is_concrete and layout.mesh.is_multi_process and is_top_level():
            memory = min(processes.exchange(memory))  # or each might choose another plan
        shares = Shares.of(layout, arrays, owners)
        return replace(self, memory=memory, devices=devices, shares=shares)


@memoize
def _configure(
    device: Device, switches: tuple[str | None, ...], changes: tuple[tuple[str, Any], ...]
) -> Target:
    own = {name: value for name, value in changes if name in Config._fields}
    config = _from_environment(*switches)._replace(**own)
    platform = config.platform or device.platform
    others = {name: value for name, value in changes if name not in own}
    tuned = _THRESHOLDS.get(platform, _UNTUNED)._replace(**others)
    capability = config.capability or compute_capability(device) or (0, 0)
    if notice := old_gpu_notice(device):
        warnings.warn(notice, RuntimeWarning, stacklevel=caller_level())
    limit, guess = default_memory_limit(device)
    return Target(platform, capability, limit, tuned, config, memory_guess=guess, device=device)
