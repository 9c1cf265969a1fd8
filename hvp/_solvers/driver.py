"""Running a solver: in one loop on the device, or step by step from the host.

A solver never calls the operator. It asks for a product and is handed the answer, so its program
holds the operator once, and the same code serves operators that JAX cannot trace.
"""

import abc
import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hvp._caches import jit
from hvp._operators.base import Operator
from hvp._params.space import Vector
from hvp._results.progress import Bar, wants_bar
from hvp._results.status import RUNNING
from hvp._solvers.arguments import is_traced, on_device

State = TypeVar("State")

_NO_LIMIT = np.iinfo(np.int32).max
_SECONDS_BETWEEN_UPDATES = 0.25


class Solver(abc.ABC):
    """The static part of a method: hashable, and equal whenever the program is the same.

    `inputs` is a pytree that stays fixed during a run. `state` is a pytree of plain arrays with
    the scalars `products` and `done`; together with the inputs it is all that a run needs to go on.
    """

    @property
    def takes_blocks(self) -> bool:
        """Whether `request` gives a block of vectors."""
        return False

    @property
    def fixed_steps(self) -> int | None:
        """The number of steps of a solver without reviews, if it is known in advance.

        A GPU then need not stop after each step for the host to read the loop's condition.
        """
        return None

    @abc.abstractmethod
    def init(self, inputs: Any, start: Any) -> Any: ...

    @abc.abstractmethod
    def request(self, inputs: Any, state: Any) -> Vector:
        """What to multiply next."""

    @abc.abstractmethod
    def step(self, inputs: Any, state: Any, product: Vector) -> Any: ...

    def review_is_due(self, state: Any) -> jax.Array | None:
        """Whether `review` must come before the next step. None for a solver without reviews."""
        return None

    def review(self, inputs: Any, state: Any) -> Any:
        """The work that is too costly for every step. Afterwards no review is due."""
        return state

    @abc.abstractmethod
    def finish(self, inputs: Any, state: Any) -> Any: ...


def first_of(*cases: tuple[Any, Any]) -> jax.Array:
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


def run(solver: Solver, A: Operator, inputs: Any, start: Any = None, bar: Bar | None = None) -> Any:
    """Take a solver from `init` to `finish`."""
    inputs, start, no_limit = on_device((inputs, start, np.int32(_NO_LIMIT)), A._space)
    state = _init(solver, inputs, start)
    if is_traced((A, inputs, state)):
        if not A.traceable:
            raise TypeError(
                "This operator's products run on the host (A.traceable is False), so a solver "
                "cannot use it under jit, vmap or grad. Call the solver outside them."
            )
        bar = None
    if bar is None and A.traceable and solver.fixed_steps is not None:
        state = _advance_fixed(solver, A, inputs, state)
    elif bar is None and A.traceable:
        state = _advance(solver, A, inputs, state, no_limit)
    else:
        state = _run_from_host(solver, A, inputs, state, bar)
    return _finish(solver, inputs, state)


def progress_bar(progress: Any, label: str, total: int | None = None) -> Bar | None:
    return Bar(label, total, at_once=progress is True) if wants_bar(progress) else None


def _run_from_host(solver: Solver, A: Operator, inputs: Any, state: Any, bar: Bar | None) -> Any:
    multiply = A._apply_block if solver.takes_blocks else A._apply
    stride, products = 16, 0
    done = jax.device_get(_standing(state))[0]
    try:
        while not done:
            began = time.monotonic()
            if A.traceable:
                limit = on_device(np.int32(min(products + stride, _NO_LIMIT)), A._space)
                state = _advance(solver, A, inputs, state, limit)
            else:
                state = _absorb(solver, inputs, state, multiply(_request(solver, inputs, state)))
            done, products = map(int, jax.device_get(_standing(state)))
            pace = _SECONDS_BETWEEN_UPDATES / max(time.monotonic() - began, 1e-6)
            stride = min(max(1, int(stride * min(pace, 16))), _NO_LIMIT)
            if bar is not None:
                bar.show(products)
    finally:
        if bar is not None:
            bar.close()
    return state


def _review_if_due(solver: Solver, inputs: Any, state: Any) -> Any:
    due = solver.review_is_due(state)
    return state if due is None else when(due, lambda s: solver.review(inputs, s), state)


def _step(solver: Solver, A: Operator, inputs: Any, state: Any) -> Any:
    multiply = A._apply_block if solver.takes_blocks else A._apply
    product = A._space.constrain(multiply(solver.request(inputs, state)))
    return solver.step(inputs, state, product)


def _fixed_loop(solver: Solver, A: Operator, inputs: Any, state: Any) -> Any:
    return jax.lax.fori_loop(0, solver.fixed_steps, lambda _, s: _step(solver, A, inputs, s), state)


def _loop(solver: Solver, A: Operator, inputs: Any, state: Any, limit: jax.Array) -> Any:
    """Go on until the solver is done, or has used `limit` products."""
    step = functools.partial(_step, solver, A, inputs)

    def is_running(state: Any) -> jax.Array:
        return ~state.done & (state.products < limit)

    def can_step(state: Any) -> jax.Array:
        due = solver.review_is_due(state)
        return is_running(state) if due is None else is_running(state) & ~due

    def cycle(state: Any) -> Any:
        return _review_if_due(solver, inputs, jax.lax.while_loop(can_step, step, state))

    has_reviews = solver.review_is_due(state) is not None
    return jax.lax.while_loop(is_running, cycle if has_reviews else step, state)


def _step_and_review(solver: Solver, inputs: Any, state: Any, product: Vector) -> Any:
    return _review_if_due(solver, inputs, solver.step(inputs, state, product))


_init = jit(lambda solver, inputs, start: solver.init(inputs, start), static_argnums=0)
_request = jit(lambda solver, inputs, state: solver.request(inputs, state), static_argnums=0)
_finish = jit(lambda solver, inputs, state: solver.finish(inputs, state), static_argnums=0)
_standing = jit(lambda state: (state.done, state.products))
_advance = jit(_loop, static_argnums=0, donate_argnums=3)
_advance_fixed = jit(_fixed_loop, static_argnums=0, donate_argnums=3)
_absorb = jit(_step_and_review, static_argnums=0, donate_argnums=2)
