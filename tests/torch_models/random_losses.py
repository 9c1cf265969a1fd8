"""Small modules and losses drawn from all that a translation could get wrong.

Each choice is a pair: the spelling that a user might write, and one of the same function that
PyTorch's double backward gets right in float64.
"""

import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from tests.torch_models.reference import Cube

WIDTH, CLASSES = 4, 3


def same(function):
    return function, function


def layer_norm(h):
    centred = h - h.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 0.1).rsqrt()


ACTIVATIONS = {
    **{f.__name__: same(f) for f in (torch.tanh, torch.sin, F.relu, F.gelu, F.silu, F.softplus)},
    **{f.__name__: same(f) for f in (F.elu, F.celu, F.hardtanh, F.leaky_relu, F.hardswish)},
    "clamp": same(lambda h: h.clamp(min=0) ** 2 + h.clamp(-1, 1)),
    "maximum": same(lambda h: torch.maximum(h, h.flip(-1)).sin()),
    "layer norm": (lambda h: F.layer_norm(h, (WIDTH,), eps=0.1), layer_norm),
    "straight through": same(lambda h: (h + (h.sin() - h).detach()) ** 2),
    "in place": same(lambda h: h.clone().mul_(h).add_(1).log()),
    "attention": same(lambda h: F.scaled_dot_product_attention(h[None], h[None], h[None])[0]),
    "a branch": same(lambda h: h.sin() if h.sum() > 0.01 else h.cos()),
    "its own backward": (Cube.apply, lambda h: h**3),
}


def counted(y):
    return y[y >= 0]


def targets(z, y):
    return F.one_hot(y.clamp(min=0), CLASSES).to(z) * (y[:, None] > 0) * 0.7


def total(z, y):
    return F.cross_entropy(z, y, reduction="sum")


def alignments(z, y):
    """CTC of the label 1 over three steps, as a sum over its paths."""
    scores = z[:3].log_softmax(1)
    paths = [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (0, 1, 1), (1, 1, 1)]
    return -torch.stack([scores[[0, 1, 2], path].sum() for path in paths]).logsumexp(0)


def squared_distances(z):
    return (z[:, None] - z).square().sum(-1)


FITS = {
    "cross-entropy": same(F.cross_entropy),
    "by a count of labels": same(lambda z, y: total(z, y) / len(counted(y))),
    "by a count of classes": same(lambda z, y: total(z, y) / len(y.unique())),
    "labels through a list": same(lambda z, y: total(z, torch.tensor(list(y)))),
    "selected rows": same(lambda z, y: F.cross_entropy(z[y >= 0], counted(y))),
    "hashed labels": same(lambda z, y: F.cross_entropy(z, (y + 2001) * 1073741 % CLASSES)),
    "huber": same(lambda z, y: F.huber_loss(z, targets(z, y))),
    "smooth l1": same(lambda z, y: F.smooth_l1_loss(z, targets(z, y), beta=0.5)),
    "logistic": same(lambda z, y: F.binary_cross_entropy_with_logits(z, targets(z, y))),
    "a squared norm": (
        lambda z, y: (z - targets(z, y)).norm(dim=1).square().mean(),
        lambda z, y: (z - targets(z, y)).square().sum(1).mean(),
    ),
    "a kernel": (
        lambda z, y: torch.cdist(z, z).square().neg().exp().mean(),
        lambda z, y: squared_distances(z).neg().exp().mean(),
    ),
    "pairs": (
        lambda z, y: (torch.pdist(z) ** 2).log1p().sum(),
        lambda z, y: squared_distances(z).log1p().sum() / 2,
    ),
    "ctc": (
        lambda z, y: F.ctc_loss(z[:3].log_softmax(1), torch.tensor([1]), (3,), (1,)),
        alignments,
    ),
}


def slope(f, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x).sum(), x, create_graph=True)[0], x


def curvature(f, x):
    first, x = slope(f, x)
    (second,) = torch.autograd.grad(first.sum() + 0 * x.sum(), x, create_graph=True)
    return second.square().mean()


PENALTIES = {
    "none": same(lambda f, x, params: 0),
    "weight decay": (
        lambda f, x, params: sum(p.norm() ** 2 for p in params) / 10,
        lambda f, x, params: sum(p.square().sum() for p in params) / 10,
    ),
    "slope": same(lambda f, x, params: slope(f, x)[0].square().mean()),
    "curvature": same(lambda f, x, params: curvature(f, x)),
    "torch.func": (
        lambda f, x, params: torch.func.grad(lambda z: f(z).sum())(x).square().mean(),
        lambda f, x, params: slope(f, x)[0].square().mean(),
    ),
}


@dataclass
class Case:
    names: list[str]
    model: Any
    batches: list[Any]
    way: str

    def loss(self, model, batch, spelling=0):
        first, second, fit, penalty = (
            table[name][spelling]
            for table, name in zip(
                (ACTIVATIONS, ACTIVATIONS, FITS, PENALTIES), self.names, strict=False
            )
        )

        def f(x):
            return model[2](second(model[1](first(model[0](x)))))

        x, y = batch
        return fit(f(x), y) + penalty(f, x, list(model.parameters()))

    def oracle(self, model, batch):
        return self.loss(model, batch, spelling=1)


def draw(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    names = [choose(list(table)) for table in (ACTIVATIONS, ACTIVATIONS, FITS, PENALTIES)]
    weights = choose(["fresh", "trained", "trained", "zero biases", "a zero head", "all zero"])
    model = nn.ModuleList([nn.Linear(3, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)])
    way = choose(["hvp", "one batch", "a list", "a list", "a loader", "pytorch"])
    batches = []
    for size in [5] if way in ("hvp", "one batch") else [5, 5, choose([4, 5])]:
        x, y = torch.randn(size, 3), torch.randint(CLASSES, (size,))
        x[size - choose([0, 0, 1]) :] = 0
        y[size - choose([0, 1, 2]) :] = -100
        batches.append((x, y))
    case = Case([*names, weights], model, batches, way)
    zeroed = {
        "zero biases": [layer.bias for layer in model],
        "a zero head": model[2].parameters(),
        "all zero": model.parameters(),
    }
    for p in zeroed.get(weights, []):
        nn.init.zeros_(p)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for step in range(40 * (weights == "trained")):
        optimizer.zero_grad()
        case.oracle(model, batches[step % len(batches)]).backward()
        optimizer.step()
    return case
