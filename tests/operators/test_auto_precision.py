"""By default, a large job on one batch multiplies in float16 wherever that is as good as TF32."""

import functools
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._compiler.plan import planner
from hvp._compiler.plan.linearization import ExactPart, LinearPart
from hvp._compiler.plan.trial import Narrowing
from hvp._compiler.plan.variants import Variants
from hvp._operators import interface
from hvp._operators.sources import OneBatch
from hvp._runtime import scheduler
from hvp._solvers.core import arguments as solver_arguments
from tests import data_sets
from tests.data_sets import Counted
from tests.oracles import dense_hessian, error, exact_product, flat, in_float64, normal, weights

PARAMS = weights(0, first=(6, 8), second=(8, 3))
X, Y = normal(1, 32, 6), normal(2, 32, 3)
MIXED = 1.5e-3 if jax.default_backend() == "gpu" else 1e-5  # A CPU has no TF32.


@pytest.fixture(autouse=True)
def as_a_large_job(gpu_rewrites, configure):
    configure(least_work_in_one_batch=0, queued_work=0, long_product_bytes=0)


def loss(params, x, y):
    return jnp.mean((jnp.tanh(x @ params["first"]) @ params["second"] - y) ** 2)


def matrix_of(H):
    return H @ np.eye(H.shape[0], dtype=np.float32)


def test_a_trained_network_takes_float16_and_keeps_its_true_products():
    H, dense = hvp.Hessian(data_sets.loss, *data_sets.trained()), data_sets.dense()
    assert (H.plan.precision, H.plan.arithmetic) == ("fast", "scaled float16")
    v = normal(0, H.shape[0], 2)
    assert 1e-5 < error(H @ v, dense @ v) < 1.5e-3
    assert error(interface.exact(H) @ v, dense @ v) < 1e-5
    found = hvp.eigsh(H, 3, tol=1e-4)
    assert found.ok
    np.testing.assert_allclose(found.values, np.linalg.eigvalsh(dense)[:-4:-1], rtol=1e-5)
    again = hvp.Hessian(data_sets.loss, *data_sets.trained())
    assert again.plan == H.plan
    np.testing.assert_array_equal(again @ v, H @ v)


def test_queued_blocks_take_it_too(configure):
    def deep(params, x):
        for layer in params:
            x += jnp.tanh(x @ layer) @ layer
        return jnp.mean(x**2)

    configure(least_queued_work=0, fewest_rolled_equations=0, fewest_equal_blocks=3)
    params, v = [normal(seed, 6, 6) / 4 for seed in range(7)], normal(9, 252)
    H, expected = hvp.Hessian(deep, params, X), exact_product(deep, params, v, X)
    assert H.plan.arithmetic == "scaled float16"
    assert any("equal blocks handled as one" in line for line in H.plan.rewrites)
    assert 1e-5 < error(H @ v, expected) < 1.5e-3
    assert error(interface.exact(H) @ v, expected) < 1e-6


@pytest.mark.parametrize("is_committed", [False, True])
def test_the_trial_compiles_nothing_in_turn(is_committed, compilations, monkeypatch):
    def counted(*arguments):
        scheduler.wait()
        compilations.clear()
        found = original(*arguments)
        late.extend(compilations)
        return found

    original, late = Narrowing.__call__, []
    monkeypatch.setattr(Narrowing, "__call__", counted)
    params = jax.device_put(PARAMS, jax.devices()[0] if is_committed else None)
    assert hvp.Hessian(loss, params, X[:17], Y[:17]).plan.arithmetic == "scaled float16"
    assert not late


def test_the_true_product_compiles_beside_the_others(compilations, monkeypatch):
    def untimed(*fields):
        """As on a GPU."""
        return ExactPart(*fields[:-1], is_timed=False)

    monkeypatch.setattr(planner, "ExactPart", untimed)
    H, v = hvp.Hessian(loss, PARAMS, X[:19], Y[:19], precision="mixed"), normal(0, 72)
    for thread in threading.enumerate():
        if thread.name.startswith("hvp compiling"):
            thread.join()
    vector = (jax.device_put(v),)
    compilations.clear()
    (product,) = interface.apply(interface.exact(H), vector)
    assert not compilations
    assert error(product, exact_product(loss, PARAMS, v, X[:19], Y[:19])) < 1e-5


def test_true_products_are_true_where_float16_does_not_reach():
    def branching(params, x, y):
        inner = lambda: loss(params, 2 * x, y)  # noqa: E731
        return loss(params, x, y) + jax.lax.cond(x[0, 0] < 9, inner, lambda: 0.0)

    graph = hvp.Hessian(branching, PARAMS, X, Y)._source._narrowing.measure.graph
    matmuls = [x for x in graph.walk() if x.primitive.name == "dot_general"]
    assert {x.params["precision"] for x in matmuls} == {(jax.lax.Precision.HIGHEST,) * 2}


def test_it_can_be_differentiated_and_transposed():
    H, dense = hvp.Hessian(loss, PARAMS, X, Y), dense_hessian(loss, PARAMS, X, Y)
    assert H.plan.arithmetic == "scaled float16"
    v = jnp.asarray(normal(0, 72))
    assert error(jax.grad(lambda v: v @ (H @ v) / 2)(v), dense @ v) < MIXED
    assert error(jax.linear_transpose(lambda v: H @ v, v)(v)[0], dense @ v) < MIXED
    assert error(jax.jit(lambda H, v: H @ v)(H, v), dense @ v) < MIXED
    slope = jax.grad(lambda shift: hvp.eigsh(H.shift(shift), 1).values[0])(0.5)
    assert slope == pytest.approx(1, abs=1e-5)

    def sharpness(params, **options):
        return hvp.eigsh(hvp.Hessian(loss, params, X, Y, **options), 1).values[0]

    slopes = [flat(jax.grad(sharpness)(PARAMS, precision=x)) for x in ("auto", "mixed")]
    np.testing.assert_array_equal(*slopes)


def test_a_failed_trial_leaves_the_products_of_mixed():
    def wide(params, x, y):
        spread = jnp.logspace(-12, 12, 32)[:, None]
        hidden = jnp.tanh((x * spread) @ params["first"] / spread)
        return jnp.mean((hidden @ params["second"] - y) ** 2)

    H = hvp.Hessian(wide, PARAMS, X, Y)
    assert (H.plan.precision, H.plan.arithmetic, H.eps) == ("mixed", "TF32", 1e-3)
    assert "in a trial, float16 was" in H.plan.notes[-1]
    assert error(matrix_of(H), dense_hessian(wide, PARAMS, X, Y)) < MIXED


def without_the_mean(params, x, y):
    """A large mean in x takes the digits that the first matmul needs."""
    hidden = x @ params["first"]
    return jnp.mean((jnp.tanh(hidden - hidden.mean(0)[None]) @ params["second"] - y) ** 2)


def emulate_tf32(monkeypatch, rounds):
    """A CPU lacks it, so cheap products get residuals with its digits wherever `rounds(vector)`."""

    def multiply(self, residuals, vector, is_exact):
        if rounds(vector) and not is_exact:
            residuals = [jax.lax.reduce_precision(x, 8, 10) for x in residuals]
        return original(self, residuals, vector, is_exact)

    original = LinearPart.__call__
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(LinearPart, "__call__", multiply)


@pytest.fixture
def with_tf32(monkeypatch):
    emulate_tf32(monkeypatch, lambda vector: True)


def assert_top_is_certified(H, dense):
    top = hvp.eigsh(H, 3)
    values, vectors = np.asarray(top.values), np.asarray(top.vectors)
    assert top.ok
    assert (np.linalg.norm(dense @ vectors - vectors * values[None], axis=0) < 0.01 * values).all()
    np.testing.assert_allclose(values, np.linalg.eigvalsh(dense)[:-4:-1], rtol=1e-3)


@pytest.mark.usefixtures("with_tf32")
@pytest.mark.parametrize(("mean", "arithmetic"), [(30, "TF32"), (500, "float32")])
def test_a_failed_trial_has_tf32_measured_too(mean, arithmetic):
    arguments = without_the_mean, PARAMS, X + mean, Y
    H, dense, v = hvp.Hessian(*arguments), dense_hessian(*arguments), normal(0, 72)
    if jax.default_backend() != "gpu":  # which may take no TF32 for such small matmuls
        assert H.plan.arithmetic == arithmetic
    assert error(H @ v, dense @ v) < 1e-2
    assert_top_is_certified(H, dense)


@pytest.mark.usefixtures("with_tf32")
def test_eigenpairs_hold_where_no_trial_saw_the_rounding():
    arguments = without_the_mean, PARAMS, X + 500, Y
    assert_top_is_certified(hvp.Hessian(*arguments, precision="mixed"), dense_hessian(*arguments))


def beside_a_noisy_term():
    arguments, shift = (without_the_mean, PARAMS, X + 2000, Y), 2 * np.eye(72, dtype=np.float32)
    total = hvp.Hessian(*arguments, precision="mixed") + hvp.as_operator(shift, eps=2e-3)
    return total, dense_hessian(*arguments) + shift


B = normal(3, 72)
SOLVED = {
    "eigsh": (
        lambda A, **options: hvp.eigsh(A, 1, **options).values,
        lambda A: np.linalg.eigvalsh(A)[-1:],
    ),
    "cg": (lambda A, **options: hvp.cg(A, B, **options).x, lambda A: np.linalg.solve(A, B)),
}


@pytest.mark.usefixtures("with_tf32")
@pytest.mark.parametrize("name", SOLVED)
def test_a_noisy_term_leaves_the_others_their_true_products(name):
    (own, oracle), (total, dense) = SOLVED[name], beside_a_noisy_term()
    assert error(own(total, tol=3e-3), oracle(dense)) < 5e-3


@pytest.mark.usefixtures("with_tf32")
@pytest.mark.parametrize("name", SOLVED)
def test_a_run_that_was_saved_without_true_products_goes_on_with_them(name, tmp_path, monkeypatch):
    (own, oracle), (total, dense) = SOLVED[name], beside_a_noisy_term()
    options = {"tol": 3e-3, "checkpoint": tmp_path / "run"}
    with monkeypatch.context() as earlier:
        earlier.setattr(interface, "exact", lambda A: None)
        with pytest.warns(hvp.ConvergenceWarning):
            own(total, max_products=3, **options)
    assert error(own(total, **options), oracle(dense)) < 5e-3


# Each is a number from an operator, and the same from its dense matrix.
DIFFERENTIABLE = {
    "eigsh": (lambda H: hvp.eigsh(H, 1, tol=1e-4).values[0], lambda H: jnp.linalg.eigvalsh(H)[-1]),
    "cg": (
        lambda H: B @ hvp.cg(H, B, damping=5.0, tol=1e-4).x,
        lambda H: B.astype(float) @ jnp.linalg.solve(H + 5 * np.eye(72), B.astype(float)),
    ),
}


@pytest.mark.usefixtures("with_tf32")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_derivative_of_a_result_takes_true_products(name):
    (own, dense), data = DIFFERENTIABLE[name], (X + 500, Y)
    found = jax.grad(lambda p: own(hvp.Hessian(without_the_mean, p, *data)))(PARAMS)
    expected = in_float64(
        lambda f: jax.grad(lambda x: dense(jax.hessian(f)(x))), without_the_mean, PARAMS, *data
    )
    assert error(flat(found), expected) < 1e-3


@pytest.mark.usefixtures("with_tf32")
def test_a_diagonal_over_many_batches_measures_the_rounding():
    batches = [(normal(i, 32, 6) + 5000, Y) for i in range(16)]
    H = hvp.Hessian.from_batches(
        lambda w, x: without_the_mean(w, *x), PARAMS, Counted(batches), precision="mixed"
    )
    dense = np.mean([dense_hessian(without_the_mean, PARAMS, *x) for x in batches], axis=0)
    found = hvp.diagonal(H)
    assert np.linalg.norm(found.value - np.diag(dense)) < 2 * np.linalg.norm(found.stderr)


@pytest.fixture
def with_tf32_in_blocks_alone(monkeypatch, configure):
    """As on a GPU, which multiplies a matrix by one vector in float32."""
    configure(queued_work=float("inf"), long_product_bytes=2**60)
    emulate_tf32(monkeypatch, lambda vector: type(vector[0]).__name__ == "BatchTracer")


def variance(w, x):
    return jnp.var(x @ w) / 2


def mean_of_density(found):
    return (found.nodes * found.weights).sum(1).mean()


# Each is a trace, from a function that multiplies blocks.
TRACES = {
    "trace": lambda H: hvp.trace(H).value,
    "trace with atol": lambda H: hvp.trace(H, atol=0.1).value,
    "diagonal": lambda H: hvp.diagonal(H).value.sum(),
    "density": lambda H: H.shape[0] * mean_of_density(hvp.density(H, steps=4)),
    "nystrom": lambda H: np.trace(np.linalg.inv(matrix_of(hvp.nystrom(H, H.shape[0])))),
}


@pytest.mark.usefixtures("with_tf32_in_blocks_alone")
@pytest.mark.parametrize("count", [1, 16])
@pytest.mark.parametrize("name", TRACES)
@pytest.mark.parametrize("unit", [1.0, 2.0**-10])
def test_the_rounding_is_measured_on_blocks_where_those_are_multiplied(name, count, unit):
    # TF32 rounds each of these to their mean.
    batches = [unit * (3072 + 0.3 * normal(i, 1024, 80).clip(-3, 3)) for i in range(count)]
    w = np.ones(80, np.float32)
    if count == 1:
        H = hvp.Hessian(variance, w, *batches, precision="mixed")
    else:
        H = hvp.Hessian.from_batches(variance, w, batches, precision="mixed")
    expected = np.mean([x.astype(float).var(0).sum() for x in batches])
    assert TRACES[name](H) == pytest.approx(expected, rel=0.05, abs=0)


@pytest.mark.usefixtures("with_tf32_in_blocks_alone")
@pytest.mark.parametrize("size", [40, 80])
def test_a_saved_trace_that_trusted_erased_products_begins_again(size, tmp_path, monkeypatch):
    x = 3072 + 0.3 * normal(0, 1024, size).clip(-3, 3)
    H = hvp.Hessian(variance, np.ones(size, np.float32), x, precision="mixed")
    with monkeypatch.context() as earlier:
        earlier.setattr(solver_arguments, "own_noise", lambda A, width: A.eps)
        hvp.trace(H, checkpoint=tmp_path / "run")
    found = hvp.trace(H, checkpoint=tmp_path / "run")
    assert found.ok
    assert found.value == pytest.approx(x.astype(float).var(0).sum(), rel=0.05)


def test_fast_gives_way_to_true_products_where_its_trial_found_much_rounding():
    def ranking(w, a, b):
        return jnp.mean((a @ w - b @ w - 1) ** 2) / 2

    a, b = (normal(i, 512, 40) * np.float32([0.02, 0.02, 1, 6, *[0.02] * 36]) for i in (0, 1))
    a[:, 2], b[:, 2] = (3072 + 0.3 * normal(i, 512).clip(-3, 3) for i in (2, 3))
    H = hvp.Hessian(ranking, np.ones(40, np.float32), a, b, precision="fast")
    assert H.plan.arithmetic == "scaled float16"
    assert error(hvp.diagonal(H).value, np.mean((a.astype(float) - b) ** 2, 0)) < 1e-3


def test_a_solver_does_not_repeat_what_the_trial_has_measured(monkeypatch):
    def counted(self, given, is_block):
        kinds.append(self.is_exact)
        return original(self, given, is_block)

    H, kinds, original = hvp.Hessian(loss, PARAMS, X, Y), [], OneBatch.multiply
    monkeypatch.setattr(OneBatch, "multiply", counted)
    assert hvp.eigsh(H, 1).ok
    assert kinds.count(True) == 1
    hvp.density(H.block("first"), steps=2, probes=1)  # The trial was of another matrix.
    assert kinds.count(True) == 3


@pytest.mark.usefixtures("with_tf32")
def test_short_batches_are_all_searched_for_an_erased_eigenvalue(configure):
    configure(queued_work=float("inf"), long_product_bytes=2**60)
    batches = [normal(i, 128, 8) * np.float32([0.01, 0.05, *[0.01] * 6]) for i in range(20)]
    batches[7][:, 0] = 3072 + 0.3 * normal(20, 128).clip(-3, 3)  # TF32 rounds it all to 3072.
    H = hvp.Hessian.from_batches(variance, np.ones(8, np.float32), batches, precision="mixed")
    dense = np.mean([np.cov(x.astype(float).T, bias=True) for x in batches], axis=0)
    assert hvp.eigsh(H, 1).values[0] == pytest.approx(np.linalg.eigvalsh(dense)[-1], rel=1e-2)


@pytest.mark.parametrize("deliver", [list, Counted])
def test_eigenpairs_hold_where_batches_round_worse_than_the_trials(deliver, configure):
    configure(least_work_in_a_batch=0, least_work_in_a_pass=0)
    arithmetics = set()
    for easy in range(3):
        batches = [(normal(i, 32, 6) + 500 * (i != easy), Y) for i in range(3)]
        H = hvp.Hessian.from_batches(lambda w, x: without_the_mean(w, *x), PARAMS, deliver(batches))
        dense = np.mean([dense_hessian(without_the_mean, PARAMS, *x) for x in batches], axis=0)
        arithmetics.add(H.plan.arithmetic)
        assert_top_is_certified(H, dense)
    assert "scaled float16" in arithmetics


@pytest.fixture(params=[None, list, Counted], ids=["one batch", "list", "loader"])
def hessian_on(request, configure):
    def build(x):
        batches = [(x[:16], Y[:16]), (x[16:], Y[16:])]
        if request.param is None:
            return hvp.Hessian(loss, PARAMS, x, Y)
        return hvp.Hessian.from_batches(lambda w, xy: loss(w, *xy), PARAMS, request.param(batches))

    configure(least_work_in_a_batch=0, least_work_in_a_pass=0)
    return build


def test_a_vector_that_lies_mostly_where_the_loss_is_flat(hessian_on):
    x = X * (np.arange(6) > 0)
    H, dense = hessian_on(x), dense_hessian(loss, PARAMS, x, Y)
    assert H.plan.arithmetic == "scaled float16"
    for size in (1e1, 1e2, 1e4, 1e6, 1e8):
        v = np.where(np.arange(72) < 8, size, 1).astype(np.float32) * normal(0, 72)
        assert error(H @ v, dense @ v) < 1e-3


def test_a_preconditioner_does_not_magnify_what_float16_loses(hessian_on):
    """Adam's does that for a feature that is tiny, such as a rare token."""
    x = X * np.where(np.arange(6) > 0, 1, 1e-11).astype(np.float32)
    H, dense = hessian_on(x), dense_hessian(loss, PARAMS, x, Y)
    assert H.plan.arithmetic == "scaled float16"
    d = np.where(np.arange(72) < 8, 1e11, 1).astype(np.float32)
    v = normal(0, 72) * (np.arange(72) >= 8)
    assert error(H.shift(0.0).scaled(d) @ v, d * (dense @ v)) < 1e-3


def test_the_diagonal_keeps_its_tiny_entries(hessian_on):
    x = X * np.where(np.arange(6) > 0, 1, 1e-11).astype(np.float32)
    H, expected = hessian_on(x), np.diag(dense_hessian(loss, PARAMS, x, Y))
    found = hvp.diagonal(H.block("first"))
    assert H.plan.arithmetic == "scaled float16"
    assert error(found.value[:8], expected[:8]) < MIXED


def test_a_layer_of_tiny_curvature_keeps_its_digits(configure):
    def adapted(params, batch):
        x, y = batch
        first = params["first"] + params["down"] @ params["up"]
        return loss({"first": first, "second": params["second"]}, x, y)

    configure(least_work_in_a_batch=0, least_work_in_a_pass=0)
    params = PARAMS | {"down": normal(3, 6, 4), "up": np.float32(1e-6) * normal(4, 4, 8)}
    expected, v = dense_hessian(adapted, params, (X, Y))[:24, :24], normal(0, 24)
    for H in (
        hvp.Hessian(adapted, params, (X, Y)),
        hvp.Hessian.from_batches(adapted, params, [(X, Y)] * 2),
    ):
        assert H.plan.arithmetic == "scaled float16"
        top = hvp.eigsh(H.block("down"), 1).values[0]
        assert top == pytest.approx(np.linalg.eigvalsh(expected)[-1], rel=1e-3, abs=0)
        assert error((H @ np.pad(v, (0, H.shape[0] - 24)))[:24], expected @ v) < 1e-3


@pytest.mark.parametrize(
    ("precision", "wrap", "stiffness"),
    [("auto", list, 3e3), ("auto", Counted, 3e4), ("fast", None, 3e3)],
)
def test_one_large_eigenvalue_does_not_hide_the_loss_of_all_others(
    precision, wrap, stiffness, configure
):
    """A masked row of huge values sets the scale of x, and its other rows underflow."""

    def masked(params, batch):
        x, mask = batch
        return 16 * jnp.mean(mask * (x @ params["w"] - 1) ** 2) + stiffness / 2 * params["t"] ** 2

    configure(least_work_in_a_batch=0, least_work_in_a_pass=0)
    mask = (np.arange(128) > 0).astype(np.float32)[:, None]
    batch = np.where(mask, normal(0, 128, 32), np.float32(1e12)), mask
    params = {"w": jnp.zeros((32, 32)), "t": jnp.ones(())}
    if wrap:
        H = hvp.Hessian.from_batches(masked, params, wrap([batch] * 16), precision=precision)
    else:
        H = hvp.Hessian(masked, params, batch, precision=precision)
    found, expected = hvp.trace(H), stiffness + np.sum(batch[0][1:].astype(np.float64) ** 2) / 4
    assert found.ok
    assert abs(found.value - expected) < 4 * found.stderr
    assert error(flat(H @ (v := normal(1, 1025))), exact_product(masked, params, v, batch)) < H.eps


@pytest.mark.parametrize("count", [1, 16])
def test_sums_over_the_diagonal_of_operators_that_nearly_cancel(count, configure):
    def hessian(params):
        if count == 1:
            return hvp.Hessian(loss, params, X, Y)
        batches = list(zip(np.split(X, count), np.split(Y, count), strict=True))
        return hvp.Hessian.from_batches(lambda w, xy: loss(w, *xy), params, batches)

    configure(least_work_in_a_batch=0, least_work_in_a_pass=0)
    later = jax.tree.map(lambda w, slope: w - 1e-3 * slope, PARAMS, jax.grad(loss)(PARAMS, X, Y))
    after, before = hessian(later), hessian(PARAMS)
    assert before.plan.arithmetic == "scaled float16"
    change = np.diag(dense_hessian(loss, later, X, Y) - dense_hessian(loss, PARAMS, X, Y))
    found = hvp.trace(after - before, rtol=0.03)
    assert abs(found.value - change.sum()) < 4 * found.stderr
    found = hvp.diagonal((after - before).block("first"))
    assert error(found.value[:48], change[:48]) < 0.01


def test_it_is_a_pytree_like_any_other():
    traces, v = [], normal(0, 72)
    multiply = jax.jit(lambda H, v: traces.append(0) or H @ v, donate_argnums=0)
    for step in range(3):
        params = jax.tree.map(lambda w, step=step: w * (1 + step / 100), PARAMS)
        H = hvp.Hessian(loss, params, X, Y)
        assert H.plan.arithmetic == "scaled float16"
        assert len(set(map(id, jax.tree.leaves(H)))) == len(jax.tree.leaves(H))
        with warnings.catch_warnings(action="ignore"):  # that not all donated arrays are of use
            assert error(multiply(H, v), exact_product(loss, params, v, X, Y)) < MIXED
    assert len(traces) == 1


def test_float16_gives_way_to_a_solver_that_needs_its_memory():
    x, y = normal(1, 256, 6), normal(2, 256, 3)
    roomy = hvp.Hessian(loss, PARAMS, x, y).plan
    limit = roomy.memory_limit - roomy.spare_bytes + 2 * roomy.residual_bytes
    H = hvp.Hessian(loss, PARAMS, x, y, memory_limit=limit)
    count = H.plan.spare_bytes // (72 * 4) + 1
    assert H.plan.arithmetic == "scaled float16"
    with pytest.raises(MemoryError):
        interface.reserve(H.shift(1.0), 10 * count, "a solver", "ask for less")
    assert H.plan.arithmetic == "scaled float16"
    interface.reserve(H.shift(1.0), count, "a solver", "ask for less")
    assert H.plan.arithmetic == "TF32"
    assert H.plan.residual_bytes == roomy.residual_bytes - roomy.optional_bytes
    assert all(leaf.dtype != np.float16 for leaf in jax.tree.leaves(H))
    assert error(H @ (v := normal(0, 72)), exact_product(loss, PARAMS, v, x, y)) < MIXED


@pytest.mark.parametrize("is_over_batches", [False, True])
def test_16_bit_weights_have_true_products(is_over_batches, configure):
    configure(least_work_in_a_batch=0, least_work_in_a_pass=0)
    params, x, y = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (PARAMS, X, Y))
    H = hvp.Hessian(loss, params, x, y)
    if is_over_batches:
        H = hvp.Hessian.from_batches(lambda w, xy: loss(w, *xy), params, [(x, y)] * 2)
    true, v = interface.exact(H), normal(0, 72)
    wide = jax.tree.map(lambda x: x.astype(np.float32), (params, x, y))
    assert error(true @ v, exact_product(loss, wide[0], v, *wide[1:])) < 1e-5
    steps = jax.jit(lambda A: A @ v).lower(true).as_text().splitlines()
    assert all("HIGHEST" in step for step in steps if "dot_general" in step)


def test_a_product_that_overflows_is_computed_again(monkeypatch):
    original = Narrowing.__call__

    def with_too_little_room(self, float32, like):
        verdict, _ = original(self, float32, like)
        return verdict, self.residuals(float32, verdict.scales * 2.0**12, verdict.factor)

    monkeypatch.setattr(Narrowing, "__call__", with_too_little_room)
    H, v = hvp.Hessian(loss, PARAMS, X, Y), normal(0, 72)
    assert H.plan.arithmetic == "scaled float16"
    with jax.debug_nans(True):
        assert error(H @ v, exact_product(loss, PARAMS, v, X, Y)) < MIXED


def test_it_is_mixed_for_a_small_job_and_where_memory_is_short(configure):
    limit = hvp.Hessian(loss, PARAMS, X, Y, precision="mixed").plan.peak_bytes + 25 * 72 * 4
    plan = hvp.Hessian(loss, PARAMS, X, Y, memory_limit=limit).plan
    assert plan == hvp.Hessian(loss, PARAMS, X, Y, memory_limit=limit, precision="mixed").plan
    configure(least_work_in_one_batch=1e9)
    plan = hvp.Hessian(loss, PARAMS, X, Y).plan
    assert plan == hvp.Hessian(loss, PARAMS, X, Y, precision="mixed").plan


RUNS = {
    "eigsh": (
        lambda H, **options: hvp.eigsh(H, 3, **options),
        8,
        "values",
    ),
    "cg": (lambda H, **options: hvp.cg(H, H.gradient, damping=1.0, **options), 3, "x"),
    "trace": (functools.partial(hvp.trace, rtol=0.03), 16, "value"),
    "diagonal": (hvp.diagonal, 16, "value"),
    "logdet": (functools.partial(hvp.logdet, damping=1.0, rtol=0.03), 16, "value"),
}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.filterwarnings("ignore::hvp.ConvergenceWarning")
def test_a_checkpoint_from_tf32_with_no_true_products_resumes(name, tmp_path, monkeypatch):
    """That is what version 0.1 wrote by default for a 16-bit model."""

    def widened(params, batch):
        return data_sets.loss(jax.tree.map(lambda x: x.astype(np.float32), params), batch)

    def rounded(x):
        """As TF32 would, which a CPU lacks."""
        return jax.lax.reduce_precision(x, 8, 10) if x.dtype == np.float32 else x

    (params, batch), (run, first, field) = data_sets.trained(), RUNS[name]
    arguments = widened, jax.tree.map(lambda x: x.astype(jnp.bfloat16), params), batch
    with monkeypatch.context() as patch:
        patch.setattr(Variants, "_is_wide", lambda *_: False)
        before = hvp.Hessian(*arguments, precision="mixed")
    assert interface.exact(before) is None
    before = before._replace(
        _source=before._source._replace(_residuals=list(map(rounded, before._source._residuals)))
    )
    run(before, max_products=first, checkpoint=tmp_path, checkpoint_every=2)
    assert any(tmp_path.iterdir())
    H = hvp.Hessian(*arguments)
    found, expected = run(H, checkpoint=tmp_path), run(H)
    assert found.ok
    is_estimate = hasattr(found, "stderr")
    allowed = (
        4 * np.linalg.norm(found.stderr)
        if is_estimate
        else 1e-3 * np.linalg.norm(flat(getattr(found, field)))
    )
    assert np.linalg.norm(flat(getattr(found, field)) - flat(getattr(expected, field))) <= allowed


@pytest.mark.filterwarnings("ignore::hvp.ConvergenceWarning")
def test_a_diagonal_begun_in_tf32_cannot_go_on_as_a_true_one(tmp_path):
    begun, true = (hvp.Hessian(loss, PARAMS, X, Y, precision=x) for x in ("mixed", "highest"))
    hvp.diagonal(begun, max_products=16, checkpoint=tmp_path, checkpoint_every=2)
    with pytest.raises(ValueError, match=r"eps was 0\.001 and is now 1e-06"):
        hvp.diagonal(true, max_products=32, checkpoint=tmp_path)


@pytest.mark.parametrize("has_begun_cheaply", [False, True])
@pytest.mark.parametrize("name", ["trace", "diagonal"])
@pytest.mark.filterwarnings("ignore::hvp.ConvergenceWarning")
def test_an_estimate_of_a_sum_goes_on_as_it_began(name, has_begun_cheaply, tmp_path):
    A, run = hvp.Hessian(loss, PARAMS, X, Y, precision="mixed").shift(-0.1), RUNS[name][0]
    earlier = A._replace()
    earlier._known = interface.traits_of(A)._replace(may_cancel=not has_begun_cheaply)
    run(earlier, max_products=16, checkpoint=tmp_path, checkpoint_every=2)
    found = run(A, max_products=64, checkpoint=tmp_path)
    exact = np.diag(dense_hessian(loss, PARAMS, X, Y)) - 0.1
    miss = found.value - (exact.sum() if name == "trace" else exact)
    assert found.products > 16
    assert np.linalg.norm(miss) < 4 * np.linalg.norm(found.stderr)


def test_every_operator_and_hvp_accept_it():
    def forward(params, x, y):
        return jnp.tanh(x @ params["first"]) @ params["second"]

    def criterion(outputs, x, y):
        return jnp.mean((outputs - y) ** 2)

    def losses(params, x, y):
        return jnp.mean((forward(params, x, y) - y) ** 2, axis=1)

    v = normal(0, 72)
    for kind, *functions in [
        (hvp.GaussNewton, forward, criterion),
        (hvp.EmpiricalFisher, losses),
        (hvp.Jacobian, forward),
        (hvp.KFAC, forward, criterion),
    ]:
        own, true = (kind(*functions, PARAMS, X, Y, precision=x) for x in ("auto", "highest"))
        assert error(own @ v, true @ v) < 1.5e-3
    found = hvp.hvp(loss, PARAMS, v, X, Y, precision="auto")
    assert error(found, exact_product(loss, PARAMS, v, X, Y)) < MIXED


def test_a_module_is_checked_with_one_trial(torch, monkeypatch):
    trials, original = [], Narrowing.__call__
    monkeypatch.setattr(Narrowing, "__call__", lambda *x: trials.append(0) or original(*x))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 3))
    torch.nn.init.zeros_(model[0].bias)
    arguments = (
        lambda model, x, y: (model(x) - y).square().mean(),
        model,
        *map(torch.tensor, (X, Y)),
    )
    H, v = hvp.Hessian(*arguments), normal(0, 93)
    assert (H.plan.arithmetic, len(trials)) == ("scaled float16", 1)
    assert 1e-5 < error(H @ v, hvp.Hessian(*arguments, method="pytorch") @ v) < 1.5e-3


def test_it_passes_jaxs_check_for_leaked_tracers():
    arguments, v = (without_the_mean, PARAMS, X[:13], Y[:13]), normal(0, 72)
    with jax.checking_leaks():
        found = hvp.Hessian(*arguments) @ v
    assert error(found, dense_hessian(*arguments) @ v) < 1.5e-3
