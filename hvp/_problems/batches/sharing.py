"""One trace for batches that differ in leaves other than arrays, such as a step or a file name.

Such leaves are static, so each new value would cost a trace. Once one is seen to vary, the loss is
tried with an integer as a traced input, and with anything else left out. The change is kept only if
the loss traces and gives the same value, so an integer that sets a shape or a branch stays static.
"""

import enum
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from hvp._compiler.ir.graph import Atom, Graph, bodies
from hvp._compiler.ir.program import Program
from hvp._problems.batches.batch import Batch, Unread, build, leaf_signature, with_leaves
from hvp._runtime import processes
from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_top_level

_INT32_END = 2**31
_MOST_REMEMBERED = 1024


@dataclass
class _History:
    """Of the batches with one structure and the same types of arrays."""

    first: list[Hashable]  # the signatures of the first one's leaves
    varying: set[int] = field(default_factory=set)
    refused: set[int] = field(default_factory=set)


class TraceSharing:
    def __init__(
        self, evaluate: Callable[[PyTree], jax.Array], sample: Callable[[Batch], Batch]
    ) -> None:
        """`evaluate` is the loss of a batch, and `sample` gives the device arrays to try it on."""
        self._evaluate, self._sample = evaluate, sample
        self._histories: dict[Hashable, _History] = {}
        self._limits: dict[Hashable, int] = {}  # by signature, the largest integer that is safe

    def generalize(self, batch: Batch) -> Batch:
        """The batch with as few static leaves as are known to be needed."""
        traced = set(batch.positions)
        is_general = batch.integers or any(leaf is Unread for leaf in batch.leaves)
        if is_general or len(traced) == len(batch.leaves) or not is_top_level():
            return batch
        signatures = list(map(leaf_signature, batch.leaves))
        form = (batch.structure, batch.sharding, *((i, signatures[i]) for i in sorted(traced)))
        history = self._histories.setdefault(form, _History(signatures))
        history.varying.update(
            position
            for position, leaf in enumerate(batch.leaves)
            if signatures[position] != history.first[position] and not _is_a_switch(leaf)
        )
        candidates = sorted(history.varying - history.refused)
        accepted = self._accepted(batch, [], candidates)
        history.refused.update(set(candidates) - set(accepted))
        general = _without_statics(batch, accepted)
        limit = self._limits.get(general.signature, 0)
        return general if all(abs(batch.leaves[i]) <= limit for i in general.integers) else batch

    def _accepted(self, batch: Batch, known: list[int], candidates: list[int]) -> list[int]:
        """`known`, and those of the candidates that need not be static either, by bisection."""
        if not candidates or self._works(batch, sorted(known + candidates)):
            return sorted(known + candidates)
        if len(candidates) == 1:
            return known
        middle = len(candidates) // 2
        return self._accepted(
            batch, self._accepted(batch, known, candidates[:middle]), candidates[middle:]
        )

    def _works(self, batch: Batch, positions: list[int]) -> bool:
        signature = _without_statics(batch, positions).signature
        if signature in self._limits:
            return True
        if len(self._limits) >= _MOST_REMEMBERED:
            return False
        sample = self._sample(batch)
        general = _without_statics(sample, positions)
        try:
            graph, integers, run = self._trace(general)
            found, expected = processes.to_host((run(), self._trace(sample)[2]()))
        except Exception:  # noqa: BLE001 (a loss can fail in any way on a leaf that it needs)
            return False
        # They differ if the loss asks for a leaf's type, or catches the error of reading it.
        rtol = max(1e-5, 4 * float(jnp.finfo(expected.dtype).eps))
        if not np.allclose(np.float64(found), np.float64(expected), rtol, 0):
            return False
        limits = (2**bits - 1 for bits in range(31, 0, -1))
        safe = (x for x in limits if _largest(graph, dict.fromkeys(integers, x)) < _INT32_END)
        self._limits[signature] = next(safe, 0)
        return True

    def _trace(self, batch: Batch) -> tuple[Graph, list[Atom], Callable[[], jax.Array]]:
        """The loss's graph, its inputs that were Python integers, and a function that runs it."""
        positions = [i for i, leaf in enumerate(batch.leaves) if isinstance(leaf, jax.Array)]
        arrays = [batch.leaves[position] for position in positions]

        def loss(*traced: jax.Array) -> list[jax.Array]:
            leaves = with_leaves(batch.leaves, positions, traced)
            return [self._evaluate(build(batch.structure, leaves))]

        program, data = Program.trace(loss, list(map(jax.typeof, arrays)))
        inputs = dict(zip(positions, program.graph.inputs[len(data) :], strict=True))
        integers = [inputs[position] for position in batch.integers]
        return program.graph, integers, lambda: program(*data, *arrays)[0]


def _is_a_switch(leaf: object) -> bool:
    """Whether a loss may test the leaf with `is`, which no stand-in can notice."""
    return isinstance(leaf, bool | np.bool_ | enum.Enum) or callable(leaf)


def _without_statics(batch: Batch, positions: Sequence[int]) -> Batch:
    numbers = {
        position: jax.device_put(int(leaf))
        for position in positions
        if isinstance(leaf := batch.leaves[position], int | np.int32 | np.int64)
        and abs(int(leaf)) < _INT32_END
    }
    leaves = with_leaves(batch.leaves, positions, [numbers.get(i, Unread) for i in positions])
    return replace(batch, leaves=leaves, integers=tuple(numbers))


def _largest(graph: Graph, bounds: dict[Atom, int]) -> int:
    """A bound on the integers that a graph computes from those inputs and from constants alone.

    Python would have computed them exactly, where int32 overflows in silence.
    """
    largest = max(bounds.values(), default=0)
    for equation in graph.equations:
        known = [bounds[x] for x in equation.invars if not isinstance(x, Literal) and x in bounds]
        if not known:
            continue
        inner = [
            _largest(body, dict.fromkeys(filter(_is_integer, body.inputs), max(known)))
            for body in bodies(equation)
        ]
        largest = max([largest, *inner])
        operands = list(filter(_is_integer, equation.invars))
        known += [abs(int(x.val)) for x in operands if isinstance(x, Literal)]
        if len(known) == len(operands) or inner:
            bound = max([_bound(equation.primitive.name, known, equation.params), *inner])
            for result in filter(_is_integer, equation.outvars):
                bounds[result] = min(bound, _INT32_END)
                largest = max(largest, bound)
    return largest


def _bound(operation: str, operands: list[int], params: dict[str, int]) -> int:
    if operation in ("add", "sub"):
        return sum(operands)
    if operation == "mul":
        return math.prod(operands)
    if operation in ("integer_pow", "square"):
        return operands[0] ** abs(params.get("y", 2))
    return _INT32_END if operation == "shift_left" else max(operands)


def _is_integer(atom: Atom) -> bool:
    is_scalar = getattr(atom.aval, "shape", None) == ()
    return is_scalar and bool(jnp.issubdtype(atom.aval.dtype, jnp.signedinteger))
