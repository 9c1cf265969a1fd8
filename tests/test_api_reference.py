"""docs/api.md lists every export, with its real signature and fields, and its links lead there."""

import dataclasses
import inspect
import operator
import re
from pathlib import Path

import jax.numpy as jnp
import pytest

import hvp

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
TEXT = PAGE.read_text(encoding="utf-8")
ENTRIES = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^#|\Z)", TEXT, re.MULTILINE | re.DOTALL))

NOT_CALLED = {"ConvergenceWarning", "Operator", "Status"}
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
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {name for name in [*dir(kind), *(field.name for field in fields)] if name[0] != "_"}


def added_by(kind):
    """The public names of a kind of operator that it does not inherit from `Operator`."""
    return public(kind) - (set() if kind is hvp.Operator else public(hvp.Operator))


def is_operator(export):
    return isinstance(export, type) and issubclass(export, hvp.Operator)


def real_calls(name):
    export = getattr(hvp, name)
    names = [] if name in NOT_CALLED else [name]
    if is_operator(export):
        names += [f"{name}.{m}" for m in added_by(export) if callable(getattr(export, m))]
    return {name + signature(operator.attrgetter(name)(hvp)) for name in names}


def real_fields(name):
    """What the export has or returns, with a signature after each method."""
    export = getattr(hvp, name)
    if is_operator(export):
        return {field for field in added_by(export) if not callable(getattr(export, field))}
    if isinstance(export, type):
        return set(getattr(export, "__members__", ()))
    returned = inspect.signature(export).return_annotation
    if "GradientTransformation" in str(returned):
        return set(export().init(jnp.ones(2))._fields)
    if not dataclasses.is_dataclass(returned):
        return set()
    names = public(returned) - (OF_EVERY_RESULT if hasattr(returned, "save") else set())
    members = {name: getattr(returned, name, None) for name in names}
    return {name + (signature(m) if callable(m) else "") for name, m in members.items()}


def test_entries_and_index_are_the_exports():
    assert sorted(ENTRIES) == sorted(hvp.__all__)
    assert re.findall(r"\[`(\w+)`\]\(#", TEXT) == list(ENTRIES)


@each_export
def test_signatures_are_the_real_ones(name):
    block = "".join(re.findall(r"```text\n(.*?)```", ENTRIES[name], re.DOTALL))
    assert set(re.sub(r"\n +", " ", block).splitlines()) == real_calls(name)


@each_export
def test_fields_are_the_real_ones(name):
    listed = re.search(r"^[A-Z]\w+: .*", ENTRIES[name], re.MULTILINE | re.DOTALL)
    assert set(re.findall(r"`\.(.+?)`", listed[0] if listed else "")) == real_fields(name)


def test_links_lead_to_headings():
    assert all(".md" in entry for entry in ENTRIES.values())
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", TEXT):
        text = (PAGE.parent / (file or PAGE.name)).read_text(encoding="utf-8")
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
        assert anchor in ["", *anchors], file
