"""Attention by itself, and llama on long sequences."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hvp
from benchmarks.timing import (
    compiled_product,
    first_call,
    milliseconds,
    peak_gib,
    program_gib,
    relative_error,
)
from benchmarks.workloads import problem
from hvp._compiler.backend import Program
from hvp._compiler.ir.graph import Graph, variables
from hvp._compiler.ir.primitives import ATTENTION

Rows = Iterator[dict[str, Any]]

LIMIT = "59GiB"  # what JAX takes of an 80 GB card
HEADS, FEATURES = 12, 64


def attention(length: int, tiny: bool) -> Rows:
    """The parameters are the queries, keys and values of one causal attention."""
    shape = (1, 8 if tiny else length, HEADS, FEATURES)
    drawn = np.random.default_rng(0).standard_normal((7, *shape), np.float32)
    *params, target = jax.device_put(list(drawn[:4]))
    v = jax.device_put(drawn[4:].ravel())

    def loss(params: list[jax.Array], target: jax.Array) -> jax.Array:
        q, k, values = params
        return jnp.sum((jax.nn.dot_product_attention(q, k, values, is_causal=True) - target) ** 2)

    H = hvp.Hessian(loss, params, target)
    exact = hvp.Hessian(loss, params, target, precision="highest", memory_limit="8GiB")
    row = {"ms": milliseconds(lambda: H @ v), "error": relative_error(H @ v, exact @ v)}
    yield {"method": "mixed", "plan": H.plan.memory, **row}
    if time := _kernels_alone(H._source, v):  # type: ignore[attr-defined]
        yield {"method": "kernels", "ms": time}


def _kernels_alone(inner: Any, v: jax.Array) -> float | None:
    """The fused part of a product, from float32 operands to float32 results."""
    graph = inner._linear_part.program.graph
    fused = tuple(x for x in graph.equations if x.primitive.name == ATTENTION)
    inputs = tuple(dict.fromkeys(var for x in fused for var in variables(x.invars)))
    operands = Program(graph.between(graph.inputs, inputs))(*inner._residuals, v)
    program = Program(Graph(inputs, fused, tuple(var for x in fused for var in x.outvars)))
    return milliseconds(partial(program, *operands)) if fused else None


def llama(length: int, tiny: bool) -> Rows:
    """The peak is read before the exact product and the solver add to it."""
    loss, params, tokens = problem("llama", tiny, batch=1, length=8 if tiny else length)
    H = hvp.Hessian(loss, params, tokens, precision="fast", memory_limit=LIMIT)
    v = jax.device_put(np.random.default_rng(0).standard_normal(H.shape[0], np.float32))
    row = {"ms": milliseconds(partial(H.__matmul__, v)), "gib": peak_gib(), "plan": H.plan.memory}
    row["product_gib"] = program_gib(compiled_product(H, v))
    product = np.asarray(H @ v)
    top, seconds = first_call(partial(hvp.eigsh, H, 1, progress=False))
    yield {
        "method": "top one",
        "ms": 1e3 * seconds,
        "products": int(top.products),
        "converged": bool(top.ok),
        "eigenvalues": top.values.tolist(),
        "gib": peak_gib(),
    }
    del H
    exact = hvp.Hessian(loss, params, tokens, precision="highest", memory_limit=LIMIT)
    yield {"method": "fast", "error": relative_error(product, exact @ v), **row}


PARTS = {
    **{f"attention-{length}": partial(attention, length) for length in (2048, 8192)},
    # The last is ten times the first.
    **{f"llama-{length}": partial(llama, length) for length in (3277, 8192, 32_768)},
}
