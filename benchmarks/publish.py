"""Puts the tables into docs/performance.md, between its markers, and draws the README's chart."""

import re
from pathlib import Path

from benchmarks import chart, tables
from benchmarks.figures import ROOT, Figure, by_card

PAGE, CHART = ROOT / "docs" / "performance.md", ROOT / "docs" / "images" / "whole-jobs.svg"

_GENERATED = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(name: str, figures: list[Figure]) -> str:
    """There is one for each card, since figures from two cards cannot be compared."""
    return "\n\n".join(filter(None, (tables.markdown(name, card) for card in by_card(figures))))


def as_text(figures: list[Figure]) -> str:
    return "\n\n".join(filter(None, (_table(name, figures) for name in tables.TABLES)))


def files(figures: list[Figure]) -> dict[Path, str]:
    """What the generated files should hold."""
    page = _GENERATED.sub(
        lambda found: f"{found[1]}\n{_table(found[2], figures)}\n\n{found[3]}",
        PAGE.read_text("utf-8"),
    )
    return {PAGE: page, CHART: chart.svg(by_card(figures))}


def write(figures: list[Figure]) -> None:
    for path, text in files(figures).items():
        path.write_text(text, "utf-8")
