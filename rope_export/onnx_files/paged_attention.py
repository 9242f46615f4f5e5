"""Reads a file with PagedAttention as one sequence with a growing cache, for which it is GroupQueryAttention.

That holds where the caller's blocks go straight into the operator, so that no other node can misuse them.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from rope_export.onnx_files.editing import Editor, needed_values, remove_unused, replace_outputs, runtime_node
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.operator_definitions import attributes_of

PAGED_ATTENTION = "com.microsoft:PagedAttention"
# The places of its inputs.
KEYS, VALUES, SEQUENCE_ENDS, PAST_LENGTHS, BLOCK_TABLE, COS, SIN, SLOTS, SINKS, Q_NORM, K_NORM = range(3, 14)
METADATA = 16
# With these, the caller says where each sequence lies in its blocks.
CALLERS_OWN = (SEQUENCE_ENDS, PAST_LENGTHS, BLOCK_TABLE, SLOTS, METADATA)
SHARED_ATTRIBUTES = (
    "num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "do_rotary", "rotary_interleaved",
    "qk_norm_epsilon",
)  # fmt: skip
PAGED_NOTE = "PagedAttention has no kernel for the CPU. It was read from its specification, for one sequence."


def unpaged(model: ir.Model) -> ir.Model:
    """Return a copy with other inputs, or the model itself if it has no such operator that is understood."""
    nodes = [node for node in model.graph if operator(node) == PAGED_ATTENTION]
    if not nodes or not all(_is_plain(node, nodes[0]) for node in nodes):
        return model

    copy = model.clone()
    graph = copy.graph
    needed = needed_values(graph)
    nodes = [node for node in graph if operator(node) == PAGED_ATTENTION]
    editor = Editor(graph[0])
    paged_inputs = nodes[0].inputs
    tokens = next(value for value in graph.inputs if value not in paged_inputs)
    keys = paged_inputs[KEYS]
    assert keys is not None

    # The lengths that the caller used to give now follow from the shapes.
    past_length = editor.length(keys, 2)
    new_length = editor.length(tokens, 0)
    total = editor.op("Cast", editor.op("Add", past_length, new_length), to=ir.DataType.INT32)
    last_index = editor.op("Sub", total, np.array(1, np.int32))
    total_scalar = editor.op("Squeeze", total)
    for node in nodes:
        _replace(node, last_index, total_scalar)

    sequence_ends = editor.op("Concat", [0], new_length, axis=0)
    for place, value in ((PAST_LENGTHS, past_length), (SEQUENCE_ENDS, sequence_ends)):
        if given := paged_inputs[place]:
            given.replace_all_uses_with(editor.op("Cast", value, to=ir.DataType.INT32))

    remove_unused(graph, needed)
    unused_inputs = [value for value in graph.inputs if not value.uses()]
    for value in unused_inputs:
        graph.inputs.remove(value)
    NameFixPass()(copy)
    return copy


def _is_plain(node: ir.Node, first: ir.Node) -> bool:
    """Tell whether a node can be read as GroupQueryAttention. `first` is the file's first such node."""
    from_caller = [input_at(node, place) for place in (KEYS, VALUES, *CALLERS_OWN)]
    if not all(value is None or value.is_graph_input() for value in from_caller):
        return False
    caches = [input_at(node, KEYS), input_at(node, VALUES)]
    if not all(value is not None and len(value.shape or ()) == 4 for value in caches):
        return False
    if not all(input_at(node, place) is input_at(first, place) for place in (SEQUENCE_ENDS, PAST_LENGTHS)):
        return False

    # These have no meaning for a growing cache, so no other node may read them.
    for place in (KEYS, VALUES, BLOCK_TABLE, SLOTS, METADATA):
        value = input_at(node, place)
        if value and any(operator(reader) != PAGED_ATTENTION for reader in value.consumers()):
            return False

    is_latent = node.attributes.get_string("kv_cache_layout", "SEPARATE") == "LATENT"
    return not is_latent and not node.attributes.get_int("rotary_offset")


def _replace(node: ir.Node, last_index: ir.Value, total: ir.Value) -> None:
    """Put GroupQueryAttention in the place of a node, with a batch of one."""
    editor = Editor(node)
    heads = node.attributes.get_int("kv_num_heads", 1)
    qkv = [editor.op("Unsqueeze", value, [0]) if value else None for value in node.inputs[:KEYS]]
    pasts = [value for value in node.inputs[KEYS : VALUES + 1] if value]
    cos, sin, sinks, q_norm, k_norm = (input_at(node, place) for place in (COS, SIN, SINKS, Q_NORM, K_NORM))
    inputs = [*qkv, *pasts, last_index, total, cos, sin, None, None, sinks, None, None, q_norm, k_norm]
    attributes = attributes_of(node, *SHARED_ATTRIBUTES) | {"causal": node.attributes.get_int("is_causal", 1)}
    result, *presents = runtime_node(editor, "GroupQueryAttention", inputs, attributes, outputs=3)
    replace_outputs(node, [editor.op("Squeeze", result, [0]), *presents])
    for past, present in zip(pasts, presents, strict=True):
        assert past.shape is not None
        past.shape = ir.Shape([1, heads, "past", past.shape[3]])
        present.shape = ir.Shape([1, heads, "total", past.shape[3]])
