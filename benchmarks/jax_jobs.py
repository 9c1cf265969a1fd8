"""The whole jobs on JAX models, here and with stock JAX."""

import itertools
import os
from typing import Any

import jax

from benchmarks import whole_jobs, workloads
from benchmarks.parts import WITH_A_DENSITY
from benchmarks.products import size_of, stock_product
from benchmarks.timing import Readings, Run, finished, gaussian


def _problem(run: Run, name: str) -> tuple[Any, ...]:
    # Starting JAX opens the GPU too, and must take none of its memory before this item's turn.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with jax.default_device(jax.devices("cpu")[0]):
        loss, *arrays = workloads.problem(name, run.tiny)
        arrays = jax.device_get(arrays)
    run.take_gpu()
    return loss, *finished(jax.device_put(arrays))


def ours(run: Run, name: str) -> Readings:
    problem = _problem(run, name)
    v = finished(gaussian(size_of(problem[1])))
    return whole_jobs.ours(problem, v, name in WITH_A_DENSITY)


def rival(run: Run, name: str) -> Readings:
    loss, params, *args = _problem(run, name)
    keys, shape = map(jax.random.key, itertools.count()), (size_of(params),)
    return whole_jobs.rival(
        lambda: stock_product(loss, params, *args),
        lambda: jax.random.normal(next(keys), shape),
        name in WITH_A_DENSITY,
    )
