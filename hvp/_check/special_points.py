"""Operations that stand where they have no derivative, or where JAX's derivative is wrong."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hvp._check.promotion import Evaluator
from hvp._compiler.frontend.sources import LineTracker
from hvp._compiler.ir.graph import Equation, bodies
from hvp._compiler.ir.interpreter import Value, arrays_of
from hvp._compiler.ir.primitives import COMPARISONS, CUSTOM_CALLS, PLAIN_CALLS

# Where an operation, or one of its first two derivatives, is not finite.
_SINGULAR: dict[str, tuple[str, Callable[..., jax.Array]]] = {
    "sqrt": ("a square root or norm of zero or less", lambda x: x <= 0),
    "rsqrt": ("an inverse square root of zero or less", lambda x: x <= 0),
    "cbrt": ("a cube root of zero", lambda x: x == 0),
    "log": ("a logarithm of zero or less", lambda x: x <= 0),
    "log1p": ("log1p of -1 or less", lambda x: x <= -1),
    "div": ("a division by zero", lambda x, y: y == 0),
    "pow": ("a fractional power of zero or less", lambda x, y: (x <= 0) & (y % 1 != 0)),
    "acos": ("arccos at or past ±1", lambda x: abs(x) >= 1),
    "asin": ("arcsin at or past ±1", lambda x: abs(x) >= 1),
    "atanh": ("arctanh at or past ±1", lambda x: abs(x) >= 1),
    "atan2": ("arctan2 of (0, 0)", lambda y, x: (x == 0) & (y == 0)),
    "abs": ("abs of a complex zero", lambda x: (x == 0) & jnp.iscomplexobj(x)),
    "exp": ("an exponential that overflows", lambda x: jnp.isinf(jnp.exp(x))),
}
DECOMPOSITIONS = {"eigh": "eigenvalues", "eig": "eigenvalues", "svd": "singular values"}
"""Their derivatives divide by the differences of these values."""


class Site(NamedTuple):
    what: str
    line: str | None  # "file:number"

    @property
    def is_decomposition(self) -> bool:
        return self.what.split()[-1] in DECOMPOSITIONS

    def __str__(self) -> str:
        return self.what if self.line is None else f"{self.what} at {self.line}"


class Counter(LineTracker, Evaluator):
    """Counts the entries of each operation that are special, outside loops and branches.

    With `ties`, special means that a decision is on its edge. Without, that a value is singular.
    """

    def __init__(self, *, ties: bool) -> None:
        self._tests = _ties if ties else _singularities
        # A custom rule may well mend a singularity of the function that it wraps.
        self._entered = PLAIN_CALLS | CUSTOM_CALLS if ties else PLAIN_CALLS
        self.sites: list[Site] = []
        self.counts: list[jax.Array] = []

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        if equation.primitive.name not in self._entered and any(bodies(equation)):
            return Evaluator().step(equation, operands)  # a count cannot leave a loop
        return super().step(equation, operands)

    def visit(self, equation: Equation, operands: list[Value], results: list[Value]) -> None:
        if any(x.marked and jnp.issubdtype(x.array.dtype, jnp.inexact) for x in operands):
            name = equation.primitive.name
            for what, flags in self._tests(name, arrays_of(operands), arrays_of(results)):
                self.sites.append(Site(what, self.line))
                self.counts.append(jnp.count_nonzero(flags))


Flagged = Iterator[tuple[str, jax.Array]]


def _singularities(
    name: str, operands: Sequence[jax.Array], results: Sequence[jax.Array]
) -> Flagged:
    if name in _SINGULAR and jnp.issubdtype(results[0].dtype, jnp.floating):
        what, is_singular = _SINGULAR[name]
        yield what, is_singular(*operands)
    if name in DECOMPOSITIONS:
        values = min(results, key=jnp.ndim)
        gaps = abs(values[..., :, None] - values[..., None, :])
        largest = jnp.max(abs(values), axis=-1, keepdims=True, initial=0)[..., None]
        is_close = gaps <= float(jnp.finfo(gaps.dtype).eps) ** 0.5 * largest
        yield f"repeated {DECOMPOSITIONS[name]} in {name}", is_close.sum(-1) > 1


def _ties(name: str, operands: Sequence[jax.Array], results: Sequence[jax.Array]) -> Flagged:
    if name in ("abs", "sign"):
        yield f"{name} of zero", operands[0] == 0
    elif name in ("max", "min"):
        yield f"a tie in {name}", operands[0] == operands[1]
    elif name in COMPARISONS:
        what = f"a comparison ({name}), as in jnp.where,"
        yield what, operands[0] == operands[1]
        yield what, results[0]  # for a guard with a threshold, such as norm < 1e-8
