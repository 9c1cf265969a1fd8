"""An operator on PyTorch's own products keeps the promises of any other."""

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.data import DataLoader, TensorDataset

import hvp
from tests.oracles import error
from tests.torch_models.reference import (
    SIZE,
    Through,
    V,
    X,
    Y,
    by_differences,
    exact_product,
    jacobian,
    loss,
    losses,
    network,
)

pytestmark = pytest.mark.filterwarnings("error", "ignore:The loss runs.*(Once|i0)")


def on_batch(model, batch):
    return loss(model, *batch)


def test_it_is_asked_for_wherever_an_operator_is_built():
    model, how = network(nn.Softplus()), {"method": "pytorch"}
    expected, batches = (
        exact_product(loss, model, V, X),
        list(zip(X.split(4), Y.split(4), strict=True)),
    )
    J, G = jacobian(model(X), model), jacobian(losses(model, (X, Y)), model)
    forward, squares = lambda m, b: m(b[0]), lambda z, b: z.square().sum() / 2
    cases = [
        (hvp.Hessian(loss, model, X, **how), expected),
        (hvp.Hessian.from_batches(on_batch, model, batches, **how), expected),
        (hvp.GaussNewton(forward, squares, model, (X, Y), **how), J.T @ J @ V),
        (
            hvp.GaussNewton.from_batches(forward, squares, model, batches, reduction="sum", **how),
            J.T @ J @ V,
        ),
        (hvp.EmpiricalFisher(losses, model, (X, Y), **how), G.T @ G @ V / 10),
        (hvp.EmpiricalFisher.from_batches(losses, model, batches, **how), G.T @ G @ V / 10),
        (hvp.Jacobian(forward, model, (X, Y), **how), J @ V),
    ]
    for A, product in cases:
        assert not A.traceable
        assert "PyTorch's double backward" in str(A.plan)
        assert error(A @ V, product) < 1e-5
    assert error(hvp.hvp(loss, model, V, X, precision="fast", **how), expected) < 1e-5
    with pytest.raises(TypeError, match="traceable is False"):
        jax.jit(lambda v: cases[0][0] @ v)(V)
    with pytest.raises(ValueError, match="needs params that are a PyTorch module"):
        hvp.Hessian(lambda w: w @ w, V, **how)


def step(model):
    loss(model).backward()
    torch.optim.SGD(model.parameters(), 1.0).step()


CHANGES = {
    "an optimizer's step": lambda model, x, gain: step(model),
    "through .data": lambda model, x, gain: [p.data.mul_(2) for p in model.parameters()],
    "the data": lambda model, x, gain: (x.normal_(), step(model)),
    "a closed-over tensor": lambda model, x, gain: gain.data.mul_(3),
    "training mode": lambda model, x, gain: (step(model), model.train()),
    "freezing": lambda model, x, gain: (step(model), model.requires_grad_(False)),
    "another dtype": lambda model, x, gain: model.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_is_a_snapshot(change):
    model = network(nn.Sequential(nn.Tanh(), nn.Dropout())).eval()
    x, gain = X.clone(), torch.tensor([2.0, 1.0])
    H = hvp.Hessian(lambda m, x: (m(x) * gain).sin().sum(), model, x, method="pytorch")
    before = H @ V
    CHANGES[change](model, x, gain)
    assert np.array_equal(H @ V, before)


def test_one_batch_runs_once_for_all_products():
    calls = []
    H = hvp.Hessian(lambda m: calls.append(None) or loss(m), network(), method="pytorch")
    calls.clear()
    assert hvp.eigsh(H, 2).ok
    assert not calls


def test_passes_are_compared():
    class Augmenting:
        def __iter__(self):
            return iter([(X + 1e-6 * torch.randn(10, 3), Y)])

    model, settings, x = network(), {"gain": 1.0}, X.clone()
    with pytest.raises(ValueError, match="data of batches changed"):
        hvp.Hessian.from_batches(on_batch, model, Augmenting(), method="pytorch") @ V
    H = hvp.Hessian.from_batches(
        lambda m, b: settings["gain"] * loss(m, *b), model, [(x, Y)], method="pytorch"
    )
    settings["gain"] = 2.0
    with pytest.raises(ValueError, match="loss changed between passes"):
        H @ V
    settings["gain"] = 1.0
    x.mul_(2)
    with pytest.raises(ValueError, match="data of batches changed"):
        H @ V


def test_a_trace_over_batches_has_the_data_s_error():
    loader = DataLoader(TensorDataset(X, Y), batch_size=2)
    own, translated = (
        hvp.trace(hvp.Hessian.from_batches(on_batch, network(), loader, method=method))
        for method in ("pytorch", "autodiff")
    )
    assert float(own.value) == pytest.approx(float(translated.value), rel=1e-4)
    assert float(own.data_stderr) == pytest.approx(float(translated.data_stderr), rel=1e-3)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(context, g):
        return g * context.saved_tensors[0].cos()


def margin(model, x):
    labels = torch.tensor([[0, -1]] * 10)
    return (
        nn.functional.multilabel_margin_loss(model(x), labels) + torch.special.i0(model(x)).mean()
    )


@pytest.mark.parametrize(
    ("function", "middle"), [(loss, Through(Once.apply)), (margin, None)], ids=["once", "missing"]
)
def test_without_a_second_derivative_it_says_so_at_once_and_differences_work(function, middle):
    model = network(middle)
    with pytest.raises(TypeError, match=r"second derivative.*method='finite_difference'"):
        hvp.Hessian(function, model, X)
    report = hvp.check(function, model, X)
    assert (report.ok, report.findings[0].topic) == (False, "second derivative")
    expected = by_differences(function, model, V, X)
    H = hvp.Hessian(function, model, X, method="finite_difference")
    assert error(H @ V, expected) < H.eps < 1e-2
    mask = {
        name: np.arange(p.numel()).reshape(p.shape) % 2 == 0 for name, p in model.named_parameters()
    }
    part = hvp.hvp(function, model, V[::2], X, method="finite_difference", wrt=mask)
    assert (
        error(part, by_differences(function, model, V * (np.arange(SIZE) % 2 == 0), X)[::2]) < 1e-3
    )
