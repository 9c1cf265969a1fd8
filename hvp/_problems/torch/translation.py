"""A recording as a JAX function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from hvp._compiler.passes.loss.widening import widen
from hvp._problems.torch.operations import ATEN, backward, general
from hvp._problems.torch.operations.activations import ACTIVATIONS
from hvp._problems.torch.recording import Slot, replaced
from hvp._problems.torch.tracing import Kind, Node, trace
from hvp._runtime.reach import Unchanging

_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit")
# JAX would round a number that these are given, or one of their own constants, to 16 bits.
_WITH_NUMBERS = {
    *ACTIVATIONS.keys() - {"relu", "sigmoid", "silu"},
    *"""add sub mul div pow fmod remainder clamp xlogy special_xlog1py exp2 log2 log10
    linalg_vector_norm native_batch_norm avg_pool2d avg_pool3d embedding_renorm scatter_reduce
    huber_loss_backward""".split(),
}


class Untranslatable(Exception):
    """What stands in the way, as the end of a sentence that starts with "because"."""


class _Step(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: str | None  # of its result, if that is one array
    is_wide: bool = False  # whether it computes in at least float32, as PyTorch's kernels do


@dataclass(frozen=True, eq=False)
class Translation(Unchanging):
    steps: tuple[_Step, ...]  # whose results follow the inputs
    outputs: tuple[Slot, ...]

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        known: list[Any] = list(inputs)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            for name, *operands, dtype, is_wide in self.steps:
                args, kwargs = replaced(operands, Slot, lambda slot: known[slot.number])
                args, kwargs = jax.tree.map(widen, (args, kwargs)) if is_wide else (args, kwargs)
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
    try:
        nodes, outputs = trace(function, tensors)
    except Exception as error:
        raise Untranslatable(f"PyTorch cannot trace it ({_summary(error)})") from error
    slots = {node: Slot(number) for number, node in enumerate(nodes)}
    steps = [_step(node, slots) for node in nodes[len(tensors) :]]
    return Translation(tuple(steps), tuple(slots[node] for node in outputs))


def _step(node: Node, slots: dict[Node, Slot]) -> _Step:
    kind, args = node.kind, node.args
    dtype = _name_of(kind.dtype) if isinstance(kind, Kind) else None
    if node.function is None:
        return _Step("alias", (np.array(args[0].tolist()),), {}, dtype)
    name = getattr(node.function, "overloadpacket", node.function).__name__
    if name == "as_strided" and _layout(kind) == _layout(args[0].kind):
        return _Step("alias", (slots[args[0]],), {}, dtype)
    if name in backward.PULLED_BACK:
        forward, x = backward.forward_of(node)
        inner = translate(forward, [torch.empty(kind.shape, dtype=kind.dtype, device="cpu")])
        return _Step("pullback", (inner, slots[args[0]], slots.get(x), kind.shape), {}, dtype)
    if name not in ATEN:
        raise Untranslatable(f"{node.function} has no translation")
    kwargs = {key: value for key, value in node.kwargs.items() if key not in _PLACEMENT}
    if name == "_safe_softmax" and args[0].function is torch.ops.aten.add.Tensor:
        kwargs["bias"] = args[0].args[1]
    if name in ("as_strided", "as_strided_scatter"):
        kwargs["order"] = _memory_order(args[0].kind.fake)
    if name in general.TYPED:
        kwargs["dtype"] = dtype
    args, kwargs = replaced(
        (args, kwargs), Node | torch.dtype, lambda x: slots[x] if x in slots else _name_of(x)
    )
    return _Step(name, args, kwargs, dtype, _has_numbers(name, node))


def _has_numbers(name: str, node: Node) -> bool:
    """Arithmetic on two tensors of one dtype has none, and integer arrays take the other's."""
    if "alpha" in node.kwargs or "beta" in node.kwargs:
        return True
    if name not in _WITH_NUMBERS:
        return False
    if not len(node.args) == len(node.operands) == 2:
        return True
    kinds = [x.kind for x in node.args]
    return len({x.dtype for x in kinds if x.dtype.is_floating_point or not x.shape}) > 1


def _layout(x: Kind) -> object:
    """Equal for two views of one tensor if they have the same entries."""
    return x.shape, x.offset, [x.strides[i] for i, n in enumerate(x.shape) if n > 1]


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
