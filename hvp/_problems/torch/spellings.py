"""Other spellings of PyTorch's functions, used wherever the library runs a loss.

They have the same values. Their second derivatives are right where PyTorch's are wrong or missing,
and they can be recorded. A spelling takes the function's own arguments. If it returns
`NotImplemented`, the function itself is to run.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from hvp._problems.torch.mending import mending, needs_mending
from hvp._problems.torch.operations import attention, inner, loops, plain
from hvp._problems.torch.operations.plain import Spelling
from hvp._problems.torch.squares import Squares


def _spelled(spelling: Spelling, *functions: Any, **harmless: Any) -> dict[Any, Spelling]:
    """Each function first runs unrecorded, to raise its own errors and to tell its result's dtype.

    `harmless` are the options with which that run changes nothing.
    """
    signature = inspect.signature(spelling)

    def replacement(function: Any) -> Spelling:
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError:  # The call is wrong, or has an option such as `out`.
                return NotImplemented
            bound.arguments.update(harmless)
            with _disable_current_modes(), torch.no_grad():
                like = function(**bound.arguments) if harmless else function(*args, **kwargs)
            if not like.is_floating_point() or not like.numel():
                return NotImplemented
            with torch.autocast(like.device.type, enabled=False):
                result = spelling(*args, **kwargs)
            return result if result is NotImplemented else result.to(like.dtype)

        return run

    return {function: replacement(function) for function in functions}


def _of_tensors(replacement: Spelling) -> Spelling:
    """A call with a number, such as a square, is common and needs no second run."""

    def run(*args: Any, **kwargs: Any) -> Any:
        applies = all(map(torch.is_tensor, (*args, *kwargs.values())))
        return replacement(*args, **kwargs) if applies else NotImplemented

    return run


_NORMS = (
    functional.layer_norm,
    functional.batch_norm,
    functional.instance_norm,
    functional.group_norm,
)
_POWERS = _spelled(plain.power, torch.pow, Tensor.pow, Tensor.__pow__)
_DETERMINANTS = torch.det, Tensor.det, torch.linalg.det
_TRANSPOSED = torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d

SPELLINGS: dict[Any, Spelling] = {
    torch._weight_norm: plain.weight_norm,
    **{norm: plain.with_a_weight(norm) for norm in _NORMS},
    **{function: _of_tensors(replacement) for function, replacement in _POWERS.items()},
    **dict.fromkeys(
        (torch.scatter_reduce, Tensor.scatter_reduce),
        plain.without_own_entries(torch.scatter, torch.scatter_reduce),
    ),
    Tensor.scatter_reduce_: plain.without_own_entries(Tensor.scatter_, Tensor.scatter_reduce_),
    **_spelled(plain.prelu, torch.prelu, Tensor.prelu),
    **_spelled(plain.mish, functional.mish, inplace=False),
    **_spelled(plain.sinc, torch.sinc, Tensor.sinc, torch.special.sinc),
    **_spelled(plain.logit, torch.logit, Tensor.logit, torch.special.logit),
    **_spelled(plain.logaddexp, torch.logaddexp, Tensor.logaddexp),
    **_spelled(plain.logaddexp2, torch.logaddexp2, Tensor.logaddexp2),
    **_spelled(plain.logcumsumexp, torch.logcumsumexp, Tensor.logcumsumexp),
    **_spelled(plain.determinant, *_DETERMINANTS),
    **_spelled(plain.normalize, functional.normalize),
    **_spelled(plain.cosine_similarity, torch.cosine_similarity),
    **_spelled(plain.renorm, torch.renorm, Tensor.renorm),
    **_spelled(plain.cdist, torch.cdist),
    **_spelled(plain.pdist, torch.pdist),
    **_spelled(plain.hardsigmoid, functional.hardsigmoid, inplace=False),
    functional.embedding: plain.embedding,
    **_spelled(plain.embedding_bag, functional.embedding_bag, max_norm=None),
    **_spelled(plain.ctc_loss, functional.ctc_loss),
    **_spelled(plain.multi_margin_loss, functional.multi_margin_loss),
    **_spelled(plain.grid_sample, functional.grid_sample),
}

FOR_INNER_DERIVATIVES: dict[Any, Spelling] = {
    **_spelled(inner.layer_norm, functional.layer_norm, torch.layer_norm),
    **_spelled(inner.rms_norm, functional.rms_norm, torch.rms_norm),
    **_spelled(inner.group_norm, functional.group_norm, torch.group_norm),
    **_spelled(inner.batch_norm, functional.batch_norm),
    **_spelled(inner.instance_norm, functional.instance_norm),
    **{f: _spelled(inner.transposed_convolution(f), f)[f] for f in _TRANSPOSED},
    **dict.fromkeys((torch.slogdet, Tensor.slogdet, torch.linalg.slogdet), inner.slogdet),
    **_spelled(inner.logdet, torch.logdet, Tensor.logdet),
    **_spelled(inner.any_determinant, *_DETERMINANTS),
    **_spelled(inner.solve, torch.linalg.solve),
}
"""These take precedence over `SPELLINGS`. The unrecorded run updates the running statistics."""


_DIFFERENTIATING = {
    torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward, torch._make_dual,
}  # fmt: skip
_OTHERWISE_INSIDE = {*FOR_INNER_DERIVATIVES, *loops.KINDS, functional.ctc_loss, attention.in_blocks}


class Respelling(TorchFunctionMode):
    def __init__(self, is_elementary: bool, stand_ins: dict[int, Tensor] | None = None) -> None:
        """`is_elementary` adds the spellings that a loss needs if it differentiates inside.

        `stand_ins` replace the tensors with those `id`s, which a loss may also close over.
        """
        super().__init__()
        self._stand_ins = stand_ins or {}
        self._spellings = _OWN | SPELLINGS | (FOR_INNER_DERIVATIVES if is_elementary else {})
        self._is_elementary, self._squares = is_elementary, Squares()
        self._called: set[Any] = set()
        self.has_long_softmax = False
        self.hooks: list[dict[int, Any]] = []  # the table of each tensor that has been given one

    @property
    def must_be_elementary(self) -> bool:
        """Whether the run has shown that it needs those spellings, and lacked them."""
        needs = self._called & _DIFFERENTIATING and self._called & _OTHERWISE_INSIDE
        return bool(needs) and not self._is_elementary

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._stand_ins:
            args, kwargs = self._replaced(args), {x: self._replaced(kwargs[x]) for x in kwargs}
        self._called.add(function)
        if function is torch.autograd.grad:
            self._squares.require_whole_graph(args[1])
        # A loss that differentiates inside reads the scores, so its recording needs them.
        may_split = function is functional.scaled_dot_product_attention and not self._is_elementary
        if may_split and (result := attention.in_blocks(*args, **kwargs)) is not NotImplemented:
            self._called.add(attention.in_blocks)
            return result
        spelling = self._spellings.get(function)
        result = spelling(*args, **kwargs) if spelling else NotImplemented
        if result is NotImplemented and needs_mending(function, args):
            self.has_long_softmax = True
            with mending(is_needed=True):
                result = function(*args, **kwargs)
        elif result is NotImplemented:
            result = function(*args, **kwargs)
        if function is Tensor.register_hook:
            self.hooks.append(args[0]._backward_hooks)
        return self._squares.follow(function, args, kwargs, result)

    def _replaced(self, given: Any) -> Any:
        if type(given) in (list, tuple):
            return type(given)(map(self._replaced, given))
        return self._stand_ins.get(id(given), given)


def _unfused(function: Callable[..., Any]) -> Callable[..., Any]:
    """A model may choose its own kernels, inside the library's choice."""

    def attend(*args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):
            return function(*args, **kwargs)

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
    **{function: _unfused(function) for function in _ATTENTIONS},
    torch._pack_padded_sequence: _packed,
    torch._pad_packed_sequence: _padded,
    torch.fused_moving_avg_obs_fake_quant: _observed_and_quantized,
}
