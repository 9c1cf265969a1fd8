"""What the program for one batch is asked, is given, and returns."""

import collections
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from hvp._operators.kronecker import criterion
from hvp._operators.kronecker.examples import Examples, Layout, Rows, Shape
from hvp._operators.kronecker.layers import Assignment
from hvp._operators.kronecker.views import View

Bases = tuple[jax.Array | None, jax.Array | None]  # None for the axes themselves


class Settings(NamedTuple):
    samples: int | None
    largest_factor: int
    is_rounded: bool  # whether matmuls may take operands of ten bits, as TF32 and float16 have
    entries_at_once: int = 2**26  # of examples' gradients
    is_entrywise: bool = False  # whether small entries must be as accurate as large ones


class Sums(NamedTuple):
    """Over the rows of a batch. A dictionary of factors is by layer and by orientation."""

    inputs: dict[tuple[int, bool], jax.Array]
    slopes: dict[tuple[int, bool], jax.Array]
    diagonal: dict[int, jax.Array]  # by segment
    eigenvalues: dict[int, jax.Array]  # by layer


@dataclass(frozen=True)
class Survey:
    """What is known of a batch before anything runs."""

    outputs: tuple[Shape, ...]
    candidates: tuple[Examples, ...]
    assignment: Assignment
    sites: tuple[Rows, ...]
    origins: tuple[View, ...]  # by site
    work: int  # about how many multiplications a backward pass takes

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.outputs))

    @property
    def output_rows(self) -> int:
        return sum(math.prod(shape[:-1] or shape) for shape in self.outputs)

    def rows_by_factor(self) -> collections.Counter[tuple[int, bool]]:
        rows = collections.Counter[tuple[int, bool]]()
        totals = {x.site: x.total for x in self.sites}
        for site, factor in self.assignment.factors.items():
            rows[factor] += totals[site]
        return rows


class Task(NamedTuple):
    """What the program for one batch computes."""

    method: criterion.Method
    passes: int  # for the criterion's curvature
    layout: Layout  # with only the sites whose sums depend on the rows' owners
    has_diagonal: bool

    def mixed(self, survey: Survey) -> tuple[list[int], list[View]]:
        """The layers, and the entries of the diagonal, that need a pass for each group."""
        assignment = survey.assignment
        shared = {site for site, owners in self.layout.owners if owners is None}
        layers = [i for i, uses in enumerate(assignment.uses) if shared & {x.site for x in uses}]
        views = [survey.origins[site] for site in assignment.entrywise if site in shared]
        return layers, [*assignment.rough, *views] if self.has_diagonal else []


class Given(NamedTuple):
    """The program's inputs beside the call's arrays."""

    bases: list[Bases] | None  # for the eigenvalues, in place of the factors
    tables: dict[int, Any]  # by site
    scales: Any  # for each example, to test the layout
    groups: Any  # of examples


class Checks(NamedTuple):
    """What the values say of the task. The first four are about 0 if it fits."""

    misfit: Any
    concavity: Any
    coupling: Any
    mismatches: Any  # for each site of the layout
    curved: Any  # the share of outputs that have curvature, which masked ones do not
    is_finite: Any  # whether the sums and the misfit are
