"""From a built BERT to its first product over dynamically padded batches, in this fresh process.

    python -m benchmarks.many_lengths
    python -m benchmarks.many_lengths --loader --layers 2 --batches 30 --batch 2 --width 64

The model has the shape of BERT-base, and random weights. The batches have 30 lengths up to 128.
PyTorch goes second, and runs its double backward on each batch as it is.
"""

import argparse
import json
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

import hvp
from benchmarks.whole_jobs import DEVICE, double_backward, finished

LENGTHS = range(128, 38, -3)


def loss(model: Any, batch: Any) -> Any:
    return model(**batch).loss


def problem_of(options: argparse.Namespace) -> tuple[Any, list[Any]]:
    """The module and the batches."""
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(
        num_hidden_layers=options.layers,
        hidden_size=options.width,
        intermediate_size=4 * options.width,
        num_attention_heads=max(options.width // 64, 1),
    )
    model, batches = transformers.BertForSequenceClassification(config), []
    for number in torch.randperm(options.batches).tolist():
        longest = LENGTHS[number % len(LENGTHS)]
        lengths = torch.randint(4, longest, (options.batch, 1))
        lengths[0] = longest
        mask = (torch.arange(longest) < lengths).long()
        fields = {
            "input_ids": torch.randint(1, config.vocab_size, mask.shape) * mask,
            "token_type_ids": torch.zeros_like(mask),
            "attention_mask": mask,
            "labels": torch.randint(2, (options.batch,)),
        }
        batches.append(transformers.BatchEncoding(fields).to(DEVICE))
    return model.eval().to(DEVICE), batches


def measure(model: Any, batches: list[Any], is_loader: bool) -> Iterator[dict[str, Any]]:
    """Seconds are counted from the built module, but for the second product's."""
    v = finished(torch.randn(sum(x.numel() for x in model.parameters()), device=DEVICE))
    given: Any = batches
    if is_loader:
        given = DataLoader(given, batch_size=None, collate_fn=lambda batch: batch)
    start = time.perf_counter()
    H = hvp.Hessian.from_batches(loss, model, given)
    yield {"stage": "built", "seconds": time.perf_counter() - start, "plan": H.plan.notes}
    found = finished(H @ v)
    yield {"stage": "first product", "seconds": time.perf_counter() - start}
    start = time.perf_counter()
    finished(H @ v)
    yield {"stage": "second product", "seconds": time.perf_counter() - start}
    del H
    start = time.perf_counter()
    own = finished(sum(double_backward(loss, model, x)(v) for x in batches) / len(batches))
    seconds, difference = time.perf_counter() - start, float((found - own).norm() / own.norm())
    yield {"stage": "PyTorch's product", "seconds": seconds, "difference": difference}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"--layers": 12, "--width": 768, "--batches": 100, "--batch": 32}.items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--loader", action="store_true", help="stream the batches")
    options = parser.parse_args(arguments)
    for row in measure(*problem_of(options), options.loader):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    torch.set_float32_matmul_precision("high")
    main()
