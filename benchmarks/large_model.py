"""Llama-7B's shape in bfloat16 on one card, with random weights and the layers in a Python loop."""

import sys
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import optax

import hvp
from benchmarks.timing import Clock, Readings, Run, finished, peak_gib, reading, timed
from models.llama import Block

_STEPS = 12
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


def measure(run: Run, framework: str) -> Readings:
    run.take_gpu()
    build, limit = (_in_jax, "72GiB") if framework == "jax" else (_in_transformers, None)
    problem = finished(build(2, 128, 16, 8) if run.tiny else build(32, 4096, 11_008, 1024))
    clock = Clock()
    with clock.running():
        H = hvp.Hessian(*problem, memory_limit=limit)
        finished(H.value)
    yield reading("built_s", clock.seconds, plan=H.plan.notes)
    clock.run(hvp.density, H, steps=2, probes=1, progress=False)
    yield reading("two_products_s", clock.seconds)
    # The first run compiles, and the last takes off what a run costs before its steps.
    _, long, short = (
        timed(hvp.density, H, steps=steps, probes=1, progress=False)[1]
        for steps in (_STEPS, _STEPS, 2)
    )
    yield reading("step_s", (long - short) / (_STEPS - 2))
    # Only the solver's memory is published, and that does not grow with its steps.
    with warnings.catch_warnings(action="ignore", category=hvp.ConvergenceWarning):
        finished(hvp.eigsh(H, 5, vectors=False, max_products=_STEPS, progress=False))
    yield reading("jax_gib", peak_gib())
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        yield reading("pytorch_gib", torch.cuda.max_memory_allocated() / 2**30)
