"""Each optional pass can be turned off, and the switches show which pass did what."""

import collections
import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hvp
from benchmarks import graphs
from hvp._compiler import pipeline
from hvp._compiler.config import Alignment, Target, configured
from hvp._compiler.ir.editor import Editor
from hvp._compiler.ir.graph import trace
from hvp._compiler.ir.interpreter import Interpreter
from hvp._compiler.passes.context import Context
from tests.compiler.cases import bound
from tests.oracles import error, exact_product, normal, random_like, weights


@pytest.fixture(autouse=True)
def at_any_size(gpu_rewrites, configure):
    configure(plain_matmul=Alignment(1, 1, 5, 8), smallest_narrowed_factor=8)
    configure(fewest_column_entries=8, shortest_column=8)


def images(p, x):
    h = lax.conv(x, p["kernel"], (1, 1), "SAME") * p["scale"]
    h = lax.reduce_window(jnp.sin(h), -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    return jnp.sum(h**3)


def dense(p, x):
    h = x @ p["first"]
    h = (h - h.mean(0, keepdims=True)) / jnp.sqrt(h.var(0, keepdims=True) + 1e-5)
    logits = jax.nn.gelu(h * p["scale"] + p["bias"]) @ p["last"]
    return jax.nn.logsumexp(logits, 1).mean() + jnp.linalg.norm(p["last"]) ** 2


def attention(p, x):
    mixed = jax.nn.softmax((x @ p["query"]) @ x.T) @ x
    return jax.nn.logsumexp(mixed @ p["last"], 1).mean()


def recurrence(p, x):
    @jax.checkpoint
    def step(h, x):
        return jnp.sin(h @ p["state"] + x @ p["input"]), None

    return jnp.sum(lax.scan(step, x[0], x)[0] ** 2)


def layers(p, x):
    for name in p:
        x = x + jnp.sin(x) @ p[name] / 4
    return jnp.mean(x**2)


def experts(p, x):
    return jnp.sum(jnp.sin(lax.ragged_dot(x, p["kernels"], np.int32([2, 4]))))


def depthwise(p, x):
    y = lax.conv_general_dilated(x, p["kernel"], (1,), "SAME", feature_group_count=2)
    return jnp.sum(jnp.sin(y))


def edges(p, x):
    return jnp.sum(jnp.sin(x[np.int32([0, 2, 1, 1, 0, 2])] @ p["kernel"]))


def spectral(p, x):
    return jnp.sum(jnp.sin(jnp.fft.rfft(x * p["scale"])[:, :2].real))


def decaying(p, x):
    steps = jnp.cos(x * p["scale"]), x
    return jnp.sum(lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), steps)[1])


NETWORKS = {
    decaying: (weights(0, scale=(1, 2)), normal(1, 5, 2)),
    spectral: (weights(0, scale=(1, 8)), normal(1, 3, 8)),
    depthwise: (weights(0, kernel=(2, 1, 3)), normal(1, 2, 2, 6)),
    edges: (weights(0, kernel=(4, 4)), normal(1, 3, 4)),
    experts: (weights(0, kernels=(2, 3, 4)), normal(1, 6, 3)),
    layers: (weights(0, **dict.fromkeys("bdac", (4, 4))), normal(1, 3, 4)),
    images: (weights(0, kernel=(3, 2, 3, 3), scale=(1, 3, 1, 1)), normal(1, 2, 2, 4, 4)),
    dense: (weights(0, first=(5, 6), scale=(1, 6), bias=(1, 6), last=(6, 3)), normal(1, 32, 5)),
    attention: (weights(0, query=(4, 4), last=(4, 16)), normal(1, 16, 4) / 2),
    recurrence: (weights(0, state=(3, 3), input=(3, 3)), normal(1, 4, 2, 3) / 2),
}
IN_BLOCKS = {"memory": "recompute", "saves_memory": True, "softmax_block_bytes": 256}
ROLLED = {"fewest_equal_blocks": 3, "fewest_scanned_blocks": 3, "fewest_rolled_equations": 0}
QUEUED = ROLLED | {"least_queued_work": 0}
# With each network go a precision, settings, and the passes that then change it.
CASES = [
    (images, "highest", {}, "channel-scale convolution pooling channels-last"),
    (dense, "highest", {}, "softmax activations variance squares alignment transposes"),
    (dense, "fast", {}, "derived-sums factors float16 column-sums"),
    (attention, "highest", IN_BLOCKS, "attention row-blocks order"),
    (recurrence, "fast", {}, "checkpoints recurrences stacks"),
    (layers, "highest", ROLLED, "equal-blocks flat-stacks"),
    (layers, "highest", QUEUED, "block-calls between-blocks"),
    (experts, "highest", {}, "experts"),
    (depthwise, "highest", {}, "depthwise"),
    (edges, "highest", {"fewest_edge_entries": 1}, "edges"),
    (decaying, "highest", {}, "linear-scans"),
    (spectral, "highest", {"fewest_fourier_entries": 1}, "few-modes"),
]


def test_the_cases_cover_every_optional_pass():
    covered = [name for case in CASES for name in case[3].split()]
    assert sorted([*covered, "split-precision"]) == sorted(pipeline.OPTIONAL)


@pytest.mark.usefixtures("gpu_rewrites")
def test_products_over_batches_are_right_without_split_precision(configure):
    configure(least_work_in_a_batch=0, least_work_in_a_pass=0, fewest_split_multiplications=0)
    (params, x), values = NETWORKS[dense], []
    v = random_like(params)
    for off in ({"float16"}, {"float16", "split-precision"}):
        configure(off=frozenset(off))
        H = hvp.Hessian.from_batches(dense, params, collections.deque([x]))
        values.append(error(H @ v, exact_product(dense, params, v, x)))
    assert values[1] < values[0] < bound("mixed", 1e-4)


def each_pass_off():
    for number, case in enumerate(CASES):
        for name in (*pipeline.OPTIONAL, "none"):
            is_at_work = name in (*case[3].split(), "none")
            marks = [] if is_at_work else [pytest.mark.system, pytest.mark.slow]
            yield pytest.param(number, name, is_at_work, marks=marks, id=f"{number}-{name}")


@functools.cache
def graphs_of(number, off):
    loss, precision, settings, _ = CASES[number]
    with configured(off=off, **settings):
        build = functools.partial(hvp.Hessian, precision=precision)
        return graphs.describe(build, loss, *NETWORKS[loss]).partition("\n\n")[2]


@pytest.mark.parametrize(("number", "name", "is_at_work"), list(each_pass_off()))
def test_products_are_right_without_any_one_pass(number, name, is_at_work, configure):
    loss, precision, settings, _ = CASES[number]
    (params, x), off = NETWORKS[loss], frozenset({name})
    if is_at_work:
        assert graphs_of(number, off) != graphs_of(number, frozenset())
    configure(off=off, **settings)
    v = random_like(params)
    found = hvp.Hessian(loss, params, x, precision=precision) @ v
    assert error(found, exact_product(loss, params, v, x)) < bound(precision, 1e-5)


def cubes(w):
    return jnp.sum(jnp.tanh(w) ** 3)


@pytest.mark.parametrize(
    ("passes", "is_on"),
    [("", True), ("-softmax", True), ("-softmax, -activations", False), ("none", False)],
)
def test_the_environment_turns_passes_off_also_for_a_cached_loss(passes, is_on, monkeypatch):
    assert hvp.Hessian(cubes, jnp.ones(2)).plan.rewrites
    monkeypatch.setenv("HVP_PASSES", passes)
    assert bool(hvp.Hessian(cubes, jnp.ones(2)).plan.rewrites) == is_on


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("-softmux", "names softmux, but .* are .*checkpoints, .*attention"),
        ("-precision", "names precision, but"),
        ("softmax", "must be like -name,-other"),
    ],
)
def test_a_wrong_list_of_passes_is_refused(passes, message, monkeypatch):
    monkeypatch.setenv("HVP_PASSES", passes)
    with pytest.raises(ValueError, match=message):
        hvp.hvp(cubes, jnp.ones(2), jnp.ones(2))


def test_a_dump_has_the_rewritten_loss_and_the_product_in_order(tmp_path, monkeypatch):
    monkeypatch.setenv("HVP_DUMP", str(tmp_path / "dump"))
    hvp.hvp(cubes, jnp.ones(2), jnp.ones(2))
    files = sorted((tmp_path / "dump").iterdir())
    texts = {file.stem.partition("-")[2]: file.read_text("utf-8") for file in files}
    (rewritten,) = (name for name in texts if "activations" in name)
    steps = ["flatten", rewritten, "differentiated", "precision"]
    assert [name for name in texts if name in steps] == steps
    assert "= tanh %0" in texts["flatten"]
    assert "= hvp_saturating %0" in texts[rewritten]
    assert all(x in texts["precision"] for x in ("parameters: %0", "vector: %1", "return product:"))


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda g: replace(g, equations=g.equations[::-1]), "reads a value before it is defined"),
        (lambda g: replace(g, equations=g.equations * 2), "defines a value a second time"),
        (lambda g: replace(g, equations=()), "returns a value that it does not define"),
        (lambda g: replace(g, outputs=g.inputs), "the results are"),
    ],
)
def test_strict_runs_name_the_pass_that_broke_a_graph(change, fault):
    graph = trace(lambda w: [cubes(w)], [jnp.ones(2)])
    broken = pipeline.Pass("planted", lambda graph, _: change(graph))
    with pytest.raises(ValueError, match=f"After the pass planted, .*{fault}"):
        pipeline.run([broken], graph, Context(Target.of()))


class HalfAngles(Editor):
    def wants(self, equation):
        return equation.primitive.name == "sin"

    def apply(self, equation, operands):
        if not self.wants(equation):
            return super().apply(equation, operands)
        half = operands[0].array * np.full(3, 0.5, np.float32)
        return [2 * jnp.sin(half) * jnp.cos(half)]


def test_an_editor_reaches_into_loops_and_leaves_the_other_equations_untraced():
    offset = normal(1, 3)

    def function(x):
        y = lax.fori_loop(0, 2, lambda _, y: jnp.sin(y) + offset, jnp.exp(x))
        return {"value": [jnp.sin(y) * 3]}

    graph = trace(function, [x := normal(0, 3)], ["parameters"])
    edited = HalfAngles().edit(graph)
    assert edited.equations[0] is graph.equations[0]
    assert [step.primitive.name for step in edited.walk()].count("cos") == 2
    assert (edited.moving, edited.output_names) == (edited.arguments, ("value",))
    assert error(Interpreter()(edited, [x])[0], function(x)["value"][0]) < 1e-6


def test_recorded_graphs_differ_only_if_a_pass_does(tmp_path, configure):
    for folder in ("first", "second", "third"):
        configure(off=frozenset({"pooling"} if folder == "third" else ()))
        graphs.record(tmp_path / folder, "^channels-first-mixed-keep")
    assert graphs.compare(tmp_path / "first", tmp_path / "second")
    assert not graphs.compare(tmp_path / "first", tmp_path / "third")
