"""A product in float16, with a power-of-two scale for each tensor.

float16 has TF32's mantissa but a narrow range. The scales are fixed at linearization, from products
with Gaussian probes z. A tangent entry is a·v for some a, so over all unit vectors v it is at most
‖a‖, which is the typical size of a·z. Each vector is normalized, and the probes' magnitudes then
bound every tangent. That leaves too little range for the tangent of a wide softmax, so each vector
rescales that one by its largest entry.

Equal blocks stay one program, which takes each block's own scales. They hand each other float32.
"""

import collections
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.ir.calls import as_block, called, is_block
from hvp._compiler.ir.dependence import among, downstream
from hvp._compiler.ir.graph import (
    Atom,
    Body,
    Equation,
    Graph,
    Name,
    Operand,
    from_jaxpr,
    size_of,
    trace,
    types_of,
)
from hvp._compiler.ir.interpreter import Interpreter, Known, bind, lookup
from hvp._compiler.ir.loops import (
    Loop,
    close,
    dependents_in_loops,
    flat_equations,
    has_scans,
    open_as_written,
)
from hvp._compiler.passes import residuals
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.product.stacks import restack
from hvp._compiler.passes.stage.float16_runs import HALF, HalfRun, measure
from hvp._compiler.passes.stage.scales import Scaling, find_sites
from hvp._params import vectors


def narrow(graph: Graph, context: Context) -> Graph:
    """The new graph also takes the scales, and a factor for its product."""
    if has_scans(graph):
        with context.optional("float16 in a scan"):
            opened = restack(graph, context) if context.is_kept else open_as_written(graph)
            if (half := _narrowed(opened, context)) is opened:
                return graph
            # Residuals are narrowed where they are read. This moves that out of the products.
            return close(restack(half, context)) if context.is_kept else half
    return _narrowed(graph, context)


def _narrowed(graph: Graph, context: Context) -> Graph:
    vector, count = graph.vector, len(graph.inputs) - len(graph.vector)
    tangents, equations = dependents_in_loops(graph.equations, vector), graph.equations
    sites = find_sites(list(flat_equations(equations)), tangents, context.target.tuned)
    blocks = _blocks_in(graph, tangents, context)
    calls = {call: block for block in blocks for call in block.calls}
    scopes = [(sites.scope, 1)] * bool(sites.matmuls)
    scopes += [(block.sites.scope, len(block.calls)) for block in blocks]
    if not scopes:
        return graph
    scaling = Scaling(tuple(scopes), sum(map(size_of, vector)))

    def measuring(*arrays: jax.Array) -> dict[Name, list[jax.Array]]:
        def call_block(call: Equation, operands: list[Operand]) -> list[Operand]:
            if call not in calls:
                return bind(call, operands)
            results, inner[call] = calls[call].measuring(*operands)
            return list(results)

        known, inner = dict(zip(graph.inputs, arrays, strict=True)), dict[Equation, jax.Array]()
        own = measure(equations, known, sites, call_block)
        sizes = jnp.concatenate([jnp.array(own, np.float32), *map(inner.__getitem__, calls)])
        return {"sizes": [sizes], "product": [lookup(known, atom) for atom in graph.product]}

    def in_float16(*arrays: jax.Array) -> dict[Name, list[jax.Array]]:
        def call_block(call: Equation, operands: list[Operand]) -> list[Operand]:
            if call not in calls:
                return bind(call, operands)
            return calls[call].in_float16(of_call[call], operands)

        scales, factor, *pieces = arrays[count:]
        of_call = {call: scales[start:stop] for call, (start, stop) in stretches.items()}
        norm = vectors.norm(tuple(pieces))
        unit = vectors.scale(1 / jnp.where(norm == 0, 1, norm), tuple(pieces))
        known = dict(zip(graph.inputs, [*arrays[:count], *unit], strict=True))
        half = HalfRun(sites, tangents, scales, known, call_block=call_block)
        half.run(equations)
        return {"product": [half.read(x) * (norm * factor) for x in graph.product]}

    lengths = (block.sites.scope.scale_count for block in calls.values())
    starts = itertools.accumulate(lengths, initial=sites.scope.scale_count)
    stretches = dict(zip(calls, itertools.pairwise(starts), strict=True))
    types, names = types_of(graph.inputs), list(graph.input_names)
    context.findings.trial = trace(measuring, types, names).pruned(), scaling
    types[count:count] = (jax.ShapeDtypeStruct(x, np.float32) for x in ((scaling.scale_count,), ()))
    names[count:count] = "scales", "scales"
    return trace(in_float16, types, names).pruned()


def _blocks_in(graph: Graph, tangents: set[Atom], context: Context) -> list["_Block"]:
    """The distinct ones that multiply tangents."""
    calls = collections.defaultdict[Body, list[Equation]](list)
    for equation in graph.equations:
        if not isinstance(equation, Loop) and is_block(equation):
            calls[called(equation)].append(equation)
    blocks = (_Block(own, tangents, context) for own in calls.values())
    return [block for block in blocks if block.sites.matmuls]


class _Block:
    def __init__(self, calls: list[Equation], tangents: set[Atom], context: Context) -> None:
        self.calls, self._body, self._context = calls, from_jaxpr(called(calls[0])), context
        # The first call adds to zeros where the others add to tangents.
        flags = (among(call.invars, tangents) for call in calls)
        self._moves = [any(column) for column in zip(*flags, strict=True)]
        body, moving = self._body, itertools.compress(self._body.inputs, self._moves)
        self._tangents = dependents_in_loops(body.equations, moving)
        self.sites = find_sites(body.equations, self._tangents, context.target.tuned)
        self.measuring = as_block(self._measure)

    def _measure(self, *operands: Operand) -> tuple[list[Operand], jax.Array]:
        known = dict(zip(self._body.inputs, operands, strict=True))
        sizes = measure(self._body.equations, known, self.sites)
        return [lookup(known, atom) for atom in self._body.outputs], jnp.stack(sizes)

    def in_float16(self, scales: jax.Array, operands: Sequence[Operand]) -> list[Operand]:
        """Narrowing the residuals is a call of its own, which can then run once for all vectors."""
        inputs, convert, multiply = self._halves
        known = dict(zip(inputs, [scales, *operands], strict=True))
        if convert.graph.outputs:
            known.update(zip(convert.graph.outputs, convert.on(known), strict=True))
        return multiply.on(known)

    @functools.cached_property
    def _halves(self) -> tuple[Sequence[Atom], "_Callee", "_Callee"]:
        body, context = self._body, self._context

        def run(scales: jax.Array, *operands: Operand) -> list[Operand]:
            known = dict(zip(body.inputs, operands, strict=True))
            half = HalfRun(self.sites, self._tangents, scales, known)
            half.run(body.equations)
            return list(map(half.read, body.outputs))

        scales = jax.ShapeDtypeStruct((self.sites.scope.scale_count,), np.float32)
        whole = trace(run, [scales, *types_of(body.inputs)]).pruned()
        moving = list(itertools.compress(whole.inputs[1:], self._moves))
        fixed, halves = [var for var in whole.inputs if var not in moving], []
        if context.memory == "keep" and not context.target.config.recomputed_share:
            kept = residuals.choose(whole, downstream(whole, moving), (), context)
            halves = [var for var in kept if var.aval.dtype == HALF and var not in fixed]
        multiply = whole.between([*fixed, *halves, *moving], whole.outputs)
        return whole.inputs, _Callee(whole.between(fixed, halves)), _Callee(multiply)


class _Callee:
    def __init__(self, graph: Graph) -> None:
        read = [var for var in graph.inputs if var in graph.readers]
        self.graph = graph = graph.between(read, graph.outputs)
        self._call = as_block(lambda *operands: Interpreter()(graph, operands))

    def on(self, known: Known) -> list[Operand]:
        return list(self._call(*(known[var] for var in self.graph.inputs)))
