"""The frame of every attention kernel, in Mosaic GPU, for Hopper cards.

A thread block owns a strip of queries and sweeps the keys, or owns keys and sweeps the queries. In
the second case its tiles are transposed, so what it owns always runs down a tile. One warpgroup
fetches tiles, and one or two others compute.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from hvp._compiler.kernels.operands import Named
from hvp._compiler.kernels.spans import GRAIN, STRIP

Ref = Any

_HEIGHT = 64  # of a tile, fixed by the tensor cores
_SHARED_BYTES = 225 * 2**10
_MOST_STAGES = 4
_TILINGS = ((2, 64), (2, 32), (1, 64), (1, 32))  # warpgroups and a tile's width, fastest first
_MATRIX = plgpu.Layout.WGMMA
_DOWN, _ACROSS = _MATRIX.reduce(1), _MATRIX.reduce(0)


@dataclass(frozen=True)
class Tile:
    """What a step of the sweep sees."""

    shape: tuple[int, int]
    is_transposed: bool
    matrices: Mapping[str, Ref]  # in shared memory
    vector: Callable[[str], jax.Array]  # a number for each query, spread over the tile
    keys: Callable[[], jax.Array]  # each entry's key
    leaves: Sequence[jax.Array] | None  # None where the mask changes nothing
    scales: Sequence[jax.Array]

    def products(self, *sums: Sequence[tuple[str, str]]) -> list[jax.Array]:
        """Each is a sum of products of a matrix of the queries with one of the keys."""

        def run(*accumulators: Ref) -> list[jax.Array]:
            for accumulator, pairs in zip(accumulators, sums, strict=True):
                for pair in pairs:
                    down, across = (
                        self.matrices[x] for x in pair[:: -1 if self.is_transposed else 1]
                    )
                    plgpu.wgmma(accumulator, down, across.transpose((1, 0)))
            return [accumulator[...] for accumulator in accumulators]

        return list(pl.run_scoped(run, *[plgpu.ACC(self.shape, np.dtype(np.float32))] * len(sums)))

    def add_to(self, total: jax.Array, *terms: tuple[jax.Array, str]) -> jax.Array:
        """Each term is a tile times a matrix of the side that is swept."""
        narrowed = [(tile.astype(np.float16), self.matrices[name]) for tile, name in terms]

        def run(accumulator: Ref) -> None:
            for tile, matrix in narrowed:
                plgpu.wgmma(accumulator, tile, matrix)

        return pl.run_state(run)(plgpu.ACC.init(total))


@dataclass(frozen=True)
class Sweep:
    """Matrices are float16 and padded. Every array has the leading axes and two more."""

    queries: Named
    keys: Named
    vectors: Named
    leaves: Sequence[jax.Array]
    scales: jax.Array
    spans: Sequence[jax.Array]

    def run(
        self,
        step: Callable[[Tile, list[jax.Array]], list[jax.Array]],
        start: Sequence[tuple[int | None, float]],
        finish: Callable[[list[jax.Array], Sequence[jax.Array]], list[jax.Array]],
        widths: Sequence[int],
        *,
        by_key: bool = False,
    ) -> list[jax.Array]:
        """Float32 results with these `widths`, and a row for each query or key of each head.

        `start` has the width and first value of all that is carried. None is a tile's width.
        """
        owned, swept = (self.keys, self.queries) if by_key else (self.queries, self.keys)
        lead, length = self.queries["q"].shape[:-2], next(iter(owned.values())).shape[-2]
        groups, width, stages = _tiling(owned, swept)
        heads, strips = math.prod(lead), length // (groups * _HEIGHT)
        leaves = [_stored(leaf.mT if by_key else leaf) for leaf in self.leaves]
        vectors = {name: x.mT for name, x in self.vectors.items()}
        given = [dict(owned), dict(swept), vectors, leaves, self.scales, self.spans[by_key]]
        arrays, tree = jax.tree.flatten(given)

        def kernel(*refs: Ref, mine: Ref, tiles: Ref, rows: Ref, barriers: Ref) -> None:
            block, group = lax.axis_index("block"), lax.axis_index("group")
            head, strip = lax.rem(block, heads), lax.div(block, heads)
            if not by_key:
                strip = strips - 1 - strip  # under a causal mask, the longest sweeps start first
            pairs = zip(refs, arrays, strict=False)
            of_head = [ref.at[_place(head, lead, x.shape[:-2])] for ref, x in pairs]
            owned_in, swept_in, vectors_in, leaves_in, scales_in, spans = jax.tree.unflatten(
                tree, of_head
            )
            span = lax.div(strip * (groups * _HEIGHT), STRIP)
            first, count, plain_first, plain_count = (
                spans[span, i] * (GRAIN // width) for i in range(4)
            )
            loaded, arrived, consumed = barriers

            def position(n: jax.Array) -> jax.Array:
                """Plain tiles come first, so that each kind has a loop of its own."""
                other = first + n - plain_count
                other = jnp.where(other < plain_first, other, other + plain_count)
                return width * jnp.where(n < plain_count, plain_first + n, other)

            def fetch(n: jax.Array, _: None) -> None:
                slot, across = lax.rem(n, stages), pl.ds(position(n), width)
                pl.when(n >= stages)(lambda: plgpu.barrier_wait(consumed.at[slot]))
                for name, ref in tiles.items():
                    plgpu.copy_gmem_to_smem(
                        swept_in[name].at[across], ref.at[slot], arrived.at[slot]
                    )
                for name, ref in rows.items():
                    source = vectors_in[name].at[0, across]
                    plgpu.copy_gmem_to_smem(source, ref.at[slot], arrived.at[slot])

            @pl.when(group == groups)
            def _() -> None:
                if groups > 1:
                    plgpu.set_max_registers(24, action="decrease")
                lax.fori_loop(0, count, fetch, None)

            @pl.when(group < groups)
            def _() -> None:
                if groups > 1:
                    plgpu.set_max_registers(240, action="increase")
                shape, top = (_HEIGHT, width), (strip * groups + group) * _HEIGHT
                down = pl.ds(top, _HEIGHT)
                for name, ref in mine.items():
                    plgpu.copy_gmem_to_smem(
                        owned_in[name].at[down], ref.at[group], loaded.at[group]
                    )
                scales = [scales_in[0, i] for i in range(self.scales.shape[-1])]
                held = (
                    {}
                    if by_key
                    else {n: _load(x.at[0, down], _DOWN) for n, x in vectors_in.items()}
                )
                plgpu.barrier_wait(loaded.at[group])

                def advance(
                    n: jax.Array, carried: list[jax.Array], is_masked: bool
                ) -> list[jax.Array]:
                    slot, left = lax.rem(n, stages), position(n)

                    def vector(name: str) -> jax.Array:
                        if by_key:
                            return lax.broadcast_in_dim(
                                _load(rows[name].at[slot], _ACROSS), shape, [1]
                            )
                        return lax.broadcast_in_dim(held[name], shape, [0])

                    def keys() -> jax.Array:
                        places = plgpu.broadcasted_iota(np.int32, shape, 1 - by_key, layout=_MATRIX)
                        return places + (top if by_key else left)

                    matrices = {name: ref.at[group] for name, ref in mine.items()}
                    matrices |= {name: ref.at[slot] for name, ref in tiles.items()}
                    read = None
                    if is_masked:
                        pairs = zip(leaves_in, self.leaves, strict=True)
                        read = [_leaf(*pair, by_key, down, pl.ds(left, width)) for pair in pairs]
                    plgpu.barrier_wait(arrived.at[slot])
                    carried = step(
                        Tile(shape, by_key, matrices, vector, keys, read, scales), carried
                    )
                    plgpu.barrier_arrive(consumed.at[slot])
                    return carried

                carried = [_filled(width if n is None else n, fill) for n, fill in start]
                carried = lax.fori_loop(0, plain_count, partial(advance, is_masked=False), carried)
                carried = lax.fori_loop(
                    plain_count, count, partial(advance, is_masked=True), carried
                )
                for out, result in zip(refs[len(arrays) :], finish(carried, scales), strict=True):
                    out[head, down] = result

        swizzled = (plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(2 * width))

        def buffers(named: Named, *shape: int) -> dict[str, Any]:
            return {
                name: plgpu.SMEM((*shape, x.shape[-1]), x.dtype, transforms=swizzled)
                for name, x in named.items()
            }

        rows = {name: plgpu.SMEM((stages, width), x.dtype) for name, x in vectors.items() if by_key}
        results = plgpu.kernel(
            kernel,
            out_type=[
                jax.ShapeDtypeStruct((heads, length, n) if n > 1 else (heads, length), np.float32)
                for n in widths
            ],
            scratch_types={
                "mine": buffers(owned, groups, _HEIGHT),
                "tiles": buffers(swept, stages, width),
                "rows": rows,
                "barriers": [
                    plgpu.Barrier(num_arrivals=len(owned), num_barriers=groups),
                    plgpu.Barrier(num_arrivals=len(swept) + len(rows), num_barriers=stages),
                    plgpu.Barrier(num_arrivals=groups, num_barriers=stages),
                ],
            },
            grid=(heads * strips,),
            grid_names=("block",),
            num_threads=groups + 1,
            thread_name="group",
            compiler_params=plgpu.CompilerParams(
                approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
            ),
        )(*(x.reshape(-1, *x.shape[-2:]) for x in arrays))
        return [x.reshape(*lead, length, -1) for x in results]


def _tiling(owned: Named, swept: Named) -> tuple[int, int, int]:
    """The computing warpgroups, a tile's width and the tiles in flight, as memory allows."""
    mine, other = (2 * sum(x.shape[-1] for x in side.values()) for side in (owned, swept))
    for groups, width in _TILINGS:
        stages = (_SHARED_BYTES - groups * _HEIGHT * mine) // (width * (other + 16))
        if stages >= 2:
            return groups, width, min(stages, _MOST_STAGES)
    raise ValueError("The heads are too large for shared memory.")


def _place(head: jax.Array, lead: Sequence[int], own: Sequence[int]) -> jax.Array | int:
    """A head's index in an array whose leading axes are `own`."""
    place: jax.Array | int = 0
    for axis, extent in enumerate(own):
        if extent > 1:
            place = place * extent + lax.rem(lax.div(head, math.prod(lead[axis + 1 :])), extent)
    return place


def _stored(leaf: jax.Array) -> jax.Array:
    """A vector lies along the last axis, and flags take a byte each only in a matrix."""
    if leaf.dtype == np.bool_:
        leaf = leaf.astype(np.int32 if 1 in leaf.shape[-2:] else np.int8)
    return leaf.mT if leaf.shape[-1] == 1 else leaf


def _leaf(ref: Ref, like: jax.Array, is_transposed: bool, down: Any, across: Any) -> jax.Array:
    height, width = like.shape[:-3:-1] if is_transposed else like.shape[-2:]
    shape = (down.size, across.size)
    if height > 1 and width > 1:
        tile = _load(ref.at[down, across], _MATRIX)
    elif height > 1:
        tile = lax.broadcast_in_dim(_load(ref.at[0, down], _DOWN), shape, [0])
    elif width > 1:
        tile = lax.broadcast_in_dim(_load(ref.at[0, across], _ACROSS), shape, [1])
    else:
        tile = plgpu.layout_cast(jnp.full(shape, ref[0, 0]), _MATRIX)
    return tile != 0 if like.dtype == np.bool_ else tile


def _load(ref: Ref, layout: Any) -> jax.Array:
    index = [()] if jax.__version_info__ < (0, 11) else []  # required then, and deprecated since
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def _filled(width: int, value: float) -> jax.Array:
    shape, layout = ((_HEIGHT, width), _MATRIX) if width > 1 else ((_HEIGHT,), _DOWN)
    return plgpu.layout_cast(jnp.full(shape, value, np.float32), layout)
