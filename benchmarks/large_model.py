"""Llama-7B's shape in bfloat16 on one card: the first product, the top five values and a density.

    python -m benchmarks.large_model jax --memory-limit 72GiB
    python -m benchmarks.large_model transformers
    python -m benchmarks.large_model jax --layers 4 --width 128 --length 32

The weights are random, and the layers are a Python loop. Seconds are counted from the built model.
"""

import argparse
import json
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import hvp
from benchmarks.timing import peak_gib
from models.llama import Block

_VOCABULARY = 32_000


def _in_jax(layers: int, width: int, hidden: int, length: int) -> tuple[Any, ...]:
    block, key = Block(width // 128, width // 128, hidden, jnp.bfloat16), jax.random.key(0)

    @jax.jit
    def layer(key: jax.Array) -> Any:
        params = block.init(key, jnp.zeros((1, 1, width)), None)
        return jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        x = params["embedding"][tokens[:, :-1]]
        for own in params["layers"]:
            x, _ = block.apply(own, x, None)
        logits = jax.nn.standardize(x) @ params["head"].T * width**-0.5
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    first, last, *keys = jax.random.split(key, layers + 2)
    embedding, head = (
        jax.random.normal(x, (_VOCABULARY, width), "bfloat16") for x in (first, last)
    )
    params = {"embedding": embedding, "head": head, "layers": list(map(layer, keys))}
    return loss, params, jax.random.randint(key, (1, length + 1), 0, _VOCABULARY)


def _in_transformers(layers: int, width: int, hidden: int, length: int) -> tuple[Any, ...]:
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.randint(_VOCABULARY, (1, length))
    return lambda model, ids: model(ids, labels=ids).loss, model.eval(), ids


def measure(problem: tuple[Any, ...], options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    start = time.perf_counter()

    def row(stage: str, result: Any, **more: Any) -> dict[str, Any]:
        jax.block_until_ready(result)
        return {"stage": stage, "seconds": time.perf_counter() - start, "gib": peak_gib()} | more

    H = hvp.Hessian(*problem, memory_limit=options.memory_limit)
    yield row("built", H.value, plan=repr(H.plan).splitlines()[2:])
    yield row("first two products", hvp.density(H, steps=2, probes=1, progress=False))
    top = hvp.eigsh(H, 5, vectors=False, max_products=options.products, progress=False)
    yield row(
        "top five", top, values=top.values.tolist(), products=int(top.products), ok=bool(top.ok)
    )
    yield row("density", hvp.density(H, steps=options.steps, probes=1, progress=False))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["jax", "transformers"])
    sizes = {"layers": 32, "width": 4096, "length": 1024, "products": 200, "steps": 20}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--memory-limit")
    options = parser.parse_args(arguments)
    build = _in_jax if options.framework == "jax" else _in_transformers
    problem = build(options.layers, options.width, options.width * 43 // 16, options.length)
    for row in measure(jax.block_until_ready(problem), options):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
