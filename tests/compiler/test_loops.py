"""What the compiler does inside scans, against float64."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import hvp
from hvp._compiler.config import configured
from hvp._operators import interface
from tests.compiler.cases import bound, quick_and_system
from tests.oracles import error, exact_product, normal, random_like, weights

STEPS, BATCH, WIDTH = 5, 3, 4
X = normal(1, STEPS, BATCH, WIDTH)
SQUARE = (WIDTH, WIDTH)
PARAMS = weights(0, into=SQUARE, again=SQUARE, out=SQUARE, bias=(1, WIDTH))
PARAMS["layers"] = normal(2, STEPS, *SQUARE) / 2


def recurrence(p, x, wrap=lambda step: step, **options):
    def step(h, x):
        h = jnp.tanh(x @ p["into"] + h @ p["again"] + p["bias"])
        return h, jnp.sin(h @ p["out"])

    return jnp.mean(lax.scan(wrap(step), x[0], x, **options)[1] ** 2)


def layers(p, x, wrap=lambda step: step):
    def layer(h, w):
        y = h * lax.rsqrt(jnp.mean(h**2, -1, keepdims=True))
        return h + jax.nn.silu(y @ w) @ w.T, None

    return jnp.mean(jnp.sin(lax.scan(wrap(layer), x[0] @ p["into"], p["layers"])[0]))


def loss_in_the_carry(p, x):
    def step(carry, x):
        h, total, count = carry
        h = jnp.tanh(x @ p["into"] + h @ p["again"])
        return (h, total + jnp.sum(jnp.cos(h @ p["out"])) / (count + 1), count + 1), None

    start = jnp.zeros((), x.dtype)
    return lax.scan(step, (x[0], start, start), x)[0][1]


def both_directions(p, x):
    def step(h, x):
        h = jnp.tanh(x @ p["into"] + h @ p["again"])
        return h, h

    forth = lax.scan(step, x[0], x)[1]
    return jnp.mean(lax.scan(step, x[1], forth, reverse=True)[1] * forth)


def two_lengths(p, x):
    return recurrence(p, x[:3]) * layers(p, x)


def nested(p, x):
    def layer(sequence, w):
        def step(h, x):
            h = jnp.tanh(x @ w + h @ p["again"])
            return h, h

        return lax.scan(step, sequence[0], sequence)[1], None

    return jnp.mean(lax.scan(layer, x, p["layers"])[0] ** 2)


def swapped_carries(p, x):
    def step(carry, x):
        older, newer = carry
        return (newer, jnp.sin(older @ p["again"] + x)), (x, p["bias"], older)

    _, (inputs, biases, states) = lax.scan(step, (x[0], x[1] @ p["into"]), x)
    return jnp.mean(jnp.cos(inputs * biases + states))


def no_carry(p, x):
    return jnp.mean(lax.map(lambda x: jnp.tanh(x @ p["into"]) @ p["out"], x) ** 2)


def by_index(p, x):
    def layer(i, h):
        return jnp.tanh(h @ p["layers"][i] + jnp.asarray(x)[i] @ p["into"])

    return jnp.mean(lax.fori_loop(0, STEPS, layer, x[0]) ** 2)


def with_a_branch(p, x):
    def step(h, x):
        h = lax.cond(x[0, 0] > 0, lambda: jnp.tanh(h @ p["again"]), lambda: h * p["bias"])
        return h + x @ p["into"], None

    return jnp.mean(jnp.sin(lax.scan(step, x[0], x)[0]))


LOSSES = {
    "recurrence": recurrence,
    "layers under checkpoint": lambda p, x: layers(p, x, jax.checkpoint),
    "layers": layers,
    "reversed and unrolled": lambda p, x: recurrence(p, x, reverse=True, unroll=2),
    "recurrence under checkpoint": lambda p, x: recurrence(p, x, jax.checkpoint),
    "one step": lambda p, x: recurrence(p, x[:1]),
    "loss in the carry": loss_in_the_carry,
    "both directions": both_directions,
    "two lengths": two_lengths,
    "nested": nested,
    "swapped carries": swapped_carries,
    "no carry": no_carry,
    "by index": by_index,
    "with a branch": with_a_branch,
}
NAMES = list(LOSSES)
V = random_like(PARAMS)


def checked(loss, **options):
    H = hvp.Hessian(loss, PARAMS, X, **options)
    most = bound(options.get("precision", "mixed"), 1e-5)
    assert error(H @ V, exact_product(loss, PARAMS, V, X)) < most, H.plan
    return H


def matmuls_in_loops(H):
    """The operands' dtypes of each matmul that a product runs inside a scan."""

    def walk(jaxpr, is_inside):
        for equation in jaxpr.eqns:
            if is_inside and equation.primitive.name == "dot_general":
                yield {str(x.aval.dtype) for x in equation.invars}
            for body in jax.extend.core.jaxprs_in_params(equation.params):
                yield from walk(body, is_inside or equation.primitive.name == "scan")

    return list(walk(jax.make_jaxpr(lambda H, v: H @ v)(H, V).jaxpr, False))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.system
def test_every_way_to_multiply(name):
    loss = LOSSES[name]
    expected = exact_product(loss, PARAMS, V, X)
    assert error(hvp.hvp(loss, PARAMS, V, X, precision="highest"), expected) < 1e-5
    with configured(platform="gpu", capability=(8, 0)):  # There it also stacks the least.
        assert error(hvp.hvp(loss, PARAMS, V, X, precision="highest"), expected) < 1e-5
    with configured(memory="lean"):
        lean = checked(loss, precision="highest")
    fast = checked(loss, precision="fast")
    with configured(memory="recompute"):
        recomputed = checked(loss, precision="fast")
    assert fast.plan.arithmetic == "scaled float16"
    assert (recomputed.plan.arithmetic == "scaled float16") == (name != "nested")
    assert error(interface.exact(fast) @ V, expected) < 1e-5
    assert (
        error((recomputed if name == "nested" else interface.exact(recomputed)) @ V, expected)
        < 1e-5
    )
    for H in (checked(loss, precision="highest"), lean, fast, recomputed):
        assert not any("left to JAX" in text for text in H.plan.rewrites)


def test_only_the_recurrent_matmul_stays_in_a_recurrence():
    H = hvp.Hessian(recurrence, PARAMS, X)
    assert "matmuls moved out of recurrences" in H.plan.rewrites
    assert len(matmuls_in_loops(H)) == 2  # one forward and one backward


def test_layers_under_scan_and_checkpoint_run_in_float16_and_recompute_no_matmul():
    H = checked(LOSSES["layers under checkpoint"], precision="fast")
    assert matmuls_in_loops(H) == [{"float16"}] * 12  # six for each of a layer's two


def test_recomputing_layers_narrows_only_the_matmuls_that_depend_on_the_vector():
    loss = LOSSES["layers under checkpoint"]
    with configured(memory="recompute"):
        H = checked(loss, precision="fast")
    found = matmuls_in_loops(H)
    assert all(dtypes in ({"float16"}, {"float32"}) for dtypes in found)
    # Each matmul of the gradient stays in float32, and has a tangent in either operand.
    assert found.count({"float16"}) == 2 * found.count({"float32"}) > 0
    assert not any("as under 'mixed'" in note for note in H.plan.notes)


def test_a_hundred_layers_are_no_larger_a_program_than_twenty(gpu_rewrites, configure):
    configure(fewest_unrolled_bytes=0)

    def product(params):
        return hvp.Hessian(layers, params, X) @ params

    def lines(count):
        params = PARAMS | {"layers": normal(2, count, *SQUARE)}
        return str(jax.make_jaxpr(product)(params)).count("dot_general")

    assert lines(100) == lines(20)


@pytest.mark.parametrize("name", quick_and_system(["layers"], ["two lengths", "swapped carries"]))
def test_a_few_large_steps_are_unrolled_on_a_gpu(name, gpu_rewrites, configure):
    configure(fewest_unrolled_bytes=0)
    H = checked(LOSSES[name])
    assert f"scans of {STEPS} large steps unrolled" in H.plan.rewrites
    assert not matmuls_in_loops(H)


@pytest.mark.system
@pytest.mark.parametrize("broken", ["recurrences._Hoister", "stacks._Joined"])
def test_a_pass_that_fails_leaves_the_loops_to_jax(broken, monkeypatch, configure):
    configure(is_strict=False)
    monkeypatch.setattr(f"hvp._compiler.passes.product.{broken}", lambda *arguments: 1 / 0)
    hvp.clear_caches()
    H = checked(recurrence, precision="fast")
    hvp.clear_caches()
    assert any("left to JAX" in text for text in H.plan.rewrites)


@pytest.mark.system
def test_float16_does_not_hide_steps_of_very_different_sizes():
    def loss(p, x):
        def step(h, x):
            return 30 * h @ p["again"] + x @ p["into"], None

        return jnp.mean(lax.scan(step, x[0], x)[0] ** 2)

    # One scale serves all steps, so float16 loses digits here, and `.eps` has to say so.
    H = hvp.Hessian(loss, PARAMS, X, precision="fast")
    assert error(H @ V, exact_product(loss, PARAMS, V, X)) < H.eps <= 1e-2


def test_a_loop_that_only_a_derivative_rule_has_is_linearized_once():
    def iterate(w):
        return lax.scan(lambda h, x: (jnp.tanh(x + h @ w), None), X[0], X)[0]

    @jax.custom_jvp
    def unrolled(w):
        h = X[0]
        for x in X:
            h = jnp.tanh(x + h @ w)
        return h

    unrolled.defjvp(lambda w, tangent: jax.jvp(iterate, w, tangent))
    hidden = hvp.Hessian(lambda p, x: jnp.sum(unrolled(p["again"]) ** 2), PARAMS, X)
    plain = hvp.Hessian(lambda p, x: jnp.sum(iterate(p["again"]) ** 2), PARAMS, X)
    assert error(hidden @ V, plain @ V) < 1e-5
    assert len(matmuls_in_loops(hidden)) == len(matmuls_in_loops(plain)) == 2
