"""Two ways to run a product's equations: measuring its tensors, and with those in float16.

Only storage is narrowed: matmuls accumulate, and everything else computes, in float32. A value in
an open loop has one scale for all steps.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.ir.calls import is_block
from hvp._compiler.ir.graph import Atom, Equation, Operand
from hvp._compiler.ir.interpreter import Known, bind, evaluate, evaluate_in, lookup
from hvp._compiler.ir.loops import Loop
from hvp._compiler.ir.primitives import ATTENTION, VIEWS
from hvp._compiler.passes.stage.scales import Sites

HALF = jnp.float16
_TOP = 2.0**15  # where the largest entry of a rescaled tangent is put
_MOST_GAIN = 2.0**20

CallBlock = Callable[[Equation, list[Operand]], list[Operand]]


def measure(
    equations: Sequence[Equation], known: Known, sites: Sites, call_block: CallBlock = bind
) -> list[jax.Array]:
    """Adds the true float32 results to `known`, and gives the magnitudes that the scope needs."""
    found = _measuring_run(equations, list(known), known, sites, {}, call_block)
    return [found[var] for var in (*sites.roots, *sites.matmuls)]


def _measuring_run(
    equations: Sequence[Equation],
    inputs: Sequence[Atom],
    known: Known,
    sites: Sites,
    earlier: dict[Atom, jax.Array],
    call_block: CallBlock = bind,
) -> dict[Atom, jax.Array]:
    """Run in true float32, and give the magnitudes that were not measured `earlier`."""
    found = _magnitudes(inputs, known, sites, earlier)
    for equation in equations:
        if isinstance(equation, Loop):
            found |= _measuring_loop(equation, known, sites, earlier | found)
        elif is_block(equation):
            results = call_block(equation, [lookup(known, atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Half:
    array: jax.Array
    place: int = field(metadata={"static": True})  # of its scale
    gain: jax.Array | None = None  # a further scale, which this vector chose


@dataclass(frozen=True)
class HalfRun:
    """One product. Once a tangent is narrowed all its readers use that copy, the only one kept.

    Residuals and rescaled tangents stay as they are, and their float16 `copies` are held apart.
    """

    sites: Sites
    tangents: set[Atom]
    scales: jax.Array
    known: Known
    copies: dict[Atom, _Half] = field(default_factory=dict)
    call_block: CallBlock = bind

    def read(self, atom: Atom) -> jax.Array:
        return self._widen(lookup(self.known, atom))

    def run(self, equations: Iterable[Equation]) -> None:
        for equation in equations:
            if isinstance(equation, Loop):
                self._loop(equation)
            else:
                self.known.update(zip(equation.outvars, self._results(equation), strict=True))
            self._narrow_tangents(equation.outvars)

    def _loop(self, loop: Loop) -> None:
        def run_body(inner: Known) -> None:
            copies = dict(self.copies)
            HalfRun(self.sites, self.tangents, self.scales, inner, copies).run(loop.equations)

        loop.run(self.known, run_body, self._widen)

    def _narrow_tangents(self, results: Iterable[Atom]) -> None:
        for var in results:
            if var in self.sites.roots and var in self.tangents:
                self._half(var)

    def _results(self, equation: Equation) -> list[jax.Array] | list[_Half]:
        sites, out = self.sites, next(iter(equation.outvars), None)
        if is_block(equation):
            return self.call_block(equation, [self.read(atom) for atom in equation.invars])
        if out in sites.matmuls:
            return [self._matmul(equation, sites.matmuls[out])]
        if out in sites.factors:
            arrays = [
                self.read(var) if var in self.tangents else self._widen(self._half(var))
                for var in equation.invars
            ]
            return evaluate(equation, arrays)
        if equation.primitive.name in (*VIEWS, "reduce_sum"):
            source = lookup(self.known, equation.invars[0])
            if isinstance(source, _Half) and equation.primitive.name in VIEWS:
                return [_viewed(equation, source)]
            if isinstance(source, _Half):
                # Scaled afterwards, or XLA joins the sum with other kernels that read the scales.
                return [self._widen(_viewed(equation, source, np.float32))]
        return evaluate(equation, [self.read(atom) for atom in equation.invars])

    def _matmul(self, equation: Equation, index: int) -> jax.Array:
        kind = HALF if self.sites.scope.has_half_result[index] else np.float32
        halves = list(map(self._half, equation.invars))
        operands = [half.array for half in halves]
        with equation.ctx.manager:
            (result,) = bind(
                equation, operands, preferred_element_type=np.dtype(kind), precision=None
            )
        scale = self._scale(2 * len(self.sites.roots) + index)
        for half in halves:
            scale = scale if half.gain is None else scale / half.gain
        return result.astype(np.float32) * scale

    def _half(self, var: Atom) -> _Half:
        root = self.sites.root_of[var]
        place, store = self.sites.roots[root], self.known
        if var not in self.tangents or root in self.sites.rescaled:
            store = self.copies
        # A loop can be handed a stack that has another scale, or a view without its source.
        if not (isinstance(store.get(var), _Half) and store[var].place == place):
            view = None if var is root else self.sites.producers[var]
            if view is not None and view.invars[0] in self.known:
                store[var] = _viewed(view, self._half(view.invars[0]))
            elif root in self.sites.rescaled:
                scaled = self.read(var) * self._scale(place)
                gain = _TOP / jnp.maximum(jnp.max(jnp.abs(scaled)), _TOP / _MOST_GAIN)
                store[var] = _Half((scaled * gain).astype(HALF), place, gain)
            else:
                store[var] = _Half((self.read(var) * self._scale(place)).astype(HALF), place)
        return store[var]

    def _widen(self, value: jax.Array | _Half) -> jax.Array:
        if not isinstance(value, _Half):
            return value
        return value.array.astype(np.float32) * self._scale(len(self.sites.roots) + value.place)

    def _scale(self, index: int) -> jax.Array:
        return lax.index_in_dim(self.scales, index, keepdims=False)


def _viewed(linear: Equation, source: _Half, dtype: type = HALF) -> _Half:
    return replace(source, array=evaluate(linear, [source.array.astype(dtype)])[0])
