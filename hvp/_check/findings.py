"""The report of `check`, as data, as text and in a notebook."""

import html
import textwrap
from dataclasses import dataclass

from hvp._params.trees import list_paths


@dataclass(frozen=True, repr=False)
class Finding:
    """One thing that `check` has to say. A fault spoils the Hessian, and a note does not."""

    topic: str
    is_fault: bool
    problem: str
    remedy: str
    leaves: tuple[str, ...] = ()
    sites: tuple[str, ...] = ()  # operations with their lines, or the names of variables

    @property
    def _title(self) -> str:
        return f"{'FAULT' if self.is_fault else 'note'}: {self.topic}"

    def _rows(self) -> list[tuple[str, str]]:
        sites = [*self.sites[:6], *[f"and {len(self.sites) - 6} more"] * (len(self.sites) > 6)]
        return [
            ("what", self.problem),
            *([("leaves", list_paths(self.leaves))] if self.leaves else []),
            *(("where", site) for site in sites),
            ("fix", self.remedy),
        ]

    def __repr__(self) -> str:
        # Lines are left whole, so that paths can be clicked and phrases searched for.
        indent = " " * 10
        rows = [f"  {k:<8}{textwrap.indent(text, indent).lstrip()}" for k, text in self._rows()]
        return "\n".join([self._title, *rows])


@dataclass(frozen=True, repr=False)
class CheckReport:
    """What `check` found. Print it."""

    device: str
    parameters: int  #: the size of the Hessian
    findings: tuple[Finding, ...]  #: faults first
    passed: tuple[str, ...]  #: the topics that were examined and gave no finding
    skipped: tuple[str, ...]  #: those that a fault kept from being examined

    @property
    def ok(self) -> bool:
        """Whether no finding is a fault."""
        return not any(finding.is_fault for finding in self.findings)

    def _headline(self) -> str:
        faults = sum(finding.is_fault for finding in self.findings)
        verdict = "ok" if self.ok else _count(faults, "fault")
        if notes := len(self.findings) - faults:
            verdict += f", {_count(notes, 'note')}"
        return f"check: {verdict} ({_count(self.parameters, 'parameter')} on {self.device})"

    def _footer(self) -> list[str]:
        groups = {"passed": self.passed, "not examined": self.skipped}
        return [f"{label}: {', '.join(topics)}" for label, topics in groups.items() if topics]

    def __repr__(self) -> str:
        parts = [self._headline(), *map(repr, self.findings), "\n".join(self._footer())]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        left = 'style="text-align: left; vertical-align: top; white-space: pre-wrap"'
        page = f"<p><b>{html.escape(self._headline())}</b></p>"
        for finding in self.findings:
            page += f'<table><tr><th colspan="2" {left}>{html.escape(finding._title)}</th></tr>'
            for label, text in finding._rows():
                page += f"<tr><td {left}>{label}</td><td {left}>{html.escape(text)}</td></tr>"
            page += "</table>"
        page += "".join(f"<p>{html.escape(line)}</p>" for line in self._footer())
        # These classes keep a notebook from reading a name between dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{page}</div>'


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
