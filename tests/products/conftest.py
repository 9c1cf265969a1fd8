from dataclasses import replace

import pytest

from hvp._compiler.target import Target


@pytest.fixture
def gpu_rewrites(monkeypatch):
    """Makes the compiler choose as for a GPU, wherever the program then runs."""
    actual = Target.of
    pretended = staticmethod(lambda array: replace(actual(array), platform="gpu", has_tf32=True))
    monkeypatch.setattr(Target, "of", pretended)
