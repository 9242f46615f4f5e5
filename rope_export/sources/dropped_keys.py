"""Refuses a config.json that holds a RoPE setting which transformers' model does not follow.

transformers loads such a file without complaint, and the setting is "dropped". A setting that the model
follows, or that asks for nothing, is "honoured". rope_keys.py finds the settings.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rope_export.core.errors import UnsupportedError, brief
from rope_export.sources.config_spec import dinov3_theta, layer_parameters, read_keys
from rope_export.sources.families import START_FROM_SPEC, Family, families, refusals
from rope_export.sources.parameters import ORIGINAL, TYPE_KEYS, Parameters
from rope_export.sources.rope_keys import Setting, inner_tables, settings_in
from rope_export.sources.upstream.skeleton import modeling_module

# What a RoPE has where its parameters do not say.
IMPLIED = {
    "rope_type": "default",
    "partial_rotary_factor": 1,
    "factor": 1,
    "truncate": True,
    "rotates": True,
    "beta_fast": 32,
    "beta_slow": 1,
}
# transformers may load each of these values of rope_type as the other one.
RENAMED_TYPES = {"su": "longrope", "yarn": "longrope", "mrope": "default", "default": "axial"}
MAX_KEYS_IN_MESSAGE = 8


def require_nothing_dropped(document: Mapping[str, Any], config: Any) -> None:
    """Compare the RoPE settings of a config.json with the config that transformers made of it.

    Raises:
        UnsupportedError: transformers' model does not follow one of the settings.
    """
    # A model with no RoPE at all is refused for that, and not for the keys that its file has left over.
    if not any(map(has_rope, _with_parts(config))):
        return

    settings = _dropped_settings(document, config, enclosing=(), is_loaded=True)
    dropped = [f"{key} = {brief(value)}" for key, value in settings]
    if dropped:
        named = " and ".join(dropped[:MAX_KEYS_IN_MESSAGE])
        raise UnsupportedError(
            f"transformers loads this file without {named}, so its RoPE would not be the one described.",
            "Move each into the rope_parameters of the part that it is for, or remove it if transformers' "
            f"model is what you mean. {START_FROM_SPEC}",
        )


def declares_rope(config: Any) -> bool:
    """Tell whether the config has rope_parameters that its model reads.

    Any config keeps a rope_parameters that it is given, whether or not its model reads one.
    """
    family = families().get(type(config).model_type)
    is_field = "rope_parameters" in config.__dataclass_fields__
    is_read_by_family = family is not None and family.reads_parameters
    return (is_field or is_read_by_family) and bool(config.rope_parameters)


def has_rope(config: Any) -> bool:
    """Tell whether the config declares a RoPE, or the family table knows its type, if only to refuse it."""
    model_type = type(config).model_type
    return declares_rope(config) or model_type in families() or model_type in refusals()


def _dropped_settings(
    table: Mapping[str, Any], config: Any, enclosing: tuple[Any, ...], is_loaded: bool
) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each dropped setting, in the table and in those inside it.

    Args:
        table: A table of the config.json.
        config: The config that was made from this table, or from the nearest one that holds it.
        enclosing: The configs that `config` is a part of, outermost first.
        is_loaded: Whether `config` was made from this table, and not only from one that holds it.
    """
    configs = [*enclosing, *_with_parts(config)]
    text_config = getattr(config, "text_config", None)
    # A setting is for the config that it stands in; failing that, for the text part, or the enclosing model.
    owner = _first_rope_config([config, text_config, *configs])
    in_effect = _in_effect(owner) if owner else {}
    is_owners_table = is_loaded and _is_config_or_its_text_part(owner, config)

    receivers = configs if is_loaded else []
    for setting in settings_in(table, with_bare_keys=is_owners_table):
        if not _is_honoured(setting, in_effect, receivers):
            yield setting.key, setting.value

    for key, inner_table in inner_tables(table):
        part = getattr(config, key, None) if key in config.sub_configs else None
        if part is None:
            dropped = _dropped_settings(inner_table, config, enclosing, is_loaded=False)
        else:
            dropped = _dropped_settings(inner_table, part, (*enclosing, config), is_loaded)
        for inner_key, value in dropped:
            yield f"{key}.{inner_key}", value


def _first_rope_config(configs: list[Any]) -> Any:
    """Return the first config that declares a RoPE or belongs to a family, or None."""
    for config in configs:
        if config and (declares_rope(config) or type(config).model_type in families()):
            return config
    return None


def _is_config_or_its_text_part(candidate: Any, config: Any) -> bool:
    return candidate is config or (hasattr(config, "text_config") and candidate is config.text_config)


def _with_parts(config: Any) -> Iterator[Any]:
    """Yield the config, and those of its parts at any depth."""
    yield config
    for key in config.sub_configs:
        if getattr(config, key, None) is not None:
            yield from _with_parts(getattr(config, key))


def _in_effect(config: Any) -> dict[str | None, dict[str, Any]]:
    """Return the values that the model uses, by layer type and then by the `meaning` of a setting.

    The one layer type is None if all layers share a RoPE.
    """
    family = families().get(type(config).model_type)
    by_layer_type = layer_parameters(config)
    shared = getattr(config, "rope_parameters", None) if declares_rope(config) else {}
    tables: Mapping[Any, Any] = by_layer_type if by_layer_type else dict[Any, Any]({None: shared})

    in_effect = {}
    for layer_type, parameters in tables.items():
        if not isinstance(parameters, Mapping):
            continue
        values = _scaling_values(parameters)
        if family is not None:
            _apply_family(values, config, family, is_per_layer_type=bool(by_layer_type))
        in_effect[layer_type] = values
    return in_effect


def _scaling_values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters with their defaults, and with the facts that their rope_type implies."""
    values = IMPLIED | {key: value for key, value in parameters.items() if value is not None}
    rope_type = values["rope_type"]
    if rope_type == "default":
        values["factor"] = 1
    values["is_scaled"] = rope_type not in ("default", "axial")
    values["is_dynamic"] = rope_type == "dynamic"
    values["is_yarn"] = rope_type == "yarn"
    return values


def _apply_family(values: dict[str, Any], config: Any, family: Family, is_per_layer_type: bool) -> None:
    """Reset the values that the family's code does not read, and add the facts about its layout."""
    if family.reader == "dinov3":
        values["rope_theta"] = dinov3_theta(config)
        values["normalize_coords"] = "separate"

    keys_read = read_keys(family, values["rope_type"], is_per_layer_type)
    if "partial_rotary_factor" not in keys_read and not family.latent:
        values["partial_rotary_factor"] = 1
    for key in ("truncate", "mrope_section"):
        if key not in keys_read:
            values[key] = IMPLIED.get(key)
    values["mrope_section"] = values.get("mrope_section") or family.sections

    pairing = "half" if family.is_switched_off(config) else family.pairing
    values["adjacent"] = pairing in ("adjacent", "deinterleave")
    values["half"] = not values["adjacent"]
    values["axes"] = family.axis_count
    values["is_mrope"] = family.bands is not None
    values["mrope_interleaved"] = family.bands in ("interleaved", "ernie")
    values["width"] = _rotated_width(config, values["partial_rotary_factor"], family.latent)


def _rotated_width(config: Any, fraction: Any, latent: bool) -> int | None:
    """Return the number of a head's channels that rotate, or None if the config's sizes do not give it."""
    try:
        if latent:
            return config.qk_rope_head_dim
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return int(head_dim * fraction)
    except (AttributeError, TypeError, ValueError, OverflowError, RuntimeError, ZeroDivisionError):
        return None


def _is_honoured(
    setting: Setting, in_effect: Mapping[str | None, Mapping[str, Any]], receivers: list[Any]
) -> bool:
    """Tell whether the model follows a setting. `receivers` are the configs that were given it."""
    meaning = setting.meaning
    value = setting.value
    if value is None:
        return True
    if not setting.in_block and any(setting.key in config.__dataclass_fields__ for config in receivers):
        return True

    ropes = _ropes_meant(setting, in_effect)
    if any(_agrees(setting, values, is_loaded=bool(receivers)) for values in ropes):
        return True

    is_rope_parameter = setting.in_block or (meaning in Parameters.model_fields and not setting.is_bare)
    if is_rope_parameter:
        # It agrees with no RoPE, so it passes only as a default, where there is none to compare it with.
        return not ropes and value == IMPLIED.get(meaning, False)

    if any(_code_reads(type(config), setting.key) for config in receivers):
        return True

    # An unknown switch that is off asks for nothing. A count or a list of layers that is empty does.
    is_known = any(meaning in values for values in ropes)
    return not value and "layers" not in meaning and not is_known


def _ropes_meant(
    setting: Setting, in_effect: Mapping[str | None, Mapping[str, Any]]
) -> list[Mapping[str, Any]]:
    """Return the values in effect for the layer type that a setting is for, or else those for every type."""
    layer_type = setting.layer_type or None
    if layer_type is None and setting.meaning == "rope_theta":
        layer_type = "full_attention"
    if layer_type in in_effect:
        return [in_effect[layer_type]]
    return list(in_effect.values())


def _agrees(setting: Setting, values: Mapping[str, Any], is_loaded: bool) -> bool:
    """Tell whether a setting says what these values in effect do. `is_loaded` means that a config got it."""
    meaning = setting.meaning
    value = setting.value
    if meaning == "rope_type" and isinstance(value, str):
        used_type = values["rope_type"]
        # A label that is unknown here was renamed by the config that read it, or is refused later.
        is_renamed = is_loaded and setting.in_block and value not in TYPE_KEYS and used_type != "default"
        return is_renamed or used_type in (value, RENAMED_TYPES.get(value))

    if meaning == "adjacent" and values.get("mrope_section") and value == values["mrope_interleaved"]:
        # For MRoPE, "interleaved" also names the order of the bands.
        return True
    if meaning == "axes":
        # A file may write 2 as "2D".
        return str(value).lower().removesuffix("d") == str(values.get(meaning))
    if meaning == ORIGINAL and values["rope_type"] not in ("yarn", "longrope", "llama3"):
        # The other types have no use for it.
        return True
    if meaning not in values:
        return setting.in_block and not value

    used_value = values[meaning]
    # NaN equals nothing. It passes here, since it gets a message of its own once the values are checked.
    return used_value == value or used_value != used_value


def _code_reads(config_class: type, key: str) -> bool:
    """Tell whether the source of the config or of its model has the key as an attribute or a string."""
    name = re.escape(key)
    # Each of the two modules has its own name for the config.
    config_variables = {inspect.getmodule(config_class): "self", modeling_module(config_class): "config"}
    for module, variable in config_variables.items():
        if module and re.search(rf"""{variable}\.{name}\b|["']{name}["']""", inspect.getsource(module)):
            return True
    return False
