"""A Fourier neural operator: each layer mixes the channels of a grid's lowest modes."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from models._problem import Problem, require_at_least
from models._weights import random_variables


class Mixing(nn.Module):
    """A complex matrix for each mode, stored as its real and imaginary parts."""

    @nn.compact
    def __call__(self, modes: jax.Array) -> jax.Array:
        shape = (2, *modes.shape[1:], modes.shape[-1])
        kernel = self.param("kernel", nn.initializers.lecun_normal(batch_axis=(1, 2)), shape)
        return jnp.einsum("bxyi,xyio->bxyo", modes, jax.lax.complex(kernel[0], kernel[1]))


class SpectralConv(nn.Module):
    modes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        m, spectrum = self.modes, jnp.fft.rfft2(x, axes=(1, 2))
        mixed = jnp.zeros_like(spectrum)
        mixed = mixed.at[:, :m, :m].set(Mixing()(spectrum[:, :m, :m]))
        mixed = mixed.at[:, -m:, :m].set(Mixing()(spectrum[:, -m:, :m]))
        return jnp.fft.irfft2(mixed, x.shape[1:3], axes=(1, 2))


class FourierOperator(nn.Module):
    channels: int
    modes: int
    layers: int

    @nn.compact
    def __call__(self, fields: jax.Array) -> jax.Array:
        x = nn.Dense(self.channels)(fields)
        for _ in range(self.layers):
            x = nn.gelu(SpectralConv(self.modes)(x) + nn.Dense(self.channels)(x))
        return nn.Dense(1)(x)


def problem(
    *,
    batch: int = 32,
    size: int = 128,
    channels: int = 48,
    modes: int = 16,
    layers: int = 4,
    seed: int = 0,
) -> Problem:
    """Mean squared error between random fields. By default, 9.4M parameters."""
    require_at_least(1, batch=batch, channels=channels, modes=modes, layers=layers)
    require_at_least(2 * modes, size=size)
    model, rng = FourierOperator(channels, modes, layers), np.random.default_rng(seed)
    fields, targets = (rng.standard_normal((batch, size, size, n), np.float32) for n in (3, 1))
    params = random_variables(model, rng, fields[:1])["params"]
    # The kernels were drawn as if all modes together were one layer.
    params = jax.tree.map(lambda x: x * modes if x.ndim == 5 else x, params)

    def loss(params: Any, fields: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.squared_error(model.apply({"params": params}, fields), targets).mean()

    return loss, params, jax.device_put(fields), jax.device_put(targets)
