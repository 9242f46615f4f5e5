"""Reading users' text files within limits, and writing files whole or not at all."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rope_export.core.errors import RequestError

MAX_TEXT_BYTES = 4 * 2**20
WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.index.json")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEXT_BYTES + 1)
        if len(content) > MAX_TEXT_BYTES:
            raise RequestError(
                f"The file is larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB.",
                "Give a spec file or a config.json, not a model's weights.",
            )
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"The file is not UTF-8 text (byte {error.start}).",
            "Give a spec file or a config.json, saved as UTF-8.",
        ) from error
    except OSError as error:
        raise RequestError(f"Cannot read the file: {error.strerror}.", "Check the path.") from error


def require_writable(outputs: Iterable[Path], inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Refuse before any work is done, rather than after it."""
    read = [
        file
        for path in (Path(re.sub(r"(?<=\.py):\w+$", "", os.fspath(each))) for each in inputs)
        for file in (_model_files(path) if os.path.isdir(path) else [path])
    ]
    taken = {os.path.realpath(path) for path in read if os.path.isfile(path)}
    for path in outputs:
        if os.path.realpath(path) in taken:
            raise RequestError(f"{path} is also an input or another output.", "Choose another path.")
        taken.add(os.path.realpath(path))
        with scratch_beside(path):
            if path.exists() and not path.is_file():
                raise RequestError(f"Cannot write {path}: it is not a regular file.", "Name a file.")


def require_text_or_absent(path: Path) -> None:
    """A report may replace an older report, but never a model or its weights."""
    with scratch_beside(path), suppress(FileNotFoundError), path.open("rb") as file:
        start = file.read(4096)
        if b"\0" in start or "\ufffd" in start.decode(errors="replace")[:-1]:
            raise RequestError(f"{path} exists and is not a text file.", "Choose another path.")


def _model_files(folder: Path) -> list[Path]:
    return [folder / "config.json", *(file for pattern in WEIGHT_FILES for file in folder.glob(pattern))]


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
