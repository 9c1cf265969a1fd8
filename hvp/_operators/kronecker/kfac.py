"""`KFAC`: building it, its closed forms, and its saved file."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.options import Curvature, Options
from hvp._operators.base import Operator
from hvp._operators.kronecker.building import Builder
from hvp._operators.kronecker.eigenbasis import _InEigenbasis, commuting, singular
from hvp._operators.kronecker.factors import LayerFactors, Spectra, by_name
from hvp._operators.kronecker.plan import KroneckerPlan
from hvp._operators.kronecker.tasks import Settings
from hvp._operators.kronecker.views import View
from hvp._operators.traits import Traits
from hvp._params import packing
from hvp._params.diagonals import is_diagonal, read_diagonal
from hvp._params.space import Space, Vector
from hvp._params.trees import show_path
from hvp._problems.batches.problem import Data
from hvp._problems.direct import Direct
from hvp._problems.frameworks import problem_of
from hvp._problems.options import read_options, require_choice
from hvp._problems.protocol import NotCompiled
from hvp._results import archive
from hvp._results.base import register_kind, to_host
from hvp._runtime import processes, scalars
from hvp._runtime.caches import jit
from hvp._runtime.types import Function, Key, PyTree, Scalar, Wrt
from hvp._runtime.xla import is_top_level, is_traced

Precision = Literal["auto", "highest", "mixed"]


class KFAC(_InEigenbasis):
    """An approximation of `GaussNewton` with one block A ⊗ G for each layer.

    A is the mean outer product of the layer's inputs, and G that of the slopes at its outputs, as
    in Martens and Grosse, "Optimizing neural networks with Kronecker-factored approximate
    curvature" (2015). Each token or position counts as one more input. Layers are found in the
    traced graph. All other entries get the diagonal of the Gauss-Newton matrix; print `.plan`.

    Args:
        forward, criterion, params, *args, wrt, has_aux: As for `GaussNewton`. The criterion must
            be convex in the outputs.
        corrected: Whether a second pass sets the eigenvalues to the best ones for these
            eigenvectors. That is EKFAC, from George, Laurent, Bouthillier, Ballas and Vincent,
            "Fast approximate natural gradient descent in a Kronecker-factored eigenbasis" (2018).
        samples: The backward passes that sample the criterion's curvature. By default it is taken
            exactly up to 16 outputs an example, and for more if that is cheap. Otherwise the
            fewer rows the data have, the more samples they get, and from 2,000 rows on just one.
        largest_factor: A factor with more rows than this is kept as its diagonal.
        precision: "auto" and "mixed" run the passes on tensor cores, and "highest" in true float32.
        key: The source of the samples. The default is fixed.

    Example:
        >>> import jax.numpy as jnp
        >>> x = jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> K = KFAC(lambda w: x @ w, lambda out: jnp.sum(out**2) / 2, jnp.ones((2, 1)))
        >>> [round(entry, 3) for entry in (K.inverse(damping=1.0) @ jnp.ones(2)).tolist()]
        [0.5, 0.2]
    """

    def __init__(
        self,
        forward: Function,
        criterion: Function,
        params: PyTree,
        *args: Any,
        corrected: bool = True,
        samples: int | None = None,
        wrt: Wrt = None,
        largest_factor: int = 8192,
        precision: Precision = "auto",
        has_aux: bool = False,
        key: Key | None = None,
    ) -> None:
        functions, options = {"forward": forward, "criterion": criterion}, _options(has_aux)
        build = self._builder(corrected, samples, largest_factor, precision, key)
        with _refusing_untranslated():
            build(problem_of(functions, params, wrt, options).on_batch(args, Direct.of))

    @classmethod
    def from_batches(
        cls,
        forward: Function,
        criterion: Function,
        params: PyTree,
        batches: Iterable[PyTree],
        *,
        args: Sequence[Any] = (),
        reduction: Literal["mean", "sum"] = "mean",
        weight: Callable[[PyTree], Scalar] | None = None,
        sharding: jax.NamedSharding | None = None,
        corrected: bool = True,
        samples: int | None = None,
        wrt: Wrt = None,
        largest_factor: int = 8192,
        precision: Precision = "auto",
        has_aux: bool = False,
        key: Key | None = None,
    ) -> Self:
        """Of `GaussNewton.from_batches`. It reads the batches twice, or once if not `corrected`.

        It reads them once more if they turn out to have few rows that are not masked.
        """
        functions, options = {"forward": forward, "criterion": criterion}, _options(has_aux)
        self = cls.__new__(cls)
        build = self._builder(corrected, samples, largest_factor, precision, key)
        data = Data(batches, args, reduction, weight, sharding, must_compile=True)
        problem = problem_of(functions, params, wrt, options)
        with _refusing_untranslated(), data.batches.explaining():
            build(problem.over_batches(data, lambda x, own: Direct(x.calls, x.is_mean, own)))
        return self

    def _builder(
        self, corrected: bool, samples: int | None, largest: int, precision: str, key: Key | None
    ) -> Callable[[Direct], None]:
        """Checks the options, before any long work."""
        if not is_top_level():
            raise TypeError(
                "KFAC cannot be built under jit, vmap or grad. Build it outside them, and pass it "
                "in: its passes are compiled anyway."
            )
        require_choice(precision, "precision", ("auto", "highest", "mixed"))
        settings = Settings(
            None if samples is None else scalars.count(samples, "samples"),
            scalars.count(largest, "largest_factor"),
            is_rounded=precision != "highest",
        )
        corrected, seed = scalars.flag(corrected, "corrected"), scalars.seed(key)

        def build(direct: Direct) -> None:
            found = Builder(direct, settings, seed).build(corrected)
            views = tuple(layer.view for layer in found.layers)
            _InEigenbasis.__init__(self, found.space, views, found.bases, found.eigenvalues)
            self._plan = found.plan
            self._spectra: Sequence[Spectra | None] = found.spectra

        return build

    @property
    def plan(self) -> KroneckerPlan:
        """How each leaf is treated. Print it."""
        return self._plan

    @property
    def factors(self) -> dict[str, LayerFactors]:
        """By the path of its leaf, each layer that has Kronecker factors.

        An entry has the factors `.inputs` and `.outputs`, their eigenvectors `.input_vectors` and
        `.output_vectors`, the layer's `.eigenvalues`, and its entries' `.indices` in the leaf at
        `.path`. Plain KFAC's block is `kron(inputs, outputs)`. Heads, experts, groups and a scan's
        steps add a leading axis to every array. A factor above `largest_factor` is a vector, and
        its eigenvectors are None.
        """
        parts = zip(self._views, self._bases, self._spectra, strict=True)
        layers = sorted(parts, key=lambda layer: layer[0].segment)
        return by_name([LayerFactors(self._space, *x, self._eigenvalues) for x in layers])

    def power(self, p: Scalar, *, damping: Scalar | PyTree = 0.0) -> Operator:
        """(K + damping)ᵖ. A diagonal damping, as for `shift`, must be constant on each layer."""
        exponent = scalars.real(p, "p", self.dtype)
        values = self._damped(damping, must_be_positive=exponent < 0)
        powers = _power(self._space, values, jax.device_put(exponent))
        return _InEigenbasis(self._space, self._views, self._bases, powers)

    def inverse(self, *, damping: Scalar | PyTree = 0.0) -> Operator:
        """(K + damping)⁻¹, which is also a preconditioner for the exact matrix."""
        return self.power(-1, damping=damping)

    def logdet(self, *, damping: Scalar | PyTree = 0.0) -> jax.Array:
        """log det(K + damping). It can be differentiated in `damping`."""
        return _sum_of_logarithms(self._damped(damping, must_be_positive=True))

    def _traits(self) -> Traits:
        return super()._traits()._replace(damped_inverse=lambda x: self.inverse(damping=x))

    def _damped(self, damping: PyTree, must_be_positive: Any) -> Vector:
        """The eigenvalues. Under jit, what would be refused is NaN."""
        space = self._space
        if is_diagonal(damping):
            shifts = read_diagonal(space, damping, "damping")
            commutes = commuting(space, self._views, self._bases, shifts)
            if not is_traced(commutes) and not (flags := processes.to_host(commutes)).all():
                path = space.segments[self._views[int(np.argmin(flags))].segment].path
                raise ValueError(
                    f"damping varies within {show_path(path)}, but KFAC has closed forms only for "
                    "one number a layer. Use cg, funm or logdet with this damping."
                )
        else:
            shift = jax.device_put(scalars.real(damping, "damping", self.dtype))
            shifts, commutes = (shift,) * len(self._eigenvalues), None
        zeros = singular(space, self._views, self._bases, self._eigenvalues, shifts)
        refuses_zeros = jax.device_put(must_be_positive)
        values, least = _shifted(space, self._eigenvalues, shifts, commutes, zeros, refuses_zeros)
        if is_traced(least):
            return values
        if (least := processes.to_host(least)) < 0:
            raise ValueError(
                f"KFAC plus this damping has the eigenvalue {least:.3g}. Raise damping."
            )
        if (
            not is_traced(refuses_zeros)
            and must_be_positive
            and (flags := processes.to_host(zeros)).any()
        ):
            path = space.segments[int(np.argmax(flags))].path
            raise ValueError(
                f"KFAC plus this damping is singular: in {show_path(path)} it has an eigenvalue "
                "that is zero up to rounding. Raise damping."
            )
        return values

    def save(self, path: archive.FilePath) -> None:
        """Write an `.npz` file at exactly this path, atomically. `load` reads it."""
        if is_traced(self._eigenvalues[0]):
            raise TypeError("Cannot save a KFAC under jit or grad.")
        entries = packing.pack_space(self._space) | {
            "eigenvalues": packing.flat_on_host(self._eigenvalues, self._space),
            "layers": [[view.segment, view.shape, view.moves] for view in self._views],
            "plan": [self._plan.summary, self._plan.leaves],
        }
        for name, pairs in (("basis", self._bases), ("spectrum", self._spectra)):
            for number, pair in enumerate(pairs):
                entries |= {f"{name}.{number}.{i}": to_host(x) for i, x in enumerate(pair or ())}
        if processes.is_first() or not processes.is_global(self):
            archive.write(path, "kfac", entries)


def _restore(saved: dict[str, Any]) -> KFAC:
    space, self = packing.unpack_space(saved), KFAC.__new__(KFAC)
    views = tuple(
        View(segment, space.segments[segment].shape, shape, moves)
        for segment, shape, moves in _as_tuples(saved["layers"])
    )
    bases = [(saved[f"basis.{i}.0"], saved[f"basis.{i}.1"]) for i in range(len(views))]
    if saved["eigenvalues"].shape != (space.size,):
        raise ValueError(f"{saved['eigenvalues'].shape} eigenvalues, for {space.size} entries")
    _InEigenbasis.__init__(self, space, views, *jax.device_put((bases, (saved["eigenvalues"],))))
    self._plan = KroneckerPlan(*_as_tuples(saved["plan"]))
    self._spectra = [_saved_spectra(saved, number, view) for number, view in enumerate(views)]
    # This raises if the parts do not fit.
    jax.eval_shape(lambda vector: self._apply(vector, False), self._eigenvalues)
    return self


def _saved_spectra(saved: dict[str, Any], number: int, view: View) -> Spectra | None:
    """The first release did not save them."""
    if f"spectrum.{number}.0" not in saved:
        return None
    groups, *sizes = view.shape
    pair = (saved[f"spectrum.{number}.{i}"].reshape(groups, size) for i, size in enumerate(sizes))
    return jax.device_put(tuple(pair))


register_kind("kfac", _restore)


def _as_tuples(item: Any) -> Any:
    return tuple(map(_as_tuples, item)) if isinstance(item, list) else item


@contextlib.contextmanager
def _refusing_untranslated() -> Iterator[None]:
    try:
        yield
    except NotCompiled as reason:
        raise TypeError(
            f"KFAC needs the module translated to JAX, which fails because {reason}."
        ) from None


def _options(has_aux: bool) -> Options:
    return read_options(Curvature.GAUSS_NEWTON, "highest", None, has_aux)


def _or_ones(space: Space, values: Vector) -> Vector:
    """With ones in place of the zeros that pad a vector where no entry counts."""
    counts = space.masked(tuple(map(jnp.ones_like, values)))
    return tuple(jnp.where(count > 0, x, 1) for count, x in zip(counts, values, strict=True))


@functools.partial(jit, static_argnums=0)
def _shifted(
    space: Space,
    eigenvalues: Vector,
    shifts: Vector,
    commutes: jax.Array | None,
    zeros: jax.Array,
    refuses_zeros: jax.Array,
) -> tuple[Vector, jax.Array]:
    values = _or_ones(space, tuple(map(jnp.add, eigenvalues, shifts)))
    least = jnp.stack([piece.min() for piece in values]).min()
    is_valid = (least >= 0) & (commutes is None or commutes.all()) & ~(refuses_zeros & zeros.any())
    return tuple(piece * jnp.where(is_valid, 1, jnp.nan) for piece in values), least


@functools.partial(jit, static_argnums=0)
def _power(space: Space, values: Vector, exponent: jax.Array) -> Vector:
    return space.masked(tuple(piece**exponent for piece in values))


@jit
def _sum_of_logarithms(values: Vector) -> jax.Array:
    return jnp.stack([jnp.log(piece).sum() for piece in values]).sum()
