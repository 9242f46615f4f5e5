"""Compares what genai_config.json says of its decoder with the graph. genai binds every tensor by that."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rope_export.core.errors import RequestError, brief
from rope_export.folders.genai_config import MEND_IT, GenaiConfig
from rope_export.onnx_files.interface.signature import Role, Signature

# The settings that name the input of each role. By default, the input has the setting's own name.
INPUT_SETTINGS = {
    Role.IDS: "input_ids",
    Role.EMBEDDINGS: "inputs_embeds",
    Role.MASK: "attention_mask",
    Role.POSITIONS: "position_ids",
}


def require_described(genai: GenaiConfig, signature: Signature) -> None:
    """Raise RequestError if genai would feed or read the decoder otherwise than its graph is checked."""
    model = genai.document["model"]
    decoder = model["decoder"]
    # A pipeline's stages each have names of their own, and an encoder-decoder has other defaults.
    if not isinstance(decoder, dict) or not decoder.get("filename") or signature.has_axis("source"):
        return
    for setting, stated, fitting in (*_names(decoder, signature), *_sizes(model, signature)):
        if stated not in fitting:
            actual = " or ".join(map(brief, dict.fromkeys(fitting)))
            raise RequestError(
                f"{genai.path}: Its {setting} gives {brief(stated)}, and the graph has {actual}.",
                MEND_IT,
            )


def _names(decoder: Mapping[str, Any], signature: Signature) -> Iterator[tuple[str, object, list[Any]]]:
    """Yield each setting that names a tensor, the name that it gives, and the graph's names for that."""
    inputs = _table(decoder, "inputs")
    outputs = _table(decoder, "outputs")
    for role, setting in INPUT_SETTINGS.items():
        if names := [info.name for info in signature.having(role)]:
            yield setting, inputs.get(setting, setting), names
    results = [info.name for info in signature.outputs if info.role == Role.OUTPUT]
    if results:
        yield "logits", outputs.get("logits", "logits"), ["logits"] if "logits" in results else results

    for entry in signature.cache:
        if entry.kind not in ("key", "value"):
            continue
        for table, setting, default, name in (
            (inputs, f"past_{entry.kind}_names", f"past_key_values.%d.{entry.kind}", entry.past),
            (outputs, f"present_{entry.kind}_names", f"present.%d.{entry.kind}", entry.present),
        ):
            if name:
                yield setting, re.sub("%[diu]", str(entry.layer), str(table.get(setting, default))), [name]


def _sizes(model: Mapping[str, Any], signature: Signature) -> Iterator[tuple[str, object, list[Any]]]:
    """Yield each stated size that the graph fixes, its value, and the graph's lengths for it."""
    decoder = model["decoder"]
    logits_name = _table(decoder, "outputs").get("logits", "logits")
    logits = [info.shape for info in signature.outputs if info.name == logits_name and info.shape]
    pasts = {entry.past for entry in signature.cache if entry.kind == "key"}
    keys = [info.shape for info in signature.inputs if info.name in pasts and len(info.shape) == 4]
    for table, setting, shapes, axis in (
        (model, "vocab_size", logits, -1),
        (decoder, "num_key_value_heads", keys, 1),
        (decoder, "head_size", keys, -1),
    ):
        lengths = [shape[axis] for shape in shapes]
        if lengths and None not in lengths:
            yield setting, table.get(setting), lengths

    layer_count = max((entry.layer + 1 for entry in signature.cache), default=0)
    stated = decoder.get("num_hidden_layers")
    # The last layers may share the cache of earlier ones, so only too low a count is a fault.
    if isinstance(stated, int) and stated < layer_count:
        yield "num_hidden_layers", stated, [layer_count]


def _table(parent: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    table = parent.get(key)
    return table if isinstance(table, dict) else {}
