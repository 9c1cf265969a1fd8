"""The manual as a site. `make docs` builds it, and fails on any warning."""

import contextlib
import inspect
import io
import re
from importlib import metadata
from typing import Any

from docutils import nodes
from docutils.parsers.rst import Directive

from hvp._cli.command import parse

project, author = "hvp", "The hvp authors"
release = metadata.version("hvp")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "code"

autodoc_typehints = "none"
toc_object_entries = False

html_theme, html_title = "furo", f"hvp {release}"
html_show_copyright = html_show_sourcelink = False
# Lines of 100 characters then fit without scrolling.
html_theme_options = {"light_css_variables": {"code-font-size": "73%"}}


def _as_plain_text(*event: Any) -> None:
    """Outside code, a docstring's bars and stars are mathematics and arguments, and no markup."""
    lines = event[-1]
    prose, example, code = "\n".join(lines).partition("Example:")
    escaped = re.sub(r"`[^`]*`|([*|])", lambda x: "\\" * bool(x[1]) + x[0], prose)
    lines[:] = (escaped + example + code).split("\n")


def _class_signature(
    _: Any, kind: str, name: str, value: Any, *rest: Any
) -> tuple[str, None] | None:
    """That of `__init__`, and none for the classes that users do not call."""
    if kind != "class":
        return None
    if name.endswith(("Result", "State", "Report", "Status", "Operator", "LinearMap")):
        return "", None
    parameters = list(inspect.signature(value.__init__).parameters.values())[1:]
    return str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters])), None


class CommandHelp(Directive):
    """What `hvp COMMAND --help` prints."""

    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
            parse([*self.arguments, "--help"])
        return [nodes.literal_block(text=out.getvalue(), language="text")]


def setup(app: Any) -> None:
    app.add_directive("command-help", CommandHelp)
    app.connect("autodoc-process-docstring", _as_plain_text, priority=400)
    app.connect("autodoc-process-signature", _class_signature)
