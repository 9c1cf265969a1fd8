"""PyTorch's global settings, as the library needs them while it runs a loss."""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from hvp._runtime.types import Function

# The settings belong to the process, so threads take turns.
lock = threading.RLock()
_optimize_scripts = torch._C._set_graph_executor_optimize


@contextlib.contextmanager
def exactly(devices: Iterable[Any]) -> Iterator[None]:
    """Eager and in true float32, with no fused kernel, since those have no second derivative."""
    with lock, contextlib.ExitStack() as stack:
        _forbid_rounding(stack)
        for backend in (torch.backends.cudnn, torch.backends.mkldnn):
            _assign(stack, backend, "enabled", False)
        contexts = [
            torch.inference_mode(False),
            torch.enable_grad(),
            sdpa_kernel(SDPBackend.MATH),
            torch.random.fork_rng([x for x in devices if x.type == "cuda"]),
            mock.patch.object(CheckpointFunction, "apply", _not_reentrant),
            *map(_unwrapped, (DataParallel, DistributedDataParallel)),
        ]
        # Once it is warm, TorchScript would run a graph as one step with a backward of its own.
        stack.callback(_optimize_scripts, torch._C._get_graph_executor_optimize())
        _optimize_scripts(False)
        if "torch._dynamo" in sys.modules:  # or nothing is compiled
            contexts.append(torch.compiler.set_stance("force_eager"))
        for context in contexts:
            stack.enter_context(context)
        yield


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Autocast is off in this thread, also where the code inside turns it on."""
    own, thread = torch.set_autocast_enabled, threading.current_thread()

    def set_enabled(*args: Any) -> None:
        own(*args[:-1], args[-1] and threading.current_thread() is not thread)

    with lock, contextlib.ExitStack() as stack:
        for device in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device, enabled=False))
        _assign(stack, torch, "set_autocast_enabled", set_enabled)
        yield


def _assign(stack: contextlib.ExitStack, owner: Any, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _forbid_rounding(stack: contextlib.ExitStack) -> None:
    backends = torch.backends
    matmuls = backends.cuda.matmul, backends.mkldnn.matmul
    # A precision reads as what it inherits, and writing that back would pin it.
    with contextlib.ExitStack() as parents:
        for parent in (backends, backends.cudnn):
            _assign(parents, parent, "fp32_precision", "none")
        for owner in matmuls:
            _assign(stack, owner, "fp32_precision", "ieee")
    # PyTorch has an older switch too, and raises wherever it finds that the two disagree.
    stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


@contextlib.contextmanager
def with_cudnn() -> Iterator[None]:
    """For a backward pass, where PyTorch's own convolutions are many times slower."""
    cudnn = torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        _assign(stack, cudnn, "enabled", True)
        _assign(stack, cudnn, "benchmark", False)
        # From the top down, so that one which still differs has a value of its own to put back.
        for owner in (torch.backends, cudnn, cudnn.conv):
            if owner.fp32_precision != "ieee":
                _assign(stack, owner, "fp32_precision", "ieee")
        yield


class WithoutCudnn(TorchFunctionMode):
    """A checkpoint repeats its forward pass inside the backward one, and must save the same."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with contextlib.ExitStack() as stack:
            _assign(stack, torch.backends.cudnn, "enabled", False)
            return function(*args, **(kwargs or {}))


def _not_reentrant(function: Function, preserves_rng: bool, *args: Any) -> Any:
    """The same checkpoint in the newer form, since `autograd.grad` refuses the older one."""
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserves_rng)


def _unwrapped(wrapper: Any) -> Any:
    """Has a parallel wrapper run its module here alone, and expect no exchange of gradients."""
    own, thread = wrapper.forward, threading.current_thread()

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not thread:
            return own(self, *args, **kwargs)
        if self.device_ids:
            first = self.device_ids[0]
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(first), (args, kwargs))
        return self.module(*args, **kwargs)

    return mock.patch.object(wrapper, "forward", forward)
