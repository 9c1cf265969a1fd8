"""Checking what the user's functions return."""

import jax
import jax.numpy as jnp

from hvp._params.trees import TreeDef, is_array
from hvp._runtime.types import PyTree


def _describe(result: PyTree) -> str:
    if is_array(result):
        return f"an array of {result.dtype} with shape {result.shape}"
    return "None" if result is None else f"a {type(result).__name__}"


def _is_floating(result: PyTree) -> bool:
    return is_array(result) and bool(jnp.issubdtype(result.dtype, jnp.floating))


def drop_aux(result: PyTree, has_aux: bool, name: str) -> PyTree:
    if not has_aux:
        return result
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"With has_aux=True, {name} must return a pair (result, aux), but it returned "
            f"{_describe(result)}."
        )
    return result[0]


def scalar(result: PyTree, name: str) -> jax.Array:
    if isinstance(result, float) or (_is_floating(result) and result.shape == ()):
        return jnp.asarray(result)
    fix = ""
    if isinstance(result, tuple | list):
        fix = " If it returns (loss, aux), pass has_aux=True."
    elif _is_floating(result):
        fix = " Reduce it with .mean() or .sum()."
    raise TypeError(
        f"{name} must return a real floating-point scalar, but it returned "
        f"{_describe(result)}.{fix}"
    )


def one_loss_an_example(result: PyTree, name: str) -> jax.Array:
    if _is_floating(result) and result.ndim == 1:
        if not result.size:
            raise ValueError(
                f"{name} returns no loss, and a mean over no examples is undefined. Pass data with "
                "at least one example."
            )
        return result
    raise TypeError(
        f"{name} must return one floating-point loss an example, of shape (examples,), but it "
        f"returned {_describe(result)}. Reduce over every axis but the examples'."
    )


def floating_leaves(result: PyTree, name: str) -> tuple[list[jax.Array], TreeDef]:
    leaves, treedef = jax.tree.flatten(result)
    for leaf in leaves or [result]:
        if not _is_floating(leaf):
            raise TypeError(
                f"{name} must return floating-point arrays, or a tree of them, but it returned "
                f"{_describe(leaf)}. To return anything else beside them, pass has_aux=True."
            )
    return leaves, treedef
