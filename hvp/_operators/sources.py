"""Sources of a curvature matrix's products: the compiler's programs, or another framework."""

import abc
import functools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.frontend.call import Call
from hvp._compiler.frontend.fresh import has_own_rules
from hvp._compiler.frontend.written import Written
from hvp._compiler.kernels import trust
from hvp._compiler.options import Curvature, Options
from hvp._compiler.plan.linearization import Linearization
from hvp._compiler.plan.planner import linearize
from hvp._compiler.plan.report import Plan
from hvp._compiler.plan.trial import MOST_TRIAL_ERROR
from hvp._operators import blocks, interface
from hvp._operators.fields import Fields
from hvp._operators.kronecker.squares import Visit, diagonal_over
from hvp._operators.measuring import ERROR_MARGIN, MOST_CHEAP_EPS, measure_asymmetry, measured_eps
from hvp._operators.narrowed import Narrowed
from hvp._operators.planned import Planned, Source
from hvp._operators.terms import Carry, Step, Term, fold_on_host, weighted_product
from hvp._operators.traits import Allowance, Diagonal
from hvp._params.space import Space, Vector
from hvp._problems.contents import of_one_call
from hvp._problems.protocol import Evidence, Host
from hvp._results.checkpoints import Contents
from hvp._runtime.checksums import for_later, for_later_meanwhile
from hvp._runtime.devices import to_device
from hvp._runtime.noise import rounding_noise
from hvp._runtime.types import PyTree
from hvp._runtime.xla import is_top_level, is_traced

_LEAST_ASYMMETRY = 1e-3


class Compiled(Source):
    """A source whose products are the compiler's programs."""

    def __init__(
        self,
        space: Space,
        value: jax.Array,
        gradient: Vector,
        linearizations: Sequence[Linearization],
        errors: Sequence[jax.Array | None] = (),
        note: str | None = None,
    ) -> None:
        """There is a linearization for each shape of batch. `errors` are from float16's trials."""
        super().__init__(
            space, value, gradient, _joint_plan([x.plan for x in linearizations], note)
        )
        self.exact_block_size = _exact_block_size(linearizations)
        self.has_own_rules = any(has_own_rules(g) for x in linearizations for g in x.written.graphs)
        found = [error for error in errors if error is not None]
        # Under jit the error is not known yet. Where it is too large, the products are NaN.
        self.trial_error = jnp.stack(found).max() if is_traced(found) else None
        if found and not is_traced(found):
            eps = _accepted_eps(float(max(jax.device_get(found))))
            self.plan = replace(self.plan, eps=max(self.plan.eps, eps))

    def diagonal(self, allowance: Allowance) -> Diagonal | None:
        # The inputs lie outside the pytree, so a copy whose leaves may have changed has none.
        if not (is_top_level() and self._has_inputs()):
            return None
        return diagonal_over(self._each_batch, self.space, self.plan, allowance)

    def _has_inputs(self) -> bool:
        return hasattr(self, "_inputs")

    @abc.abstractmethod
    def _each_batch(self, visit: Visit) -> None: ...

    def evidence(self) -> Evidence:
        is_rounded = self.plan.precision is None and self.plan.arithmetic == "TF32"
        gradient = self.gradient
        self.spare_the_gradient()  # before the true products' copy of this source can hold it
        both = filter(None, (own := Planned(self), interface.exact(own)))
        products = ((A.eps, functools.partial(interface.apply, A)) for A in both)
        return Evidence(self._batch_values(), gradient, is_rounded, products, trust.vouch)

    def _batch_values(self) -> Sequence[Any]:
        """The loss of each batch, in the order in which they were read."""
        return [self.value]


def keeps_inputs(options: Options) -> bool:
    """Whether a matrix holds on to its parameters and data, to take its diagonal from them."""
    has_squares = options.curvature in (Curvature.GAUSS_NEWTON, Curvature.EMPIRICAL_FISHER)
    return has_squares and is_top_level()


def _joint_plan(plans: Sequence[Plan], note: str | None) -> Plan:
    if note is None:
        return plans[0]
    largest = max(plans, key=lambda plan: plan.peak_bytes)
    return replace(
        largest,
        eps=max(plan.eps for plan in plans),
        block_size=min(plan.block_size for plan in plans),
        overlaps_kernels=all(plan.overlaps_kernels for plan in plans),
        has_long_products=any(plan.has_long_products for plan in plans),
        spare_bytes=min(plan.spare_bytes for plan in plans),
        notes=(*largest.notes, note),
    )


def _exact_block_size(linearizations: Sequence[Linearization]) -> int:
    """For true float32 products, or 0 if there are none apart from the operator's own."""
    exact = [x.each.exact for x in linearizations if x.plan.eps > rounding_noise(np.float32)]
    return min((x.block_size if x else 0 for x in exact), default=0)


def _trial_note(error: float) -> str:
    if math.isnan(error):
        return "float16 could not be tried, since the products are zero or not finite"
    return f"in a trial, float16 was {error:.1e} from true float32"


def _accepted_eps(error: float) -> float:
    # In coarse steps, so that operators at nearby points share their compiled solvers.
    return next(
        eps for eps in (2e-3, 3e-3, 5e-3, 1e-2, 2e-2, 5e-2, 0.1) if eps >= ERROR_MARGIN * error
    )


class Origin(Fields):
    """What a source keeps of its inputs, in case a checkpoint ever asks about them."""

    _FEWEST_ENTRIES = 2**20  # in inputs that are worth another thread

    def __init__(
        self, stand_ins: list[Any] | Future[list[Any]], shared: tuple[int, ...], written: Written
    ) -> None:
        """A stand-in is None for an input that is a residual, and so is kept anyway."""
        self._stand_ins, self.shared, self.written = stand_ins, shared, written

    @classmethod
    def of(cls, linearization: Linearization, inputs: Sequence[Any]) -> Self:
        shared, written = linearization.shared, linearization.written
        others = [None if place in shared else x for place, x in enumerate(inputs)]
        is_large = is_top_level() and sum(x.size for x in inputs) >= cls._FEWEST_ENTRIES
        if not is_large or any(isinstance(x.sharding, jax.NamedSharding) for x in inputs):
            return cls(for_later(others), shared, written)
        room = linearization.plan.memory_limit - linearization.plan.peak_bytes
        return cls(for_later_meanwhile(others, room), shared, written)

    def inputs(self, residuals: Sequence[jax.Array]) -> list[Any]:
        found = dict(zip(self.shared, residuals, strict=False))
        return [found.get(*pair) for pair in enumerate(self._split()[0]["_stand_ins"])]

    def _split(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if isinstance(self._stand_ins, Future):
            self._stand_ins = self._stand_ins.result()
        return super()._split()


class OneBatch(Compiled):
    """The residuals of a linearization, and the program on them."""

    __slots__ = ("_inputs",)

    def __init__(self, call: Call, options: Options) -> None:
        linearization, data = linearize(call, options)
        inputs, pieces = [*data, *call.arrays], len(call.space.piece_shapes)
        error, value, gradient, computed = linearization.run_once(inputs, pieces)
        note = None
        if error is not None and not is_traced(error) and jax.device_get(error) > MOST_TRIAL_ERROR:
            note = _trial_note(float(jax.device_get(error)))
            del gradient, computed
            linearization, data = linearize(call, replace(options, precision="mixed"))
            inputs = [*data, *call.arrays]
            error, value, gradient, computed = linearization.run_once(inputs, pieces)
        gradient = call.like_params(gradient)
        super().__init__(call.space, value, gradient, [linearization], [error], note)
        self._residuals = [inputs[position] for position in linearization.shared] + computed
        self._linear_part = linearization.each
        self._narrowing, self._narrowed = linearization.optional_narrowing, list[Narrowed]()
        self._is_in_full_range = False
        self._origin: Origin | None = Origin.of(linearization, inputs)
        if keeps_inputs(options):
            self._inputs = linearization, inputs
        if linearization.plan.adds_in_place:
            self._of_gradient, self._shared = linearization.gradient, linearization.shared
            self._others: list[Any] = [
                None if i in self._shared else x for i, x in enumerate(inputs)
            ]

    @property
    def gradient(self) -> Vector:
        if self._gradient:
            return self._gradient
        shared = dict(zip(self._shared, self._residuals, strict=False))
        return tuple(self._of_gradient(*(shared.get(*pair) for pair in enumerate(self._others))))

    def spare_the_gradient(self) -> None:
        if self.plan.adds_in_place:
            self._gradient = ()

    def try_float16(self) -> None:
        if self._narrowing is None:
            return
        found, error = Narrowed.tried(self._narrowing, self._residuals, self._gradient)
        plan, note = self.plan, _trial_note(error)
        if found:
            trust.excuse()
            self._narrowed.append(found)
            plan = plan.in_float16(sum(x.nbytes for x in found.converted), _accepted_eps(error))
            note += "; under jit, vmap and grad, products are in TF32"
        # TF32 has the digits of float16, and so may fail too.
        elif (eps := measured_eps(Planned(self))) > MOST_CHEAP_EPS:
            self.is_exact = True
            plan = replace(plan, precision="highest", arithmetic="float32", eps=self.eps)
            note += f", and TF32 {eps / ERROR_MARGIN:.1e}"
        elif eps > plan.eps:
            plan = replace(plan, eps=_accepted_eps(eps / ERROR_MARGIN))
        self.plan = replace(plan, notes=(*plan.notes, note))

    def give_up_float16(self) -> None:
        if self._narrowed:
            self._narrowed.clear()
            self.plan = self.plan.without_float16()

    def in_full_range(self) -> Self:
        return self._replace(_is_in_full_range=True) if self._narrowed else self

    def evidence(self) -> Evidence:
        found = super().evidence()
        if self._narrowing is None:
            return found
        # The trial compiles the true product anyway, and the one in TF32 may never be needed.
        true = self._replace(is_exact=True)
        products = [(self.eps, lambda v: true.multiply(v, False))]
        return found._replace(products=products, vouch=lambda: None)

    def add_product(self, given: Vector, total: Vector) -> Vector:
        if not self.plan.adds_in_place:
            return super().add_product(given, total)
        return self._linear_part.add_to(total, self._residuals, given, self.is_exact)

    def _each_batch(self, visit: Visit) -> None:
        visit(*self._inputs, 1.0)

    @property
    def is_compiled(self) -> bool:  # type: ignore[override]
        return self.space.layout.mesh is None

    def multiply(self, given: Vector, is_block: bool) -> Vector:
        if is_block:
            return blocks.for_each(lambda v: self.multiply(v, False), given, True, self.block_size)
        product = None
        if is_top_level() and self.is_compiled:
            given = tuple(_committed_like(self.value, piece) for piece in given)
            if self.is_exact and self._narrowing:
                product = tuple(self._narrowing.measure(*self._residuals, *given)[1:])
            elif self._narrowed and not self._is_in_full_range:
                product = self._narrowed[0].multiply(self._residuals, given)
        product = product or self._linear_part(self._residuals, given, self.is_exact)
        return self.space.follow(product, self._gradient)

    def contents(self) -> Contents:
        if self._origin is None:
            return {"is_computed": True}
        return of_one_call(self._origin.written, self._origin.inputs(self._residuals))

    def for_compiling(self) -> Self:
        return super().for_compiling()._replace(_origin=None)


def _committed_like(model: jax.Array, array: jax.Array) -> jax.Array:
    """JAX compiles a program again for an argument that is newly tied to its device."""
    is_tied = isinstance(model, jax.Array) and model.committed
    return jax.device_put(array, model.sharding) if is_tied and not array.committed else array


class Hosted(Source):
    """A source whose products another framework computes."""

    traceable = False

    def __init__(self, host: Host) -> None:
        super().__init__(host.space, host.value, host.gradient, host.plan)
        self._host, self.asymmetry, self.is_over_batches = host, 0.0, bool(host.batch_count)
        if host.has_hooks and host.value.ndim == 0:
            found = measure_asymmetry(Planned(self))
            self.asymmetry = found if found > max(_LEAST_ASYMMETRY, 10 * self.eps) else 0.0

    def settled(self) -> Self:
        """Every solver asks for this first."""
        if self.asymmetry:
            raise ValueError(
                f"A backward hook changes the gradient so that it is no longer any function's, and "
                f"this matrix is {self.asymmetry:.1%} from symmetric. Remove the hook."
            )
        return self

    @property
    def host(self) -> Host:
        if not is_top_level():
            raise TypeError(
                "This operator's products run in PyTorch (A.traceable is False), so it cannot be "
                "used under jit, vmap or grad. Its .plan says why."
            )
        return self._host

    def multiply(self, given: Vector, is_block: bool) -> Vector:
        host = self.host
        if self.is_over_batches:
            return weighted_product(self.fold, self.space, given, is_block)
        return blocks.for_each(host.multiply, given, is_block, traceable=False)

    def contents(self) -> Contents:
        return self._host.contents()

    @property
    def batch_count(self) -> int:
        return self._host.batch_count or 0

    @property
    def keeps_order(self) -> bool:
        return self._host.keeps_order

    @property
    def total_weight(self) -> float:
        return self._host.total_weight

    def terms(self, sample: int | None = None) -> Iterator[Term]:
        for weight, multiply in self.host.terms(sample):
            share = to_device(np.array(weight, self.space.dtype))
            yield Term(share, functools.partial(blocks.for_each, multiply, traceable=False))
            del multiply

    def fold(self, step: Step[Carry], start: Carry) -> tuple[Carry, PyTree]:
        return fold_on_host(self, step, start)
