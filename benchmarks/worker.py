"""Measures one item in this fresh process, and prints a line of JSON for each figure."""

import fcntl
import importlib
import json
import os
import signal
import sys
from functools import partial
from pathlib import Path
from typing import IO

import jax

from benchmarks.parts import ITEMS, Item
from benchmarks.timing import Run

_LIBRARIES = ("jax", "torch", "transformers", "timm")


def _wait_for(lock: IO[str], kind: int, cap: float) -> None:
    """The cap starts again with each turn. Its signal ends the process even while XLA compiles."""
    signal.setitimer(signal.ITIMER_REAL, 0)
    fcntl.flock(lock, kind)
    signal.setitimer(signal.ITIMER_REAL, cap)


def _card(item: Item) -> str:
    if item.name.endswith("/pytorch") or item.name.startswith("torch-products/"):
        cuda = sys.modules["torch"].cuda
        return cuda.get_device_name() if cuda.is_available() else "cpu"
    return jax.devices()[0].device_kind


def _versions() -> dict[str, str]:
    loaded = [name for name in _LIBRARIES if name in sys.modules]
    return {name: sys.modules[name].__version__.partition("+")[0] for name in loaded}


def measure(item: Item, lock: IO[str], tiny: bool) -> None:
    signal.setitimer(signal.ITIMER_REAL, item.cap)
    module, function = item.function.split(".")
    readings = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    if torch := sys.modules.get("torch"):
        torch.set_float32_matmul_precision("high")
    take, share = (partial(_wait_for, lock, x, item.cap) for x in (fcntl.LOCK_EX, fcntl.LOCK_SH))
    for reading in readings(Run(tiny, take, share), *item.arguments):
        if reading["value"] is not None:
            setting = {"card": _card(item), "versions": _versions()}
            print(json.dumps({"item": item.name} | reading | setting), flush=True)


if __name__ == "__main__":
    name, lock_path, size = sys.argv[1:]
    with Path(lock_path).open() as lock_file:
        measure(ITEMS[name], lock_file, size == "tiny")
        # Python's own exit takes seconds, and the lock should go together with the GPU's memory.
        os._exit(0)
