import importlib.util
import os

import jax
import pytest

if not os.environ.get("HVP_REQUIRE_TORCH") and importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def true_float32(configure):
    """On a GPU, TF32's rounding would hide a small fault in a translation."""
    configure(capability=(7, 5))
    with jax.default_matmul_precision("highest"):
        yield
