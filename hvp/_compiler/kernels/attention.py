"""Attention from primitives whose derivatives never hold the matrix of scores either.

Each row's winner is added to the sums of the others in plain JAX. So where a row saturates, its
derivatives are products of small numbers, and not differences of large ones.

These are primitives because some JAX releases drop a `custom_jvp`'s rule inside `scan`, and because
a `precision` parameter lets the compiler treat them as it does matmuls.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec

from hvp._compiler.ir.graph import ArrayType, Equation, Operand, bytes_of
from hvp._compiler.ir.primitives import ATTENTION
from hvp._compiler.kernels.blockwise import Blockwise, masked_scores
from hvp._compiler.kernels.operands import Arrays, Form, Weights
from hvp._compiler.kernels.spans import STRIP, padded_length, survey_mask

# How many operands of each part have a derivative, and how many are their tangents.
COUNTS = {
    "survey": (2, 0),
    "sums": (3, 0),
    "sums_tangent": (3, 3),
    "pullback": (5, 0),
    "pullback_tangent": (5, 5),
}
_BLOCKS_HELD = 6  # the blocks of scores that the plain form holds at once

_attention = Primitive(ATTENTION)
_attention.multiple_results = True


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    leaves: Arrays,
    form: Form,
    precision: lax.PrecisionLike,
    if_empty: float,
) -> jax.Array:
    """softmax(masked q·kᵀ)·v. A row whose scores are all −∞ gives `if_empty`."""
    bind = functools.partial(_attention.bind, form=form, precision=precision)
    winner, shift, top, *spans = bind(*lax.stop_gradient([q, k, *leaves]), part="survey")
    total, count = bind(q, k, v, winner, shift, top, *spans, *leaves, part="sums")

    def at_winner(array: jax.Array, axis: int) -> jax.Array:
        if array.shape[axis] == 1:
            return array
        return jnp.take_along_axis(array, winner, axis, mode="promise_in_bounds")

    score = (q * at_winner(k, -2)).sum(-1, keepdims=True)
    score, _ = masked_scores(score, form.mask, [at_winner(leaf, -1) for leaf in leaves], top)
    is_empty = score == -np.inf
    ratio = jnp.exp(jnp.where(is_empty, 0, shift - score))
    share = jnp.where(is_empty, if_empty, 1).astype(q.dtype) / (1 + ratio * count)
    return share * at_winner(v, -2) + (share * ratio) * total


def scratch_bytes(equation: Equation, query_bytes: int) -> int:
    """What a part holds while it runs. The plain form may stand in for the kernels at any time."""
    (length, size), keys = equation.invars[0].aval.shape[-2:], equation.invars[1].aval.shape[-2]
    block = query_bytes * equation.params["form"].rows * keys // (length * size)
    count = sum(COUNTS[equation.params["part"]])
    # The kernels copy their operands to float16, and transpose a mask that is a matrix.
    copies = count * query_bytes // 2 + sum(map(bytes_of, equation.invars[count:]))
    return _BLOCKS_HELD * block + copies


def _split(arrays: Sequence[Any], part: str) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
    """The primals, their tangents, and the operands without a derivative."""
    primals, tangents = COUNTS[part]
    return arrays[:primals], arrays[primals : primals + tangents], arrays[primals + tangents :]


def compute(
    *arrays: jax.Array, part: str, form: Form, precision: Any, fused: bool = False
) -> Arrays:
    primals, tangents, rest = _split(arrays, part)
    engine: Any = Blockwise(form, precision)
    if fused:
        from hvp._compiler.kernels.fused import Fused  # Mosaic is slow to import

        engine = Fused(form)
    if part != "survey":
        method = getattr(engine, part.removesuffix("_tangent"))
        return method(primals, tangents, Weights.of(rest, form))
    q, k = primals
    top, spans = survey_mask(q, k, rest, form)
    winner, best, second = engine.winners(q, k, Weights(top, top, top, spans, rest))
    # Terms that are lost beside the winner must not set the shift: a mask may have made them.
    shift = jnp.maximum(second, best + 0.9 * np.log(jnp.finfo(q.dtype).tiny).item())
    return [winner, jnp.where(best == -np.inf, 0, shift), top, *spans]


def _lowered_for_a_gpu(context: Any, *operands: Any, **params: Any) -> Any:
    fused = params["form"].is_fused and params["precision"] != (lax.Precision.HIGHEST,) * 2
    function = functools.partial(compute, fused=fused, **params)
    # Inside a shard_map there is no count, and the operands are one device's already.
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    if fused and devices > 1:
        function = functools.partial(on_each_device, function, context.avals_out, devices)
    return mlir.lower_fun(function)(context, *operands)


def _types(*kinds: ArrayType, part: str, form: Form, precision: Any) -> list[ArrayType]:
    q, k = kinds[:2]

    def like_q(rows: int, width: int, dtype: Any = q.dtype) -> ArrayType:
        return q.update(shape=(*q.shape[:-2], rows, width), dtype=dtype, weak_type=False)

    column = like_q(q.shape[-2], 1)
    if part == "survey":
        spans = [like_q(padded_length(x.shape[-2]) // STRIP, 4, np.int32) for x in (q, k)]
        return [like_q(q.shape[-2], 1, np.int32), column, column, *spans * form.is_fused]
    if part.startswith("sums"):
        return [like_q(q.shape[-2], kinds[2].shape[-1]), column]
    return [kind.update(weak_type=False) for kind in kinds[:3]]


def _tangents(
    arrays: Arrays, dots: Sequence[Operand], *, part: str, **params: Any
) -> tuple[Arrays, Sequence[Operand]]:
    results = _attention.bind(*arrays, part=part, **params)
    if part == "survey":
        return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    count = sum(COUNTS[part])
    moving, rest = arrays[:count], arrays[count:]
    dots = list(map(ad.instantiate_zeros, dots[:count]))
    if part + "_tangent" in COUNTS:
        return results, _attention.bind(*moving, *dots, *rest, part=part + "_tangent", **params)
    # Third derivatives are JAX's own, of the plain form.
    plain = functools.partial(compute, part=part, **params)
    return results, jax.jvp(lambda *x: list(plain(*x, *rest)), list(moving), dots)[1]


def _transposed(
    cotangents: Sequence[Operand], *arrays: Operand, part: str, **params: Any
) -> list[Operand]:
    """The pullback is the gradient of g·U + d·n, and that function's Hessian is symmetric."""
    primals, tangents, rest = _split(arrays, part)
    cotangents = list(map(ad.instantiate_zeros, cotangents))

    def bind(name: str, *operands: jax.Array) -> list[jax.Array]:
        return list(_attention.bind(*operands, *rest, part=name, **params))

    if part == "sums_tangent":
        found = [None] * 3 + bind("pullback", *primals, *cotangents)
    else:
        found = [None] * 3 if part == "pullback" else [None] * 5
        if tangents:
            still = map(jnp.zeros_like, primals[3:])
            found += bind("pullback_tangent", *primals, *cotangents, *still)
        found += bind("sums_tangent", *primals[:3], *cotangents)
    pairs = zip([*found, *[None] * len(rest)], arrays, strict=True)
    return [x if ad.is_undefined_primal(array) else None for x, array in pairs]


def _batched(
    arrays: Arrays, axes: Sequence[int | None], *, part: str, **params: Any
) -> tuple[Arrays, list[int]]:
    (size,) = {x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None}
    moved = [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]
    # A key that the new axis shared would have its cotangents summed over it.
    count = sum(COUNTS[part])
    moved[:count] = (jnp.broadcast_to(x, (size, *x.shape[1:])) for x in moved[:count])
    results = _attention.bind(*moved, part=part, **params)
    return results, [0] * len(results)


_attention.def_impl(compute)
_attention.def_abstract_eval(_types)
ad.primitive_jvps[_attention] = _tangents
ad.primitive_transposes[_attention] = _transposed
batching.primitive_batchers[_attention] = _batched
mlir.register_lowering(_attention, mlir.lower_fun(compute))
mlir.register_lowering(_attention, _lowered_for_a_gpu, platform="cuda")


def on_each_device(
    function: Callable[..., Arrays], results: Sequence[ArrayType], devices: int, *arrays: jax.Array
) -> Arrays:
    """The queries come first. XLA moves operands that are split otherwise than we guess."""
    lead, mesh = arrays[0].shape[:-2], jax.typeof(arrays[0]).sharding.mesh
    if mesh.size != devices:
        mesh = AbstractMesh((devices,), ("devices",))
    split = _mesh_axes(lead, mesh)

    def spec(x: ArrayType) -> PartitionSpec:
        return PartitionSpec(*(names if x.shape[i] > 1 else None for i, names in enumerate(split)))

    def summed(share: jax.Array, x: ArrayType) -> jax.Array:
        """A key's cotangent, over the devices whose heads share the key."""
        shared = [name for i, names in enumerate(split) if x.shape[i] == 1 for name in names]
        return lax.psum(share, tuple(shared)) if shared else share

    return jax.shard_map(
        lambda *shares: list(map(summed, function(*shares), results)),
        mesh=mesh,
        in_specs=tuple(map(spec, arrays)),
        out_specs=list(map(spec, results)),
        check_vma=False,
    )(*arrays)


def _mesh_axes(lead: Sequence[int], mesh: AbstractMesh) -> list[tuple[str, ...]]:
    """Each axis of the mesh takes the first leading axis that it divides, a free one if it can."""
    split: list[tuple[str, ...]] = [()] * len(lead)
    left = list(lead)
    for name, ways in mesh.shape.items():
        fitting = [axis for axis, extent in enumerate(left) if ways > 1 and extent % ways == 0]
        if fitting:
            axis = min(fitting, key=lambda axis: len(split[axis]))
            split[axis], left[axis] = (*split[axis], name), left[axis] // ways
    return split
