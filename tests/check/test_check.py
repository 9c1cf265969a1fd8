"""`check` on losses with one known fault each."""

import inspect
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hvp

rng = np.random.default_rng(0)
X = rng.standard_normal((8, 3), np.float32)
PARAMS = {"w": rng.standard_normal((3, 2), np.float32), "b": np.array([0.3, -0.2], np.float32)}
KEY = None


def healthy(p, x):
    return jnp.sum(jnp.tanh(x @ p["w"] + p["b"][None]) ** 2)


def only(report, topic, *, is_fault=True):
    (finding,) = report.findings
    assert (finding.topic, finding.is_fault, report.ok) == (topic, is_fault, not is_fault)
    assert topic not in report.passed
    return finding


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


@pytest.fixture(autouse=True)
def no_idle_driver(monkeypatch):
    """Running the suite on the CPU of a machine with a GPU would add a note to every report."""
    monkeypatch.setattr("hvp._runtime.devices._nvidia_driver_present", lambda: False)


def test_a_healthy_loss_passes_everything_in_one_compilation(compilations):
    hvp.check(jnp.sum, X)  # the first program in a process also tries XLA's options
    hvp.clear_caches()
    compilations.clear()
    params = jax.device_put(PARAMS)
    report = hvp.check(healthy, params, X)
    assert (report.ok, report.findings, report.skipped, report.parameters) == (True, (), (), 8)
    assert {"finite differences", "symmetry", "independent examples"} <= set(report.passed)
    assert repr(report).startswith(f"check: ok (8 parameters on {jax.default_backend()}")
    assert len(compilations) == 1
    assert hvp.check(lambda p, x: (healthy(p, x), "aux"), params, X, has_aux=True) == report
    assert len(compilations) == 1
    jax.tree.map(np.testing.assert_array_equal, params, PARAMS)


def test_the_norm_of_a_zero_bias():
    def loss(p, x):
        penalty = jnp.linalg.norm(p["w"])
        penalty += jnp.linalg.norm(p["b"])
        return healthy(p, x) + penalty

    with jax.debug_nans(True):
        report = hvp.check(loss, PARAMS | {"b": np.zeros(2, np.float32)}, X)
    finding = only(report, "finite values")
    assert finding.leaves == ("b",)
    assert finding.sites == (
        "a square root or norm of zero or less at " + line_of(loss, 'p["b"]'),
        "leaf 'b' is exactly zero",
    )
    assert "safe_norm" in finding.remedy
    assert report.skipped == ("symmetry", "finite differences")


def test_an_infinite_second_derivative_beside_a_finite_gradient():
    finding = only(hvp.check(lambda w: jnp.sum(w**1.5), np.zeros(2)), "finite values")
    assert "product is not finite" in finding.problem
    assert "fractional power" in finding.problem


def test_a_type_too_narrow_for_the_loss():
    def loss(w):
        return -jnp.sum(jnp.log(1 - jax.nn.sigmoid(w)))

    report = hvp.check(loss, jnp.array([8, 9], jnp.bfloat16))  # the sigmoid rounds to 1
    assert "too narrow" in only(report, "finite values").problem
    # float16 is always widened, so its overflow does not reach the products.
    assert hvp.check(lambda w: jnp.sum(w**4), np.array([20, 30], np.float16)).ok


def test_non_finite_inputs_are_named():
    report = hvp.check(healthy, PARAMS | {"b": np.array([0, np.inf], np.float32)}, X)
    assert only(report, "finite values").leaves == ("b",)

    spoiled = np.where(X > 1, np.nan, X)
    report = hvp.check(lambda p, batch: healthy(p, batch["x"]), PARAMS, {"x": spoiled})
    assert not report.ok
    assert report.findings[0].leaves == ("args[0]/x",)
    assert "(8, 3) that the loss closes over" in repr(
        hvp.check(lambda p: healthy(p, spoiled), PARAMS)
    )

    report = hvp.check(lambda p, x: healthy(p, jnp.nan_to_num(x)), PARAMS, spoiled)
    assert only(report, "finite values", is_fault=False).leaves == ("args[0]",)


def test_a_loss_that_ignores_params():
    finding = only(hvp.check(lambda p, x: healthy(PARAMS, x), PARAMS, X), "use of the parameters")
    assert "ignores params" in finding.problem
    assert finding.leaves == ("b", "w")


def test_unused_linear_stopped_and_flat_leaves_are_told_apart():
    def loss(p, x):
        rest = p["linear"] + jax.lax.stop_gradient(p["stopped"]) ** 2 + jax.nn.relu(-p["dead"]) ** 2
        return healthy(p, x) + jax.jit(lambda a, b: a.sum())(rest, p["unused"])

    params = PARAMS | dict.fromkeys(["unused", "linear", "stopped", "dead"], np.ones(2, np.float32))
    found = {finding.leaves: finding for finding in hvp.check(loss, params, X).findings}
    phrases = {"unused": "not used at all", "linear": "only linear"}
    phrases |= {"stopped": "no derivative reaches", "dead": "flat"}
    assert len(found) == len(phrases)
    for leaf, phrase in phrases.items():
        assert phrase in found[leaf,].problem
        assert found[leaf,].is_fault == (leaf == "unused")


def test_a_loss_with_no_derivative_at_all():
    report = hvp.check(lambda w: jnp.mean(w > 0.0), np.ones(3))
    assert "no derivative reaches" in only(report, "use of the parameters").problem


def test_a_leaf_that_is_used_through_a_reference():
    def loss(w):
        total = jax.new_ref(jnp.zeros(()))
        total[...] += jnp.sum(w**4)
        return total[...]

    assert hvp.check(loss, X).findings == ()


def test_only_what_wrt_selects_is_examined():
    params = PARAMS | {"unused": np.ones(2, np.float32)}
    report = hvp.check(
        healthy, params, X, wrt={"w": np.array([True, False]), "b": True, "unused": False}
    )
    assert (report.findings, report.parameters) == ((), 5)


@pytest.mark.parametrize(
    ("make", "draw", "name"),
    [
        (
            lambda: np.random.default_rng(1),
            lambda g: g.random(X.shape, np.float32),
            "generator source",
        ),
        (lambda: np.random.RandomState(1), lambda g: g.rand(), "generator source"),
        (lambda: random.Random(1), lambda g: 1.0 + (g.random() < 0.5), "generator source"),
        (lambda: None, lambda _: np.random.rand(), "generator numpy.random"),  # noqa: NPY002
        (lambda: None, lambda _: random.random(), "generator random"),
        (lambda: itertools.count(1), lambda c: float(next(c)), ""),
    ],
)
def test_a_loss_that_draws_on_each_call(make, draw, name):
    source = make()
    report = hvp.check(lambda p, x: healthy(p, x * draw(source)), PARAMS, X)
    finding = only(report, "determinism")
    assert "new randomness" in finding.problem
    assert name in " ".join(finding.sites)
    if "source" in name:
        assert draw(source) == pytest.approx(draw(make()))


def test_a_key_counter_is_named_and_put_back():
    state = {"step": 0}

    def loss(p, x):
        state["step"] += 1
        return healthy(p, x * jax.random.uniform(jax.random.key(state["step"])))

    assert only(hvp.check(loss, PARAMS, X), "determinism").sites == ("it changes state['step']",)
    assert state == {"step": 0}


def test_a_global_key_that_is_split_is_not_left_a_tracer(monkeypatch):
    def loss(p, x):
        global KEY
        KEY, mine = jax.random.split(KEY)
        return healthy(p, x * jax.random.uniform(mine))

    key = jax.random.key(0)
    monkeypatch.setitem(globals(), "KEY", key)
    assert only(hvp.check(loss, PARAMS, X), "determinism").sites == ("it changes KEY",)
    assert KEY is key


def test_nnx_rngs_in_a_closure():
    rngs = nnx.Rngs(0)
    report = hvp.check(lambda p, x: healthy(p, x * jax.random.uniform(rngs())), PARAMS, X)
    assert "Rngs" in only(report, "determinism").problem
    assert rngs.default.count[...] == 0


def test_counting_calls_and_a_generator_made_inside_are_no_randomness():
    calls = [0]

    def loss(p, x):
        calls[0] += 1
        return healthy(p, x * np.random.default_rng(0).random(X.shape, np.float32))

    assert hvp.check(loss, PARAMS, X).findings == ()


def test_a_failed_comparison_of_traces_is_not_blamed_on_the_loss(monkeypatch):
    monkeypatch.setattr("hvp._check.survey.structure_of", lambda *_: 1 / 0)
    report = hvp.check(healthy, PARAMS, X)
    assert "could not be compared" in only(report, "determinism", is_fault=False).problem
    assert "finite differences" in report.passed


def test_randomness_from_a_callback():
    source = np.random.default_rng(0)

    def loss(p, x):
        noise = jax.pure_callback(lambda _: source.random(X.shape, np.float32), x, x)
        return healthy(p, x + noise)

    fault, note = hvp.check(loss, PARAMS, X).findings
    assert (fault.topic, fault.is_fault, note.topic) == ("determinism", True, "host callbacks")


def test_a_print_is_a_note_with_its_line_and_stays_silent(capfd):
    def loss(p, x):
        jax.debug.print("{}", p["b"])
        return healthy(p, x)

    (site,) = only(hvp.check(loss, PARAMS, X), "host callbacks", is_fault=False).sites
    assert site.endswith(line_of(loss, "debug.print"))
    assert capfd.readouterr().out == ""


def test_batch_norm_in_training_is_a_note_and_the_model_is_unchanged():
    model = nnx.Sequential(
        nnx.Linear(3, 8, rngs=nnx.Rngs(0)),
        nnx.BatchNorm(8, rngs=nnx.Rngs(0)),
        nnx.Dropout(0.2, rngs=nnx.Rngs(0)),
    )

    def loss(model, x):
        return jnp.mean(jnp.tanh(model(x)) ** 2)

    before = jax.tree.leaves(nnx.state(model))
    finding = only(hvp.check(loss, model, X), "independent examples", is_fault=False)
    assert "splitting the data into batches gives another Hessian" in finding.problem
    assert all(a is b for a, b in zip(before, jax.tree.leaves(nnx.state(model)), strict=True))

    model.layers[1].use_running_average = True
    assert "independent examples" in hvp.check(loss, model, X).passed


def test_a_grid_of_times_is_not_taken_for_examples():
    report = hvp.check(lambda w, times: jnp.sum(w**4) * jnp.ptp(times), X, np.arange(4.0))
    assert report.findings == ()


def test_asymmetry_names_the_leaves():
    def loss(p):
        return jnp.sum(p["a"] * jax.lax.stop_gradient(p["b"]) + p["b"] ** 2 + p["c"] ** 4)

    report = hvp.check(loss, dict.fromkeys("abc", PARAMS["w"]))
    assert not report.ok
    assert "finite differences" in [finding.topic for finding in report.findings]

    @jax.custom_jvp
    def coupled(a, b):
        return jnp.sum(a * b)

    coupled.defjvp(lambda x, dx: (coupled(*x), jnp.sum(dx[0] * x[1])))
    report = hvp.check(
        lambda p: coupled(p["a"], p["b"]) + jnp.sum(p["c"] ** 2), dict.fromkeys("abc", PARAMS["w"])
    )
    (finding,) = [finding for finding in report.findings if finding.topic == "symmetry"]
    assert (finding.is_fault, finding.leaves) == (True, ("a", "b"))


def test_a_loss_with_no_second_derivative_carries_the_error():
    def loss(w):
        return jax.lax.while_loop(lambda x: x < 10, lambda x: x * x + 1, w.sum())

    with pytest.raises((TypeError, ValueError)) as raised:
        hvp.hvp(loss, np.ones(2), np.ones(2))
    report = hvp.check(loss, np.ones(2))
    assert str(raised.value) in only(report, "second derivative").problem
    assert "finite differences" in report.skipped


def test_a_wrong_call_raises():
    with pytest.raises(TypeError, match="scalar"):
        hvp.check(lambda p: p["b"], PARAMS)
    with pytest.raises(ValueError, match="matches no leaf"):
        hvp.check(healthy, PARAMS, X, wrt="nothing")
    with pytest.raises(TypeError, match="has_aux"):
        hvp.check(healthy, PARAMS, X, has_aux="yes")
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda p: hvp.check(healthy, p, X))(PARAMS)


def test_a_notebook_shows_names_as_text():
    report = hvp.check(healthy, PARAMS | {"<b>$x$</b>": np.ones(1)}, X)
    page = report._repr_html_()
    assert "&lt;b&gt;$x$&lt;/b&gt;" in page
    assert "mathjax_ignore" in page
    assert "'<b>$x$</b>'" in repr(report)


def test_an_idle_nvidia_driver_is_a_note(monkeypatch):
    monkeypatch.setattr("hvp._runtime.devices._nvidia_driver_present", lambda: True)
    with jax.default_device(jax.devices("cpu")[0]):
        report = hvp.check(healthy, PARAMS, X)
    assert "CPU" in only(report, "device", is_fault=False).problem


@pytest.mark.gpu
def test_parameters_on_the_cpu_beside_a_gpu():
    report = hvp.check(healthy, jax.device_put(PARAMS, jax.devices("cpu")[0]), X)
    assert "live on the CPU" in only(report, "device").problem
