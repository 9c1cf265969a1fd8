"""Finding and running the function that `FILE.py[:FUNCTION]` names, and the devices it uses."""

import argparse
import functools
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import jax

from hvp import Operator
from hvp._cli import sweep
from hvp._cli.errors import InputError, blaming_input
from hvp._runtime import devices
from hvp._runtime.devices import Device
from hvp._runtime.tensors import is_from_pytorch, share_the_gpu
from hvp._runtime.types import PyTree

EXPECTED = "(loss, params, *args) or an hvp.Operator"


@dataclass(frozen=True)
class ProblemFile:
    path: Path
    function: str

    @classmethod
    def find(cls, target: str) -> "ProblemFile":
        path, colon, function = target.rpartition(":")
        # A colon can also belong to the path.
        if not (colon and function.isidentifier()):
            path, function = target, "problem"
        if not Path(path).is_file():
            fault = "is a folder" if Path(path).is_dir() else "does not exist"
            raise InputError(f"{path} {fault}; expected FILE.py or FILE.py:FUNCTION")
        if Path(path).suffix != ".py":
            raise InputError(f"{path} is not a .py file; expected FILE.py or FILE.py:FUNCTION")
        return cls(Path(path), function)

    def __str__(self) -> str:
        return f"{self.path}:{self.function}"

    def load(self) -> Callable[..., object]:
        """Runs the file, and returns its function."""
        with blaming_input(f"importing {self.path}", always=True):
            module = _import(self.path.resolve())
        function = getattr(module, self.function, None)
        if not callable(function):
            defined = [
                name
                for name, value in vars(module).items()
                if inspect.isfunction(value) and value.__module__ == module.__name__
            ]
            choices = f", or name one of {', '.join(defined)} after a colon" if defined else ""
            raise InputError(
                f"{self.path} has no function {self.function}(). "
                f"Define it to return {EXPECTED}{choices}"
            )
        return function

    def call(self, function: Callable[[], object]) -> Operator | tuple[PyTree, ...]:
        with blaming_input(f"calling {self}", always=True):
            problem = function()
        if isinstance(problem, Operator):
            return problem
        if isinstance(problem, tuple | list):
            if len(problem) >= 2 and callable(problem[0]):
                return tuple(problem)
            found = f"({', '.join(type(item).__name__ for item in problem)})"
        else:
            found = type(problem).__name__
        raise InputError(f"{self} must return {EXPECTED}, but returned {found}")


def _import(path: Path) -> ModuleType:
    """Imports a file so that it finds its neighbours, and its package if it is in one."""
    root, packages = path.parent, []
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        packages.append(root.name)
        root = root.parent
    sys.path.insert(0, str(root))
    if packages:
        if (path.parent / f"{packages[-1]}.py").is_file():
            importlib.import_module(packages[-1])  # before its own module of that name can hide it
        # As under `python FILE.py`, neighbours come first. Only the standard library stays ahead,
        # because a package's modules may well be named like its own.
        standard = [entry for entry in sys.path if _is_standard_library(entry)]
        others = [entry for entry in sys.path if entry not in standard]
        sys.path[:] = [*standard, str(path.parent), *others]
    name = path.stem.replace(".", "_")
    if not packages and name in sys.modules:
        name = f"_problem_{name}"
    name = ".".join([*reversed(packages), name])
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.argv = [str(path)]  # A script that parses its arguments must not see ours.
    spec.loader.exec_module(module)
    return module


def _is_standard_library(entry: str) -> bool:
    folder = Path(sysconfig.get_path("stdlib"))
    return Path(entry) in (folder, folder / "lib-dynload", folder.parent / "DLLs")


def load(
    source: ProblemFile, options: argparse.Namespace
) -> tuple[Callable[..., object], list[sweep.Point]]:
    # No backend starts before the file has run, since it may set XLA_FLAGS and the like.
    function = source.load()
    if options.require_gpu:
        # JAX starts here, before it is known whether the problem needs the GPU for PyTorch too.
        if importlib.util.find_spec("torch"):
            share_the_gpu()
        find_devices((), require_gpu=True)
    return function, sweep.points(options.arg or (), function, str(source))


def call(
    source: ProblemFile,
    function: Callable[..., object],
    point: sweep.Point,
    options: argparse.Namespace,
) -> tuple[Operator | tuple[PyTree, ...], list[Device]]:
    problem = source.call(functools.partial(function, **point.values))
    if isinstance(problem, tuple) and is_from_pytorch(problem[1]):
        share_the_gpu()
    return problem, find_devices(problem, options.require_gpu)


def find_devices(problem: PyTree, require_gpu: bool) -> list[Device]:
    try:
        jax.devices()
    except Exception as error:
        raise InputError(f"JAX could not start a device: {error!r}") from error
    in_use = devices.devices_of(problem)
    if require_gpu and (reason := devices.why_not_gpu(in_use)):
        raise InputError(f"--require-gpu: {reason}")
    return in_use
