"""A loss over batches: its parameters and arguments, and the programs for each shape of batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from hvp._compiler.options import Batching, Options
from hvp._compiler.planning.linearization import Linearization
from hvp._compiler.planning.planner import linearize
from hvp._compiler.tracing import returns
from hvp._compiler.tracing.call import Call
from hvp._params.space import Vector
from hvp._params.trees import take_apart
from hvp._problems.batches import feeding
from hvp._problems.batches.batch import Batch
from hvp._problems.batches.reading import Batches
from hvp._problems.batches.sharing import TraceSharing
from hvp._problems.options import require_choice
from hvp._runtime.caches import jit
from hvp._runtime.types import Function, PyTree, Scalar, Wrt
from hvp._runtime.xla import is_top_level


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


class BatchProblem:
    def __init__(
        self, functions: dict[str, Function], params: PyTree, data: Data, wrt: Wrt, has_aux: bool
    ) -> None:
        self.batches, self.is_mean, self._has_aux = data.batches, data.is_mean, has_aux
        self._functions, self._wrt, self._weight = functions, wrt, data.weight
        self._sharding = data.sharding
        # Copies on the device, which later changes to the caller's containers cannot reach.
        call = Call(functions, params, data.args, wrt, self._sharding)
        # Large arrays are shared instead, and fail loudly if the caller donates them.
        is_small = 16 * sum(array.nbytes for array in call.arrays) < call.target.memory
        self._params, *self._args = call.rebuild(_copy(call.arrays) if is_small else call.arrays)
        self.space, self._is_prepared = call.space, False
        self.batches.refuse_parts_of_one(self._evaluate)
        self.generalize = TraceSharing(self._evaluate, feeding.send).generalize

    def like_params(self, vector: Vector) -> Vector:
        if not self.space.layout.is_open:
            return vector
        call = Call(self._functions, self._params, (), self._wrt, self.space.layout.sharding())
        return call.like_params(vector)

    def read(self) -> Iterator[Batch]:
        """One pass, over the batches of all processes."""
        own = self.batches.weighted(self._weight) if self.is_mean else iter(self.batches)
        if self.space.is_global and is_top_level():
            return map(self.generalize, feeding.join(own, self._sharding, self.is_mean))
        return map(self.generalize, feeding.spread(own, self._sharding))

    def call(self, batch: Batch) -> Call:
        """For a batch that has been sent."""
        arguments, beside = (batch, *self._args), self.space.layout.sharding()
        return Call(self._functions, self._params, arguments, self._wrt, beside)

    def calls(self) -> Iterator[tuple[Call, float]]:
        """One pass, with each batch's weight."""
        return ((self.call(feeding.send(batch)), float(batch.weight)) for batch in self.read())

    def prepare(self, batch: Batch, options: Options, batching: Batching) -> Prepared:
        """For a batch that has been sent. The first also settles `space`, if it brings a mesh."""
        call = self.call(batch)
        if not self._is_prepared:
            self.space, self._is_prepared = call.space, True
        with self.batches.explaining():
            linearization, data = linearize(call, replace(options, batching=batching))
        first = call.owners.index(1)
        after = call.arrays[first + len(batch.arrays) :]
        return Prepared(linearization, [*data, *call.arrays[:first]], after)

    def _evaluate(self, batch: PyTree) -> jax.Array:
        """The loss of one batch, or the losses of its examples."""
        # A copy, since the loss may change an NNX object.
        leaves, structure = take_apart((self._params, *self._args))
        params, *args = structure.build(leaves)
        (name, first), *others = self._functions.items()
        result = returns.drop_aux(first(params, batch, *args), self._has_aux, name)
        return others[0][1](result, batch, *args) if others else result


_copy = jit(lambda arrays: [array.copy() for array in arrays])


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
