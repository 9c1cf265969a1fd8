"""A translation is used only where it gives PyTorch's own results, and rounding never costs it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import hvp
from hvp._problems.torch.operations import ATEN
from hvp._problems.torch.rounding import Reference, norms
from tests.oracles import error, normal
from tests.torch_models.reference import (
    Loader,
    Through,
    V,
    X,
    Y,
    assert_translated,
    exact_product,
    jacobian,
    loss,
    losses,
    network,
    over_batches,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def plant(monkeypatch):
    """Puts another function into the table."""
    hvp.clear_caches()
    yield lambda name, function: monkeypatch.setitem(ATEN, name, function)
    hvp.clear_caches()


@jax.custom_jvp
def sine_without_curvature(x):
    return jnp.sin(x)


sine_without_curvature.defjvps(lambda t, _, x: t * jax.lax.stop_gradient(jnp.cos(x)))


def each_way(function, model):
    """Products of one loss through each interface."""
    return {
        "Hessian": lambda: hvp.Hessian(function, model, X) @ V,
        "hvp": lambda: hvp.hvp(function, model, V, X),
        "list": lambda: hvp.Hessian.from_batches(function, model, [X, X]) @ V,
        "loader": lambda: hvp.Hessian.from_batches(function, model, Loader([X, X])) @ V,
    }


@pytest.mark.parametrize("way", each_way(None, None))
def test_a_wrong_second_derivative_beside_a_right_first_one_is_caught(plant, way):
    plant("sin", sine_without_curvature)
    model = network(Through(torch.sin))
    with pytest.warns(RuntimeWarning, match="another second derivative in '0.weight'"):
        found = each_way(loss, model)[way]()
    assert error(found, exact_product(loss, model, V, X)) < 1e-5


def test_a_fault_that_zero_weights_hide_is_caught_before_training_shows_it(plant):
    plant("sin", sine_without_curvature)
    model = network(Through(torch.sin))
    nn.init.zeros_(model[2].weight)
    with pytest.warns(RuntimeWarning, match="another second derivative"):
        hvp.Hessian(loss, model)


def test_a_fault_that_a_zero_argument_hides_is_caught_once_that_grows(plant):
    def penalized(model, x, weight):
        return loss(model, x) + weight * model[0].weight.sin().sum()

    plant("sin", sine_without_curvature)
    assert_translated(penalized, network(), X, torch.tensor(0.0))
    with pytest.warns(RuntimeWarning, match="another second derivative in '0.weight'"):
        hvp.Hessian(penalized, network(), X, torch.tensor(3.0))


def test_a_fault_in_a_small_leaf_is_not_lost_among_large_ones(plant):
    plant("sin", sine_without_curvature)

    def mostly_right(model):
        return 30 * model[0].weight.square().sum() + 1e-1 * model[2].bias.sin().sum()

    with pytest.warns(RuntimeWarning, match="another second derivative in '2.bias'"):
        hvp.Hessian(mostly_right, network())


def test_a_verdict_at_other_weights_excuses_no_gradient(plant):
    plant("sin", lambda x: jnp.sin(x) + jnp.where(x > 9, x - jax.lax.stop_gradient(x), 0) / 100)
    model = network(Through(torch.sin))
    assert_translated(loss, model, X)
    nn.init.constant_(model[0].bias, 20)
    with pytest.warns(RuntimeWarning, match="another gradient in '0.weight'"):
        assert error(hvp.Hessian(loss, model, X) @ V, exact_product(loss, model, V, X)) < 1e-4


@pytest.mark.parametrize("kind", [list, Loader])
def test_kfac_compares_a_product_and_the_gradient_of_every_batch(plant, kind):
    def build(criterion, batches):
        hvp.KFAC.from_batches(lambda m, x: m(x), criterion, network(), kind(batches))

    plant("sin", sine_without_curvature)
    with pytest.raises(TypeError, match=r"KFAC needs.*another second derivative"):
        build(lambda out, x: out.sin().mean(), [X, X])
    plant("cos", lambda x: jnp.cos(x) + jnp.where(x > 9, x - jax.lax.stop_gradient(x), 0))
    with pytest.raises(TypeError, match=r"KFAC needs.*another gradient"):
        build(lambda out, x: (out + x[:, :1]).cos().mean(), [X, X, X + 12 * (X[0, 0] == X)])


def test_the_other_entry_points_are_guarded_too(plant):
    plant("sin", lambda x: 1.01 * jnp.sin(x) - jax.lax.stop_gradient(jnp.sin(x)) / 100)
    model, forward = network(Through(torch.sin)), lambda m, x: m(x)
    with pytest.warns(RuntimeWarning, match="another gradient"):
        J = hvp.Jacobian(forward, model, X)
    assert error(J @ V, jacobian(model(X), model) @ V) < 1e-5
    with pytest.raises(TypeError, match=r"KFAC needs.*another gradient"):
        hvp.KFAC(forward, lambda out, x: F.cross_entropy(out, Y), model, X)
    G = jacobian(losses(model, (X, Y)), model)
    with pytest.warns(RuntimeWarning, match="other results"):
        found = hvp.influence(np.eye(26, dtype="f"), losses, model, (X, Y), (X, Y), damping=0.0)
    assert error(found.scores, -G @ G.T) < 1e-5


def test_building_again_compiles_nothing_and_takes_no_product(compilations):
    model, calls = network(), []

    def counting(model, x):
        calls.append(None)
        return loss(model, x)

    assert_translated(counting, model, X)
    with torch.no_grad():
        model[0].weight.mul_(1.1)
    calls.clear(), compilations.clear()
    hvp.Hessian(counting, model, X)
    assert (len(calls), compilations) == (1, [])


def test_a_hook_that_comes_later_counts():
    model = network()
    assert_translated(loss, model, X)
    model[0].weight.register_hook(lambda g: g)
    assert_translated(loss, model, X)
    model[0].weight.register_hook(lambda g: 0 * g)
    with pytest.warns(RuntimeWarning, match="another gradient in '0.weight'"):
        H = hvp.Hessian(loss, model, X)
    kept = np.arange(len(V)) >= 12
    assert error(H @ V, kept * exact_product(loss, network(), kept * V, X)) < 1e-5
    assert hvp.eigsh(H, 1).ok


def test_solvers_refuse_a_matrix_that_a_hook_makes_asymmetric():
    model = network()
    model[0].weight.register_hook(lambda g: g.clamp(-1e-2, 1e-2))
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match=r"hook.*from symmetric"):
        hvp.eigsh(hvp.Hessian(loss, model, X), 1)
    assert not hvp.check(loss, model, X).ok


def test_a_saturated_softmax_keeps_its_translation():
    model = network()
    with torch.no_grad():
        model[2].weight.mul_(300)
        logits = model(X)
    gaps = (logits[:, 0] - logits[:, 1]).abs()
    x, y = X[gaps > 17], logits.argmax(1)[gaps > 17]
    assert len(x) > 1
    assert_translated(loss, model, x, y, most=1e-3)


def test_a_relu_that_rounding_flips_keeps_its_translation(plant):
    """The first example lies on a kink, where the translation rounds to the other side."""
    plant("relu", lambda x: jnp.where(x > -2e-7, x, 0))
    model = network(nn.ReLU())
    with torch.no_grad():
        model[0].bias.sub_(model[0](X)[0] + 1e-7)
    assert (model[0](X)[0] < 0).all()
    assert hvp.Hessian(loss, model, X).traceable


def test_an_expert_that_rounding_flips_keeps_its_translation(plant):
    plant("argmax", lambda x, dim, keepdim=False: jnp.argmax(x + jnp.array([0, 1e-6]), dim))

    def routed(model, x):
        hidden = model[0](x)
        first = (hidden[:, :2].argmax(1) == 0)[:, None]
        return F.cross_entropy(model[2](torch.where(first, hidden.sin(), hidden.cos())), Y)

    model = network()
    with torch.no_grad():
        gap = model[0](X)[0]
        model[0].bias[1] += gap[0] - gap[1] - 3e-7
    assert hvp.Hessian(routed, model, X).traceable


def test_a_minimum_keeps_its_translation():
    model = network()
    target = model(X).detach()
    assert_translated(lambda m, x, y: 1e3 * F.mse_loss(m(x), y), model, X, target)


LABELS = [torch.tensor(y) for y in ([0, 1, 1, 0, -100], [0, -100, -100, -100, 1])]
BATCHES = list(zip(X.split(5), LABELS, strict=True))


def total(model, x, y):
    return F.cross_entropy(model(x), y, reduction="sum")


READING = {
    "a mask": lambda m, b: total(m, *b) / len(b[1][b[1] >= 0]),
    "nonzero": lambda m, b: total(m, *b) / (b[1] >= 0).nonzero().size(0),
    "unique": lambda m, b: total(m, *b) / len(b[1][:4].unique()),
    "a list of tensors": lambda m, b: total(m, b[0], torch.tensor(list(b[1]))),
    "an older constructor": lambda m, b: total(m, b[0], torch.LongTensor(list(b[1]))),
    "a list as an index": lambda m, b: m(b[0])[:, list(b[1].clamp(min=0))].cumsum(0).sin().sum(),
    "a view that is written": lambda m, b: total(m, *b) / written(b[1]).sum().item(),
}


def written(y):
    counts = torch.zeros(2, len(y))
    counts[0] = y >= 0
    return counts


@pytest.mark.parametrize("kind", [list, Loader])
@pytest.mark.parametrize("case", READING)
def test_nothing_is_frozen_from_the_first_batch(case, kind):
    model, function = network(), READING[case]
    H = hvp.Hessian.from_batches(function, model, kind(BATCHES), weight=lambda batch: 1)
    assert error(H @ V, over_batches(function, model, V, BATCHES, [1, 1])) < 1e-5


def test_a_loader_s_later_passes_run_on_the_snapshot():
    model, function = network(), READING["a mask"]
    with pytest.warns(RuntimeWarning, match="weighted by their leading size"):
        H = hvp.Hessian.from_batches(function, model, Loader(BATCHES))
    before = H @ V
    nn.init.zeros_(model[0].weight)
    model[1] = nn.Dropout()
    assert np.array_equal(H @ V, before)


def test_many_different_programs_are_left_to_pytorch():
    model, batches = network(), [(X, Y, torch.tensor(n + 1.0)) for n in range(20)]

    def scaled(model, batch):
        return loss(model, *batch[:2]) * batch[2].item()

    with pytest.warns(RuntimeWarning, match="over 16 programs"):
        H = hvp.Hessian.from_batches(scaled, model, batches)
    assert error(H @ V, 10.5 * exact_product(loss, model, V, X)) < 1e-5


@pytest.mark.parametrize("kind", [list, Loader])
@pytest.mark.parametrize("bad", [([1, 500], [0, 1]), ([1, 2], [0, -1])], ids=["token", "label"])
def test_a_bad_index_in_a_later_batch_is_pytorch_s_error(bad, kind):
    batches = [tuple(map(torch.tensor, pair)) for pair in (([1, 2], [0, 1]), bad)]
    with pytest.raises(IndexError):
        hvp.Hessian.from_batches(lambda m, b: loss(m, *b), nn.Embedding(9, 2), kind(batches))


@pytest.mark.parametrize("kind", [list, Loader])
@pytest.mark.parametrize("start", [5000, 2**40], ids=["wraps", "does not fit"])
def test_integers_that_need_64_bits(start, kind):
    def hashed(model, ids):
        return model(ids * 1000003 % 7).tanh().square().mean()

    torch.manual_seed(0)
    model, batches, v = nn.Embedding(7, 2), [torch.arange(6), torch.arange(6) + start], V[:14]
    with pytest.warns(RuntimeWarning, match="in batch 1|JAX_ENABLE_X64"):
        H = hvp.Hessian.from_batches(hashed, model, kind(batches))
    assert error(H @ v, over_batches(hashed, model, v, batches, [1, 1])) < 1e-5


def test_influence_runs_every_batch_in_pytorch():
    def hashed(model, ids):
        return model(ids * 1000003 % 7).tanh().square().mean(1)

    torch.manual_seed(0)
    model, ids = nn.Embedding(7, 2), torch.tensor([1, 2, 3, 5000, 6000, 7000])
    G, train = jacobian(hashed(model, ids), model), [(x,) for x in ids.split(3)]
    A, function = np.eye(14, dtype="f"), lambda m, b: hashed(m, b[0])
    with pytest.warns(RuntimeWarning, match="other results on some examples"):
        found = hvp.influence(A, function, model, train, (ids,), damping=0.0)
    assert error(found.scores, -G @ G.T) < 1e-5


def test_outputs_that_depend_on_each_other_count_once_in_gauss_newton():
    def forward(model, x):
        hidden = model[:2](x)
        return {"hidden": hidden, "logits": model[2](hidden), "unread": hidden.exp()}

    def criterion(outputs, x):
        return (outputs["hidden"].square().sum() + outputs["logits"].mul_(2).square().sum()) / 2

    model = network()
    J = jacobian(torch.cat([model[:2](X).ravel(), 2 * model(X).ravel()]), model)
    for method in ("autodiff", "pytorch"):
        G = hvp.GaussNewton(forward, criterion, model, X, method=method)
        assert error(G @ V, J.T @ J @ V) < 1e-5


def test_a_criterion_may_take_a_distribution_but_no_hidden_result():
    model, kept = network(), []
    G = hvp.GaussNewton(
        lambda m, x: torch.distributions.Normal(m(x), 1.0, validate_args=False),
        lambda normal, x: -normal.log_prob(x[:, :2]).sum(),
        model,
        X,
    )
    J = jacobian(model(X), model)
    assert error(G @ V, J.T @ J @ V) < 1e-5
    model[1].register_forward_hook(lambda _, __, output: kept.append(output))
    with pytest.raises(TypeError, match="not among the tensors that forward returns"):
        hvp.GaussNewton(lambda m, x: m(x), lambda z, x: z.sum() + kept[-1].sum() ** 2, model, X)


def test_a_parameter_that_the_criterion_reads_has_its_gradient():
    model = network()
    with pytest.warns(RuntimeWarning, match="another gradient in '2.bias'"):
        G = hvp.GaussNewton(lambda m: m(X), lambda z: z.sum() + 5 * model[2].bias.sum(), model)
    assert error(G.gradient["2.bias"], np.full(2, 15.0)) < 1e-6


def test_influence_refuses_to_round_float64_data_that_the_losses_need():
    def since_start(model, batch):
        return losses(model, ((batch[0] - batch[2][:, None]).float(), batch[1]))

    def run(start):
        data = X.double() + start, Y, torch.full((10,), start, dtype=torch.float64)
        return hvp.influence(np.eye(26, dtype="f"), since_start, network(), data, data, damping=0.0)

    model = network()
    G = jacobian(losses(model, (X, Y)), model)
    assert error(run(0.0).scores, -G @ G.T) < 1e-5
    with pytest.raises(ValueError, match="float64 digits"):
        run(1e9)


def test_only_numbers_that_are_drawn_and_used_are_refused():
    def own_kernel(model, x):
        backends = torch.nn.attention.SDPBackend
        with torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.MATH]):
            return F.scaled_dot_product_attention(*[model(x)[None, None]] * 3).square().mean()

    def unused_draw(model, x):
        is_skipped = torch.rand([]) < 0.5
        return 0 * x.sum() if model.training and is_skipped else loss(model, x)

    assert hvp.Hessian(own_kernel, network(), X).traceable
    assert_translated(loss, network(nn.RReLU()).eval(), X)
    assert_translated(unused_draw, network().eval(), X)
    for function, model in [(unused_draw, network()), (loss, network(nn.RReLU()))]:
        with pytest.raises(ValueError, match="random numbers"):
            hvp.Hessian(function, model, X)


def new_leaf(h):
    return h * h.detach().requires_grad_()[:, :1]


def detached_in_place(h):
    return h * (2 * h).detach_()


def written_through_an_alias(h):
    h = h + 0
    h.detach().mul_(2)
    return h.sin()


def added_to_a_detached_one(h):
    kept = h.sin().detach()
    kept += h**2
    return kept * h


def viewed_without_gradient(h):
    with torch.no_grad():
        column = h[:, :1]
    return h * column


def masked_like(h):
    mask = torch.full_like(h, -torch.inf)
    with torch.no_grad():
        mask.triu_(2)
    return (h + mask).softmax(1)


STOPS = [
    new_leaf,
    detached_in_place,
    written_through_an_alias,
    added_to_a_detached_one,
    viewed_without_gradient,
    masked_like,
]


@pytest.mark.parametrize("function", STOPS)
def test_the_gradient_stops_where_autograd_stops_it(function):
    assert_translated(loss, network(Through(function)), X)


@pytest.mark.parametrize("log_chances", [lambda x: x.log_softmax(1), lambda x: x.softmax(1).log()])
def test_pytorch_is_accurate_over_a_vocabulary(monkeypatch, log_chances):
    """Like a language model's, these logits share a large term, and most are improbable."""
    torch.manual_seed(0)
    model, x = nn.Linear(3, 4), torch.randn(2, 5, 3)
    head, prior = 1 + torch.randn(4, 50_000), -16.0 * (torch.arange(50_000) > 1)
    v, labels = normal(0, 16), torch.zeros(2, 5, dtype=torch.int64)

    def loss(model, x):
        return F.nll_loss(log_chances((model(x) @ head.to(x) + prior).mT), labels)

    own = hvp.Hessian(loss, model, x, method="pytorch")
    assert error(own @ v, exact_product(loss, model, v, x)) < 1e-4
    monkeypatch.setattr(Reference, "_measure", lambda *_: False)  # No rounding is an excuse.
    assert_translated(loss, model, x)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_norm_of_a_large_tensor_is_summed_in_float64(scale):
    x = normal(0, 701, 503) * np.float32(scale)
    assert norms([torch.tensor(x).T])[0] == pytest.approx(np.linalg.norm(np.float64(x)), 1e-12, 0)
