"""Seeded weights for a Linen module, made without compiling or running anything."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np


def random_variables(model: nn.Module, rng: np.random.Generator, *inputs: Any) -> dict[str, Any]:
    """Variables shaped like `model.init`'s, as they might be part of the way through training.

    Fresh ones have zero biases and unit statistics, which would hide errors in their terms.
    """
    shapes = jax.eval_shape(lambda *xs: model.init(jax.random.key(0), *xs), *inputs)
    variables = jax.tree.map_with_path(
        lambda path, leaf: _draw(rng, path[-1].key, leaf.shape), shapes
    )
    return jax.device_put(variables)


def _draw(rng: np.random.Generator, role: str, shape: tuple[int, ...]) -> np.ndarray:
    noise = rng.standard_normal(shape, dtype=np.float32)
    match role:
        case "kernel":
            return noise * np.float32(np.prod(shape[:-1]) ** -0.5)
        case "embedding":
            return noise * shape[-1] ** -0.5
        case "bias" | "mean":
            return 0.1 * noise
        case "scale" | "var":
            return np.exp(0.1 * noise)
    raise ValueError(f"no rule for drawing a variable named {role!r}")
