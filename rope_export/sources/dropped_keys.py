"""Every RoPE setting of a config.json must be what transformers' model does, or the file is refused."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rope_export.core.errors import UnsupportedError, brief
from rope_export.sources.config_spec import dinov3_theta, layer_parameters, read_keys
from rope_export.sources.families import START_FROM_SPEC, families, refusals
from rope_export.sources.parameters import ORIGINAL, TYPE_KEYS, Parameters
from rope_export.sources.rope_keys import Setting, inner_tables, settings_in
from rope_export.sources.upstream.skeleton import modeling_module

# What a RoPE has where its parameters do not say.
IMPLIED = {"rope_type": "default", "partial_rotary_factor": 1, "factor": 1, "truncate": True, "rotates": True}
IMPLIED |= {"beta_fast": 32, "beta_slow": 1}
# Labels that transformers renames.
RENAMED = {"su": "longrope", "yarn": "longrope", "mrope": "default", "default": "axial"}
MAX_NAMED = 8


def require_nothing_dropped(document: Mapping[str, Any], config: Any) -> None:
    # A model with no RoPE at all is refused for that, and not for the keys that its file has left over.
    if not any(map(has_rope, _with_parts(config))):
        return
    if dropped := [f"{key} = {brief(value)}" for key, value in _dropped(document, config, (), True)]:
        named = " and ".join(dropped[:MAX_NAMED])
        raise UnsupportedError(
            f"transformers loads this file without {named}, so the RoPE would be another.",
            "Move each into the rope_parameters of the part that it is for, or remove it if transformers' "
            f"model is what you mean. {START_FROM_SPEC}",
        )


def declares_rope(config: Any) -> bool:
    """Any config keeps a rope_parameters that it is given, whether or not its model reads one."""
    family = families().get(type(config).model_type)
    declared = "rope_parameters" in config.__dataclass_fields__ or (family and family.reads_parameters)
    return bool(declared and config.rope_parameters)


def has_rope(config: Any) -> bool:
    model_type = type(config).model_type
    return declares_rope(config) or model_type in families() or model_type in refusals()


def _dropped(
    table: Mapping[str, Any], config: Any, outer: tuple[Any, ...], loaded: bool
) -> Iterator[tuple[str, Any]]:
    """`loaded` says whether `config` was made from this table, or only from one that holds it."""
    configs = [*outer, *_with_parts(config)]
    # A setting is for the config that it stands in; failing that, for the text part, or the enclosing model.
    nearest = filter(None, (config, getattr(config, "text_config", None), *configs))
    owner = next(
        (each for each in nearest if declares_rope(each) or type(each).model_type in families()), None
    )
    in_effect = _in_effect(owner) if owner else {}
    is_owners_table = loaded and any(owner is each for each in (config, getattr(config, "text_config", 0)))
    for setting in settings_in(table, with_bare_keys=is_owners_table):
        if not _is_honoured(setting, in_effect, configs if loaded else []):
            yield setting.key, setting.value
    for key, inner in inner_tables(table):
        part = getattr(config, key, None) if key in config.sub_configs else None
        if part is None:
            found = _dropped(inner, config, outer, False)
        else:
            found = _dropped(inner, part, (*outer, config), loaded)
        yield from ((f"{key}.{name}", value) for name, value in found)


def _with_parts(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if getattr(config, key, None) is not None:
            yield from _with_parts(getattr(config, key))


def _in_effect(config: Any) -> dict[str | None, dict[str, Any]]:
    """For each layer type: the parameters as the model uses them, and the facts about its layout."""
    family = families().get(type(config).model_type)
    nested = layer_parameters(config)
    loaded = getattr(config, "rope_parameters", None) if declares_rope(config) else {}
    tables: Mapping[Any, Any] = nested if nested else dict[Any, Any]({None: loaded})
    effects = {}
    for layer_type, given in (
        (name, values) for name, values in tables.items() if isinstance(values, Mapping)
    ):
        values = IMPLIED | {key: value for key, value in given.items() if value is not None}
        if values["rope_type"] == "default":
            values["factor"] = 1
        if family is not None and family.reader == "dinov3":
            values["rope_theta"] = dinov3_theta(config)
            values["normalize_coords"] = "separate"
        values["is_scaled"] = values["rope_type"] not in ("default", "axial")
        values["is_dynamic"] = values["rope_type"] == "dynamic"
        values["is_yarn"] = values["rope_type"] == "yarn"
        if family is not None:
            read = read_keys(family, values["rope_type"], bool(nested))
            if "partial_rotary_factor" not in read and not family.latent:
                values["partial_rotary_factor"] = 1
            values |= {key: IMPLIED.get(key) for key in ("truncate", "mrope_section") if key not in read}
            values["mrope_section"] = values.get("mrope_section") or family.sections
            pairing = "half" if family.switch and not getattr(config, family.switch) else family.pairing
            values["adjacent"] = pairing in ("adjacent", "deinterleave")
            values["half"] = not values["adjacent"]
            values["axes"] = family.axis_count
            values["is_mrope"] = family.bands is not None
            values["mrope_interleaved"] = family.bands in ("interleaved", "ernie")
            values["width"] = _width(config, values["partial_rotary_factor"], family.latent)
        effects[layer_type] = values
    return effects


def _width(config: Any, fraction: Any, latent: bool) -> int | None:
    try:
        if latent:
            return config.qk_rope_head_dim
        return int(
            (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads) * fraction
        )
    except (AttributeError, TypeError, ValueError, OverflowError, RuntimeError, ZeroDivisionError):
        return None


def _is_honoured(
    setting: Setting, in_effect: Mapping[str | None, Mapping[str, Any]], configs: list[Any]
) -> bool:
    """`configs` are those that were given the setting."""
    meaning = setting.meaning
    value = setting.value
    if value is None or (
        not setting.in_block and any(setting.key in c.__dataclass_fields__ for c in configs)
    ):
        return True
    layer_type = setting.layer_type or ("full_attention" if meaning == "rope_theta" else None)
    scopes = [in_effect[layer_type]] if layer_type in in_effect else list(in_effect.values())
    if any(_agrees(setting, values, bool(configs)) for values in scopes):
        return True
    if setting.in_block or (meaning in Parameters.model_fields and not setting.is_bare):
        return not scopes and value == IMPLIED.get(meaning, False)
    if any(_reads(type(config), setting.key) for config in configs):
        return True
    # An unknown switch that is off asks for nothing. A count or a list of layers that is empty does.
    return not value and "layers" not in meaning and not any(meaning in values for values in scopes)


def _agrees(setting: Setting, values: Mapping[str, Any], loaded: bool) -> bool:
    meaning = setting.meaning
    value = setting.value
    if meaning == "rope_type" and isinstance(value, str):
        # A label that is unknown here was renamed by the config that read it, or is refused later.
        is_renamed = loaded and setting.in_block and value not in TYPE_KEYS and values[meaning] != "default"
        return is_renamed or values[meaning] in (value, RENAMED.get(value))
    if meaning == "adjacent" and values.get("mrope_section") and value == values["mrope_interleaved"]:
        return True  # for MRoPE, "interleaved" also names the order of the bands
    if meaning == "axes":
        return str(value).lower().removesuffix("d") == str(values.get(meaning))
    if meaning == ORIGINAL and values["rope_type"] not in ("yarn", "longrope", "llama3"):
        return True
    if meaning not in values and setting.in_block and not value:
        return True
    # NaN is no agreement, and gets a message of its own once the values are checked.
    return meaning in values and (values[meaning] == value or values[meaning] != values[meaning])


def _reads(config_class: type, key: str) -> bool:
    name = re.escape(key)
    modules = {inspect.getmodule(config_class): "self", modeling_module(config_class): "config"}
    return any(
        re.search(rf"""{owner}\.{name}\b|["']{name}["']""", inspect.getsource(module))
        for module, owner in modules.items()
        if module
    )
