"""Running a half-precision loss in float32, so that its Hessian is not mostly rounding.

The loss is traced in the dtypes it was written for. Here every 16-bit value is then carried as
float32. What depends only on the data is still rounded as written, so masks stay the same. Only a
PyTorch model's tables and inputs are not, where they go to the weights with no other use.
"""

import warnings
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal
from jax.typing import DTypeLike

from hvp._compiler.ir.calls import has_needless_rule, library_function, opened
from hvp._compiler.ir.dependence import among, dependents
from hvp._compiler.ir.graph import (
    ArrayType,
    Atom,
    Body,
    Equation,
    Graph,
    Operand,
    bodies,
    from_jaxpr,
    is_real,
    types_of,
    variables,
)
from hvp._compiler.ir.interpreter import Interpreter, Value, arrays_of, bind, mark
from hvp._compiler.ir.own_rules import run_custom_jvp, run_custom_vjp
from hvp._compiler.ir.primitives import COMPARISONS, MOVES, TRANSCENDENTALS, is_callback
from hvp._compiler.passes.context import Context
from hvp._runtime.frames import caller_level

FLOAT32 = np.dtype(np.float32)
WIDENED = "16-bit values widened to float32"  # as a plan says it

_BFLOAT16_MANTISSA = 7
_INEXACT = TRANSCENDENTALS | {"convert_element_type", "add", "sub", "mul", "div", "square"}
_MAGNIFY_NOTHING = MOVES | set(
    """convert_element_type cumsum div dynamic_slice dynamic_update_slice gather mul neg reduce_sum
    scatter select_n stop_gradient tile""".split()
)
_SHIFTS = MOVES | set("add convert_element_type max reduce_max select_n stop_gradient sub".split())
_FIXED_TYPES = ("bitcast_convert_type", "ffi_call", "call_hi_primitive", "dot_product_attention")
# An interpreter does not enter these equations. Each has its bodies in this parameter.
_BODIES_OF_ANY_TYPE = {"cond": "branches", "custom_linear_solve": "jaxprs", "reduce": "jaxpr"}
_LIBRARY_FUNCTIONS: dict[str | None, Callable[..., jax.Array]] = {
    "jax.logaddexp": jnp.logaddexp,
    "jax.logaddexp2": jnp.logaddexp2,
}
# From JAX 0.12 on, each of these is one primitive that remembers the types it was traced with.
_TYPED_PRIMITIVES: dict[str, Callable[..., object]] = {"Frexp": jnp.frexp, "Ldexp": jnp.ldexp}


def widen_loss(graph: Graph, context: Context) -> Graph:
    # Tangents would leave the range of float16, so it is widened at any precision.
    if not (has_narrower(graph) if context.widens else has_float16(graph)):
        return graph
    context.note(WIDENED)
    weights = [graph.arguments[place] for place in context.weights]
    weights = [*graph.moving, *filter(is_real, weights)]
    tables = _tables(graph, dependents(graph, weights)) if context.widens_tables else set()
    exponents = _exponents(graph) if has_float16(graph) else set()
    scores = {x for x in exponents if x.aval.dtype == np.float16}
    widener = _LossWidener(set(weights), tables, scores)
    return widener.traced(graph, widener.wide_types(graph))


def _tables(graph: Graph, of_weights: set[Atom]) -> set[Atom]:
    """The 16-bit values of data alone whose rounding no later step on the data magnifies."""
    if not any(map(_is_narrow, of_weights)):
        return set()  # A float32 model may round its data on purpose.
    found, magnified = set[Atom](), _rounded_on_purpose(graph)
    for equation in reversed(graph.equations):
        if not of_weights.isdisjoint(equation.outvars) or _looks_for_infinity(equation):
            continue
        is_smooth = equation.primitive.name in _MAGNIFY_NOTHING and is_real(equation.outvars[0])
        if is_smooth and magnified.isdisjoint(equation.outvars):
            found.update(filter(_is_narrow, equation.outvars))
        else:
            magnified.update(variables(equation.invars))
    return found


def _rounded_on_purpose(graph: Graph) -> set[Atom]:
    """By `reduce_precision`, with what is computed from that, numbers and integers alone."""
    found, integers = set[Atom](), set[Atom]()
    for equation in graph.equations:
        name = equation.primitive.name
        arrays = {x for x in variables(equation.invars) if is_real(x) and x.aval.ndim} - integers
        if name == "reduce_precision" or (any(among(equation.invars, found)) and arrays <= found):
            found.update(filter(_is_narrow, equation.outvars))
        elif not arrays and (name in MOVES or name == "convert_element_type"):
            integers.update(filter(_is_narrow, equation.outvars))
    return found


def _looks_for_infinity(equation: Equation) -> bool:
    """Attention does so in its bias. The model's own comparisons with infinity come in float32."""
    numbers = (x.val for x in equation.invars if isinstance(x, Literal) and _is_narrow(x))
    return equation.primitive.name in COMPARISONS and any(map(np.isinf, numbers))


def _exponents(graph: Graph) -> set[Atom]:
    """The values that are only shifted and exponentiated, as the scores of a softmax are."""
    found, used = set[Atom](), set(variables(graph.outputs))
    for equation in reversed(graph.equations):
        found.update(*map(_exponents, bodies(equation)))
        if equation.primitive.name in _SHIFTS and used.isdisjoint(equation.outvars):
            found.update(equation.outvars)
        elif equation.primitive.name != "exp" and library_function(equation) != "jax._softmax":
            used.update(variables(equation.invars))
    return found


def _absorbing(addend: Value) -> Value:
    """The end of float16's range swallows the scores that it masks, and must do so in float32.

    The mask grows for that, which only an exponential hides.
    """
    x = widen(addend.array)
    is_extreme = jnp.abs(x) == float(np.finfo(np.float16).max)
    return Value(jnp.where(is_extreme, x / np.finfo(np.float32).eps, x), addend.marked)


def _is_narrow(atom: Atom) -> bool:
    return is_narrower(getattr(atom.aval, "dtype", bool))


def is_narrower(dtype: DTypeLike, wide: np.dtype = FLOAT32) -> bool:
    """Types below 16 bits do not count: rounding to them is part of the model."""
    return (
        bool(jnp.issubdtype(dtype, jnp.floating)) and 1 < np.dtype(dtype).itemsize < wide.itemsize
    )


def _dtypes(graph: Graph) -> set[DTypeLike]:
    atoms = [*graph.inputs, *(var for equation in graph.walk() for var in equation.outvars)]
    return {getattr(atom.aval, "dtype", bool) for atom in atoms}


def has_narrower(graph: Graph, wide: np.dtype = FLOAT32) -> bool:
    return any(is_narrower(dtype, wide) for dtype in _dtypes(graph))


def has_float16(graph: Graph) -> bool:
    return np.dtype(np.float16) in _dtypes(graph)


def widen(array: Operand, wide: np.dtype = FLOAT32) -> Operand:
    is_narrow = is_narrower(getattr(array, "dtype", bool), wide)
    return lax.convert_element_type(array, wide) if is_narrow else array


def _rounds(equation: Equation) -> bool:
    """Whether it computes 16-bit numbers that a wider type would hold with more digits."""
    if equation.primitive.name not in _INEXACT or not is_narrower(equation.outvars[0].aval.dtype):
        return False
    return any(var.aval.dtype != bool for var in variables(equation.invars))


class Widener(Interpreter):
    """Marked values, those that depend on the parameters, are computed in the wide type."""

    def __init__(self, wide: np.dtype = FLOAT32) -> None:
        self._wide = wide
        self.left_narrow: set[str] = set()  # the operations whose types are fixed

    def wide_types(self, graph: Graph) -> list[ArrayType]:
        types, wide = types_of(graph.arguments), self._wide
        return [x.update(dtype=wide) if is_narrower(x.dtype, wide) else x for x in types]

    def run(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        inputs = self._widen([*map(Value, graph.closure), *arguments])
        return self._widen(super().run(graph.detached(), inputs))

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        return super().step(equation, self._widen(operands))

    def apply(self, equation: Equation, operands: list[Value]) -> list[Operand]:
        declared = [getattr(atom.aval, "dtype", bool) for atom in equation.invars]
        if any(operand.marked for operand in operands):
            if (results := self._in_wide_type(equation, operands)) is not None:
                return results
            if any(is_narrower(dtype, self._wide) for dtype in declared):
                self._leave_narrow(equation)
        narrow = [
            lax.convert_element_type(array, dtype) if is_narrower(dtype, self._wide) else array
            for array, dtype in zip(arrays_of(operands), declared, strict=True)
        ]
        results = [widen(result, self._wide) for result in bind(equation, narrow)]
        if not _rounds(equation):
            return results
        # On a GPU, XLA drops a conversion there and back in some programs and not in others.
        exponent, mantissa = (
            jnp.finfo(self._wide).nexp,
            jnp.finfo(equation.outvars[0].aval.dtype).nmant,
        )
        return [lax.reduce_precision(results[0], exponent, mantissa)]

    def _widen(self, values: Sequence[Value]) -> list[Value]:
        return [Value(widen(value.array, self._wide), value.marked) for value in values]

    def _in_wide_type(self, equation: Equation, operands: list[Value]) -> list[Operand] | None:
        name, params, arrays = equation.primitive.name, equation.params, arrays_of(operands)
        if name == "reduce_precision" and params["mantissa_bits"] >= _BFLOAT16_MANTISSA:
            return arrays
        if name.startswith("scatter-"):
            names = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
            scatter = getattr(lax, name.replace("-", "_"))
            return [scatter(*arrays, **{key: params[key] for key in names})]
        # The rewrites know these library functions by name, which a wrapper would hide.
        if has_needless_rule(equation, [operand.marked for operand in operands]):
            return arrays_of(self.run(opened(equation), operands))
        if function := _LIBRARY_FUNCTIONS.get(library_function(equation)):
            return [function(*arrays)]
        if typed := _TYPED_PRIMITIVES.get(type(params.get("_prim")).__name__):
            return jax.tree.leaves(typed(*arrays))
        if name == "custom_jvp_call":
            return run_custom_jvp(self, equation, operands)
        if name == "custom_vjp_call":
            return run_custom_vjp(self, equation, operands)
        if name == "remat_opt":  # It only stands for a custom_vjp's forward rule.
            return arrays_of(self._run_body(params["fwd_jaxpr"], operands))
        if key := _BODIES_OF_ANY_TYPE.get(name):
            return bind(equation, arrays, **{key: jax.tree.map(self._wide_body, params[key])})
        if name.startswith(_FIXED_TYPES) or is_callback(equation) or any(bodies(equation)):
            return None
        types = {key: value for key, value in params.items() if isinstance(value, np.dtype)}
        wider = {key: self._wide for key, dtype in types.items() if is_narrower(dtype, self._wide)}
        return bind(equation, arrays, **wider)

    def _wide_body(self, body: Body) -> Body:
        types = self.wide_types(from_jaxpr(body))
        return jax.make_jaxpr(self._body_function(body, [True] * len(types)))(*types)

    def _leave_narrow(self, equation: Equation) -> None:
        self.left_narrow.add(equation.primitive.name)


class _LossWidener(Widener):
    def __init__(self, weights: set[Atom], tables: set[Atom], scores: set[Atom]) -> None:
        """The weights and tables are marked, whatever they depend on."""
        super().__init__()
        self._weights, self._tables, self._scores = weights, tables, scores

    def __call__(self, graph: Graph, arguments: Sequence[Operand]) -> list[Operand]:
        return arrays_of(self.run(graph, mark(arguments, among(graph.arguments, self._weights))))

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        if not self._tables.isdisjoint(equation.outvars):
            operands = [Value(x.array, marked=True) for x in operands]
        elif equation.primitive.name in ("add", "sub") and equation.outvars[0] in self._scores:
            mask = self._place_of_mask(equation, operands)
            operands = [_absorbing(x) if i == mask else x for i, x in enumerate(operands)]
        return super().step(equation, operands)

    def _place_of_mask(self, equation: Equation, operands: list[Value]) -> int | None:
        """That of the only operand that is data, unless it is a single number."""
        are_tables = among(equation.invars, self._tables)
        data = [i for i, x in enumerate(operands) if are_tables[i] or not x.marked]
        return data[0] if len(data) == 1 and equation.invars[data[0]].aval.ndim else None

    def _leave_narrow(self, equation: Equation) -> None:
        name = equation.primitive.name
        if name != "bitcast_convert_type" and any(map(_is_narrow, equation.outvars)):
            warnings.warn(
                f"The loss's {name} is written for 16 bits, and cannot be widened. Its rounding "
                "can put the results off by more than eps says. Give it float32 operands.",
                RuntimeWarning,
                stacklevel=caller_level(),
            )
