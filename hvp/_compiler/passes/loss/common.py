"""What the rewrites share."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from hvp._compiler.ir.graph import Atom, Equation, Graph, variables
from hvp._compiler.ir.interpreter import Interpreter, Value
from hvp._compiler.options import Precision

AddBias = Callable[[jax.Array], jax.Array]


class CountingInterpreter(Interpreter):
    """For rewrites that redo an earlier equation, which is free only if nothing else reads it."""

    def __init__(self) -> None:
        self._readers = collections.Counter[Atom]()

    def run(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        outer = self._readers
        read = [atom for equation in graph.equations for atom in equation.invars]
        self._readers = collections.Counter(variables([*read, *graph.outputs]))
        try:
            return super().run(graph, inputs)
        finally:
            self._readers = outer

    def has_one_reader(self, atom: Atom) -> bool:
        return any(self._readers[var] == 1 for var in variables([atom]))


class Matrices(NamedTuple):
    """What to do about the large matrices under a softmax: attention's scores, and logits."""

    precision: Precision
    block_bytes: int  # of such a matrix that are held at once, where it is not held whole
    saves_memory: bool  # by computing them again in blocks, though that is slower


class Replacement(NamedTuple):
    result: jax.Array
    description: str
    plus_bias: AddBias | None = None  # a better way to add a bias to a convolution


def is_channel_vector(atom: Atom, convolution: Equation) -> bool:
    """Whether `atom` has one entry for each of a convolution's output channels."""
    out, channel = convolution.outvars[0].aval, convolution.params["dimension_numbers"].out_spec[1]
    shape = tuple(extent if axis == channel else 1 for axis, extent in enumerate(out.shape))
    is_plain = not out.sharding.mesh.explicit_axes
    return is_plain and (atom.aval.shape, atom.aval.dtype) == (shape, out.dtype)


def first_channel_axis(shape: Sequence[int]) -> int | None:
    """Where channels-first images have their channels. Under `vmap` a batch of one comes before."""
    return next((axis for axis in range(1, len(shape) - 1) if shape[axis] > 1), None)


def require_same_type(result: jax.Array, equation: Equation) -> None:
    found, expected = jax.typeof(result), equation.outvars[0].aval
    specs = zip(found.sharding.spec, expected.sharding.spec, strict=False)
    # The last field says over which axes of a shard_map a value varies. JAX has renamed it.
    fields = ("shape", "dtype", "mat" if hasattr(expected, "mat") else "vma")
    if any(getattr(found, x) != getattr(expected, x) for x in fields) or any(
        a != b for a, b in specs
    ):
        raise TypeError(f"Expected {expected}, got {found}.")


def describe_failure(subject: str, error: Exception) -> str:
    return f"{subject} left to JAX, because rewriting it raised {type(error).__name__}"
