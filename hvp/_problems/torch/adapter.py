"""A PyTorch problem in the library's terms: JAX functions, a tree of parameters, and batches."""

import collections
import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import torch

from hvp._problems.torch.problem import Problem, Tensor, leaves_of, own_rules_in, tensors_of
from hvp._problems.torch.recording import Recording
from hvp._problems.torch.translation import Translation, Untranslatable, translate
from hvp._runtime.caches import Recent
from hvp._runtime.tensors import to_array
from hvp._runtime.types import Function, PyTree

# Of a gradient. Rounding can move a ReLU across its kink. A wrong translation is off by far more.
_MOST_ERROR, _MOST_ERROR_IN_16_BITS = 2e-2, 0.25

_checked: Recent[tuple[Translation, ...]] = Recent(32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bound:
    """Arguments, with the translation of each function for the path that it takes on them."""

    data: list[jax.Array]
    others: list[list[jax.Array]]  # for each function, the tensors that it came upon
    translations: tuple[Translation, ...] = field(metadata={"static": True})
    weight: float = 1.0

    def with_data(self, data: Sequence[jax.Array]) -> "Bound":
        return replace(self, data=list(data))


Gradient = Callable[[Bound], tuple[jax.Array, Sequence[jax.Array]]]


def _first(params: PyTree, bound: Bound, fixed: Sequence[jax.Array]) -> list[jax.Array]:
    return bound.translations[0](*params.values(), *fixed, *bound.data, *bound.others[0])


def _loss(params: PyTree, bound: Bound, fixed: Sequence[jax.Array]) -> jax.Array:
    return _first(params, bound, fixed)[0]


def _criterion(outputs: list[jax.Array], bound: Bound, fixed: Sequence[jax.Array]) -> jax.Array:
    return bound.translations[1](*outputs, *fixed, *bound.data, *bound.others[1])[0]


class Adapter:
    """Its `functions` take `(params, bound, fixed)`, where `bind` gives the second."""

    def __init__(self, problem: Problem, args: Sequence[Any] = ()) -> None:
        """`args` follow each batch."""
        self.problem, self._args = problem, args
        self._fixed = [*problem.fixed, *tensors_of(args)]
        self.params = collections.OrderedDict((n, to_array(x)) for n, x in problem.counted.items())
        self.fixed = list(map(to_array, self._fixed))
        own = [_loss] if len(problem.functions) == 1 else [_first, _criterion]
        self.functions: dict[str, Function] = dict(zip(problem.functions, own, strict=True))
        self._for_any_values: dict[Hashable, Bound] = {}

    def bind(self, batch: Sequence[Any], gradient: Gradient) -> Bound:
        """A new translation is first compared with PyTorch, by the value and the `gradient`."""
        data = tensors_of(batch)
        arrays = list(map(to_array, data))
        if known := self._for_any_values.get(_signature(batch)):
            return known.with_data(arrays)
        recordings: list[Recording] = []

        def watch(moving: list[Tensor]) -> Recording:
            recordings.append(Recording([*moving, *self._fixed], data))
            return recordings[-1]

        results = self.problem.run([*batch, *self._args], watch)
        for recording, outputs in zip(recordings, results, strict=True):
            recording.finish(outputs)
        (value,) = results[-1]
        _refuse_own_rules(value)
        key = hashlib.sha256("".join(x.description() for x in recordings).encode()).digest()
        translations = _checked.get(key)
        others = [list(map(to_array, recording.others)) for recording in recordings]
        bound = Bound(
            arrays,
            others,
            translations or tuple(translate(x.replay, [*x.inputs, *x.others]) for x in recordings),
        )
        if translations is None:
            expected = [to_array(x) for x in (value.mean(), *self.problem.gradient(value))]
            del value, results
            torch.cuda.empty_cache()
            if self._agrees(bound, gradient(bound), expected):
                _checked.put(key, bound.translations)
        # A criterion's other tensors may be results of the forward pass, and so of this batch.
        if not any(x.reads_data for x in recordings) and not any(others[1:]):
            self._for_any_values[_signature(batch)] = bound.with_data([])
        return bound

    def holds_for_any_values(self, batch: Sequence[Any]) -> bool:
        """Whether the translation that was bound to this batch serves all of its shapes."""
        return _signature(batch) in self._for_any_values

    def _agrees(
        self, bound: Bound, found: tuple[jax.Array, Sequence[jax.Array]], expected: list[jax.Array]
    ) -> bool:
        """False if that cannot be told. If it does not, this raises."""
        misses, sizes = np.array(jax.device_get(_distances([found[0], *found[1]], expected)), float)
        if not np.isfinite(sizes).all():
            return False  # the loss's own fault, which a solver or `check` will explain
        is_narrow = any(x.is_16_bit for x in bound.translations)
        most = _MOST_ERROR_IN_16_BITS if is_narrow else _MOST_ERROR
        # Near a minimum, or for a bias before a norm, a gradient is all rounding.
        whole = np.linalg.norm(sizes[1:])
        noise = 1e-2 * whole + 1e-4 * max(sizes[0], 1e-2)
        if not misses[0] <= most / 10 * (sizes[0] + 1e-2):
            raise Untranslatable(f"its translation's value is off by {misses[0]:.1e}")
        for name, miss, size in zip(self.params, misses[1:], sizes[1:], strict=True):
            if not miss <= most * (size + noise):
                raise Untranslatable(f"its translation has another gradient in {name!r}")
        return True


@jax.jit
def _distances(found: list[jax.Array], expected: list[jax.Array]) -> list[list[jax.Array]]:
    wide = [(a.astype(float), b.astype(float)) for a, b in zip(found, expected, strict=True)]
    norm = jax.numpy.linalg.vector_norm
    return [[norm(a - b) for a, b in wide], [norm(b) for _, b in wide]]


def _refuse_own_rules(value: Tensor) -> None:
    if names := [rule.__name__ for rule in own_rules_in(value)]:
        raise Untranslatable(
            f"{min(names)} is an autograd.Function, with a backward pass of its own"
        )


def _signature(batch: Sequence[Any]) -> Hashable:
    """Equal for two batches only if they differ in nothing but the values in their tensors."""
    leaves = leaves_of(batch)
    places = {id(leaf): place for place, leaf in enumerate(leaves)}

    def of_leaf(leaf: Any) -> Hashable:
        if isinstance(leaf, torch.Tensor):
            return leaf.shape, leaf.dtype, places[id(leaf)]
        return repr(leaf) if isinstance(leaf, str | int | float | None) else object()

    return tuple(map(of_leaf, leaves))
