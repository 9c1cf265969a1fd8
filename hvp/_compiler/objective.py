"""Tracing the user's functions once, checking what they return, and differentiating them."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from hvp._compiler.call import Call
from hvp._compiler.curvature import Curvature, Differentiation, multiply
from hvp._compiler.graph import Graph, trace, types_of
from hvp._compiler.interpreter import Value
from hvp._compiler.program import flatten
from hvp._compiler.rewrites import Rewriter
from hvp._params.trees import is_array

Arrays = list[Any]
Finish = Callable[[Any, Arrays, Arrays], Arrays]


@dataclass(frozen=True)
class Product:
    """A graph whose inputs are `data`, the call's arrays, and last the arrays of a vector."""

    graph: Graph
    data: list[Any]
    how: Differentiation
    rewrites: tuple[str, ...]


class Objective:
    """The user's functions as graphs. Nothing after this calls the user's code again."""

    def __init__(self, curvature: Curvature, call: Call, has_aux: bool, exact: bool) -> None:
        self.curvature, self.call, self._exact = curvature, call, exact
        (name, forward), *others = call.functions.items()
        rebuild_outputs: list[Callable[[Sequence[Any]], Any]] = []

        def run_forward(*arrays: Any) -> Arrays:
            result = _drop_aux(forward(*call.rebuild(arrays)), has_aux, name)
            if curvature is Curvature.HESSIAN:
                return [_scalar(result, name)]
            if curvature is Curvature.EMPIRICAL_FISHER:
                return [_one_loss_an_example(result, name)]
            outputs, rebuild = _floating_leaves(result, name)
            rebuild_outputs.append(rebuild)
            return outputs

        with self._precision():
            self._forward = flatten(*trace(run_forward, call.types))
        self._criterion = None
        if others:
            ((criterion_name, criterion),) = others
            count = len(call.arrays)

            def run_criterion(*arrays: Any) -> Arrays:
                outputs = rebuild_outputs[0](arrays[count:])
                args = call.rebuild(arrays[:count])[1:]
                return [_scalar(criterion(outputs, *args), criterion_name)]

            with self._precision():
                types = [*call.types, *types_of(self._forward[0].outputs)]
                self._criterion = flatten(*trace(run_criterion, types))

    @property
    def has_checkpoints(self) -> bool:
        return any(equation.primitive.name == "remat2" for equation in self._forward[0].walk())

    def product(
        self,
        vector_types: Sequence[Any],
        to_leaves: Callable[[Arrays], Arrays],
        finish: Finish,
        *,
        separated: bool,
        keeps_checkpoints: bool,
    ) -> Product:
        """Trace `finish(value, gradient, product)` for the vector with the leaves `to_leaves`."""

        def attempt(how: Differentiation) -> Product:
            rewriter = Rewriter(self.call.target, keeps_checkpoints)
            count = len(self.call.arrays)

            def run(*arrays: Any) -> Arrays:
                v = to_leaves(list(arrays[count:]))
                return finish(*self._multiply(how, rewriter, arrays[:count], v))

            with self._precision():
                graph, data = trace(run, [*self.call.types, *vector_types])
            return Product(graph, data, how, rewriter.applied)

        # A custom_vjp that survives the first derivative has no forward mode. Depending on where
        # it stands, JAX says so at once, or leaves a `custom_lin` that fails only when lowered.
        try:
            product = attempt(Differentiation(False, separated))
            if all(equation.primitive.name != "custom_lin" for equation in product.graph.walk()):
                return product
        except TypeError as error:
            if "custom_vjp" not in str(error):
                raise
        return attempt(Differentiation(True, separated))

    def _multiply(
        self, how: Differentiation, rewriter: Rewriter, arrays: Sequence[Any], v: Arrays
    ) -> tuple[Any, Arrays, Arrays]:
        counted = self.call.counted

        def run(traced: tuple[Graph, Arrays], inputs: list[Value]) -> Arrays:
            graph, data = traced
            return rewriter.rewrite(graph, [*map(Value, data), *inputs])

        def forward(point: Arrays) -> Arrays:
            inputs = [Value(array) for array in arrays]
            for position, leaf in zip(counted, point, strict=True):
                inputs[position] = Value(leaf, marked=True)
            return run(self._forward, inputs)

        def criterion(outputs: Arrays) -> Arrays:
            if self._criterion is None:
                return outputs
            return run(self._criterion, [*map(Value, arrays), *(Value(x, True) for x in outputs)])

        point = [arrays[position] for position in counted]
        v = [tangent.astype(leaf.dtype) for tangent, leaf in zip(v, point, strict=True)]
        return multiply(self.curvature, how, forward, criterion, point, v)

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        # This reaches matmuls inside equations that the interpreter does not enter.
        return jax.default_matmul_precision("highest") if self._exact else contextlib.nullcontext()


def _describe(result: Any) -> str:
    if is_array(result):
        return f"an array of {result.dtype} with shape {result.shape}"
    return "None" if result is None else f"a {type(result).__name__}"


def _is_floating(result: Any) -> bool:
    return is_array(result) and bool(jnp.issubdtype(result.dtype, jnp.floating))


def _drop_aux(result: Any, has_aux: bool, name: str) -> Any:
    if not has_aux:
        return result
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"With has_aux=True, {name} must return a pair (result, aux), but it returned "
            f"{_describe(result)}."
        )
    return result[0]


def _scalar(result: Any, name: str) -> Any:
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


def _one_loss_an_example(result: Any, name: str) -> Any:
    if _is_floating(result) and result.ndim == 1 and result.size:
        return result
    raise TypeError(
        f"{name} must return one floating-point loss an example, of shape (examples,), but it "
        f"returned {_describe(result)}. Reduce over every axis but the examples'."
    )


def _floating_leaves(result: Any, name: str) -> tuple[Arrays, Callable[[Sequence[Any]], Any]]:
    leaves, treedef = jax.tree.flatten(result)
    if strangers := [leaf for leaf in leaves if not _is_floating(leaf)] or not leaves:
        found = _describe(strangers[0] if leaves else result)  # type: ignore[index]
        raise TypeError(
            f"{name} must return floating-point arrays, or a tree of them, but it returned "
            f"{found}. To return anything else beside them, pass has_aux=True."
        )
    return leaves, treedef.unflatten
