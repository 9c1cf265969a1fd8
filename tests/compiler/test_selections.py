"""Values that are compared with their own maximum, median or kth largest entry."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

import hvp
from hvp._compiler.config import configured
from tests.compiler.cases import bound, quick_and_system
from tests.oracles import (
    error,
    float64_on_cpu,
    normal,
    random_like,
    standard_promotion,
    to_float64,
    weights,
)

PARAMS = weights(0, first=(8, 8), scale=(8,), shift=(8,), last=(8, 3))
X = normal(1, 4, 7, 8)
SEGMENTS = np.array([0, 1, 0, 2, 1, 2, 0])
KEPT = {"keepdims": True}


@pytest.fixture(autouse=True)
def _promotion():
    with standard_promotion():
        yield


def normalized(p, x, axes=(0, 1)):
    """Has several multiplications and additions, which XLA may round in more than one way."""
    h = x @ p["first"]
    centred = h - h.mean(axes, **KEPT)
    return centred * (lax.rsqrt(h.var(axes, **KEPT) + 1e-5) * p["scale"]) + p["shift"]


def third(h):
    return lax.top_k(h, 3)[0][..., -1:]


def peaks(h):
    return h * (h == lax.reduce_window(h, -np.inf, lax.max, (1, 3, 1), (1, 1, 1), "SAME"))


def placed(h):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    return lax.with_sharding_constraint(h, jax.NamedSharding(mesh, jax.P()))


def running_max(h):
    rows = h.swapaxes(0, 1)
    return lax.scan(lambda best, row: (jnp.maximum(best, row), None), rows[0], rows)[0][:, None]


@jax.custom_jvp
def own_max(h):
    return h.max(1, **KEPT)


own_max.defjvps(lambda dh, best, h: jnp.where(h == best, dh, 0).sum(1, **KEPT))

SELECTIONS = {
    "max": lambda h: h.max(1, **KEPT),
    "top k": lambda h: jnp.where(h >= third(h), h, 0),
    "min with a mask": lambda h: h.min(1, where=np.arange(7)[:, None] < 5, initial=np.inf),
    "largest magnitude": lambda h: h / jnp.abs(h).max(-1, **KEPT),
    "maximum": lambda h: jnp.maximum(h, 0),
    "clip": lambda h: jnp.clip(h, -0.3, 0.3),
    "cummax": lambda h: lax.cummax(h, 1),
    "segment_max": jax.vmap(lambda h: jax.ops.segment_max(h, SEGMENTS, 3)),
    "top magnitudes": lambda h: h * (jnp.abs(h) >= third(jnp.abs(h))),
    "top squares": lambda h: h * (h**2 >= third(h**2)),
    "bottom k": lambda h: h * (h <= -third(-h)),
    "a difference": lambda h: h * (h - third(h) >= 0),
    "median": lambda h: h * (h >= jnp.median(h, 1, **KEPT)),
    "by index": lambda h: h * (h == jnp.take_along_axis(h, h.argmax(1, **KEPT), 1)),
    "a frozen maximum": lambda h: h * (h == lax.stop_gradient(h).max(1, **KEPT)),
    "a softmax by hand": lambda h: (e := jnp.exp(h - h.max(1, **KEPT))) / e.sum(1, **KEPT),
    "ranks": lambda h: h * (h[..., None] >= h[..., None, :]).mean(-1, dtype=h.dtype),
    "a custom rule": own_max,
    "selected from a placed copy": lambda h: h * (h >= third(placed(h))),
    "a placed copy compared": lambda h: h * (placed(h) >= third(h)),
    "peaks": peaks,
    "unclipped": lambda h: h * (h == jnp.clip(h, -0.3, 0.3)),
    "selected in a loop": lambda h: h * (h == running_max(h)),
    "compared in a loop": lambda h: lax.map(lambda x: x[0] * (x[0] >= x[1]), (h, third(h))),
    "an inner gradient": lambda h: h * jax.grad(lambda h: h.max(1).sum())(h),
}


def plain(select):
    return lambda p, x: jnp.sin(select(normalized(p, x)) @ p["last"]).mean()


def in_a_scan(select):
    step = jax.checkpoint(lambda p, h: jnp.tanh(h + select(normalized(p, h)).mean(1, **KEPT)))
    return lambda p, x: (
        lax.scan(lambda h, _: (step(p, h), None), x, length=2)[0] @ p["last"]
    ).var()


def step_by_step(derive, function):
    """In float64. Compiled as a whole, JAX's own derivatives of these losses can be wrong too."""
    with float64_on_cpu(), jax.disable_jit():
        point, unravel = ravel_pytree(to_float64(PARAMS))
        return np.asarray(derive(lambda w: function(unravel(w), to_float64(X)), point))


def product_step_by_step(loss, v):
    return step_by_step(lambda f, w: jax.jvp(jax.grad(f), (w,), (to_float64(v),))[1], loss)


def check(loss, memory, precision="highest"):
    v = random_like(PARAMS)
    with configured(memory=memory):
        H = hvp.Hessian(loss, PARAMS, X, precision=precision)
    assert error(H @ v, product_step_by_step(loss, v)) < bound(precision, 2e-5)
    return H


def is_fixed(H):
    assert not any("left to JAX" in line for line in H.plan.rewrites)
    return any(line.startswith("value computed only once") for line in H.plan.rewrites)


@pytest.mark.parametrize("name", quick_and_system(list(SELECTIONS)[:2], list(SELECTIONS)[2:]))
def test_the_selected_entries_are_found_again(name):
    H = check(plain(SELECTIONS[name]), "keep")
    assert is_fixed(H) or name in ("maximum", "clip")  # whose newer derivatives need no such test


def test_one_product_alone():
    loss, v = plain(SELECTIONS["by index"]), random_like(PARAMS)
    found = hvp.hvp(loss, PARAMS, v, X, precision="highest")
    assert error(found, product_step_by_step(loss, v)) < 2e-5


def test_other_tests_and_a_softmax_cost_nothing():
    def harmless(h):
        others = jnp.where(h > X.max(), h, 0) + jax.nn.relu(lax.top_k(h, 1)[0])
        return jax.nn.softmax(h) + jax.nn.log_softmax(h) + others

    assert not is_fixed(hvp.Hessian(plain(harmless), PARAMS, X))


@pytest.mark.system
@pytest.mark.parametrize("name", ["max", "top k"])
@pytest.mark.parametrize(
    ("spell", "memory", "precision"),
    [
        (plain, "lean", "highest"),
        (plain, "recompute", "fast"),
        (in_a_scan, "keep", "highest"),
        (in_a_scan, "lean", "highest"),
    ],
)
def test_in_other_plans_and_in_loops(name, spell, memory, precision, gpu_rewrites):
    check(spell(SELECTIONS[name]), memory, precision)


def of_each_example(p, x):
    bounded = p | {"scale": jnp.clip(2 * p["scale"], -0.5, 0.5)}
    return jnp.sin(normalized(bounded, x, 1).max(1)).sum(-1)


def slopes():
    return step_by_step(lambda f, w: jax.jacrev(f)(w), of_each_example)


@pytest.mark.system
def test_influence():
    with jax.default_matmul_precision("highest"):
        identity = np.eye(slopes().shape[1], dtype=np.float32)
        found = hvp.influence(identity, of_each_example, PARAMS, X, X, damping=1.0)
    assert error(found.scores, -slopes() @ slopes().T / 2) < 2e-5


@pytest.mark.system
def test_kronecker_factors():
    K = hvp.KFAC(
        lambda p, x: of_each_example(p, x)[:, None],
        lambda outputs, x: jnp.mean(outputs**2) / 2,
        PARAMS,
        X,
        wrt="scale",
        precision="highest",
    )
    expected = (slopes() ** 2).mean(0)[-16:-8]
    assert error(K @ np.ones(8, np.float32), expected) < 2e-5


@pytest.mark.system
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_with_the_examples_on_several_devices(kind):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    axis = getattr(jax.sharding.AxisType, "Auto" if kind == "Manual" else kind)
    mesh, v = jax.make_mesh((2,), ("data",), (axis,)), random_like(PARAMS)
    losses, rows = of_each_example, jax.P("data")
    if kind == "Manual":
        losses = jax.shard_map(losses, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)
    x = jax.device_put(X, jax.NamedSharding(mesh, rows))
    with jax.set_mesh(mesh):
        H = hvp.Hessian(lambda p, x: losses(p, x).sum(), PARAMS, x, precision="highest")
        found = H @ v
    assert is_fixed(H)
    assert error(found, product_step_by_step(lambda p, x: of_each_example(p, x).sum(), v)) < 2e-5
