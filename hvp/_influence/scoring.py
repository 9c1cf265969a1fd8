"""A pass over the training examples, which scores each against a block of solutions."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.options import Curvature, Options
from hvp._influence.order import Ordered
from hvp._params.space import Space, Vector
from hvp._problems.frameworks import problem_of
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
    """With a row for each solution. A fault is a score that is not finite."""

    values: jax.Array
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
        if self.seen - self.merged >= max(_FEWEST_TO_MERGE, self.top or self.merged):
            self.settled()

    def settled(self) -> Scores | None:
        if self._waiting:
            first = arguments.on_device(np.int32(self.merged), self.space)
            scores = merged(self.scores, jnp.concatenate(self._waiting), first, self.top)
            self.scores, self.merged, self._waiting = scores, self.seen, []
        return self.scores


@functools.partial(jit, static_argnums=3)
def merged(old: Scores | None, overlaps: jax.Array, first: jax.Array, top: int | None) -> Scores:
    """The scores with those of more training examples, which are numbered from `first`."""
    values = -overlaps.T
    indices = first + jax.lax.broadcasted_iota(np.int32, values.shape, 1)
    is_fault = ~jnp.isfinite(values)
    faults, first_fault = is_fault.sum(1, np.int32), jnp.where(is_fault, indices, _NO_FAULT).min(1)
    if old is not None:
        faults, first_fault = faults + old.faults, jnp.minimum(first_fault, old.first_fault)
        values = jnp.concatenate([old.values, values], axis=1)
        indices = indices if old.indices is None else jnp.concatenate([old.indices, indices], 1)
    if top is None:
        return Scores(values, None, faults, first_fault)
    size = jnp.where(jnp.isfinite(values), jnp.abs(values), -1)
    chosen = jax.lax.top_k(size, min(top, size.shape[1]))[1]
    values, indices = (jnp.take_along_axis(x, chosen, axis=1) for x in (values, indices))
    return Scores(values, indices, faults, first_fault)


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
    ) -> None:
        if not callable(losses):
            raise TypeError(
                f"losses must be a function, but is a {type(losses).__name__}. Pass the function "
                "itself, not its value, and before params."
            )
        self.top = None if top is None else arguments.count(top, "top")
        self._batch_size = arguments.count(batch_size, "batch_size")
        has_bar = wants_bar(progress) and is_top_level() and processes.is_first()
        self.bar = (
            Bar("influence", None, at_once=bool(progress), unit="examples") if has_bar else None
        )
        options = Options(Curvature.EMPIRICAL_FISHER, None, None, has_aux=False)
        problem = problem_of({"losses": losses}, params, None, options)
        self.gradients = problem.example_gradients(read_space)
        self.space = self.gradients.space
        self.train = self.dataset(train, "train")
        self._shown = 0
        with self.train.batches.explaining():
            self.gradients.check(self.train.first, self._batch_size)

    def dataset(self, given: PyTree, name: str) -> Ordered:
        return Ordered(given, name, self.gradients)

    def score(
        self,
        solutions: Vector,
        tally: Tally,
        after: Callable[[int], None] = lambda count: None,
        every: int | None = None,
    ) -> Scores:
        """Go on from where the tally stands. `after` is told of each stretch of examples."""
        chunks = _CHUNKS_A_STRETCH if every is None else every // self._batch_size
        chunks = int(np.clip(chunks, 1, _CHUNKS_A_STRETCH))
        for stretch in self.train.stretches(self._batch_size, chunks, tally.seen):
            program = self.gradients.overlaps(stretch.examples, stretch.size, solutions)
            _, overlaps = stretch.map(functools.partial(_call, program, solutions))
            tally.add(overlaps)
            self.show(len(stretch), overlaps)
            after(len(stretch))
        scores = tally.settled()
        assert scores is not None
        return scores

    def losses_of(self, examples: Ordered, block: Vector) -> np.ndarray:
        """From the program that also gives the overlaps with a block."""
        found = []
        for stretch in examples.stretches(self._batch_size, _CHUNKS_A_STRETCH, 0):
            program = self.gradients.overlaps(stretch.examples, stretch.size, block)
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


_as_column = jit(lambda values: values[:, None])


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
