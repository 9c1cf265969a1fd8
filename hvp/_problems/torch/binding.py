"""A recorded run as a call in JAX: functions of a tree of parameters, a `Bound` and `fixed`."""

import functools
import hashlib
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import Parameter

from hvp._compiler.frontend.call import Frozen, Translated
from hvp._problems.torch.containers import Tensor, leaves_and_containers, tensors_of
from hvp._problems.torch.loss import Loss, Run, Weights
from hvp._problems.torch.recording import Recording
from hvp._problems.torch.settings import lock
from hvp._problems.torch.translation import Translation, Untranslatable, translate
from hvp._runtime.caches import Recent
from hvp._runtime.tensors import TooLarge, dtype_in_jax, handed_over, require_fit, to_array
from hvp._runtime.types import Function, PyTree

Source = tuple[str, int]
"""An input of a translation: "moving", "fixed", "data" or "others", and its index there."""

_translations: Recent[tuple[Translation, ...] | str] = Recent(32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bound:
    """A batch's arrays, with each function's translation for the path that it takes on them."""

    data: list[jax.Array]
    others: list[jax.Array | Frozen]  # the tensors that the functions came upon
    weight: float
    translations: tuple[Translation, ...] = field(metadata={"static": True})
    sources: tuple[tuple[Source, ...], ...] = field(metadata={"static": True})

    def with_data(self, tensors: Sequence[Tensor], weight: float) -> "Bound":
        return replace(self, data=list(map(_array, tensors)), weight=weight)

    def call(self, number: int, moving: PyTree, fixed: Translated) -> list[jax.Array]:
        trees = {"moving": moving, "fixed": fixed, "others": self.others}
        pools = {kind: jax.tree.leaves(tree) for kind, tree in trees.items()} | {"data": self.data}
        return self.translations[number](*(pools[kind][i] for kind, i in self.sources[number]))


def _only_result(params: PyTree, bound: Bound, fixed: Translated) -> jax.Array:
    return bound.call(0, params, fixed)[0]


def _forward(params: PyTree, bound: Bound, fixed: Translated) -> list[jax.Array]:
    return bound.call(0, params, fixed)


def _criterion(outputs: PyTree, bound: Bound, fixed: Translated) -> jax.Array:
    return bound.call(1, outputs, fixed)[0]


_IN_JAX = {
    "loss": _only_result,
    "losses": _only_result,
    "forward": _forward,
    "criterion": _criterion,
}


@dataclass(frozen=True)
class Recorded:
    """What is kept of a batch's run until it is bound."""

    key: bytes  # equal for runs that are one function of their inputs
    sources: tuple[tuple[Source, ...], ...]
    data: list[Tensor]
    data_places: list[int]  # of those among all the batch's tensors
    others: list[Tensor]  # Each is a `Parameter` if it is the value of one.
    serves_any_values: bool  # of a batch with the same signature

    @property
    def program(self) -> Hashable:
        return self.key, self.sources


class Binder:
    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self.functions: dict[str, Function] = {name: _IN_JAX[name] for name in loss.functions}
        self._untranslated: dict[bytes, list[tuple[Recording, list[Tensor]]]] = {}
        self._translations: dict[bytes, tuple[Translation, ...]] = {}

    def params(self, weights: Weights | None = None) -> PyTree:
        torch.cuda.empty_cache()  # JAX cannot use the memory that PyTorch keeps for later.
        weights, counted = weights or {}, self._loss.parameters.counted
        values = (weights.get(x, self._loss.weight_of(x)) for x in counted)
        return self._loss.parameters.tree_of(handed_over(values, is_own=True))

    @functools.cached_property
    def fixed(self) -> dict[Tensor, jax.Array]:
        """What all batches share. It is settled on first use, with the modules known by then.

        A tensor that JAX cannot hold is left out, and stands in the way only if the loss reads it.
        """
        counted, known = set(self._loss.parameters.counted), self._loss.snapshot.tensors
        shared = [x for x in known if x not in counted and x.is_leaf and not _misfit(known[x].data)]
        arrays = handed_over((known[x].data for x in shared), is_own=True)
        return dict(zip(shared, arrays, strict=True))

    def shared(self) -> Translated:
        """The arrays of `fixed`, as an argument of a call."""
        given = set(tensors_of(self._loss.parameters.given))
        pairs = self.fixed.items()
        return Translated([Frozen(y) if _is_weight(x) or x in given else y for x, y in pairs])

    def read(self, run: Run, batch: Sequence[Any]) -> Recorded:
        """For a run of `Loss.record`. It raises if that plainly has no translation."""
        if names := [rule.__name__ for rule in run.own_rules]:
            raise Untranslatable(
                f"{min(names)} is an autograd.Function, with a backward pass of its own"
            )
        fixed = {x: i for i, x in enumerate(self.fixed)}
        places = {x: i for i, x in reversed(list(enumerate(tensors_of(batch))))}
        data: dict[Tensor, int] = {}
        others: list[Tensor] = []
        sources, inputs = [], []
        for recording in run.watchers:
            if recording.obstacle:
                raise Untranslatable(recording.obstacle)
            moving = {x: i for i, x in enumerate(recording.moving)}
            own: list[Source] = []
            for _, x, copy in recording.inputs:
                if copy is None and x in moving:
                    own.append(("moving", moving[x]))
                elif copy is None and x in places and not _is_weight(x):
                    own.append(("data", data.setdefault(x, len(data))))
                elif copy is None and x in fixed:
                    own.append(("fixed", fixed[x]))
                else:
                    own.append(("others", len(others)))
                    value = run.loan.value_of(x) if copy is None else copy
                    others.append(Parameter(value, requires_grad=False) if _is_weight(x) else value)
            sources.append(tuple(own))
            inputs.append([input_value(run, x, copy) for _, x, copy in recording.inputs])
        types = [[(tuple(x.shape), x.dtype) for x in values] for values in inputs]
        text = repr(types) + "".join(recording.description() for recording in run.watchers)
        text = re.sub(r"(device\(type='\w+'), index=\d+", r"\1", text)  # Each process has its own.
        key = hashlib.sha256(text.encode()).digest()
        if key not in self._translations:
            self._untranslated.setdefault(key, list(zip(run.watchers, inputs, strict=True)))
        # A criterion's other tensors may be results of the forward pass, and so of this batch.
        is_general = not any(x.reads_data for x in run.watchers) and not any(
            kind == "others" for own in sources[1:] for kind, _ in own
        )
        is_general &= not any(map(_is_weight, places))
        values = list(map(run.loan.value_of, data))
        return Recorded(key, tuple(sources), values, [places[x] for x in data], others, is_general)

    def translations(self, recorded: Recorded) -> tuple[Translation, ...]:
        key = recorded.key
        if key not in self._translations:
            found = _translations.get(key) or _translated(self._untranslated[key])
            _translations.put(key, found)
            if isinstance(found, str):
                raise Untranslatable(found)
            self._translations[key] = found
            del self._untranslated[key]
        return self._translations[key]

    def bind(self, recorded: Recorded, weight: float = 1.0) -> Bound:
        translations = self.translations(recorded)
        others = [Frozen(_array(x)) if _is_weight(x) else _array(x) for x in recorded.others]
        return Bound(
            list(map(_array, recorded.data)), others, weight, translations, recorded.sources
        )


def signature_of(batch: Sequence[Any]) -> Hashable | None:
    """Equal for batches that differ only in their tensors' values. None if that cannot be told."""
    leaves, containers = leaves_and_containers(batch)
    if not all(isinstance(x, torch.Tensor | str | int | float | np.number | None) for x in leaves):
        return None
    places = {id(leaf): place for place, leaf in enumerate(leaves)}
    kinds = [(x.shape, x.dtype, places[id(x)]) if torch.is_tensor(x) else repr(x) for x in leaves]
    return *kinds, *map(type, containers)


def input_value(run: Run, tensor: Tensor, copy: Tensor | None) -> Tensor:
    if copy is not None:
        return copy
    return run.loan.value_of(tensor) if tensor in run.loan else tensor.detach()


def _translated(functions: list[tuple[Recording, list[Tensor]]]) -> tuple[Translation, ...] | str:
    """The translations, or else why there are none."""
    try:
        with lock, torch.inference_mode(False):
            return tuple(translate(recording.replay, inputs) for recording, inputs in functions)
    except Untranslatable as reason:
        return str(reason)


def _is_weight(tensor: Tensor) -> bool:
    """Whether it is part of a model, so that what is computed from it is widened."""
    return isinstance(tensor, Parameter)


def _misfit(tensor: Tensor) -> str | None:
    try:
        dtype_in_jax(tensor)
        require_fit(tensor)
    except TooLarge:
        return "it reads integers that need JAX_ENABLE_X64=1"
    except TypeError:
        return f"it reads a tensor of {tensor.dtype}"
    return None


def _array(tensor: Tensor) -> jax.Array:
    if reason := _misfit(tensor):
        raise Untranslatable(reason)
    return to_array(tensor)
