"""EKFAC keeps each block's trace, wherever a network puts its examples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hvp
from tests.kronecker.networks import cross_entropy, dense_gauss_newton, squared, traces
from tests.oracles import normal, standard_promotion, weights

pytestmark = pytest.mark.usefixtures("_standard_promotion")


@pytest.fixture
def _standard_promotion():
    with standard_promotion():
        yield


def layer(p, x):
    return jnp.tanh(x @ p["w"] + p["b"]) * p["gain"]


def layer_weights(seed, width):
    return weights(seed, w=(width, width), b=(width,), gain=(width,))


def alike_tokens(seed, examples, tokens, width):
    """An example's tokens are alike, so that the terms between them are large."""
    return normal(seed, examples, 1, width) + normal(seed + 1, examples, tokens, width) / 3


def with_exact_traces(forward, criterion, params, x, **options):
    K = hvp.KFAC(forward, criterion, params, x, precision="highest", **options)
    expected = traces(dense_gauss_newton(forward, criterion, params, x), params)
    found = traces(K.to_dense(), params)
    np.testing.assert_allclose(found, expected, rtol=2e-4, atol=1e-9 * expected.max())
    assert "taken exactly" in K.plan.summary
    return K


def _reordered(f, h, order):
    return f(h.reshape(len(order), -1)[order])[jnp.argsort(order)].reshape(h.shape)


def _merged(f, h):
    return f(h.reshape(-1, h.shape[-1])).reshape(h.shape)


# Each applies f to all rows of an array of shape (examples, tokens, width).
LAYOUTS = [
    lambda f, h: f(h),
    _merged,
    lambda f, h: f(h.swapaxes(0, 1)).swapaxes(0, 1),
    lambda f, h: _merged(f, h.swapaxes(0, 1)).swapaxes(0, 1),
    lambda f, h: jnp.stack(jnp.split(f(jnp.concatenate(jnp.unstack(h, axis=1))), h.shape[1]), 1),
    lambda f, h: lax.map(f, h),
    lambda f, h: lax.map(f, h.swapaxes(0, 1)).swapaxes(0, 1),
    lambda f, h: jax.vmap(f, 1, 1)(h),
    lambda f, h: f(h[::-1])[::-1],
    lambda f, h: jnp.concatenate([f(h[:1]), f(h[1:])]),
    lambda f, h: _reordered(f, h, np.random.default_rng(0).permutation(h[..., 0].size)),
    lambda f, h: _reordered(f, h, jnp.argsort(h[..., 0].ravel())),
]
OUTPUTS = [
    lambda h: h.mean(1),
    lambda h: h.reshape(-1, h.shape[-1]),
    lambda h: h.swapaxes(0, 1).reshape(-1, h.shape[-1]),
    lambda h: h.swapaxes(0, 1),
]
LONG = [pytest.mark.system, pytest.mark.slow]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(x, marks=LONG) for x in range(4, 40))])
def test_random_layouts_with_coinciding_sizes(seed):
    """Four seeds in a row have all layouts and all outputs between them."""
    rng = np.random.default_rng(seed)
    examples = int(rng.integers(2, 5))
    tokens, width = (examples * int(rng.choice([1, 1, 2])) for _ in range(2))
    chosen = np.random.default_rng(seed // 4).permutation(len(LAYOUTS))[seed % 4 :: 4]

    def forward(p, x):
        h = x + p["places"]
        for own, layout in zip(p["layers"], chosen, strict=True):
            h = jnp.cumsum(LAYOUTS[layout](lambda rows, own=own: layer(own, rows), h), 1)
        return OUTPUTS[seed % 4](h)

    params = weights(seed, places=(tokens, width))
    params["layers"] = [layer_weights(seed + i, width) for i in range(len(chosen))]
    x, criterion = alike_tokens(seed, examples, tokens, width), rng.choice([squared, cross_entropy])
    K = with_exact_traces(forward, criterion, params, x)
    assert "mix" not in str(K.plan.leaves[:-1])


def test_more_examples_than_one_pass_tells_apart():
    def forward(p, x):
        return jax.ops.segment_sum(layer(p, x), owners, 70)

    owners = np.random.default_rng(0).integers(0, 70, 200)
    K = with_exact_traces(forward, squared, layer_weights(0, 2), normal(0, 200, 2))
    assert "mix" not in str(K.plan)


@pytest.mark.system
def test_a_criterion_that_pairs_two_views():
    def forward(p, x):
        return layer(p, jnp.concatenate([x[:, 0], x[:, 1]]))

    def criterion(out, x):
        return squared(out[:4] - out[4:])

    K = with_exact_traces(forward, criterion, layer_weights(0, 2), alike_tokens(0, 4, 2, 2))
    assert "couples" not in K.plan.summary


def test_a_criterion_that_couples_many_examples_has_no_bias():
    def criterion(out, x):
        return squared(out - 0.9 * out.mean(0))

    # The columns of the outputs are not coupled, but they are no examples either.
    x, b = normal(0, 2000, 4), np.zeros(4, np.float32)
    K = hvp.KFAC(lambda b, x: x + b, criterion, b, x)
    assert "couples the examples" in K.plan.summary
    assert np.trace(K.to_dense()) == pytest.approx(2 * 0.1**2, rel=0.1)


def normalized(p, x):
    h = layer(p["before"], x)
    return layer(p["after"], (h - h.mean(0)) / h.std(0))


def over_a_graph(p, x):
    return layer(p["after"], (jnp.roll(h := layer(p["before"], x), 1, 0) + h))


def with_shared_rows(p, x):
    queries = layer(p["before"], jnp.cos(jnp.arange(x.size, dtype=x.dtype)).reshape(x.shape))
    return layer(p["after"], jax.nn.softmax(x @ queries.T) @ queries)


TWO_LAYERS = {"before": layer_weights(0, 3), "after": layer_weights(1, 3)}


@pytest.mark.parametrize(
    "forward",
    [with_shared_rows, *(pytest.param(x, marks=LONG) for x in (normalized, over_a_graph))],
)
def test_few_examples_that_mix_each_take_a_pass(forward):
    K = with_exact_traces(forward, cross_entropy, TWO_LAYERS, normal(2, 20, 3))
    treatments = dict(K.plan.leaves)
    assert "groups of one example" in treatments["before/w"]
    assert treatments["after/w"] == "dense 3 ⊗ 3"


def test_many_examples_that_mix_have_no_bias_and_the_plan_says_what_is_approximated():
    def matrix(seed):
        K = hvp.KFAC(normalized, squared, TWO_LAYERS, x, key=jax.random.key(seed))
        assert "exactly" not in str(K.plan)
        assert "approximated from" in dict(K.plan.leaves)["before/w"]
        assert "examples mix" in dict(K.plan.leaves)["before/gain"]
        return K.to_dense()

    x = normal(2, 2000, 3)
    found = np.mean([traces(matrix(seed), TWO_LAYERS) for seed in range(16)], 0)
    slopes = jax.jit(jax.jacfwd(normalized))(TWO_LAYERS, x)
    expected = [2 * np.sum(np.square(leaf)) / x.size for leaf in jax.tree.leaves(slopes)]
    # The normalization undoes the gain, whose trace is therefore zero.
    np.testing.assert_allclose(found, expected, rtol=0.06, atol=1e-8)


def test_a_batch_whose_zeros_hide_the_layout_does_not_settle_it():
    def forward(p, batch):
        x, mask, share = batch
        h = (layer(p, x.swapaxes(0, 1)) * mask.T[..., None]).sum(0)
        return h + share[:, None] * jnp.roll(h, 1, 0)

    x, params = alike_tokens(0, 3, 3, 2), layer_weights(0, 2)
    eye, ones = np.eye(3, dtype=np.float32), np.ones((3, 3), np.float32)
    batches = [(x, eye, 0 * ones[0]), (x, ones, 0 * ones[0]), (x, ones, ones[0])]
    K = hvp.KFAC.from_batches(forward, squared, params, batches, precision="highest")
    G = np.mean([dense_gauss_newton(forward, squared, params, x) for x in batches], 0)
    np.testing.assert_allclose(traces(K.to_dense(), params), traces(G, params), rtol=2e-4)


def test_sizes_that_coincide_only_in_the_first_batch():
    def forward(p, x):
        return jnp.tanh(x + p["places"][positions]).mean(1)

    positions, params = jnp.array([2, 0, 1]), weights(0, places=(4, 2))
    x = alike_tokens(0, 5, 3, 2)
    K = hvp.KFAC.from_batches(forward, squared, params, [x[:3], x[3:]], precision="highest")
    G = dense_gauss_newton(forward, squared, params, x)
    assert np.trace(K.to_dense()) == pytest.approx(np.trace(G), rel=2e-4)


def test_a_rough_diagonal_of_few_rows_is_exact():
    def forward(w, x):
        return jnp.tanh(x @ (w / jnp.linalg.norm(w, axis=0)))

    w, x = normal(0, 3, 2), normal(1, 100, 3)
    K = hvp.KFAC(forward, squared, w, x, precision="highest")
    G = dense_gauss_newton(forward, squared, w, x)
    np.testing.assert_allclose(np.diag(K.to_dense()), np.diag(G), rtol=1e-4)
