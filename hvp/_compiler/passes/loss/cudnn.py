"""cuDNN's fused attention, written out so that it has a second derivative."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.ir.editor import Editor
from hvp._compiler.ir.graph import Equation, Graph, bodies
from hvp._compiler.ir.interpreter import Value, arrays_of
from hvp._compiler.passes.context import Context

_FUSED = "dot_product_attention_fwd_wrapper"
_HEADS_FIRST = 1  # the layout (batch, heads, tokens, features)
_MASKED = -1e30


def write_out(graph: Graph, context: Context) -> Graph:
    return _Replacer(context).edit(graph) if has_cudnn_attention(graph) else graph


def has_cudnn_attention(graph: Graph) -> bool:
    return graph.contains(_FUSED)


class _Replacer(Editor):
    def __init__(self, context: Context) -> None:
        self._context = context

    def wants(self, equation: Equation) -> bool:
        is_custom = equation.primitive.name == "custom_vjp_call"
        inner = (x for body in bodies(equation) for x in body.equations) if is_custom else ()
        return any(x.primitive.name == _FUSED for x in (equation, *inner))

    def apply(self, equation: Equation, operands: list[Value]) -> list[jax.Array]:
        if not self.wants(equation):
            return super().apply(equation, operands)
        if equation.primitive.name != _FUSED:
            return arrays_of(self._run_body(equation.params["call_jaxpr"], operands))
        self._context.note("cuDNN attention replaced", object())
        return _written_out(equation.params, *arrays_of(operands))[: len(equation.outvars)]


def _written_out(
    params: dict[str, Any],
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array,
    query_lengths: jax.Array,
    key_lengths: jax.Array,
    *others: jax.Array,
) -> list[jax.Array]:
    kind, window = params["mask_type"].name, params["sliding_window_length"]
    unsupported = {
        "dropout": params["dropout_rate"],
        "ALiBi": kind == "ALIBI",
        "score_mod": params.get("score_mod") is not None,
        "packed or paged sequences": any(other.size for other in others),
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise TypeError(
                f"cuDNN attention has no second derivative, and with {feature} it has no "
                "replacement either. Write this attention with implementation='xla'."
            )
    if params["layout"] == _HEADS_FIRST:
        query, key, value = (jnp.swapaxes(x, 1, 2) for x in (query, key, value))
    batch, length, heads, _ = query.shape
    _, sources, groups, _ = key.shape
    grouped = query.reshape(batch, length, groups, heads // groups, -1)
    scores = jnp.einsum("btkgh,bskh->bkgts", grouped, key, preferred_element_type=np.float32)
    scores = scores.reshape(batch, heads, length, sources) * np.float32(params["scale"])
    if params["variadic_args"][0]:
        scores += bias.astype(np.float32)
    at, source = (lax.broadcasted_iota(np.int32, (1, 1, length, sources), i) for i in (2, 3))
    if "CAUSAL" in kind:
        scores = jnp.where(source <= at, scores, _MASKED)
    if window:  # only the left side, even where the caller asked for a right bound of 0
        scores = jnp.where(source > at - window, scores, _MASKED)
    if "PADDING" in kind:
        scores = jnp.where(source < key_lengths[:, None, None, None], scores, _MASKED)
    weights = jax.nn.softmax(scores).astype(value.dtype)
    weights = weights.reshape(batch, groups, heads // groups, length, sources)
    mixed = jnp.einsum("bkgts,bskh->btkgh", weights, value).reshape(batch, length, heads, -1)
    if "PADDING" in kind:
        is_real = lax.iota(np.int32, length)[None] < query_lengths[:, None]
        mixed = jnp.where(is_real[:, :, None, None], mixed, 0)
    if params["layout"] == _HEADS_FIRST:
        mixed = jnp.swapaxes(mixed, 1, 2)
    return [mixed, jax.nn.logsumexp(lax.stop_gradient(scores), axis=-1)]
