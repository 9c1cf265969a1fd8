"""Following the parameters through a graph, to the *sites* where they meet the data.

A run adds a *tap* of zeros to the result of each site, whose cotangent is the slope there, and it
records the site's other operand. Together those give the gradient of every single example.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.ir.calls import called
from hvp._compiler.ir.dependence import loop_flags, output_flags, scan_counts
from hvp._compiler.ir.graph import Atom, Equation, Graph, Operand, is_inexact, is_real, size_of
from hvp._compiler.ir.interpreter import Interpreter, Value, arrays_of, bind, bind_some, mark
from hvp._compiler.ir.primitives import ELEMENTWISE, FIXED_ROUNDING, MATMULS, MOVES, consists_of
from hvp._operators.kronecker import matmuls
from hvp._operators.kronecker.matmuls import Matmul
from hvp._operators.kronecker.views import View

_SELECTIONS = MOVES | {"unstack", "gather", "dynamic_slice", "tile"}


class Term(NamedTuple):
    """Each entry of a value depends on one entry of a view: on which, and how steeply."""

    origin: View
    place: jax.Array  # in the flattened leaf; it broadcasts to the value's shape
    slope: jax.Array
    is_spread_out: bool = False  # whether `place` itself may repeat an entry of the view


class Weights(Value):
    """A value that is made of parameters entry by entry. `marked` says that it has met the data."""

    view: View | None = None  # if it is that view, times `scale`
    scale: Operand = 1.0
    terms: Sequence[Term] = ()  # otherwise
    joined: Sequence[tuple[View, tuple[int, int, int]]] = ()  # if it is views side by side

    def having(self, **attributes: Any) -> "Weights":
        vars(self).update(attributes)
        return self


class Scan(NamedTuple):
    key: Hashable
    length: int


@dataclass(frozen=True)
class Site:
    """Its tap and its records have a leading axis for each of the scans around it."""

    origin: View
    result: jax.ShapeDtypeStruct
    scans: tuple[Scan, ...]
    matmul: Matmul | None
    is_entrywise: bool  # so that it records a place and a slope
    row_axes: tuple[int, ...] = ()  # for those, the result's axes that may run over examples


class Record(NamedTuple):
    operand: Operand = None  # of a matmul
    scale: Operand = 1.0
    place: Operand = None  # of a term
    slope: Operand = None


class SiteFinder(Interpreter):
    """One run. Given the sites of an earlier one, it adds the taps and returns those records.

    `examples` is a guess. It decides only how far entries are followed before they get a site,
    and any site gives the right gradient.
    """

    def __init__(
        self,
        examples: int,
        known: Sequence[Site] = (),
        taps: Mapping[int, jax.Array] | None = None,
        uses_tf32: bool = False,
    ) -> None:
        self._uses_tf32 = uses_tf32
        self.sites: dict[Hashable, Site] = {}
        self.escaped: list[View] = []  # that went into some other operation
        self.records: dict[int, Record] = {}
        self._examples, self._known, self._taps = examples, known, dict(taps or {})
        self._numbers: dict[Hashable, int] = {}
        self._scans: list[Scan] = []
        self._steps: list[jax.Array] = []
        self._turned: dict[int, tuple[Operand, Operand]] = {}  # transposes and their matrices

    def outputs(self, graph: Graph, inputs: Sequence[Value]) -> list[Operand]:
        return self._released(self.run(graph, inputs))

    def run(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        outer, self._turned = self._turned, dict(self._turned)  # A body's tracers end with it.
        results, self._turned = super().run(graph, arguments), outer
        return results

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        name = equation.primitive.name
        sides = [i for i, operand in enumerate(operands) if isinstance(operand, Weights)]
        if not sides or not _passes_slopes_on(equation):
            return super().step(equation, [Value(*operand) for operand in operands])
        if name in ("remat2", "jit"):
            return self._run_body(called(equation), operands)
        if name == "scan" and (counts := scan_counts(equation)):
            return self._through_scan(equation, operands, *counts)
        results = super().step(equation, [Value(*operand) for operand in operands])
        if any(map(_is_complex, (*equation.invars, *equation.outvars))):
            self._released(operands)  # taps and factors are real
            return results
        if len(sides) == 1 and (found := self._of_views(equation, operands, sides[0], results)):
            return found
        if name in _SELECTIONS or consists_of(equation, ELEMENTWISE | {FIXED_ROUNDING}):
            return self._of_terms(equation, operands, sides, results)
        self._released(operands)
        return results

    def apply(self, equation: Equation, operands: list[Value]) -> list[Operand]:
        name, arrays, changes = equation.primitive.name, arrays_of(operands), dict[str, Any]()
        if self._uses_tf32 and name in MATMULS:
            changes["precision"] = (lax.Precision.DEFAULT,) * 2
        if name == "dot_general":
            # For a loop of backward passes, XLA would copy each weight that is used transposed.
            summed, batch = map(list, equation.params["dimension_numbers"])
            for side, axes in enumerate(summed):
                if id(arrays[side]) in self._turned and len(axes) == 1 and not batch[side]:
                    arrays[side], summed[side] = self._turned[id(arrays[side])][1], (1 - axes[0],)
            changes["dimension_numbers"] = tuple(summed), tuple(batch)
        results = bind(equation, arrays, **changes)
        if name == "transpose" and tuple(equation.params["permutation"]) == (1, 0):
            self._turned[id(results[0])] = results[0], arrays[0]
        return results

    def _released(self, values: Sequence[Value]) -> list[Operand]:
        for value in values:
            if isinstance(value, Weights):
                self.escaped += [value.view] if value.view else [x.origin for x in value.terms]
        return arrays_of(values)

    def _of_views(
        self, equation: Equation, operands: list[Value], side: int, results: list[Value]
    ) -> list[Value] | None:
        """For an equation that has plain weights as one operand, and keeps or multiplies them."""
        name, weights = equation.primitive.name, operands[side]
        assert isinstance(weights, Weights)
        view, other = weights.view, operands[(1 - side) % len(operands)]
        found: list[tuple[View, Matmul | None]] = []
        if name == "dot_general":
            parts = [(view, None)] if view else weights.joined
            found = [(x, matmuls.dense(equation, side, x, part)) for x, part in parts]
        elif view is None:
            return None
        elif views := view.after(equation):
            pairs = zip(results, views, strict=True)
            return [Weights(*x).having(view=y, scale=weights.scale) for x, y in pairs]
        elif name in ("mul", "div")[: 2 - side] and not np.ndim(other.array) and not other.marked:
            before = jnp.asarray(weights.scale, results[0].array.dtype)
            scale = before * other.array if name == "mul" else before / other.array
            return [Weights(*results[0]).having(view=view, scale=scale)]
        elif name == "conv_general_dilated" and side == 1:
            found = [(view, matmuls.convolution(equation, view))]
        elif name == "gather" and other.marked:
            found = [(view, matmuls.embedding(equation, view))]
        if not found or found[0][1] is None or not size_of(equation.outvars[0]):
            return None
        for number, (origin, matmul) in enumerate(found):
            site = Site(origin, _type_of(equation), tuple(self._scans), matmul, False)
            record = Record(other.array, weights.scale)
            results = [self._tapped((equation.outvars[0], number), site, record, results[0])]
        return results

    def _of_terms(
        self, equation: Equation, operands: list[Value], sides: list[int], results: list[Value]
    ) -> list[Value]:
        """For an equation in which each entry of a result depends on one entry of each operand."""
        arrays, name = arrays_of(operands), equation.primitive.name
        kept: list[list[Term]] = [[] for _ in results]
        for side in sides:
            weights = operands[side]
            assert isinstance(weights, Weights)
            meets_data = any(x.marked for i, x in enumerate(operands) if i != side)
            for number, term in enumerate(self._terms(weights)):
                followed = _followed(equation, arrays, side, term, meets_data)
                site = self._entrywise(equation, side, weights, followed[0]) if meets_data else None
                if site is None:
                    for terms, each in zip(kept, followed, strict=True):
                        terms.append(each)
                else:
                    record = Record(None, weights.scale, followed[0].place, followed[0].slope)
                    key = equation.outvars[0], side, number
                    results = [self._tapped(key, site, record, results[0])]
        joined = _side_by_side(equation, operands) if name == "concatenate" else ()
        pairs = zip(results, kept, strict=True)
        return [Weights(*x).having(terms=y, joined=joined) if y else x for x, y in pairs]

    def _terms(self, weights: Weights) -> Sequence[Term]:
        if (view := weights.view) is None:
            return weights.terms
        index = view.indices(jnp)
        for depth in view.scans:
            index = lax.dynamic_index_in_dim(index, self._steps[depth], keepdims=False)
        return [Term(view, index, jnp.full_like(weights.array, weights.scale))]

    def _entrywise(
        self, equation: Equation, side: int, weights: Weights, term: Term
    ) -> Site | None:
        """None until the entries have been spread over the examples."""
        if len(equation.outvars) > 1:
            return None
        shape, own = equation.outvars[0].aval.shape, np.shape(term.place)
        axes = tuple(i for i in range(len(shape)) if term.is_spread_out or not own or own[i] == 1)
        steps = [x.length for depth, x in enumerate(self._scans) if depth not in term.origin.scans]
        rows = math.prod([*steps, *(shape[axis] for axis in axes)])
        if rows % self._examples or not math.prod(shape):
            return None
        matmul = matmuls.bias(equation, side, weights.view) if weights.view else None
        return Site(term.origin, _type_of(equation), tuple(self._scans), matmul, True, axes)

    def _tapped(self, key: Hashable, site: Site, record: Record, result: Value) -> Value:
        number = self._numbers.setdefault(key, len(self._numbers))
        self.sites[key] = site
        if number not in self._taps:
            return result
        self.records[number] = record
        return Value(result.array + self._taps[number], result.marked)

    def _through_scan(
        self, equation: Equation, operands: list[Value], fixed: int, carried: int
    ) -> list[Value]:
        params, moving = equation.params, fixed + carried
        scan, depth = Scan(equation.outvars[0], params["length"]), len(self._scans)
        marked = [operand.marked for operand in operands]
        flags = loop_flags(params["jaxpr"], marked, fixed, carried)
        stacks = [x if isinstance(x, Weights) and x.view else None for x in operands[moving:]]
        self._released([x for x, y in zip(operands[moving:], stacks, strict=True) if y is None])
        outer_taps, outer_records = self._taps, self.records

        def sliced(value: Value, stack: Weights | None) -> Value:
            if stack is None or stack.view is None:
                return value
            view = replace(stack.view, scans=(*stack.view.scans, depth))
            return Weights(*value).having(view=view, scale=stack.scale)

        def advance(carry: list[Operand], given: Any) -> Any:
            slices, step, self._taps = given
            self.records, self._steps[depth:] = {}, [step]
            inputs = [
                *operands[:fixed],
                *mark(carry, flags[fixed:moving]),
                *map(sliced, mark(slices, flags[moving:]), stacks),
            ]
            results = self._released(self._run_body(params["jaxpr"], inputs))
            return results[:carried], (results[carried:], self.records)

        self._scans.append(scan)
        taps = {n: tap for n, tap in outer_taps.items() if scan in self._known[n].scans}
        carry, (stacked, records) = lax.scan(
            advance,
            self._released(operands[fixed:moving]),
            (arrays_of(operands[moving:]), jnp.arange(scan.length), taps),
            reverse=params["reverse"],
        )
        del self._scans[depth:], self._steps[depth:]
        self._taps, self.records = outer_taps, outer_records | records
        return mark([*carry, *stacked], output_flags(equation, marked))


def _passes_slopes_on(equation: Equation) -> bool:
    references = (x for x in equation.invars if isinstance(x.aval, jax.ref.AbstractRef))
    is_stop = equation.primitive.name == "stop_gradient"
    return not is_stop and any(map(is_inexact, (*equation.outvars, *references)))


def _is_complex(atom: Atom) -> bool:
    return bool(jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.complexfloating))


def _type_of(equation: Equation) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(equation.outvars[0].aval.shape, equation.outvars[0].aval.dtype)


def _followed(
    equation: Equation, arrays: Sequence[Operand], side: int, term: Term, meets_data: bool
) -> list[Term]:
    """A term of one operand, as a term of each result."""
    name = equation.primitive.name
    slopes = jax.jvp(bind_some(equation, arrays), ({side: arrays[side]},), ({side: term.slope},))[1]
    if name not in _SELECTIONS:
        return [term._replace(slope=slope) for slope in slopes]
    pairs = zip(arrays, equation.invars, strict=True)
    integers = [jnp.zeros(np.shape(x), np.int32) if is_real(atom) else x for x, atom in pairs]
    integers[side] = jnp.broadcast_to(term.place, np.shape(arrays[side]))
    indices = bind(equation, integers, **({"fill_value": 0} if name == "gather" else {}))
    grows = name in ("broadcast_in_dim", "tile", "gather") and (
        meets_data or size_of(equation.outvars[0]) > np.size(arrays[side])
    )
    repeats = term.is_spread_out or grows or np.size(term.place) < np.size(arrays[side])
    return [Term(term.origin, *pair, repeats) for pair in zip(indices, slopes, strict=True)]


def _side_by_side(
    equation: Equation, operands: Sequence[Value]
) -> list[tuple[View, tuple[int, int, int]]]:
    axis, start, parts = equation.params["dimension"], 0, []
    for operand in operands:
        if not (isinstance(operand, Weights) and operand.view and operand.scale is Weights.scale):
            return []
        stop = start + operand.array.shape[axis]
        parts.append((operand.view, (axis, start, stop)))
        start = stop
    return parts
