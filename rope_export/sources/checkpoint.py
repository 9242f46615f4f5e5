"""Finds the files of a transformers checkpoint, in a folder or on the Hub."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from rope_export.core.errors import RequestError
from rope_export.sources.hub import HubName, fetch, is_hub_id
from rope_export.sources.text_file import read_text
from rope_export.system.protection import will_read

WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.index.json")
# Loading starts from one of these. They are in the order in which transformers prefers them.
ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# The names under which transformers, timm and diffusers save weights, whole or in shards.
SAVED_WEIGHTS = (
    "*.safetensors",
    "*.index.json",
    "*.pth",
    "*.gguf",
    "pytorch_model*",
    "diffusion_pytorch_model*",
)
SETTINGS_FILES = ("config.json", "generation_config.json", "adapter_config.json")


def weight_files(folder: Path) -> list[Path]:
    files: list[Path] = []
    for pattern in WEIGHT_FILES:
        files.extend(folder.glob(pattern))
    return files


def is_function(name: str | os.PathLike[str]) -> bool:
    """Tell whether a name is `file.py:function`, or was meant to be."""
    return bool(re.search(r"\.py(:\w*)?$", os.fspath(name)))


def is_config(path: Path) -> bool:
    """Tell a config.json, under any name, from a spec file."""
    return path.suffix.lower() == ".json" or read_text(path).lstrip().startswith("{")


def has_weights(name: str | os.PathLike[str]) -> bool:
    """Tell whether a model comes with weights. Any id on the Hub is taken to have them.

    `name` is such an id, a folder, a config in a folder, or a file of weights.
    """
    path = Path(name)
    if not path.exists():
        return is_hub_id(os.fspath(name))

    if path.is_dir() or path.name == "config.json":
        folder = path if path.is_dir() else path.parent
        if any(folder.glob("*.onnx")) or (folder / "onnx").is_dir():
            # Beside ONNX files, other binaries are common: external data, and compiled graphs.
            return any(any(folder.glob(pattern)) for pattern in (*ENTRY_FILES, "diffusion_pytorch_model*"))
        # The Trainer leaves its arguments beside the config.
        return any(file.name != "training_args.bin" for file in weight_files(folder))
    if any(map(path.match, WEIGHT_FILES)):
        return True

    # A config under another name may lie in any folder, where a stray .bin file is no checkpoint.
    return is_config(path) and _holds_saved_weights(path.parent)


def _holds_saved_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in SAVED_WEIGHTS)


def will_read_checkpoint(folder: Path) -> None:
    """Declare the checkpoint's settings, weights and shards as inputs, which no output may replace."""
    shards: list[Path] = []
    for index in folder.glob("*.index.json"):
        shards.extend(folder / name for name in _shard_names(index))
    settings = [folder / name for name in SETTINGS_FILES]
    will_read([*settings, *weight_files(folder), *shards])


def weights_beside(name: str, config: Path, entries: Sequence[str]) -> Path:
    """Return the path of the first of `entries` that the model has. For an id, download it and its shards.

    Args:
        name: The model's path or Hugging Face id.
        config: The path of its config.json, which for an id lies in the cache.
        entries: The names of weight files or of their indexes, the preferred one first.

    Raises:
        RequestError: The model has none of them, or a download failed.
    """
    path = find_weights(name, config, entries)
    if path is None:
        raise RequestError(
            f"The model has no weights under the names {' or '.join(entries)}.",
            "Name one that has, or rename its file.",
        )
    return path


def find_weights(name: str, config: Path, entries: Sequence[str]) -> Path | None:
    """Do what `weights_beside` does, but return None if the model has none of `entries`.

    The download is done here because transformers, given an id, would send it to a conversion service.
    """
    on_hub = not Path(name).exists()
    commit = commit_of(name, config) if on_hub else None
    for entry in entries:
        path = fetch(name, entry, commit) if on_hub else config.with_name(Path(entry).name)
        if path is None or not path.exists():
            continue
        if on_hub and entry.endswith(".json"):
            for shard in _shard_names(path):
                fetch(name, shard, commit)
        will_read_checkpoint(config.parent)
        return path
    return None


def commit_of(hub_id: str, cached_config: Path) -> str:
    """Return the commit that a config came from, so that the weights are those of this very config."""
    subfolder_depth = len(Path(HubName.parse(hub_id).subfolder).parts)
    # The cache names a snapshot's folder after its commit.
    return cached_config.parents[subfolder_depth].name


def _shard_names(index: Path) -> list[str]:
    """Return the files that an index of weights lists, or none if it cannot be read."""
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        return sorted({str(shard) for shard in weight_map.values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []  # transformers says what is wrong with it, if it reads it
