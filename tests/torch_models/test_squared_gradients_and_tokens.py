"""Diagonals, factors and tokens' scores of PyTorch modules, against PyTorch's float64 gradients."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import hvp
from hvp._problems.torch import examples
from tests.oracles import error
from tests.torch_models.reference import Cube, Through

TOKENS = torch.randint(6, (7, 5), generator=torch.Generator().manual_seed(0))


def trained(activation):
    torch.manual_seed(0)
    layers = nn.Embedding(6, 4), nn.LayerNorm(4), nn.Linear(4, 4), Through(activation)
    model = nn.Sequential(*layers, nn.Linear(4, 6))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        summed(model, [TOKENS]).mean().backward()
        optimizer.step()
    return model


def forward(model, batch):
    return model(batch[0][:, :-1])


def of_tokens(model, batch):
    return F.cross_entropy(forward(model, batch).mT, batch[0][:, 1:], reduction="none")


def summed(model, batch):
    return of_tokens(model, batch).sum(1)


def first_logit(model, batch):
    return forward(model, batch)[:, 0, 0]


def jacobian(function, model, tokens):
    wide = copy.deepcopy(model).double()
    values = function(wide, [tokens])
    rows = (torch.autograd.grad(x, wide.parameters(), retain_graph=True) for x in values.flatten())
    flat = torch.stack([torch.cat([x.flatten() for x in row]) for row in rows])
    return flat.reshape(*values.shape, -1).numpy()


def test_diagonals_are_exact():
    def criterion(logits, batch):
        return F.cross_entropy(logits.mT, batch[0][:, 1:])

    model = trained(torch.tanh)
    found = hvp.diagonal(hvp.EmpiricalFisher(summed, model, [TOKENS]))
    assert (found.products, np.any(found.stderr)) == (1, False)
    assert error(found.value, np.mean(jacobian(summed, model, TOKENS) ** 2, 0)) < 1e-5

    loader = DataLoader(TensorDataset(TOKENS[:6]), batch_size=3, shuffle=True)
    found = hvp.diagonal(hvp.GaussNewton.from_batches(forward, criterion, model, loader))
    J = jacobian(forward, model, TOKENS[:6])
    chances = forward(model, [TOKENS[:6]]).double().softmax(-1).numpy(force=True)[..., None]
    spread = (chances * (J - (chances * J).sum(2, keepdims=True)) ** 2).sum(2)
    assert (found.products, np.any(found.stderr)) == (24, False)
    assert error(found.value, spread.mean((0, 1))) < 1e-5


def test_factors_are_named_and_laid_out_as_the_module_is():
    model = trained(torch.tanh)
    K = hvp.KFAC(forward, lambda out, _: out.square().mean(), model, [TOKENS], corrected=False)
    layer, inputs = K.factors["4.weight"], model[:4](TOKENS[:, :-1]).flatten(0, 1).detach()
    assert error(layer.inputs, inputs.T @ inputs / len(inputs)) < 1e-5
    assert model[4].weight.ravel()[layer.indices].equal(model[4].weight.T)


def branching(x):
    return x.tanh() if x.isfinite().all() else x


@pytest.mark.parametrize("activation", [torch.tanh, branching, Cube.apply])
def test_scores_for_each_token(activation):
    """The second reads values, with too few examples to compile. The third has its own backward."""
    model, train, test = trained(activation), [(TOKENS[:2, :3],), (TOKENS[2:5],)], TOKENS[5:]
    short, long = (jacobian(of_tokens, model, *batch) for batch in train)
    gradients = np.concatenate([np.pad(short, [(0, 0), (0, 2), (0, 0)]), long])
    expected = -np.einsum("ip,jtp->ijt", jacobian(first_logit, model, test), gradients) / 2
    identity = np.eye(gradients.shape[2], dtype=np.float32)
    slower = pytest.warns(RuntimeWarning, match="one gradient at a time")
    with slower if activation == Cube.apply else contextlib.nullcontext():
        found = hvp.influence(
            identity, of_tokens, model, train, (test,), damping=1.0, test_losses=first_logit
        )
        own = hvp.influence(identity, of_tokens, model, train[1], "self", damping=1.0)
    assert error(found.scores, expected) < 1e-4
    assert error(own.scores, -np.einsum("jsp,jtp->jt", long, long) / 2) < 1e-4


def masked_losses(model, batch):
    """As Hugging Face's models do, it skips a mask that hides nothing."""
    hidden = model[:4](batch[0])
    if not batch[1].all():
        hidden = hidden * batch[1][..., None]
    return model[4](hidden.mean(1)).square().sum(1)


def losses_that_stop(model, batch):
    """The examples differ only in their derivatives, and those that do are never recorded."""
    pairs = zip(masked_losses(model, batch), batch[1], strict=True)
    return torch.stack([x.detach() if mask.sum() == 4 else x for x, mask in pairs])


@pytest.mark.parametrize("losses", [masked_losses, losses_that_stop])
def test_padded_batches_are_taken_whole_if_pytorch_agrees(monkeypatch, losses):
    monkeypatch.setattr(examples, "_WORTH_A_GUESS", 1)
    model, batch = trained(torch.tanh), (TOKENS, torch.arange(5) < 5 - torch.arange(7)[:, None] % 3)
    J = jacobian(lambda m, _: losses(m, batch), model, TOKENS)
    slower = pytest.warns(RuntimeWarning, match="other results")
    if losses is masked_losses:
        monkeypatch.delattr(examples.TorchGradients, "_of_one")
    with contextlib.nullcontext() if losses is masked_losses else slower:
        found = hvp.influence(np.eye(J.shape[1], dtype="f"), losses, model, batch, batch, damping=1)
    assert error(found.scores, -J @ J.T / 2) < 1e-4


def test_a_wrong_result_is_refused_by_the_name_of_its_function():
    model = trained(torch.tanh)
    identity = np.eye(sum(x.numel() for x in model.parameters()), dtype=np.float32)
    with pytest.raises(TypeError, match=r"test_losses must return one loss .*\(7, 4, 6\)"):
        hvp.influence(identity, summed, model, (TOKENS,), "self", damping=1.0, test_losses=forward)


def test_a_branch_on_an_examples_own_loss_is_not_guessed():
    def losses(w, batch):
        each = (batch[0] @ w - batch[1]) ** 2
        return torch.stack([loss.detach() if loss < 1e-3 else loss for loss in each])

    torch.manual_seed(0)
    w, x, residuals = torch.randn(4, requires_grad=True), torch.randn(200, 4), torch.ones(200)
    residuals[50] = 1e-3
    y = x @ w.detach() - residuals
    with pytest.warns(RuntimeWarning, match="may branch"):
        found = hvp.influence(
            np.eye(4, dtype=np.float32), losses, w, (x, y), (x[:2], y[:2]), damping=1
        )
    assert not found.scores[:, 50].any()
    assert found.scores[:, 49].all()
