"""The rewrites recognize what the translation makes of PyTorch's layers."""

import jax
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import hvp
from tests.compiler.cases import in_blocks_of

pytestmark = [pytest.mark.newest, pytest.mark.system]


def assert_applies(texts, loss, *args):
    plan = hvp.Hessian(loss, *args).plan
    assert [text for text in texts if not any(text in x for x in plan.rewrites)] == [], plan
    assert not any("left to JAX" in x or "left as written" in x for x in plan.rewrites), plan


@pytest.mark.parametrize("has_rule", [False, True])
def test_masked_attention_and_a_large_vocabulary(has_rule):
    torch.manual_seed(0)
    params = [torch.randn(2, 2, 12, 4), torch.randn(4, 50)]
    is_seen, labels = torch.rand(12, 12) < 0.7, torch.randint(50, (48,))

    def loss(params):
        x, head = params
        x = F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True)
        x = F.scaled_dot_product_attention(x, x.sin(), x.cos(), attn_mask=is_seen)
        return F.cross_entropy(F.layer_norm(x, (4,)).reshape(-1, 4) @ head, labels)

    expected = ["attention in blocks", "computed in blocks", "softmax kept accurate", "variance"]
    with jax.softmax_custom_jvp(has_rule), in_blocks_of(600):
        assert_applies(expected, loss, params)


@pytest.mark.usefixtures("gpu_rewrites")
def test_a_convolutional_network():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4).eval(), nn.SiLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 3), nn.Tanh(), nn.ConvTranspose2d(4, 2, 2, 2), nn.Softplus()),
    )
    expected = [
        *("as patches", "phases", "channel scale", "channels last", "by winner index"),
        *("sigmoid kept", "tanh kept", "softplus kept"),
    ]
    assert_applies(
        expected, lambda model, x: model(x).sin().mean(), model, torch.randn(2, 1, 12, 12)
    )
