"""The time to build Kronecker factors of one PyTorch module, here and with curvlinops.

python -m benchmarks.kronecker    # needs timm and curvlinops-for-pytorch
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import curvlinops
import jax
import torch

import hvp
from benchmarks.torch_modules import DEVICE, resnet18

Batch = tuple[torch.Tensor, torch.Tensor]

FEW = 8  # batches, with which diagonalizing takes about half of the time


def _forward(model: Any, batch: Batch) -> Any:
    return model(batch[0])


def _criterion(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits, batch[1])


def _ours(model: Any, batches: list[Batch], corrected: bool) -> Any:
    return hvp.KFAC.from_batches(
        _forward, _criterion, model, batches, corrected=corrected, samples=1
    )


def _theirs(model: Any, batches: list[Batch], corrected: bool) -> Any:
    kind = curvlinops.EKFACLinearOperator if corrected else curvlinops.KFACLinearOperator
    counted = [x for x in model.parameters() if x.requires_grad]
    loss = torch.nn.CrossEntropyLoss()
    K = kind(model, loss, counted, batches, fisher_type="mc", check_deterministic=False)
    return curvlinops.KFACInverseLinearOperator(K, damping=1e-3, use_exact_damping=True)


def _seconds(build: Callable[[], Any], v: torch.Tensor) -> float:
    """Until the first product, since curvlinops builds its factors only then."""
    start = time.perf_counter()
    jax.block_until_ready(product := build() @ v)
    product.cpu()
    return time.perf_counter() - start


def measure(model: Any, batches: list[Batch]) -> Iterator[dict[str, Any]]:
    """Both libraries sample the curvature once, and diagonalize their factors."""
    for layer in model.modules():  # curvlinops takes only these two kinds
        for weight in layer.parameters(recurse=False):
            weight.requires_grad_(isinstance(layer, torch.nn.Linear | torch.nn.Conv2d))
    v = torch.cat([torch.ones_like(x).flatten() for x in model.parameters() if x.requires_grad])
    for corrected in (False, True):
        for library, build in (("hvp", _ours), ("curvlinops", _theirs)):
            for is_first, count in ((True, FEW), (False, FEW), (False, len(batches))):
                seconds = _seconds(partial(build, model, batches[:count], corrected), v)
                row = {"library": library, "corrected": corrected, "batches": count}
                yield row | {"first": is_first, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=64)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    _, model, images, labels = resnet18(options.tiny)
    batches = [
        (torch.randn_like(images, device=DEVICE), labels.to(DEVICE)) for _ in range(options.batches)
    ]
    for row in measure(model.eval().to(DEVICE), batches):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
