"""`SharpnessTracker`, against dense float64 matrices and against training without it."""

import copy
import gc
import io
import random

import jax
import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

import hvp
from hvp._runtime import tensors
from tests.oracles import error
from tests.torch_models.reference import SIZE, X, Y, counted, doubled, loss, network, products_of


def dense(loss, model, *args):
    multiply = products_of(loss, copy.deepcopy(model).double(), *doubled(args or (X, Y)))
    return np.stack([multiply(row) for row in np.eye(sum(x.numel() for x in counted(model)))])


def top(matrix, k=1):
    return np.linalg.eigvalsh(matrix)[::-1][:k]


def step(model, optimizer):
    optimizer.zero_grad()
    loss(model, X, Y).backward()
    optimizer.step()


def in_groups(kind, first, second, **options):
    def make(model):
        pairs = (model[2], second), (model[0], first)  # which is not the model's order
        return kind([{"params": x.parameters(), **own} for x, own in pairs], lr=0.02, **options)

    return make


OPTIMIZERS = {
    "SGD": in_groups(optim.SGD, {}, {"lr": 0.1}),
    "Adam": in_groups(optim.Adam, {"betas": (0.9, 0.9)}, {"eps": 0.01}),
    "fused AdamW": in_groups(optim.AdamW, {}, {"betas": (0.5, 0.99)}, weight_decay=0, fused=True),
    "amsgrad": in_groups(optim.Adam, {"amsgrad": True}, {}, betas=(0.9, 0.3)),
    "RMSprop": in_groups(optim.RMSprop, {"centered": True}, {"eps": 0.01}, alpha=0.8),
    "Adagrad": in_groups(optim.Adagrad, {"eps": 0.1}, {}, initial_accumulator_value=0.01),
    "only the head": lambda model: optim.Adam(model[2].parameters(), 0.02),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_matrix_is_that_of_the_optimizer_s_last_step(name):
    """P is read from how far the step moved each weight, and not from the second moments."""
    model = network()
    optimizer = OPTIMIZERS[name](model)
    for _ in range(5):
        step(model, optimizer)
    before = [x.detach().clone() for x in model.parameters()]
    step(model, optimizer)
    groups = {x: group for group in optimizer.param_groups for x in group["params"]}

    def inverse(x, old):
        if x not in groups:
            return torch.zeros_like(x)
        state, group = optimizer.state[x], groups[x]
        pushed = state["exp_avg"] / (1 - group["betas"][0] ** 6) if "betas" in group else x.grad
        return (old - x) / group["lr"] / pushed

    pairs = zip(model.parameters(), before, strict=True)
    d = parameters_to_vector([inverse(*pair) for pair in pairs]).detach().double().sqrt().numpy()
    found = hvp.SharpnessTracker(loss, model, optimizer, k=SIZE, tol=1e-5).measure(X, Y)
    values, vectors = np.asarray(found.values), np.asarray(found.vectors, float)
    assert found.ok
    assert error(vectors * values @ vectors.T, d[:, None] * dense(loss, model) * d) < 1e-3


class Noisy(nn.Module):
    """It has dropout in six spellings, BatchNorm, and a term that only training adds."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.drop = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)
        self.attention, self.skip = nn.MultiheadAttention(4, 2, dropout=0.5), Skipping()
        self.last, self.rate = nn.Linear(4, 2), 0.2

    def forward(self, x):
        h = self.drop(self.norm(self.first(x)).tanh())
        h = self.skip(self.attention(h, h, h)[0] + h)
        rows = h[None]
        h = F.scaled_dot_product_attention(rows, rows, rows, None, self.rate)[0]
        return self.last(F.dropout(h, self.rate, self.training)) * (2 if self.training else 1)


class Skipping(nn.Module):
    def forward(self, h):
        if self.training and torch.rand(()) < 0.5:
            return h
        return F.dropout(h.sin(), 0.3, self.training)


def test_only_what_is_random_is_turned_off():
    model = Noisy()
    found = hvp.SharpnessTracker(loss, model, k=2).measure(X, Y)
    assert all(module.training for module in model.modules())
    for module in (model.drop, model.attention, model.skip):
        module.eval()
    model.rate = 0.0
    assert error(found.values, top(dense(loss, model), 2)) < 1e-3


class FromNumPy(nn.Module):
    def forward(self, h):
        return h.tanh() * (np.random.rand() + random.random() if self.training else 1)  # noqa: NPY002


class WithGenerators(nn.Module):
    def __init__(self):
        super().__init__()
        self.sources = {
            "numpy": np.random.default_rng(0),
            "torch": torch.Generator().manual_seed(0),
        }

    def forward(self, h):
        if not self.training:
            return h.tanh()
        return h.tanh() * self.sources["numpy"].random()


class WithTorchGenerator(WithGenerators):
    def forward(self, h):
        return h * torch.rand((), generator=self.sources["torch"]) if self.training else h


def scripted():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this release of PyTorch has no TorchScript")
    return torch.jit.script(nn.Sequential(nn.Dropout(), nn.Tanh()))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize(
    "middle",
    [FromNumPy, WithGenerators, scripted],
    ids=["NumPy", "its own generator", "scripted"],
)
def test_draws_that_name_no_module(middle):
    model = network(middle())
    found = hvp.SharpnessTracker(loss, model).measure(X, Y)
    assert all(module.training for module in model.modules())
    assert error(found.values, top(dense(loss, network()))) < 1e-3


def test_noise_that_no_mode_turns_off_is_refused():
    model = network()
    tracker = hvp.SharpnessTracker(lambda model: loss(model, X + torch.randn(10, 3), Y), model)
    with pytest.raises(ValueError, match="draws random numbers"):
        tracker.measure()
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("method", ["autodiff", "pytorch"])
def test_training_gives_the_same_bits(method):
    def train(measures):
        model = nn.Sequential(Noisy(), WithTorchGenerator())
        if method == "pytorch":
            model.extend([FromNumPy(), WithGenerators()])
        for seed in (random.seed, np.random.seed):
            seed(0)
        optimizer = optim.AdamW(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        tracker = hvp.SharpnessTracker(loss, model, optimizer, method=method)
        for i in range(4):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                value = loss(model, X, Y)
                if measures and i:  # with a backward pass pending, which is the worst moment
                    assert tracker.measure(X, Y).ok
            scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["autodiff", "pytorch"])
def test_autocast_does_not_change_the_answer(method):
    model, inside = network(), torch.autocast("cpu", torch.bfloat16)(loss)
    with torch.autocast("cpu", torch.bfloat16):
        found = hvp.SharpnessTracker(inside, model, method=method).measure(X, Y)
        assert model(X).dtype == torch.bfloat16
    assert error(found.values, top(dense(loss, model))) < 1e-5


def test_a_model_that_needs_autocast():
    model = network()
    model[0].bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        found = hvp.SharpnessTracker(loss, model).measure(X.bfloat16(), Y)
    assert error(found.values, top(dense(loss, model, X.bfloat16(), Y))) < 1e-4


@pytest.mark.parametrize("is_tied", [False, True])
def test_later_measurements_compile_nothing_and_keep_one_vector(is_tied, compilations, monkeypatch):
    if is_tied:  # as on a GPU
        convert = tensors._from_host
        monkeypatch.setattr(tensors, "_from_host", lambda x: convert(x).to_device(jax.devices()[0]))
    model = network()
    optimizer = optim.Adam(model.parameters(), 0.01)
    tracker = hvp.SharpnessTracker(loss, model, optimizer, k=2, verify_every=2)
    for i in range(4):
        step(model, optimizer)
        compilations.clear()
        assert tracker.measure(X, Y).ok
        assert not (i and compilations)

    def held():
        gc.collect()
        return sum(x.size for x in jax.live_arrays())

    with_tracker = held()
    del tracker
    assert with_tracker - held() == SIZE + 2 + 2


def test_a_saved_state_goes_on_in_the_same_way():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 40), nn.Tanh(), nn.Linear(40, 2))
    first, second, cold = (hvp.SharpnessTracker(loss, model, verify_every=5) for _ in range(3))
    second.load_state_dict(first.state_dict())
    first.measure(X, Y)
    torch.save(first.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.load_state_dict(state)
    a, b, c = (tracker.measure(X, Y) for tracker in (first, second, cold))
    assert (a.values.tolist(), a.products) == (b.values.tolist(), b.products)
    assert a.products < c.products
    with pytest.raises(ValueError, match="242 parameters, but this tracker has k=1 and 26"):
        hvp.SharpnessTracker(loss, network()).load_state_dict(state)
    with pytest.raises(ValueError, match="must be a SharpnessTracker's state_dict"):
        second.load_state_dict(model.state_dict())


def test_layers_may_be_frozen_between_measurements():
    model = network()
    tracker = hvp.SharpnessTracker(loss, model)
    tracker.measure(X, Y)
    model[0].requires_grad_(False)
    assert error(tracker.measure(X, Y).values, top(dense(loss, model))) < 1e-4


def test_a_measurement_that_meets_nan_does_not_spoil_the_next():
    model = network()
    tracker = hvp.SharpnessTracker(loss, model)
    with pytest.warns(hvp.ConvergenceWarning, match="loss itself is not finite"):
        assert np.isnan(tracker.measure(X * np.nan, Y).values).all()
    assert error(tracker.measure(X, Y).values, top(dense(loss, model))) < 1e-4


@pytest.mark.parametrize("kind", [optim.Adam, optim.Adagrad])
def test_there_is_no_preconditioner_before_the_first_step(kind):
    model = network()
    optimizer = kind(model.parameters())
    entries = len(optimizer.state)
    with pytest.warns(hvp.ConvergenceWarning, match="has taken no step yet"):
        found = hvp.SharpnessTracker(loss, model, optimizer).measure(X, Y)
    assert (found.ok, np.isnan(found.values[0]), len(optimizer.state)) == (False, True, entries)
    assert "NON_FINITE" in repr(found)


def test_bad_calls():
    model = network()

    class Lion(optim.Adam):
        pass

    for kind in (optim.NAdam, Lion):
        with pytest.raises(TypeError, match=rf"but is a \S+\.{kind.__name__}, whose precond"):
            hvp.SharpnessTracker(loss, model, kind(model.parameters()))
    with pytest.raises(ValueError, match="holds none of the parameters"):
        hvp.SharpnessTracker(loss, model, optim.SGD(network().parameters())).measure()
    with pytest.raises(TypeError, match="use track_sharpness"):
        hvp.SharpnessTracker(loss, {"w": np.ones(2)})
    with pytest.raises(TypeError, match="use SharpnessTracker"):
        hvp.track_sharpness().init(model)
    with pytest.raises(ValueError, match="k must be at least 1"):
        hvp.SharpnessTracker(loss, model, k=0)


@pytest.mark.system
def test_a_compiled_and_distributed_module_trains_as_without(tmp_path):
    def train(measures):
        model = network(nn.Sequential(nn.Tanh(), nn.Dropout()))
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        torch.compiler.reset()
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend=backend)
        optimizer = optim.SGD(wrapped.parameters(), 0.1)
        tracker = hvp.SharpnessTracker(loss, wrapped, optimizer)
        for _ in range(3):
            step(wrapped, optimizer)
            if measures:
                expected = top(dense(loss, copy.deepcopy(model).eval()))
                assert error(tracker.measure(X, Y).values, expected) < 1e-4
        return model.state_dict(), len(graphs)

    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
    try:
        torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)
    finally:
        torch.distributed.destroy_process_group()
