"""`influence`, and its result, whose solutions can score more training examples."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from hvp._influence.run import Run
from hvp._influence.scoring import Scorer, Tally, is_sound, merged
from hvp._influence.solving import System
from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._params import packing
from hvp._params.forms import ArrayForm
from hvp._params.selection import space_of
from hvp._params.space import Space, Vector
from hvp._params.trees import take_apart
from hvp._params.vectors import only_row
from hvp._results.archive import FilePath
from hvp._results.base import Result, to_host
from hvp._runtime.caches import jit
from hvp._runtime.types import Array, Function, Key, PyTree, Scalar
from hvp._runtime.xla import is_top_level
from hvp._solvers import linear
from hvp._solvers.core import arguments
from hvp._solvers.core.watch import read_watch


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class InfluenceResult(Result):
    """`scores[i, j]` is the slope of test example i's loss in the weight of training example j.

    With `top`, it is that of training example `indices[i, j]`. If `losses` gives a loss for each
    token, `scores` has a last axis for those. `residual`, `converged` and `status` are those of the
    solves, one for each test example.

    With tokens, `scores` is (test, top, tokens) for `top`, and (train, tokens) for `test="self"`.
    `ok` says that every solve converged and every score is finite.
    """

    _kind = "influence"
    _special = ("indices", "_block", "_space")

    scores: jax.Array
    residual: jax.Array
    converged: jax.Array
    status: jax.Array
    indices: jax.Array | None = None
    _block: Vector | None = None
    _space: Space | None = field(default=None, metadata={"static": True})

    @property
    def solutions(self) -> jax.Array | None:
        """(A + damping·I)⁻¹·∇ℓ(testᵢ) as the columns of an array, or None if they were not kept."""
        if self._block is None or self._space is None:
            return None
        return self._space.from_vector(arguments.on_device(self._block), ArrayForm.BLOCK)

    def score(
        self,
        losses: Function,
        params: PyTree,
        train: PyTree,
        *,
        top: int | None = None,
        batch_size: int = 256,
        progress: bool | None = None,
    ) -> "InfluenceResult":
        """The result for other training examples, from the kept solutions and with no solve.

        The arguments are those of `influence`, and `params` must be the same as there.
        """
        if self._block is None or (space := self._space) is None:
            raise ValueError("This result has no solutions. Pass keep_solutions=True to influence.")
        scorer = Scorer(
            losses,
            params,
            train,
            lambda _: space,
            top=top,
            batch_size=batch_size,
            progress=progress,
        )
        block, residual, converged, none = arguments.on_device(
            (self._block, self.residual, self.converged, np.int32(0)), space
        )
        with contextlib.closing(scorer):
            scores = scorer.score(block, Tally(space, scorer.top))
        ok = all_hold(converged, is_sound(scores, residual))
        return replace(self, ok=ok, products=none, scores=scores.values, indices=scores.indices)

    def _pack(self) -> dict[str, Any]:
        kept = packing.pack_block("solutions", self._block, self._space) if self._space else {}
        return kept | ({} if self.indices is None else {"indices": to_host(self.indices)})

    @classmethod
    def _unpack(cls, saved: dict[str, Any]) -> dict[str, Any]:
        kept = packing.unpack_block("solutions", saved) if "solutions" in saved else {}
        return kept | {"indices": saved.get("indices")}


all_hold = jit(lambda flags, flag: flags.all() & flag)


def influence(
    A: Operator | Array,
    losses: Callable[[PyTree, PyTree], jax.Array],
    params: PyTree,
    train: PyTree,
    test: PyTree,
    *,
    damping: Scalar | PyTree,
    test_losses: Callable[[PyTree, PyTree], jax.Array] | None = None,
    top: int | None = None,
    keep_solutions: bool = False,
    tol: Scalar | None = None,
    max_products: int | None = None,
    preconditioner: Operator | Array | None = None,
    batch_size: int = 256,
    block_size: int | None = None,
    key: Key | None = None,
    progress: bool | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int | None = None,
) -> InfluenceResult:
    """scores[i, j] = −∇ℓ(testᵢ)ᵀ·(A + damping·I)⁻¹·∇ℓ(trainⱼ).

    This is the influence function of Koh and Liang, "Understanding Black-box Predictions via
    Influence Functions" (ICML 2017). If A is the Hessian of the mean loss of N examples at its
    minimum, leaving example j out changes test loss i by about −scores[i, j] / N. So a helpful
    example has a negative score.

    Each test example takes one `minres` solve, so the system may be indefinite. A `KFAC` needs no
    solve, but serves better as the preconditioner of the exact matrix.

    Args:
        A: An `Operator` at `params`, whose `wrt` applies, or a matrix over all of params.
        losses: `losses(params, batch)` gives one loss an example. No example's loss may depend on
            the others in its batch. If it returns the shape (examples, tokens), the scores are
            (test, train, tokens), and add up over the tokens to those of the summed loss. Batches
            with fewer tokens than the longest are filled up with zeros.
        train, test: Each is one batch, a list of batches, or a loader that keeps its order. A
            batch is an array, or a tuple, list or mapping of arrays, with examples along the first
            axis. So `[x, y]` is one batch, and `[(x1,), (x2,)]` is two. With `test="self"`,
            `scores[j]` is the influence of training example j on its own loss.
        damping: Added to the diagonal: a number, or anything else that `A.shift` takes.
        test_losses: What is measured on the test examples, if not `losses`. It is called as that
            is. A test example's tokens are always summed.
        top: Keep only so many training examples for each test example, those whose scores are
            largest in magnitude first. `.indices` says which they are. Tokens count by their sum.
        keep_solutions: Whether the result holds the solutions, for its method `score`.
        tol, max_products, key: For each solve, as for `minres`.
        preconditioner: An `Operator` or a matrix, as for `minres`.
        batch_size: The most training examples in one step of a pass.
        block_size: The most test examples that are solved and scored together. By default up to
            64 are solved and 256 scored, if they fit.
        progress: Whether to show a bar. By default, at a terminal or in a notebook.
        checkpoint: A folder to save the run's state in, and to resume from if it holds one.
        checkpoint_every: The products and examples between two saves. By default, one save every
            five minutes.

    Example:
        >>> import jax.numpy as jnp
        >>> losses = lambda w, x: (x - w[0]) ** 2 / 2
        >>> train, test = jnp.array([-1.0, 1.0]), jnp.array([3.0])
        >>> influence(jnp.eye(1), losses, jnp.zeros(1), train, test, damping=0.0).scores
        Array([[ 3., -3.]], dtype=float32)
    """
    A = arguments.operator(A)
    if not (A.traceable or is_top_level()):
        raise TypeError(
            "This operator's products run on the host (A.traceable is False), so influence cannot "
            "use it under jit, vmap or grad. Call it outside them."
        )
    if checkpoint is not None and not is_top_level():
        raise TypeError("A checkpoint is written from the host, so call influence outside jit.")
    if isinstance(test, str) and test != "self":
        raise ValueError(f'test must be examples or "self", but is {test!r}.')
    arguments.seed(key)
    tol, keeps = arguments.tolerance(tol, A), arguments.flag(keep_solutions, "keep_solutions")
    limit = None if max_products is None else arguments.budget(max_products, 0)
    M = None if preconditioner is None else arguments.operator(preconditioner, "preconditioner")
    width = None if block_size is None else arguments.count(block_size, "block_size")
    watch = read_watch(A, "minres", None, progress, checkpoint, checkpoint_every)
    read_space = functools.partial(_space, A)
    scorer = Scorer(
        losses,
        params,
        train,
        read_space,
        top=top,
        batch_size=batch_size,
        progress=progress,
        test_losses=test_losses,
        is_self=isinstance(test, str),
    )
    space, tests = scorer.space, scorer.tests(test)
    system = System(A, space, damping, tol, limit, M)
    solved, scores = Run(system, scorer, tests, width, keeps, watch).to_the_end()

    products, residual, converged, status, solutions, own_overlaps = solved
    ok = _all(converged)
    linear.report("influence", A, (ok, status, residual, tol), None, M)
    if scores is None:
        first = arguments.on_device(np.int32(0), space)
        scores, worst = _own_scores(own_overlaps, residual, first, scorer.top)
        ok, (values, indices) = all_hold(converged, is_sound(scores, worst)), only_row(scores[:2])
    else:
        values, indices, ok = *scores[:2], all_hold(converged, is_sound(scores, residual))
    kept = (solutions, space) if keeps else (None, None)
    return InfluenceResult(ok, products, values, residual, converged, status, indices, *kept)


_all = jit(lambda flags: flags.all())


@functools.partial(jit, static_argnums=3)
def _own_scores(
    overlaps: jax.Array, residual: jax.Array, first: jax.Array, top: int | None
) -> PyTree:
    """As the one row of scores that a single solve would give, with the worst residual."""
    return merged(None, overlaps[:, None], first, top), residual.max(keepdims=True)


def _space(A: Operator, params: PyTree) -> Space:
    """A's own, unless that is of plain arrays and so knows nothing of the parameters."""
    if [(s.path, s.shape) for s in interface.space_of(A).segments] != [("", A.shape[:1])]:
        return interface.space_of(A)
    space = space_of(*take_apart(params), wrt=None)
    if space.size != A.shape[0]:
        raise ValueError(
            f"A has shape {A.shape}, but {space.size} entries of params count. Pass the params "
            "that A was built from."
        )
    return interface.space_of(A) if space.segments == interface.space_of(A).segments else space
