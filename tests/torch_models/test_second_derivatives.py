"""Where PyTorch's own double backward is wrong without saying so, a product is right or refused."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

import hvp
from tests.oracles import error, normal
from tests.torch_models.reference import by_differences, exact_product

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore:The loss runs on PyTorch's own"
)

X, V = torch.tensor(normal(0, 10, 3)), normal(1, 26)


def network():
    torch.manual_seed(0)
    return nn.ModuleList([nn.Linear(3, 4), nn.Linear(4, 2)])


def forward_with(activation):
    return lambda model, x: model[1](activation(model[0](x)))


def criterion(outputs, x):
    return outputs.square().mean()


def loss_with(activation):
    return lambda model, x: criterion(forward_with(activation)(model, x), x)


def rule(value, saved, slope, decorate=lambda backward: backward):
    """An autograd.Function of one tensor."""

    class Own(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            y = value(x)
            context.save_for_backward(*saved(x, y))
            return y

        @staticmethod
        @decorate
        def backward(context, g):
            return slope(g, *context.saved_tensors)

    return Own.apply


def silu_slope(g, x, s):
    return g * s * (1 + x * (1 - s))


def numpy_cosine(g, x):
    return torch.from_numpy(g.detach().numpy() * np.cos(x.detach().numpy()))


class Power(torch.autograd.Function):
    """In the newer style, with an option and a second output."""

    @staticmethod
    def forward(x, keeps_square=False):
        return x**3, x.argmax()

    @staticmethod
    def setup_context(context, inputs, output):
        context.x, context.square = inputs[0], inputs[0] ** 2 if inputs[1] else None

    @staticmethod
    def backward(context, g, _):
        return 3 * g * (context.x**2 if context.square is None else context.square), None


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(context, g):
        return 2 * g


def straight_through(x):
    return x + (x.round() - x).detach()


SAVES_A_SIGMOID = rule(F.silu, lambda x, y: [x, x.sigmoid()], silu_slope)
IN_NUMPY = rule(torch.sin, lambda x, y: [x], numpy_cosine)
WRONG = {
    "a saved intermediate": SAVES_A_SIGMOID,
    "NumPy": IN_NUMPY,
    "once_differentiable": rule(torch.exp, lambda x, y: [y], torch.mul, once_differentiable),
    "a detached input": rule(torch.sin, lambda x, y: [x], lambda g, x: g * x.detach().cos()),
    "only with an option": lambda x: Power.apply(x)[0] + Power.apply(x, True)[0],
}
RIGHT = {
    "a saved input": (
        rule(F.silu, lambda x, y: [x], lambda g, x: silu_slope(g, x, x.sigmoid())),
        F.silu,
    ),
    "a saved output": (rule(torch.exp, lambda x, y: [y], torch.mul), torch.exp),
    "a saved mask": (rule(F.relu, lambda x, y: [(x > 0).float()], torch.mul), F.relu),
    "kinks": (rule(F.hardtanh, lambda x, y: [x], lambda g, x: g * (x.abs() < 1)), F.hardtanh),
    "straight through": (rule(torch.round, lambda x, y: [], lambda g: g), straight_through),
    "newer style": (lambda x: Power.apply(x)[0], lambda x: x**3),
    "in place": (lambda x: DoubledInPlace.apply(x).sin(), lambda x: (2 * x).sin()),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_function_with_a_wrong_second_derivative_is_refused(case):
    with pytest.raises(TypeError, match=r"second derivative of the autograd.Function (Own|Power)"):
        hvp.hvp(loss_with(WRONG[case]), network(), V, X)


@pytest.mark.parametrize("case", RIGHT)
def test_a_function_with_a_right_one_gives_the_plain_operations_product(case):
    own, plain = RIGHT[case]
    model, state = network(), torch.get_rng_state()
    found = hvp.hvp(loss_with(own), model, V, X)
    assert error(found, exact_product(loss_with(plain), model, V, X)) < 1e-5
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("case", RIGHT)
def test_nothing_right_is_refused_at_any_scale_or_in_16_bits(case):
    for scale in (0, 1e-6, 1e-2, 10):
        for dtype in (torch.float32, torch.bfloat16):
            loss = loss_with(lambda x, scale=scale: RIGHT[case][0](scale * x))
            assert not hvp.Hessian(loss, network().to(dtype), X.to(dtype)).traceable


def test_a_function_that_only_a_later_batch_uses_is_tested_too():
    def loss(model, x):
        return loss_with(SAVES_A_SIGMOID if len(x) < 6 else torch.tanh)(model, x)

    with pytest.raises(TypeError, match="Own is wrong"):
        hvp.Hessian.from_batches(loss, network(), X.split(6))


def test_gauss_newton_needs_the_curvature_only_of_the_criterion():
    model = network()
    own, plain = (
        hvp.GaussNewton(forward_with(f), criterion, model, X) for f in (SAVES_A_SIGMOID, F.silu)
    )
    assert error(own @ V, plain @ V) < 1e-5
    with pytest.raises(TypeError, match="Own is wrong"):
        hvp.GaussNewton(forward_with(F.silu), lambda z, x: SAVES_A_SIGMOID(z).sum(), model, X)
    with pytest.raises(TypeError, match="Own is wrong"):
        hvp.Jacobian(forward_with(IN_NUMPY), model, X)


def test_a_function_that_cannot_run_alone_gets_a_warning():
    matrix = torch.eye(4, dtype=torch.bfloat16)
    own = rule(lambda x: x @ matrix, lambda x, y: [], lambda g: g @ matrix)
    with pytest.warns(RuntimeWarning, match="Own could not be tested"):
        hvp.Hessian(loss_with(own), network().bfloat16(), X.bfloat16(), precision=None)


def test_once_differentiable_is_refused_even_if_it_cannot_run_alone():
    matrix = torch.eye(4, dtype=torch.bfloat16)
    own = rule(lambda x: x @ matrix, lambda x, y: [], lambda g: g @ matrix, once_differentiable)
    with pytest.warns(RuntimeWarning), pytest.raises(TypeError, match="once_differentiable"):
        hvp.hvp(loss_with(own), network().bfloat16(), V, X.bfloat16())


NORMS = {
    "weight": lambda h, bias: h,
    "layer": lambda h, bias: F.layer_norm(h, (4,), bias=bias),
    "batch": lambda h, bias: F.batch_norm(h, None, None, None, bias, True),
    "instance": lambda h, bias: F.instance_norm(h.T[None], bias=bias),
}


@pytest.mark.parametrize("is_translated", [True, False])
@pytest.mark.parametrize("norm", NORMS)
def test_norms_whose_double_backward_is_wrong_against_differences(norm, is_translated):
    torch.manual_seed(0)
    model, last = nn.Linear(3, 4), torch.cosh if is_translated else torch.special.i0
    if norm == "weight":
        model = nn.utils.parametrizations.weight_norm(model)

    def loss(model, x):
        return last(NORMS[norm](model(x), model.bias)).mean()

    H = hvp.Hessian(loss, model, X)
    v = normal(2, H.shape[0])
    assert H.traceable == is_translated
    assert error(H @ v, by_differences(loss, model, v, X)) < 1e-5
