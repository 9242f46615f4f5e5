"""Writing files whole or not at all."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rope_export.core.errors import RequestError

SCRATCH_PREFIX = ".rope-export-"
_registers: list[Path] = []


def register_scratch_in(folder: Path) -> None:
    """`folder` gets a link to each scratch folder, for whoever clears up after a process that was killed."""
    _registers.append(folder)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A folder on the file system of `path`, from which a rename to it is atomic."""
    try:
        with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=path.resolve().parent) as folder:
            for register in _registers:
                (register / Path(folder).name).symlink_to(folder)
            yield Path(folder)
    except OSError as error:
        raise RequestError(
            f"Cannot write {path}: {error.strerror or error}.",
            "Choose a path in a folder that exists, is writable and has room.",
        ) from error


def put_in_place(draft: Path, path: Path) -> None:
    """An older file's mode stays, and so does a link to it."""
    if path.exists():
        shutil.copymode(path, draft)
    draft.replace(path.resolve())


def write_whole(path: Path, content: bytes) -> None:
    with scratch_beside(path) as folder:
        draft = folder / "draft"
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        put_in_place(draft, path)


def require_utf8(path: Path) -> None:
    if re.search("[\ud800-\udfff]", os.path.realpath(path)):
        raise RequestError(f"The path {path} is not UTF-8, and onnxruntime takes no other.", "Rename it.")
