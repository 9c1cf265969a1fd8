"""KFAC's criteria, batches, closed forms, files and errors."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import hvp
from tests.kronecker.networks import cross_entropy, dense_gauss_newton, squared, traces
from tests.oracles import error, normal, predict, small_network, standard_promotion, weights

PARAMS, X, _ = small_network(12)


@pytest.fixture(scope="module")
def K():
    return hvp.KFAC(predict, cross_entropy, PARAMS, X, precision="highest")


def as_float64(A):
    return np.asarray(A.to_dense(), np.float64)


CRITERIA = {
    "cross-entropy": cross_entropy,
    "binary": lambda out: jax.nn.softplus(out).sum(),
    "classes second": lambda out: jax.nn.logsumexp(out, 1).sum(),
    "temperature": lambda out: jax.nn.logsumexp(3 * out, -1).sum(),
    "coupled": lambda out: jax.nn.logsumexp(out),
}


@pytest.mark.parametrize("name", CRITERIA)
def test_samples_average_to_the_criterions_curvature(name):
    criterion, params = CRITERIA[name], normal(0, 1, 3, 6)
    K = hvp.KFAC(lambda w: 1 * jnp.sin(w), criterion, params, samples=3000)
    G = dense_gauss_newton(jnp.sin, criterion, params)
    assert "from 3000 samples" in str(K.plan)
    np.testing.assert_allclose(np.diag(K.to_dense()), np.diag(G), rtol=0.12)


def test_outputs_of_one_shape_get_samples_of_their_own():
    def forward(w):
        return jnp.sin(w), -jnp.sin(w)  # With the same signs, their slopes would cancel.

    def criterion(outputs):
        return sum(jnp.sum(x**2) for x in outputs) / 2

    params = normal(0, 1, 6)
    K = hvp.KFAC(forward, criterion, params, samples=3000)
    np.testing.assert_allclose(np.diag(K.to_dense()), 2 * np.cos(params[0]) ** 2, rtol=0.12)


def test_many_rows_take_one_sample_which_follows_the_key():
    w, x = normal(0, 2, 17), normal(1, 2000, 2)
    found = [
        hvp.KFAC(lambda w: x @ w, cross_entropy, w, key=jax.random.key(seed)) for seed in (0, 0, 1)
    ]
    assert "from 1 sample\n" in str(found[0].plan)
    same, again, other = map(as_float64, found)
    assert error(same, again) < 1e-6 < error(same, other)
    assert np.trace(same) == pytest.approx(trace_of_softmax_regression(w, x), rel=0.03)
    # Version 0.1 gave this. With other samples, the runs that it preconditioned could not resume.
    assert error((same @ np.arange(34))[:3], [-0.2566692, -0.1425795, -0.3183063]) < 1e-4


def trace_of_softmax_regression(w, x):
    p = scipy.special.softmax(np.float64(x) @ w, -1)
    return np.mean(np.sum(x**2, -1) * (1 - np.sum(p**2, -1)))


@pytest.mark.parametrize(
    ("criterion", "shape"),
    [
        (cross_entropy, (3, 40)),
        (cross_entropy, (2, 5, 7)),
        (lambda out: jax.nn.logsumexp(out), (6, 3)),
        (lambda out: jnp.sum((out - out.mean(0, keepdims=True)) ** 2), (6, 3)),
    ],
    ids=["many classes", "tokens", "coupled", "centred"],
)
def test_few_rows_take_the_curvature_exactly(criterion, shape):
    def forward(p):
        return jnp.tanh(x @ p["w"] + p["b"].reshape(*[1] * (x.ndim - 1), -1))

    x, params = normal(0, *shape[:-1], 2), weights(1, w=(2, shape[-1]), b=shape[-1:])
    K = hvp.KFAC(forward, criterion, params, precision="highest")
    G = dense_gauss_newton(forward, criterion, params)
    assert "taken exactly" in K.plan.summary
    np.testing.assert_allclose(traces(as_float64(K), params), traces(G, params), rtol=1e-4)


def test_few_rows_of_very_many_outputs_take_many_samples():
    w, x = normal(0, 2, 1500), 3 * normal(1, 4, 2)
    K = hvp.KFAC(lambda w: x @ w, cross_entropy, w, largest_factor=1)
    assert int(re.search(r"from (\d+) samples", K.plan.summary)[1]) >= 500
    found = jnp.sum(K @ jnp.ones_like(w))
    assert found == pytest.approx(trace_of_softmax_regression(w, x), rel=0.03)


@pytest.mark.parametrize(("count", "how"), [(3, "taken exactly"), (30, "from 1 sample")])
def test_the_rows_of_all_batches_decide_the_samples(count, how):
    class Refilling:
        def __iter__(self):
            buffer = np.empty((100, 2), np.float32)
            for batch in x:
                buffer[:] = batch
                yield buffer

    w, x = np.zeros((2, 20), np.float32), normal(1, count, 100, 2)
    K = hvp.KFAC.from_batches(lambda w, x: x @ w, cross_entropy, w, Refilling(), corrected=False)
    assert K.plan.summary.endswith(how)
    assert np.trace(as_float64(K)) == pytest.approx(trace_of_softmax_regression(w, x), rel=0.01)


def test_masked_rows_do_not_count_as_data():
    w, x = normal(0, 2, 20), normal(1, 2000, 2)
    K = hvp.KFAC(lambda w: x @ w, lambda out: cross_entropy(out[:3]), w, precision="highest")
    assert np.trace(as_float64(K)) == pytest.approx(trace_of_softmax_regression(w, x[:3]), rel=1e-4)


class Loader:
    def __iter__(self):
        return iter([X[:5], X[5:10], X[10:]])


@pytest.mark.parametrize(("reduction", "corrected"), [("mean", True), ("sum", False)])
def test_batches_give_the_matrix_of_all_data(reduction, corrected):
    def criterion(out, x):
        return getattr(jnp, reduction)(jax.nn.logsumexp(out, -1) + out[:, 0] ** 2)

    options = {"corrected": corrected, "precision": "highest"}
    K = hvp.KFAC.from_batches(predict, criterion, PARAMS, Loader(), reduction=reduction, **options)
    assert error(K.to_dense(), hvp.KFAC(predict, criterion, PARAMS, X, **options).to_dense()) < 1e-4


def test_wrt_keeps_whole_layers_and_gives_parts_of_one_a_diagonal(K):
    wrt = {"b1": False, "w1": np.array([True, False, True])[:, None], "w2": True}
    part = hvp.KFAC(predict, cross_entropy, PARAMS, X, wrt=wrt, precision="highest")
    G, found = dense_gauss_newton(predict, cross_entropy, PARAMS, X), as_float64(part)
    assert error(found[:8, :8], np.diag(np.diag(G)[np.r_[4:8, 12:16]])) < 1e-5
    assert error(found[8:, 8:], as_float64(K)[16:, 16:]) < 1e-5


@pytest.mark.parametrize("damping", [0.01, {"b1": 1.0, "w1": 0.1, "w2": 0.01}])
def test_closed_forms(K, damping):
    values, axes = np.linalg.eigh(as_float64(K.shift(damping)))
    assert error(K.inverse(damping=damping).to_dense(), (axes / values) @ axes.T) < 1e-4
    assert error(K.power(-0.5, damping=damping).to_dense(), (axes / values**0.5) @ axes.T) < 1e-4
    assert K.logdet(damping=damping) == pytest.approx(np.log(values).sum(), abs=1e-3)
    slopes = jax.jit(jax.grad(lambda d, K: K.logdet(damping=d)))(damping, K)
    assert sum(jax.tree.leaves(slopes)) == pytest.approx(np.sum(1 / values), rel=1e-4)


def test_a_damping_without_a_closed_form_is_refused_or_nan(K):
    uneven = np.linspace(1, 2, 24, dtype=np.float32)
    with pytest.raises(ValueError, match="damping varies within leaf"):
        K.inverse(damping=uneven)
    assert np.isnan(jax.jit(lambda d: K.logdet(damping=d))(uneven))
    with pytest.raises(ValueError, match="Raise damping"):
        K.power(0.5, damping=-1e-3)


def key_bias(p, x):
    """A softmax ignores what is added to all its scores, so `b` has only rounding for a slope."""
    return jax.nn.softmax(x @ p["w"] + jnp.sin(p["b"])[None])[:, :1] + x @ p["w"]


@pytest.mark.parametrize(
    ("forward", "criterion", "x", "corrected", "leaf"),
    [
        (lambda p, x: x @ p["w"] * p["b"][None], squared, X[:2], False, "w"),
        (lambda p, x: x @ p["w"] * p["b"][None], cross_entropy, X, True, "w"),
        (key_bias, squared, X, True, "b"),
    ],
    ids=["few examples", "softmax", "a whole leaf"],
)
def test_a_matrix_that_is_singular_up_to_rounding_has_no_inverse(
    forward, criterion, x, corrected, leaf
):
    K = hvp.KFAC(forward, criterion, weights(0, w=(3, 4), b=(1,)), x, corrected=corrected)
    for closed_form in (K.inverse, K.logdet, lambda: K.power(-0.5)):
        with pytest.raises(ValueError, match=f"singular: in leaf '{leaf}'.*Raise damping"):
            closed_form()
    v = normal(0, 13)
    assert np.isnan(jax.jit(lambda K, p: K.power(p) @ v)(K, -1.0)).all()
    assert error(K.power(0.5) @ (K.power(0.5) @ v), K @ v) < 1e-5
    assert np.isfinite(K.logdet(damping=1e-8))


def test_layers_and_factors_of_very_different_sizes_have_an_inverse():
    def forward(p):
        return (x @ p["a"]) * np.float32([[1, 0.01]]), 1e-3 * x @ p["b"]

    x = np.diag(np.float32([1, 0.01]))
    K = hvp.KFAC(
        forward, lambda out: squared(out[0]) + squared(out[1]), weights(0, a=(2, 2), b=(2, 2))
    )
    expected = np.array([1, 1e-4, 1e-4, 1e-8, 1e-6, 1e-6, 1e-10, 1e-10]) / 2
    np.testing.assert_allclose(K.inverse() @ np.ones(8, np.float32), 1 / expected, rtol=1e-2)


def test_as_a_preconditioner_it_stands_for_its_inverse(K):
    b = normal(0, 24)
    solved = hvp.cg(K, b, damping=1e-3, preconditioner=K)
    assert solved.ok
    assert solved.products <= 3


def test_it_is_saved_and_loaded(K, tmp_path):
    K.save(tmp_path / "k.npz")
    loaded = hvp.load(tmp_path / "k.npz")
    assert isinstance(loaded, hvp.KFAC)
    assert loaded.plan == K.plan
    found, expected = (A.inverse(damping=0.1) @ PARAMS for A in (loaded, K))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_file_of_the_first_release_loads(K):
    loaded = hvp.load(Path(__file__).parent / "saved" / "kfac.npz")
    assert loaded.plan == K.plan
    assert error(loaded.inverse(damping=0.1).to_dense(), K.inverse(damping=0.1).to_dense()) < 1e-4


def test_float64(float64):
    w, x = normal(0, 3, 2).astype(float), normal(1, 7, 3).astype(float)
    K = hvp.KFAC(lambda w: x @ w, squared, w)
    assert error(K.to_dense(), dense_gauss_newton(lambda w: x @ w, squared, w)) < 1e-12


def test_a_bfloat16_model_is_widened(K):
    def forward(params, x):
        return predict(*jax.tree.map(lambda a: a.astype(jnp.bfloat16), (params, x)))

    with standard_promotion():
        assert error(hvp.KFAC(forward, cross_entropy, PARAMS, X).to_dense(), K.to_dense()) < 2e-2


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_sharded_parameters_and_batches(K):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    specs = {"w1": jax.P(None, "model"), "b1": jax.P(), "w2": jax.P("model")}
    params = jax.device_put(PARAMS, {k: jax.NamedSharding(mesh, x) for k, x in specs.items()})
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    found = hvp.KFAC.from_batches(
        predict, cross_entropy, params, [np.asarray(X)], sharding=sharding
    )
    v = normal(0, 24)
    assert error(found.inverse(damping=0.1) @ v, K.inverse(damping=0.1) @ v) < 1e-3


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"criterion": lambda out, x: -jnp.sum(out**2)}, ValueError, "convex in the outputs"),
        ({"criterion": lambda out, x: jnp.sum(jnp.log(out - 9) ** 2)}, FloatingPointError, "NaN"),
        ({"samples": 0}, ValueError, "samples must be at least 1"),
        ({"corrected": "yes"}, TypeError, "corrected must be True or False"),
        ({"precision": "fast"}, ValueError, "precision must be one of"),
        (
            {"forward": lambda p, x: predict(p, x[:0]), "criterion": lambda out, x: out.sum()},
            ValueError,
            "without examples",
        ),
        ({"batches": []}, ValueError, "batches is empty"),
    ],
)
def test_bad_calls(change, kind, message):
    call = {"forward": predict, "criterion": squared, "params": PARAMS, "batches": [X]}
    with pytest.raises(kind, match=message):
        hvp.KFAC.from_batches(**call | change)


def test_a_layer_that_changes_between_batches_is_refused():
    params, batches = weights(0, w=(3, 2)), [X, X[:, :2]]
    with pytest.raises(ValueError, match="uses leaf 'w' in another way"):
        hvp.KFAC.from_batches(lambda p, x: x @ p["w"][: x.shape[1]], squared, params, batches)


def test_it_is_not_built_under_jit():
    with pytest.raises(TypeError, match="Build it outside"):
        jax.jit(lambda p: hvp.KFAC(predict, squared, p, X))(PARAMS)


@pytest.mark.usefixtures("gpu_rewrites")
@pytest.mark.parametrize(("inputs", "slopes"), [(1.0, 1.0), (1e8, 1e-9), (1e-9, 1e8), (0.0, 1.0)])
def test_wide_factors_are_summed_in_float16_at_any_scale(inputs, slopes):
    w, x = normal(0, 64, 2), np.float32(inputs) * normal(1, 200, 64)
    mixing = np.float32(slopes) * normal(2, 64, 2)
    K = hvp.KFAC(
        lambda w: x @ w @ mixing, lambda y: jnp.sum(y**2) / 2, jnp.zeros((64, 64)), corrected=False
    )
    x, mixing, v = (np.asarray(a, np.float64) for a in (x, mixing, w @ w.T))
    expected = x.T @ x @ v @ mixing @ mixing.T
    np.testing.assert_allclose(K @ (w @ w.T), expected, atol=1e-3 * np.abs(expected).max())
