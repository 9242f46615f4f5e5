"""RoPE settings that a config.json holds and that transformers would lose without a word."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rope_export.errors import UnsupportedError, brief
from rope_export.sources.config_file import entries
from rope_export.sources.families import families
from rope_export.upstream.skeleton import modeling_module

ROPE_KEY = re.compile(r"(^|_)(m?rope|rotary)(_|$)")
BLOCKS = ("rope_scaling", "rope_parameters")
# Numbers that belong in the loaded rope_parameters, under whatever name.
CARRIED = re.compile(r"\w*rope_theta|rope_local_base_freq|partial_rotary_factor|rotary_pct|rotary_emb_base")
# Values that ask for nothing beyond a plain RoPE.
NEUTRAL = {"type": "default", "rope_type": "default", "partial_rotary_factor": 1, "rotary": True}


def require_nothing_dropped(
    document: Mapping[str, Any], config: Any, prefix: str = "", outer: tuple[Any, ...] = ()
) -> None:
    configs = [*outer, *_family_tree(config)]
    if dropped := [f"{prefix}{key} = {brief(value)}" for key, value in _dropped(document, configs)]:
        raise UnsupportedError(
            f"transformers loads this file without {' and '.join(dropped)}, so the RoPE would be another.",
            "Move each into the rope_parameters of the part that it is for, remove it if it has no "
            "meaning, or describe the RoPE in a spec file.",
        )
    for key in config.sub_configs:
        if isinstance(document.get(key), dict) and getattr(config, key, None) is not None:
            require_nothing_dropped(document[key], getattr(config, key), f"{prefix}{key}.", (*outer, config))


def declares_rope(config: Any) -> bool:
    """Any config keeps a rope_parameters that it is given, whether or not its model reads one."""
    family = families().get(type(config).model_type)
    declared = "rope_parameters" in config.__dataclass_fields__ or (family and family.reads_parameters)
    return bool(declared and config.rope_parameters)


def given_settings(document: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        if key in BLOCKS and isinstance(value, dict):
            yield from ((f"{key}.{inner}", setting) for inner, setting in entries(value))
        elif ROPE_KEY.search(key):
            yield key, value


def _family_tree(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if getattr(config, key, None) is not None:
            yield from _family_tree(getattr(config, key))


def _dropped(document: Mapping[str, Any], configs: list[Any]) -> Iterator[tuple[str, Any]]:
    kept = [
        value for config in filter(declares_rope, configs) for _, value in entries(config.rope_parameters)
    ]
    for key, value in given_settings(document):
        if not value or value == NEUTRAL.get(key.rpartition(".")[2]):
            continue
        if any(key in config.__dataclass_fields__ for config in configs):
            continue
        if key.startswith(BLOCKS) or CARRIED.fullmatch(key):
            # A label may be renamed, as Phi-3's su is to longrope, as long as something reads it.
            lost = not kept if isinstance(value, str) else value not in kept
        else:
            lost = not any(_mentions(type(config), key) for config in configs)
        if lost:
            yield key, value


def _mentions(config_class: type, key: str) -> bool:
    modules = inspect.getmodule(config_class), modeling_module(config_class)
    return any(re.search(rf"\b{re.escape(key)}\b", inspect.getsource(module)) for module in modules if module)
