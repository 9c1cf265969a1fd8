"""A checkpoint knows its problem by what went into it, however small a change looks in a product.

Each problem has one large eigenvalue, beside which a product hardly shows the others.
"""

import gc
import json
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._operators.contents import contents_of
from hvp._runtime import checksums
from hvp._solvers.core import identity
from tests.oracles import error

N = 8
RANDOM = np.random.default_rng(0)
ROTATION = np.linalg.qr(RANDOM.standard_normal((N, N)))[0].astype(np.float32)
STEEP = ROTATION[:, 0]
X, Y = RANDOM.standard_normal((12, N), np.float32), RANDOM.standard_normal(12, np.float32)
W, B = RANDOM.standard_normal((2, N), np.float32)


def nudged(array, by=1e-3):
    changed = np.array(array)
    changed.flat[5] += by
    return changed


def loss_with(decay=1e-3, act=jnp.tanh, share=1e-4):
    def loss(w, batch):
        fit = jnp.mean((act(batch[0] @ w) - batch[1]) ** 2)
        return 500 * (STEEP @ w) ** 2 + share * fit + decay * w @ w / 2

    return loss


def cut(size, x=X, y=Y):
    return [(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size)]


class Shuffling:
    def __init__(self, size=4, x=X, y=Y):
        self.size, self.x, self.y = size, x, y

    def __iter__(self):
        order = RANDOM.permutation(len(self.x))
        return iter(cut(self.size, self.x[order], self.y[order]))


def change(first, second, is_same_setting=True):
    """What a checkpoint would say, from the contents alone."""
    saved = json.loads(json.dumps(contents_of(first)))
    return identity.change_in(saved, contents_of(second), is_same_setting, False)


def one(loss=None, w=W, batch=(X, Y), **options):
    return hvp.Hessian(loss or loss_with(), w, batch, **options)


def many(batches, loss=None, w=W, **options):
    return hvp.Hessian.from_batches(loss or loss_with(), w, batches, **options)


def test_logdet_refuses_another_weight_decay_and_resumes_its_own(tmp_path):
    def run(decay):
        H = hvp.Hessian(lambda w: 50 * w[0] ** 2 + decay * w @ w / 2, np.ones(N, np.float32))
        return hvp.logdet(H, checkpoint=tmp_path).value

    assert run(1e-3) == run(1e-3) == pytest.approx(np.log(100.001) + 7 * np.log(1e-3), 1e-3)
    with pytest.raises(ValueError, match=r"another run: the operator differs \(the function"):
        run(2e-3)


def with_slope(slope):
    act = jax.custom_vjp(jnp.tanh)
    act.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g * slope * jnp.cos(x),))
    return loss_with(act=act)


def in_a_loop(factor):
    return loss_with(
        act=lambda x: jax.lax.scan(lambda c, _: (jnp.sin(factor * c), 0), x, length=2)[0]
    )


def test_one_batch_is_known_by_all_that_went_in():
    H = one()
    assert change(H, one(w=jnp.array(W), batch=[X.copy(), jnp.array(Y)])) is None
    assert change(H, one(jax.checkpoint(jax.jit(loss_with())), precision="highest")) is None
    assert "parameters" in change(H, one(w=nudged(W)))
    for other in (
        one(batch=(nudged(X), Y)),
        one(batch=(X, Y[::-1])),
        one(loss_with(decay=1.0001e-3)),
        one(loss_with(act=jnp.sin)),
    ):
        assert "function" in change(H, other)
    assert "other entries" in change(*(H.block(np.arange(N) % 2 == i) for i in (0, 1)))
    assert "array" in change(H.shift(B * 1e-3), H.shift(B[::-1] * 1e-3))
    assert "put together" in change(H + H * 2, (H + H) * 2)


@pytest.mark.parametrize("make", [with_slope, in_a_loop])
def test_numbers_in_rules_and_bodies_count(make):
    H = one(make(1.0))
    assert change(H, one(make(1.0))) is None
    assert "function" in change(H, one(make(1.5)))


def test_an_operator_is_known_as_it_was_built():
    decay, w = 1e-3, jnp.array(W)
    H = hvp.Hessian(lambda w, batch: loss_with(decay)(w, batch), w, (X, Y))
    decay = 2e-3
    w.delete()
    assert change(H, one()) is None
    assert change(H, jax.jit(lambda w, x: one(w=w, batch=(x, Y)))(W, X)) is None


def test_large_inputs_are_known_but_not_kept():
    def build(table):
        return hvp.Hessian(lambda w: jnp.sum(jnp.cos(w * table.mean(0))), W)

    table = RANDOM.standard_normal((20_000, N), np.float32)
    placed = jnp.array(table)
    H, alive = build(placed), weakref.ref(placed)
    del placed
    gc.collect()
    assert alive() is None
    assert sum(x.nbytes for x in jax.tree.leaves(H)) < 1000
    assert change(H, build(jnp.array(table))) is None
    assert "function" in change(H, build(jnp.array(nudged(table))))


@pytest.fixture(scope="module")
def listed():
    return many(cut(4))


@pytest.mark.parametrize("batches", [cut(4)[::-1], cut(5), Shuffling(), Shuffling(6)])
def test_batches_may_be_cut_in_any_way_but_nothing_else_may_change(listed, batches):
    assert change(listed, many(batches)) is None
    assert "function" in change(listed, many(batches, loss_with(decay=2e-3)))
    assert "function" in change(listed, many(batches, loss_with(share=3e-4)))


def test_a_factor_may_go_with_the_size_of_the_batch():
    def loss(w, batch):
        x, y = batch
        return 0.3 / len(x) * jnp.sum(jnp.sin(x @ w)[np.arange(len(x))] * y)

    assert change(many(cut(4), loss), many(cut(6), loss)) is None


def test_counts_as_weights_allow_another_order_and_size():
    def loss(w, batch):
        return jnp.mean(jnp.sin(batch[0] @ w), where=batch[1] > -1)

    for batches in (cut(4)[::-1], cut(6)):
        assert change(many(cut(4), loss), many(batches, loss)) is None


def test_other_batches_are_refused(listed):
    assert "data" in change(listed, many(Shuffling(x=nudged(X))))
    assert "data" in change(listed, many(cut(4, y=np.roll(Y, 1))))
    assert "function" in change(listed, many(Shuffling(), loss_with(act=jnp.sin)))
    assert "parameters" in change(listed, many(Shuffling(), w=nudged(W)))
    assert "weights" in change(listed, many(cut(4), reduction="sum"))
    assert "weights" in change(listed, many(Shuffling(), weight=lambda b: np.sum(b[1] > 0) + 1))


def test_what_the_loss_never_reads_may_change(listed):
    assert change(listed, many([(*batch, RANDOM.random(4), "name") for batch in cut(4)])) is None


def test_after_an_upgrade_the_trace_may_change_but_not_its_numbers():
    H, respelled = one(), one(loss_with(act=lambda x: -jnp.tanh(-x)))
    assert change(H, respelled, is_same_setting=False) is None
    assert "function" in change(H, one(loss_with(decay=2e-3)), is_same_setting=False)
    assert "function" in change(H, one(batch=(nudged(X), Y)), is_same_setting=False)


def matrix(decay):
    return (1000 * np.outer(STEEP, STEEP) + decay * np.eye(N)).astype(np.float32)


class Decayed(hvp.Operator):
    inner: hvp.Operator
    decay: float
    shape = (N, N)

    def matvec(self, v):
        return self.inner @ v + self.decay * v


def calling(H, decay):
    return hvp.as_operator(lambda v: H @ v + decay * v, N)


def on_the_host(decay):
    dense = matrix(0)
    return hvp.as_operator(
        lambda v: dense @ np.asarray(v) + decay * np.asarray(v), N, traceable=False
    )


def counting_thousandths(count):
    return hvp.as_operator(lambda v: matrix(count / 1000) @ np.asarray(v), N, traceable=False)


def with_a_callback(decay):
    def multiply(v):
        own = jax.pure_callback(lambda x: np.float32(decay) * x, v, v, vmap_method="sequential")
        return matrix(0) @ v + own

    return hvp.as_operator(multiply, N)


KINDS = {
    "matrix": lambda decay: hvp.as_operator(matrix(decay)),
    "function": lambda decay: hvp.as_operator(lambda v: matrix(0) @ v + decay * v, N),
    "on the host": on_the_host,
    "with an integer": lambda decay: counting_thousandths(round(1000 * decay)),
    "callback": with_a_callback,
    "subclass": lambda decay: Decayed(one(), decay),
    "within a subclass": lambda decay: Decayed(one(loss_with(decay)), 0.0),
    "calling": lambda decay: calling(one(), decay),
    "called": lambda decay: calling(one(loss_with(decay)), 0.0),
    "Gauss-Newton": lambda decay: hvp.GaussNewton(
        lambda w: ROTATION @ w, lambda out: 500 * out[0] ** 2 + decay * out @ out, W
    ),
    "Jacobian": lambda decay: hvp.as_operator(
        (J := hvp.Jacobian(lambda w: jnp.append(decay * w, 30 * STEEP @ w), W)).T @ J
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_operator_knows_its_numbers(kind):
    A = KINDS[kind](1e-3)
    assert change(A, KINDS[kind](1e-3)) is None
    assert change(A, KINDS[kind](2e-3))


def test_a_function_may_call_an_operator_with_another_plan():
    roomy = one()
    tight = one(memory_limit=roomy.plan.peak_bytes + 2000)
    assert change(calling(roomy, 0.1), calling(tight, 0.1)) is None


def test_a_function_on_the_host_may_keep_a_timer(tmp_path):
    state = {"seconds": 0.0, "decay": 1e-3}

    def multiply(v):
        state["seconds"] += 0.25
        return matrix(state["decay"]) @ np.asarray(v)

    A = hvp.as_operator(multiply, N, traceable=False)
    first = hvp.lanczos(A, 2, checkpoint=tmp_path)
    assert (hvp.lanczos(A, 2, checkpoint=tmp_path).alpha == first.alpha).all()
    state["decay"] = 2e-3
    with pytest.raises(ValueError, match="the operator differs"):
        hvp.lanczos(A, 2, checkpoint=tmp_path)


def test_vectors_and_preconditioners_may_be_rounded_but_not_changed(tmp_path):
    A, sizes = np.diag(np.arange(1, N + 1, dtype=np.float32)), np.float32([1e4, *[1e-3] * 7])

    def solve(b=B * sizes, diagonal=sizes):
        return hvp.cg(A, b, preconditioner=np.diag(diagonal), tol=0.01, checkpoint=tmp_path).x

    assert error(solve(), solve(np.nextafter(B * sizes, 0), np.nextafter(sizes, 0))) < 1e-6
    with pytest.raises(ValueError, match="b differs"):
        solve(b=nudged(B * sizes, 1e-6))
    with pytest.raises(ValueError, match="the preconditioner differs"):
        solve(diagonal=nudged(sizes))


@pytest.mark.system
def test_kfac_may_be_built_anew_but_a_flat_layer_counts(tmp_path):
    def run(batches, scale):
        def forward(p, batch):
            return batch[0] @ p["steep"] * 100 + batch[0] @ p["flat"] * scale

        params = {"steep": np.ones((N, 1), np.float32), "flat": np.ones((N, 1), np.float32)}
        K = hvp.KFAC.from_batches(forward, lambda out, _: jnp.mean(out**2), params, batches)
        return hvp.lanczos(K, 2, checkpoint=tmp_path).alpha

    assert (run(cut(4), 0.01) == run(Shuffling(), 0.01)).all()
    with pytest.raises(ValueError, match="the operator differs"):
        run(cut(4), 0.02)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "uint8", "bool", "complex64"])
def test_checksums_are_the_same_on_the_host_and_on_a_device(dtype):
    values = (10 * RANDOM.random((300, 1000)) - 1).clip(0).astype(jnp.dtype(dtype))
    rows = checksums.checksums(values, 1)
    assert (checksums.checksums(jnp.array(values), 1) == rows).all()
    assert (checksums.checksums(np.pad(values, [(0, 0), (0, 3)]), 1) == rows).all()
    assert (checksums.checksums(values[:, ::-1], 1) != rows).all()


@pytest.mark.parametrize("name", ["a\\b", "a\\", "a.__lock/b", "gs:/a", "a\udcffb"])
def test_a_path_that_orbax_would_misread_is_refused_at_once(name, tmp_path):
    with pytest.raises(ValueError, match="under which Orbax cannot store arrays"):
        hvp.cg(matrix(1), B, checkpoint=f"{tmp_path}/{name}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("limit", [None, "44MB"])
def test_a_large_problem_does_not_wait_for_its_checksums(limit, monkeypatch, compilations):
    """Under the limit there is no room for a copy of the table, so the build does wait."""
    table = np.random.default_rng(0).standard_normal((2**23 // N, N), np.float32)
    may_compile, compile_ahead = threading.Event(), checksums.compile_ahead

    def held_back(jobs):
        assert limit or may_compile.wait(60)
        compile_ahead(jobs)

    def build():
        placed = jnp.array(table)
        H = hvp.Hessian(lambda w, x: jnp.cos(w * x.max(0)).sum(), W, placed, memory_limit=limit)
        jax.jit(lambda x: x + 1, donate_argnums=0)(placed)
        return H

    hvp.clear_caches()
    monkeypatch.setattr(checksums, "compile_ahead", held_back)
    compilations.clear()
    H = build()
    H.shift(1.0) @ W
    assert ("jit(_sums)" in compilations) == bool(limit)
    may_compile.set()
    assert checksums._sums(table, 0) in [x for x in jax.tree.leaves(H) if x.dtype == np.uint32]
    assert change(H, build()) is None
    assert compilations.count("jit(_sums)") == 1
