"""Decides which files an output may replace: an earlier output of its kind, and never a file that is read.

A command declares its outputs with `writing`. Code that is about to read a file declares it with `will_read`.
"""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rope_export.core.errors import OutputIsInputError, RequestError
from rope_export.system.files import require_utf8, scratch_beside
from rope_export.system.hub_cache import is_in_cache

ANOTHER_PATH = "Choose another path."
FORCE_IT = "Choose another path, or pass --force to replace it."
# This matches the start of safetensors, zip (torch and npz), pickle, GGUF, npy and HDF5 files.
# Native code reads some of these unseen.
WEIGHTS_START = re.compile(rb"(?s).{4}\x00{4}\{|PK\x03\x04|\x80[\x02-\x05]|GGUF|\x93NUMPY|\x89HDF")
START_BYTES = 16
# The outputs of the runs under way that exist already. Runs nest and never overlap, so this is a stack.
_existing_outputs: list[Path] = []
# Each `watching_reads` block that is under way has a set here, of the paths that were opened in it.
_opened_paths: list[set[str]] = []


@dataclass(frozen=True)
class OutputKind:
    """A kind of file that a command writes, and so may replace."""

    # It completes "The file exists, and is not ...".
    description: str
    # Tells whether an existing file is an earlier output of this kind.
    recognises: Callable[[Path], bool]


@contextmanager
def writing(outputs: Iterable[tuple[Path | None, OutputKind]], force: bool = False) -> Iterator[None]:
    """Guard a run's outputs. The run is refused before any work is done, or as soon as it reads one of them.

    Args:
        outputs: The path and kind of each output. One whose path is None is skipped.
        force: Also replace a file that is read-only, or is not an earlier output of its kind.

    Raises:
        RequestError: Two outputs are the same file, or one cannot be written or may not be replaced.
    """
    wanted = [(path, kind) for path, kind in outputs if path is not None]
    require_distinct(path for path, _ in wanted)
    for path, kind in wanted:
        require_utf8(path)
        require_replaceable(path, kind, force)
        with scratch_beside(path):
            pass  # Making it shows that the folder can be written to.

    with guarding(path for path, _ in wanted):
        yield


@contextmanager
def guarding(outputs: Iterable[Path]) -> Iterator[None]:
    """Make `will_read` refuse these outputs, and whatever lies in those that are folders."""
    existing = [path for path in outputs if os.path.exists(path)]
    _existing_outputs.extend(existing)
    try:
        yield
    finally:
        del _existing_outputs[len(_existing_outputs) - len(existing) :]


def require_distinct(outputs: Iterable[Path]) -> None:
    """Refuse two paths that lead to the same file."""
    real_paths = set()
    for path in outputs:
        real_path = os.path.realpath(path)
        if real_path in real_paths:
            raise RequestError(f"{path} is also an input or another output.", ANOTHER_PATH)
        real_paths.add(real_path)


def is_read_only(path: Path) -> bool:
    """Tell whether the file's mode forbids its owner to write.

    Only the mode shows this, since a rename replaces a file whatever that says, and root may write to any.
    """
    return not path.stat().st_mode & stat.S_IWUSR


def require_replaceable(path: Path, kind: OutputKind, force: bool) -> None:
    if is_in_cache(path):
        raise RequestError(f"{path} is in the Hugging Face cache, where models share files.", ANOTHER_PATH)
    if not os.path.exists(path):
        return
    if not path.is_file():
        raise RequestError(f"Cannot write {path}: it is not a regular file.", "Name a file.")

    try:
        with path.open("rb") as file:
            start = file.read(START_BYTES)
    except OSError as error:
        raise RequestError(f"{path} exists, and cannot be read: {error.strerror}.", ANOTHER_PATH) from error
    if WEIGHTS_START.match(start):
        raise RequestError(f"{path} holds a model's weights, which are never replaced.", ANOTHER_PATH)

    if force:
        return
    if is_read_only(path):
        raise RequestError(f"{path} is read-only.", FORCE_IT)
    # An empty file, such as one from mktemp, holds nothing that could be lost.
    if start and not kind.recognises(path):
        raise RequestError(f"{path} exists, and is not {kind.description}.", FORCE_IT)


def will_read(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Declare files that the run is about to read.

    Raises:
        OutputIsInputError: One of them is a file that an output of the run would replace.
    """
    if not _existing_outputs:
        return
    for path in paths:
        for output in _existing_outputs:
            if _is_same_file(output, path):
                raise OutputIsInputError(f"{output} is also an input or another output.", ANOTHER_PATH)


def _is_same_file(output: Path, path: str | os.PathLike[str]) -> bool:
    """Tell whether a path is the output, or is a file inside an output that is a folder."""
    try:
        if output.is_dir():
            places = Path(path).resolve(), Path(path).parent.resolve()
            return os.path.exists(path) and any(place.is_relative_to(output.resolve()) for place in places)
        return output.samefile(path)
    except (OSError, ValueError):  # A path that names no file is not the output.
        return False


@contextmanager
def watching_reads() -> Iterator[None]:
    """Pass every file that the block opens or imports to `will_read`, once the block has ended.

    This is for a user's code, which may read anything.
    """
    if not _existing_outputs:
        yield
        return

    _start_listening()
    opened = set[str]()
    _opened_paths.append(opened)
    earlier_modules = set(sys.modules)
    try:
        yield
    finally:
        _opened_paths.pop()

    # A module whose bytecode is cached is imported without opening its source.
    new_modules = sys.modules.keys() - earlier_modules
    will_read([*opened, *_source_files(new_modules)])


def _source_files(module_names: Iterable[str]) -> Iterator[str]:
    for name in module_names:
        attributes = getattr(sys.modules[name], "__dict__", {})
        source = attributes.get("__file__")
        if isinstance(source, str):
            yield source


@cache
def _start_listening() -> None:
    """Add the audit hook that records opened files.

    A hook can never be removed, so it is added once, and only when an output is at stake.
    """

    def listen(event: str, arguments: tuple) -> None:
        if event == "open" and _opened_paths and not isinstance(arguments[0], int):
            _opened_paths[-1].add(os.path.abspath(os.fsdecode(arguments[0])))

    sys.addaudithook(listen)
