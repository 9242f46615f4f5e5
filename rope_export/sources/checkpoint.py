"""The files of a transformers checkpoint, in a folder or on the Hub."""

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
# In the order in which transformers prefers them.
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
    return [file for pattern in WEIGHT_FILES for file in folder.glob(pattern)]


def is_function(name: str | os.PathLike[str]) -> bool:
    """file.py:function, or what was meant to be."""
    return bool(re.search(r"\.py(:\w*)?$", os.fspath(name)))


def is_config(path: Path) -> bool:
    """Tell a config.json, under any name, from a spec file."""
    return path.suffix.lower() == ".json" or read_text(path).lstrip().startswith("{")


def has_weights(name: str | os.PathLike[str]) -> bool:
    """For a folder, a config in it, a file of weights, or an id on the Hub."""
    path = Path(name)
    if not path.exists():
        return is_hub_id(os.fspath(name))
    if path.is_dir() or path.name == "config.json":
        folder = path if path.is_dir() else path.parent
        # The Trainer leaves its arguments beside the config.
        return any(file.name != "training_args.bin" for file in weight_files(folder))
    if any(map(path.match, WEIGHT_FILES)):
        return True
    # A config under another name may lie in any folder, where a stray .bin file is no checkpoint.
    return is_config(path) and any(any(path.parent.glob(pattern)) for pattern in SAVED_WEIGHTS)


def will_read_checkpoint(folder: Path) -> None:
    shards = [folder / name for index in folder.glob("*.index.json") for name in _shards(index)]
    will_read([*(folder / name for name in SETTINGS_FILES), *weight_files(folder), *shards])


def weights_beside(name: str, config: Path, entries: Sequence[str]) -> Path:
    """The first of `entries` that the model has. Given an id, transformers would send it to a conversion
    service.
    """
    on_hub = not Path(name).exists()
    # The cache names a snapshot after its commit, so that the weights are those of this very config.
    commit = config.parents[len(Path(HubName.parse(name).subfolder).parts)].name if on_hub else None
    for entry in entries:
        path = fetch(name, entry, commit) if on_hub else config.with_name(Path(entry).name)
        if path is not None and path.exists():
            if on_hub and entry.endswith(".json"):
                for shard in _shards(path):
                    fetch(name, shard, commit)
            will_read_checkpoint(config.parent)
            return path
    raise RequestError(
        f"The model has no weights under the names {' or '.join(entries)}.",
        "Name one that has, or rename its file.",
    )


def _shards(index: Path) -> list[str]:
    try:
        return sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []  # transformers says what is wrong with it, if it reads it
