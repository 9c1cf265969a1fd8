"""One Lanczos chain in two vectors, for a model of which no more fit.

The host updates the vectors piece by piece, in donated buffers. So no temporary is larger than a
piece, whatever XLA does, and there is a program for each shape and not for each leaf. The solver's
own programs see a chain of one entry, which stands in for the real one.
"""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.interface import space_of
from hvp._params import draws, vectors
from hvp._params.space import Space, Vector
from hvp._runtime import scheduler
from hvp._runtime.caches import light_jit
from hvp._runtime.types import Array, PyTree
from hvp._runtime.xla import is_top_level
from hvp._solvers.core import arguments, recurrence, stepping
from hvp._solvers.core.solver import Inputs, Solver, State

_Sums = tuple[jax.Array, ...]


class OneChain(Solver[Inputs, State]):
    """A solver whose vectors are all in `state.chain`, and whose chains begin at random."""

    law: ClassVar[draws.Law]

    @abc.abstractmethod
    def on_one_entry(self) -> Self | None:
        """The solver with a chain of one entry, or None if it has a basis or several chains."""

    @abc.abstractmethod
    def noted(self, state: State, alpha: jax.Array, beta: jax.Array) -> State:
        """All of a step but the change to the chain."""

    @abc.abstractmethod
    def new_draw(self, inputs: Inputs, state: State) -> tuple[jax.Array, Array, int | jax.Array]:
        """Whether `init` or `review` has just begun a chain, and its start's seed and number."""


def suits(A: Operator) -> bool:
    space = space_of(A)
    is_short = arguments.spare_vectors(A) < recurrence.work_vectors(A)
    is_alone = is_top_level() and space.layout.mesh is None and not interface.spans_processes(A)
    return is_alone and (is_short or not space.is_one_flat_array)


def work_vectors(A: Operator) -> int:
    """What a `OneChain` without a basis must reserve."""
    return interface.vectors_to_add(A) if suits(A) else recurrence.work_vectors(A)


@dataclass(frozen=True)
class InPlace:
    """It takes and gives the states of the real solver, and `small` is that on one entry."""

    small: OneChain[Any, Any]
    space: Space
    inputs: PyTree
    place: Sharding | None  # to which the products are tied

    def first_state(self) -> PyTree:
        self._compile_ahead()
        scheduler.wait()
        state = stepping.init(self.small, self._inputs, None)
        return self._joined(state, *self._begun(state, (), ()))

    def take(self, A: Operator, is_exact: bool, state: PyTree, limit: int) -> PyTree:
        """Like `Steps.take`. It consumes the state."""
        small, inputs, chain = self.small, self._inputs, state.chain
        vector, rest = self._scaled(chain.vector, 1), self._scaled(chain.tail, -1)
        state = state._replace(chain=stepping.init(small, inputs, None).chain)
        standing = stepping.standing_of(small, state)
        while not standing.done:
            if standing.is_review_due:
                state, flags = stepping.review(small, inputs, state)
                vector, rest = self._begun(state, vector, rest)
            elif standing.products >= limit or bool(standing.wants_exact) != is_exact:
                break
            else:
                rest, alpha = interface.add_product(A, vector, rest), self._number(0)
                for pair in zip(vector, rest, strict=True):
                    alpha = _add_overlap(alpha, *pair)
                rest, beta = self._unit(rest, alpha, vector)
                vector, rest = rest, self._scaled(vector, _negative(beta))
                state, flags = _noted(small, state, alpha, beta)
            standing = stepping.read(flags)
        return self._joined(state, vector, rest)

    def _unit(self, rest: Vector, alpha: jax.Array, vector: Vector) -> tuple[Vector, jax.Array]:
        """The direction of rest − alpha·vector, and its length."""
        sums: _Sums = (self._number(0),) * 3
        pieces = []
        for pair in zip(rest, vector, strict=True):
            piece, sums = _subtract(*pair, alpha, sums)
            pieces.append(piece)
        beta = _root(sums)
        return tuple(_divide(*pair, beta) for pair in zip(pieces, vector, strict=True)), beta

    def _begun(self, state: PyTree, vector: Vector, rest: Vector) -> tuple[Vector, Vector]:
        """The same vectors, unless the solver has begun a new chain."""
        is_new, words = _new_draw(self.small, self._inputs, state)
        if not jax.device_get(is_new):
            return vector, rest
        for piece in (*vector, *rest):
            piece.delete()
        random, zeros = draws.with_zeros(type(self.small).law, self.space, words, self.place)
        return self._unit(random, self._number(0), zeros)[0], zeros

    def _joined(self, state: PyTree, vector: Vector, rest: Vector) -> PyTree:
        front = state.chain.vector[0].shape[:-1]  # The one chain may be a block of one.
        vector, tail = self._scaled(vector, 1, front), self._scaled(rest, -1, front)
        return state._replace(chain=state.chain._replace(vector=vector, tail=tail))

    def _scaled(self, vector: Vector, by: int | jax.Array, front: tuple[int, ...] = ()) -> Vector:
        factor = self._number(by) if isinstance(by, int) else by
        pairs = zip(vector, self.space.piece_shapes, strict=True)
        return tuple(_scale(piece, factor, (*front, *shape)) for piece, shape in pairs)

    def _number(self, value: int) -> jax.Array:
        return jax.device_put(np.array(value, self.space.dtype), self.place)

    @property
    def _inputs(self) -> PyTree:
        return jax.device_put(self.inputs, self.place)

    def _compile_ahead(self) -> None:
        small, space, inputs, number = self.small, self.space, self._inputs, self._number(0)
        state = stepping.init(small, inputs, None)
        words, start = jax.device_put((np.zeros(2, np.uint32), np.uint32(0)), self.place)
        front = state.chain.vector[0].shape[:-1]
        calls: list[Any] = [
            (stepping.review, small, inputs, state),
            (_noted, small, state, number, number),
        ]
        for i in sorted(set(map(space.first_like, range(len(space.piece_shapes))))):
            piece = jax.ShapeDtypeStruct(space.piece_shapes[i], space.dtype, sharding=self.place)
            row = piece.update(shape=(*front, *piece.shape))
            calls += [
                (draws.piece_and_zeros, type(small).law, space, i, words, start),
                (_add_overlap, number, piece, piece),
                (_subtract, piece, piece, number, (number,) * 3),
                (_divide, piece, piece, number),
                (_scale, piece, number, piece.shape),
                *[(_scale, piece, number, row.shape), (_scale, row, number, piece.shape)]
                * len(front),
            ]
        scheduler.compile_ahead([scheduler.Job(program, given) for program, *given in calls])


def _less(
    rest: jax.Array, piece: jax.Array, alpha: jax.Array, sums: _Sums
) -> tuple[jax.Array, _Sums]:
    rest = rest - alpha * piece
    return rest, tuple(map(jnp.add, sums, vectors.squares((rest,))))


def _following(rest: jax.Array, piece: jax.Array, beta: jax.Array) -> jax.Array:
    """After an exact breakdown the vector stays, as in `recurrence.extend`."""
    return jnp.where(beta == 0, piece, vectors.divide((rest,), beta)[0])


def _words_if_new(
    small: OneChain[Any, Any], inputs: PyTree, state: PyTree
) -> tuple[jax.Array, jax.Array]:
    is_new, seed, number = small.new_draw(inputs, state)
    return is_new, draws.words_of(seed, number)


def _stepped(
    small: OneChain[Any, Any], state: PyTree, alpha: jax.Array, beta: jax.Array
) -> tuple[PyTree, jax.Array]:
    state = small.noted(state, alpha, beta)
    return state, stepping.flags_of(small, state)


_add_overlap = light_jit(lambda total, a, b: total + vectors.dot((a,), (b,)))
_subtract = light_jit(_less, donate_argnums=0)
_divide = light_jit(_following, donate_argnums=0)
_scale = light_jit(lambda x, by, shape: (x * by).reshape(shape), static_argnums=2, donate_argnums=0)
_root, _negative = light_jit(vectors.root), light_jit(lambda x: -x)
_new_draw = light_jit(_words_if_new, static_argnums=0)
_noted = light_jit(_stepped, static_argnums=0)
