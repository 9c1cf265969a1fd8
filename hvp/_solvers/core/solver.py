"""What a solver is: a state, and the steps that ask for products and take them in.

A solver never calls the operator. It asks for a product and is handed the answer, so its program
holds the operator once, and the same code serves operators that JAX cannot trace.
"""

import abc
from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp

from hvp._params.space import Vector
from hvp._results.status import RUNNING
from hvp._runtime.types import PyTree

Inputs = TypeVar("Inputs")
State = TypeVar("State")


class Solver(abc.ABC, Generic[Inputs, State]):
    """The static part of a method: hashable, and equal whenever the program is the same.

    `inputs` is a pytree that stays fixed during a run. `state` is a pytree of plain arrays with
    the scalars `products` and `done`; together with the inputs it is all that a run needs to go on.
    `stored_format` has the names under which checkpoints hold them.
    """

    name: ClassVar[str]
    has_many_scalars: ClassVar[bool] = False  # so that its loop is faster with them packed
    holds_its_request: ClassVar[bool] = False  # `request` only picks a field, so it needs no copy

    @property
    def block_width(self) -> int | None:
        """How many vectors `request` gives, or None for one that is not in a block."""
        return None

    @property
    def takes_blocks(self) -> bool:
        return self.block_width is not None

    @property
    def fixed_steps(self) -> int | None:
        """The number of steps of a solver without reviews, if it is known in advance.

        A GPU then need not stop after each step for the host to read the loop's condition.
        """
        return None

    @abc.abstractmethod
    def init(self, inputs: Inputs, start: Vector | None) -> State: ...

    @abc.abstractmethod
    def request(self, inputs: Inputs, state: State) -> Vector:
        """What to multiply next."""

    @abc.abstractmethod
    def step(self, inputs: Inputs, state: State, product: Vector) -> State: ...

    @property
    def has_exact(self) -> bool:
        """Whether the operator's products are cheap ones, and it may ask for exact ones."""
        return False

    def wants_exact(self, state: State) -> jax.Array:
        """Whether the next product must be an exact one, for `exact_request` and `exact_step`."""
        return jnp.zeros((), bool)

    def exact_request(self, inputs: Inputs, state: State) -> Vector:
        return self.request(inputs, state)

    def exact_step(self, inputs: Inputs, state: State, product: Vector) -> State:
        return self.step(inputs, state, product)

    def stages(self, is_exact: bool) -> tuple[Callable[..., Vector], Callable[..., State]]:
        """The request and the step for one kind of product."""
        return (self.exact_request, self.exact_step) if is_exact else (self.request, self.step)

    def needs_exact(self, state: State) -> jax.Array:
        """A review that is due comes first, among the cheap products, so it is compiled once."""
        due = self.review_is_due(state)
        return self.wants_exact(state) if due is None else self.wants_exact(state) & ~due

    def review_is_next(self, state: State) -> jax.Array | bool:
        """Whether a review is sure to be due after one more step. It only saves a product."""
        return False

    def review_is_due(self, state: State) -> jax.Array | None:
        """Whether `review` must come before the next step. None for a solver without reviews."""
        return None

    def review(self, inputs: Inputs, state: State) -> State:
        """The work that is too costly for every step. Afterwards no review is due."""
        return state

    @abc.abstractmethod
    def finish(self, inputs: Inputs, state: State) -> PyTree: ...

    def is_dead_end(self, state: State) -> jax.Array:
        """Whether a run that is done would do better to resume from an earlier state."""
        return jnp.zeros((), bool)

    def reopen(self, inputs: Inputs, state: State, multiply: Callable[[Vector], Vector]) -> State:
        """A state from a checkpoint, made to go on if the call now asks for more, or allows it.

        `multiply` gives exact products.
        """
        return state

    def hand_over(self, state: State, outcome: PyTree) -> PyTree:
        """Move into the outcome what `finish` would have to copy. This alone is not compiled."""
        return outcome


def first_status(*cases: tuple[jax.Array | bool, jax.Array | int]) -> jax.Array:
    """The status of the first case that holds, or RUNNING."""
    status = jnp.int32(RUNNING)
    for holds, value in reversed(cases):
        status = jnp.where(holds, jnp.asarray(value, jnp.int32), status)
    return status


def when(flag: jax.Array, change: Callable[[State], State], state: State) -> State:
    """`change(state)` if the flag is set. Unlike `lax.cond`, it never copies what stays."""
    return jax.lax.while_loop(
        lambda pair: pair[0], lambda pair: (jnp.zeros((), bool), change(pair[1])), (flag, state)
    )[1]
