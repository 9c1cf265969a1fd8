"""What every form of attention is given.

Each array has the same leading axes (batch, heads and so on), and then two more. Queries have the
full leading axes. The others may have length 1 there, as the keys of grouped heads do.

The forms do not normalize. With E = exp(scores − shift), and each row's largest entry, its
*winner*, left out, they give the sums U = E·V and n = rowsum(E) and their derivatives.

Masks and bias are a formula, which can be evaluated on any tile of the scores. Its *leaves* are
arrays that broadcast against the scores. A causal mask has two, the positions of the queries and of
the keys, so it takes no memory in the square of the length.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

Formula = tuple[Any, ...]
"""("leaf", position), ("constant", value, dtype), ("convert", formula, dtype), or an operation's
name and its operands. The dtype "real" is that of the scores."""

OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    **{
        name: getattr(lax, name)
        for name in "add sub mul div neg abs max min eq ne lt le gt ge".split()
    },
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "not": lax.bitwise_not,
    "select_n": lax.select_n,
}

ALWAYS: Formula = ("constant", True, "bool")
ZERO: Formula = ("constant", 0.0, "real")
HIDDEN: Formula = ("constant", -float("inf"), "real")


class Mask(NamedTuple):
    """The scores become where(keep, scores, 0) + bias."""

    keep: Formula = ALWAYS
    bias: Formula = ZERO

    def at(self, leaves: Sequence[jax.Array], like: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`keep` and `bias`, from leaves that have the shape of the scores `like`."""

        def value(formula: Formula) -> jax.Array:
            name, *operands = formula
            if name == "leaf":
                return leaves[operands[0]]
            if name not in ("constant", "convert"):
                return OPERATIONS[name](*map(value, operands))
            dtype = like.dtype if operands[1] == "real" else operands[1]
            if name == "constant":
                return jnp.full(like.shape, operands[0], dtype)
            array = value(operands[0])
            return array != 0 if dtype == "bool" else array.astype(dtype)

        return value(self.keep), value(self.bias)

    def spread(self, leaves: Sequence[jax.Array], like: jax.Array) -> tuple[jax.Array, jax.Array]:
        """As `at`, for leaves that broadcast against `like`."""
        shape = jnp.broadcast_shapes(like.shape, *(leaf.shape for leaf in leaves))
        leaves = [jnp.broadcast_to(leaf, shape) for leaf in leaves]
        return self.at(leaves, jnp.broadcast_to(like, shape))


Arrays = Sequence[jax.Array]
Named = Mapping[str, jax.Array]


class Form(NamedTuple):
    mask: Mask
    rows: int  # in a block of the plain form
    is_fused: bool  # whether the kernels serve, at any precision but the highest


class Weights(NamedTuple):
    """All that E depends on, apart from the queries and keys. It has no derivative."""

    winner: jax.Array
    shift: jax.Array
    top: jax.Array  # each row's largest bias, which is taken off first since it can be −1e30
    spans: Arrays  # the tiles that a kernel visits, by query and by key; none without kernels
    leaves: Arrays

    @staticmethod
    def of(arrays: Sequence[Any], form: Form) -> "Weights":
        stop = 5 if form.is_fused else 3
        return Weights(arrays[0], arrays[1], arrays[2], arrays[3:stop], arrays[stop:])
