"""Which files an output may replace: an earlier output of its kind, and never a file that the run reads."""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rope_export.core.errors import OutputIsInputError, RequestError
from rope_export.system.files import require_utf8, scratch_beside
from rope_export.system.hub_cache import is_in_cache

ANOTHER_PATH = "Choose another path."
FORCE_IT = "Choose another path, or pass --force to replace it."
# safetensors, zip (torch and npz), pickle, GGUF, npy and HDF5. Native code reads some of these unseen.
WEIGHTS_START = re.compile(rb"(?s).{4}\x00{4}\{|PK\x03\x04|\x80[\x02-\x05]|GGUF|\x93NUMPY|\x89HDF")
# The outputs of the runs under way that exist already. Runs nest and never overlap, so this is a stack.
_replaced: list[Path] = []
_watchers: list[set[str]] = []


@dataclass(frozen=True)
class OutputKind:
    # It completes "The file exists, and is not ...".
    description: str
    # Tells whether an existing file is an earlier output of this kind.
    recognises: Callable[[Path], bool]


@contextmanager
def writing(outputs: Iterable[tuple[Path | None, OutputKind]], force: bool = False) -> Iterator[None]:
    """Guard a run's outputs. It is refused before any work is done, or as soon as it reads one of them."""
    wanted = [(path, kind) for path, kind in outputs if path is not None]
    require_distinct(path for path, _ in wanted)
    for path, kind in wanted:
        require_utf8(path)
        _require_replaceable(path, kind, force)
        with scratch_beside(path):
            pass  # Making it shows that the folder can be written to.
    existing = [path for path, _ in wanted if os.path.exists(path)]
    _replaced.extend(existing)
    try:
        yield
    finally:
        del _replaced[len(_replaced) - len(existing) :]


def require_distinct(outputs: Iterable[Path]) -> None:
    seen = set()
    for path in outputs:
        if os.path.realpath(path) in seen:
            raise RequestError(f"{path} is also an input or another output.", ANOTHER_PATH)
        seen.add(os.path.realpath(path))


def is_read_only(path: Path) -> bool:
    """Go by the mode, since a rename replaces a file whatever that says, and root may write to any."""
    return not path.stat().st_mode & stat.S_IWUSR


def _require_replaceable(path: Path, kind: OutputKind, force: bool) -> None:
    if is_in_cache(path):
        raise RequestError(f"{path} is in the Hugging Face cache, where models share files.", ANOTHER_PATH)
    if not os.path.exists(path):
        return
    if not path.is_file():
        raise RequestError(f"Cannot write {path}: it is not a regular file.", "Name a file.")
    try:
        with path.open("rb") as file:
            start = file.read(16)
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
    if _replaced:
        for path in paths:
            for output in _replaced:
                with suppress(OSError, ValueError):  # A path that names no file is not the output.
                    if output.samefile(path):
                        raise OutputIsInputError(
                            f"{output} is also an input or another output.", ANOTHER_PATH
                        )


@contextmanager
def watching_reads() -> Iterator[None]:
    """Around a user's code, which may open or import anything."""
    if not _replaced:
        yield
        return
    _start_listening()
    _watchers.append(opened := set[str]())
    imported = set(sys.modules)
    try:
        yield
    finally:
        _watchers.pop()
    # A module whose bytecode is cached is imported without opening its source.
    sources = (
        getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in sys.modules.keys() - imported
    )
    will_read([*opened, *(path for path in sources if isinstance(path, str))])


@cache
def _start_listening() -> None:
    """An audit hook can never be removed, so it is added only once an output is at stake."""

    def listen(event: str, arguments: tuple) -> None:
        if event == "open" and _watchers and not isinstance(arguments[0], int):
            _watchers[-1].add(os.path.abspath(os.fsdecode(arguments[0])))

    sys.addaudithook(listen)
