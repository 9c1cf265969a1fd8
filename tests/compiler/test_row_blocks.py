"""Cross-entropy over a large vocabulary without its logits, and the memory that this saves."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import hvp
from models import llama
from tests.compiler.cases import in_blocks_of, quick_and_system
from tests.oracles import (
    error,
    exact_product,
    flat,
    in_float64,
    normal,
    random_like,
    standard_promotion,
    weights,
)

BATCH, LENGTH, WIDTH, VOCABULARY = 2, 11, 4, 37
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(BATCH, LENGTH), dtype=np.int32)
LABELS = np.roll(TOKENS, -1, 1)
by_label = optax.softmax_cross_entropy_with_integer_labels


def one_hot(z):
    return jax.nn.one_hot(LABELS, VOCABULARY, dtype=z.dtype)


def gathered(z):
    return -jnp.take_along_axis(jax.nn.log_softmax(z), LABELS[..., None], -1).mean()


def indexed(z):
    z = jax.nn.log_softmax(z.reshape(-1, VOCABULARY))
    return -z[jnp.arange(len(z)), LABELS.ravel()].mean()


CRITERIA = {
    "integer labels": lambda z: by_label(z, LABELS).mean(),
    "shifted and flattened": lambda z: by_label(
        z[:, :-1].reshape(-1, VOCABULARY), TOKENS[:, 1:].ravel()
    ).sum(),
    "from the second token": lambda z: by_label(z[:, 1:], LABELS[:, 1:]).mean(),
    "smoothed": lambda z: optax.softmax_cross_entropy(
        z, optax.smooth_labels(one_hot(z), 0.1)
    ).mean(),
    "one sum": lambda z: -jnp.sum(one_hot(z) * jax.nn.log_softmax(z)),
    "gathered": gathered,
    "indexed": indexed,
    "masked": lambda z: jnp.sum(by_label(z, LABELS) * (LABELS > 9)) / np.sum(LABELS > 9),
    "capped, with z-loss": lambda z: (
        gathered(5 * jnp.tanh(z / 5)) + jnp.mean(jax.nn.logsumexp(z, -1) ** 2)
    ),
}


def language_model(criterion):
    def loss(p):
        with standard_promotion():
            hidden = jnp.tanh(p["embedding"][TOKENS] @ p["mixer"])
            return criterion(hidden @ p["embedding"].T + p["bias"])

    params = weights(0, mixer=(WIDTH, WIDTH), bias=(VOCABULARY,))
    return loss, params | {"embedding": normal(1, VOCABULARY, WIDTH)}


@pytest.mark.parametrize("name", quick_and_system(list(CRITERIA)[:2], list(CRITERIA)[2:]))
def test_every_spelling_with_a_tied_output_matrix(name):
    loss, params = language_model(CRITERIA[name])
    with in_blocks_of(3 * BATCH * VOCABULARY * 4):
        H, v = hvp.Hessian(loss, params, precision="highest"), random_like(params)
        once = hvp.hvp(loss, params, v, precision="highest")
    assert any("computed in blocks" in text for text in H.plan.rewrites), H.plan.rewrites
    expected = exact_product(loss, params, v)
    assert max(error(H @ v, expected), error(once, expected)) < 2e-6


ROWS = np.array([0, 5, 21, 22, 100, -1, -23, -100, 7, 9, 21], np.int32)
COLUMNS = np.array([1, 37, 3, 4, 5, 6, 7, 99, -38, -1, 36], np.int32)


def by_index(mode, **options):
    return lambda z: z.reshape(-1, VOCABULARY).at[ROWS, COLUMNS].get(mode=mode, **options)


def by_primitive(mode, dtype):
    """`lax.gather` takes any integer type, and does not count negative indices from the end."""
    numbers = lax.GatherDimensionNumbers((), (0, 1, 2), (0, 1, 2))
    indices = np.stack([COLUMNS % 4 - 1, ROWS % 14 - 1, COLUMNS], 1).astype(dtype)
    return lambda z: lax.gather(z, indices, numbers, (1, 1, 1), mode=mode, fill_value=0.5)


OUT_OF_BOUNDS = {
    "indexed": by_index(None),
    "filled": by_index("fill", fill_value=0.5),
    "clipped": by_index("clip"),
    "parts of rows": lambda z: z.reshape(-1, VOCABULARY)[ROWS, 2:5],
    "along an axis": lambda z: jnp.take_along_axis(z, 2 * LABELS[..., None] - 9, -1, mode="clip"),
    "int8": by_primitive("promise_in_bounds", np.int8),
    "uint8": by_primitive("clip", np.uint8),
    "uint32": by_primitive("fill", np.uint32),
}


@pytest.mark.parametrize("name", quick_and_system(list(OUT_OF_BOUNDS)[:2], list(OUT_OF_BOUNDS)[2:]))
def test_indices_out_of_bounds_do_what_they_do_in_jax(name):
    loss, params = language_model(
        lambda z: jnp.sin(OUT_OF_BOUNDS[name](jax.nn.log_softmax(z))).sum()
    )
    with in_blocks_of(3 * BATCH * VOCABULARY * 4):
        H, v = hvp.Hessian(loss, params, precision="highest"), random_like(params)
    assert any("computed in blocks" in text for text in H.plan.rewrites), H.plan.rewrites
    assert H.value == pytest.approx(in_float64(lambda f: f, loss, params), abs=1e-5)
    assert error(flat(H.gradient), in_float64(jax.grad, loss, params)) < 2e-6
    assert error(H @ v, exact_product(loss, params, v)) < 2e-6


def test_saturated_logits_stay_accurate_in_blocks():
    inputs, labels = np.eye(12, dtype=np.float32), np.arange(12, dtype=np.int32)
    params = 20 * inputs + normal(0, 12, 12)

    def loss(w):
        return by_label(inputs.astype(w.dtype) @ w, labels).mean()

    with in_blocks_of(150):
        H, v = hvp.Hessian(loss, params, precision="highest"), random_like(params)
    assert any("computed in blocks" in text for text in H.plan.rewrites)
    assert error(H @ v, exact_product(loss, params, v)) < 1e-5


def test_each_of_two_heads_gets_its_own_blocks():
    def loss(p):
        first, second = (by_label(p["hidden"] @ p[name], LABELS).mean() for name in "ab")
        return first * second

    params = weights(0, hidden=(BATCH, LENGTH, WIDTH), a=(WIDTH, VOCABULARY), b=(WIDTH, VOCABULARY))
    with in_blocks_of(900):
        H, v = hvp.Hessian(loss, params, precision="highest"), random_like(params)
    assert any("computed in blocks" in text and "×2" in text for text in H.plan.rewrites)
    assert error(H @ v, exact_product(loss, params, v)) < 2e-6


def test_rows_that_are_mixed_stay_whole():
    loss, params = language_model(lambda z: jnp.sum(jax.nn.softmax(z - z.mean((0, 1))) ** 2))
    with in_blocks_of(300):
        H, v = hvp.Hessian(loss, params, precision="highest"), random_like(params)
    assert not any("blocks" in text for text in H.plan.rewrites)
    assert error(H @ v, exact_product(loss, params, v)) < 2e-6


@pytest.mark.system
def test_the_estimate_grows_linearly_with_the_length():
    loss, params, _ = llama.problem(width=64, heads=4, hidden=64, layers=2, length=2)

    def plan(length):
        tokens = jax.ShapeDtypeStruct((1, length + 1), np.int32)
        return jax.eval_shape(
            lambda *x: hvp.Hessian(loss, *x, memory_limit="2GB"), params, tokens
        ).plan

    short, long = plan(4096), plan(40_960)
    assert short.memory == long.memory == "keep"
    assert long.peak_bytes < 10 * short.peak_bytes


MEASURED = """
import pathlib, jax, numpy as np, hvp
from models import llama

def product(length):
    loss, params, tokens = llama.problem(
        batch=1, length=length, vocabulary=30_000, width=32, layers=1, heads=4, groups=2, hidden=8
    )
    H = hvp.Hessian(loss, params, tokens, memory_limit="400MB")
    assert np.isfinite(H @ np.ones(H.shape[0], np.float32)).all()
    # getrusage would count the peak of the process that started this one, too.
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024

print(product(10_000))
"""


@pytest.mark.system
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of memory")
@pytest.mark.slow
def test_the_whole_process_needs_less_than_one_matrix_of_scores(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    run = subprocess.run(
        [sys.executable, "-c", MEASURED], capture_output=True, text=True, check=True
    )
    assert int(run.stdout) < 4 * 10_000**2 * 4
