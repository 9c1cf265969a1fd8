"""ATen's backward operations, for losses that differentiate inside.

Most have a decomposition in PyTorch. Each of the others is `jax.vjp` of its forward operation.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from hvp._problems.torch.operations.activations import ACTIVATIONS
from hvp._problems.torch.operations.general import OPERATIONS
from hvp._problems.torch.operations.layers import LAYERS

Array = jax.Array

# The decompositions of the first two lose curvature at 0, or overflow. The rest have none.
PULLED_BACK = frozenset(
    f"{name}_backward"
    for name in """log_sigmoid softplus hardshrink softshrink avg_pool2d avg_pool3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d replication_pad1d replication_pad2d replication_pad3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d""".split()
)


def forward_of(node: Any) -> tuple[Callable[[Any], list[Any]], Any]:
    """The function that a node of `PULLED_BACK` differentiates, and its input if it has one."""
    name = node.function.overloadpacket.__name__.removesuffix("_backward")
    forward = getattr(torch.ops.aten, name).default
    given = dict(zip(_argument_names(node.function), node.args, strict=False)) | node.kwargs
    if name.startswith("_adaptive"):
        given["output_size"] = node.args[0].kind.shape[-int(name[-2]) :]
    options = {key: given[key] for key in _argument_names(forward)[1:] if key in given}
    return lambda x: [forward(x, **options)], given.get("self")


def _argument_names(operation: Any) -> list[str]:
    return [argument.name for argument in operation._schema.arguments]


def _pullback(forward: Any, cotangent: Array, x: Array | None, shape: Sequence[int]) -> Array:
    """A linear operation does not save its input, since any other will do."""
    (y,), pull = jax.vjp(forward, jnp.zeros(shape, cotangent.dtype) if x is None else x)
    return pull([jnp.broadcast_to(cotangent, y.shape).astype(y.dtype)])[0]


def _of_first(forward: Callable[..., Array]) -> Callable[..., Array]:
    """The backward that takes a cotangent and then the forward's own arguments."""
    return lambda cotangent, x, *args, **options: _pullback(
        lambda x: [forward(x, *args, **options)], cotangent, x, x.shape
    )


def _masked_scatter_backward(cotangent: Array, mask: Array, sizes: Sequence[int]) -> Array:
    scatter = OPERATIONS["masked_scatter"]
    return _pullback(
        lambda x: [scatter(jnp.zeros_like(cotangent), mask, x)], cotangent, None, sizes
    )


def _convolution_backward(
    cotangent: Array, x: Array, weight: Array, bias_sizes: Any, *options: Any
) -> tuple[Array, ...]:
    """The last option says which results are wanted."""
    pull = jax.vjp(lambda *pair: LAYERS["convolution"](*pair, None, *options[:-1]), x, weight)[1]
    return *pull(cotangent), cotangent.sum([0, *range(2, cotangent.ndim)])


def _to_winners(rank: int) -> Callable[..., Array]:
    """The backward of a max-pool, whose last argument has the place of each window's winner."""

    def scatter(cotangent: Array, x: Array, *options: Any) -> Array:
        planes = math.prod(x.shape[:-rank])
        places = jnp.arange(planes)[:, None], options[-1].reshape(planes, -1)
        zeros = jnp.zeros_like(x).reshape(planes, -1)
        return zeros.at[places].add(cotangent.reshape(planes, -1)).reshape(x.shape)

    return scatter


BACKWARD: dict[str, Callable[..., Any]] = {
    "pullback": _pullback,
    "huber_loss_backward": _of_first(ACTIVATIONS["huber_loss"]),
    "masked_scatter_backward": _masked_scatter_backward,
    "convolution_backward": _convolution_backward,
    **{f"max_pool{n}d_with_indices_backward": _to_winners(n) for n in (2, 3)},
    **{f"adaptive_max_pool{n}d_backward": _to_winners(n) for n in (2, 3)},
}
