"""Unchanged PyTorch modules, against PyTorch's double backward with the gradient's graph kept.

python -m benchmarks.torch_modules llama    # needs transformers
python -m benchmarks.torch_modules resnet18 # needs timm
"""

import argparse
import copy
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import hvp
from benchmarks.timing import first_call, milliseconds, relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def llama(tiny: bool) -> tuple[Any, ...]:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=50 if tiny else 49_152,
        hidden_size=36 if tiny else 576,
        intermediate_size=8 if tiny else 1536,
        num_hidden_layers=1 if tiny else 8,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    ids = torch.randint(config.vocab_size, (4, 8 if tiny else 1024))
    return (
        lambda model, ids: model(ids, labels=ids).loss,
        transformers.LlamaForCausalLM(config),
        ids,
    )


def resnet18(tiny: bool) -> tuple[Any, ...]:
    import timm

    images = torch.randn((2, 3, 32, 32) if tiny else (128, 3, 224, 224))
    model = timm.create_model("resnet18", zero_init_last=False)
    labels = torch.randint(1000, (len(images),))
    return lambda model, x, y: torch.nn.functional.cross_entropy(model(x), y), model, images, labels


def _finished(function: Callable[[], Any]) -> Any:
    result = function()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return result


def measure(loss: Callable[..., Any], model: Any, *args: Any) -> Iterator[dict[str, Any]]:
    """The first product is timed from the module, and so includes translating and compiling."""
    params = list(model.parameters())
    tree = [torch.randn_like(x) for x in params]
    v = torch.nn.utils.parameters_to_vector(tree)

    def by_pytorch() -> Callable[[], Any]:
        with sdpa_kernel(SDPBackend.MATH):  # the others have no double backward
            gradient = torch.autograd.grad(loss(model, *args), params, create_graph=True)
        return partial(
            _finished, partial(torch.autograd.grad, gradient, params, tree, retain_graph=True)
        )

    start = time.perf_counter()
    product = by_pytorch()
    found = torch.cat([x.flatten() for x in product()]).cpu().numpy()
    row: dict[str, Any] = {
        "method": "double backward",
        "first_seconds": time.perf_counter() - start,
    }
    yield row | {"ms": milliseconds(product)}
    del product
    for precision in ("mixed", "fast"):
        H, building = first_call(partial(hvp.Hessian, loss, model, *args, precision=precision))
        multiply = partial(H.__matmul__, H.flatten(v))
        result, multiplying = first_call(multiply)
        row = {
            "method": precision,
            "ms": milliseconds(multiply),
            "first_seconds": building + multiplying,
            "difference_from_pytorch": relative_error(np.asarray(result), found),
            "plan": [H.plan.memory, *H.plan.rewrites, *H.plan.notes],
        }
        del H, multiply
        yield row | {"again_seconds": seconds_to_build_again(loss, model, args, precision)}


def seconds_to_build_again(
    loss: Callable[..., Any], model: Any, args: tuple[Any, ...], precision: Any
) -> float:
    """The median over some steps of an optimizer, on a copy of the model."""
    model, times = copy.deepcopy(model), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    for _ in range(5):
        loss(model, *args).backward()
        _finished(optimizer.step)
        optimizer.zero_grad()
        times.append(first_call(lambda: hvp.Hessian(loss, model, *args, precision=precision))[1])
    return float(np.median(times))


def main() -> None:
    workloads = {"llama": llama, "resnet18": resnet18}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    loss, model, *args = workloads[options.workload](options.tiny)
    for row in measure(loss, model.eval().to(DEVICE), *(x.to(DEVICE) for x in args)):
        print(json.dumps({"workload": options.workload} | row), flush=True)


if __name__ == "__main__":
    main()
