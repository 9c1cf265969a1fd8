"""Operators over batches, on the device and streamed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from tests.oracles import (
    dense_hessian,
    error,
    flat,
    in_float64,
    normal,
    predict,
    small_network,
    squared_loss,
)

PARAMS, X, Y = jax.device_get(small_network(500))
V = normal(3, 24)
EXACT = {"precision": "highest"}


def loss(params, batch):
    return squared_loss(params, *batch)


def split(*stops, x=X, y=Y):
    return list(zip(np.split(x, stops), np.split(y, stops), strict=True))


class Loader:
    """Gives `make(number of the pass)` on each pass."""

    def __init__(self, make):
        self.make, self.passes = make, 0

    def __iter__(self):
        self.passes += 1
        return iter(self.make(self.passes))


def streamed(batches):
    return Loader(lambda _: batches)


both_ways = pytest.mark.parametrize("deliver", [list, streamed])


@pytest.fixture(scope="module")
def dense():
    return dense_hessian(squared_loss, PARAMS, X, Y)


@both_ways
@pytest.mark.parametrize(
    "stops", [(490,), pytest.param((10, 20, 20, 490), marks=pytest.mark.system)]
)
def test_uneven_batches_give_the_hessian_of_all_the_data(dense, deliver, stops):
    H = hvp.Hessian.from_batches(loss, PARAMS, deliver(split(*stops)), **EXACT)
    assert H.traceable == (deliver is list)
    assert error(H.to_dense(), dense) < 1e-5
    assert error(flat(H @ PARAMS), dense @ flat(PARAMS)) < 1e-5
    assert error(H.value, squared_loss(PARAMS, X, Y)) < 1e-3
    assert error(flat(H.gradient), in_float64(jax.grad, squared_loss, PARAMS, X, Y)) < 1e-5


@pytest.mark.system
@both_ways
@pytest.mark.parametrize("stops", [(490,), (10, 20, 20, 490)])
def test_eigenvalues_over_uneven_batches(dense, deliver, stops):
    H = hvp.Hessian.from_batches(loss, PARAMS, deliver(split(*stops)), **EXACT)
    assert error(hvp.eigsh(H, 2).values, np.linalg.eigvalsh(dense)[:-3:-1]) < 1e-4


@both_ways
def test_sum_weight_and_args(dense, deliver):
    def summed(params, batch, scale):
        return scale * jnp.sum((predict(params, batch[0]) - batch[1]) ** 2)

    batches = deliver(split(490))
    H = hvp.Hessian.from_batches(summed, PARAMS, batches, args=(0.5,), reduction="sum", **EXACT)
    assert error(H @ V, 500 * dense @ V) < 1e-5

    def masked(params, batch):
        errors = jnp.mean((predict(params, batch["x"]) - batch["y"]) ** 2, axis=1)
        return jnp.mean(errors, where=batch["mask"])

    keep = np.arange(500) % 125 < np.repeat([125, 0, 30, 1], 125)
    parts = zip(split(125, 250, 375), np.split(keep, 4), strict=True)
    batches = [{"x": x, "y": y, "mask": mask, "file": str(mask.sum())} for (x, y), mask in parts]
    H = hvp.Hessian.from_batches(
        masked, PARAMS, deliver(batches), weight=lambda batch: batch["mask"].sum(), **EXACT
    )
    assert error(H @ V, dense_hessian(squared_loss, PARAMS, X[keep], Y[keep]) @ V) < 1e-5


@pytest.mark.system
@both_ways
def test_the_other_operators(deliver):
    def forward(params, batch):
        return predict(params, batch[0])

    def criterion(outputs, batch):
        return jnp.mean((outputs - batch[1]) ** 2)

    def losses(params, batch):
        return jnp.sum((forward(params, batch) - batch[1]) ** 2, axis=1)

    batches = deliver(split(490))
    jacobian = in_float64(jax.jacfwd, predict, PARAMS, X).reshape(-1, 24)
    G = hvp.GaussNewton.from_batches(forward, criterion, PARAMS, batches, **EXACT)
    assert error(G @ V, jacobian.T @ (jacobian @ V) / 500) < 1e-5
    gradients = in_float64(jax.jacfwd, losses, PARAMS, (X, Y))
    F = hvp.EmpiricalFisher.from_batches(losses, PARAMS, batches, **EXACT)
    assert error(F @ V, gradients.T @ (gradients @ V) / 500) < 1e-5


@pytest.mark.system
def test_a_list_under_jit_does_without_float16(dense):
    @jax.jit
    def multiply(params, batches):
        H = hvp.Hessian.from_batches(loss, params, batches, precision="fast")
        assert any("outside jit" in note for note in H.plan.notes)
        return H @ V

    assert error(multiply(PARAMS, split(250)), dense @ V) < 1e-3


@pytest.mark.system
@pytest.mark.parametrize("first_shuffled", [None, 2, 4])
def test_a_stream_is_in_float16_in_any_order(first_shuffled):
    # The scales of either batch would overflow or underflow the other.
    y = np.concatenate([Y[:250], 1e6 * Y[250:]])
    batches, expected = split(250, y=y), dense_hessian(squared_loss, PARAMS, X, y)

    def deliver(number):
        return batches[::-1] if number >= (first_shuffled or np.inf) else batches

    H = hvp.Hessian.from_batches(loss, PARAMS, Loader(deliver), precision="fast")
    assert H.plan.arithmetic == "scaled float16"
    assert max(error(H @ V, expected @ V), error(H.to_dense(), expected)) < 2e-3
    top = hvp.eigsh(H, 1, tol=1e-5)
    assert top.ok
    assert error(top.values, np.linalg.eigvalsh(expected)[-1:]) < 1e-5


def test_a_batch_without_weight_under_jit():
    @jax.jit
    def multiply(masks):
        def masked(w, mask):
            return jnp.sum(mask * w**2) / mask.sum()

        return hvp.Hessian.from_batches(masked, V[:2], masks, weight=jnp.sum) @ V[:2]

    np.testing.assert_allclose(multiply([np.ones(2), np.zeros(2)]), V[:2])


@pytest.mark.system
def test_a_list_gives_way_to_recomputing_and_then_to_streaming(dense):
    x, y = np.tile(X, (40, 1)), np.tile(Y, (40, 1))
    batches = split(*range(500, 20_000, 500), x=x, y=y)
    found = []
    for limit in ("1GB", "600kB", "300kB"):
        H = hvp.Hessian.from_batches(loss, PARAMS, batches, memory_limit=limit, **EXACT)
        assert error(H @ V, dense @ V) < 1e-5
        found.append((H.plan.residual_bytes, H.traceable))
    assert found[0][0] > 4 * found[1][0] >= found[2][0] == 0
    assert [is_traceable for _, is_traceable in found] == [True, True, False]
    assert "do not fit" in repr(H.plan)


def test_streaming_compiles_once_for_each_shape_and_allows_shuffling(dense, compilations):
    def shuffled(number):
        order = np.random.default_rng(number).permutation(500)
        return split(*range(64, 500, 64), x=X[order], y=Y[order])

    H = hvp.Hessian.from_batches(loss, PARAMS, Loader(shuffled))
    assert H.plan.precision == "mixed"
    H @ V
    compilations.clear()
    for _ in range(3):
        assert error(H @ V, dense @ V) < 10 * H.eps
    assert not compilations


@pytest.mark.system
def test_a_pytorch_data_loader(dense, torch):
    data = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    loader = torch.utils.data.DataLoader(data, batch_size=64, shuffle=True)
    assert error(hvp.Hessian.from_batches(loss, PARAMS, loader, **EXACT) @ V, dense @ V) < 1e-5


def test_a_streamed_operator_is_a_snapshot(dense):
    params, scale = jax.tree.map(jnp.array, PARAMS), [1.0]
    H = hvp.Hessian.from_batches(
        lambda p, batch: scale[0] * loss(p, batch), params, streamed(split(250)), **EXACT
    )
    scale[0], params["w2"] = 5.0, 0 * params["w2"]
    params["w1"].delete()  # as a training step with donated arguments does
    assert error(H @ V, dense @ V) < 1e-5
    with pytest.raises(TypeError, match="streamed operator"):
        jax.jit(lambda v: H @ v)(V)


def nudged(number):
    x = X.copy()
    x[7, 1] += 1e-4 * number
    return split(250, x=x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda number: split(250) if number == 1 else [], "spent after one"),
        (lambda number: split(250)[: 3 - number], "total weight was 500 and is now 250"),
        (nudged, "data of batches changed between passes"),
        (lambda number: split(250, y=np.roll(Y, number, 0) + 0 * Y), "loss changed between"),
    ],
)
def test_data_that_changes_between_passes(make, message):
    H = hvp.Hessian.from_batches(loss, PARAMS, Loader(make), **EXACT)
    with pytest.raises(ValueError, match=message):
        H @ V


@pytest.mark.parametrize(
    ("batches", "options", "kind", "message"),
    [
        (iter(split(250)), {}, TypeError, "spent after one pass"),
        ((batch for batch in split(250)), {}, TypeError, "generator, which is spent"),
        ([], {}, ValueError, "batches is empty"),
        (streamed([]), {}, ValueError, "batches is empty"),
        ({"x": X}, {}, TypeError, r"pass \[batch\]"),
        (["text"], {}, TypeError, "Batch 0 holds no array"),
        ([(X, Y[:3])], {}, ValueError, r"leading sizes \[3, 500\].*weight="),
        (split(250), {"reduction": "max"}, ValueError, "'mean', 'sum'"),
        (split(250), {"weight": lambda batch: -1}, ValueError, "at least 0"),
        (split(250), {"weight": 3}, TypeError, "function of a batch"),
        (split(250), {"weight": len, "reduction": "sum"}, ValueError, "'mean' only"),
        (split(250), {"args": X}, TypeError, r"args=\(value,\)"),
    ],
)
def test_bad_batches_and_options(batches, options, kind, message):
    with pytest.raises(kind, match=message):
        hvp.Hessian.from_batches(loss, PARAMS, batches, **options)


@both_ways
def test_the_trace_reports_the_error_from_sampling_the_data(deliver):
    def quadratic(w, x):
        return jnp.mean(x**2 @ w**2) / 2

    x = normal(0, 4000, 24) * np.exp(normal(1, 4000, 1) / 2)
    traces = (x**2).sum(1)
    H = hvp.Hessian.from_batches(quadratic, V, deliver(np.split(x, 40)), **EXACT)
    result = hvp.trace(H)
    assert abs(result.value - traces.mean()) <= 3 * result.stderr + 1e-3
    of_batches = traces.reshape(40, -1).mean(1)
    assert error(result.data_stderr, of_batches.std(ddof=1) / np.sqrt(40)) < 1e-3


@pytest.mark.parametrize("deliver", [list, pytest.param(streamed, marks=pytest.mark.system)])
@pytest.mark.parametrize(
    ("change", "factor", "added"),
    [
        (lambda H: H.shift(0.1), 1, 2.4),
        (lambda H: -2.0 * H, -2, 0),
        (lambda H: H + hvp.as_operator(np.diag(np.abs(V))), 1, np.abs(V).sum()),
    ],
    ids=["shifted", "scaled", "sum"],
)
def test_the_error_from_sampling_survives_the_algebra(deliver, change, factor, added):
    x = normal(0, 400, 24) * np.exp(normal(1, 400, 1) / 2)
    of_batches = (x**2).sum(1).reshape(10, -1).mean(1)
    batches = deliver(np.split(x, 10))
    H = hvp.Hessian.from_batches(lambda w, x: jnp.mean(x**2 @ w**2) / 2, V, batches, **EXACT)
    result = hvp.trace(change(H))
    assert abs(result.value - (factor * of_batches.mean() + added)) <= 3 * result.stderr + 1e-3
    assert error(result.data_stderr, abs(factor) * of_batches.std(ddof=1) / np.sqrt(10)) < 1e-3
