"""`diagonal`: the entries Aᵢᵢ, each with an error bar."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._estimators import batch_passes, batch_probes, probing
from hvp._estimators.sums import Estimate, Inputs, Sums, for_probing, inputs_for, without_probes
from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.interface import space_of
from hvp._operators.traits import Allowance
from hvp._params import packing, vectors
from hvp._params.forms import ArrayForm, Form
from hvp._params.space import Space, Vector
from hvp._results.archive import FilePath
from hvp._results.base import Result, describe
from hvp._results.progress import Bar
from hvp._results.status import Status
from hvp._runtime.caches import jit
from hvp._runtime.types import Array, Key, PyTree
from hvp._solvers.core import arguments, derivatives
from hvp._solvers.core.driver import run
from hvp._solvers.core.watch import read_watch

_MOST_PRODUCTS, _SAMPLES = 256, 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class DiagonalResult(Result):
    """The estimate `value` and its standard error `stderr`, both of shape `(n,)`."""

    _kind = "diagonal"
    _special = ("_value", "_stderr", "_space")

    _value: Vector
    _stderr: Vector
    _space: Space = field(metadata={"static": True})

    @property
    def value(self) -> jax.Array:
        return self._shown(self._value, ArrayForm.FLAT)

    @property
    def stderr(self) -> jax.Array:
        return self._shown(self._stderr, ArrayForm.FLAT)

    def as_trees(self) -> tuple[PyTree, PyTree]:
        """`value` and `stderr` as trees like the parameters, and sharded as those are."""
        template = self._space.template
        return self._shown(self._value, template), self._shown(self._stderr, template)

    def _shown(self, vector: Vector, form: Form) -> PyTree:
        if form is ArrayForm.FLAT and not self._space.layout.apart:
            return vector[0]
        return self._space.from_vector(arguments.on_device(vector), form)

    def _described(self) -> dict[str, str]:
        space = self._space
        whole = jax.ShapeDtypeStruct((*jax.numpy.shape(self.ok), space.size), space.dtype)
        shown = {"value": self._value[0], "stderr": self._stderr[0]}
        texts = {
            name: describe(name, whole if space.layout.apart else x) for name, x in shown.items()
        }
        return texts | super()._described()

    def _pack(self) -> dict[str, Any]:
        pair = {"value": self._value, "stderr": self._stderr}
        flat = {name: packing.flat_on_host(vector, self._space) for name, vector in pair.items()}
        return flat | packing.pack_space(self._space)

    @classmethod
    def _unpack(cls, saved: dict[str, Any]) -> dict[str, Any]:
        flat = Space.flat(len(saved["value"]), jax.dtypes.canonicalize_dtype(saved["value"].dtype))
        space = packing.unpack_space(saved) if "segments" in saved else flat
        if not saved["value"].shape == saved["stderr"].shape == (space.size,):
            raise ValueError(f"value has shape {saved['value'].shape}, for {space.size} entries")
        return {"_value": (saved["value"],), "_stderr": (saved["stderr"],), "_space": space}


def diagonal(
    A: Operator | Array,
    *,
    max_products: int | None = None,
    key: Key | None = None,
    progress: bool | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int | None = None,
) -> DiagonalResult:
    """diag(A): exactly where that is cheap, and otherwise an estimate without bias.

    That of a `KFAC` or its powers has a closed form. That of a `GaussNewton` or `EmpiricalFisher`
    matrix is a sum of squared gradients, from one pass over the data. It is exact if each of an
    example's outputs can have a backward pass, and otherwise sampled. Sums, factors, shifts,
    scalings and blocks of these matrices are treated alike.

    Any other is probed, as are those two under `jit` or where squares would not give it. The
    estimate is diag(A − R) + the mean of z ∘ Rz over random signs z. The second term is from Bekas,
    Kokiopoulou and Saad, "An estimator for the diagonal of a matrix" (2007). R = (I − P)A(I − P) is
    what remains of A outside a Krylov space that holds its large eigenvalues. Up to n = 64 it reads
    the diagonal exactly. Over 16 batches or more, each batch gets probes of its own.

    For a Gauss-Newton or Fisher matrix an estimate below zero is raised to zero, which is nearer to
    the truth. That is not done if an entry is plainly negative, as from a concave criterion.

    Squares are sampled only under softmax cross-entropy or an entrywise criterion. Examples that
    mix, and weights that are masked or normalized before use, need a pass for each output in the
    whole batch to be exact. Failing that, examples that mix are probed, and such weights are
    sampled. The diagonal is also probed if the criterion is not convex, if the passes would not
    fit, if the parameters were donated, and on PyTorch's own products. An exact entry has a
    `.stderr` of 0, unless `precision=None` runs the passes in TF32.

    Args:
        A: An `Operator` or a symmetric matrix.
        max_products: How many products to spend, in whole blocks. By default 256. For squared
            gradients a backward pass counts as one, and the default samples with only 64.
        key: The source of the probes. The default is fixed.
        progress: Whether to show a bar. By default, at a terminal or in a notebook.
        checkpoint: A folder to save the run's state in, and to resume from if it holds one.
            Only probes are saved, since squared gradients read the data just once.
        checkpoint_every: The products between two saves. By default, one every five minutes.

    Example:
        >>> import jax.numpy as jnp
        >>> A = jnp.diag(jnp.array([1.0, 2.0, 4.0]))
        >>> diagonal(A).value
        Array([1., 2., 4.], dtype=float32)
    """
    A = interface.in_full_range(arguments.operator(A))
    budget, zero = arguments.budget(max_products, _MOST_PRODUCTS, least=2), np.zeros((), A.dtype)
    watch = read_watch(A, "diagonal", budget, progress, checkpoint, checkpoint_every)
    saved, sums = watch.saved_options(), Sums(space_of(A), "entry")

    def estimate(A: Operator, inputs: Inputs) -> Estimate:
        if method := batch_probes.prepare(A, sums, budget, saved):
            return batch_passes.run(method, watch, A, inputs)[0]
        return run(probing.prepare(A, "diagonal", sums, budget, saved), A, inputs, watch=watch)

    samples = _SAMPLES if max_products is None else budget
    bar = watch.bar and Bar("diagonal", None, at_once=progress is True, unit="batches")
    allowance = Allowance(budget, samples, arguments.seed(key), bar.show if bar else None)
    with contextlib.closing(bar) if bar else contextlib.nullcontext():
        outcome = without_probes(A, sums, allowance, saved)
    if outcome is None:
        A = for_probing(A, saved)
        inputs = inputs_for(A, sums, budget, zero, zero, key)
        outcome = derivatives.with_derivative(estimate, derivatives.refused("diagonal"), A, inputs)
        if interface.traits_of(A).is_gram_like():
            value, stderr = _without_negatives(outcome.value, outcome.stderr, outcome.products)
            outcome = outcome._replace(value=value, stderr=stderr)
    ok = _is_finite(outcome.status)
    arguments.warn_of_nan(A, "diagonal met NaN or infinity in a product, so it is NaN.", ok)
    return DiagonalResult(ok, outcome.products, outcome.value, outcome.stderr, space_of(A))


@jit
def _without_negatives(value: Vector, stderr: Vector, products: jax.Array) -> tuple[Vector, Vector]:
    """The errors widen so that two of them cover all that they did, should an entry be negative."""
    # Among millions of entries some are many standard errors off, and more so with few probes.
    errors = 8 + 200 / (products.astype(value[0].dtype) / 2)
    least = 1e-4 * jnp.stack([jnp.abs(piece).max(initial=0) for piece in value]).max()
    pairs = zip(value, stderr, strict=True)
    is_concave = jnp.stack([(x < -errors * error - least).any() for x, error in pairs]).any()
    is_concave |= sum(piece.sum() for piece in value) < 0  # a sum of quadratic forms
    rise = tuple(jnp.where(is_concave, 0, jnp.maximum(-piece, 0)) for piece in value)
    return vectors.add(value, 1, rise), vectors.add(stderr, 0.5, rise)


_is_finite = jit(lambda status: status != Status.NON_FINITE)
