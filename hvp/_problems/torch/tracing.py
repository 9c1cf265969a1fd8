"""The pure ATen operations of a function, found without computing anything.

PyTorch removes the updates in place, and breaks up the operations that `ATEN` does not have. Its
fake tensors tell the types of results. They take a millisecond for each operation, as does its own
tracer, so they are asked only once about all the layers that are equal.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from hvp._problems.torch.containers import Tensor
from hvp._problems.torch.operations import ON_FAKE_TENSORS, decompositions
from hvp._problems.torch.recording import Watcher, replaced


class Kind:
    """All that is known of a tensor but its values."""

    def __init__(self, fake: Tensor) -> None:
        # A translation conjugates at once, so PyTorch's flag for doing that later must not be set.
        fake = fake.conj() if fake.is_conj() else fake
        self.fake, self.shape, self.dtype = fake, fake.shape, fake.dtype
        self.strides, self.offset, self.device = fake.stride(), fake.storage_offset(), fake.device
        size = fake.untyped_storage().nbytes()
        self._text = f"<{self.shape, self.dtype, self.strides, self.offset, self.device, size}>"

    def __repr__(self) -> str:
        return self._text


@dataclass(eq=False, repr=False, slots=True)
class Node:
    function: Any  # None for an input, or for a constant, which is then the only argument
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    kind: Any  # a `Kind`, unless there are several results
    operands: Sequence["Node"] = ()

    def __repr__(self) -> str:
        """Operations whose arguments read the same have results of the same kinds."""
        return repr(self.kind)


def trace(
    function: Callable[..., list[Tensor]], tensors: Sequence[Tensor]
) -> tuple[list[Node], list[Node]]:
    """The inputs followed by the nodes that the outputs need, and the outputs."""
    tracer = _Tracer()
    inputs = [tracer.given(x) for x in tensors]
    first = [x.node for x in inputs]
    with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False), tracer:
        results = torch.func.functionalize(function)(*inputs)
    outputs = list(map(tracer.node_of, results))
    needed = set(outputs)
    for node in reversed(tracer.nodes):
        needed.update(node.operands if node in needed else ())
    return first + [x for x in tracer.nodes[len(first) :] if x in needed], outputs


class _Traced(torch.Tensor):
    """It has no memory, and serves only under a `_Tracer`."""

    node: Node
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


class _Tracer(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        # A shape that depends on values gets a symbol, and does no harm if no output needs it.
        self._fakes = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        self._kinds: dict[object, Any] = {}

    def given(self, x: Tensor, *args: Tensor) -> Tensor:
        key = x.shape, x.stride(), x.dtype, x.device
        if key not in self._kinds:
            with self._fakes:
                fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            self._kinds[key] = Kind(fake)
        return self._added(Node(None, args, {}, self._kinds[key]))

    def node_of(self, x: Tensor) -> Node:
        return x.node if isinstance(x, _Traced) else self.given(x, x).node

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if rule := _rule_of(function):
            with self:
                if (result := rule(*args, **kwargs)) is not NotImplemented:
                    return result
        operands: list[Node] = []

        def read(x: Tensor) -> Node:
            operands.append(self.node_of(x))
            return operands[-1]

        given, named = replaced((args, kwargs), torch.Tensor, read)
        node = Node(function, given, named, None, operands)
        if function._schema.is_mutable:  # which has no translation, if an output needs it
            node.kind, args[0].node = operands[0].kind, node
            self.nodes.append(node)
            return args[0]
        key = function, repr((given, named))
        if key not in self._kinds:
            args, kwargs = replaced((given, named), Node, lambda x: x.kind.fake)
            with self._fakes:
                fake = ON_FAKE_TENSORS.get(function, function)(*args, **kwargs)
                self._kinds[key] = replaced(fake, torch.Tensor, Kind)
        node.kind = self._kinds[key]
        return self._added(node)

    def _added(self, node: Node) -> Any:
        """The result of a node, in the form that its operation returns."""
        self.nodes.append(node)
        if isinstance(kind := node.kind, tuple):
            items = (Node(operator.getitem, (node, i), {}, x, [node]) for i, x in enumerate(kind))
            return tuple(map(self._added, items))
        if not isinstance(kind, Kind):
            return kind
        x = _Traced._make_wrapper_subclass(
            _Traced, kind.shape, kind.strides, kind.offset, dtype=kind.dtype, device=kind.device
        )
        x.node = node
        return x


@functools.cache
def _rule_of(function: Any) -> Callable[..., Any] | None:
    """What a decomposition calls has not passed autograd, which breaks up composite operations."""
    if function is torch.ops.aten.lift_fresh.default:
        return torch.ops.aten.lift_fresh_copy.default
    has_kernel = function.has_kernel_for_dispatch_key
    keys = torch.DispatchKey
    is_composite = has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CPU)
    return decompositions().get(function, function.decompose if is_composite else None)
