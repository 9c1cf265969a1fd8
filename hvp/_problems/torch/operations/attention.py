"""Attention at long contexts, in blocks of queries whose scores are never stored.

PyTorch's fused kernels have no second derivative, and its plain one stores every layer's scores.
A recording holds the blocks as one operation, which is translated as the plain kernel is.

Only `scaled_dot_product_attention` runs so. Attention that is written out, `nn.MultiheadAttention`
and losses that differentiate inside store their scores.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from hvp._problems.torch.operations import loops

Tensor = Any
Tensors = Callable[..., Sequence[Tensor]]

MOST_SCORES = 2**26  # in a block, which keeps a GPU busy


def _plain(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, scale: Any, gqa: bool
) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH), torch.autocast(query.device.type, enabled=False):
        return functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=gqa
        )


torch.library.define(
    "hvp::attention",
    "(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, bool gqa)"
    " -> Tensor",
)
torch.library.impl("hvp::attention", "CompositeImplicitAutograd", _plain)


def in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """It leaves short contexts, wrong calls and `torch.func`'s transforms to the plain kernel."""
    tensors = [x for x in (query, key, value, attn_mask) if x is not None]
    if dropout_p or any(x.ndim < 2 or x.is_nested for x in tensors):
        return NotImplemented
    length, width = query.shape[-2], key.shape[-2]
    rows = max(MOST_SCORES // max(query.shape[:-2].numel() * width, 1), 1)
    if rows >= length or value.shape[-2] != width:
        return NotImplemented
    if attn_mask is not None and (is_causal or attn_mask.shape[-2] not in (1, length)):
        return NotImplemented
    is_dual = any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    if is_dual or torch._C._are_functorch_transforms_active():
        return NotImplemented
    if torch.is_autocast_enabled(device := query.device.type):
        narrow, cast = torch.get_autocast_dtype(device), (torch.float32, torch.half, torch.bfloat16)
        tensors = [x.to(narrow) if x.dtype in cast else x for x in tensors]
    query, key, value, *masks = tensors

    def attend(start: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor = None) -> list[Tensor]:
        if is_causal:
            mask = q.new_ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(start)
        return [_plain(q, k, v, mask, False, scale, enable_gqa)]

    def block(start: int) -> Tensor:
        own, seen = slice(start, start + rows), slice(start + rows if is_causal else None)
        parts = [query[..., own, :], key[..., seen, :], value[..., seen, :]]
        parts += [x if x.shape[-2] == 1 else x[..., own, :] for x in masks]
        return Recomputed.apply(functools.partial(attend, start), *parts)[0]

    operands = query, key, value, masks[0] if masks else None, is_causal, scale, enable_gqa
    return loops.as_one(
        torch.ops.hvp.attention.default,
        operands,
        lambda: torch.cat(list(map(block, range(0, length, rows))), -2),
    )


class Recomputed(torch.autograd.Function):
    """A function that stores only its inputs, as do its derivatives of every order.

    PyTorch's own checkpoint would store everything in the graph of the gradient.
    """

    @staticmethod
    def forward(context: Any, function: Tensors, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.function = function
        context.save_for_backward(*inputs)
        return tuple(function(*(x.detach().requires_grad_(x.requires_grad) for x in inputs)))

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        function, inputs, moves = context.function, context.saved_tensors, context.needs_input_grad
        count, places = len(inputs), [i for i, is_moving in enumerate(moves[1:]) if is_moving]

        def pullback(*given: Tensor) -> Sequence[Tensor]:
            is_nested = torch.is_grad_enabled()
            with torch.enable_grad():
                pairs = zip(function(*given[:count]), given[count:], strict=True)
                along: Tensor = sum((result * cotangent).sum() for result, cotangent in pairs)
                moving = [given[i] for i in places]
                if not along.requires_grad:
                    return list(map(torch.zeros_like, moving))
                return torch.autograd.grad(
                    along, moving, create_graph=is_nested, materialize_grads=True
                )

        found = dict(zip(places, Recomputed.apply(pullback, *inputs, *cotangents), strict=True))
        return None, *map(found.get, range(count))
