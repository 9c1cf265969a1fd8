"""From a built BERT-base to its first two products over batches of 30 lengths."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

import hvp
from benchmarks.timing import Clock, Readings, Run, finished, reading, timed
from benchmarks.torch_jobs import DEVICE, TINY, double_backward, random_vector

LENGTHS = range(128, 38, -3)


def loss(model: Any, batch: Any) -> Any:
    return model(**batch).loss


def problem(run: Run) -> tuple[Any, list[Any]]:
    """The module and the batches."""
    torch.manual_seed(0)
    config = transformers.BertConfig(**TINY if run.tiny else {})
    model, batches = transformers.BertForSequenceClassification(config), []
    count, size = (6, 2) if run.tiny else (100, 32)
    for number in torch.randperm(count).tolist():
        longest = LENGTHS[number % len(LENGTHS)]
        lengths = torch.randint(4, longest, (size, 1))
        lengths[0] = longest
        mask = (torch.arange(longest) < lengths).long()
        fields = {
            "input_ids": torch.randint(1, config.vocab_size, mask.shape) * mask,
            "token_type_ids": torch.zeros_like(mask),
            "attention_mask": mask,
            "labels": torch.randint(2, (size,)),
        }
        batches.append(transformers.BatchEncoding(fields))
    run.take_gpu()
    return model.eval().to(DEVICE), [batch.to(DEVICE) for batch in batches]


def in_pytorch(model: Any, batches: list[Any]) -> Callable[[Any], Any]:
    return lambda v: sum(double_backward(loss, model, x)(v) for x in batches) / len(batches)


def ours(run: Run) -> Readings:
    model, batches = problem(run)
    clock, v = Clock(), random_vector(model)
    with clock.running():
        H = hvp.Hessian.from_batches(loss, model, batches)
        finished(H @ v)
    yield reading("first_product_s", clock.seconds, arithmetic=H.plan.arithmetic, plan=H.plan.notes)
    yield reading("later_product_s", timed(H.__matmul__, v)[1])


def rival(run: Run) -> Readings:
    model, batches = problem(run)
    v = random_vector(model)
    for quantity in ("first_product_s", "later_product_s"):
        yield reading(quantity, timed(in_pytorch(model, batches), v)[1])
