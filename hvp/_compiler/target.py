"""What the compiler needs to know about the device that will run a program."""

import os
from dataclasses import dataclass
from typing import Any

import jax

from hvp._caches import memoize

_ASSUMED_MEMORY = 16 * 2**30


@dataclass(frozen=True)
class Target:
    platform: str
    has_tf32: bool
    memory: int  # the default limit in bytes, over all the devices that hold the parameters
    devices: int = 1

    @staticmethod
    def of(array: Any) -> "Target":
        if not isinstance(array, jax.core.Tracer):
            sharding = array.sharding
            return _describe(next(iter(sharding.addressable_devices)), sharding.num_devices)
        chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
        is_device = chosen is not None and not isinstance(chosen, str)
        device = chosen if is_device else jax.local_devices(backend=chosen)[0]
        return _describe(device, max(1, jax.typeof(array).sharding.mesh.size))


@memoize
def _describe(device: Any, count: int) -> Target:
    if device.platform == "cpu":
        return Target("cpu", False, int(0.75 * _host_memory()), count)
    capability = str(getattr(device, "compute_capability", ""))
    major = capability.partition(".")[0]
    pool = (device.memory_stats() or {}).get("bytes_limit") or _ASSUMED_MEMORY
    has_tf32 = major.isdigit() and int(major) >= 8
    return Target(device.platform, has_tf32, int(0.9 * pool) * count, count)


def _host_memory() -> int:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return _ASSUMED_MEMORY
