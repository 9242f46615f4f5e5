"""No output may replace a file that the run reads. Whatever reads a file says so here first."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from rope_export.core.errors import RequestError
from rope_export.core.files import require_utf8, scratch_beside

ANOTHER_PATH = "Choose another path."
# safetensors, zip (torch and npz), pickle, GGUF, npy and HDF5. Native code reads some of these unseen.
WEIGHTS_START = re.compile(rb"(?s).{4}\x00{4}\{|PK\x03\x04|\x80[\x02-\x05]|GGUF|\x93NUMPY|\x89HDF")
# The IR version, and the tag of a later field.
ONNX_START = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")

# The outputs of the runs under way that exist already.
_replaced: list[Path] = []
_watchers: list[set[str]] = []


@contextmanager
def writing(outputs: Iterable[Path | None], reports: Iterable[Path] = ()) -> Iterator[None]:
    """Around a run. It is refused before any work is done, or as soon as it reads one of its outputs."""
    reports = list(reports)
    paths = [path for path in (*outputs, *reports) if path is not None]
    for index, path in enumerate(paths):
        if os.path.realpath(path) in map(os.path.realpath, paths[:index]):
            raise RequestError(f"{path} is also an input or another output.", ANOTHER_PATH)
        require_utf8(path)
        with scratch_beside(path):
            _require_replaceable(path, path in reports)
    existing = [path for path in paths if path.exists()]
    _replaced.extend(existing)
    try:
        yield
    finally:
        del _replaced[len(_replaced) - len(existing) :]


def _require_replaceable(path: Path, is_report: bool) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise RequestError(f"Cannot write {path}: it is not a regular file.", "Name a file.")
    folder = path.resolve().parent
    if folder.name == "blobs" and folder.with_name("snapshots").is_dir():
        raise RequestError(f"{path} is in the Hugging Face cache, whose revisions share it.", ANOTHER_PATH)
    with path.open("rb") as file:
        start = file.read(4096)
    if WEIGHTS_START.match(start):
        raise RequestError(f"{path} holds a model's weights, which are never replaced.", ANOTHER_PATH)
    is_binary = b"\0" in start or "\ufffd" in start.decode(errors="replace")[:-1]
    if is_binary and is_report:
        raise RequestError(f"{path} exists and is not a text file.", ANOTHER_PATH)
    # ONNX's external data has no header to know it by.
    if is_binary and not ONNX_START.match(start):
        raise RequestError(f"{path} exists and is not ONNX, so it may hold a model's weights.", ANOTHER_PATH)


def will_read(paths: Iterable[str | os.PathLike[str]]) -> None:
    for path in paths if _replaced else ():
        for output in _replaced:
            with suppress(OSError, ValueError):
                if output.samefile(path):
                    raise RequestError(f"{output} is also an input or another output.", ANOTHER_PATH)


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
