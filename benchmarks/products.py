"""The warm time and the error of one product, in each arithmetic and with stock JAX."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import hvp
from benchmarks.timing import Readings, Run, gaussian, milliseconds, reading, relative_error
from benchmarks.workloads import problem


def size_of(params: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def stock_product(loss: Any, params: Any, *args: Any) -> Callable[[jax.Array], jax.Array]:
    """`jit(jvp(grad))` on flat parameters, with the data as arguments."""

    @jax.jit
    def product(flat: jax.Array, args: Any, v: jax.Array) -> jax.Array:
        unravel = ravel_pytree(params)[1]
        return jax.jvp(jax.grad(lambda x: loss(unravel(x), *args)), (flat,), (v,))[1]

    return partial(product, jax.jit(lambda tree: ravel_pytree(tree)[0])(params), args)


def measure(run: Run, name: str) -> Readings:
    """It holds one operator at a time, so that several workloads fit on the card together."""
    run.share_gpu()
    loss, params, *args = problem(name, run.tiny)
    v, stock = gaussian(size_of(params)), stock_product(loss, params, *args)

    def operator(**options: Any) -> hvp.Hessian:
        gc.collect()
        return hvp.Hessian(loss, params, *args, **options)

    expected = np.asarray(operator(precision="highest") @ v)
    methods: dict[str, Callable[[], Callable[[jax.Array], Any]]] = {
        "mixed": lambda: operator(precision="mixed").__matmul__,
        "fast": lambda: operator(precision="fast").__matmul__,
        "single": lambda: lambda v: hvp.hvp(loss, params, v, *args),
        "stock": lambda: stock,
    }
    for method, build in methods.items():
        yield reading(f"{method}_error", relative_error(build()(v), expected))
    yield reading("default_arithmetic", operator().plan.arithmetic)
    run.take_gpu()
    for method, build in methods.items():
        yield reading(f"{method}_ms", milliseconds(partial(build(), v)))
