import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hvp
from tests.optimizers.training import adam, at, newton_cg, stepper, track_sharpness, trainer
from tests.oracles import (
    dense_hessian,
    flat,
    float64_on_cpu,
    small_network,
    squared_loss,
    to_float64,
)

PARAMS, X, Y = small_network()


@pytest.fixture(scope="module", autouse=True)
def true_float32():
    with jax.default_matmul_precision("highest"):
        yield


def hessians(trajectory):
    """Dense float64 Hessians of `squared_loss` at stacked parameters."""
    trajectory, x, y = to_float64((trajectory, X, Y))
    with float64_on_cpu():
        unravel = jax.flatten_util.ravel_pytree(at(trajectory, 0))[1]
        points = np.concatenate([a.reshape(len(a), -1) for a in jax.tree.leaves(trajectory)], 1)
        return np.asarray(
            jax.jit(jax.vmap(jax.hessian(lambda w: squared_loss(unravel(w), x, y))))(points)
        )


def top(matrices, k):
    return np.linalg.eigvalsh(matrices)[..., ::-1][..., :k]


def measure(tx, state, params=PARAMS, **keywords):
    return tx.update(params, state, params, value_fn=squared_loss, **({"x": X, "y": Y} | keywords))[
        1
    ]


@pytest.fixture(scope="module")
def run():
    tx = optax.chain(track_sharpness(every=3, k=2, verify_every=10), optax.sgd(0.3))
    trajectory, _, (states, _) = trainer(tx, squared_loss, 90)(PARAMS, x=X, y=Y)
    return trajectory, states


def test_values_are_the_dense_ones_along_a_run(run):
    trajectory, states = run
    exact = top(hessians(trajectory), 2)
    assert np.ptp(exact[:, 0]) > 0.1 * exact[0, 0]
    assert states.converged.all()
    np.testing.assert_allclose(states.values, exact[states.measured_at], rtol=1e-4)


def test_vectors_are_eigenvectors(run):
    trajectory, states = run
    H, state = dense_hessian(squared_loss, at(trajectory, 87), X, Y), at(states, 87)
    for value, tree in zip(state.values, state.vectors, strict=True):
        assert np.linalg.norm(H @ flat(tree) - value * flat(tree)) <= 1e-3 * value
        assert np.linalg.norm(flat(tree)) == pytest.approx(1, abs=1e-5)


def test_schedule_of_measurements_and_checks(run):
    _, states = run
    steps = np.arange(90)
    assert (states.step == steps + 1).all()
    assert (states.measured_at == steps // 3 * 3).all()
    assert (states.verified == (steps % 30 < 3)).all()
    cold, warm = states.products[0], states.products[3:]
    assert warm.max() <= cold
    assert warm.mean() < 0.8 * cold


def test_training_is_left_alone(run):
    plain = trainer(optax.sgd(0.3), squared_loss, 90)(PARAMS, x=X, y=Y)[0]
    np.testing.assert_allclose(flat(run[0]), flat(plain), atol=1e-6)


def test_state_before_any_measurement():
    tx = optax.chain(track_sharpness(k=2, diagonal="adam"), optax.adam(1e-3))
    state = tx.init(PARAMS)
    assert np.isnan(optax.tree_utils.tree_get(state, "values")).all()
    assert not optax.tree_utils.tree_get(state, "converged").any()
    assert optax.tree_utils.tree_get(state, "measured_at") == -1
    # These raise if two states of a chain have a field of the name.
    assert optax.tree_utils.tree_get(state, "count") == 0
    assert optax.tree_utils.tree_get(state, "nu").keys() == PARAMS.keys()
    marked = optax.tree_map_params(tx, lambda _: "like params", state)[0]
    assert jax.tree.leaves((marked.vectors, marked.second_moment)) == ["like params"] * 9


def test_a_skipped_step_computes_nothing():
    tx = track_sharpness(every=5, verify_every=1)
    program = jax.make_jaxpr(lambda state, params: measure(tx, state, params))
    equations = program(tx.init(PARAMS), PARAMS).eqns
    (cond,) = [e for e in equations if e.primitive.name == "cond"]
    assert all(v.aval.size == 1 for e in equations if e is not cond for v in e.outvars)
    assert not cond.params["branches"][0].eqns


def diagonal_loss(w, curvatures):
    return jnp.sum(curvatures * w**2) / 2


def along(curvatures, **options):
    """The states for a sequence of diagonal Hessians, in which nothing couples eigenvectors."""
    tx, w = track_sharpness(**options), np.ones(curvatures.shape[1], np.float32)

    def step(state, row):
        state = tx.update(w, state, w, value_fn=diagonal_loss, curvatures=row)[1]
        return state, state._replace(vectors=())

    return jax.lax.scan(step, tx.init(w), curvatures.astype(np.float32))[1]


@pytest.mark.system
def test_an_eigenvalue_that_overtakes_is_followed():
    curvatures = np.tile(np.linspace(0, 0.8, 1000), (40, 1))
    curvatures[:, 0], curvatures[:, 1] = 1, 0.7 + 0.027 * np.arange(40)
    keys = jax.random.split(jax.random.key(0), 60)
    by_default = jax.lax.map(lambda key: along(curvatures, key=key), keys).values[..., 0]
    assert np.isclose(by_default, curvatures.max(1), rtol=2e-3, atol=0).all()
    states = jax.device_get(jax.lax.map(lambda x: along(curvatures, key=x, verify_every=10), keys))
    assert not states.verified[:, 11:20].any()  # the crossing, at 12, lies between two checks
    is_right = np.isclose(states.values[..., 0], curvatures.max(1), rtol=2e-3, atol=0)
    # Whether a lead of 2% shows at once depends on the random part of the start.
    assert is_right[:, 12].mean() > 0.6
    assert np.delete(is_right, [12, 13, 14], axis=1).all()


@pytest.mark.system
def test_a_repeated_eigenvalue_keeps_its_multiplicity():
    curvatures = np.tile(np.linspace(0, 0.8, 50), (4, 1))
    curvatures[:, :2] = 1 + 0.1 * np.arange(4)[:, None]
    np.testing.assert_allclose(along(curvatures, k=2).values, curvatures[:, :2], rtol=1e-4)


@pytest.mark.system
def test_adam_diagonal_is_the_one_that_adam_uses():
    options = {"b2": 0.9, "eps": 1e-3}
    tracker = track_sharpness(every=2, diagonal="adam", verify_every=1, **options)
    train = trainer(optax.chain(tracker, adam(1e-2, **options)), squared_loss, 9)
    trajectory, _, (states, (moments, _)) = train(PARAMS, x=X, y=Y)
    nu = np.stack([flat(at(moments.nu, i)) for i in range(9)]) / (1 - 0.9 ** moments.count[:, None])
    exact = np.linalg.eigvals(hessians(trajectory) / (np.sqrt(nu) + 1e-3)[:, :, None]).real.max(1)
    np.testing.assert_allclose(states.values[::2, 0], exact[::2], rtol=1e-4)


@pytest.mark.system
def test_a_given_diagonal_with_wrt_and_leaves_that_do_not_count():
    def loss(params, scale):
        return scale * params["n"].astype(jnp.float32) * squared_loss(params["net"], X, Y), "aux"

    units = np.array([True, False, True, True])
    wrt = {"n": False, "net": {"b1": False, "w1": units, "w2": True}}
    params = {"n": jnp.int32(2), "net": PARAMS}
    diagonal = jax.tree.map(lambda p: 0.5 + p.astype(jnp.float32) ** 2, params)
    tx = track_sharpness(wrt=wrt, has_aux=True)
    state, keywords = tx.init(params), {"value_fn": loss, "scale": 1.5, "for_another": object()}
    updates, state = tx.update(params, state, params, diagonal=diagonal, **keywords)

    counts = np.concatenate([np.zeros(4, bool), np.tile(units, 3), np.ones(8, bool)])
    scaled = 3 * dense_hessian(squared_loss, PARAMS, X, Y) / flat(diagonal["net"])[:, None]
    exact = np.linalg.eigvals(scaled[counts][:, counts]).real.max()
    assert state.values[0] == pytest.approx(exact, rel=1e-4)
    assert updates is params
    assert state.vectors[0]["n"] is state.vectors[0]["net"]["b1"] is None
    assert not state.vectors[0]["net"]["w1"][:, 1].any()

    negative = jax.tree.map(jnp.negative, diagonal)
    with pytest.warns(hvp.ConvergenceWarning, match="diagonal must be positive"):
        state = tx.update(params, state, params, diagonal=negative, **keywords)[1]
    assert np.isnan(state.values).all()


@pytest.mark.system
def test_outside_jit_later_steps_compile_nothing(compilations):
    tx = optax.chain(track_sharpness(every=2), optax.sgd(0.1))
    step, carry = stepper(tx, squared_loss), (PARAMS, tx.init(PARAMS))
    for number in range(8):
        if number == 3:
            compilations.clear()
        carry, _ = step(carry, {"x": X, "y": Y})
    assert carry[1][0].measured_at == 6
    assert compilations == []


@pytest.mark.system
def test_nan_is_reported_and_then_forgotten():
    tx = track_sharpness()
    first = measure(tx, tx.init(PARAMS))
    with pytest.warns(hvp.ConvergenceWarning, match="NaN"):
        failed = measure(tx, first, x=X.at[0, 0].set(jnp.nan))
    assert np.isnan(failed.values).all()
    assert not failed.converged.any()
    recovered = measure(tx, failed)
    assert recovered.verified
    np.testing.assert_allclose(recovered.values, first.values, rtol=1e-4)


@pytest.mark.system
def test_too_few_products_are_flagged():
    tx = track_sharpness(max_products=2)
    with pytest.warns(hvp.ConvergenceWarning, match="max_products"):
        state = measure(tx, tx.init(PARAMS))
    assert (state.products, state.converged[0], state.verified) == (2, False, False)


@pytest.mark.system
def test_a_serialized_state_goes_on_as_the_original():
    tx = track_sharpness()
    state = measure(tx, tx.init(PARAMS))
    restored = flax.serialization.from_bytes(tx.init(PARAMS), flax.serialization.to_bytes(state))
    assert (flat(measure(tx, restored)) == flat(measure(tx, state))).all()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"every": 0}, ValueError, "every must be at least 1"),
        ({"every": 2.0}, TypeError, "every must be a Python integer"),
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"k": 25}, ValueError, "only 24 entries"),
        ({"verify_every": 0}, ValueError, "verify_every must be at least 1"),
        ({"tol": -1.0}, ValueError, "tol must be finite and at least 0"),
        ({"k": 3, "max_products": 2}, ValueError, "max_products must be at least 3"),
        ({"diagonal": PARAMS}, ValueError, "Pass any other diagonal to each update"),
        ({"diagonal": "adam", "b2": 1.0}, ValueError, "b2 must be below 1"),
        ({"diagonal": "adam", "eps": 0.0}, ValueError, "eps must be positive"),
        ({"precision": "low"}, ValueError, "precision must be one of"),
        ({"wrt": "w3"}, ValueError, "matches no leaf"),
        ({"key": 0}, TypeError, "key must be one random key"),
    ],
)
def test_bad_options(options, kind, message):
    with pytest.raises(kind, match=message):
        track_sharpness(**options).init(PARAMS)


@pytest.mark.parametrize("tx", [track_sharpness(), newton_cg()], ids=["track", "newton"])
def test_bad_updates(tx):
    state = tx.init(PARAMS)
    with pytest.raises(TypeError, match="needs the parameters"):
        tx.update(PARAMS, state, value_fn=squared_loss)
    with pytest.raises(TypeError, match=r"needs the loss.*apply_gradients"):
        tx.update(PARAMS, state, PARAMS)
    with pytest.raises(TypeError, match="value_fn must be a function"):
        tx.update(PARAMS, state, PARAMS, value_fn=1.0)
    with pytest.raises(TypeError, match="has_aux=True"):
        tx.update(PARAMS, state, PARAMS, value_fn=lambda p: (squared_loss(p, X, Y), 0))
    with pytest.raises(ValueError, match="state does not match params"):
        tx.update(PARAMS, tx.init({"w1": PARAMS["w1"]}), PARAMS, value_fn=squared_loss, x=X, y=Y)


def test_two_diagonals_are_refused():
    tx = track_sharpness(diagonal="adam")
    with pytest.raises(TypeError, match="'adam' already"):
        measure(tx, tx.init(PARAMS), diagonal=PARAMS)
