"""Each spelling has PyTorch's value and gradient, and a second derivative that is right."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from hvp._problems.torch.operations import loops
from hvp._problems.torch.operations.plain import squared_distances
from hvp._problems.torch.spellings import FOR_INNER_DERIVATIVES, SPELLINGS
from tests.oracles import error
from tests.torch_models.derivatives import (
    assert_same,
    by_differences,
    by_double_backward,
    by_translation,
    noise,
    respelled,
    translated,
)
from tests.torch_models.inner_derivatives import IMAGES, NORMS, ROWS, part
from tests.torch_models.special_points import GROUPS, LABELS, each, tensor

WORDS, STARTS = torch.tensor([1, 3, 0, 2, 2, 4, 0, 1]), torch.tensor([0, 3, 3, 6, 8])
MANY = noise(2, 30, 3)


def bags(*args, **options):
    return lambda x: F.embedding_bag(args[0], x, *args[1:], **options), ROWS


def sampled(mode, padding, aligned):
    return lambda x: F.grid_sample(x, 4 * part(x, 2, 3, 2, 2), mode, padding, aligned), IMAGES


def largest(x):
    """One row's maximum is 0, as are the entries that it replaces."""
    return torch.zeros_like(x).scatter_reduce_(1, GROUPS, x, "amax", include_self=False)


CASES = {
    **{
        f"cdist, {p}": (lambda x, p=p: torch.cdist(x[None, :3], x.sin(), p), ROWS)
        for p in (0, 0.5, 1, 1.5, 2, 3, torch.inf)
    },
    **{f"pdist, {p}": (lambda x, p=p: F.pdist(x, p), ROWS) for p in (1, 2, 3)},
    "cdist to itself": (lambda x: torch.cdist(x, x), ROWS),
    "cdist to itself, 1.5": (lambda x: torch.cdist(x, x, 1.5), ROWS),
    "cdist of many": (lambda x: torch.cdist(x, x[0, :4].cos()), MANY),
    **{f"bags, {mode}": bags(WORDS, STARTS, mode=mode) for mode in ("sum", "mean", "max")},
    **{
        f"padded bags, {mode}": bags(WORDS.view(4, 2), mode=mode, padding_idx=-5)
        for mode in ("mean", "max")
    },
    "bags with their end": bags(WORDS.int(), STARTS.int(), include_last_offset=True, sparse=True),
    "weighted bags": (
        lambda x: F.embedding_bag(WORDS, x, STARTS, mode="sum", per_sample_weights=part(x, 8)),
        ROWS,
    ),
    "a sparse embedding": (lambda x: F.embedding(WORDS, x, sparse=True), ROWS),
    **each("hardsigmoid", F, 3 * ROWS),
    "activations in place": (lambda x: F.mish(F.hardsigmoid(3 * x, True), True), ROWS),
    **each("multi_margin_loss", F, ROWS, LABELS),
    "weighted margins": (
        lambda x: F.multi_margin_loss(x, LABELS, 2, 0.5, ROWS[0].exp(), reduction="none"),
        ROWS,
    ),
    "one margin": (lambda x: F.multi_margin_loss(x, LABELS[1], reduction="sum"), ROWS[0]),
    "grid_sample": sampled("bilinear", "zeros", False),
    "grid_sample, border": sampled("bilinear", "border", True),
    "grid_sample, nearest": sampled("nearest", "reflection", False),
    "weight_norm": (lambda x: torch._weight_norm(x, part(x, 5, 1)), ROWS),
    "a bias alone": (lambda x: F.layer_norm(x, (4,), bias=x[0]), ROWS),
    "prelu of channels": (lambda x: F.prelu(x, part(x, 4)), IMAGES),
    "normalize at zero": (lambda x: F.normalize(x, eps=0.5), ROWS * (LABELS > 0)[:, None]),
    "powers of zeros in the data": (lambda x: tensor(0, 0, 2) ** x, tensor(0.5, 2, 0)),
    "det": (torch.linalg.det, noise(2, 3, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_against_differences_of_pytorchs_own_gradient(name):
    function, x = CASES[name]
    spelled = respelled(function, SPELLINGS)
    found = by_double_backward(spelled, x)
    assert_same(found, by_differences(function, x), 1e-7)
    assert_same(by_translation(spelled, x), found)


@pytest.mark.parametrize(
    ("function", "x"),
    [(largest, ROWS - ROWS[:, :2].amax(1, True)), (torch.det, ROWS[[0, 1, 1], :3])],
)
def test_where_pytorchs_own_gradient_is_wrong(function, x):
    spelled = respelled(function, SPELLINGS)
    torch.testing.assert_close(spelled(x), function(x))
    assert torch.autograd.gradcheck(spelled, x.clone().requires_grad_())
    assert torch.autograd.gradgradcheck(spelled, x.clone().requires_grad_())


@pytest.mark.parametrize("aligned", [False, True])
def test_a_sample_on_the_border_has_pytorchs_gradient(aligned):
    def sample(theta):
        grid = F.affine_grid(theta, (1, 1, 4, 4), aligned)
        return F.grid_sample(IMAGES[:1, :1, :2, :2], grid, "bilinear", "border", aligned)

    theta = torch.eye(2, 3).double()[None] * (1 if aligned else 2)
    found = by_double_backward(respelled(sample, SPELLINGS), theta)
    torch.testing.assert_close(found[1], by_differences(sample, theta)[1])


def test_the_distances_of_many_points_to_themselves_are_accurate_in_float32():
    def energy(x, mode="use_mm_for_euclid_dist_if_necessary"):
        return torch.cdist(x, x, compute_mode=mode).double()

    x = noise(40, 16) + 1
    exact = respelled(lambda x: energy(x, "donot_use_mm_for_euclid_dist"), SPELLINGS)
    found = by_double_backward(respelled(energy, SPELLINGS), x.float())
    assert error(found[2], by_double_backward(exact, x)[2]) < 1e-4


def test_squared_distances_keep_their_curvature_at_zero():
    def squares(x):
        return squared_distances(x, MANY[1])

    assert_same(by_double_backward(squares, MANY[1]), by_differences(squares, MANY[1]), 1e-7)


@pytest.mark.parametrize("name", NORMS)
def test_an_elementary_norm_has_pytorchs_value(name):
    function, x = NORMS[name]
    torch.testing.assert_close(respelled(function, FOR_INNER_DERIVATIVES)(x), function(x))


def normed(x, y):
    return F.layer_norm(x, (3,), y[0])


def test_running_statistics_are_updated_once():
    mean, variance = torch.zeros(4), torch.ones(4)
    respelled(lambda x: F.batch_norm(x, mean, variance, training=True), FOR_INNER_DERIVATIVES)(
        ROWS.float()
    )
    torch.testing.assert_close(mean, 0.1 * ROWS.float().mean(0))
    torch.testing.assert_close(variance, 0.9 + 0.1 * ROWS.float().var(0))


@pytest.mark.parametrize(
    "function", [torch.cdist, F.cosine_similarity, torch.logaddexp, torch.pow, normed]
)
def test_autocast_gives_pytorchs_dtype(function):
    x = MANY[0].abs().bfloat16()
    with torch.autocast("cpu"):
        found, expected = (
            respelled(function, SPELLINGS | FOR_INNER_DERIVATIVES)(x, x + 1),
            function(x, x + 1),
        )
    torch.testing.assert_close(found, expected)


TARGETS = torch.tensor([[1, 1, 2], [3, 2, -100], [2, -100, -100]])
LOGITS, FRAMES, LENGTHS = noise(7, 3, 4), (7, 5, 3), (3, 2, 1)


def ctc(*args, **options):
    return lambda x: F.ctc_loss(x.log_softmax(-1), *args, **options)


CTC = {
    **{way: ctc(TARGETS, FRAMES, LENGTHS, reduction=way) for way in ("mean", "sum", "none")},
    "tensors of lengths": ctc(TARGETS.int(), torch.tensor(FRAMES), torch.tensor(LENGTHS)),
    "concatenated": ctc(TARGETS[TARGETS >= 0], FRAMES, LENGTHS),
    "another blank": ctc(TARGETS - 1, FRAMES, LENGTHS, blank=3),
    "an empty target": ctc(TARGETS, FRAMES, (3, 0, 1)),
    "only empty targets": ctc(TARGETS[0, :0], FRAMES, (0, 0, 0)),
    "no frames": ctc(TARGETS, (7, 0, 0), (3, 0, 1), zero_infinity=True),
    "too few frames": ctc(TARGETS, (3, 5, 3), LENGTHS, zero_infinity=True),
    "unbatched": lambda x: ctc(TARGETS[0], torch.tensor(6), torch.tensor(3), reduction="none")(
        x[:, 0]
    ),
}


def with_a_scan(function):
    """The translation runs the one operation, as a recording has it."""

    def run(x):
        token = loops.recorder.set(lambda operation, operands, run: operation(*operands))
        try:
            return function(x)
        finally:
            loops.recorder.reset(token)

    return run


@pytest.fixture
def traceable_ctc():
    """The operation has no values of its own, but the tests' capture runs it on real tensors."""
    library = torch.library.Library("hvp", "IMPL")
    library.impl("ctc", lambda emissions, *_: torch.zeros_like(emissions[0]), "CPU")
    yield
    library._destroy()


@pytest.mark.usefixtures("traceable_ctc")
@pytest.mark.parametrize("name", CTC)
def test_ctc(name):
    spelled = respelled(CTC[name], SPELLINGS)
    assert spelled(LOGITS).shape == CTC[name](LOGITS).shape
    found = by_double_backward(spelled, LOGITS)
    assert_same(found, by_differences(CTC[name], LOGITS), 1e-7)
    assert_same(by_translation(with_a_scan(spelled), LOGITS), found)


def test_an_impossible_target_costs_infinity():
    function = ctc(TARGETS, (3, 5, 3), LENGTHS, reduction="none")
    torch.testing.assert_close(respelled(function, SPELLINGS)(LOGITS), function(LOGITS))


@pytest.mark.usefixtures("traceable_ctc")
def test_a_long_alignment_is_one_accurate_scan_in_float32():
    targets = torch.tensor(np.random.default_rng(0).integers(1, 9, (2, 60)))
    loss, x = respelled(ctc(targets, (400, 300), (60, 20)), SPELLINGS), 3 * noise(400, 2, 9)
    v = noise(*x.shape, seed=1)
    expected = torch.autograd.functional.vhp(loss, x, v)[1]
    assert error(torch.autograd.functional.vhp(loss, x.float(), v.float())[1], expected) < 1e-4
    function, at = translated(with_a_scan(loss), x.float()), x.float().numpy()
    assert len(jax.make_jaxpr(function)(at).eqns) < 400
    found = jax.jit(lambda x, v: jax.jvp(jax.grad(function), (x,), (v,))[1])(at, v.float().numpy())
    assert error(found, expected) < 1e-4


WRONG_CALLS = {
    "more frames than there are": lambda: ctc(TARGETS, (8, 5, 3), LENGTHS)(LOGITS),
    "a longer target": lambda: ctc(TARGETS, FRAMES, (4, 2, 1))(LOGITS),
    "an unknown reduction": lambda: ctc(TARGETS, FRAMES, LENGTHS, reduction="all")(LOGITS),
    "other columns": lambda: torch.cdist(ROWS, ROWS[:, :1]),
    "a negative order": lambda: torch.pdist(ROWS, -1),
    "a late first bag": lambda: F.embedding_bag(WORDS, ROWS, STARTS[1:]),
    "an unknown mode": lambda: F.embedding_bag(WORDS, ROWS, STARTS, mode="min"),
    "another shape": lambda: F.layer_norm(ROWS, (5,)),
    "no square": lambda: torch.det(ROWS[:2, :3]),
    "an unknown option": lambda: torch.sinc(ROWS, scale=2),
}


@pytest.mark.parametrize("name", WRONG_CALLS)
def test_a_wrong_call_raises_pytorchs_own_error(name):
    errors = []
    for spellings in ({}, SPELLINGS | FOR_INNER_DERIVATIVES):
        with pytest.raises((RuntimeError, TypeError, ValueError)) as caught:
            respelled(WRONG_CALLS[name], spellings)()
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]
