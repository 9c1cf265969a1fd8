"""Choosing which cases a test runs, and the errors that they may have."""

import jax
import pytest

from hvp._compiler.config import configured

ROUNDED_BOUND = 8 * 2.0**-11
"""Eight roundings to the 11 bits of float16 or TF32."""


def bound(precision, in_float32):
    """The error that a precision may have, whatever the operator says of itself."""
    # On a CPU the TF32 that the compiler is made to believe in is still float32.
    has_tf32 = precision != "highest" and jax.default_backend() == "gpu"
    return ROUNDED_BOUND if precision == "fast" or has_tf32 else in_float32


def quick_and_system(quick, others):
    return [*quick, *(pytest.param(case, marks=pytest.mark.system) for case in others)]


def in_blocks_of(size):
    """Has matrices under a softmax cut into blocks of so many bytes, as if memory were short."""
    return configured(saves_memory=True, softmax_block_bytes=size)
