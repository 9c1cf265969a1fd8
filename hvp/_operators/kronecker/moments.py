"""Second moments of the sites' rows: the factors, and the squares of the examples' gradients."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators.kronecker.network import Arrays, Slopes
from hvp._operators.kronecker.tasks import Bases, Settings, Survey
from hvp._runtime.types import PyTree

_NARROWEST_IN_FLOAT16 = 64


class Moments:
    def __init__(self, survey: Survey, settings: Settings) -> None:
        self._assignment, self._factor_of = survey.assignment, survey.assignment.factors
        self._origins, self._settings = survey.origins, settings

    def factors(self, by_site: Slopes, bounds: Slopes) -> dict[tuple[int, bool], jax.Array]:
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

    def early_and_late(self, inputs: Slopes, bases: list[Bases]) -> tuple[list[Bases], ...]:
        """The bases that rotate a layer's rows, and those that rotate its gradients, if cheaper."""
        assignment, early, late = self._assignment, [], []
        for layer, uses, pair in zip(assignment.layers, assignment.uses, bases, strict=True):
            sizes = [basis.shape[-1] for basis in pair if basis is not None]
            rows = sum(inputs[use.site].shape[2] for use in uses)
            entries = math.prod(layer.view.shape[1:])
            is_late = rows * sum(size**2 for size in sizes) > entries * sum(sizes)
            early.append((None, None) if is_late else pair)
            late.append(pair if is_late else (None, None))
        return early, late

    def rotated(self, by_site: Slopes, bases: list[Bases], side: int) -> Slopes:
        rotated = {}
        for site, rows in by_site.items():
            layer, is_transposed = self._factor_of[site]
            basis = bases[layer][side ^ is_transposed]
            rotated[site] = rows if basis is None else self._einsum("egri,gij->egrj", rows, basis)
        return rotated

    def eigenvalues(
        self, layers: list[int], inputs: Slopes, slopes: Slopes, late: list[Bases]
    ) -> Slopes:
        """The squares of the examples' gradients, in the factors' eigenvectors."""

        def gradient(bases: Bases, pairs: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
            found = functools.reduce(jnp.add, (self._einsum("gri,grj->gij", *x) for x in pairs))
            for formula, basis in zip(("gij,gik->gkj", "gij,gjk->gik"), bases, strict=True):
                found = found if basis is None else self._einsum(formula, found, basis)
            return found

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
                for site, is_transposed in self._assignment.uses[layer]
            ]
            if pairs:
                found[layer] = squares(late[layer], pairs)
        return found

    def diagonal(self, parts: dict[int, Arrays]) -> dict[int, jax.Array]:
        by_leaf = collections.defaultdict(list)
        for number, part in parts.items():
            by_leaf[self._origins[number].segment, self._origins[number].leaf_shape].append(part)

        def squares(shape: tuple[int, ...], parts: Sequence[Arrays]) -> jax.Array:
            def gradient(parts: Sequence[Arrays]) -> jax.Array:
                flat = jnp.zeros(math.prod(shape), parts[0][1].dtype)
                for index, values in parts:
                    flat = flat.at[index].add(values)
                return flat.reshape(shape)

            most = self._settings.entries_at_once // math.prod(shape)
            return _sum_of_squares(gradient, parts, most)

        return {segment: squares(shape, parts) for (segment, shape), parts in by_leaf.items()}

    def _einsum(self, formula: str, *operands: jax.Array, **options: Any) -> jax.Array:
        precision = "default" if self._settings.is_rounded else "highest"
        return jnp.einsum(formula, *operands, precision=precision, **options)


def _sum_of_squares(gradient: Callable[[Any], Any], by_example: PyTree, most: int) -> Any:
    """Of the examples' gradients, at most so many at a time."""
    count = len(jax.tree.leaves(by_example)[0])
    most = max(1, min(count, most))
    width = max(x for x in range(1, most + 1) if count % x == 0)
    chunks = jax.tree.map(lambda x: x.reshape(count // width, width, *x.shape[1:]), by_example)

    def of_chunk(number: jax.Array) -> jax.Array:
        return jnp.square(jax.vmap(gradient)(jax.tree.map(lambda x: x[number], chunks))).sum(0)

    return total(of_chunk, count // width)


def total(function: Callable[[jax.Array], PyTree], count: int | jax.Array) -> Any:
    """The sum of a function over the numbers below `count`. It is traced once."""
    first: Any = np.zeros((), np.int32)
    if isinstance(count, int) and count == 1:
        return function(first)
    traced = jax.jit(function)
    zeros = jax.tree.map(jnp.zeros_like, traced.eval_shape(first))

    def add(number: jax.Array, sums: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, sums, traced(number))

    return jax.lax.fori_loop(first, jnp.asarray(count, np.int32), add, zeros)
