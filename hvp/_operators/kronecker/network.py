"""A batch's forward pass with taps at its sites, and the rows that those give."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from hvp._compiler.frontend.objective import Objective, as_arguments, evaluated
from hvp._compiler.ir.graph import trace
from hvp._compiler.ir.interpreter import mark
from hvp._compiler.ir.primitives import MATMULS
from hvp._operators.kronecker import criterion, examples
from hvp._operators.kronecker.effort import LEAST_WORK
from hvp._operators.kronecker.examples import Owners, Regular, Rows
from hvp._operators.kronecker.layers import Assignment, ChangedLayerError, Layer, assign
from hvp._operators.kronecker.sites import Record, Site, SiteFinder, Weights
from hvp._operators.kronecker.tasks import Settings, Survey
from hvp._operators.kronecker.views import View
from hvp._params.space import Vector
from hvp._runtime.types import PyTree

Arrays = Sequence[jax.Array]
Slopes = dict[int, jax.Array]  # by site
Parted = Callable[[int, jax.Array], jax.Array]  # sorts the rows of a site by example

_WORK_AN_OUTPUT = 512  # multiplications, for the criterion and its samples


class Network:
    """For one shape of batch. Its methods are traced, and take the call's arrays."""

    def __init__(
        self, objective: Objective, settled: Sequence[Layer] | None, settings: Settings
    ) -> None:
        self.objective, self._call, self.settings = objective, objective.call, settings
        self.dtype = self._call.space.dtype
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
        tapped = sorted([*self.assignment.factors, *self.assignment.entrywise])
        rows = tuple(map(self._rows_of, tapped))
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
        return tuple(jnp.asarray(x).astype(self.dtype) for x in finder.outputs(graph, values))

    def pulled_back(
        self, arrays: Arrays, key: jax.Array, sites: Sequence[int], segments: set[int]
    ) -> tuple[criterion.Probed, Callable[[Vector], tuple[Slopes, Slopes]], dict[int, Record]]:
        """The curvature, the map to the sites' slopes and segments' gradients, and the records."""
        counted = self._call.counted

        def forward(taps: Slopes, leaves: dict[int, jax.Array]) -> PyTree:
            finder = SiteFinder(self._likely or 1, self._sites, taps, self.settings.is_rounded)
            changed = {counted[segment]: leaf for segment, leaf in leaves.items()}
            outputs = self._forward(finder, [changed.get(*pair) for pair in enumerate(arrays)])
            return outputs, finder.records

        def value(outputs: Vector) -> jax.Array:
            return evaluated(self.objective.criterion, [*arrays, *outputs])[0]

        taps = {number: _zero_tap(self._sites[number]) for number in sites}
        leaves = {segment: arrays[counted[segment]] for segment in segments}
        outputs, pull_back, records = jax.vjp(forward, taps, leaves, has_aux=True)
        return criterion.Probed.of(value, outputs, key), pull_back, records

    def slope_rows(self, number: int, slopes: Slopes, records: dict[int, Record]) -> jax.Array:
        """A site's slopes, or for entrywise ones their shares of the gradient, as `rows`."""
        if number not in self.assignment.entrywise:
            return self.rows(number, slopes[number])
        values = records[number].slope * slopes[number]
        values = _entrywise_rows(self._sites[number], values).astype(self.dtype)
        return values.reshape(1, -1, values.shape[-1])

    def rows(self, number: int, array: Any, scale: Any = None) -> jax.Array:
        """A site's inputs, or without `scale` its slopes, as (groups, rows, size)."""
        site, dtype = self._sites[number], self.dtype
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

    def entries(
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


def _zero_tap(site: Site) -> jax.Array:
    return jnp.zeros((*(scan.length for scan in site.scans), *site.result.shape), site.result.dtype)


def _entrywise_rows(site: Site, array: jax.Array) -> jax.Array:
    """From the shape of a site's tap to (steps, rows, size)."""
    depth = len(site.scans)
    axes = [depth + axis for axis in site.row_axes]
    steps, rows = math.prod(array.shape[:depth]), math.prod(array.shape[axis] for axis in axes)
    return jnp.moveaxis(array, axes, range(depth, depth + len(axes))).reshape(steps, rows, -1)
