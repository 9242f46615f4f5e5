"""RoPE settings that a config.json holds and that transformers would lose without a word."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rope_export.core.errors import UnsupportedError, brief
from rope_export.core.rope import Rope
from rope_export.sources.config_file import entries
from rope_export.sources.families import Family, families
from rope_export.sources.parameters import Parameters
from rope_export.sources.upstream.skeleton import modeling_module

ROPE_KEY = re.compile(r"(^|_)(m?rope|rotary)(_|$)")
BLOCKS = ("rope_scaling", "rope_parameters")
OLD_NAMES = {"rotary_pct": "partial_rotary_factor"} | dict.fromkeys(
    ("global_rope_theta", "local_rope_theta", "rope_local_base_freq", "rotary_emb_base"), "rope_theta"
)
# Values that ask for nothing beyond a plain RoPE.
NEUTRAL = {"type": "default", "rope_type": "default", "partial_rotary_factor": 1, "rotary": True}


def require_nothing_dropped(
    document: Mapping[str, Any], config: Any, prefix: str = "", outer: tuple[Any, ...] = ()
) -> None:
    if dropped := [f"{prefix}{key} = {brief(value)}" for key, value in _dropped(document, config, outer)]:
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


def _dropped(document: Mapping[str, Any], config: Any, outer: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    configs = [*outer, *_family_tree(config)]
    # A setting is for the config that it stands in; failing that, for the text part, or the enclosing model.
    nearest = (config, getattr(config, "text_config", None), *configs)
    parameters: Mapping[str, Any] = next(
        (each.rope_parameters for each in filter(None, nearest) if declares_rope(each)), {}
    )
    for key, value in given_settings(document):
        name = key.rpartition(".")[2]
        if (
            not value
            or value == NEUTRAL.get(name)
            or any(key in each.__dataclass_fields__ for each in configs)
        ):
            continue
        if key.startswith(BLOCKS) and isinstance(value, str):
            # A label may be renamed, as Phi-3's su is to longrope, as long as something reads it.
            lost = not parameters
        elif key.startswith(BLOCKS) or name in Parameters.model_fields or name in OLD_NAMES:
            scope = parameters.get("full_attention") or parameters if key == "rope_theta" else parameters
            lost = (OLD_NAMES.get(name, name), value) not in list(entries(scope))
        else:
            lost = key != "rotary_dim" and not any(_reads(type(each), key) for each in configs)
        if lost:
            yield key, value


def _reads(config_class: type, key: str) -> bool:
    name = re.escape(key)
    modules = {inspect.getmodule(config_class): "self", modeling_module(config_class): "config"}
    return any(
        re.search(rf"""{owner}\.{name}\b|["']{name}["']""", inspect.getsource(module))
        for module, owner in modules.items()
        if module
    )


def contradictions(document: Mapping[str, Any], rope: Rope, family: Family) -> Iterator[str]:
    """Notes on settings that say something else than the model does, and that it never reads."""
    facts = {
        "mrope_interleaved": family.bands in ("interleaved", "ernie"),
        "rotary_dim": rope.layout.width,
        **dict.fromkeys(
            ("interleaved", "rope_interleave", "rope_interleaved"), rope.layout.pairing != "half"
        ),
        **dict.fromkeys(("rope", "rotary", "use_rope"), True),
    }
    for key, value in given_settings(document):
        if value is not None and value != facts.get(key.rpartition(".")[2], value):
            yield f"{key} = {brief(value)} is not what transformers' model does. The graph follows the model."
