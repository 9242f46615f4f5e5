"""What a SOURCE names, and which of its RoPEs the request wants."""

import os
from dataclasses import replace
from pathlib import Path

from rope_export.errors import RequestError, brief, choose, suggest
from rope_export.files import read_text
from rope_export.sources.spec_file import builtin_texts, parse_spec
from rope_export.sources.variant import Variant

Source = str | os.PathLike[str]


def load(source: Source, *, part: str | None = None, layer_type: str | None = None) -> list[Variant]:
    """The RoPEs of a source: one for each part and layer type, unless those arguments choose."""
    name = os.fspath(source)
    try:
        variants = [replace(variant, source=name) for variant in _variants(name)]
        return select(variants, part, layer_type)
    except RequestError as error:
        raise error.within(name) from error


def _variants(name: str) -> list[Variant]:
    builtins = builtin_texts()
    if os.path.isfile(name):
        return parse_spec(read_text(Path(name)))
    if name.lower() in builtins:
        return parse_spec(builtins[name.lower()])
    raise RequestError("There is no such built-in or file.", suggest(name, builtins))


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
        choices = [
            " ".join(
                [f"--part {v.part}"] * several_parts + [f"--layer-type {v.layer_type}"] * bool(v.layer_type)
            )
            for v in variants
        ]
        raise RequestError(
            f"{variants[0].source} has {len(variants)} RoPEs, and a file holds one.",
            f"Choose with one of: {'; '.join(choices)}.",
        )
    return variants[0]


def load_builtin(name: str) -> list[Variant]:
    """Unlike `load`, never a file of the same name in the current folder."""
    return [replace(variant, source=name) for variant in parse_spec(builtin_texts()[name])]
