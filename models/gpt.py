"""The GPT-2 architecture, by default at the size of DistilGPT2. Layers have GPT-2's names."""

from functools import partial
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from models._problem import Problem, require_at_least
from models._weights import random_variables

Implementation = Literal["xla", "cudnn"]

layer_norm = partial(nn.LayerNorm, epsilon=1e-5)


class Attention(nn.Module):
    heads: int
    implementation: Implementation

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, width = x.shape
        qkv = nn.Dense(3 * width, name="c_attn")(x)
        if self.implementation == "cudnn":
            qkv = qkv.astype(jnp.bfloat16)  # cuDNN's kernel takes 16-bit inputs only.
        query, key, value = jnp.split(qkv.reshape(batch, length, 3 * self.heads, -1), 3, axis=2)
        mixed = jax.nn.dot_product_attention(
            query, key, value, is_causal=True, implementation=self.implementation
        )
        return nn.Dense(width, name="c_proj")(mixed.reshape(x.shape).astype(x.dtype))


class FeedForward(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        hidden = nn.gelu(nn.Dense(4 * width, name="c_fc")(x), approximate=True)
        return nn.Dense(width, name="c_proj")(hidden)


class Block(nn.Module):
    heads: int
    implementation: Implementation

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + Attention(self.heads, self.implementation, name="attn")(layer_norm(name="ln_1")(x))
        return x + FeedForward(name="mlp")(layer_norm(name="ln_2")(x))


class GPT(nn.Module):
    vocabulary: int = 50_257
    positions: int = 1024
    width: int = 768
    layers: int = 6
    heads: int = 12
    implementation: Implementation = "xla"

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        length = tokens.shape[1]
        if length > self.positions:
            raise ValueError(f"{length} tokens exceed the model's {self.positions} positions")
        embed = nn.Embed(self.vocabulary, self.width, name="wte")
        x = embed(tokens) + nn.Embed(self.positions, self.width, name="wpe")(jnp.arange(length))
        for index in range(self.layers):
            x = Block(self.heads, self.implementation, name=f"h_{index}")(x)
        return embed.attend(layer_norm(name="ln_f")(x))


def problem(
    *,
    batch: int = 8,
    length: int = 512,
    vocabulary: int = 50_257,
    width: int = 768,
    layers: int = 6,
    heads: int = 12,
    implementation: Implementation = "xla",
    seed: int = 0,
) -> Problem:
    """Next-token cross-entropy on random tokens. By default, 81.5M parameters."""
    require_at_least(1, batch=batch, length=length, width=width, layers=layers, heads=heads)
    require_at_least(2, vocabulary=vocabulary)
    if width % heads:
        raise ValueError(f"width must be a multiple of heads, got {width} and {heads}")
    model = GPT(vocabulary, length, width, layers, heads, implementation)
    rng = np.random.default_rng(seed)
    params = random_variables(model, rng, np.zeros((1, length), np.int32))["params"]
    tokens = rng.integers(vocabulary, size=(batch, length + 1), dtype=np.int32)

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return loss, params, jax.device_put(tokens)
