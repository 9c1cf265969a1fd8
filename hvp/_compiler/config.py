"""What the compiler needs to know about the device that will run a program."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax

from hvp._compiler.ir.shares import Shares
from hvp._params.layout import Layout
from hvp._runtime import processes
from hvp._runtime.caches import memoize
from hvp._runtime.capacity import default_memory_limit
from hvp._runtime.devices import Device, compute_capability, old_gpu_notice
from hvp._runtime.frames import caller_level
from hvp._runtime.xla import is_top_level


@dataclass(frozen=True)
class Target:
    platform: str
    has_tf32: bool
    memory: int  # the default limit in bytes, for each device
    devices: int = 1
    shares: Shares = Shares()
    memory_guess: str | None = None  # a note for the plan, if `memory` was not reported
    device: Device = None  # on which kernels check themselves

    @staticmethod
    def of(array: jax.Array) -> "Target":
        if not isinstance(array, jax.core.Tracer):
            return _describe(next(iter(array.sharding.addressable_devices)))
        chosen = jax.default_device.value
        is_device = chosen is not None and not isinstance(chosen, str)
        return _describe(chosen if is_device else jax.local_devices(backend=chosen)[0])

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
def _describe(device: Device) -> Target:
    if notice := old_gpu_notice(device):
        warnings.warn(notice, RuntimeWarning, stacklevel=caller_level())
    has_tf32 = (compute_capability(device) or (0, 0)) >= (8, 0)
    limit, guess = default_memory_limit(device)
    return Target(device.platform, has_tf32, limit, memory_guess=guess, device=device)
