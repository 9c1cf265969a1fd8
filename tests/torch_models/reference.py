"""PyTorch's own double backward in float64, which shares no code with hvp."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import hvp
from tests.oracles import error, normal


def counted(model):
    return [x for x in model.parameters() if x.requires_grad]


def doubled(tree):
    if isinstance(tree, torch.Tensor):
        return tree.double() if tree.is_floating_point() else tree
    if isinstance(tree, dict):
        return {name: doubled(x) for name, x in tree.items()}
    return type(tree)(map(doubled, tree)) if isinstance(tree, list | tuple) else tree


def flat_gradient(value, params, **options):
    found = torch.autograd.grad(value, params, materialize_grads=True, **options)
    return parameters_to_vector(x.to_dense().contiguous() for x in found)


def products_of(loss, model, *args):
    params = counted(model)
    with sdpa_kernel(SDPBackend.MATH):
        gradient = flat_gradient(loss(model, *args), params, create_graph=True)

    def multiply(v):
        along = gradient @ torch.tensor(np.asarray(v).ravel(), dtype=gradient.dtype)
        return flat_gradient(along, params, retain_graph=True).numpy()

    return multiply


def exact_product(loss, model, v, *args):
    return products_of(loss, copy.deepcopy(model).double(), *doubled(args))(v)


def assert_translated(loss, model, *args, most=1e-4):
    H = hvp.Hessian(loss, model, *args)
    assert H.traceable, H.plan.notes
    v = normal(0, H.shape[0])
    assert error(H @ v, exact_product(loss, model, v, *args)) < most
    return H


def over_batches(loss, model, v, batches, weights):
    terms = [w * exact_product(loss, model, v, x) for x, w in zip(batches, weights, strict=True)]
    return sum(terms) / sum(weights)


def by_differences(loss, model, v, *args, step=1e-6):
    """Central differences of the float64 gradient, for where the double backward is wrong."""

    def gradient(shift):
        moved = copy.deepcopy(model).double()
        start = parameters_to_vector(counted(moved))
        vector_to_parameters(start + shift * torch.tensor(v).double(), counted(moved))
        with sdpa_kernel(SDPBackend.MATH):
            return flat_gradient(loss(moved, *doubled(args)), counted(moved)).numpy()

    return (gradient(step) - gradient(-step)) / (2 * step)


def network(middle=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), middle or nn.Tanh(), nn.Linear(4, 2))


class Loader:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Cube(torch.autograd.Function):
    """It has a right second derivative, and no translation."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, g):
        return 3 * context.saved_tensors[0] ** 2 * g


X, Y = torch.tensor(normal(0, 10, 3)), torch.arange(10) % 2
NARROW_X = X.bfloat16()
EXACT_X = NARROW_X.double()
SIZE = 3 * 4 + 4 + 4 * 2 + 2
V = normal(1, SIZE)


def loss(model, x=X, y=Y):
    return F.cross_entropy(model(x), y)


def losses(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def jacobian(outputs, model):
    rows = [flat_gradient(x, counted(model), retain_graph=True) for x in outputs.ravel()]
    return torch.stack(rows).double().numpy()
