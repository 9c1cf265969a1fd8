"""An `associative_scan` of the steps h → decay·h + drive, found among its slices and pads.

Autodiff would differentiate each of its levels. The derivatives of the whole are recurrences with
the same decays, which read a fraction of the memory.
"""

import jax
from jax import lax
from jax.extend.core import Literal

from hvp._compiler.ir.graph import Atom, Equation, is_inexact, trace, variables
from hvp._compiler.ir.structure import kind_of
from hvp._compiler.passes.loss.linear_recurrence import Step, compose, recur
from hvp._compiler.passes.loss.substitution import PatternRule, Search, Substitute, Values

_Names = dict[Atom, Atom]


def _linear_scan(search: Search, addition: Equation) -> Substitute | None:
    (out,), axis = addition.outvars, _spread_axis(search.producer(addition.invars[0]))
    if axis is None or not is_inexact(out) or not out.aval.sharding.mesh.empty:
        return None
    readers = (x for x in search.graph.equations if out in variables(x.invars))
    if any(_spread_axis(x) == axis for x in readers):
        return None  # It is an inner level.

    def scan(*steps: jax.Array) -> list[jax.Array]:
        states: Step = lax.associative_scan(compose, steps, axis=axis)
        return [states[1]]

    model = trace(scan, [out.aval] * 2)
    names = _matched(search, model.producers(), model.outputs[0], out, {})
    if names is None:
        return None

    def compute(values: Values) -> jax.Array:
        decays, drives = (values[names[var]] for var in model.inputs)
        return recur(lax.slice_in_dim(decays, 1, None, axis=axis), drives, axis)

    return Substitute("associative scan done as a linear recurrence", compute)


def _spread_axis(equation: Equation | None) -> int | None:
    """The axis along which a pad makes room for interleaving."""
    if equation is None or equation.primitive.name != "pad":
        return None
    gaps = [gap for _, _, gap in equation.params["padding_config"]]
    return gaps.index(1) if 1 in gaps else None


def _matched(
    search: Search, model: dict[Atom, Equation], wanted: Atom, atom: Atom, names: _Names
) -> _Names | None:
    """More names for the model's variables, under which `atom` is computed as `wanted` is."""
    if isinstance(wanted, Literal):
        return names  # It was compared with its reader.
    if wanted in names:
        return names if names[wanted] is atom else None
    if wanted not in model:
        return names | {wanted: atom}
    step, equation = model[wanted], search.producer(atom)
    if equation is None or equation.primitive is not step.primitive:
        return None
    if kind_of(equation) != kind_of(step):
        return None
    for order in (1, -1) if step.primitive.name in ("add", "mul") else (1,):
        found: _Names | None = names | {wanted: atom}
        for part, operand in zip(step.invars, equation.invars[::order], strict=True):
            found = found and _matched(search, model, part, operand, found)
        if found:
            return found
    return None


RULES = (PatternRule(("add",), _linear_scan),)
