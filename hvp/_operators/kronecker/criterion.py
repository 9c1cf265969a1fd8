"""Cotangents s whose outer products add up to the criterion's Hessian C, at least on average.

The criterion is known only through products with C. So each method but the last assumes a
structure, and reports how far one more product is from what that structure predicts.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators.kronecker.examples import Examples
from hvp._params import vectors
from hvp._params.space import Vector

Method = Literal["blocks", "classes last", "classes second", "lanczos"]
Multiply = Callable[[Vector], Vector]

_LANCZOS_STEPS, _LANCZOS_ENTRIES = (8, 32), 2**28


class Root(NamedTuple):
    columns: int
    column: Callable[[jax.Array], Vector]
    misfit: jax.Array
    concavity: jax.Array  # the lowest eigenvalue, negated and relative to the largest


def methods(shapes: Sequence[tuple[int, ...]], may_be_exact: bool) -> list[Method]:
    """From the best to the most general."""
    found: list[Method] = ["blocks"] if may_be_exact else []
    found.append("classes last")
    if any(len(shape) > 2 for shape in shapes):
        found.append("classes second")
    return [*found, "lanczos"]


class Probed(NamedTuple):
    """C at some outputs, with its product by a random vector."""

    outputs: Vector
    key: jax.Array  # from which all draws come
    multiply: Multiply
    probe: Vector
    product: Vector

    @staticmethod
    def of(criterion: Callable[[Vector], jax.Array], outputs: Vector, key: jax.Array) -> "Probed":
        # The Hessian is symmetric, and reverse mode takes a custom_vjp too.
        pull_back = jax.vjp(jax.grad(criterion), outputs)[1]
        probe = _draw(jax.random.normal, jax.random.fold_in(key, 2**30), outputs)
        return Probed(outputs, key, lambda x: pull_back(x)[0], probe, pull_back(probe)[0])

    def coupling(self, scales: Sequence[jax.Array]) -> jax.Array:
        """About 0 if C has no entry between two outputs whose scales differ."""
        scaled = self.multiply(tuple(map(jnp.multiply, scales, self.probe)))
        return _distance(tuple(map(jnp.divide, scaled, scales)), self.product)


def root(
    method: Method, probed: Probed, examples: Examples, samples: int, is_entrywise: bool
) -> Root:
    outputs, key, multiply, probe, product = probed
    if method == "blocks":
        return _of_blocks(probed, examples, is_entrywise)
    zero = jnp.zeros((), outputs[0].dtype)
    if method == "lanczos":
        misfit, concavity = zero, _by_lanczos(multiply, probe)[1]

        def times_root(signs: Vector, more_signs: Vector) -> Vector:
            return _by_lanczos(multiply, signs)[0]
    else:
        axes = [1 if method == "classes second" and x.ndim > 2 else -1 for x in outputs]
        ones = tuple(map(jnp.ones_like, outputs))
        fits = list(map(_Softmax.fit, outputs, axes, multiply(ones), probe, product))
        misfit, concavity = _distance(tuple(map(_Softmax.times, fits, probe)), product), zero

        def times_root(signs: Vector, more_signs: Vector) -> Vector:
            return tuple(map(_Softmax.root_times, fits, signs, more_signs))

    def column(number: jax.Array) -> Vector:
        keys = jax.random.split(jax.random.fold_in(key, number))
        first, second = (_draw(jax.random.rademacher, each, outputs) for each in keys)
        return vectors.scale(samples**-0.5, times_root(first, second))

    return Root(samples, column, misfit, concavity)


def _draw(law: Callable[..., jax.Array], key: jax.Array, like: Vector) -> Vector:
    """A checkpoint that a `KFAC` preconditions resumes only with the same samples."""
    pairs = zip(jax.random.split(key, len(like)), like, strict=True)
    return tuple(law(each, x.shape, x.dtype) for each, x in pairs)


def _distance(found: Vector, true: Vector) -> jax.Array:
    size = vectors.norm(true)
    return vectors.norm(vectors.add(found, -1, true)) / jnp.where(size == 0, 1, size)


def _concavity(eigenvalues: jax.Array) -> jax.Array:
    largest = jnp.abs(eigenvalues).max()
    return -eigenvalues.min() / jnp.where(largest == 0, 1, largest)


def _of_blocks(probed: Probed, examples: Examples, is_entrywise: bool) -> Root:
    """Exact, if C has one block for each example."""
    outputs, key, multiply, probe, product = probed
    joined, apart = examples.joined, functools.partial(examples.apart, like=outputs)
    z = joined(probe)
    blocks = jax.lax.map(
        lambda axis: joined(multiply(apart(jnp.broadcast_to(axis, z.shape)))),
        jnp.eye(z.shape[1], dtype=z.dtype),
    ).transpose(1, 2, 0)
    misfit = _distance(apart(jnp.einsum("eij,ej->ei", blocks, z)), product)
    sizes = jnp.ones_like(z)
    if is_entrywise:  # `eigh` would drown an improbable class in the rounding of the others.
        diagonal = jnp.abs(jnp.diagonal(blocks, axis1=1, axis2=2))
        sizes = jnp.where(diagonal > 0, jnp.sqrt(diagonal), 1)
    values, axes = jnp.linalg.eigh(blocks / sizes[:, :, None] / sizes[:, None])
    columns = sizes[:, :, None] * axes * jnp.sqrt(jnp.maximum(values, 0))[:, None]

    def column(number: jax.Array) -> Vector:
        # Wherever gradients of several examples are summed, the signs cancel their cross terms.
        signs = jax.random.rademacher(jax.random.fold_in(key, number), (len(z), 1), z.dtype)
        return apart(signs * columns[:, :, number])

    return Root(z.shape[1], column, misfit, _concavity(values))


class _Softmax(NamedTuple):
    """diag(d) + w·(diag(p) − ppᵀ), which covers cross-entropy and any entrywise criterion."""

    d: jax.Array
    w: jax.Array
    p: jax.Array
    axis: int

    @staticmethod
    def fit(
        logits: jax.Array, axis: int, row_sums: jax.Array, z: jax.Array, product: jax.Array
    ) -> "_Softmax":
        p, d = jax.nn.softmax(jnp.atleast_1d(logits), axis), jnp.maximum(row_sums, 0)
        shape = _Softmax(jnp.zeros_like(d), jnp.ones_like(p), p, axis).times(z)
        shape, rest = jnp.atleast_1d(shape), jnp.atleast_1d(product - d * z)
        along, size = (jnp.sum(shape * x, axis, keepdims=True) for x in (rest, shape))
        return _Softmax(d, jnp.where(size > 0, jnp.maximum(along / size, 0), 0), p, axis)

    def times(self, z: jax.Array) -> jax.Array:
        # Measured from the likeliest class, so that nothing cancels where its p is nearly 1.
        likeliest, rows = jnp.argmax(self.p, self.axis, keepdims=True), jnp.atleast_1d(z)
        rows = rows - jnp.take_along_axis(rows, likeliest, self.axis)
        rows = self.w * self.p * (rows - jnp.sum(self.p * rows, self.axis, keepdims=True))
        return self.d * z + rows.reshape(z.shape)

    def root_times(self, first: jax.Array, second: jax.Array) -> jax.Array:
        weighted = jnp.sqrt(self.p) * jnp.atleast_1d(second)
        centred = weighted - self.p * jnp.sum(weighted, self.axis, keepdims=True)
        return jnp.sqrt(self.d) * first + (jnp.sqrt(self.w) * centred).reshape(first.shape)


def _by_lanczos(multiply: Multiply, z: Vector) -> tuple[Vector, jax.Array]:
    """About √C·z, and the concavity."""

    def step(pair: tuple[Vector, Vector], _: None) -> tuple[tuple[Vector, Vector], tuple]:
        vector, tail = pair
        rest = vectors.add(multiply(vector), -1, tail)
        alpha = vectors.dot(vector, rest)
        rest = vectors.add(rest, -alpha, vector)
        beta = vectors.norm(rest)
        return (vectors.divide(rest, beta), vectors.scale(beta, vector)), (vector, alpha, beta)

    steps = int(np.clip(_LANCZOS_ENTRIES // sum(x.size for x in z), *_LANCZOS_STEPS))
    start = vectors.unit(z), vectors.zeros_like(z)
    basis, alpha, beta = jax.lax.scan(step, start, length=steps)[1]
    values, axes = jnp.linalg.eigh(jnp.diag(alpha) + 2 * jnp.diag(beta[:-1], 1))  # symmetrized
    weights = vectors.matmul(axes, jnp.sqrt(jnp.maximum(values, 0)) * axes[0])
    return vectors.combine(vectors.norm(z) * weights, basis), _concavity(values)
