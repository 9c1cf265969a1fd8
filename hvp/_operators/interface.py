"""All that solvers, estimators and workflows may ask of an operator, beside its public members.

These are functions and not methods, so that they stay free to change, and leave the names of
fields to users' subclasses.
"""

import contextvars
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import jax

from hvp._compiler.plan.memory import show_bytes
from hvp._compiler.plan.report import Plan
from hvp._operators.contents import contents_of
from hvp._operators.products import Products
from hvp._params.forms import ArrayForm, Form
from hvp._params.space import Space, Vector, rebuild
from hvp._results.checkpoints import Contents
from hvp._runtime import processes, residency
from hvp._runtime.caches import jit
from hvp._runtime.tensors import in_the_form_of, tensors_in, to_arrays
from hvp._runtime.types import PyTree, Scalar

Matrix = TypeVar("Matrix", bound=Products)


def space_of(A: Products) -> Space:
    """How the vectors that it multiplies are stored."""
    return A._space


def settled(A: Matrix) -> Matrix:
    """The operator with the shardings that it got, if it was built without knowing them."""
    return A._settled()


def for_compiling(A: Matrix) -> Matrix:
    """What to pass to a `jit` of the library's. It no longer knows its memory limit."""
    return A._for_compiling()


# Products


def apply_inline(A: Products, vector: Vector, is_block: bool = False) -> Vector:
    """The product with a vector, or with each one of a block, as part of a larger program."""
    return A._apply_block(vector) if is_block else A._apply(vector)


def apply(A: Products, vector: Vector, is_block: bool = False) -> Vector:
    """The same as a program of its own, compiled if it can be."""
    if not A.traceable:
        return apply_inline(A, vector, is_block)
    if not is_block and A._is_compiled():
        _refuse_host_work(A)
        return A._apply(vector)
    if not is_block and A._space.is_one_flat_array and A._image.is_one_flat_array:
        # The very program of `A @ v`, which may be compiled already.
        return tuple(_multiply_compiled(for_compiling(A), (ArrayForm.FLAT,) * 2, list(vector)))
    return _apply_compiled(for_compiling(A), vector, is_block)


def apply_between(A: Products, source: Space, goal: Space, given: Vector, is_block: bool) -> Vector:
    """`apply_inline` for vectors that are stored as in other spaces of the same sizes."""
    convert: Any = jax.vmap(Space.convert, in_axes=(None, 0, None)) if is_block else Space.convert
    return convert(goal, apply_inline(A, convert(A._space, given, source), is_block), A._image)


def multiply(A: Products, v: PyTree) -> PyTree:
    """`A @ v`, for a vector or a block in a caller's form."""
    if tensors_in(v):
        return in_the_form_of(v, multiply(A, to_arrays(v)))
    _refuse_host_work(A)
    if processes.is_global(A):
        processes.require_same(jax.tree.leaves(A), "the operator")
    space, image = A._space, A._image
    arrays, form = space.accept(v, "v", block=True)
    is_same = image is space or image == space or isinstance(form, ArrayForm)
    forms = (form, form if is_same else ArrayForm.FLAT)
    if not A.traceable:
        return rebuild(forms[1], _multiply(A, forms, arrays))
    if form is not ArrayForm.BLOCK and A._is_compiled():
        is_as_stored = form is ArrayForm.FLAT and space.is_one_flat_array
        if is_as_stored and arrays[0].dtype == space.dtype and not arrays[0].weak_type:
            return A._apply((arrays[0],))[0]
        if has_long_products(A):  # two more small programs cost less than compiling it again
            return image.from_vector(A._apply(space.from_accepted(form, arrays)), forms[1])
    return rebuild(forms[1], _multiply_compiled(for_compiling(A), forms, arrays))


def _refuse_host_work(A: Products) -> None:
    if residency.demand.is_active:
        for part in A._walk():
            part._refuse_host_work()


def _multiply(A: Products, forms: tuple[Form, Form], arrays: list[jax.Array]) -> list[Any]:
    product = apply_inline(A, A._space.from_form(forms[0], arrays), forms[0] is ArrayForm.BLOCK)
    return A._image.to_form(forms[1], product)


def damped_inverse(A: Products, damping: PyTree) -> Any:
    """The operator (A + damping)⁻¹ if it has a closed form, and else None."""
    return A._damped_inverse(damping)


def is_gram_like(A: Products) -> bool:
    """Whether it is positive semidefinite unless a criterion that it was built on is concave."""
    return A._is_gram_like()


# Accuracy


def exact(A: Matrix) -> Matrix | None:
    """The same matrix with true float32 products, or None if it has none better than its own."""
    found = A._exact()
    return found if found.eps < A.eps else None


def error_bound(A: Products) -> Scalar | None:
    """How far a product can be from `exact`'s, relative to ‖A‖·‖v‖. None if that is unknown."""
    return A._error_bound()


def non_finite_hint(A: Products) -> str:
    """A sentence on where NaN or infinity comes from. Not for use under jit."""
    return A._non_finite_hint()


def scalars(A: Products) -> list[jax.Array]:
    """The shifts and factors that the operator was made with."""
    return A._scalars()


def contents(A: Products) -> list[Contents]:
    """Checksums of the arrays and functions that the operator was made from."""
    return contents_of(A)


# Memory


def _plans(A: Products) -> list[Plan]:
    return [plan for part in A._walk() if (plan := part._own_plan())]


def may_overlap_kernels(A: Products) -> bool:
    """Whether the memory plans allow for XLA running independent kernels at the same time."""
    plans = [part._own_plan() for part in A._walk() if not part._operands()]
    return all(plan and plan.overlaps_kernels for plan in plans)


is_one_of_several = contextvars.ContextVar("is_one_of_several", default=False)
"""Set in threads whose solvers run side by side, once each, and so mostly compile."""


def has_long_products(A: Products) -> bool:
    """Whether to dispatch products one by one, since that costs less than compiling them again."""
    is_shared = is_one_of_several.get() or any(part._shares_its_product() for part in A._walk())
    return is_shared or any(plan.has_long_products for plan in _plans(A))


def spare_bytes(A: Products) -> int | None:
    """What the memory limit leaves for a solver's own vectors. None when there is no limit."""
    return min((plan.spare_bytes for plan in _plans(A)), default=None)


def reserve(A: Products, vectors: int, purpose: str, remedy: str) -> None:
    """Refuse, before anything is allocated, to hold more vectors than the limit allows."""
    needed = vectors * A._space.vector_bytes
    for plan in _plans(A):
        if needed > plan.spare_bytes:
            raise MemoryError(
                f"{purpose} needs {show_bytes(needed)} ({needed:,} bytes) for {vectors:,} vectors, "
                f"but the operator leaves {show_bytes(plan.spare_bytes)} ({plan.spare_bytes:,} "
                f"bytes) of the {show_bytes(plan.memory_limit)} allowed. Raise memory_limit, or "
                f"{remedy}."
            )


# Batches


class OverBatches(Protocol):
    """An operator Σ w_b·H_b over batches b."""

    @property
    def batch_count(self) -> int: ...

    @property
    def keeps_order(self) -> bool:
        """Whether every pass so far has given the same batches in the same order."""

    def batch_quadratics(self, block: Vector) -> tuple[jax.Array, jax.Array]:
        """zᵀ·H_b·z for each batch b and each vector z of a block, and the weights w_b."""


class BatchTerm(NamedTuple):
    factor: Scalar
    operator: Any  # an `Operator` that is also `OverBatches`


def batch_term(A: Products) -> BatchTerm | None:
    """The one term of an operator that is over batches of data, if it has exactly one."""
    found = A._over_batches()
    return found and BatchTerm(found[0], cast(OverBatches, found[1]))


def _overlaps(A: Products, *others: Any) -> bool:
    return may_overlap_kernels(A)


_apply_compiled = jit(apply_inline, static_argnums=2, overlaps=_overlaps)
_multiply_compiled = jit(_multiply, static_argnums=1, overlaps=_overlaps)
