"""The table of operations has the right derivatives, also at special points and inside a loss."""

import jax
import numpy as np
import pytest
import torch
from torch.ao import quantization
from torch.nn import functional as F

from hvp._problems.torch.operations import activations
from hvp._problems.torch.spellings import FOR_INNER_DERIVATIVES, SPELLINGS
from hvp._problems.torch.translation import Untranslatable, translate
from tests.compiler.cases import quick_and_system
from tests.torch_models.derivatives import (
    assert_same,
    by_compiler,
    by_differences,
    by_double_backward,
    by_translation,
    fitted,
    noise,
    respelled,
    slope,
    tangent,
    translated,
    value_of,
)
from tests.torch_models.inner_derivatives import LAYERS, LOSSES, NORMS, PICKS, ROWS
from tests.torch_models.special_points import KINKED, LINE, PAIRS, POOLS, SINGULAR, SMOOTH, UNIT

OF_DIFFERENCES = 1e-7


def assert_agree(function, x, spellings=SPELLINGS):
    """The translation and the fallback give the same, which is returned."""
    function = respelled(function, spellings)
    found = by_translation(function, x)
    assert_same(found, by_double_backward(function, x))
    return found


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_function_has_its_true_derivatives(name):
    function, x = SMOOTH[name]
    assert_same(assert_agree(function, x), by_differences(function, x), OF_DIFFERENCES)


@pytest.mark.parametrize("name", SMOOTH)
def test_the_fallback_keeps_the_curvature_of_a_perfect_fit(name):
    function, x = fitted(*SMOOTH[name]), SMOOTH[name][1]
    found = by_double_backward(respelled(function, SPELLINGS), x)
    assert_same(found, by_differences(function, x), OF_DIFFERENCES)


@pytest.mark.parametrize("name", KINKED)
def test_a_kink_has_the_derivatives_of_the_installed_pytorch(name):
    function, x = KINKED[name]
    found = assert_agree(function, x)
    np.testing.assert_allclose(found[0], value_of(function, x), atol=1e-12)


@pytest.mark.parametrize(
    "name", quick_and_system(list(POOLS)[1:2], list(POOLS)[:1] + list(POOLS)[2:])
)
def test_the_first_of_equal_entries_wins_a_pool(name):
    function, x = POOLS[name]
    for f in (function, slope(function)):
        expected = by_double_backward(f, x)[2]
        np.testing.assert_allclose(by_compiler(f, x), expected, atol=1e-9)


@pytest.mark.parametrize("name", SINGULAR)
def test_a_root_of_zero_stays_finite(name):
    value, gradient, product = by_translation(*SINGULAR[name])
    expected = by_double_backward(*SINGULAR[name])
    np.testing.assert_allclose(value, expected[0], atol=1e-12)
    np.testing.assert_allclose(gradient, expected[1], atol=1e-12)
    assert np.isfinite(product).all()


@pytest.mark.parametrize(
    ("function", "x"),
    [(lambda x: torch.atan2(*x), PAIRS), (lambda x: torch.xlogy((x > 0).to(x), x), UNIT)],
)
def test_two_zeros_stay_finite(function, x):
    assert all(np.isfinite(part).all() for part in by_translation(function, x))


@pytest.mark.parametrize(
    "state", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
def test_pytorch_is_asked_about_a_kink_in_any_state(state):
    expected = activations.expansion(torch.ops.aten.elu, 0.0, 0.5)
    activations.expansion.cache_clear()
    with state():
        assert activations.expansion(torch.ops.aten.elu, 0.0, 0.5) == expected


def assert_right_inside(function, x):
    spellings = SPELLINGS | FOR_INNER_DERIVATIVES
    found = assert_agree(function, x, spellings)
    assert_same(found, by_differences(respelled(function, spellings), x), OF_DIFFERENCES)
    np.testing.assert_allclose(found[0], value_of(respelled(function, {}), x), atol=1e-9)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_differentiates_inside(name):
    assert_right_inside(LOSSES[name], ROWS)


INSIDE = LAYERS | NORMS
QUICK = ["convolution", "transposed", "bilinear", "updates of slices", "messages", "layer_norm"]


@pytest.mark.parametrize("name", quick_and_system(QUICK, [x for x in INSIDE if x not in QUICK]))
def test_a_backward_pass_inside(name):
    function, x = INSIDE[name]
    if name == "distances":  # PyTorch's own backward has no derivative.
        function = respelled(function, SPELLINGS)
    assert_right_inside(slope(function), x)


@pytest.mark.system
@pytest.mark.parametrize("name", [x for x in INSIDE if x != "distances"] + ["logdet"])
def test_a_forward_mode_derivative_inside(name):
    function, x = (INSIDE | SMOOTH)[name] if name == "logdet" else INSIDE[name]
    assert_right_inside(tangent(function), x)


# These have no slope, no finite third derivative, or one that PyTorch bounds in its own way.
ROUGH = {"0-norm of zeros", "a complex length of zero", "power 2.5", "saturated probabilities"}


@pytest.mark.system
@pytest.mark.parametrize("name", [x for x in SMOOTH | KINKED if x not in ROUGH])
def test_a_backward_pass_inside_at_special_points(name):
    function, x = (SMOOTH | KINKED)[name]
    assert_agree(slope(function), x, SPELLINGS | FOR_INNER_DERIVATIVES)


SECOND = "tanh sigmoid silu gelu softplus elu mish logsigmoid".split()


@pytest.mark.parametrize("name", quick_and_system(SECOND[:1], SECOND[1:]))
def test_a_second_derivative_inside(name):
    function = slope(slope(getattr(F, name)))
    assert_agree(function, LINE)
    assert_right_inside(function, LINE + 0.1)


SCALES, ZEROS = torch.tensor([0.1, 0.3, 0.07, 0.25, 1]), torch.tensor([0, 3, -2, 1, 0]).int()
QUANTIZERS = {
    "numbers": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
    "tensors": lambda x: torch.fake_quantize_per_tensor_affine(x, SCALES[:1], ZEROS[1:2], -8, 7),
    "channels": lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS, 0, -8, 7),
    # Here a kernel may fuse its product and sum, so only an exact product has one result at a tie.
    "real zeros": lambda x: torch.fake_quantize_per_channel_affine(
        x, torch.full((5,), 0.25), ZEROS / 2, 0, -8, 7
    ),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_fake_quantization_rounds_as_pytorch_does(name):
    x = (torch.arange(-40, 40) / 2 * SCALES[:, None]).requires_grad_()  # half are ties
    expected = QUANTIZERS[name](x)
    y, pull = jax.vjp(jax.jit(translated(QUANTIZERS[name], x.detach())), x.detach().numpy())
    np.testing.assert_array_equal(y, expected.detach())
    np.testing.assert_array_equal(pull(y)[0], torch.autograd.grad(expected, x, expected)[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["default_fake_quant", "default_per_channel_weight_fake_quant"])
def test_an_observer_is_translated_with_its_quantizer(name):
    def quantize(x):
        quantizer = getattr(quantization, name)()
        quantizer(x / 2)
        return quantizer(x)

    x = ROWS.float()
    np.testing.assert_allclose(translated(quantize, x)(x.numpy()), quantize(x), rtol=1e-6)


def test_embedding_renorm_shortens_only_the_rows_that_are_used():
    def renormed(table, words):
        return [torch.embedding_renorm_(table.clone(), words, 1.2, 2)]

    table = ROWS.float()
    (found,) = translate(renormed, [table, PICKS])(
        *map(jax.numpy.asarray, (table.numpy(), PICKS.numpy()))
    )
    np.testing.assert_allclose(found, renormed(table, PICKS)[0], rtol=1e-6)


def test_strides_over_a_part_of_a_tensor_are_refused():
    with pytest.raises(Untranslatable, match="as_strided"):
        translate(lambda x: [x[1:].as_strided((2, 2), (1, 2), 0)], [noise(6)])


def test_a_shape_that_depends_on_values_does_no_harm_where_no_output_needs_it():
    def function(x):
        (x[x > 0] * 2).t().mean(), x.nonzero().sum()
        return [x.sin()]

    assert [step.name for step in translate(function, [noise(6)]).steps] == ["sin"]
    with pytest.raises(Untranslatable, match="nonzero"):
        translate(lambda x: [x.nonzero().sum()], [noise(6)])


def test_equal_numbers_of_different_types_give_different_results():
    translation = translate(lambda x: [x * True, x * 1, x * 1.0], [torch.ones(2, dtype=torch.bool)])
    assert [step.dtype for step in translation.steps] == ["bool", "int64", "float32"]
