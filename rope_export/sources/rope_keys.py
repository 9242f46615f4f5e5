"""The RoPE settings of a config.json, wherever they stand and under whichever name."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

ROPE_KEY = re.compile(
    r"(?<!p)(?<!eu)rope|rotary|(^|_)(ntk|yarn|theta)(_|$)|neox_style"
    r"|^(original_max_position_embeddings|(short|long)_factor|interleaved|beta_(fast|slow))$"
    r"|^(mscale|inv_freq|compress_pos_emb|nope_layer\w*)$"
)
# These names are also used for other things. They count only beside the settings of a model with RoPE.
BARE_KEY = re.compile(
    r"(scaling_|attention_|(low|high)_freq_)?factor|mscale_all_dim|base|normalize_coords|(min|max)_period"
)
BLOCKS = ("rope_scaling", "rope_parameters")
# Their keys are names of modules, labels or files.
NOT_SETTINGS = (
    "quantization_config",
    "quantization",
    "compression_config",
    "auto_map",
    "id2label",
    "label2id",
)
# By pattern, what a key stands for. Those from "width" on are facts about the RoPE, and no parameters.
MEANINGS = {
    r"type|rope_(scaling_)?type": "rope_type",
    r"(\w+_)?(rope|rotary)(_emb|_embedding)?(_local)?(_freq)?_(theta|base)(_freq)?|theta|base": "rope_theta",
    r"(rope|rotary)(_emb)?_(pct|percent|percentage|fraction)": "partial_rotary_factor",
    r"rope_(ratio|scale|factor)|(rope_|rotary_)?scaling_factor": "factor",
    r"(rope|rotary)(_emb|_head)?_dims?": "width",
    r"(rope_|rotary_(emb_)?)?interleaved?|rope_traditional": "adjacent",
    r"\w*neox(_rotary)?(_style)?|(rope|rotary)(_split)?_half": "half",
    r"((use|apply|enable)_)?(rope|rotary)(_(pos(ition)?_)?emb(eddings?)?)?(_enabled)?": "rotates",
    r"(rope|rotary)_(mode|axes|num_axes|ndim)": "axes",
    r"(\w+_)?normalize_coords": "normalize_coords",
    r"use_(scaled_rope|rope_scaling)": "is_scaled",
    r"use_dynamic_ntk": "is_dynamic",
    r"use_yarn": "is_yarn",
    r"use_mrope": "is_mrope",
}
LAYER_WORDS = {"swa|local|sliding": "sliding_attention", "global|full": "full_attention"}


@dataclass(frozen=True)
class Setting:
    # As the file has it, from the table that was searched.
    key: str
    value: Any
    # In transformers' name, where it has one.
    meaning: str
    layer_type: str | None = None
    in_block: bool = False
    is_bare: bool = False


def settings_in(table: Mapping[str, Any], with_bare_keys: bool = False) -> Iterator[Setting]:
    """Those of the table itself and of its RoPE blocks, and not of other tables inside it."""
    for key, value in table.items():
        if _is_block(key, value):
            for inner, item in value.items():
                layer_type, items = (inner, item) if isinstance(item, dict) else (None, {inner: item})
                prefix = f"{key}.{layer_type}" if layer_type else key
                yield from (
                    Setting(f"{prefix}.{k}", v, _meaning(k), layer_type, key in BLOCKS)
                    for k, v in items.items()
                )
        elif ROPE_KEY.search(_snake_case(key)) and not isinstance(value, dict):
            layer_types = (name for words, name in LAYER_WORDS.items() if re.search(rf"(^|_)({words})_", key))
            yield Setting(key, value, _meaning(key), next(layer_types, None))
        elif with_bare_keys and BARE_KEY.fullmatch(_snake_case(key)) and not isinstance(value, dict):
            yield Setting(key, value, _meaning(key), is_bare=True)


def inner_tables(table: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """One level down, also in lists."""
    for key, value in table.items():
        if key not in NOT_SETTINGS and not _is_block(key, value):
            yield from _tables_in(key, value)


def _tables_in(key: str, value: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if isinstance(value, dict):
        yield key, value
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _tables_in(f"{key}[{index}]", item)


def _is_block(key: str, value: Any) -> bool:
    return isinstance(value, dict) and "model_type" not in value and bool(ROPE_KEY.search(_snake_case(key)))


def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|-", "_", key).lower()


def _meaning(key: str) -> str:
    key = _snake_case(key)
    return next((meaning for pattern, meaning in MEANINGS.items() if re.fullmatch(pattern, key)), key)
