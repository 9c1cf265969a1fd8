"""Losses that differentiate inside, square a root, or lack a double backward in PyTorch."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import hvp
from tests.compiler.cases import quick_and_system
from tests.oracles import error, normal
from tests.torch_models.reference import (
    V,
    X,
    assert_translated,
    by_differences,
    exact_product,
    loss,
    network,
    products_of,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def physics(model, x):
    x.requires_grad_()
    u = model(x)
    first = slope(u, x)
    return (slope(first[:, 0], x)[:, 0] + u[:, 0] * first[:, 1]).square().mean()


def penalty(model, x):
    x = x.clone().requires_grad_()
    return ((slope(model(x), x).flatten(1).norm(dim=1) - 1) ** 2).mean()


def by_backward(model, x):
    x = x.clone().requires_grad_()
    with warnings.catch_warnings(action="ignore"):
        model(x).sum().backward(create_graph=True, inputs=[x])
    return x.grad.square().mean()


def forces(model, x):
    x = x.clone().requires_grad_()
    pairs = torch.triu_indices(len(x), len(x), 1)
    gaps = x[pairs[0]] - x[pairs[1]]
    energy = model(gaps / (1 + gaps.norm(dim=1, keepdim=True)))
    return (slope(energy, x) + x.detach()).square().mean()


def a_step_of_descent(model, x):
    steps = torch.autograd.grad(loss(model, x), list(model.parameters()), create_graph=True)
    moved = {name: p - g for (name, p), g in zip(model.named_parameters(), steps, strict=True)}
    return loss(lambda x: torch.func.functional_call(model, moved, x), x)


def a_constant_slope(model, x):
    x = x.clone().requires_grad_()
    return loss(model, x + torch.autograd.grad(model(x).sum(), x)[0])


def func(transform):
    return lambda model, x: torch.func.vmap(transform(lambda z: model(z).sum()))(x).square().mean()


def critic():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3, 2, 1), nn.Softplus(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(2, 1)
    return nn.Sequential(nn.Unflatten(1, (1, 3, 3)), *layers)


INSIDE = {
    "physics": (physics, network),
    "a gradient penalty": (penalty, lambda: network(nn.SiLU())),
    "torch.func.grad": (func(torch.func.grad), network),
    "a layer norm": (penalty, lambda: network(nn.Sequential(nn.LayerNorm(4), nn.GELU()))),
    "backward": (by_backward, network),
    "forces": (forces, lambda: network(nn.Softplus())),
    "a step of descent": (a_step_of_descent, network),
    "torch.func.jacfwd": (func(torch.func.jacfwd), network),
    "torch.func.hessian": (func(torch.func.hessian), network),
    "a recurrent critic": (
        lambda m, x: penalty(lambda x: m(x)[0], x[:3]),
        lambda: torch.manual_seed(0) and nn.GRU(3, 2),
    ),
    "a critic": (lambda m, x: penalty(m, x[:9].reshape(3, 9)), critic),
}


@pytest.mark.parametrize("name", quick_and_system(list(INSIDE)[:4], list(INSIDE)[4:]))
def test_a_loss_that_differentiates_inside(name):
    function, build = INSIDE[name]
    model, x = build(), X.clone()
    H = hvp.Hessian(function, model, x)
    v = normal(0, H.shape[0])
    assert H.traceable
    assert not x.requires_grad
    expected = by_differences(function, model, v, x)
    assert error(H @ v, expected) < 1e-4
    assert error(hvp.hvp(function, model, v, x, method="pytorch"), expected) < 1e-4


def test_a_slope_without_a_graph_is_a_constant():
    assert_translated(a_constant_slope, network(), X)


def norms(model):
    return [p.norm() for p in model.parameters()]


def squares(model):
    return sum((p * p).sum() for p in model.parameters())


SQUARES = {
    "norm ** 2": (lambda m: sum(x**2 for x in norms(m)), squares),
    "abs": (lambda m: sum(p.abs().pow(2).sum() for p in m.parameters()), squares),
    "stacked and scaled": (lambda m: (torch.stack(norms(m)) / 2).square().sum() * 4, squares),
    "times itself": (lambda m: sum(x * x for x in norms(m)), squares),
    "a norm of norms": (lambda m: torch.stack(norms(m)).norm(), lambda m: squares(m).sqrt()),
    "along an axis": (
        lambda m: torch.linalg.vector_norm(m[0].bias.view(2, 2), dim=-1).pow(2).sum(),
        lambda m: m[0].bias.square().sum(),
    ),
    "pairs": (
        lambda m: torch.pdist(m[0].bias.view(2, 2)).square().sum(),
        lambda m: (m[0].bias[:2] - m[0].bias[2:]).square().sum(),
    ),
    "cdist": (
        lambda m: (torch.cdist(m[0].bias.view(2, 2), m[2].bias[None]) ** 2).sum(),
        lambda m: (m[0].bias.view(2, 2) - m[2].bias).square().sum(),
    ),
    "std": (lambda m: m[0].bias.std() ** 2, lambda m: m[0].bias.var()),
    "a distance": (
        lambda m: torch.dist(m[0].weight, m[0].weight.detach()) ** 2,
        lambda m: m[0].weight.square().sum(),
    ),
}


def with_zero_biases():
    model = network()
    for layer in model[::2]:
        nn.init.zeros_(layer.bias)
    return model


@pytest.mark.parametrize("method", ["autodiff", "pytorch"])
@pytest.mark.parametrize("name", SQUARES)
def test_the_square_of_a_root_is_smooth_at_zero(name, method):
    model, (rooted, plain) = with_zero_biases(), SQUARES[name]
    assert error(hvp.hvp(rooted, model, V, method=method), exact_product(plain, model, V)) < 1e-5


def radial(model, x):
    r = model(x).norm(dim=1)
    return slope(r**2 + r.sin(), r).square().mean()


def listed(model, x):
    parts = [model(x).norm(), model[0].weight.norm()]
    stacked = torch.stack(parts)
    parts.clear()
    return stacked.square().sum()


AS_WRITTEN = {
    "a slope in the root": radial,
    "a list that changes": listed,
    "narrow integers": lambda m, x: (m(x).abs() * torch.tensor([200, 3]).byte()).square().mean(),
    "a root from outside a checkpoint": lambda m, x: checkpoint(
        lambda r: (r**2).sin().sum(), m(x).relu().abs(), use_reentrant=False
    ),
    "points far from the origin": lambda m, x: (
        torch.cdist(m(x).repeat(3, 1) / 9 + 10, x[:3, :2] / 8 + 10).square().sqrt().mean()
    ),
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_no_spelling_changes_a_function_that_pytorch_gets_right(name):
    found = hvp.hvp(AS_WRITTEN[name], network(), V, X, method="pytorch")
    assert error(found, by_differences(AS_WRITTEN[name], network(), V, X)) < 1e-3


def test_a_slope_in_a_norm_that_is_zero_is_refused():
    with pytest.raises(ValueError, match="differentiates in a norm that is zero"):
        hvp.Hessian(radial, with_zero_biases(), 0 * X)


def test_a_root_that_is_changed_in_place_is_forgotten():
    assert_translated(lambda m: m[0].weight.abs().add_(1).square().sum(), network())


def test_another_smooth_function_of_a_norm_at_zero_is_never_finite_and_wrong():
    with pytest.warns(RuntimeWarning, match="another second derivative in '0.bias'"):
        H = hvp.Hessian(lambda m: m[0].bias.norm().cosh(), with_zero_biases())
    assert not hvp.check(lambda m: m[0].bias.norm().cosh(), with_zero_biases()).ok
    assert (H @ torch.tensor(V)).isnan().any()


def test_a_masked_row_of_zeros_under_a_norm_does_no_harm():
    model, x = with_zero_biases(), torch.cat([X, 0 * X[:1]])
    H = hvp.Hessian(lambda m, x: F.normalize(m(x))[:-1].sin().sum(), model, x)
    assert (
        error(H @ V, exact_product(lambda m: F.normalize(m(X.double())).sin().sum(), model, V))
        < 1e-4
    )


def speech(model, x):
    scores = model(x.view(5, 2, 3)).log_softmax(-1)
    return F.ctc_loss(scores, torch.tensor([[1, 1], [1, 0]]), (5, 4), (2, 1))


NO_DOUBLE_BACKWARD = {
    "ctc": speech,
    "pdist": lambda m, x: (torch.pdist(m(x)) + 0.5).pow(-2).mean(),
    "cdist": lambda m, x: torch.cdist(m(x), m(x), 3).neg().exp().mean(),
}


@pytest.mark.parametrize("name", NO_DOUBLE_BACKWARD)
def test_functions_that_pytorch_cannot_differentiate_twice(name):
    model, function = network(), NO_DOUBLE_BACKWARD[name]
    expected, H = by_differences(function, model, V, X), hvp.Hessian(function, model, X)
    assert H.traceable
    assert error(H @ V, expected) < 1e-4
    assert error(hvp.hvp(function, model, V, X, method="pytorch"), expected) < 1e-4
    if name == "ctc":
        assert any(x.primitive.name == "scan" for x in H._source._linear_part.program.graph.walk())


def test_a_spelling_holds_inside_a_checkpoint():
    def function(model, x):
        return checkpoint(lambda h: h.norm() ** 2 * h.sin(), model(x), use_reentrant=False).mean()

    found = hvp.hvp(function, network(), V, X, method="pytorch")
    assert error(found, by_differences(function, network(), V, X)) < 1e-5


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("is_calibrated", [True, False])
def test_quantization_aware_training(is_calibrated):
    model = nn.Sequential(quantization.QuantStub(), *network(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    model = quantization.prepare_qat(model)
    if is_calibrated:
        model(X)
        model.apply(quantization.disable_observer)
    before, H = copy.deepcopy(model), hvp.Hessian(loss, model, X)
    assert H.traceable
    torch.testing.assert_close(model.state_dict(), before.state_dict())
    assert error(H @ V, products_of(loss, before, X)(V)) < 1e-5


@pytest.mark.parametrize("is_sorted", [True, False])
def test_packed_sequences(is_sorted):
    def function(model, x, lengths):
        packed = rnn.pack_padded_sequence(model[0](x), lengths, True, enforce_sorted=is_sorted)
        outputs, counts = rnn.pad_packed_sequence(model[1](packed)[0], batch_first=True)
        return (outputs.sum(1) / counts[:, None]).square().sum()

    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(3, 2), nn.GRU(2, 2)])
    lengths = torch.tensor([3, 2, 1] if is_sorted else [1, 3, 2])
    assert_translated(function, model, X[:9].view(3, 3, 3), lengths)
