"""Loading GPT-2 checkpoints. These are tiny and made here, so nothing is downloaded."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from models import gpt
from tests.oracles import error, normal

CONFIG = {"model_type": "gpt2", "vocab_size": 11, "n_positions": 5, "n_embd": 4}
CONFIG |= {"n_layer": 1, "n_head": 2}
LAYERS = {"ln_1": (4,), "ln_2": (4,), "attn.c_attn": (4, 12), "attn.c_proj": (4, 4)}
LAYERS |= {"mlp.c_fc": (4, 16), "mlp.c_proj": (16, 4)}
SHAPES = {"wte.weight": (11, 4), "wpe.weight": (5, 4), "ln_f.weight": (4,), "ln_f.bias": (4,)}
SHAPES |= {f"h.0.{name}.weight": shape for name, shape in LAYERS.items()}
SHAPES |= {f"h.0.{name}.bias": shape[-1:] for name, shape in LAYERS.items()}
TENSORS = {name: normal(seed, *shape) / 2 for seed, (name, shape) in enumerate(SHAPES.items())}


def write(folder, config=CONFIG, tensors=TENSORS, prefix=""):
    (folder / "config.json").write_text(json.dumps(config))
    save_file({prefix + name: x for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


def logits_in_numpy(tokens):
    def affine(x, name):
        weight = TENSORS[f"{name}.weight"]
        if weight.ndim == 1:
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return (x * weight if weight.ndim == 1 else x @ weight) + TENSORS[f"{name}.bias"]

    x = (TENSORS["wte.weight"][tokens] + TENSORS["wpe.weight"]).astype(np.float64)
    qkv = affine(affine(x, "h.0.ln_1"), "h.0.attn.c_attn")
    query, key, value = qkv.reshape(5, 3, 2, 2).transpose(1, 2, 0, 3)
    weights = np.exp(query @ key.transpose(0, 2, 1) / np.sqrt(2)) * np.tri(5)
    mixed = weights / weights.sum(-1, keepdims=True) @ value
    x += affine(mixed.transpose(1, 0, 2).reshape(5, 4), "h.0.attn.c_proj")
    h = affine(affine(x, "h.0.ln_2"), "h.0.mlp.c_fc")
    x += affine(h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))), "h.0.mlp.c_proj")
    return affine(x, "ln_f") @ TENSORS["wte.weight"].T


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_a_checkpoint_gives_its_logits(tmp_path, prefix):
    model, params = gpt.pretrained(write(tmp_path, prefix=prefix))
    tokens = np.array([3, 10, 0, 3, 7])
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(model.apply)({"params": params}, tokens[None])
    assert error(logits[0], logits_in_numpy(tokens)) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "of type 'bert'"),
        ({"activation_function": "relu"}, "activation_function='relu'"),
        ({"n_layer": 2}, r"no tensor h\.1\."),
        ({"vocab_size": 12}, r"wte\.weight of shape \(12, 4\)"),
    ],
)
def test_another_architecture_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        gpt.pretrained(write(tmp_path, CONFIG | changes))


def test_missing_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        gpt.pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        gpt.pretrained(str(tmp_path / "absent"))
