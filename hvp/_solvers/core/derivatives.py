"""Derivatives of solvers: by formula where there is one, and an error everywhere else.

Differentiating the iteration itself gives numbers that look fine and are wrong.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_traced

Rule = Callable[[tuple[PyTree, ...], tuple[PyTree, ...], Any], Any]


def with_derivative(solve: Callable[..., Any], rule: Rule, *arguments: PyTree) -> PyTree:
    """`solve(*arguments)`, whose tangent is `rule(arguments, their tangents, the outcome)`."""
    if not is_traced(arguments):
        return solve(*arguments)

    @jax.custom_jvp
    def differentiable(*given: PyTree) -> PyTree:
        return solve(*given)

    def jvp(primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> tuple[Any, Any]:
        outcome = differentiable(*primals)
        return outcome, rule(primals, tangents, outcome)

    differentiable.defjvp(jvp, symbolic_zeros=True)
    return differentiable(*arguments)


def refused(name: str) -> Rule:
    def refuse(*_: Any) -> Any:
        raise TypeError(_refusal(f"The result of {name}", "its operator"))

    return refuse


def as_constants(tree: PyTree) -> PyTree:
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def _refusal(what: str, remedy: str) -> str:
    return (
        f"{what} cannot be differentiated: only eigsh(...).values, logdet(...).value and the .x of "
        f"cg and minres can. To treat it as a constant, apply jax.lax.stop_gradient to {remedy}."
    )


def directional(function: Callable[[Any], Any], point: PyTree, tangent: PyTree) -> PyTree:
    """The derivative along `tangent`, or None if that is zero. Still leaves stay constants."""
    leaves, treedef = jax.tree.flatten(point)
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangent)) if _moves(t)}
    if not moving:
        return None

    def of_moving(new: dict[int, Any]) -> Any:
        return function(jax.tree.unflatten(treedef, [new.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


def _moves(tangent: PyTree) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def undefined(outcome: PyTree, anchor: jax.Array, what: str) -> Any:
    """Tangents that raise if a gradient flows through them, and are NaN in forward mode.

    `anchor` is any true tangent. It makes them part of the linear program.
    """

    def tangent(leaf: jax.Array) -> Any:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return np.zeros(leaf.shape, jax.dtypes.float0)
        return _undefined.bind(jnp.sum(anchor), what=what) * jnp.ones_like(leaf)

    return jax.tree.map(tangent, outcome)


def _not_a_number(anchor: jax.Array, *, what: str) -> jax.Array:
    return jnp.full_like(anchor, jnp.nan)


def _transpose(cotangent: Any, anchor: Any, *, what: str) -> list[Any]:
    raise TypeError(_refusal(what, "it"))


_undefined = Primitive("hvp_undefined_derivative")
_undefined.def_impl(_not_a_number)
_undefined.def_abstract_eval(lambda anchor, *, what: anchor)
mlir.register_lowering(_undefined, mlir.lower_fun(_not_a_number, multiple_results=False))
ad.deflinear2(_undefined, _transpose)
batching.defvectorized(_undefined)
