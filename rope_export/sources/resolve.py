"""What a SOURCE names, and which of its RoPEs the request wants."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from rope_export.core.errors import RequestError, brief, choose, nearest, suggest
from rope_export.sources.checkpoint import is_config, will_read_checkpoint
from rope_export.sources.config_file import auto_config, parse_json
from rope_export.sources.hub import NO_CONFIG, fetch_config, is_hub_id
from rope_export.sources.spec_file import builtin_texts, parse_spec
from rope_export.sources.text_file import read_text
from rope_export.sources.variant import Variant
from rope_export.system.api_lock import exclusive

Source = str | os.PathLike[str]


@exclusive
def load(source: Source, *, part: str | None = None, layer_type: str | None = None) -> list[Variant]:
    """The RoPEs of a source: one for each part and layer type, unless those arguments choose."""
    name = os.fspath(source)
    try:
        variants = [replace(variant, source=name) for variant in _variants(name, part)]
        return select(variants, part, layer_type)
    except RequestError as error:
        raise error.within(name) from error


def _variants(name: str, part: str | None) -> list[Variant]:
    builtins = builtin_texts()
    if name.lower() in builtins and not os.path.isfile(name):
        if os.path.isfile(os.path.join(name, "config.json")):
            raise RequestError(
                "That is both a built-in and a model folder.", f"Write ./{name} for the folder."
            )
        return parse_spec(builtins[name.lower()])
    if not os.path.exists(name) and not is_hub_id(name):
        match = nearest(name, builtins)
        raise RequestError(
            "There is no such built-in, file or folder.",
            f"Did you mean {match!r}?"
            if match
            else "Check the path. `rope-export show` lists the built-ins.",
        )
    path = config_path(name)
    if not is_config(path):
        return parse_spec(read_text(path))
    document, config = read_config(path)
    from rope_export.sources.model_config import config_variants  # it imports torch

    return config_variants(config, document, part)


def read_config(path: Path) -> tuple[dict[str, Any], Any]:
    """Return the JSON and transformers' config, or refuse a config that has lost a RoPE setting."""
    document = parse_json(read_text(path))
    config = auto_config(document)
    from rope_export.sources.dropped_keys import require_nothing_dropped  # it imports torch

    require_nothing_dropped(document, config)
    return document, config


def config_path(name: str) -> Path:
    """The file that describes a model, given that file, its folder or its Hugging Face id."""
    if not os.path.isdir(name):
        return Path(name) if os.path.exists(name) else fetch_config(name)
    if not (path := Path(name, "config.json")).exists():
        raise RequestError(
            "The folder holds no config.json.", f"Name a model's folder, or the file itself. {NO_CONFIG}"
        )
    will_read_checkpoint(path.parent)
    return path


def select(variants: list[Variant], part: str | None, layer_type: str | None) -> list[Variant]:
    if part is not None:
        part = choose("--part", part, dict.fromkeys(variant.part for variant in variants))
        variants = [variant for variant in variants if variant.part == part]
    if layer_type is not None:
        choices = [variant.layer_type for variant in variants if variant.layer_type]
        if layer_type not in choices:
            remedy = suggest(layer_type, choices) if choices else "Leave it out: all layers share one RoPE."
            raise RequestError(f"There is no --layer-type {brief(layer_type)}.", remedy)
        variants = [variant for variant in variants if variant.layer_type == layer_type]
    return variants


def only_one(variants: list[Variant]) -> Variant:
    if len(variants) > 1:
        several_parts = len({variant.part for variant in variants}) > 1
        parts = [f"--part {variant.part}" if several_parts else "" for variant in variants]
        types = [f"--layer-type {variant.layer_type}" if variant.layer_type else "" for variant in variants]
        choices = [f"{part} {layer_type}".strip() for part, layer_type in zip(parts, types, strict=True)]
        raise RequestError(
            f"{variants[0].source} has {len(variants)} RoPEs, and a file holds one.",
            f"Choose with one of: {'; '.join(choices)}.",
        )
    return variants[0]


def load_builtin(name: str) -> list[Variant]:
    """Unlike `load`, never a file of the same name in the current folder."""
    return [replace(variant, source=name) for variant in parse_spec(builtin_texts()[name])]
