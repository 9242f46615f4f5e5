"""Finds the RoPE settings of a config.json, wherever they stand and under whichever name.

A block is a table of RoPE settings, such as rope_scaling. A bare key has a general name, such as "factor",
which does not show that it is about RoPE. A key's meaning is the one name for all of its spellings.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

# The lookbehinds keep out words such as "property" and "europe".
ROPE_KEY = re.compile(
    r"(?<!p)(?<!eu)rope|rotary|(^|_)(ntk|yarn|theta)(_|$)|neox_style"
    r"|^(original_max_position_embeddings|(short|long)_factor|interleaved|beta_(fast|slow))$"
    r"|^(mscale|inv_freq|compress_pos_emb|nope_layer\w*)$"
)
# These names are also used for other things. They count only beside the settings of a model with RoPE.
BARE_KEY = re.compile(
    r"(scaling_|attention_|(low|high)_freq_)?factor|mscale_all_dim|base|normalize_coords|(min|max)_period"
)
TRANSFORMERS_BLOCKS = ("rope_scaling", "rope_parameters")
# Their keys are names of modules, labels or files.
NOT_SETTINGS = (
    "quantization_config",
    "quantization",
    "compression_config",
    "auto_map",
    "id2label",
    "label2id",
)
# A key means what its first matching pattern gives. From "width" on, those are facts and not parameters.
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
    """One key of a config.json that bears on RoPE."""

    # The key as the file has it, as a dotted path from the table that was searched.
    key: str
    value: Any
    # transformers' name for it, where it has one.
    meaning: str
    layer_type: str | None = None
    # Whether it stands in one of the `TRANSFORMERS_BLOCKS`. Other blocks do not count.
    in_block: bool = False
    is_bare: bool = False


def settings_in(table: Mapping[str, Any], with_bare_keys: bool = False) -> Iterator[Setting]:
    """Yield the settings of the table itself and of its RoPE blocks, and not of other tables inside it."""
    for key, value in table.items():
        if _is_block(key, value):
            yield from _block_settings(key, value)
        elif isinstance(value, dict):
            continue
        elif ROPE_KEY.search(_snake_case(key)):
            yield Setting(key, value, _meaning(key), _layer_type_in(key))
        elif with_bare_keys and BARE_KEY.fullmatch(_snake_case(key)):
            yield Setting(key, value, _meaning(key), is_bare=True)


def _block_settings(block_key: str, block: Mapping[str, Any]) -> Iterator[Setting]:
    """Yield the settings of a block. A table inside it holds those of one layer type."""
    in_block = block_key in TRANSFORMERS_BLOCKS
    for name, entry in block.items():
        if isinstance(entry, dict):
            prefix = f"{block_key}.{name}" if name else block_key
            for key, value in entry.items():
                yield Setting(f"{prefix}.{key}", value, _meaning(key), layer_type=name, in_block=in_block)
        else:
            yield Setting(f"{block_key}.{name}", entry, _meaning(name), in_block=in_block)


def _layer_type_in(key: str) -> str | None:
    """Return the layer type that a word of the key names, like "local" in rope_local_base_freq."""
    for words, layer_type in LAYER_WORDS.items():
        if re.search(rf"(^|_)({words})_", key):
            return layer_type
    return None


def inner_tables(table: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the key and content of each table one level down, also in lists, that may hold settings.

    RoPE blocks are left out, since `settings_in` reads those.
    """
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
    """Tell whether this is a table of RoPE settings. One with a model_type is the config of a part."""
    return isinstance(value, dict) and "model_type" not in value and bool(ROPE_KEY.search(_snake_case(key)))


def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|-", "_", key).lower()


def _meaning(key: str) -> str:
    key = _snake_case(key)
    for pattern, meaning in MEANINGS.items():
        if re.fullmatch(pattern, key):
            return meaning
    return key
