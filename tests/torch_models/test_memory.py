"""Recording and checking need little more memory than the model, also at long contexts."""

import gc
import math

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import hvp
from hvp._params import layout
from hvp._problems.torch import binding, rounding
from hvp._problems.torch.double_backward import Derivatives
from hvp._problems.torch.loss import Loss
from hvp._problems.torch.operations import ATEN, attention
from tests.oracles import error, normal
from tests.torch_models.reference import (
    X,
    Y,
    assert_translated,
    exact_product,
    loss,
    losses,
    network,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def peak_bytes(function):
    """The most memory that PyTorch holds for a call, with no help from the garbage collector."""
    gc.disable()
    try:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            function()
    finally:
        gc.enable()
    events = (x for x in profile.kineto_results.events() if x.name() == "[memory]")
    return np.cumsum([x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]).max()


def test_a_16_bit_model_is_checked_in_a_few_times_its_size(monkeypatch):
    monkeypatch.setattr(rounding, "_SKETCH", 257)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(24))).bfloat16()
    nn.init.zeros_(model[3].weight)
    x = torch.randn(2, 128).bfloat16()
    size = sum(p.nbytes for p in model.parameters())
    peak = peak_bytes(lambda: hvp.Hessian(lambda m: m(x).float().square().mean(), model))
    # On a CPU this includes the flat float32 vector and the weights that JAX has borrowed.
    assert peak < 9 * size


def test_the_copies_are_freed_once_an_operator_is_built():
    gc.collect()
    gc.disable()
    try:
        model = network()
        H = hvp.Hessian(loss, model)
        runs = [x for x in gc.get_objects() if type(x) is Loss and x.parameters.given is model]
    finally:
        gc.enable()
    assert H.traceable
    assert not runs


def test_leaves_with_pieces_of_their_own_are_checked(monkeypatch):
    monkeypatch.setattr(layout, "LARGE_MODEL", 1)
    monkeypatch.setattr(layout, "LARGE_LEAF", 8)
    monkeypatch.setattr(layout, "longest_flat_vector", lambda: 0)
    assert_translated(loss, network(nn.Softplus(1.5)), X)


def test_noise_is_measured_before_jax_runs_if_memory_is_short(monkeypatch):
    events, moves, params = [], rounding.Reference._moves, binding.Binder.params
    monkeypatch.setattr(rounding, "_is_short_of_memory", lambda device: True)
    monkeypatch.setattr(rounding.Reference, "_moves", lambda *x: events.append(0) or moves(*x))
    monkeypatch.setattr(binding.Binder, "params", lambda *x: events.append(1) or params(*x))
    torch.manual_seed(0)
    model, x = nn.Linear(24, 24).bfloat16(), torch.randn(9, 24).bfloat16()
    assert hvp.Hessian(lambda m: m(x).sin().float().sum(), model).traceable
    assert events == [0, 0, 0, 0, 1, 1]


def test_16_bits_are_shaken_only_until_that_explains_the_difference(monkeypatch):
    signs, moves = [], rounding.Reference._moves
    monkeypatch.setattr(
        rounding.Reference, "_moves", lambda *x: signs.append(x[2]._sign) or moves(*x)
    )
    hvp.clear_caches()
    torch.manual_seed(0)
    model, x = nn.Linear(24, 24).bfloat16(), torch.randn(9, 24).bfloat16()
    assert hvp.Hessian(lambda m: m(x).sin().float().sum(), model).traceable
    assert signs == [1, 1]  # once for the product, and once for the gradient


@pytest.mark.parametrize("place", [..., (7, 9), 7, (slice(None), 9)])
def test_a_sketch_keeps_the_size_of_an_error(place):
    expected = torch.tensor(normal(0, 600, 512))
    found = expected.clone()
    found[place] += 0.5
    comparison = rounding.Comparison([found], [expected], 1e-4)
    assert comparison.misses[0] == pytest.approx((found - expected).norm().item(), rel=0.02)
    assert comparison.sizes[0] == pytest.approx(expected.norm().item(), rel=0.02)
    found[place] = math.nan
    assert rounding.Comparison([found], [expected], 1e-4).first_fault(1e9) == 0


def test_a_wrong_translation_shows_in_sketches(monkeypatch):
    monkeypatch.setattr(rounding, "_SKETCH", 3)
    monkeypatch.setitem(ATEN, "sinh", lambda x: 1.01 * ATEN["tanh"](x))
    with pytest.warns(RuntimeWarning, match="its translation"):
        hvp.Hessian(lambda m: loss(lambda x: m(x).sinh()), network())


def fail_beyond(count, monkeypatch):
    """PyTorch runs out of memory in a product with more than so many tensors."""
    multiply = Derivatives.multiply_once

    def limited(self, v):
        if len(self.gradient) > count:
            raise torch.OutOfMemoryError
        return multiply(self, v)

    monkeypatch.setattr(Derivatives, "multiply_once", limited)
    hvp.clear_caches()


@pytest.mark.parametrize(("count", "text"), [(1, "in its last 1 of 4"), (0, "no product")])
@pytest.mark.parametrize("build", [hvp.Hessian, hvp.EmpiricalFisher])
def test_a_warning_says_what_was_compared_if_memory_is_short(count, text, build, monkeypatch):
    fail_beyond(count, monkeypatch)
    with pytest.warns(RuntimeWarning, match=text) as caught:
        H = build(loss if build is hvp.Hessian else lambda m: losses(m, (X, Y)), network())
    assert H.traceable
    assert len(caught) == 1


def test_the_last_parameters_show_a_wrong_second_derivative(monkeypatch):
    fail_beyond(1, monkeypatch)
    stop = jax.lax.stop_gradient
    monkeypatch.setitem(
        ATEN, "exp", lambda x: ATEN["exp2"](stop(x) / math.log(2)) * (1 + x - stop(x))
    )
    with pytest.warns(RuntimeWarning) as caught:
        assert not hvp.Hessian(lambda m: m(X).exp().mean(), network()).traceable
    assert "another second derivative in '2.bias'" in str(caught[-1].message)


class Attention(nn.Module):
    def __init__(self, length=7, layers=1, **options):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(8, 16) for _ in range(layers))
        self.bias, self.options = nn.Parameter(torch.randn(length)), options
        self.register_buffer("x", torch.randn(2, length, 8))

    def forward(self, x):
        for layer in self.layers:
            q, k, v = layer(x).unflatten(-1, (8, 2)).transpose(1, 2).split([4, 2, 2], 1)
            options = {name: y(self) if callable(y) else y for name, y in self.options.items()}
            y = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
            x = x + y.transpose(1, 2).flatten(2)
        return x


def attended(model):
    return model(model.x).sin().mean()


def with_a_penalty(model):
    x = model.x.clone().requires_grad_()
    return torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0].square().mean()


def by_func(model):
    return torch.func.grad(lambda x: model(x).sin().sum())(model.x).square().mean()


def checkpointed(model):
    return checkpoint(model, model.x, use_reentrant=False).sin().mean()


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (attended, {"is_causal": True, "scale": 0.9}),
        (attended, {"attn_mask": torch.ones(7, 7).tril(1).bool()}),
        (attended, {"attn_mask": lambda model: model.bias[None]}),
        (checkpointed, {"is_causal": True}),
        (with_a_penalty, {"is_causal": True}),
        (by_func, {}),
    ],
)
def test_attention_in_blocks_has_the_plain_kernel_s_products(function, options, monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES", 2 * 4 * 3 * 7)
    model = Attention(**options)
    translated, own = (hvp.Hessian(function, model, method=x) for x in ("autodiff", "pytorch"))
    assert translated.traceable
    v = normal(0, own.shape[0])
    with sdpa_kernel(SDPBackend.MATH):
        expected = exact_product(function, model, v)
    assert max(error(H @ v, expected) for H in (translated, own)) < 1e-4


def test_attention_in_blocks_is_translated_as_the_plain_kernel_is(monkeypatch):
    found, translate = [], binding.translate
    monkeypatch.setattr(binding, "translate", lambda *x: found.append(translate(*x)) or found[-1])

    def under_autocast(model):
        with torch.autocast("cpu", torch.bfloat16):
            return attended(model).float()

    for most in (10**6, 100):
        monkeypatch.setattr(attention, "MOST_SCORES", most)
        for function in (attended, under_autocast):
            assert hvp.Hessian(function, Attention(length=6, is_causal=True)).traceable
    assert [repr(x.steps) for x in found[:2]] == [repr(x.steps) for x in found[2:]]


def test_no_layer_s_scores_are_stored(monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES", 2**17)
    model, scores = Attention(length=512, layers=2), 2 * 4 * 512**2 * 4
    assert peak_bytes(lambda: hvp.Hessian(attended, model)) < scores
