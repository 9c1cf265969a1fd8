"""Other spellings of PyTorch's functions, used wherever the library runs a loss.

They have the same values. Their second derivatives are right where PyTorch's are wrong or missing,
and they can be recorded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from hvp._problems.torch.containers import Tensor
from hvp._problems.torch.operations import recurrent
from hvp._problems.torch.spellings import FOR_INNER_DERIVATIVES, SPELLINGS
from hvp._problems.torch.squares import Squares

_DIFFERENTIATING = {
    torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward, torch._make_dual,
}  # fmt: skip
_OTHERWISE_INSIDE = {*FOR_INNER_DERIVATIVES, *recurrent.KINDS, functional.ctc_loss}


class Respelling(TorchFunctionMode):
    def __init__(self, is_elementary: bool) -> None:
        """`is_elementary` adds the spellings that a loss needs if it differentiates inside."""
        super().__init__()
        self._spellings = _OWN | SPELLINGS | (FOR_INNER_DERIVATIVES if is_elementary else {})
        self._is_elementary, self._squares = is_elementary, Squares()
        self._called: set[Any] = set()

    @property
    def must_be_elementary(self) -> bool:
        """Whether the run has shown that it needs those spellings, and lacked them."""
        needs = self._called & _DIFFERENTIATING and self._called & _OTHERWISE_INSIDE
        return bool(needs) and not self._is_elementary

    @property
    def has_hooks(self) -> bool:
        return torch.Tensor.register_hook in self._called

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self._called.add(function)
        if function is torch.autograd.grad:
            self._squares.require_whole_graph(args[1])
        spelling = self._spellings.get(function)
        result = spelling(*args, **kwargs) if spelling else NotImplemented
        if result is NotImplemented:
            result = function(*args, **kwargs)
        return self._squares.follow(function, args, kwargs, result)


def _unfused(attention: Callable[..., Any]) -> Callable[..., Any]:
    """A model may choose its own kernels, inside the library's choice."""

    def attend(*args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):
            return attention(*args, **kwargs)

    return attend


def _sparse_product(matrix: Any = None, dense: Any = None, *more: Any, **named: Any) -> Any:
    """A constant sparse matrix times a dense one, by gathering and adding rows."""
    if getattr(matrix, "layout", torch.strided) == torch.strided or more or named:
        return NotImplemented
    is_usual = matrix.ndim == 2 and not matrix.requires_grad and not matrix.dense_dim()
    if not is_usual or dense.layout != torch.strided or dense.shape[:-1] != matrix.shape[1:]:
        return NotImplemented
    matrix = matrix.to_sparse_coo().coalesce()
    rows, columns = matrix.indices()
    terms = matrix.values()[:, None] * dense[columns]
    return terms.new_zeros(len(matrix), dense.shape[1]).index_add(0, rows, terms)


def _packed(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """It packs the places of the entries, which need no derivative, and then gathers."""
    rows = padded.flatten(0, 1)
    places = torch.arange(len(rows)).view(padded.shape[:2])
    chosen, sizes = torch._pack_padded_sequence(places, lengths, batch_first)
    return rows[chosen.to(rows.device)], sizes


def _padded(*args: Any) -> tuple[Tensor, Tensor]:
    """PyTorch fills the lengths in by no operation that could be recorded."""
    padded, lengths = torch._pad_packed_sequence(*args)
    return padded, torch.tensor(lengths.tolist())


def _observed_and_quantized(x: Tensor, *args: Any) -> Any:
    """The fused observer only updates its scale, and the plain function then quantizes."""
    _, is_on, _, _, scale, zero_point, _, low, high, axis, is_per_channel, *_ = args
    torch.fused_moving_avg_obs_fake_quant(x.detach(), *args)
    if not is_on:
        return x.clone()
    if is_per_channel:
        return torch.fake_quantize_per_channel_affine(x, scale, zero_point, axis, low, high)
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, low, high)


_MATMULS = (
    torch.mm, torch.matmul, torch.spmm, torch.sparse.mm,
    torch.Tensor.mm, torch.Tensor.matmul, torch.Tensor.__matmul__,
)  # fmt: skip
_ATTENTIONS = functional.scaled_dot_product_attention, functional.multi_head_attention_forward

_OWN: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_MATMULS, _sparse_product),
    **{attention: _unfused(attention) for attention in _ATTENTIONS},
    torch._pack_padded_sequence: _packed,
    torch._pad_packed_sequence: _padded,
    torch.fused_moving_avg_obs_fake_quant: _observed_and_quantized,
}
