"""A small config of any transformers model type. Its heads keep their width, and so its RoPE stays."""

import copy
import json
import re
import tomllib
from pathlib import Path
from typing import Any

import transformers

SETTINGS = tomllib.loads(Path(__file__).with_name("model_settings.toml").read_text("utf-8"))
SMALL = tomllib.loads(Path(__file__).with_name("small_settings.toml").read_text("utf-8"))
HEADS = 2
VOCABULARY = 128
MOST_LAYERS = 6
LAYER_COUNTS = "num_hidden_layers", "num_layers", "n_layers", "n_layer", "depth"
HEAD_COUNTS = "num_attention_heads", "num_heads", "n_heads", "n_head"
WIDTHS = "embed_dim", "hidden_size", "d_model", "n_embd"
# The most that a setting of such a name may be.
CEILINGS = {
    r".*vocab_size(_per_layer_input|_base)?": VOCABULARY,
    r".*(intermediate_size.*|ffn_dim|(ffn|out|moe)_hidden_size|lora_rank|expert_dim)": 64,
    r".*(num_experts|routed_experts|num_local_experts|zero_expert_num)": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k|.*_(n|num)(_key|_value)?_heads": 2,
    r"num_(key_value|kv)_heads|num_sliding_attention_heads": HEADS,
    r"n_group|num_expert_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window|local_attention|attention_chunk_size|attention_window_size|mamba_chunk_size": 16,
    r"index_topk|indexer_budget": 16,
    r"(mamba_d_state|linear_(key_|value_)?head_dim|hidden_size_per_layer_input)": 16,
}


def default_config(model_type: str) -> Any:
    return transformers.CONFIG_MAPPING[model_type](**copy.deepcopy(SETTINGS.get(model_type, {})))


def document_of(config: Any) -> dict[str, Any]:
    return json.loads(config.to_json_string(use_diff=False))


def small_document(model_type: str) -> dict[str, Any]:
    document = document_of(default_config(model_type))
    _shrink(document)
    return document | SMALL.get(model_type, {})


def _shrink(document: dict[str, Any]) -> None:
    heads, width, depth = (
        next((key for key in keys if isinstance(document.get(key), int)), None)
        for keys in (HEAD_COUNTS, WIDTHS, LAYER_COUNTS)
    )
    if heads and width:
        share = HEADS / document[heads]
        for key in document.keys() & WIDTHS:
            # transformers' experts take widths that are multiples of 4.
            document[key] = 4 * round(document[key] * share / 4)
        document[heads] = HEADS
    if depth:
        _keep_few_layers(document, depth)
    for key in ("out_features", "out_indices", "stage_names"):
        document.pop(key, None)
    for key, value in document.items():
        if isinstance(value, dict):
            _shrink(value)
        elif key.endswith("token_id") and value is not None:
            document[key] = min(value[0] if isinstance(value, list) else value, VOCABULARY - 1)
        elif type(value) is int:
            document[key] = min(
                [value, *(most for name, most in CEILINGS.items() if re.fullmatch(name, key))]
            )


def _keep_few_layers(document: dict[str, Any], depth: str) -> None:
    """The first two, and the first of every other kind."""
    count = document[depth]
    lists = [key for key, value in document.items() if isinstance(value, list) and len(value) == count > 4]
    kinds = [str([document[key][index] for key in lists]) for index in range(count)]
    kept = sorted({*map(kinds.index, kinds), min(1, count - 1)})[:MOST_LAYERS]
    document |= {key: [document[key][index] for index in kept] for key in lists} | {depth: len(kept)}
    for key in (key for key in document if key.endswith("_indexes") and document[key]):
        document[key] = [len(kept) - 1]
    if own := document.get("per_layer_config"):
        by_index = {int(index): each for index, each in own.items()}
        document["per_layer_config"] = {kept.index(i): by_index[i] for i in kept if i in by_index}
