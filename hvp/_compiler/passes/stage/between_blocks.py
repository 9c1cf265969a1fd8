"""What the programs between runs of blocks hand to each other.

Within one program XLA computes a cheap value inside each kernel that reads it. Between programs it
would be stored. So each stretch, from the last to the first, takes a minimum cut of what it needs
from the earlier ones, and computes the rest again.
"""

import itertools
from dataclasses import replace

from jax.extend.core import gensym

from hvp._compiler.ir.calls import is_block
from hvp._compiler.ir.graph import Atom, Equation, Graph, reading, renamed, variables
from hvp._compiler.passes import residuals
from hvp._compiler.passes.context import Context
from hvp._compiler.regions.parts import has_blocks


def hand_over_the_least(graph: Graph, context: Context) -> Graph:
    if not has_blocks(graph) or any(equation.effects for equation in graph.equations):
        return graph
    groups = [list(group) for _, group in itertools.groupby(graph.equations, is_block)]
    live, new_variable = set(variables(graph.outputs)), gensym()
    for place, group in reversed(list(enumerate(groups))):
        if not is_block(group[0]):
            earlier = [x for other in groups[:place] for x in other if not is_block(x)]
            own = {var for equation in group for var in equation.outvars}
            results = [var for equation in group for var in equation.outvars if var in live]
            needed = Graph((), (*earlier, *group), tuple(results)).between((), results)
            kept = residuals.choose(needed, own, live.union(graph.inputs), context)
            found = needed.between(kept, results).equations
            again = (var for equation in found for var in equation.outvars if var not in own)
            names = {var: new_variable(var.aval) for var in again}
            groups[place] = [_renamed(equation, names) for equation in found]
        live.update(var for equation in groups[place] for var in variables(equation.invars))
    return replace(graph, equations=tuple(itertools.chain(*groups)))


def _renamed(equation: Equation, names: dict[Atom, Atom]) -> Equation:
    return reading(equation, names).replace(outvars=renamed(equation.outvars, names))
