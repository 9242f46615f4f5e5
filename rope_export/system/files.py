"""Writes files whole or not at all: a draft is made in a scratch folder, and then renamed into place."""

import gc
import hashlib
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rope_export.core.errors import RequestError

SCRATCH_PREFIX = ".rope-export-"
LFS_POINTER_START = b"version https://git-lfs"
# Python decodes the bytes of a path that are not UTF-8 as these characters.
SURROGATE = re.compile("[\ud800-\udfff]")
# Each of these folders gets a link to every scratch folder that is made beside an output.
_link_folders: list[Path] = []


def register_scratch_in(folder: Path) -> None:
    """Put a link in `folder` to each later `scratch_beside`, for whoever clears up after a killed process."""
    _link_folders.append(folder)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Make a temporary folder. A failure to remove it never replaces the run's own result.

    Windows cannot delete a file that is mapped, so whatever maps the files in it must be unreachable by the
    end of the block. Do such work in a function of its own.
    """
    scratch = tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True)
    folder = Path(scratch.name)
    try:
        yield folder
    except BaseException as error:
        _clear_frames(error)
        raise
    finally:
        scratch.cleanup()
        if folder.exists():
            unmap_unreachable_files()
            scratch.cleanup()


def _clear_frames(error: BaseException | None) -> None:
    """Drop the locals that the tracebacks of an error and of its causes keep alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def unmap_unreachable_files() -> None:
    """Collect garbage now. A graph is full of cycles, so its weights stay mapped until the collector runs."""
    gc.collect()


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Make a temporary folder on the file system of `path`, from which a rename to it is atomic.

    Raises:
        RequestError: The folder cannot be made, or the block raised an OSError.
    """
    try:
        with scratch_folder(path.resolve().parent) as folder:
            for link_folder in _link_folders:
                (link_folder / folder.name).symlink_to(folder)
            yield folder
    except OSError as error:
        raise RequestError(
            f"Cannot write {path}: {error.strerror or error}.",
            "Choose a path in a folder that exists, is writable and has room.",
        ) from error


def put_in_place(draft: Path, path: Path, mode_of: Path | None = None) -> None:
    """Rename a draft to `path` once it is on the disk. An older file's mode and symbolic links to it stay.

    `mode_of` names another file to take the mode from.
    """
    flush(draft)
    older = mode_of or path
    if older.exists():
        shutil.copymode(older, draft)
    draft.replace(path.resolve())


def flush(draft: Path) -> None:
    """Put a draft on the disk. Otherwise a power cut after its rename could lose both old and new."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())


def write_whole(path: Path, content: bytes) -> None:
    with scratch_beside(path) as folder:
        draft = folder / "draft"
        draft.write_bytes(content)
        put_in_place(draft, path)


def require_utf8(path: Path) -> None:
    if SURROGATE.search(os.path.realpath(path)):
        raise RequestError(f"The path {path} is not UTF-8, and onnxruntime takes no other.", "Rename it.")


def is_lfs_pointer(path: Path) -> bool:
    """Tell whether a file is the few lines that Git LFS leaves in the place of one that was not pulled."""
    with path.open("rb") as file:
        return file.read(len(LFS_POINTER_START)) == LFS_POINTER_START


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
