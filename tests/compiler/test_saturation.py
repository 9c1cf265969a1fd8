"""Curvature of confident classifiers and saturated activations, in float32 against float64.

Stock JAX in float64 loses the same nine digits at a margin of 20, and so still has seven.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.nn import log_softmax, logsumexp, one_hot, softmax

import hvp
from hvp._compiler.config import configured
from tests.compiler.cases import ROUNDED_BOUND, quick_and_system
from tests.oracles import error, exact_product, flat, in_float64, normal, weights

CLASSES, EXAMPLES = 6, 8
LABELS = np.arange(EXAMPLES, dtype=np.int32) % CLASSES
IS_LABEL = np.eye(CLASSES, dtype=bool)[LABELS]
MASK = (normal(3, EXAMPLES, CLASSES) > -0.7) | IS_LABEL | np.roll(IS_LABEL, 1, 1)
TOLERANCE = 3e-5  # a logit of 20 is itself rounded by 2e-6, and so is every probability


def network(params, x):
    """Two layers, so that the gradient in the logits is part of the Hessian."""
    return (x + 0.1 * jnp.sin(x @ params["hidden"])) @ params["out"]


def confident(margin=20.0):
    params = weights(0, hidden=(CLASSES, CLASSES), out=(CLASSES, CLASSES))
    params["out"] = 0.1 * params["out"] + np.float32(margin) * np.eye(CLASSES, dtype=np.float32)
    return params, IS_LABEL.astype(np.float32) + 0.02 * normal(1, EXAMPLES, CLASSES)


def picked(z):
    return jnp.take_along_axis(z, LABELS[:, None], 1)[:, 0]


def targets(z):
    return one_hot(LABELS, CLASSES, dtype=z.dtype)


def row_sum(z):
    return z.sum(1, keepdims=True)


def by_hand(z, stop=lambda m: m):
    m = stop(z.max(1))
    return -picked(z) + (m + jnp.log(jnp.exp(z - m[:, None]).sum(1)))


def shifted(z):
    return jnp.exp(z - z.max(1, keepdims=True))


def integer_labels(z, **options):
    return optax.softmax_cross_entropy_with_integer_labels(z, LABELS, **options)


def scanned(z):
    def row(_, pair):
        return None, optax.softmax_cross_entropy_with_integer_labels(*pair)

    return lax.scan(row, None, (z, LABELS))[1]


def with_softmax_rule(z):
    with jax.softmax_custom_jvp(True):
        return -jnp.log(picked(softmax(z)))


def teacher(z):
    return softmax(18 * targets(z))


QUICK = {
    "optax, integer labels": integer_labels,
    "optax, one-hot": lambda z: optax.softmax_cross_entropy(z, targets(z)),
    "log of softmax": lambda z: -jnp.log(picked(softmax(z))),
    "by hand, label first": by_hand,
    "logsumexp where": lambda z: logsumexp(z, 1, where=MASK) - picked(z),
    "scan": scanned,
}
OTHERS = {
    "optax, where": lambda z: integer_labels(z, where=MASK),
    "optax, safe": lambda z: optax.safe_softmax_cross_entropy(z, targets(z)),
    "optax, smoothed": lambda z: optax.softmax_cross_entropy(
        z, optax.smooth_labels(targets(z), 1e-9)
    ),
    "optax, KL": lambda z: optax.kl_divergence(log_softmax(z), teacher(z)),
    "logsumexp, one-hot": lambda z: logsumexp(z, 1) - (z * targets(z)).sum(1),
    "logsumexp keepdims": lambda z: -picked(z - logsumexp(z, 1, keepdims=True)),
    "logsumexp b": lambda z: logsumexp(z, 1, b=MASK.astype(z.dtype) * 1.5) - picked(z),
    "log_softmax where": lambda z: -picked(log_softmax(z, where=MASK)),
    "softmax where": lambda z: -jnp.log(picked(softmax(z, where=MASK))),
    "softmax with JAX's rule": with_softmax_rule,
    "minus infinity": lambda z: integer_labels(jnp.where(MASK, z, -jnp.inf)),
    "added mask": lambda z: -picked(log_softmax(z + np.where(MASK, 0, -np.inf).astype(z.dtype))),
    "temperature": lambda z: integer_labels(z / 1.1),
    "temperature, twice": lambda z: logsumexp(z * 0.9, 1) - picked(z * 0.9),
    "first axis": lambda z: -picked(log_softmax(z.T, axis=0).T),
    "two axes": lambda z: logsumexp(z.reshape(-1, 2, 3), (1, 2)) - picked(z),
    "two axes apart": lambda z: (
        -jnp.log(
            picked(
                softmax(z.T.reshape(2, 3, -1).swapaxes(1, 2), (0, 2))
                .swapaxes(1, 2)
                .reshape(6, -1)
                .T
            )
        )
    ),
    "by hand, stop_gradient": functools.partial(by_hand, stop=lax.stop_gradient),
    "by hand, no maximum": lambda z: jnp.log(jnp.exp(z).sum(1)) - picked(z),
    "quotient, no maximum": lambda z: -jnp.log(picked(jnp.exp(z) / row_sum(jnp.exp(z)))),
    "reciprocal": lambda z: -jnp.log(picked(shifted(z) * (1 / row_sum(shifted(z))))),
    "epsilon": lambda z: -jnp.log(picked(shifted(z) / (row_sum(shifted(z)) + 1e-9)) + 1e-9),
    "mask as a factor": lambda z: (
        -jnp.log(picked((e := shifted(z) * MASK.astype(z.dtype)) / row_sum(e)))
    ),
    "textbook": lambda z: -jnp.log(jnp.exp(picked(z)) / jnp.exp(z).sum(1)),
    "textbook, gathered": lambda z: -jnp.log(picked(shifted(z)) / shifted(z).sum(1)),
    "textbook, one-hot": lambda z: -jnp.log((jnp.exp(z) * targets(z)).sum(1) / jnp.exp(z).sum(1)),
    "entropy": lambda z: -(jnp.exp(log_softmax(z)) * log_softmax(z)).sum(1),
    "attention": lambda z: jnp.sin(softmax(z) @ normal(4, CLASSES).astype(z.dtype)),
    "indexed and weighted": lambda z: (
        (logsumexp(z[None], -1)[0] - z[np.arange(EXAMPLES), LABELS])
        * np.linspace(0, 1, EXAMPLES, dtype=z.dtype)
    ),
    "means apart": lambda z: logsumexp(z, 1).mean() - picked(z).mean(),
    "contrastive": lambda z: sum(
        logsumexp(y, 1) - jnp.diag(y) for y in (z[:CLASSES], z[:CLASSES].T)
    ),
    "focal": lambda z: integer_labels(z) * (2 - picked(softmax(z))),
    "jit": jax.jit(integer_labels),
    "checkpoint": jax.checkpoint(integer_labels),
    "cond": lambda z: lax.cond(z.sum() > 0, integer_labels, picked, z),
    "vmap": lambda z: jax.vmap(lambda row, y: logsumexp(row) - row[y], (1, 0))(z.T, LABELS),
}
SPELLINGS = QUICK | OTHERS


def losses_of(name):
    return lambda params, x: SPELLINGS[name](network(params, x))


def mean_of(losses):
    return lambda *args: losses(*args).mean()


def assert_rewritten(plan, word="softmax"):
    assert any(word in text for text in plan.rewrites), plan
    assert not any("left to JAX" in text for text in plan.rewrites), plan


@pytest.mark.parametrize("name", quick_and_system(QUICK, OTHERS))
def test_hessian_and_gradient_of_a_confident_classifier(name):
    loss, (params, x) = mean_of(losses_of(name)), confident()
    v = normal(2, flat(params).size)
    H = hvp.Hessian(loss, params, x, precision="highest")
    assert_rewritten(H.plan)
    assert error(flat(H.gradient), in_float64(jax.grad, loss, params, x)) < TOLERANCE
    assert error(H @ v, exact_product(loss, params, v, x)) < TOLERANCE


@pytest.mark.parametrize(
    "name", quick_and_system(list(QUICK)[:1], [*list(QUICK)[1:], "temperature"])
)
def test_one_product_and_the_other_curvature_matrices(name):
    losses, (params, x) = losses_of(name), confident()
    v = normal(2, flat(params).size)
    expected = exact_product(mean_of(losses), params, v, x)
    assert error(hvp.hvp(mean_of(losses), params, v, x, precision="highest"), expected) < TOLERANCE

    gradients = in_float64(jax.jacrev, losses, params, x)
    F = hvp.EmpiricalFisher(losses, params, x, precision="highest")
    assert error(F @ v, gradients.T @ (gradients @ v) / EXAMPLES) < TOLERANCE

    criterion = mean_of(lambda z, *_: SPELLINGS[name](z))
    J = in_float64(jax.jacfwd, lambda p, x: network(p, x).ravel(), params, x)
    logits = in_float64(lambda f: f, network, params, x)
    expected = J.T @ exact_product(criterion, logits, J @ v)
    G = hvp.GaussNewton(network, criterion, params, x, precision="highest")
    assert error(G @ v, expected) < TOLERANCE


def test_conjugate_gradients_meet_no_negative_curvature():
    params, x = confident(17)
    criterion = mean_of(lambda z, *_: integer_labels(z))
    G = hvp.GaussNewton(network, criterion, params, x, precision="highest")
    values = np.linalg.eigvalsh(np.asarray(G.to_dense(), np.float64))
    assert values[0] > -1e-6 * values[-1]
    assert hvp.cg(G, normal(2, G.shape[0]), damping=1e-4 * values[-1], tol=1e-3).ok


@pytest.mark.system
@pytest.mark.parametrize("name", ["optax, integer labels", "log of softmax"])
def test_every_memory_plan_and_precision_and_batches(name, configure):
    configure(smallest_narrowed_factor=1)
    loss, (params, x) = mean_of(losses_of(name)), confident()
    v = normal(2, flat(params).size)
    expected = exact_product(loss, params, v, x)
    for memory in ("keep", "lean", "recompute"):
        with configured(memory=memory):
            H = hvp.Hessian(loss, params, x, precision="highest")
        assert H.plan.memory == memory
        assert error(H @ v, expected) < TOLERANCE
    H = hvp.Hessian(loss, params, x, precision="fast")
    assert H.plan.arithmetic == "scaled float16"
    assert error(H @ v, expected) < ROUNDED_BOUND
    H = hvp.Hessian.from_batches(loss, params, [x, x], precision="highest")
    assert error(H @ v, expected) < TOLERANCE


@pytest.mark.parametrize("name", quick_and_system(["log of softmax"], ["optax, integer labels"]))
def test_logits_in_bfloat16(name):
    params, x = confident()
    v = normal(2, flat(params).size)

    def loss(params, x):
        return SPELLINGS[name](network(params, x).astype(jnp.bfloat16)).astype(np.float32).mean()

    H = hvp.Hessian(loss, params, x, precision="highest")
    assert error(H @ v, exact_product(mean_of(losses_of(name)), params, v, x)) < TOLERANCE
    # In the model's own precision, the logits are rounded by 1/16 and so is every probability.
    assert error(hvp.hvp(loss, params, v, x, precision=None), H @ v) < 0.1


@pytest.mark.parametrize("kind", quick_and_system(["Explicit"], ["Auto"]))
def test_classes_spread_over_devices(kind):
    if len(jax.devices()) < 2:
        pytest.skip("needs two devices")
    z, v = np.asarray(network(*confident())), normal(2, EXAMPLES * CLASSES)

    def loss(z):
        hot = IS_LABEL.astype(z.dtype)
        first = logsumexp(z, 1, b=1 + hot) - (z * hot).sum(1)
        return jnp.sum(first - (log_softmax(z) * hot).sum(1) + jnp.sin((softmax(z) * hot).sum(1)))

    expected = exact_product(loss, z, v)
    mesh = jax.make_mesh((2,), ("classes",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    with jax.set_mesh(mesh):
        H = hvp.Hessian(loss, jax.device_put(z, jax.P(None, "classes")), precision="highest")
        assert_rewritten(H.plan)
        assert error(flat(H @ v.reshape(z.shape)), expected) < TOLERANCE


LOOKALIKES = {
    "ties": lambda z: softmax(jnp.round(z) - lax.stop_gradient(z) + z),
    "another axis": lambda z: jnp.exp(z) / jnp.exp(z).sum(1)[None],
    "transposed terms": lambda z: jnp.exp(z).T / row_sum(jnp.exp(z)),
    "logsumexp of another axis": lambda z: z - logsumexp(z, 1)[None],
    "shift of another axis": lambda z: (
        z - (jnp.log(jnp.exp(z - z.max(1)[:, None]).sum(1, keepdims=True)).T + z.max(1)[None]).T
    ),
    "other terms": lambda z: jnp.exp(2 * z) / row_sum(jnp.exp(z)),
    "a large extra term": lambda z: jnp.exp(z) / (row_sum(jnp.exp(z)) + 30 * z[:, :1] ** 2),
    "weights of both signs": lambda z: logsumexp(3 * z, 1, b=jnp.sin(z.T), return_sign=True)[0],
    "stop_gradient": lambda z: jnp.exp(z) / lax.stop_gradient(row_sum(jnp.exp(z))),
    "a row masked whole": lambda z: softmax(4 * z, where=np.tri(4, k=-1, dtype=bool)),
    "scaled and averaged": lambda z: (logsumexp(4 * z, 1) * 3).mean() - z[0] / 2,
    "softplus at zero": lambda z: jax.nn.softplus(z - lax.stop_gradient(z)) + jnp.tanh(z * 0 + z),
    "logaddexp2": lambda z: jnp.logaddexp2(z, z[:1]) - z.T,
}


@pytest.mark.parametrize("name", LOOKALIKES)
@pytest.mark.usefixtures("float64")
def test_similar_functions_keep_their_derivatives(name):
    def loss(z):
        y = LOOKALIKES[name](z).ravel()
        return jnp.sin(y + np.arange(len(y), dtype=float)).sum()

    z, v = normal(5, 4, 4).astype(float), normal(2, 16).astype(float)
    assert error(hvp.hvp(loss, z, v), exact_product(loss, z, v)) < 1e-12


@pytest.mark.system
def test_a_wide_flat_softmax_loses_nothing():
    z, v = 0.01 * normal(0, 2, 20_000), normal(1, 40_000)

    def loss(z):
        return jnp.sum(logsumexp(z, 1)) - log_softmax(z)[0, 0]

    assert error(hvp.hvp(loss, z, v), exact_product(loss, z, v)) < 2e-6


@pytest.mark.parametrize("function", [softmax, log_softmax, logsumexp, jax.nn.softplus])
def test_nan_is_passed_on(function):
    z = np.array([20, np.nan, 0], np.float32)
    H = hvp.Hessian(lambda z: jnp.sum(function(z) ** 2), z)
    assert np.isnan(H.value)
    assert np.isnan(H @ np.ones(3, np.float32)).any()


def test_a_product_keeps_no_more_than_without_the_rewrite(configure):
    def kept():
        hvp.clear_caches()
        return jax.eval_shape(lambda *a: hvp.Hessian(loss, *a), params, x).plan.residual_bytes

    def loss(w, x):
        scores = (x @ w) @ x.T
        return jnp.mean(logsumexp(softmax(scores) @ scores, 1) - scores[:, 0])

    params, x = normal(0, 4, 4), normal(1, 1024, 4)
    rewritten = kept()
    configure(off=frozenset({"softmax"}))
    assert rewritten < 1.02 * kept()


def as_bfloat16(x):
    """The float64 reference is not rounded."""
    return x.astype(jnp.bfloat16) if x.dtype == np.float32 else x


SIGNS = np.array([1, -1, 1, -1], np.float32)
QUICK_ACTIVATIONS = {
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "softplus": jax.nn.softplus,
    "binary cross-entropy": lambda x: jax.nn.softplus(x) - x * (SIGNS > 0).astype(x.dtype),
}
OTHER_ACTIVATIONS = {
    "log_sigmoid": jax.nn.log_sigmoid,
    "log of sigmoid": lambda x: jnp.log(jax.nn.sigmoid(x)),
    "log of its complement": lambda x: jnp.log(1 - jax.nn.sigmoid(x)),
    "softplus by hand": lambda x: jnp.log(1 + jnp.exp(x)),
    "logaddexp": lambda x: jnp.logaddexp(x / 2, -x / 2),
    "optax": lambda x: optax.sigmoid_binary_cross_entropy(x, (SIGNS > 0).astype(x.dtype)),
    "stable by hand": lambda x: (
        jnp.maximum(x, 0) - x * (SIGNS > 0).astype(x.dtype) + jnp.log1p(jnp.exp(-jnp.abs(x)))
    ),
    "tanh in a scan": lambda x: lax.map(lambda entry: jnp.tanh(entry / 2) ** 2, x),
    "softplus of bfloat16": lambda x: jax.nn.softplus(as_bfloat16(x)).astype(x.dtype),
    "sigmoid by hand": lambda x: jnp.exp(x) / (1 + jnp.exp(x)) + 1 / (1 + jnp.exp(-x)),
    "elu": jax.nn.elu,
    "gelu with erf": lambda x: x * (1 + lax.erf(x / 4)),
    "silu": jax.nn.silu,
    "gelu": lambda x: jax.nn.gelu(x / 3),
}
ACTIVATIONS = QUICK_ACTIVATIONS | OTHER_ACTIVATIONS


@pytest.mark.parametrize("name", quick_and_system(QUICK_ACTIVATIONS, OTHER_ACTIVATIONS))
def test_each_entry_of_a_saturated_activation(name):
    def loss(x):
        return ACTIVATIONS[name](x).sum()

    x = SIGNS * np.array([12, 12, 15, 15], np.float32) * np.float32(0.5 if name == "tanh" else 1)
    H = hvp.Hessian(loss, x)
    assert_rewritten(H.plan, "accurate when saturated")
    np.testing.assert_allclose(H.gradient, in_float64(jax.grad, loss, x), rtol=TOLERANCE)
    ones = np.ones(4, np.float32)
    np.testing.assert_allclose(H @ ones, exact_product(loss, x, ones), rtol=TOLERANCE)


def test_third_derivatives_pass_through_the_rewrites():
    def loss(z):
        return jnp.sum(jnp.tanh(z) * softmax(3 * z) + jax.nn.silu(z) * jax.nn.softplus(z))

    z, v = np.array([0, 2, -1], np.float32), normal(0, 3)

    def stock(f):
        return jax.grad(lambda z: v.astype(float) @ jax.hessian(f)(z) @ v.astype(float))

    found = jax.grad(lambda z: v @ hvp.hvp(loss, z, v, precision="highest"))(z)
    assert error(found, in_float64(stock, loss, z)) < 1e-5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_softmax_with_a_rule_of_its_own_does_not_differentiate_the_largest_logit(dtype):
    def loss(z, has_rule):
        with jax.softmax_custom_jvp(has_rule):
            return jnp.sum(jax.nn.softmax(z.astype(dtype)) ** 2)

    def count(has_rule):
        H = hvp.Hessian(loss, jnp.arange(5.0), has_rule)
        graph = H._source._linear_part.program.graph
        return sum(step.primitive.name == "reduce_sum" for step in graph.walk())

    assert count(True) == count(False)
