"""Running a caller's modules on copies of their tensors, so that a run changes nothing of theirs.

The tensors keep their identity, and only their `.data` is exchanged. So hooks, tied weights and
closures over the parameters all see the copies.
"""

import contextlib
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from hvp._problems.torch.containers import (
    NARROW,
    Tensor,
    is_plain,
    leaves_and_containers,
    leaves_of,
)
from hvp._runtime.reach import instances_behind
from hvp._runtime.types import PyTree

_MUTABLE = (dict, list, deque)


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
        self._widens = False  # whether its copies of 16-bit tensors are float32

    @torch.inference_mode(False)
    def add(self, tree: PyTree) -> "State":
        """Copies the parts of a tree that are new to it, and returns a state of those alone."""
        # A cache of keys and values is put back too, though its tensors are only ever replaced.
        new, leaves, holders = State(), leaves_of(tree), leaves_and_containers(tree, depth=2)[1]
        modules = (part for x in leaves if isinstance(x, nn.Module) for part in x.modules())
        for module in dict.fromkeys(x for x in modules if x not in self.modules):
            new.modules.add(module)
            own = [
                x for name, x in vars(module).items() if name[0] != "_" and isinstance(x, _MUTABLE)
            ]
            holders += [module, *leaves_and_containers(own)[1]]
            new._containers[id(module._buffers)] = module._buffers  # no dict in TorchScript
            leaves += [*module._parameters.values(), *module._buffers.values()]
            leaves += [x for x in vars(module).values() if type(x) is torch.Tensor]
        for holder in holders:
            attributes = getattr(holder, "__dict__", None)
            for x in (holder, attributes, *(attributes or {}).values()):
                if isinstance(x, _MUTABLE) and id(x) not in self._containers:
                    new._containers[id(x)] = x
        new._read_containers()
        for x in leaves:
            is_new = isinstance(x, torch.Tensor) and x not in self.tensors and x not in new.tensors
            if is_new and is_plain(x) and not (nn.parameter.is_lazy(x) or x.is_inference()):
                grad = x.grad.detach() if x.is_leaf and x.grad is not None else None
                new.tensors[x] = self._copy_of(x, _Held(x.detach(), x.requires_grad, grad))
        self.include(new)
        return new

    def _copy_of(self, x: Tensor, held: _Held) -> _Held:
        if self._widens and held.data.dtype in NARROW and not _may_have_gradients(x):
            return held._replace(data=held.data.float(), grad=None)
        return held._replace(data=held.data.clone())

    @torch.inference_mode(False)
    def with_stand_ins(self, widens: bool) -> tuple["State", dict[int, Tensor]]:
        """A state with stand-ins for its 16-bit parameters, and those by the parameters' `id`.

        If it `widens`, it has float32 for 16 bits, also in what is added later. A parameter itself
        must keep its dtype, or it would drop out of the caller's pending graphs and lose the hooks
        by which processes exchange its gradient.
        """
        found, stand_ins = State(), dict[int, Tensor]()
        found.include(self)
        found._widens = widens
        for x, held in self.tensors.items():
            if held.data.dtype in NARROW and not _may_have_gradients(x):
                found.tensors[x] = found._copy_of(x, held)
            elif held.data.dtype in NARROW and x.is_leaf:
                wide = held._replace(data=held.data.float() if widens else held.data, grad=None)
                own = stand_ins[id(x)] = nn.Parameter(wide.data, wide.requires_grad)
                vars(own).update(vars(x))
                own._backward_hooks = x._backward_hooks
                del found.tensors[x]
                found.tensors[own] = wide
        return found, stand_ins

    def put_in_containers(self, stand_ins: dict[int, Tensor]) -> None:
        for key, contents in self._contents.items():
            if isinstance(contents, list):
                self._contents[key] = [stand_ins.get(id(x), x) for x in contents]
            else:
                self._contents[key] = {
                    name: stand_ins.get(id(x), x) for name, x in contents.items()
                }

    def include(self, other: "State") -> None:
        self.tensors |= other.tensors
        self.modules |= other.modules
        self._containers |= other._containers
        self._contents |= other._contents

    def copy(self, values: Mapping[Tensor, Tensor]) -> "State":
        """A copy that a run may change, with other values for some tensors."""
        found = State()
        found.include(self)
        found._widens = self._widens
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
        self._contents = {
            key: list(x) if isinstance(x, list | deque) else dict(x.items())
            for key, x in self._containers.items()
            if x
        }


def _may_have_gradients(x: Tensor) -> bool:
    return x.requires_grad or isinstance(x, nn.Parameter)


def _refill(container: Any, contents: Any) -> None:
    """Only what differs is written: another thread may be reading, and some mappings are frozen."""
    if isinstance(container, list | deque):
        if len(container) != len(contents) or not all(map(operator.is_, container, contents)):
            container.clear()
            container.extend(contents)
        return
    if list(container.keys()) != list(contents):
        for key in container.keys() - contents.keys():
            del container[key]
        if list(container.keys()) != list(contents):  # so that the order is restored too
            container.clear()
    for key, value in contents.items():
        if key not in container or container[key] is not value:
            container[key] = value


class Loan:
    """A copy of a snapshot, and of a batch's tensors, that is in place while it is entered."""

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

    def require_apart(self, written: Sequence[Tensor]) -> None:
        """The copies share no memory, so a write to one would not reach a view of it."""
        for x in (x for x in written if x in self):
            others = (y for y in self.state.tensors if y is not x)
            if any(_overlap(x, y) for y in others):
                raise ValueError(
                    "The loss writes in place to a tensor that shares its memory with another of "
                    "its arguments or buffers. Write to a .clone() of it."
                )

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        before = self.state.install()
        # Autocast keeps its 16-bit weights by the tensors' identity, whatever these now hold.
        torch.clear_autocast_cache()
        try:
            yield
        finally:
            self.state = before.install()
            torch.clear_autocast_cache()


def _overlap(a: Tensor, b: Tensor) -> bool:
    storage = a.untyped_storage()
    if storage.data_ptr() != b.untyped_storage().data_ptr() or a.dtype != b.dtype or not a.numel():
        return False
    marks = torch.zeros(storage.nbytes() // a.element_size(), dtype=torch.bool)
    first, second = (marks.as_strided(x.shape, x.stride(), x.storage_offset()) for x in (a, b))
    first.fill_(True)
    return bool(second.any())


def modules_behind(functions: Iterable[Any]) -> list[Any]:
    """The modules that functions close over, or name as globals."""
    return instances_behind(functions, (nn.Module,), (torch.Tensor, Optimizer, Dataset, DataLoader))
