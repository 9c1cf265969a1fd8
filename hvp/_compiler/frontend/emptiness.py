"""Refusing a mean over nothing, which is NaN although its derivatives are zero.

What a graph computes from empty arrays and literals alone is known without its inputs, also under
`jit`. So it is computed here, and a NaN among it is followed to the outputs.
"""

import contextlib
import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from hvp._compiler.ir import primitives
from hvp._compiler.ir.graph import Atom, Equation, Graph, bodies, is_real, size_of
from hvp._compiler.ir.interpreter import bind
from hvp._params.space import Vector
from hvp._runtime import processes
from hvp._runtime.types import PyTree

_LARGEST = 2**12  # entries of an array that is computed
_COMPUTED = (
    primitives.ELEMENTWISE | primitives.REARRANGING | primitives.REDUCTIONS | {"dot_general"}
)
_KEEPS_NAN = (_COMPUTED | {"concatenate", "stack", "psum"}) - {"select_n", "pow"}
_KEEPS_INFINITY = frozenset({"add", "sub", "mul", "neg", "convert_element_type", "reduce_sum"})
_CALLS = primitives.PLAIN_CALLS | primitives.CUSTOM_CALLS | {"remat2"}


class _Has(enum.Enum):
    """What is known of an array whose entries are not. None says that nothing is."""

    NAN = enum.auto()
    NAN_OR_INFINITY = enum.auto()


def refuse_by_graph(graph: Graph, name: str) -> None:
    """Raise if the function is not finite for any inputs, because an array is empty."""
    # Attention's caches start empty, and are only ever joined to other arrays.
    steps = (step for step in graph.walk() if step.primitive.name != "concatenate")
    if (empty := next((x for step in steps for x in step.invars if _is_empty(x)), None)) is None:
        return
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        with jax.debug_nans(False), jax.debug_infs(False):
            outputs = _follow(graph, [])
        if any(map(_fault, outputs)):
            raise _no_examples_error(name, f"An array of shape {empty.aval.shape} is empty")


def refuse_by_value(value: jax.Array, read: Callable[[], Vector], args: PyTree, name: str) -> None:
    """The same where no graph shows it: in PyTorch itself, or under a mask that keeps nothing."""
    if isinstance(value, jax.core.Tracer) or not np.isnan(processes.to_host(value)).any():
        return
    gradient = read()
    if not any(processes.to_host(jnp.any(piece)) for piece in gradient):
        raise _no_examples_error(name, "The gradient is zero, as when all data are masked or empty")
    for shape in (getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(args)):
        if 0 in shape and all(processes.to_host(jnp.isfinite(x).all()) for x in gradient):
            raise _no_examples_error(name, f"An array of shape {tuple(shape)} is empty")


def _no_examples_error(name: str, sign: str) -> ValueError:
    return ValueError(
        f"{name} returns NaN, as a mean over no examples does, so it has no curvature. {sign}. "
        "Pass data with at least one example that counts."
    )


def _follow(graph: Graph, last_inputs: Sequence[Any]) -> list[Any]:
    known = dict(zip(reversed(graph.inputs), reversed(last_inputs), strict=False))

    def read(atom: Atom) -> Any:
        if isinstance(atom, Literal):
            return np.asarray(atom.val, getattr(atom.aval, "dtype", None))
        return np.zeros(atom.aval.shape, atom.aval.dtype) if _is_empty(atom) else known.get(atom)

    for equation in graph.equations:
        results = _results(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=False))
    return list(map(read, graph.outputs))


def _results(equation: Equation, operands: list[Any]) -> list[Any]:
    """What is known of the outputs. The list is empty if nothing is."""
    name = equation.primitive.name
    if name in _CALLS:
        return _follow(next(bodies(equation)), operands)
    if name == "shard_map" or (name == "scan" and equation.params["length"]):
        return list(map(_fault, _follow(next(bodies(equation)), [])))
    if name == "cond":
        branches = [map(_fault, _follow(body, operands[1:])) for body in bodies(equation)]
        return [_Has.NAN_OR_INFINITY if all(x) else None for x in zip(*branches, strict=True)]
    if len(equation.outvars) != 1 or not size_of(result := equation.outvars[0]):
        return []
    are_known = [not isinstance(x, _Has | None) for x in operands]
    if name in _COMPUTED and all(are_known) and size_of(result) <= _LARGEST:
        with contextlib.suppress(Exception):  # Its sharding may need a mesh that is not set here.
            return [np.asarray(x) for x in bind(equation, operands)]
    if name == "select_n" and are_known[0] and len(cases := np.unique(operands[0])) == 1:
        return [operands[1 + int(cases[0])]]
    faults = set(map(_fault, operands)) if is_real(result) else set()
    if name in _KEEPS_NAN and _Has.NAN in faults:
        return [_Has.NAN]
    if name == "div" and is_real(result):
        is_faulty = bool(_fault(operands[0])) or (are_known[1] and not operands[1].any())
    else:
        is_faulty = name in _KEEPS_INFINITY and _Has.NAN_OR_INFINITY in faults
    return [_Has.NAN_OR_INFINITY] if is_faulty else []


def _fault(known: Any) -> _Has | None:
    if isinstance(known, _Has | None):
        return known
    return _Has.NAN if np.isnan(known).any() else None


def _is_empty(atom: Atom) -> bool:
    is_empty = 0 in getattr(atom.aval, "shape", ())
    return is_empty and any(jnp.issubdtype(atom.aval.dtype, kind) for kind in (jnp.number, bool))
