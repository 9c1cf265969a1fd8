"""`--data`: the texts of a file, and the sequences of tokens that they are cut into."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hvp._cli.errors import InputError, blaming_input

Numbered = tuple[int, str]  # with the number of its first line
_EXPECTED = 'Expected a text file, or JSON Lines: {"text": "..."} on each line'
_MOST_CHARACTERS_PER_TOKEN = 100


@dataclass
class Sequences:
    rows: list[list[int]] = field(default_factory=list)
    texts: int = 0  # that gave at least one row
    tokens: int = 0  # in the rows
    left_out: int = 0  # tokens that would be alone in their row, with nothing to predict
    is_whole_file: bool = True


def read(path: Path, tokens: int) -> Iterator[Numbered]:
    """Checks the first text at once. Of a large file, little more is read than `tokens` need."""
    if path.suffix.lower() in (".csv", ".tsv"):
        raise InputError(f"--data {path} is a table. {_EXPECTED}")
    lines = itertools.dropwhile(lambda line: not line[1].strip(), _lines(path))
    if (first := next(lines, None)) is None:
        raise InputError(f"--data {path} is empty")
    rest = itertools.chain([first], lines)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or first[1].startswith('{"'):
        records = (_record(path, *line) for line in rest if line[1].strip())
        return itertools.chain([next(records)], records)
    kept, room = [], _MOST_CHARACTERS_PER_TOKEN * (tokens + 100)
    for _, line in rest:
        kept.append(line[:room])
        if (room := room - len(line) - 1) <= 0:
            break
    return iter([(first[0], "\n".join(kept).rstrip())])


def _lines(path: Path) -> Iterator[Numbered]:
    number = 0
    try:
        with path.open("rb") as file:
            for number, line in enumerate((x for piece in file for x in piece.splitlines()), 1):
                if b"\0" in line:
                    raise UnicodeError("it holds null bytes")
                yield number, line.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read --data {path}: {error.strerror or error}") from error
    except UnicodeError as error:
        raise InputError(
            f"{path}, line {number}, is not UTF-8 text: {error}. Save it as UTF-8, uncompressed"
        ) from error


def _record(path: Path, number: int, line: str) -> Numbered:
    where = f"{path}, line {number},"
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        fault = f"{error.msg} (column {error.colno})"
        raise InputError(f"{where} is not JSON: {fault}. {_EXPECTED}") from error
    if not isinstance(record, dict):
        raise InputError(f"{where} is not a JSON object. {_EXPECTED}")
    if "text" not in record:
        raise InputError(f'{where} has no field "text", only {list(record)}. {_EXPECTED}')
    if not isinstance(text := record["text"], str):
        raise InputError(f'{where} has {json.dumps(text):.40} as its "text", and not a string')
    return number, text


def cut(
    texts: Iterable[Numbered], tokenize: Callable[[str], list[int]], length: int, tokens: int
) -> Sequences:
    """Each text becomes rows of at most `length`, until the rows hold `tokens`."""
    found = Sequences()
    for number, text in texts:
        with blaming_input(f"tokenizing line {number} of --data", always=True):
            ids = tokenize(text)
        for start in range(0, len(ids), length):
            whole = ids[start : start + length]
            if len(whole) == 1:
                found.left_out += 1
                continue
            if len(row := whole[: tokens - found.tokens]) > 1:
                found.rows.append(row)
                found.tokens += len(row)
                found.texts += start == 0
            if row != whole:
                found.is_whole_file = False
                return found
    return found
