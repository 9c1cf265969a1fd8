"""For PyTorch too, the mean over batches is the loss of all the data, however they are split."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import hvp

CLASS_WEIGHTS = torch.tensor([1.0, 3.0, 0.5])


def each(logits, labels):
    return F.cross_entropy(logits.mT, labels, reduction="none")


def in_place(logits, labels):
    mask = torch.ones(labels.shape)
    mask.view(-1)[labels.flatten() < 0] = 0
    loss = each(logits, labels).sum()
    loss /= mask.sum()
    return loss


def in_a_buffer(logits, labels):
    terms = logits.new_zeros(2)
    terms[0] = F.cross_entropy(logits.mT, labels)
    terms[1] = F.cross_entropy(2 * logits.mT, labels)
    return terms.sum()


SPELLINGS = {
    "ignore_index": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten()),
    "classes second": lambda z, y: F.cross_entropy(z.mT, y),
    "class weights": lambda z, y: F.cross_entropy(z.mT, y, CLASS_WEIGHTS.to(z)),
    "smoothing": lambda z, y: F.cross_entropy(z.mT, y, label_smoothing=0.1),
    "clamp": lambda z, y: each(z, y).sum() / (y >= 0).sum().clamp(min=1),
    "reciprocal": lambda z, y: each(z, y).sum() * (1 / (y >= 0).float().sum()),
    "two means": lambda z, y: each(z, y).mean() / (y >= 0).float().mean(),
    "in place": in_place,
    "buffer": in_a_buffer,
    "selected": lambda z, y: each(z, y)[y >= 0].mean(),
    "selected squares": lambda z, y: F.mse_loss(z[y >= 0], 0 * z[y >= 0].detach()),
    "batchmean": lambda z, y: F.kl_div(
        z[y >= 0], z.new_ones(3).expand(z[y >= 0].shape), reduction="batchmean"
    ),
    "item": lambda z, y: each(z, y).sum() / (y >= 0).sum().item(),
    "count undone": lambda z, y: F.cross_entropy(z.mT, y) * (y >= 0).sum().item() / len(y),
    "selected by example": lambda z, y: each(z, y)[y >= 0].sum() / len(y),
    "by example": lambda z, y: (each(z, y).sum(1) / (y >= 0).sum(1).clamp(min=1)).mean(),
    "loop": lambda z, y: torch.stack(
        [each(a[None], b[None]).sum() for a, b in zip(z, y, strict=True)]
    ).mean(),
    "some columns": lambda z, y: F.cross_entropy(z[:, 0], y[:, 0]) + z.mean(0)[:2].mean(),
}


def drawn(seed, has_empty):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh())
    x, y = torch.randn(11, 4, 2), torch.randint(3, (11, 4))
    y[:, 1:][torch.rand(11, 3) < torch.rand(11, 1)] = -100
    if has_empty:
        y[4:8] = -100
    return model, x, y, torch.randn(9)


def exact(loss, model, x, y, v):
    model = copy.deepcopy(model).double()
    params = list(model.parameters())
    gradient = torch.autograd.grad(loss(model, (x.double(), y)), params, create_graph=True)
    slope = torch.cat([g.flatten() for g in gradient]) @ v.double()
    return torch.cat([h.flatten() for h in torch.autograd.grad(slope, params)]).float()


def check_a_split(name, seed, method, shuffles):
    def loss(model, batch):
        return SPELLINGS[name](model(batch[0]), batch[1])

    model, x, y, v = drawn(seed, has_empty=name.startswith(("ignore", "clamp", "selected")))
    size = 4 + seed % 2  # which leaves a last batch of three examples, or of one
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), size, shuffles)
    batches = loader if shuffles else list(loader)
    H = hvp.Hessian.from_batches(loss, model, batches, method=method, precision="highest")
    assert ("PyTorch's" in H.plan.mode) == (method == "pytorch")
    for _ in range(2):
        torch.testing.assert_close(H @ v, exact(loss, model, x, y, v), rtol=1e-4, atol=1e-5)
    assert ("leading size" in str(H.plan)) == (
        name in ("by example", "selected by example", "loop", "count undone", "some columns")
    )


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize(("seed", "name"), list(enumerate(SPELLINGS)))
def test_a_split_does_not_matter_to_pytorchs_own_products(name, seed, shuffles):
    check_a_split(name, seed, "pytorch", shuffles)


@pytest.mark.parametrize(
    ("name", "shuffles"), [("ignore_index", False), ("class weights", True), ("item", False)]
)
def test_a_split_does_not_matter_to_a_translation(name, shuffles):
    check_a_split(name, 0, "autodiff", shuffles)


TIME_FIRST = [(3, 5), (16, 5), (4, 5)]
AXES = {
    "by sequences": (lambda z: z.square().sum() / z.shape[1], [*TIME_FIRST, (4, 2)], [5, 5, 5, 2]),
    "flat": (
        lambda z: F.mse_loss(z.flatten(), 0 * z.flatten(), reduction="sum") / 5,
        TIME_FIRST,
        1,
    ),
    "sums over time": (lambda z: z.square().sum(0).mean(), TIME_FIRST, 1),
    "means summed over time": (lambda z: z.square().mean(1).sum(), TIME_FIRST, 1),
    "filled": (
        lambda z: (z.new_full((len(z), 1), 1 / len(z)) * z.square()).sum(0).mean(),
        [(4,), (7,)],
        [4, 7],
    ),
    "last step": (lambda z: z[-1].square().mean(), TIME_FIRST, 1),
    "seeds": (lambda z: z[:8].square().sum() / 8, [(10,), (40,), (12,)], 1),
    "examples first": (lambda z: z.square().mean(0)[:2].mean(), [(4,), (1,), (3,)], [4, 1, 3]),
}


@pytest.mark.parametrize("is_loader", [False, True])
@pytest.mark.parametrize("name", AXES)
@pytest.mark.filterwarnings("error:The batches are weighted")
def test_the_examples_may_lie_along_any_axis(name, is_loader):
    (spelling, shapes, weights), (model, _, _, v) = AXES[name], drawn(0, has_empty=False)
    listed = [(torch.randn(*shape, 2),) for shape in shapes]
    batches = torch.utils.data.DataLoader(listed, None) if is_loader else listed

    def loss(model, batch):
        return spelling(model(batch[0]))

    H = hvp.Hessian.from_batches(loss, model, batches, method="pytorch", precision="highest")
    products = [exact(loss, model, x, None, v) for (x,) in listed]
    expected = np.average(products, axis=0, weights=np.broadcast_to(weights, len(listed)))
    np.testing.assert_allclose(H @ v, expected, rtol=1e-4, atol=1e-5)


def test_counts_for_each_column_keep_the_leading_size():
    def loss(model, batch):
        z, counts = model(batch[0]), (batch[0][:, :1] > -99).sum(0)
        return (z.square().sum(0) / counts + z.tanh().sum(0) / counts).mean()

    (model, _, _, v), x = drawn(0, has_empty=False), torch.randn(11, 2)
    with pytest.warns(RuntimeWarning, match="along another axis. Pass weight="):
        H = hvp.Hessian.from_batches(loss, model, [(x[:8],), (x[8:],)], precision="highest")
    torch.testing.assert_close(H @ v, exact(loss, model, x, None, v), rtol=1e-4, atol=1e-5)


def test_a_criterions_count_weights_gauss_newton():
    model, x, y, v = drawn(0, has_empty=True)
    functions = lambda m, b: m(b[0]), lambda z, b: F.cross_entropy(z.mT, b[1])
    batches = list(zip(x.split(4), y.split(4), strict=True))
    G = hvp.GaussNewton.from_batches(*functions, model, batches, method="pytorch")
    torch.testing.assert_close(
        G @ v, hvp.GaussNewton(*functions, model, (x, y), method="pytorch") @ v
    )


def test_the_loss_runs_no_more_often_for_its_counts():
    model, x, y, v = drawn(0, has_empty=False)
    loader, calls = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 4), []

    def loss(model, batch):
        calls.append(None)
        return F.cross_entropy(model(batch[0]).mT, batch[1])

    hvp.Hessian.from_batches(loss, model, loader, method="pytorch") @ v
    assert len(calls) == 2 * len(loader)


def test_a_divisor_that_may_be_no_count_is_pointed_out():
    model, x, y, _ = drawn(0, has_empty=False)
    batches = list(zip(x[:8].split(4), y[:8].split(4), strict=True))

    def loss(model, batch):
        return each(model(batch[0]), batch[1]).sum() / len(batch[1][batch[1] != 0])

    with pytest.warns(RuntimeWarning, match="Nothing shows that this counts"):
        H = hvp.Hessian.from_batches(loss, model, batches, method="pytorch")
    assert H.value == pytest.approx(np.mean([loss(model, x).item() for x in batches]))
