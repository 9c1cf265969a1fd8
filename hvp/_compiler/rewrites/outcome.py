"""What a rewrite gives back, and how a vector of channels is recognized."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hvp._compiler.graph import Atom, Equation


class Outcome(NamedTuple):
    result: Any
    description: str
    plus_bias: Callable[[Any], Any] | None = None  # a better way to add a bias to a convolution


def is_channel_vector(atom: Atom, convolution: Equation) -> bool:
    """Whether `atom` has one entry for each of a convolution's output channels."""
    out, channel = convolution.outvars[0].aval, convolution.params["dimension_numbers"].out_spec[1]
    shape = tuple(extent if axis == channel else 1 for axis, extent in enumerate(out.shape))
    is_plain = not out.sharding.mesh.explicit_axes
    return is_plain and (atom.aval.shape, atom.aval.dtype) == (shape, out.dtype)
