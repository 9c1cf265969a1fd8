"""The states h[0] = drives[0] and h[t + 1] = decays[t]·h[t] + drives[t + 1], as one primitive."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# XLA writes up to this many joined rows from one thread, which then computes each of them once.
_CHUNK = 4

Step = tuple[jax.Array, jax.Array]
"""The map from a state h to decay·h + drive."""


def compose(first: Step, second: Step) -> Step:
    return first[0] * second[0], second[0] * first[1] + second[1]


def recur(decays: jax.Array, drives: jax.Array, axis: int, reverse: bool = False) -> jax.Array:
    """In `reverse`, h[t] = decays[t]·h[t + 1] + drives[t]. That is the transpose."""
    return _recurrence.bind(decays, drives, axis=axis, reverse=reverse)


def _padded(array: jax.Array, axis: int, count: int, at_end: bool) -> jax.Array:
    """With zeros at one end. A negative count cuts."""
    edges = [(0, 0, 0)] * array.ndim
    edges[axis] = (0, count, 0) if at_end else (count, 0, 0)
    return lax.pad(array, np.zeros((), array.dtype), edges)


def _states(decays: jax.Array, drives: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    # XLA would otherwise compute the drives in both passes, and the result for each reader.
    steps = _padded(decays, axis, 1, reverse), lax.optimization_barrier(drives)
    return _in_chunks(steps, axis, reverse)


def _in_chunks(steps: Step, axis: int, reverse: bool) -> jax.Array:
    """One pass composes the steps of each chunk, and another runs them from the chunk's start."""
    shape, order = steps[1].shape, slice(None, None, -1 if reverse else 1)
    if shape[axis] == 1:
        return steps[1]
    size, before, after = min(_CHUNK, shape[axis]), shape[:axis], shape[axis + 1 :]
    spare = -shape[axis] % size

    def rows(array: jax.Array) -> list[jax.Array]:
        chunks = _padded(array, axis, spare, not reverse).reshape(*before, -1, size, *after)
        return [lax.index_in_dim(chunks, i, axis + 1, keepdims=False) for i in range(size)][order]

    by_row = list(zip(*map(rows, steps), strict=True))
    ends = _in_chunks(lax.optimization_barrier(functools.reduce(compose, by_row)), axis, reverse)
    starts = _padded(_padded(ends, axis, -1, not reverse), axis, 1, reverse)
    _, *states = itertools.accumulate(by_row, lambda h, x: x[0] * h + x[1], initial=starts)
    whole = lax.optimization_barrier(jnp.stack(states[order], axis + 1))
    return _padded(whole.reshape(*before, -1, *after), axis, -spare, not reverse)


def _derivative(primals: Any, tangents: Any, *, axis: int, reverse: bool) -> tuple[Any, Any]:
    (decays, drives), (of_decays, of_drives) = primals, tangents
    states = recur(decays, drives, axis, reverse)
    terms = [] if isinstance(of_drives, ad.Zero) else [of_drives]
    if not isinstance(of_decays, ad.Zero):
        terms.append(_padded(of_decays * _padded(states, axis, -1, not reverse), axis, 1, reverse))
    return states, recur(decays, sum(terms[1:], terms[0]), axis, reverse)


def _transposed(cotangent: Any, decays: Any, drives: Any, *, axis: int, reverse: bool) -> list[Any]:
    return [None, recur(decays, ad.instantiate_zeros(cotangent), axis, not reverse)]


def _batched(arrays: Any, places: Any, *, axis: int, reverse: bool) -> tuple[jax.Array, int]:
    pairs = list(zip(arrays, places, strict=True))
    size = next(x.shape[place] for x, place in pairs if place is not None)
    decays, drives = (
        lax.broadcast(x, [size]) if i is None else jnp.moveaxis(x, i, 0) for x, i in pairs
    )
    return recur(decays, drives, axis + 1, reverse), 0


_recurrence = Primitive("hvp_recurrence")
_recurrence.def_impl(_states)
_recurrence.def_abstract_eval(lambda decays, drives, **_: drives)
mlir.register_lowering(_recurrence, mlir.lower_fun(_states, multiple_results=False))
ad.primitive_jvps[_recurrence] = _derivative
ad.primitive_transposes[_recurrence] = _transposed
batching.primitive_batchers[_recurrence] = _batched
