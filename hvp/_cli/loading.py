"""Running a problem file, and finding the devices that its work will use."""

import argparse
import functools
import importlib.util
from collections.abc import Callable

import jax

from hvp import Operator
from hvp._cli import sweep
from hvp._cli.errors import InputError
from hvp._cli.problem_file import ProblemFile
from hvp._runtime import devices
from hvp._runtime.devices import Device
from hvp._runtime.tensors import is_from_pytorch, share_the_gpu
from hvp._runtime.types import PyTree


def load(
    source: ProblemFile, options: argparse.Namespace
) -> tuple[Callable[..., object], list[sweep.Point]]:
    # No backend starts before the file has run, since it may set XLA_FLAGS and the like.
    function = source.load()
    if options.require_gpu:
        # JAX starts here, before it is known whether the problem needs the GPU for PyTorch too.
        if importlib.util.find_spec("torch"):
            share_the_gpu()
        _find_devices((), require_gpu=True)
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
    return problem, _find_devices(problem, options.require_gpu)


def _find_devices(problem: PyTree, require_gpu: bool) -> list[Device]:
    try:
        jax.devices()
    except Exception as error:
        raise InputError(f"JAX could not start a device: {error!r}") from error
    in_use = devices.devices_of(problem)
    if require_gpu and (reason := devices.why_not_gpu(in_use)):
        raise InputError(f"--require-gpu: {reason}")
    return in_use
