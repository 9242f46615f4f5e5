"""The files of a transformers checkpoint, in a folder or on the Hub."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rope_export.core.errors import RequestError
from rope_export.core.protection import will_read
from rope_export.sources.hub import fetch, is_hub_id

WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.index.json")
# In the order in which transformers prefers them.
ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
SETTINGS_FILES = ("config.json", "generation_config.json", "adapter_config.json")


def weight_files(folder: Path) -> list[Path]:
    return [file for pattern in WEIGHT_FILES for file in folder.glob(pattern)]


def is_function(name: str | os.PathLike[str]) -> bool:
    """file.py:function, or what was meant to be."""
    return bool(re.search(r"\.py(:\w*)?$", os.fspath(name)))


def has_weights(name: str | os.PathLike[str]) -> bool:
    """For a folder, its config.json, a file of weights, or an id on the Hub."""
    path = Path(name)
    if not path.exists():
        return is_hub_id(os.fspath(name))
    if path.is_file() and path.name != "config.json":
        return any(map(path.match, WEIGHT_FILES))
    # The Trainer leaves its arguments beside the config.
    return any(
        file.name != "training_args.bin" for file in weight_files(path if path.is_dir() else path.parent)
    )


def will_read_checkpoint(folder: Path) -> None:
    shards = [folder / name for index in folder.glob("*.index.json") for name in _shards(index)]
    will_read([*(folder / name for name in SETTINGS_FILES), *weight_files(folder), *shards])


def fetch_weights(repository: str, config: Path, document: Mapping[str, Any]) -> None:
    """Into the folder of `config`. Given an id, transformers would also send it to a conversion service."""
    revision, named = config.parent.name, document.get("transformers_weights")
    for name in [named] if isinstance(named, str) else ENTRY_FILES:
        if (path := fetch(repository, name, revision)) is not None:
            for shard in _shards(path) if name.endswith(".json") else ():
                fetch(repository, shard, revision)
            return
    raise RequestError(
        "The model has no weights that transformers reads.", "Name one with safetensors or .bin weights."
    )


def _shards(index: Path) -> list[str]:
    try:
        return sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []  # transformers says what is wrong with it, if it reads it
