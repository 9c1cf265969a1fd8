import importlib.util
import os

import jax
import pytest

import hvp

if not os.environ.get("HVP_REQUIRE_TORCH") and importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def true_float32(configure):
    """On a GPU, TF32's rounding would hide a small fault in a translation."""
    configure(capability=(7, 5))
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(autouse=True, scope="module")
def without_old_programs():
    """Each compiled program maps memory, and a process may have only some 65,000 maps."""
    yield
    hvp.clear_caches()
    jax.clear_caches()
