"""Modules and data that are on the GPU themselves."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hvp
from tests.oracles import error, normal
from tests.torch_models.reference import V, X, Y, exact_product, loss, network

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::RuntimeWarning")]


def convolutional():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8)
    return nn.Sequential(*layers, nn.GELU(), nn.Flatten(), nn.Linear(128, 2))


@pytest.mark.parametrize("method", ["autodiff", "pytorch"])
def test_vectors_from_either_library_and_a_checkpoint(method):
    def function(model, x, y):
        return loss(lambda x: checkpoint(model, x, use_reentrant=False), x, y)

    model, x = convolutional(), torch.tensor(normal(0, 10, 1, 8, 8))
    v = normal(1, sum(p.numel() for p in model.parameters()))
    expected, state = exact_product(loss, model, v, x, Y), torch.cuda.get_rng_state()
    H = hvp.Hessian(function, model.cuda(), x.cuda(), Y.cuda(), method=method)
    for _ in range(3):
        assert error((H @ torch.tensor(v).cuda()).cpu(), expected) < 1e-4
        assert error(H @ v, expected) < 1e-4
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_a_parallel_wrapper_moves_its_inputs():
    expected = exact_product(loss, network(), V, X)
    H = hvp.Hessian(loss, nn.DataParallel(network().cuda()), X, Y.cuda())
    assert error(H @ V, expected) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_dropout(dtype):
    def function(model, x, y):
        with torch.autocast("cuda", dtype):
            return loss(model, x, y)

    data = X.cuda(), Y.cuda()
    found = hvp.Hessian(function, network().cuda(), *data) @ V
    assert error(found, exact_product(loss, network(), V, X)) < torch.finfo(dtype).eps
    with pytest.raises(ValueError, match="random numbers"):
        hvp.Hessian(function, network(nn.Dropout()).cuda(), *data)


@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.parametrize("method", ["autodiff", "pytorch"])
def test_a_16_bit_model_is_widened_in_the_threads_of_the_backward_pass(method, is_reentrant):
    def function(model, x, y):
        return loss(lambda x: checkpoint(model[1:], model[0](x), use_reentrant=is_reentrant), x, y)

    model, x = network().bfloat16(), X.bfloat16()
    expected = exact_product(loss, model, V, x)
    H = hvp.Hessian(function, model.cuda(), x.cuda(), Y.cuda(), method=method, precision="highest")
    assert error(H @ V, expected) < 1e-5
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


def test_a_recurrent_layer_and_influence():
    def losses(model, batch):
        return model(batch[0])[0].square().sum((1, 2))

    torch.manual_seed(0)
    model, x = nn.LSTM(3, 2, batch_first=True).cuda(), X.view(5, 2, 3).cuda()
    F = hvp.EmpiricalFisher(losses, model, (x,))
    scores = hvp.influence(
        np.eye(F.shape[0], dtype="f"), losses, model, (x,), (x,), damping=0.0
    ).scores
    assert np.trace(scores) == pytest.approx(-5 * np.trace(F.to_dense()), rel=1e-4)
