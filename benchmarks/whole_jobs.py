"""From a built PyTorch module to its first product and top five eigenvalues, in this fresh process.

    python -m benchmarks.whole_jobs smollm2 mixed   # or fast, pytorch
    python -m benchmarks.whole_jobs smollm2 mixed --layers 4 --batch 1 --length 64

The models have the shapes of well-known ones, and random weights. PyTorch keeps the gradient's
graph, takes 60 plain Lanczos steps, and does not check that they converged. "again" is the
time to build the operator after a step of an optimizer.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import hvp
from benchmarks.cold_start import largest_by_lanczos
from benchmarks.timing import milliseconds
from benchmarks.torch_modules import seconds_to_build_again

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _decoder(vocabulary: int, width: int, hidden: int, heads: int, groups: int) -> dict[str, Any]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "tie_word_embeddings": True,
    }


# Each has its kind in transformers, its layers, the shape of its batch, and its other sizes.
_TRANSFORMERS: dict[str, tuple[str, int, tuple[int, int], dict[str, Any]]] = {
    "gpt2": ("gpt2", 12, (8, 512), {}),
    "bert": ("bert", 12, (32, 128), {}),
    "smollm2": ("llama", 30, (2, 1024), _decoder(49_152, 576, 1536, 9, 3)),
    "qwen2": ("qwen2", 24, (2, 1024), _decoder(151_936, 896, 4864, 14, 2)),
    "narrow-llama": ("llama", 32, (4, 64), _decoder(512, 128, 384, 4, 2)),
}
_IMAGE_MODELS = ("resnet50", "convnext_tiny")

Problem = tuple[Any, ...]


def _transformer(options: argparse.Namespace) -> Problem:
    import transformers

    kind, layers, (batch, length), sizes = _TRANSFORMERS[options.model]
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=options.layers or layers, **sizes
    )
    ids = torch.randint(config.vocab_size, (options.batch or batch, options.length or length))
    if kind != "bert":
        model = transformers.AutoModelForCausalLM.from_config(config)
        return lambda model, ids: model(ids, labels=ids).loss, model, ids
    lengths = torch.randint(1, ids.shape[1] + 1, (len(ids), 1))
    mask, labels = (torch.arange(ids.shape[1]) < lengths).long(), ids[:, 0] % 2
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    return lambda model, x, mask, y: model(x, mask, labels=y).loss, model, ids, mask, labels


def _image_model(options: argparse.Namespace) -> Problem:
    import timm

    images = torch.randn(options.batch or 32, 3, *[options.length or 224] * 2)
    model, labels = timm.create_model(options.model), torch.randint(1000, (len(images),))
    return lambda model, x, y: torch.nn.functional.cross_entropy(model(x), y), model, images, labels


def finished(result: Any) -> Any:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return jax.block_until_ready(result)


def double_backward(loss: Callable[..., Any], model: Any, *args: Any) -> Callable[[Any], Any]:
    """PyTorch's own product with a flat vector, which keeps the gradient's graph."""
    params = list(model.parameters())
    with sdpa_kernel(SDPBackend.MATH):  # The others have no double backward.
        slopes = torch.autograd.grad(loss(model, *args), params, create_graph=True)
    gradient = torch.cat([x.flatten() for x in slopes])

    def multiply(v: Any) -> Any:
        product = torch.autograd.grad(gradient, params, v, retain_graph=True)
        return torch.cat([x.flatten() for x in product])

    return multiply


def measure(method: Any, loss: Callable[..., Any], model: Any, *args: Any) -> Iterator[Any]:
    """All seconds are counted from the built module."""
    v = finished(torch.randn(sum(x.numel() for x in model.parameters()), device=DEVICE))
    start = time.perf_counter()
    if method == "pytorch":
        multiply = double_backward(loss, model, *args)
    else:
        H = hvp.Hessian(loss, model, *args, precision=method)
        v, multiply = H.flatten(v), H.__matmul__

    finished(multiply(v))
    yield {"stage": "first product", "seconds": time.perf_counter() - start}
    if method == "pytorch":
        top: dict[str, Any] = {"largest": largest_by_lanczos(multiply, v)}
    else:
        found = hvp.eigsh(H, 5, progress=False)
        top = {"largest": float(found.values[0]), "products": int(found.products)}
        top["plan"] = [H.plan.memory, *H.plan.rewrites, *H.plan.notes]
    yield {"stage": "top five", "seconds": time.perf_counter() - start} | top
    yield {"stage": "product", "ms": milliseconds(lambda: finished(multiply(v)))}
    if method != "pytorch":
        del H, found
        multiply = v = None  # type: ignore[assignment]
        yield {"stage": "again", "seconds": seconds_to_build_again(loss, model, args, method)}


def parser_with(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", choices=[*_TRANSFORMERS, *_IMAGE_MODELS])
    parser.add_argument("method", choices=["auto", "mixed", "fast", "pytorch"])
    for size in ("--layers", "--batch", "--length"):
        parser.add_argument(size, type=int)
    return parser


def problem_of(options: argparse.Namespace) -> Problem:
    """The loss, the module and the batch."""
    torch.manual_seed(0)
    loss, model, *args = (_image_model if options.model in _IMAGE_MODELS else _transformer)(options)
    return loss, model.eval().to(DEVICE), *(x.to(DEVICE) for x in args)


def main(arguments: list[str] | None = None) -> None:
    options = parser_with(__doc__).parse_args(arguments)
    for row in measure(options.method, *problem_of(options)):
        print(json.dumps({"model": options.model, "method": options.method} | row), flush=True)


if __name__ == "__main__":
    torch.set_float32_matmul_precision("high")
    main()
