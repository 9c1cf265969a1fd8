"""A product in float16, with a power-of-two scale for each tensor.

float16 has TF32's mantissa but a narrow range. The scales are fixed at linearization, from products
with Gaussian probes z. A tangent entry is a·v for some a, so over all unit vectors v it is at most
‖a‖, which is the typical size of a·z. Each vector is normalized, and the probes' magnitudes then
bound every tangent.

Only storage is narrowed: matmuls accumulate, and everything else computes, in float32. A value in
an open loop has one scale for all steps.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.ir.graph import Atom, Equation, Graph, size_of, trace_closed, types_of
from hvp._compiler.ir.interpreter import Known, evaluate_in, lookup
from hvp._compiler.ir.loops import Loop, dependents_in_loops, flat_equations
from hvp._compiler.ir.primitives import ATTENTION
from hvp._compiler.passes.stage.half_run import HalfRun
from hvp._compiler.passes.stage.scales import Scaling, Sites, find_sites
from hvp._params import vectors


class Narrowed(NamedTuple):
    measuring: Graph  # residuals, vector -> the magnitudes, and the product in true float32
    half: Graph  # residuals, scales, a factor, vector -> the product in float16, times the factor
    scaling: Scaling


def narrow(graph: Graph, vector_count: int) -> Narrowed | None:
    """From a graph whose last inputs are the vector, and last outputs the product.

    None if no matmul can be narrowed.
    """
    residuals, vector = graph.inputs[:-vector_count], graph.inputs[-vector_count:]
    summary, product = graph.outputs[:-vector_count], graph.outputs[-vector_count:]
    tangents = dependents_in_loops(graph.equations, vector)
    sites = find_sites(list(flat_equations(graph.equations)), tangents, sum(map(size_of, vector)))
    if not sites.matmuls:
        return None

    def measure(*arrays: jax.Array) -> list[jax.Array]:
        known = dict(zip(graph.inputs, arrays, strict=True))
        found = _measuring_run(graph.equations, graph.inputs, known, sites, {})
        magnitudes = jnp.stack([found[var] for var in (*sites.roots, *sites.matmuls)])
        return [magnitudes, *(lookup(known, atom) for atom in product)]

    def in_float16(*arrays: jax.Array) -> list[jax.Array]:
        scales, factor, *pieces = arrays[len(residuals) :]
        norm = vectors.norm(tuple(pieces))
        unit = vectors.scale(1 / jnp.where(norm == 0, 1, norm), tuple(pieces))
        known = dict(zip(graph.inputs, [*arrays[: len(residuals)], *unit], strict=True))
        half = HalfRun(sites, tangents, scales, known)
        half.run(graph.equations)
        return [*map(half.read, summary), *(half.read(atom) * (norm * factor) for atom in product)]

    numbers = [jax.ShapeDtypeStruct(x, np.float32) for x in ((sites.scaling.scale_count,), ())]
    return Narrowed(
        trace_closed(measure, types_of(graph.inputs)),
        trace_closed(in_float16, [*types_of(residuals), *numbers, *types_of(vector)]),
        sites.scaling,
    )


def _measuring_run(
    equations: Sequence[Equation],
    inputs: Sequence[Atom],
    known: Known,
    sites: Sites,
    earlier: dict[Atom, jax.Array],
) -> dict[Atom, jax.Array]:
    """Run in true float32, and give the magnitudes that were not measured `earlier`."""
    found = _magnitudes(inputs, known, sites, earlier)
    for equation in equations:
        if isinstance(equation, Loop):
            found |= _measuring_loop(equation, known, sites, earlier | found)
        else:
            evaluate_in(_in_true_float32(equation, sites), known)
        # Measured at once, so that none is held for later.
        found |= _magnitudes(equation.outvars, known, sites, earlier, found)
    return found


def _measuring_loop(
    loop: Loop, known: Known, sites: Sites, earlier: dict[Atom, jax.Array]
) -> dict[Atom, jax.Array]:
    names: list[Atom] = []

    def run_body(inner: Known) -> list[jax.Array]:
        found = _measuring_run(loop.equations, loop.step_inputs, inner, sites, earlier)
        names[:] = found
        return list(found.values())

    by_step = loop.run(known, run_body)
    return dict(zip(names, map(jnp.max, by_step), strict=True))


def _magnitudes(
    atoms: Iterable[Atom], known: Known, sites: Sites, *earlier: dict[Atom, jax.Array]
) -> dict[Atom, jax.Array]:
    """The largest entry of each new root or matmul result. A view can stand for its root."""
    found: dict[Atom, jax.Array] = {}
    for var in atoms:
        name = var if var in sites.matmuls else sites.root_of.get(var)
        if name is not None and not any(name in done for done in (found, *earlier)):
            found[name] = jnp.max(jnp.abs(known[var]))
    return found


def _in_true_float32(equation: Equation, sites: Sites) -> Equation:
    """TF32 rounds as float16 does, so it would make the same errors."""
    is_site = equation.outvars and equation.outvars[0] in sites.matmuls
    if not is_site and equation.primitive.name != ATTENTION:
        return equation
    return equation.replace(params=equation.params | {"precision": (lax.Precision.HIGHEST,) * 2})
