"""What replaces each PyTorch function whose own derivatives are missing or wrong.

A replacement takes the function's own arguments. If it returns `NotImplemented`, the function
itself is to run.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from hvp._problems.torch.operations.plain import inner, mended, missing
from hvp._problems.torch.operations.plain.common import Spelling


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
_POWERS = _spelled(mended.power, torch.pow, Tensor.pow, Tensor.__pow__)
_DETERMINANTS = torch.det, Tensor.det, torch.linalg.det
_TRANSPOSED = torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d

SPELLINGS: dict[Any, Spelling] = {
    torch._weight_norm: mended.weight_norm,
    **{norm: mended.with_a_weight(norm) for norm in _NORMS},
    **{function: _of_tensors(replacement) for function, replacement in _POWERS.items()},
    **dict.fromkeys(
        (torch.scatter_reduce, Tensor.scatter_reduce),
        mended.without_own_entries(torch.scatter, torch.scatter_reduce),
    ),
    Tensor.scatter_reduce_: mended.without_own_entries(Tensor.scatter_, Tensor.scatter_reduce_),
    **_spelled(mended.prelu, torch.prelu, Tensor.prelu),
    **_spelled(mended.mish, functional.mish, inplace=False),
    **_spelled(mended.sinc, torch.sinc, Tensor.sinc, torch.special.sinc),
    **_spelled(mended.logit, torch.logit, Tensor.logit, torch.special.logit),
    **_spelled(mended.logaddexp, torch.logaddexp, Tensor.logaddexp),
    **_spelled(mended.logaddexp2, torch.logaddexp2, Tensor.logaddexp2),
    **_spelled(mended.logcumsumexp, torch.logcumsumexp, Tensor.logcumsumexp),
    **_spelled(mended.determinant, *_DETERMINANTS),
    **_spelled(mended.normalize, functional.normalize),
    **_spelled(mended.cosine_similarity, torch.cosine_similarity),
    **_spelled(mended.renorm, torch.renorm, Tensor.renorm),
    **_spelled(missing.cdist, torch.cdist),
    **_spelled(missing.pdist, torch.pdist),
    **_spelled(missing.hardsigmoid, functional.hardsigmoid, inplace=False),
    functional.embedding: missing.embedding,
    **_spelled(missing.embedding_bag, functional.embedding_bag, max_norm=None),
    **_spelled(missing.ctc_loss, functional.ctc_loss),
    **_spelled(missing.multi_margin_loss, functional.multi_margin_loss),
    **_spelled(missing.grid_sample, functional.grid_sample),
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
