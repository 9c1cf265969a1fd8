"""The whole jobs on PyTorch modules, which have well-known shapes and random weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import whole_jobs
from benchmarks.parts import WITH_A_DENSITY
from benchmarks.timing import Readings, Run, finished

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Problem = tuple[Any, ...]
"""The loss, the module and the batch."""


def _sizes(layers: int, vocabulary: int, width: int, hidden: int, heads: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
    }


def _decoder(*sizes: int, groups: int) -> dict[str, Any]:
    return _sizes(*sizes) | {"num_key_value_heads": groups, "tie_word_embeddings": True}


TINY = _sizes(1, 50, 12, 8, 6) | {"bos_token_id": 1, "eos_token_id": 2}

# Each has its kind in transformers, the shape of its batch, and its sizes.
_TRANSFORMERS: dict[str, tuple[str, tuple[int, int], dict[str, Any]]] = {
    "gpt2": ("gpt2", (8, 512), {}),
    "bert": ("bert", (32, 128), {}),
    "smollm2": ("llama", (2, 1024), _decoder(30, 49_152, 576, 1536, 9, groups=3)),
    "qwen2": ("qwen2", (2, 1024), _decoder(24, 151_936, 896, 4864, 14, groups=2)),
}
# Each has its name in timm, and the sizes of its tiny version.
_IMAGE_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet50": ("resnet50", {"layers": (1, 1, 1, 1), "channels": (2, 2, 2, 2)}),
    "convnext": ("convnext_tiny", {"depths": (1, 1, 1, 1), "dims": (4, 4, 4, 4)}),
}


def _transformer(name: str, tiny: bool) -> Problem:
    import transformers

    kind, shape, sizes = _TRANSFORMERS[name]
    config = transformers.AutoConfig.for_model(kind, **sizes | (TINY if tiny else {}))
    ids = torch.randint(config.vocab_size, (2, 8) if tiny else shape)
    if kind != "bert":
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        return lambda model, ids: model(ids, labels=ids).loss, model, ids
    lengths = torch.randint(1, ids.shape[1] + 1, (len(ids), 1))
    mask, labels = (torch.arange(ids.shape[1]) < lengths).long(), ids[:, 0] % 2
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    return lambda model, x, mask, y: model(x, mask, labels=y).loss, model, ids, mask, labels


def _image_model(name: str, tiny: bool) -> Problem:
    import timm

    kind, tiny_sizes = _IMAGE_MODELS[name]
    model = timm.create_model(kind, **tiny_sizes if tiny else {}).eval()
    images = torch.randn((2, 3, 32, 32) if tiny else (32, 3, 224, 224))
    labels = torch.randint(1000, (len(images),))
    return lambda model, x, y: torch.nn.functional.cross_entropy(model(x), y), model, images, labels


def problem_on_gpu(run: Run, name: str) -> Problem:
    """It is built on the CPU, while another item may be timed."""
    torch.manual_seed(0)
    loss, *rest = (_image_model if name in _IMAGE_MODELS else _transformer)(name, run.tiny)
    run.take_gpu()
    return loss, *(x.to(DEVICE) for x in rest)


def random_vector(model: Any) -> torch.Tensor:
    return finished(torch.randn(sum(x.numel() for x in model.parameters()), device=DEVICE))


def double_backward(loss: Callable[..., Any], model: Any, *args: Any) -> whole_jobs.Multiply:
    """PyTorch's own product with a flat vector, which keeps the gradient's graph."""
    params = list(model.parameters())
    with sdpa_kernel(SDPBackend.MATH):  # The others have no double backward.
        slopes = torch.autograd.grad(loss(model, *args), params, create_graph=True)
    gradient = torch.cat([x.flatten() for x in slopes])

    def multiply(v: Any) -> Any:
        product = torch.autograd.grad(gradient, params, v, retain_graph=True)
        return torch.cat([x.flatten() for x in product])

    return multiply


def ours(run: Run, name: str) -> Readings:
    problem = problem_on_gpu(run, name)
    return whole_jobs.ours(problem, random_vector(problem[1]), name in WITH_A_DENSITY)


def rival(run: Run, name: str) -> Readings:
    problem = problem_on_gpu(run, name)
    return whole_jobs.rival(
        lambda: double_backward(*problem), lambda: random_vector(problem[1]), name in WITH_A_DENSITY
    )
