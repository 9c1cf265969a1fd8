"""Choosing which cases and which memory plan a test runs."""

import contextlib
from unittest import mock

import jax
import pytest

import hvp
from hvp._compiler.frontend import objective
from hvp._compiler.plan.planner import _Planner

ROUNDED_BOUND = 8 * 2.0**-11
"""Eight roundings to the 11 bits of float16 or TF32."""


def bound(precision, in_float32):
    """The error that a precision may have, whatever the operator says of itself."""
    # On a CPU the TF32 that the compiler is made to believe in is still float32.
    has_tf32 = precision != "highest" and jax.default_backend() == "gpu"
    return ROUNDED_BOUND if precision == "fast" or has_tf32 else in_float32


def quick_and_system(quick, others):
    return [*quick, *(pytest.param(case, marks=pytest.mark.system) for case in others)]


@contextlib.contextmanager
def only_plan(memory):
    """Forces a memory plan, which no memory limit can do for a tiny network."""
    every = _Planner._candidates

    def chosen(planner):
        return (candidate for candidate in every(planner) if candidate.memory == memory)

    hvp.clear_caches()
    with mock.patch.object(_Planner, "_candidates", chosen):
        yield
    hvp.clear_caches()


@contextlib.contextmanager
def in_blocks_of(size):
    """Has matrices under a softmax cut into blocks of so many bytes, as if memory were short."""
    product = objective.Objective.product

    def saving(*args, **options):
        return product(*args, **options | {"saves_memory": True})

    hvp.clear_caches()
    with (
        mock.patch.object(objective.Objective, "product", saving),
        mock.patch.dict(objective._LARGEST_BLOCK, cpu=size, gpu=size),
    ):
        yield
    hvp.clear_caches()
