"""Finds out what a source names, loads its RoPEs, and selects those that the request wants."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rope_export.core.errors import RequestError, brief, choose, nearest, suggest
from rope_export.sources.checkpoint import WEIGHT_FILES, is_config, is_function, will_read_checkpoint
from rope_export.sources.config_file import auto_config, json_object, parse_json
from rope_export.sources.hub import NO_CONFIG, fetch_config, is_hub_id
from rope_export.sources.meta_checkpoint import MetaCheckpoint, is_state_file
from rope_export.sources.spec_file import builtin_texts, parse_spec
from rope_export.sources.text_file import read_text
from rope_export.sources.variant import Variant
from rope_export.system.api_lock import exclusive

Source = str | os.PathLike[str]


@exclusive
def load(source: Source, *, part: str | None = None, layer_type: str | None = None) -> list[Variant]:
    """Return the RoPEs of a source: one `Variant` for each part and layer type. No weights are loaded.

    Args:
        source: The name of a built-in, such as "llama-2"; the path of a spec file, of a config.json or of a
            model's folder; Meta's .pth of a DINOv3;
            or a Hugging Face id, written `owner/name`, or `owner/name@revision:subfolder`
            with either or both of those. For an id, only the config.json is downloaded.
        part: Keep only this part of the model, such as "text" or "vision".
        layer_type: Keep only the RoPE of this layer type, such as "sliding_attention".

    Raises:
        RequestError: The source cannot be found or read, holds an invalid value, or has no such part or
            layer type; or it needs transformers, which is not installed.
        UnsupportedError: The model has no RoPE, needs remote code, has a RoPE that is not supported, or has
            a RoPE setting that transformers ignores. This is a kind of `RequestError`.
    """
    name = os.fspath(source)
    try:
        variants = [replace(variant, source=name) for variant in _variants(name, part)]
        # In a checkpoint, --part has chosen among its models.
        return select(variants, None if is_state_file(name) else part, layer_type)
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
        if match:
            remedy = f"Did you mean {match!r}?"
        else:
            remedy = "Check the path. `rope-export show` lists the built-ins."
        raise RequestError("There is no such built-in, file or folder.", remedy)

    if is_state_file(name):
        return MetaCheckpoint.read(Path(name), part).variants()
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
    """Return the file that describes a model, given that file, its folder or its Hugging Face id.

    Raises:
        RequestError: The model has no config.json, or its download failed.
    """
    if not os.path.isdir(name):
        return Path(name) if os.path.exists(name) else fetch_config(name)

    path = Path(name, "config.json")
    if not path.exists():
        raise RequestError(
            "The folder holds no config.json.", f"Name a model's folder, or the file itself. {NO_CONFIG}"
        )
    will_read_checkpoint(path.parent)
    return path


def config_document(source: object) -> dict[str, Any] | None:
    """Return the JSON of a source's config, or None for a built-in, a spec file, a function or a module.

    Raises:
        RequestError: The config cannot be had or read.
    """
    if not isinstance(source, str | os.PathLike) or is_function(source):
        return None
    name = os.fspath(source)
    is_builtin = name.lower() in builtin_texts() and not os.path.isfile(name)
    is_weights = any(map(Path(name).match, WEIGHT_FILES))
    if is_builtin or is_weights or not (os.path.exists(name) or is_hub_id(name)):
        return None
    try:
        path = config_path(name)
        return json_object(read_text(path)) if is_config(path) else None
    except RequestError as error:
        raise error.within(name) from error


def is_transformers_config(document: Mapping[str, Any]) -> bool:
    """Tell it from timm's and diffusers' configs."""
    return isinstance(document.get("model_type"), str) and document["model_type"] != "timm_wrapper"


def select(variants: list[Variant], part: str | None, layer_type: str | None) -> list[Variant]:
    """Return the variants of this part and this layer type. None stands for any.

    Raises:
        RequestError: No variant has that part, or that layer type.
    """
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
    """Return the single variant.

    Raises:
        RequestError: There are several. The remedy lists the options that choose each.
    """
    if len(variants) > 1:
        has_several_parts = len({variant.part for variant in variants}) > 1
        choices = [_options_choosing(variant, has_several_parts) for variant in variants]
        raise RequestError(
            f"{variants[0].source} has {len(variants)} RoPEs, and a file holds one.",
            f"Choose with one of: {'; '.join(choices)}.",
        )
    return variants[0]


def _options_choosing(variant: Variant, with_part: bool) -> str:
    part_option = f"--part {variant.part}" if with_part else ""
    layer_type_option = f"--layer-type {variant.layer_type}" if variant.layer_type else ""
    return f"{part_option} {layer_type_option}".strip()


def load_builtin(name: str) -> list[Variant]:
    """Return the RoPEs of a built-in. Unlike `load`, this never reads a local file of the same name."""
    return [replace(variant, source=name) for variant in parse_spec(builtin_texts()[name])]
