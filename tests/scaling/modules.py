"""A PyTorch model of padded text, and its dense float64 Hessian. Other processes import this."""

import copy

import jax
import numpy as np
import torch
from torch import nn

from tests.oracles import error, normal

WORDS, IGNORED = 7, -1


def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(WORDS, 4), nn.Tanh(), nn.Linear(4, WORDS))


def loss(model, batch):
    logits = model(batch["tokens"]).flatten(0, 1) * torch.tensor([1.0, 2, 1, 3, 1, 2, 1])
    return nn.functional.cross_entropy(logits, batch["labels"].flatten(), ignore_index=IGNORED)


def batch_of(seed, rows, length=5):
    """Its rows end at random places."""
    random = np.random.default_rng(seed)
    tokens, labels = torch.from_numpy(random.integers(0, WORDS, (2, rows, length)))
    is_real = torch.from_numpy(np.arange(length) < random.integers(1, length + 1, (rows, 1)))
    return {"tokens": tokens, "labels": labels.where(is_real, IGNORED)}


# One is padded to the others' length, and one does not split over four devices.
BATCHES = [batch_of(0, 4), batch_of(1, 4), batch_of(2, 4, length=3), batch_of(3, 3), batch_of(4, 4)]


class Square(torch.autograd.Function):
    """It has no translation."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


def untranslatable(model, batch):
    return loss(model, batch) + Square.apply(model[2].bias).sum()


def dense(function=loss):
    """By PyTorch's own double backward, with all tokens in one batch."""
    model = copy.deepcopy(network()).double()
    whole = {name: torch.cat([x[name].flatten() for x in BATCHES])[None] for name in BATCHES[0]}
    params = list(model.parameters())

    def gradient(value):
        found = torch.autograd.grad(value, params, create_graph=True, materialize_grads=True)
        return nn.utils.parameters_to_vector(found)

    return torch.stack(list(map(gradient, gradient(function(model, whole))))).detach().numpy()


def by_rows(kind=jax.sharding.AxisType.Auto):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",), (kind,))
    return jax.NamedSharding(mesh, jax.P("data"))


def assert_is(H, expected):
    v = normal(0, len(expected))
    product = H @ torch.from_numpy(np.array(v))
    assert error(product.numpy(), expected @ np.float64(v)) < 1e-5
