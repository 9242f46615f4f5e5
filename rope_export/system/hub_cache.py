"""Recognises the files of the Hugging Face cache by its layout.

A file of a snapshot, CACHE/REPOSITORY/snapshots/COMMIT/NAME, links to CACHE/REPOSITORY/blobs/ETAG. That may
link on to CACHE/blobs/XX/HASH, which repositories share. Without links, the snapshot holds the file itself.
"""

import os
from pathlib import Path

REPOSITORY_FOLDERS = ("models--*", "datasets--*", "spaces--*")


def blob_folders(file: Path) -> list[Path]:
    """Return the folders that a file of a snapshot may link into, or none for a file elsewhere."""
    for folder in _with_folders_resolved(file).parents:
        repository = folder.parent
        if folder.name == "snapshots" and _is_repository(repository):
            return [(repository / "blobs").resolve(), (repository.parent / "blobs").resolve()]
    return []


def is_in_cache(file: Path) -> bool:
    """Tell whether a path is, or links to, a blob or a file of a snapshot."""
    target = Path(os.path.realpath(file))
    if blob_folders(file) or blob_folders(target):
        return True
    owners = (folder.parent for folder in target.parents if folder.name == "blobs")
    return any(_is_repository(owner) or _holds_repositories(owner) for owner in owners)


def _with_folders_resolved(file: Path) -> Path:
    """Resolve the links among its folders, but not the file's own."""
    return file.parent.resolve() / file.name


def _is_repository(folder: Path) -> bool:
    has_layout = (folder / "snapshots").is_dir() and (folder / "blobs").is_dir()
    return has_layout or any(map(folder.match, REPOSITORY_FOLDERS))


def _holds_repositories(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in REPOSITORY_FOLDERS)
