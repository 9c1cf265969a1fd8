"""What counts as a batch, for `from_batches` and `influence` alike, and how often it is traced."""

import types
from collections import OrderedDict, UserDict
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from tests.oracles import error, normal

W, X, Y = normal(0, 3), normal(1, 24, 3), normal(2, 24, 3)
PARTS = np.split(X, 12)
GRAM = X.T.astype(np.float64) @ X / 24


@pytest.fixture(scope="module", autouse=True)
def true_float32():
    with jax.default_matmul_precision("highest"):
        yield


class Loader:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


both_ways = pytest.mark.parametrize("deliver", [list, Loader])


def squares(w, x):
    return (x @ w) ** 2 / 2


def product(losses, batches):
    return hvp.Hessian.from_batches(lambda w, batch: losses(w, batch).mean(), W, batches) @ W


def scores(losses, train, test):
    return hvp.influence(np.eye(3, dtype="f"), losses, W, train, test, damping=0.0).scores


def scores_of(factors=1.0):
    """Of X on its first two rows, if each row's loss is `squares` times its factor."""
    gradients = (factors * (X @ W))[:, None] * X
    return -gradients[:2] @ gradients.T


class Encoding(UserDict):
    """As a tokenizer's result: keys are attributes too, beside records that are no arrays."""

    def __init__(self, **arrays):
        super().__init__(arrays)
        self.records = [object() for _ in arrays["x"]]

    def __getattr__(self, name):
        if name == "data" or name not in self.data:
            raise AttributeError(name)
        return self.data[name]

    def inputs(self):
        return self["x"]


class Namespace(dict):
    def __init__(self, **arrays):
        super().__init__(arrays)
        self.__dict__ = self


class Ordered(OrderedDict):
    pass


class Slotted(Mapping):
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x

    def __getitem__(self, key):
        return {"x": self.x}[key]

    def __iter__(self):
        return iter(["x"])

    def __len__(self):
        return 1


class Lazy(Slotted):
    """Makes its values when asked, as an open file does."""

    def __getitem__(self, key):
        return -super().__getitem__(key)


MAPPINGS = {
    "keys": (lambda x: UserDict(x=x), lambda batch: batch["x"]),
    "attributes": (lambda x: Encoding(x=x), lambda batch: batch.x),
    "methods": (lambda x: Encoding(x=x), lambda batch: batch.inputs()),
    "order": (lambda x: UserDict(x=x, a=0 * x), lambda batch: next(iter(batch.values()))),
    "ordered": (lambda x: Ordered(x=x, a=0 * x), lambda batch: batch.popitem(last=False)[1]),
    "namespace": (lambda x: Namespace(x=x), lambda batch: batch.x),
    "slots": (Slotted, lambda batch: batch.x),
    "lazy": (lambda x: Lazy(-x), lambda batch: batch["x"]),
    "proxy": (lambda x: types.MappingProxyType({"x": x}), lambda batch: batch["x"]),
    "nested": (lambda x: ({"a": UserDict(b=[Encoding(x=x)])},), lambda b: b[0]["a"]["b"][0].x),
}


@pytest.mark.parametrize(("wrap", "unwrap"), MAPPINGS.values(), ids=MAPPINGS)
def test_any_mapping_is_a_batch(wrap, unwrap):
    def losses(w, batch):
        return squares(w, unwrap(batch))

    batches = [wrap(x) for x in np.split(X, [10, 20])]
    assert error(product(losses, batches), GRAM @ W) < 1e-5
    assert error(product(losses, Loader(batches)), GRAM @ W) < 1e-5
    assert error(scores(losses, batches, wrap(X[:2])), scores_of()) < 1e-5


def test_a_mapping_of_settings_stays_static():
    def losses(w, batch):
        return squares(w, batch[0]) * (2 if batch[1]["rate"] > 0 else 1)

    assert error(product(losses, [(X, UserDict(rate=0.5))]), 2 * GRAM @ W) < 1e-5


@pytest.mark.system
def test_tensors_in_a_mapping(torch):
    def losses(w, batch):
        return squares(w, batch.x)

    batches = [Encoding(x=torch.tensor(x)) for x in PARTS]
    assert error(product(losses, Loader(batches)), GRAM @ W) < 1e-5
    assert error(scores(losses, Loader(batches), batches[0]), scores_of()) < 1e-5


def test_a_list_of_arrays_is_batches_unless_one_batch_may_be_given():
    assert error(product(squares, [X[:12], X[12:]]), GRAM @ W) < 1e-5
    assert error(product(squares, np.stack(PARTS)), GRAM @ W) < 1e-5
    found = scores(lambda w, batch: squares(w, batch[0] + batch[1]), [X - Y, Y], [X[:2], 0 * Y[:2]])
    assert error(found, scores_of()) < 1e-5


def test_the_parts_of_one_batch_are_not_taken_for_batches():
    def indexing(w, batch):
        return (batch[0] * w.sum() - batch[1]) ** 2

    with pytest.raises(ValueError, match=r"parts of one.*pass \[batch\]"):
        product(indexing, [X, Y])
    stacked = [np.stack([X, Y]), np.stack([X, Y])]
    assert error(product(indexing, stacked), np.full(3, 2 * np.mean(X**2) * W.sum())) < 1e-5


def test_an_error_says_how_a_list_was_read():
    def unpacking(w, batch):
        x, _ = batch
        return squares(w, x)

    with pytest.raises(ValueError, match="Each array in batches was read as a batch"):
        product(unpacking, (X, Y))
    with pytest.raises(TypeError, match="train was read as one batch"):
        scores(squares, [X[:12], X[12:]], X)
    with pytest.raises(ValueError, match="train was read as one batch"):
        scores(squares, [X[:10], X[10:]], X)


def counting(losses):
    def counted(w, batch):
        counted.calls += 1
        return losses(w, batch)

    counted.calls = 0
    return counted


def scaled_by(factors):
    return X.T * np.repeat(np.float64(factors), 2) @ X / 24 @ W


@both_ways
def test_integers_and_names_that_the_loss_never_reads_share_a_trace(deliver):
    losses = counting(lambda w, b: squares(w, b["x"][:, : b["width"]]))
    batches = [
        {"x": x, "step": i, "width": 3, "file": f"{i}.png", "id": 2**40 + i, "row": np.int64(i)}
        for i, x in enumerate(PARTS * 3)
    ]
    assert error(product(losses, deliver(batches)), GRAM @ W) < 1e-5
    assert losses.calls <= 8


def test_integers_in_influence_are_exact_and_cost_nothing_if_unread():
    batches = [(x, i % 3, i) for i, x in enumerate(PARTS)]
    expected = scores_of(2.0 ** -np.repeat(np.arange(12) % 3, 2))
    found = scores(lambda w, batch: squares(w, batch[0]) * 2 ** -batch[1], batches, batches[0])
    assert error(found, expected) < 1e-5
    losses = counting(lambda w, batch: squares(w, batch[0]))
    scores(losses, [(x, i) for i, x in enumerate(PARTS * 3)], batches[0])
    assert losses.calls <= 11  # five of them are needed without the integers


def test_a_leaf_that_costs_many_traces_is_named():
    batches = [{"x": X, "step": i} for i in range(19)]
    with pytest.warns(RuntimeWarning, match="reads 'step' of its batch"):
        product(lambda w, b: squares(w, b["x"]) * float(b["step"] >= 0), batches)


def test_a_count_that_goes_on_between_passes_is_no_change_of_the_data():
    steps = iter(range(1000))

    class Counting:
        def __iter__(self):
            return ((x, next(steps)) for x in PARTS)

    assert error(product(lambda w, batch: squares(w, batch[0]), Counting()), GRAM @ W) < 1e-5


def caught(n):
    try:
        return [1.0, 2.0, 3.0][n]
    except TypeError:
        return 7.0


@pytest.mark.parametrize(
    ("factor", "values"),
    [
        (lambda n: jnp.ones(n).sum(), [1, 2, 3]),
        (lambda n: 2.0 if n else 1.0, [0, 1, 2]),
        (lambda n: 2.0 if isinstance(n, int) else 1.0, [0, 1, 2]),
        (lambda n: n if type(n) is int else 1, [0, 1, 2]),
        (caught, [0, 1, 2]),
        (lambda n: 2**-n, [1, 0, 3]),
        (lambda n: 1e-12 * 10**n, [0, 1, 13]),
        (lambda n: n * n * n / 1e12, [1, 2, 10**4]),
        (lambda n: n / 2**40, [1, 2, 2**40]),
        (lambda name: 2.0 if name == "c" else 1.0, ["a", "b", "c"]),
        (lambda flag: 2.0 if flag is True else 1.0, [False, False, True]),
    ],
    ids=[
        "shape",
        "branch",
        "type",
        "exact type",
        "caught",
        "power",
        "tens",
        "overflow",
        "large",
        "name",
        "flag",
    ],
)
def test_a_leaf_whose_value_the_loss_needs_stays_static(factor, values):
    losses = counting(lambda w, batch: squares(w, batch[0]) * factor(batch[1]))
    batches = [(x, values[i % 3], i) for i, x in enumerate(PARTS)]
    H = hvp.Hessian.from_batches(lambda *x: losses(*x).mean(), W, Loader(batches))
    expected = scaled_by([factor(value) for _, value, _ in batches])
    assert error(H @ W, expected) < 1e-5
    calls = losses.calls
    assert error(H @ W, expected) < 1e-5
    assert losses.calls == calls
