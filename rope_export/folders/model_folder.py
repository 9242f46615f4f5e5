"""Lists the ONNX files of a folder or a Hugging Face id, and finds the config that each belongs to."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

from rope_export.core.errors import RequestError
from rope_export.folders.genai_config import GENAI_CONFIG, GenaiConfig
from rope_export.sources.checkpoint import ENTRY_FILES, find_weights
from rope_export.sources.hub import HubName, fetch_matching, is_hub_id

CONFIG = "config.json"
# The subfolder in which optimum and transformers.js look for a model's files.
ONNX_FOLDER = "onnx"
MAX_FILES = 10_000
MAX_ONNX_FILES = 256
ONE_MODEL = "Name the folder of one model."
# These are checkpoints for other runtimes than ONNX's.
CHECKPOINTS = ("*.safetensors", "*pytorch_model*", "*.gguf", "*.h5", "*.msgpack", "*.pth")


def is_folder_or_id(name: str | os.PathLike[str]) -> bool:
    return os.path.isdir(name) or is_hub_id(os.fspath(name))


@dataclass(frozen=True)
class ModelFolder:
    # As the user gave it.
    name: str
    # For an id, this lies in the Hugging Face cache.
    root: Path
    # The id at the commit that was downloaded, or None for a local folder.
    repository: HubName | None = None

    @classmethod
    def open(cls, name: str, fetches_all: bool = False) -> Self:
        """Return a local folder, or download an id's graphs and configs, without their external data.

        With `fetches_all`, every file of an id but its checkpoints is downloaded.

        Raises:
            RequestError: The download fails, or there is no ONNX file.
        """
        try:
            if os.path.isdir(name):
                folder = cls(name, Path(name))
            else:
                patterns = ["*"] if fetches_all else ["*.onnx", f"*{CONFIG}"]
                folder = cls(name, *fetch_matching(name, patterns, CHECKPOINTS))
            folder._require_onnx_files()
        except RequestError as error:
            raise error.within(name) from error
        return folder

    @cached_property
    def files(self) -> list[Path]:
        """Return every file at any depth, apart from hidden ones."""
        entries = list(islice(_walk(self.root), MAX_FILES + 1))
        if len(entries) > MAX_FILES:
            raise RequestError(f"The folder holds more than {MAX_FILES:,} files and folders.", ONE_MODEL)
        return sorted(entry for entry in entries if not entry.is_dir())

    @cached_property
    def onnx_files(self) -> list[Path]:
        """Return the .onnx files, and any that a genai_config.json names, even if they are missing."""
        files = set(self._with_suffix(".onnx"))
        for file in self.files:
            if file.name == GENAI_CONFIG and (genai := GenaiConfig.in_folder(file.parent)):
                files.update(genai.files)
        return sorted(files)

    @property
    def ort_files(self) -> list[Path]:
        """Return the files in onnxruntime's own format, which cannot be read."""
        return self._with_suffix(".ort")

    def label(self, file: Path) -> str:
        """Return the name of a file in reports."""
        return f"{self.name}/{file.relative_to(self.root).as_posix()}" if self.repository else str(file)

    def config_for(self, file: Path) -> Path | None:
        """Return the config.json that is nearest above a file, or None if the folder has none."""
        folders = [folder for folder in file.parents if folder.is_relative_to(self.root)]
        if self.root.resolve().name == ONNX_FOLDER:
            folders.append(self.root.resolve().parent)
        return next((folder / CONFIG for folder in folders if os.path.lexists(folder / CONFIG)), None)

    def fetch_weights(self, config: Path) -> None:
        """Download the checkpoint beside an id's config, if it has one."""
        if self.repository and config.is_relative_to(self.root):
            find_weights(str(self.id_of(config.parent)), config, ENTRY_FILES)

    def id_of(self, folder: Path) -> HubName:
        """Return the id of one of a repository's subfolders."""
        assert self.repository is not None
        subfolder = Path(self.repository.subfolder, folder.relative_to(self.root))
        return self.repository._replace(subfolder="/".join(subfolder.parts))

    def _with_suffix(self, suffix: str) -> list[Path]:
        return [file for file in self.files if file.suffix.lower() == suffix]

    def _require_onnx_files(self) -> None:
        if len(self.onnx_files) > MAX_ONNX_FILES:
            raise RequestError(f"The folder holds more than {MAX_ONNX_FILES} ONNX files.", ONE_MODEL)
        if self.onnx_files:
            return
        if self.ort_files:
            raise RequestError(
                f"{self.ort_files[0].name} is in onnxruntime's .ort format, and there is no ONNX file.",
                "Name the .onnx file that it was converted from.",
            )
        raise RequestError("There is no ONNX file in it.", "To export a model, use `rope-export backbone`.")


def _walk(root: Path) -> Iterator[Path]:
    """Yield the files and folders under a folder. A link is followed, unless it leads back above itself."""

    def refuse(error: OSError) -> None:
        raise RequestError(f"Cannot read {error.filename}: {error.strerror}.", "Check its permissions.")

    if not root.exists():
        # Nothing was downloaded into it.
        return
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        above = {path.resolve() for path in (here, *here.parents) if path.is_relative_to(root)}
        visible = (name for name in subfolders if not name.startswith("."))
        subfolders[:] = sorted(name for name in visible if (here / name).resolve() not in above)
        yield from (here / name for name in (*subfolders, *names) if not name.startswith("."))
