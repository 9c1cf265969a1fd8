"""Functions of one tensor, each with a point that is full of zeros, ties or bounds."""

import torch
from torch.nn import functional as F

from tests.torch_models.derivatives import noise


def tensor(*rows):
    return torch.tensor(rows, dtype=torch.float64)


LINE = tensor(-6, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 6)
FAR = tensor(-800, -30, 0.5, 30, 800)
MASKED = tensor(0, -torch.inf, 0, -torch.inf, 0)
NEAR_ZERO = tensor(-0.4, 0, 0, 0.3)
UNIT = tensor(0, 0.25, 0.5, 0.75, 1)
# Its rows have one zero, two zeros, only zeros, ties, and only ties.
ROWS = tensor([1, 0, -2, 0.5], [0, 2, 0, -1], [0, 0, 0, 0], [2, -2, 2, -2], [1, 1, 1, 1])
PAIRS = tensor([0, 0, 1, -1, 1, 2, 0.5, -1, 0], [0, 1, 0, 0, 1, 1, 1, -1, -0.5])
SMALL_PAIRS = tensor([0, 0, 0.25, -0.5, 0.5, 4], [0, 0.25, 0, -0.5, 0.25, 1])
POSITIVE_SECOND = tensor([0, 0, 1, -1, 2, 1], [1, 2, 1, 0.5, 2, 3])
PROBABILITIES = tensor([0.5, 0.25, 0.75, 0.5], [0.125, 0.875, 0.75, 0.5])
IMAGE = noise(1, 2, 4, 6).round().clamp(-1, 1)
GROUPS = torch.tensor([[0, 0, 2, 2]] * 5)
LABELS = torch.tensor([0, 3, 1, 2, 2])


def signs(x):
    return 1 - 2 * (torch.arange(x.numel()).view(x.shape) % 2).to(x)


def each(names, library, x, *args, **options):
    def case(name):
        return lambda x: getattr(library, name)(x, *args, **options), x

    detail = "".join(f", {option}" for option in (*args, *options.values()))
    return {name + detail: case(name) for name in names.split()}


def each_of_two(names, library, x, **options):
    def case(name):
        return lambda x: getattr(library, name)(*x, **options), x

    detail = "".join(f", {option}" for option in options.values())
    return {f"{name} of two{detail}": case(name) for name in names.split()}


def scattered(how, with_own):
    return lambda x: x.flip(0).scatter_reduce(1, GROUPS, x, how, include_self=with_own), ROWS


def far_out(function):
    """It is taken where an exponential overflows."""
    return lambda x: function(x + FAR), noise(5)


SMOOTH = {
    **{
        f"{name} far out": far_out(getattr(F, name))
        for name in "gelu silu mish softplus logsigmoid sigmoid tanh elu celu selu".split()
    },
    "logaddexp far out": far_out(lambda x: torch.logaddexp(x, x.flip(0))),
    "logaddexp2 far out": far_out(lambda x: torch.logaddexp2(x, x.flip(0))),
    "logcumsumexp far out": far_out(lambda x: x.logcumsumexp(0)),
    "soft margin far out": far_out(lambda x: F.soft_margin_loss(x / 2, 1 + 0 * FAR)),
    "logits far out": far_out(lambda x: F.binary_cross_entropy_with_logits(x, UNIT)),
    **{
        f"masked {name}": (lambda x, name=name: getattr(x + MASKED, name)(0), UNIT)
        for name in ("softmax", "logsumexp", "logcumsumexp")
    },
    "masked logaddexp": (lambda x: torch.logaddexp(x + MASKED, x.flip(0)), UNIT),
    "logcumsumexp, partly unused": (lambda x: x.logcumsumexp(1)[:, 1:3], ROWS),
    **each("gelu silu mish softplus logsigmoid tanhshrink sigmoid tanh", F, LINE),
    **each("gelu", F, LINE, approximate="tanh"),
    **each("softplus", F, LINE, beta=2),
    **each("sin cos tan sinh cosh asin acos atan asinh atanh exp exp2 expm1", torch, NEAR_ZERO),
    **each("log1p erf erfc erfinv square sinc deg2rad nan_to_num", torch, NEAR_ZERO),
    **each("ndtr expit", torch.special, LINE),
    **each("log log2 log10 sqrt rsqrt reciprocal lgamma logit", torch, UNIT[1:-1]),
    **each("entr", torch.special, UNIT[1:]),
    **{f"power {n}": (lambda x, n=n: x**n, NEAR_ZERO) for n in (0, 1, 2, 3, 0.0, 1.0, 2.0)},
    "a power of a number": (lambda x: 2**x, LINE),
    "a tensor of whole exponents": (lambda x: x[:, None] ** torch.arange(4), NEAR_ZERO),
    "a tensor of real exponents": (lambda x: x[:, None] ** torch.arange(4).to(x), NEAR_ZERO),
    "a learned exponent": (lambda x: x[1] ** x[0], POSITIVE_SECOND),
    "vander": (torch.linalg.vander, NEAR_ZERO),
    **each("prod cumprod cumsum logsumexp logcumsumexp softmax log_softmax var", torch, ROWS, 1),
    **each("nansum nanmean", torch, ROWS, 1),
    "prod of all": (torch.prod, ROWS[0]),
    "prod of all, with two zeros": (torch.prod, ROWS[1]),
    "var_mean": (lambda x: sum(torch.var_mean(x, 1)), ROWS),
    "var_mean, kept": (lambda x: sum(torch.var_mean(x, 1, correction=2, keepdim=True)), ROWS),
    "var_mean of all": (lambda x: sum(torch.var_mean(x, unbiased=False)), ROWS),
    **each("glu", F, ROWS),
    **each("layer_norm rms_norm", F, ROWS, (4,), eps=0.5),
    **each("group_norm", F, ROWS, 2, eps=0.5),
    **{f"{p}-norm": (lambda x, p=p: x.norm(p, 1), ROWS[:2]) for p in (2, 4, 6)},
    **each_of_two("logaddexp logaddexp2 mul", torch, PAIRS),
    **each_of_two("xlogy atan2 hypot div", torch, POSITIVE_SECOND),
    **each_of_two("xlog1py", torch.special, POSITIVE_SECOND),
    "lerp": (lambda x: torch.lerp(x.sin(), x.flip(0), x), UNIT),
    "addcdiv and addcmul": (lambda x: x.addcdiv(x, x + 1).addcmul(x, x), UNIT),
    **each_of_two("mse_loss huber_loss smooth_l1_loss", F, SMALL_PAIRS, reduction="none"),
    **each_of_two("huber_loss", F, SMALL_PAIRS, delta=0.6, reduction="sum"),
    **each_of_two("smooth_l1_loss", F, SMALL_PAIRS, beta=0.6),
    **each_of_two("binary_cross_entropy_with_logits poisson_nll_loss", F, PAIRS),
    **each_of_two("binary_cross_entropy", F, PROBABILITIES),
    **each_of_two("kl_div", F, PAIRS, log_target=True, reduction="sum"),
    "weighted logits": (
        lambda x: F.binary_cross_entropy_with_logits(
            x, (signs(x) + 1) / 2, torch.full_like(x, 0.5), pos_weight=torch.full_like(x, 3)
        ),
        LINE,
    ),
    "soft margin": (lambda x: F.soft_margin_loss(x, signs(x)), LINE),
    "soft margins": (lambda x: F.multilabel_soft_margin_loss(x, (signs(x) + 1) / 2), ROWS),
    "targets of zero": (lambda x: F.kl_div(x, (signs(x) + 1) / 2, reduction="sum"), ROWS),
    "cross-entropy": (lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1), ROWS),
    "cosine": (lambda x: F.cosine_similarity(x[:2], x[3:]), ROWS),
    "a complex length": (lambda x: torch.complex(*x).abs(), POSITIVE_SECOND),
    "cross": (lambda x: torch.linalg.cross(x[:2, :3], x[2:4, :3]), ROWS),
    "slogdet of the identity": (lambda x: torch.linalg.slogdet(x)[1], torch.eye(3).double()),
    "slogdet of a swap": (lambda x: torch.linalg.slogdet(x)[1], torch.eye(3).double().flip(0)),
    "inverse of the identity": (torch.inverse, torch.eye(3).double()),
    "det of rank one": (torch.det, torch.ones(3, 3).double()),
    "logdet": (lambda x: torch.logdet(x @ x.T), noise(3, 5)),
    "cholesky": (lambda x: torch.linalg.cholesky(x + x.T), torch.eye(3).double()),
    **{
        f"scattered {how}, {own}": scattered(how, own)
        for how in ("sum", "mean")
        for own in (False, True)
    },
}

KINKED = {
    **each("relu relu6 leaky_relu elu selu celu hardtanh hardswish softsign rrelu", F, LINE),
    **each("hardshrink softshrink hardsigmoid", F, LINE),
    **each("elu celu", F, LINE, 0.5),
    **each("threshold", F, LINE, 1, 3),
    **each("softplus", F, LINE, 2, 3),
    **each("abs sign sgn floor ceil round trunc frac", torch, LINE),
    **each("clamp clamp_min clamp_max", torch, LINE, 0),
    **each("clamp", torch, LINE, None, 1),
    **each("clamp", torch, LINE, -1, 2),
    **each("clamp", torch, LINE, 1, 1),
    **each("clamp", torch, LINE, 2, 1),
    **each("fmod remainder", torch, LINE, 2),
    **each("logit", torch, UNIT, 0.25),
    "prelu": (lambda x: F.prelu(x, x[6:7]), LINE),
    **each_of_two("maximum minimum max min clamp clamp_min clamp_max", torch, PAIRS),
    "a tensor as the upper bound": (lambda x: x[0].clamp(max=x[1]), PAIRS),
    "tensors as both bounds": (
        lambda x: x[0].clamp(x[1], x[2]),
        torch.cartesian_prod(LINE, tensor(0, 2), tensor(1, 3)).T,
    ),
    **each_of_two("fmod remainder", torch, POSITIVE_SECOND),
    **each_of_two("l1_loss pairwise_distance", F, PAIRS),
    **each_of_two("huber_loss smooth_l1_loss", F, PAIRS, reduction="mean"),
    **each_of_two("smooth_l1_loss", F, PAIRS, beta=0.0),
    **each_of_two("dist", torch, PAIRS, p=1),
    **each("max min amax amin std", torch, ROWS),
    **each("amax amin std", torch, ROWS, 1),
    "std of rows whose mean is rounded": (lambda x: x.std(1), tensor([0.1] * 7, [0.7] * 7)),
    "max along an axis": (lambda x: x.max(1)[0], ROWS),
    "min along an axis": (lambda x: x.min(1)[0], ROWS),
    "aminmax": (lambda x: torch.stack(x.aminmax(dim=1)), ROWS),
    "aminmax of all": (lambda x: torch.stack(x.aminmax()), ROWS),
    "sort": (lambda x: x.sort(1)[0], ROWS),
    "sort, descending": (lambda x: x.sort(dim=1, descending=True, stable=True)[0], ROWS),
    "topk": (lambda x: x.topk(2)[0], ROWS[:1]),
    **{
        f"{p}-norm of zeros": (lambda x, p=p: x.norm(p, 1), ROWS)
        for p in (0, 1, 3, 4, torch.inf, -torch.inf)
    },
    **each("normalize", F, ROWS, eps=0.5),
    **each("renorm", torch, ROWS, 2, 0, 2),
    "cosine of zeros": (lambda x: F.cosine_similarity(x, x.roll(1, 0), eps=0.5), ROWS),
    "a complex length of zero": (lambda x: torch.complex(*x).abs(), PAIRS),
    "power 2.5": (lambda x: x**2.5, UNIT),
    "a learned exponent of zero": (lambda x: x[0] ** (x[1] + 2), POSITIVE_SECOND.abs()),
    "saturated probabilities": (lambda x: F.binary_cross_entropy(x, (x > 0.4).to(x)), UNIT),
    "the least of whole numbers": (
        lambda x: x * GROUPS.scatter_reduce(1, GROUPS, (2 * x).long(), "amin", include_self=False),
        ROWS,
    ),
    "hinge": (lambda x: F.hinge_embedding_loss(x, -signs(x)), LINE),
    "ranking": (lambda x: F.margin_ranking_loss(*x, signs(x[0])), PAIRS),
    "triplets": (lambda x: F.triplet_margin_loss(x, x.flip(0), x.flip(0), 1e-30), ROWS),
    "gaussian": (lambda x: F.gaussian_nll_loss(x, x.flip(0), 0.5), UNIT),
    **{
        f"scattered {how}, {own}": scattered(how, own)
        for how in ("amax", "amin")
        for own in (False, True)
    },
    **each("adaptive_max_pool2d", F, IMAGE, (3, 2)),
    **each("adaptive_max_pool3d", F, IMAGE, (1, 3, 2)),
    **each("lp_pool2d", F, IMAGE + 2, 2, 2),
    "grid_sample on the pixels": (
        lambda x: F.grid_sample(x, x.view(1, 4, 6, 2), padding_mode="border", align_corners=True),
        IMAGE,
    ),
}

POOLS = {
    **each("max_pool2d", F, IMAGE, 2),
    **each("max_pool2d max_pool3d", F, IMAGE, 2, 1, 1),
    **each("max_pool2d", F, IMAGE, 2, 1, 0, 2),
    **each("max_pool1d", F, ROWS, 3, 1),
}

# These have a gradient in PyTorch, and a second derivative of NaN.
SINGULAR = {
    **{f"{p}-norm": (lambda x, p=p: x.norm(p, 1), ROWS) for p in (0.5, 1.5, 2, 2.5)},
    "std_mean": (lambda x: sum(torch.std_mean(x, 1, correction=0, keepdim=True)), ROWS),
}
