"""The saved format: an `.npz` file of plain arrays, and a JSON header among them."""

import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = "hvp"
VERSION = 1

FilePath = str | os.PathLike[str]


def write(path: FilePath, kind: str, entries: dict[str, Any]) -> None:
    """Arrays become members of the file, and other entries go into the header."""
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no folder {path.parent}.")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder. Name a file in it.")
    arrays: dict[str, Any] = {n: e for n, e in entries.items() if isinstance(e, np.ndarray)}
    header = {"format": FORMAT, "version": VERSION, "kind": kind, "arrays": list(arrays)}
    header |= {name: entry for name, entry in entries.items() if name not in arrays}

    # A reader sees the old file or the new one, whenever the writer dies.
    target = path.resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, header=np.array(json.dumps(header)), **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: FilePath) -> dict[str, Any]:
    """The header's entries and the arrays, by name."""
    with Path(path).open("rb") as file:
        magic = file.read(4)
        if not b"PK\x03\x04".startswith(magic):
            raise _foreign(path)
        file.seek(0)
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as members:
                header = _header(members)
                is_ours = header.get("format") == FORMAT
                if is_ours and header["version"] == VERSION:
                    return header | {name: members[name] for name in header["arrays"]}
                if is_ours and not header["version"] > VERSION:
                    raise ValueError(f"version {header['version']}")
        except _SIGNS_OF_DAMAGE as error:
            raise damaged(path, error) from error
    if not is_ours:
        raise _foreign(path)
    raise ValueError(
        f"{path} has format version {header['version']}, from a newer release. This one reads up "
        f"to version {VERSION}: upgrade hvp."
    )


_SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


def _header(members: Any) -> dict[str, Any]:
    try:
        header = json.loads(str(members["header"]))
    except (KeyError, ValueError):
        return {}
    return header if isinstance(header, dict) else {}


def _foreign(path: FilePath) -> ValueError:
    return ValueError(f"{path} is not a result saved by hvp. Only `.save(path)` writes those.")


def damaged(path: FilePath, error: Exception) -> ValueError:
    return ValueError(f"{path} is truncated or damaged ({type(error).__name__}: {error}).")
