"""The fused kernels. Without a GPU they are lowered, and their arithmetic is emulated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import hvp
from hvp._compiler.kernels import check, sweep
from hvp._compiler.kernels.attention import on_each_device
from hvp._compiler.kernels.halves import UNIT, to_halves
from hvp._compiler.kernels.operands import HIDDEN, ZERO, Form, Mask
from hvp._compiler.kernels.spans import GRAIN, STRIP, survey_mask
from hvp._runtime.devices import compute_capability
from models import llama
from tests.compiler.attentions import MASKS, SPELLINGS, causal, problem
from tests.compiler.cases import quick_and_system
from tests.compiler.emulation import emulate_kernels
from tests.oracles import error, exact_product, flat, normal, random_like, standard_promotion

EVERY = MASKS | {name: SPELLINGS[name] for name in ("jax", "linen", "scan and checkpoint")}
SPEC = PartitionSpec("data", None, "model")


@pytest.fixture
def at_any_size(configure):
    configure(shortest_fused=2, fewest_fused_scores=0)
    # The kernels' check is remembered, and some tests change its outcome.
    hvp.clear_caches()
    yield
    hvp.clear_caches()


@pytest.fixture
def as_on_hopper(at_any_size, configure):
    configure(capability=(9, 0))


@pytest.fixture
def emulated(as_on_hopper, monkeypatch, configure):
    if jax.default_backend() != "gpu":
        emulate_kernels(monkeypatch)
        configure(checks_kernels=False)
    elif compute_capability(jax.devices()[0])[0] != 9:
        pytest.skip("needs a Hopper GPU, or none")


@pytest.fixture
def mesh_of():
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    return lambda kind: jax.make_mesh((2, 2), ("data", "model"), (kind, kind))


CASES = [("causal", 32, 30), ("causal", 128, 1), ("window", 80, 1), *((x, 64, 1) for x in EVERY)]


@pytest.mark.parametrize("case", quick_and_system(CASES[:1], CASES[1:]), ids=str)
def test_kernels_against_float64(case, emulated):
    name, size, gain = case
    loss, params = problem(EVERY[name], queries=330, keys=400, size=size, gain=gain)
    H, v = hvp.Hessian(loss, params), random_like(params)
    assert any("attention in fused kernels" in x for x in H.plan.rewrites), H.plan.rewrites
    assert error(H @ v, exact_product(loss, params, v)) < 1.5e-3


def layers_with_their_own_masks_and_scales(weights, x):
    gaps = jnp.arange(len(x))[:, None] - jnp.arange(len(x))[None]
    masks = [(gaps >= 0) & (gaps < window) for window in (9, 200)]
    x = x @ weights[0][0]
    for i, (q, k, v) in enumerate(weights):
        scores = (x @ q) @ (x @ k).T * (0.02 / (1 + i))
        x = x + jax.nn.softmax(jnp.where(masks[i % 2], scores, -1e9)) @ (x @ v) / 4
    return jnp.mean(x**2)


@pytest.mark.system
@pytest.mark.parametrize("precision", ["mixed", "fast"])
def test_kernels_in_equal_blocks_take_each_ones_mask_and_scale(precision, emulated, configure):
    configure(platform="gpu", fewest_rolled_equations=0, least_queued_work=0)
    weights = [tuple(normal(i, 3, 64, 64) / 8) for i in range(9)]
    loss, x, v = layers_with_their_own_masks_and_scales, normal(9, 200, 64), random_like(weights)
    H = hvp.Hessian(loss, weights, x, precision=precision)
    assert {"9 equal blocks handled as one", "attention in fused kernels"} <= set(H.plan.rewrites)
    assert error(H @ v, exact_product(loss, weights, v, x)) < 1.5e-3


@pytest.mark.system
def test_kernels_in_equal_blocks_lower_for_cuda(as_on_hopper, configure):
    configure(checks_kernels=False, fewest_rolled_equations=0)
    weights, x = [tuple(normal(i, 3, 64, 64)) for i in range(9)], normal(9, 200, 64)
    loss = layers_with_their_own_masks_and_scales
    traced = jax.jit(lambda w: hvp.Hessian(loss, w, x) @ w).trace(weights)
    assert 0 < traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") < 9


@pytest.mark.system
def test_kernels_serve_single_products_blocks_and_any_magnitude(emulated):
    loss, params = problem(causal, queries=256, keys=256, size=64)
    v = random_like(params)
    assert error(hvp.hvp(loss, params, v), exact_product(loss, params, v)) < 3e-3  # all in TF32
    for zeroed in "qv":
        point = params | {zeroed: 0 * params[zeroed]}
        expected = exact_product(loss, point, v)
        sizes = np.float32([1e-12, 1, 1e12])
        found = np.asarray(hvp.Hessian(loss, point) @ (v[:, None] * sizes[None])) / sizes[None]
        assert max(error(column, expected) for column in found.T) < 1.5e-3


@pytest.mark.system
@pytest.mark.parametrize("name", ["documents", "alibi", "padding on the left", *AxisType])
def test_kernels_lower_for_cuda(name, as_on_hopper, configure, mesh_of):
    configure(checks_kernels=False)
    attend = MASKS.get(name, causal)
    mesh = mesh_of(AxisType.Explicit if name is AxisType.Explicit else AxisType.Auto)
    if name is AxisType.Manual:
        attend = jax.shard_map(attend, mesh=mesh, in_specs=SPEC, out_specs=SPEC)
    loss, params = problem(attend, size=128 if name == "alibi" else 64)
    with jax.set_mesh(None if name in MASKS else mesh):
        params = jax.device_put(params, None if name in MASKS else NamedSharding(mesh, SPEC))
        traced = jax.jit(lambda p: hvp.hvp(loss, p, p)).trace(params)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text


@pytest.mark.parametrize(
    ("outcome", "note"),
    [
        (lambda *_: 0.2, "off by 2.0e-01"),
        (lambda *_: np.nan, "off by nan"),
        (lambda *_: 1 / 0, "raised"),
    ],
)
def test_a_failed_check_falls_back_with_a_note(outcome, note, as_on_hopper, monkeypatch, configure):
    configure(is_strict=False)
    monkeypatch.setattr(check, "largest_error", outcome)
    loss, params = problem(causal)
    H, v = hvp.Hessian(loss, params), random_like(params)
    assert any("no fused kernel" in text and note in text for text in H.plan.rewrites)
    assert error(H @ v, exact_product(loss, params, v)) < 1.5e-3


@pytest.fixture(params=["sound", "wrong", "raising"])
def kernels(request, as_on_hopper, monkeypatch, configure):
    """How the emulated kernels behave, and a list with an entry for each time they are checked."""

    def run(*arguments, **options):
        if request.param == "raising":
            raise RuntimeError("Mosaic has changed.")
        return [x * (1.2 if request.param == "wrong" else 1) for x in whole(*arguments, **options)]

    emulate_kernels(monkeypatch)
    whole, original, checks = sweep.Sweep.run, check.largest_error, []
    monkeypatch.setattr(sweep.Sweep, "run", run)
    monkeypatch.setattr(check, "largest_error", lambda *x: checks.append(x) or original(*x))
    configure(is_strict=False, long_product_bytes=0, queued_work=0)
    return request.param, checks


def test_the_trial_of_float16_stands_in_for_the_check(kernels, configure):
    def loss(w, x):
        return jnp.mean(jnp.sin(causal(*(x @ w[i] for i in range(3)))))

    (kind, checks), w, x = kernels, normal(0, 3, 8, 8) / 3, normal(1, 1, 24, 2, 8)
    configure(least_work_in_one_batch=0)
    with standard_promotion():
        H, v = hvp.Hessian(loss, w, x), normal(2, 192)
        assert ("attention in fused kernels" in H.plan.rewrites) == (kind == "sound")
        assert len(checks) == (kind != "sound")
        assert error(H @ v, exact_product(loss, w, v, x)) < 1.5e-3


@pytest.mark.parametrize("is_over_batches", [False, True])
def test_the_comparison_with_pytorch_stands_in_for_the_check(kernels, is_over_batches, torch):
    def loss(w, x):
        return (
            torch.nn.functional.scaled_dot_product_attention(*(x @ w[i] for i in range(3)))
            .sin()
            .mean()
        )

    def build(**options):
        if is_over_batches:
            return hvp.Hessian.from_batches(loss, w, [x, 2 * x], **options)
        return hvp.Hessian(loss, w, x, **options)

    (kind, checks), v = kernels, normal(2, 192)
    w, x = (
        torch.tensor(normal(0, 3, 8, 8) / 3, requires_grad=True),
        torch.tensor(normal(1, 1, 2, 24, 8)),
    )
    for H in (build(), build()):
        assert ("attention in fused kernels" in H.plan.rewrites) == (kind == "sound")
        assert H.traceable
        assert error(H @ v, build(method="pytorch") @ v) < 1.5e-3
    assert len(checks) == (kind != "sound")


def test_a_loss_in_which_attention_is_faint_vouches_for_no_other(kernels, torch):
    def loss(w, x):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*(x @ w[i] for i in range(3))).sin().mean()

    w, v = torch.tensor(normal(0, 3, 8, 8) / 3, requires_grad=True), normal(2, 192)
    x = torch.tensor(normal(1, 1, 2, 24, 8))
    hvp.Hessian(lambda w, x: 1e-4 * loss(w, x) + w.square().sum(), w, x)
    assert (
        error(hvp.Hessian(loss, w, x) @ v, hvp.Hessian(loss, w, x, method="pytorch") @ v) < 1.5e-3
    )


def test_spans_skip_what_is_masked_and_nothing_else():
    length, window = 700, 330
    apart = np.arange(length)[:, None] - np.arange(length)[None]
    is_seen = (apart >= 0) & (apart < window)
    form = Form(Mask(("leaf", 0), ("select_n", ("leaf", 0), HIDDEN, ZERO)), 64, is_fused=True)
    q = normal(0, length, 4)
    _, spans = jax.jit(survey_mask, static_argnums=3)(q, q, [is_seen], form)
    for found, seen in zip(jax.device_get(spans), (is_seen, is_seen.T), strict=True):
        tiles = np.pad(seen, (0, 768 - length)).reshape(-1, STRIP, 768 // GRAIN, GRAIN)
        for (first, count, plain, plains), strip in zip(found, tiles, strict=True):
            assert list(range(first, first + count)) == list(np.flatnonzero(strip.any((0, 2))))
            assert list(range(plain, plain + plains)) == list(np.flatnonzero(strip.all((0, 2))))


@pytest.mark.parametrize("seed", range(4))
def test_float16_operands_keep_their_digits_at_any_magnitude(seed):
    rng = np.random.default_rng(seed)
    sizes = 10 ** rng.uniform(-4, 4, 4) * [1, 1, 1e-9, 1e-12]
    sizes[1] = 1 / sizes[0]
    primals = [normal(i, 128, 64) * np.float32(size) for i, size in enumerate(sizes)]
    tangents = [
        normal(9 + i, 128, 64) * np.float32(size * 10.0**seed) for i, size in enumerate(sizes)
    ]
    arrays, found, pace = jax.device_get(jax.jit(to_halves)(primals, tangents))
    for name, x, dot in zip("qkvg", primals, tangents, strict=True):
        unit = found[name].astype(float) / UNIT
        whole = arrays[name].astype(float) + arrays.get(name + "_low", 0)
        assert error(whole * unit, x) < (3e-7 if name in "qk" else 3e-4)
        assert error(arrays[name + "t"] * unit * pace, dot) < 3e-4


def test_each_device_works_on_its_own_share(mesh_of):
    mesh, seen = mesh_of(AxisType.Auto), []

    def function(q, k):
        seen.append((q.shape, k.shape))
        return [q * k, (q * q).sum(1, keepdims=True)]

    q, k = normal(0, 2, 4, 3, 5), normal(1, 2, 1, 3, 5)
    specs = PartitionSpec("data", "model"), PartitionSpec("data")
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip((q, k), specs, strict=True)]
    found = jax.jit(lambda *x: on_each_device(function, x, 4, *x))(*placed)
    assert seen[-1] == ((1, 2, 3, 5), (1, 1, 3, 5))
    assert error(flat(found), flat(function(jnp.asarray(q), k))) < 1e-6


@pytest.mark.system
@pytest.mark.parametrize("precision", ["mixed", "fast"])
def test_a_tight_tolerance_is_met_with_the_blockwise_form(precision, emulated):
    loss, params, tokens = llama.problem(
        length=40, vocabulary=11, width=16, layers=2, heads=2, groups=1, hidden=8
    )
    H = hvp.Hessian(loss, params, tokens, precision=precision)
    assert "attention in fused kernels" in H.plan.rewrites
    top = hvp.eigsh(H, 1, tol=2e-5, progress=False)
    x = flat(top.vectors)
    assert top.ok
    with standard_promotion():
        expected = exact_product(loss, params, x, tokens)
    assert error(expected, float(top.values[0]) * x) < 2e-5
