"""How `--data` becomes sequences. Here each character is a token."""

import gzip

import pytest

from hvp._cli import text_file
from hvp._cli.errors import InputError

RECORDS = '{"text": "één\\ntwo"}\n{"id": 2, "text": "a\u2028b"}\n'
PROSE = "één\n\n two\n"
SAVED_AS = {
    "clean": lambda text: text,
    "byte order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "blank lines around": lambda text: f"\n \n{text}\n\t\n",
}


@pytest.fixture
def cut(tmp_path):
    def cut(content, name="data.jsonl", length=100, tokens=100):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return text_file.cut(text_file.read(path, tokens), str, length, tokens)

    return cut


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_gives_the_same_texts_however_it_was_saved(form, cut):
    assert cut(SAVED_AS[form](RECORDS)).rows == ["één\ntwo", "a\u2028b"]
    assert cut(SAVED_AS[form](PROSE), "data.txt").rows == ["één\n\n two"]


def test_json_lines_may_be_joined_files_and_have_any_name(cut):
    assert cut(2 * f"\ufeff{RECORDS}\n", "data.txt").rows == 2 * ["één\ntwo", "a\u2028b"]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (100, (["abc", "def", "ij", "klm", "no"], 3, 13, 2, True)),
        (13, (["abc", "def", "ij", "klm", "no"], 3, 13, 2, True)),
        (12, (["abc", "def", "ij", "klm"], 3, 11, 2, False)),
        (8, (["abc", "def", "ij"], 2, 8, 2, False)),
        (5, (["abc", "de"], 1, 5, 0, False)),
    ],
)
def test_every_token_is_used_or_counted(tokens, expected, cut):
    records = "".join(f'{{"text": "{text}"}}\n' for text in ("abcdefg", "", "h", "ij", "klmno"))
    assert cut(records, length=3, tokens=tokens) == text_file.Sequences(*expected)


@pytest.mark.parametrize("line", ["ab" * 10**6, "abab\n" * 10**4], ids=["one line", "many"])
def test_only_the_start_of_a_large_file_is_read(line, cut):
    found = cut(line.encode() + b"\n\xff", "data.txt", tokens=4)
    assert (found.rows, found.is_whole_file) == (["abab"], False)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "data.txt", "is empty"),
        ("\ufeff\r\n \r\n", "data.jsonl", "is empty"),
        (
            RECORDS + '\n{"body": "x"}',
            "data.jsonl",
            r"line 4, has no field \"text\", only \['body'",
        ),
        (RECORDS + '{"text": null}', "data.jsonl", "line 3, has null as its"),
        (RECORDS + '{"text": "cut sh', "data.jsonl", "line 3, is not JSON"),
        ('[{"text": "ab"}]', "data.json", "line 1, is not a JSON object"),
        ("ab\ncafé".encode("latin-1"), "data.txt", "line 2, is not UTF-8"),
        ("ab".encode("utf-16"), "data.txt", "line 1, is not UTF-8"),
        ("ab".encode("utf-16-le"), "data.txt", "line 1, is not UTF-8"),
        (gzip.compress(RECORDS.encode(), mtime=0), "data.jsonl.gz", "uncompressed"),
        ("text\nab", "data.CSV", "is a table"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(content, name, message, cut):
    with pytest.raises(InputError, match=message):
        cut(content, name)
