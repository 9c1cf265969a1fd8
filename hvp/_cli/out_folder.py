"""The folder of `--out`: checked before the work, and changed only once every file is ready."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from hvp._cli.errors import InputError


def prepare(folder: Path, names: Iterable[str]) -> None:
    """Makes the folder, and refuses one in which files of these names could not be written."""
    with _explained(folder):
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError("it is a file, not a folder")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        for name in names:
            if (folder / name).is_dir():
                raise IsADirectoryError(f"{name} in it is a folder")


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A place for new files, which replace those in `folder` if the block ends well."""
    with _explained(folder), tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as stage:
        yield Path(stage)
        for file in list(Path(stage).iterdir()):
            file.replace(folder / file.name)


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to --out {folder}: {error.strerror or error}") from error
