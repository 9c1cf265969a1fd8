"""Moving arrays to the device, and saying where the work runs, and why when that is not the GPU."""

import os
import shutil
from pathlib import Path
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
