"""`trace`: the sum of the eigenvalues, with an error bar."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from hvp._estimators import batch_passes, batch_probes, data_error, probing
from hvp._estimators.sums import (
    Estimate,
    Groups,
    Inputs,
    Sums,
    for_probing,
    inputs_for,
    with_measured_noise,
    without_probes,
)
from hvp._operators import by_batch, interface
from hvp._operators.base import Operator
from hvp._operators.interface import space_of
from hvp._operators.traits import Allowance
from hvp._params.selection import subspace
from hvp._params.space import Space
from hvp._results import plots
from hvp._results.archive import FilePath
from hvp._results.base import Result, Table
from hvp._results.status import Status, warn
from hvp._runtime.caches import jit
from hvp._runtime.types import Array, Key, PyTree, Scalar
from hvp._solvers.core import arguments, derivatives
from hvp._solvers.core.driver import run
from hvp._solvers.core.watch import Watch, read_watch

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class TraceResult(Result):
    """The estimate `value` and its standard error `stderr`.

    With `by`, `parts` maps each leaf's path or group's name to its (value, stderr). `data_stderr`
    is the standard error from sampling the data, for an operator over batches. Else they are None.

    From 16 batches on, `data_stderr` is free, and no smaller than the probes can resolve. With
    fewer, or up to n = 64, it takes up to 32 of the products, and can be 0.
    """

    _kind = "trace"
    _special = ("parts",)

    value: jax.Array
    stderr: jax.Array
    converged: jax.Array
    data_stderr: jax.Array | None
    parts: dict[str, tuple[jax.Array, jax.Array]] | None

    def plot(self, ax: "Axes | None" = None, *, most: int = 40) -> "Axes":
        """Draw a bar for each part, or for the `most` largest, and return the axes."""
        self._require_single("plot")
        if self.parts is None:
            raise ValueError('There are no parts to plot. Compute them with trace(A, by="leaf").')
        names = [path or "params" for path in self.parts]
        values, stderrs = self._parts_on_host().T
        return plots.trace_parts(names, values, stderrs, arguments.count(most, "most"), ax)

    def _parts_on_host(self) -> np.ndarray:
        assert self.parts is not None
        return np.array(jax.device_get(list(self.parts.values())))

    def _table(self) -> Table | None:
        if self.parts is None:
            return None
        rows = zip(self.parts, *self._parts_on_host().T, strict=True)
        return Table(("leaf", "trace", "standard error"), list(rows))

    def _pack(self) -> dict[str, Any]:
        if self.parts is None:
            return {"paths": None}
        return {"paths": list(self.parts), "parts": self._parts_on_host()}

    @classmethod
    def _unpack(cls, saved: dict[str, Any]) -> dict[str, Any]:
        if saved["paths"] is None:
            return {"parts": None}
        pairs = [(value, stderr) for value, stderr in saved["parts"]]
        return {"parts": OrderedDict(zip(saved["paths"], pairs, strict=True))}


def trace(
    A: Operator | Array,
    *,
    rtol: Scalar = 1e-2,
    atol: Scalar = 0.0,
    max_products: int | None = None,
    by: str | Mapping[str, str | Sequence[str]] | None = None,
    part_rtol: Scalar | None = None,
    key: Key | None = None,
    progress: bool | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int | None = None,
) -> TraceResult:
    """Estimate tr(A) without bias, as tr(PAP) + the mean of zᵀ(I − P)A(I − P)z over random z.

    P projects on a Krylov space that holds the large eigenvalues, which cause most of the variance
    of plain sampling. The idea is that of Meyer, Musco, Musco and Woodruff, "Hutch++: optimal
    stochastic trace estimation" (2021). It stops when stderr ≤ max(rtol·|value|, atol), or when the
    error is down to rounding. Up to n = 64 it reads the diagonal exactly. The trace of a `KFAC`
    or its powers is exact at any size, and takes no products.

    Over 16 batches or more, each batch gets probes of its own, so that their errors cancel. One or
    two passes over the data are then usually enough.

    Args:
        A: An `Operator` or a symmetric matrix.
        rtol: The standard error to reach, relative to the trace.
        atol: A standard error that is small enough in any case. Set it if the trace may be near 0.
        max_products: By default 1,000.
        by: "leaf" also gives each leaf's share of the trace, from the same products. A mapping from
            names to globs, or lists of them, gives that of each group. Groups may overlap.
        part_rtol: With `by`, go on until each part's standard error is also at most this share of
            it, or `atol`. Otherwise a small part can be far less accurate than the total.
        key: The source of the probes. The default is fixed.
        progress: Whether to show a bar. By default, at a terminal or in a notebook.
        checkpoint: A folder to save the run's state in, and to resume from if it holds one.
        checkpoint_every: The products between two saves. By default, one every five minutes.

    Example:
        >>> import jax.numpy as jnp
        >>> A = jnp.diag(jnp.array([1.0, 2.0, 4.0]))
        >>> float(trace(A).value)
        7.0
    """
    A = arguments.operator(A)
    A = A if by is None else interface.in_full_range(A)
    names, groups = ([], None) if by is None else _read_parts(by, space_of(A))
    rtol = arguments.real(rtol, "rtol", A.dtype, least=0)
    atol = arguments.real(atol, "atol", A.dtype, least=0)
    if part_rtol is not None:
        if by is None:
            raise ValueError("part_rtol needs by, which says what the parts are. Pass by='leaf'.")
        part_rtol = arguments.real(part_rtol, "part_rtol", A.dtype, least=0)
    has_batches = by_batch.batch_count(A) is not None
    budget = arguments.budget(max_products, 1000, least=4 if has_batches else 2)
    sums = Sums(space_of(A), "leaf" if by else "total", groups)
    watch = read_watch(A, "trace", None, progress, checkpoint, checkpoint_every)
    saved, data_stderr = watch.saved_options(), None
    outcome = without_probes(A, sums, Allowance(0, 0, arguments.seed(key)), saved)
    if outcome is None:
        A = for_probing(A, saved)
        inputs = inputs_for(A, sums, budget, rtol, atol, key)._replace(part_rtol=part_rtol)
        estimate: Callable[[Operator, Inputs], tuple[Estimate, jax.Array | None]]
        if method := batch_probes.prepare(A, sums, budget, saved):
            inputs = with_measured_noise(A, inputs, method.width)
            estimate = functools.partial(batch_passes.run, method, watch)
        else:
            estimate = functools.partial(_with_shared_probes, sums, budget, saved, watch)
        refusal = derivatives.refused("trace")
        outcome, data_stderr = derivatives.with_derivative(estimate, refusal, A, inputs)
    ok, pairs = _summarize(outcome)
    value, stderr, products = outcome.value[0], outcome.stderr[0], outcome.products
    if fetched := arguments.fetch(outcome.status, value, stderr, products, rtol, atol):
        worst_part = "" if part_rtol is None else _worst_part(names, outcome, part_rtol, atol)
        _report(A, worst_part, *fetched)
    # Unlike a dict, an OrderedDict keeps the leaves' order on its way out of jit.
    parts = OrderedDict(zip(names, pairs, strict=True)) if by else None
    return TraceResult(ok, products, value, stderr, ok, data_stderr, parts)


def _with_shared_probes(
    sums: Sums, budget: int, saved: dict[str, Any], watch: Watch, A: Operator, inputs: Inputs
) -> tuple[Estimate, jax.Array | None]:
    """Over batches, some of the budget is set aside for the error from the data."""
    blocks, width = 0, 0
    if by_batch.batch_count(A) is not None:
        blocks, width = data_error.probes_for(A, budget, watch.checkpoint, saved)
    budget -= blocks * width
    solver = probing.prepare(A, "trace", sums, budget, saved)
    inputs = with_measured_noise(A, inputs, solver.block_width)
    inputs = inputs._replace(max_products=np.array(budget, np.int32))
    inputs = arguments.on_device(inputs, sums.space)
    outcome = run(solver, A, inputs, watch=watch)
    if not blocks:
        return outcome, None
    spread = data_error.data_stderr(A, inputs.seed, blocks, width, watch.checkpoint)
    return outcome._replace(products=_plus(outcome.products, blocks * width)), spread


_plus = jit(lambda products, more: products + more, static_argnums=1)


def _read_parts(by: object, space: Space) -> tuple[list[str], Groups | None]:
    if isinstance(by, str) and by == "leaf":
        paths = [segment.path for segment in space.segments]
        if len(set(paths)) < len(paths):
            raise ValueError(
                "by='leaf' needs distinct leaf paths, but two are the same when joined."
            )
        return paths, None
    if not isinstance(by, Mapping) or not by:
        raise ValueError(
            f"by must be None or 'leaf', or map names to globs as in {{'head': 'Dense_1/*'}}, but "
            f"is {by!r}."
        )
    groups = []
    for name, globs in by.items():
        listed = globs if isinstance(globs, list | tuple | set | frozenset) else [globs]
        if not all(isinstance(text, str) for text in (name, *listed)):
            raise TypeError(
                f"by must map names to globs or lists of them, not {name!r}: {globs!r}."
            )
        chosen = subspace(space, list(listed), f"by[{name!r}]")
        groups.append(tuple(map(space.positions.index, chosen.positions)))
    return list(by), tuple(groups)


@jit
def _summarize(outcome: Estimate) -> tuple[PyTree, ...]:
    has_parts = len(outcome.value) > 1
    pairs = list(zip(outcome.value[1], outcome.stderr[1], strict=True)) if has_parts else None
    return outcome.status == Status.CONVERGED, pairs


def _worst_part(names: list[str], outcome: Estimate, rtol: Array, atol: Array) -> str:
    """A sentence on the part whose error is furthest above `part_rtol`, if any is above it."""
    values, stderrs, rtol, atol = arguments.fetch(outcome.value[1], outcome.stderr[1], rtol, atol)
    excess = stderrs - np.maximum(atol, rtol * np.abs(values))
    if not excess[i := int(np.argmax(excess))] > 0:
        return ""
    return f"The part {names[i]!r} is {values[i]:.6g} ± {stderrs[i]:.2g}, short of part_rtol."


def _report(
    A: Operator,
    worst_part: str,
    status: int,
    value: float,
    stderr: float,
    products: int,
    rtol: float,
    atol: float,
) -> None:
    if status == Status.NON_FINITE:
        arguments.warn_of_nan(A, "trace met NaN or infinity in a product, so it is NaN.")
    elif status == Status.MAX_PRODUCTS:
        is_near_zero = abs(value) < 3 * stderr
        warn(
            f"trace reached max_products at {value:.6g} ± {stderr:.2g}, after {products} products.",
            worst_part,
            "The trace may be zero, where rtol cannot be met: set atol."
            if is_near_zero
            else f"Raise max_products, {'part_rtol' if worst_part else 'rtol'} or atol.",
        )
    elif rtol < np.array(A.eps, A.dtype) and stderr > max(atol, rtol * abs(value)):
        warn(f"trace stopped at {value:.6g} ± {stderr:.2g}.", arguments.noise_advice(A, "rtol"))
