"""The llama workload on one sequence of 32,768 tokens."""

from functools import partial

import numpy as np

import hvp
from benchmarks.timing import (
    Readings,
    Run,
    finished,
    gaussian,
    milliseconds,
    peak_gib,
    reading,
    relative_error,
    timed,
)
from benchmarks.workloads import problem

LIMIT = "59GiB"  # what JAX takes of an 80 GB card


def measure(run: Run) -> Readings:
    """Each peak is read before the next stage adds to it."""
    run.take_gpu()
    given = finished(problem("llama", run.tiny, batch=1, length=8 if run.tiny else 32_768))
    H, seconds = timed(hvp.Hessian, *given, precision="fast", memory_limit=LIMIT)
    yield reading("built_s", seconds)
    v = gaussian(H.shape[0])
    yield reading("product_ms", milliseconds(partial(H.__matmul__, v)), plan=H.plan.memory)
    yield reading("built_gib", peak_gib())
    product = np.asarray(H @ v)
    top, seconds = timed(hvp.eigsh, H, 1, progress=False)
    yield reading("top_one_s", seconds, products=int(top.products), ok=bool(top.ok))
    yield reading("top_one_gib", peak_gib())
    del H, top
    exact = hvp.Hessian(*given, precision="highest", memory_limit=LIMIT)
    yield reading("error", relative_error(product, exact @ v))
