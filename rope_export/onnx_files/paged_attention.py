"""Reads a file with PagedAttention as one sequence with a growing cache, for which it is GroupQueryAttention.

That holds where the caller's blocks go straight into the operator, so that no other node can misuse them.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from rope_export.onnx_files.editing import Editor, needed_values, remove_unused
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.operator_definitions import attributes_of, replace_outputs, runtime_node

PAGED_ATTENTION = "com.microsoft:PagedAttention"
# The places of its inputs.
KEYS, VALUES, SEQUENCE_ENDS, PAST_LENGTHS, BLOCK_TABLE, COS, SIN, SLOTS, SINKS, Q_NORM, K_NORM = range(3, 14)
METADATA = 16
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
    needed = needed_values(copy.graph)
    nodes = [node for node in graph if operator(node) == PAGED_ATTENTION]
    editor = Editor(graph[0])
    first = nodes[0].inputs
    tokens = next(each for each in graph.inputs if each not in first)
    keys = first[KEYS]
    assert keys is not None
    past = editor.length(keys, 2)
    new = editor.length(tokens, 0)
    total = editor.op("Cast", editor.op("Add", past, new), to=ir.DataType.INT32)
    lengths = editor.op("Sub", total, np.array(1, np.int32)), editor.op("Squeeze", total)
    for node in nodes:
        _replace(node, lengths)
    for place, value in ((PAST_LENGTHS, past), (SEQUENCE_ENDS, editor.op("Concat", [0], new, axis=0))):
        if given := first[place]:
            given.replace_all_uses_with(editor.op("Cast", value, to=ir.DataType.INT32))
    remove_unused(graph, needed)
    for value in [each for each in graph.inputs if not each.uses()]:
        graph.inputs.remove(value)
    NameFixPass()(copy)
    return copy


def _is_plain(node: ir.Node, first: ir.Node) -> bool:
    given = [input_at(node, place) for place in (KEYS, VALUES, *CALLERS_OWN)]
    # These have no meaning for a growing cache, so no other node may read them.
    opaque = [input_at(node, place) for place in (KEYS, VALUES, BLOCK_TABLE, SLOTS, METADATA)]
    return (
        all(value is None or value.is_graph_input() for value in given)
        and all(value is not None and len(value.shape or ()) == 4 for value in given[:2])
        and all(input_at(node, place) is input_at(first, place) for place in (SEQUENCE_ENDS, PAST_LENGTHS))
        and all(
            operator(reader) == PAGED_ATTENTION for value in opaque if value for reader in value.consumers()
        )
        and node.attributes.get_string("kv_cache_layout", "SEPARATE") != "LATENT"
        and not node.attributes.get_int("rotary_offset")
    )


def _replace(node: ir.Node, lengths: tuple[ir.Value, ir.Value]) -> None:
    editor = Editor(node)
    heads = node.attributes.get_int("kv_num_heads", 1)
    operands = [value and editor.op("Unsqueeze", value, [0]) for value in node.inputs[:KEYS]]
    pasts = [value for value in node.inputs[KEYS : VALUES + 1] if value]
    cos, sin, sinks, q_norm, k_norm = (input_at(node, place) for place in (COS, SIN, SINKS, Q_NORM, K_NORM))
    inputs = [*operands, *pasts, *lengths, cos, sin, None, None, sinks, None, None, q_norm, k_norm]
    attributes = attributes_of(node, *SHARED_ATTRIBUTES) | {"causal": node.attributes.get_int("is_causal", 1)}
    result, *presents = runtime_node(editor, "GroupQueryAttention", inputs, attributes, outputs=3)
    replace_outputs(node, [editor.op("Squeeze", result, [0]), *presents])
    for past, present in zip(pasts, presents, strict=True):
        assert past.shape is not None
        past.shape = ir.Shape([1, heads, "past", past.shape[3]])
        present.shape = ir.Shape([1, heads, "total", past.shape[3]])
