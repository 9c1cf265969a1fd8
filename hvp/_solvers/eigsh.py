"""`eigsh`: the extreme eigenvalues of an operator."""

import functools
import operator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import by_batch, interface
from hvp._operators.base import Operator
from hvp._operators.interface import space_of
from hvp._operators.measuring import measured_eps
from hvp._params import packing, vectors
from hvp._params.forms import ArrayForm
from hvp._params.space import Space, Vector, jit_on_mesh
from hvp._results import plots
from hvp._results.archive import FilePath
from hvp._results.base import Result, Table, to_residual
from hvp._results.status import Status, warn
from hvp._runtime.caches import jit
from hvp._runtime.types import Array, Key, PyTree, Scalar
from hvp._runtime.xla import is_top_level
from hvp._solvers import spot_check
from hvp._solvers.block_passes import saving
from hvp._solvers.block_passes.solver import BlockPasses, pays
from hvp._solvers.certification import CertifiedRestart
from hvp._solvers.core import arguments, derivatives, in_place
from hvp._solvers.core.driver import run
from hvp._solvers.core.watch import Watch, read_watch, sized_as_before
from hvp._solvers.distinct_values import MOST_STEPS, DistinctValues
from hvp._solvers.ritz import WHICH
from hvp._solvers.thick_restart import Eigenpairs, Inputs, ThickRestart, rows_kept

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TEMPORARIES = 5  # beside the rows that a restart keeps
_SMALL_VECTOR = 2**20  # entries; up to here a pass over the basis costs less than a launch or two


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class EigshResult(Result):
    """Eigenpairs (λ, v), each with its residual ‖Av − λv‖ and the flags `converged` and `resolved`.

    A true eigenvalue lies within its residual of each value. For an operator over batches,
    `data_stderr` is each value's standard error from sampling the data. Otherwise it is None.

    `data_stderr` can take one more pass of k products, and is NaN if `max_products` has no room for
    those. It is None with `vectors=False`, and rough for a value within a few such errors of the
    next.
    """

    _kind = "eigsh"
    _special = ("_block", "_space")

    values: jax.Array
    residuals: jax.Array
    converged: jax.Array
    status: jax.Array
    _block: Vector | None
    _space: Space = field(metadata={"static": True})
    data_stderr: jax.Array | None = None

    @property
    def resolved(self) -> jax.Array:
        """False where the residual is over a tenth of |λ|, so that λ cannot be told from zero."""
        is_on_device = isinstance(self.values, jax.Array)
        return (_resolved_compiled if is_on_device else _resolved)(self.values, self.residuals)

    @property
    def vectors(self) -> jax.Array | None:
        """The orthonormal eigenvectors as the columns of an `(n, k)` array, if they were kept."""
        if self._block is None:
            return None
        return self._space.from_vector(arguments.on_device(self._block), ArrayForm.BLOCK)

    def vector(self, i: int) -> PyTree:
        """The eigenvector of `values[i]`, as a tree like the parameters."""
        if self._block is None:
            raise ValueError("This result has no eigenvectors, since eigsh had vectors=False.")
        count, index = len(self.values), i
        if not isinstance(i, jax.core.Tracer):
            if not -count <= operator.index(i) < count:
                raise IndexError(f"There are {count} eigenvectors, so i cannot be {i}.")
            index = operator.index(i) % count
        vector = _row(*arguments.on_device((self._block, index)))
        return self._space.from_vector(vector, self._space.template)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the eigenvalues and their residuals, and return the axes."""
        self._require_single("plot")
        return plots.eigenvalues(*self._columns(), ax)

    def _block_in(self, space: Space) -> Vector:
        """The eigenvectors, as a warm start for an operator on that space."""
        if self._block is None:
            raise ValueError("init has no eigenvectors, since its eigsh had vectors=False.")
        if self._space.size != space.size:
            raise ValueError(
                f"init is the result for an operator of size {self._space.size}, but A has size "
                f"{space.size}."
            )
        if self._space == space:
            return self._block
        return _convert(space, arguments.on_device(self._block), self._space)

    def _columns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        values, residuals, converged = jax.device_get((self.values, self.residuals, self.converged))
        return values, residuals, converged, _resolved(values, residuals)

    def _table(self) -> Table:
        rows = [
            (i, to_residual(value, residual), f"{residual:.1e}", *flags)
            for i, (value, residual, *flags) in enumerate(zip(*self._columns(), strict=True))
        ]
        names = ("", "values", "residuals", "converged", "resolved")
        if self.data_stderr is None:
            return Table(names, rows)
        errors = jax.device_get(self.data_stderr)
        rows = [(*row, f"{error:.1e}") for row, error in zip(rows, errors, strict=True)]
        return Table((*names, "data_stderr"), rows)

    def _described(self) -> dict[str, str]:
        texts = super()._described()
        if not self._is_single() or texts["values"].startswith("<"):
            return texts
        table = self._table()
        (_, *names), (_, *columns) = table.columns, zip(*table.rows, strict=True)
        shown = {
            name: f"[{', '.join(map(str, x))}]" for name, x in zip(names, columns, strict=True)
        }
        return shown | texts | shown

    def _pack(self) -> dict[str, Any]:
        return packing.pack_block("vectors", self._block, self._space)

    @classmethod
    def _unpack(cls, saved: dict[str, Any]) -> dict[str, Any]:
        return packing.unpack_block("vectors", saved)

    @classmethod
    def _restore(cls, saved: dict[str, Any]) -> Self:
        return super()._restore({"data_stderr": None} | saved)  # which earlier releases lack


def _resolved(values: Any, residuals: Any) -> Any:
    return residuals <= abs(values) / 10


_resolved_compiled = jit(_resolved)
_row = jit(vectors.row)


def eigsh(
    A: Operator | Array,
    k: int,
    *,
    which: str = "largest",
    tol: Scalar | None = None,
    init: PyTree = None,
    max_products: int | None = None,
    basis_size: int | None = None,
    verify: bool | jax.Array = True,
    vectors: bool = True,
    key: Key | None = None,
    progress: bool | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int | None = None,
) -> EigshResult:
    """Solve A·v = λ·v for k eigenvalues at an end of the spectrum.

    The method is that of Wu and Simon, "Thick-restart Lanczos method for large symmetric eigenvalue
    problems" (2000). A pair has converged when ‖Av − λv‖ ≤ max(tol·|λ|, 1e-6·‖A‖), with true
    float32 products whatever the operator's `precision`. (For float64, or a function with an `eps`
    of its own, `A.eps` takes the place of 1e-6.) Repeated eigenvalues come with their multiplicity,
    though a value within 2·tol of one may take a copy's place. `.values` can be differentiated, by
    dλ = vᵀ(dA)v.

    Over many batches it starts on a sample of them, and corrects that in a few passes over all the
    data, each with a block of vectors. The residuals are those of all the data.

    With `vectors=False` it runs one chain of at most 8,192 steps, whose rounding adds up and limits
    the residuals. It then takes no `init`, and `.values` cannot be differentiated. If there are
    fewer than k distinct eigenvalues, the rest are NaN. A basis has at least k + 2 vectors (k + 4
    for "magnitude", 2k + 4 for "both"), and a restart briefly needs over half as many again.

    Args:
        A: An `Operator` or a symmetric matrix.
        k: How many eigenvalues.
        which: "largest" (descending), "smallest" (ascending), "magnitude" (descending in absolute
            value) or "both" (k from each end, descending).
        tol: The relative residual to reach. By default 1e-4 in true float32. With cheaper products
            it is 1e-2, or 3e-3 for "smallest" and "both".
        init: A warm start: an earlier result, a vector, or an `(n, j)` block.
        max_products: By default 2,000, plus 100 for each eigenvalue. With cheap products, twice
            as many.
        basis_size: The most Lanczos vectors to hold. By default 2k + 12 or more, if they fit.
            Giving it also chooses Lanczos over many batches.
        verify: Whether to search from a second, random start for eigenvalues that the first one
            missed. Without it, a repeated eigenvalue may come only once, and a warm start may stay
            at the wrong one, as may a start on a sample of the batches.
        vectors: False finds only values and residuals, in the memory of two or three vectors. A
            repeated eigenvalue then comes once. So may two that are closer than twice the tolerance
            and three residuals.
        key: The source of the random starts. The default is fixed.
        progress: Whether to show a bar. By default, at a terminal or in a notebook.
        checkpoint: A folder to save the run's state in, and to resume from if it holds one.
        checkpoint_every: The products between two saves. By default, one every five minutes.

    Example:
        >>> import jax.numpy as jnp
        >>> A = jnp.diag(jnp.array([1.0, 2.0, 4.0]))
        >>> [round(value, 3) for value in eigsh(A, 2).values.tolist()]
        [4.0, 2.0]
    """
    A = arguments.operator(A)
    space = space_of(A)
    k = arguments.count(k, "k")
    if not isinstance(which, str) or which not in WHICH:
        raise ValueError(f"which must be one of {', '.join(map(repr, WHICH))}, but is {which!r}.")
    wanted = 2 * k if which == "both" else k
    if wanted > space.size:
        raise ValueError(
            f"k={k} with which={which!r} asks for {wanted} eigenvalues, but the operator has only "
            f"{space.size}. Lower k."
        )
    has_exact, usual = interface.exact(A) is not None, 2000 + 100 * wanted
    budget = arguments.budget(max_products, 2 * usual if has_exact else usual, wanted)
    bound = interface.traits_of(A).error_bound() if has_exact else 0.0
    eps, noise = arguments.least_noise(A), A.eps
    if tol is None and eps < noise:  # A noisier term can hold a sum's true products to its own eps.
        tol = _default_tol(which)
    inputs = Inputs(
        tol=arguments.tolerance(tol, A),
        eps=np.array(eps, space.dtype),
        noise=np.array(noise, space.dtype),
        error=arguments.real(1.0 if bound is None else bound, "The operator's eps", space.dtype),
        max_products=np.array(budget, np.int32),
        patience=np.array(max(usual, budget // 2), np.int32),
        verify=arguments.switch(verify, "verify"),
        seed=arguments.seed(key),
    )
    watch = read_watch(A, "eigsh", None, progress, checkpoint, checkpoint_every)
    if arguments.flag(vectors, "vectors"):
        start, method = _warm_start(space, init), watch.saved_options().get("the method")
        if method is None:
            is_free = basis_size is None and not arguments.is_traced((A, inputs, start))
            in_blocks = is_free and pays(A, wanted, which, budget, start)
        else:  # A run goes on as it began.
            in_blocks = method == saving.METHOD and by_batch.batch_count(A) is not None
        lanczos = functools.partial(_lanczos, _fitted(A, wanted, which, basis_size), basis_size)

        def solve(A: Operator, inputs: Inputs, start: Vector | None) -> Eigenpairs:
            passes = BlockPasses(A, wanted, which, inputs, watch) if in_blocks else None
            return spot_check.solve(A, inputs, start, watch, lanczos, passes)

        outcome = derivatives.with_derivative(solve, _tangent, A, inputs, start)
    else:
        if init is not None or basis_size is not None:
            raise ValueError(
                "With vectors=False there is no basis, and the start must be random. Leave out "
                "init and basis_size."
            )
        A = arguments.symmetric_operator(A)
        interface.reserve(A, in_place.work_vectors(A), "eigsh", "choose fewer parameters by wrt")
        if has_exact and bound is not None:
            # There will be no eigenvectors to check, and under a trace nothing can be measured.
            error = measured_eps(A) if is_top_level() else 1.0
            inputs = inputs._replace(error=np.array(error, space.dtype))
        steps = max(wanted, min(max(usual, max_products or 0), MOST_STEPS))
        chain = DistinctValues(space, space.size, wanted, which, steps, has_exact)
        chain = sized_as_before(chain, watch.saved_options(), "capacity")
        outcome = run(
            chain, A, inputs, None, watch, derivatives.refused("eigsh with vectors=False")
        )
    _report(A, inputs.tol, outcome)
    values, residuals, converged, block, status, ok, products, stderr = outcome
    return EigshResult(
        ok, products, values, residuals, converged, status, block or None, space, stderr
    )


def _lanczos(
    solver: ThickRestart,
    basis_size: int | None,
    A: Operator,
    inputs: Inputs,
    start: Vector | None,
    watch: Watch,
) -> Eigenpairs:
    set_by_memory = ("capacity", "keeps_tail") if basis_size is None else ("keeps_tail",)
    solver = sized_as_before(solver, watch.saved_options(), *set_by_memory)
    return run(solver, A, inputs, start, watch)


def _default_tol(which: str) -> float:
    """With cheap products, one that the top eigenvalues can meet without true ones.

    A value's error is then about tol² of it, if no other is near. At the low end others are, and
    true products are needed in any case.
    """
    return 3e-3 if which in ("smallest", "both") else 1e-2


def _fitted(A: Operator, wanted: int, which: str, basis_size: int | None) -> ThickRestart:
    """The solver whose basis is as large as is useful, or else as fits."""
    size, spare = space_of(A).size, arguments.spare_vectors(A)
    least = min(wanted + (2 if which in ("largest", "smallest") else 4), size)

    def held(capacity: int) -> int:
        if vectors.is_rotated_in_stretches(space_of(A)):
            # At the end, the eigenvectors are copied out of the basis.
            return capacity + max(_TEMPORARIES, wanted) - 1
        return capacity + arguments.temporaries(A, rows_kept(wanted, capacity, size) + _TEMPORARIES)

    if basis_size is None:
        # A Hessian's low end converges slowly, and twice as fast with room for the top outliers.
        is_roomy = which in ("smallest", "both") or space_of(A).size <= _SMALL_VECTOR
        capacity = min(max(2 * wanted + 12, 32 if is_roomy else 20), size)
        while capacity > least and held(capacity) > spare:
            capacity -= 1
    else:
        capacity = min(arguments.count(basis_size, "basis_size", least), size)
    interface.reserve(
        A,
        held(capacity),
        "eigsh",
        f"lower k{' or basis_size' if basis_size else ''}, or pass vectors=False",
    )
    method = ThickRestart if interface.exact(A) is None else CertifiedRestart
    return method(space_of(A), wanted, which, capacity, keeps_tail=held(capacity + 1) < spare)


def _warm_start(space: Space, init: PyTree) -> Vector | None:
    if init is None:
        return None
    if isinstance(init, EigshResult):
        return init._block_in(space)  # noqa: SLF001
    start, form = space.to_vector(init, "init", block=True)
    if form is not ArrayForm.BLOCK:
        return vectors.as_block(start)
    if len(start[0]) == 0:
        raise ValueError("init has no column. For a cold start, pass init=None.")
    return start


_convert = jit_on_mesh(jax.vmap(Space.convert, in_axes=(None, 0, None)), (0, 2))


def _tangent(
    primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...], outcome: Eigenpairs
) -> Eigenpairs:
    def rayleigh_quotients(A: Operator) -> jax.Array:
        products = interface.apply(interface.exact(A) or A, outcome.block, True)
        return jax.vmap(vectors.dot)(outcome.block, products)

    values = derivatives.directional(rayleigh_quotients, primals[0], tangents[0])
    values = jnp.zeros_like(outcome.values) if values is None else values
    rest = derivatives.undefined(outcome, values, "An eigenvector or a residual of eigsh")
    return rest._replace(values=values)


def _report(A: Operator, tol: Scalar | None, outcome: Eigenpairs) -> None:
    fetched = arguments.fetch(outcome.status, outcome.converged, outcome.products, tol)
    if fetched is None:
        return
    status, converged, products, tol = fetched
    tally = f"{converged.sum()} of {converged.size} pairs converged in {products} products"
    if status == Status.NON_FINITE:
        arguments.warn_of_nan(A, "eigsh met NaN or infinity in a product, so its result is NaN.")
    elif status == Status.MAX_PRODUCTS:
        doubt = ", but a better pair may have been missed" if converged.all() else ""
        warn(f"eigsh reached max_products: {tally}{doubt}. Raise max_products or tol.")
    elif status == Status.STAGNATED and not outcome.block:
        warn(
            f"The operator has only {converged.sum()} distinct eigenvalues, so the other values "
            "are NaN. With vectors=False, a repeated eigenvalue comes once."
        )
    elif status == Status.STAGNATED:
        warn(
            f"eigsh can get no further: {tally}. The products are less symmetric than "
            f"eps={arguments.least_noise(A):.0e} says. Check that the operator is symmetric and "
            "deterministic."
        )
    elif arguments.is_below_noise(tol, A):
        warn(
            f"eigsh cannot reach tol={tol:.2g}, and stopped at residuals of eps·‖A‖.",
            arguments.noise_advice(A),
        )
