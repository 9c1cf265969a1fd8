"""All that solvers, estimators and workflows may ask of an operator, beside its public members.

These are functions and not methods, so that they stay free to change, and leave the names of
fields to users' subclasses.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax

from hvp._compiler.passes.loss.widening import WIDENED
from hvp._compiler.plan.memory import show_bytes
from hvp._compiler.plan.report import Plan
from hvp._operators.blocks import for_each
from hvp._operators.products import Products, refuse_host_work
from hvp._operators.traits import Allowance, Diagonal, Traits
from hvp._params import vectors
from hvp._params.forms import ArrayForm, Form
from hvp._params.space import Space, Vector, rebuild
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.tensors import in_the_form_of, tensors_in, to_arrays
from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_top_level

Matrix = TypeVar("Matrix", bound=Products)


def space_of(A: Products) -> Space:
    """How the vectors that it multiplies are stored."""
    return A._space


def traits_of(A: Products) -> Traits:
    return A._traits()


def spans_processes(A: Products) -> bool:
    return A._space.is_global or processes.is_global(A)


def passes_of(A: Products) -> int:
    """How many passes over batches one product takes. A block takes no more than a vector."""
    traits = A._traits()
    # A curvature matrix has no operands, and searching it for some would wait for its checksums.
    if traits.batches or traits.add_product:
        return int(traits.batches is not None)
    return sum(map(passes_of, A._operands()))


def diagonal_of(A: Products, allowance: Allowance) -> Diagonal | None:
    """None if only products can give it."""
    read = A._traits().diagonal
    return read(allowance) if read else None


def exact(A: Matrix) -> Matrix | None:
    """The same matrix with true float32 products, or None if it has none better than its own."""
    found = A._exact()
    return found if _rounds_less(found, A) else None


def _rounds_less(A: Products, other: Products) -> bool:
    """Anywhere in it, since the eps of a whole shows only its noisiest operand."""
    return A.eps < other.eps or any(map(_rounds_less, A._operands(), other._operands()))


def stored_noise(A: Products) -> float:
    """Of the products in a checkpoint. Those of a 16-bit model were cheap ones in version 0.1."""
    return max([A.eps, *(plan.eps for plan in widened_plans(A))])


def widened_plans(A: Products) -> list[Plan]:
    """Those of the 16-bit models in it."""
    return [plan for plan in A._traits().plans if WIDENED in plan.rewrites]


def in_full_range(A: Matrix) -> Matrix:
    """For callers to whom a product's small entries matter, since float16 rounds those to zero."""
    return A._in_full_range() if any(x.precision == "fast" for x in A._traits().plans) else A


def settled(A: Matrix) -> Matrix:
    """The operator with the shardings that it got, if it was built without knowing them."""
    return A._settled()


def for_compiling(A: Matrix) -> Matrix:
    """What to pass to a `jit` of the library's. It no longer knows its memory limit."""
    return A._for_compiling()


def apply(A: Products, given: Vector, is_block: bool = False, space: Space | None = None) -> Vector:
    """The product with a vector or a block, both stored as in `space` if that is not A's own.

    Under a trace it becomes part of the caller's program. Otherwise it is compiled if it can be.
    """
    if space is not None:
        product = apply(A, converted(A._space, given, space, is_block), is_block)
        return converted(space, product, A._image, is_block)
    if not (is_top_level() and A.traceable):
        return A._apply(given, is_block)
    if A._traits().is_compiled and (not is_block or _queues_blocks(A)):
        refuse_host_work(A)
        if is_block and passes_of(A):
            return A._apply(given, True)
        return for_each(lambda v: A._apply(v, False), given, is_block, traceable=False)
    # With flat forms this is the very program of `A @ v`, which may be compiled already.
    is_flat = not is_block and A._space.is_one_flat_array and A._image.is_one_flat_array
    forms = (ArrayForm.FLAT, ArrayForm.FLAT) if is_flat else None
    return tuple(_multiply_compiled(A._for_compiling(), forms, is_block, list(given)))


def add_product(A: Products, vector: Vector, total: Vector) -> Vector:
    """total + A·vector, outside jit. It consumes `total`."""
    if add := A._traits().add_product:
        refuse_host_work(A)
        return add(vector, total)
    return vectors.add_into(total, apply(A, vector))


def vectors_to_add(A: Products) -> int:
    """How many vectors a caller of `add_product` must `reserve`, with its arguments."""
    traits = A._traits()
    if not (traits.add_product and A.traceable):
        return 3
    # The plan has room for two, and a product that is not added in place is a third.
    return 0 if traits.plans[0].adds_in_place else 1


def multiply(A: Products, v: PyTree) -> PyTree:
    """`A @ v`, which is `apply` for a vector or a block in a caller's form."""
    if tensors_in(v):
        return in_the_form_of(v, multiply(A, to_arrays(v)))
    refuse_host_work(A)
    if processes.is_global(A):
        processes.require_same(jax.tree.leaves(A), "the operator")
    space, image = A._space, A._image
    arrays, form = space.accept(v, "v", block=True)
    is_same = image is space or image == space or isinstance(form, ArrayForm)
    forms, is_block = (form, form if is_same else ArrayForm.FLAT), form is ArrayForm.BLOCK
    if not A.traceable:
        return rebuild(forms[1], _multiply(A, forms, is_block, arrays))
    if is_block and is_top_level() and _queues_blocks(A):
        return image.from_vector(apply(A, space.from_accepted(form, arrays), True), forms[1])
    if not is_block and (traits := A._traits()).is_compiled:
        if space.is_one_flat_array and space.is_flat_already(form, arrays):
            return A._apply((arrays[0],), False)[0]
        if traits.is_queued:
            return image.from_vector(A._apply(space.from_accepted(form, arrays), False), forms[1])
    return rebuild(forms[1], _multiply_compiled(A._for_compiling(), forms, is_block, arrays))


def _queues_blocks(A: Products) -> bool:
    """Whether a block gains nothing from a program of its own, which would take long to compile."""
    traits = A._traits()
    is_narrow = any(x.has_long_products and x.block_size == 1 for x in traits.plans)
    return traits.is_compiled and (is_narrow or passes_of(A) > 0)


def _multiply(
    A: Products, forms: tuple[Form, Form] | None, is_block: bool, arrays: list[jax.Array]
) -> Sequence[Any]:
    """Without `forms`, the vectors come and go as the library stores them."""
    if forms is None:
        return A._apply(tuple(arrays), is_block)
    return A._image.to_form(forms[1], A._apply(A._space.from_form(forms[0], arrays), is_block))


def converted(goal: Space, given: Vector, source: Space, is_block: bool) -> Vector:
    """A vector or a block, stored as in another space of the same size."""
    convert: Any = jax.vmap(Space.convert, in_axes=(None, 0, None)) if is_block else Space.convert
    return tuple(convert(goal, given, source))


def reserve(A: Products, count: int, purpose: str, remedy: str) -> None:
    """Refuse, before anything is allocated, to hold more vectors than the limit allows."""
    needed, traits = count * A._space.vector_bytes, A._traits()
    for plan in traits.plans:
        if needed > (spare := plan.spare_bytes + plan.optional_bytes):
            raise MemoryError(
                f"{purpose} needs {show_bytes(needed)} ({needed:,} bytes) for {count:,} vectors, "
                f"but the operator leaves {show_bytes(spare)} ({spare:,} "
                f"bytes) of the {show_bytes(plan.memory_limit)} allowed. Raise memory_limit, or "
                f"{remedy}."
            )
    if any(needed > plan.spare_bytes for plan in traits.plans):
        for release in traits.releases:
            release()


def may_overlap_kernels(A: Products, *others: Any) -> bool:
    """The `overlaps` of a `jit` whose first argument is an operator."""
    return A._traits().may_overlap_kernels


_multiply_compiled = jit(_multiply, static_argnums=(1, 2), overlaps=may_overlap_kernels)
