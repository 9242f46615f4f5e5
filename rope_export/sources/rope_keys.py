"""The RoPE settings of a config.json, wherever they stand and under whichever name."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

ROPE_KEY = re.compile(
    r"(?<!p)(?<!eu)rope|rotary|(^|_)(ntk|yarn|theta)(_|$)|^(original_max_position_embeddings|(short|long)_factor)$"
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
# By pattern, what a key stands for. The last four are facts about the layout, and no parameters.
MEANINGS = {
    r"type|rope_(scaling_)?type": "rope_type",
    r"(\w+_)?(rope|rotary)(_emb|_embedding)?(_local)?(_freq)?_(theta|base)(_freq)?|theta": "rope_theta",
    r"(rope|rotary)(_emb)?_(pct|percent|percentage|fraction)": "partial_rotary_factor",
    r"rope_(ratio|scale|scaling_factor)": "factor",
    r"(rope|rotary)(_emb|_head)?_dim": "width",
    r"(rope_|rotary_(emb_)?)?interleaved?|rope_traditional": "adjacent",
    r"(rope_|rotary_)?is_neox_style|rope_neox": "half",
    r"(use_)?(rope|rotary)(_(pos_)?emb(eddings?)?)?": "rotates",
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


def settings_in(table: Mapping[str, Any]) -> Iterator[Setting]:
    """Those of the table itself and of its RoPE blocks, and not of other tables inside it."""
    for key, value in table.items():
        if key in BLOCKS and isinstance(value, dict):
            for inner, item in value.items():
                layer_type, items = (inner, item) if isinstance(item, dict) else (None, {inner: item})
                prefix = f"{key}.{layer_type}" if layer_type else key
                yield from (
                    Setting(f"{prefix}.{k}", v, _meaning(k), layer_type, True) for k, v in items.items()
                )
        elif ROPE_KEY.search(_snake_case(key)) and not key.endswith("_config"):
            layer_types = (name for words, name in LAYER_WORDS.items() if re.search(rf"(^|_)({words})_", key))
            yield Setting(key, value, _meaning(key), next(layer_types, None))


def inner_tables(table: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """One level down, also in lists."""
    for key, value in table.items():
        if key in (*BLOCKS, *NOT_SETTINGS):
            continue
        if isinstance(value, dict):
            yield key, value
        elif isinstance(value, list):
            yield from ((f"{key}[{i}]", item) for i, item in enumerate(value) if isinstance(item, dict))


def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|-", "_", key).lower()


def _meaning(key: str) -> str:
    key = _snake_case(key)
    return next((meaning for pattern, meaning in MEANINGS.items() if re.fullmatch(pattern, key)), key)
