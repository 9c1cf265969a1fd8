"""Keeping a small term apart from a large one until the large one has cancelled.

logsumexp(x) is the largest logit plus a small remainder, and cross-entropy subtracts the label's
logit from it. For a confident classifier the two logits are the same, so the remainder and its
derivatives survive rounding only if they are added last. Going forward, `carry_split` sees to that.
Going backward, the remainder reads the logits on a branch of its own (`branch_to`), and the
cotangents of all other readers are summed first (`summed_apart`).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hvp._compiler.ir.graph import Atom, Equation, is_real, size_of, variables
from hvp._compiler.ir.interpreter import Value, evaluate
from hvp._compiler.ir.patterns import Matcher
from hvp._compiler.ir.primitives import VIEWS

_REARRANGING = VIEWS | {"convert_element_type", "broadcast_in_dim", "sharding_constraint"}
_LINEAR = _REARRANGING | {"neg", "add", "sub", "select_n", "reduce_sum"}
_PIECEWISE_AFFINE = _REARRANGING | {"neg", "abs", "add", "sub", "select_n", "mul", "div"}
_LONGEST_BRANCH = 8  # equations


class Split(NamedTuple):
    """The value large + small."""

    large: jax.Array
    small: jax.Array
    additions: int  # how many more may cancel the large term; each one carried costs a little

    def total(self) -> jax.Array:
        return self.large + self.small


def carry_split(
    equation: Equation, operands: list[Value], splits: dict[Atom, Split]
) -> tuple[jax.Array | None, Split | None]:
    """A better result for an equation that reads a split value, and that result's two terms."""
    name = equation.primitive.name
    parts = [next((splits.get(var) for var in variables([x])), None) for x in equation.invars]
    moving = [i for i, operand in enumerate(operands) if operand.marked]
    is_scaling = (name == "mul" and len(moving) == 1) or (name == "div" and moving == [0])
    if not (name in _LINEAR or is_scaling) or not is_real(equation.outvars[0]):
        return None, None

    larges, smalls = [], []
    for position, (part, operand) in enumerate(zip(parts, operands, strict=True)):
        is_coefficient = is_scaling or (name == "select_n" and position == 0)
        larges.append(part.large if part else operand.array)
        if part:
            smalls.append(part.small)
        else:
            smalls.append(operand.array if is_coefficient else jnp.zeros_like(operand.array))
    may_cancel = name in ("add", "sub") and len(moving) == 2
    additions = min(part.additions for part in parts if part) - may_cancel
    split = Split(evaluate(equation, larges)[0], evaluate(equation, smalls)[0], additions)
    has_grown = any(part and part.small.size < split.small.size for part in parts)
    goes_on = additions > 0 and not (may_cancel and has_grown)
    return split.total() if may_cancel else None, split if goes_on else None


def summed_apart(array: jax.Array) -> jax.Array:
    """The same array, whose readers' cotangents are summed before any other is added.

    XLA would move a label's scatter past the next addition. It fuses this no-op, but keeps it.
    """
    kind = jnp.finfo(array.dtype)
    return lax.reduce_precision(array, kind.nexp, kind.nmant)


def branch_to(var: Atom, matcher: Matcher, marked: set[Atom]) -> tuple[Atom, list[Equation]]:
    """The earliest form of `var` that has other readers, and the equations from there to `var`.

    The label's logit may be read before a mask, a temperature or a cast is applied.
    """
    equations: list[Equation] = []
    best: tuple[Atom, list[Equation]] = var, []
    while len(equations) < _LONGEST_BRANCH:
        equation = matcher.producer(var)
        if equation is None or equation.primitive.name not in _PIECEWISE_AFFINE:
            break
        whole = [
            x
            for x in variables(equation.invars)
            if x in marked and is_real(x) and size_of(matcher.view(x).source) == size_of(var)
        ]
        if len(whole) != 1:
            break
        var, equations = whole[0], [equation, *equations]
        if matcher.readers[var] > 1:
            best = var, equations
    return best
