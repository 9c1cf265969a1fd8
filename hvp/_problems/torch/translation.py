"""A recording as a JAX function.

PyTorch removes the updates in place, and breaks up the operations that `ATEN` does not have.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from hvp._problems.torch.operations import ATEN, backward, decompositions, general
from hvp._problems.torch.recording import Slot, replaced
from hvp._runtime.reach import Unchanging

_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit")


class Untranslatable(Exception):
    """What stands in the way, as the end of a sentence that starts with "because"."""


class _Step(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: str | None  # of its result, if that is one array


@dataclass(frozen=True, eq=False)
class Translation(Unchanging):
    steps: tuple[_Step, ...]  # whose results follow the inputs
    outputs: tuple[Slot, ...]

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        known: list[Any] = list(inputs)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            for name, *operands, dtype in self.steps:
                args, kwargs = replaced(operands, Slot, lambda slot: known[slot.number])
                try:
                    result = ATEN[name](*args, **kwargs)
                    known.append(
                        jnp.asarray(result).astype(general.dtype_of(dtype)) if dtype else result
                    )
                except Exception as error:
                    raise Untranslatable(
                        f"translating aten.{name} failed ({_summary(error)})"
                    ) from error
        return [known[slot.number] for slot in self.outputs]


def translate(function: Callable[..., list[Any]], tensors: Sequence[Any]) -> Translation:
    """For a function that takes tensors of these types, and calls only ATen's operations."""
    pure, inputs = torch.func.functionalize(function), [x.detach() for x in tensors]
    try:
        with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
            module = make_fx(lambda xs: pure(*xs), decompositions(), "fake")(inputs)
    except Exception as error:
        raise Untranslatable(f"PyTorch cannot trace it ({_summary(error)})") from error
    module.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    *nodes, last = module.graph.nodes
    slots = {node: Slot(number) for number, node in enumerate(nodes)}
    steps = [_step(node, module, slots) for node in nodes if node.op != "placeholder"]
    return Translation(tuple(steps), tuple(slots[node] for node in last.args[0]))


def _step(node: Any, module: Any, slots: dict[Any, Slot]) -> _Step:
    dtype = getattr(node.meta.get("val"), "dtype", None)
    dtype = dtype and _name_of(dtype)
    if node.op == "get_attr":
        return _Step("alias", (np.array(getattr(module, node.target).tolist()),), {}, dtype)
    name = "getitem" if node.target is operator.getitem else node.target.overloadpacket.__name__
    if name == "as_strided" and _layout(node) == _layout(node.args[0]):
        return _Step("alias", (slots[node.args[0]],), {}, dtype)
    if name in backward.PULLED_BACK:
        (forward, x), like = backward.forward_of(node), node.meta["val"]
        inner = translate(forward, [torch.empty(like.shape, dtype=like.dtype, device="cpu")])
        return _Step("pullback", (inner, slots[node.args[0]], slots.get(x), like.shape), {}, dtype)
    if name not in ATEN:
        raise Untranslatable(f"{node.target} has no translation")
    kwargs = {key: value for key, value in node.kwargs.items() if key not in _PLACEMENT}
    if name == "_safe_softmax" and node.args[0].target is torch.ops.aten.add.Tensor:
        kwargs["bias"] = node.args[0].args[1]
    if name in ("as_strided", "as_strided_scatter"):
        kwargs["order"] = _memory_order(node.args[0].meta["val"])
    if name in general.TYPED:
        kwargs["dtype"] = dtype
    args, kwargs = replaced(replaced((node.args, kwargs), Node, slots.get), torch.dtype, _name_of)
    return _Step(name, args, kwargs, dtype)


def _layout(node: Any) -> object:
    """Equal for two views of one tensor if they have the same entries."""
    x = node.meta["val"]
    return x.shape, x.storage_offset(), [x.stride(i) for i, n in enumerate(x.shape) if n > 1]


def _memory_order(x: Any) -> list[int]:
    """Strides can be translated only for a tensor that fills its storage."""
    order = sorted(range(x.ndim), key=x.stride, reverse=True)
    if not x.permute(order).is_contiguous() or x.untyped_storage().nbytes() != x.nbytes:
        raise Untranslatable("aten.as_strided of a part of a tensor has no translation")
    return order


def _summary(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
