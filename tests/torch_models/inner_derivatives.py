"""Layers to differentiate inside a loss, and whole losses that do so."""

import torch
from torch import func
from torch.nn import functional as F

from tests.torch_models.derivatives import noise
from tests.torch_models.special_points import LABELS, each

ROWS, IMAGES, VOLUMES = noise(5, 4), noise(2, 4, 5, 6), noise(2, 2, 3, 4, 4)
PICKS = torch.tensor([3, 0, 0, 2, 4])


def part(x, *shape):
    """Weights that move with x."""
    return x.flatten()[: torch.Size(shape).numel()].view(shape).cos() / 3


def resized(x, mode, **options):
    return lambda x: F.interpolate(x, mode=mode, **options), x


def padded(x, mode):
    return lambda x: F.pad(x, (1, 2, 2, 0, 1, 1)[: 2 * x.ndim - 4], mode), x


def assigned(x):
    y = x.T.sin()
    y[1:, ::2] = x.T[:3, :3] ** 2
    y[0] *= x[:, 1]
    return y


LAYERS = {
    "updates of slices": (assigned, ROWS),
    "convolution": (
        lambda x: F.conv2d(x, part(x, 6, 2, 3, 2), part(x, 6), 2, 1, (1, 2), 2),
        IMAGES,
    ),
    "transposed": (
        lambda x: F.conv_transpose2d(x, part(x, 4, 3, 3, 2), part(x, 6), 2, 1, 1, 2),
        IMAGES,
    ),
    "convolution in 1d": (lambda x: F.conv1d(x, part(x, 3, 5, 2)), IMAGES[0]),
    "convolution in 3d": (lambda x: F.conv3d(x, part(x, 3, 2, 2, 2, 2), padding=1), VOLUMES),
    **each("max_pool2d avg_pool2d", F, IMAGES, 3, 2, 1, ceil_mode=True),
    **each("max_pool1d avg_pool1d max_pool2d", F, IMAGES[0], 2),
    **each("max_pool3d avg_pool3d", F, VOLUMES, 2, 1),
    **each("adaptive_avg_pool2d adaptive_max_pool2d", F, IMAGES, (2, 4)),
    **each("adaptive_avg_pool3d adaptive_max_pool3d", F, VOLUMES, (2, 3, 2)),
    "unpooling": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), IMAGES),
    **{
        f"{mode} in {x.ndim - 2}d": resized(x, mode, scale_factor=1.5)
        for mode in ("nearest", "nearest-exact")
        for x in (IMAGES[0], IMAGES, VOLUMES)
    },
    "linear": resized(IMAGES[0], "linear", size=9),
    "bilinear": resized(IMAGES, "bilinear", size=(7, 4), align_corners=True),
    "bicubic": resized(IMAGES, "bicubic", scale_factor=2),
    "trilinear": resized(VOLUMES, "trilinear", scale_factor=2),
    **{
        f"{mode} padding in {x.ndim - 2}d": padded(x, mode)
        for mode in ("reflect", "replicate")
        for x in (IMAGES[0], IMAGES, VOLUMES)
    },
    "circular padding": padded(IMAGES, "circular"),
    "constant padding": padded(IMAGES, "constant"),
    **each("unfold", F, IMAGES, 2),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x.sin(), x, is_causal=True), IMAGES),
    "embedding": (lambda x: F.embedding(PICKS, x), ROWS),
    "labels of pixels": (lambda x: F.cross_entropy(x, (IMAGES[:, 0] > 0).long()), IMAGES),
    "labels": (lambda x: F.nll_loss(x.sin(), LABELS, ignore_index=1), ROWS),
    "slices": (lambda x: torch.cat([x[1:, ::2].T, x[0].expand(2, 4)]).roll(1, 0).tril(), ROWS),
    "splits": (lambda x: torch.stack(x.unbind(1)[:2]) * x.split([1, 3], 1)[0].T, ROWS),
    "diagonals": (lambda x: x.diagonal(1) * x[:4].trace() + x.unfold(0, 3, 2).sum((0, 1)), ROWS),
    "gather": (lambda x: x.gather(0, PICKS[:, None].expand(5, 4)) * x.index_select(0, PICKS), ROWS),
    "messages": (lambda x: x.index_add(0, PICKS, x[PICKS.flip(0)] * x.norm(dim=1)[:, None]), ROWS),
    "masks": (lambda x: x.masked_fill(x > 1, 0).masked_scatter(x < 0, x * x), ROWS),
    "an ELU in place": (lambda x: F.elu(2 * x, 0.5, inplace=True), ROWS),
    "distances": (lambda x: torch.cdist(x, x).sum(1) + torch.pdist(x)[:5], ROWS),
    "Fourier transforms": (lambda x: torch.fft.irfft(torch.fft.rfft(x) ** 2), ROWS),
    "a solve": (lambda x: torch.linalg.solve(x[:4] + 3 * torch.eye(4), x[4]), ROWS),
    "a large det": (lambda x: torch.det(x[:4] / 2), ROWS),
    "bilinear layer": (lambda x: F.bilinear(x, x, part(x, 1, 4, 4)), ROWS),
}

NORMS = {
    "layer_norm": (lambda x: F.layer_norm(x, (5, 6), part(x, 5, 6), part(x.sin(), 5, 6)), IMAGES),
    "rms_norm": (lambda x: F.rms_norm(x, (6,), part(x, 6)), IMAGES),
    "group_norm": (lambda x: F.group_norm(x, 2, part(x, 4), part(x.sin(), 4)), IMAGES),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, part(x, 4), part(x, 4), True), IMAGES),
    "instance_norm": (lambda x: F.instance_norm(x, weight=part(x, 4)), IMAGES),
    "batch_norm in evaluation": (
        lambda x: F.batch_norm(x, ROWS[0], ROWS[1].exp(), part(x, 4)),
        ROWS,
    ),
    "instance_norm in evaluation": (
        lambda x: F.instance_norm(x, ROWS[0], ROWS[1].exp(), None, part(x, 4), False),
        IMAGES,
    ),
}

POINTS = noise(3, 2, seed=3)


def network(weights):
    first, bias, last = weights[:2], weights[2], weights[3]
    return lambda point: torch.tanh(point @ first + bias) @ last


def laplacian(weights):
    points = POINTS.clone().requires_grad_()
    (first,) = torch.autograd.grad(network(weights)(points).sum(), points, create_graph=True)
    return sum(
        torch.autograd.grad(first[:, i], points, torch.ones(3), create_graph=True)[0][:, i]
        for i in range(2)
    )


def over_points(transform):
    return lambda weights: func.vmap(transform(network(weights)))(POINTS)


def with_duals(weights):
    forward = torch.autograd.forward_ad
    with forward.dual_level():
        dual = forward.make_dual(POINTS, POINTS.cos())
        return forward.unpack_dual(network(weights)(dual)).tangent


LOSSES = {
    "a Laplacian": laplacian,
    "grad": over_points(func.grad),
    "jacrev": over_points(func.jacrev),
    "jacfwd": over_points(func.jacfwd),
    "hessian": over_points(func.hessian),
    "jacfwd twice": over_points(lambda f: func.jacfwd(func.jacfwd(f))),
    "dual tensors": with_duals,
    "functional.jacobian": lambda weights: torch.autograd.functional.jacobian(
        network(weights), POINTS, create_graph=True, vectorize=True
    ),
}
