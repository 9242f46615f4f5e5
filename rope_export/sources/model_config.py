"""The RoPEs of a transformers model: one for each part and layer type that its own code rotates."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rope_export.core.errors import RequestError, UnsupportedError, choose, summary
from rope_export.sources.config_file import entries
from rope_export.sources.config_spec import layer_parameters, spec_of
from rope_export.sources.dropped_keys import has_rope
from rope_export.sources.families import START_FROM_SPEC, Family, families, part_family
from rope_export.sources.parameters import complete
from rope_export.sources.rope_keys import settings_in
from rope_export.sources.spec_file import spec_variants
from rope_export.sources.upstream.oracle import Layer, Oracle
from rope_export.sources.upstream.skeleton import NoRotaryError
from rope_export.sources.variant import Upstream, Variant

TEXT_KEYS = ("text", "llm", "language")


@dataclass(frozen=True)
class Part:
    path: tuple[str, ...]
    config: Any
    # The JSON that describes it: its own table, or the enclosing one if the file is flat.
    document: Mapping[str, Any]

    @property
    def model_type(self) -> str:
        return type(self.config).model_type

    @property
    def name(self) -> str:
        words = [key.removesuffix("_config") for key in self.path]
        if not words:
            if "text_config" in self.config.sub_configs:
                return "main"
            family = families().get(self.model_type)
            return "vision" if family and (family.axial or family.reader == "dinov3") else "text"
        return ".".join("text" if word in TEXT_KEYS else word for word in words)

    @property
    def has_rope(self) -> bool:
        return has_rope(self.config)


def parts_of(config: Any, document: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[Part]:
    yield Part(path, config, document)
    for key in sorted(config.sub_configs):
        if (child := getattr(config, key, None)) is not None:
            table = document[key] if isinstance(document.get(key), dict) else document
            yield from parts_of(child, table, (*path, key))


def config_variants(config: Any, document: Mapping[str, Any], part: str | None = None) -> list[Variant]:
    parts = [each for each in parts_of(config, document) if each.has_rope]
    if not parts:
        raise UnsupportedError(
            f"model_type = {config.model_type!r} declares no RoPE.",
            "transformers' model rotates nothing, whatever RoPE keys the file holds. Name a model with RoPE.",
        )
    if part is not None:
        part = choose("--part", part, [each.name for each in parts])
        parts = [each for each in parts if each.name == part]
    variants = []
    for each in parts:
        try:
            variants += part_variants(each, part_family(each.model_type))
        except RequestError as error:
            if len(parts) == 1:
                raise
            remedy = f"Choose another part with --part ({', '.join(p.name for p in parts if p is not each)})."
            raise type(error)(f"{each.name} part: {error.cause}", f"{remedy} {error.remedy}") from error
    return variants


def part_variants(part: Part, family: Family) -> list[Variant]:
    config = part.config
    if family.reads_parameters:
        config.standardize_rope_params()
    nested = layer_parameters(config)
    layers = _survey(part, family, nested)
    rotating = [layer for layer in layers if layer.observation.rotates]
    if not rotating:
        raise UnsupportedError(
            f"With these settings, no layer of {part.model_type} rotates.", START_FROM_SPEC
        )
    groups: dict[str | None, list[Layer]] = {}
    for layer in rotating:
        groups.setdefault(layer.layer_type if nested else None, []).append(layer)
    if nested and not all(nested.get(layer_type or "") for layer_type in groups):
        raise UnsupportedError(
            f"{part.model_type} does not choose among {', '.join(nested)} by its layer_types.",
            START_FROM_SPEC,
        )
    plain = _indices([layer for layer in layers if not layer.observation.rotates])
    return [
        replace(_variant(part, family, layer_type, groups[layer_type]), plain_layers=plain)
        for layer_type in sorted(groups, key=str)
    ]


def _survey(part: Part, family: Family, nested: Mapping[str, Any] | None) -> list[Layer]:
    try:
        return Oracle(part.config, family).survey()
    except NoRotaryError:
        return []
    except Exception as error:  # a model raises whatever its code does
        # A bad value deserves its own message, rather than the crash that it causes upstream.
        for layer_type in [name for name, values in nested.items() if values] if nested else [None]:
            _require_sound_values(part, family, layer_type)
        raise UnsupportedError(
            f"transformers' own {part.model_type} cannot run with this config, so there is nothing to prove "
            f"a graph against. {summary(error)}",
            f"Check the config's sizes and RoPE settings. {START_FROM_SPEC}",
        ) from error


def _require_sound_values(part: Part, family: Family, layer_type: str | None) -> None:
    if family.reads_parameters:
        spec, _ = spec_of(part.config, family, layer_type, 128, {"q": 1, "k": 1})
        complete(spec["rope_parameters"], spec.get("max_position_embeddings"), "rope_parameters.")


def _variant(part: Part, family: Family, layer_type: str | None, layers: list[Layer]) -> Variant:
    first = layers[0].observation
    head_dims = {layer.observation.after[name].shape[-1] for layer in layers for name in "qk"}
    if len(head_dims) > 1:
        raise UnsupportedError(
            f"Layers that share a RoPE have heads of {sorted(head_dims)}.", START_FROM_SPEC
        )
    spec, notes = spec_of(part.config, family, layer_type, head_dims.pop(), first.heads)
    [variant] = spec_variants(spec)
    # Layers that gave the same bits rotate alike, so the first of them speaks for all.
    distinct = {layer.observation.fingerprint: layer.name for layer in reversed(layers)}
    calls = sum(layer.observation.calls for layer in layers)
    return replace(
        variant,
        part=part.name,
        layer_type=layer_type,
        defaults=tuple(_defaults(variant, part.document)),
        notes=(*variant.notes, *notes),
        layers=_indices(layers),
        upstream=Upstream(part.config, family, tuple(distinct.values()), calls),
    )


def _indices(layers: list[Layer]) -> tuple[int, ...]:
    return tuple(sorted({layer.index for layer in layers if layer.index is not None}))


def _defaults(variant: Variant, document: Mapping[str, Any]) -> Iterator[str]:
    """A value counts as given if the file holds it under its own name, or under an older one."""
    settings = list(settings_in(document))
    keys = {*document, *(setting.meaning for setting in settings)}
    values = [setting.value for setting in settings]
    renamed = ("rope_theta", "partial_rotary_factor", "base")
    for key, value in entries(variant.spec.get("rope_parameters", variant.spec)):
        if value not in values if key in renamed else key not in keys:
            yield key
    if "max_position_embeddings" in variant.spec and keys.isdisjoint(
        ["max_position_embeddings", "n_positions"]
    ):
        yield "max_position_embeddings"
