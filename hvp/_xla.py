"""`jax.jit` with the XLA options that suit this library's programs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace

# XLA compiles dozens of Triton kernels for each matmul in order to time them against cuBLAS. A
# product has six matmuls a layer, so that search takes most of its compile time.
# Left to read a slice in place, cuBLAS can be handed a misaligned address, and then fails.
REPEATED = (("xla_gpu_enable_triton_gemm", False), ("xla_gpu_enable_dynamic_slice_fusion", False))
# A program that runs once cannot repay any search for the best kernels.
ONCE = (*REPEATED, ("xla_gpu_autotune_level", 0))


class Jitted:
    """JAX takes options only at the top level. Inside a caller's `jit`, the caller's apply."""

    def __init__(
        self, function: Callable[..., Any], xla_options: Any = REPEATED, **jit_options: Any
    ) -> None:
        self._xla_options = xla_options
        self._nested: Any = jax.jit(function, **jit_options)
        self._top: Any = jax.jit(function, compiler_options=dict(xla_options), **jit_options)

    def __call__(self, *arguments: Any) -> Any:
        is_top = type(find_top_trace(())).__name__ == "EvalTrace"
        return (self._top if is_top and _are_known(self._xla_options) else self._nested)(*arguments)

    def clear_cache(self) -> None:
        self._nested.clear_cache()
        self._top.clear_cache()


@functools.cache
def _are_known(xla_options: Any) -> bool:
    """XLA refuses options that it does not know, and any release may drop one."""
    try:
        jax.jit(lambda x: x).lower(np.float32(0)).compile(dict(xla_options))
    except jax.errors.JaxRuntimeError:
        return False
    return True
