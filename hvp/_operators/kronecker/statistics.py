"""What one batch adds to the factors, to the diagonal, and to the corrected eigenvalues."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators.kronecker import criterion, examples
from hvp._operators.kronecker.moments import Moments, total
from hvp._operators.kronecker.network import Arrays, Network, Slopes
from hvp._operators.kronecker.tasks import Checks, Given, Sums, Task
from hvp._operators.kronecker.views import View
from hvp._params.space import Vector
from hvp._runtime.types import PyTree


def probe(
    network: Network, arrays: Arrays, key: jax.Array, factors: list[list[jax.Array]]
) -> tuple[jax.Array, Slopes]:
    """An `examples.Probe`."""
    sites = [rows.site for rows in network.survey.sites]
    probed, pull_back, records = network.pulled_back(arrays, key, sites, set())
    one = jnp.ones((), network.dtype)
    scales = [functools.reduce(lambda a, b: jnp.tensordot(a, b, 0), x, one) for x in factors]
    slopes = pull_back(tuple(map(jnp.multiply, scales, probed.probe)))[0]
    sketches = {n: _sketch(network.slope_rows(n, slopes, records)) for n in sites}
    return probed.coupling(scales), sketches


def batch_sums(
    network: Network, task: Task, arrays: Arrays, key: jax.Array, given: Given
) -> tuple[Checks, Sums]:
    """The factors, or given bases the eigenvalues, and how well the task fits this batch."""
    held, owners, bases = task.layout.examples, dict(task.layout.owners), given.bases
    survey, assignment, dtype = network.survey, network.assignment, network.dtype
    moments, factored = Moments(survey, network.settings), sorted(assignment.factors)
    mixed, rough = task.mixed(survey)
    separate = [i for i in range(len(assignment.layers)) if i not in mixed]
    owners |= {use.site: None for layer in mixed for use in assignment.uses[layer]}
    entrywise = [n for n in assignment.entrywise if owners.get(n) is not None]
    checked = [n for n, x in owners.items() if x is not None and held.count > 1]
    tapped, segments = [*factored, *entrywise], {view.segment for view in rough}
    probed, pull_back, records = network.pulled_back(arrays, key, tapped, segments)
    root = criterion.root(task.method, probed, held, task.passes, network.settings.is_entrywise)

    def parted(site: int, rows: jax.Array) -> jax.Array:
        return examples.by_example(rows, owners[site], given.tables.get(site), held.count)

    inputs = {n: network.rows(n, records[n].operand, records[n].scale) for n in factored}
    if bases is not None:
        inputs = {n: parted(n, rows) for n, rows in inputs.items()}
        early, late = moments.early_and_late(inputs, bases)
        inputs = moments.rotated(inputs, early, side=0)

    def of_layers(layers: list[int], slopes: Slopes) -> Sums:
        sites = [use.site for layer in layers for use in assignment.uses[layer]]
        rows = {n: network.rows(n, slopes[n]) for n in sites}
        if bases is None:
            return Sums({}, moments.factors(rows, {n: _largest(slopes[n]) for n in rows}), {}, {})
        rows = moments.rotated({n: parted(n, x) for n, x in rows.items()}, early, side=1)
        return Sums({}, {}, {}, moments.eigenvalues(layers, inputs, rows, late))

    def of_group(group: jax.Array, cotangent: Vector) -> Sums:
        chosen = jnp.arange(held.count, dtype=np.int32) % given.groups == group
        slopes, gradients = pull_back(held.scaled(chosen, cotangent))
        squares = {i: jnp.square(x.astype(dtype)) for i, x in gradients.items()}
        return of_layers(mixed, slopes)._replace(diagonal=squares)

    def of_column(number: jax.Array) -> tuple[Sums, Sums | None, PyTree]:
        cotangent, grouped = root.column(number), None
        slopes = pull_back(cotangent)[0]
        rows = {n: network.slope_rows(n, slopes, records) for n in {*entrywise, *checked}}
        parts = {n: network.entries(n, records[n], rows[n], owners[n], parted) for n in entrywise}
        sums = of_layers(separate, slopes)._replace(diagonal=moments.diagonal(parts))
        if mixed or rough:
            grouped = total(functools.partial(of_group, cotangent=cotangent), given.groups)
        # Slopes are linear in the cotangent, so one more pass tests a blend of all columns.
        share = 2 + jnp.sin(number.astype(dtype))
        blend = cotangent if checked else (), {n: _sketch(rows[n]) for n in checked}
        return sums, grouped, jax.tree.map(lambda x: share * x, blend)

    sums, grouped, (blend, plain) = total(of_column, root.columns)
    if grouped is not None:
        sums = _with_groups(sums, grouped, rough)
    if bases is None:
        bounds = {n: _largest(records[n].operand) * _largest(records[n].scale) for n in inputs}
        sums = sums._replace(inputs=moments.factors(inputs, bounds))
    coupling = zero = jnp.zeros((), dtype)
    mismatches = dict.fromkeys(owners, zero)
    if held.count > 1 and (owners or rough or task.method == "blocks"):
        coupling = probed.coupling(held.spread(given.scales, survey.outputs))
    slopes = pull_back(held.scaled(given.scales, blend))[0] if checked else {}
    for n in checked:
        scaled, table = _sketch(network.slope_rows(n, slopes, records)), given.tables.get(n)
        mismatches[n] = examples.mismatch(plain[n], scaled, given.scales, owners[n], table)
    ordered = jnp.array([mismatches[site] for site, _ in task.layout.owners], dtype)
    curved = sum(jnp.sum(x != 0, dtype=dtype) for x in probed.product)
    share = curved / float(survey.size)
    is_finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves((sums, root.misfit))])
    return Checks(root.misfit, root.concavity, coupling, ordered, share, is_finite.all()), sums


def _largest(array: Any) -> jax.Array:
    """The largest magnitude. Indices, and a bias's missing input, become zeros and ones."""
    if array is None or not jnp.issubdtype(jnp.result_type(array), jnp.floating):
        return jnp.ones((), np.float32)
    return jnp.max(jnp.abs(array), initial=0).astype(np.float32)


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
