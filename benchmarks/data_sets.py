"""A model over many batches: the time of a pass, and whole jobs beside PyTorch.

    python -m benchmarks.data_sets gpt2 auto --batches 256 --jobs passes trace top-ten
    python -m benchmarks.data_sets gpt2 pytorch --batches 16 --jobs passes
    python -m benchmarks.data_sets gpt2 auto --loader --layers 2 --batch 1 --length 16

The model is first trained briefly on the words of Python's own library. A job's seconds leave out
the building, which has a row of its own. "spread" is the relative error of one probe for all
batches, so plain Hutchinson takes (spread / 1%)² passes for a trace to 1%.
"""

import argparse
import collections
import json
import re
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

import hvp
from benchmarks.timing import peak_gib
from benchmarks.whole_jobs import DEVICE, double_backward, finished, parser_with, problem_of

_BLOCK = 8

Row = dict[str, Any]


def _timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return finished(job()), time.perf_counter() - start


def _words(vocabulary: int) -> torch.Tensor:
    """Each word's rank. The rarest share the last."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = re.findall(r"\w+|\s+|.", "".join(file.read_text("utf-8") for file in files))
    ranks = {word: i for i, (word, _) in enumerate(collections.Counter(words).most_common())}
    return torch.tensor([ranks[word] for word in words], device=DEVICE).clamp(max=vocabulary - 1)


def trained_problem(options: argparse.Namespace) -> tuple[Any, Any, list[Any]]:
    """The loss, the module and the batches."""
    loss, model, like = problem_of(options)
    words, places = _words(model.config.vocab_size), torch.arange(like.shape[1], device=DEVICE)

    def batch() -> tuple[torch.Tensor]:
        return (words[torch.randint_like(like[:, :1], len(words) - len(places)) + places],)

    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    for _ in range(options.steps):
        loss(model, *batch()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return loss, model, [batch() for _ in range(options.batches)]


def in_pytorch(loss: Callable[..., Any], model: Any, batches: list[Any]) -> Iterator[Row]:
    v = torch.randn(sum(x.numel() for x in model.parameters()), device=DEVICE)
    for stage in ("first pass", "one vector"):
        _, seconds = _timed(lambda: sum(double_backward(loss, model, *x)(v) for x in batches))
        yield {"stage": stage, "seconds": seconds, "ms a batch": 1e3 * seconds / len(batches)}


def ours(
    options: argparse.Namespace, loss: Callable[..., Any], model: Any, batches: list[Any]
) -> Iterator[Row]:
    given = torch.utils.data.DataLoader(batches, None) if options.loader else batches  # type: ignore[arg-type]
    start = time.perf_counter()
    H = hvp.Hessian.from_batches(
        lambda model, batch: loss(model, *batch),
        model,
        given,
        precision=options.method,
        memory_limit=options.memory_limit,
    )
    finished(H.value)
    built = {"seconds": time.perf_counter() - start, "loss": float(H.value), "plan": repr(H.plan)}
    yield {"stage": "built"} | built
    budget: dict[str, Any] = {"max_products": options.products, "progress": False}
    if "trace" in options.jobs:
        found, seconds = _timed(lambda: hvp.trace(H, **budget))
        errors = {"stderr": float(found.stderr), "data_stderr": float(found.data_stderr or 0)}
        outcome = {"value": float(found.value), "products": int(found.products)} | errors
        yield {"stage": "trace", "seconds": seconds} | outcome
    if "top-ten" in options.jobs:
        top, seconds = _timed(lambda: hvp.eigsh(H, 10, **budget))
        outcome = {"values": top.values.tolist(), "products": int(top.products), "ok": bool(top.ok)}
        del top
        yield {"stage": "top ten", "seconds": seconds} | outcome
    for width in (1, _BLOCK) * ("passes" in options.jobs):
        block = jax.random.rademacher(jax.random.key(0), (H.shape[0], width), np.float32).squeeze()
        for _ in range(options.repeats):
            product, seconds = _timed(lambda block=block: H @ block)  # type: ignore[misc]
            quadratics = np.asarray((block * product).sum(0))
            del product
        spread = float(np.std(quadratics, ddof=1) / abs(quadratics.mean())) if width > 1 else None
        each = 1e3 * seconds / len(batches) / width
        yield {"stage": f"{width} vectors", "ms a batch and vector": each, "spread": spread}


def read_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = parser_with(__doc__)
    parser.add_argument("--batches", type=int, default=16)
    parser.add_argument("--steps", type=int, default=200, help="of training")
    parser.add_argument("--products", type=int, help="the most for a job")
    parser.add_argument("--loader", action="store_true", help="instead of a list")
    parser.add_argument("--memory-limit", default="56GiB")
    parser.add_argument("--repeats", type=int, default=2, help="of a pass, whose last is timed")
    jobs = ["passes", "trace", "top-ten"]
    parser.add_argument("--jobs", nargs="*", choices=jobs, default=jobs)
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = read_options(arguments)
    problem, is_ours = trained_problem(options), options.method != "pytorch"
    rows = ours(options, *problem) if is_ours else in_pytorch(*problem)
    for row in rows:
        print(json.dumps(row | {"gib": peak_gib() if is_ours else None}), flush=True)


if __name__ == "__main__":
    torch.set_float32_matmul_precision("high")
    main()
