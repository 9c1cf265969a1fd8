"""How a matrix computes, beneath its algebra.

It gives products (`_apply`), says what is known of it (`_traits`, `_own_contents`), and makes four
variants of itself (`_exact`, `_in_full_range`, `_settled`, `_for_compiling`). A user's subclass has
only public members, so the defaults go through `matvec` and `shape`, and inherit all else from the
matrices among its fields.
"""

import abc
import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import numpy as np

from hvp._compiler.frontend.guard import summarize
from hvp._operators import blocks
from hvp._operators.fields import Fields, default
from hvp._operators.traits import Traits
from hvp._params.forms import ArrayForm
from hvp._params.space import Space, Vector
from hvp._results.checkpoints import Contents
from hvp._runtime import residency
from hvp._runtime.noise import rounding_noise


def by_vector(multiply: Callable[[Any, Vector], Vector]) -> Callable[[Any, Vector, bool], Vector]:
    """Makes an `_apply` of a method that takes only one vector."""

    def apply(A: Any, given: Vector, is_block: bool) -> Vector:
        one = functools.partial(multiply, A)
        return blocks.for_each(one, given, is_block, traceable=not is_block or A.traceable)

    return apply


class Products(Fields, abc.ABC):
    @abc.abstractmethod
    def matvec(self, v: jax.Array) -> jax.Array:
        """The product with one flat vector. A subclass defines this, and its users write `@`."""

    @default
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        raise TypeError(f"{type(self).__name__} must define shape, as a property or a field.")

    @default
    def dtype(self) -> np.dtype:
        """Of the vectors: float64 if any field is, and otherwise float32."""
        children = jax.tree.leaves(self._split()[0], is_leaf=_is_matrix)
        found = [jax.dtypes.canonicalize_dtype(getattr(x, "dtype", np.float32)) for x in children]
        return np.dtype(np.float64 if np.dtype(np.float64) in found else np.float32)

    @default
    def eps(self) -> float:
        """The error of one product `A @ v`, relative to ‖A‖·‖v‖."""
        return max([rounding_noise(self.dtype), *(operand.eps for operand in self._operands())])

    @default
    def traceable(self) -> bool:
        """Whether products can run inside `jax.jit`."""
        return all(operand.traceable for operand in self._operands())

    @default
    def _space(self) -> Space:
        """Of the vectors that it multiplies."""
        return Space.flat(self._checked_shape()[1], self.dtype)

    @default
    def _image(self) -> Space:
        """Of its products."""
        return Space.flat(self._checked_shape()[0], self.dtype)

    def _checked_shape(self) -> tuple[int, int]:
        shape = self.shape
        is_pair = isinstance(shape, tuple) and len(shape) == 2
        if not is_pair or not all(isinstance(n, int | np.integer) and n > 0 for n in shape):
            raise ValueError(
                f"{type(self).__name__}.shape must be a pair of positive integers, as a property "
                f"or a field, but is {shape!r}."
            )
        return int(shape[0]), int(shape[1])

    @by_vector
    def _apply(self, vector: Vector) -> Vector:
        """`_apply(given, is_block)` multiplies a vector, or those stacked along the first axis."""
        name = f"{type(self).__name__}.matvec"
        return call_on_flat(self.matvec, name, self._space, self._image, vector)

    def _traits(self) -> Traits:
        return Traits.inherited([operand._traits() for operand in self._operands()])

    def _own_contents(self) -> Contents:
        """What it consists of, apart from its operands. Code under "hidden" is read as it is."""
        return {"hidden": [self]}

    def _exact(self) -> Self:
        """The same matrix with true float32 products. Nothing is traced until it is used."""
        return self._with_operands(lambda operand: operand._exact())

    def _in_full_range(self) -> Self:
        """The same matrix with products in TF32, where it has those beside float16's."""
        return self._with_operands(lambda operand: operand._in_full_range())

    def _settled(self) -> Self:
        """The matrix with the shardings that it got, if it was built without knowing them."""
        return self._with_operands(lambda operand: operand._settled())

    def _for_compiling(self) -> Self:
        """A copy whose static part changes when its program does, and only then."""
        copy = self._with_operands(lambda operand: operand._for_compiling())
        static = [x for name, x in self._split()[1].items() if name != "_reads"]
        return copy._replace(_reads=_Reads([type(self), *static])) if self.traceable else copy

    def _operands(self) -> list["Products"]:
        """The matrices that this one is made of."""
        nodes = jax.tree.leaves(list(self._split()[0].values()), _is_matrix)
        return list(filter(_is_matrix, nodes))

    def _with_operands(self, change: Callable[[Any], "Products"]) -> Self:
        def changed(leaf: Any) -> Any:
            return change(leaf) if _is_matrix(leaf) else leaf

        return self._replace(**jax.tree.map(changed, self._split()[0], is_leaf=_is_matrix))

    def _flatten(self) -> tuple[Iterable[Any], tuple[Any, ...]]:
        refuse_host_work(self)  # Every jit that takes a matrix passes here, even a cached one.
        return super()._flatten()


class BuiltIn(Products):
    """For the library's own classes, which set `_space` and define `_apply`."""

    def matvec(self, v: jax.Array) -> jax.Array:
        return self @ v  # type: ignore[operator]

    @default
    def shape(self) -> tuple[int, int]:
        return self._image.size, self._space.size

    @default
    def dtype(self) -> np.dtype:
        return self._space.dtype

    @default
    def _image(self) -> Space:
        return self._space

    def _for_compiling(self) -> Self:
        return self._with_operands(lambda operand: operand._for_compiling())

    def _own_contents(self) -> Contents:
        """The arrays of a matrix without operands were computed, and rounding may change those."""
        return {} if self._operands() else {"is_computed": True}


def _is_matrix(node: Any) -> bool:
    return isinstance(node, Products)


def refuse_host_work(A: Products) -> None:
    """Under `gpu_only`, a matrix may neither call the host nor have an array there."""
    if residency.demand.is_active:
        residency.refuse_callbacks(A._traits().callbacks)
        arrays = [x for x in jax.tree.leaves(A._split()[0]) if isinstance(x, jax.Array)]
        residency.refuse_host_arrays(arrays, "the operator")


def call_on_flat(
    function: Callable[[jax.Array], Any], name: str, space: Space, image: Space, vector: Vector
) -> Vector:
    """A user's function of flat vectors, in true float32."""
    try:
        with jax.default_matmul_precision("highest"):
            result = function(space.from_vector(vector, ArrayForm.FLAT))
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            f"JAX cannot trace {name}, because it needs the values of an array. Write it with "
            "jax.numpy, or set traceable = False in the class to have it called from the host."
        ) from error
    if np.shape(result) != (image.size,):
        raise ValueError(
            f"{name} must return an array of shape ({image.size},), to match .shape, but returned "
            f"one of shape {np.shape(result)}."
        )
    return image.to_vector(result, f"The result of {name}")[0]


class _Reads:
    """Equal to another if a class's code reads the same globals and closures as it did then."""

    def __init__(self, roots: list[Any]) -> None:
        self._summary = summarize(roots)  # holds what it names by id
        self._key = self._summary and (self._summary.key, self._summary.contents)

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        is_same = isinstance(other, _Reads) and bool(self._key) and other._key == self._key
        return is_same or other is self
