"""A pass over the training examples, which scores each against a block of solutions."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.frontend.call import require_functions
from hvp._compiler.options import Curvature, Options
from hvp._influence.order import Ordered
from hvp._influence.solving import concatenated
from hvp._operators import blocks
from hvp._params.space import Space, Vector
from hvp._problems.batches.examples import Examples
from hvp._problems.frameworks import problem_of
from hvp._problems.protocol import Gradients
from hvp._results.progress import Bar, wants_bar
from hvp._results.status import warn
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.types import Function, PyTree
from hvp._runtime.xla import is_top_level
from hvp._solvers.core import arguments

_CHUNKS_A_STRETCH = 32
_FEWEST_TO_MERGE = 4096
_NO_FAULT = np.iinfo(np.int32).max


class Scores(NamedTuple):
    """With a row for each solution. A fault is an example whose score is not finite."""

    values: jax.Array  # with a last axis for the tokens, if the losses have one
    indices: jax.Array | None  # with `top`
    faults: jax.Array
    first_fault: jax.Array


@dataclass
class Tally:
    """The scores of a pass so far. New ones wait, so that few shapes of merge are compiled."""

    space: Space
    top: int | None
    scores: Scores | None = None
    merged: int = 0
    _waiting: list[jax.Array] = field(default_factory=list)

    @property
    def seen(self) -> int:
        return self.merged + sum(map(len, self._waiting))

    def add(self, overlaps: jax.Array) -> None:
        self._waiting.append(overlaps)
        fewest = _FEWEST_TO_MERGE // math.prod(overlaps.shape[2:])
        if self.seen - self.merged >= max(fewest, self.top or self.merged):
            self.settled()

    def settled(self) -> Scores | None:
        if self._waiting:
            first = arguments.on_device(np.int32(self.merged), self.space)
            scores = merged(self.scores, concatenated(self._waiting), first, self.top)
            self.scores, self.merged, self._waiting = scores, self.seen, []
        return self.scores


@functools.partial(jit, static_argnums=3)
def merged(old: Scores | None, overlaps: jax.Array, first: jax.Array, top: int | None) -> Scores:
    """The scores with those of more training examples, which are numbered from `first`."""
    values, tokens = -overlaps.swapaxes(0, 1), tuple(range(2, overlaps.ndim))
    indices = first + jax.lax.broadcasted_iota(np.int32, values.shape[:2], 1)
    is_fault = ~jnp.isfinite(values.sum(tokens))
    faults, first_fault = is_fault.sum(1, np.int32), jnp.where(is_fault, indices, _NO_FAULT).min(1)
    if old is not None:
        faults, first_fault = faults + old.faults, jnp.minimum(first_fault, old.first_fault)
        values = concatenated([old.values, values], axis=1)
        indices = indices if old.indices is None else jnp.concatenate([old.indices, indices], 1)
    if top is None:
        return Scores(values, None, faults, first_fault)
    totals = values.sum(tokens)
    size = jnp.where(jnp.isfinite(totals), jnp.abs(totals), -1)
    chosen = jax.lax.top_k(size, min(top, size.shape[1]))[1]
    values = jnp.take_along_axis(values, jnp.expand_dims(chosen, tokens), axis=1)
    return Scores(values, jnp.take_along_axis(indices, chosen, axis=1), faults, first_fault)


class Scorer:
    """`read_space` gives the space of the solutions from the parameters, once those are JAX's."""

    def __init__(
        self,
        losses: Function,
        params: PyTree,
        train: PyTree,
        read_space: Callable[[PyTree], Space],
        *,
        top: int | None,
        batch_size: int,
        progress: bool | None,
        test_losses: Function | None = None,
        is_self: bool = False,
    ) -> None:
        self.top = None if top is None else arguments.count(top, "top")
        self._batch_size = arguments.count(batch_size, "batch_size")
        has_bar = wants_bar(progress) and is_top_level() and processes.is_first()
        self.bar = (
            Bar("influence", None, at_once=bool(progress), unit="examples") if has_bar else None
        )
        self.gradients = self.test_gradients = _gradients("losses", losses, params, read_space)
        self.space = space = self.gradients.space
        self.has_test_losses = test_losses is not None and test_losses is not losses
        if self.has_test_losses:
            self.test_gradients = _gradients("test_losses", test_losses, params, lambda _: space)
        also = [self.test_gradients] * (is_self and self.has_test_losses)
        self.train = self._checked(Ordered(train, "train", [self.gradients, *also]), self.gradients)
        self._shown = 0

    def tests(self, given: PyTree) -> Ordered | None:
        """None for "self"."""
        tests = None if isinstance(given, str) else Ordered(given, "test", [self.test_gradients])
        if self.has_test_losses:
            self._checked(tests or self.train, self.test_gradients)
        return tests

    def _checked(self, examples: Ordered, gradients: Gradients) -> Ordered:
        with examples.batches.explaining():
            gradients.check(examples.first, self._batch_size)
        return examples

    def score(
        self,
        solutions: Vector,
        tally: Tally,
        after: Callable[[int], None] = lambda count: None,
        every: int | None = None,
    ) -> Scores:
        """Go on from where the tally stands. `after` is told of each stretch of examples."""
        chunks = _CHUNKS_A_STRETCH if every is None else every // self._batch_size
        # A stretch's scores are all held at once, and tokens multiply their number.
        chunks = int(np.clip(chunks, 1, 1 if self.gradients.has_tokens else _CHUNKS_A_STRETCH))
        for stretch in self.train.stretches(self._batch_size, chunks, tally.seen):
            program = self.gradients.overlaps(stretch.examples, stretch.size, solutions)
            _, overlaps = stretch.map(functools.partial(_call, program, solutions))
            tally.add(overlaps)
            self.show(len(stretch), overlaps)
            after(len(stretch))
        scores = tally.settled()
        assert scores is not None
        return scores

    def own_overlaps(
        self, examples: Examples, arrays: list[jax.Array], solutions: Vector
    ) -> jax.Array:
        """Those of each example in a chunk with its own solution, one example at a time."""
        program = self.gradients.overlaps(examples, 1, _first_rows(solutions))

        def of_one(row: Vector) -> Vector:
            return (program(*(x[None] for x in row))[1].squeeze((0, 1)),)

        given = *solutions, *arrays
        return blocks.for_each(of_one, given, True, 1, traceable=not is_top_level())[0]

    def losses_of(self, examples: Ordered, gradients: Gradients, block: Vector) -> np.ndarray:
        """From the program that also gives the overlaps with a block."""
        found = []
        for stretch in examples.stretches(self._batch_size, _CHUNKS_A_STRETCH, 0):
            program = gradients.overlaps(stretch.examples, stretch.size, block)
            found.append(stretch.map(lambda x, run=program: _as_column(run(*block, *x)[0])))  # type: ignore[misc]
        return np.concatenate(processes.to_host(found))[:, 0].astype(np.float64)

    def show(self, count: int, outcome: jax.Array) -> None:
        if self.bar is not None:
            jax.block_until_ready(outcome)
            self._shown += count
            self.bar.show(self._shown)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


_as_column = jit(lambda values: values.reshape(len(values), -1).sum(1, keepdims=True))
_first_rows = jit(lambda block: tuple(piece[:1] for piece in block))


def _gradients(
    name: str, losses: Any, params: PyTree, read_space: Callable[[PyTree], Space]
) -> Gradients:
    require_functions({name: losses})
    options = Options(Curvature.EMPIRICAL_FISHER, None, None, has_aux=False)
    return problem_of({name: losses}, params, None, options).example_gradients(read_space)


def _call(program: Function, solutions: Vector, arrays: list[jax.Array]) -> PyTree:
    return program(*solutions, *arrays)


def is_sound(scores: Scores, residual: jax.Array) -> jax.Array:
    """Whether every score of a finite solution is finite. If not, it warns."""
    sound, faults, first = _unexplained(scores.faults, scores.first_fault, residual)
    if (known := arguments.fetch(faults, first)) is not None and known[0]:
        fate = "Their scores are not finite" if scores.indices is None else "They are ranked last"
        warn(
            f"influence met NaN or infinity in the loss or gradient of {known[0]} training "
            f"examples, first in number {known[1]}. {fate}."
        )
    return sound


@jit
def _unexplained(faults: jax.Array, first: jax.Array, residual: jax.Array) -> list[jax.Array]:
    is_finite = jnp.isfinite(residual)
    most = jnp.where(is_finite, faults, 0).max()
    return [most == 0, most, jnp.where(is_finite, first, _NO_FAULT).min()]
