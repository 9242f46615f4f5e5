"""Finds the RoPEs of a transformers model: one for each part and layer type that its own code rotates.

A part is the model itself, or a piece of it with a config of its own, such as its text model or vision tower.
"""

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
from rope_export.sources.variant import Upstream, Variant, with_shared_context

TEXT_KEYS = ("text", "llm", "language")
# A config may hold these parameters under an older name, so they are recognised by their values.
RENAMED_PARAMETERS = ("rope_theta", "partial_rotary_factor", "base")
# Checking a config's values takes a head's size, which only a model that runs can give.
PLACEHOLDER_HEAD_DIM = 128


@dataclass(frozen=True)
class Part:
    # The keys that lead from the model's config to this part's.
    path: tuple[str, ...]
    config: Any
    # The JSON that describes it: its own table, or the enclosing one if the file is flat.
    document: Mapping[str, Any]

    @property
    def model_type(self) -> str:
        return type(self.config).model_type

    @property
    def name(self) -> str:
        """The name by which --part chooses it."""
        if self.path:
            words = [key.removesuffix("_config") for key in self.path]
            return ".".join("text" if word in TEXT_KEYS else word for word in words)

        if "text_config" in self.config.sub_configs:
            return "main"
        family = families().get(self.model_type)
        if family and (family.axial or family.reader == "dinov3"):
            return "vision"
        return "text"

    @property
    def has_rope(self) -> bool:
        return has_rope(self.config)


def parts_of(config: Any, document: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[Part]:
    """Yield the model itself, and then its parts at any depth. `document` is the JSON of `config`."""
    yield Part(path, config, document)
    for key in sorted(config.sub_configs):
        part_config = getattr(config, key, None)
        if part_config is not None:
            table = document[key] if isinstance(document.get(key), dict) else document
            yield from parts_of(part_config, table, (*path, key))


def config_variants(config: Any, document: Mapping[str, Any], part: str | None = None) -> list[Variant]:
    """Return the RoPEs of a model.

    Args:
        config: The model's transformers config.
        document: The JSON that the config was made from.
        part: The name of the one part to read. With None, every part that has a RoPE is read.

    Raises:
        RequestError: The model has no RoPE or no such part, or a part's RoPE is invalid or not supported.
    """
    parts = [candidate for candidate in parts_of(config, document) if candidate.has_rope]
    if not parts:
        raise UnsupportedError(
            f"model_type = {config.model_type!r} declares no RoPE.",
            "transformers' model rotates nothing, whatever RoPE keys the file holds. Name a model with RoPE.",
        )
    if part is not None:
        name = choose("--part", part, [candidate.name for candidate in parts])
        parts = [candidate for candidate in parts if candidate.name == name]

    variants = []
    for chosen in parts:
        try:
            variants += part_variants(chosen, part_family(chosen.model_type))
        except RequestError as error:
            if len(parts) == 1:
                raise
            other_names = ", ".join(other.name for other in parts if other is not chosen)
            remedy = f"Choose another part with --part ({other_names})."
            raise type(error)(f"{chosen.name} part: {error.cause}", f"{remedy} {error.remedy}") from error
    return variants


def part_variants(part: Part, family: Family) -> list[Variant]:
    """Run a part without its weights, and return a variant for each layer type that rotates.

    Raises:
        RequestError: The part does not run, no layer rotates, or the RoPE is invalid or not supported.
    """
    if family.reads_parameters:
        part.config.standardize_rope_params()
    by_layer_type = layer_parameters(part.config)
    layers = _survey(part, family, by_layer_type)
    rotating = [layer for layer in layers if layer.observation.rotates]
    if not rotating:
        raise UnsupportedError(
            f"With these settings, no layer of {part.model_type} rotates.", START_FROM_SPEC
        )

    groups: dict[str | None, list[Layer]] = {}
    for layer in rotating:
        layer_type = layer.layer_type if by_layer_type else None
        groups.setdefault(layer_type, []).append(layer)
    if by_layer_type and not all(by_layer_type.get(layer_type or "") for layer_type in groups):
        raise UnsupportedError(
            f"{part.model_type} does not choose among {', '.join(by_layer_type)} by its layer_types.",
            START_FROM_SPEC,
        )

    plain_layers = _indices([layer for layer in layers if not layer.observation.rotates])
    variants = [_variant(part, family, name, groups[name]) for name in sorted(groups, key=str)]
    return [replace(variant, plain_layers=plain_layers) for variant in with_shared_context(variants)]


def _survey(part: Part, family: Family, by_layer_type: Mapping[str, Any] | None) -> list[Layer]:
    """Return the part's attention layers, or none if its config turns RoPE off."""
    try:
        return Oracle(part.config, family).survey()
    except NoRotaryError:
        return []
    except Exception as error:  # a model raises whatever its code does
        # A bad value deserves its own message, rather than the crash that it causes upstream.
        if by_layer_type:
            for layer_type in [name for name, parameters in by_layer_type.items() if parameters]:
                _require_sound_values(part, family, layer_type)
        else:
            _require_sound_values(part, family, None)
        raise UnsupportedError(
            f"transformers' own {part.model_type} cannot run with this config, so there is nothing to prove "
            f"a graph against. {summary(error)}",
            f"Check the config's sizes and RoPE settings. {START_FROM_SPEC}",
        ) from error


def _require_sound_values(part: Part, family: Family, layer_type: str | None) -> None:
    if family.reads_parameters:
        spec, _ = spec_of(part.config, family, layer_type, PLACEHOLDER_HEAD_DIM, {"q": 1, "k": 1})
        complete(spec["rope_parameters"], spec.get("max_position_embeddings"), "rope_parameters.")


def _variant(part: Part, family: Family, layer_type: str | None, layers: list[Layer]) -> Variant:
    """Return the variant for layers that share a RoPE."""
    heads = layers[0].observation.heads
    spec, notes = spec_of(part.config, family, layer_type, _shared_head_dim(layers), heads)
    [variant] = spec_variants(spec)

    # Layers that gave the same bits rotate alike, so the first of them speaks for all.
    first_by_fingerprint = {layer.observation.fingerprint: layer.name for layer in reversed(layers)}
    calls = sum(layer.observation.calls for layer in layers)
    return replace(
        variant,
        part=part.name,
        layer_type=layer_type,
        defaults=tuple(_defaulted_keys(variant, part.document)),
        notes=(*variant.notes, *notes),
        layers=_indices(layers),
        upstream=Upstream(part.config, family, tuple(first_by_fingerprint.values()), calls),
    )


def _shared_head_dim(layers: list[Layer]) -> int:
    head_dims: set[int] = set()
    for layer in layers:
        head_dims.update(layer.observation.after[name].shape[-1] for name in "qk")
    if len(head_dims) > 1:
        raise UnsupportedError(
            f"Layers that share a RoPE have heads of {sorted(head_dims)}.", START_FROM_SPEC
        )
    return head_dims.pop()


def _indices(layers: list[Layer]) -> tuple[int, ...]:
    return tuple(sorted({layer.index for layer in layers if layer.index is not None}))


def _defaulted_keys(variant: Variant, document: Mapping[str, Any]) -> Iterator[str]:
    """Yield the keys of the variant's spec that the file does not give, under their own or an older name."""
    settings = list(settings_in(document))
    given_keys = {*document, *(setting.meaning for setting in settings)}
    given_values = [setting.value for setting in settings]

    for key, value in entries(variant.spec.get("rope_parameters", variant.spec)):
        is_given = value in given_values if key in RENAMED_PARAMETERS else key in given_keys
        if not is_given:
            yield key

    is_length_given = "max_position_embeddings" in given_keys or "n_positions" in given_keys
    if "max_position_embeddings" in variant.spec and not is_length_given:
        yield "max_position_embeddings"
