"""Spec files of kind `transformers`."""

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
from rope_export.sources.parameters import ORIGINAL, Parameters, complete, schedule_of
from rope_export.sources.validation import MAX_HEAD_DIM, Document, Heads, Length, Whole
from rope_export.sources.variant import Variant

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
    spec = TransformersSpec.parse(table)
    nested = {name: value for name, value in spec.rope_parameters.items() if isinstance(value, dict)}
    if not nested:
        return [_variant(spec, spec.rope_parameters, None)]
    for key, value in spec.rope_parameters.items():
        if key not in nested:
            raise RequestError(
                f"rope_parameters.{key} = {brief(value)} stands beside tables for layer types.",
                "Move it into each layer type's table.",
            )
    if len(nested) > MAX_LAYER_TYPES:
        raise RequestError(f"There are {len(nested)} layer types.", f"Give at most {MAX_LAYER_TYPES}.")
    return [_variant(spec, nested[layer_type], layer_type) for layer_type in sorted(nested)]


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
        spec.model_dump(exclude_none=True) | {"rope_parameters": values},
        tuple(key for key in values if key not in given),
        part="vision" if family.axial else "text",
        layer_type=layer_type,
        notes=tuple(notes),
        heads=heads,
        kv_heads=spec.num_key_value_heads or heads,
    )


def _settle_family(model_type: str | None, values: dict[str, Any]) -> Family:
    """The layout to use. Fills in the values that the family implies."""
    axial = values["rope_type"] == "axial"
    sectioned = "mrope_section" in values
    if model_type is None:
        family = Family(axial="hw") if axial else Family(bands="contiguous" if sectioned else None)
    else:
        family = family_of(model_type, axial)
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
    if sectioned and family.bands in (None, "alternating"):
        raise RequestError(
            f"mrope_section = {values['mrope_section']} is set, but {model_type or 'axial'} has no MRoPE.",
            'Remove it, or use a text model_type that has MRoPE, such as "qwen2_vl".',
        )
    if family.sections:
        values.setdefault("mrope_section", family.sections)
    return family


def _rope(spec: TransformersSpec, values: Mapping[str, Any], family: Family, prefix: str) -> Rope:
    fraction = 1.0 if values["rope_type"] == "proportional" else values["partial_rotary_factor"]
    width = int(spec.head_dim * fraction)
    multiple = 4 if family.axial else 2
    if family.axial == "thw":
        # Three equal shares of whole pairs. What is left over passes through.
        width = width - width % 6
        multiple = 6
    if width == 0 or width % multiple:
        raise RequestError(
            f"head_dim = {spec.head_dim} with partial_rotary_factor = {fraction} rotates {width} channels.",
            f"Make that a positive multiple of {multiple}.",
        )
    pairs = width // 2
    layout = Layout(spec.head_dim, pairs, family.pairing)
    schedule = schedule_of(values, pairs, spec.max_position_embeddings, prefix)
    if family.axial:
        axes, rungs = axial_pairs(family.axial, pairs)
        return Rope(
            "mrope" if family.axis_count == 3 else "axial", Fixed(frozen(schedule.at(1)[rungs])), axes, layout
        )
    if family.reversed:
        if not isinstance(schedule, Fixed):
            raise RequestError(
                f"{values['rope_type']} is not supported for model_type = {spec.model_type!r}.",
                "Use a rope_type whose frequencies do not depend on the length.",
            )
        schedule = replace(schedule, frequencies=frozen(-schedule.at(1)))
    declared = spec.max_position_embeddings or 0
    unscaled = declared if values["rope_type"] in ("linear", "dynamic") else values.get(ORIGINAL, 0)
    context = min(max(declared, int(unscaled * values.get("factor", 1))), MAX_POSITIONS)
    rope = Rope(
        "sequence", schedule, (0,) * pairs, layout, values.get("attention_factor", 1.0), context=context
    )
    if family.bands:
        return replace(
            rope, kind="mrope", axes=mrope_axes(family.bands, values.get("mrope_section", []), pairs)
        )
    return rope
