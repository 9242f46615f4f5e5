"""Reads spec files of kind `transformers`, which describe a RoPE with the keys of a config.json."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rope_export.core.errors import RequestError, brief
from rope_export.core.layouts import Layout, axial_pairs, mrope_axes
from rope_export.core.rope import Rope
from rope_export.core.schedules import Fixed, frozen
from rope_export.core.sizes import MAX_POSITIONS
from rope_export.sources.families import Family, family_of
from rope_export.sources.parameters import ORIGINAL, Parameters, complete, context_of, schedule_of
from rope_export.sources.validation import MAX_HEAD_DIM, Document, Heads, Length, Whole
from rope_export.sources.variant import Variant, with_shared_context

MAX_LAYER_TYPES = 64


class TransformersSpec(Document):
    misplaced: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(Parameters.model_fields, "Move it under [rope_parameters]."),
        "rope_scaling": "Its name is now rope_parameters.",
        "hidden_size": "Give head_dim instead: hidden_size / num_attention_heads.",
    }
    kind: Literal["transformers"]
    model_type: str | None = None
    head_dim: Annotated[Whole, Field(ge=2, le=MAX_HEAD_DIM)]
    max_position_embeddings: Length | None = None
    num_attention_heads: Heads | None = None
    num_key_value_heads: Heads | None = None
    rope_parameters: dict[str, Any] = Field(default_factory=dict)


def transformers_variants(table: Mapping[str, Any]) -> list[Variant]:
    """Return a variant for each layer type of the spec, or one if all layers share a RoPE."""
    spec = TransformersSpec.parse(table)
    by_layer_type = {name: value for name, value in spec.rope_parameters.items() if isinstance(value, dict)}
    if not by_layer_type:
        return [_variant(spec, spec.rope_parameters, None)]

    for key, value in spec.rope_parameters.items():
        if key not in by_layer_type:
            raise RequestError(
                f"rope_parameters.{key} = {brief(value)} stands beside tables for layer types.",
                "Move it into each layer type's table.",
            )
    if len(by_layer_type) > MAX_LAYER_TYPES:
        raise RequestError(f"There are {len(by_layer_type)} layer types.", f"Give at most {MAX_LAYER_TYPES}.")
    variants = [_variant(spec, by_layer_type[name], name) for name in sorted(by_layer_type)]
    return with_shared_context(variants)


def _variant(spec: TransformersSpec, given: Mapping[str, Any], layer_type: str | None) -> Variant:
    prefix = f"rope_parameters.{layer_type}." if layer_type else "rope_parameters."
    values = complete(given, spec.max_position_embeddings, prefix)
    family = _settle_family(spec.model_type, values)
    rope = _rope(spec, values, family, prefix)

    notes = []
    if values["rope_type"] == "dynamic" and ORIGINAL in values:
        notes.append(f"dynamic ignores {ORIGINAL}: its threshold is max_position_embeddings.")
    heads = spec.num_attention_heads or 1
    return Variant(
        rope,
        spec=spec.model_dump(exclude_none=True) | {"rope_parameters": values},
        defaults=tuple(key for key in values if key not in given),
        part="vision" if family.axial else "text",
        layer_type=layer_type,
        notes=tuple(notes),
        heads=heads,
        kv_heads=spec.num_key_value_heads or heads,
        context=None if rope.two_dimensional else context_of(spec.max_position_embeddings, values),
    )


def _settle_family(model_type: str | None, values: dict[str, Any]) -> Family:
    """Return the family whose layout the spec means, and add the values that it implies to `values`."""
    axial = values["rope_type"] == "axial"
    has_sections = "mrope_section" in values
    if model_type is not None:
        family = family_of(model_type, axial)
    elif axial:
        family = Family(axial="hw")
    elif has_sections:
        family = Family(bands="contiguous")
    else:
        family = Family()
    if family.axial and values["rope_type"] == "default":
        values["rope_type"] = "axial"
        axial = True

    if family.reader == "dinov3":
        raise RequestError(f"model_type = {model_type!r} has a kind of its own.", 'Use kind = "dinov3".')
    if axial != bool(family.axial):
        raise RequestError(
            f"rope_type = {values['rope_type']!r} does not exist in model_type = {model_type!r}.",
            "Axial RoPE belongs to vision models, and takes no scaling but a factor.",
        )
    if has_sections and family.bands in (None, "alternating"):
        raise RequestError(
            f"mrope_section = {values['mrope_section']} is set, but {model_type or 'axial'} has no MRoPE.",
            'Remove it, or use a text model_type that has MRoPE, such as "qwen2_vl".',
        )

    if family.sections:
        values.setdefault("mrope_section", family.sections)
    return family


def _rope(spec: TransformersSpec, values: Mapping[str, Any], family: Family, prefix: str) -> Rope:
    pairs = _rotated_pairs(spec, values, family)
    layout = Layout(spec.head_dim, pairs, family.pairing)
    schedule = schedule_of(values, pairs, spec.max_position_embeddings, prefix)

    if family.axial:
        axes, frequency_indices = axial_pairs(family.axial, pairs)
        axial_schedule = Fixed(frozen(schedule.at(1)[frequency_indices]))
        return Rope("mrope" if family.axis_count == 3 else "axial", axial_schedule, axes, layout)

    if family.reversed:
        if not isinstance(schedule, Fixed):
            raise RequestError(
                f"{values['rope_type']} is not supported for model_type = {spec.model_type!r}.",
                "Use a rope_type whose frequencies do not depend on the length.",
            )
        schedule = replace(schedule, frequencies=frozen(-schedule.at(1)))

    amplitude = values.get("attention_factor", 1.0)
    rope = Rope("sequence", schedule, (0,) * pairs, layout, amplitude, context=_scaled_context(spec, values))
    if family.bands:
        axes = mrope_axes(family.bands, values.get("mrope_section", []), pairs)
        return replace(rope, kind="mrope", axes=axes)
    return rope


def _rotated_pairs(spec: TransformersSpec, values: Mapping[str, Any], family: Family) -> int:
    """Return the number of channel pairs that rotate, or refuse a width that the axes cannot share."""
    fraction = 1.0 if values["rope_type"] == "proportional" else values["partial_rotary_factor"]
    width = int(spec.head_dim * fraction)
    if family.axial == "thw":
        # The three axes get equal shares of whole pairs. What is left over passes through.
        multiple = 6
        width -= width % multiple
    elif family.axial:
        multiple = 4
    else:
        multiple = 2

    if width == 0 or width % multiple:
        raise RequestError(
            f"head_dim = {spec.head_dim} with partial_rotary_factor = {fraction} rotates {width} channels.",
            f"Make that a positive multiple of {multiple}.",
        )
    return width // 2


def _scaled_context(spec: TransformersSpec, values: Mapping[str, Any]) -> int:
    """Return the length of lookup tables: what the spec declares, or what its scaling reaches.

    That may be more than `context_of` gives, since users run a scaled model past its declared length.
    """
    declared = spec.max_position_embeddings or 0
    unscaled = declared if values["rope_type"] in ("linear", "dynamic") else values.get(ORIGINAL, 0)
    scaled = int(unscaled * values.get("factor", 1))
    return min(max(declared, scaled), MAX_POSITIONS)
