"""`sharding` for PyTorch's modules, on four virtual devices."""

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

import hvp  # noqa: E402
from hvp._problems.torch.problem import _BoundBatches  # noqa: E402
from hvp._problems.torch.translation import Translation  # noqa: E402
from hvp._runtime import tensors  # noqa: E402
from tests.oracles import error, flat  # noqa: E402
from tests.scaling import modules  # noqa: E402
from tests.scaling.modules import BATCHES, by_rows, loss, network  # noqa: E402
from tests.scaling.networks import AUTO, EXPLICIT, Loader  # noqa: E402


@pytest.fixture(autouse=True)
def tied_to_one_device(monkeypatch):
    """A tensor on a GPU becomes an array that is committed to that GPU."""
    send = tensors._from_host
    device = jax.devices("cpu")[0]
    monkeypatch.setattr(tensors, "_from_host", lambda x: jax.device_put(send(x), device))


@pytest.mark.parametrize(("wrap", "kind"), [(list, EXPLICIT), (Loader, AUTO)])
def test_the_batches_are_split_and_the_matrix_is_that_of_all_tokens(wrap, kind, monkeypatch):
    rows, read = set(), _BoundBatches.read

    def noted(problem):
        for batch in read(problem):
            tokens = batch.arrays[0]
            rows.add((len(tokens), tokens.sharding.shard_shape(tokens.shape)[0]))
            yield batch

    monkeypatch.setattr(_BoundBatches, "read", noted)
    H = hvp.Hessian.from_batches(loss, network(), wrap(BATCHES), sharding=by_rows(kind))
    expected = modules.dense()
    modules.assert_is(H, expected)
    assert rows == {(4, 1), (3, 3)}
    assert "padded" in str(H.plan)
    b, damping = torch.ones(len(expected)), torch.linspace(3, 4, len(expected))
    x = np.linalg.solve(expected + np.diag(damping.numpy()), b.numpy())
    assert error(hvp.cg(H, b, damping=damping).x, x) < 2e-4


def test_a_wrong_translation_is_noticed_and_pytorch_gives_the_whole_sum(monkeypatch):
    call = Translation.__call__
    monkeypatch.setattr(Translation, "__call__", lambda *x: [1.01 * y for y in call(*x)])
    hvp.clear_caches()
    with pytest.warns(RuntimeWarning, match="Sharding is not used.*its translation's value is off"):
        H = hvp.Hessian.from_batches(loss, network(), BATCHES, sharding=by_rows())
    hvp.clear_caches()
    modules.assert_is(H, modules.dense())


def test_a_loss_without_a_translation_gives_the_whole_sum():
    with pytest.warns(RuntimeWarning, match="Sharding is not used.*Square"):
        H = hvp.Hessian.from_batches(modules.untranslatable, network(), BATCHES, sharding=by_rows())
    modules.assert_is(H, modules.dense(modules.untranslatable))


def forward(model, batch):
    return model(batch[0])


def criterion(outputs, batch):
    return torch.nn.functional.mse_loss(outputs, batch[1])


def losses(model, batch):
    return (forward(model, batch) - batch[1]).square().mean(1)


@pytest.mark.system
def test_influence_and_kfac_are_those_of_one_device():
    model, random = network()[1:], torch.Generator().manual_seed(0)
    batches = [[torch.randn(4, n, generator=random) for n in (4, modules.WORDS)] for _ in range(2)]

    def results(sharding):
        G = hvp.GaussNewton.from_batches(forward, criterion, model, batches, sharding=sharding)
        K = hvp.KFAC.from_batches(forward, criterion, model, batches, sharding=sharding)
        found = hvp.influence(G, losses, model, batches, batches, damping=0.1)
        return found.scores, K @ np.ones(K.shape[0], np.float32)

    for found, expected in zip(results(by_rows()), results(None), strict=True):
        assert error(flat(found), flat(expected)) < 2e-4
