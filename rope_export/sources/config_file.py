"""A config.json as a transformers config. Nothing in the file can make code run or be fetched."""

import inspect
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from rope_export.core.errors import RequestError, UnsupportedError, brief, summary
from rope_export.sources.families import START_FROM_SPEC, unknown_model_type
from rope_export.sources.upstream.quiet import quiet_transformers
from rope_export.sources.validation import require_shallow, too_deep, whole_if_integral

NO_MODEL_TYPE = "The JSON has no model_type, so it is not the config of a transformers model."
MAX_LAYERS = 1024
MAX_COUNT = 2**20
LAYER_COUNT = re.compile(r"(num|n)_\w*layers?|depth")
# transformers builds lists and tables of these sizes.
COUNT = re.compile(r"(num|n)_\w*(labels|experts|heads?|positions)|\w*(hidden|image)_size|\w*head_dim")
# These select kernels from the Hub, quantizers, or other files. None of them bears on RoPE.
LOADER_KEYS = re.compile(
    r"_?(attn|experts)_implementation\w*|quantization_config|configuration_files|auto_map"
)


def parse_json(text: str) -> dict[str, Any]:
    document = json_object(text)
    if not isinstance(document.get("model_type"), str):
        raise UnsupportedError(NO_MODEL_TYPE, START_FROM_SPEC)
    return document


def json_object(text: str) -> dict[str, Any]:
    try:
        document = json.loads(text, parse_float=lambda number: whole_if_integral(float(number)))
    except ValueError as error:
        raise RequestError(f"The file is not valid JSON: {error}.", "Mend it at that place.") from error
    except RecursionError as error:
        raise too_deep() from error
    require_shallow(document)
    if not isinstance(document, dict):
        raise UnsupportedError(NO_MODEL_TYPE, START_FROM_SPEC)
    for key, value in entries(document):
        limit = MAX_LAYERS if LAYER_COUNT.fullmatch(key) else MAX_COUNT if COUNT.fullmatch(key) else None
        if limit and isinstance(value, int) and value > limit:
            raise RequestError(f"{key} = {brief(value)} is past the limit of {limit:,}.", "Check the value.")
    return document


def entries(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Keys and values at any depth."""
    for key, value in table.items():
        yield from entries(value) if isinstance(value, Mapping) else [(key, value)]


def auto_config(document: Mapping[str, Any]) -> Any:
    with quiet_transformers("A config.json"), tempfile.TemporaryDirectory() as folder:
        from transformers import AutoConfig

        cleaned = _cleaned(document, None, "auto_map" in document)
        Path(folder, "config.json").write_text(json.dumps(cleaned), "utf-8")
        try:
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each config class raises what it likes
            raise RequestError(
                f"transformers cannot load it. {summary(error).replace(folder, '.')}",
                "Mend the value that it names.",
            ) from error


def _cleaned(table: Mapping[str, Any], declared: Any, remote: bool) -> dict[str, Any]:
    """Without loader keys, and with floats where transformers' strict fields refuse a whole number."""
    from transformers import CONFIG_MAPPING, AutoConfig

    config_class = declared
    if declared in (None, AutoConfig):
        model_type = table.get("model_type")
        if isinstance(model_type, str) and model_type not in CONFIG_MAPPING:
            raise unknown_model_type(model_type, remote)
        config_class = CONFIG_MAPPING[model_type] if isinstance(model_type, str) else None
    fields = getattr(config_class, "__dataclass_fields__", {})
    parts = getattr(config_class, "sub_configs", {})
    cleaned = {}
    for key, value in table.items():
        types = _leaf_types(fields[key].type) if key in fields else set()
        if isinstance(value, dict) and key in parts:
            cleaned[key] = _cleaned(value, _part_class(config_class, key, value), remote)
        elif float in types and int not in types:
            cleaned[key] = _as_floats(value)
        elif not LOADER_KEYS.fullmatch(key):
            cleaned[key] = value
    return cleaned


def _part_class(parent: Any, key: str, table: Mapping[str, Any]) -> Any:
    """A parent's code may know a part's remote type as another name of its own default."""
    from transformers import CONFIG_MAPPING

    model_type = table.get("model_type")
    is_unknown = isinstance(model_type, str) and model_type not in CONFIG_MAPPING
    if is_unknown and f'"{model_type}"' in inspect.getsource(parent):
        return type(getattr(parent(), key))
    return parent.sub_configs[key]


def _leaf_types(annotation: Any) -> set[Any]:
    return {leaf for inner in get_args(annotation) for leaf in _leaf_types(inner)} or {annotation}


def _as_floats(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_floats(item) for item in value]
    return float(value) if type(value) is int and abs(value) < 1e300 else value
