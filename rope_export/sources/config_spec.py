"""From one part's transformers config to the content of a spec file: what upstream reads, and no more."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rope_export.core.errors import UnsupportedError, brief, choose
from rope_export.sources.families import START_FROM_SPEC, Family, families
from rope_export.sources.parameters import COMMON_KEYS, TYPE_KEYS, Parameters
from rope_export.sources.validation import Document, Factor, Theta

# Labels and copies that no model reads.
UNREAD = ("type", "mrope_interleaved", "interleaved", "max_position_embeddings")
# Keys that upstream reads for something other than the rotation.
OUTSIDE_ROPE = {"llama_4_scaling_beta": "scales q after the rotation"}


class _Alpha(Document):
    alpha: Factor
    rope_theta: Theta


def layer_parameters(config: Any) -> dict[str, Mapping[str, Any] | None] | None:
    """The parameters of each layer type, or None if all layers share theirs."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if _is_sam3(config):
        # Its global layers squeeze the whole image into the positions of one window.
        factor = sam3_side(config) / config.window_size
        return {"sliding_attention": parameters, "full_attention": parameters | {"factor": factor}}
    # transformers gives a model with one RoPE its rope_type at the top, and ignores any tables beside it.
    if "rope_type" in parameters:
        return None
    tables = {key: value for key, value in parameters.items() if isinstance(value, Mapping | None)}
    return tables if any(tables.values()) else None


def layer_types_of(config: Any) -> list[str]:
    if _is_sam3(config):
        is_global = (index in config.global_attn_indexes for index in range(config.num_hidden_layers))
        return ["full_attention" if each else "sliding_attention" for each in is_global]
    return getattr(config, "layer_types", None) or []


def dinov3_theta(config: Any) -> float:
    declares = "rope_parameters" in config.__dataclass_fields__
    return config.rope_parameters["rope_theta"] if declares else config.rope_theta


def sam3_side(config: Any) -> int:
    """The columns of the one grid that its global layers are built for."""
    return int(np.ravel(config.image_size)[0] // np.ravel(config.patch_size)[0])


def _is_sam3(config: Any) -> bool:
    return families().get(type(config).model_type, Family()).reader == "sam3"


def spec_of(
    config: Any, family: Family, layer_type: str | None, head_dim: int, heads: Mapping[str, int]
) -> tuple[dict[str, Any], list[str]]:
    """The spec, and notes on what was left out of it."""
    if family.reader == "dinov3":
        sizes = {"embed_dim": head_dim * heads["q"], "num_heads": heads["q"]}
        prefix = 1 + config.num_register_tokens
        return {"kind": "dinov3", **sizes, "base": dinov3_theta(config), "prefix_tokens": prefix}, []
    if family.reader == "gptj":
        # Half a channel more than fits, so that int(head_dim * factor) cannot round down.
        exact = (config.rotary_dim or head_dim) / head_dim
        factor = exact if int(head_dim * exact) == round(head_dim * exact) else exact + 0.5 / head_dim
        given: Any = {"partial_rotary_factor": factor}
    else:
        given = (layer_parameters(config) or {})[layer_type] if layer_type else config.rope_parameters
    parameters, notes = _read_parameters(given, family, layer_type is not None, head_dim)
    switched_off = family.switch and not getattr(config, family.switch)
    spec = {
        "kind": "transformers",
        "model_type": None if switched_off else type(config).model_type,
        "head_dim": head_dim,
        "max_position_embeddings": None if family.axial else getattr(config, "max_position_embeddings", None),
        "num_attention_heads": heads["q"],
        "num_key_value_heads": heads["k"],
        "rope_parameters": parameters,
    }
    return {key: value for key, value in spec.items() if value is not None}, notes


def read_keys(family: Family, rope_type: object, nested: bool) -> set[str]:
    """The parameters that upstream's code for this family reads."""
    required, optional = TYPE_KEYS.get(str(rope_type), ((), ()))
    read = {*COMMON_KEYS, *required, *optional}
    if family.latent or (rope_type in ("default", "axial") and not family.partial):
        read.remove("partial_rotary_factor")
    if nested:
        read.discard("truncate")
    if not family.sections:
        read.remove("mrope_section")
    if rope_type == "axial" and family.reader != "sam3":
        read.remove("factor")
    return read


def _read_parameters(
    given: Mapping[str, Any], family: Family, nested: bool, head_dim: int
) -> tuple[dict[str, Any], list[str]]:
    values = {key: value for key, value in given.items() if value is not None and key not in UNREAD}
    notes = []
    choose("rope_type", str(values.setdefault("rope_type", "default")), TYPE_KEYS)
    if family.reader == "hunyuan" and values["rope_type"] == "dynamic" and values.get("alpha"):
        alpha = _Alpha.parse({key: values[key] for key in ("alpha", "rope_theta")}).alpha
        del values["alpha"]
        values |= {
            "rope_type": "default",
            "rope_theta": values["rope_theta"] * alpha ** (head_dim / (head_dim - 2)),
        }
        notes.append(
            f"dynamic with alpha = {alpha} is static in this family: a default RoPE of larger theta."
        )
    read = read_keys(family, values["rope_type"], nested)
    for key in [key for key in values if key not in read]:
        value = values.pop(key)
        if key.endswith("_mscale"):
            raise UnsupportedError(
                f"rope_parameters.{key} = {brief(value)} makes the amplitude depend on the length, "
                "which no graph here can express.",
                START_FROM_SPEC,
            )
        if key not in Parameters.model_fields and key not in OUTSIDE_ROPE:
            raise UnsupportedError(
                f"rope_parameters.{key} = {brief(value)} is not a parameter of any RoPE that is known here.",
                f"Remove it if it has no meaning. {START_FROM_SPEC}",
            )
        if not (key == "partial_rotary_factor" and (value == 1 or family.latent)):
            reason = OUTSIDE_ROPE.get(key, "is not read by this model")
            notes.append(f"{key} = {brief(value)} {reason}, so the graph does not hold it.")
    return values, notes
