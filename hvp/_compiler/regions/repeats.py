"""Finding runs of equal blocks, such as the layers that a Python loop or a `ModuleList` wrote out.

Equations are first compared without their wiring and their scales, which gives candidates cheaply.
One counts only if every operand of every block then plays the same part.
"""

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax.extend.core import Literal, gensym

from hvp._compiler.ir.calls import library_function
from hvp._compiler.ir.dependence import among
from hvp._compiler.ir.graph import Atom, Equation, Graph, bodies, bytes_of, is_inexact, variables
from hvp._compiler.ir.primitives import CUSTOM_CALLS, MATMULS, MOVES
from hvp._compiler.ir.structure import content_of, kind_of

_MOST_MATMULS = 128  # in a block
_REARRANGING = MOVES | {"convert_element_type", "gather", "unstack"}
_AFFINE = _REARRANGING | {"add", "sub", "mul", "div", "neg", "select_n"}
# Any other derivative rule may differ between two calls that look the same.
_KNOWN_RULES = frozenset(
    "jax.relu jax.relu6 jax.logaddexp jax._softmax jax._logsumexp_impl".split()
)


class Run(NamedTuple):
    """The second block stands for all, because it alone shows what comes from the one before."""

    places: range  # of each block's first equation
    equations: Sequence[Equation]
    versions: Sequence[dict[Atom, Atom]]  # for each block, what it has for each of these variables
    carried: dict[Atom, Atom]  # from an input to the result that it is in the next block
    shared: list[Atom]  # inputs that all blocks read
    own: list[Atom]  # inputs that differ between blocks
    written: list[Atom]  # results that are read after the run, other than the last carry
    constants: dict[Atom, Atom]  # the literals for which some blocks' own inputs stand

    @property
    def stop(self) -> int:
        return self.places[-1] + self.places.step


def with_slices_ahead(graph: Graph, fewest: float) -> Graph:
    """Where each block takes its slice of a stack, as in `weights[i]`, all are taken at once.

    The blocks are then equal, and each has its slice as an input.
    """
    matmuls = list(itertools.accumulate(map(_multiplies, graph.equations)))
    slices = collections.defaultdict[Hashable, list[int]](list)
    for place, equation in enumerate(graph.equations):
        stacks = list(variables(equation.invars))
        if equation.primitive.name in ("slice", "dynamic_slice") and len(stacks) == 1:
            slices[stacks[0], equation.outvars[0].aval].append(place)
    goals: dict[int, Atom] = {}
    for places in slices.values():
        # Equal slices, such as those of a shared table, are no reason for blocks to differ.
        are_apart = len({matmuls[place] for place in places}) == len(places) >= fewest
        if are_apart and len({kind_of(graph.equations[place]) for place in places}) > 1:
            goals |= dict.fromkeys(places, graph.equations[places[0]].invars[0])
    if not goals:
        return graph
    made_at = {var: place for place, x in enumerate(graph.equations) for var in x.outvars}

    def turn(place: int) -> tuple[int, ...]:
        """A slice comes right after its stack, which may itself be such a slice."""
        if place not in goals:
            return (place,)
        return *turn(made_at.get(goals[place], -1)), place

    order = sorted(range(len(graph.equations)), key=turn)
    return replace(graph, equations=tuple(graph.equations[place] for place in order))


def find_runs(graph: Graph, marked: set[Atom], fewest: float) -> list[Run]:
    """Runs of at least so many blocks, in the graph's order. Each block has a matmul."""
    is_matmul = [_multiplies(equation) for equation in graph.equations]
    if sum(is_matmul) < fewest:
        return []
    numbers: dict[Hashable, int] = {}
    free = _with_free_constants(graph)
    kinds = [numbers.setdefault(_kind(x, marked, x in free), len(numbers)) for x in graph.equations]
    runs, nonlinear = list[Run](), _nonlinear(graph, marked)
    last_read = {var: i for i, x in enumerate(graph.equations) for var in variables(x.invars)}
    for begin, end, period in sorted(_stretches(np.array(kinds), is_matmul, fewest), key=_merit):
        # Neighbouring stretches can overlap, as when both begin with the same normalization.
        first = max([begin, *(run.stop for run in runs if run.places[0] <= begin)])
        stop = min([end, *(run.places[0] for run in runs if run.places[0] > begin)])
        if stop - first < fewest * period:
            continue
        costs = _costs_of_cuts(graph, range(first, first + 2 * period), last_read, nonlinear)
        options = (range(x, stop - period + 1, period) for x in range(first, first + period))
        places = min(options, key=lambda x: (costs[x.start + period], -len(x)))
        if len(places) >= fewest and (run := _wired(graph, places, marked)):
            borders = [*run.carried, *run.shared, *run.own, *run.written]
            runs += [run] if nonlinear.isdisjoint(borders) else []
    return sorted(runs, key=lambda run: run.stop)


def _multiplies(equation: Equation) -> bool:
    return equation.primitive.name in MATMULS or any(x.contains(*MATMULS) for x in bodies(equation))


def _with_free_constants(graph: Graph) -> set[Equation]:
    """The equations whose literals may differ between blocks: integers, scales and offsets.

    Patterns cannot read a constant that has become an input. So those that they look for must be
    equal, such as the 1 in a sigmoid and the count in a mean.
    """
    found, sums = set[Equation](), set[Atom]()
    for equation in graph.equations:
        name, operands = equation.primitive.name, equation.invars
        reads_a_sum = not sums.isdisjoint(variables(operands))
        if name == "reduce_sum" or (name in _REARRANGING and reads_a_sum):
            sums.update(equation.outvars)
        is_scale = name == "mul" or (name == "div" and not isinstance(operands[0], Literal))
        is_offset = name in ("add", "sub") and not any(
            isinstance(x, Literal) and np.all(x.val == 1) for x in operands
        )
        is_whole = not any(map(is_inexact, equation.outvars)) or name == "dynamic_slice"
        if is_whole or is_offset or (is_scale and not reads_a_sum):
            found.add(equation)
    return found


def _kind(equation: Equation, marked: set[Atom], has_free_constants: bool) -> Hashable:
    steps = [equation, *(step for body in bodies(equation) for step in body.walk())]
    rules = tuple(library_function(x) for x in steps if x.primitive.name in CUSTOM_CALLS)
    if equation.effects or not _KNOWN_RULES.issuperset(rules):
        return object()
    read = (lambda constant: None) if has_free_constants else None
    return kind_of(equation, read), rules, tuple(among(equation.invars, marked))


def _stretches(
    kinds: np.ndarray, is_matmul: Sequence[bool], fewest: float
) -> Iterator[tuple[int, int, int]]:
    """The start, the stop and the period of each stretch in which the kinds repeat."""
    matmuls = np.flatnonzero(is_matmul)
    gaps = [matmuls[count:] - matmuls[:-count] for count in range(1, _MOST_MATMULS + 1)]
    periods, counts = np.unique(np.concatenate(gaps), return_counts=True)
    for period in periods[(counts >= fewest - 1) & (periods * fewest <= len(kinds))].tolist():
        repeats = np.pad(kinds[period:] == kinds[:-period], 1)
        for first, last in np.flatnonzero(np.diff(repeats)).reshape(-1, 2).tolist():
            if last + period - first >= fewest * period and any(is_matmul[first : first + period]):
                yield first, last + period, period


def _merit(stretch: tuple[int, int, int]) -> int:
    """Less is better: all but one block of a stretch are spared."""
    first, stop, period = stretch
    return period - (stop - first)


def _nonlinear(graph: Graph, marked: set[Atom]) -> set[Atom]:
    """The values that must not cross a loop's border, as they may lie inside a pattern.

    A softmax or an activation that is cut in two would lose its accurate derivatives. Patterns
    start from parameters, or from what is affine in a matmul's result, as a residual stream is.
    """
    affine, found = set[Atom](), set[Atom]()
    for equation in graph.equations:
        name, operands = equation.primitive.name, list(variables(equation.invars))
        is_square = name == "mul" and len(operands) > len(set(operands))
        if _multiplies(equation) or (name in _AFFINE and not is_square and affine & set(operands)):
            affine.update(equation.outvars)
        elif name not in _REARRANGING or not found.isdisjoint(operands):
            found.update(var for var in equation.outvars if var in marked and is_inexact(var))
    return found


def _costs_of_cuts(
    graph: Graph, places: range, last_read: dict[Atom, int], nonlinear: set[Atom]
) -> dict[int, tuple[int, int]]:
    """Before each of these equations, the nonlinear values and the bytes that a cut would pass on.

    What is made before them all, such as a slice of stacked weights, is passed on at any cut.
    """
    changes = np.zeros((len(places) + 1, 2), np.int64)
    for offset, place in enumerate(places):
        for var in filter(last_read.__contains__, graph.equations[place].outvars):
            cost = var in nonlinear, bytes_of(var)
            changes[offset + 1] += cost
            changes[min(last_read[var] + 1, places.stop) - places.start] -= cost
    return dict(zip(places, map(tuple, changes.cumsum(0).tolist()), strict=False))


def _wired(graph: Graph, places: range, marked: set[Atom]) -> Run | None:
    blocks = [list(graph.equations[place : place + places.step]) for place in places]
    constants = _name_differing_constants(blocks)
    versions: list[dict[Atom, Atom]] = [{} for _ in blocks]
    for block, version in zip(blocks, versions, strict=True):
        for model, equation in zip(blocks[1], block, strict=True):
            pairs = zip(variables(model.invars), variables(equation.invars), strict=True)
            if any(version.setdefault(name, var) is not var for name, var in pairs):
                return None
            version.update(zip(model.outvars, equation.outvars, strict=True))
    made = {var for block in blocks for equation in block for var in equation.outvars}
    results = {versions[0][var]: var for equation in blocks[1] for var in equation.outvars}
    run, inner = Run(places, blocks[1], versions, {}, [], [], [], constants), set(results.values())
    for name in (name for name in versions[1] if name not in inner):
        column = [version[name] for version in versions]
        if name in results and column[0] not in made:
            if column[1:] != [version[results[name]] for version in versions[:-1]]:
                return None
            run.carried[name] = results[name]
        elif made.isdisjoint(column):
            (run.shared if len(set(column)) == 1 else run.own).append(name)
        else:
            return None
    # Each block may get a copy of an input that only some share, such as one of two masks or tables
    # of positions. Weights, and the masks of long contexts, are left to a longer period.
    most = sum(map(bytes_of, run.carried))
    for name in run.own:
        is_copied = len({version[name] for version in versions}) < len(versions)
        if is_copied and (name in marked or bytes_of(name) > most):
            return None
    wanted = Graph((), graph.equations[run.stop :], graph.outputs).readers
    for name in results.values():
        is_read = [version[name] in wanted for version in versions]
        is_carried = name in run.carried.values()
        # A row that nothing reads would get a cotangent of zero, and 0·∞ is NaN.
        if any(is_read) and not (all(is_read) or is_carried):
            return None
        run.written.extend([name] if any(is_read[:-1]) else [])
    return run


def _name_differing_constants(blocks: list[list[Equation]]) -> dict[Atom, Atom]:
    """Puts variables in place of the literals that differ between blocks, and returns both."""
    constants, new_variable = {}, gensym()
    for number, first in enumerate(blocks[0]):
        for place in (i for i, atom in enumerate(first.invars) if isinstance(atom, Literal)):
            if len({content_of(block[number].invars[place].val) for block in blocks}) > 1:
                for block in blocks:
                    operands = list(block[number].invars)
                    literal, operands[place] = operands[place], new_variable(operands[place].aval)
                    constants[operands[place]] = literal
                    block[number] = block[number].replace(invars=operands)
    return constants
