"""The diagonal of a Gauss-Newton or Fisher matrix, against dense float64 ones."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hvp
from hvp._operators import sources
from tests.kronecker.networks import NETWORKS, cross_entropy, dense_gauss_newton, squared
from tests.oracles import error, in_float64, normal, predict, standard_promotion, weights

PARAMS = weights(0, w1=(6, 10), b1=(10,), w2=(10, 3))
X, LABELS = normal(1, 40, 6), np.arange(40, dtype=np.int32) % 3
PROBES = 256


@pytest.fixture(autouse=True)
def as_users_write():
    with standard_promotion():
        yield


def losses(params, batch):
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, batch[0]), batch[1])


def of_fisher(losses, params, *args):
    return np.mean(in_float64(jax.jacrev, losses, params, *args) ** 2, 0)


def of_gauss_newton(*problem):
    return np.diag(dense_gauss_newton(*problem))


def assert_exact(result, expected, passes):
    np.testing.assert_allclose(result.value, expected, rtol=2e-4, atol=1e-6 * expected.max())
    assert (result.ok, result.products, np.any(result.stderr)) == (True, passes, False)


def assert_covers(result, expected):
    """For an estimate from probes."""
    assert result.products >= PROBES - 16
    assert (
        np.mean(abs(result.value - expected) <= 3 * result.stderr + 1e-5 * abs(expected).max())
        > 0.9
    )


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        ("convolutions", 3),
        ("language model", 12),
        *(
            pytest.param(name, 3, marks=[pytest.mark.system, pytest.mark.slow])
            for name in ("linen", "flat", "dense", "equinox")
        ),
    ],
)
def test_few_outputs_are_exact_in_any_layer(name, passes):
    forward, params, x = NETWORKS[name]()
    G = hvp.GaussNewton(forward, cross_entropy, params, x, precision="highest")
    found = hvp.diagonal(G, max_products=20)
    assert_exact(found, of_gauss_newton(forward, cross_entropy, params, x), passes)


@pytest.fixture(scope="module")
def trained():
    """It is so sure of most examples that their curvature is below float32's rounding."""
    optimizer = optax.adam(0.05)

    def step(state, _):
        gradient = jax.grad(lambda p: losses(p, (X, LABELS)).mean())(state[0])
        updates, inner = optimizer.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), inner), None

    with standard_promotion():
        params = jax.lax.scan(step, (PARAMS, optimizer.init(PARAMS)), length=1500)[0][0]
        assert losses(params, (X, LABELS)).mean() < 1e-3
    return params


def test_a_trained_network(trained):
    F = hvp.EmpiricalFisher(losses, trained, (X, LABELS))
    assert_exact(hvp.diagonal(F), of_fisher(losses, trained, (X, LABELS)), 1)
    G = hvp.GaussNewton(predict, cross_entropy, trained, X)
    assert_exact(hvp.diagonal(G), of_gauss_newton(predict, cross_entropy, trained, X), 3)


class Loader:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


BATCHES = [(X[a:b], LABELS[a:b]) for a, b in ((0, 16), (16, 32), (32, 40))]


@pytest.mark.parametrize(
    ("kind", "reduction", "total"), [(list, "mean", 1), (Loader, "mean", 1), (Loader, "sum", 40)]
)
def test_batches_give_the_diagonal_of_all_data(kind, reduction, total):
    def criterion(logits, batch):
        return getattr(jax.nn.logsumexp(logits, -1), reduction)()

    G = hvp.GaussNewton.from_batches(
        lambda p, batch: predict(p, batch[0]), criterion, PARAMS, kind(BATCHES), reduction=reduction
    )
    assert_exact(hvp.diagonal(G), total * of_gauss_newton(predict, cross_entropy, PARAMS, X), 3)


def test_a_loader_whose_data_have_changed_is_refused():
    F = hvp.EmpiricalFisher.from_batches(losses, PARAMS, loader := Loader(BATCHES[:2]))
    assert_exact(hvp.diagonal(F), of_fisher(losses, PARAMS, (X[:32], LABELS[:32])), 1)
    loader.batches = [BATCHES[0]] * 2
    with pytest.raises(ValueError, match="batches"):
        hvp.diagonal(F)


def test_masks_and_expressions():
    wrt = {"b1": False, "w1": np.arange(60).reshape(6, 10) % 7 > 0, "w2": True}
    F = hvp.EmpiricalFisher(losses, PARAMS, (X, LABELS), wrt=wrt)
    chosen = np.concatenate([np.zeros(10, bool), wrt["w1"].ravel(), np.ones(30, bool)])
    expected, d = of_fisher(losses, PARAMS, (X, LABELS))[chosen], normal(2, chosen.sum())
    assert_exact(hvp.diagonal((2 * F + F).scaled(d).shift(0.1)), 3 * d**2 * expected + 0.1, 1)


def test_many_outputs_are_sampled_with_honest_errors():
    def forward(p, x):
        return 3 * jnp.tanh(x @ p["w1"]) @ p["w2"]

    def criterion(logits, x):
        return cross_entropy(logits[:, :-1])

    params, x = weights(0, w1=(3, 4), w2=(4, 60)), normal(1, 8, 5, 3)
    G = hvp.GaussNewton.from_batches(forward, criterion, params, [x[:4], x[4:]])
    expected = of_gauss_newton(forward, criterion, params, x)
    runs = [hvp.diagonal(-G, key=jax.random.key(seed)) for seed in range(12)]
    values, errors = np.array([(-run.value, run.stderr) for run in runs]).swapaxes(0, 1)
    assert runs[0].products == 64
    assert 0.92 < np.mean(abs(values - expected) <= 2 * errors) < 0.985
    assert np.median(abs(values / expected - 1)) < 0.06
    assert values.mean(0).sum() == pytest.approx(expected.sum(), rel=0.03)
    assert_exact(hvp.diagonal(G, max_products=300), expected, 300)


def test_weights_that_are_changed_before_use():
    def losses(p, x):
        return jnp.tanh(jnp.tanh(x @ (p["w1"] / jnp.linalg.norm(p["w1"], axis=0))) @ p["w2"]).sum(1)

    F, expected = hvp.EmpiricalFisher(losses, PARAMS, X), of_fisher(losses, PARAMS, X)
    assert_exact(hvp.diagonal(F), expected, 41)
    runs = [hvp.diagonal(F, max_products=32, key=jax.random.key(seed)) for seed in range(12)]
    values, errors = np.array([(run.value, run.stderr) for run in runs]).swapaxes(0, 1)
    assert runs[0].products == 32
    assert np.mean(abs(values - expected)[:, 10:70] <= 2 * errors[:, 10:70]) > 0.85
    assert error(values.mean(0)[10:70], expected[10:70]) < 0.15
    assert error(values[0, 70:], expected[70:]) < 1e-5


def normalized(p, x):
    hidden = x @ p["w1"] + p["b1"]
    return jnp.tanh((hidden - hidden.mean(0)) / hidden.std(0)) @ p["w2"]


def contrastive(out, x):
    return jax.nn.logsumexp(out.sum(1)) + jnp.sum(jnp.diff(out, axis=0) ** 2)


@pytest.mark.parametrize(
    ("forward", "criterion", "passes"), [(normalized, squared, 21), (predict, contrastive, 18)]
)
def test_examples_that_mix_are_exact_if_few_and_else_probed(forward, criterion, passes):
    few, many = X[:6], normal(2, 90, 6)
    found = hvp.diagonal(hvp.GaussNewton(forward, criterion, PARAMS, few))
    assert_exact(found, of_gauss_newton(forward, criterion, PARAMS, few), passes)
    found = hvp.diagonal(hvp.GaussNewton(forward, criterion, PARAMS, many))
    assert_covers(found, of_gauss_newton(forward, criterion, PARAMS, many))


def test_a_criterion_that_is_slightly_concave_is_probed():
    def criterion(out, x):
        return jnp.mean(out**2 * np.float32([1, 1, -1e-3]))

    expected = of_gauss_newton(predict, criterion, PARAMS, X)
    assert_covers(hvp.diagonal(hvp.GaussNewton(predict, criterion, PARAMS, X)), expected)


def test_it_is_of_the_matrix_as_it_was_built():
    factor = [1.0]

    def scaled(params, batch):
        return factor[0] * losses(params, batch)

    F = hvp.EmpiricalFisher(scaled, PARAMS, (X, LABELS))
    factor[0] = 5.0
    assert_exact(hvp.diagonal(F), of_fisher(losses, PARAMS, (X, LABELS)), 1)


def test_what_a_loss_writes_to_a_reference_counts():
    def written(params, batch):
        reference = jax.new_ref(jnp.zeros(len(X)))
        reference[...] = losses(params, batch)
        return reference[...]

    found = hvp.diagonal(hvp.EmpiricalFisher(written, PARAMS, (X, LABELS)))
    assert error(found.value, of_fisher(losses, PARAMS, (X, LABELS))) < 1e-5


def test_a_derivative_rule_counts_as_it_did_in_the_products():
    factor, steeper = [2.0], jax.custom_vjp(lambda x: x)
    steeper.defvjp(lambda x: (x, None), lambda _, slope: (factor[0] * slope,))
    F = hvp.EmpiricalFisher(lambda p, batch: steeper(losses(p, batch)), PARAMS, (X, LABELS))
    expected = 4 * of_fisher(losses, PARAMS, (X, LABELS))
    assert_exact(hvp.diagonal(F), expected, 1)
    factor[0] = 3.0
    assert_covers(hvp.diagonal(F), expected)


def test_probes_take_over_without_the_inputs_or_under_jit():
    params, expected = jax.device_put(PARAMS), of_fisher(losses, PARAMS, (X, LABELS))
    F = hvp.EmpiricalFisher(losses, params, (X, LABELS))
    params["b1"].delete()
    assert_covers(hvp.diagonal(F), expected)
    assert_covers(jax.jit(hvp.diagonal)(F), expected)


def test_the_memory_limit_holds():
    def losses(w, x):
        return jnp.tanh(jax.lax.conv(x, w, (1, 1), "SAME")).mean((1, 2, 3))

    w, x = normal(0, 1, 2, 7, 7) / 10, normal(1, 8, 2, 32, 32)
    expected = of_fisher(losses, w, x)
    assert_exact(hvp.diagonal(hvp.EmpiricalFisher(losses, w, x)), expected, 1)
    # The patches of this convolution alone take 3 MB.
    assert_covers(hvp.diagonal(hvp.EmpiricalFisher(losses, w, x, memory_limit="2MB")), expected)


def test_a_saved_run_of_probes_goes_on(tmp_path, monkeypatch):
    def run(**options):
        return hvp.diagonal(hvp.EmpiricalFisher(losses, PARAMS, (X, LABELS)), **options)

    with monkeypatch.context() as as_released:
        as_released.setattr(sources, "keeps_inputs", lambda options: False)
        run(max_products=160, checkpoint=tmp_path / "old")
    expected = of_fisher(losses, PARAMS, (X, LABELS))
    assert_covers(run(checkpoint=tmp_path / "old"), expected)
    assert_exact(run(checkpoint=tmp_path / "new"), expected, 1)


def test_nan_is_reported():
    F = hvp.EmpiricalFisher(losses, PARAMS, (np.where(X > 2, np.nan, X), LABELS))
    with pytest.warns(hvp.ConvergenceWarning, match="NaN"):
        assert not hvp.diagonal(F).ok


@pytest.mark.system
@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_sharded_parameters_and_batches():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    specs = {"w1": jax.P(None, "model"), "b1": jax.P(), "w2": jax.P("model")}
    params = jax.device_put(PARAMS, {k: jax.NamedSharding(mesh, x) for k, x in specs.items()})
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    F = hvp.EmpiricalFisher.from_batches(losses, params, BATCHES[:2], sharding=sharding)
    assert_exact(hvp.diagonal(F), of_fisher(losses, PARAMS, (X[:32], LABELS[:32])), 1)


def test_the_entries_of_improbable_classes_have_their_own_digits():
    params = {"b": np.float32([0, -20, 0, -14, 0, -25, 1, -30, 0, 0]), "w": normal(3, 6, 10) / 3}
    G = hvp.GaussNewton(
        lambda params, x: x @ params["w"] + params["b"],
        lambda logits, x: -jax.nn.log_softmax(logits)[:, 0].mean(),
        params,
        X,
    )
    odds = np.exp(X.astype(float) @ params["w"] + params["b"])
    p = odds / odds.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(hvp.diagonal(G).value[:10], (p * (1 - p)).mean(axis=0), rtol=1e-4)
