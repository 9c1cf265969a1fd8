"""Running a caller's modules on copies of their tensors, so that a run changes nothing of theirs.

The tensors keep their identity, and only their `.data` is exchanged. So hooks, tied weights and
closures over the parameters all see the copies.
"""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from hvp._problems.torch.containers import Tensor, is_plain, leaves_and_containers
from hvp._runtime.types import PyTree


class _Held(NamedTuple):
    data: Tensor
    requires_grad: bool
    grad: Tensor | None


class State:
    """What some tensors, containers and modules hold at one moment."""

    def __init__(self) -> None:
        self.tensors: dict[Tensor, _Held] = {}
        self.modules: set[Any] = set()
        self._containers: dict[int, Any] = {}  # dicts and lists, by their `id`
        self._contents: dict[int, Any] = {}  # shallow copies of those that are not empty

    @torch.inference_mode(False)
    def add(self, tree: PyTree) -> "State":
        """Copies the parts of a tree that are new to it, and returns a state of those alone."""
        new, (leaves, holders) = State(), leaves_and_containers(tree)
        modules = (part for x in leaves if isinstance(x, nn.Module) for part in x.modules())
        for module in dict.fromkeys(x for x in modules if x not in self.modules):
            new.modules.add(module)
            holders.append(module)
            leaves += [*module._parameters.values(), *module._buffers.values()]
            leaves += [x for x in vars(module).values() if type(x) is torch.Tensor]
        for holder in holders:
            attributes = getattr(holder, "__dict__", None)
            for x in (holder, attributes, *(attributes or {}).values()):
                if type(x) in (dict, list, OrderedDict) and id(x) not in self._containers:
                    new._containers[id(x)] = x
        new._read_containers()
        for x in leaves:
            is_new = isinstance(x, torch.Tensor) and x not in self.tensors and x not in new.tensors
            if is_new and is_plain(x) and not nn.parameter.is_lazy(x):
                new.tensors[x] = _Held(x.detach().clone(), x.requires_grad, None)
        self.include(new)
        return new

    def include(self, other: "State") -> None:
        self.tensors |= other.tensors
        self.modules |= other.modules
        self._containers |= other._containers
        self._contents |= other._contents

    def copy(self, values: Mapping[Tensor, Tensor]) -> "State":
        """A copy that a run may change, with other values for some tensors."""
        found = State()
        found.include(self)
        for x, held in self.tensors.items():
            found.tensors[x] = held._replace(data=values.get(x, held.data).clone())
        return found

    def install(self) -> "State":
        """Puts it into the tensors and modules, and returns what they held."""
        before = State()
        before.modules = set(self.modules)
        for x, (data, requires_grad, grad) in self.tensors.items():
            is_leaf = x.is_leaf
            before.tensors[x] = was = _Held(x.data, x.requires_grad, x.grad if is_leaf else None)
            x.data = data
            if is_leaf and was.requires_grad != requires_grad:
                x.requires_grad_(requires_grad)
            if was.grad is not grad:
                x.grad = grad
        before._containers = dict(self._containers)
        before._read_containers()
        for key in before._contents.keys() | self._contents.keys():
            _refill(self._containers[key], self._contents.get(key, {}))
        return before

    def _read_containers(self) -> None:
        self._contents = {key: x.copy() for key, x in self._containers.items() if x}


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    else:
        # Another thread may be reading it, so it is emptied only to restore its order.
        if list(container) != list(contents):
            for key in container.keys() - contents.keys():
                del container[key]
            if list(container) != list(contents):
                container.clear()
        container.update(contents)


class Loan:
    """A copy of a snapshot, and of a batch's tensors, that is in place while this is entered.

    A module that is called meanwhile joins the snapshot, as when a loss closes over it.
    """

    def __init__(self, snapshot: State, values: Mapping[Tensor, Tensor], batch: PyTree) -> None:
        self._snapshot, self._values = snapshot, values
        self.state = snapshot.copy(values)
        self._originals = {x: x.detach() for x in self.state.add(batch).tensors}

    def __contains__(self, tensor: object) -> bool:
        return tensor in self.state.tensors

    def value_of(self, tensor: Tensor) -> Tensor:
        """What a tensor of its state held before the run."""
        known = self._snapshot.tensors
        start = known[tensor].data if tensor in known else self._originals[tensor]
        return self._values.get(tensor, start)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        thread, own_call = threading.current_thread(), nn.Module.__call__

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if module not in self.state.modules and threading.current_thread() is thread:
                with torch._C.DisableTorchFunction(), _disable_current_modes():
                    self._snapshot.add(module)
                    before.include(self.state.add(module).install())
            return own_call(module, *args, **kwargs)

        before = self.state.install()
        # Autocast keeps its 16-bit weights by the tensors' identity, whatever these now hold.
        torch.clear_autocast_cache()
        try:
            with mock.patch.object(nn.Module, "__call__", call):
                yield
        finally:
            self.state = before.install()
            torch.clear_autocast_cache()
