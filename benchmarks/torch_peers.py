"""PyTorch's own products on the JAX workloads.

Each network takes its weights and data from `models/`, so the Hessian is the same matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.timing import Readings, Run, finished, milliseconds, reading
from benchmarks.torch_jobs import DEVICE
from benchmarks.workloads import GPT_HEADS, problem


@dataclass
class Workload:
    """A network, its criterion and one batch."""

    model: nn.Module
    criterion: nn.Module
    inputs: Tensor
    targets: Tensor

    def to(self, device: str) -> "Workload":
        model = self.model.eval().to(device)
        return Workload(model, self.criterion, self.inputs.to(device), self.targets.to(device))

    def loss(self) -> Tensor:
        return self.criterion(self.model(self.inputs), self.targets)

    def product(self, params: list[Tensor], vector: list[Tensor]) -> list[Tensor]:
        """Forward-over-reverse, as the torch.func manual recommends."""
        names = [name for name, _ in self.model.named_parameters()]

        def loss(params: list[Tensor]) -> Tensor:
            weights = dict(zip(names, params, strict=True))
            outputs = torch.func.functional_call(self.model, weights, self.inputs)
            return self.criterion(outputs, self.targets)

        return torch.func.jvp(torch.func.grad(loss), (params,), (vector,))[1]

    def params_and_vector(self) -> tuple[list[Tensor], list[Tensor]]:
        params = [param.detach() for param in self.model.parameters()]
        torch.manual_seed(0)
        return params, [torch.randn_like(param) for param in params]


def _tensor(array: Any, axes: Sequence[int] | None = None) -> Tensor:
    array = np.asarray(array) if axes is None else np.asarray(array).transpose(axes)
    tensor = torch.from_numpy(array.copy())
    return tensor if tensor.is_floating_point() else tensor.long()


def _images(array: Any) -> Tensor:
    return _tensor(array, (0, 3, 1, 2))


def _filled(layer: nn.Module, weight: Tensor, bias: Any) -> nn.Module:
    layer.weight = nn.Parameter(weight)
    layer.bias = None if bias is None else nn.Parameter(_tensor(bias))
    return layer


def _conv(params: Any, stride: int = 1, padding: int = 0) -> nn.Module:
    size, _, inputs, outputs = params["kernel"].shape
    layer = nn.Conv2d(inputs, outputs, size, stride, padding)
    return _filled(layer, _tensor(params["kernel"], (3, 2, 0, 1)), params.get("bias"))


def _linear(params: Any, flattened_channels: int = 1) -> nn.Module:
    """A dense layer. Flax flattens images pixel by pixel, and PyTorch channel by channel."""
    inputs, outputs = params["kernel"].shape
    kernel = np.asarray(params["kernel"]).reshape(-1, flattened_channels, outputs)
    weight = _tensor(kernel, (2, 1, 0)).reshape(outputs, inputs)
    return _filled(nn.Linear(inputs, outputs), weight, params["bias"])


def _layer_norm(params: Any) -> nn.Module:
    return _filled(nn.LayerNorm(len(params["scale"])), _tensor(params["scale"]), params["bias"])


def _conv_and_norm(params: Any, stats: Any, index: int, stride: int = 1) -> nn.Module:
    conv, name = params[f"Conv_{index}"], f"BatchNorm_{index}"
    scale = _tensor(params[name]["scale"])
    norm = _filled(nn.BatchNorm2d(len(scale)), scale, params[name]["bias"])
    norm.running_mean, norm.running_var = _tensor(stats[name]["mean"]), _tensor(stats[name]["var"])
    return nn.Sequential(_conv(conv, stride, padding=len(conv["kernel"]) // 2), norm)


def _numbered(params: Any, prefix: str) -> list[Any]:
    return [params[f"{prefix}_{i}"] for i in range(len(params)) if f"{prefix}_{i}" in params]


class SquaredError(nn.MSELoss):
    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # The built-in one raises "ZeroTensors are immutable" under jvp(grad).
        return (outputs - targets).square().mean()


class ResidualBlock(nn.Module):
    def __init__(self, params: Any, stats: Any) -> None:
        super().__init__()
        downsamples = "Conv_2" in params
        self.first = _conv_and_norm(params, stats, 0, stride=2 if downsamples else 1)
        self.second = _conv_and_norm(params, stats, 1)
        self.shortcut = _conv_and_norm(params, stats, 2, stride=2) if downsamples else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.shortcut(x) + self.second(self.first(x).relu())).relu()


class TransformerBlock(nn.Module):
    def __init__(self, params: Any) -> None:
        super().__init__()
        self.qkv = nn.Sequential(_layer_norm(params["ln_1"]), _linear(params["attn"]["c_attn"]))
        self.projection = _linear(params["attn"]["c_proj"])
        self.feed_forward = nn.Sequential(
            _layer_norm(params["ln_2"]),
            _linear(params["mlp"]["c_fc"]),
            nn.GELU(approximate="tanh"),
            _linear(params["mlp"]["c_proj"]),
        )

    def forward(self, x: Tensor) -> Tensor:
        # Written out, because PyTorch's fused attention kernels have no second derivative.
        query, key, value = self.qkv(x).unflatten(2, (3, GPT_HEADS, -1)).permute(2, 0, 3, 1, 4)
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
        mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ value
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    def __init__(self, params: Any) -> None:
        super().__init__()
        self.tokens = nn.Parameter(_tensor(params["wte"]["embedding"]))
        self.positions = nn.Parameter(_tensor(params["wpe"]["embedding"]))
        blocks = map(TransformerBlock, _numbered(params, "h"))
        self.body = nn.Sequential(*blocks, _layer_norm(params["ln_f"]))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.body(nn.functional.embedding(tokens, self.tokens) + self.positions)
        return nn.functional.linear(x.flatten(0, 1), self.tokens)


def _lenet(params: Any, images: Any, targets: Any) -> Workload:
    first, *rest = _numbered(params, "Dense")
    layers = [_conv(params["Conv_0"]), nn.MaxPool2d(2), nn.Flatten(), _linear(first, 3)]
    for dense in rest:
        layers += [nn.ReLU(), _linear(dense)]
    return Workload(nn.Sequential(*layers), SquaredError(), _images(images), _tensor(targets))


def _vgg(params: Any, images: Any, labels: Any) -> Workload:
    convs = _numbered(params, "Conv")
    layers = []
    for conv in convs:
        layers += [_conv(conv, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), _linear(params["Dense_0"], len(convs[-1]["bias"]))]
    return Workload(nn.Sequential(*layers), nn.CrossEntropyLoss(), _images(images), _tensor(labels))


def _resnet(params: Any, stats: Any, images: Any, labels: Any) -> Workload:
    model = nn.Sequential(
        _conv_and_norm(params, stats, 0),
        nn.ReLU(),
        *map(ResidualBlock, _numbered(params, "Block"), _numbered(stats, "Block")),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        _linear(params["Dense_0"]),
    )
    return Workload(model, nn.CrossEntropyLoss(), _images(images), _tensor(labels))


def _bigconv(params: Any, images: Any, targets: Any) -> Workload:
    layers = []
    for index, conv in enumerate(_numbered(params, "Conv")):
        layers += [_conv(conv), nn.ReLU() if index else nn.Sigmoid()]
    return Workload(nn.Sequential(*layers), SquaredError(), _images(images), _images(targets))


def _gpt(params: Any, tokens: Any) -> Workload:
    inputs, targets = _tensor(tokens)[:, :-1].contiguous(), _tensor(tokens)[:, 1:].flatten()
    return Workload(Transformer(params), nn.CrossEntropyLoss(), inputs, targets)


# What turns each workload's parameters and data into PyTorch's.
TRANSLATIONS: dict[str, Callable[..., Workload]] = {
    "lenet": _lenet,
    "vgg": _vgg,
    "resnet18": _resnet,
    "bigconv": _bigconv,
    "gpt": _gpt,
}


def double_backward(workload: Workload) -> Callable[[], Any]:
    """Differentiates a kept graph of the gradient, which is how PyHessian iterates."""
    params = list(workload.model.parameters())
    _, vector = workload.params_and_vector()
    gradient = torch.autograd.grad(workload.loss(), params, create_graph=True)
    return partial(torch.autograd.grad, gradient, params, vector, retain_graph=True)


def compiled(workload: Workload) -> Callable[[], Any]:
    params, vector = workload.params_and_vector()
    # It is traced to plain operators first, so that the whole product compiles as one graph.
    graph = make_fx(partial(workload.product))(params, vector)
    graph.graph.eliminate_dead_code()  # Forward mode leaves shape checks that Dynamo refuses.
    graph.recompile()
    return partial(torch.compile(graph, fullgraph=True, dynamic=False), params, vector)


def measure(run: Run, name: str) -> Readings:
    jax.config.update("jax_platforms", "cpu")  # JAX only supplies the weights and data.
    torch.backends.cudnn.benchmark = True
    workload = TRANSLATIONS[name](*problem(name, run.tiny)[1:])
    run.share_gpu()
    workload = workload.to(DEVICE)
    product = compiled(workload)
    finished(product())
    run.take_gpu()
    yield reading("compiled_ms", milliseconds(product))
    # For bigconv it becomes a convolution whose kernel is the whole image, which is far too slow.
    if name != "bigconv":
        yield reading("double_backward_ms", milliseconds(double_backward(workload)))
