"""Running the passes of `batch_probes`: from the host, or in a loop on the device under `jit`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._estimators import batch_probes, probing
from hvp._estimators.batch_probes import Method, Next, State
from hvp._estimators.sums import Estimate, Inputs
from hvp._operators import by_batch, interface
from hvp._operators.base import Operator
from hvp._results.checkpoints import Checkpoint
from hvp._results.status import RUNNING, Status
from hvp._runtime import notice, processes
from hvp._runtime.caches import jit, light_jit
from hvp._solvers.core import arguments, driver, identity, stored_format
from hvp._solvers.core.driver import require_traceable
from hvp._solvers.core.solver import when
from hvp._solvers.core.watch import Watch


def run(method: Method, watch: Watch, A: Operator, inputs: Inputs) -> tuple[Estimate, jax.Array]:
    """The estimate, and the error of its total that comes from sampling the data."""
    driver.require_same_in_all_processes(A, inputs, None)
    inputs = arguments.on_device(inputs, method.sums.space)
    exact = interface.exact(A) if method.has_exact else None
    with jax.debug_nans(False), jax.debug_infs(False), notice.wanted(watch.bar is not None):
        if arguments.is_traced((A, inputs)):
            require_traceable(A, watch.checkpoint)
            A, exact = interface.for_compiling(A), exact and interface.for_compiling(exact)
            state = _on_device(method, A, exact, inputs)
        else:
            with watch.entered():
                state = _from_host(method, A, exact, inputs, watch)
        return _finish(method, inputs, state)


@functools.partial(jit, static_argnums=0)
def _on_device(method: Method, A: Operator, exact: Operator | None, inputs: Inputs) -> State:
    def attempt(A: Operator, state: State) -> State:
        def goes_on(state: State) -> jax.Array:
            step = method.review(inputs, state)
            return (step.status == RUNNING) & ~step.wants_exact

        def advance(state: State) -> State:
            afresh = functools.partial(method.afresh, inputs)
            state = when(method.review(inputs, state).wants_signs, afresh, state)
            if method.capacity:
                deflate = functools.partial(_deflate, method, A, inputs)
                state = when(method.review(inputs, state).wants_subspace, deflate, state)
            return _one_pass(method, A, inputs, state, method.review(inputs, state).blocks)

        return jax.lax.while_loop(goes_on, advance, state)

    def again(state: State) -> State:
        assert exact is not None
        return attempt(exact, method.begin_exactly(inputs, state.products, method.capacity))

    state = attempt(A, method.begin(inputs, method.capacity))
    return when(method.review(inputs, state).status == RUNNING, again, state) if exact else state


def _from_host(
    method: Method, A: Operator, exact: Operator | None, inputs: Inputs, watch: Watch
) -> State:
    (bar, checkpoint), own = watch, A if exact else arguments.reliable(A, method.width)
    state = (checkpoint and _resumed(method, A, inputs, checkpoint)) or _begin(method, inputs, 0)
    while True:
        step: Next
        step, is_exact = processes.to_host((_review(method, inputs, state), state.is_exact))
        products, blocks = int(step.products), int(step.blocks)
        if checkpoint and products > checkpoint.saved_at and step.status != Status.NON_FINITE:
            # The subspace has a checkpoint of its own, which must find this state again.
            is_needed = step.status != RUNNING or step.wants_subspace
            if is_needed or checkpoint.is_due(products + blocks * method.width):
                checkpoint.identity["rows"] = len(state.basis[0])
                checkpoint.save(products, state)
                checkpoint.drop_parts()
        if bar is not None and products:
            bar.show(products)
        if step.status != RUNNING:
            return state
        B = exact if exact and is_exact else own
        if step.wants_exact:
            state = _begin_exactly(method, inputs, state.products, 0)
        elif step.wants_signs:
            state = _afresh(method, inputs, state)
        elif step.wants_subspace:
            part = checkpoint and checkpoint.part("exact" if is_exact else "own")
            state = _deflate(method, B, inputs, state, part)
        elif by_batch.is_run_by_host(B):
            state = batch_probes.one_pass(method, B, inputs, state, blocks)
        else:
            count = arguments.on_device(np.int32(blocks), method.sums.space)
            state = _one_pass(method, interface.for_compiling(B), inputs, state, count)


def _deflate(
    method: Method, A: Operator, inputs: Inputs, state: State, checkpoint: Checkpoint | None = None
) -> State:
    solver = probing.Deflating(method.sums, method.subspace_width, method.capacity)
    rest = _rest_of(inputs, state.products, state.is_exact)
    subspace = driver.run(solver, A, rest, watch=Watch(None, checkpoint))
    # The basis stays out of the program, which would copy it.
    found = _deflated(method, inputs, state._replace(basis=()), subspace._replace(basis=()))
    return found._replace(basis=subspace.basis)


@light_jit
def _rest_of(inputs: Inputs, products: jax.Array, is_exact: jax.Array) -> Inputs:
    noise = jnp.where(is_exact, inputs.eps, inputs.noise)
    return inputs._replace(noise=noise, max_products=inputs.max_products - products)


def _resumed(method: Method, A: Operator, inputs: Inputs, checkpoint: Checkpoint) -> State | None:
    options = {name: getattr(method, name) for name in ("width", "capacity", "subspace_width")}
    options |= {"detail": method.sums.in_words, "has_exact": method.has_exact}
    given = {name: x for name, x in inputs._asdict().items() if name != "noise"}
    saved = checkpoint.read_identity()
    checkpoint.identity = identity.of_run(batch_probes.NAME, A, options, given)
    if saved is None:
        return None
    identity.resume(checkpoint, saved, A)

    def type_of(x: jax.Array) -> Any:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)

    types, space = jax.tree.map(type_of, _begin(method, inputs, saved["rows"])), method.sums.space
    before = space.with_apart(checkpoint.saved_apart)
    return stored_format.read_as_cut(checkpoint.restore, before, space, types)


# The unused inputs tell this program which devices it runs on.
_begin = light_jit(Method.begin, static_argnums=(0, 2), keep_unused=True)
_begin_exactly = light_jit(Method.begin_exactly, static_argnums=(0, 3))
_afresh = light_jit(Method.afresh, static_argnums=0, donate_argnums=2)
_deflated = light_jit(Method.deflated, static_argnums=0, donate_argnums=2)
_review = light_jit(Method.review, static_argnums=0)
_finish = light_jit(Method.finish, static_argnums=0)
_one_pass = jit(batch_probes.one_pass, static_argnums=0, donate_argnums=3)
