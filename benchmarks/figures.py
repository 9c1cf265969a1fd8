"""The data file: a line of JSON for each figure, with where and when it was measured."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
PUBLISHED = ROOT / "benchmarks" / "figures.jsonl"

Figure = dict[str, Any]
"""It has an item, quantity, value, card, versions, commit and date, and may have more details."""


def _key(figure: Figure) -> tuple[str, str, str]:
    return figure["item"], figure["quantity"], figure["card"]


def read(path: Path) -> list[Figure]:
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.strip()]


def store(path: Path, figures: Iterable[Figure]) -> None:
    """Each figure replaces that of the same item, quantity and card."""
    kept = {_key(x): x for x in (*read(path), *figures)}
    path.parent.mkdir(parents=True, exist_ok=True)
    # A run that is cut off must not leave half a file.
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text("".join(f"{json.dumps(kept[key])}\n" for key in sorted(kept)), "utf-8")
    draft.replace(path)


def merge(path: Path, other: Path) -> list[Figure]:
    """Stores the other file's figures, and returns those left out because `path` has newer ones."""
    dates, given = {_key(x): x["date"] for x in read(path)}, read(other)
    older = [x for x in given if x["date"] < dates.get(_key(x), "")]
    store(path, [x for x in given if x not in older])
    return older


class Card:
    """The figures of one card. It remembers those that were asked for, so they can be credited."""

    def __init__(self, name: str, figures: Iterable[Figure]) -> None:
        self.name = name
        self.used: list[Figure] = []
        self._figures = {_key(x): x for x in figures}

    def get(self, item: str, quantity: str) -> Figure | None:
        if figure := self._figures.get((item, quantity, self.name)):
            self.used.append(figure)
        return figure


def by_card(figures: list[Figure]) -> list[Card]:
    return [Card(name, figures) for name in sorted({x["card"] for x in figures})]
