"""The diagonal of a Gauss-Newton or Fisher matrix, as the squares of single examples' gradients.

Those are EKFAC's eigenvalues with the axes themselves as eigenvectors, so the same sums give them,
and the same tests on each batch confirm that they do.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler import pipeline
from hvp._compiler.backend import Program
from hvp._compiler.config import Target
from hvp._compiler.frontend.call import Call
from hvp._compiler.frontend.fresh import has_own_rules
from hvp._compiler.frontend.objective import Objective
from hvp._compiler.ir.graph import Graph
from hvp._compiler.options import Curvature, Options
from hvp._compiler.plan.linearization import Linearization
from hvp._compiler.plan.memory import working_bytes
from hvp._compiler.plan.report import Plan
from hvp._compiler.plan.single import evaluate
from hvp._operators.kronecker import criterion
from hvp._operators.kronecker.checked import CheckedSums, placed
from hvp._operators.kronecker.examples import Layout
from hvp._operators.kronecker.tasks import Bases, Settings, Survey, Task
from hvp._operators.replay import NeedsProducts, Replay
from hvp._operators.traits import Allowance, Diagonal, student_factor
from hvp._params import vectors
from hvp._params.space import Space, Vector, zero_vector
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.noise import TF32_NOISE

Visit = Callable[[Linearization, Sequence[jax.Array], float], None]
"""Takes a batch's programs, their inputs, and the batch's weight in the matrix."""

_DRAWS = 16  # independent estimates of a batch, whose scatter gives the standard error
_ROUNDINGS = 256  # by which the criterion may be off its model, or concave
_SAFETY = 2  # a factor on the estimate of memory, since nothing holds XLA to an order
_HELD_VECTORS = 6
_MOST_GRADIENT_CHANGE = 1e-3


def diagonal_over(
    each_batch: Callable[[Visit], None], space: Space, plan: Plan, allowance: Allowance
) -> Diagonal | None:
    """It reads the batches once."""
    if not allowance.passes:
        return None
    squares = _Squares(space, plan, allowance)
    try:
        each_batch(squares.add)
    except (NeedsProducts, FloatingPointError):  # Products say where NaN comes from.
        return None
    except (TypeError, ValueError, NotImplementedError):
        if Target.of().config.is_strict:
            raise
        return None
    return Diagonal(squares.value, squares.stderr, jax.device_put(np.int32(squares.passes)))


class _Accurate(Objective):
    """Rounding would otherwise destroy the gradient of an example that the model is sure of."""

    @functools.cached_property
    def forward(self) -> Graph:
        return pipeline.run(pipeline.ACCURATE, self._graphs[0], self.context())


class _Squares(CheckedSums):
    _objective = _Accurate

    def __init__(self, space: Space, plan: Plan, allowance: Allowance) -> None:
        self._room = plan.memory_limit - plan.residual_bytes - _HELD_VECTORS * space.vector_bytes
        # A power of two changes seldom with the free memory, and each change compiles.
        entries = 1 << (max(self._room // (32 * space.dtype.itemsize), 1).bit_length() - 1)
        settings = Settings(None, 1, is_rounded=plan.precision is None, is_entrywise=True)
        settings = settings._replace(entries_at_once=min(entries, settings.entries_at_once))
        options = Options(Curvature.GAUSS_NEWTON, "highest", None, has_aux=False)
        super().__init__(options, settings, allowance.seed)
        self._space, self._allowance, self._batches = space, allowance, 0
        self._most_misfit = _ROUNDINGS * float(np.finfo(space.dtype).eps)
        self._admitted: set[Program] = set()
        self._scope = object()
        self.value, self.stderr, self.passes = zero_vector(space), zero_vector(space), 0

    def add(self, linearization: Linearization, inputs: Sequence[jax.Array], weight: float) -> None:
        written = linearization.written
        has_rules = any(map(has_own_rules, written.graphs))
        call = Replay(written, inputs, self._space, self._scope if has_rules else None)
        if has_rules:
            self._require_same_gradient(call, linearization, inputs)
        mean, draws, passes = self._draw(call)
        share = weight * student_factor(draws) / math.sqrt(draws * (draws - 1)) if draws > 1 else 0
        for count in range(2, draws + 1):
            drawn, numbers = self._draw(call)[0], self._numbers(count, share)
            mean, self.stderr = _with_draw(mean, self.stderr, drawn, *numbers)
        noise = TF32_NOISE if self._is_rounded(call) else 0
        numbers = self._numbers(weight, noise)
        self.value, self.stderr = _with_batch(self.value, self.stderr, mean, *numbers)
        self.passes, self._batches = max(self.passes, draws * passes), self._batches + 1
        if self._allowance.after_batch:
            self._allowance.after_batch(self._batches)

    def _draw(self, call: Call) -> tuple[Vector, int, int]:
        """An estimate of the batch's diagonal, how many of them to take, and its passes."""
        survey = self._survey(call)
        layers = survey.assignment.layers
        axes: list[Bases] = [(None, None)] * len(layers)
        found = self._of_batch(call, survey, axes, True, self._batches, lambda: None)
        sums, checks, (_, task, groups) = found
        if checks.concavity > self._most_misfit:
            raise NeedsProducts
        is_grouped = _is_grouped(survey, task.layout)
        is_exact = task.method == "blocks" and (not is_grouped or groups == _count(task.layout))
        value = placed(self._space, layers, sums.diagonal, sums.eigenvalues)
        draws = 1 if is_exact else self._draws_and_width(is_grouped)[0]
        return value, draws, task.passes * (1 + groups * is_grouped)

    def _curvature(self, survey: Survey, layout: Layout) -> tuple[criterion.Method, int]:
        outputs, is_grouped = survey.size // _count(layout), _is_grouped(survey, layout)
        is_exact = self._affords_exact(survey, layout, outputs)
        draws, width = self._draws_and_width(is_grouped)
        method = self._best_method(survey, is_exact or (is_grouped and 2 * outputs <= width))
        if method == "blocks" and is_exact:
            return method, outputs
        # Where examples mix, a pass gives just one draw, and is no better than a product.
        if layout.is_coupled or _mixes(layout) or method == "lanczos" or draws < 2:
            raise NeedsProducts
        return method, outputs if method == "blocks" else 1 if is_grouped else width

    def _groups(self, survey: Survey, task: Task) -> int:
        count = _count(task.layout)
        if task.method == "blocks" and self._affords_exact(survey, task.layout, task.passes):
            return count
        return max(1, min(count, self._draws_and_width(True)[1] // task.passes - 1))

    def _affords_exact(self, survey: Survey, layout: Layout, outputs: int) -> bool:
        each = 1 + _count(layout) * _is_grouped(survey, layout)
        return outputs * each <= self._allowance.passes

    def _draws_and_width(self, is_grouped: bool) -> tuple[int, int]:
        """How many estimates to take if none is exact, and the passes for each."""
        passes = self._allowance.passes if is_grouped else self._allowance.samples
        draws = min(_DRAWS, passes // (1 + is_grouped))
        return draws, passes // draws

    def _admit(self, program: Program, call: Call) -> None:
        if program not in self._admitted:
            held = sum(map(call.target.shares.bytes_of, program.graph.inputs))
            if held + _SAFETY * working_bytes(program.graph, call.target) > self._room:
                raise NeedsProducts
            self._admitted.add(program)

    def _require_same_gradient(
        self, call: Call, linearization: Linearization, inputs: Sequence[jax.Array]
    ) -> None:
        """A derivative rule is Python code that runs again now, and may read other values."""
        before = linearization.run_once(inputs, len(self._space.piece_shapes)).gradient
        (now,) = evaluate(call, zero_vector(call.space), self._options, "gradient")[1]
        change, size = processes.to_host(_compared(self._space, call.space, before, now))
        if not change <= _MOST_GRADIENT_CHANGE * size:
            raise NeedsProducts

    def _numbers(self, *numbers: float) -> list[jax.Array]:
        return jax.device_put([np.array(x, self._space.dtype) for x in numbers])


def _count(layout: Layout) -> int:
    return layout.examples.count


def _mixes(layout: Layout) -> bool:
    return any(owners is None for _, owners in layout.owners)


def _is_grouped(survey: Survey, layout: Layout) -> bool:
    """Whether some entries need passes of their own, each for a group of examples."""
    return _mixes(layout) or bool(survey.assignment.rough)


@jit
def _with_draw(
    mean: Vector, stderr: Vector, drawn: Vector, count: jax.Array, share: jax.Array
) -> tuple[Vector, Vector]:
    """Welford's update. It adds lengths and not their squares, which could underflow."""
    change = vectors.add(drawn, -1, mean)
    scatter = vectors.scale(share * jnp.sqrt(1 - 1 / count), change)
    return vectors.add(mean, 1 / count, change), tuple(map(jnp.hypot, stderr, scatter))


@jit
def _with_batch(
    value: Vector, stderr: Vector, mean: Vector, weight: jax.Array, noise: jax.Array
) -> tuple[Vector, Vector]:
    value = vectors.add(value, weight, mean)
    return value, tuple(map(jnp.maximum, stderr, vectors.scale(noise, value)))


@functools.partial(jit, static_argnums=(0, 1))
def _compared(space: Space, other: Space, before: Vector, now: Vector) -> list[jax.Array]:
    change = vectors.add(before, -1, space.from_leaves(other.to_leaves(now)))
    return [vectors.norm(change), vectors.norm(before)]
