"""`KFAC` of PyTorch modules, against curvlinops and against the Gauss-Newton matrix."""

import copy
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import hvp
from tests.oracles import error, normal
from tests.torch_models.reference import Cube, Through

Y = torch.arange(60) % 3


def dense():
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)), (5,)


def convolutional():
    first, second = nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(3, 2, 2, stride=2)
    layers = first, nn.ReLU(), nn.MaxPool2d(2), second, nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers), (2, 8, 8)


def built(network):
    torch.manual_seed(0)
    model, shape = network()
    return model, torch.tensor(normal(0, len(Y), *shape))


def forward(model, batch):
    return model(batch[0])


def criterion(logits, batch):
    return F.cross_entropy(logits, batch[1])


@pytest.mark.parametrize("corrected", [False, True], ids=["KFAC", "EKFAC"])
@pytest.mark.parametrize("network", [dense, convolutional])
def test_it_equals_curvlinops(network, corrected):
    if not os.environ.get("HVP_REQUIRE_TORCH"):
        pytest.importorskip("curvlinops")
    import curvlinops

    model, x = built(network)
    wide = copy.deepcopy(model).double()
    peer = (curvlinops.EKFACLinearOperator if corrected else curvlinops.KFACLinearOperator)(
        wide,
        nn.CrossEntropyLoss(),
        list(wide.parameters()),
        [(x.double(), Y)],
        fisher_type="type-2",
    )
    expected = (peer @ torch.eye(peer.shape[0], dtype=torch.float64)).detach().numpy()
    K = hvp.KFAC(forward, criterion, model, (x, Y), corrected=corrected, precision="highest")
    assert error(K.to_dense(), expected) < 1e-4


def test_a_loader_gives_the_matrix_of_all_data():
    model, x = built(dense)
    whole = hvp.KFAC(forward, criterion, model, (x, Y), precision="highest")
    loader = DataLoader(TensorDataset(x, Y), batch_size=25, shuffle=True)
    K = hvp.KFAC.from_batches(forward, criterion, model, loader, precision="highest")
    assert error(K.to_dense(), whole.to_dense()) < 1e-4
    assert dict(K.plan.leaves)["0.weight"] == "dense 5 ⊗ 4"
    assert isinstance(K.inverse(damping=1.0) @ torch.ones(K.shape[0]), torch.Tensor)


@pytest.mark.parametrize(("tokens", "batch_first"), [(5, True), (4, False)])
def test_a_transformer_encoder_layer_keeps_the_trace_of_each_block(tokens, batch_first):
    def pooled(model, x):
        return model(x).mean(1) if batch_first else model(x.transpose(0, 1)).mean(0)

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=batch_first)
    model, x = (
        nn.Sequential(layer, nn.Linear(4, 1)),
        torch.randn(4, 1, 4) + torch.randn(4, tokens, 4),
    )
    K = hvp.KFAC(pooled, lambda out, x: out.square().sum() / 2, model, x, precision="highest")
    wide = copy.deepcopy(model).double()
    leaves = list(wide.parameters())
    rows = [torch.autograd.grad(y, leaves, retain_graph=True) for y in pooled(wide, x.double())]
    expected = np.sum([[g.square().sum().item() for g in row] for row in rows], 0)
    owners = np.repeat(range(len(leaves)), [leaf.numel() for leaf in leaves])
    np.testing.assert_allclose(np.bincount(owners, np.diag(K.to_dense())), expected, rtol=1e-3)
    assert "group" not in str(K.plan)


def test_a_module_without_a_translation_is_refused():
    model = nn.Sequential(nn.Linear(5, 3), Through(Cube.apply))
    with pytest.raises(TypeError, match=r"KFAC needs.*Cube"):
        hvp.KFAC(forward, criterion, model, (built(dense)[1], Y))


@pytest.mark.system
@pytest.mark.slow
def test_distilgpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokens = torch.tensor(np.random.default_rng(0).integers(0, 5000, (4, 16)))

    def logits(model, tokens):
        return model(tokens).logits

    def next_token(logits, tokens):
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    K = hvp.KFAC(logits, next_token, model, tokens, largest_factor=1024, samples=1)
    treatments = dict(K.plan.leaves)
    assert treatments["transformer.h.5.attn.c_proj.weight"] == "dense 768 ⊗ 768"
    assert treatments["transformer.wte.weight"].endswith("50257 diagonal ⊗ 768, used 2 times")
    # In the last bias, the trace of Gauss-Newton is the variance of the predicted embedding.
    with torch.no_grad():
        p, table = logits(model, tokens)[:, :-1].softmax(-1), model.lm_head.weight
        expected = (p @ table.square().sum(1) - (p @ table).square().sum(-1)).mean().item()
    last = hvp.KFAC(logits, next_token, model, tokens, wrt="ln_f.bias").to_dense()
    assert np.trace(last) == pytest.approx(expected, rel=0.05)
