"""Tells from a file's inputs, outputs and operators which part of a model it is."""

import re
from enum import StrEnum

import onnx_ir as ir

from rope_export.onnx_files.dataflow import Flow
from rope_export.onnx_files.functions import as_it_runs
from rope_export.onnx_files.interface.signature import CONTENT, Role, Signature
from rope_export.onnx_files.operator_groups import RUNTIME_DOMAIN

RESULT_NAME = re.compile("logits|last_hidden_state|pooler|(token|sentence)_embedding", re.IGNORECASE)
PIXEL_NAME = re.compile("pixel|image|video|patch", re.IGNORECASE)
AUDIO_NAME = re.compile("input_(values|features)|audio|wave|speech|mel", re.IGNORECASE)
# transformers' processors give images and sound under these names.
PROCESSED_NAMES = ("pixel_values", "input_values", "input_features")
# These hold a whole attention layer or a rotation, or a compiled graph that may.
MAY_ATTEND = re.compile("Attention|Rotary|EPContext")


class FileKind(StrEnum):
    DECODER = "decoder"
    ENCODER = "encoder"
    VISION_TOWER = "vision tower"
    AUDIO_ENCODER = "audio encoder"
    EMBEDDINGS = "embeddings"
    # Such as a projector, a head or a codec.
    NO_ATTENTION = "no attention"


def kind_of(model: ir.Model, signature: Signature) -> FileKind:
    content = signature.having(*CONTENT)
    takes_tokens = bool(signature.having(Role.IDS, Role.EMBEDDINGS))
    result_names = [info.name for info in signature.outputs if RESULT_NAME.search(info.name)]
    if signature.cache or signature.has_axis("source"):
        return FileKind.DECODER

    # A file that goes from a model's input to its result must have its layers, whatever is left of them.
    takes_pixels = any(info.role == Role.PIXELS or PIXEL_NAME.search(info.name) for info in content)
    takes_sound = any(AUDIO_NAME.search(info.name) for info in content)
    is_whole = bool(result_names) and (takes_tokens or takes_pixels or takes_sound)
    if not is_whole and not _is_tower(signature) and not _may_attend(model, signature):
        takes_only_ids = [info.role for info in signature.inputs] == [Role.IDS]
        return FileKind.EMBEDDINGS if takes_only_ids else FileKind.NO_ATTENTION
    if takes_tokens:
        gives_logits = any("logits" in name for name in result_names)
        return FileKind.DECODER if gives_logits else FileKind.ENCODER
    if signature.two_dimensional or any(PIXEL_NAME.search(info.name) for info in content):
        return FileKind.VISION_TOWER
    return FileKind.AUDIO_ENCODER if takes_sound else FileKind.ENCODER


def _is_tower(signature: Signature) -> bool:
    """Tell whether a file takes what a processor makes, and is no processor itself."""
    takes_them = any(info.name in PROCESSED_NAMES for info in signature.inputs)
    return takes_them and not any(info.name in PROCESSED_NAMES for info in signature.outputs)


def _may_attend(model: ir.Model, signature: Signature) -> bool:
    """Tell whether the graph multiplies two activations, takes a softmax, or has an operator that may."""
    flow = Flow(as_it_runs(model), signature)
    for node in flow.order:
        if MAY_ATTEND.search(node.op_type) or node.domain not in ("", RUNTIME_DOMAIN):
            return True
        is_product = "MatMul" in node.op_type or node.op_type == "Einsum"
        factors = [
            value for value in node.inputs if value in flow.content and not _is_quantizer_setting(value)
        ]
        if is_product and len(factors) > 1:
            return True
        if "Softmax" in node.op_type and node.outputs[0].uses():
            return True
    return False


def _is_quantizer_setting(value: ir.Value) -> bool:
    """Tell whether a value is the scale or the zero point of an activation that is quantized as it runs."""
    node = value.producer()
    return node is not None and node.op_type == "DynamicQuantizeLinear" and value.index() != 0
