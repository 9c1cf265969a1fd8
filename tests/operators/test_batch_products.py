"""A batch is linearized once for a block, kept if it fits, and multiplied cheaply where safe."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._operators import expressions, interface, terms
from hvp._operators.batches.one_batch import OneOfMany
from tests import data_sets
from tests.data_sets import Counted
from tests.oracles import dense_hessian, error, exact_product, normal, weights

PARAMS = weights(0, first=(6, 8), second=(8, 3))
DELIVERIES = pytest.mark.parametrize("deliver", [list, Counted], ids=["list", "loader"])


def normalized(params, batch):
    """Tiny inputs weigh as much as any."""
    hidden = batch[0] @ params["first"]
    hidden /= jnp.linalg.norm(hidden, axis=1, keepdims=True)
    return jnp.mean((jnp.tanh(hidden @ params["second"]) - batch[1]) ** 2)


def batches_of(count, rows=16):
    return [(normal(i, rows, 6), normal(100 + i, rows, 3)) for i in range(count)]


def joined(batches):
    return tuple(map(np.concatenate, zip(*batches, strict=True)))


def matrix_of(H):
    """From dense vectors, since those of few entries are not multiplied in float16."""
    basis = np.linalg.qr(normal(0, *H.shape))[0]
    return (H @ basis) @ basis.T


@pytest.fixture
def linearizations(monkeypatch):
    """An entry for each batch that is linearized again, which says whether in float16."""
    found, original = [], OneOfMany._linearize

    def counting(self):
        found.append((residuals := original(self)).sizes is not None)
        return residuals

    monkeypatch.setattr(OneOfMany, "_linearize", counting)
    return found


@pytest.fixture
def as_a_large_job(gpu_rewrites, configure):
    configure(least_work_in_a_batch=0, least_work_in_a_pass=0, fewest_split_multiplications=0)


@pytest.mark.parametrize("large_bytes", [0, 2**24])
def test_a_block_shares_each_batchs_linearization(large_bytes, linearizations, monkeypatch):
    monkeypatch.setattr(terms, "_LARGE_VECTOR_BYTES", large_bytes)
    H = hvp.Hessian.from_batches(normalized, PARAMS, loader := Counted(batches := batches_of(5)))
    assert error(matrix_of(H), dense_hessian(normalized, PARAMS, joined(batches))) < 1e-5
    assert (len(linearizations), loader.passes) == (5, 2)


def test_a_diagonal_block_takes_as_few_passes_as_memory_allows(monkeypatch):
    monkeypatch.setattr(expressions.Block, "_MOST_WHOLE_BYTES", 0)
    batches = batches_of(5)
    expected = dense_hessian(normalized, PARAMS, joined(batches))[48:, 48:]
    passes = []
    for limit in (None, 30_000):
        H = hvp.Hessian.from_batches(
            normalized, PARAMS, loader := Counted(batches), memory_limit=limit
        )
        assert error(matrix_of(H.block("second")), expected) < 1e-5
        passes.append(loader.passes - 1)
    assert 1 == passes[0] < passes[1] < 24


@DELIVERIES
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_float16_on_a_mesh(deliver, kind):
    mesh = jax.make_mesh((min(jax.device_count(), 4),), ("data",), (kind,))
    options = {"sharding": jax.NamedSharding(mesh, jax.P("data")), "precision": "fast"}
    params, batches = jax.device_put(PARAMS, jax.NamedSharding(mesh, jax.P())), batches_of(3)
    H = hvp.Hessian.from_batches(normalized, params, deliver(batches), **options)
    expected = dense_hessian(normalized, PARAMS, joined(batches))
    assert H.plan.arithmetic == "scaled float16"
    assert error(matrix_of(H), expected) < H.eps
    assert error(hvp.eigsh(H, 1, tol=1e-4).values, np.linalg.eigvalsh(expected)[-1:]) < 1e-4


@pytest.mark.parametrize("chosen", ["mixed", "fast"])
def test_as_many_batches_as_fit_are_kept(chosen, linearizations):
    batches = batches_of(40, rows=512)
    whole = hvp.Hessian.from_batches(normalized, PARAMS, batches, precision=chosen).plan
    assert "40 with their linearization" in repr(whole)
    limit = whole.peak_bytes - whole.residual_bytes // 2
    H = hvp.Hessian.from_batches(normalized, PARAMS, batches, precision=chosen, memory_limit=limit)
    kept = round(40 * H.plan.residual_bytes / whole.residual_bytes)
    assert 5 < kept <= 20
    assert H.plan.peak_bytes <= limit
    expected, v = dense_hessian(normalized, PARAMS, joined(batches)), normal(0, 72)
    linearizations.clear()
    assert error(H @ v, expected @ v) < max(H.eps, 1e-5)
    assert chosen == "mixed" or len(linearizations) == 40 - kept
    assert error(jax.jit(lambda H: H @ v)(H), expected @ v) < 1e-5


@DELIVERIES
@pytest.mark.parametrize("size", [0.0, 1e-12, 1e-6, 1e-3, 1e3, 1e9])
@pytest.mark.parametrize("is_in_the_trial", [False, True])
def test_batches_that_another_batchs_scales_do_not_suit(deliver, size, is_in_the_trial):
    def loss(params, batch):
        return normalized(params, (batch[0] + batch[2], batch[1]))

    batches = [(x, y, np.zeros_like(x)) for x, y in batches_of(5)]
    # Of equal weights, a list's trial takes the one in the middle, and a loader's the last here.
    for place in (2, 4) if is_in_the_trial else (0, 1):
        x, y, zeros = batches[place]
        batches[place] = (np.float32(size) * x, y, zeros) if size else (zeros, y, x)
    H = hvp.Hessian.from_batches(loss, PARAMS, deliver(batches), precision="fast")
    expected = dense_hessian(loss, PARAMS, joined(batches))
    assert H.plan.arithmetic == "scaled float16"
    assert np.linalg.norm(matrix_of(H) - expected, 2) < H.eps * np.linalg.norm(expected, 2)
    assert H.eps <= 5e-3
    assert error(matrix_of(interface.exact(H)), expected) < 1e-5


@DELIVERIES
@pytest.mark.usefixtures("as_a_large_job")
@pytest.mark.parametrize("kind", ["tiny rows", "huge fill"])
def test_batches_of_which_only_some_rows_would_underflow(deliver, kind):
    """Those of the trial have no such rows, or only one."""

    def loss(params, batch):
        plain, x, units = batch
        return jnp.mean((plain @ params["plain"] + x @ params["x"] / units - 1) ** 2)

    def batch(seed, count):
        is_chosen, x = np.arange(16384)[:, None] < count, normal(seed, 16384, 4)
        if kind == "tiny rows":
            x, units = np.where(is_chosen, 1e-8 * x, x), np.where(is_chosen, 1e-8, 1)
        else:
            x, units = np.where(is_chosen, x, 1e9), np.where(is_chosen, 1, np.inf)
        return normal(seed + 9, 16384, 4) * ~is_chosen, np.float32(x), np.float32(units)

    params = {"plain": np.zeros((4, 8), np.float32), "x": np.zeros((4, 8), np.float32)}
    batches = [batch(i, 8000 if i < 2 else kind == "huge fill") for i in range(5)]
    H = hvp.Hessian.from_batches(loss, params, deliver(batches))
    assert H.plan.arithmetic == "scaled float16"
    assert error(H @ (v := normal(0, 64)), exact_product(loss, params, v, joined(batches))) < H.eps


@DELIVERIES
@pytest.mark.usefixtures("as_a_large_job")
def test_eigenpairs_of_batches_that_nearly_cancel(deliver):
    def signed(params, batch):
        x, y, sign = batch
        return jnp.mean(sign * (jnp.tanh(x @ params["first"]) @ params["second"] - y) ** 2)

    ones, batches = np.ones((16, 1), np.float32), []
    for i, (x, y) in enumerate(batches_of(4)):
        batches += [(x, y, ones), (x + normal(50 + i, 16, 6) / 300, y, -ones)]
    H = hvp.Hessian.from_batches(signed, PARAMS, deliver(batches))
    assert H.plan.arithmetic == "scaled float16"
    dense = dense_hessian(signed, PARAMS, joined(batches))

    def is_right(top):
        values, vectors = np.asarray(top.values), np.asarray(top.vectors)
        residuals = np.linalg.norm(dense @ vectors - vectors * values[None], axis=0)
        is_near = error(values, np.linalg.eigvalsh(dense)[:-3:-1]) < 1e-3
        return is_near and np.all(residuals < 0.01 * values)

    top = hvp.eigsh(H, 2)
    assert top.ok
    assert is_right(top)
    assert deliver is not list or is_right(jax.jit(lambda H: hvp.eigsh(H, 2))(H))
    with warnings.catch_warnings(action="ignore", category=hvp.ConvergenceWarning):
        for budget in range(20, int(top.products), 3):
            found = hvp.eigsh(H, 2, max_products=budget)
            assert found.products <= budget
            assert is_right(found) or not found.ok


@pytest.mark.parametrize("size", [1e-2, 1e-3, 1e-4, 1e-5, 1e-6])
def test_a_batch_that_underflows_with_no_overflow_beside_it(size):
    def forward(params, batch):
        hidden = batch[0] @ params["first"]
        return hidden / jnp.linalg.norm(hidden, axis=1, keepdims=True)

    def matrix(batches, **options):
        criterion = lambda out, batch: jnp.mean(jnp.cosh(out))  # noqa: E731
        return matrix_of(
            hvp.GaussNewton.from_batches(forward, criterion, PARAMS, batches, **options)
        )

    batches = [(np.float32(size if i < 2 else 1) * x,) for i, (x, _) in enumerate(batches_of(5))]
    assert error(matrix(batches, precision="fast"), matrix(batches, precision="highest")) < 2e-3


@DELIVERIES
def test_a_tensor_that_is_zero_in_the_trial_counts_in_other_batches(deliver):
    def loss(params, batch):
        x, y, rare = batch
        return normalized(params, (x, y)) + jnp.mean(jnp.sin(rare @ params["first"]))

    batches = [(x, y, np.float32(i == 0) * x) for i, (x, y) in enumerate(batches_of(5))]
    H = hvp.Hessian.from_batches(loss, PARAMS, deliver(batches), precision="fast")
    assert error(matrix_of(H), dense_hessian(loss, PARAMS, joined(batches))) < H.eps


@pytest.mark.usefixtures("as_a_large_job")
def test_a_large_job_takes_float16_by_default_though_its_loader_shuffles(linearizations):
    loader = Counted(data_sets.batches(), shuffles=True)
    H = hvp.Hessian.from_batches(data_sets.loss, data_sets.trained()[0], loader)
    assert (H.plan.precision, H.plan.arithmetic) == ("fast", "scaled float16")
    dense, v = data_sets.dense(), normal(0, H.shape[0], 2)
    linearizations.clear()
    assert 1e-5 < error(H @ v, dense @ v) < 1e-3
    assert sum(linearizations) == data_sets.BATCHES
    assert len(linearizations) < 1.2 * data_sets.BATCHES
    assert error(interface.exact(H) @ v, dense @ v) < 1e-5
    assert error(H.value, data_sets.loss(*data_sets.trained())) < 1e-6


@pytest.mark.usefixtures("as_a_large_job")
def test_a_linearization_that_rounding_would_spoil_stays_true():
    def loss(params, batch):
        return normalized(params, batch) + jnp.mean(jnp.sin(1e3 * batch[0] @ params["first"]))

    batches = batches_of(4, rows=256)
    for function, is_split in ((normalized, True), (loss, False)):
        H = hvp.Hessian.from_batches(function, PARAMS, Counted(batches))
        assert ("linearized again in split precision" in repr(H.plan)) == is_split
        assert error(matrix_of(H), dense_hessian(function, PARAMS, joined(batches))) < H.eps


@DELIVERIES
def test_a_huge_batch_of_tiny_weight_does_not_set_the_scales(deliver):
    def loss(params, batch):
        return jnp.mean(batch[2][:, None] * (batch[0] @ params["first"]) ** 2)

    factors = np.float32([1, 1, 1e8, 1, 1e8])
    batches = [(*x, np.full(16, y)) for x, y in zip(batches_of(5), factors, strict=True)]
    options = {"weight": lambda batch: 1 / batch[2][0], "precision": "fast"}
    H = hvp.Hessian.from_batches(loss, PARAMS, deliver(batches), **options)
    terms = (dense_hessian(loss, PARAMS, x) / y for x, y in zip(batches, factors, strict=True))
    assert error(matrix_of(H), sum(terms) / 3) < H.eps


@pytest.mark.usefixtures("as_a_large_job")
def test_split_precision_is_told_from_a_loss_that_changes():
    w, inputs = normal(0, 32, 16), [30 * normal(i, 32, 32) for i in range(1, 5)]
    loader = Counted([(x, x @ w) for x in inputs], shuffles=True)
    H = hvp.Hessian.from_batches(lambda w, xy: jnp.mean((xy[0] @ w - xy[1]) ** 2), w, loader)
    x = np.concatenate(inputs)
    for _ in range(2):
        assert error(H @ w, x.T @ x @ w / (64 * 16)) < H.eps
    assert loader.passes == 4

    def centered(w, xy):
        return jnp.mean(((xy[0] - xy[0].mean(0, keepdims=True)) @ w) ** 2) ** 8

    H = hvp.Hessian.from_batches(centered, w / 150, loader)
    assert "split precision" in repr(H.plan)
    with pytest.raises(ValueError, match="The loss changed between passes"):
        H @ w


@pytest.mark.usefixtures("as_a_large_job")
def test_the_default_can_be_differentiated_and_stays_mixed_for_a_small_job(configure):
    batches, v = batches_of(4), normal(0, 72)
    H = hvp.Hessian.from_batches(normalized, PARAMS, batches)
    assert H.plan.precision == "fast"
    expected = dense_hessian(normalized, PARAMS, joined(batches))
    assert error(jax.grad(lambda v: v @ (H @ v) / 2)(jnp.asarray(v)), expected @ v) < H.eps
    configure(least_work_in_a_pass=1e9)
    assert hvp.Hessian.from_batches(normalized, PARAMS, batches).plan.precision == "mixed"
