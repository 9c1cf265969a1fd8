"""Finding the tensors in what callers pass: batches, arguments and outputs."""

import dataclasses
import types
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hvp._runtime.types import PyTree

Tensor = Any
NARROW = (torch.float16, torch.bfloat16)

_WHOLE = (torch.Tensor, torch.nn.Module, type, types.ModuleType, types.FunctionType)


def leaves_of(tree: PyTree) -> list[Any]:
    """The keys and values of any nesting of containers and objects, such as a batch of graphs."""
    return leaves_and_containers(tree)[0]


def leaves_and_containers(tree: PyTree, depth: int = 1) -> tuple[list[Any], list[Any]]:
    """The leaves, and the containers and objects that hold them.

    An object is entered only if it holds a tensor itself, or at that `depth` of other objects.
    Through any other, such as a trainer, the search might reach the whole process.
    """
    leaves: list[Any] = []
    containers: list[Any] = []
    # A recursive closure would hold the leaves until the next garbage collection.
    waiting: list[tuple[Any, tuple[int, ...]]] = [(tree, ())]
    while waiting:
        node, parents = waiting.pop()
        if (members := _members(node, depth)) is None:
            leaves.append(node)
        elif id(node) not in parents:
            containers.append(node)
            parents = (*parents, id(node))
            waiting += [(member, parents) for member in reversed(members)]
    return leaves, containers


def _members(node: Any, depth: int) -> list[Any] | None:
    if isinstance(node, _WHOLE):
        return None
    if isinstance(node, Mapping):
        return [part for item in node.items() for part in item]
    if isinstance(node, list | tuple | deque):
        return list(node)
    if dataclasses.is_dataclass(node):
        return [getattr(node, field.name, None) for field in dataclasses.fields(node)]
    return list(vars(node).values()) if _holds_a_tensor(node, depth) else None


def _holds_a_tensor(node: Any, depth: int) -> bool:
    if not depth or isinstance(node, _WHOLE):
        return isinstance(node, torch.Tensor)
    for x in getattr(node, "__dict__", {}).values():
        held = x.values() if isinstance(x, Mapping) else x if isinstance(x, list | tuple) else [x]
        if any(_holds_a_tensor(y, depth - 1) for y in held):
            return True
    return False


def tensors_of(tree: PyTree) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor)]


def tensors_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """ATen's arguments are nested one level at most, so this is quicker than `tensors_of`."""
    lists = (x if isinstance(x, list | tuple) else (x,) for x in (*args, *kwargs.values()))
    return [x for items in lists for x in items if isinstance(x, torch.Tensor)]


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary array in memory: not sparse, quantized, sharded or the like."""
    has_own_kernels = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = has_own_kernels or tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout == torch.strided and not is_special
