"""The programs of a linearization: those that run once, and the cheap and the exact product."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax

from hvp._compiler import pipeline
from hvp._compiler.backend import Program
from hvp._compiler.config import Target
from hvp._compiler.frontend.written import Written
from hvp._compiler.ir.graph import Graph
from hvp._compiler.passes.context import Context
from hvp._compiler.plan.report import Plan
from hvp._compiler.plan.shortcuts import Shortcuts
from hvp._compiler.plan.stages import Keeping
from hvp._compiler.plan.trial import Narrowing
from hvp._compiler.regions.parts import has_blocks
from hvp._params.space import Vector
from hvp._runtime import scheduler
from hvp._runtime.caches import jit
from hvp._runtime.devices import tied_sharding
from hvp._runtime.scheduler import Job
from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_top_level


@dataclass(frozen=True)
class ExactPart:
    """How to get true float32 products from an operator's residuals. It is traced on first use.

    TF32 products keep their residuals in float32, so the same graph serves at another precision.
    Residuals in float16, or computed in TF32, have lost the digits. The whole product is then
    computed again from a `snapshot` of the parameters and data.
    """

    source: Program  # equal for equal exact products
    snapshot: tuple[int, ...] | None  # its place among the residuals
    block_size: int
    graph: Graph = field(compare=False)
    target: Target = field(compare=False)
    is_timed: bool

    @functools.cached_property
    def program(self) -> Program:
        context = Context(self.target, "highest", "recompute", is_ordered=True)
        is_ordered = self.snapshot is not None and not has_blocks(self.graph)
        passes = pipeline.PRODUCT + (pipeline.ORDER if is_ordered else ())
        return Program(self.graph, context, passes, is_timed=self.is_timed)

    def read(self, residuals: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return residuals if self.snapshot is None else [residuals[i] for i in self.snapshot]


@dataclass(frozen=True)
class LinearPart:
    program: Program  # (residuals, vector) -> product
    is_half: bool
    exact: ExactPart | None  # None if no products are better than the program's

    def __call__(self, residuals: Sequence[jax.Array], vector: Vector, is_exact: bool) -> Vector:
        if is_exact and self.exact is not None:
            return tuple(self.exact.program(*self.exact.read(residuals), *vector))
        arrays = *residuals, *vector
        is_guarded = self.is_half and not is_top_level()
        return tuple((_undifferentiable(self.program) if is_guarded else self.program)(*arrays))

    def add_to(
        self, total: Vector, residuals: Sequence[jax.Array], vector: Vector, is_exact: bool
    ) -> Vector:
        """total + the product, outside any trace. It uses up `total`."""
        if is_exact and self.exact is not None:
            return tuple(self.exact.program.add_to(total, *self.exact.read(residuals), *vector))
        return tuple(self.program.add_to(total, *residuals, *vector))


def _undifferentiable(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    guarded = jax.custom_jvp(lambda *arrays: function(*arrays))

    @guarded.defjvp
    def _(primals: object, tangents: object) -> PyTree:
        raise TypeError(
            "An operator with precision='fast' cannot be differentiated, because its float16 "
            "scales hold only for its own products. Use precision='mixed'."
        )

    return guarded


class Linearized(NamedTuple):
    error: jax.Array | None  # that the trial of float16 found
    value: jax.Array
    gradient: Vector
    computed: list[jax.Array]  # the residuals that are not shared inputs


@dataclass(frozen=True)
class Linearization:
    once: Program  # (data, arrays) -> value, gradient, computed float32 residuals
    read: tuple[int, ...]  # the inputs that are float32 residuals too, before the computed ones
    narrowing: Narrowing | None
    each: LinearPart  # whose residuals are the shared inputs, and then the computed ones
    keeping: Keeping  # of the float32 residuals
    plan: Plan = field(compare=False)  # another memory limit need not mean another program
    written: Written = field(compare=False)
    shortcuts: Shortcuts | None = field(compare=False)
    _compiled_for: set[object] = field(default_factory=set, compare=False, init=False)

    @functools.cached_property
    def gradient(self) -> Program:
        """The part of `once` that gives the gradient."""
        return self.once.only("gradient")

    @functools.cached_property
    def again(self) -> Program:
        """`once` without the gradient."""
        return self.once.only("value", "residuals")

    @functools.cached_property
    def split(self) -> tuple[Program, Program]:
        """`again` and the product, with the linearization in split precision."""
        each = self.each.program
        if self.plan.memory != "keep":
            each = each.only("product", passes=pipeline.SPLIT)
        return self.once.only("value", "residuals", passes=pipeline.SPLIT), each

    @property
    def optional_narrowing(self) -> Narrowing | None:
        """What an operator on one batch may try, and keep beside its float32 residuals."""
        found = self.shortcuts and not self.shortcuts.is_shared and self.shortcuts.float16
        return found.narrowing if found else None

    @functools.cached_property
    def is_run_by_host(self) -> bool:
        """Whether a loop over batches is quicker to compile or to run if the host runs it."""
        return has_blocks(self.each.program.graph) or self.shortcuts is not None

    @functools.cached_property
    def shared(self) -> tuple[int, ...]:
        """The inputs that `each` reads without a copy."""
        if self.narrowing is None:
            return self.read
        return tuple(self.narrowing.passed(self.read))

    def run_once(self, inputs: Sequence[jax.Array], pieces: int) -> Linearized:
        """The gradient has `pieces` arrays."""
        if not is_top_level():
            run = functools.partial(self._run, pieces=pieces)
            return (run if self.narrowing is None else _undifferentiable(run))(inputs)
        # The product takes longest, and a solver can compile its own steps in the meantime.
        if any(jobs := self.jobs(inputs)):
            unhurried = functools.partial(self._exact_jobs, inputs)
            scheduler.compile_ahead(*jobs, on_a_gpu=self.plan.device == "gpu", unhurried=unhurried)
        if self.narrowing is not None and not are_off_any_mesh(inputs):
            return _in_one_program(self, inputs, pieces)  # so that XLA shards the trial's vectors
        return self._run(inputs, pieces)

    def _run(self, inputs: Sequence[jax.Array], pieces: int) -> Linearized:
        value, *rest = self.once(*inputs)
        gradient, computed = tuple(rest[:pieces]), rest[pieces:]
        if self.narrowing is None:
            return Linearized(None, value, gradient, computed)
        float32 = [*(inputs[position] for position in self.read), *computed]
        verdict, residuals = self.narrowing(float32, gradient)
        return Linearized(verdict.error, value, gradient, residuals[len(self.shared) :])

    def jobs(self, inputs: Sequence[jax.Array]) -> tuple[list[Job], list[Job]]:
        """What to compile for `run_once` and for products. The caller must compile it."""
        if self.narrowing is None and not self.plan.has_long_products:
            return [], []  # a solver compiles a short product into its own loop
        if (place := tied_sharding(inputs)) in self._compiled_for or not are_off_any_mesh(inputs):
            return [], []
        self._compiled_for.add(place)

        once, read = self.once.jobs(inputs, place), [inputs[i] for i in self.read]
        if narrowing := self.narrowing or self.optional_narrowing:
            first = [*once, *narrowing.measure.jobs(read, place)]
            later = narrowing.jobs(read, place)
            return ([*later, *first], []) if self.narrowing else (first, later)
        later = self.each.program.jobs(read, place)
        if self.shortcuts and self.shortcuts.are_foreseen:
            later += self.shortcut_jobs(inputs)
        return once, later

    def _exact_jobs(self, inputs: Sequence[jax.Array]) -> list[Job]:
        """Most solvers check their results by a true product. A trial on one batch has its own."""
        exact = self.each.exact
        if not exact or exact.is_timed or exact.snapshot is not None or self.optional_narrowing:
            return []
        return exact.program.jobs([inputs[i] for i in self.read], tied_sharding(inputs))

    def shortcut_jobs(self, inputs: Sequence[jax.Array]) -> list[Job]:
        """What to compile for the first trial over batches, if nothing has asked for it yet."""
        key = "shortcuts", (place := tied_sharding(inputs))
        if key in self._compiled_for or self.plan.device != "gpu" or not are_off_any_mesh(inputs):
            return []
        self._compiled_for.add(key)
        if not (self.shortcuts and (half := self.shortcuts.float16)):
            return []
        programs = [self.again] if self.shortcuts.must_narrow else [self.again, self.split[0]]
        read = [inputs[i] for i in self.read]
        jobs = [*half.narrowing.jobs(read, place), *half.narrowing.measure.jobs(read, place)]
        return [*jobs, *(job for program in programs for job in program.jobs(inputs, place))]


def are_off_any_mesh(inputs: Sequence[jax.Array]) -> bool:
    shardings = (x.sharding for x in inputs if isinstance(x, jax.Array))
    is_single = all(not isinstance(x, jax.NamedSharding) and x.num_devices == 1 for x in shardings)
    return is_single and jax.sharding.get_abstract_mesh().empty


_in_one_program = jit(Linearization._run, static_argnums=(0, 2))
