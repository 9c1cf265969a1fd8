"""Choosing between an attention as written, its blockwise form, and the fused kernels."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.ir.blocks import block_size
from hvp._compiler.ir.graph import Equation
from hvp._compiler.ir.interpreter import Known
from hvp._compiler.kernels.attention import COUNTS, attend
from hvp._compiler.kernels.blockwise import tile_shape
from hvp._compiler.kernels.check import Specimen
from hvp._compiler.kernels.operands import Form
from hvp._compiler.kernels.trust import kernel_obstacle
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.loss.attention_pattern import Attention, Obstacle, Placed, find_attention
from hvp._compiler.passes.loss.substitution import PatternRule, Search, Substitute, Values


def _find(search: Search, last: Equation) -> Substitute | None:
    found, context = find_attention(search, last), search.context
    if found is None:
        return None
    if isinstance(found, Obstacle):
        return Substitute(f"attention left as written, because {found}", lambda _: None)
    is_double = any(x.dtype == np.float64 for x in (found.q, found.k, found.v))
    dtype = np.dtype(np.float64 if is_double else np.float32)
    *lead, length, _ = found.q.strides.shape
    keys = found.k.strides.shape[-2]
    row_bytes = math.prod(lead) * keys * dtype.itemsize
    rows = block_size(length, context.softmax_block_bytes // row_bytes)

    precision = last.params["precision"]
    wants_kernels = _would_fuse(context, found, dtype, precision)
    obstacle = _kernel_obstacle(context, found) if wants_kernels else None
    form = Form(found.mask, rows, is_fused=wants_kernels and not obstacle)
    aside = f" (no fused kernel: {obstacle})" if obstacle else ""
    if not form.is_fused and not (context.saves_memory and rows < length):
        context.findings.holds_large_matrices |= rows < length
        return Substitute(f"attention with its scores held whole{aside}", lambda _: None)
    height, width = tile_shape(rows, length, keys)
    how = "fused kernels" if form.is_fused else f"blocks of {height} × {width} scores{aside}"

    def compute(values: Values) -> jax.Array:
        def run(arrays: list[jax.Array]) -> jax.Array:
            return _attend(
                found, dict(zip(found.sources, arrays, strict=True)), form, dtype, precision
            )

        placement = last.outvars[0].aval.sharding
        # XLA can follow these reshapes, and JAX's types cannot.
        if placement.mesh.explicit_axes:
            run = jax.sharding.auto_axes(run, out_sharding=placement)
        return run([values[atom] for atom in found.sources])

    return Substitute(f"attention in {how}", compute, covers=(found.weights,))


def _would_fuse(
    context: Context, found: Attention, dtype: np.dtype, written: lax.PrecisionLike
) -> bool:
    *lead, length, _ = found.q.strides.shape
    keys, chosen = found.k.strides.shape[-2], context.precision
    may_round = chosen != "highest" if chosen else _is_default(written, found.scores)
    is_large = math.prod(lead) * length * keys >= context.target.tuned.fewest_fused_scores
    is_large = is_large and min(length, keys) >= context.target.tuned.shortest_fused
    return context.target.has_tf32 and dtype == np.float32 and may_round and is_large


def _kernel_obstacle(context: Context, found: Attention) -> str | None:
    sizes = found.q.strides.shape[-1], found.v.strides.shape[-1]
    is_linearized_exactly = context.precision not in (None, "auto")
    parts = tuple(x for x in COUNTS if not (is_linearized_exactly and x in ("survey", "sums")))
    specimen = Specimen(found.mask, tuple(map(_kind_of, found.leaves)), sizes, parts)
    return kernel_obstacle(context.target, specimen)


def _is_default(precision: lax.PrecisionLike, scores: Equation) -> bool:
    return all(
        x in (None, (lax.Precision.DEFAULT,) * 2) for x in (precision, scores.params["precision"])
    )


def _kind_of(leaf: Placed) -> tuple[str, bool, bool]:
    dtype = "float32" if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf.dtype.name
    by_query, by_key = (not leaf.strides.is_constant_along([axis]) for axis in (-2, -1))
    return dtype, by_query, by_key


def _attend(
    found: Attention, values: Known, form: Form, dtype: np.dtype, precision: lax.PrecisionLike
) -> jax.Array:
    q, k, v = (x.read(values, dtype).astype(dtype) for x in (found.q, found.k, found.v))
    for factor, divides in found.factors:
        q = q / factor.read(values, dtype) if divides else q * factor.read(values, dtype)
    q = jnp.broadcast_to(q, found.q.strides.shape)
    shared = jnp.broadcast_shapes(k.shape[:-2], v.shape[:-2])
    keys = found.k.strides.shape[-2]
    k, v = (jnp.broadcast_to(x, (*shared, keys, x.shape[-1])) for x in (k, v))
    leaves = [leaf.read(values, dtype) for leaf in found.leaves]
    return found.restore(attend(q, k, v, leaves, form, precision, found.if_empty))


RULES = (PatternRule(("dot_general",), _find, takes_constants=True),)
