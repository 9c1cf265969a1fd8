"""Each kind of layer and loss is translated, and has PyTorch's own second derivatives."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import hvp
from tests.compiler.cases import quick_and_system
from tests.oracles import error, normal
from tests.torch_models.reference import assert_translated, exact_product


class Around(nn.Module):
    """A function of (3, 4, 6, 5) images, after a layer that gives it curvature to pass on."""

    def __init__(self, function, *layers):
        super().__init__()
        self.first, self.layers, self.function = nn.Linear(5, 5), nn.ModuleList(layers), function

    def forward(self, x):
        return self.function(self.first(x).tanh() * 2, *self.layers)


def layers(*parts):
    return Around(lambda x, stack: stack(x), nn.Sequential(*parts))


def in_place(x):
    y = torch.zeros_like(x)
    y[:, 1:3] = x[:, :2] ** 2
    y[0].mul_(x[1])
    y[..., [0, 2]] += 1
    y[x > 1] = 0.5
    return F.relu(y + x, inplace=True)


def with_constants(x):
    with torch.no_grad():
        scale = x.square().mean(0)
        scale[0] += 1
    return x * scale + x * x.detach().sum() + x.data * x * torch.tensor([1.0, 2, 3, 4, 5])


def attention(**options):
    def attend(x):
        k = x[:, :2] if options.get("enable_gqa") else x.flip(0)
        return F.scaled_dot_product_attention(x, k, k.sin(), **options)

    return Around(attend)


def recurrent(layer):
    return Around(lambda x, cell: cell(x.flatten(0, 1))[0], layer)


def rotary(x):
    pairs = torch.view_as_complex(x.mT.reshape(3, 4, 5, 3, 2).contiguous())
    turned = pairs * torch.polar(x[0, 0, :3].mT.exp(), x[1, 1, :3].mT)
    return torch.view_as_real(turned * pairs.conj()) + turned.abs()[..., None]


def spectral(x):
    modes, kept = torch.fft.rfft2(x), torch.zeros(3, 4, 6, 3, dtype=x.dtype.to_complex())
    mixing = torch.complex(x[0, :, :4, 0], x[1, :, :4, 1])
    kept[..., :2, :2] = torch.einsum("bixy,io->boxy", modes[..., :2, :2], mixing)
    return torch.fft.irfft2(kept, (6, 5)) + torch.fft.fft(x, norm="ortho").real


def gaussians(x):
    covariance = x.mT @ x + torch.eye(5)
    factor, y = torch.linalg.cholesky(covariance), x[:, :, 0]
    density = torch.distributions.MultivariateNormal(y, covariance).log_prob(x[:, :, 1])
    solved = torch.linalg.solve(covariance, y) + torch.cholesky_solve(y[..., None], factor)[..., 0]
    return density + solved.sum(-1) + covariance.inverse()[..., 0, 1] + covariance.logdet()


def messages(x):
    index = torch.tensor([0, 0, 3, 1, 3, 3])[:, None].expand(3, 4, 6, 5)
    return sum(
        x.scatter_reduce(2, index, x.flip(0) ** 3, how, include_self=with_own)
        for how in ("sum", "mean", "amax", "amin")
        for with_own in (False, True)
    )


LABELS = torch.tensor([[0, 4, -100, 2]] * 3)
SEEN = torch.ones(6, 6, dtype=torch.bool).tril(-1)  # the first row sees nothing
ACTIVATIONS = "GELU SiLU ELU SELU Softplus Mish LeakyReLU ReLU6 Hardswish LogSigmoid PReLU Softsign"

MODELS = {
    "updates in place": lambda: Around(in_place),
    "no_grad and detach": lambda: Around(with_constants),
    "convolutions": lambda: layers(
        nn.Conv2d(4, 6, 3, 2, 2, dilation=2, groups=2),
        nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2),
        nn.Conv2d(4, 2, (2, 3), padding="same", padding_mode="reflect"),
        nn.Flatten(2),
        nn.Conv1d(2, 2, 3, bias=False),
    ),
    "volumes": lambda: layers(nn.Conv3d(3, 2, 2), nn.MaxPool3d(2, 1), nn.AvgPool3d(2, 1)),
    "pooling": lambda: layers(
        nn.MaxPool2d(2, 1, 1),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.AdaptiveAvgPool2d((2, 4)),
    ),
    "resampling": lambda: layers(
        nn.Upsample(scale_factor=2), nn.Upsample((7, 4), mode="bilinear"), nn.PixelShuffle(2)
    ),
    "norms": lambda: layers(
        nn.BatchNorm2d(4),
        nn.Tanh(),
        nn.GroupNorm(2, 4),
        nn.Tanh(),
        nn.InstanceNorm2d(4, affine=True),
        nn.LayerNorm((6, 5)),
        nn.RMSNorm(5),
    ),
    "activations": lambda: Around(
        lambda x, *all: sum(f(3 * x) for f in all),
        *(getattr(nn, name)() for name in ACTIVATIONS.split()),
    ),
    "causal attention": lambda: attention(is_causal=True, enable_gqa=True),
    "a row masked whole": lambda: attention(attn_mask=SEEN, scale=0.9),
    "an encoder layer": lambda: Around(
        lambda x, layer: layer(x.flatten(0, 1)),
        nn.TransformerEncoderLayer(5, 1, 7, batch_first=True).eval(),
    ),
    "lstm": lambda: recurrent(nn.LSTM(5, 4, 2, batch_first=True, bidirectional=True)),
    "an lstm's states": lambda: Around(
        lambda x, cell: sum(cell(x[0])[1]), nn.LSTM(5, 4, 2, bias=False)
    ),
    "projections": lambda: recurrent(nn.LSTM(5, 4, proj_size=2)),
    "rnn": lambda: recurrent(nn.RNN(5, 4, nonlinearity="relu", bidirectional=True)),
    "zeros at a kink": lambda: Around(
        lambda x: F.relu6(x - x.detach()) + F.relu(x - x.detach()) + x
    ),
    "pooling of tokens": lambda: Around(lambda x: F.adaptive_avg_pool1d(x[0].mT, 1)),
    "gru": lambda: recurrent(nn.GRU(5, 4)),
    "an embedding with padding": lambda: Around(
        lambda x, table: x[:, :, 0] * table(LABELS.clamp(min=0)), nn.Embedding(5, 5, padding_idx=0)
    ),
    "checkpoint": lambda: Around(lambda x: checkpoint(torch.sin, x, use_reentrant=False)),
    "a branch on a value": lambda: Around(lambda x: x.sin() if x.sum() > 0 else x.cos()),
    "indexing": lambda: Around(
        lambda x: (
            x.topk(2, 1)[0].sum() * x.sort(2)[0]
            + x.max(1, True)[0] * x.roll(1, 0).cumsum(1)
            + x[[0, 0, 2]] * x.scatter_add(3, x.argsort(3), x * x)
            + x.tril().std(2, keepdim=True)
        )
    ),
    "complex numbers": lambda: Around(rotary),
    "Fourier transforms": lambda: Around(spectral),
    "linear solves": lambda: Around(gaussians),
    "messages over a graph": lambda: Around(messages),
    "running products and windows": lambda: Around(
        lambda x: (
            (x.sigmoid().cumprod(-1) + x.logcumsumexp(1)).unfold(2, 3, 2).sum(-1)
            * x.masked_scatter(x > 0, x.flip(1) ** 2)[:, :, :2]
        )
    ),
    "adaptive maxima": lambda: layers(nn.AdaptiveMaxPool2d((4, 2))),
    "bilinear": lambda: Around(lambda x, layer: layer(x[0], x[1, ..., :3]), nn.Bilinear(5, 3, 2)),
    "cross-entropy": lambda: Around(
        lambda x: F.cross_entropy(
            x[:, :, 0].mT, LABELS, torch.arange(1, 6).to(x), label_smoothing=0.1
        )
    ),
    "other losses": lambda: Around(
        lambda x: (
            F.mse_loss(x[0], x[1])
            + F.smooth_l1_loss(x[0], x[2])
            + F.l1_loss(x[1], x[2])
            + F.binary_cross_entropy_with_logits(x, (x > 0).to(x))
            + F.cosine_similarity(x[0], x[1]).mean()
            + F.kl_div(x[0].log_softmax(1), x[1].softmax(1), reduction="batchmean")
            + F.binary_cross_entropy(x.sigmoid(), (x < 1).to(x))
            + F.normalize(x).sum() / 99
        )
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", quick_and_system(list(MODELS)[:3], list(MODELS)[3:]))
def test_against_double_backward(name):
    torch.manual_seed(0)
    H = assert_translated(
        lambda model, x: model(x).sin().mean(), MODELS[name](), torch.randn(3, 4, 6, 5)
    )
    if name in ("lstm", "gru", "rnn"):
        assert any(x.primitive.name == "scan" for x in H._source._linear_part.program.graph.walk())
    if name in ("causal attention", "a row masked whole", "an encoder layer"):
        assert "attention with its scores held whole" in H.plan.rewrites


@pytest.mark.system
def test_operations_that_pytorch_cannot_differentiate_twice():
    words, starts = torch.tensor([1, 3, 0, 2, 2]), torch.tensor([0, 3, 3])

    def loss(model, x):
        table = model(x)[0, 0]
        bags = F.embedding_bag(words, table, starts, mode="mean", padding_idx=0)
        return torch.cdist(bags, table[4:]).sin().sum()

    def spelled_out(model, x):
        table = model(x)[0, 0]
        bags = torch.stack([table[[1, 3]].mean(0), 0 * table[0], table[2]])
        return (bags[:, None] - table[4:]).norm(dim=-1).sin().sum()

    torch.manual_seed(0)
    model, x, v = Around(torch.sin), torch.randn(1, 1, 6, 5), normal(0, 30)
    assert error(hvp.Hessian(loss, model, x) @ v, exact_product(spelled_out, model, v, x)) < 1e-4


@pytest.mark.parametrize("runs", [(12, 0, 0, 0), (1, 1, 1, 9), (4, 0, 7, 1)])
def test_grouped_matmul_however_the_rows_are_routed(runs):
    def grouped(weights, rows, ends):
        return torch._grouped_mm(rows, weights, ends).sin().square().sum()

    def apart(weights, rows):
        pairs = zip(rows.split(runs), weights.weight.view(4, 4, 4), strict=True)
        return sum((x @ w).sin().square().sum() for x, w in pairs)

    torch.manual_seed(0)
    model, rows, v = nn.Linear(4, 16, bias=False), torch.randn(12, 4), normal(0, 64)
    ends = torch.tensor(runs).cumsum(0, dtype=torch.int32)
    H = hvp.Hessian(lambda m, *x: grouped(m.weight.view(4, 4, 4), *x), model, rows, ends)
    assert "grouped matmul in tiles" in H.plan.rewrites
    assert error(H @ v, exact_product(apart, model, v, rows)) < 1e-4


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_grouped_matmul_of_each_example():
    def losses(model, batch):
        def of_one(rows):
            ends = torch.stack([(rows[:, 0] > 0).sum(), (rows[:, 0] < 99).sum()]).int()
            return torch._grouped_mm(rows, model.weight.view(2, 4, 4), ends).sin().sum()

        return torch.stack([of_one(rows) for rows in batch[0]])

    torch.manual_seed(0)
    model, data = nn.Linear(4, 8, bias=False), (torch.randn(3, 6, 4),)
    gradients = [
        torch.autograd.grad(x, model.weight, retain_graph=True) for x in losses(model, data)
    ]
    rows = torch.stack([gradient.flatten() for (gradient,) in gradients])
    found = hvp.influence(torch.eye(32).numpy(), losses, model, data, data, damping=0.0)
    assert error(found.scores, -rows @ rows.T) < 1e-4


def test_the_real_part_of_a_conjugate_is_translated():
    def function(model, x):
        z = torch.fft.rfft(model(x)).conj()
        return (z.real.sin() * (z * z).imag).sum()

    torch.manual_seed(0)
    assert_translated(function, nn.Linear(3, 4), torch.randn(5, 3))
