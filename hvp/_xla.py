"""`jax.jit` with the XLA options that suit this library's programs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace

OPTIONS: dict[str, Any] = {
    # XLA compiles dozens of Triton kernels for each matmul, to time them against cuBLAS. A product
    # has six matmuls a layer, so that search would take most of its compile time.
    "xla_gpu_enable_triton_gemm": False,
    # Left to read a slice in place, cuBLAS can be handed a misaligned address, and then fails.
    "xla_gpu_enable_dynamic_slice_fusion": False,
    # Half of a product's kernels are off its critical path, and on small networks can overlap.
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}


class Jitted:
    """JAX takes options only at the top level. Inside a caller's `jit`, the caller's apply."""

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        self._nested: Any = jax.jit(function, **jit_options)
        self._top: Any = jax.jit(function, compiler_options=OPTIONS, **jit_options)

    def __call__(self, *arguments: Any) -> Any:
        return (self._top if is_top_level() and _are_known() else self._nested)(*arguments)

    def clear_cache(self) -> None:
        self._nested.clear_cache()
        self._top.clear_cache()


def is_top_level() -> bool:
    """Whether no `jit`, `vmap` or `grad` is tracing."""
    return type(find_top_trace(())).__name__ == "EvalTrace"


@functools.cache
def _are_known() -> bool:
    """XLA refuses options that it does not know, and any release may drop one."""
    try:
        jax.jit(lambda x: x).lower(np.float32(0)).compile(OPTIONS)
    except jax.errors.JaxRuntimeError:
        return False
    return True
