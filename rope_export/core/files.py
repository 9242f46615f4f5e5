"""Writing files whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rope_export.core.errors import RequestError


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A folder on the file system of `path`, from which a rename to it is atomic."""
    try:
        with tempfile.TemporaryDirectory(prefix=".rope-export-", dir=path.resolve().parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise RequestError(
            f"Cannot write {path}: {error.strerror or error}.",
            "Choose a path in a folder that exists, is writable and has room.",
        ) from error


def write_whole(path: Path, content: bytes) -> None:
    with scratch_beside(path) as folder:
        draft = folder / "draft"
        with draft.open("wb") as file:
            file.write(content)
            os.fsync(file.fileno())
        draft.replace(path.resolve())
