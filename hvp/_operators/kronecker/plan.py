"""How `KFAC` treats each leaf, in words."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hvp._operators.kronecker.layers import Layer, Use
from hvp._operators.kronecker.tasks import Survey, Task
from hvp._params.space import Space


@dataclass(frozen=True, repr=False)
class KroneckerPlan:
    """`leaves` pairs each leaf's path with its treatment, so `dict(plan.leaves)` looks one up."""

    summary: str
    leaves: tuple[tuple[str, str], ...]

    def __repr__(self) -> str:
        rows = [(path or "params", text) for path, text in self.leaves]
        width = max(len(path) for path, _ in rows)
        return "\n".join([self.summary, *(f"  {path:{width}}  {text}" for path, text in rows)])


class Treatment(NamedTuple):
    """What was done with a batch in one pass."""

    survey: Survey
    task: Task
    groups: int  # of examples, where one backward pass cannot tell them apart


def describe(
    space: Space, treatments: Sequence[Treatment], largest_factor: int, corrected: bool
) -> KroneckerPlan:
    # By layer and by segment, the numbers of groups in which examples had to share a pass.
    layers, diagonals, mixing = dict[int, set[int]](), dict[int, set[int]](), set[int]()
    for survey, task, groups in treatments:
        shared = {groups} if groups < task.layout.examples.count else set()
        mixed, views = task.mixed(survey)
        for number in mixed:
            layers.setdefault(number, set()).update(shared)
        for view in views:
            diagonals.setdefault(view.segment, set()).update(shared)
        mixing |= {view.segment for view in views if view not in survey.assignment.rough}
    first, left = treatments[0].survey.assignment, [segment.size for segment in space.segments]
    texts = [collections.Counter[str]() for _ in space.segments]
    for number, (layer, uses) in enumerate(zip(first.layers, first.uses, strict=True)):
        how = _of_groups(layers[number], is_mixing=True) if number in layers else ""
        if number in layers and not corrected:
            how += ", which plain KFAC approximates as independent"
        texts[layer.view.segment][_of_layer(layer, uses, largest_factor) + how] += 1
        left[layer.view.segment] -= math.prod(layer.view.shape)
    for number, size in enumerate(left):
        if size or not texts[number]:
            how = _of_groups(diagonals[number], number in mixing) if number in diagonals else ""
            texts[number][f"diagonal{how}"] += 1
    joined = ("; ".join(x if n == 1 else f"{x} (×{n})" for x, n in t.items()) for t in texts)
    tasks = [treatment.task for treatment in treatments]
    if samples := {task.passes for task in tasks if task.method != "blocks"}:
        curvature = f"from {_counted(samples, 'sample')}"
    elif any([*layers.values(), *diagonals.values()]):
        curvature = "approximated with random signs where examples share a group"
    else:
        curvature = "taken exactly"
    summary = f"{'EKFAC' if corrected else 'KFAC'}, with the criterion's curvature {curvature}"
    if any(task.layout.is_coupled for task in tasks):
        summary += ". It couples the examples, so a batch counts as one"
    paths = (segment.path for segment in space.segments)
    return KroneckerPlan(summary, tuple(zip(paths, joined, strict=True)))


def _of_groups(shared: set[int], is_mixing: bool) -> str:
    how = "from groups of one example"
    if shared:
        how = f"approximated from {_counted(shared, 'group')} of examples a batch"
    return f", {how}" + ", as examples mix in its rows" * is_mixing


def _counted(numbers: set[int], noun: str) -> str:
    span = " to ".join(map(str, sorted({min(numbers), max(numbers)})))
    return f"{span} {noun}" + "s" * (max(numbers) > 1)


def _of_layer(layer: Layer, uses: Sequence[Use], largest: int) -> str:
    groups, *sides = layer.view.shape
    sides = sides[1:] if layer.kind == "bias" else sides
    factors = " ⊗ ".join(f"{size} diagonal" if size > largest else str(size) for size in sides)
    notes = [f"{groups} blocks"] * (groups > 1) + [f"used {len(uses)} times"] * (len(uses) > 1)
    return ", ".join([f"{layer.kind} {factors}", *notes])
