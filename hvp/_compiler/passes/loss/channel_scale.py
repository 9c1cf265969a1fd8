"""A scale for each channel after a convolution (BatchNorm in evaluation), moved into the kernel.

(conv(x, w) + b)·s = conv(x, w·s) + b·s. The derivatives in s then come from the kernel's, and the
convolution's output is neither kept nor read again.
"""

import jax
from jax import lax

from hvp._compiler.ir.graph import Equation, size_of
from hvp._compiler.ir.interpreter import bind
from hvp._compiler.ir.patterns import Match, Matcher, Pattern, View, named, one_of, op, repeated
from hvp._compiler.passes.loss.substitution import PatternRule, Substitute, Values


def _with_offset(inner: Pattern) -> Pattern:
    image = named("image", inner)
    return one_of(op("add", image, named("plus")), op("sub", image, named("minus")))


_SCALED = op(
    "mul", named("image", repeated(_with_offset, op("conv_general_dilated"))), named("scale")
)


def move_channel_scale(matcher: Matcher, equation: Equation) -> Substitute | None:
    for match in matcher.matches(_SCALED, equation.outvars[0]):
        # With a second reader (BatchNorm in training) the convolution would run twice.
        is_private = all(map(matcher.has_one_reader, match.all("image")))
        if is_private and (axes := _channel_axes(match)) is not None:
            return _moved(match, axes)
    return None


def _channel_axes(match: Match) -> list[int] | None:
    """The channel axis of each offset and then of the scale, if they vary along no other."""
    images, vectors = match.all("image")[::-1], match.all("plus", "minus", "scale")
    convolution = images[0].equation
    out, axis = convolution.outvars[0].aval, convolution.params["dimension_numbers"].out_spec[1]
    atoms = [convolution.invars[1], *(vector.atom for vector in vectors)]
    if out.sharding.mesh.explicit_axes or any(atom.aval.dtype != out.dtype for atom in atoms):
        return None
    axes = []
    for image, vector in zip(images, vectors, strict=True):
        axis = image.strides.place_of(image.source.aval.shape, axis)
        if axis is None or not vector.atom.aval.ndim or size_of(image.atom) != out.size:
            return None
        others = (other for other in range(vector.atom.aval.ndim) if other != axis)
        is_whole = vector.atom.aval.shape[axis] == image.strides.shape[axis]
        if not is_whole or not vector.strides.is_constant_along(others):
            return None
        axes.append(axis)
    return axes


def _moved(match: Match, axes: list[int]) -> Substitute:
    images = match.all("image")[::-1]
    convolution = images[0].equation
    numbers = convolution.params["dimension_numbers"]
    parts = [(name, view) for name, view in match.parts if name != "image"]

    def compute(values: Values) -> jax.Array:
        *offsets, scale = (
            -_along(values, view, axis) if name == "minus" else _along(values, view, axis)
            for (name, view), axis in zip(parts, axes, strict=True)
        )
        image, kernel = (values[atom] for atom in convolution.invars)
        kernel = kernel * lax.broadcast_in_dim(scale, kernel.shape, (numbers.rhs_spec[0],))
        (result,) = bind(convolution, [image, kernel])
        if offsets:
            others = [axis for axis in range(result.ndim) if axis != numbers.out_spec[1]]
            result = result + lax.expand_dims(sum(offsets[1:], offsets[0]) * scale, others)
        for view in images:
            result = view.arrange(result)
        return result

    return Substitute("channel scale moved into its conv kernel", compute)


def _along(values: Values, view: View, axis: int) -> jax.Array:
    """One line of an array that is constant along its other axes."""
    array = values[view.atom]
    line = [extent if other == axis else 1 for other, extent in enumerate(array.shape)]
    return (array if array.size == line[axis] else lax.slice(array, [0] * len(line), line)).ravel()


RULES = (PatternRule(("mul",), move_channel_scale),)
