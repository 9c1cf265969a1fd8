"""The networks that are timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

from models import bigconv, gpt, lenet, resnet, vgg

GPT_HEADS = 12

_PROBLEMS: dict[str, Callable[..., Any]] = {
    "lenet": lenet.problem,
    "vgg": vgg.problem,
    "resnet18": resnet.problem,
    "bigconv": bigconv.problem,
    "gpt": partial(gpt.problem, heads=GPT_HEADS),
}
_TINY: dict[str, dict[str, Any]] = {
    "lenet": {"batch": 4, "hidden": (6, 5)},
    "vgg": {"batch": 2, "size": 8, "channels": (3, 4)},
    "resnet18": {"batch": 2, "size": 4, "width": 2, "blocks": (1, 1)},
    "bigconv": {"size": 14, "channels": 2, "layers": 3},
    "gpt": {"batch": 2, "length": 4, "vocabulary": 7, "width": 2 * GPT_HEADS, "layers": 1},
}
NAMES = tuple(_PROBLEMS)

# Changes to gpt. Each block is a `jax.checkpoint`, as is usual at these sizes.
LARGE = {
    "billion": {"width": 2048, "layers": 18, "heads": 16, "batch": 2, "remat": True},
    "400m-capped": {"width": 1024, "layers": 28, "heads": 16, "batch": 2, "remat": True},
}


def problem(name: str, tiny: bool = False, **changes: Any) -> tuple[Any, ...]:
    """`(loss, params, *args)`. The tiny versions are for trying the benchmark out."""
    return tuple(_PROBLEMS[name](**(_TINY[name] if tiny else {}) | changes))
