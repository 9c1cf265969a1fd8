"""Moving arrays to a device, how much memory it has, and why it may not be the GPU."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

import jax
import numpy as np

from hvp._runtime import residency
from hvp._runtime.types import PyTree

Device: TypeAlias = Any  # jax.Device, which has no stub

_OLDEST_SUPPORTED = (7, 5)  # Turing. Since 9.11, cuDNN runs on nothing older.


def to_device(item: Any) -> jax.Array:
    """An explicit transfer, from a copy: on the CPU, JAX may share a NumPy array's memory."""
    if isinstance(item, jax.Array):
        return item
    if isinstance(item, jax.Ref):
        raise TypeError(
            "The loss closes over a mutable jax.Ref, so it has no one Hessian. Pass its value, "
            "ref[...], as an argument."
        )
    with jax.ensure_compile_time_eval():
        return jax.device_put(item if isinstance(item, float) else np.array(item))


def tied_sharding(tree: PyTree) -> jax.sharding.Sharding | None:
    """That of the first array committed to one device, where a program's results will be too."""
    tied = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and x.committed)
    return next((x.sharding for x in tied if x.sharding.num_devices == 1), None)


def devices_of(tree: PyTree) -> list[Device]:
    """The devices that hold a tree's arrays, or else the default one."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    # Arrays that were placed by hand decide where a computation runs.
    placed = [array for array in arrays if array.committed] or [jax.device_put(0)]
    return sorted({device for array in placed for device in array.devices()}, key=str)


def describe(devices: list[Device]) -> str:
    first = devices[0]
    name = "cpu" if first.platform == "cpu" else f"{first.platform} ({first.device_kind})"
    return name if len(devices) == 1 else f"{len(devices)} x {name}"


def unused_gpu_notice(devices: list[Device]) -> str | None:
    """What to tell someone who has an NVIDIA driver and is computing on the CPU."""
    if devices[0].platform != "cpu" or not _nvidia_driver_present():
        return None
    if jax.default_backend() != "cpu":
        cause = "the problem puts its arrays there"
    elif platforms := jax.config.values["jax_platforms"]:
        cause = f"JAX_PLATFORMS is {platforms}"
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        cause = "CUDA_VISIBLE_DEVICES hides every GPU"
    else:
        cause = (
            'its CUDA wheels are missing or did not load. Run pip install "jax[cuda13]", '
            'or "jax[cuda12]" for a driver older than 580'
        )
    return f"an NVIDIA driver is present, but JAX is on the CPU: {cause}"


def compute_capability(device: Device) -> tuple[int, int] | None:
    """Of an NVIDIA GPU, such as (9, 0). None for any other device."""
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    return (int(major), int(minor)) if major.isdigit() and minor.isdigit() else None


def old_gpu_notice(device: Device) -> str | None:
    """What to tell someone whose convolutions would otherwise fail with a bare cuDNN status."""
    capability = compute_capability(device)
    if capability is None or capability >= _OLDEST_SUPPORTED:
        return None
    return (
        f"{device.device_kind} has compute capability {device.compute_capability}, and hvp "
        "supports 7.5 (T4, RTX 20) and newer. cuDNN 9.11 dropped older cards, so convolutions may "
        'fail. Try pip install "jax[cuda12]" "nvidia-cudnn-cu12<9.11", or use the CPU with '
        "JAX_PLATFORMS=cpu."
    )


def why_not_gpu(devices: list[Device]) -> str | None:
    if devices[0].platform == residency.GPU:
        return None
    return unused_gpu_notice(devices) or f"the device is {describe(devices)}"


def _nvidia_driver_present() -> bool:
    return Path("/proc/driver/nvidia/version").exists() or shutil.which("nvidia-smi") is not None


_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_ASSUMED_MEMORY = 16 * 2**30
_POOL_SHARE = 0.75  # of a GPU's memory, which JAX reserves unless one of these variables is set
_POOL_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def default_memory_limit(device: Device) -> tuple[int, str | None]:
    """The limit in bytes, and a note if it rests on a guess."""
    if device.platform == "cpu":
        size, share = min([*_physical_memory(), *_cgroup_limits()], default=None), 0.75
    else:
        size, share = (device.memory_stats() or {}).get("bytes_limit"), 0.9
    # From JAX 0.12 the default pool may grow to the whole card. Plan for the part that it starts
    # with, since cuDNN, other processes and the screen may have taken the rest.
    card = getattr(device, "device_memory_bytes_limit", 0) if device.platform == "gpu" else 0
    pool = _POOL_SHARE * card
    if size:
        is_default_pool = pool > 0 and not any(map(os.environ.get, _POOL_VARIABLES))
        return int(share * (min(size, pool) if is_default_pool else size)), None
    basis = f"{_POOL_SHARE:.0%} of the card is" if pool > 0 else "16 GiB are"
    guess = f"the memory limit is a guess, that {basis} available; set memory_limit if not"
    return int(share * (pool if pool > 0 else _ASSUMED_MEMORY)), guess


def _physical_memory() -> Iterator[int]:
    with contextlib.suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf
        yield os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _cgroup_limits() -> Iterator[int]:
    """The limits that Docker, Slurm and the like set on this process's cgroup and its ancestors."""
    try:
        memberships = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:  # version 2
            mount, name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = _CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            # A container sees only some of these folders, and no limit is spelled "max".
            with contextlib.suppress(OSError, ValueError):
                yield int((mount / group / name).read_text())
