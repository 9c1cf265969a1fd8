"""The ATen operations that one run of a PyTorch function makes.

A run on the real data sees what a compiler's tracing misses: hooks, branches on values, autocast,
and where the gradient stops. It is cheap enough to repeat for every batch of every call, so a
changed module or loss gives another recording.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hvp._problems.protocol import RandomLoss
from hvp._problems.torch.containers import NARROW, Tensor, is_plain, tensors_in, tensors_of
from hvp._problems.torch.operations import loops
from hvp._runtime.frames import nearest_caller

_ATEN = torch.ops.aten
_LIFT, _DETACH = _ATEN.lift_fresh.default, _ATEN.detach.default
_BATCH_NORM = _ATEN.native_batch_norm.default
# No gradient passes through these as they are spelled, so their results are taken as data.
_TAKEN_AS_DATA = {"_pack_padded_sequence", "_fused_moving_avg_obs_fq_helper"}


def _marker(name: str) -> Any:
    """An operation that copies a tensor, and means more only to a translation."""

    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    torch.library.custom_op(f"hvp::{name}", copy, mutates_args=()).register_fake(torch.empty_like)
    return getattr(torch.ops.hvp, name).default


_STOP, _KEEP_ROUNDING = _marker("stop_gradient"), _marker("keep_rounding")


class Slot:
    """A tensor's value at one point of a recording."""

    __slots__ = ("is_detached", "number", "origin", "shape", "storage")

    def __init__(self, number: int, storage: int = 0, is_detached: bool = False) -> None:
        """`is_detached` marks a view that autograd may not follow."""
        self.number, self.storage, self.is_detached = number, storage, is_detached
        self.shape, self.origin = torch.Size(), 0  # which is known once it has been read

    @property
    def moves(self) -> bool:
        return bool(self.origin & _GRADIENT)

    @property
    def is_of_data(self) -> bool:
        return bool(self.origin & _DATA)

    def __repr__(self) -> str:
        return f"%{self.number}"


class Operation(NamedTuple):
    function: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[Slot]


class Input(NamedTuple):
    slot: Slot
    tensor: Tensor
    copy: Tensor | None  # of its value when it was met, unless the caller knows that value


# The bits of an origin say what a storage's contents depend on, through any view of it.
_GRADIENT, _DATA, _RANDOM = 1, 2, 4
_PARAMETERS = 8  # Unlike the gradient, it passes through comparisons and stops.


def replaced(tree: Any, kind: Any, replace: Any) -> Any:
    """An operation's arguments, with each value of one kind replaced."""
    if isinstance(tree, dict):
        return {name: replaced(x, kind, replace) for name, x in tree.items()}
    if isinstance(tree, list | tuple):
        return tuple([replaced(x, kind, replace) for x in tree])
    return replace(tree) if isinstance(tree, kind) else tree


def replayed(steps: list[Operation], given: Iterable[tuple[Slot, Tensor]]) -> dict[Slot, Tensor]:
    """All values, after these steps have run on copies of the given ones."""
    known = {slot: value.clone() for slot, value in given}
    for function, *operands, results in steps:
        args, kwargs = replaced(operands, Slot, known.__getitem__)
        known.update(zip(results, tensors_of(function(*args, **kwargs)), strict=True))
    return known


class Watcher(TorchDispatchMode):
    """A dispatch mode that spares the seconds of importing Dynamo, which is off while it runs."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Recording(Watcher):
    """Its `inputs` are the tensors that the function read and did not make."""

    def __init__(
        self,
        moving: Sequence[Tensor],
        data: Sequence[Tensor],
        known: Container[Tensor],
        unrolls: bool,
    ) -> None:
        """Derivatives are in `moving`, and `data` changes from batch to batch.

        The caller has the values of those in `moving` and `known`. A loss that differentiates
        inside needs `unrolls`, since its backward pass reads every step of a loop.
        """
        super().__init__()
        self.inputs: list[Input] = []
        self.operations: list[Operation] = []
        self.reads_data = False  # so that other data might take another path
        self.reads_results = False  # that depend on both the data and the parameters
        self.read_numbers: set[float] = set()  # that left for Python one by one
        self.is_narrow = False  # whether some step gives 16 bits
        self.stops_gradient = False  # whether it takes some value that moves as a constant
        self.obstacle: str | None = None  # to translating it
        self.moving, self._known, self._unrolls = dict.fromkeys(moving), known, unrolls
        # Weak references let the run free its tensors as usual.
        self._slots: dict[int, tuple[weakref.ref[Tensor], Slot]] = {}
        self._numbers, self.outputs = itertools.count(), list[Slot]()
        self._given = dict.fromkeys(data, _DATA) | dict.fromkeys(moving, _GRADIENT | _PARAMETERS)
        self._origins: dict[int, int] = {}  # by storage
        self.closed_over: list[Input] = []
        self._written: set[int] = set()  # storages
        self._draw: object = None
        self._drawing_modules: set[Any] = set()
        self._is_paused, self._stack = False, contextlib.ExitStack()

    def __enter__(self) -> "Recording":
        self._stack.enter_context(_Functions(self))
        self._stack.callback(loops.recorder.reset, loops.recorder.set(self.as_one))
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._stack.close()

    @property
    def overwritten(self) -> dict[Tensor, Tensor]:
        """The closed-over tensors that the function wrote to, with what they held before."""
        return {x: copy for slot, x, copy in self.closed_over if slot.storage in self._written}

    @property
    def written_inputs(self) -> list[Tensor]:
        return [x for slot, x, _ in self.inputs if slot.storage in self._written]

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return function(*args, **kwargs)
        if function is _LIFT:
            function = _ATEN.clone.default  # or a NumPy array could change it later
            self._meet(args[0], 0, is_new_value=True)
        traits, operands = _traits_of(function), tensors_in(args, kwargs)
        written, slots = traits.written(args, kwargs), list(map(self._slot_of, operands))
        if traits.is_taken_as_data or None in slots:
            return self._as_data(function, args, kwargs, operands, written)

        read, origin = self._read(operands, slots, traits.is_view)
        remaining = iter(read)
        given, named = replaced((args, kwargs), torch.Tensor, lambda _: next(remaining))
        # A stop makes a copy, so what is written behind one must be written back.
        pairs = zip(operands, slots, read, strict=True) if written else ()
        stopped = [(x, a) for x, a, b in pairs if a is not b and any(x is y for y in written)]
        generator = _generator_state(kwargs, operands) if traits.may_draw else None
        result = function(*args, **kwargs)
        if generator is not None and not generator.equal(_generator_state(kwargs, operands)):
            origin, self._draw = origin | _RANDOM, self._draw or function
            self._drawing_modules.add(nearest_caller(torch.nn.Module))

        if function is _BATCH_NORM and args[5]:  # Its schema hides that it updates its statistics.
            self._written.update(self._slot_of(x).storage for x in args[3:5] if x is not None)
        results = tensors_in([result], {})
        is_recorded = bool(results or written) and all(map(is_plain, results))
        if not is_recorded or traits.reads_values(operands):
            self._let_out(origin)
            self.read_numbers.update([result] if isinstance(result, int | float) else ())
        if is_recorded:
            made = self._define(results, origin & ~traits.ignored_origins, slots)
            if traits.is_view and (function is _DETACH or not torch.is_grad_enabled()):
                for slot in made:
                    slot.is_detached = True
            self.operations.append(Operation(function, given, named, made))
        for slot in map(self._slot_of, written):
            self._origins[slot.storage] |= origin
            self._written.add(slot.storage)
        for tensor, old in stopped:
            self._write_back(tensor, old, keeps_gradient=not origin & _GRADIENT)
        return result

    def as_one(self, function: Any, operands: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        """Runs something, and records in its place one operation that has the same results."""
        if self._unrolls:
            return run()
        tensors = tensors_in(operands, {})
        read, origin = self._read(tensors, list(map(self._slot_of, tensors)), is_view=False)
        self._is_paused = True
        try:
            result = run()
        finally:
            self._is_paused = False
        remaining = iter(read)
        given = replaced(operands, torch.Tensor, lambda _: next(remaining))
        made = self._define(tensors_of(result), origin, [])
        self.operations.append(Operation(function, given, {}, made))
        return result

    def detach_in_place(self, tensor: Tensor) -> None:
        if (slot := self._slot_of(tensor)) is not None:
            slot.is_detached = True

    def keep_rounding(self, tensor: Tensor) -> None:
        """For a new tensor that would have 16 bits after `model.float()` too."""
        old = self._known_slot(tensor)
        if old and not self._is_paused and not self._origins[old.storage] & _PARAMETERS:
            read = self._read([tensor], [old], is_view=False)[0]
            made = self._define([tensor], 0, read)
            self.operations.append(Operation(_KEEP_ROUNDING, tuple(read), {}, made))

    def read_by_python(self, tensor: Tensor) -> None:
        slot = self._known_slot(tensor)
        self._let_out(self._given.get(tensor, 0) if slot is None else self._origins[slot.storage])

    def has_made(self, tensor: Tensor) -> bool:
        slot = self._known_slot(tensor)
        return slot is not None and all(slot is not x.slot for x in self.inputs)

    def has_gradient(self, tensor: Tensor) -> bool:
        """Whether the function made it, from the tensors that move."""
        slot = None if tensor in self.moving else self._known_slot(tensor)
        return bool(slot and tensor.requires_grad and self._origins[slot.storage] & _GRADIENT)

    @torch.enable_grad()
    def finish(self, outputs: Sequence[Tensor]) -> None:
        if not all(map(is_plain, outputs)):
            raise TypeError("forward must return dense tensors. Call .to_dense() on a sparse one.")
        self.outputs, origin = self._read(outputs, list(map(self._slot_of, outputs)), False)
        self._let_out(origin & _RANDOM)

    def description(self) -> str:
        """Equal for two recordings only if they do the same to inputs of the same types."""
        steps = [(_traits_of(function).name, *rest) for function, *rest in self.operations]
        return repr(([x.slot for x in self.inputs], steps, self.outputs))

    def replay(self, *inputs: Tensor) -> list[Tensor]:
        known = replayed(self.operations, zip((x.slot for x in self.inputs), inputs, strict=True))
        return [known[slot] for slot in self.outputs]

    def _known_slot(self, tensor: Tensor) -> Slot | None:
        found = self._slots.get(id(tensor))
        return found[1] if found is not None and found[0]() is tensor else None

    def _slot_of(self, tensor: Tensor) -> Any:
        """None for a tensor that is no plain array."""
        slot = self._known_slot(tensor)
        if slot is None and is_plain(tensor):
            return self._meet(tensor, self._given.get(tensor, 0), is_new_value=False)
        return slot

    def _meet(self, tensor: Tensor, origin: int, is_new_value: bool) -> Slot:
        is_known = not is_new_value and (tensor in self.moving or tensor in self._known)
        (slot,) = self._define([tensor], origin, [])
        copy = None if is_known else tensor.detach().clone()
        self.inputs.append(Input(slot, tensor, copy))
        if not (is_known or is_new_value):
            self.closed_over.append(self.inputs[-1])
        return slot

    def _read(
        self, tensors: Sequence[Tensor], slots: list[Slot], is_view: bool
    ) -> tuple[list[Slot], int]:
        """The operands, behind stops wherever autograd would not follow them, and their origin.

        `detach` itself is no stop, since autograd also calls it on the results that it saves, and
        joins those to its graph again before it reads them. A view must stay one, so its stop
        comes where it is read.
        """
        read, origin, has_grad = [], 0, torch.is_grad_enabled()
        for tensor, slot in zip(tensors, slots, strict=True):
            own, is_stopped = self._origins[slot.storage], False
            if own & _GRADIENT and not has_grad:
                is_stopped = not is_view
            elif own & _GRADIENT and slot.is_detached and tensor.is_leaf:
                is_stopped = tensor.requires_grad or not is_view
            self.stops_gradient |= is_stopped
            read.append(self._add(_STOP, slot) if is_stopped else slot)
            read[-1].origin |= own & ~_GRADIENT if is_stopped else own
            origin |= own & ~_GRADIENT if is_stopped else own
        return read, origin

    def _write_back(self, tensor: Tensor, old: Slot, keeps_gradient: bool) -> None:
        """Written where no gradient flows, a tensor has new values and its old gradient."""
        values = self._slot_of(tensor)
        if keeps_gradient:
            nothing = self._add(_ATEN.sub.Tensor, old, self._add(_STOP, old))
            values = self._add(_ATEN.add.Tensor, values, nothing)
        (slot,) = self._define([tensor], 0, [old])
        self.operations.append(Operation(_ATEN.copy_.default, (old, values), {}, [slot]))

    def _as_data(
        self, function: Any, args: Any, kwargs: Any, operands: list[Tensor], written: list[Tensor]
    ) -> Any:
        """Runs an operation that cannot be translated, and makes inputs of what it gives."""
        if torch.is_grad_enabled() and any(x.requires_grad for x in operands):
            cause = f"the gradient passes through {function} of a sparse or quantized tensor"
            self.obstacle = self.obstacle or cause
        for tensor in operands:
            self.read_by_python(tensor)
        self.reads_data = True
        result = function(*args, **kwargs)
        for tensor in filter(is_plain, [*written, *tensors_in([result], {})]):
            self._meet(tensor, _DATA, is_new_value=True)
        return result

    def _let_out(self, origin: int) -> None:
        """Notes that a value reaches Python, or sets a shape."""
        if origin & _RANDOM:
            raise RandomLoss(self._draw, self._drawing_modules - {None})
        self.reads_data |= bool(origin & _DATA)
        self.reads_results |= bool(origin & _DATA and origin & _PARAMETERS)
        self.stops_gradient |= bool(origin & _GRADIENT)

    def _define(self, results: list[Tensor], origin: int, operands: list[Slot]) -> list[Slot]:
        """A result in the storage of an operand has that one's origin."""
        made = []
        for tensor in results:
            storage, dtype = tensor.untyped_storage()._cdata, tensor.dtype
            viewed = next((x for x in operands if x.storage == storage), None)
            if viewed is None:
                is_inexact = dtype.is_floating_point or dtype.is_complex
                self._origins[storage] = origin if is_inexact else origin & ~_GRADIENT
                self._written.discard(storage)  # which may be a freed one's address
                self.is_narrow |= dtype in NARROW
            made.append(Slot(next(self._numbers), storage, bool(viewed and viewed.is_detached)))
            made[-1].shape = tensor.shape
            self._slots[id(tensor)] = weakref.ref(tensor), made[-1]
        return made

    def _add(self, function: Any, *operands: Slot) -> Slot:
        """An operation that the function itself did not make."""
        slot = Slot(next(self._numbers))
        slot.shape = operands[0].shape
        self.operations.append(Operation(function, operands, {}, [slot]))
        return slot


class _Traits:
    """What an operation's schema and tags say about it."""

    def __init__(self, function: Any) -> None:
        self.name, tags = str(function), function.tags
        changes_layout = torch.Tag.inplace_view in tags
        self.is_view = function.is_view or changes_layout
        family = function.overloadpacket.__name__
        self.is_taken_as_data = family in _TAKEN_AS_DATA
        reads_only_types = family.endswith("_like") or family.startswith(("new_", "_new_"))
        self.ignored_origins = _GRADIENT | _PARAMETERS | _DATA if reads_only_types else 0
        self.may_draw = torch.Tag.nondeterministic_seeded in tags
        self._has_shape_by_value = torch.Tag.dynamic_output_shape in tags
        self._is_index = function is _ATEN.index.Tensor
        self._written = [
            (place, argument.name)
            for place, argument in enumerate(function._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write and not changes_layout
        ]

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        found = [args[i] if i < len(args) else kwargs.get(name) for i, name in self._written]
        return tensors_in(found, {})

    def reads_values(self, operands: list[Tensor]) -> bool:
        if self._is_index:
            return any(x.dtype in (torch.bool, torch.uint8) for x in operands[1:])
        return self._has_shape_by_value


_traits_of = functools.cache(_Traits)


def _generator_state(kwargs: dict[str, Any], operands: list[Tensor]) -> Tensor:
    """Many operations may draw numbers and do not, such as attention without dropout."""
    if (generator := kwargs.get("generator")) is not None:
        return generator.get_state()
    device = kwargs.get("device") or (operands[0].device if operands else torch.device("cpu"))
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


_READING = {
    "tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "__float__", "__int__", "__index__",
}  # fmt: skip
_READING_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "__getitem__", "__setitem__"}


class _Functions(TorchFunctionMode):
    """Sees what is no single ATen operation: recurrent layers, and values leaving for Python."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _READING:
            self._recording.read_by_python(args[0])
        elif name == "detach_":
            self._recording.detach_in_place(args[0])
        elif name in _READING_LISTS:
            # A tuple is a list of entries to a constructor, and a list of axes to an index.
            parts = args[1] if "item" in name and isinstance(args[1], tuple) else args
            parts = [*parts, *(kwargs or {}).values()]
            for tensor in tensors_of([x for x in parts if isinstance(x, list | tuple)]):
                self._recording.read_by_python(tensor)
        elif operands := loops.operands_of(function, args):
            layer = torch.ops.hvp.recurrent.default
            return self._recording.as_one(layer, operands, lambda: function(*args))
        result = function(*args, **(kwargs or {}))
        if name in ("bfloat16", "half") and result is not args[0]:
            self._recording.keep_rounding(result)
        return result
