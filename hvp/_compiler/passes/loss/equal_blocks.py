"""A run of equal blocks as one scan, so that the passes, the planner and XLA see only one block.

Blocks that hand on a value from the middle of an activation stay apart.
"""

import jax.numpy as jnp
from jax import lax

from hvp._compiler.ir.dependence import dependents
from hvp._compiler.ir.editor import Draft, Editor
from hvp._compiler.ir.graph import (
    Atom,
    Equation,
    Graph,
    Operand,
    is_inexact,
    size_of,
    variables,
)
from hvp._compiler.ir.interpreter import Interpreter
from hvp._compiler.ir.primitives import FUSIBLE, MATMULS, MOVES
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.stage.depthwise import is_left_to_cudnn
from hvp._compiler.regions.repeats import Run, find_runs, with_slices_ahead

_UNROUNDED = MOVES | {"select_n", "convert_element_type"}
_EQUATIONS_FOR_A_CALL = 20  # which take the host as long to queue
# It becomes six convolutions, and cuDNN takes a tenth of a second for the first run of each.
_EQUATIONS_FOR_A_DEPTHWISE = 100
_WORK_FOR_A_WEIGHT = 128  # multiplications, which take as long as moving it


def roll(graph: Graph, context: Context) -> Graph:
    tuned = context.target.tuned
    if graph.has_mutable_state or context.target.devices > 1:
        return graph
    ordered = with_slices_ahead(graph, tuned.fewest_equal_blocks)
    found = find_runs(ordered, dependents(graph, graph.moving), tuned.fewest_equal_blocks)
    found = [run for run in found if _wait_for(run, context) >= tuned.fewest_rolled_equations]
    queued = frozenset(len(run.places) for run in found if _is_worth_queueing(run, context))
    if not (runs := [x for x in found if len(x.places) in queued or _is_worth_a_scan(x, context)]):
        return graph
    rolled = _Roller(runs).edit(ordered)
    context.findings.called_blocks |= queued
    context.findings.stacks_weights |= any(len(run.places) not in queued for run in runs)
    for run in runs:
        context.note(f"{len(run.places)} equal blocks handled as one", run.stop)
    return rolled


def _wait_for(run: Run, context: Context) -> int:
    """What the blocks add to the first product's time if they stay apart, in equations."""
    slow = sum(context.is_gpu and is_left_to_cudnn(x, context.target) for x in run.equations)
    return run.stop - run.places[0] + len(run.places) * slow * _EQUATIONS_FOR_A_DEPTHWISE


def _is_worth_queueing(run: Run, context: Context) -> bool:
    tuned, block = context.target.tuned, Graph((), tuple(run.equations), ())
    if not context.is_queued or any(map(_is_recurrence, block.walk())):
        return False  # A recurrence would lose the passes that only an outermost loop gets.
    is_deep = len(run.places) >= tuned.fewest_scanned_blocks
    if is_deep and context.is_short_of_memory:
        return True  # Only queued blocks can be computed again.
    if (context.memory is None or context.is_patient) and not is_deep:
        return False  # A product by itself, or one in float16, is faster in one program.
    work = block.multiplications(MATMULS) + sum(map(size_of, run.own)) * _WORK_FOR_A_WEIGHT
    launches = (len(run.equations) + _EQUATIONS_FOR_A_CALL) * (1 if context.is_kept else 2)
    return work >= launches * tuned.least_queued_work


def _is_recurrence(equation: Equation) -> bool:
    """A loop that gives only integers is none. Experts count their tokens by such a search."""
    return equation.primitive.name == "scan" and any(map(is_inexact, equation.outvars))


def _is_worth_a_scan(run: Run, context: Context) -> bool:
    """A scan stacks the weights, and only "keep" copies them anyway."""
    tuned, block = context.target.tuned, Graph((), tuple(run.equations), ())
    is_slow = block.multiplications({"conv_general_dilated"}) >= tuned.long_convolutions
    is_long = len(run.places) >= tuned.fewest_scanned_blocks
    # In float16 all steps of a scan share their scales.
    return context.memory == "keep" and is_long and not is_slow and context.precision != "fast"


class _Roller(Editor):
    enters_bodies = False

    def __init__(self, runs: list[Run]) -> None:
        self._runs = runs

    def write(self, draft: Draft) -> None:
        equations, place, outside = draft.graph.equations, 0, list[Equation]()
        for run in self._runs:
            for equation in equations[place : run.places[0]]:
                draft.add(equation)
                outside.append(equation)
            self._add_scan(run, _with_its_masks(run, outside, draft.marked), draft)
            place = run.stop
        for equation in equations[place:]:
            draft.add(equation)

    def _add_scan(self, run: Run, body: Graph, draft: Draft) -> None:
        shared = draft.arrays(body.inputs[len(run.carried) + len(run.own) :])

        def step(carry: list[Operand], own: list[Operand]) -> tuple[list[Operand], list[Operand]]:
            found = Interpreter()(body, [*carry, *own, *shared])
            return found[: len(carry)], found[len(carry) :]

        draft.define(list(run.constants), draft.arrays(run.constants.values()))
        first = draft.arrays(run.versions[0][var] for var in run.carried)
        own = [jnp.stack(draft.arrays(x[var] for x in run.versions)) for var in run.own]
        carry, stacks = lax.scan(step, first, own, len(run.versions))
        for var, stack in zip(run.written, stacks, strict=True):
            draft.define([version[var] for version in run.versions], jnp.unstack(stack))
        draft.define([run.versions[-1][var] for var in run.carried.values()], carry)


def _with_its_masks(run: Run, earlier: list[Equation], marked: set[Atom]) -> Graph:
    """A block that makes the masks which all blocks share, so that attention sees their formulas.

    Nothing that rounds is computed a second time. The planner moves it all out of the loop again.
    """
    # What is made of this very block's inputs must not change along with them.
    avoided = marked.union(run.own)
    before = (x for x in earlier if not _touches(x, avoided))
    exact = [
        x
        for x in before
        if x.primitive.name in _UNROUNDED
        or (x.primitive.name in FUSIBLE and not any(map(is_inexact, x.outvars)))
    ]
    given, outputs = [*run.carried, *run.own], [*run.carried.values(), *run.written]
    body = Graph((), (*exact, *run.equations), ()).between(given, outputs)
    known = {*given, *body.producers()}
    read = variables(atom for equation in body.equations for atom in equation.invars)
    return body.between([*given, *dict.fromkeys(x for x in read if x not in known)], outputs)


def _touches(equation: Equation, atoms: set[Atom]) -> bool:
    return not atoms.isdisjoint(variables([*equation.invars, *equation.outvars]))
