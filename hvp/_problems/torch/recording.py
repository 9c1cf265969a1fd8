"""The ATen operations that one run of a PyTorch function makes.

A run on the real data sees what a compiler's tracing misses: hooks, branches on values, autocast,
and where `no_grad` stops the gradient. It is cheap enough to repeat on every call, so a changed
module or loss gives another recording.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hvp._problems.torch.operations import recurrent
from hvp._problems.torch.problem import Tensor, tensors_of

_ATEN = torch.ops.aten
_READS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)


@torch.library.custom_op("hvp::stop_gradient", mutates_args=())
def _stop_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_stop_gradient.register_fake(torch.empty_like)
_STOP = torch.ops.hvp.stop_gradient.default


class RandomLoss(ValueError):
    remedy = "Call model.eval() to turn dropout off, or draw them first and pass them as arguments."

    def __init__(self, function: object) -> None:
        self.problem = f"The loss draws random numbers ({function}), so it has no one Hessian."
        super().__init__(f"{self.problem} {self.remedy}")


@dataclass(frozen=True)
class Slot:
    number: int


class Operation(NamedTuple):
    function: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[int]


def replaced(tree: Any, kind: type, replace: Any) -> Any:
    """An operation's arguments, with each value of one kind replaced."""
    if isinstance(tree, dict):
        return {name: replaced(x, kind, replace) for name, x in tree.items()}
    if isinstance(tree, list | tuple):
        return tuple(replaced(x, kind, replace) for x in tree)
    return replace(tree) if isinstance(tree, kind) else tree


class Recording(TorchDispatchMode):
    """The inputs are the given tensors, and then the `others` that the function came upon."""

    def __init__(self, given: Sequence[Tensor], data: Sequence[Tensor]) -> None:
        """`data` is given too. It is what changes from batch to batch."""
        super().__init__()
        self.inputs, self.others = [*given, *data], list[Tensor]()
        self.operations: list[Operation] = []
        self.reads_data = False  # so that other data might take another path
        self._held = list(self.inputs)  # which keeps their ids their own
        self._slots = {id(x): i for i, x in reversed(list(enumerate(self.inputs)))}
        self._input_slots = list(range(len(self.inputs)))
        self._from_data = {self._slots[id(x)] for x in data}
        self._outputs: list[int] = []
        self._functions, self._is_paused = _Functions(self), False

    def __enter__(self) -> "Recording":
        self._functions.__enter__()
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._functions.__exit__(*details)

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return function(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in function.tags:
            raise RandomLoss(function)
        stops = function is _ATEN.detach.default or not torch.is_grad_enabled()
        given, named = replaced((args, kwargs), torch.Tensor, lambda x: self._operand(x, stops))
        before = Slot(self._slots.get(id(args[0]), -1) if args else -1)
        result = function(*args, **kwargs)
        is_from_data = any(map(self.is_from_data, tensors_of((args, kwargs))))
        slots = list(map(self._define, tensors_of(result)))
        self._from_data.update(slots * is_from_data)
        self.reads_data |= is_from_data and not slots
        if slots:
            is_fresh = function is _ATEN.lift_fresh.default
            self.operations.append(
                Operation(_ATEN.clone.default if is_fresh else function, given, named, slots)
            )
        if stops and args and result is args[0] and result.requires_grad:
            # Changed in place under no_grad, a tensor has new values and its old gradient.
            nothing = self._add(_ATEN.sub.Tensor, before, self._add(_STOP, before))
            values = self._add(_ATEN.add.Tensor, Slot(slots[0]), nothing)
            self._slots[id(result)] = self._add(_ATEN.copy_.default, before, values).number
            self._from_data.update([self._slots[id(result)]] * is_from_data)
        return result

    def as_one(self, function: Any, operands: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        """Runs something, and records in its place one operation that has the same results."""
        stops = not torch.is_grad_enabled()
        given = replaced(operands, torch.Tensor, lambda x: self._operand(x, stops))
        self._is_paused = True
        try:
            result = run()
        finally:
            self._is_paused = False
        slots = list(map(self._define, tensors_of(result)))
        self._from_data.update(slots * any(map(self.is_from_data, tensors_of(operands))))
        self.operations.append(Operation(function, given, {}, slots))
        return result

    def is_from_data(self, tensor: Tensor) -> bool:
        return self._slots.get(id(tensor)) in self._from_data

    def finish(self, outputs: Sequence[Tensor]) -> None:
        self._outputs = [self._operand(x, stops=False).number for x in outputs]
        self._held.clear()

    def description(self) -> str:
        """Equal for two recordings only if they compute the same function of their inputs."""
        types = [(tuple(x.shape), x.dtype) for x in (*self.inputs, *self.others)]
        return repr((types, self._input_slots, self.operations, self._outputs))

    def replay(self, *inputs: Tensor) -> list[Tensor]:
        known = dict(zip(self._input_slots, map(torch.clone, inputs), strict=True))
        for function, *operands, results in self.operations:
            args, kwargs = replaced(operands, Slot, lambda slot: known[slot.number])
            known.update(zip(results, tensors_of(function(*args, **kwargs)), strict=True))
        return [known[slot] for slot in self._outputs]

    def _operand(self, tensor: Tensor, stops: bool) -> Slot:
        if id(tensor) not in self._slots:
            self.others.append(tensor.detach().clone())  # before the function changes it
            self._input_slots.append(self._define(tensor))
        slot = Slot(self._slots[id(tensor)])
        return self._add(_STOP, slot) if stops and tensor.requires_grad else slot

    def _add(self, function: Any, *operands: Slot) -> Slot:
        """An operation that the function itself did not make."""
        self.operations.append(Operation(function, operands, {}, [len(self._held)]))
        self._held.append(None)
        return Slot(len(self._held) - 1)

    def _define(self, tensor: Tensor) -> int:
        self._slots[id(tensor)] = len(self._held)
        self._held.append(tensor)
        return len(self._held) - 1


class _Functions(TorchFunctionMode):
    """Sees what is no single ATen operation: recurrent layers, and values leaving for Python."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _READS and self._recording.is_from_data(args[0]):
            self._recording.reads_data = True
        if operands := recurrent.operands_of(function, args):
            layer = torch.ops.hvp.recurrent.default
            return self._recording.as_one(layer, operands, lambda: function(*args))
        return function(*args, **(kwargs or {}))
