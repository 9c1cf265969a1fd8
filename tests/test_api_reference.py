"""docs/api.md lists every export, with its real signature and fields, and no link is broken."""

import dataclasses
import enum
import inspect
import operator
import re
from pathlib import Path

import jax.numpy as jnp
import pytest

import hvp

ROOT = Path(__file__).parents[1]
TEXT = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
ENTRIES = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^#|\Z)", TEXT, re.MULTILINE | re.DOTALL))

MAPS = hvp.Hessian, hvp.GaussNewton, hvp.EmpiricalFisher, hvp.Jacobian, hvp.KFAC
BUILT_BY_USERS = (*MAPS, hvp.SharpnessTracker)
OF_EVERY_RESULT = {"ok", "products", "save"}

each_export = pytest.mark.parametrize("name", hvp.__all__)


def signature(function):
    """As the page writes it: without `self` and annotations, and in double quotes."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


def public(kind):
    if issubclass(kind, tuple):
        return set(kind._fields)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {name for name in [*dir(kind), *(field.name for field in fields)] if name[0] != "_"}


def added_by(kind):
    """The public names of a kind of map that it does not inherit from another export."""
    parents = [base for base in kind.__mro__[1:] if base.__name__ in hvp.__all__]
    return public(kind).difference(*map(public, parents))


def is_map(export):
    return isinstance(export, type) and issubclass(export, hvp.LinearMap)


def real_calls(name):
    export = getattr(hvp, name)
    names = [name] if export in BUILT_BY_USERS or not isinstance(export, type) else []
    if is_map(export):
        names += [f"{name}.{m}" for m in added_by(export) if callable(getattr(export, m))]
    return {name + signature(operator.attrgetter(name)(hvp)) for name in names}


def real_fields(name):
    """The members of an exported type. A result's methods come with their signatures."""
    export = getattr(hvp, name)
    if is_map(export):
        return {field for field in added_by(export) if not callable(getattr(export, field))}
    if not isinstance(export, type) or issubclass(export, Warning):
        return set()
    if issubclass(export, enum.Enum):
        return set(export.__members__)
    names = public(export)
    if name.endswith("Result"):
        assert names >= OF_EVERY_RESULT
        names -= OF_EVERY_RESULT
    members = {name: getattr(export, name, None) for name in names}
    return {name + (signature(m) if callable(m) else "") for name, m in members.items()}


def returned_type(function):
    """Of a result or a report, or of an optax transformation's state. None for anything else."""
    returned = inspect.signature(function).return_annotation
    if "GradientTransformation" in str(returned):
        return type(function().init(jnp.ones(2)))
    return returned if dataclasses.is_dataclass(returned) else None


def test_entries_and_index_are_the_exports():
    assert sorted(ENTRIES) == sorted(hvp.__all__)
    assert re.findall(r"\[`(\w+)`\]\(#", TEXT.partition("\n## ")[0]) == list(ENTRIES)


@each_export
def test_signatures_are_the_real_ones(name):
    block = "".join(re.findall(r"```text\n(.*?)```", ENTRIES[name], re.DOTALL))
    assert set(re.sub(r"\n +", " ", block).splitlines()) == real_calls(name)


@each_export
def test_fields_are_the_real_ones(name):
    listed = re.search(r"^[A-Z]\w+: .*", ENTRIES[name], re.MULTILINE | re.DOTALL)
    assert set(re.findall(r"`\.(.+?)`", listed[0] if listed else "")) == real_fields(name)


@pytest.mark.parametrize("name", [x for x in hvp.__all__ if not isinstance(getattr(hvp, x), type)])
def test_functions_link_to_the_types_that_they_return(name):
    returned = returned_type(getattr(hvp, name))
    expected = [(returned.__name__, returned.__name__.lower())] if returned else []
    assert re.findall(r"\[`(\w+)`\]\(#(\w+)\)", ENTRIES[name]) == expected


def test_every_entry_links_to_the_manual():
    assert all(".md" in entry for entry in ENTRIES.values())


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_headings(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
            assert anchor in anchors, file
