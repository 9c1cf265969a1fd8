import contextlib
import gc
import os
import shutil

# Test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("HVP_STRICT", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # virtual ones, for the tests of sharding

import jax
import pytest

import hvp
from hvp._compiler.config import Target, configured
from tests.checkpointing import saves  # noqa: F401

# The tests' programs are tiny, and most of their time would go into optimizing them.
# `make test-optimized` sets XLA_FLAGS, and so has the optimizations as users do.
if os.environ.get("JAX_PLATFORMS") == "cpu" or not shutil.which("nvidia-smi"):
    flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):  # later releases stop at this flag, which they dropped
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))

# Users may have these on, so the library must not rely on implicit promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


def pytest_collection_finish():
    """The imports leave a million objects, which each full collection would go through again."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="module")
def without_old_programs():
    """Each compiled program maps memory, and a process may have only some 65,000 maps."""
    yield
    hvp.clear_caches()
    jax.clear_caches()


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def torch():
    if os.environ.get("HVP_REQUIRE_TORCH"):
        return __import__("torch")
    return pytest.importorskip("torch")


_compiled = []


def _record(event, duration, **details):
    if event == "/jax/core/compile/backend_compile_duration":
        _compiled.append(details.get("fun_name"))


jax.monitoring.register_event_duration_secs_listener(_record)


@pytest.fixture
def compilations():
    """The names of the programs that XLA has compiled since this list was last cleared."""
    _compiled.clear()
    return _compiled


@pytest.fixture
def configure():
    """Call it to change the compiler's settings or thresholds for the rest of a test."""
    with contextlib.ExitStack() as stack:
        yield lambda **changes: stack.enter_context(configured(**changes))


@pytest.fixture
def gpu_rewrites(configure):
    """Makes the compiler choose as for a GPU, wherever the program then runs."""
    configure(platform="gpu", capability=max(Target.of().capability, (8, 0)))
