"""The choice of the fastest way to linearize that fits in memory."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax

from hvp._compiler import pipeline
from hvp._compiler.backend import Program
from hvp._compiler.frontend.call import Call
from hvp._compiler.frontend.differentiation import Mode
from hvp._compiler.frontend.objective import Objective
from hvp._compiler.ir.calls import is_block
from hvp._compiler.ir.graph import Atom, Graph, bodies
from hvp._compiler.ir.loops import flat_equations, open_as_written
from hvp._compiler.ir.primitives import MATMULS, callbacks_in
from hvp._compiler.kernels import trust
from hvp._compiler.options import Curvature, MemoryPlan, Options
from hvp._compiler.plan.linearization import ExactPart, Linearization, LinearPart
from hvp._compiler.plan.memory import (
    RECOMPUTED_SHARES,
    SAFETY_IN_ORDER,
    SAFETY_WHEN_OVERLAPPING,
    show_bytes,
    working_bytes,
    workspace_bytes,
)
from hvp._compiler.plan.report import Plan
from hvp._compiler.plan.shortcuts import Shortcuts
from hvp._compiler.plan.stages import Keeping
from hvp._compiler.plan.trial import TRIAL_VECTORS, Narrowing
from hvp._compiler.plan.variants import Split, Variants
from hvp._compiler.regions.parts import has_blocks
from hvp._runtime import residency
from hvp._runtime.devices import to_device
from hvp._runtime.noise import TF32_NOISE, rounding_noise
from hvp._runtime.scheduler import Job
from hvp._runtime.xla import is_top_level

_FEWER_SOLVER_VECTORS = 12  # where no plan leaves enough, and solvers work piece by piece
_LARGEST_BLOCK = 64


def linearize(call: Call, options: Options) -> tuple[Linearization, list[jax.Array]]:
    """The programs for a call, and the data that go before the call's arrays."""

    def build() -> tuple[tuple[Linearization, list[trust.Check]], list[jax.Array]]:
        (found, data), checks = trust.assuming(lambda: _Planner(call, options).choose())
        return (found, checks), data

    def jobs() -> list[Job]:
        # A loop over batches takes the other programs into its own.
        if not (is_top_level() and (options.batches_held is None or linearization.is_run_by_host)):
            return []
        once, each = linearization.jobs([*data, *call.arrays])
        return [*each, *once]

    (linearization, checks), data = call.recall((options, trust.failures()), build)
    has_a_trial = linearization.optional_narrowing is not None
    if not (trust.defer(checks, has_a_trial) or trust.hold(checks, jobs)):
        return linearize(call, options)
    residency.refuse_callbacks(linearization.plan.callbacks)
    return linearization, data


@dataclass(frozen=True)
class _Candidate:
    split: Split
    memory: MemoryPlan
    overlaps: bool
    once: Graph
    each: Graph
    trial: tuple[Graph, ...]  # what measures for float16, and what converts to it
    keeping: Keeping
    residual_bytes: int
    building: int  # bytes at the peak
    multiplying: int
    working: int
    per_vector: int
    per_exact_vector: int

    @property
    def peak(self) -> int:
        return max(self.building, self.multiplying)


class _Planner:
    def __init__(self, call: Call, options: Options) -> None:
        self._call, self._options, self._space = call, options, call.space
        self._precision = None if call.space.dtype == "float64" else options.precision
        self._limit = options.memory_limit or call.target.memory
        self._objective, self._tuned = Objective(call, options), call.target.tuned
        self._is_one_batch = options.batches_held is None
        if self._precision == "auto" and not self._may_repay_a_trial():
            self._precision = "mixed"
        self._variants = self._new_variants()

    def _new_variants(self) -> Variants:
        return Variants(self._objective, self._precision, self._is_one_batch)

    def _may_repay_a_trial(self) -> bool:
        work, target, tuned = self._objective.multiplications, self._call.target, self._tuned
        if not (target.has_tf32 and is_top_level() and self._options.method == "autodiff"):
            return False
        if not self._is_one_batch:
            return work >= tuned.least_work_in_a_batch
        # A Jacobian's products, and those on a mesh, always run under a trace.
        if self._options.curvature is Curvature.JACOBIAN or self._space.layout.mesh is not None:
            return False
        has_room = 2 * tuned.solver_vectors * self._space.vector_bytes <= self._limit
        queueing = self._objective.equations * tuned.queued_work
        return has_room and work - queueing >= tuned.least_work_in_one_batch

    def _fastest(self) -> tuple[_Candidate, list[_Candidate]]:
        """The one that fits, and those passed over for it."""
        if self._precision == "auto" and self._is_one_batch:
            first = next(self._candidates())
            roomy = replace(first, multiplying=first.multiplying + self._bytes_for_float16(first))
            if first.memory == "keep" and self._leaves_room(roomy, self._tuned.solver_vectors):
                return first, []
            self._precision = "mixed"
            self._variants = self._new_variants()
        tried = list[_Candidate]()
        for candidate in self._candidates():
            if self._leaves_room(candidate, self._tuned.solver_vectors):
                return candidate, tried
            tried.append(candidate)
        tried += self._smaller_than(tried) if self._variants.has_blocks else []
        candidate = self._compromise(tried)
        return candidate, tried[: tried.index(candidate)]

    def choose(self) -> tuple[Linearization, list[jax.Array]]:
        candidate, tried = self._fastest()
        split, data = candidate.split, candidate.split.graph.closure
        program = functools.partial(
            Program, context=split.context, overlaps_kernels=candidate.overlaps
        )
        # Timing also passes over kernels whose scratch space does not fit.
        is_timed = candidate.peak > self._limit // 2 or self._call.target.device.platform != "gpu"
        each = program(candidate.each, is_timed=is_timed or not has_blocks(candidate.each))
        once, *trial = (program(x, is_timed=is_timed) for x in (candidate.once, *candidate.trial))
        plan, exact, narrowing = self._plan(candidate, tried), None, None
        if split.has_exact:
            whole, room = split.from_snapshot, _block_bytes(candidate, plan.block_size)
            exact = ExactPart(
                once if whole else each,
                split.last.snapshot if whole else None,
                min(plan.block_size, room // candidate.per_exact_vector),
                whole or candidate.each,
                self._call.target,
                is_timed,
            )
        if split.trial is not None:
            narrowing = Narrowing(trial[0], trial[1], each, split.last.shared, split.trial[1])
        shortcuts = None
        if self._is_one_batch:
            has_shortcuts = self._precision == "auto" and plan.has_long_products
        else:
            has_shortcuts = split.context.may_narrow and is_top_level()
        if has_shortcuts:
            work, batches = self._objective.multiplications, self._options.batches_held
            has_room = plan.spare_bytes >= self._bytes_for_float16(candidate)
            shortcuts = Shortcuts(
                split, candidate.keeping, work, program, is_timed, batches, has_room
            )
        linear, read = LinearPart(each, split.is_half, exact), split.stages.shared
        written = self._objective.written(once, data)
        linearization = Linearization(
            once, read, narrowing, linear, candidate.keeping, plan, written, shortcuts
        )
        return linearization, [to_device(item) for item in data]

    def _bytes_for_float16(self, candidate: _Candidate) -> int:
        """At most, beside the float32 residuals."""
        return candidate.residual_bytes + TRIAL_VECTORS * self._space.vector_bytes

    def _leaves_room(self, candidate: _Candidate, vectors: int) -> bool:
        solving = candidate.multiplying + vectors * self._space.vector_bytes
        return max(candidate.building, solving) <= self._limit

    def _compromise(self, candidates: list[_Candidate]) -> _Candidate:
        """The fastest that leaves a solver enough, or else nearly the most there is."""
        least = min(candidates, key=lambda candidate: candidate.peak)
        if least.peak > self._limit:
            raise MemoryError(self._refusal(least))
        nearly = min(self._limit, least.peak + self._space.vector_bytes // 4)
        is_large = self._space.layout.apart or self._space.is_large
        enough = _FEWER_SOLVER_VECTORS if is_large else self._tuned.solver_vectors
        return next(c for c in candidates if self._leaves_room(c, enough) or c.peak <= nearly)

    def _candidates(self) -> Iterator[_Candidate]:
        """From the fastest to the smallest."""
        can_keep = self._options.method == "autodiff"
        # Over batches, float16 is one of the `Shortcuts`.
        can_narrow = can_keep and self._is_one_batch and self._precision == "fast"
        halves = (True, False) if can_narrow else (False,)
        kept: list[tuple[MemoryPlan, bool]] = [("keep", False), ("keep", True), ("lean", True)]
        for ways in [kept] * can_keep + [[("recompute", True)]]:
            for is_half, saves, (memory, ordered) in itertools.product(halves, (False, True), ways):
                is_allowed = self._call.target.config.memory in (None, memory)
                if is_allowed and (split := self._variants.get(memory, is_half, saves)):
                    yield self._measure(split, memory, ordered)
            # Blocks that keep nothing need as much at the peak as "lean" does.
            if self._variants.has_blocks:
                return

    def _smaller_than(self, tried: list[_Candidate]) -> list[_Candidate]:
        """Computing blocks again is slow, so it only makes room for a modest solver."""
        modest = min(self._tuned.solver_vectors, self._limit // 4 // self._space.vector_bytes)
        found, ways = list[_Candidate](), list[MemoryPlan](["lean", "recompute"])
        for memory, share, saves in itertools.product(ways, RECOMPUTED_SHARES, (False, True)):
            if any(self._leaves_room(x, modest) for x in (*tried, *found)):
                break
            is_allowed = self._call.target.config.memory in (None, memory)
            if is_allowed and (split := self._variants.get(memory, False, saves, share)):
                found.append(self._measure(split, memory, ordered=True))
        if not any(self._leaves_room(x, modest) for x in (*tried, *found)):
            # Only as one program does the rest of the network follow the user's checkpoints.
            self._objective.keep_in_one_program()
            self._variants = self._new_variants()
            found += self._candidates()
        return found

    def _measure(self, split: Split, memory: MemoryPlan, ordered: bool) -> _Candidate:
        may_overlap = not ordered and self._call.target.platform == "gpu"
        ordered = ordered and not split.graph.has_mutable_state
        target, vector = self._call.target, self._space.vector_bytes
        split = replace(split, context=replace(split.context, is_ordered=ordered))
        bytes_of = target.shares.bytes_of
        safety = SAFETY_IN_ORDER if ordered else SAFETY_WHEN_OVERLAPPING
        schedule = functools.partial(pipeline.run, pipeline.ORDER, context=split.context)
        once, each = schedule(split.stages.once), schedule(split.last.each)
        inputs = split.stages.once.inputs
        is_batch = [False] * len(split.graph.closure) + [x == 1 for x in self._call.owners]
        keeping = split.stages.keeping(is_batch, target)
        residuals = sum(map(bytes_of, _computed_residuals(split)))
        held = sum(map(bytes_of, inputs)) + residuals
        if (batches := self._options.batches_held) is not None:
            # A loop over batches also holds the sums, and a copy of the batch it is at.
            batch = sum(map(bytes_of, itertools.compress(inputs, is_batch)))
            held += int(batch * (batches + 1)) + 2 * vector
        working = working_bytes(each, target)
        at_most = int(safety * working)
        if self._adds_in_place(each, memory):
            in_flight = 2 * max(self._space.piece_bytes)
            at_most = working_bytes(each, target, safety, is_added=True) + vector + in_flight
        elif has_blocks(each):
            at_most = working_bytes(each, target, safety)
        overlaps = may_overlap and working <= self._tuned.largest_overlapping_bytes
        held += workspace_bytes(each) if overlaps else 0
        in_float32 = sum(map(bytes_of, split.stages.residuals))
        building = safety * max(0, working_bytes(once, target) - in_float32)
        if has_blocks(once):
            building = max(0, working_bytes(once, target, safety) - in_float32)
        if trial := split.trial_graphs():
            # The float32 residuals stay until the trial is over.
            trying = safety * max(working, working_bytes(trial[0], target)) + TRIAL_VECTORS * vector
            converted = sum(map(bytes_of, split.last.residuals))
            building = in_float32 - residuals + max(building, converted + trying)
        per_vector = per_exact_vector = at_most + vector
        if split.from_snapshot is not None:
            per_exact_vector = working_bytes(split.from_snapshot, target, SAFETY_IN_ORDER) + vector
        # One program cuts all the leaves out of the flat vector at once.
        held_for_product = held + (0 if has_blocks(each) else self._space.joined_bytes)
        return _Candidate(
            split,
            memory,
            overlaps,
            once,
            each,
            trial,
            keeping,
            residuals,
            held + int(building),
            held_for_product + max(per_vector, per_exact_vector),
            working,
            per_vector,
            per_exact_vector,
        )

    def _adds_in_place(self, each: Graph, memory: MemoryPlan) -> bool:
        """Whether memory is short, and the vectors are so large that their leaves lie apart."""
        is_large = bool(self._space.layout.apart) and self._is_one_batch
        return is_large and memory != "keep" and has_blocks(each)

    def _plan(self, chosen: _Candidate, passed_over: list[_Candidate]) -> Plan:
        split, is_half, target = chosen.split, chosen.split.is_half, self._call.target
        spare = self._limit - chosen.multiplying
        adds_in_place = self._adds_in_place(chosen.each, chosen.memory)
        block_bytes = min(spare // 4, self._tuned.vector_block_bytes)
        block_size = min(_LARGEST_BLOCK, block_bytes // chosen.per_vector)
        block_size = block_size if block_size >= 8 and not has_blocks(chosen.each) else 1
        spare += 2 * self._space.vector_bytes * adds_in_place
        touched = chosen.residual_bytes + chosen.working
        is_long = touched >= self._tuned.long_product_bytes or (
            has_blocks(chosen.each)
            or chosen.each.multiplications({"conv_general_dilated"})
            >= self._tuned.long_convolutions
        )

        notes = [
            f"'{c.memory}'{' in float16' * c.split.is_half} would need {show_bytes(c.peak)}, and "
            f"a solver {show_bytes(self._tuned.solver_vectors * self._space.vector_bytes)} more"
            for c in {(c.memory, c.split.is_half): c for c in passed_over}.values()
            if (c.memory, c.split.is_half) != (chosen.memory, is_half)
        ]
        if target.memory_guess and self._options.memory_limit is None:
            notes.append(target.memory_guess)
        if split.mode is Mode.REVERSE:
            notes.append("a custom_vjp in the loss has no forward mode")
        if self._precision == "fast" and self._is_one_batch and not is_half:
            notes.append(
                "float16 needs memory for its trial, and float32 matmuls that it can reach"
            )
        elif is_half and _has_float32_matmul_in_a_body(chosen.each, chosen.memory):
            notes.append(
                "matmuls inside branches, while loops and nested scans run as under 'mixed'"
            )

        arithmetic = {TF32_NOISE: "TF32", rounding_noise("float32"): "float32"}.get(split.noise)
        if split.noise < rounding_noise("float32"):
            arithmetic = "float64"
        return Plan(
            device=target.platform,
            mode=split.mode.value,
            precision="mixed" if self._options.precision == "auto" else self._options.precision,
            arithmetic="scaled float16" if is_half else arithmetic or "16 bits",
            eps=split.noise,
            rewrites=split.context.findings.lines,
            memory=chosen.memory,
            residual_bytes=chosen.residual_bytes,
            peak_bytes=chosen.peak,
            spare_bytes=spare - _block_bytes(chosen, block_size) + _block_bytes(chosen, 1),
            memory_limit=self._limit,
            block_size=block_size,
            overlaps_kernels=chosen.overlaps,
            notes=tuple(notes),
            callbacks=callbacks_in(split.graph),
            has_long_products=is_long,
            adds_in_place=adds_in_place,
        )

    def _refusal(self, least: _Candidate) -> str:
        is_default, kind = self._options.memory_limit is None, self._options.curvature
        how = "" if kind is Curvature.JACOBIAN else f" with {kind.value}.from_batches"
        return (
            f"One product needs about {show_bytes(least.peak)} ({least.peak:,} bytes) even with "
            f"the '{least.memory}' plan, but {'the device' if is_default else 'memory_limit'} "
            f"allows {show_bytes(self._limit)} ({self._limit:,} bytes). Split the data{how}, "
            "put jax.checkpoint around the model's blocks, choose fewer entries with wrt, or raise "
            "memory_limit."
        )


def _computed_residuals(split: Split) -> list[Atom]:
    """The residuals that are not inputs."""
    if split.half is None:
        return list(split.stages.residuals)
    first, wide = len(split.stages.shared), split.half.once.inputs
    return [*(wide[i] for i in split.half.shared if i >= first), *split.half.residuals]


def _has_float32_matmul_in_a_body(graph: Graph, memory: MemoryPlan) -> bool:
    # Recomputing, the outermost scans also hold the gradient's matmuls, which stay in float32.
    outer = flat_equations((open_as_written(graph) if memory == "recompute" else graph).equations)
    inner = (
        step for eq in outer if not is_block(eq) for body in bodies(eq) for step in body.walk()
    )
    return any(x.primitive.name in MATMULS and x.invars[0].aval.dtype == "float32" for x in inner)


def _block_bytes(candidate: _Candidate, block_size: int) -> int:
    """The room for a block of products, which a true float32 product also uses."""
    return max(block_size * candidate.per_vector, candidate.per_exact_vector)
