"""The networks that are timed."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import optax

from models import (
    bigconv,
    experts,
    fourier,
    gpt,
    graph_network,
    lenet,
    llama,
    lstm,
    mobilenet,
    pinn,
    resnet,
    state_space,
    trained_cnn,
    trained_gpt,
    unet,
    vgg,
    vit,
)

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

_PROBLEMS |= {
    "llama": llama.problem,
    "llama-bf16": partial(llama.problem, dtype="bfloat16"),
    "vit": vit.problem,
    "unet": unet.problem,
    "mobilenet": mobilenet.problem,
    "lstm": lstm.problem,
    "pinn": pinn.problem,
    "experts": experts.problem,
    "state-space": state_space.problem,
    "graph": graph_network.problem,
    "fourier": fourier.problem,
}
_TINY_LLAMA = {"batch": 2, "length": 4, "vocabulary": 7, "width": 8, "layers": 2, "hidden": 6}
_TINY |= {
    **dict.fromkeys(("llama", "llama-bf16"), _TINY_LLAMA | {"heads": 2, "groups": 1}),
    "vit": {"batch": 2, "size": 4, "patch": 2, "width": 4, "layers": 1, "heads": 2},
    "unet": {"batch": 1, "height": 4, "width": 6, "channels": 2},
    "mobilenet": {"batch": 3, "size": 8, "stem": 2, "blocks": ((3, 2),)},
    "lstm": {"batch": 2, "length": 5, "vocabulary": 7, "width": 4},
    "pinn": {"points": 5, "hidden": (4, 3)},
    "experts": {"tokens": 12, "width": 4, "layers": 1, "experts": 3, "hidden": 5},
    "state-space": {"batch": 2, "length": 5, "vocabulary": 7, "width": 3, "layers": 1},
    "graph": {"nodes": 5, "edges": 12, "width": 4, "rounds": 2},
    "fourier": {"batch": 2, "size": 6, "channels": 2, "modes": 2, "layers": 2},
}
ARCHITECTURES = tuple(name for name in _PROBLEMS if name not in NAMES)

_PROBLEMS |= {"trained-cnn": trained_cnn.problem, "trained-gpt": trained_gpt.problem}
_TINY |= {
    "trained-cnn": {"batch": 4, "channels": (2, 2), "hidden": 8, "rate": 3e-2},
    "trained-gpt": {"batch": 2, "length": 4, "width": 4, "layers": 1, "heads": 1, "steps": 10},
}


def problem(name: str, tiny: bool = False, **changes: Any) -> tuple[Any, ...]:
    """`(loss, params, *args)`. The tiny versions are for trying the benchmark out."""
    return tuple(_PROBLEMS[name](**(_TINY[name] if tiny else {}) | changes))


def classifier(
    name: str, tiny: bool = False, **changes: Any
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A workload's loss in two parts, `forward` and `criterion`, for its Gauss-Newton matrix."""
    defaults = inspect.signature(_PROBLEMS[name]).parameters
    sizes = {key: given.default for key, given in defaults.items()} | (_TINY[name] if tiny else {})
    sizes |= changes

    def cross_entropy(logits: Any, labels: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    if name == "resnet18":
        network = resnet.ResNet(sizes["width"], sizes["blocks"])
        return (
            lambda params, stats, x, y: network.apply({"params": params, "batch_stats": stats}, x),
            lambda logits, stats, x, y: cross_entropy(logits, y),
        )
    if name == "trained-cnn":
        cnn = trained_cnn.CNN(sizes["channels"], sizes["hidden"])
        return (
            lambda params, x, y: cnn.apply({"params": params}, x),
            lambda logits, x, y: cross_entropy(logits, y),
        )
    shape = (sizes[key] for key in ("length", "width", "layers", "heads"))
    model = gpt.GPT(sizes.get("vocabulary", 256), *shape)
    return (
        lambda params, tokens: model.apply({"params": params}, tokens[:, :-1]),
        lambda logits, tokens: cross_entropy(logits, tokens[:, 1:]),
    )
