"""Writes a folder whole or not at all. It is made in a scratch folder, and then moved into place.

A folder gets a manifest with the hash of each file, by which a later run knows what it may replace. No other
file is ever deleted.
"""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rope_export.core.errors import RequestError
from rope_export.system.files import flush, require_utf8, scratch_beside, sha256_of, unmap_unreachable_files
from rope_export.system.hub_cache import is_in_cache
from rope_export.system.protection import (
    ANOTHER_PATH,
    FORCE_IT,
    OutputKind,
    guarding,
    is_read_only,
    require_replaceable,
)

MANIFEST = ".rope-export.json"


def names_folder(output: str | os.PathLike[str]) -> bool:
    return os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(output)


@dataclass(frozen=True)
class OutputFolder:
    destination: Path
    # The command that writes it.
    command: str
    force: bool
    scratch: Path

    @property
    def draft(self) -> Path:
        """The folder whose files are to be published."""
        return self.scratch / "folder"

    def place(self, name: str | Path) -> Path:
        """Return the path in the draft of a file with this relative name, in a folder that exists."""
        path = self.draft / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def publish(self, adds: bool = False) -> list[str]:
        """Move the draft into place, and return the paths that were written.

        Args:
            adds: Whether the earlier output's other files stay. Otherwise it is replaced as a whole.

        Raises:
            RequestError: A file of the same name may not be replaced. Nothing has changed then.
        """
        # Windows cannot rename data while the sessions that verified it still map it.
        unmap_unreachable_files()
        files = sorted(path for path in self.draft.rglob("*") if path.is_file())
        hashes = {path.relative_to(self.draft).as_posix(): sha256_of(path) for path in files}
        unchanged = _unchanged_files(self.destination, self.command)
        kept = unchanged if adds else {}
        manifest = {"written_by": self.command, "files": kept | hashes}
        self.place(MANIFEST).write_text(json.dumps(manifest, indent=1), "utf-8")
        for path in (*files, self.draft / MANIFEST):
            flush(path)

        if self.destination.exists():
            for name in hashes.keys() - unchanged.keys():
                self._require_free(name)
            self._exchange(list(hashes), outdated=unchanged.keys() - kept.keys())
        else:
            self.draft.rename(self.destination.resolve())
        return [str(self.destination / name) for name in hashes]

    def _require_free(self, name: str) -> None:
        """Refuse a name that would lead out of the destination, or replace what may not be."""
        path = self.destination / name
        if not path.parent.resolve().is_relative_to(self.destination.resolve()):
            raise RequestError(f"{path.parent} is a link that leads out of the folder.", ANOTHER_PATH)
        for folder in (self.destination / parent for parent in Path(name).parents):
            if os.path.lexists(folder) and not folder.is_dir():
                raise RequestError(f"Cannot write {path}: {folder} is not a folder.", "Move it away.")
        # The manifest does not vouch for it, and nothing else shows a file to be an earlier output.
        kind = OutputKind(f"a file as `rope-export {self.command}` wrote it", lambda _: False)
        require_replaceable(path, kind, self.force)

    def _exchange(self, names: list[str], outdated: set[str]) -> None:
        """Put the draft's files in place, and remove the outdated. If that fails halfway, it is undone."""
        with ExitStack() as undo:
            for number, name in enumerate({*outdated, *names, MANIFEST}):
                if os.path.lexists(self.destination / name):
                    _move(self.destination / name, self.scratch / f"replaced-{number}", undo)
            for name in (*names, MANIFEST):
                (self.destination / name).parent.mkdir(parents=True, exist_ok=True)
                _move(self.draft / name, self.destination / name, undo)
            undo.pop_all()


def _move(source: Path, destination: Path, undo: ExitStack) -> None:
    source.rename(destination)
    undo.callback(destination.rename, source)


@contextmanager
def writing_folder(destination: Path, command: str, force: bool) -> Iterator[OutputFolder]:
    """Yield an empty draft for a folder. The run is refused as soon as it reads a file in the destination.

    Raises:
        RequestError: The destination cannot be written, or holds something else than an earlier output.
    """
    require_utf8(destination)
    if is_in_cache(destination / MANIFEST):
        raise RequestError(f"{destination} is in the Hugging Face cache.", ANOTHER_PATH)
    if destination.exists() and not destination.is_dir():
        raise RequestError(f"Cannot write a folder at {destination}: it is a file.", ANOTHER_PATH)
    if destination.exists() and not force:
        _require_earlier_output(destination, command)

    # An existing folder may be a file system of its own, which a rename cannot enter.
    beside = destination / MANIFEST if destination.exists() else destination
    with guarding([destination]), scratch_beside(beside) as scratch:
        output = OutputFolder(destination, command, force, scratch)
        output.draft.mkdir()
        yield output


def _require_earlier_output(folder: Path, command: str) -> None:
    listed = _listed_files(folder, command)
    if not listed and any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise RequestError(
            f"{folder} is not empty, and is not a folder that `rope-export {command}` wrote.",
            "Choose another path, or pass --force to write into it.",
        )
    for name in sorted(listed.keys() - _unchanged_files(folder, command).keys()):
        if (folder / name).exists():
            raise RequestError(f"{folder / name} has changed since it was written.", FORCE_IT)
        # A graph that was renamed still needs its data, whose name starts with its own.
        for other in listed:
            if other.startswith(name) and (folder / other).exists():
                raise RequestError(
                    f"{folder / name} was moved or removed, and {other} may still be needed.", FORCE_IT
                )


def _listed_files(folder: Path, command: str) -> dict[str, str]:
    """Return the hash of each file that the command wrote into a folder, by its relative name."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return dict(manifest["files"]) if manifest["written_by"] == command else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}  # The folder is then taken for someone else's.


def _unchanged_files(folder: Path, command: str) -> dict[str, str]:
    """Return the hashes of the manifest's files that lie in the folder just as they were written."""
    unchanged = {}
    for name, digest in _listed_files(folder, command).items():
        path = folder / name
        is_inside = path.resolve().is_relative_to(folder.resolve())
        if is_inside and path.is_file() and not is_read_only(path) and sha256_of(path) == digest:
            unchanged[name] = digest
    return unchanged
