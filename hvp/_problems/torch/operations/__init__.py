"""The table of ATen's operations in JAX, and the decompositions that lead to them."""

import functools
from typing import Any

import torch

from hvp._problems.torch.operations.activations import ACTIVATIONS
from hvp._problems.torch.operations.algebra import ALGEBRA
from hvp._problems.torch.operations.backward import BACKWARD, PULLED_BACK
from hvp._problems.torch.operations.experts import empty_grouped_matmul, grouped_matmul
from hvp._problems.torch.operations.general import OPERATIONS
from hvp._problems.torch.operations.layers import LAYERS
from hvp._problems.torch.operations.loops import LOOPS
from hvp._problems.torch.operations.plain import wide

ATEN = OPERATIONS | ALGEBRA | LAYERS | ACTIVATIONS | BACKWARD | LOOPS
ATEN["_grouped_mm"] = grouped_matmul

ON_FAKE_TENSORS = {torch.ops.aten._grouped_mm.default: empty_grouped_matmul}
"""What tells the type of a result, where the operation itself cannot."""


@functools.cache
def decompositions() -> dict[Any, Any]:
    table: list[tuple[Any, Any]] = list(torch._decomp.core_aten_decompositions().items())
    table = [*torch._decomp.get_decompositions(_ALSO_DECOMPOSED).items(), *table]
    means = torch.ops.aten.nll_loss_forward.default, torch.ops.aten.nll_loss2d_forward.default
    table += [(op, functools.partial(_with_exact_count, rule)) for op, rule in table if op in means]
    own = {*ATEN, *PULLED_BACK}
    return {op: rule for op, rule in table if getattr(op, "overloadpacket", op).__name__ not in own}


def _with_exact_count(rule: Any, x: Any, target: Any, weight: Any, *options: Any) -> Any:
    """In 16 bits, a cross-entropy's decomposition would round the count that it divides by."""
    found = rule(wide(x), target, None if weight is None else wide(weight), *options)
    return tuple(part.to(x.dtype) for part in found)


_ALSO_DECOMPOSED = [
    getattr(torch.ops.aten, name)
    for name in """_thnn_fused_gru_cell _thnn_fused_lstm_cell _weight_norm_interface baddbmm
    grid_sampler_2d leaky_relu upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d addmv dist
    rrelu_with_noise_backward""".split()
]
