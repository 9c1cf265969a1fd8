"""The memory plan: every choice gives the same products, and what cannot fit is refused."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._compiler.config import configured
from hvp._compiler.plan.memory import read_bytes
from hvp._operators import interface
from models import bigconv
from tests.oracles import error, exact_product, normal, random_like, weights

PARAMS = weights(0, **{f"w{layer}": (8, 8) for layer in range(6)})
X = normal(1, 20_000, 8)


def loss(params, x):
    for w in params.values():
        x = jax.nn.gelu(x @ w + 1)
    return jnp.mean(x**2)


def descend(*problem, **options):
    """The operators for ever lower limits, and the error that ends them."""
    operators = [hvp.Hessian(*problem, **options)]
    while True:
        try:
            limit = operators[-1].plan.peak_bytes - 1
            operators.append(hvp.Hessian(*problem, memory_limit=limit, **options))
        except MemoryError as refusal:
            return operators, refusal


def test_each_plan_gives_the_same_product_within_its_limit():
    v, x = random_like(PARAMS), X[:3000]
    expected = exact_product(loss, PARAMS, v, x)
    operators, refusal = descend(loss, PARAMS, x, precision="highest")
    assert list(dict.fromkeys(H.plan.memory for H in operators)) == ["keep", "lean", "recompute"]
    for H in operators:
        assert error(H @ v, expected) < 1e-5
        assert H.plan.peak_bytes <= H.plan.memory_limit
        assert sum(leaf.nbytes for leaf in jax.tree.leaves(H)) >= H.plan.residual_bytes
    last = operators[-1].plan
    assert "'keep' would need" in repr(last)
    assert f"({last.peak_bytes:,} bytes)" in str(refusal)
    assert f"({last.peak_bytes - 1:,} bytes)" in str(refusal)
    assert "from_batches" in str(refusal)


@pytest.mark.system
@pytest.mark.parametrize("is_over_batches", [False, True])
def test_fast_in_each_plan(is_over_batches):
    v, x = random_like(PARAMS), X[:6000]
    expected = exact_product(loss, PARAMS, v, x)
    for memory in ("keep", "lean", "recompute"):
        with configured(memory=memory):
            if is_over_batches:
                H = hvp.Hessian.from_batches(
                    loss, PARAMS, [x[:2500], x[2500:5000], x[5000:]], precision="fast"
                )
            else:
                H = hvp.Hessian(loss, PARAMS, x, precision="fast")
        assert H.plan.memory == memory
        if is_over_batches and memory != "keep":
            assert any("float16 needs" in note for note in H.plan.notes)
            assert error(H @ v, expected) < max(H.eps, 1e-5)
            continue
        assert H.plan.arithmetic == "scaled float16"
        assert 1e-5 < error(H @ v, expected) < H.eps
        assert error(interface.exact(H) @ v, expected) < 1e-5


@pytest.mark.system
def test_a_memory_limit_that_leaves_only_recomputing_keeps_float16():
    def deep(params, x):
        def block(x, _):
            for w in params.values():
                x = x + jnp.tanh(x @ w) / 8
            return x, None

        return jnp.mean(jax.lax.scan(jax.checkpoint(block), x, length=12)[0] ** 2)

    v, x = random_like(PARAMS), X[:3000]
    H = hvp.Hessian(deep, PARAMS, x, precision="fast", memory_limit="10MB")
    assert (H.plan.memory, H.plan.arithmetic) == ("recompute", "scaled float16")
    assert 1e-5 < error(H @ v, exact_product(deep, PARAMS, v, x)) < H.eps


@pytest.mark.gpu
def test_the_estimate_covers_what_xla_allocates():
    x = normal(1, 2_000_000, 8)
    for H in descend(loss, PARAMS, x)[0]:
        used = jax.jit(lambda H, v: H @ v).lower(H, random_like(PARAMS)).compile().memory_analysis()
        assert used.argument_size_in_bytes + used.temp_size_in_bytes <= H.plan.peak_bytes


def test_a_gpu_needs_no_room_for_the_slope_of_a_sigmoid(gpu_rewrites):
    """Compiled for an H100, this takes 4.01 GiB. A buffer for the slope gets it refused."""
    loss, *arrays = bigconv.problem()
    H = jax.eval_shape(lambda *x: hvp.Hessian(loss, *x, memory_limit="4.5GiB"), *arrays)
    assert H.plan.peak_bytes > 4.01 * 2**30


def test_the_users_checkpoints_count_when_memory_is_short():
    def blocks(params, x, wrap):
        def block(h, ws):
            for w in ws:
                h = jnp.tanh(h @ w)
            return h

        ws = list(params.values())
        for start in range(4):
            x = wrap(block)(x, ws[start : start + 3])
        return jnp.mean(x**2)

    def least(wrap):
        with pytest.raises(MemoryError) as refusal:
            hvp.Hessian(blocks, PARAMS, X, wrap, memory_limit=1)
        return int(re.search(r"\(([\d,]+) bytes\)", str(refusal.value))[1].replace(",", ""))

    limit = least(jax.checkpoint)
    assert limit < 0.75 * least(lambda f: f)
    H = hvp.Hessian(blocks, PARAMS, X, jax.checkpoint, memory_limit=limit, precision="highest")
    v = random_like(PARAMS)
    assert error(H @ v, exact_product(lambda p, x: blocks(p, x, lambda f: f), PARAMS, v, X)) < 1e-5


def test_a_huge_problem_is_refused_before_anything_is_allocated(compilations):
    def huge(w):
        return jnp.sum(jnp.tanh(jnp.outer(jnp.arange(1e6), w) @ jnp.outer(w, jnp.arange(1e6))))

    with pytest.raises(MemoryError, match=r"TiB.*the device allows"):
        hvp.Hessian(huge, np.ones(4, np.float32))
    assert compilations == []


def test_blocks_are_cut_and_bases_are_counted():
    w = np.linspace(1, 2, 50_000, dtype=np.float32)

    def quartic(w):
        return jnp.sum(w**4) / 12

    roomy, tight = (hvp.Hessian(quartic, w, memory_limit=limit) for limit in ("1GB", "5MB"))
    assert (roomy.plan.block_size, tight.plan.block_size) == (64, 1)
    block = normal(0, len(w), 3)
    assert error(tight @ block, w[:, None] ** 2 * block) < 1e-6
    with pytest.raises(MemoryError, match=r"lanczos needs.*Raise memory_limit"):
        hvp.lanczos(tight, 100)


@pytest.mark.usefixtures("gpu_rewrites")
def test_kernels_overlap_only_in_small_programs_with_memory_to_spare():
    roomy, tight = (hvp.Hessian(loss, PARAMS, X, memory_limit=limit) for limit in ("8GB", "100MB"))
    assert (roomy.plan.memory, roomy.plan.overlaps_kernels) == ("keep", True)
    assert (tight.plan.memory, tight.plan.overlaps_kernels) == ("keep", False)
    assert not interface.may_overlap_kernels(roomy + tight)
    large = jax.eval_shape(lambda x: hvp.Hessian(loss, PARAMS, jnp.tile(x, (40, 1))), X).plan
    assert (large.memory, large.overlaps_kernels) == ("keep", False)


@pytest.mark.system
def test_small_residuals_are_packed_but_no_pack_outgrows_a_cache():
    def chain(w):
        for _ in range(60):
            w = w + jnp.sin(jnp.cumsum(w) / 1000) / 60
        return jnp.sum(w**2)

    w, v = normal(0, 1000), normal(1, 1000)
    H = hvp.Hessian(chain, w)
    sizes = [leaf.nbytes for leaf in jax.tree.leaves(H)]
    assert sum(sizes) > 60 * w.nbytes
    assert len(sizes) < 20
    assert max(sizes) <= 64 * 2**10
    assert error(H @ v, exact_product(chain, w, v)) < 1e-5


def test_equal_programs_give_equal_structures():
    first, second = (hvp.Hessian(lambda p, x: loss(p, x), PARAMS, X[:9] + i) for i in range(2))
    assert first.plan == second.plan
    assert jax.tree.structure(first) == jax.tree.structure(second)


def test_memory_grows_no_faster_than_the_batch():
    small, large = (hvp.Hessian(loss, PARAMS, X[:count]).plan for count in (2000, 20_000))
    assert 5 * small.residual_bytes < large.residual_bytes <= 10 * small.residual_bytes
    assert 5 * small.residual_bytes < large.peak_bytes - small.peak_bytes <= 9 * small.peak_bytes


@pytest.mark.parametrize(
    ("text", "count"),
    [("6GiB", 6 * 2**30), (" 4.5 gib", 9 * 2**29), ("500MB", 5 * 10**8), ("64", 64), (1e9, 10**9)],
)
def test_amounts_of_memory(text, count):
    assert read_bytes(text) == count
