"""Turns one part's transformers config into the content of a spec file: what the model reads, and no more."""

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


class _HunyuanAlpha(Document):
    """The values from which Hunyuan computes its theta."""

    alpha: Factor
    rope_theta: Theta


def layer_parameters(config: Any) -> dict[str, Mapping[str, Any] | None] | None:
    """Return the RoPE parameters of each layer type, or None if all layers share theirs."""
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
    """Return the type of each layer, or an empty list if the config names none."""
    if _is_sam3(config):
        return [
            "full_attention" if index in config.global_attn_indexes else "sliding_attention"
            for index in range(config.num_hidden_layers)
        ]
    return getattr(config, "layer_types", None) or []


def dinov3_theta(config: Any) -> float:
    if "rope_parameters" in config.__dataclass_fields__:
        return config.rope_parameters["rope_theta"]
    return config.rope_theta


def sam3_side(config: Any) -> int:
    """Return the number of columns in the one grid that SAM 3's global layers are built for."""
    return int(np.ravel(config.image_size)[0] // np.ravel(config.patch_size)[0])


def _is_sam3(config: Any) -> bool:
    return families().get(type(config).model_type, Family()).reader == "sam3"


def spec_of(
    config: Any, family: Family, layer_type: str | None, head_dim: int, heads: Mapping[str, int]
) -> tuple[dict[str, Any], list[str]]:
    """Return the content of a spec file for one RoPE of a config, and notes on what was left out of it.

    Args:
        config: The transformers config of one part.
        family: That part's family.
        layer_type: The layer type to describe, or None if all layers share a RoPE.
        head_dim: The channels of a head, as the model's layers really have them.
        heads: The number of heads of "q" and of "k".

    Raises:
        RequestError: A parameter is unknown or not valid, or no graph can express it.
    """
    if family.reader == "dinov3":
        return _dinov3_spec(config, head_dim, heads["q"]), []

    given: Any
    if family.reader == "gptj":
        given = {"partial_rotary_factor": _gptj_rotary_factor(config, head_dim)}
    elif layer_type:
        by_layer_type = layer_parameters(config) or {}
        given = by_layer_type[layer_type]
    else:
        given = config.rope_parameters
    parameters, notes = _read_parameters(given, family, layer_type is not None, head_dim)

    spec = {
        "kind": "transformers",
        # A spec with no model_type has half-split pairs.
        "model_type": None if family.is_switched_off(config) else type(config).model_type,
        "head_dim": head_dim,
        "max_position_embeddings": None if family.axial else getattr(config, "max_position_embeddings", None),
        "num_attention_heads": heads["q"],
        "num_key_value_heads": heads["k"],
        "rope_parameters": parameters,
    }
    return {key: value for key, value in spec.items() if value is not None}, notes


def _dinov3_spec(config: Any, head_dim: int, heads: int) -> dict[str, Any]:
    # The class token comes before the register tokens.
    prefix_tokens = 1 + config.num_register_tokens
    return {
        "kind": "dinov3",
        "embed_dim": head_dim * heads,
        "num_heads": heads,
        "base": dinov3_theta(config),
        "prefix_tokens": prefix_tokens,
    }


def _gptj_rotary_factor(config: Any, head_dim: int) -> float:
    """Return a partial_rotary_factor that rotates exactly `rotary_dim` channels."""
    exact = (config.rotary_dim or head_dim) / head_dim
    if int(head_dim * exact) == round(head_dim * exact):
        return exact
    # Half a channel is added, so that int(head_dim * factor) cannot round down.
    return exact + 0.5 / head_dim


def read_keys(family: Family, rope_type: object, is_per_layer_type: bool) -> set[str]:
    """Return the keys of rope_parameters that transformers' code reads for this family and rope_type."""
    required, optional = TYPE_KEYS.get(str(rope_type), ((), ()))
    read = {*COMMON_KEYS, *required, *optional}
    if family.latent or (rope_type in ("default", "axial") and not family.partial):
        read.remove("partial_rotary_factor")
    if is_per_layer_type:
        read.discard("truncate")
    if not family.sections:
        read.remove("mrope_section")
    if rope_type == "axial" and family.reader != "sam3":
        read.remove("factor")
    return read


def _read_parameters(
    given: Mapping[str, Any], family: Family, is_per_layer_type: bool, head_dim: int
) -> tuple[dict[str, Any], list[str]]:
    """Return the parameters that the model reads, and notes on the others."""
    values = {key: value for key, value in given.items() if value is not None and key not in UNREAD}
    values.setdefault("rope_type", "default")
    # This refuses an unknown type.
    choose("rope_type", str(values["rope_type"]), TYPE_KEYS)

    notes = []
    if family.reader == "hunyuan" and values["rope_type"] == "dynamic" and values.get("alpha"):
        alpha = _HunyuanAlpha.parse({key: values[key] for key in ("alpha", "rope_theta")}).alpha
        del values["alpha"]
        values["rope_type"] = "default"
        values["rope_theta"] = values["rope_theta"] * alpha ** (head_dim / (head_dim - 2))
        notes.append(
            f"dynamic with alpha = {alpha} is static in this family: a default RoPE of larger theta."
        )

    keys_read = read_keys(family, values["rope_type"], is_per_layer_type)
    unread_keys = [key for key in values if key not in keys_read]
    for key in unread_keys:
        value = values.pop(key)
        _require_safe_to_omit(key, value)
        needs_no_note = key == "partial_rotary_factor" and (value == 1 or family.latent)
        if not needs_no_note:
            reason = OUTSIDE_ROPE.get(key, "is not read by this model")
            notes.append(f"{key} = {brief(value)} {reason}, so the graph does not hold it.")
    return values, notes


def _require_safe_to_omit(key: str, value: Any) -> None:
    """Refuse a parameter that the spec would leave out, and that may still change the rotation."""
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
