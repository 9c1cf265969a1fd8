"""A folder with the latest state of one run. Orbax writes it, atomically and shard by shard."""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from hvp._results.archive import FilePath
from hvp._runtime import processes
from hvp._runtime.types import PyTree

FORMAT = "hvp checkpoint"
VERSION = 2

_PREFIX = "products"
_NEXT_PHASE = "sequel"  # the folder's name in the format
_LOCK = ".lock"
# A separator, the ending of TensorStore's locks, a bucket's prefix, and bytes that are no UTF-8.
_SPECIAL = re.compile(r"\\|\.__lock(?=/)|gs:(?=/)|[\ud800-\udfff]")
_SECONDS_BETWEEN_WRITES = 300
_MOST_TIME_IN_WRITES = 0.1

Identity = dict[str, Any]
Contents = dict[str, Any]
"""Checksums of what one matrix or one set of examples consists of."""


class Checkpoint:
    """`every` counts products. Without it, the clock decides when to write."""

    def __init__(self, folder: FilePath, every: int | None, is_global: bool) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise TypeError(f"checkpoint must be the path of a folder, but is {folder!r}.")
        if not is_global and jax.process_count() > 1:
            raise ValueError(
                "With several processes, Orbax saves only what all of them compute together, but "
                "this operator is one process's own. Put the parameters on a mesh of all devices, "
                "or run without jax.distributed."
            )
        self.every, self.saved_at, self._is_global = every, 0, is_global
        self.identity: Identity = {}
        self.saved_version = VERSION
        self.saved_apart: list[int] = []  # the leaves that were pieces of their own
        self.is_of_a_part = False  # whose outcome the whole run saves
        self.noise = 0.0  # by which the vectors that a run is given may differ when it resumes
        self._folder = _absolute(os.fspath(folder))
        self._next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES
        _require_plain_path(os.fspath(self._folder))
        _require_own_folder(self._folder)

    def next_phase(self, identity: Identity) -> "Checkpoint":
        """For a second phase of the same run, with a state of another form."""
        next_phase = Checkpoint(self._folder / _NEXT_PHASE, self.every, self._is_global)
        next_phase.identity = identity
        return next_phase

    def part(self, name: str) -> "Checkpoint":
        """For one of many solves in a run."""
        part = Checkpoint(self._folder / _NEXT_PHASE / name, self.every, self._is_global)
        part.is_of_a_part, part.noise = True, self.noise
        return part

    def names_of_parts(self) -> list[str]:
        parts = self._folder / _NEXT_PHASE
        return [x.name for x in parts.iterdir() if x.is_dir()] if parts.exists() else []

    def drop_parts(self) -> None:
        if processes.is_first() and (self._folder / _NEXT_PHASE).exists():
            with self._explained("write"):
                (self._folder / _NEXT_PHASE).rmtree()
        if self._is_global:
            processes.exchange(None)  # so that no process writes the next part before this

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out of the folder. The system frees the lock if this one is killed."""
        from filelock import FileLock, Timeout

        self._require_writable()
        with contextlib.ExitStack() as held:
            is_taken = False
            if (
                "://" not in os.fspath(self._folder) and processes.is_first()
            ):  # buckets have no locks
                try:
                    held.enter_context(FileLock(self._folder / _LOCK, timeout=0))
                except Timeout:
                    is_taken = True
            if processes.exchange(is_taken)[0] if self._is_global else is_taken:
                raise ValueError(
                    f"Another run is using the checkpoint in {self._folder}. Wait for it to end, "
                    "or name another folder."
                )
            yield

    def is_due(self, products: int) -> bool:
        """Whether the state must be written before the run goes on to this many products."""
        if self.every is not None:
            return products > self.saved_at + self.every
        is_late = time.monotonic() >= self._next_write
        return bool(processes.exchange(is_late)[0]) if self._is_global else is_late

    def peek(self) -> Identity:
        """`read_identity` before the run has claimed the folder. Empty if there is no state."""
        exists = self._folder.exists()
        if not (any(processes.exchange(exists)) if self._is_global else exists):
            return {}
        with self.claimed():
            return self.read_identity() or {}

    def read_identity(self) -> Identity | None:
        """What the saved state is of, or None if there is none."""
        if not self._folder.exists():
            return None
        with self._opened("read") as (manager, args):
            if (step := manager.latest_step()) is None:
                return None
            header = manager.restore(step, args=args.Composite(run=args.JsonRestore()))["run"]
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise ValueError(f"{self._folder} is not a checkpoint of hvp. Name another folder.")
        if header["version"] > VERSION:
            raise ValueError(
                f"{self._folder} has format version {header['version']}, from a newer release. "
                f"This one reads up to version {VERSION}: upgrade hvp."
            )
        self.saved_at, self.saved_version = step, header["version"]
        self.saved_apart = header["identity"].get("apart", [])
        return dict(header["identity"])

    def restore(self, types: PyTree) -> PyTree:
        """The saved state, given its `jax.ShapeDtypeStruct`s. One with no sharding is for NumPy."""
        named = _named(types)
        blanks = {
            name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in named.items()
        }
        wanted = {name: x if x.sharding else blanks[name] for name, x in named.items() if x.size}
        with self._opened("read") as (manager, args):
            request = args.Composite(state=args.StandardRestore(wanted))
            found = blanks | manager.restore(self.saved_at, args=request)["state"]
            arrays = [
                jax.device_put(found[name], x.sharding) if x.sharding else found[name]
                for name, x in named.items()
            ]
        return jax.tree.unflatten(jax.tree.structure(types), arrays)

    def save(self, products: int, state: PyTree) -> None:
        """Returns once the state is safe. Only then is the one before it deleted."""
        began = time.monotonic()
        arrays = {name: array for name, array in _named(state).items() if array.size}
        header = {"format": FORMAT, "version": VERSION, "identity": self.identity}
        with self._opened("write") as (manager, args):
            items = args.Composite(state=args.StandardSave(arrays), run=args.JsonSave(header))
            manager.save(products, args=items, force=True)
        pause = max(_SECONDS_BETWEEN_WRITES, (time.monotonic() - began) / _MOST_TIME_IN_WRITES)
        self.saved_at, self._next_write = products, time.monotonic() + pause

    def refusal(self, difference: str) -> ValueError:
        return ValueError(
            f"{self._folder} holds the checkpoint of another run: {difference}. Repeat that run's "
            "call to resume it, or name another folder."
        )

    def _require_writable(self) -> None:
        """Now, and not after hours of work. Each process writes its own shards."""
        name = f".{uuid.uuid4().hex}"
        with self._explained("write"):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_bytes(b"")
        try:
            if self._is_global:
                seen = all((self._folder / other).exists() for other in processes.exchange(name))
                if not all(processes.exchange(seen)):
                    raise ValueError(
                        f"checkpoint must be one folder that all processes see, but they do not "
                        f"share {self._folder}. Name one on a shared file system, or in a bucket."
                    )
        finally:
            (self._folder / name).unlink()

    @contextlib.contextmanager
    def _opened(self, verb: str) -> Iterator[tuple[Any, Any]]:
        import orbax.checkpoint as orbax

        options = orbax.CheckpointManagerOptions(
            max_to_keep=1,
            step_prefix=_PREFIX,
            create=False,
            # Orbax cleans in a thread that only a save waits for. That of a read could still be
            # running during the next save, and delete what it writes.
            cleanup_tmp_directories=verb == "write",
            enable_async_checkpointing=False,  # or a kill could lose two intervals
        )
        # Orbax merges its OCDBT files with a glob, to which a folder's brackets are a pattern.
        state = orbax.StandardCheckpointHandler(use_ocdbt="[" not in os.fspath(self._folder))
        handlers = {"state": state, "run": orbax.JsonCheckpointHandler()}
        with (
            self._explained(verb),
            jax.transfer_guard("allow"),
            orbax.CheckpointManager(
                self._folder, options=options, item_handlers=handlers
            ) as manager,
        ):
            yield manager, orbax.args

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:
            kind: Callable[[str], Exception] = OSError if verb == "write" else ValueError
            state = "Any earlier state is intact" if verb == "write" else "It may be damaged"
            raise kind(
                f"Cannot {verb} the checkpoint in {self._folder} ({type(error).__name__}: "
                f"{str(error)[:300]}). {state}."
            ) from error


def _absolute(folder: str) -> Any:
    from etils import epath  # as Orbax does, for buckets

    return epath.Path(folder if "://" in folder else os.path.abspath(os.path.expanduser(folder)))  # noqa: PTH100, PTH111


def _require_plain_path(folder: str) -> None:
    """TensorStore would put the arrays in another folder, or fail only at the first save."""
    path = folder.partition("://")[2] or folder.replace(os.sep, "/")
    if found := _SPECIAL.search(f"{path}/"):
        raise ValueError(
            f"The path of the checkpoint, {folder!r}, has {found[0]!r} in it, under which Orbax "
            "cannot store arrays. Name another folder."
        )


def _require_own_folder(folder: Any) -> None:
    """Old states are deleted, so the folder must hold nothing else."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"checkpoint must be a folder, but {folder} is a file.")
    for name in sorted(entry.name for entry in folder.iterdir()):
        if not name.startswith((f"{_PREFIX}_", ".")) and name != _NEXT_PHASE:
            raise ValueError(
                f"{folder} holds {name!r}, which is no part of a checkpoint of hvp. Name a new or "
                "empty folder, one for each run."
            )


def _named(state: PyTree) -> dict[str, Any]:
    paths = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in paths}
