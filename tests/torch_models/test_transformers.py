"""Hugging Face's models, unchanged."""

import os

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from torch import nn

import hvp
from benchmarks import torch_jobs, whole_jobs
from benchmarks.timing import Run
from tests.compiler.cases import in_blocks_of
from tests.oracles import error, normal
from tests.torch_models.reference import assert_translated, exact_product, products_of

hf = (
    __import__("transformers")
    if os.environ.get("HVP_REQUIRE_TORCH")
    else pytest.importorskip("transformers")
)
pytestmark = pytest.mark.system

IDS = torch.tensor(np.random.default_rng(0).integers(1, 30, (2, 9)))
PADDED = torch.tensor([[1] * 9, [1] * 5 + [0] * 4])
LABELS = torch.tensor([0, 1])
IMAGES = torch.tensor(np.random.default_rng(0).standard_normal((2, 3, 16, 16), np.float32))
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
TEXT = {"input_ids": IDS, "labels": IDS}
PICTURES = {"pixel_values": IMAGES, "labels": LABELS}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=30, num_key_value_heads=2, **SIZES))


def resnet():
    config = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic"
    )
    return hf.ResNetForImageClassification(config)


class LowRank(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen, self.down, self.up = frozen, nn.Linear(16, 2, False), nn.Linear(2, 16, False)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


def with_lora():
    model = llama().requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_proj = LowRank(layer.self_attn.q_proj)
    return model


MODELS = {
    "gpt-2": (
        lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=30, n_embd=16, n_layer=2, n_head=2)
        ).eval(),
        TEXT,
    ),
    "llama": (llama, TEXT),
    "llama, padded on the left": (llama, TEXT | {"attention_mask": PADDED.flip(1)}),
    "lora": (with_lora, TEXT),
    "bert": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(vocab_size=30, **SIZES)).eval(),
        {"input_ids": IDS * PADDED, "attention_mask": PADDED, "labels": LABELS},
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, **SIZES)),
        PICTURES,
    ),
    "resnet, training": (resnet, PICTURES),
    "resnet, evaluating": (lambda: resnet().eval(), PICTURES),
}


def loss(model, batch):
    return model(**batch).loss


@pytest.mark.newest
@pytest.mark.parametrize("name", MODELS)
def test_tiny_models(name):
    torch.manual_seed(0)
    build, batch = MODELS[name]
    with in_blocks_of(300):
        H = assert_translated(loss, build(), batch)
    assert "resnet" in name or any("attention in blocks" in x for x in H.plan.rewrites)


@pytest.fixture
def four_queued_layers(configure):
    configure(fewest_equal_blocks=3, fewest_rolled_equations=0, least_queued_work=0)
    return SIZES | {"vocab_size": 30, "num_key_value_heads": 2, "num_hidden_layers": 4}


@pytest.mark.parametrize("share", [0.0, 0.5])
def test_a_mixture_of_experts(share, four_queued_layers, configure):
    torch.manual_seed(0)
    model = hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=4, **four_queued_layers))
    model.set_experts_implementation("grouped_mm")
    configure(memory="lean" if share else "keep", recomputed_share=share)
    H = hvp.Hessian(loss, model, TEXT)
    model.set_experts_implementation("eager")
    v = normal(0, H.shape[0])
    assert "4 equal blocks handled as one" in H.plan.rewrites
    assert error(H @ v, exact_product(loss, model, v, TEXT)) < 1e-4


def test_layers_that_take_turns_with_masks_and_tables_of_positions(four_queued_layers):
    torch.manual_seed(0)
    kinds = ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]
    config = hf.Gemma3TextConfig(
        head_dim=4, sliding_window=3, layer_types=kinds, **four_queued_layers
    )
    with in_blocks_of(300):
        batch = TEXT | {"attention_mask": PADDED}
        H = assert_translated(loss, hf.Gemma3ForCausalLM(config), batch)
    assert "4 equal blocks handled as one" in H.plan.rewrites


@pytest.mark.parametrize(
    ("kind", "name", "batch"),
    [
        pytest.param("AutoModelForCausalLM", "distilbert/distilgpt2", TEXT, marks=pytest.mark.slow),
        (
            "AutoModelForImageClassification",
            "microsoft/resnet-50",
            PICTURES | {"pixel_values": IMAGES.repeat(1, 1, 2, 2)},
        ),
    ],
)
def test_top_eigenvalue_of_real_weights(kind, name, batch):
    model = getattr(hf, kind).from_pretrained(name, dtype=torch.float32)
    H = hvp.Hessian(loss, model, batch, memory_limit="9GiB")
    assert H.traceable, H.plan.notes
    top = hvp.eigsh(H, 1, progress=False)
    del H
    size = sum(x.numel() for x in model.parameters())
    own = scipy.sparse.linalg.LinearOperator(
        (size, size), products_of(loss, model, batch), dtype=np.float32
    )
    start = np.random.default_rng(0).standard_normal(size, np.float32)
    expected = scipy.sparse.linalg.eigsh(own, 1, which="LA", ncv=8, tol=1e-2, v0=start)[0]
    assert top.ok
    assert top.values[0] == pytest.approx(expected[0], rel=1e-3)


@pytest.mark.system
def test_a_deep_llama_is_one_block_and_its_whole_job_agrees_with_pytorch(configure, monkeypatch):
    configure(fewest_scanned_blocks=6)
    monkeypatch.setitem(torch_jobs.TINY, "num_hidden_layers", 6)
    monkeypatch.setattr(whole_jobs, "PATIENCE", np.inf)
    ours, theirs = (
        {x["quantity"]: x for x in side(Run(tiny=True), "smollm2")}
        for side in (torch_jobs.ours, torch_jobs.rival)
    )
    assert ours["top_five_s"]["largest"] == pytest.approx(theirs["top_five_s"]["largest"], rel=1e-3)
    assert "6 equal blocks handled as one" in ours["arithmetic"]["plan"]
