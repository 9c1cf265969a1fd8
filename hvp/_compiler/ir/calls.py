"""Equations that call another graph."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Primitive, gensym

from hvp._compiler.ir.graph import (
    Atom,
    Body,
    Equation,
    Graph,
    from_jaxpr,
    is_real,
    renamed,
)
from hvp._compiler.ir.primitives import BLOCK, CUSTOM_CALLS, PLAIN_CALLS


def called(equation: Equation) -> Body:
    return equation.params.get("jaxpr", equation.params.get("call_jaxpr"))


def callee_of(equation: Equation) -> Any:
    """JAX's record of a called function's name and file."""
    jaxpr: Any = called(equation)
    return getattr(jaxpr, "jaxpr", jaxpr).debug_info


def is_plain_call(equation: Equation) -> bool:
    """Whether an equation does nothing but call its body."""
    if equation.primitive.name not in PLAIN_CALLS:
        return False
    params = equation.params
    placements = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in placements)


def is_block(equation: Equation) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == BLOCK


def as_block(function: Callable[..., Any]) -> Callable[..., Any]:
    """All its calls with the same types share one body, and so one program."""

    def block(*operands: Any) -> Any:
        return function(*operands)

    block.__name__ = BLOCK
    return jax.jit(block)


def library_function(equation: Equation) -> str | None:
    """The name, such as "jax.logaddexp", of a function whose custom rule is JAX's or optax's."""
    if equation.primitive.name not in CUSTOM_CALLS:
        return None
    jaxpr, params, body = called(equation), equation.params, callee_of(equation)
    rule = params["bwd" if "bwd" in params else "jvp_jaxpr_fun"].debug_info
    files = [(x.func_filename or "").replace("\\", "/") for x in (body, rule)]
    # A user may give a library's function a rule of their own, and `defjvps` hides whose it is.
    is_relu = body.func_name in ("relu", "relu6") and not from_jaxpr(jaxpr).has_custom_rules
    if files[1].endswith("/custom_derivatives.py") and not is_relu:
        return None
    for package, folder in (("jax", "/jax/_src/"), ("optax", "/optax/losses/")):
        if all(folder in file for file in files):
            return f"{package}.{body.func_name}"
    return None


def has_needless_rule(equation: Equation, marked: Sequence[bool]) -> bool:
    """Whether a library's custom_jvp only restates its body's derivative in the marked operands."""
    name = library_function(equation)
    if name == "optax.weighted_logsoftmax":
        return not marked[1]  # the body hides the derivative in a label that is 0
    return name in ("jax._softmax", "jax._logsumexp_impl")


def opened(equation: Equation) -> Graph:
    """What takes the place of a call, or of a needless rule."""
    body = from_jaxpr(called(equation))
    if library_function(equation) != "jax._softmax":
        return body
    # Only its rule kept the derivative out of the largest logit. That derivative looks for an equal
    # entry, and is NaN if XLA computes the logits a second time with another rounding.
    equations = []
    for step in body.equations:
        if step.primitive.name == "reduce_max":
            largest = gensym()(step.outvars[0].aval)
            equations.append(step.replace(outvars=[largest]))
            equations.append(step.replace(primitive=_stop_gradient(), invars=[largest], params={}))
        else:
            equations.append(step)
    return replace(body, equations=tuple(equations))


@functools.cache
def _stop_gradient() -> Primitive:
    """JAX does not export it."""
    return jax.make_jaxpr(jax.lax.stop_gradient)(0.0).eqns[0].primitive


def inline_calls(graph: Graph, enters: Callable[[Equation], bool]) -> Graph:
    """The graph with the chosen calls replaced by their bodies, unless those hold data."""
    equations: list[Equation] = []
    new_variable = gensym()

    def emit(body: Graph, operands: Sequence[Atom], is_copy: bool) -> list[Atom]:
        names = dict(zip(body.inputs, operands, strict=True))
        for equation in body.equations:
            inputs = renamed(equation.invars, names)
            inner = opened(equation) if enters(equation) else None
            if inner and not inner.closure:
                results = emit(inner, inputs, is_copy=True)
            elif _casts_a_whole_number(equation, inputs):
                # Tracing would have folded this cast, and patterns look for the plain literal.
                kind = equation.outvars[0].aval
                results = [Literal(np.asarray(inputs[0].val).astype(kind.dtype), kind)]
            else:
                # One body may be called twice, so each copy needs variables of its own.
                results = [new_variable(x.aval) if is_copy else x for x in equation.outvars]
                equations.append(equation.replace(invars=inputs, outvars=results))
            names.update(zip(equation.outvars, results, strict=True))
        return renamed(body.outputs, names)

    if not any(map(enters, graph.equations)):
        return graph
    outputs = emit(graph, graph.inputs, is_copy=False)
    return replace(graph, equations=tuple(equations), outputs=tuple(outputs))


def _casts_a_whole_number(equation: Equation, operands: Sequence[Atom]) -> bool:
    """Whether it makes a float of a literal integer, as `jnp.where(mask, x, 0)` does."""
    if equation.primitive.name != "convert_element_type":
        return False
    (number,), (out,) = operands, equation.outvars
    is_whole = isinstance(number, Literal) and np.asarray(number.val).dtype.kind in "biu"
    return is_whole and is_real(out) and not out.aval.weak_type
