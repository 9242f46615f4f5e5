"""A spec file to start from, made of the values of a config.json that was refused."""

import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tomli_w

from rope_export.core.errors import RequestError, brief
from rope_export.sources.families import START_FROM_SPEC, families
from rope_export.sources.parameters import COMMON_KEYS, TYPE_KEYS
from rope_export.sources.rope_keys import inner_tables, settings_in

NAMES = {
    "head_dim": ("qk_rope_head_dim", "head_dim", "kv_channels"),
    "hidden": ("hidden_size", "n_embd", "d_model", "dim"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "context": ("max_position_embeddings", "seq_length", "n_positions", "max_seq_len"),
}
# By a setting that a config has, a type whose layout suits it.
ALIKE = {"mrope_interleaved": "qwen3_vl", "mrope_section": "qwen2_vl", "adjacent": "glm"}
LABELS = {"su": "longrope", "mrope": "default"}


@contextmanager
def suggesting_spec(document: object, part: str | None = None) -> Iterator[None]:
    """Completes each refusal that offers a spec file."""
    try:
        yield
    except RequestError as error:
        if not error.remedy.endswith(START_FROM_SPEC):
            raise
        text = suggested_spec(document if isinstance(document, dict) else {}, part)
        remedy = f"{error.remedy.removesuffix('.')}, such as:\n\n{textwrap.indent(text, '    ')}"
        raise type(error)(error.cause, remedy) from error


def suggested_spec(document: Mapping[str, Any], part: str | None) -> str:
    """What the config does not say, or says in a way that a spec file has no key for, stands as a comment."""
    _, table = max(_tables(document, ""), key=lambda each: _rank(each[0], each[1], part))
    sizes = {
        what: next((table[name] for name in names if type(table.get(name)) is int and table[name] > 0), None)
        for what, names in NAMES.items()
    }
    head_dim = sizes["head_dim"] or (sizes["hidden"] and sizes["heads"] and sizes["hidden"] // sizes["heads"])
    model_type = table.get("model_type")
    spec = {"kind": "transformers", "head_dim": head_dim, "max_position_embeddings": sizes["context"]}
    lines = tomli_w.dumps({key: value for key, value in spec.items() if value}).splitlines()
    if not head_dim:
        lines.append("# head_dim = ?  The config does not say.")
    settings = [each for each in settings_in(table) if each.value is not None]
    if isinstance(model_type, str) and model_type in families():
        lines.append(f'model_type = "{model_type}"')
    else:
        given = {each.meaning for each in settings if each.value}
        alike = next((name for meaning, name in ALIKE.items() if meaning in given), "llama")
        lines.append(f'model_type = "{alike}"  # Check: name a type that pairs its channels as this one.')
    layer_types = dict.fromkeys(each.layer_type for each in settings if each.in_block)
    used = set()
    for layer_type in [each for each in layer_types if each or len(layer_types) == 1] or [None]:
        mine = [each for each in settings if each.layer_type in (None, layer_type)]
        label = next((str(each.value) for each in mine if each.meaning == "rope_type"), "default")
        label = LABELS.get(label, label)
        known = (*COMMON_KEYS, *(key for keys in TYPE_KEYS.get(label, ()) for key in keys))
        mine = [each for each in mine if each.meaning in known and _is_plain(each.value)]
        used |= {each.key for each in mine}
        values = {each.meaning: each.value for each in mine} | {"rope_type": label}
        block = {"rope_parameters": {layer_type: values} if layer_type else values}
        lines += [
            "",
            *tomli_w.dumps(block, indent=0)
            .replace(",\n", ", ")
            .replace("[\n", "[")
            .replace(", ]", "]")
            .splitlines(),
        ]
    lines += [
        f"# The config also has {brief(s.key)} = {brief(s.value)}." for s in settings if s.key not in used
    ]
    return "\n".join(lines)


def _tables(table: Mapping[str, Any], path: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    yield path, table
    for key, inner in inner_tables(table):
        yield from _tables(inner, f"{path}.{key}")


def _rank(path: str, table: Mapping[str, Any], part: str | None) -> tuple[bool, ...]:
    is_wanted = any(
        word in path for word in ([part] if part and part != "text" else ["text", "llm", "language"])
    )
    has_rope, has_sizes = any(settings_in(table)), any(name in table for name in NAMES["heads"])
    return is_wanted and (has_rope or has_sizes), has_rope, has_sizes


def _is_plain(value: object) -> bool:
    return all(
        isinstance(each, int | float | str) for each in (value if isinstance(value, list) else [value])
    )
