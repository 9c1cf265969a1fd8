"""By default, the mean over batches is the loss of all the data, however they are split."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hvp
from tests.oracles import dense_hessian, error, normal, standard_promotion

W, V, AREA = normal(0, 3), normal(1, 3), np.arange(1, 5, dtype=np.float32)


@pytest.fixture(autouse=True)
def _plain_settings():
    with standard_promotion(), jax.default_matmul_precision("highest"):
        yield


class Loader:
    """With a seed, it deals the rows anew on each pass."""

    def __init__(self, batches, seed=None):
        self.batches, self.random = batches, seed is not None and np.random.default_rng(seed)

    def __iter__(self):
        if not self.random:
            return iter(self.batches)
        whole = jax.tree.map(lambda *parts: np.concatenate(parts), *self.batches)
        order = self.random.permutation(len(whole["x"]))
        stops = np.cumsum([len(batch["x"]) for batch in self.batches])[:-1]
        return iter(rows_of(whole, rows) for rows in np.split(order, stops))


def rows_of(data, rows):
    return {name: array[rows] for name, array in data.items()}


def tokens(w, batch):
    return jnp.cos(batch["x"] @ w)


def scanned(losses, mask):
    def add(sums, column):
        return (sums[0] + column[0] @ column[1], sums[1] + column[1].sum()), None

    zero = jnp.zeros((), losses.dtype)
    return jnp.divide(*lax.scan(add, (zero, zero), (losses.T, mask.T))[0])


MASKED = {
    "sum": lambda t, m: jnp.sum(t * m) / m.sum(),
    "floor": lambda t, m: -jnp.sum(t * m) / jnp.maximum(m.sum(), 1) / 2,
    "clip": lambda t, m: 0.5 * jnp.where(m > 0, t, 0).sum() / jnp.clip((m > 0).sum(), 1),
    "epsilon": lambda t, m: jnp.vdot(t, m) / (m.sum() + 1e-8),
    "where": lambda t, m: jnp.mean(t, where=m > 0),
    "average": lambda t, m: jnp.average(t, weights=m),
    "two means": lambda t, m: jnp.mean(t * m) / m.mean(),
    "mean undone": lambda t, m: jnp.mean(t * m) * m.size / m.sum(),
    "shares": lambda t, m: jnp.sum(t * (m / m.sum())),
    "rows first": lambda t, m: jnp.sum(jnp.sum(t * m, 1) / m.sum()),
    "reciprocal": lambda t, m: jnp.sum(t * m) * m.sum() ** -1,
    "complement": lambda t, m: jnp.sum(t * (m > 0)) / (m.size - (m == 0).sum()),
    "guard": lambda t, m: jnp.where(m.sum() > 0, jnp.sum(t * m) / m.sum(), 0),
    "branch": lambda t, m: lax.cond(m.any(), lambda: jnp.sum(t * m) / m.sum(), lambda: 0 * t.sum()),
    "two terms": lambda t, m: jnp.sum(t * m) / m.sum() + 0.1 * jnp.mean(t**2, where=m > 0),
    "jit": jax.jit(jax.checkpoint(lambda t, m: jnp.sum(t * m) / m.sum())),
    "scan": scanned,
    "four heads": lambda t, m: sum(jnp.sum(t**k * m) / m.sum() for k in range(1, 5)) / 4,
    "chunks": lambda t, m: sum(t[i] @ m[i] for i in range(len(t))) / m.sum(),
    "indexed": lambda t, m: jnp.stack([jnp.sum(t * m) / m.sum(), t.max()])[0],
    "einsum": lambda t, m: jnp.einsum("bt,bt->b", t, m / jnp.clip(m.sum(), 1, 1e9)).sum(),
    "active": lambda t, m: jnp.sum(jnp.maximum(t, 0) * m) / jnp.maximum(jnp.sum((t > 0) * m), 1),
}
BY_EXAMPLE = {
    "mean": lambda t, m: jnp.mean(t * m),
    "mean of means": lambda t, m: jnp.mean(jnp.sum(t * m, 1) / jnp.maximum(m.sum(1), 1)),
    "columns last": lambda t, m: jnp.mean(t * m, 0).mean(),
    "area": lambda t, m: jnp.sum(t * m * AREA) / jnp.asarray(AREA).sum() / len(t),
    "count undone": lambda t, m: jnp.sum(t * m) / jnp.maximum(m.sum(), 1) * m.mean(),
    "chunk means": lambda t, m: (
        sum(x.mean() * len(x) for x in jnp.array_split(jnp.sum(t * m, 1), 1 + len(t) // 3)) / len(t)
    ),
    "by length": lambda t, m: jnp.sum(t * m) / 2 / len(t),
    "loop": lambda t, m: (
        sum(jnp.sum(a * b) / jnp.maximum(b.sum(), 1) for a, b in zip(t, m, strict=True)) / len(t)
    ),
}
SPELLINGS = MASKED | BY_EXAMPLE


def loss_of(spelling):
    return lambda w, batch: spelling(tokens(w, batch), batch["mask"]) + 0.01 * w @ w


def drawn(seed):
    """Rows with masks of all densities, split unevenly. Some batches may have no real token."""
    random = np.random.default_rng(seed)
    sizes = random.permutation([4, 1, *random.choice([1, 2, 4], 2)])
    mask = random.random((sum(sizes), 4)) < random.choice([0, 0.3, 1], (sum(sizes), 1))
    mask[-1] = True, False, False, False
    data = {"x": normal(seed, *mask.shape, 3), "mask": mask.astype(np.float32)}
    return data, [rows_of(data, x) for x in np.split(np.arange(len(mask)), np.cumsum(sizes)[:-1])]


def check_a_split(name, seed):
    loss, (data, batches) = loss_of(SPELLINGS[name]), drawn(seed)
    delivered = [batches, Loader(batches), Loader(batches, seed)][seed % 3]
    H = hvp.Hessian.from_batches(loss, W, delivered)
    assert error(H @ V, dense_hessian(loss, W, data) @ V) < 1e-5
    assert H.value == pytest.approx(float(loss(W, data)), abs=1e-5)
    assert ("leading size" if name in BY_EXAMPLE else "the count that the loss") in str(H.plan)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(SPELLINGS)))
def test_random_splits_and_masks_give_the_hessian_of_one_batch(name, seed):
    check_a_split(name, seed)


@pytest.mark.system
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 112))
@pytest.mark.parametrize("name", SPELLINGS)
def test_many_more_splits(name, seed):
    check_a_split(name, seed)


def ragged(*shapes):
    return [{"x": normal(i, *shape, 3)} for i, shape in enumerate(shapes)]


def weighted(loss, batches, weights):
    products = [dense_hessian(loss, W, batch) @ V for batch in batches]
    return np.average(products, axis=0, weights=weights)


@pytest.mark.parametrize(
    ("spelling", "shapes", "weights"),
    [
        (jnp.mean, [(2, 6), (3, 4), (1, 2)], [12, 12, 2]),
        (lambda t: t.sum() / (len(t) * (t.shape[1] - 1)), [(2, 6), (3, 2)], [10, 3]),
        (lambda t: t.mean(1).mean(), [(2, 6), (3, 4)], [2, 3]),
        (lambda t: t.sum() / len(t), [(4, 1), (3, 5)], [4, 3]),
        (lambda t: jnp.sqrt(jnp.mean(t**2)), [(3, 2), (5, 4)], [3, 5]),
    ],
    ids=["tokens", "shifted", "sequences", "one token", "root"],
)
def test_batches_of_several_lengths(spelling, shapes, weights):
    loss, batches = lambda w, batch: spelling(tokens(w, batch)), ragged(*shapes)
    H = hvp.Hessian.from_batches(loss, W, batches)
    assert error(H @ V, weighted(loss, batches, weights)) < 1e-5


def shares_of(mask):
    return mask / mask.sum(0, keepdims=True)


def in_a_loop(reduce):
    return lambda t: lax.map(reduce, t.T).mean()


TIME_FIRST = [(3, 5), (16, 5), (4, 5), (5, 2)]
AXES = {
    "by sequences": (lambda t: t.sum() / t.shape[1], TIME_FIRST, [5, 5, 5, 2]),
    "halved": (lambda t: t.sum() / (2 * t.shape[1]), TIME_FIRST[:3], [1, 1, 1]),
    "sums over time": (lambda t: t.sum(0).mean(), TIME_FIRST, [5, 5, 5, 2]),
    "means summed over time": (lambda t: t.mean(1).sum(), TIME_FIRST, [5, 5, 5, 2]),
    "last step": (lambda t: t[-1].mean(), [(4, 2), (8, 2)], [1, 1]),
    "one sequence": (lambda t: t.sum() / t.shape[1], [(3, 1), (4, 1)], [1, 1]),
    "seeds": (lambda t: t[:8].mean(), [(10, 3), (40, 3), (12, 3)], [1, 1, 1]),
    "seeds summed": (lambda t: t[:8].sum() / 8, [(10, 3), (40, 3), (12, 3)], [1, 1, 1]),
    # In the others the examples do come first, though the last mean is not over them.
    "mean in a loop": (in_a_loop(jnp.mean), [(4, 3), (1, 3), (2, 3)], [4, 1, 2]),
    "sum in a loop": (in_a_loop(lambda x: x.sum() / len(x)), [(4, 3), (3, 3)], [4, 3]),
    "filled": (lambda t: (jnp.full(len(t), 1 / len(t)) @ t).mean(), [(3, 4), (7, 4)], [3, 7]),
    "root": (lambda t: ((t / len(t) ** 0.5) ** 2).sum(0).mean(), [(3, 4), (7, 4)], [3, 7]),
    "some columns": (lambda t: (t.sum(0) * (1 / len(t)))[:3].mean(), [(3, 4), (7, 4)], [3, 7]),
}


@pytest.mark.parametrize("deliver", [list, Loader])
@pytest.mark.parametrize("name", AXES)
@pytest.mark.filterwarnings("error:The batches are weighted")
def test_the_examples_may_lie_along_any_axis(name, deliver):
    spelling, shapes, weights = AXES[name]
    loss, batches = lambda w, batch: spelling(tokens(w, batch)), ragged(*shapes)
    H = hvp.Hessian.from_batches(loss, W, deliver(batches))
    assert error(H @ V, weighted(loss, batches, weights)) < 1e-5


@pytest.mark.parametrize(
    "spelling",
    [
        lambda t: t.sum() / 2,
        lambda t: jnp.mean(t, 0, where=t > -2).mean(),
        in_a_loop(lambda x: jnp.mean(x, where=x > -2)),
        lambda t: (t * shares_of((t > -2).astype(t.dtype))).sum(0).mean(),
        lambda t: (jnp.mean(t, 0, where=t > -2) + jnp.mean(t**2, 0, where=t > -2)).mean(),
        lambda t: lax.map(jnp.mean, t).sum(),
        lambda t: t.sum() / (0.18 * t.shape[1]),
    ],
    ids=["half", "column counts", "count in a loop", "shares", "added", "scan", "variance"],
)
def test_a_doubtful_leading_size_is_pointed_out(spelling):
    loss, batches = lambda w, batch: spelling(tokens(w, batch)), ragged((3, 2), (5, 2))
    with pytest.warns(RuntimeWarning, match="along another axis. Pass weight="):
        H = hvp.Hessian.from_batches(loss, W, batches)
    assert error(H @ V, weighted(loss, batches, [3, 5])) < 1e-5


def test_a_short_last_batch_is_pointed_out_if_a_scan_hides_its_size():
    def loss(w, batch):
        return lax.map(jnp.mean, tokens(w, batch)).sum()

    with pytest.warns(RuntimeWarning, match="along another axis. Pass weight="):
        hvp.Hessian.from_batches(loss, W, ragged((6, 5), (6, 2)))


@pytest.mark.parametrize("kind", [int, float, np.array])
def test_a_number_in_the_batch_is_a_count_after_a_sum_and_a_scale_after_a_mean(kind):
    batches = [x | {"n": kind(n)} for x, n in zip(ragged((2, 4), (3, 4)), (7, 5), strict=True)]
    for reduce, weights in ((jnp.sum, [7, 5]), (jnp.mean, [2, 3])):

        def loss(w, batch, reduce=reduce):
            return reduce(tokens(w, batch)) / batch["n"] / 2

        H = hvp.Hessian.from_batches(loss, W, batches)
        assert error(H @ V, weighted(loss, batches, weights)) < 1e-5


def test_the_other_operators_and_jit():
    data, batches = drawn(0)

    def criterion(outputs, batch):
        return jnp.mean(outputs**2, where=batch["mask"] > 0)

    for kind in (hvp.GaussNewton, hvp.KFAC):
        found = kind.from_batches(lambda w, b: b["x"] @ w, criterion, W, batches).to_dense()
        whole = kind(lambda w, b: b["x"] @ w, criterion, W, data).to_dense()
        assert np.trace(found) == pytest.approx(np.trace(whole), rel=1e-4)
    loss = loss_of(MASKED["two terms"])
    product = jax.jit(lambda batches: hvp.Hessian.from_batches(loss, W, batches) @ V)
    assert error(product(batches), dense_hessian(loss, W, data) @ V) < 1e-5

    batches = ragged((2, 5), (3, 1))
    F = hvp.EmpiricalFisher.from_batches(lambda w, b: b["x"].reshape(-1, 3) @ w, W, batches)
    rows = np.concatenate([batch["x"].reshape(-1, 3) for batch in batches])
    assert error(F @ V, rows.T @ (rows @ V) / 13) < 1e-5


def test_terms_with_different_counts_are_refused_and_can_be_added():
    terms, (data, batches) = (MASKED["sum"], BY_EXAMPLE["mean"]), drawn(0)
    both = loss_of(lambda t, m: terms[0](t, m) + terms[1](t, m))
    with pytest.raises(ValueError, match="divide by different counts"):
        hvp.Hessian.from_batches(both, W, batches)
    assert np.isnan(jax.jit(lambda x: hvp.Hessian.from_batches(both, W, x) @ V)(batches)).all()
    first, second = (hvp.Hessian.from_batches(loss_of(x), W, batches) for x in terms)
    assert error((first + second).shift(-0.02) @ V, dense_hessian(both, W, data) @ V) < 1e-5


def test_data_without_a_real_token_are_refused():
    batches = [batch | {"mask": 0 * batch["mask"]} for batch in drawn(0)[1]]
    for given in (batches, Loader(batches), [rows_of(batches[0], slice(0))]):
        with pytest.raises(ValueError, match="batches is empty, or all"):
            hvp.Hessian.from_batches(loss_of(MASKED["floor"]), W, given)
