"""The examples in the public docstrings run, and print what they show."""

import doctest
import inspect

import pytest

import hvp
from tests.oracles import standard_promotion

EXAMPLES = [name for name in hvp.__all__ if ">>>" in (getattr(hvp, name).__doc__ or "")]
LONG = {"check", "influence", "newton_cg", "track_sharpness"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.system] * (name in LONG)) for name in EXAMPLES]
)
def test_example(name, request):
    if name == "SharpnessTracker":
        request.getfixturevalue("torch")
    names = {export: getattr(hvp, export) for export in hvp.__all__}
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(names[name]), names, name, None, 0)
    with standard_promotion():
        failed, attempted = doctest.DocTestRunner().run(test)
    assert (failed, attempted > 0) == (0, True)


def test_whatever_computes_has_an_example():
    functions = {name for name in hvp.__all__ if inspect.isfunction(getattr(hvp, name))}
    assert functions - set(EXAMPLES) <= {"clear_caches", "gpu_only", "load", "sharpness_callback"}
