"""Batches of many lengths share a few programs, wherever padding them changes nothing."""

import copy
import warnings
from collections import Counter, UserDict

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import hvp
from hvp._compiler.options import Curvature
from hvp._problems.torch import padding
from hvp._problems.torch.loss import Loss
from hvp._problems.torch.parameters import Parameters
from tests.oracles import error, normal
from tests.scaling.test_identity import change
from tests.torch_models.reference import Loader, counted, jacobian, over_batches

WORDS, WIDTH, POSITIONS = 7, 3, 11
SIZE = (WORDS + POSITIONS) * WIDTH + WIDTH * WORDS
V = normal(1, SIZE)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, ids, mask):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        context = (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.head(torch.tanh(x + context[:, None]))


def collate(lengths, pad=0, ignored=-100, seeds=None):
    ids, labels = (torch.full((len(lengths), max(lengths)), x) for x in (pad, ignored))
    for row, (length, seed) in enumerate(zip(lengths, seeds or lengths, strict=True)):
        drawn = np.random.default_rng(seed).integers(1, WORDS - 1, (2, length))
        ids[row, :length], labels[row, :length] = torch.tensor(drawn)
    return ids, (ids != pad).long(), labels


def batches_of(lengths=(9, 11, 10), **options):
    return [collate([n - 3, n, n - 5], **options) for n in lengths]


def tagging(model, batch, ignored=-100):
    ids, mask, labels = batch
    return F.cross_entropy(model(ids, mask).flatten(0, 1), labels.flatten(), ignore_index=ignored)


def pooled(model, batch):
    ids, mask, _ = batch
    return (model(ids, mask) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def classifying(model, batch):
    return F.cross_entropy(pooled(model, batch), batch[0][:, 0])


def tokens(batches):
    return [int(mask.sum()) for _, mask, _ in batches]


def is_padded(A):
    assert A.plan.mode != "PyTorch's double backward"
    return any("padded" in note for note in A.plan.notes)


def assert_right(H, loss, model, batches, weights=None):
    v = normal(1, H.shape[0])
    expected = over_batches(loss, model, v, batches, weights or [len(x[0]) for x in batches])
    assert error(H @ v, expected) < 1e-5


@pytest.mark.parametrize("kind", [list, Loader])
def test_more_lengths_than_could_be_compiled_share_one_program(kind):
    def loss(model, batch):
        assert batch["mask"].any()  # Hugging Face's models also read the mask in Python.
        return tagging(model, batch.values())

    model, batches = Tagger(), batches_of([*range(23, 41)])
    model.places = nn.Embedding(40, WIDTH)
    given = [UserDict(zip(("ids", "mask", "labels"), x, strict=True)) for x in batches]
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        H = hvp.Hessian.from_batches(loss, model, kind(given))
    assert is_padded(H)
    assert kind is Loader or "loops over them: 1" in repr(H.plan)
    assert [x["ids"].shape[1] for x in given] == [*range(23, 41)]
    assert_right(H, tagging, model, batches, tokens(batches))


@pytest.mark.system
def test_bert_in_the_benchmark():
    pytest.importorskip("transformers")
    from benchmarks import many_lengths, timing, torch_jobs

    model, batches = many_lengths.problem(timing.Run(tiny=True))
    H, v = (
        hvp.Hessian.from_batches(many_lengths.loss, model, batches),
        torch_jobs.random_vector(model),
    )
    assert H.plan.notes[0].endswith("loops over them: 1")
    assert error((H @ v).cpu(), many_lengths.in_pytorch(model, batches)(v).cpu()) < 1e-4


def masked_by_id(model, batch):
    return tagging(model, (batch[0], batch[0] != WORDS - 1, batch[2]))


def without_padding_of_their_own():
    return [collate([n]) for n in (10, 11)]


def on_the_left():
    return [tuple(x.flip(1) for x in batch) for batch in batches_of()]


@pytest.mark.parametrize(
    ("loss", "batches"),
    [
        (masked_by_id, batches_of(pad=WORDS - 1)),
        (lambda model, batch: tagging(model, batch, -1), batches_of(ignored=-1)),
        (tagging, without_padding_of_their_own()),
        (tagging, on_the_left()),
    ],
    ids=["a padding token", "another ignored label", "single rows", "padded on the left"],
)
def test_the_fills_are_found(loss, batches):
    H = hvp.Hessian.from_batches(loss, model := Tagger(), batches)
    assert is_padded(H)
    assert_right(H, loss, model, batches, tokens(batches))


def unmasked(model, batch):
    return F.cross_entropy(model(*batch[:2]).mean(1), batch[0][:, 0])


def by_length(model, batch):
    """Phi-3 likewise switches its positions' frequencies at some length."""
    scale = 1 + 2**-7 if batch[0].shape[1] > 10 else 1.0
    return F.cross_entropy(scale * pooled(model, batch), batch[0][:, 0])


def hidden(model, batch):
    """With a head of zeros, the penalty shows in neither the loss nor the gradient."""
    return classifying(model, batch) + model(*batch[:2]).square().mean((1, 2)).mean()


def in_the_gradient_alone(model, batch):
    term = unmasked(model, batch)
    return classifying(model, batch) + term - term.detach()


def divergences(model, batch):
    """They have no value and no gradient at any weights, and their Hessian is the Fisher matrix."""
    logs = model(*batch[:2]).log_softmax(-1)
    return F.kl_div(logs, logs.detach(), log_target=True, reduction="none").sum(-1)


def in_the_hessian_alone(model, batch):
    return divergences(model, batch).mean()


def as_its_own_teacher(model, batch):
    with torch.no_grad():
        targets = model(*batch[:2])
    return classifying(model, batch) + F.mse_loss(model(*batch[:2]), targets)


def test_a_masked_divergence_is_padded():
    def loss(model, batch):
        return (divergences(model, batch) * batch[1]).sum() / batch[1].sum()

    H = hvp.Hessian.from_batches(loss, model := Tagger(), batches := batches_of([10, 11]))
    assert is_padded(H)
    assert_right(H, loss, model, batches, tokens(batches))


@pytest.mark.parametrize(
    "loss",
    [unmasked, by_length, hidden, in_the_gradient_alone, in_the_hessian_alone, as_its_own_teacher],
)
def test_a_loss_that_padding_would_change(loss):
    model, batches = Tagger(), batches_of([10, 11])
    if loss is hidden:
        nn.init.zeros_(model.head.weight)
    H = hvp.Hessian.from_batches(loss, model, batches, weight=lambda batch: 1)
    assert not is_padded(H)
    assert_right(H, loss, model, batches)


def test_rounding_is_not_taken_for_a_change():
    """Each length rounds differently, and so flips other ones of these ReLUs."""

    def loss(model, batch):
        scores = model(*batch[:2])[..., 0]
        rounded = scores.detach() * scores.shape[1] / scores.shape[1]
        return classifying(model, batch) + 1e-2 * (F.relu(scores - rounded) * batch[1]).sum()

    own = Loss({"loss": loss}, Parameters(Tagger(), None), Curvature.HESSIAN, False)
    padder = padding.Padding(own, batches := batches_of([7, 9, 10, 11]))
    assert [padder.pad((x,)).batch[0][0].shape[1] for x in batches] == [11] * 4
    assert padder._judge._noise is not None


def test_a_change_at_the_present_weights_alone():
    def loss(model, batch):
        at_zero = F.relu(1e-4 - model.head.weight[0, 0].abs())
        return classifying(model, batch) + 1e4 * at_zero * unmasked(model, batch)

    model, batches = Tagger(), batches_of([10, 11])
    model.head.weight.data[0, 0] = 5e-5
    H = hvp.Hessian.from_batches(loss, model, batches, weight=lambda batch: 1)
    assert not is_padded(H)
    assert_right(H, loss, model, batches)


def test_each_batch_of_a_shuffled_pass_is_judged_by_itself():
    """Only the examples that end in one word have a term that padding changes."""
    lengths, model = [11, 4, 10, 5, 10, 6], Tagger()
    nn.init.zeros_(model.head.weight)

    def rows(*numbers):
        ids, mask, _ = collate([lengths[i] for i in numbers], seeds=numbers)
        return ids, mask, torch.tensor(numbers)

    def loss(model, batch):
        last = model(*batch[:2])[:, -1].square().sum(1)
        penalties = torch.where(batch[2] == 4, last, 0)  # That example is its batch's longest.
        terms = F.cross_entropy(pooled(model, batch), batch[0][:, 0], reduction="none")
        return (terms + penalties).mean()

    loader = Loader([rows(0, 1), rows(2, 3), rows(4, 5)])
    H = hvp.Hessian.from_batches(loss, model, loader)
    assert is_padded(H)
    assert_right(H, loss, model, loader.batches)
    loader.batches = [rows(1, 3), rows(5, 4), rows(2, 0)]
    assert_right(H, loss, model, loader.batches)


def test_a_later_pass_does_not_trust_the_verdict_on_other_batches():
    model, first = Tagger(), batches_of([10, 11])
    nn.init.zeros_(model.head.weight)
    first = [(ids, mask, torch.zeros(3)) for ids, mask, _ in first]

    def loss(model, batch):
        penalties = batch[2] * model(*batch[:2]).square().mean((1, 2))
        return classifying(model, batch) + penalties.mean()

    H = hvp.Hessian.from_batches(loss, model, loader := Loader(first), weight=lambda batch: 1)
    assert is_padded(H)
    loader.batches = [(*first[0][:2], torch.ones(3)), first[1]]
    with pytest.raises(ValueError, match="changed between passes"):
        H @ V


def gauss_newton(forward, criterion, model, batches):
    model, total = copy.deepcopy(model).double(), 0
    for batch in batches:
        outputs = forward(model, batch)
        J = jacobian(outputs, model)
        middle = torch.autograd.functional.hessian(lambda z, x=batch: criterion(z, x), outputs)
        total += J.T @ middle.reshape(len(J), -1).numpy() @ J @ V
    return total / len(batches)


@pytest.mark.parametrize("is_harmless", [True, False])
def test_gauss_newton(is_harmless):
    """The softmax over all positions leaves the loss as it is, but not this matrix."""

    def forward(model, batch):
        scores = model(*batch[:2])[..., 0]
        return scores.exp() if is_harmless else scores.softmax(1)

    def criterion(shares, batch):
        return ((shares * batch[1]).sum(1).log() - shares[:, 0].log()).mean()

    model, batches = Tagger(), batches_of([10, 11])
    G = hvp.GaussNewton.from_batches(forward, criterion, model, batches, weight=lambda batch: 1)
    assert is_padded(G) == is_harmless
    assert error(G @ V, gauss_newton(forward, criterion, model, batches)) < 1e-5


@pytest.mark.parametrize("is_by_token", [False, True])
def test_empirical_fisher(is_by_token):
    def losses(model, batch):
        terms = F.cross_entropy(model(*batch[:2]).mT, batch[2], reduction="none")
        return terms.flatten() if is_by_token else terms.sum(1)

    model, batches = Tagger(), batches_of([10, 11])
    A = hvp.EmpiricalFisher.from_batches(losses, model, batches)
    assert is_padded(A) != is_by_token
    wide = copy.deepcopy(model).double()
    J = jacobian(torch.cat([losses(wide, batch) for batch in batches]), wide)
    assert error(A @ V, J.T @ J @ V / len(J)) < 1e-5


@pytest.mark.parametrize("loss", [classifying, by_length])
def test_16_bits_hide_no_difference(loss):
    model, batches = Tagger().bfloat16(), batches_of([10, 11])
    loss(model, batches[0]).backward()
    H = hvp.Hessian.from_batches(loss, model, batches, weight=lambda batch: 1)
    assert is_padded(H) == (loss is classifying)
    assert {x.dtype for p in counted(model) for x in (p, p.grad)} == {torch.bfloat16}
    assert_right(H, loss, model, batches)


@pytest.mark.parametrize("kind", [list, Loader])
def test_a_checkpoint_of_unpadded_batches_resumes(kind, monkeypatch):
    def build(batches):
        return hvp.Hessian.from_batches(tagging, Tagger(), kind(batches))

    batches = batches_of([10, 11])
    H, other = build(batches), build(batches_of([10, 11], seeds=[1, 2, 3]))
    assert is_padded(H)
    assert change(H, build(batches)) is None
    monkeypatch.setattr(padding, "_sizes_for", lambda counts: [])
    assert not is_padded(earlier := build(batches))
    assert change(earlier, H, is_same_setting=False) is None
    assert "data" in change(earlier, other, is_same_setting=False)


def test_no_index_is_out_of_range():
    """On a GPU, that would end the process."""

    def loss(model, batch):
        ids, mask, labels = batch
        seen.append((ids.shape[1], int(labels.min())))
        extra = model(ids, mask).gather(2, labels[..., None]).mean()
        return tagging(model, batch) + extra

    seen, batches = [], without_padding_of_their_own()
    assert not is_padded(hvp.Hessian.from_batches(loss, Tagger(), batches, reduction="sum"))
    assert (11, 0) in seen
    assert all(length <= POSITIONS and least >= 0 for length, least in seen)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(8, n) for n in range(40, 129)], [(8, 128)]),
        ([(8, n) for n in (*range(20, 33), 60, 64, 500)], [(8, 500), (8, 64), (8, 32)]),
        ([(8, 100), (8, 90), (3, 95)], [(8, 100)]),
        ([(8, 100), (16, 50), (32, 25)], []),
        ([(8, 100), (3, 100)], []),
    ],
)
def test_the_sizes(shapes, expected):
    assert padding._sizes_for(Counter((x,) for x in shapes)) == [(x,) for x in expected]


def test_a_loader_that_is_spent_after_one_pass():
    with pytest.raises(ValueError, match="spent after one"):
        hvp.Hessian.from_batches(tagging, Tagger(), Loader(iter(batches_of())))


@pytest.mark.parametrize("kind", [list, Loader])
@pytest.mark.parametrize("library", [torch, jnp])
def test_many_shapes_get_one_warning_before_they_are_compiled(kind, library):
    def loss(w, batch):
        return batch.mean() * w.sum() ** 2

    batches = kind([library.ones((2, n)) * n for n in range(1, 7)])
    count = "6" if kind is list else "at least 5"
    with warnings.catch_warnings(record=True, action="always") as caught:
        H = hvp.Hessian.from_batches(loss, library.ones(1), batches, weight=lambda batch: 1)
        assert error(H @ np.ones(1, np.float32), [7]) < 1e-6
    (warning,) = caught
    assert f"make {count} programs" in str(warning.message)
    assert warning.filename == __file__
