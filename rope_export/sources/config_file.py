"""Loads a config.json as a transformers config. Nothing in the file can make code run or be fetched."""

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
# A much larger int would overflow a float.
MAX_INT_AS_FLOAT = 1e300
LAYER_COUNT = re.compile(r"(num|n)_\w*layers?|depth")
# transformers builds lists and tables of these sizes.
COUNT = re.compile(r"(num|n)_\w*(labels|experts|heads?|positions)|\w*(hidden|image)_size|\w*head_dim")
# These select kernels from the Hub, quantizers, or other files. None of them bears on RoPE.
LOADER_KEYS = re.compile(
    r"_?(attn|experts)_implementation\w*|quantization_config|configuration_files|auto_map"
)


def parse_json(text: str) -> dict[str, Any]:
    """Parse a config.json as `json_object` does, and refuse one with no model_type."""
    document = json_object(text)
    if not isinstance(document.get("model_type"), str):
        raise UnsupportedError(NO_MODEL_TYPE, START_FROM_SPEC)
    return document


def json_object(text: str) -> dict[str, Any]:
    """Parse the JSON of a config. A whole number becomes an int, even if it is written as 64.0.

    Raises:
        RequestError: The text is not a JSON object, is nested too deeply, or holds a size past its limit.
    """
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
        limit = _size_limit(key)
        if limit and isinstance(value, int) and value > limit:
            raise RequestError(f"{key} = {brief(value)} is past the limit of {limit:,}.", "Check the value.")
    return document


def _size_limit(key: str) -> int | None:
    if LAYER_COUNT.fullmatch(key):
        return MAX_LAYERS
    if COUNT.fullmatch(key):
        return MAX_COUNT
    return None


def entries(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each key with its value. A table inside gives its own entries, at any depth."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from entries(value)
        else:
            yield key, value


def auto_config(document: Mapping[str, Any]) -> Any:
    """Return the config that transformers makes of the JSON, once its `LOADER_KEYS` are removed.

    Raises:
        RequestError: transformers is not installed, does not know a model_type, or refuses a value.
    """
    with quiet_transformers("A config.json"), tempfile.TemporaryDirectory() as folder:
        from transformers import AutoConfig

        cleaned = _cleaned(document, declared_class=None, remote="auto_map" in document)
        Path(folder, "config.json").write_text(json.dumps(cleaned), "utf-8")
        try:
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each config class raises what it likes
            raise RequestError(
                f"transformers cannot load it. {summary(error).replace(folder, '.')}",
                "Check the config's keys and values against those of this model type.",
            ) from error


def _cleaned(table: Mapping[str, Any], declared_class: Any, remote: bool) -> dict[str, Any]:
    """Copy a table without loader keys, and with floats where transformers' strict fields refuse an int.

    Args:
        table: The JSON of a config, or of one of its parts.
        declared_class: The class that the enclosing config declares for this part, or None at the top.
        remote: Whether the file names remote code.
    """
    config_class = _config_class(table, declared_class, remote)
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


def _config_class(table: Mapping[str, Any], declared_class: Any, remote: bool) -> Any:
    """Return the declared class, or else the one that the table's model_type names, or else None."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if declared_class not in (None, AutoConfig):
        return declared_class
    model_type = table.get("model_type")
    if not isinstance(model_type, str):
        return None
    if model_type not in CONFIG_MAPPING:
        raise unknown_model_type(model_type, remote)
    return CONFIG_MAPPING[model_type]


def _part_class(parent: Any, key: str, table: Mapping[str, Any]) -> Any:
    """Return the config class for the part under `key` of the config class `parent`."""
    from transformers import CONFIG_MAPPING

    model_type = table.get("model_type")
    is_unknown = isinstance(model_type, str) and model_type not in CONFIG_MAPPING
    # A parent's code may know a part's remote type as another name of its own default.
    if is_unknown and f'"{model_type}"' in inspect.getsource(parent):
        return type(getattr(parent(), key))
    return parent.sub_configs[key]


def _leaf_types(annotation: Any) -> set[Any]:
    """Return the innermost types of an annotation, such as float and NoneType for `list[float] | None`."""
    leaves = set()
    for argument in get_args(annotation):
        leaves |= _leaf_types(argument)
    return leaves or {annotation}


def _as_floats(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_floats(item) for item in value]
    if type(value) is int and abs(value) < MAX_INT_AS_FLOAT:
        return float(value)
    return value
