"""What the sources over a list and over a loader have in common."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax

from hvp._compiler.plan.linearization import Linearization
from hvp._operators.batches.one_batch import Shortcut
from hvp._operators.sources import Compiled
from hvp._operators.terms import Carry, Step, Term, fold_on_host, weighted_product
from hvp._params.space import Vector
from hvp._problems.batches.problem import BatchProblem
from hvp._runtime import processes
from hvp._runtime.types import PyTree


class BatchSource(Compiled):
    is_over_batches = True

    def __init__(
        self,
        problem: BatchProblem,
        summary: tuple[jax.Array, Vector],
        ways: Sequence[tuple[Linearization, Shortcut | None]],
        note: str,
        kept_bytes: int | None = None,
    ) -> None:
        """`summary` is the value and the gradient. `kept_bytes` is None if no batch is kept."""
        linearizations, taken = [x for x, _ in ways], [(x, y) for x, y in ways if y]
        errors = [shortcut.error for _, shortcut in taken]
        super().__init__(problem.space, *summary, linearizations, errors, note)
        self._is_mean, plan, notes = problem.is_mean, self.plan, list(self.plan.notes)
        in_float16 = [x.plan.residual_bytes for x, y in taken if y.scales is not None]
        if any(shortcut.is_split for _, shortcut in taken):
            notes.append("batches are linearized again in split precision")
        if taken:
            error = max(processes.to_host(errors))
            notes.append(f"on a trial batch, products were {error:.0e} from true float32")
            if plan.arithmetic == "float32":  # Without TF32, the plain products are the true ones.
                self.exact_block_size = plan.block_size
        if in_float16:
            plan = replace(plan, precision="fast", arithmetic="scaled float16")
        elif plan.precision == "fast":
            notes.append(
                "over batches, float16 needs memory for the 'keep' plan, a trial that it passes, "
                "float32 matmuls that it can reach, and a loop outside jit and in one process"
            )
        # A batch's float32 residuals are held until they have been narrowed.
        more = (kept_bytes or 0) + max(in_float16, default=0)
        self.plan = replace(
            plan,
            memory="recompute" if kept_bytes is None else plan.memory,
            residual_bytes=kept_bytes or 0,
            peak_bytes=plan.peak_bytes + more,
            spare_bytes=plan.spare_bytes - more,
            has_long_products=plan.has_long_products or self.is_compiled,
            notes=tuple(notes),
        )

    @property
    @abc.abstractmethod
    def batch_count(self) -> int: ...

    @property
    @abc.abstractmethod
    def keeps_order(self) -> bool: ...

    @abc.abstractmethod
    def terms(self, sample: int | None = None) -> Iterator[Term]: ...

    @property
    def total_weight(self) -> float:
        return 1.0 if self._is_mean else float(self.batch_count)

    def fold(self, step: Step[Carry], start: Carry) -> tuple[Carry, PyTree]:
        return fold_on_host(self, step, start)

    def multiply(self, given: Vector, is_block: bool) -> Vector:
        if is_block and not len(given[0]):
            return given
        total = weighted_product(self.fold, self.space, given, is_block)
        return total if is_block else self.space.follow(total, self.gradient)
