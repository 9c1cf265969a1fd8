"""One batch's products in a pass over many, and the trial of cheaper ways to compute them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import jax
import numpy as np

from hvp._compiler.executables import type_of
from hvp._compiler.passes.stage.scales import Scaling
from hvp._compiler.plan.linearization import Linearization, LinearPart, are_off_any_mesh
from hvp._compiler.plan.shortcuts import Float16
from hvp._compiler.plan.trial import MOST_TRIAL_ERROR, TRIAL_VECTORS, Verdict, run_trial
from hvp._operators.batches import ranges
from hvp._operators.blocks import for_each
from hvp._operators.narrowed import MOST_ERROR
from hvp._params.space import Space, Vector, zero_vector
from hvp._runtime import processes, scheduler
from hvp._runtime.caches import jit
from hvp._runtime.devices import tied_sharding, to_device
from hvp._runtime.scheduler import Job
from hvp._runtime.xla import Jitted, is_top_level


class Residuals(NamedTuple):
    arrays: list[jax.Array]
    sizes: jax.Array | None = None  # of some entries before they became float16, if any did


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shortcut:
    """How batches of one shape are multiplied, if not in TF32 after a true linearization."""

    scales: jax.Array | None  # for float16
    usual: ranges.Usual | None  # for the residuals that become float16, from the trial
    error: jax.Array
    gain: jax.Array  # as in `Verdict`
    is_split: bool = field(metadata={"static": True})  # whether it linearizes in split precision

    def in_full_range(self) -> "Shortcut":
        return replace(self, scales=None, usual=None)


class OneOfMany:
    """A batch that is linearized when first needed, once for all its vectors."""

    def __init__(
        self,
        linearization: Linearization,
        inputs: Sequence[jax.Array],
        *,
        is_exact: bool = False,
        shortcut: Shortcut | None = None,
        kept: Residuals | None = None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        """`meanwhile` is called before waiting for the device."""
        self._linearization, self._inputs, self._is_exact = linearization, inputs, is_exact
        self._shortcut, self._meanwhile = None if is_exact else shortcut, meanwhile
        is_half = self._shortcut is not None and self._shortcut.scales is not None
        is_usable = kept is not None and (kept.sizes is None or is_half)
        self._residuals = kept if is_usable else None
        self._value: jax.Array | None = None

    @property
    def value(self) -> jax.Array:
        """The loss."""
        if self._value is None:
            self._linearize()
        assert self._value is not None
        return self._value

    def linearized(self) -> Residuals:
        if self._residuals is None and self._linearization.plan.memory == "recompute":
            return stored(self._linearization, self._inputs, [], None)
        return self._residuals or self._linearize()

    def multiply(self, given: Vector, is_block: bool) -> Vector:
        product, sizes = self.unchecked(given, is_block), self.linearized().sizes
        if sizes is None or self._shortcut is None or self._shortcut.usual is None:
            return product
        gain, usual = self._shortcut.gain, self._shortcut.usual
        is_sound = ranges.is_sound(is_block, given, product, gain, sizes, usual)
        self._meanwhile()
        if processes.to_host(is_sound):
            return product
        del product
        # The scales come from another batch and other vectors, and do not suit these.
        self._residuals = self._shortcut = None
        return self.unchecked(given, is_block)

    def unchecked(self, given: Vector, is_block: bool) -> Vector:
        linearization, residuals = self._linearization, self.linearized()
        each = linearization.each
        if residuals.sizes is not None:
            each = LinearPart(_float16(linearization).narrowing.multiply, True, None)
        elif self._shortcut and self._shortcut.is_split:
            each = LinearPart(linearization.split[1], False, None)
        most = each.exact.block_size if self._is_exact and each.exact else None
        how = _How(each, self._is_exact, is_block, max(1, most or linearization.plan.block_size))
        run = _in_one_program if is_block and how.most > 1 else _multiply
        with jax.debug_nans(jax.debug_nans.value and not each.is_half):
            return run(how, residuals.arrays, given)

    def _linearize(self) -> Residuals:
        linearization, shortcut = self._linearization, self._shortcut
        is_split = shortcut is not None and shortcut.is_split
        program = linearization.split[0] if is_split else linearization.again
        self._value, *computed = program(*self._inputs)
        self._residuals = stored(linearization, self._inputs, computed, shortcut)
        return self._residuals


def stored(
    linearization: Linearization,
    inputs: Sequence[jax.Array],
    computed: Sequence[jax.Array],
    shortcut: Shortcut | None,
) -> Residuals:
    """As products read them. `computed` are the float32 residuals that are not inputs."""
    float32 = [*(inputs[place] for place in linearization.read), *computed]
    if shortcut is None or shortcut.scales is None:
        return Residuals(float32)
    with jax.debug_nans(False), jax.debug_infs(False):
        one, narrowing = to_device(np.float32(1)), _float16(linearization).narrowing
        arrays = narrowing.residuals(float32, shortcut.scales, one)
        return Residuals(arrays, ranges.sizes([float32[place] for place in narrowing.sources]))


def try_shortcuts(
    linearization: Linearization, inputs: Sequence[jax.Array], space: Space, is_kept: bool
) -> Shortcut | None:
    """The fastest that is about as accurate as TF32 products on this batch.

    `is_kept` says that no batch will be linearized again.
    """
    shortcuts, plan = linearization.shortcuts, linearization.plan
    assert shortcuts is not None
    room = plan.spare_bytes - TRIAL_VECTORS * space.vector_bytes
    half = shortcuts.float16
    ways = [(half, False)] * bool(half)
    if not (shortcuts.must_narrow or is_kept or room < 0):
        ways = [(half, True), *ways, (None, True)] if half else [(None, True)]
    if half and plan.device == "gpu" and are_off_any_mesh(inputs):
        wide, place = half.narrowing.convert.graph.inputs, tied_sharding(inputs)
        types = [type_of(wide[number], place) for number in half.narrowing.sources]
        sizing = Job(cast(Jitted, ranges.sizes), [types])
        scheduler.compile_ahead(linearization.shortcut_jobs(inputs), [sizing], on_a_gpu=True)
    for float16, is_split in ways:
        verdict = _trial(linearization, inputs, zero_vector(space), float16, is_split)
        most = MOST_TRIAL_ERROR if shortcuts.must_narrow else MOST_ERROR
        if processes.to_host(verdict.error) <= most:
            scales = verdict.scales if float16 else None
            found = Shortcut(scales, None, verdict.error, verdict.gain, is_split)
            sizes = OneOfMany(linearization, inputs, shortcut=found).linearized().sizes
            return found if sizes is None else replace(found, usual=ranges.usual(sizes))
    return None


def _trial(
    linearization: Linearization,
    inputs: Sequence[jax.Array],
    like: Vector,
    half: Float16 | None,
    is_split: bool,
) -> Verdict:
    """Each product linearizes anew, so that only one linearization is held at a time."""

    def measure(z: Vector) -> list[jax.Array]:
        true = OneOfMany(linearization, inputs, is_exact=True)
        if half:
            return half.narrowing.measure(*true.linearized().arrays, *z)
        return [to_device(np.zeros(0, np.float32)), *true.unchecked(z, False)]

    def cheap(scales: jax.Array, one: jax.Array, z: Vector) -> Vector:
        shortcut = Shortcut(scales if half else None, None, one, one, is_split)
        return OneOfMany(linearization, inputs, shortcut=shortcut).unchecked(z, False)

    return run_trial(half.narrowing.scaling if half else Scaling((), 1), like, measure, cheap)


def _float16(linearization: Linearization) -> Float16:
    found = linearization.shortcuts.float16 if linearization.shortcuts else None
    assert found is not None
    return found


class _How(NamedTuple):
    each: LinearPart
    is_exact: bool
    is_block: bool
    most: int


def _multiply(how: _How, residuals: list[jax.Array], given: Vector) -> Vector:
    one = functools.partial(how.each, residuals, is_exact=how.is_exact)
    return for_each(one, given, how.is_block, how.most, traceable=not is_top_level())


_in_one_program = jit(_multiply, static_argnums=0)
