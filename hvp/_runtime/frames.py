"""Reading the call stack: whose code a frame runs, and which object has called."""

import functools
import site
import sys
import sysconfig
import traceback
from pathlib import Path
from typing import Any

import jax

_OWN = Path(__file__).parents[1]
_JAX = Path(jax.__file__).parent
_INSTALLED: tuple[str | Path, ...] = (
    _JAX.parent,
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)


def is_in_hvp(file: str) -> bool:
    return Path(file).is_relative_to(_OWN)


def is_in_jax(file: str) -> bool:
    return Path(file).is_relative_to(_JAX)


@functools.lru_cache(maxsize=1024)
def is_users(file: str) -> bool:
    """Whether a file is neither this library's, nor Python's, nor an installed package's."""
    is_installed = file.startswith("<frozen ") or any(map(Path(file).is_relative_to, _INSTALLED))
    return not (is_installed or is_in_hvp(file))


def caller_level() -> int:
    """The `stacklevel` at which a warning names the line that called this library."""
    frames = traceback.walk_stack(sys._getframe(1))
    return 1 + next(
        (i for i, (f, _) in enumerate(frames) if not is_in_hvp(f.f_code.co_filename)), 0
    )


def nearest_caller(kind: type) -> Any:
    """The innermost object of a kind that has a method running in this thread, or None."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    # Reading a frame's locals keeps them alive, so only those of methods are read.
    methods = (x for x in frames if x.f_code.co_varnames[:1] == ("self",))
    return next((x for frame in methods if isinstance(x := frame.f_locals.get("self"), kind)), None)
