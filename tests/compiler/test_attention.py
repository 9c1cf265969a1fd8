"""Attention without its matrix of scores, against stock JAX in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import hvp
from hvp._compiler.config import configured
from models import trained_gpt
from tests.compiler.attentions import (
    LEFT_AS_WRITTEN,
    MASKS,
    SPELLINGS,
    causal,
    distance,
    problem,
    with_scores,
)
from tests.compiler.cases import in_blocks_of, quick_and_system
from tests.oracles import (
    error,
    exact_product,
    flat,
    in_float64,
    normal,
    random_like,
    standard_promotion,
    to_float64,
)

BLOCK = 1000  # bytes: one or two queries of all heads
EVERY = MASKS | SPELLINGS
QUICK = ("causal", "a row masked whole", "jax", "merged heads")


def said(operator, text):
    return any(text in line for line in operator.plan.rewrites)


def blockwise(loss, params, *args, size=BLOCK, kind=hvp.Hessian, **options):
    with in_blocks_of(size):
        operator = kind(loss, params, *args, **options)
    assert said(operator, "attention in blocks"), operator.plan.rewrites
    return operator


@pytest.mark.parametrize("name", quick_and_system(QUICK, [x for x in EVERY if x not in QUICK]))
def test_every_mask_and_spelling(name):
    loss, params = problem(EVERY[name])
    # Blocks of four queries, which leave one over.
    H, v = blockwise(loss, params, size=3400, precision="highest"), random_like(params)
    assert error(H @ v, exact_product(loss, params, v)) < 2e-6
    assert error(flat(H.gradient), in_float64(jax.grad, loss, params)) < 2e-6


@pytest.mark.parametrize("name", quick_and_system(["causal"], [x for x in MASKS if x != "causal"]))
def test_long_rows_are_cut_into_tiles(name):
    loss, params = problem(MASKS[name], queries=23, keys=29)
    H, v = blockwise(loss, params, precision="highest"), random_like(params)
    assert said(H, "blocks of 5 × 5 scores")
    assert error(H @ v, exact_product(loss, params, v)) < 2e-6


def test_a_tile_is_skipped_only_if_no_score_can_outweigh_its_mask():
    def loss(params, last):
        """The last key's scores are about 300, and only the last query is meant to see it."""
        q, k, v = params
        q, k = q.at[:, 0].set(1.0), k.at[-1, 0].set(last)
        scores = q @ k.T
        lowered = jnp.where(distance(scores) < 0, -300.0, 0.0)
        return jnp.sum(jnp.sin(jax.nn.softmax(scores + lowered) @ v))

    params = normal(0, 3, 40, 2)
    H, v = blockwise(loss, params, 300.0, size=200, precision="highest"), random_like(params)
    assert said(H, "blocks of 5 × 8 scores")
    assert error(H @ v, exact_product(loss, params, v, 300.0)) < 1e-4


@pytest.mark.parametrize("reason", quick_and_system(["as by dropout"], list(LEFT_AS_WRITTEN)[1:]))
def test_what_stays_as_written_is_right_and_the_plan_says_why(reason):
    loss, params = problem(LEFT_AS_WRITTEN[reason])
    with in_blocks_of(BLOCK):
        H, v = hvp.Hessian(loss, params, precision="highest"), random_like(params)
    assert any("attention left as written" in x and reason in x for x in H.plan.rewrites)
    assert said(H, "computed in blocks")
    assert error(H @ v, exact_product(loss, params, v)) < 2e-6


def test_short_sequences_keep_their_scores():
    assert said(hvp.Hessian(*problem(causal)), "attention with its scores held whole")


@pytest.mark.parametrize("margin", [8, 20, 30])
def test_saturated_scores_keep_their_small_curvature(margin):
    """Every row saturates, and the values are fixed, so no large term hides an error."""
    values, noise = normal(0, 12, 3), 0.1 * normal(1, 2, 12, 12)
    params = (np.sqrt(margin) * np.eye(12) + noise / np.sqrt(margin)).astype(np.float32)

    def loss(p):
        return jnp.sum(jnp.sin(jax.nn.softmax(p[0] @ p[1].T) @ values.astype(p.dtype)))

    def accurate(p):
        """The same function, in a form that float64 can differentiate."""
        scores = p[0] @ p[1].T
        rest = jnp.exp(scores - jnp.diag(scores)[:, None]) * (1 - np.eye(12))
        own = values.astype(p.dtype)
        return jnp.sum(jnp.sin((own + rest @ own) / (1 + rest.sum(1, keepdims=True))))

    H, v = blockwise(loss, params, size=200, precision="highest"), random_like(params)
    assert error(H @ v, exact_product(accurate, params, v)) < 1e-5


def test_a_row_of_minus_infinity_is_not_a_number_as_in_the_loss_itself():
    loss, params = problem(with_scores(lambda s: jnp.where(np.tri(21, 26, -1), s, -np.inf)))
    assert np.isnan(loss(params))
    assert np.isnan(blockwise(loss, params).value)


@pytest.mark.system
@pytest.mark.parametrize("memory", ["keep", "lean", "recompute"])
@pytest.mark.parametrize(("precision", "most"), [("mixed", 1.5e-3), ("fast", 1.5e-3)])
def test_blocks_of_vectors_under_every_plan(memory, precision, most):
    attend, params = problem(SPELLINGS["scan and checkpoint"])
    params["w"] = normal(0, 5, 5) / 3

    def loss(p):
        return attend(p | {"q": p["q"] @ p["w"]})

    with configured(memory=memory):
        H = blockwise(loss, params, precision=precision)
    block = normal(1, H.shape[0], 9)
    assert error((H @ block)[:, 4], exact_product(loss, params, block[:, 4])) < most


def test_one_product_and_its_own_gradient():
    loss, params = problem(MASKS["a row masked whole"], queries=6, keys=7)
    v = jax.tree.map(np.cos, params)

    def curvature(product):
        return lambda p: sum(map(jnp.vdot, jax.tree.leaves(product(p)), jax.tree.leaves(v)))

    with in_blocks_of(500), jax.default_matmul_precision("highest"):
        ours = curvature(lambda p: hvp.hvp(loss, p, v))
        assert "hvp_attention" in str(jax.make_jaxpr(ours)(params))
        found = jax.jit(jax.value_and_grad(ours))(params)
        stock = curvature(lambda p: jax.jvp(jax.grad(loss), (p,), (v,))[1])
        assert error(flat(found), flat(jax.jit(jax.value_and_grad(stock))(params))) < 1e-5


@jax.custom_vjp
def reverse_only(x):
    return x


reverse_only.defvjp(lambda x: (reverse_only(x), None), lambda _, g: (g,))


@pytest.mark.parametrize("end", quick_and_system([jnp.tanh], [reverse_only]))
@pytest.mark.parametrize(
    "kind", quick_and_system([hvp.GaussNewton], [hvp.EmpiricalFisher, hvp.Hessian])
)
def test_every_curvature_in_both_modes(kind, end):
    _, params = problem(causal)

    def losses(p):
        with jax.numpy_rank_promotion("allow"):
            return jnp.sin(end(causal(p["q"], p["k"], p["v"]))).sum((1, 2, 3))

    functions = {
        hvp.Hessian: [lambda p: losses(p).sum()],
        hvp.GaussNewton: [losses, lambda x: jnp.sum(x**2)],
        hvp.EmpiricalFisher: [losses],
    }[kind]
    v, expected = random_like(params), kind(*functions, params, precision="highest")
    found = blockwise(*functions, params, kind=kind, precision="highest")
    assert error(found @ v, expected @ v) < 1e-5


@pytest.mark.system
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_batch_and_heads_may_be_sharded(axis_type):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    types = (AxisType.Explicit if axis_type is AxisType.Explicit else AxisType.Auto,) * 2
    mesh, spec = (
        jax.make_mesh((2, 2), ("data", "model"), types),
        PartitionSpec("data", None, "model"),
    )
    plain, params = problem(causal)
    loss, v = plain, jax.tree.map(np.cos, params)
    if axis_type is AxisType.Manual:
        loss, _ = problem(jax.shard_map(causal, mesh=mesh, in_specs=spec, out_specs=spec))
    with jax.set_mesh(mesh):
        placed = jax.device_put((params, v), NamedSharding(mesh, spec))
        found = blockwise(loss, placed[0], precision="highest") @ placed[1]
    assert error(flat(found), exact_product(plain, params, flat(v))) < 2e-6


def test_frozen_layers_lose_their_scores_too():
    _, params = problem(causal)

    def loss(gain, p):
        with jax.numpy_rank_promotion("allow"):
            return jnp.sum(jnp.sin(gain * causal(p["q"], p["k"], p["v"])))

    gain, v = normal(0, 5), normal(1, 5)
    assert error(blockwise(loss, gain, params) @ v, exact_product(loss, gain, v, params)) < 2e-6


@pytest.mark.system
def test_a_trained_transformer_in_blocks():
    loss, params, *args = trained_gpt.problem(
        batch=2, length=24, width=16, layers=2, heads=2, steps=150
    )
    H, v = blockwise(loss, params, *args, size=2000, precision="highest"), random_like(params)
    assert said(H, "computed in blocks")
    with standard_promotion():
        expected = exact_product(loss, params, v, *args)
    assert error(H @ v, expected) < 1e-5


@pytest.mark.system
def test_float64_keeps_its_digits(float64):
    loss, params = problem(MASKS["window"])
    params = to_float64(params)
    v = random_like(params).astype(float)
    assert error(blockwise(loss, params) @ v, exact_product(loss, params, v)) < 1e-13
