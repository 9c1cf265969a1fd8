"""Equal blocks are handled once, and blocks that only look equal keep their differences.

HVP_SEEDS=100:400 runs those seeds in place of the usual ones.
"""

import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from models import gpt
from tests.compiler.cases import bound, in_blocks_of, quick_and_system
from tests.oracles import (
    error,
    exact_product,
    flat,
    in_float64,
    normal,
    random_like,
    standard_promotion,
    weights,
)

WIDTH, DEPTH = 4, 8
X, CAUSAL = normal(0, 5, WIDTH), np.tril(np.ones((5, 5), bool))
MASKS = [CAUSAL, CAUSAL.T]


@pytest.fixture(autouse=True)
def at_any_size(configure):
    configure(fewest_equal_blocks=3, fewest_scanned_blocks=3, fewest_rolled_equations=0)


@pytest.fixture(params=["scanned", "queued"])
def in_both_ways(request, configure):
    configure(least_queued_work=0 if request.param == "queued" else np.inf)


def parameters(seed=0, depth=DEPTH):
    """The names sort in another order than the layers have."""
    draw = functools.partial(np.random.default_rng(seed).normal, scale=0.4)
    shapes = {"w": (WIDTH, WIDTH), "u": (WIDTH, WIDTH), "b": (1, WIDTH)}
    layers = {str(7 + i): {k: draw(size=x) for k, x in shapes.items()} for i in range(depth)}
    return jax.tree.map(np.float32, layers)


def layer(p, i):
    return p[str(7 + i)]


def dense(w, x):
    return x + jnp.sin(x @ w["w"] + w["b"]) @ w["u"]


def attending(w, x, mask):
    return x + jax.nn.softmax(jnp.where(mask, (x @ w["w"]) @ x.T, -1e9)) @ (x @ w["u"])


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def with_slope(slope, x):
    return x


with_slope.defjvp(lambda slope, x, dx: (with_slope(slope, x[0]), slope * dx[0]))


def deep(block):
    """`block` takes the parameters, its number, and the states so far."""

    def loss(p, x):
        states = [x]
        for i in range(len(p)):
            states.append(block(p, i, states))
        return jnp.mean(states[-1] ** 2)

    return loss


def reading_every_state(p, x):
    states = [x := dense(layer(p, i), x) for i in range(DEPTH)]
    return sum(i * jnp.sum(jnp.sin(state)) for i, state in enumerate(states))


def with_one_buffer_shared(p, x):
    buffers = [x[:, :1] > 0.1 * i for i in range(DEPTH)]
    shared = ~buffers[1]
    for i, own in enumerate(buffers):
        x = dense(layer(p, i), x) * jnp.where(own, 1.0, 0.5).astype(x.dtype)
        x = jnp.where(shared, x, 0.25 * x)
    return jnp.mean(x**2)


def after_a_frozen_run(p, x):
    memory = x
    for w in parameters(1).values():
        memory = jax.nn.leaky_relu(dense(jax.tree.map(lambda a: a.astype(x.dtype), w), memory))
    return deep(lambda p, i, h: dense(layer(p, i), h[-1]) + memory)(p, x)


def with_saturated_outputs(p, x):
    chances = []
    for i in range(DEPTH):
        x = dense(layer(p, i), x)
        chances.append(jax.nn.sigmoid(20 + jnp.tanh(x @ layer(p, i)["w"])))
    return -sum(jnp.mean(jnp.log(1 - chance)) for chance in chances)


def with_one_statistic_read(p, x):
    """The root is at zero in one block, where nothing reads its slope."""
    sizes, gates = [], [np.float32([i != 3]).astype(x.dtype)[None] for i in range(DEPTH)]
    for i, gate in enumerate(gates):
        h = (x @ layer(p, i)["w"]) * gate
        sizes.append(h * jnp.sqrt(jnp.sum(h**2)))
        x = x + jnp.sin(h) @ layer(p, i)["u"] + jax.lax.stop_gradient(jnp.sin(sizes[-1]))
    return jnp.mean(x**2) + sizes[5].sum()


def within(window):
    return abs(jnp.arange(5)[:, None] - jnp.arange(5)[None]) < window


def dropped(x, number):
    key = jax.random.fold_in(jax.random.key(0), number)
    return jnp.where(jax.random.uniform(key, x.shape, np.float32) < 0.8, x, 0)


def with_stacked_weights(p, x):
    stacks = jax.tree.map(lambda *leaves: jnp.stack(leaves), *p.values())
    for i in (3, 1, 4, 0, 5, 7, 2, 6):
        x = dense({name: stack[i] for name, stack in stacks.items()}, x)
    return jnp.mean(x**2)


def stepping_through_rows(p, x):
    rows, state = jnp.concatenate([x, -x]) @ layer(p, 1)["w"], x[:1]
    for t in range(DEPTH):
        state = dense(layer(p, 0), state / 2 + rows[t : t + 1])
    return jnp.mean(state**2)


# Each loss comes with the fewest blocks that must be handled as one.
LOSSES = {
    "plain": (deep(lambda p, i, h: dense(layer(p, i), h[-1])), 7),
    "no residual": (deep(lambda p, i, h: jnp.tanh(h[-1] @ layer(p, i)["w"])), 6),
    "one weight for all": (deep(lambda p, i, h: dense(layer(p, 0), h[-1])), 7),
    "weights in pairs": (deep(lambda p, i, h: dense(layer(p, i // 2), h[-1])), 3),
    "weights in turn": (deep(lambda p, i, h: dense(layer(p, i % 2), h[-1])), 3),
    "one layer used again": (deep(lambda p, i, h: dense(layer(p, 2 if i == 5 else i), h[-1])), 0),
    "one mask": (deep(lambda p, i, h: attending(layer(p, i), h[-1], CAUSAL)), 7),
    "masks in turn": (deep(lambda p, i, h: attending(layer(p, i), h[-1], MASKS[i % 2])), 7),
    "one other mask": (deep(lambda p, i, h: attending(layer(p, i), h[-1], MASKS[i == 4])), 7),
    "one other constant": (deep(lambda p, i, h: dense(layer(p, i), h[-1]) * (0.9 + (i == 6))), 7),
    "own constants": (deep(lambda p, i, h: dense(layer(p, i), h[-1]) * (0.9 + 0.01 * i)), 7),
    "own windows": (deep(lambda p, i, h: attending(layer(p, i), h[-1], within(1 + i % 3))), 7),
    "own keys": (deep(lambda p, i, h: dense(layer(p, i), dropped(h[-1], i))), 7),
    "slices of stacks": (with_stacked_weights, 7),
    "steps in time": (stepping_through_rows, 6),
    "the input again": (deep(lambda p, i, h: dense(layer(p, i), h[-1]) + h[0]), 6),
    "a longer skip": (deep(lambda p, i, h: dense(layer(p, i), h[-1]) - h[max(i - 1, 0)]), 0),
    "operands swapped once": (
        deep(
            lambda p, i, h: jnp.subtract(*(h[-1], dense(layer(p, i), h[-1]))[:: 1 - 2 * (i == 4)])
        ),
        0,
    ),
    "relu at zero": (
        deep(
            lambda p, i, h: dense(
                layer(p, i), h[-1] + jax.nn.relu(h[-1] - jax.lax.stop_gradient(h[-1]))
            )
        ),
        6,
    ),
    "after a frozen run": (after_a_frozen_run, 6),
    "saturated outputs": (with_saturated_outputs, 0),
    "one statistic is read": (with_one_statistic_read, 0),
    "every state is read": (reading_every_state, 7),
    "one block's buffer serves all": (with_one_buffer_shared, 7),
}


def rolled(H):
    found = (re.match(r"(\d+) equal blocks", text) for text in H.plan.rewrites)
    return max((int(match[1]) for match in found if match), default=0)


def checked(loss, params, *args, **options):
    H, v = hvp.Hessian(loss, params, *args, precision="highest", **options), random_like(params)
    assert error(H @ v, exact_product(loss, params, v, *args)) < 2e-5
    assert error(flat(H.gradient), in_float64(jax.grad, loss, params, *args)) < 1e-4
    return H


QUICK = ["plain", "own windows", "slices of stacks", "one block's buffer serves all"]


@pytest.mark.parametrize("name", quick_and_system(QUICK, [x for x in LOSSES if x not in QUICK]))
def test_against_float64(name, in_both_ways):
    loss, fewest = LOSSES[name]
    assert rolled(checked(loss, parameters(), X)) >= fewest


def around_jaxs_function(slope, x):
    function = jax.custom_jvp(jnp.sin)
    function.defjvps(lambda dx, y, x: slope * dx * jnp.cos(x))
    return function(x)


@pytest.mark.parametrize("function", [with_slope, around_jaxs_function])
def test_blocks_that_differ_only_in_a_derivative_rule_stay_apart(function):
    loss = deep(lambda p, i, h: dense(layer(p, i), function(1 - 0.1 * i, h[-1])))
    assert not rolled(checked(loss, parameters(), X))


def test_the_lean_plan_holds_no_stacked_copy_of_the_weights(configure):
    configure(memory="lean")
    H = checked(LOSSES["plain"][0], parameters(), X)
    assert rolled(H)
    assert all(x.shape[-2:] != (WIDTH, WIDTH) or x.ndim == 2 for x in jax.tree.leaves(H))


def seeds():
    chosen = os.environ.get("HVP_SEEDS")
    return range(*map(int, chosen.split(":"))) if chosen else quick_and_system([0], range(1, 8))


@pytest.mark.parametrize("seed", seeds())
def test_random_blocks_with_one_difference(seed, configure):
    rng = np.random.default_rng(seed)
    depth, kinds = rng.integers(6, 12), rng.integers(3, size=rng.integers(1, 3))
    odd, what = rng.integers(depth), rng.choice(["none", "constant", "mask", "weight", "state"])

    def block(p, i, states):
        differs = what if i == odd else "none"
        w, x = layer(p, 0 if differs == "weight" else i), states[0 if differs == "state" else -1]
        x = x * (0.7 if differs == "constant" else 0.8)
        if (kind := kinds[i % len(kinds)]) == 0:
            return attending(w, x, MASKS[differs == "mask"])
        return dense(w, jax.nn.standardize(x) if kind == 1 else x)

    configure(platform=["cpu", "gpu"][seed % 2])
    checked(deep(block), parameters(seed, depth), X)
    memory, share = rng.choice(["lean", "recompute"]), rng.choice([0.0, 0.3, 1.0])
    configure(least_queued_work=0, memory=str(memory), recomputed_share=float(share))
    checked(deep(block), parameters(seed, depth), X)


@pytest.mark.system
def test_some_layers_some_entries_and_other_operators(in_both_ways):
    loss, params = LOSSES["plain"][0], parameters()
    whole = np.asarray(checked(loss, params, X).to_dense())
    masks = jax.tree.map(lambda x: np.arange(x.size).reshape(x.shape) % 3 > 0, params)
    frozen = {
        name: jax.tree.map(lambda x, k=name: np.full(x.shape, k > "12"), x)
        for name, x in params.items()
    }
    for wrt in (masks, frozen):
        chosen = np.flatnonzero(np.concatenate([x.ravel() for x in jax.tree.leaves(wrt)]))
        part = hvp.Hessian(loss, params, X, wrt=wrt, precision="highest")
        assert error(part.to_dense(), whole[np.ix_(chosen, chosen)]) < 1e-5
    v = random_like(params)
    over = hvp.Hessian.from_batches(loss, params, [X, X], precision="highest")
    inside = jax.jit(lambda p: hvp.Hessian(loss, p, X, precision="highest") @ v)(params)
    assert rolled(over)
    assert max(error(x, whole @ v) for x in (over @ v, inside)) < 1e-5
    F, g = hvp.EmpiricalFisher(lambda p: loss(p, X)[None], params), flat(jax.grad(loss)(params, X))
    assert rolled(F)
    assert error(F @ v, g * (g @ v)) < bound("mixed", 1e-5)


def test_an_activation_is_not_cut_in_two():
    def block(p, i, h):
        return jnp.log(1 + jnp.exp(h[-1] @ layer(p, i)["w"]))

    H = checked(
        lambda p, x: deep(block)(p, jnp.log(2 + jnp.exp(x * layer(p, 0)["b"]))), parameters(), X
    )
    assert rolled(H)
    (count,) = (
        re.fullmatch(r"softplus.*\(×(\d+)\)|softplus.*", x)
        for x in H.plan.rewrites
        if "softplus" in x
    )
    assert int(count[1] or 1) == DEPTH - rolled(H) + 1


NEEDING_A_CONSTANT = {
    "sigmoid": lambda h, odd: 1 / (1.0 + odd + jnp.exp((-1.0 if odd else -200.0) * h)),
    "complement": lambda h, odd: (
        (1.0 + odd - jax.nn.sigmoid(jnp.sin(h) + (0.5 if odd else 18.0))) * (1.0 if odd else 6e6)
    ),
    "softplus": lambda h, odd: jnp.log(1.0 + odd + jnp.exp((1.0 if odd else 200.0) * h)) / 400,
}


@pytest.mark.parametrize("name", quick_and_system(["complement"], ["sigmoid", "softplus"]))
def test_one_blocks_constant_does_not_cost_the_others_their_accurate_derivatives(name):
    def block(p, i, h):
        w = layer(p, i)
        return h[-1] + NEEDING_A_CONSTANT[name](jnp.tanh(h[-1] @ w["w"]), i == 3) @ w["u"] / 8

    loss, params = deep(block), parameters()
    H, v = hvp.Hessian(loss, params, X, precision="highest"), random_like(params)
    assert rolled(H)
    assert error(H @ v, exact_product(loss, params, v, X)) < 1e-3


@pytest.mark.usefixtures("gpu_rewrites")
@pytest.mark.parametrize(("side", "count"), [(3, 0), (5, 3)])
def test_few_short_blocks_are_rolled_for_their_large_depthwise_kernels(side, count, configure):
    def block(p, i, h):
        layout = ("NHWC", "HWIO", "NHWC")
        mixed = jax.lax.conv_general_dilated(
            h[-1], p[i]["kernel"], (1, 1), "SAME", None, None, layout, feature_group_count=WIDTH
        )
        return h[-1] + jnp.sin(mixed) @ p[i]["u"]

    configure(fewest_rolled_equations=200, least_queued_work=0)
    params = [weights(i, kernel=(side, side, 1, WIDTH), u=(WIDTH, WIDTH)) for i in range(3)]
    H = checked(lambda p, x: deep(block)(p, x * p[0]["u"][0, 0]), params, normal(3, 1, 6, 6, WIDTH))
    assert rolled(H) == count


def test_a_deep_transformer_is_no_larger_a_program_than_a_shallow_one():
    def size(layers):
        with standard_promotion():
            loss, *arrays = gpt.problem(
                batch=1, length=4, vocabulary=7, width=4, layers=layers, heads=2
            )
            H = jax.eval_shape(lambda *x: hvp.Hessian(loss, *x), *arrays)
        assert rolled(H) == layers
        return len(list(H._source._linear_part.program.graph.walk()))

    assert size(24) == size(4)


@pytest.mark.system
@pytest.mark.parametrize(("windows", "fewest"), [([256], 7), ([256, 16], 3)])
def test_attention_in_a_rolled_block_sees_the_formula_of_a_long_mask(windows, fewest):
    def loss(p, x):
        gaps = jnp.arange(len(x))[:, None] - jnp.arange(len(x))[None]
        masks = [(gaps >= 0) & (gaps < window) for window in windows]
        return deep(lambda p, i, h: attending(layer(p, i), h[-1], masks[i % len(masks)]))(p, x)

    length = 256
    with in_blocks_of(4096):
        H = checked(loss, parameters(), normal(0, length, WIDTH) / 4)
    assert rolled(H) >= fewest
    assert H.plan.residual_bytes < DEPTH * length**2
    assert all(x.size < length**2 for x in jax.tree.leaves(H))
