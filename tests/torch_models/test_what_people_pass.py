"""PyTorch's params, vectors, `wrt` and batches in the forms that they come in."""

import dataclasses
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

import hvp
from tests.oracles import error, normal
from tests.torch_models.reference import (
    SIZE,
    V,
    X,
    Y,
    assert_translated,
    exact_product,
    loss,
    network,
    over_batches,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*aten.index failed")


def by_hand(a, b, c, d):
    return F.cross_entropy(F.linear(F.linear(X, a, b).tanh(), c, d), Y)


def from_flat(flat):
    a, b, c, d = flat.split([12, 4, 8, 2])
    return by_hand(a.view(4, 3), b, c.view(2, 4), d)


def plain(model):
    return [p.detach().clone() for p in model.parameters()]


FORMS = {
    "a computed tensor": lambda m: (from_flat, parameters_to_vector(m.parameters())),
    "plain tensors": lambda m: (lambda p: by_hand(*p), plain(m)),
    "a dict in its own order": lambda m: (
        lambda p: by_hand(p["z"], p["y"], *p["x"]),
        {"z": m[0].weight, "y": m[0].bias, "x": (m[2].weight, m[2].bias), "frozen": X, "n": 3},
    ),
    "modules": lambda m: (
        lambda p: F.cross_entropy(p["head"](p["body"](X)), Y),
        {"body": m[:2], "head": m[2], "tied": m[2].bias},
    ),
    "a state dict": lambda m: (
        lambda p: F.cross_entropy(torch.func.functional_call(m, p, X), Y),
        m.state_dict(),
    ),
    "Parameters that the loss closes over": lambda m: (lambda _: loss(m), list(m.parameters())),
}


@pytest.mark.parametrize("method", ["autodiff", "pytorch"])
@pytest.mark.parametrize("form", FORMS)
def test_params(form, method):
    model = network()
    H = hvp.Hessian(*FORMS[form](model), method=method)
    assert error(H @ V, exact_product(loss, model, V, X)) < 1e-5


def test_many_small_parameters():
    torch.manual_seed(0)
    model = nn.ParameterList([torch.randn(i % 3, 2) for i in range(40)] + [torch.tensor(0.5)])
    assert_translated(lambda m: torch.cat([p.flatten() for p in m]).cumsum(0).sin().sum(), model)


def test_vectors_and_globs_follow_the_form_of_params():
    model = network()
    expected = exact_product(loss, model, parameters_to_vector(plain(model)), X)
    for function, params in [(loss, model), FORMS["plain tensors"](model), FORMS["modules"](model)]:
        found = hvp.hvp(function, params, plain(model))
        assert [x.shape for x in found] == [p.shape for p in model.parameters()]
        assert error(parameters_to_vector(found), expected) < 1e-5
    H = hvp.Hessian(function, params)
    assert list(H.gradient["head"]) == ["weight", "bias"]
    assert (
        H.block("body.0").shape == hvp.Hessian(function, params, wrt="body/0.*").shape == (16, 16)
    )
    with pytest.raises(ValueError, match="does not match params"):
        H @ plain(model)[1:]


def test_wrt_lists_parameters_and_vectors_follow_its_order():
    model = network()
    dense = np.stack([exact_product(loss, model, x, X) for x in np.eye(SIZE)])
    order = [24, 25, *range(12)]
    H = hvp.Hessian(loss, model, wrt=[model[2].bias, model[0].weight])
    assert error(H.to_dense(), dense[np.ix_(order, order)]) < 1e-5
    found = H @ [torch.eye(2)[0], torch.zeros(4, 3)]
    assert error(found[0], dense[24:, 24]) < 1e-5
    for wrt in (model[2], model[2].parameters()):
        assert error(hvp.Hessian(loss, model, wrt=wrt).to_dense(), dense[16:, 16:]) < 1e-5
    with pytest.raises(ValueError, match="Tensor 1 of wrt is not among"):
        hvp.Hessian(loss, model, wrt=[model[0].bias, network()[0].bias])


@pytest.mark.parametrize(
    ("params", "text"),
    [
        (lambda: network().double(), r"float64.*jax_enable_x64.*model\.float\(\)"),
        (lambda: network().parameters(), r"list\(model\.parameters\(\)\)"),
        (lambda: network().to("meta"), "meta device"),
        (lambda: nn.LazyLinear(2), "lazy module"),
        (lambda: [V, X], "mixes"),
        (lambda: network().requires_grad_(False), "requires_grad_"),
    ],
)
def test_params_that_are_refused_with_the_fix(params, text):
    with pytest.raises((TypeError, ValueError), match=text):
        hvp.Hessian(loss, params())


@pytest.mark.parametrize("method", ["autodiff", "pytorch"])
def test_a_loss_that_no_gradient_leads_from_is_refused(method):
    def loading(flat):
        nn.utils.vector_to_parameters(flat, model.parameters())
        return loss(model)

    model = network()
    for function, params in [(torch.no_grad()(loss), model), (loading, torch.tensor(V))]:
        with pytest.raises(ValueError, match=r"No gradient leads.*functional_call"):
            hvp.Hessian(function, params, method=method)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("method", ["autodiff", "pytorch"])
def test_float64(method):
    model, v = network().double(), V.astype(float)
    H = hvp.Hessian(loss, model, X.double(), method=method)
    assert error(H @ v, exact_product(loss, model, v, X)) < 1e-13


class Mixing(nn.Module):
    def __init__(self, matrix, multiply=torch.matmul):
        super().__init__()
        self.register_buffer("matrix", matrix)
        self.multiply = multiply

    def forward(self, x):
        return self.multiply(self.matrix, x).tanh()


ADJACENCY = torch.tensor(normal(2, 10, 10)).relu()
SPARSE = {
    "coordinates": lambda: Mixing(ADJACENCY.to_sparse(), torch.sparse.mm),
    "rows": lambda: Mixing(ADJACENCY.to_sparse_csr(), lambda a, x: a @ x),
    "made in the loss": lambda: Mixing(ADJACENCY, lambda a, x: torch.mm(a.to_sparse(), x)),
    "made dense": lambda: Mixing(ADJACENCY.to_sparse(), lambda a, x: a.to_dense() @ x),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("kind", SPARSE)
def test_sparse_matrices_are_translated(kind):
    H = hvp.Hessian(loss, network(SPARSE[kind]()))
    assert error(H @ V, exact_product(loss, network(Mixing(ADJACENCY)), V, X)) < 1e-5


def test_sparse_weights_are_left_to_pytorch():
    def function(model, x):
        return model(x).relu().to_sparse().to_dense().square().sum()

    with pytest.warns(RuntimeWarning, match="sparse"):
        H = hvp.Hessian(function, network(), X)
    assert (
        error(H @ V, exact_product(lambda m, x: m(x).relu().square().sum(), network(), V, X)) < 1e-5
    )


def test_sparse_gradients_and_expanded_buffers():
    torch.manual_seed(0)
    assert_translated(loss, nn.Embedding(3, 2, sparse=True), torch.arange(10) % 3)
    assert_translated(loss, network(Mixing(ADJACENCY[0].expand(10, 10))), X)


@dataclasses.dataclass
class Examples:
    x: torch.Tensor
    y: torch.Tensor
    name: str


def test_batches_may_be_objects():
    batches = [Examples(*pair, "a") for pair in zip(X.split(6), Y.split(6), strict=True)]
    H = hvp.Hessian.from_batches(lambda m, b: loss(m, b.x, b.y), network(), batches)
    assert error(H @ V, exact_product(loss, network(), V, X)) < 1e-5


@pytest.mark.system
@pytest.mark.parametrize("layer", ["SAGEConv", "GCNConv"])
def test_batches_of_graphs(layer):
    if not os.environ.get("HVP_REQUIRE_TORCH"):
        pytest.importorskip("torch_geometric")
    from torch_geometric import data, loader
    from torch_geometric import nn as gnn

    def function(model, batch):
        hidden = model(
            batch.x.to(model.lin_l.weight if layer == "SAGEConv" else model.bias), batch.edge_index
        )
        return F.cross_entropy(gnn.global_mean_pool(hidden.tanh(), batch.batch), batch.y)

    torch.manual_seed(0)
    graphs = [data.Data(torch.randn(n, 3), torch.randint(n, (2, 9)), y=Y[[n]]) for n in (4, 5, 6)]
    model, batches = getattr(gnn, layer)(3, 2), loader.DataLoader(graphs, batch_size=2)
    for given in (batches, list(batches)):
        H = hvp.Hessian.from_batches(function, model, given)
        v = normal(0, H.shape[0])
        assert error(H @ v, over_batches(function, model, v, list(batches), [2, 1])) < 1e-5
