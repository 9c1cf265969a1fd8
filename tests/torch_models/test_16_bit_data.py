"""Which tables, masks and numbers of a 16-bit model stay rounded."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import hvp
from tests.oracles import error, normal
from tests.torch_models.reference import (
    EXACT_X,
    NARROW_X,
    SIZE,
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
    products_of,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

BATCHES = [NARROW_X, NARROW_X.clone()]


def rotated(h):
    angles = torch.arange(h.shape[1], dtype=torch.float32, device=h.device) * 0.7
    return h * angles.cos().to(h) + h.roll(1, 1) * angles.sin().to(h)


def test_tables_are_those_of_the_float32_model():
    model, data = network(Through(rotated)).bfloat16(), (NARROW_X, Y)
    products = [
        hvp.Hessian(loss, model, NARROW_X) @ V,
        hvp.Hessian(loss, model, NARROW_X, method="pytorch") @ V,
        hvp.Hessian.from_batches(loss, model, Loader(BATCHES)) @ V,
        hvp.hvp(loss, model, V, NARROW_X),
    ]
    assert max(error(x, exact_product(loss, model, V, NARROW_X)) for x in products) < 1e-5
    wide = copy.deepcopy(model).double()
    J = jacobian(losses(wide, (EXACT_X, Y)), wide)
    found = hvp.influence(np.eye(SIZE, dtype="f"), losses, model, data, data, damping=0.0)
    assert error(found.scores, -J @ J.T) < 1e-5


def masked_by_a_number(x):
    bias = (x < -1).to(x) * -10000.0
    return x.masked_fill(bias == -10000.0, 0)


@pytest.mark.parametrize("prepare", [masked_by_a_number, lambda x: (x * 300).sin()])
def test_data_whose_rounding_is_magnified_stay_as_written(prepare):
    model = network().bfloat16()
    H = hvp.Hessian(lambda model, x: loss(model, prepare(x)), model, NARROW_X)
    assert error(H @ V, exact_product(loss, model, V, prepare(NARROW_X))) < 1e-5


def test_a_float32_model_rounds_its_data_as_it_asks():
    H = hvp.Hessian(lambda model, x: loss(model, x.bfloat16().float()), network(), X)
    assert error(H @ V, exact_product(loss, network(), V, NARROW_X)) < 1e-5


def error_against_float32(of_logits, dtype=torch.bfloat16):
    """In float64, a mask of -1e9 would not swallow what it is added to."""

    def function(model, x):
        return of_logits(model(x))

    model, x = network().to(dtype), X.to(dtype)
    expected = products_of(function, copy.deepcopy(model).float(), x.float())(V)
    return error(hvp.Hessian(function, model, x) @ V, expected)


TABLE = torch.tensor(normal(2, 10, 2))
IS_HIDDEN = TABLE > 0.5
POSITIONS = torch.arange(1000, 1010)


def attended(z, bias):
    return F.scaled_dot_product_attention(z[None], z[None], z[None], bias).square().mean()


def interleaved(z):
    table = torch.zeros_like(z)
    table[::2], table[1::2] = TABLE[:5], TABLE[5:]
    return table


TABLES = {
    "a bias of attention": lambda z: attended(z, (0.3 * POSITIONS[None]).to(z)),
    "rounded on purpose": lambda z: attended(z, (TABLE[:1, :1].bfloat16() * POSITIONS).to(z) / 7),
    "masked in 16 bits": lambda z: (z * (TABLE.to(z) * IS_HIDDEN.bfloat16())).exp().sum(),
    "joined to results": lambda z: torch.cat([z, (TABLE * 300).to(z)], 1).sin().prod(1).sum(),
    "repeated": lambda z: (z * TABLE[:5].to(z).repeat(2, 1)).exp().sum(),
    "written in parts": lambda z: (z * interleaved(z)).exp().sum(),
    "a range": lambda z: (z * torch.arange(0.1, 2.05, 0.1, dtype=z.dtype).view(10, 2)).exp().sum(),
}


@pytest.mark.parametrize("name", TABLES)
def test_other_tables(name):
    assert error_against_float32(TABLES[name]) < 2e-5


def test_a_float32_model_rounds_integers_as_pytorch_does():
    def function(model, x):
        return attended(model(x), (TABLE[:1, :1].bfloat16() * (POSITIONS + 7)).to(x))

    found = hvp.Hessian(function, network(), X) @ V
    assert error(found, exact_product(function, network(), V, X)) < 1e-4


IS_SHOWN = {
    "added": lambda z: z + IS_HIDDEN.to(z) * -1e9 != -1e9,
    "ordered": lambda z: z + IS_HIDDEN.to(z) * -1e30 > -1e30,
    "filled": lambda z: z.masked_fill(IS_HIDDEN, -1e4) != -1e4,
    "cast": lambda z: z.where(~IS_HIDDEN, (IS_HIDDEN * -999.0).to(z)) != -999,
    "clamped": lambda z: z.clamp(max=0.3) < 0.3,
}


@pytest.mark.parametrize("name", IS_SHOWN)
def test_a_number_that_comes_back_is_known_again(name):
    assert error_against_float32(lambda z: (z * IS_SHOWN[name](z)).square().mean()) < 1e-5


def test_the_check_sees_a_fill_value_that_is_not_known_again():
    def of_logits(z):
        z = z.masked_fill(IS_HIDDEN, -1e4)
        return (z * (z != torch.tensor(-1e4))).square().mean()

    with pytest.warns(RuntimeWarning, match="That is slower"):
        assert error_against_float32(of_logits) < 1e-5


def test_the_end_of_float16s_range_swallows_a_row_that_is_masked_whole():
    def of_logits(z):
        mask = torch.zeros_like(z).masked_fill(IS_HIDDEN[:, :1], torch.finfo(z.dtype).min)
        return ((z + mask).softmax(1) * z).square().sum()

    assert error_against_float32(of_logits, torch.float16) < 1e-5


def test_a_table_that_overflows_float16_is_infinite():
    def function(model, x):
        is_infinite = (IS_HIDDEN * -1e9).to(x) == -torch.inf
        return model(x).masked_fill(is_infinite, 0).square().sum()

    def expected(model, x):
        return model(x).masked_fill(IS_HIDDEN, 0).square().sum()

    model, x = network().half(), X.half()
    found = hvp.Hessian(function, model, x) @ V
    assert error(found, exact_product(expected, model, V, x)) < 1e-5
