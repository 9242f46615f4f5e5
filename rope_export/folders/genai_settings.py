"""Makes the genai_config.json for a decoder that `backbone --target genai` has exported."""

from collections.abc import Mapping
from typing import Any

from rope_export.core.errors import UnsupportedError
from rope_export.onnx_files.interface.signature import Role, Signature

# genai has code of its own for these model types. It runs any other as a plain "decoder".
OWN_TYPES = {"lfm2": "lfm2", "lfm2_moe": "lfm2", "phi3": "phi3", "phimoe": "phimoe"}
# These settings of generation_config.json have the same names in genai.
SEARCH_SETTINGS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
WITHOUT_FOLDER = "Write the graph alone with -o FILE, or use --target onnxruntime."


def genai_settings(
    filename: str,
    signature: Signature,
    shares_cache: bool,
    config: Any,
    generation: Mapping[str, Any],
    context_length: int,
) -> dict[str, Any]:
    """Return the content of genai_config.json.

    Args:
        filename: The name of the decoder's file.
        signature: Its inputs and outputs.
        shares_cache: Whether each past and its present can be one buffer.
        config: transformers' config of the text model.
        generation: The content of generation_config.json.
        context_length: The most tokens that the decoder takes.

    Raises:
        UnsupportedError: genai cannot describe the decoder's cache, or the model has no end token.
    """
    search = {name: generation[name] for name in SEARCH_SETTINGS if generation.get(name) is not None}
    model = {
        "type": OWN_TYPES.get(config.model_type, "decoder"),
        "context_length": context_length,
        "vocab_size": signature.outputs[0].shape[-1],
        **_special_tokens(config, generation),
        "decoder": {"filename": filename} | _decoder(signature, config),
    }
    return {
        "model": model,
        "search": {"max_length": context_length, "past_present_share_buffer": shares_cache, "top_k": 50}
        | search,
    }


def _special_tokens(config: Any, generation: Mapping[str, Any]) -> dict[str, Any]:
    """Return the ids of the special tokens. generation_config.json has the last word, as in transformers."""
    ids = {}
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        candidates = generation.get(name), getattr(config, name, None)
        ids[name] = next((token for token in candidates if token is not None), None)
    end = ids["eos_token_id"]
    if end is None or end == []:
        raise UnsupportedError(
            "genai needs an eos_token_id, and the model has none.", "Add one to its config.json."
        )
    first_end = end[0] if isinstance(end, list) else end
    return {name: first_end if token is None else token for name, token in ids.items()}


def _decoder(signature: Signature, config: Any) -> dict[str, Any]:
    shapes = {info.name: info.shape for info in signature.inputs}
    inputs = {info.name: info.name for info in signature.inputs if info.role != Role.PAST}
    outputs = {"logits": "logits"}
    key_shapes = set()
    for entry in signature.cache:
        if entry.kind not in ("key", "value", "conv", "recurrent"):
            raise UnsupportedError(f"genai has no cache for {entry.past}.", WITHOUT_FOLDER)
        inputs[f"past_{entry.kind}_names"] = str(entry.past).replace(f".{entry.layer}", ".%d")
        outputs[f"present_{entry.kind}_names"] = str(entry.present).replace(f".{entry.layer}", ".%d")
        if entry.axis is not None:
            key_shapes.add(shapes[str(entry.past)])
    if len(key_shapes) != 1:
        raise UnsupportedError("genai needs keys and values of one shape in every layer.", WITHOUT_FOLDER)

    [(_, key_heads, _, head_size)] = key_shapes
    decoder = {
        "session_options": {"provider_options": []},
        "hidden_size": config.hidden_size,
        "head_size": head_size,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": key_heads,
        "num_hidden_layers": max(entry.layer for entry in signature.cache) + 1,
        "inputs": inputs,
        "outputs": outputs,
    }
    if OWN_TYPES.get(config.model_type) == "lfm2":
        lengths = [shapes[str(entry.past)][-1] for entry in signature.cache if entry.kind == "conv"]
        decoder |= {
            "layer_types": config.layer_types,
            "conv_cache_size": max(filter(None, lengths), default=0),
        }
    return decoder
