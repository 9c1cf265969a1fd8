"""`check` where JAX's own second derivative is wrong, and where the loss fails under its tests."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

import hvp
from tests.oracles import error, normal

ZERO = np.zeros(3, np.float32)


def faults(report):
    return [finding for finding in report.findings if finding.is_fault]


def line_of(function):
    return f"{__file__}:{function.__code__.co_firstlineno}"


def with_spectrum(values, seed):
    rotation = scipy.stats.ortho_group.rvs(len(values), random_state=seed)
    return (rotation * values @ rotation.T).astype(np.float32)


CUBES = {
    "eigh": lambda m: jnp.sum(jnp.linalg.eigvalsh(m) ** 3),
    "svd": lambda m: jnp.sum(jnp.linalg.svd(m, compute_uv=False) ** 3),
}


@pytest.mark.parametrize("name", CUBES)
def test_repeated_values_that_rounding_splits(name):
    loss, v, wrong = CUBES[name], with_spectrum([1, -2, 0.5, 3], 9), 0
    for seed in range(4):
        m = with_spectrum([1, 1, 1, 3], seed)
        exact = 3 * (m @ v + v @ m)  # of trace(m³)
        if not error(hvp.hvp(loss, m, v, precision="highest"), exact) < 1e-3:
            wrong += 1
            found = faults(hvp.check(loss, m))
            assert any(f"in {name} at {line_of(loss)}" in " ".join(f.sites) for f in found)
    assert wrong
    assert hvp.check(loss, with_spectrum([1, 1.5, 2, 3], 0)).findings == ()


def test_repeated_values_that_the_loss_does_not_depend_on():
    assert hvp.check(lambda m: jnp.linalg.eigvalsh(m)[-1], with_spectrum([1, 1.0002, 3], 0)).ok


@pytest.mark.parametrize("name", CUBES)
def test_an_exact_repeat_is_named(name):
    (finding, *_) = faults(hvp.check(CUBES[name], np.eye(3, dtype=np.float32)))
    assert f"values in {name}" in finding.problem
    assert "slogdet" in finding.remedy


def guarded_cosine(w):
    is_small = w @ w < 1e-12
    return jnp.where(is_small, 1, jnp.cos(jnp.sqrt(jnp.where(is_small, 1, w @ w))))


# Each is smooth, with the given multiple of the identity as its Hessian at zero.
SMOOTH = {
    "eq": (lambda w: jnp.where(w == 0, 1, jnp.sin(w) / jnp.where(w == 0, 1, w)).sum(), -1 / 3),
    "lt": (guarded_cosine, -1),
    "max": (lambda w: jnp.sum(jax.nn.relu(w) ** 2 + jax.nn.relu(-w) ** 2 + w**2), 4),
    "sign": (lambda w: jnp.sum((jnp.sign(w) * w) ** 2), 2),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_a_special_case_that_drops_the_curvature(name):
    loss, curvature = SMOOTH[name]
    assert error(jax.hessian(loss)(ZERO), curvature * np.eye(3)) > 0.4
    (finding,) = faults(hvp.check(loss, ZERO))
    assert "wrong at exactly this point" in finding.problem
    assert name in finding.sites[0]
    assert __file__ in finding.sites[0]
    assert hvp.check(loss, 1 + normal(0, 3) ** 2).ok


def test_the_modulus_of_a_complex_zero():
    def power(w):
        return jnp.sum(jnp.cosh(jnp.abs(jnp.fft.fft(w))))

    # Zero or NaN, depending on the version of JAX.
    assert not error(jax.hessian(power)(ZERO), 3 * np.eye(3)) < 0.4
    (finding,) = faults(hvp.check(power, ZERO))
    assert finding.sites[0].startswith("abs of")


@pytest.mark.parametrize(
    "loss",
    [
        lambda w: w**4 + abs(w) ** 3,
        lambda w: jax.nn.relu(w) ** 2,
        lambda w: (jax.nn.relu(w) + jax.nn.relu(-w) - 1) ** 2,
        lambda w: 100 * optax.huber_loss(w, delta=1e-5) + w**2,
    ],
    ids=["flat", "one-sided", "kink", "narrow peak"],
)
def test_true_features_at_zero_raise_no_alarm(loss):
    assert hvp.check(lambda w: loss(w).sum(), ZERO).ok


def test_a_loss_that_raises_nearby_gets_a_note():
    def require_ones(w):
        if (w != 1).any():
            raise ValueError("off the grid")
        return w

    def loss(w):
        scale = jax.lax.stop_gradient(w)
        return jnp.sum(jax.pure_callback(require_ones, scale, scale) * w**2)

    report = hvp.check(loss, ZERO + 1)
    assert "off the grid" in repr(report)
    assert (report.ok, report.skipped) == (True, ("finite differences",))
    (finding,) = faults(hvp.check(loss, ZERO))
    assert "off the grid" in finding.problem


def test_a_loss_that_can_be_called_only_once():
    batches = iter([normal(0, 3)])
    (finding,) = faults(hvp.check(lambda w: jnp.sum(next(batches) * w**2), ZERO))
    assert (finding.topic, "StopIteration" in finding.problem) == ("determinism", True)
