"""Replacing parts of a loss by equal functions whose derivatives are faster or more accurate.

A rewrite that does not apply, or fails, leaves its equations to JAX and the other rewrites alone.
"""

import collections
from collections.abc import Callable, Hashable, Sequence

import jax

from hvp._compiler.config import Target
from hvp._compiler.ir.graph import Atom, Equation, Graph, trace, types_of
from hvp._compiler.ir.interpreter import Interpreter, Value, arrays_of, mark
from hvp._compiler.passes.loss import activations, softmax, squares, variance
from hvp._compiler.passes.loss.alignment import align_matmul
from hvp._compiler.passes.loss.attention import AttentionRule
from hvp._compiler.passes.loss.channel_scale import move_channel_scale
from hvp._compiler.passes.loss.common import (
    AddBias,
    CountingInterpreter,
    Matrices,
    Replacement,
    describe_failure,
    is_channel_vector,
    require_same_type,
)
from hvp._compiler.passes.loss.convolution import reshape_convolution
from hvp._compiler.passes.loss.fixed_rounding import RoundingFixer
from hvp._compiler.passes.loss.pooling import pool_by_winner
from hvp._compiler.passes.loss.row_blocks import RowBlocks
from hvp._compiler.passes.loss.substitution import PatternRule, Substituter

Rule = Callable[[Equation, list[Value], Target], Replacement | None]
"""Gives an equation's result another way, with a description, or None if it does not apply."""

RULES: dict[str, Rule] = {
    "conv_general_dilated": reshape_convolution,
    "dot_general": align_matmul,
    "reduce_window_max": pool_by_winner,
    "reduce_window_min": pool_by_winner,
}

PATTERN_RULES: list[PatternRule] = [
    *softmax.RULES,
    *activations.RULES,
    *variance.RULES,
    *squares.RULES,
]
"""These replace several equations at once, and run first."""

KEPT_PATTERN_RULES: list[PatternRule] = [PatternRule(("mul",), move_channel_scale)]


class Rewriter(CountingInterpreter):
    """Marked values are those that depend on the parameters that count."""

    def __init__(
        self,
        target: Target,
        earlier: dict[Hashable, str],
        *,
        keeps_checkpoints: bool,
        is_kept: bool,
        matrices: Matrices,
    ) -> None:
        """`is_kept` says that the linearization will serve many products."""
        super().__init__()
        self.target, self.keeps_checkpoints, self._is_kept = target, keeps_checkpoints, is_kept
        self._attention, self._blocks = AttentionRule(matrices, target), RowBlocks(matrices)
        self._applied = dict(earlier)  # by equation, since JAX may trace a body twice
        self._convolutions: dict[Atom, tuple[AddBias, Equation]] = {}

    @property
    def applied(self) -> tuple[str, ...]:
        counts = collections.Counter(self._applied.values())
        return tuple(text if n == 1 else f"{text} (×{n})" for text, n in counts.items())

    @property
    def holds_large_matrices(self) -> bool:
        """Whether `Matrices.saves_memory` would change anything."""
        return self._attention.has_declined or self._blocks.has_declined

    def rewrite(self, graph: Graph, inputs: Sequence[Value]) -> list[jax.Array]:
        attention = [PatternRule(("dot_general",), self._attention, takes_constants=True)]
        # A moved scale needs the kernel's gradient, which a product by itself never computes.
        others = [*PATTERN_RULES, *KEPT_PATTERN_RULES * self._is_kept]
        passes: list[Substituter | RowBlocks] = [Substituter([*attention, *others])]
        if self._blocks.may_apply(graph):  # to what attention leaves, while it is still as written
            passes = [Substituter(attention), self._blocks, Substituter(others)]
        for interpreter in passes:
            graph, inputs = self._after(interpreter, graph, inputs)
        # Last, since it would hide the scores of an attention from the patterns.
        if (fixer := RoundingFixer(graph)).applied:
            graph, inputs = self._after(fixer, graph, inputs)
        try:
            return arrays_of(self.run(graph, inputs))
        finally:
            self._convolutions.clear()

    def _after(
        self,
        substituter: Substituter | RowBlocks | RoundingFixer,
        graph: Graph,
        inputs: Sequence[Value],
    ) -> tuple[Graph, list[Value]]:
        flags = [value.marked for value in inputs]

        def traced(interpreter: Interpreter) -> tuple[Graph, list[Value]]:
            interpreter.keeps_checkpoints = self.keeps_checkpoints
            changed, data = trace(
                lambda *arrays: arrays_of(interpreter.run(graph, mark(arrays, flags))),
                types_of(graph.inputs),
            )
            return changed.pruned(), [*map(Value, data), *inputs]

        try:
            result = traced(substituter)
        except Exception as error:  # noqa: BLE001
            self._applied["patterns"] = describe_failure("every pattern", error)
            return traced(Interpreter())
        self._applied |= substituter.applied
        return result

    def apply(self, equation: Equation, operands: list[Value]) -> list[jax.Array]:
        name = equation.primitive.name
        try:
            if name == "add" and (biased := self._add_bias(equation, operands)) is not None:
                return [biased]
            is_candidate = name in RULES and any(operand.marked for operand in operands)
            if is_candidate and (replacement := RULES[name](equation, operands, self.target)):
                require_same_type(replacement.result, equation)
                self._applied[equation.outvars[0]] = replacement.description
                if replacement.plus_bias:
                    self._convolutions[equation.outvars[0]] = replacement.plus_bias, equation
                return [replacement.result]
        except Exception as error:  # noqa: BLE001
            self._applied[equation.outvars[0]] = describe_failure(name, error)
        return super().apply(equation, operands)

    def _add_bias(self, equation: Equation, operands: list[Value]) -> jax.Array | None:
        """A rewritten convolution again, with this bias inside. The first is then dead code."""
        for side, atom in enumerate(equation.invars):
            if self.has_one_reader(atom) and atom in self._convolutions:
                plus_bias, convolution = self._convolutions[atom]
                if is_channel_vector(equation.invars[1 - side], convolution):
                    result = plus_bias(operands[1 - side].array)
                    require_same_type(result, equation)
                    return result
        return None
