"""The Python in the README and the manual runs as written, each page from top to bottom."""

import re
import sys
import textwrap
import types
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tests.oracles import standard_promotion

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
OPTIONAL_IMPORT = re.compile(r"^(?:import|from) (torch|transformers|peft)\b", re.MULTILINE)


def python_blocks(page):
    """Each block's source, padded so that a traceback gives the line of the page."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        for block in PYTHON_BLOCK.finditer(text)
    ]


def run_page(page, monkeypatch):
    # Dataclasses, and so Flax modules, look their module up by name.
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for source in python_blocks(page):
        exec(compile(source, str(page), "exec"), vars(module))
    return module


PAGES = [page for page in [*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")] if python_blocks(page)]


def case(page):
    marks = [] if page.name == "README.md" else [pytest.mark.system]
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")
@pytest.mark.parametrize("page", [case(page) for page in sorted(PAGES)])
def test_page_runs(page, tmp_path, monkeypatch):
    for library in OPTIONAL_IMPORT.findall("\n".join(python_blocks(page))):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    try:
        with standard_promotion():  # the pages read as users write, with JAX's defaults
            run_page(page, monkeypatch)
    finally:
        plt.close("all")


def test_readme_has_an_example():
    assert ROOT / "README.md" in PAGES


def test_blocks_share_names_and_fail_at_their_own_line(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 0\n```\n```sh\nnot python\n```\n- item\n  ```python\n  1 / x\n  ```\n"
    )
    with pytest.raises(ZeroDivisionError) as raised:
        run_page(page, monkeypatch)
    assert raised.traceback[-1].lineno + 1 == 9


def test_the_readmes_links_lead_to_headings():
    """Building the site checks those of the manual."""
    prose = re.sub(r"```.*?```", "", (ROOT / "README.md").read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", prose):
        assert (ROOT / file).exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / file).read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
            assert anchor in anchors, file
