import pytest

from tests.scaling.networks import on_cpu


@pytest.fixture(autouse=True)
def cpu():
    """The virtual devices are CPUs, also on a machine with a GPU."""
    with on_cpu():
        yield
