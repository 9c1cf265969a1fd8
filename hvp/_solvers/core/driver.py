"""Running a solver: in loops on the device, or with long products, step by step from the host.

Cheap and exact products have a loop each. Outside `jit` the host goes from one to the other,
so the second is compiled only if the solver ever asks for it.
"""

import functools
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.interface import space_of, spans_processes
from hvp._params.space import Vector
from hvp._results.checkpoints import Checkpoint
from hvp._runtime import notice, processes, scheduler
from hvp._runtime.caches import jit, light_jit
from hvp._runtime.devices import tied_sharding
from hvp._runtime.types import PyTree
from hvp._runtime.xla import Jitted
from hvp._solvers.core import identity, packed_loop, stored_format
from hvp._solvers.core.arguments import (
    affordable_vectors,
    is_traced,
    on_device,
    reliable,
    spare_vectors,
)
from hvp._solvers.core.derivatives import Rule, with_derivative
from hvp._solvers.core.in_place import InPlace, OneChain, suits
from hvp._solvers.core.solver import Solver, when
from hvp._solvers.core.stepping import (
    Standing,
    Steps,
    finish,
    goes_by_columns,
    init,
    standing_of,
    would_step,
)
from hvp._solvers.core.watch import Stride, Watch

_NO_LIMIT = np.iinfo(np.int32).max
_UNWATCHED = Watch()
_PLENTY_OF_VECTORS = 64
_VECTORS_IN_FLIGHT = 6  # for each one of a request
# They also break up the free memory, of which a product needs one long stretch.
_IN_FLIGHT_WHEN_TIGHT = 2 * _VECTORS_IN_FLIGHT


def run(
    solver: Solver,
    A: Operator,
    inputs: PyTree,
    start: Vector | None = None,
    watch: Watch = _UNWATCHED,
    derivative: Rule | None = None,
) -> PyTree:
    """Take a solver from `init` to `finish`. `derivative` gets A, `inputs` and `start`."""
    if derivative is not None:
        solve = functools.partial(run, solver, watch=watch)
        return with_derivative(solve, derivative, A, inputs, start)
    require_same_in_all_processes(A, inputs, start)
    inputs, start, no_limit = on_device((inputs, start, np.int32(_NO_LIMIT)), space_of(A))
    # A state holds NaN for what is not known yet. JAX's checks still see the outcome.
    with jax.debug_nans(False), jax.debug_infs(False), notice.wanted(watch.bar is not None):
        if is_traced((A, inputs, start, no_limit)):
            require_traceable(A, watch.checkpoint)
            exact = interface.exact(A) if solver.has_exact else None
            A, exact = interface.for_compiling(A), exact and interface.for_compiling(exact)
            state = _to_the_end(solver, A, exact, inputs, init(solver, inputs, start))
        else:
            with watch.entered():
                state = _HostRun(solver, A, inputs, start, watch, no_limit).to_the_end()
    with notice.wanted(watch.bar is not None):
        return solver.hand_over(state, finish(solver, inputs, state))


def probes_at_once(A: Operator, probes: int, each: int, most: int) -> int:
    """The largest divisor of `probes` that fits, at `each` vectors a probe, and leaves room to step
    from the host if that pays. Over batches there is no `most`, since all share each pass.
    """
    is_by_columns = goes_by_columns(A)
    most = probes if interface.passes_of(A) else most
    fitting = max(1, min(affordable_vectors(A) // (each + is_by_columns * _in_flight(A)), most))
    return max(count for count in range(1, fitting + 1) if probes % count == 0)


def _in_flight(A: Operator) -> int:
    return _IN_FLIGHT_WHEN_TIGHT if spare_vectors(A) < _PLENTY_OF_VECTORS else _VECTORS_IN_FLIGHT


def require_same_in_all_processes(A: Operator, inputs: PyTree, start: Vector | None) -> None:
    if spans_processes(A):
        for name, value in identity.arguments_of(A, inputs, start).items():
            processes.require_same(jax.tree.leaves(value), identity.shown(name))


def require_traceable(A: Operator, checkpoint: Checkpoint | None) -> None:
    if not A.traceable:
        raise TypeError(
            "This operator's products run on the host (A.traceable is False), so a solver "
            "cannot use it under jit, vmap or grad. Call the solver outside them."
        )
    if checkpoint is not None:
        raise TypeError(
            "A checkpoint is written from the host, so it cannot be used under jit or vmap. Call "
            "the solver outside them: its loop is compiled anyway."
        )


@dataclass
class _HostRun:
    solver: Solver
    A: Operator
    inputs: PyTree
    start: Vector | None
    watch: Watch
    no_limit: jax.Array
    _steps: Steps | InPlace | None = None  # None while the products run in a loop on the device
    _had_exact: bool = True  # in the run that saved the checkpoint

    def __post_init__(self) -> None:
        # A solver that never asks for true products would not notice what rounding does.
        own = self.A if self.solver.has_exact else reliable(self.A, self.solver.block_width)
        self._own = interface.for_compiling(own)

    @functools.cached_property
    def _exact(self) -> Operator:
        exact = interface.exact(self.A) if self.solver.has_exact else None
        return self._own if exact is None else interface.for_compiling(exact)

    def to_the_end(self) -> PyTree:
        solver, A = self.solver, self.A
        # Processes must run the same programs, and only the first may have a bar.
        is_watched = self.watch != _UNWATCHED or not A.traceable or spans_processes(A)
        has_fixed_length = solver.fixed_steps is not None and not is_watched
        loop, limits = (_advance_fixed, ()) if has_fixed_length else (_advance, (self.no_limit,))
        small = solver.on_one_entry() if isinstance(solver, OneChain) and suits(A) else None
        if small is not None:
            self._steps = InPlace(small, space_of(A), self.inputs, self._place())
        elif not A.traceable or would_step(A):
            self._steps = Steps(solver, self.inputs, interface.traits_of(A).is_one_of_several)
        state = self._resumed()
        is_tight = not self._steps and spare_vectors(A) < _PLENTY_OF_VECTORS
        if is_tight and (state is None or not standing_of(solver, state).done):
            # XLA's search for kernels needs scratch memory, so it runs before the state takes it.
            is_resumed, state = state is not None, None
            types = self._state_types(is_placed=is_resumed)
            arguments = solver, self._own, self.inputs, types, *limits
            scheduler.compile_ahead([scheduler.Job(cast(Jitted, loop), arguments)])
            state = self._resumed() if is_resumed else None
        state = self._first_state() if state is None else state
        if is_watched or solver.has_exact or self._steps:
            return self._in_stretches(state, Stride(spans_processes(A)) if is_watched else None)
        return loop(solver, self._own, self.inputs, state, *limits)

    def _place(self) -> jax.sharding.Sharding | None:
        """A state is tied to the device as the products will be, or a step compiles again."""
        return tied_sharding((self._own, self.inputs, self.start))

    def _first_state(self) -> PyTree:
        if isinstance(self._steps, InPlace):
            return self._steps.first_state()
        place = None
        if self._steps and self.A.traceable and space_of(self.A).layout.mesh is None:
            place = self._place()
            self._steps.compile_ahead(self._own, self.start, place)
        scheduler.wait()
        state = init(self.solver, self.inputs, self.start)
        return jax.device_put(state, place) if place else state

    def _in_stretches(self, state: PyTree, stride: Stride | None) -> PyTree:
        solver, (bar, checkpoint) = self.solver, self.watch
        width = solver.block_width or 1
        # Unwatched, the first loop need not wait for the host to look at the state.
        standing = standing_of(solver, state) if stride else Standing()
        if bar is not None and bar.total is not None:
            bar.expect_passes(
                (bar.total - standing.products) // width * interface.passes_of(self.A)
            )
        while not standing.done:
            state = self._stretch(state, standing, stride)
            done, products, *_ = standing = standing_of(solver, state)
            if checkpoint is not None:
                is_good_end = done and not jax.device_get(_is_lost(solver, self.inputs, state))
                # A review can end a stretch without a product.
                is_due = (
                    not done
                    and checkpoint.is_due(products + width)
                    and products > checkpoint.saved_at
                )
                # A finished run that was opened again can end without another product.
                is_new = self._saved is None or products > checkpoint.saved_at
                if is_due or (is_good_end and is_new and not checkpoint.is_of_a_part):
                    checkpoint.save(products, stored_format.to_stored(solver.name, state))
            if bar is not None:
                bar.show(products)
        return state

    def _stretch(self, state: PyTree, standing: Standing, stride: Stride | None) -> PyTree:
        """Products of one kind, until the host must look again."""
        solver, inputs, checkpoint = self.solver, self.inputs, self.watch.checkpoint
        is_exact = bool(standing.wants_exact)
        A = self._exact if is_exact else self._own
        last = _NO_LIMIT
        if stride is not None:
            last = min(standing.products + stride.next(is_exact), _NO_LIMIT)
            if checkpoint is not None and checkpoint.every is not None:
                due = checkpoint.saved_at + checkpoint.every - (solver.block_width or 1) + 1
                last = max(standing.products + 1, min(last, due))
        if self._steps:
            return self._steps.take(A, is_exact, state, last)
        limit = self.no_limit if stride is None else on_device(np.int32(last), space_of(A))
        return (_advance_exactly if is_exact else _advance)(solver, A, inputs, state, limit)

    @functools.cached_property
    def _saved(self) -> Checkpoint | None:
        """The checkpoint, if it holds a state of this run. That of another run is refused."""
        if (checkpoint := self.watch.checkpoint) is None:
            return None
        saved = checkpoint.read_identity()
        checkpoint.identity = identity.identify(self.solver, self.A, self.inputs, self.start)
        if saved is None:
            return None
        self._had_exact = saved["options"].get("has_exact", True)
        version, now = checkpoint.saved_version, checkpoint.identity
        identity.resume(checkpoint, stored_format.migrated_identity(version, saved, now), self.A)
        return checkpoint

    def _state_types(self, *, is_placed: bool) -> PyTree:
        """Only a real state shows the shardings. `is_placed` ties each array to its devices."""

        def type_of(x: jax.Array) -> jax.ShapeDtypeStruct:
            sharding = x.sharding if is_placed or x.committed else None
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        if isinstance(self._steps, InPlace):
            return jax.tree.map(type_of, self._steps.first_state())
        return jax.tree.map(type_of, init(self.solver, self.inputs, self.start))

    def _resumed(self) -> PyTree | None:
        if (checkpoint := self._saved) is None:
            return None
        solver, types = self.solver, self._state_types(is_placed=True)
        wanted = stored_format.to_stored(solver.name, types)
        space = space_of(self.A)
        saved = space.with_apart(checkpoint.saved_apart)
        read = functools.partial(stored_format.read_as_cut, checkpoint.restore, saved, space)
        if solver.has_exact and not self._had_exact:
            read = functools.partial(stored_format.gaining_true_products, read)
        stored = stored_format.restore(read, checkpoint.saved_version, wanted)
        multiply = functools.partial(interface.apply, self._exact, is_block=solver.takes_blocks)
        return solver.reopen(
            self.inputs, stored_format.from_stored(solver.name, stored, types), multiply
        )


def _step(solver: Solver, is_exact: bool, A: Operator, inputs: PyTree, state: PyTree) -> PyTree:
    (request, step), constrain = solver.stages(is_exact), space_of(A).constrain
    product = interface.apply(A, constrain(request(inputs, state)), solver.takes_blocks)
    return step(inputs, state, constrain(product))


def _review_if_due(solver: Solver, inputs: PyTree, state: PyTree) -> PyTree:
    due = solver.review_is_due(state)
    return state if due is None else when(due, lambda s: solver.review(inputs, s), state)


def _loop(solver: Solver, A: Operator, inputs: PyTree, state: PyTree, limit: jax.Array) -> PyTree:
    """Go on until the solver is done, has used `limit` products, or wants an exact one."""
    step = functools.partial(_step, solver, False, A, inputs)

    def is_running(state: PyTree) -> jax.Array:
        return ~state.done & (state.products < limit) & ~solver.needs_exact(state)

    def can_step(state: PyTree) -> jax.Array:
        return is_running(state) & ~cast(jax.Array, solver.review_is_due(state))

    def cycle(state: PyTree) -> PyTree:
        return _review_if_due(solver, inputs, jax.lax.while_loop(can_step, step, state))

    if solver.review_is_due(state) is not None:
        return jax.lax.while_loop(is_running, cycle, state)
    is_packed = solver.has_many_scalars and packed_loop.is_faster()
    return (packed_loop.while_loop if is_packed else jax.lax.while_loop)(is_running, step, state)


def _exact_loop(
    solver: Solver, A: Operator, inputs: PyTree, state: PyTree, limit: jax.Array
) -> PyTree:
    def is_running(state: PyTree) -> jax.Array:
        return ~state.done & (state.products < limit) & solver.needs_exact(state)

    return jax.lax.while_loop(is_running, functools.partial(_step, solver, True, A, inputs), state)


def _fixed_loop(solver: Solver, A: Operator, inputs: PyTree, state: PyTree) -> PyTree:
    step = functools.partial(_step, solver, False, A, inputs)
    return jax.lax.fori_loop(0, solver.fixed_steps, lambda _, state: step(state), state)


def _both_loops(
    solver: Solver, A: Operator, exact: Operator | None, inputs: PyTree, state: PyTree
) -> PyTree:
    if solver.fixed_steps is not None:
        return _fixed_loop(solver, A, inputs, state)
    limit = jnp.int32(_NO_LIMIT)
    if exact is None:
        return _loop(solver, A, inputs, state, limit)

    def in_turn(state: PyTree) -> PyTree:
        return _exact_loop(solver, exact, inputs, _loop(solver, A, inputs, state, limit), limit)

    return jax.lax.while_loop(lambda state: ~state.done, in_turn, state)


def _is_worthless(solver: Solver, inputs: PyTree, state: PyTree) -> jax.Array:
    """Whether a final state should not replace the last checkpoint. NaN may not come again."""
    has_nan = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(solver.finish(inputs, state))]
    return jnp.stack(has_nan).any() | solver.is_dead_end(state)


def _overlaps(solver: Solver, A: Operator, *others: object) -> bool:
    return interface.may_overlap_kernels(A)


_is_lost = light_jit(_is_worthless, static_argnums=0)
_advance = jit(_loop, static_argnums=0, donate_argnums=3, overlaps=_overlaps)
_advance_exactly = jit(_exact_loop, static_argnums=0, donate_argnums=3)
_advance_fixed = jit(_fixed_loop, static_argnums=0, donate_argnums=3, overlaps=_overlaps)
_to_the_end = jit(_both_loops, static_argnums=0)
