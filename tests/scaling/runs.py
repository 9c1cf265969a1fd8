"""Long runs on one matrix, for the tests of checkpoints and the processes that those kill."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import hvp

N = 120
# Exact in float32, so that the operator is the same on every machine.
ENTRIES = np.r_[9, 9, 5.5, 1 + np.arange(N - 3) / 32].astype(np.float32)
MATRIX = (
    np.diag(ENTRIES) + (np.eye(N, k=1, dtype=np.float32) + np.eye(N, k=-1, dtype=np.float32)) / 4
)
B = (np.arange(N) % 7 - 2).astype(np.float32)

RUNS = {
    "eigsh": functools.partial(hvp.eigsh, k=3, basis_size=8),
    "cg": functools.partial(hvp.cg, b=B, damping=-0.55, tol=1e-5),
    "density": functools.partial(hvp.density, steps=20, probes=3),
    "trace": functools.partial(hvp.trace, rtol=0, atol=3.0, max_products=99),
    "minres": functools.partial(hvp.minres, b=B, damping=-0.55, tol=1e-5),
    "lanczos": functools.partial(hvp.lanczos, steps=24),
    "diagonal": functools.partial(hvp.diagonal, max_products=49),
}


def tallied(tally):
    """The matrix as an operator that adds a byte to a file for each product."""

    is_counting = False

    def multiply(v):
        if is_counting:
            with Path(tally).open("ab") as file:
                file.write(b".")
        return MATRIX @ jax.device_get(v)

    A = hvp.as_operator(multiply, N, traceable=False)
    is_counting = True  # after the probe for symmetry
    return A


def run_to_file(name, folder, every):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", str(folder / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    A = tallied(folder / "tally")
    RUNS[name](A, checkpoint=folder / "state", checkpoint_every=every).save(folder / "result.npz")


def quadratic(w, matrix):
    return w @ (matrix @ w) / 2


def in_float16():
    return hvp.Hessian(quadratic, np.zeros(N, np.float32), MATRIX, precision="fast")


def shifted_over_batches():
    batches = [MATRIX * np.float32(factor) for factor in (0.5, 1, 1.5)]
    return hvp.Hessian.from_batches(quadratic, np.zeros(N, np.float32), batches).shift(0.5)


# With the options at their defaults, which have changed since these were first stored.
CHEAP_RUNS = {
    "eigsh": lambda **options: hvp.eigsh(in_float16(), 2, which="smallest", **options),
    "cg": lambda **options: hvp.cg(in_float16(), B, damping=-0.55, **options),
    "minres": lambda **options: hvp.minres(in_float16(), B, damping=-0.55, **options),
    "trace": lambda **options: hvp.trace(in_float16(), **options),
    "shifted": lambda **options: hvp.trace(shifted_over_batches(), **options),
}


ROWS = (np.arange(12 * N).reshape(12, N) * 7 % 11 - 5).astype(np.float32) / 16


def row_losses(w, batch):
    return batch[1] * (batch[0] @ w - 1) ** 2 / 2


def row_batches():
    return [(ROWS[i : i + 4], 1 + i // 4) for i in (0, 4, 8)]


def over_rows(decay=0.75):
    def loss(w, batch):
        return row_losses(w, batch).mean() + decay * w @ w / 2

    return hvp.Hessian.from_batches(loss, np.zeros(N, np.float32), row_batches())


def sum_of_parts(decay=0.75):
    return (over_rows(decay) + 0.5 * hvp.as_operator(MATRIX)).shift(ENTRIES)


def row_influence(**options):
    start, test = np.zeros(N, np.float32), (ROWS[:4], 1)
    return hvp.influence(
        MATRIX, row_losses, start, row_batches(), test, damping=0.5, block_size=2, **options
    )


# Each is stored as it was when a release of format 2 was cut off.
STORED_RUNS = {
    "eigsh": lambda **options: hvp.eigsh(sum_of_parts(), 2, **options),
    "minres": lambda **options: hvp.minres(over_rows(), B, **options),
    "logdet": lambda **options: hvp.logdet(MATRIX, rtol=0.01, **options),
    "trace": lambda **options: hvp.trace(over_rows(), rtol=0.02, **options),
    "influence": row_influence,
}


def with_a_frozen_layer(scale=1.0):
    """In bfloat16. The release that saved `format-2-rounded.zip` left that layer in 16 bits."""

    def loss(params, x):
        return scale * jnp.sin(jnp.tanh(x @ params["frozen"]) @ params["w"]).sum()

    frozen, w, x = (
        np.cos(np.arange(a * b, dtype=float) ** 2).reshape(a, b).astype(jnp.bfloat16)
        for a, b in ((4, 8), (8, 15), (9, 4))
    )
    return hvp.Hessian(loss, {"frozen": frozen, "w": w}, x, wrt="w", precision="highest")
