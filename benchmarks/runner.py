"""Runs each item in a process of its own, and stores its figures as they come.

The processes take turns on the GPU by a file lock. Items that time their compiling hold it alone
throughout, while the next few import their libraries and build their models on the CPU. The others
hold it together while they compile, and alone while they time.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import figures
from benchmarks.parts import Item

# Those that prepare must leave the timed process most of the cores, since it compiles on them.
_PREPARING = min(3, (os.cpu_count() or 1) // 4)


def measure(items: list[Item], data: Path, commit: str, jobs: int, tiny: bool) -> list[str]:
    """Tries every item, and returns a sentence on each that failed."""
    failures: list[str] = []
    storing, start = threading.Lock(), time.monotonic()

    def store(item: Item, figure: figures.Figure) -> None:
        figure |= {"commit": commit, "date": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
        if isinstance(figure["value"], float):
            figure["value"] = float(f"{figure['value']:.4g}")
        if item.is_warm:
            figure["jobs"] = jobs
        if tiny:
            figure["tiny"] = True
        with storing:
            figures.store(data, [figure])
            told = f"{item.name}: {figure['quantity']} = {figure['value']}"
            print(f"{time.monotonic() - start:4.0f} s  {told}", file=sys.stderr, flush=True)

    def run(item: Item) -> None:
        environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        if item.is_warm:
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        size = "tiny" if tiny else "full"
        command = [sys.executable, "-m", "benchmarks.worker", item.name, lock.name, size]
        with subprocess.Popen(
            command, cwd=figures.ROOT, env=environment, stdout=subprocess.PIPE, text=True
        ) as process:
            for line in process.stdout or ():
                if line.startswith('{"item"'):
                    store(item, json.loads(line))
                else:
                    print(line, end="", file=sys.stderr)
        if process.returncode == -signal.SIGALRM:
            failures.append(f"{item.name} was stopped at its cap of {item.cap:g} s.")
        elif process.returncode:
            failures.append(f"{item.name} failed with status {process.returncode}.")

    def run_all(group: list[Item], at_once: int) -> None:
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(run, group))

    warm = [item for item in items if item.is_warm]
    with tempfile.NamedTemporaryFile() as lock:
        run_all([item for item in items if not item.is_warm], 1 + _PREPARING)
        # They go in rounds, since one that began to compile would hold up all that wait to time.
        rounds = -(-len(warm) // jobs)
        for first in range(rounds):
            run_all(warm[first::rounds], jobs)
    return failures
