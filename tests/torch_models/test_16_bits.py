"""Rounding to 16 bits spoils neither PyTorch's own products nor the checks that rest on them."""

import collections
import contextlib
import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F

import hvp
from hvp._compiler.kernels import trust
from hvp._operators.sources import OneBatch
from hvp._problems.torch import rounding
from tests.oracles import error, normal
from tests.torch_models.reference import (
    EXACT_X,
    NARROW_X,
    SIZE,
    Cube,
    Loader,
    Through,
    V,
    X,
    Y,
    exact_product,
    jacobian,
    loss,
    losses,
    network,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

IS_FIRST = np.arange(SIZE) < 16  # whether an entry is of the first layer


def untranslatable(dtype=torch.bfloat16):
    return network(Through(Cube.apply)).to(dtype)


def falling_back():
    return pytest.warns(RuntimeWarning, match="That is slower")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_loss_without_a_translation_is_widened_too(dtype):
    model, x = untranslatable(dtype), X.to(dtype)
    loss(model, x).backward()
    before = [(p.data_ptr(), p.grad) for p in model.parameters()]
    with falling_back():
        H, product = hvp.Hessian(loss, model, x), hvp.hvp(loss, model, V, x)
    expected = exact_product(loss, model, V, x)
    assert max(error(found, expected) for found in (product, H @ V, H @ V)) < 1e-5
    assert (H.plan.arithmetic, H.eps) == ("float32", pytest.approx(1e-6))
    assert {y.dtype for p in model.parameters() for y in (p, p.grad, x)} == {dtype}
    assert all(
        p.data_ptr() == pointer and p.grad is grad
        for p, (pointer, grad) in zip(model.parameters(), before, strict=True)
    )


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return loss(model, x)


def with_a_checkpoint(model, x):
    return F.cross_entropy(torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True), Y)


BATCHES = [NARROW_X, NARROW_X.clone()]
BUILDERS = {
    "closure": lambda model, **how: hvp.Hessian(lambda m: loss(m, NARROW_X), model, **how),
    "autocast": lambda model, **how: hvp.Hessian(under_autocast, model, NARROW_X, **how),
    "autocast alone": lambda m, **how: hvp.Hessian(
        under_autocast, m.float(), NARROW_X.float(), **how
    ),
    "checkpoint": lambda model, **how: hvp.Hessian(with_a_checkpoint, model, NARROW_X, **how),
    "list": lambda model, **how: hvp.Hessian.from_batches(loss, model, BATCHES, **how),
    "loader": lambda model, **how: hvp.Hessian.from_batches(loss, model, Loader(BATCHES), **how),
    "args": lambda model, **how: hvp.Hessian.from_batches(
        lambda m, y, x: loss(m, x, y), model, [Y, Y], args=[NARROW_X], **how
    ),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_wherever_the_16_bits_come_from(name):
    model = network().bfloat16()
    H = BUILDERS[name](model, method="pytorch")
    assert error(H @ V, exact_product(loss, model, V, NARROW_X)) < 1e-5


def test_the_other_matrices():
    model = network().bfloat16()
    wide = copy.deepcopy(model).double()
    J = jacobian(losses(wide, (EXACT_X, Y)), wide)
    fisher = hvp.EmpiricalFisher(losses, model, (NARROW_X, Y), method="pytorch")
    assert error(fisher @ V, J.T @ J @ V / len(J)) < 1e-5
    J = jacobian(wide(EXACT_X), wide)
    forward, criterion = lambda m, x: m(x), lambda z, x: z.square().sum() / 2
    G = hvp.GaussNewton(forward, criterion, model, NARROW_X, method="pytorch")
    assert error(G @ V, J.T @ J @ V) < 1e-5
    found = hvp.Jacobian(forward, model, NARROW_X, method="pytorch")
    assert error(found.T @ (found @ V), J.T @ J @ V) < 1e-5


@pytest.mark.parametrize("is_translated", [True, False])
def test_influence(is_translated):
    model, data = network().bfloat16() if is_translated else untranslatable(), (NARROW_X, Y)
    with contextlib.nullcontext() if is_translated else falling_back():
        found = hvp.influence(np.eye(SIZE, dtype="f"), losses, model, data, data, damping=0.0)
    wide = copy.deepcopy(model).double()
    J = jacobian(losses(wide, (EXACT_X, Y)), wide)
    assert error(found.scores, -J @ J.T) < 1e-4


def test_one_product_is_widened_unless_there_is_no_precision():
    model = network().bfloat16()
    expected = exact_product(loss, model, V, NARROW_X)
    assert error(hvp.hvp(loss, model, V, NARROW_X), expected) < 1e-5
    assert 1e-3 < error(hvp.hvp(loss, model, V, NARROW_X, precision=None), expected) < 5e-2


@pytest.mark.parametrize("is_frozen", [True, False])
def test_layers_that_do_not_count_are_widened(is_frozen):
    model, last, v, data = network().bfloat16(), network().bfloat16(), V[16:], (NARROW_X, Y)
    last[0].requires_grad_(False)
    model, wrt = (last, None) if is_frozen else (model, model[2])
    products = [
        hvp.Hessian(loss, model, NARROW_X, wrt=wrt) @ v,
        hvp.Hessian.from_batches(loss, model, BATCHES, wrt=wrt) @ v,
        hvp.hvp(loss, model, v, NARROW_X, wrt=wrt),
    ]
    assert max(error(x, exact_product(loss, last, v, NARROW_X)) for x in products) < 1e-5
    A, wide = hvp.EmpiricalFisher(losses, model, data, wrt=wrt), copy.deepcopy(last).double()
    J = jacobian(losses(wide, (EXACT_X, Y)), wide)
    found = hvp.influence(A, losses, model, data, data, damping=1.0, tol=1e-6).scores
    assert error(found, -J @ np.linalg.solve(J.T @ J / len(J) + np.eye(len(v)), J.T)) < 1e-4


@pytest.mark.parametrize("way", ["a module in args", "in args", "in a closure", "plain in params"])
def test_frozen_parameters_are_widened_however_they_reach_the_loss(way):
    model, v = network().bfloat16(), V[16:]
    first, last = model[0].requires_grad_(False), model[2]
    frozen = first.weight, first.bias

    def of(last, x, *weights):
        return F.cross_entropy(last(F.linear(x, *weights).tanh()), Y)

    function, params, *args = {
        "a module in args": (lambda m, x, own: of(m, x, own.weight, own.bias), last, first),
        "in args": (of, last, *frozen),
        "in a closure": (lambda m, x: of(m, x, *frozen), last),
        "plain in params": (lambda p, x: of(p[0], x, *p[1:]), [last, *(x.data for x in frozen)]),
    }[way]
    found = hvp.Hessian(function, params, NARROW_X, *args) @ v
    assert error(found, exact_product(loss, model, v, NARROW_X)) < 1e-5


def test_a_frozen_16_bit_layer_before_a_float32_one():
    model, v = network().bfloat16(), V[16:]
    weights, last = tuple(model[0].requires_grad_(False).parameters()), model[2].float()

    def of_each(last, batch):
        h = F.linear(batch[0], *weights).tanh().float()
        return F.cross_entropy(last(h), batch[1], reduction="none")

    H = hvp.Hessian.from_batches(lambda *x: of_each(*x).mean(), last, [(NARROW_X, Y)] * 2)
    assert error(H @ v, exact_product(loss, model, v, NARROW_X)) < 1e-5
    wide, data = copy.deepcopy(model).double(), (NARROW_X, Y)
    J = jacobian(losses(wide, (EXACT_X, Y)), wide)
    found = hvp.influence(np.eye(len(v), dtype="f"), of_each, last, data, data, damping=0.0)
    assert error(found.scores, -J @ J.T) < 1e-5


def test_a_gradient_penalty():
    def function(model, x):
        x = x.detach().requires_grad_()
        return 30 * torch.autograd.grad(loss(model, x), x, create_graph=True)[0].square().sum()

    model = network().bfloat16()
    found = hvp.Hessian(function, model, NARROW_X) @ V
    assert error(found, exact_product(function, model, V, NARROW_X)) < 1e-5


def test_a_distribution_that_validates_its_probabilities():
    def function(model, x):
        return -torch.distributions.Categorical(model(x).softmax(1)).log_prob(Y).mean()

    model = network().bfloat16()
    found = hvp.Hessian(function, model, NARROW_X) @ V
    assert error(found, exact_product(loss, model, V, NARROW_X)) < 1e-5
    with pytest.raises(ValueError, match="Simplex"):
        torch.distributions.Categorical(torch.tensor([-1.0, 2.0]))


def test_no_precision_runs_as_written():
    H = hvp.Hessian(loss, network().bfloat16(), NARROW_X, method="pytorch", precision=None)
    assert (H.plan.arithmetic, H.eps) == ("16 bits", 1.5e-2)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda m, x: loss(m, x.bfloat16()), "raised RuntimeError"),
        (lambda m, x: F.cross_entropy(m(x).bfloat16(), Y), "casts to them itself"),
    ],
)
def test_a_warning_says_why_a_loss_keeps_16_bits(function, cause):
    model = network().bfloat16()
    with pytest.warns(RuntimeWarning, match=cause):
        H = hvp.Hessian(function, model, NARROW_X, method="pytorch")
    assert H.eps == 1.5e-2
    assert error(H @ V, exact_product(loss, model, V, NARROW_X)) < 3 * H.eps


@pytest.mark.parametrize("build", [BUILDERS["closure"], BUILDERS["list"]])
def test_a_pending_graph_and_the_hooks_of_its_accumulators_survive(build):
    model, calls = network().bfloat16(), []
    params = list(model.parameters())
    expected = torch.autograd.grad(loss(model, NARROW_X), params)
    pending, accumulator = loss(model, NARROW_X), get_gradient_edge(params[0]).node
    accumulator.register_hook(lambda *_: calls.append(True))
    build(model, method="pytorch") @ V
    assert all(map(torch.equal, torch.autograd.grad(pending, params), expected))
    loss(model, NARROW_X).backward()
    assert calls == [True]


def test_parameters_that_a_loss_closes_over_or_is_given_as_tensors():
    model = network().bfloat16()
    params = list(model.parameters())

    def decayed(params, model):
        return loss(model, NARROW_X.to(params[0])) + torch.cat([x.flatten() for x in params]).norm()

    expected = exact_product(lambda m: decayed(list(m.parameters()), m), model, V)
    for function, given in [
        (lambda m: decayed(params, m), model),
        (lambda own: decayed(own, model), params),
    ]:
        assert error(hvp.Hessian(function, given, method="pytorch") @ V, expected) < 1e-5


def test_a_view_of_a_parameter_from_before_the_call_loses_no_terms():
    model = network().bfloat16()
    view = model[0].weight.T

    def function(model, weights=view):
        return loss(model, NARROW_X.to(model[0].weight)) + weights.float().pow(3).sum()

    with pytest.warns(RuntimeWarning, match="in 16 bits"):
        H = hvp.Hessian(function, model, method="pytorch")
    assert error(H @ V, exact_product(lambda m: function(m, m[0].weight.T), model, V)) < H.eps


def test_a_tensor_that_only_a_later_batch_closes_over():
    model, heads = network().bfloat16(), [torch.randn(2, 2).bfloat16() for _ in range(2)]

    def function(model, batch):
        x, task = batch
        return F.cross_entropy(model(x) @ heads[task], Y)

    batches = [(NARROW_X, 0), (NARROW_X, 1)]
    H = hvp.Hessian.from_batches(function, model, batches, method="pytorch")
    found, heads[:] = H @ V, [x.double() for x in heads]
    assert error(found, sum(exact_product(function, model, V, x) for x in batches) / 2) < 1e-5


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, slope):
        x, scale = ctx.saved_tensors
        return slope * scale, (slope * x).sum(0)


def scaled(model, x):
    """It hands a parameter to an autograd.Function, which only a stand-in in the module reaches."""
    return F.cross_entropy(Scaling.apply(model(x), model[2].bias), Y)


def anchored(model, function):
    """The added term is zero here, and so is its gradient."""
    anchors = collections.defaultdict(
        list, {x: [x.detach().clone()] for x in model[0].parameters()}
    )

    def with_term(model, x):
        terms = ((x - y).square().sum() for x in model.parameters() for y in anchors[x])
        return function(model, x) + sum(terms)

    return with_term, anchors


def test_a_loss_that_looks_its_parameters_up_loses_no_terms():
    model = network().bfloat16()
    function, anchors = anchored(model, loss)
    found = hvp.Hessian(function, model, NARROW_X, method="pytorch") @ V
    assert error(found, exact_product(loss, model, V, NARROW_X) + 2 * V * IS_FIRST) < 1e-5
    assert set(anchors) == set(model.parameters())


def test_a_parameter_that_an_autograd_function_takes():
    model = network().bfloat16()
    expected = exact_product(scaled, model, V, NARROW_X)
    assert error(hvp.Hessian(scaled, model, NARROW_X, method="pytorch") @ V, expected) < 1e-5
    with pytest.warns(RuntimeWarning, match="in 16 bits"):
        H = hvp.Hessian(anchored(model, scaled)[0], model, NARROW_X, method="pytorch")
    assert error(H @ V, expected + 2 * V * IS_FIRST) < H.eps


def test_an_autograd_function_that_reads_a_frozen_parameter_is_tested():
    model, frozen = network().bfloat16(), nn.Parameter(torch.eye(2).bfloat16(), requires_grad=False)

    class Mixing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x @ frozen)
        backward = staticmethod(lambda ctx, slope: slope @ frozen.T)

    def function(model, x):
        return F.cross_entropy(Mixing.apply(model(x)), Y)

    found = hvp.Hessian(function, model, NARROW_X, method="pytorch") @ V
    assert error(found, exact_product(loss, model, V, NARROW_X)) < 1e-5


def test_a_cache_is_filled_in_the_callers_dtype():
    model, tables = network().bfloat16(), {}

    def function(model, batch):
        h = model(batch[0])
        if len(h) not in tables:
            tables[len(h)] = torch.eye(2).to(h)
        return F.cross_entropy(h @ tables[len(h)], batch[1])

    batches = [(NARROW_X[:2], Y[:2]), (NARROW_X[2:], Y[2:])]
    H = hvp.Hessian.from_batches(function, model, batches, method="pytorch")
    assert error(H @ V, exact_product(loss, model, V, NARROW_X)) < 1e-5
    assert [x.dtype for x in tables.values()] == [torch.bfloat16] * 2


def test_a_cast_in_a_later_batch_draws_the_warning():
    def function(model, batch):
        h = model(batch[0])
        return F.cross_entropy(h.bfloat16() if batch[1] else h, Y)

    batches = [(NARROW_X, False), (NARROW_X, True)]
    with pytest.warns(RuntimeWarning, match="casts to them itself"):
        hvp.Hessian.from_batches(function, network().bfloat16(), batches, method="pytorch")


def writing_to_a_cast(h):
    y = h.float()
    y *= 0.5
    return h + y.to(h)


@pytest.mark.parametrize(
    ("middle", "meaning"),
    [
        (writing_to_a_cast, lambda h: 1.5 * h),
        (lambda h: h * (1 + 64 * torch.finfo(h.dtype).eps), lambda h: 1.5 * h),
        (lambda h: {torch.bfloat16: h}[h.dtype], lambda h: h),
    ],
)
def test_a_loss_that_means_something_else_in_float32_keeps_16_bits(middle, meaning):
    with pytest.warns(RuntimeWarning, match="in 16 bits"):
        H = hvp.Hessian(loss, network(Through(middle)).bfloat16(), NARROW_X, method="pytorch")
    expected = exact_product(loss, network(Through(meaning)).bfloat16(), V, NARROW_X)
    assert error(H @ V, expected) < 2 * H.eps


def hooked(hook):
    def middle(x):
        x.register_hook(hook)
        return x.tanh()

    return network(Through(middle)).bfloat16()


def with_a_hook_on_a_weight(hook):
    model = network().bfloat16()
    model[0].weight.register_hook(hook)
    return model


@pytest.mark.parametrize("build", [hooked, with_a_hook_on_a_weight])
@pytest.mark.parametrize(
    "hook", [lambda g: 1.01 * g, lambda g: g.clamp(-0.01, 0.01), torch.Tensor.detach]
)
def test_rounding_hides_no_hook(build, hook, monkeypatch):
    # That is how far shaking moves the derivatives of a pretrained language model.
    monkeypatch.setattr(rounding, "_MARGIN", 1000)
    with pytest.warns(RuntimeWarning, match="hook"):
        assert not hvp.Hessian(loss, build(hook), NARROW_X).traceable


@pytest.mark.parametrize("build", [hooked, with_a_hook_on_a_weight])
@pytest.mark.parametrize("hook", [lambda g: None, lambda g: g, torch.clone])
def test_a_hook_that_only_looks_is_no_obstacle(build, hook):
    model = build(hook)
    H = hvp.Hessian(loss, model, NARROW_X)
    assert H.traceable
    assert error(H @ V, exact_product(loss, network().bfloat16(), V, NARROW_X)) < 1e-5
    assert list((model[0].weight._backward_hooks or {0: hook}).values()) == [hook]


def test_hooks_that_remove_themselves_or_never_run():
    model, calls = network(Through(torch.tanh)).bfloat16(), []
    handle = model[0].weight.register_hook(lambda g: calls.append(handle.remove()))
    model[1].unused = nn.Identity()
    model[1].unused.register_full_backward_hook(lambda *_: None)
    assert hvp.Hessian(loss, model, NARROW_X).traceable
    assert len(calls) == 1


@pytest.mark.parametrize("miss", [0.0, 0.1])
def test_rounding_hides_no_fault_of_the_kernels(miss, gpu_rewrites, monkeypatch):
    vouched, multiply = [], OneBatch.multiply

    def faulty(self, *given):
        return tuple(x * (1 + miss * (not self.is_exact)) for x in multiply(self, *given))

    monkeypatch.setattr(rounding, "_MARGIN", 1000)
    monkeypatch.setattr(trust, "vouch", lambda: vouched.append(True))
    monkeypatch.setattr(OneBatch, "multiply", faulty)
    hvp.clear_caches()
    assert hvp.Hessian(loss, network().bfloat16(), NARROW_X, precision="mixed").traceable
    assert bool(vouched) == (not miss)


def test_padding_that_changes_only_the_derivatives_is_seen(monkeypatch):
    def total(model, batch):
        (ids,) = batch
        last = model(ids)[:, -1].sum(-1)
        return (last - last.detach()).exp().mean()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 2), nn.Tanh()).bfloat16()
    batches = [(torch.randint(1, 5, (4, length)),) for length in (10, 11)]
    monkeypatch.setattr(rounding, "_MARGIN", 1000)
    H = hvp.Hessian.from_batches(total, model, batches, weight=lambda batch: 1)
    v = normal(0, H.shape[0])
    expected = sum(exact_product(total, model, v, batch) for batch in batches) / 2
    assert error(H @ v, expected) < 1e-5


def test_a_hook_that_acts_only_on_a_later_padded_batch_is_seen(monkeypatch):
    def total(model, batch):
        ids, mask = batch
        y = model(ids)
        y.register_hook(lambda g: 1.5 * g if (ids == 5).any() else None)
        return (y.square().sum(-1) * mask).sum() / mask.sum()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6, 3), nn.Linear(3, 2), nn.Tanh()).bfloat16()
    tokens = [torch.randint(1, 5, (4, 11)), torch.full((4, 10), 5)]
    batches = [(ids, torch.ones_like(ids)) for ids in tokens]
    monkeypatch.setattr(rounding, "_MARGIN", 1000)
    with pytest.warns(RuntimeWarning, match="hook"):
        assert not hvp.Hessian.from_batches(total, model, batches, weight=lambda _: 1).traceable
