"""What one batch adds to the factors, to the diagonal, and to the corrected eigenvalues."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.frontend.objective import Objective, as_arguments, evaluated
from hvp._compiler.ir.graph import trace
from hvp._compiler.ir.interpreter import mark
from hvp._compiler.ir.primitives import MATMULS
from hvp._operators.kronecker import criterion, examples
from hvp._operators.kronecker.effort import LEAST_WORK
from hvp._operators.kronecker.examples import Examples, Layout, Owners, Regular, Rows, Shape
from hvp._operators.kronecker.layers import Assignment, ChangedLayerError, Layer, assign
from hvp._operators.kronecker.sites import Record, Site, SiteFinder, Weights
from hvp._operators.kronecker.views import View
from hvp._params.space import Vector
from hvp._runtime.types import PyTree

Arrays = Sequence[jax.Array]
Bases = tuple[jax.Array | None, jax.Array | None]  # None for the axes themselves
Slopes = dict[int, jax.Array]  # by site
Parted = Callable[[int, jax.Array], jax.Array]  # sorts the rows of a site by example

_NARROWEST_IN_FLOAT16 = 64
_WORK_AN_OUTPUT = 512  # multiplications, for the criterion and its samples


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
    """What the values say of the task. All but the last are about 0 if it fits."""

    misfit: Any
    concavity: Any
    coupling: Any
    mismatches: Any  # for each site of the layout
    curved: Any  # the share of outputs that have curvature, which masked ones do not


class BatchStatistics:
    """For one shape of batch. Its methods are traced, and take the call's arrays."""

    def __init__(
        self, objective: Objective, settled: Sequence[Layer] | None, settings: Settings
    ) -> None:
        self.objective, self._call, self._settings = objective, objective.call, settings
        graph, pairs = objective.forward, zip(self._call.types, self._call.owners, strict=True)
        given = [*(kind.shape for kind, owner in pairs if owner), *(x.shape for x in graph.closure)]
        shapes = tuple(atom.aval.shape for atom in graph.outputs)
        if not any(map(math.prod, shapes)):
            raise ValueError(
                f"KFAC got a batch without examples: forward returns the shapes {list(shapes)}. "
                "Leave that batch out."
            )
        likely = examples.likely_count(shapes, given)
        try:
            self.assignment = self._assigned(settled, likely)
        except ChangedLayerError:  # A size may have matched in the first batch by chance.
            self.assignment = self._assigned(settled, None)
        self._factor_of = dict(sorted(self.assignment.factors.items()))
        rows = tuple(map(self._rows_of, sorted([*self._factor_of, *self.assignment.entrywise])))
        seen = [*(shape[:1] for shape in shapes), *given, *(x.steps + x.axes for x in rows)]
        candidates = examples.candidates(shapes, likely, {n for x in seen for n in x})
        work = graph.multiplications(MATMULS) + likely * self._call.space.size
        work += _WORK_AN_OUTPUT * sum(map(math.prod, shapes)) + LEAST_WORK
        origins = tuple(site.origin for site in self._sites)
        self.survey = Survey(shapes, tuple(candidates), self.assignment, rows, origins, work)

    def _assigned(self, settled: Sequence[Layer] | None, likely: int | None) -> Assignment:
        """Without a `likely` number of examples, entries get a site wherever they meet data."""
        self._likely, finder = likely, SiteFinder(likely or 1)
        trace(lambda *arrays: self._forward(finder, arrays), self._call.types)
        self._sites = list(finder.sites.values())
        return assign(self._call.space.segments, self._sites, finder.escaped, settled)

    def _rows_of(self, number: int) -> Rows:
        site = self._sites[number]
        lengths = tuple(scan.length for scan in site.scans)
        if number in self.assignment.entrywise:
            return Rows(number, 1, lengths, tuple(site.result.shape[i] for i in site.row_axes))
        assert site.matmul is not None
        steps = tuple(x for depth, x in enumerate(lengths) if depth not in site.origin.scans)
        return Rows(number, site.matmul.view.shape[0], steps, site.matmul.rows)

    def _forward(self, finder: SiteFinder, arrays: Arrays) -> Vector:
        graph, data = self.objective.forward.detached(), self.objective.forward.closure
        inputs = [*data, *as_arguments(self.objective.forward, arrays)]
        is_data = [True] * len(data) + [owner > 0 for owner in self._call.owners]
        # Data without the examples, such as positions, should not give a site yet.
        fits = (self._likely in x.shape[:2] if self._likely else x.ndim > 0 for x in inputs)
        flags = [x and y for x, y in zip(is_data, fits, strict=True)]
        values = mark(inputs, flags if any(flags) else is_data)
        for number, position in enumerate(self._call.counted):
            leaf = inputs[len(data) + position]
            if leaf.size:
                view = View(number, leaf.shape, leaf.shape)
                values[len(data) + position] = Weights(leaf).having(view=view)
        dtype = self._call.space.dtype
        return tuple(jnp.asarray(x).astype(dtype) for x in finder.outputs(graph, values))

    def _curvature(self, arrays: Arrays, outputs: Vector) -> criterion.Multiply:
        graph = self.objective.criterion

        def value(outputs: Vector) -> jax.Array:
            return evaluated(graph, [*arrays, *outputs])[0]

        # The Hessian is symmetric, and reverse mode takes a custom_vjp too.
        pull_back = jax.vjp(jax.grad(value), outputs)[1]
        return lambda vector: pull_back(vector)[0]

    def _pulled_back(
        self, arrays: Arrays, sites: Sequence[int], segments: set[int]
    ) -> tuple[Vector, Callable[[Vector], tuple[Slopes, Slopes]], dict[int, Record]]:
        """The outputs, the map to the sites' slopes and segments' gradients, and the records."""
        counted = self._call.counted

        def forward(taps: Slopes, leaves: dict[int, jax.Array]) -> PyTree:
            finder = SiteFinder(self._likely or 1, self._sites, taps, self._settings.is_rounded)
            changed = {counted[segment]: leaf for segment, leaf in leaves.items()}
            outputs = self._forward(finder, [changed.get(*pair) for pair in enumerate(arrays)])
            return outputs, finder.records

        taps = {number: _zero_tap(self._sites[number]) for number in sites}
        leaves = {segment: arrays[counted[segment]] for segment in segments}
        return jax.vjp(forward, taps, leaves, has_aux=True)

    def probed(
        self, arrays: Arrays, key: jax.Array, factors: list[list[jax.Array]]
    ) -> tuple[jax.Array, Slopes]:
        """An `examples.Probe`."""
        sites = [rows.site for rows in self.survey.sites]
        outputs, pull_back, records = self._pulled_back(arrays, sites, set())
        probed = criterion.Probed.of(self._curvature(arrays, outputs), outputs, key)
        one = jnp.ones((), self._call.space.dtype)
        scales = [functools.reduce(lambda a, b: jnp.tensordot(a, b, 0), x, one) for x in factors]
        slopes = pull_back(tuple(map(jnp.multiply, scales, probed.probe)))[0]
        sketches = {n: _sketch(self._slope_rows(n, slopes, records)) for n in sites}
        return probed.coupling(scales), sketches

    def sums(self, task: Task, arrays: Arrays, key: jax.Array, given: Given) -> tuple[Checks, Sums]:
        """The factors, or given bases the eigenvalues, and how well the task fits this batch."""
        held, owners, bases = task.layout.examples, dict(task.layout.owners), given.bases
        mixed, rough = task.mixed(self.survey)
        separate = [i for i in range(len(self.assignment.layers)) if i not in mixed]
        owners |= {use.site: None for layer in mixed for use in self.assignment.uses[layer]}
        entrywise = [n for n in self.assignment.entrywise if owners.get(n) is not None]
        checked = [n for n, x in owners.items() if x is not None and held.count > 1]
        outputs, pull_back, records = self._pulled_back(
            arrays, [*self._factor_of, *entrywise], {view.segment for view in rough}
        )
        probed = criterion.Probed.of(self._curvature(arrays, outputs), outputs, key)
        root = criterion.root(
            task.method, probed, held, outputs, task.passes, key, self._settings.is_entrywise
        )
        dtype = self._call.space.dtype

        def parted(site: int, rows: jax.Array) -> jax.Array:
            return examples.by_example(rows, owners[site], given.tables.get(site), held.count)

        inputs = {n: self._rows(n, records[n].operand, records[n].scale) for n in self._factor_of}
        if bases is not None:
            inputs = {n: parted(n, rows) for n, rows in inputs.items()}
            early, late = self._early_and_late(inputs, bases)
            inputs = self._rotated(inputs, early, side=0)

        def of_layers(layers: list[int], slopes: Slopes) -> Sums:
            sites = [use.site for layer in layers for use in self.assignment.uses[layer]]
            rows = {n: self._rows(n, slopes[n]) for n in sites}
            if bases is None:
                return Sums({}, self._factors(rows, {n: _largest(slopes[n]) for n in rows}), {}, {})
            rows = self._rotated({n: parted(n, x) for n, x in rows.items()}, early, side=1)
            return Sums({}, {}, {}, self._eigenvalues(layers, inputs, rows, late))

        def of_group(group: jax.Array, cotangent: Vector) -> Sums:
            chosen = jnp.arange(held.count, dtype=np.int32) % given.groups == group
            slopes, gradients = pull_back(held.scaled(chosen, cotangent))
            squares = {i: jnp.square(x.astype(dtype)) for i, x in gradients.items()}
            return of_layers(mixed, slopes)._replace(diagonal=squares)

        def of_column(number: jax.Array) -> tuple[Sums, Sums | None, PyTree]:
            cotangent, grouped = root.column(number), None
            slopes = pull_back(cotangent)[0]
            rows = {n: self._slope_rows(n, slopes, records) for n in {*entrywise, *checked}}
            parts = {n: self._entries(n, records[n], rows[n], owners[n], parted) for n in entrywise}
            sums = of_layers(separate, slopes)._replace(diagonal=self._diagonal(parts))
            if mixed or rough:
                grouped = _total(functools.partial(of_group, cotangent=cotangent), given.groups)
            # Slopes are linear in the cotangent, so one more pass tests a blend of all columns.
            share = 2 + jnp.sin(number.astype(dtype))
            blend = cotangent if checked else (), {n: _sketch(rows[n]) for n in checked}
            return sums, grouped, jax.tree.map(lambda x: share * x, blend)

        sums, grouped, (blend, plain) = _total(of_column, root.columns)
        if grouped is not None:
            sums = _with_groups(sums, grouped, rough)
        if bases is None:
            bounds = {n: _largest(records[n].operand) * _largest(records[n].scale) for n in inputs}
            sums = sums._replace(inputs=self._factors(inputs, bounds))
        coupling = zero = jnp.zeros((), dtype)
        mismatches = dict.fromkeys(owners, zero)
        if held.count > 1 and (owners or rough or task.method == "blocks"):
            coupling = probed.coupling(held.spread(given.scales, self.survey.outputs))
        slopes = pull_back(held.scaled(given.scales, blend))[0] if checked else {}
        for n in checked:
            scaled, table = _sketch(self._slope_rows(n, slopes, records)), given.tables.get(n)
            mismatches[n] = examples.mismatch(plain[n], scaled, given.scales, owners[n], table)
        ordered = jnp.array([mismatches[site] for site, _ in task.layout.owners], dtype)
        curved = sum(jnp.sum(x != 0, dtype=dtype) for x in probed.product)
        share = curved / float(self.survey.size)
        return Checks(root.misfit, root.concavity, coupling, ordered, share), sums

    def _slope_rows(self, number: int, slopes: Slopes, records: dict[int, Record]) -> jax.Array:
        """A site's slopes, or for entrywise ones their shares of the gradient, as `_rows`."""
        if number not in self.assignment.entrywise:
            return self._rows(number, slopes[number])
        values = records[number].slope * slopes[number]
        values = _entrywise_rows(self._sites[number], values).astype(self._call.space.dtype)
        return values.reshape(1, -1, values.shape[-1])

    def _rows(self, number: int, array: Any, scale: Any = None) -> jax.Array:
        """A site's inputs, or without `scale` its slopes, as (groups, rows, size)."""
        site, dtype = self._sites[number], self._call.space.dtype
        assert site.matmul is not None
        matmul, depth = site.matmul, len(site.scans)

        def arrange(array: Any, scale: Any) -> jax.Array:
            if scale is None:
                return matmul.outputs(array).astype(dtype)
            return matmul.inputs(array).astype(dtype) * jnp.asarray(scale).astype(dtype)

        for _ in site.scans:
            arrange = jax.vmap(arrange)
        array, groups = arrange(array, scale), [*site.origin.scans, depth]
        array = jnp.moveaxis(array, groups, range(len(groups)))
        return array.reshape(matmul.view.shape[0], -1, array.shape[-1])

    def _entries(
        self, number: int, record: Record, values: jax.Array, owners: Owners, parted: Parted
    ) -> Arrays:
        """Places in the leaf and what to add there, with the examples along the first axis."""
        site, values = self._sites[number], parted(number, values)
        whole, count = _zero_tap(site).shape, len(values)
        stacked = record.place.reshape(record.place.shape + (1,) * (len(whole) - record.place.ndim))
        rows = math.prod(site.result.shape[axis] for axis in site.row_axes)
        steps, distinct, size = (place := _entrywise_rows(site, stacked)).shape
        if distinct == 1 and isinstance(owners, Regular) and not rows % (count * owners.run):
            # An example's rows in one step go to the same places, and a sum beats a scatter.
            values = values.reshape(count, steps, -1, size).sum(2, keepdims=True)
            place = jnp.broadcast_to(place, values.shape)
        else:
            place = _entrywise_rows(site, jnp.broadcast_to(stacked, whole))
            place = parted(number, place.reshape(1, -1, size))
        return place.reshape(count, -1), values.reshape(count, -1)

    def _factors(self, by_site: Slopes, bounds: Slopes) -> dict[tuple[int, bool], jax.Array]:
        factors: dict[tuple[int, bool], Any] = collections.defaultdict(int)
        for site, rows in by_site.items():
            factors[self._factor_of[site]] += self._outer_products(rows, bounds[site])
        return dict(factors)

    def _outer_products(self, rows: jax.Array, bound: jax.Array) -> jax.Array:
        """No entry of the rows is larger than `bound`."""
        if rows.shape[-1] > self._settings.largest_factor:
            return self._einsum("gri,gri->gi", rows, rows)
        if not self._settings.is_rounded or rows.shape[-1] < _NARROWEST_IN_FLOAT16:
            return self._einsum("gri,grj->gij", rows, rows)
        unit = jnp.maximum(bound / 2**15, np.finfo(np.float32).tiny)
        half = (rows * (1 / unit)).astype(np.float16)
        sums = self._einsum("gri,grj->gij", half, half, preferred_element_type=np.float32)
        return sums * unit * unit

    def _early_and_late(self, inputs: Slopes, bases: list[Bases]) -> tuple[list[Bases], ...]:
        """The bases that rotate a layer's rows, and those that rotate its gradients, if cheaper."""
        assignment, early, late = self.assignment, [], []
        for layer, uses, pair in zip(assignment.layers, assignment.uses, bases, strict=True):
            sizes = [basis.shape[-1] for basis in pair if basis is not None]
            rows = sum(inputs[use.site].shape[2] for use in uses)
            entries = math.prod(layer.view.shape[1:])
            is_late = rows * sum(size**2 for size in sizes) > entries * sum(sizes)
            early.append((None, None) if is_late else pair)
            late.append(pair if is_late else (None, None))
        return early, late

    def _rotated(self, by_site: Slopes, bases: list[Bases], side: int) -> Slopes:
        rotated = {}
        for site, rows in by_site.items():
            layer, is_transposed = self._factor_of[site]
            basis = bases[layer][side ^ is_transposed]
            rotated[site] = rows if basis is None else self._einsum("egri,gij->egrj", rows, basis)
        return rotated

    def _eigenvalues(
        self, layers: list[int], inputs: Slopes, slopes: Slopes, late: list[Bases]
    ) -> Slopes:
        """The squares of the examples' gradients, in the factors' eigenvectors."""

        def gradient(bases: Bases, pairs: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
            total = functools.reduce(jnp.add, (self._einsum("gri,grj->gij", *x) for x in pairs))
            for formula, basis in zip(("gij,gik->gkj", "gij,gjk->gik"), bases, strict=True):
                total = total if basis is None else self._einsum(formula, total, basis)
            return total

        def squares(bases: Bases, pairs: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
            has_rank_one = len(pairs) == 1 and pairs[0][0].shape[2] == 1
            if has_rank_one and not jax.tree.leaves(bases):
                return self._einsum("egri,egrj->gij", *map(jnp.square, pairs[0]))
            size = pairs[0][0].shape[1] * math.prod(x.shape[-1] for x in pairs[0])
            most = self._settings.entries_at_once // size
            return _sum_of_squares(functools.partial(gradient, bases), pairs, most)

        found = {}
        for layer in layers:
            pairs = [
                (slopes[site], inputs[site]) if is_transposed else (inputs[site], slopes[site])
                for site, is_transposed in self.assignment.uses[layer]
            ]
            if pairs:
                found[layer] = squares(late[layer], pairs)
        return found

    def _diagonal(self, parts: dict[int, Arrays]) -> dict[int, jax.Array]:
        by_segment = collections.defaultdict(list)
        for number, part in parts.items():
            by_segment[self._sites[number].origin.segment].append(part)

        def squares(shape: tuple[int, ...], parts: Sequence[Arrays]) -> jax.Array:
            def gradient(parts: Sequence[Arrays]) -> jax.Array:
                flat = jnp.zeros(math.prod(shape), self._call.space.dtype)
                for index, values in parts:
                    flat = flat.at[index].add(values)
                return flat.reshape(shape)

            most = self._settings.entries_at_once // math.prod(shape)
            return _sum_of_squares(gradient, parts, most)

        segments = self._call.space.segments
        return {i: squares(segments[i].shape, parts) for i, parts in by_segment.items()}

    def _einsum(self, formula: str, *operands: jax.Array, **options: Any) -> jax.Array:
        precision = "default" if self._settings.is_rounded else "highest"
        return jnp.einsum(formula, *operands, precision=precision, **options)


def _largest(array: Any) -> jax.Array:
    """The largest magnitude. Indices, and a bias's missing input, become zeros and ones."""
    if array is None or not jnp.issubdtype(jnp.result_type(array), jnp.floating):
        return jnp.ones((), np.float32)
    return jnp.max(jnp.abs(array), initial=0).astype(np.float32)


def _zero_tap(site: Site) -> jax.Array:
    return jnp.zeros((*(scan.length for scan in site.scans), *site.result.shape), site.result.dtype)


def _entrywise_rows(site: Site, array: jax.Array) -> jax.Array:
    """From the shape of a site's tap to (steps, rows, size)."""
    depth = len(site.scans)
    axes = [depth + axis for axis in site.row_axes]
    steps, rows = math.prod(array.shape[:depth]), math.prod(array.shape[axis] for axis in axes)
    return jnp.moveaxis(array, axes, range(depth, depth + len(axes))).reshape(steps, rows, -1)


def _sketch(rows: jax.Array) -> jax.Array:
    """One number for each row. The weights are irregular, so that a row's entries do not cancel."""
    weights = np.random.default_rng(0).standard_normal(rows.shape[-1]).astype(rows.dtype)
    return jnp.einsum("gri,i->gr", rows, weights, precision="highest")


def _with_groups(sums: Sums, grouped: Sums, rough: Sequence[View]) -> Sums:
    diagonal = dict(sums.diagonal)
    for view in rough:
        found = grouped.diagonal[view.segment], diagonal.get(view.segment, 0)
        diagonal[view.segment] = jnp.where(view.covered(), *found)
    return Sums({}, sums.slopes | grouped.slopes, diagonal, sums.eigenvalues | grouped.eigenvalues)


def _sum_of_squares(gradient: Callable[[Any], Any], by_example: PyTree, most: int) -> Any:
    """Of the examples' gradients, at most so many at a time."""
    count = len(jax.tree.leaves(by_example)[0])
    most = max(1, min(count, most))
    width = max(x for x in range(1, most + 1) if count % x == 0)
    chunks = jax.tree.map(lambda x: x.reshape(count // width, width, *x.shape[1:]), by_example)

    def of_chunk(number: jax.Array) -> jax.Array:
        return jnp.square(jax.vmap(gradient)(jax.tree.map(lambda x: x[number], chunks))).sum(0)

    return _total(of_chunk, count // width)


def _total(function: Callable[[jax.Array], PyTree], count: int | jax.Array) -> Any:
    """The sum of a function over the numbers below `count`. It is traced once."""
    first: Any = np.zeros((), np.int32)
    if isinstance(count, int) and count == 1:
        return function(first)
    traced = jax.jit(function)
    zeros = jax.tree.map(jnp.zeros_like, traced.eval_shape(first))

    def add(number: jax.Array, sums: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, sums, traced(number))

    return jax.lax.fori_loop(first, jnp.asarray(count, np.int32), add, zeros)
