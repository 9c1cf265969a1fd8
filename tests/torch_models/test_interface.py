"""A PyTorch module wherever the library takes params."""

import copy
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import hvp
from tests.oracles import error, normal
from tests.torch_models.reference import (
    SIZE,
    Cube,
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
)


@pytest.fixture(params=["translated", "by PyTorch"])
def model(request):
    if request.param == "translated":
        yield network()
    else:
        with pytest.warns(RuntimeWarning, match="Cube is an autograd.Function"):
            yield network(Through(Cube.apply))


def test_a_product_has_the_form_of_its_vector(model):
    H, expected = hvp.Hessian(loss, model, X, Y), exact_product(loss, model, V, X, Y)
    assert isinstance(H @ V, jax.Array)
    for found in (H @ torch.tensor(V), hvp.hvp(loss, model, torch.tensor(V), X, Y)):
        assert error(found.numpy(), expected) < 1e-5
    tree = H @ dict(model.named_parameters())
    in_order = parameters_to_vector(tree[name] for name, _ in model.named_parameters())
    assert error(in_order, H @ parameters_to_vector(model.parameters())) < 1e-6
    assert list(H.gradient) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert float(H.value) == pytest.approx(loss(model).item(), rel=1e-5)


def test_solvers_and_wrt(model):
    dense = np.stack([exact_product(loss, model, x, X, Y) for x in np.eye(SIZE)])
    H = hvp.Hessian(loss, model, X, Y, wrt=["2.*", "bias"])
    top = hvp.eigsh(H, 1, progress=False)
    assert top.values[0] == pytest.approx(np.linalg.eigvalsh(dense[12:, 12:])[-1], rel=1e-4)
    assert hvp.trace(H, progress=False).value == pytest.approx(np.trace(dense[12:, 12:]), rel=1e-4)
    rows = torch.tensor(normal(2, 3, 14))
    assert error(rows @ H, rows.numpy() @ dense[12:, 12:]) < 1e-5
    b = torch.ones(14)
    x = hvp.cg(H, b, damping=torch.tensor(9.0), tol=1e-5, progress=False).x
    assert error(x, np.linalg.solve(dense[12:, 12:] + 9 * np.eye(14), b.numpy())) < 1e-4
    assert H.block("2").shape == hvp.Hessian(loss, model, X, Y, wrt="2").shape == (10, 10)
    with pytest.raises(ValueError, match=r"'head\.\*' matches no leaf"):
        hvp.Hessian(loss, model, X, Y, wrt="head.*")


def test_gauss_newton_and_fisher(model):
    G = hvp.GaussNewton(
        lambda m, x: {"logits": m(x), "best": m(x).argmax(1)},
        lambda out, x: (out["logits"] ** 2 * (1 + out["best"][:, None])).sum() / 2,
        model,
        X,
    )
    J, scale = jacobian(model(X), model), 1 + model(X).argmax(1).repeat_interleave(2).numpy()
    assert error(G @ V, J.T @ (scale * (J @ V))) < 1e-5
    J = jacobian(losses(model, (X, Y)), model)
    assert error(hvp.EmpiricalFisher(losses, model, (X, Y)) @ V, J.T @ J @ V / 10) < 1e-5


@pytest.mark.parametrize("kind", [list, lambda loader: loader], ids=["list", "loader"])
def test_batches_with_a_short_last_one(model, kind):
    loader = DataLoader(TensorDataset(X, Y), batch_size=4, shuffle=True)
    H = hvp.Hessian.from_batches(
        lambda m, b, gain: gain * loss(m, *b), model, kind(loader), args=(torch.tensor(2.0),)
    )
    assert error(H @ V, 2 * exact_product(loss, model, V, X, Y)) < 1e-5


@pytest.mark.parametrize("read", [lambda x: x.sum() > 0, lambda x: x.tolist()[0][0] > 0])
def test_each_batch_takes_its_own_branch(read):
    def branching(model, x):
        return model(x).sin().sum() if read(x) else model(x).square().sum()

    model, batches = network(), [X.abs(), -X.abs()]
    H = hvp.Hessian.from_batches(branching, model, batches, reduction="sum")
    assert error(H @ V, sum(exact_product(branching, model, V, x) for x in batches)) < 1e-5


def test_buffers_frozen_and_tied_parameters_and_the_module_is_unchanged():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3))
    model[3].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    before = copy.deepcopy(model.state_dict())
    assert assert_translated(loss, model, X, Y).shape[0] == 9 + 6 + 3
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())
    assert all(x.grad is None for x in model.parameters())


def test_an_operator_is_a_snapshot_and_a_new_one_sees_every_change(compilations):
    model, settings = network(), {"decay": 0.0}

    def regularized(model, x):
        return loss(model, x) + settings["decay"] * model[0].weight.square().sum()

    H = assert_translated(regularized, model, X)
    before = H @ V
    with torch.no_grad():
        model[0].weight.mul_(2)
    assert np.array_equal(H @ V, before)
    compilations.clear()
    assert_translated(regularized, model, X)
    assert not compilations
    settings["decay"] = 1.0
    assert_translated(regularized, model, X)
    model[1].register_forward_hook(lambda _, __, output: output**2)
    assert_translated(regularized, model, X)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_gradient_checkpointing_changes_nothing(model, use_reentrant):
    def checkpointed(model, x):
        hidden = checkpoint(model[1:], model[0](x), use_reentrant=use_reentrant)
        return F.cross_entropy(hidden, Y)

    H = hvp.Hessian(checkpointed, model, X)
    assert H.traceable == isinstance(model[1], nn.Tanh)
    assert error(H @ V, exact_product(loss, model, V, X)) < 1e-5


def with_a_changed_gradient(x):
    x = x.tanh()
    x.register_hook(lambda g: 2 * g)
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (torch.special.i0, "aten.i0.default has no translation"),
        (lambda x: x * x[x > 0].mean(), "aten.index failed"),
        (with_a_changed_gradient, "another gradient in '0.weight'"),
    ],
)
def test_the_warning_names_what_has_no_translation(function, reason):
    model = network(Through(function))
    with pytest.warns(RuntimeWarning, match=reason):
        H = hvp.Hessian(loss, model, X)
    assert error(H @ V, exact_product(loss, model, V, X)) < 1e-5


@pytest.mark.parametrize(
    ("function", "middle", "kind", "text"),
    [
        (loss, nn.Dropout(), ValueError, r"model\.eval\(\)"),
        (lambda m: m(X), None, TypeError, r"a real scalar.*\(10, 2\)"),
        (lambda m: {"loss": loss(m)}, None, TypeError, r"return \.loss"),
    ],
)
def test_wrong_calls(function, middle, kind, text):
    with pytest.raises(kind, match=text):
        hvp.Hessian(function, network(middle))


def test_autocast_and_16_bit_modules_are_widened():
    def autocast(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return loss(model, x)

    for function, model, x in (autocast, network(), X), (loss, network().bfloat16(), X.bfloat16()):
        H = hvp.Hessian(function, model, x, precision="highest")
        assert "16-bit values widened to float32" in H.plan.rewrites
        assert error(H @ V, exact_product(loss, model, V, x)) < 1e-5


def with_statistics(x):
    mean = torch.tensor([0.125, 0.25, 0.375, 0.5]).to(x)
    return F.batch_norm(x, mean, 4 * mean, eps=1e-2)


WITH_NUMBERS = {
    "operators": lambda x: 1.01 * x / 0.301 + (1.01 - x) * 1.01**x + (1 + x * x) ** 0.301,
    "keywords": lambda x: torch.addmm(x.add(x.sin(), alpha=1.01), x, x[:4], beta=1.01, alpha=0.301),
    "counts": lambda x: x * 256 / torch.tensor(301) + F.avg_pool1d(x.repeat(1, 80), 301),
    "constants": lambda x: F.gelu(x, approximate="tanh") + F.selu(x) + (1 + x * x).log2(),
    "options": lambda x: F.softplus(x, 1.01) * x.norm(3) + with_statistics(x),
    "labels": lambda x: x * F.cross_entropy(x.repeat(31, 1)[:301], Y.repeat(31)[:301]),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((x, torch.bfloat16) for x in WITH_NUMBERS), ("operators", torch.half)]
)
def test_numbers_are_not_rounded_to_16_bits(name, dtype):
    model, x = network(Through(WITH_NUMBERS[name])).to(dtype), X.to(dtype)
    H = hvp.Hessian(loss, model, x)
    assert H.traceable
    assert error(H @ V, exact_product(loss, model, V, x)) < 1e-5


@pytest.mark.system
def test_influence():
    model = network()
    A = hvp.EmpiricalFisher(losses, model, (X, Y))
    train = DataLoader(TensorDataset(X, Y), batch_size=4)
    found = hvp.influence(
        A, losses, model, train, (X[:2], Y[:2]), damping=0.1, tol=1e-5, progress=False
    )
    J = jacobian(losses(model, (X, Y)), model)
    assert (
        error(found.scores, -J[:2] @ np.linalg.solve(J.T @ J / 10 + 0.1 * np.eye(SIZE), J.T)) < 1e-4
    )


def hooked_losses(model, batch):
    (found := losses(model, batch)).register_hook(lambda slope: slope)
    return found


@pytest.mark.parametrize(
    ("middle", "losses", "cause"),
    [(Through(Cube.apply), losses, "Cube"), (nn.Identity(), hooked_losses, "hooks")],
)
def test_influence_without_a_translation(middle, losses, cause):
    model = network(middle)
    J = jacobian(losses(model, (X, Y)), model)
    A = (J.T @ J / 10).astype(np.float32)
    train = DataLoader(TensorDataset(X, Y), batch_size=4)
    with pytest.warns(RuntimeWarning, match=f"one gradient at a time.*{cause}"):
        found = hvp.influence(A, losses, model, train, (X[:2], Y[:2]), damping=0.1, tol=1e-5)
    assert error(found.scores, -J[:2] @ np.linalg.solve(A + 0.1 * np.eye(SIZE), J.T)) < 1e-4
    model = network(nn.Sequential(middle, nn.Dropout(0.9)))
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match=r"eval\(\)"):
        hvp.influence(A, losses, model, train, train, damping=0.1)


@pytest.mark.system
def test_check():
    assert hvp.check(loss, network(), X, Y).ok
    assert "examples" in str(hvp.check(loss, network(nn.BatchNorm1d(4)), X, Y))
    assert "model.eval()" in str(report := hvp.check(loss, network(nn.Dropout()), X, Y))
    assert not report.ok
    assert "Cube" in str(hvp.check(loss, network(Through(Cube.apply)), X, Y))


@pytest.mark.system
def test_the_command_line(tmp_path):
    (tmp_path / "problem.py").write_text(
        "import torch\n"
        "def problem():\n"
        "    loss = lambda model, x: model(x).square().sum()\n"
        "    return loss, torch.nn.Linear(30, 1, bias=False), 3.5 * torch.eye(30)[:1]\n"
    )
    command = [sys.executable, "-m", "hvp", "spectrum", "problem.py", "--out", "out", "--no-cache"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert "24.5" in run.stdout


def test_a_jacobian(model):
    J, expected = hvp.Jacobian(lambda m, x: m(x), model, X), jacobian(model(X), model)
    assert error(J.outputs, model(X).detach().ravel()) < 1e-6
    assert error(J @ V, expected @ V) < 1e-5
    assert error((J.T @ torch.ones(20)).numpy(), expected.sum(0)) < 1e-5
    assert error(hvp.as_operator(J @ J.T).to_dense(), expected @ expected.T) < 1e-5


def test_blocks_and_shifts_by_parameter_name(model):
    dense = np.stack([exact_product(loss, model, x, X, Y) for x in np.eye(SIZE)])
    H = hvp.Hessian(loss, model, X, Y)
    assert error(H.block("2.*").to_dense(), dense[16:, 16:]) < 1e-5
    prior = {name: float(i) for i, (name, _) in enumerate(model.named_parameters())}
    assert error(H.shift(prior) @ V, dense @ V + np.repeat(range(4), [12, 4, 8, 2]) * V) < 1e-5
