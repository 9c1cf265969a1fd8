"""What operators and workflows ask of a loss with its parameters, whatever it is written in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax

from hvp._compiler.frontend.call import Call
from hvp._compiler.frontend.written import Reading
from hvp._compiler.options import Options
from hvp._compiler.plan.report import Plan
from hvp._params.space import Space, Vector
from hvp._problems.batches.examples import Examples
from hvp._problems.batches.problem import BatchProblem, Data
from hvp._problems.contents import Ledger
from hvp._results.checkpoints import Contents
from hvp._runtime.types import Function, PyTree, Wrt


class Evidence(NamedTuple):
    """What compiled code computes, by which a translation is compared with its original."""

    values: Sequence[Any]  # each batch's loss, in the order read, or the outputs of a Jacobian
    gradient: Vector  # for a Jacobian, that of the outputs weighted by `output_weights`
    is_rounded: bool  # whether matmuls in TF32 went into these two
    products: Iterable[tuple[float, Callable[[Vector], Vector]]] = ()  # with errors, best last
    vouch: Callable[[], None] = lambda: None  # to be called if the first of those always agreed


class Built(Protocol):
    def evidence(self) -> Evidence: ...


Result = TypeVar("Result", bound=Built)


class Host(Protocol):
    """A curvature matrix whose products another framework computes. It is a snapshot."""

    space: Space
    plan: Plan
    value: jax.Array  # for a Jacobian, the flat outputs
    gradient: Vector
    batch_count: int | None  # None unless it is over batches
    total_weight: float  # of its terms
    keeps_order: bool
    has_hooks: bool  # which change gradients, and so may cost it its symmetry

    def multiply(self, vector: Vector) -> Vector:
        """The product, if it is on one batch."""

    def terms(self, sample: int | None) -> Iterator[tuple[float, Callable[[Vector], Vector]]]:
        """The weight w_b and the product with H_b, where H = Σ w_b·H_b, for each batch of a pass.

        With `sample`, it gives at most so many batches that are at hand.
        """

    def pull_back(self, flat: jax.Array) -> Vector:
        """The product with the transpose of a Jacobian."""

    def contents(self) -> Contents:
        """What it consists of, for a checkpoint. Over batches, this takes a pass."""


class NotCompiled(Exception):
    """A problem cannot or shall not run as JAX. `host` then builds its own framework's matrix."""

    def __init__(self, reason: str, host: Callable[..., Host]) -> None:
        """`reason` ends a sentence after "because". `host` warns of it, unless `warns=False`."""
        super().__init__(reason)
        self.host = host


class RandomLoss(ValueError):
    remedy = "Call model.eval() to turn dropout off, or draw them first and pass them as arguments."

    def __init__(self, function: object, modules: Iterable[Any]) -> None:
        self.modules = set(modules)  # those in whose own code numbers were drawn
        self.problem = f"The loss draws random numbers ({function}), so it has no one Hessian."
        super().__init__(f"{self.problem} {self.remedy}")


class NoSecondDerivative(TypeError):
    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.remedy = (
            "Write that step with other operations of PyTorch's, or pass "
            "method='finite_difference' to hvp or Hessian, which is less accurate."
        )
        super().__init__(f"{problem} {self.remedy}")


class InJax(NamedTuple):
    """A call of the first function, as a user of JAX would have written it."""

    function: Function
    params: PyTree
    args: tuple[Any, ...]
    wrt: Wrt
    options: Options


class Gradients(Protocol):
    """The gradients of single examples, and their inner products with vectors.

    If the losses have a second axis, for tokens, an example's gradient is that of their sum.
    """

    space: Space
    has_tokens: bool  # which is known after `check`
    is_narrow: bool  # whether the losses are written in 16 bits, which is known then too
    widens: bool  # whether 16 bits are computed in float32; it may change until the first gradient

    @property
    def losses(self) -> Callable[[PyTree], jax.Array] | None:
        """The losses of a batch, if JAX can trace them."""

    def check(self, examples: Examples, most: int) -> None:
        """Raise now what would otherwise be raised only after the first solves."""

    def reading(self, examples: Examples, ledger: Ledger) -> Reading:
        """What the losses of this batch are, for a checkpoint."""

    def gradients(self, examples: Examples, size: int) -> Function:
        """From the arrays of a chunk to the block of its examples' gradients."""

    def overlaps(self, examples: Examples, size: int, block: Vector) -> Function:
        """From a block and a chunk's arrays to the losses, and ∇ℓⱼᵀ·blockᵢ at [j, i, token]."""


class Problem(Protocol):
    """The caller's functions and parameters.

    What a method returns is the caller's own function on these very values. Where that takes a
    translation, `build` may be called several times, and the first three may raise `NotCompiled`.
    """

    def on_batch(self, args: Sequence[Any], build: Callable[[Call, Options], Result]) -> Result: ...

    def over_batches(
        self, data: Data, build: Callable[[BatchProblem, Options], Result]
    ) -> Result: ...

    def in_jax(self, args: Sequence[Any]) -> InJax: ...

    def example_gradients(self, read_space: Callable[[PyTree], Space]) -> Gradients:
        """`read_space` gives the entries that count, from a tree of the parameters."""

    @property
    def space(self) -> Space: ...


def output_weights(positions: Any) -> Any:
    """Uneven weights for a Jacobian's outputs. It takes the integers of any array library."""
    return positions % 97 * 37 % 97 + 50
