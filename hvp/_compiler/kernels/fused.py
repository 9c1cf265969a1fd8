"""The kernels that equal `Blockwise`: float16 on the tensor cores, with float32 sums.

The scores get nearly all of float32's digits, since a trained model's can be in the hundreds. On a
mesh each device takes a share of the batch and the heads, which has not run on real GPUs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hvp._compiler.kernels.blockwise import summed_like
from hvp._compiler.kernels.halves import UNIT, Halves, to_halves
from hvp._compiler.kernels.operands import ALWAYS, Arrays, Form, Mask, Weights
from hvp._compiler.kernels.spans import padded, padded_mask
from hvp._compiler.kernels.sweep import Sweep, Tile

_LOG2_E = math.log2(math.e)
_LIFT = 12  # E is at most 2¹², and the largest tile that is rounded five times that

_SCORES = (("q_low", "k"), ("q", "k_low"), ("q", "k"))
_SCORES_TANGENT = (("qt", "k"), ("q", "kt"))
_SLOPES, _SLOPES_TANGENT = (("g", "v"),), (("gt", "v"), ("g", "vt"))

Carried = list[jax.Array]


@dataclass(frozen=True)
class Fused:
    form: Form

    def winners(self, q: jax.Array, k: jax.Array, weights: Weights) -> Arrays:
        sweep, mask = self._sweep((q, k), to_halves((q, k), ()), weights, {}, ())

        def step(tile: Tile, carried: Carried) -> Carried:
            # Each place of a tile has its own contest, so threads need not talk until the end.
            winner, best, second = carried
            scores, _ = _masked(tile, mask, tile.products(_SCORES)[0] * tile.scales[0])
            winner = jnp.where(scores > best, tile.keys().astype(np.float32), winner)
            return [
                winner,
                jnp.maximum(best, scores),
                jnp.maximum(second, jnp.minimum(best, scores)),
            ]

        def finish(carried: Carried, _: Arrays) -> Carried:
            winners, bests, seconds = carried
            best = bests.max(1)
            is_best = bests == lax.broadcast_in_dim(best, bests.shape, [0])
            winner = jnp.where(is_best, winners, 0.0).max(1)
            is_winner = is_best & (winners == lax.broadcast_in_dim(winner, bests.shape, [0]))
            return [winner, best, jnp.where(is_winner, seconds, bests).max(1)]

        start = [(None, 0.0), (None, -np.inf), (None, -np.inf)]
        found = sweep.run(step, start, finish, [1, 1, 1])
        winner, best, second = (x[..., : q.shape[-2], :] for x in found)
        return [winner.astype(np.int32), best, second]

    def sums(self, primals: Arrays, tangents: Arrays, weights: Weights) -> Arrays:
        q, _, v = primals
        halves = to_halves(primals, tangents)
        back = halves.pace * 2.0**-_LIFT
        factors = [back * halves.sizes["v"] / UNIT, back]
        sweep, mask = self._sweep(primals, halves, weights, _row_data(weights), factors)

        def step(tile: Tile, carried: Carried) -> Carried:
            total, count = carried
            e, moving, st = _exponentials(tile, mask, bool(tangents))
            if st is None:
                return [tile.add_to(total, (e, "v")), count + e.sum(1)]
            et = moving * st
            return [tile.add_to(total, (et, "v"), (e, "vt")), count + et.sum(1)]

        widths = [sweep.keys["v"].shape[-1], 1]
        total, count = sweep.run(step, [(n, 0.0) for n in widths], _scaled_from(1), widths)
        return [total[..., : q.shape[-2], : v.shape[-1]], count[..., : q.shape[-2], :]]

    def pullback(self, primals: Arrays, tangents: Arrays, weights: Weights) -> Arrays:
        halves = to_halves(primals, tangents)
        sizes, back = halves.sizes, halves.pace * halves.sizes["g"] * (2.0**-_LIFT / UNIT)
        factors = [back * sizes["v"] * sizes["k"], back * sizes["v"] * sizes["q"], back]
        slopes = {name: x for name, x in halves.arrays.items() if name in ("d", "dt")}
        sweep, mask = self._sweep(primals, halves, weights, _row_data(weights) | slopes, factors)

        def through_scores(
            tile: Tile, total: jax.Array, moving: jax.Array, st: jax.Array | None, swept: str
        ) -> jax.Array:
            a, *at = tile.products(_SLOPES, *[_SLOPES_TANGENT] * bool(tangents))
            z = moving * (a * UNIT**-2 + tile.vector("d"))
            if st is None:
                return tile.add_to(total, (z, swept))
            zt = z * st + moving * (at[0] * UNIT**-2 + tile.vector("dt"))
            return tile.add_to(total, (zt, swept), (z, swept + "t"))

        def by_query(tile: Tile, carried: Carried) -> Carried:
            _, moving, st = _exponentials(tile, mask, bool(tangents))
            return [through_scores(tile, carried[0], moving, st, "k")]

        def by_key(tile: Tile, carried: Carried) -> Carried:
            e, moving, st = _exponentials(tile, mask, bool(tangents))
            terms = [(e, "g")] if st is None else [(moving * st, "g"), (e, "gt")]
            of_values = tile.add_to(carried[1], *terms)
            return [through_scores(tile, carried[0], moving, st, "q"), of_values]

        widths = [sweep.keys[name].shape[-1] for name in "kv"]
        start = [(n, 0.0) for n in widths]
        found = sweep.run(by_query, start[:1], _scaled_from(1), widths[:1])
        found += sweep.run(by_key, start, _scaled_from(2), widths, by_key=True)
        pairs = zip(found, primals, strict=False)
        return [summed_like(x[..., : like.shape[-2], : like.shape[-1]], like) for x, like in pairs]

    def _sweep(
        self,
        primals: Arrays,
        halves: Halves,
        weights: Weights,
        vectors: dict[str, jax.Array],
        factors: Sequence[jax.Array],
    ) -> tuple[Sweep, Mask]:
        """The first of its scales gives scores, and the `factors` for the results follow."""
        mask, leaves = padded_mask(self.form.mask, weights.leaves, *primals[:2])
        to_scores = (halves.sizes["q"] / UNIT) * (halves.sizes["k"] / UNIT)
        queries, keys = (
            {name: x for name, x in halves.arrays.items() if name[0] in side}
            for side in ("qg", "kv")
        )
        scales = jnp.concatenate([to_scores, *factors], -1)
        leaves = [*leaves, padded(weights.top, -2)]
        return Sweep(queries, keys, vectors, leaves, scales, weights.spans), mask


def _row_data(weights: Weights) -> dict[str, jax.Array]:
    return {"winner": padded(weights.winner, -2), "shift": padded(weights.shift, -2)}


def _masked(tile: Tile, mask: Mask, scores: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    if tile.leaves is None:
        return scores, None
    keep, bias = mask.at(tile.leaves, scores)
    if mask.keep == ALWAYS:
        return (scores + bias) - tile.leaves[-1], None
    return (jnp.where(keep, scores, 0.0) + bias) - tile.leaves[-1], keep


def _exponentials(
    tile: Tile, mask: Mask, with_tangent: bool
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """E, E without the entries that a mask has replaced, and the scores' tangent."""
    scores, *st = (
        x * tile.scales[0] for x in tile.products(_SCORES, *[_SCORES_TANGENT] * with_tangent)
    )
    scores, keep = _masked(tile, mask, scores)
    e = jnp.exp2((scores - tile.vector("shift")) * _LOG2_E + _LIFT)
    e = jnp.where(tile.keys() == tile.vector("winner"), 0.0, e)
    return e, e if keep is None else jnp.where(keep, e, 0.0), st[0] if st else None


def _scaled_from(first: int) -> Callable[[Carried, Arrays], Carried]:
    return lambda totals, scales: [x * scales[first + i] for i, x in enumerate(totals)]
