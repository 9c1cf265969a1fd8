"""The kernels' arithmetic on a CPU: their own steps and float16 operands, on one tile a head."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.kernels import attention, fused, sweep
from hvp._compiler.kernels.blockwise import Blockwise


@dataclass(frozen=True)
class WholeTile(sweep.Tile):
    def products(self, *sums):
        totals = [sum(self.matrices[a] @ self.matrices[b].T for a, b in pairs) for pairs in sums]
        return [total.T if self.is_transposed else total for total in totals]

    def add_to(self, total, *terms):
        rounded = ((tile.astype(np.float16).astype(np.float32), name) for tile, name in terms)
        return total + sum(tile @ self.matrices[name] for tile, name in rounded)


def run_whole(self, step, start, finish, widths, *, by_key=False):
    *lead, queries, _ = self.queries["q"].shape
    frame = (queries, self.keys["k"].shape[-2])
    shape = frame[::-1] if by_key else frame

    def spread(x):
        return jnp.broadcast_to(x, frame).T if by_key else jnp.broadcast_to(x, frame)

    def of_head(matrices, vectors, leaves, scales):
        tile = WholeTile(
            shape,
            by_key,
            {name: x.astype(np.float32) for name, x in matrices.items()},
            lambda name: spread(vectors[name]),
            lambda: spread(lax.iota(np.int32, frame[1])),
            list(map(spread, leaves)),
            list(scales[0]),
        )
        shapes = (shape[:1] if n == 1 else (shape[0], n or shape[1]) for n, _ in start)
        carried = [
            jnp.full(x, fill, np.float32) for x, (_, fill) in zip(shapes, start, strict=True)
        ]
        return finish(step(tile, carried), tile.scales)

    def by_head(x):
        return jnp.broadcast_to(x, (*lead, *x.shape[-2:])).reshape(-1, *x.shape[-2:])

    given = {**self.queries, **self.keys}, dict(self.vectors), self.leaves, self.scales
    results = jax.vmap(of_head)(*jax.tree.map(by_head, given))
    return [x.reshape(*lead, shape[0], -1) for x in results]


def emulate_kernels(monkeypatch):
    def engine(form, precision):
        is_exact = precision in (lax.Precision.HIGHEST, (lax.Precision.HIGHEST,) * 2)
        return fused.Fused(form) if form.is_fused and not is_exact else Blockwise(form, precision)

    monkeypatch.setattr(sweep.Sweep, "run", run_whole)
    monkeypatch.setattr(attention, "Blockwise", engine)
