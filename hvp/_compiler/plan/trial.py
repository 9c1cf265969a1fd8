"""Trial products, which choose the scales of float16 and measure its error.

The error E of the float16 products against true float32 is given as ‖E‖/‖A‖. A random vector alone
would not show either norm: weight decay on a million parameters drowns a broken layer of a hundred.
So after the Gaussian probes comes one step of the power method, first on A and then on E.

Beside one large eigenvalue, many small ones can all be lost within that error, though they make up
much of the trace. So the error is also at least a share of what E does to the Gaussian probes, and
to the trace that they estimate.

bfloat16 would need no scales, but it has three bits fewer and is no faster.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from hvp._compiler.backend import Program
from hvp._compiler.ir.graph import is_real
from hvp._compiler.passes.stage.scales import Scaling, choose_scales
from hvp._params import vectors
from hvp._params.space import Vector
from hvp._runtime.caches import light_jit
from hvp._runtime.scheduler import Job
from hvp._runtime.xla import is_top_level

MOST_TRIAL_ERROR = 0.05
TRIAL_VECTORS = 6  # held at once
_GAUSSIAN_PROBES = 2  # one can be nearly orthogonal to a Hessian of low rank
_ROUNDS = _GAUSSIAN_PROBES + 2
_SHARE_OF_TYPICAL_ERROR = 1 / 4  # On a pretrained ViT, that of TF32 is itself up to 5e-3.
_SHARE_OF_BIAS = 1 / 2  # An operator's eps is twice the error, and so covers the bias.

_Item = TypeVar("_Item")


class Verdict(NamedTuple):
    scales: jax.Array
    error: jax.Array
    factor: jax.Array  # for the products: 1, or NaN if ‖E‖/‖A‖ is too large
    gain: jax.Array  # ‖Az‖/‖z‖ for a Gaussian z
    typical_error: jax.Array  # ‖Ez‖/‖Az‖ for a Gaussian z


class _Trial(NamedTuple):
    """What the products so far have shown."""

    number: jax.Array
    largest: jax.Array  # the magnitude of each tensor that needs a scale
    norm: jax.Array  # the largest ‖Az‖/‖z‖
    error: jax.Array  # the largest ‖Ez‖/‖z‖
    gaussian: jax.Array  # ‖Az‖, ‖Ez‖, |zᵀAz| and zᵀEz, over ‖z‖ and summed over the Gaussian probes
    dominant: Vector  # a direction in which A is large
    faulty: Vector  # and one in which E is


@dataclass(frozen=True)
class Narrowing:
    """The *wide* values are the float32 residuals, and then the scales and the factor."""

    measure: Program  # (float32 residuals, vector) -> magnitudes, true product
    convert: Program  # wide values -> new residuals
    multiply: Program  # (residuals, vector) -> product
    passed_on: tuple[int, ...]  # the wide values that stay residuals, before the new ones
    scaling: Scaling

    @functools.cached_property
    def sources(self) -> list[int]:
        """The places of the residuals from which those in float16 are made."""
        graph = self.convert.graph
        halves = [var for var in graph.outputs if var.aval.dtype == np.float16]
        read = graph.between(graph.inputs, halves).readers
        return [i for i, var in enumerate(graph.inputs[:-2]) if var in read and is_real(var)]

    def passed(self, first: Sequence[_Item]) -> list[_Item]:
        """Of the first wide values, those that stay residuals."""
        return [first[place] for place in self.passed_on if place < len(first)]

    def residuals(
        self, float32: Sequence[jax.Array], scales: jax.Array, factor: jax.Array
    ) -> list[jax.Array]:
        """Those that `multiply` takes."""
        wide = [*float32, scales, factor]
        return [*self.passed(wide), *self.convert(*wide)]

    def jobs(self, shared: Sequence[jax.Array], place: Sharding | None) -> list[Job]:
        """What a trial must compile, apart from `measure`. `shared` are the first residuals."""

        def placed(types: Any) -> Any:
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), types
            )

        vector = placed(tuple(var.aval for var in self.multiply.graph.product))
        trial = placed(jax.eval_shape(lambda x: _first_state(self.scaling, x), vector))
        steps: list[Any] = [
            (_scaled, self.scaling, trial.largest, trial.largest),
            (_probe, trial),
            (_compared, trial, vector, vector, vector),
            (_begin, self.scaling, vector),
            (_judged, trial.error, trial.norm, trial.gaussian),
        ]
        return [
            *self.multiply.jobs(self.passed(shared), place),
            *self.convert.jobs(shared, place),
            *(Job(program, arguments) for program, *arguments in steps),
        ]

    def __call__(
        self, float32: Sequence[jax.Array], like: Vector
    ) -> tuple[Verdict, list[jax.Array]]:
        """What the trial found, and the residuals for `multiply`."""
        verdict = run_trial(
            self.scaling,
            like,
            lambda z: self.measure(*float32, *z),
            lambda scales, one, z: tuple(self.multiply(*self.residuals(float32, scales, one), *z)),
        )
        return verdict, self.residuals(float32, verdict.scales, verdict.factor)


def run_trial(
    scaling: Scaling,
    like: Vector,
    measure: Callable[[Vector], list[jax.Array]],
    in_float16: Callable[[jax.Array, jax.Array, Vector], Vector],
) -> Verdict:
    """`measure(z)` gives the magnitudes and the true product. `in_float16` takes the scales, a
    factor and z. Outside `jit` each stays a program of its own, which later products can share.
    """

    def attempt(trial: _Trial) -> _Trial:
        z = _probe(trial)
        magnitudes, *product = measure(z)
        largest, scales, one = _scaled(scaling, trial.largest, magnitudes)
        half = in_float16(scales, one, z)
        return _compared(trial._replace(largest=largest), z, tuple(product), half)

    trial = _begin(scaling, like)
    # A trial may overflow. Its verdict says so.
    with jax.debug_nans(False), jax.debug_infs(False):
        if is_top_level():
            for _ in range(_ROUNDS):
                # Or the buffers of several rounds could be allocated at once.
                trial = jax.block_until_ready(attempt(trial))
        else:
            trial, _ = jax.lax.scan(lambda trial, _: (attempt(trial), None), trial, length=_ROUNDS)
        scales = _scaled(scaling, trial.largest, trial.largest)[1]
        return Verdict(scales, *_judged(trial.error, trial.norm, trial.gaussian))


def _first_state(scaling: Scaling, like: Vector) -> _Trial:
    zero, nothing = jnp.zeros((), np.float32), vectors.zeros_like(like)
    largest = jnp.zeros(scaling.magnitude_count, np.float32)
    sums = jnp.zeros(4, np.float32)
    return _Trial(jnp.zeros((), np.int32), largest, zero, zero, sums, nothing, nothing)


def _next_probe(trial: _Trial) -> Vector:
    keys = jax.random.split(jax.random.key(trial.number), len(trial.dominant))
    pairs = zip(keys, trial.dominant, strict=True)
    gaussian = tuple(jax.random.normal(key, x.shape, x.dtype) for key, x in pairs)
    found = vectors.select(trial.number == _GAUSSIAN_PROBES, trial.dominant, trial.faulty)
    is_drawn = (trial.number < _GAUSSIAN_PROBES).astype(np.float32)
    return vectors.add(vectors.scale(1 - is_drawn, vectors.unit(found)), is_drawn, gaussian)


def _largest_and_scales(
    scaling: Scaling, before: jax.Array, now: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    largest = jnp.maximum(before, now)
    return largest, choose_scales(scaling, largest), jnp.ones((), np.float32)


def _after_comparing(trial: _Trial, z: Vector, product: Vector, in_float16: Vector) -> _Trial:
    length, miss = vectors.norm(z), vectors.add(in_float16, -1, product)
    length, z = jnp.where(length == 0, 1, length), vectors.divide(z, length)
    size, error = vectors.norm(product), vectors.norm(miss)
    along = vectors.dot(z, product)
    terms = jnp.stack([size / length, error / length, jnp.abs(along), vectors.dot(z, miss)])
    side = jnp.where(vectors.dot(trial.faulty, miss) < 0, -1, 1)  # so that the two cannot cancel
    faulty = vectors.add(trial.faulty, side, vectors.divide(miss, error))
    return trial._replace(
        number=trial.number + 1,
        norm=jnp.maximum(trial.norm, size / length),
        error=jnp.maximum(trial.error, error / length),
        gaussian=trial.gaussian + jnp.where(trial.number < _GAUSSIAN_PROBES, terms, 0),
        # Without its part along z, which is all that weight decay adds.
        dominant=vectors.add(product, -along, z),
        faulty=tuple(map(jnp.nan_to_num, faulty)),
    )


def _findings(error: jax.Array, norm: jax.Array, gaussian: jax.Array) -> tuple[jax.Array, ...]:
    error = error / jnp.where(norm == 0, 1, norm)
    # If float32 is not finite either, the fault is the loss's, and a solver will say so.
    error = jnp.where(jnp.isfinite(norm), jnp.where(error < 1, error, 1.0), 0.0)
    factor = jnp.where(error <= MOST_TRIAL_ERROR, 1.0, jnp.nan).astype(np.float32)
    sizes, misses, quadratics, drift = gaussian
    # A trace near zero is known only as well as one probe's spread, which is about ‖Az‖.
    typical, bias = misses / sizes, jnp.abs(drift) / (quadratics + sizes)
    in_the_bulk = jnp.maximum(_SHARE_OF_TYPICAL_ERROR * typical, _SHARE_OF_BIAS * bias)
    error = jnp.fmax(error, jnp.minimum(in_the_bulk, 1))  # which skips the NaN of 0 / 0
    return error, factor, sizes / _GAUSSIAN_PROBES, typical


_begin = light_jit(_first_state, static_argnums=0)
_probe = light_jit(_next_probe)
_scaled = light_jit(_largest_and_scales, static_argnums=0)
_compared = light_jit(_after_comparing)
_judged = light_jit(_findings)
