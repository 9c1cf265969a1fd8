"""The grouped matmul of a mixture of experts, as the `ragged_dot` that the compiler tiles."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax


def grouped_matmul(
    rows: jax.Array, weights: jax.Array, offs: jax.Array, bias: None = None, out_dtype: Any = None
) -> jax.Array:
    """Each run of rows times its own matrix. `offs` says where the runs end."""
    sizes = offs - lax.pad(offs, offs.dtype.type(0), [(1, -1, 0)])
    wide = jnp.promote_types(rows.dtype, out_dtype or rows.dtype)
    return lax.ragged_dot(rows.astype(wide), weights.astype(wide), sizes)


def empty_grouped_matmul(
    rows: torch.Tensor,
    weights: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """A tensor of the result's type. PyTorch's own rule for fake tensors takes only bfloat16."""
    if (rows.ndim, weights.ndim) != (2, 3) or offs is None or bias is not None:
        raise NotImplementedError("of grouped matmuls, only runs of rows are translated")
    return rows.new_empty(len(rows), weights.shape[2], dtype=out_dtype or rows.dtype)
