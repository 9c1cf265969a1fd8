"""What one batch adds to the factors, to the diagonal, and to the corrected eigenvalues."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.ir.graph import trace
from hvp._compiler.ir.interpreter import Value, arrays_of, mark
from hvp._compiler.rewrites import PATTERN_RULES
from hvp._compiler.rewrites.substitution import Substituter
from hvp._compiler.tracing.objective import Objective, as_inputs
from hvp._operators.kronecker import criterion
from hvp._operators.kronecker.layers import Layer, assign
from hvp._operators.kronecker.sites import Record, Site, SiteFinder, Weights, example_axis
from hvp._operators.kronecker.views import View
from hvp._params.space import Vector
from hvp._runtime.types import PyTree

Arrays = Sequence[jax.Array]
Bases = tuple[jax.Array | None, jax.Array | None]  # None for the axes themselves
Slopes = dict[int, jax.Array]  # by site

MOST_GROUPS = 16  # of examples, for a rough diagonal
_ENTRIES_AT_ONCE = 2**26  # of examples' gradients
_NARROWEST_IN_FLOAT16 = 64


class Settings(NamedTuple):
    samples: int | None
    largest_factor: int
    is_rounded: bool  # whether matmuls may take operands of ten bits, as TF32 and float16 have


class Sums(NamedTuple):
    """Over the rows of a batch. A dictionary of factors is by layer and by orientation."""

    inputs: dict[tuple[int, bool], jax.Array]
    slopes: dict[tuple[int, bool], jax.Array]
    diagonal: dict[int, jax.Array]  # by segment
    eigenvalues: dict[int, jax.Array]  # by layer


class BatchStatistics:
    """For one shape of batch. Its methods are traced, and take the call's arrays."""

    def __init__(
        self, objective: Objective, settled: Sequence[Layer] | None, settings: Settings
    ) -> None:
        self._objective, self._call, self._settings = objective, objective.call, settings
        shapes = [atom.aval.shape for atom in objective.graphs[0][0].outputs]
        self.examples = _count_examples(shapes, self._given_shapes())
        self.methods = criterion.methods(shapes, self.examples, settings.samples)
        finder = SiteFinder(self.examples)
        trace(lambda *arrays: self._forward(finder, arrays), self._call.types)
        self._sites = list(finder.sites.values())
        self.assignment = assign(self._call.space.segments, self._sites, finder.escaped, settled)
        self.rows: collections.Counter[tuple[int, bool]] = collections.Counter()
        for number, uses in enumerate(self.assignment.uses):
            for site, is_transposed in uses:
                self.rows[number, is_transposed] += _count_rows(self._sites[site])

    def _given_shapes(self) -> list[tuple[int, ...]]:
        pairs = zip(self._call.types, self._call.owners, strict=True)
        closed_over = [x.shape for x in self._objective.graphs[0][1]]
        return [*(kind.shape for kind, owner in pairs if owner), *closed_over]

    def _forward(self, finder: SiteFinder, arrays: Arrays) -> Vector:
        traced = graph, data = self._objective.graphs[0]
        inputs = as_inputs(traced, arrays)
        is_data = [True] * len(data) + [owner > 0 for owner in self._call.owners]
        flags = [x and self.examples in y.shape[:2] for x, y in zip(is_data, inputs, strict=True)]
        values = mark(inputs, flags if any(flags) else is_data)
        for number, position in enumerate(self._call.counted):
            leaf = inputs[len(data) + position]
            if leaf.size:
                view = View(number, leaf.shape, leaf.shape)
                values[len(data) + position] = Weights(leaf).having(view=view)
        dtype = self._call.space.dtype
        return tuple(jnp.asarray(x).astype(dtype) for x in finder.outputs(graph, values))

    def _curvature(self, arrays: Arrays, outputs: Vector) -> criterion.Multiply:
        traced = graph, _ = self._objective.graphs[1]

        def value(outputs: Vector) -> jax.Array:
            inputs = as_inputs(traced, [*arrays, *outputs])
            fixed, moving = inputs[: -len(outputs)], inputs[-len(outputs) :]
            values = [*map(Value, fixed), *(Value(x, True) for x in moving)]
            return arrays_of(Substituter(PATTERN_RULES).run(graph, values))[0]

        # The Hessian is symmetric, and reverse mode takes a custom_vjp too.
        pull_back = jax.vjp(jax.grad(value), outputs)[1]
        return lambda vector: pull_back(vector)[0]

    def sums(
        self, method: criterion.Method, arrays: Arrays, key: jax.Array, bases: list[Bases] | None
    ) -> tuple[jax.Array, Sums]:
        """The root's misfit and concavity, and the factors, or given `bases` the eigenvalues."""
        assignment, counted = self.assignment, self._call.counted
        tapped = [use.site for uses in assignment.uses for use in uses]
        tapped += assignment.entrywise if bases is None else ()
        rough = {view.segment for view in assignment.rough} if bases is None else set()

        def forward(taps: Slopes, leaves: dict[int, jax.Array]) -> PyTree:
            finder = SiteFinder(self.examples, self._sites, taps, self._settings.is_rounded)
            changed = {counted[segment]: leaf for segment, leaf in leaves.items()}
            outputs = self._forward(finder, [changed.get(*pair) for pair in enumerate(arrays)])
            return outputs, finder.records

        taps = {number: _zero_tap(self._sites[number]) for number in tapped}
        leaves = {segment: arrays[counted[segment]] for segment in rough}
        outputs, pull_back, records = jax.vjp(forward, taps, leaves, has_aux=True)
        multiply, samples = self._curvature(arrays, outputs), self._settings.samples or 1
        root = criterion.root(method, multiply, outputs, self.examples, samples, key)
        given = {n: records[n] for n in taps if self._is_factored(n)}
        inputs = {n: self._rows(n, x.operand, x.scale) for n, x in given.items()}

        def of_column(number: jax.Array) -> Sums:
            cotangent = root.column(number)
            slopes = pull_back(cotangent)[0]
            rows = {n: self._rows(n, slopes[n]) for n in inputs}
            if bases is not None:
                return Sums({}, {}, {}, self._eigenvalues(rotated, rows, early, late))
            diagonal = self._diagonal(records, slopes)
            if rough:
                diagonal = self._with_rough(diagonal, lambda s: pull_back(s)[1], cotangent)
            factors = self._factors(rows, {n: _largest(slopes[n]) for n in rows})
            return Sums({}, factors, diagonal, {})

        if bases is not None:
            early, late = self._early_and_late(inputs, bases)
            rotated = self._rotated(inputs, early, side=0)
        sums = _total(of_column, jnp.arange(root.columns))
        if bases is None:
            bounds = {n: _largest(x.operand) * _largest(x.scale) for n, x in given.items()}
            sums = sums._replace(inputs=self._factors(inputs, bounds))
        return jnp.stack([root.misfit, root.concavity]), sums

    def _is_factored(self, site: int) -> bool:
        return self._sites[site].matmul is not None and site not in self.assignment.entrywise

    def _rows(self, number: int, array: Any, scale: Any = None) -> jax.Array:
        """A site's inputs, or without `scale` its slopes, as (examples, groups, rows, size)."""
        site, dtype = self._sites[number], self._call.space.dtype
        assert site.matmul is not None
        matmul, depth = site.matmul, len(site.scans)

        def arrange(array: Any, scale: Any) -> jax.Array:
            if scale is None:
                return matmul.outputs(array).astype(dtype)
            return matmul.inputs(array).astype(dtype) * jnp.asarray(scale).astype(dtype)

        for _ in site.scans:
            arrange = jax.vmap(arrange)
        # With the groups last but one, the axes are numbered as for `example_axis`.
        array = jnp.moveaxis(arrange(array, scale), depth, -2)
        allowed = range(1 if matmul.has_examples_first else len(matmul.rows))
        axis = example_axis(site.scans, site.origin, matmul.rows, allowed, self.examples)
        groups = [*site.origin.scans, array.ndim - 2]
        rows = sorted(set(range(array.ndim - 1)) - set(groups), key=lambda x: (x != axis, x))
        count = 1 if axis is None else self.examples
        array = array.transpose(*groups, *rows, array.ndim - 1)
        return array.reshape(matmul.view.shape[0], count, -1, array.shape[-1]).swapaxes(0, 1)

    def _factors(self, by_site: Slopes, bounds: Slopes) -> dict[tuple[int, bool], jax.Array]:
        factors: dict[tuple[int, bool], Any] = collections.defaultdict(int)
        for layer, uses in enumerate(self.assignment.uses):
            for site, is_transposed in uses:
                factors[layer, is_transposed] += self._outer_products(by_site[site], bounds[site])
        return dict(factors)

    def _outer_products(self, rows: jax.Array, bound: jax.Array) -> jax.Array:
        """No entry of the rows is larger than `bound`."""
        if rows.shape[-1] > self._settings.largest_factor:
            return self._einsum("egri,egri->gi", rows, rows)
        if not self._settings.is_rounded or rows.shape[-1] < _NARROWEST_IN_FLOAT16:
            return self._einsum("egri,egrj->gij", rows, rows)
        unit = jnp.maximum(bound / 2**15, np.finfo(np.float32).tiny)
        half = (rows * (1 / unit)).astype(np.float16)
        sums = self._einsum("egri,egrj->gij", half, half, preferred_element_type=np.float32)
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
        for uses, pair in zip(self.assignment.uses, bases, strict=True):
            for site, is_transposed in uses:
                rows, basis = by_site[site], pair[side ^ is_transposed]
                rotated[site] = (
                    rows if basis is None else self._einsum("egri,gij->egrj", rows, basis)
                )
        return rotated

    def _eigenvalues(
        self, inputs: Slopes, slopes: Slopes, early: list[Bases], late: list[Bases]
    ) -> Slopes:
        """The squares of the examples' gradients, in the factors' eigenvectors."""
        slopes = self._rotated(slopes, early, side=1)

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
            return _sum_of_squares(functools.partial(gradient, bases), pairs, size)

        found: dict[int, Any] = {}
        for layer, uses in enumerate(self.assignment.uses):
            by_count = collections.defaultdict(list)
            for site, is_transposed in uses:
                pair = inputs[site], slopes[site]
                by_count[len(pair[0])].append(pair[::-1] if is_transposed else pair)
            if by_count:
                found[layer] = sum(squares(late[layer], pairs) for pairs in by_count.values())
        return found

    def _diagonal(self, records: dict[int, Record], slopes: Slopes) -> dict[int, jax.Array]:
        by_segment = collections.defaultdict(list)
        for number in self.assignment.entrywise:
            site = self._sites[number]
            part = _by_example(site, records[number], slopes[number], self.examples)
            by_segment[site.origin.segment].append(part)

        def squares(shape: tuple[int, ...], parts: Sequence[Arrays]) -> jax.Array:
            def gradient(parts: Sequence[Arrays]) -> jax.Array:
                flat = jnp.zeros(math.prod(shape), self._call.space.dtype)
                for index, values in parts:
                    flat = flat.at[index].add(values.astype(flat.dtype))
                return flat.reshape(shape)

            return _sum_of_squares(gradient, parts, math.prod(shape))

        segments = self._call.space.segments
        return {i: squares(segments[i].shape, parts) for i, parts in by_segment.items()}

    def _with_rough(
        self, diagonal: Slopes, gradient: Callable[[Vector], Slopes], cotangent: Vector
    ) -> Slopes:
        count, dtype = min(self.examples, MOST_GROUPS), self._call.space.dtype

        def of_group(group: jax.Array) -> Slopes:
            chosen = (jnp.arange(self.examples) % count == group)[:, None]
            parts = (jnp.where(chosen, x.reshape(self.examples, -1), 0) for x in cotangent)
            shaped = tuple(x.reshape(y.shape) for x, y in zip(parts, cotangent, strict=True))
            return jax.tree.map(lambda x: jnp.square(x.astype(dtype)), gradient(shaped))

        rough, diagonal = _total(of_group, jnp.arange(count)), dict(diagonal)
        for view in self.assignment.rough:
            found = rough[view.segment], diagonal.get(view.segment, 0)
            diagonal[view.segment] = jnp.where(view.covered(), *found)
        return diagonal

    def _einsum(self, formula: str, *operands: jax.Array, **options: Any) -> jax.Array:
        precision = "default" if self._settings.is_rounded else "highest"
        return jnp.einsum(formula, *operands, precision=precision, **options)


def _largest(array: Any) -> jax.Array:
    """The largest magnitude. Indices, and a bias's missing input, become zeros and ones."""
    if array is None or not jnp.issubdtype(jnp.result_type(array), jnp.floating):
        return jnp.ones((), np.float32)
    return jnp.max(jnp.abs(array), initial=0).astype(np.float32)


def _count_examples(outputs: list[tuple[int, ...]], given: list[tuple[int, ...]]) -> int:
    """The outputs' first axis, unless that joins the examples and their tokens."""
    lengths = {shape[0] if shape else 1 for shape in outputs}
    length = math.gcd(*lengths)
    if any(shape[:1] == (length,) for shape in given):
        return length
    dividing = (
        shape[0] for shape in given if len(shape) > 1 and shape[0] and not length % shape[0]
    )
    return next(dividing, length)


def _count_rows(site: Site) -> int:
    assert site.matmul is not None
    steps = [scan.length for depth, scan in enumerate(site.scans) if depth not in site.origin.scans]
    return math.prod([*steps, *site.matmul.rows])


def _zero_tap(site: Site) -> jax.Array:
    return jnp.zeros((*(scan.length for scan in site.scans), *site.result.shape), site.result.dtype)


def _by_example(
    site: Site, record: Record, slope: jax.Array, examples: int
) -> tuple[jax.Array, jax.Array]:
    """Places in the leaf and what to add there, with the examples along the first axis."""
    values, axis = record.slope * slope, site.example_axis
    index = record.place.reshape(record.place.shape + (1,) * (values.ndim - record.place.ndim))
    summed = [i for i, size in enumerate(index.shape) if size == 1 and i != axis]
    values = values.sum(summed, keepdims=True)
    pair = jnp.broadcast_to(index, values.shape), values
    first, second = (x if axis is None else jnp.moveaxis(x, axis, 0) for x in pair)
    return first.reshape(examples, -1), second.reshape(examples, -1)


def _sum_of_squares(gradient: Callable[[Any], Any], by_example: PyTree, size: int) -> Any:
    """Of a gradient that has `size` entries for each example, a bounded number at a time."""
    count = len(jax.tree.leaves(by_example)[0])
    most = max(1, min(count, _ENTRIES_AT_ONCE // size))
    width = max(x for x in range(1, most + 1) if count % x == 0)
    chunks = jax.tree.map(lambda x: x.reshape(count // width, width, *x.shape[1:]), by_example)
    return _total(lambda chunk: jnp.square(jax.vmap(gradient)(chunk)).sum(0), chunks)


def _total(function: Callable[[Any], PyTree], stacked: PyTree) -> Any:
    """The sum of a function over the first axis, which is traced once."""
    first = jax.tree.map(lambda x: x[0], stacked)
    if len(jax.tree.leaves(stacked)[0]) == 1:
        return function(first)
    traced = jax.jit(function)
    zeros = jax.tree.map(jnp.zeros_like, traced.eval_shape(first))
    return jax.lax.scan(
        lambda sums, x: (jax.tree.map(jnp.add, sums, traced(x)), None), zeros, stacked
    )[0]
