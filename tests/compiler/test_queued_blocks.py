"""Large equal blocks are compiled once and queued from the host, under every plan and interface."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._compiler.config import configured
from hvp._compiler.executables import Queue
from hvp._compiler.options import Curvature
from hvp._operators import interface
from hvp._operators.sources import OneBatch
from hvp._params import layout
from hvp._problems.frameworks import problem_of
from hvp._problems.options import read_options
from hvp._runtime import xla
from models import gpt
from tests.compiler.cases import quick_and_system
from tests.compiler.test_equal_blocks import (
    LOSSES,
    X,
    checked,
    dense,
    layer,
    parameters,
    rolled,
)
from tests.oracles import (
    dense_hessian,
    error,
    exact_product,
    flat,
    in_float64,
    normal,
    random_like,
    standard_promotion,
)

PLAIN, PARAMS = LOSSES["plain"][0], parameters()
V = random_like(PARAMS)
BATCHES = [X, X / 2, X[:3], 2 * X]


@pytest.fixture(autouse=True)
def at_any_size(configure):
    configure(least_queued_work=0, fewest_rolled_equations=0, fewest_scanned_blocks=6)
    configure(fewest_equal_blocks=3)


class Loader:
    def __init__(self, batches):
        self._batches = batches

    def __iter__(self):
        return iter(self._batches)


def held_bytes():
    return sum(x.nbytes for x in jax.live_arrays())


def programs_among(compilations):
    return compilations.count("jit(program)")


def test_more_layers_compile_no_more_programs_and_a_solver_none(compilations):
    def count(depth):
        hvp.clear_caches()
        gc.collect()
        compilations.clear()
        params = jax.device_put(parameters(depth=depth), jax.devices()[0])
        H = hvp.Hessian(PLAIN, params, X, precision="highest")
        H @ random_like(params)
        return programs_among(compilations)

    assert count(20) == count(5)
    H = hvp.Hessian(PLAIN, parameters(depth=5), X, precision="highest")
    H @ normal(0, H.shape[0])
    compilations.clear()
    expected = np.linalg.eigvalsh(dense_hessian(PLAIN, parameters(depth=5), X))[:-3:-1]
    assert error(hvp.eigsh(H, 2).values, expected) < 1e-4
    H @ normal(0, H.shape[0], 2)
    assert not programs_among(compilations)


@pytest.mark.parametrize("name", quick_and_system([], LOSSES))
@pytest.mark.parametrize(("memory", "share"), [("lean", 0.5), ("recompute", 1.0)])
def test_blocks_that_are_computed_again(name, memory, share, configure):
    configure(memory=memory, recomputed_share=share)
    loss, fewest = LOSSES[name]
    H = checked(loss, PARAMS, X)
    assert not fewest or any("blocks computed again" in text for text in H.plan.rewrites)


def then_a_map(p, x):
    return jax.lax.map(lambda row: jnp.sin(row @ layer(p, 0)["w"]).sum(), through(p, x)).sum()


def with_a_constant_result(p, x):
    sums, counts = jax.lax.map(lambda row: (jnp.sin(row).sum(), 1.0), through(p, x))
    return sums.sum() / counts.sum()


def after_a_recurrence(p, x):
    def step(state, row):
        return (state := jnp.tanh(state @ layer(p, 0)["u"] + row)), state

    return jnp.mean(through(p, jax.lax.scan(step, x[0], x)[1]) ** 2)


def through(p, x):
    for i in range(len(p)):
        x = dense(layer(p, i), x)
    return x


@pytest.mark.parametrize(
    "loss", quick_and_system([then_a_map], [with_a_constant_result, after_a_recurrence])
)
def test_a_loop_of_the_users_that_is_as_long_as_the_run(loss):
    for rows in (7, 8):
        assert rolled(checked(loss, PARAMS, normal(0, rows, 4))) in (7, 8)


@pytest.mark.parametrize("steps", [3, 5])
def test_a_search_among_integers_does_not_keep_blocks_apart(steps, configure):
    """With 17 bounds it is a loop of five steps, as long as the run."""
    bounds = np.linspace(-2, 2, 2 ** (steps - 1) + 1, dtype=np.float32)

    def loss(p, x):
        for i in range(len(p)):
            places = jnp.searchsorted(bounds.astype(x.dtype), x)
            x = dense(layer(p, i), x) * (0.5 + places.astype(x.dtype) / len(bounds))
        return jnp.mean(x**2)

    configure(fewest_scanned_blocks=9)
    assert rolled(checked(loss, parameters(depth=6), X)) == 5


@functools.cache
def transformer():
    with standard_promotion():
        loss, params, *args = gpt.problem(
            batch=2, length=64, vocabulary=20, width=16, layers=8, heads=2
        )
        v = random_like(params)
        return loss, params, args, v, exact_product(loss, params, v, *args)


@pytest.mark.system
def test_less_memory_keeps_fewer_blocks_and_the_estimate_holds(monkeypatch):
    loss, params, args, v, expected = transformer()
    states, peaks, limit, plans = Queue._states, [], None, []

    def watched(self, arrays):
        for known in states(self, arrays):
            peaks.append(held_bytes())
            yield known

    monkeypatch.setattr(Queue, "_states", watched)
    while not plans or "8 of 8 blocks computed again" not in plans[-1].rewrites:
        before, peaks[:] = held_bytes(), []
        with standard_promotion():
            H = hvp.Hessian(loss, params, *args, precision="highest", memory_limit=limit)
        assert error(H @ v, expected) < 2e-5
        assert max(peaks) - before <= H.plan.peak_bytes
        plans.append(H.plan)
        limit = H.plan.peak_bytes - 1
        del H
    kept = [plan.residual_bytes for plan in plans]
    assert len(set(kept)) >= 4
    assert kept[-1] < kept[0] / 10


@pytest.mark.system
def test_what_fits_only_through_the_users_checkpoints_still_fits(configure):
    def loss(p, x):
        def widened(h, rate):
            wide = jnp.tile(h, (1, 64))
            for _ in range(4):
                wide = jnp.sin(wide @ jnp.eye(256, dtype=h.dtype) * rate)
            return wide[:, :4]

        x = through(p, x)
        for rate in (0.5, 0.6, 0.7, 0.8, 0.9, 1.0):
            x = jax.checkpoint(widened, static_argnums=1)(x, rate)
        return jnp.mean(x**2)

    x = normal(0, 512, 4)
    with configured(off=frozenset({"equal-blocks"}), memory="recompute"):
        limit = hvp.Hessian(loss, PARAMS, x).plan.peak_bytes
    checked(loss, PARAMS, x, memory_limit=int(1.01 * limit))


def test_weights_in_16_bits_are_widened_one_block_at_a_time(configure):
    configure(memory="lean")
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), PARAMS)
    H = hvp.Hessian(PLAIN, params, jnp.asarray(X, jnp.bfloat16), precision="highest")
    wide = jax.tree.map(np.float32, (params, X.astype(jnp.bfloat16)))
    assert error(H @ V, exact_product(PLAIN, wide[0], V, wide[1])) < 2e-5
    # Only the layers outside the run have their matrices widened between the blocks' programs.
    graph = H._source._linear_part.program.graph
    casts = [x for x in graph.equations if x.primitive.name == "convert_element_type"]
    assert len([x for x in casts if x.outvars[0].aval.shape == (4, 4)]) <= 2 * (8 - rolled(H))


def test_a_single_product_and_the_true_one(configure):
    configure(platform="gpu", capability=(8, 0))
    expected = exact_product(PLAIN, PARAMS, V, X)
    assert error(hvp.hvp(PLAIN, PARAMS, V, X), expected) < 2e-5
    exact = interface.exact(hvp.Hessian(PLAIN, PARAMS, X))
    assert error(exact @ V, expected) < 2e-5
    steps = jax.make_jaxpr(lambda A: A @ V)(exact).pretty_print()
    assert steps.count("dot_general") == steps.count("Precision.HIGHEST, Precision.HIGHEST") > 0


@pytest.mark.parametrize("share", quick_and_system([1.0], [0.0]))
def test_an_operator_that_the_host_built_works_under_transformations(share, configure):
    configure(memory="lean", recomputed_share=share)
    H, expected = checked(PLAIN, PARAMS, X), exact_product(PLAIN, PARAMS, V, X)
    assert error(jax.jit(lambda H, v: H @ v)(H, V), expected) < 2e-5
    assert error(jax.vmap(H.__matmul__)(np.stack([V, 2 * V]))[1], 2 * expected) < 2e-5
    assert error(jax.grad(lambda v: v @ (H @ v))(V), 2 * expected) < 2e-5


def test_the_results_have_buffers_of_their_own():
    def loss(p, x):
        return PLAIN(p["used"], x)

    params = jax.tree.map(jnp.asarray, {"used": PARAMS, "a": X, "b": X})
    v = jnp.asarray(random_like(params))
    H, expected = hvp.Hessian(loss, params, X), exact_product(loss, params, np.asarray(v), X)
    first = H @ v
    jax.tree.map(lambda x: x.delete(), params)
    assert error(H @ v, expected) < 2e-3
    assert error(first, expected) < 2e-3


@pytest.mark.parametrize("kind", quick_and_system(["keep"], ["recompute", "loader"]))
def test_batches_share_the_blocks_programs(kind, configure, compilations):
    configure(memory=None if kind == "loader" else kind)
    batches = Loader(BATCHES) if kind == "loader" else BATCHES
    H = hvp.Hessian.from_batches(PLAIN, PARAMS, batches, precision="highest")
    whole = np.concatenate(BATCHES)
    expected = exact_product(PLAIN, PARAMS, V, whole)
    assert rolled(H)
    assert error(H @ V, expected) < 2e-5
    assert error(flat(H.gradient), in_float64(jax.grad, PLAIN, PARAMS, whole)) < 1e-4
    compilations.clear()
    assert error((H @ np.stack([V, 2 * V], 1))[:, 1], 2 * expected) < 2e-5
    found = hvp.trace(H, rtol=1.0)
    assert not programs_among(compilations)
    configure(off=frozenset({"equal-blocks"}))
    plain = hvp.trace(
        hvp.Hessian.from_batches(PLAIN, PARAMS, batches, precision="highest"), rtol=1.0
    )
    assert error([found.value, found.data_stderr], [plain.value, plain.data_stderr]) < 1e-4
    if H.traceable:
        assert error(jax.jit(lambda H, v: H @ v)(H, V), expected) < 2e-5


@pytest.mark.system
def test_gauss_newton_and_the_jacobian():
    vector, rebuild = jax.flatten_util.ravel_pytree(PARAMS)
    J = np.asarray(jax.jacfwd(lambda w: through(rebuild(w), X).ravel())(vector), np.float64)
    G = hvp.GaussNewton(through, lambda y, x: jnp.sum(y**2) / 2, PARAMS, X, precision="highest")
    assert rolled(G)
    assert error(G @ V, J.T @ (J @ V)) < 2e-5
    assert error(hvp.Jacobian(through, PARAMS, X, precision="highest") @ V, J @ V) < 2e-5


@pytest.fixture
def as_if_huge(configure, monkeypatch):
    monkeypatch.setattr(layout, "LARGE_MODEL", 1)
    monkeypatch.setattr(layout, "LARGE_LEAF", 8)
    monkeypatch.setattr(layout, "longest_flat_vector", lambda: 1)
    configure(memory="lean")
    hvp.clear_caches()
    yield
    hvp.clear_caches()


def test_the_products_that_check_a_huge_model_hold_no_gradient(as_if_huge, gpu_rewrites):
    options = read_options(Curvature.HESSIAN, "mixed", None, False, "autodiff", False)
    source = problem_of({"loss": PLAIN}, PARAMS, None, options).on_batch([X], OneBatch)
    pieces = list(map(weakref.ref, source.gradient))
    products = list(source.evidence().products)
    assert len(products) == 2
    assert not any(piece() is not None for piece in pieces)


def test_a_huge_model_adds_its_product_in_place_and_holds_no_gradient(as_if_huge):
    H = checked(PLAIN, PARAMS, X)
    space = interface.space_of(H)
    v, total = (space.to_vector(x, "v")[0] for x in (V, 2 * V))
    found = space.to_flat(interface.add_product(H, v, total))
    top = hvp.eigsh(H, 1, vectors=False).values
    assert H.plan.adds_in_place
    assert not H._source._gradient
    assert len(set(map(id, leaves := jax.tree.leaves(H)))) == len(leaves)  # so it can be donated
    assert all(piece.is_deleted() for piece in total)
    assert error(found, exact_product(PLAIN, PARAMS, V, X) + 2 * V) < 2e-5
    assert error(top, np.linalg.eigvalsh(dense_hessian(PLAIN, PARAMS, X))[-1:]) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize(("memory", "share"), [("keep", 0.0), ("lean", 0.5)])
def test_blocks_with_fused_attention_on_a_gpu(memory, share, configure):
    configure(memory=memory, recomputed_share=share)
    with standard_promotion():
        loss, params, *args = gpt.problem(vocabulary=512, width=256, layers=6, heads=4)
        v, H = random_like(params), hvp.Hessian(loss, params, *args)
        point, rebuild = jax.flatten_util.ravel_pytree(params)

        def stock(w, v, *args):
            return jax.jvp(jax.grad(lambda w: loss(rebuild(w), *args)), (w,), (v,))[1]

        with jax.default_matmul_precision("highest"):
            untuned = xla.known(xla.OPTIONS | xla.UNTIMED)  # It runs once.
            expected = jax.jit(stock, compiler_options=untuned)(point, v, *args)
    assert rolled(H) == 6
    assert error(H @ v, expected) < 1.5e-3
    assert error(interface.exact(H) @ v, expected) < 2e-5


@pytest.mark.parametrize("name", quick_and_system(["plain"], [x for x in LOSSES if x != "plain"]))
def test_blocks_in_float16(name, configure):
    configure(fewest_scanned_blocks=3)  # Under "fast", a shorter run stays in one program.
    loss, fewest = LOSSES[name]
    H = hvp.Hessian(loss, PARAMS, X, precision="fast")
    assert rolled(H) >= fewest
    assert H.plan.arithmetic == "scaled float16"
    expected = dense_hessian(loss, PARAMS, X)
    miss = H @ flat(V).astype(np.float32) - jnp.asarray(expected @ flat(V), np.float32)
    assert np.linalg.norm(miss) < H.eps * np.linalg.norm(expected, 2) * np.linalg.norm(flat(V))
    assert error(interface.exact(H) @ V, expected @ flat(V)) < 2e-5


@pytest.mark.parametrize("memory", quick_and_system(["keep"], ["lean", "recompute"]))
def test_each_block_has_its_own_scales(memory, configure):
    def loss(p, x):
        for i in range(len(p)):
            x = x + 1e-3 * (x @ layer(p, i)["w"]) @ layer(p, i)["u"]
            x = 100 * x
        return jnp.mean(jnp.sin(1e-16 * x))

    configure(memory=memory)
    H = hvp.Hessian(loss, PARAMS, X, precision="fast")
    assert rolled(H) >= 7
    assert H.plan.arithmetic == "scaled float16"
    assert error(H @ V, exact_product(loss, PARAMS, V, X)) < 1.5e-3


@pytest.mark.parametrize("deliver", quick_and_system([Loader], [list]))
def test_blocks_in_float16_over_batches(deliver):
    batches = [X, X / 2, 2 * X]
    H = hvp.Hessian.from_batches(PLAIN, PARAMS, deliver(batches), precision="fast")
    assert rolled(H) >= 7
    assert H.plan.arithmetic == "scaled float16"
    assert error(H @ V, exact_product(PLAIN, PARAMS, V, np.concatenate(batches))) < 2e-3
