"""The gradients of single examples, and their inner products with vectors."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler import pipeline
from hvp._compiler.backend import Program
from hvp._compiler.config import Target
from hvp._compiler.frontend import returns
from hvp._compiler.frontend.call import Frozen, Translated
from hvp._compiler.frontend.fresh import trace_afresh
from hvp._compiler.frontend.obstacles import has_unlowerable_tangent
from hvp._compiler.frontend.written import Reading, Written
from hvp._compiler.ir.graph import Graph, Name, trace
from hvp._compiler.ir.interpreter import Interpreter
from hvp._compiler.ir.primitives import MATMULS
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.loss.widening import has_narrower, widen
from hvp._params import vectors
from hvp._params.layout import gathered
from hvp._params.space import Space, Vector
from hvp._params.trees import TreeDef, is_array, show_path, take_apart
from hvp._problems.batches.batch import with_leaves
from hvp._problems.batches.examples import SAMPLE_SIZE, BatchStructure, Examples
from hvp._problems.contents import Ledger
from hvp._runtime import processes
from hvp._runtime.devices import to_device
from hvp._runtime.types import Function, PyTree
from hvp._runtime.xla import is_top_level

Arrays = Sequence[jax.Array]
Types = Sequence[jax.ShapeDtypeStruct]
Compiled = Callable[..., list[jax.Array]]

_GRADIENTS_AT_ONCE, _MOST_GRADIENT_BYTES = 8, 2**32
_MULTIPLICATIONS_A_MOVE = 30  # about what a device does while it reads or writes one number
FOR_EACH_TOKEN = "For a score for each token, return the shape (examples, tokens)."


class ExampleGradients:
    """Programs for `losses(params, batch, *args)`, differentiated in the entries of a space."""

    def __init__(
        self, losses: Function, params: PyTree, space: Space, name: str, args: Sequence[PyTree] = ()
    ) -> None:
        self._losses, self.space, self._name, self.has_tokens = losses, space, name, False
        self._leaves, self._structure = take_apart(params)
        self._positions = locate(space, self._leaves, self._structure.paths)
        self._frozen = self._add_arguments(args)
        self._is_translated = any(type(x) is Translated for x in args)
        self._point = [to_device(self._leaves[position]) for position in self._positions]
        self._at_once = max(1, min(_GRADIENTS_AT_ONCE, _MOST_GRADIENT_BYTES // space.vector_bytes))
        self._traced: dict[Hashable, Compiled] = {}
        self._costs: dict[Hashable, float] = {}
        self._readings: dict[Hashable, Reading] = {}
        self.is_narrow, self.widens = False, True

    def _add_arguments(self, args: Sequence[PyTree]) -> list[int]:
        """Adds their leaves, and gives the positions of all parameters that do not count."""
        marked, tree = jax.tree.flatten(args, lambda x: isinstance(x, Frozen))
        self._args: TreeDef = tree
        flags = [role.is_trainable for role in self._structure.roles]
        flags += [isinstance(x, Frozen) for x in marked]
        self._leaves, counted = [*self._leaves, *jax.tree.leaves(args)], set(self._positions)
        arrays = [(i, x) for i, x in enumerate(self._leaves) if flags[i] and is_array(x)]
        return [i for i, x in arrays if i not in counted and jnp.issubdtype(x.dtype, jnp.floating)]

    @property
    def _origin(self) -> Arrays:
        """The point at which to differentiate. Under a trace, the program itself widens it."""
        return list(map(widen, self._point)) if self.widens else self._point

    def losses(self, batch: PyTree) -> jax.Array:
        return self._losses_at(self._point, batch)

    def check(self, examples: Examples, most: int) -> None:
        """Raise now what would otherwise be raised only after the first solves."""
        self._cost(examples.layout, examples.chunk_types(examples.chunk_size(most)))
        if is_top_level() and len(examples) > 1:
            self._require_independent(examples.first(SAMPLE_SIZE))

    def _require_independent(self, examples: Examples) -> None:
        def both_ways(*arrays: jax.Array) -> list[jax.Array]:
            at = functools.partial(self._at, self._origin, examples.layout)
            arrays = tuple(map(gathered, arrays))
            alone = jax.lax.map(lambda example: at([x[None] for x in example])[0], arrays)
            return [gathered(at(arrays)), alone]

        compiled = _trace(both_ways, examples.chunk_types(len(examples)))[0]
        together, alone = processes.to_host(compiled(*examples.arrays))
        require_same_losses(together, alone, self._name)

    def reading(self, examples: Examples, ledger: Ledger) -> Reading:
        key = examples.layout, examples.chunk_types(len(examples))
        if key not in self._readings:
            graph = Interpreter().traced(self._graph(*key))
            data = graph.closure
            batch = range(len(data) + len(self._point), len(graph.inputs))
            counted = range(len(data), batch.start)
            written = Written(None, "", [graph], [range(batch.stop)], counted)
            found = ledger.read(written, [*data, *self._point], batch)
            self._readings[key] = found._replace(batch=tuple(map(batch.index, found.batch)))
        return self._readings[key]

    def gradients(self, examples: Examples, size: int) -> Compiled:
        """From the arrays of a chunk to the block of its examples' gradients."""

        def block(*arrays: jax.Array) -> Vector:
            of_one = functools.partial(self._gradient, examples.layout)
            return jax.lax.map(of_one, list(map(gathered, arrays)))

        key = (examples.layout, examples.chunk_types(size))
        if key not in self._traced:
            self._traced[key] = _trace(block, key[1])[0]
        return self._traced[key]

    def overlaps(self, examples: Examples, size: int, block: Vector) -> Compiled:
        """From a block and a chunk's arrays to the losses, and ∇ℓⱼᵀ·blockᵢ at [j, i, token]."""
        types = (*jax.eval_shape(lambda pieces: pieces, block), *examples.chunk_types(size))
        key = (examples.layout, types)
        if key not in self._traced:
            self._traced[key] = self._trace_overlaps(examples.layout, types, len(block))
        return self._traced[key]

    def _trace_overlaps(self, layout: BatchStructure, types: Types, pieces: int) -> Compiled:
        def forward(*given: jax.Array) -> list[jax.Array]:
            origin = self._origin
            values, push = jax.linearize(lambda p: self._at(p, layout, given[pieces:]), origin)

            def along(vector: Vector) -> jax.Array:
                pairs = zip(self.space.to_leaves(vector), origin, strict=True)
                return push([tangent.astype(leaf.dtype) for tangent, leaf in pairs])

            slopes = jax.lax.map(along, given[:pieces]).swapaxes(0, 1).astype(self.space.dtype)
            slopes = jnp.where(jnp.isfinite(values)[:, None], slopes, jnp.nan)
            return [gathered(values), gathered(slopes)]

        def reverse(*given: jax.Array) -> list[jax.Array]:
            """For one example. Each token takes a backward pass."""
            values, pull_back = jax.vjp(lambda p: self._at(p, layout, given[pieces:]), self._origin)

            def of_token(weights: jax.Array) -> jax.Array:
                slopes = pull_back(weights.reshape(values.shape))[0]
                gradient = as_gradient(self.space, values.sum(), slopes)
                return vectors.overlaps(given[:pieces], gradient)

            if not self.has_tokens:
                return [values, of_token(jnp.ones_like(values))[None]]
            return [values, jax.lax.map(of_token, jnp.eye(values.size, dtype=values.dtype)).T[None]]

        def a_few_at_once(function: Compiled, *given: jax.Array) -> list[jax.Array]:
            def row(example: Arrays) -> list[jax.Array]:
                return [x[0] for x in function(*given[:pieces], *(x[None] for x in example))]

            return jax.lax.map(row, list(map(gathered, given[pieces:])), batch_size=self._at_once)

        solutions = types[0].shape[0]
        if self.has_tokens or not self._is_reverse_cheaper(layout, types[pieces:], solutions):
            # Forward mode gives all tokens at once, but keeps the activations of all its examples.
            is_cut = self.has_tokens and self.space.layout.mesh is None
            try:
                way = functools.partial(a_few_at_once, forward) if is_cut else forward
                compiled, program = _trace(way, types)
                if not has_unlowerable_tangent(program.graph):
                    return compiled
            except (TypeError, ValueError, NotImplementedError):
                pass  # a custom_vjp has no forward mode; any other fault is raised again below
        return _trace(functools.partial(a_few_at_once, reverse), types)[0]

    def _is_reverse_cheaper(self, layout: BatchStructure, types: Types, solutions: int) -> bool:
        """Whether to form each gradient, as pays where weights are used at many tokens or places.

        Only forward mode keeps the examples split over a mesh.
        """
        if self.space.layout.mesh is not None:
            return False
        one_pass = self._cost(layout, types)
        moves = self.space.size * (2 + solutions / self._at_once)
        return 3 * one_pass + _MULTIPLICATIONS_A_MOVE * moves < (1 + 2 * solutions) * one_pass

    def _cost(self, layout: BatchStructure, types: Types) -> float:
        """The multiplications in one example's loss."""
        key = (layout, tuple(types))
        if key not in self._costs:
            graph = trace(lambda *arrays: [self._at(self._origin, layout, arrays)], types)
            self._costs[key] = graph.multiplications(MATMULS) / types[0].shape[0]
        return self._costs[key]

    def _gradient(self, layout: BatchStructure, example: Arrays) -> Vector:
        batch = [array[None] for array in example]
        value, slopes = jax.value_and_grad(lambda p: self._at(p, layout, batch).sum())(self._origin)
        return as_gradient(self.space, value, slopes)

    def _at(self, point: Arrays, layout: BatchStructure, arrays: Arrays) -> jax.Array:
        """The losses, with softmax and the like rewritten as they are for the operator.

        Otherwise rounding would destroy the gradient of an example that the model is sure of.
        """
        types, context = list(map(jax.typeof, arrays)), Context(Target.of(self._point[0]))
        passes: Sequence[pipeline.Pass] = pipeline.ACCURATE
        if not (self.is_narrow and self.widens):
            graph, given = self._graph(layout, types), [*point, *arrays]
            self.is_narrow = has_narrower(graph)
        if self.is_narrow and self.widens:
            # Only as inputs can the parameters that do not count be told from other arrays.
            weights = [*point, *(to_device(self._leaves[i]) for i in self._frozen)]
            graph, given = self._graph(layout, types, self._frozen), [*weights, *arrays]
            places = frozenset(range(len(weights)))
            context = replace(context, weights=places, widens_tables=self._is_translated)
            passes, given = (*pipeline.PREPARE, *passes), list(map(widen, given))
        values = jnp.asarray(Interpreter()(pipeline.run(passes, graph, context), given)[0])
        require_one_row_each(values.shape, len(arrays[0]), self._name)
        self.has_tokens = values.ndim == 2
        return values

    def _graph(
        self, layout: BatchStructure, types: Sequence[Any], frozen: Sequence[int] = ()
    ) -> Graph:
        """Of the losses as written. It takes the point, the leaves at `frozen`, and the batch."""
        weights = list(map(jax.typeof, [*self._point, *(self._leaves[i] for i in frozen)]))

        def losses(*traced: jax.Array) -> list[jax.Array]:
            batch = layout.build(traced[len(weights) :])
            return [self._losses_at(traced[: len(weights)], batch, frozen)]

        names: list[Name] = ["parameters" for _ in self._point]
        names += ["data" for _ in (*frozen, *types)]
        return trace_afresh(losses, [*weights, *types], self._losses, names).graph

    def _losses_at(self, weights: Arrays, batch: PyTree, frozen: Sequence[int] = ()) -> jax.Array:
        leaves = with_leaves(self._leaves, [*self._positions, *frozen], weights)
        count = len(self._structure.paths)
        params, args = self._structure.build(leaves[:count]), self._args.unflatten(leaves[count:])
        found = self._losses(params, batch, *args)
        if is_array(found) and found.ndim == 2 and found.size and found.dtype.kind not in "biuc":
            return found
        try:
            return returns.one_loss_an_example(found, self._name)
        except TypeError as error:
            raise TypeError(f"{error} {FOR_EACH_TOKEN}") from None


def as_gradient(space: Space, value: jax.Array, slopes: Arrays) -> Vector:
    """NaN if the loss is not finite, whatever its slopes are."""
    poison = jnp.where(jnp.isfinite(value), 1, jnp.nan).astype(space.dtype)
    return vectors.scale(poison, space.from_leaves(slopes))


def require_one_row_each(shape: Sequence[int], examples: int, name: str) -> None:
    if shape[0] != examples:
        raise ValueError(
            f"{name} must return one loss an example, but returned {shape[0]} for a batch of "
            f"{examples}. It must read its examples from the batch alone. {FOR_EACH_TOKEN}"
        )


def require_same_losses(together: Any, alone: Sequence[Any], name: str) -> None:
    together = np.array(together, np.float64)
    if any(np.shape(row) != together.shape[1:] for row in alone):
        raise ValueError(
            f"{name} returns the shape {together.shape} for a batch, but other rows for its "
            "examples alone. The second axis must be that of the tokens: look for a broadcast of "
            "(examples, 1) with (examples,), and mask padding instead of cutting it off."
        )
    noise = 0.05 * np.abs(together).max() + 1e-5  # enough for 16-bit arithmetic
    if (np.abs(together - np.array(alone, np.float64)) > noise).any():
        raise ValueError(
            f"{name} gives an example another loss alone than in a batch, so it has no one "
            "gradient. Turn dropout off and use BatchNorm's stored statistics, as with "
            "model.eval()."
        )


def _trace(function: Callable[..., Arrays], types: Types) -> tuple[Compiled, Program]:
    """Traced anew, so never stale, and compiled only if the program is new."""
    with jax.default_matmul_precision("highest"):
        program, data = Program.trace(function, types)
    return functools.partial(program, *data), program


def locate(space: Space, leaves: Sequence[object], paths: Sequence[str]) -> Sequence[int]:
    """Where the leaves that count are among those of params."""
    is_same = all(
        position < len(paths) and paths[position] == segment.path
        for position, segment in zip(space.positions, space.segments, strict=True)
    )
    index = {path: position for position, path in enumerate(paths)}
    positions = space.positions if is_same else [index.get(s.path, -1) for s in space.segments]
    for segment, position in zip(space.segments, positions, strict=True):
        leaf = leaves[position] if position >= 0 else None
        if (() if isinstance(leaf, float) else getattr(leaf, "shape", None)) != segment.shape:
            raise ValueError(
                f"params does not match A, which acts on {show_path(segment.path)} of shape "
                f"{segment.shape}. Pass the params that A was built from."
            )
    return positions
