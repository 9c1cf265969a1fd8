"""Each reference network's products, against stock reverse-over-reverse autodiff in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import hvp
from benchmarks import workloads
from models import bigconv, gpt, gru, lenet, mlp, mnist, resnet, submodel, vgg
from tests.compiler.cases import quick_and_system
from tests.oracles import flat, standard_promotion, to_float64

TINY_GPT = {"batch": 2, "length": 5, "vocabulary": 11, "width": 8, "layers": 1, "heads": 2}
SMALL_PROBLEMS = {
    "lenet": lambda: lenet.problem(batch=8),
    "bigconv": lambda: bigconv.problem(size=16, channels=4, layers=3),
    "vgg": lambda: vgg.problem(batch=3, size=4, channels=(4, 6)),
    "resnet": lambda: resnet.problem(batch=2, size=4, width=3, blocks=(0, 1)),
    "gpt": lambda: gpt.problem(**TINY_GPT),
    "gru": gru.problem,
    "submodel": submodel.problem,
    "fourier": partial(workloads.problem, "fourier", tiny=True),
    **{
        name: partial(workloads.problem, name, tiny=True)
        for name in ("llama", "vit", "unet", "mobilenet", "lstm", "pinn", "state-space", "graph")
    },
}
QUICK = ("lenet", "submodel")


def reference_products(loss, params, args, vectors):
    """The Hessian times each row of `vectors`."""

    def product(params, args, vector):
        point, unravel = ravel_pytree(params)
        gradient = jax.grad(lambda x: loss(unravel(x), *args))
        return jax.grad(lambda x: gradient(x) @ vector)(point)

    with jax.enable_x64(), standard_promotion():  # Flax's norms mix float32 into float64
        compiled = jax.jit(product, compiler_options={"xla_backend_optimization_level": 0})
        rows = np.stack([compiled(*to_float64((params, args, vector))) for vector in vectors])
    assert rows.dtype == np.float64
    return rows


def reference_hessian(loss, params, *args):
    return reference_products(loss, params, args, np.eye(flat(params).size))


def assert_close(actual, expected, tolerance=1e-5):
    assert np.linalg.norm(np.asarray(actual) - expected) < tolerance * np.linalg.norm(expected)


def parameter_count(problem):
    return sum(leaf.size for leaf in jax.tree.leaves(problem[1]))


@pytest.mark.parametrize(
    "name", quick_and_system(QUICK, [x for x in SMALL_PROBLEMS if x not in QUICK])
)
def test_products_match_float64(name):
    loss, params, *args = SMALL_PROBLEMS[name]()
    weights = flat(params).astype(np.float32)
    vectors = [np.random.default_rng(1).standard_normal(weights.size, np.float32), weights]
    operator = hvp.Hessian(loss, params, *args, precision="highest")
    references = reference_products(loss, params, args, vectors)
    for vector, expected in zip(vectors, references, strict=True):
        assert_close(hvp.hvp(loss, params, vector, *args, precision="highest"), expected)
        assert_close(operator @ vector, expected)


def test_default_sizes_are_the_documented_ones():
    problem = lenet.problem()
    assert parameter_count(problem) == 62_528
    assert [x.shape for x in problem[2:]] == [(500, 28, 28, 1), (500, 10)]
    assert parameter_count(resnet.problem(batch=1)) == 11_173_962
    assert parameter_count(vgg.problem(batch=1)) == 2_146_186
    assert parameter_count(bigconv.problem(size=25)) == 32_496


def test_gpt_has_as_many_parameters_as_distilgpt2():
    shapes = jax.eval_shape(gpt.GPT().init, jax.random.key(0), np.zeros((1, 1), np.int32))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == 81_912_576


@pytest.mark.gpu
def test_gpt_has_the_same_loss_with_fused_attention():
    sizes = TINY_GPT | {"length": 16, "width": 32}
    losses = []
    for implementation in ("xla", "cudnn"):
        loss, *inputs = gpt.problem(**sizes, implementation=implementation)
        losses.append(jax.jit(loss)(*inputs))
    np.testing.assert_allclose(*losses, rtol=float(jnp.finfo(jnp.bfloat16).eps))


def test_digits_are_shuffled_with_their_labels():
    images, labels = mnist.digits(500)
    assert (images.dtype, images.min(), images.max()) == (np.float32, 0, 1)
    assert np.bincount(labels, minlength=10).min() > 30
    # A zero has a hole in the middle, where a one has ink.
    centres = images[:, 14, 14, 0]
    assert centres[labels == 0].mean() < 0.1 < 0.8 < centres[labels == 1].mean()


def test_gru_reads_each_sequence_at_its_own_length():
    loss, params, sequences, lengths, targets = gru.problem()
    assert sequences.shape == (12, 20, 3)
    steps, last = np.arange(20)[None, :, None], np.asarray(lengths)[:, None, None] - 1

    def loss_with_junk(where):
        return float(jax.jit(loss)(params, np.where(where, 9, sequences), lengths, targets))

    assert (
        loss_with_junk(steps > last) == loss_with_junk(steps < 0) != loss_with_junk(steps == last)
    )


@pytest.mark.system
def test_gru_with_a_dead_relu_has_eigenvalues_of_zero():
    loss, params, *args = gru.problem()
    params["Dense_0"]["bias"] = jnp.full(1, -100.0)
    assert not np.any(hvp.hvp(loss, params, flat(params).astype(np.float32), *args))
    top = hvp.eigsh(hvp.Hessian(loss, params, *args), 3)
    assert top.ok
    np.testing.assert_array_equal(top.values, np.zeros(3))


def test_mlp_with_dropout_and_norms_of_zero_biases():
    loss, params, inputs, targets, key = mlp.problem()
    assert inputs.dtype == np.float64
    assert not np.any(flat([layer["bias"] for layer in params.values()]))
    # The same key draws another mask in float64, so the reference is handed this one.
    _, state = mlp.MLP().apply(
        {"params": params}, inputs, rngs={"dropout": key}, capture_intermediates=True
    )
    (before,), (after,) = (state["intermediates"][x]["__call__"] for x in ("Dense_0", "Dropout_0"))
    kept = np.asarray(after != 0)
    assert 0 < kept.sum() < np.sum(before > 0)

    def written_out(params):
        first, second = params["Dense_0"], params["Dense_1"]
        hidden = kept.astype(float) * (inputs @ first["kernel"] + first["bias"][None]) / 0.8
        error = jnp.mean((hidden @ second["kernel"] + second["bias"][None] - targets) ** 2)
        return error + 0.1 * (jnp.linalg.norm(first["kernel"]) + jnp.linalg.norm(second["kernel"]))

    expected = reference_hessian(written_out, params)
    operator = hvp.Hessian(loss, params, inputs, targets, key, precision="highest")
    assert_close(operator.to_dense(), expected)
    vector = np.random.default_rng(1).standard_normal(85)
    product = hvp.hvp(loss, params, vector, inputs, targets, key, precision="highest")
    assert_close(product, expected @ vector)


@pytest.fixture
def in_submodel():
    """For each entry of the whole network, in flat order, whether the sub-model has it."""
    shapes = jax.tree.map(np.shape, submodel.whole_problem()[1])
    chosen = flat(jax.tree.map(np.broadcast_to, submodel.masks(), shapes)).astype(bool)
    assert chosen.sum() == 4 * 2 + 2 + 2 * 2 + 2
    return chosen


def test_submodel_by_masks_is_a_block_of_the_dense_hessian(in_submodel):
    loss, params, *args = submodel.whole_problem()
    block = reference_hessian(loss, params, *args)[np.ix_(in_submodel, in_submodel)]
    options = {"wrt": submodel.masks(), "precision": "highest"}
    assert_close(hvp.Hessian(loss, params, *args, **options).to_dense(), block)
    vector = np.random.default_rng(1).standard_normal(len(block))
    assert_close(hvp.hvp(loss, params, vector, *args, **options), block @ vector)


def test_submodel_by_slices_is_the_network_with_the_other_units_cut_off(in_submodel):
    sliced = np.asarray(hvp.Hessian(*submodel.problem(), precision="highest").to_dense())
    assert not sliced[~in_submodel].any()
    loss, params, *args = submodel.whole_problem()
    params["Dense_1"]["kernel"] *= submodel.masks()["Dense_1"]["kernel"].astype(np.float32)
    block = np.ix_(in_submodel, in_submodel)
    assert_close(sliced[block], reference_hessian(loss, params, *args)[block])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lenet.problem(batch=0), "batch must be an integer of at least 1, got 0"),
        (lambda: lenet.problem(batch=5001), "only 5,000 digits"),
        (lambda: bigconv.problem(size=24), "size must be an integer of at least 25, got 24"),
        (lambda: vgg.problem(size=16), "size must be an integer of at least 32, got 16"),
        (lambda: gpt.problem(width=10, heads=4), "width must be a multiple of heads"),
    ],
)
def test_impossible_sizes_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
