"""A checkpoint knows a PyTorch problem, whether it is translated or not."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import hvp
from tests.scaling.test_identity import X, Y, change, nudged

each_method = pytest.mark.parametrize("method", ["autodiff", "pytorch"])


def model_with(bias=0.0):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    model.bias.data += bias
    return model


def losses_with(decay=1e-3, act=torch.tanh):
    def losses(model, batch):
        fit = (act(model(batch[0])[:, 0]) - batch[1]) ** 2
        return 1000 * model.weight[0, 0] ** 2 + 1e-4 * fit + decay * model.weight.square().sum()

    return losses


def examples(x=X, y=Y):
    return torch.tensor(x), torch.tensor(y)


def loader(size=4, shuffle=True, **changes):
    return DataLoader(TensorDataset(*examples(**changes)), size, shuffle=shuffle)


@each_method
def test_one_batch(method):
    def build(bias=0.0, x=X, **changes):
        losses, batch = losses_with(**changes), examples(x)
        return hvp.Hessian(lambda m: losses(m, batch).mean(), model_with(bias), method=method)

    H = build()
    assert change(H, build()) is None
    assert "parameters" in change(H, build(bias=1e-4))
    for changes in ({"x": nudged(X)}, {"decay": 2e-3}, {"act": torch.sin}):
        assert "function" in change(H, build(**changes))


@pytest.mark.parametrize("method", [pytest.param("autodiff", marks=pytest.mark.system), "pytorch"])
def test_a_loader_that_shuffles(method):
    def build(batches, decay=1e-3):
        losses = losses_with(torch.tensor(decay))
        return hvp.Hessian.from_batches(
            lambda m, batch: losses(m, batch).mean(), model_with(), batches, method=method
        )

    H = build(loader())
    for batches in (loader(), list(loader()), loader(6)):
        assert change(H, build(batches)) is None
        assert "function" in change(H, build(batches, decay=2e-3))
    assert "data" in change(H, build(loader(y=np.roll(Y, 1))))


def test_a_backward_pass_of_its_own():
    def build(slope):
        class Act(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return x.clone()

            @staticmethod
            def backward(context, gradient):
                return slope * gradient

        losses = losses_with(act=Act.apply)
        return hvp.Hessian(lambda m: losses(m, examples()).mean(), model_with(), method="pytorch")

    assert change(build(1.0), build(1.0)) is None
    assert "function" in change(build(1.0), build(0.5))


def test_influence(tmp_path):
    def run(train, **changes):
        losses = losses_with(**changes)
        options = {"damping": 0.0, "checkpoint": tmp_path}
        return hvp.influence(np.eye(9), losses, model_with(), train, examples(), **options).scores

    with pytest.raises(ValueError, match="train draws its examples at random"):
        run(loader())
    assert (run(loader(shuffle=False)) == run(loader(shuffle=False))).all()
    with pytest.raises(ValueError, match="another run"):
        run(loader(shuffle=False), decay=2e-3)
