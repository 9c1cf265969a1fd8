"""GPT-2 over many batches, after a short training on the words of Python's own library."""

import collections
import re
import sysconfig
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

import hvp
from benchmarks.parts import DATA_SET_BATCHES
from benchmarks.timing import Clock, Readings, Run, finished, reading, timed
from benchmarks.torch_jobs import DEVICE, double_backward, problem_on_gpu, random_vector

_BLOCK, _TRAINING_STEPS = 8, 200


def _words(vocabulary: int) -> torch.Tensor:
    """Each word's rank. The rarest share the last."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = re.findall(r"\w+|\s+|.", "".join(file.read_text("utf-8") for file in files))
    ranks = {word: i for i, (word, _) in enumerate(collections.Counter(words).most_common())}
    return torch.tensor([ranks[word] for word in words], device=DEVICE).clamp(max=vocabulary - 1)


def _trained_problem(run: Run, steps: int) -> tuple[Any, Any, list[torch.Tensor]]:
    """The loss, the module and the batches."""
    loss, model, like = problem_on_gpu(run, "gpt2")
    words, places = _words(model.config.vocab_size), torch.arange(like.shape[1], device=DEVICE)

    def batch() -> torch.Tensor:
        return words[torch.randint_like(like[:, :1], len(words) - len(places)) + places]

    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    for _ in range(steps):
        loss(model, batch()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return loss, model, [batch() for _ in range(2 if run.tiny else DATA_SET_BATCHES)]


def ours(run: Run) -> Readings:
    """The jobs' seconds leave out the building."""
    loss, model, batches = _trained_problem(run, _TRAINING_STEPS)
    clock = Clock()
    with clock.running():
        H = hvp.Hessian.from_batches(loss, model, batches, memory_limit="56GiB")
        finished(H.value)
    yield reading("built_s", clock.seconds, arithmetic=H.plan.arithmetic)
    found, seconds = timed(hvp.trace, H, progress=False)
    yield reading("trace_s", seconds, products=int(found.products), ok=bool(found.ok))
    top, seconds = timed(hvp.eigsh, H, 10, progress=False)
    yield reading("top_ten_s", seconds, products=int(top.products), ok=bool(top.ok))
    del top

    quadratics: list[float] = []
    for quantity, width in (("vector_ms", 1), ("block_ms", _BLOCK)):
        for key in jax.random.split(jax.random.key(width)):  # Only the second pass is warm.
            block = jax.random.rademacher(key, (H.shape[0], width), np.float32).squeeze()
            product, seconds = timed(H.__matmul__, block)
            quadratics += np.ravel((block * product).sum(0)).tolist()
            del product
        yield reading(quantity, 1e3 * seconds / len(batches) / width)
    # Hutchinson's estimator takes this many probes for 1%, if all batches share each of them.
    spread = np.std(quadratics, ddof=1) / abs(np.mean(quadratics))
    yield reading("plain_probes", int(np.ceil((spread / 0.01) ** 2)))


def rival(run: Run) -> Readings:
    """Its time does not depend on the weights, so they are not trained."""
    loss, model, batches = _trained_problem(run, 0)
    v = random_vector(model)
    for _ in range(2):  # Only the second pass is warm.
        _, seconds = timed(lambda: sum(double_backward(loss, model, x)(v) for x in batches))
    yield reading("vector_ms", 1e3 * seconds / len(batches))
