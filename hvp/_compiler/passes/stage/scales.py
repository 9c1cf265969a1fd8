"""Which tensors of a product are held in float16, and the power-of-two scale of each."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.config import Thresholds
from hvp._compiler.ir.calls import is_block
from hvp._compiler.ir.graph import Atom, Equation, size_of, variables
from hvp._compiler.ir.primitives import MATMULS, VIEWS, viewed

_VOCABULARY = 2**14  # the least axis that is taken for one
_HEADROOM = 3  # bits, for the residuals of other batches


class Scope(NamedTuple):
    """What the scales of one block depend on, apart from magnitudes. The rest is a scope too."""

    is_tangent: tuple[bool, ...]  # for each root
    operands: tuple[tuple[int, ...], ...]  # for each matmul, the places of its two roots
    has_half_result: tuple[bool, ...]

    @property
    def magnitude_count(self) -> int:
        """There is one for each root, and then one for each matmul's result."""
        return len(self.is_tangent) + len(self.operands)

    @property
    def scale_count(self) -> int:
        return len(self.is_tangent) + self.magnitude_count


class Scaling(NamedTuple):
    """Magnitudes and scales are flat arrays, with one stretch for each call of each scope."""

    scopes: tuple[tuple[Scope, int], ...]  # with the numbers of their calls
    vector_size: int
    is_shared: bool = False  # with other batches, whose products are tested for overflow

    @property
    def magnitude_count(self) -> int:
        return sum(scope.magnitude_count * calls for scope, calls in self.scopes)

    @property
    def scale_count(self) -> int:
        return sum(scope.scale_count * calls for scope, calls in self.scopes)


class Sites(NamedTuple):
    """A *root* is a value before any reshaping or transposing. Its views share its scale."""

    producers: dict[Atom, Equation]
    roots: dict[Atom, int]  # each with its place among the scales
    root_of: dict[Atom, Atom]  # for the roots, and their views on the way to a reader
    matmuls: dict[Atom, int]  # by result
    scope: Scope
    factors: set[Atom]  # the results of products of a tangent and a narrowed residual
    rescaled: set[Atom]  # the roots whose scale each vector adjusts


def find_sites(equations: Sequence[Equation], tangents: set[Atom], tuned: Thresholds) -> Sites:
    producers = {var: equation for equation in equations for var in equation.outvars}
    roots: dict[Atom, int] = {}
    root_of: dict[Atom, Atom] = {}

    def place(var: Atom) -> int:
        root = var
        while root in tangents and root in producers and producers[root].primitive.name in VIEWS:
            root = producers[root].invars[0]
        root = root_of[var] = viewed(root, producers)
        while var is not root:
            var = producers[var].invars[0]
            root_of[var] = root
        return roots.setdefault(root, len(roots))

    wide, normalized = _behind_wide_sums(equations, tangents), _normalized(equations, tangents)
    multiplied: set[Atom] = set()  # all that leads to a matmul
    for equation in reversed(equations):
        if equation.primitive.name in MATMULS or not multiplied.isdisjoint(equation.outvars):
            multiplied.update(variables(equation.invars))

    matmuls: dict[Atom, int] = {}
    operands, has_half_result, factors = [], [], set()
    for equation in equations:
        inputs = list(variables(equation.invars))
        if len(inputs) != 2 or tangents.isdisjoint(inputs) or len(equation.outvars) != 1:
            continue
        (out,) = equation.outvars
        if any(var.aval.dtype != np.float32 or not size_of(var) for var in (*inputs, out)):
            continue
        name = equation.primitive.name
        if name in MATMULS and not _is_small_and_depthwise(equation, tuned):
            matmuls[out] = len(matmuls)
            operands.append(tuple(map(place, inputs)))
            # cuDNN cannot write float32 from float16. A matmul can, and does if that is cheap.
            is_small = size_of(out) < min(map(size_of, inputs))
            # A float16 result would lower the scales of a wide softmax and of its tangent.
            is_head = out not in multiplied and max(out.aval.shape, default=0) >= _VOCABULARY
            is_head = is_head or not wide.isdisjoint(inputs)
            has_half_result.append(name != "dot_general" or not (is_small or is_head))
        elif name == "mul" and not tangents.issuperset(inputs):
            (residual,) = (var for var in inputs if var not in tangents)
            origin = producers.get(residual)
            is_spread = origin is not None and origin.primitive.name == "broadcast_in_dim"
            is_kept = is_spread or residual.aval.shape in normalized
            if size_of(residual) >= tuned.smallest_narrowed_factor and not is_kept:
                factors.add(out)
                place(residual)
    if not matmuls:
        roots, root_of, factors = {}, {}, set()
    # A float16 result has room only for the fixed scales of its operands.
    fixed = {place for pair in itertools.compress(operands, has_half_result) for place in pair}
    rescaled = {root for root in wide & roots.keys() if roots[root] not in fixed}
    is_tangent = tuple(root in tangents for root in roots)
    scope = Scope(is_tangent, tuple(operands), tuple(has_half_result))
    return Sites(producers, roots, root_of, matmuls, scope, factors, rescaled)


def _behind_wide_sums(equations: Sequence[Equation], tangents: set[Atom]) -> set[Atom]:
    """The tangents of a softmax over a vocabulary, up to the next matmul.

    Their many tiny entries have one sign. Under a scale that has room for the worst vector they
    underflow, and add up to a large error.
    """
    found: set[Atom] = set()
    for equation in equations:
        name, inputs = equation.primitive.name, list(variables(equation.invars))
        if name in MATMULS or is_block(equation) or tangents.isdisjoint(inputs):
            continue
        summed = equation.params["axes"] if name == "reduce_sum" else ()
        # A sum over the first axis is one over the examples.
        is_wide = any(inputs[0].aval.shape[axis] >= _VOCABULARY for axis in summed if axis)
        if is_wide or not found.isdisjoint(inputs):
            found.update(equation.outvars)
    return {var for var in found if max(var.aval.shape, default=0) >= _VOCABULARY}


def _normalized(equations: Sequence[Equation], tangents: set[Atom]) -> set[tuple[int, ...]]:
    """The shapes of tangents whose rows are summed, as in a layer norm or a softmax.

    A normalization subtracts nearly equal terms, which magnifies the rounding of their factors.
    """
    sums = (x for x in equations if x.primitive.name == "reduce_sum" and x.outvars[0] in tangents)
    pairs = ((x.invars[0].aval.shape, tuple(x.params["axes"])) for x in sums)
    return {shape for shape, axes in pairs if axes == (len(shape) - 1,)}


def _is_small_and_depthwise(matmul: Equation, tuned: Thresholds) -> bool:
    """It uses no tensor cores, so float16 would add rounding and save only a few bytes."""
    if matmul.primitive.name != "conv_general_dilated":
        return False
    params, (out,) = matmul.params, matmul.outvars
    groups = params["feature_group_count"] * params["batch_group_count"]
    is_depthwise = 1 < groups == out.aval.shape[params["dimension_numbers"].out_spec[1]]
    return (
        is_depthwise
        and max(map(size_of, (*matmul.invars, out))) < tuned.smallest_narrowed_depthwise
    )


def choose_scales(scaling: Scaling, largest: jax.Array) -> jax.Array:
    found, start = [largest[:0]], 0
    for scope, calls in scaling.scopes:
        own = largest[start : (start := start + scope.magnitude_count * calls)].reshape(calls, -1)
        found.append(jax.vmap(functools.partial(_in_scope, scaling, scope))(own).ravel())
    return jnp.concatenate(found)


def _in_scope(scaling: Scaling, scope: Scope, largest: jax.Array) -> jax.Array:
    """The factor into float16 for each root, the factors back, and those of matmul results."""
    is_tangent, (left, right) = np.array(scope.is_tangent), np.array(scope.operands).T
    magnitudes = jnp.clip(jnp.ceil(jnp.log2(largest)), -110, 126)
    sizes, result_sizes = jnp.split(magnitudes, [len(is_tangent)])
    half_log_size = math.log2(scaling.vector_size) / 2

    # A tensor's level is the exponent of its largest float16 entry under the probe. A typical unit
    # vector stays √n below that, and what is left up to 2¹⁶ covers a probe that is small by chance.
    top = min(max(half_log_size + 2, 6), 13 + scaling.is_shared)
    ceiling = np.where(is_tangent, top, 15 - _HEADROOM * scaling.is_shared).astype(np.float32)
    lift = np.where(is_tangent, half_log_size, 0).astype(np.float32)
    # A float16 result must fit too, which limits the sum of its operands' levels.
    budget = top + sizes[left] + sizes[right] - result_sizes
    budget = jnp.where(np.array(scope.has_half_result), budget, jnp.inf)

    # Start with all typical sizes equal and low, and raise each by half of its tightest slack.
    levels = jnp.asarray(lift - 64)
    for _ in range(8):
        slack = (budget - levels[left] - levels[right]) / 2
        room = jnp.subtract(ceiling, levels).at[left].min(slack).at[right].min(slack)
        levels = levels + room
    exponents = jnp.clip(jnp.floor(levels) - sizes, -126, 126)
    powers = jnp.concatenate([exponents, -exponents, -exponents[left] - exponents[right]])
    # A tensor that was exactly zero can only hold rounding noise, which a scale would overflow.
    # In another batch it may hold more, and then it has to.
    is_zero = jnp.pad(largest[: len(sizes)] == 0, (0, len(powers) - len(sizes)))
    return jnp.where(
        is_zero & (not scaling.is_shared), 0, jnp.ldexp(np.float32(1), powers.astype(np.int32))
    )
