"""Families of JAX primitives. One that is in no family is treated as costly and left alone."""

from hvp._compiler.ir.graph import Atom, Equation, Graph, bodies, variables

MATMULS = frozenset({"dot_general", "conv_general_dilated"})

CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})

RULED_CALL = "hvp_ruled_call"
"""This library's own call around a custom_jvp, which hides it from JAX's partial evaluation."""

BLOCK = "hvp_block"
"""The name of the jitted functions that are compiled once, and queued from the host."""

PLAIN_CALLS = frozenset({"jit", "closed_call", "core_call", "call", "eval_jaxpr", RULED_CALL})

VIEWS = frozenset({"reshape", "transpose", "squeeze", "rev", "copy"})
"""The same entries in another arrangement, which XLA folds into a matmul or convolution."""

REARRANGING = frozenset({"reshape", "squeeze", "transpose", "broadcast_in_dim"})
"""What strides can describe."""

SQUARED_DEVIATION = "hvp_squared_deviation"
"""This library's own primitive for the terms of a variance."""

ARITHMETIC = frozenset(
    "abs add add_any and clamp convert_element_type div eq ge gt integer_pow is_finite le lt max "
    "min mul name ne neg not one_minus_square or reduce_precision select_n sign square "
    f"stop_gradient sub xor {SQUARED_DEVIATION}".split()
)

COMPARISONS = frozenset({"eq", "ne", "ge", "gt", "le", "lt"})

SATURATING = "hvp_saturating"
"""This library's own primitive for sigmoid, tanh and their like."""

FIXED_ROUNDING = "hvp_fixed_rounding"
"""This library's own identity, whose operand is computed only once."""

ATTENTION = "hvp_attention"
"""This library's own primitive for the parts of attention. Like a matmul, it has a `precision`."""

TRANSCENDENTALS = frozenset(
    [SATURATING, *"cos erf erfc exp exp2 expm1 log log1p logistic pow rsqrt sin sqrt tanh".split()]
)

ELEMENTWISE = ARITHMETIC | TRANSCENDENTALS

MOVES = VIEWS | {"broadcast_in_dim", "iota", "slice", "split", "pad", "concatenate", "stack"}

REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"})

FUSIBLE = ELEMENTWISE | MOVES
"""What XLA computes inside the kernel that consumes it, with no buffer of its own."""


def consists_of(equation: Equation, family: frozenset[str]) -> bool:
    """Whether an equation is in a family, or is a custom-derivative function made of it."""
    name = equation.primitive.name
    if name not in CUSTOM_CALLS and name not in PLAIN_CALLS:
        return name in family
    return all(consists_of(inner, family) for body in bodies(equation) for inner in body.equations)


def runs_a_body(equation: Equation) -> bool:
    """Whether it is a call, a loop or the like. What merely combines two numbers does not count."""
    return any(bodies(equation)) and not equation.primitive.name.startswith(("scatter", "reduce"))


def viewed(var: Atom, producers: dict[Atom, Equation]) -> Atom:
    """The residual of which `var` is a view that costs a matmul nothing."""
    while var in producers and producers[var].primitive.name in VIEWS:
        source = next(variables(producers[var].invars), None)
        if source is None or (producers[var].primitive.name == "transpose" and var.aval.ndim > 2):
            break
        var = source
    return var


def is_callback(equation: Equation) -> bool:
    name = equation.primitive.name
    return name.endswith("_callback") or name == "debug_print"


def callbacks_in(graph: Graph) -> tuple[str, ...]:
    """The kinds of host callback that a graph makes."""
    return tuple(sorted({eq.primitive.name for eq in graph.walk() if is_callback(eq)}))
