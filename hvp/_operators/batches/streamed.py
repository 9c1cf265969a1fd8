"""A curvature matrix over batches that a loader delivers again for every product."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.options import Options
from hvp._operators.batches.passes import Digest, Passes, Sent, require_concrete
from hvp._operators.blocks import in_blocks, quadratics
from hvp._operators.planned import Compiled
from hvp._params.space import Space, Vector, jit_on_mesh
from hvp._problems.batches.problem import BatchProblem
from hvp._results.checkpoints import Contents
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.devices import to_device
from hvp._runtime.types import PyTree


class _ProductKind(NamedTuple):
    block_size: int | None  # None for a vector that is not in a block
    is_exact: bool


class Streamed(Compiled):
    traceable = False

    def __init__(self, problem: BatchProblem, options: Options, why: str = "") -> None:
        self._passes = passes = Passes(problem, options)

        def add(total: PyTree, batch: Sent) -> tuple[PyTree, Digest]:
            require_concrete(batch.inputs)
            return _add_gradient(batch, total or _zero_summary(problem.space))

        total = passes.run(add, lambda: None)
        self._space = space = problem.space  # which the first batch has settled
        value, gradient = self._divided(total)
        errors = passes.find_scales() if options.precision == "fast" else []
        note = f"{len(passes.order)} batches are streamed from the host for each product{why}"
        super().__init__(space, value, gradient, passes.linearizations, errors, note)

    def _batch_values(self) -> list[float]:
        return self._passes.first_values

    def _own_contents(self) -> Contents:
        return self._passes.contents()

    def _apply(self, vector: Vector) -> Vector:
        return self._multiply(vector, None)

    def _apply_block(self, block: Vector) -> Vector:
        return self._multiply(block, self.block_size)

    def _multiply(self, vectors: Vector, block_size: int | None) -> Vector:
        require_concrete(vectors)
        zeros = functools.partial(_zeros_like, self._space, vectors)
        if not any(piece.size for piece in vectors):
            return zeros()
        how = _ProductKind(block_size, self._is_exact)

        def add(total: Vector, batch: Sent) -> tuple[Vector, Digest]:
            return _add_product(batch, how, vectors, total)

        return self._divided(self._passes.run(add, zeros, may_narrow=not self._is_exact))

    @property
    def batch_count(self) -> int:
        return len(self._passes.order)

    @property
    def keeps_order(self) -> bool:
        """Whether every pass so far has given the same batches in the same order."""
        return self._passes.keeps_order

    def batch_quadratics(self, block: Vector) -> tuple[jax.Array, jax.Array]:
        """zᵀ·H_b·z for each batch b and vector z, and the weights with which H = Σ w_b·H_b."""
        how = _ProductKind(self.block_size, self._is_exact)

        def add(rows: list[PyTree], batch: Sent) -> tuple[list[PyTree], Digest]:
            row, digest = _quadratics(batch, how, block)
            rows.append((row, batch.weight))
            return rows, digest

        rows = processes.to_host(self._passes.run(add, list, may_narrow=not self._is_exact))
        values, shares = (to_device(np.stack(column)) for column in zip(*rows, strict=True))
        return values, self._divided(shares)

    def _divided(self, tree: PyTree) -> PyTree:
        return _divide(tree, to_device(np.array(self._passes.divisor, self.dtype)))


def _accumulate(total: PyTree, weight: jax.Array, term: PyTree) -> PyTree:
    return jax.tree.map(lambda t, x: t + weight * x.astype(t.dtype), total, term)


def _gradient_step(batch: Sent, total: PyTree) -> tuple[PyTree, Digest]:
    _, value, gradient, _ = batch.linearization.run_once(batch.inputs, len(total[1]))
    return _accumulate(total, batch.weight, (value, gradient)), Digest(value, batch.checksum())


def _product(batch: Sent, how: _ProductKind, v: Vector) -> tuple[Vector, Digest]:
    residuals = [*(batch.inputs[i] for i in batch.linearization.shared), *batch.scales]

    def multiply(vector: Vector) -> Vector:
        return batch.linearization.each(residuals, vector, how.is_exact)

    value, *product = in_blocks(multiply, v, how.block_size) if how.block_size else multiply(v)
    return tuple(product), Digest(value.ravel()[0], batch.checksum())


def _product_step(
    batch: Sent, how: _ProductKind, v: Vector, total: Vector
) -> tuple[Vector, Digest]:
    product, digest = _product(batch, how, v)
    return _accumulate(total, batch.weight, product), digest


def _quadratics_step(batch: Sent, how: _ProductKind, block: Vector) -> tuple[jax.Array, Digest]:
    products, digest = _product(batch, how, block)
    return quadratics(block, products), digest


def _summary_of_nothing(space: Space) -> tuple[jax.Array, Vector]:
    return jnp.zeros((), space.dtype), space.zeros()


_add_gradient = jit(_gradient_step, donate_argnums=1)
_add_product = jit(_product_step, static_argnums=1, donate_argnums=3)
_quadratics = jit(_quadratics_step, static_argnums=1)
_zero_summary = jit_on_mesh(_summary_of_nothing)
_zeros_like = jit_on_mesh(lambda space, v: space.constrain(tuple(map(jnp.zeros_like, v))))
_divide = jit(lambda tree, divisor: jax.tree.map(lambda x: x / divisor, tree))
