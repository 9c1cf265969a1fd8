"""A loss over batches: its parameters and arguments, and the programs for each shape of batch."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from hvp._compiler.frontend import returns
from hvp._compiler.frontend.call import Call
from hvp._compiler.options import Options
from hvp._compiler.plan.linearization import Linearization
from hvp._compiler.plan.planner import linearize
from hvp._params.space import Vector
from hvp._params.trees import is_array, take_apart
from hvp._problems.batches import feeding
from hvp._problems.batches.batch import Batch
from hvp._problems.batches.graph_terms import counter_of
from hvp._problems.batches.mappings import is_tensor, open_mappings
from hvp._problems.batches.reading import Batches
from hvp._problems.batches.unread import UnreadLeaves
from hvp._problems.batches.weighing import Reading, Weigher, no_size_error
from hvp._problems.contents import Weighting
from hvp._problems.options import require_choice
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.types import Function, PyTree, Scalar, Wrt
from hvp._runtime.xla import is_top_level

MOST_SIGNATURES = 512

_Counter = tuple[Reading, Callable[[Batch], list[Any]]]
"""What the loss of such batches divides by, and a function for the values that one has."""


@dataclass(frozen=True)
class Prepared:
    """The programs for one signature, and their inputs on either side of the batch's arrays."""

    linearization: Linearization
    before: list[jax.Array]
    after: list[jax.Array]


class Data:
    """The batches of `from_batches`, with the options that say how to add them up."""

    def __init__(
        self,
        batches: Iterable[PyTree],
        args: Sequence[Any],
        reduction: str,
        weight: Callable[[PyTree], Scalar] | None = None,
        sharding: jax.NamedSharding | None = None,
        must_compile: bool = False,
    ) -> None:
        """`must_compile` says that its reader has no other way, however long that takes."""
        self.batches = Batches(batches, "batches", may_be_one=False)
        _check_options(args, reduction, weight)
        self.args, self.reduction, self.weight = args, reduction, weight
        self.is_mean, self.sharding = reduction == "mean", feeding.read_sharding(sharding)
        self.must_compile = must_compile
        self.weighting: Weighting = "given" if weight else "default" if self.is_mean else "sum"
        self.weigher = Weigher() if self.weighting == "default" else None


class BatchProblem:
    def __init__(
        self, functions: dict[str, Function], params: PyTree, data: Data, wrt: Wrt, has_aux: bool
    ) -> None:
        self.batches, self.is_mean, self._has_aux = data.batches, data.is_mean, has_aux
        self._functions, self._wrt, self._weight = functions, wrt, data.weight
        self._sharding, self._weigher = data.sharding, data.weigher
        self.weighting = data.weighting
        self._counters: dict[Hashable, _Counter] = {}  # by signature
        self._shapes: set[Hashable] = set()  # of the caller's batches
        # Copies on the device, which later changes to the caller's containers cannot reach.
        call = Call(functions, params, data.args, wrt, self._sharding)
        # Large arrays are shared instead, and fail loudly if the caller donates them.
        is_small = 16 * sum(array.nbytes for array in call.arrays) < call.target.memory
        self._params, *self._args = call.rebuild(_copy(call.arrays) if is_small else call.arrays)
        self.space, self.memory, self._is_prepared = call.space, call.target.memory, False
        self.batches.refuse_parts_of_one(self._evaluate)
        self.drop_unread = UnreadLeaves(self._evaluate, feeding.send).drop

    def like_params(self, vector: Vector) -> Vector:
        if not self.space.layout.is_open:
            return vector
        call = Call(self._functions, self._params, (), self._wrt, self.space.layout.sharding())
        return call.like_params(vector)

    def read(self) -> Iterator[Batch]:
        """One pass, over the batches of all processes."""
        if not (self._shapes or self.batches.is_loader):
            self._shapes = set(map(_shapes_of, self.batches.given()))
        own = self.batches.weighted(self._weight) if self.is_mean else iter(self.batches)
        if self.space.is_global and is_top_level():
            batches = feeding.join(own, self._sharding, self.is_mean)
        else:
            batches = feeding.spread(own, self._sharding)
        for number, batch in enumerate(map(self.drop_unread, batches)):
            if self.batches.is_loader and len(self._shapes) < MOST_SIGNATURES:
                self._shapes.add(_shapes_of(batch.leaves))
            self.batches.warn_of_programs(len(self._shapes))
            if self._weigher is None:
                yield batch
                continue
            reading, count = self._counter(batch, number)
            weight = self._weigher.weight(reading, count(batch), number)
            if isinstance(weight, jax.core.Tracer) or weight:
                yield replace(batch, weight=weight)
            else:
                self.batches.left_out.add(number)

    def _counter(self, batch: Batch, number: int) -> _Counter:
        if known := self._counters.get(signature := batch.signature):
            return known
        sent = feeding.send(batch)
        call, sizes = self.call(sent), sent.sizes
        try:
            with self.batches.explaining():
                (terms, program, places), data = counter_of(call, self._loss)
        except Exception as error:
            if len(sizes) > 1:
                raise no_size_error(sizes, number) from error  # which is the likely cause
            raise
        inputs, first = [*data, *call.arrays], len(data) + call.owners.index(1)
        own = {first + i: position for i, position in enumerate(batch.positions)}
        shared = {place: inputs[place] for place in places if place not in own}

        def count(batch: Batch) -> list[Any]:
            if program is None:
                return []
            read = {x: batch.leaves[own[x]] for x in places if x in own}
            arrays = shared | {x: feeding.send_array(y, batch.sharding) for x, y in read.items()}
            counts = program(*(arrays[place] for place in places))
            if is_top_level():
                return [float(x.item()) for x in processes.to_host(counts)]
            return [x.reshape(()).astype(self.space.dtype) for x in counts]

        numbers = frozenset(float(x) for x in batch.leaves if isinstance(x, int | np.integer))
        found = Reading(terms, sizes, numbers), count
        if len(self._counters) < MOST_SIGNATURES:
            self._counters[signature] = found
        return found

    def call(self, batch: Batch) -> Call:
        """For a batch that has been sent."""
        arguments, beside = (batch, *self._args), self.space.layout.sharding()
        return Call(self._functions, self._params, arguments, self._wrt, beside)

    def calls(self) -> Iterator[tuple[Call, float]]:
        """One pass, with each batch's weight."""
        return ((self.call(feeding.send(batch)), float(batch.weight)) for batch in self.read())

    def prepare(self, batch: Batch, options: Options) -> Prepared:
        """For a batch that has been sent. The first also settles `space`, if it brings a mesh."""
        call = self.call(batch)
        if not self._is_prepared:
            self.space, self._is_prepared = call.space, True
        with self.batches.explaining():
            linearization, data = linearize(call, options)
        first = call.owners.index(1)
        after = call.arrays[first + len(batch.arrays) :]
        return Prepared(linearization, [*data, *call.arrays[:first]], after)

    def _evaluate(self, batch: PyTree) -> jax.Array:
        """The loss of one batch, or the losses of its examples."""
        # A copy, since the loss may change an NNX object.
        leaves, structure = take_apart((self._params, *self._args))
        params, *args = structure.build(leaves)
        return self._loss(params, batch, *args)

    def _loss(self, params: PyTree, batch: PyTree, *args: Any) -> jax.Array:
        (name, first), *others = self._functions.items()
        result = returns.drop_aux(first(params, batch, *args), self._has_aux, name)
        if name == "losses":
            return returns.one_loss_an_example(result, name)
        if others:
            returns.floating_leaves(result, name)
            name, result = others[0][0], others[0][1](result, batch, *args)
        return returns.scalar(result, name)


_copy = jit(lambda arrays: [array.copy() for array in arrays])


def _shapes_of(batch: PyTree) -> Hashable:
    leaves = jax.tree.leaves(open_mappings(batch))
    return tuple(tuple(x.shape) for x in leaves if is_array(x) or is_tensor(x))


def _check_options(args: object, reduction: str, weight: object) -> None:
    require_choice(reduction, "reduction", ("mean", "sum"))
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple of arguments, but is a {type(args).__name__}. For a single "
            "one, write args=(value,)."
        )
    if weight is not None and not callable(weight):
        raise TypeError(f"weight must be a function of a batch, but is {weight!r}.")
    if weight is not None and reduction == "sum":
        raise ValueError("weight applies to reduction='mean' only. Scale the loss instead.")


def no_batches_error() -> ValueError:
    return ValueError("batches is empty, or all of its batches have weight 0.")
