"""Reads users' text files, within a limit on their size."""

from pathlib import Path

from rope_export.core.errors import RequestError
from rope_export.system.files import LFS_POINTER_START
from rope_export.system.protection import will_read

MAX_TEXT_BYTES = 4 * 2**20


def read_text(path: Path) -> str:
    """Return a file's text, and declare the file as an input that no output may replace.

    Raises:
        RequestError: The file cannot be read, is too large, is not UTF-8, or is an output of this run.
    """
    will_read([path])
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEXT_BYTES + 1)
        if len(content) > MAX_TEXT_BYTES:
            raise RequestError(
                f"The file is larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB.",
                "Give a spec file or a config.json, not a model's weights.",
            )
        if content.startswith(LFS_POINTER_START):
            raise RequestError("The file is a Git LFS pointer.", "Run `git lfs pull`.")
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"The file is not UTF-8 text (byte {error.start}).",
            "Give a spec file or a config.json, saved as UTF-8.",
        ) from error
    except OSError as error:
        raise RequestError(f"Cannot read the file: {error.strerror}.", "Check the path.") from error
