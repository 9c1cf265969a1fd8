"""JAX's persistent compilation cache, so that a second run skips the compiling."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import jax

LIMIT = 2**31  # bytes


def enable() -> None:
    """Turns the cache on in the user's cache folder, unless they have configured it already."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    try:
        folder = _user_cache_folder() / "hvp"
        # Private, because whoever can write to this cache can run code as its reader.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # RuntimeError: there is no home folder.
        print(f"hvp: warning: running without a compilation cache: {error}", file=sys.stderr)
        return
    if settings["jax_compilation_cache_max_size"] < 0:  # otherwise JAX keeps to the user's limit
        _prune(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # Most of a small problem's programs take less than JAX's threshold of a second.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def disable() -> None:
    jax.config.update("jax_enable_compilation_cache", False)


def _prune(folder: Path) -> None:
    """Deletes the files that were used longest ago, until the rest fit the limit.

    JAX's own limit would also apply to a cache that the problem file sets. It ignores XLA's files,
    and stops storing programs in a folder that was filled without it.
    """
    files = []
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):  # Another run may be pruning too.
                status = path.lstat()
                files.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > LIMIT:
            with contextlib.suppress(OSError):
                path.unlink()


def _user_cache_folder() -> Path:
    configured = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if configured.is_absolute():
        return configured
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
