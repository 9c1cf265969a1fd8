"""`hvp`: one Hessian-vector product."""

import functools
from dataclasses import replace
from typing import Any

from hvp._compiler.frontend.emptiness import refuse_by_value
from hvp._compiler.options import Curvature, Method, Precision
from hvp._operators import interface
from hvp._operators.curvature import Hessian
from hvp._operators.planned import Planned
from hvp._operators.sources import Hosted
from hvp._problems.direct import OneProduct
from hvp._problems.frameworks import problem_of
from hvp._problems.options import read_options
from hvp._problems.protocol import NotCompiled
from hvp._runtime.types import Function, PyTree, Wrt


def hvp(
    loss: Function,
    params: PyTree,
    v: PyTree,
    *args: Any,
    wrt: Wrt = None,
    precision: Precision = "auto",
    has_aux: bool = False,
    method: Method = "autodiff",
) -> Any:
    """H·v = d/dt ∇loss(params + t·v, *args) at t = 0, where H is the Hessian in `params`.

    It is a forward-mode derivative of the gradient, so H is never formed: Pearlmutter, "Fast exact
    multiplication by the Hessian" (1994). The product is compiled for you, and also works under
    `jit`, `vmap` and `grad`. For many products with the same Hessian, `Hessian` is faster and more
    accurate.

    A tree is matched to `params` by the paths of its leaves. Vectors are cast to float32, or to
    float64 if the parameters are. NNX objects in `args` are copied. Pass keywords with
    `functools.partial`.

    Args:
        loss: Returns a real scalar. What it reads through closures and globals is read anew on
            each call.
        params: An array, a pytree, or a Flax NNX or Equinox module. Or else a PyTorch module
            or tensor, or a list, tuple or dict of those. Its floating-point arrays and Python
            floats count, apart from a module's settings, and from state such as `batch_stats`,
            buffers and frozen parameters.
        v: A flat array of shape `(n,)`, or a tree like `params`.
        *args: Passed on to `loss`. Arrays and Python floats are traced, and the rest is static.
        wrt: What counts: a glob or list of globs over '/'-joined leaf paths, or a tree like
            `params` of bools and boolean arrays.
        precision: "auto" follows JAX's setting for matmuls, and widens a 16-bit model to float32.
            None leaves bfloat16 as it is. For the other choices, see `Hessian`.
        has_aux: Whether `loss` returns `(scalar, aux)`. The aux is discarded.
        method: "finite_difference" differences the gradient, for a loss that JAX cannot
            differentiate twice. It is far less accurate; `Hessian` measures by how much.
            "pytorch" runs PyTorch's own double backward, with nothing to translate or compile.

    Returns:
        The product, in the form of `v`. In a tree, entries that do not count are zero.

    Example:
        >>> import jax.numpy as jnp
        >>> hvp(lambda w: jnp.sum(w**3), jnp.array([1.0, 2.0]), jnp.ones(2))
        Array([ 6., 12.], dtype=float32)
    """
    options = read_options(Curvature.HESSIAN, precision, None, has_aux, method)
    if options.precision == "auto":  # One product repays neither a trial nor true float32.
        options = replace(options, precision=None)
    if options.precision == "fast":
        # The scales of float16 come from a linearization.
        H = Hessian(
            loss, params, *args, wrt=wrt, precision=precision, has_aux=has_aux, method=method
        )
        interface.space_of(H).accept(v, "v")  # which refuses a block
        return H @ v
    problem = problem_of({"loss": loss}, params, wrt, options)
    try:
        return problem.on_batch(args, functools.partial(OneProduct, v)).product()
    except NotCompiled as instead:
        problem.space.accept(v, "v")
        hosted = Hosted(instead.host())
        refuse_by_value(hosted.value, lambda: hosted.gradient, args, "loss")
        return Planned(hosted) @ v
