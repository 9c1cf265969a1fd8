"""`jax.jit` with the XLA options that suit this library's programs."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace

from hvp._runtime import notice, scheduler

OPTIONS: dict[str, Any] = {
    # XLA compiles dozens of Triton kernels for each matmul, to time them against cuBLAS. A product
    # has six matmuls a layer, so that search would take most of its compile time.
    "xla_gpu_enable_triton_gemm": False,
    # Its search for tiles can take nine tenths of the compile time of a model with LayerNorm, and
    # saves about 1% of the memory traffic.
    "xla_disable_hlo_passes": "triton-softmax-rewriter",
    # It compiles and times several versions of each elementwise kernel, and gains next to nothing.
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    # Left to read a slice in place, cuBLAS can be handed a misaligned address, and then fails.
    "xla_gpu_enable_dynamic_slice_fusion": False,
}
# Half of a product's kernels are off its critical path, and on small networks can overlap. They
# then cannot share buffers, so this is only for programs with memory to spare.
OVERLAPPING: dict[str, Any] = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
# To merge matmuls that share an operand, XLA copies their other operands together. Beyond this size
# that costs more than the launch it saves, except in a loop, where the copy can be made once.
WITHOUT_LOOPS: dict[str, Any] = {"xla_gpu_dot_merger_threshold_mb": 4}

# A program with one of the next two is untimed, and so may compile beside others.
UNTIMED: dict[str, Any] = {"xla_gpu_autotune_level": 0}  # which makes convolutions slow
# The only way to skip the timing and still get a good kernel from cuDNN. The two passes would make
# scatters deterministic too, which takes seconds to compile. A CPU cannot do without them.
UNTIMED_ON_A_GPU: dict[str, Any] = {
    "xla_gpu_exclude_nondeterministic_ops": True,
    "xla_disable_hlo_passes": OPTIONS["xla_disable_hlo_passes"]
    + ",scatter_determinism_expander,scatter_expander",
}
_NO_DONATION: dict[str, Any] = {"donate_argnums": ()}

_verdicts: dict[str, bool] = {}  # whether XLA knows an option
_lock = threading.Lock()


class Jitted:
    """JAX takes options only at the top level. Inside a caller's `jit`, the caller's apply.

    `overlaps` says whether kernels may overlap, and can be a function of a call's arguments.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        overlaps: bool | Callable[..., bool] = False,
        more_options: dict[str, Any] | None = None,
        **jit_options: Any,
    ) -> None:
        @functools.wraps(function)
        def announced(*arguments: Any) -> Any:
            notice.begin()  # JAX runs this only to trace it, so compiling follows
            return function(*arguments)

        self._plain, self._announced, self._jit_options = function, announced, jit_options
        self._overlaps = overlaps if callable(overlaps) else lambda *arguments: overlaps
        self._more_options = options = more_options or {}
        self.is_timed = not any(x.items() <= options.items() for x in (UNTIMED, UNTIMED_ON_A_GPU))
        self._variants: dict[bool | None, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        scheduler.take_turn(self)
        if not is_top_level():
            return self._variant(None)(*arguments)
        try:
            results = self._variant(self._overlaps(*arguments))(*arguments)
        finally:
            notice.end()
        if _has_several_cpus():
            _wait_for_cpu_meshes(results)
        return results

    def lower(self, *arguments: Any) -> jax.stages.Lowered:
        """An array may be given by its type."""
        with notice.wanted(False):
            return self._variant(self._overlaps(*arguments)).lower(*arguments)

    def eval_shape(self, *arguments: Any) -> Any:
        """From the trace that a call would use, so it is as quick as a call."""
        with notice.wanted(False):
            return self._variant(self._overlaps(*arguments)).eval_shape(*arguments)

    def _variant(self, overlaps: bool | None) -> Any:
        if overlaps not in self._variants:
            chosen = OPTIONS | self._more_options | (OVERLAPPING if overlaps else {})
            options = {} if overlaps is None else chosen
            function = self._plain if overlaps is None else self._announced
            # An eager `vmap` or `grad` would act on a donation, though it still needs the array.
            given = self._jit_options | (_NO_DONATION if overlaps is None else {})
            jitted = jax.jit(function, compiler_options=known(options), **given)
            self._variants[overlaps] = jitted
        return self._variants[overlaps]

    def clear_cache(self) -> None:
        for jitted in list(self._variants.values()):
            jitted.clear_cache()


@functools.cache
def _has_several_cpus() -> bool:
    try:
        return jax.local_device_count("cpu") > 1
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return False


def _wait_for_cpu_meshes(results: Any) -> None:
    """XLA aborts the process if over 32 programs with collectives queue on a CPU's devices.

    Each further one waits on a thread that the running one needs to meet its peers.
    """
    for array in jax.tree.leaves(results):
        devices: Any = array.sharding.device_set if isinstance(array, jax.Array) else ()
        if len(devices) > 1 and next(iter(devices)).platform == "cpu":
            array.block_until_ready()


def is_top_level() -> bool:
    """Whether no `jit`, `vmap` or `grad` is tracing."""
    return type(find_top_trace(())).__name__ == "EvalTrace"


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def known(options: dict[str, Any]) -> dict[str, Any] | None:
    """XLA refuses options that it does not know, and any release may drop one."""
    with _lock:
        # A trial takes a tenth of a second on a GPU, so the first one covers the usual options.
        usual = OPTIONS | OVERLAPPING | WITHOUT_LOOPS | UNTIMED | UNTIMED_ON_A_GPU
        if options and not _verdicts and _compiles_with(usual | {"xla_disable_hlo_passes": ""}):
            _verdicts.update(dict.fromkeys(usual, True))
        for name in options.keys() - _verdicts:
            _verdicts[name] = _compiles_with({name: options[name]})
    return {name: value for name, value in options.items() if _verdicts[name]} or None


def _compiles_with(options: dict[str, Any]) -> bool:
    try:
        jax.jit(lambda x: x).lower(np.float32(0)).compile(options)
    except jax.errors.JaxRuntimeError:
        return False
    return True
