"""On four virtual devices, results equal those of one, and vectors stay sharded."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import hvp
from models import gpt
from tests.oracles import error, exact_product, flat, normal
from tests.scaling import networks as net
from tests.scaling.networks import PARAMS, N, V, X, Y, assert_sharded_like, loss, place

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")

BLOCK = normal(4, N, 3)
MASKS = {"a": np.arange(64) % 3 > 0, "b": False, "c": (np.arange(64) % 2 > 0)[:, None], "d": True}
EXACT = exact_product(loss, PARAMS, flat(V), X, Y)


def hessian(*problem, **options):
    return hvp.Hessian(loss, *problem, **options)


def top_pair(H):
    result = hvp.eigsh(H, 2)
    return (result.values, jnp.abs(result.vectors)), jax.tree.map(jnp.abs, result.vector(0))


def preconditioned(*problem):
    halve = functools.partial(jax.tree.map, lambda leaf: leaf / 2)
    return (), hvp.cg(hessian(*problem), V, damping=2.0, preconditioner=halve).x


def with_nystrom(*problem):
    H = hessian(*problem)
    return hvp.cg(H, BLOCK, damping=2.0, preconditioner=hvp.nystrom(H, 4, damping=2.0)).x, None


def diagonal(*problem):
    result = hvp.diagonal(hessian(*problem), max_products=40)
    return (result.value, result.stderr), result.as_trees()[0]


def newton_step(*problem):
    H = hessian(*problem)
    return hvp.cg(H, H.gradient, damping=2.0).x


def over_batches(wrap, params, x, y):
    H = hvp.Hessian.from_batches(net.batch_loss, params, wrap([(x, y), (y, x)]))
    result = hvp.trace(H, rtol=0.1)
    return (result.value, result.data_stderr), H @ V


def training(transformation, params, x, y):
    def step(params, state, x, y):
        function = functools.partial(loss, x=x, y=y)
        value, grad = jax.value_and_grad(function)(params)
        return transformation.update(grad, state, params, value=value, grad=grad, value_fn=function)

    return jax.jit(step)(params, transformation.init(params), x, y)


def influence(params, x, y):
    H, each = hessian(params, x, y), lambda params, batch: net.losses(params, *batch)
    return hvp.influence(H, each, params, (x, y), (y, x), damping=2.0).scores, None


# Each gives some numbers, and a tree that must be sharded like the parameters.
CALLS = {
    "eigsh": lambda *problem: top_pair(hessian(*problem)),
    "cg": preconditioned,
    "density": lambda *problem: (hvp.density(hessian(*problem), steps=5, probes=2).nodes, None),
    "trace": lambda *problem: (hvp.trace(hessian(*problem), rtol=0.1, by="leaf").parts, None),
    "logdet": lambda *problem: (hvp.logdet(hessian(*problem), damping=9.0).value, None),
    "minres": lambda *problem: ((), hvp.minres(2 * hessian(*problem).shift(1), V).x),
    "lanczos": lambda *problem: (hvp.lanczos(hessian(*problem), 5).basis, None),
    "nystrom": with_nystrom,
    "diagonal": diagonal,
    "masks": lambda *problem: top_pair(hessian(*problem, wrt=MASKS)),
    "Gauss-Newton": lambda *problem: (
        (),
        hvp.GaussNewton(net.forward, net.criterion, *problem) @ V,
    ),
    "Fisher": lambda *problem: ((), hvp.EmpiricalFisher(net.losses, *problem) @ V),
    "resident batches": functools.partial(over_batches, list),
    "streamed batches": functools.partial(over_batches, net.Loader),
    "inside jit": lambda *problem: ((), jax.jit(newton_step)(*problem)),
    "out of jit": lambda *problem: ((), hvp.cg(jax.jit(hessian)(*problem), V, damping=2.0).x),
    "sharpness": lambda *problem: (training(hvp.track_sharpness(), *problem)[1].values, None),
    "newton_cg": lambda *problem: (training(hvp.newton_cg(), *problem)[0], None),
    "influence": influence,
}
QUICK = [("eigsh", "explicit"), ("cg", "auto"), ("inside jit", "auto")]
CASES = [
    pytest.param(call, placement, marks=() if (call, placement) in QUICK else pytest.mark.system)
    for call in CALLS
    for placement in ("auto", "explicit", "mixed axes", "data alone")
    if placement in ("auto", "explicit") or call in ("eigsh", "resident batches", "out of jit")
]


@functools.cache
def on_one_device(call):
    return flat(CALLS[call](*place(None)))


@pytest.mark.parametrize(("call", "placement"), CASES)
def test_results_equal_those_of_one_device(call, placement):
    problem = place(placement)
    numbers, tree = CALLS[call](*problem)
    assert error(flat((numbers, tree)), on_one_device(call)) < 1e-4
    if call.endswith("jit"):  # there Auto axes hide the shardings, and small leaves are kept whole
        assert_sharded_like([tree[name] for name in "ac"], [problem[0][name] for name in "ac"])
    elif tree is not None:
        assert_sharded_like(tree, problem[0])


@pytest.mark.parametrize("placement", net.PLACEMENTS)
def test_products_are_exact(placement):
    params, x, y = place(placement)
    with jax.set_mesh(net.make_mesh(placement)):
        H = hessian(params, x, y)
        trees = hvp.hvp(loss, params, V, x, y), H @ V
        for product in (*trees, H @ flat(V)):
            assert error(flat(product), EXACT) < 1e-5
        assert_sharded_like((*trees, H.gradient), [params] * 3)


def test_many_products_in_a_row_do_not_deadlock_the_devices_of_a_cpu():
    params, x, _ = place("explicit")
    data = np.tile(X, (200, 1)), np.tile(Y, (200, 1))  # so that the devices fall behind the host
    H, v = hessian(params, *jax.device_put(data, x.sharding)), jax.tree.map(jnp.ones_like, params)
    products = [H @ v for _ in range(100)]
    assert all(leaf.is_ready() for leaf in jax.tree.leaves(products))
    assert error(flat(products[-1]), exact_product(loss, PARAMS, flat(v), X, Y)) < 1e-5


@pytest.mark.system
@pytest.mark.parametrize("placement", ["auto", "explicit"])
def test_fast_precision_and_check(placement):
    problem = place(placement)
    H = hessian(*problem, precision="fast")
    assert H.plan.arithmetic == "scaled float16"
    assert error(flat(H @ V), EXACT) < H.eps
    assert hvp.check(loss, *problem).ok


def test_leaves_outside_wrt_are_sharded_zeros():
    params, x, y = place("auto")
    gradient = hessian(params, x, y, wrt="b").gradient
    assert_sharded_like(gradient, params)
    assert not gradient["a"].any()


def compiled_eigsh(problem, built_inside):
    def top(H):
        return hvp.eigsh(H, 1, basis_size=200).values

    if built_inside:
        return jax.jit(lambda *problem: top(hessian(*problem))).lower(*problem).compile()
    return jax.jit(top).lower(hessian(*problem)).compile()


@pytest.mark.parametrize(
    ("placement", "built_inside"),
    [
        ("auto", False),
        pytest.param("auto", True, marks=pytest.mark.system),
        pytest.param("explicit, all in the model", False, marks=pytest.mark.system),
        pytest.param("explicit, all in the model", True, marks=pytest.mark.system),
    ],
)
def test_each_device_holds_a_quarter_of_the_basis(placement, built_inside):
    text = compiled_eigsh(place(placement), built_inside).as_text()
    carried = max(re.findall(r"= \((.*?)\) while\(", text), key=len)
    shapes = re.findall(r"f32\[200,([\d,]+)\]", carried)
    entries = sum(np.prod([int(n) for n in shape.split(",")]) for shape in shapes if shape != "200")
    assert 0.25 <= entries / N < 0.27
    assert not re.search(r"f32\[\d\d\d,(32,64|64,32|4\d\d\d)\]", text)  # nor is it ever gathered


def test_the_memory_plan_is_for_each_device():
    x, y = normal(0, 4000, 32), normal(1, 4000, 32)
    alone = hessian(PARAMS, x, y).plan.peak_bytes
    for placement in ("auto", "data alone", "explicit"):
        params, example, _ = place(placement)
        data = jax.device_put((x, y), example.sharding)
        H = hessian(params, *data, memory_limit=alone)
        used = jax.jit(lambda H, v: H @ v).lower(H, params).compile().memory_analysis()
        assert H.plan.peak_bytes < 0.4 * alone
        assert used.argument_size_in_bytes + used.temp_size_in_bytes < H.plan.peak_bytes


def test_replicated_vectors_count_in_full():
    sharded, replicated = (
        hessian(*place(name), memory_limit="1MB") for name in ("auto", "data alone")
    )
    jax.eval_shape(lambda H: hvp.lanczos(H, 100), sharded)
    with pytest.raises(MemoryError, match="lanczos needs"):
        hvp.lanczos(replicated, 100)


@pytest.mark.parametrize("wrap", [list, net.Loader])
@pytest.mark.parametrize("placement", ["data alone", "explicit"])
def test_host_batches_are_split_over_the_mesh(placement, wrap):
    params, x, _ = place(placement)
    batches = wrap([(X[a:b], Y[a:b]) for a, b in ((0, 8), (8, 16), (16, 21), (21, 24))])
    H = hvp.Hessian.from_batches(net.batch_loss, params, batches, sharding=x.sharding)
    assert error(flat(H @ V), EXACT) < 1e-5
    if wrap is list:
        stacked = [leaf for leaf in jax.tree.leaves(H) if leaf.shape == (2, 8, 32)]
        assert {leaf.sharding.shard_shape(leaf.shape)[1] for leaf in stacked} == {
            8 // x.sharding.mesh.shape["data"]
        }


def test_an_empty_leaf_beside_sharded_ones():
    params, x, _ = place("auto")
    params = {"a": params["a"], "empty": np.zeros(0, np.float32)}
    H = hvp.Hessian.from_batches(lambda p, x: jnp.mean((x @ p["a"]) ** 2), params, net.Loader([x]))
    assert error((H @ params)["a"], X.T @ X @ PARAMS["a"] / (12 * 64)) < 1e-5


def test_a_sum_is_sharded_if_either_term_is():
    params, x, y = place("auto")
    assert_sharded_like((hessian(PARAMS, x, y) + hessian(params, x, y)) @ V, params)


def test_a_wrong_sharding_is_refused():
    build = functools.partial(hvp.Hessian.from_batches, net.batch_loss, PARAMS, [(X, Y)])
    with pytest.raises(TypeError, match=r"sharding must be a jax\.NamedSharding"):
        build(sharding=P("data"))
    with pytest.raises(ValueError, match="only the leading axis"):
        build(sharding=NamedSharding(net.make_mesh("auto"), P(None, "data")))


@pytest.mark.system
def test_saved_vectors_are_whole_and_restart_on_other_devices(tmp_path):
    H = hessian(*place("explicit"), wrt=MASKS)
    top, entries = hvp.eigsh(H, 2), hvp.diagonal(H, max_products=40)
    for result, field in (top, "vectors"), (entries, "value"):
        result.save(tmp_path / field)
        np.testing.assert_array_equal(
            getattr(hvp.load(tmp_path / field), field), getattr(result, field)
        )
    again = hvp.eigsh(H, 2, init=hvp.load(tmp_path / "vectors"), verify=False)
    assert 2 * again.products < top.products


def test_a_loss_that_uses_shard_map():
    params, x, y = place("data alone")

    @jax.shard_map(mesh=x.sharding.mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())
    def by_hand(params, x, y):
        return jax.lax.pmean(loss(params, x, y), "data")

    assert error(flat(hvp.Hessian(by_hand, params, x, y) @ V), EXACT) < 1e-5
    assert error(flat(hvp.hvp(by_hand, params, V, x, y)), EXACT) < 1e-5


def test_an_nnx_model():
    def squares(model, x):
        return jnp.mean(jnp.tanh(model(x)) ** 2)

    _, x, _ = place("auto")
    model = nnx.Linear(32, 8, rngs=nnx.Rngs(0))
    expected = hvp.Hessian(squares, model, X) @ np.ones(264)
    model.kernel.set_value(jax.device_put(model.kernel[...], x.sharding))
    H = hvp.Hessian(squares, model, x)
    assert error(H @ np.ones(264), expected) < 1e-5
    assert H.gradient["kernel"][...].sharding.shard_shape((32, 8)) == (8, 8)


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(8, (3, 3))(x)), (2, 2), (2, 2))
        return jnp.tanh(nn.Conv(8, (3, 3))(x))


@pytest.mark.system
@pytest.mark.parametrize("placement", ["auto", "explicit"])
def test_the_rewrites_for_a_gpu_hold_on_sharded_images(placement, configure):
    configure(platform="gpu")
    mesh, images = net.make_mesh(placement), normal(0, 4, 64, 64, 3)
    params = Convolutional().init(jax.random.key(0), images)

    def squares(params, images):
        return jnp.mean(Convolutional().apply(params, images) ** 2)

    v = normal(1, flat(params).size)
    expected = exact_product(squares, params, v, images)
    with jax.set_mesh(mesh):
        H = hvp.Hessian(squares, jax.device_put(params, P()), jax.device_put(images, P("data")))
        assert error(H @ v, expected) < 1e-5
    assert len(H.plan.rewrites) == 4
    assert not any("left to JAX" in text for text in H.plan.rewrites)


@pytest.mark.system
def test_a_fully_sharded_transformer():
    function, params, tokens = gpt.problem(
        batch=4, length=8, vocabulary=32, width=16, layers=2, heads=2
    )
    expected = hvp.eigsh(hvp.Hessian(function, params, tokens), 3).values
    sharded = jax.device_put((params, tokens), NamedSharding(net.make_mesh("auto"), P("data")))
    found = hvp.eigsh(hvp.Hessian(function, *sharded), 3)
    np.testing.assert_allclose(found.values, expected, rtol=1e-5)
    assert_sharded_like(found.vector(2), sharded[0])


@pytest.mark.system
@pytest.mark.parametrize("placement", ["auto", "explicit"])
def test_float16_solves_are_certified_on_a_mesh(placement):
    exact = hvp.Hessian(net.loss, *net.place(None), precision="highest")
    H = hvp.Hessian(net.loss, *net.place(placement), precision="fast")
    low = hvp.eigsh(H, 2, which="smallest", tol=1e-4)
    assert low.ok
    assert error(low.values, hvp.eigsh(exact, 2, which="smallest").values) < 1e-5
    damping = -2 * float(low.values[0])
    x = flat(hvp.cg(H, H.gradient, damping=damping, tol=2e-5).x).astype(np.float32)
    assert error(exact @ x + damping * x, flat(exact.gradient)) < 2.2e-5
