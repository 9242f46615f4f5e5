"""Spells out, from their specifications, the operators of onnxruntime that have no kernel for the CPU.

The result is a copy for reading and for probes. It is never written.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from rope_export.core.schedules import ladder
from rope_export.onnx_files.editing import Editor, needed_values, remove_unused, substitute
from rope_export.onnx_files.external_data import is_absent
from rope_export.onnx_files.functions import as_it_runs
from rope_export.onnx_files.nodes import all_nodes, input_at, operator
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION, SPARSE_ATTENTION
from rope_export.onnx_files.reading import OLDEST_OPSET

INT64 = ir.DataType.INT64
FLOAT = ir.DataType.FLOAT
# The inputs of GroupQueryAttention that take the weights of a norm on q and on k.
Q_NORM = 14
K_NORM = 15
DEFAULT_NORM_EPSILON = 1e-6
# The kernel of com.microsoft's Attention has this base built in.
BUILT_IN_THETA = 1e4
HIDDEN = -1e4


def as_specified(model: ir.Model) -> ir.Model:
    """Return the model itself if it has no such operator. One that is not understood stays as it is."""
    if model.opset_imports[""] < OLDEST_OPSET or not any(map(_speller, all_nodes(model))):
        return model
    copy = as_it_runs(model).clone()
    needed = {graph: needed_values(graph) for graph in copy.graphs()}
    for node in list(copy.graph.all_nodes()):
        if spell := _speller(node):
            spell(node)
    for graph, values in reversed(needed.items()):
        remove_unused(graph, values)
    NameFixPass()(copy)
    return copy


def _speller(node: ir.Node) -> Callable[[ir.Node], None] | None:
    name = operator(node)
    if name == GROUP_QUERY_ATTENTION and input_at(node, Q_NORM):
        return _norms_ahead
    # After a past, its kernel gives all the new tokens one position, and its specification is silent.
    if name == "com.microsoft:Attention" and node.attributes.get_int("do_rotary") and not input_at(node, 4):
        return _projecting_attention
    spellers = {"com.microsoft:GemmaRotaryEmbedding": _gemma_rotation, SPARSE_ATTENTION: _sparse}
    return spellers.get(name)


def runtime_node(
    editor: Editor, name: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], outputs: int = 1
) -> Sequence[ir.Value]:
    return editor.insert(
        ir.node(name, inputs, attributes, domain="com.microsoft", num_outputs=outputs)
    ).outputs


def attributes_of(node: ir.Node, *names: str) -> dict[str, Any]:
    return {name: node.attributes[name].value for name in names if name in node.attributes}


def replace_outputs(node: ir.Node, results: Sequence[ir.Value]) -> None:
    for old, new in zip(node.outputs, results, strict=False):
        substitute(old, new)


def _given(node: ir.Node, *places: int) -> list[ir.Value]:
    return [value for value in (input_at(node, at) for at in places) if value]


def _gemma_rotation(node: ir.Node) -> None:
    op = Editor(node).op
    (angles, q, q_turned, k, k_turned) = _given(node, *range(5))
    cos, sin = (
        op("Unsqueeze", op("Cast", op(each, angles), to=ir.DataType.FLOAT16), [1]) for each in ("Cos", "Sin")
    )
    pairs = ((q, q_turned), (k, k_turned))
    replace_outputs(node, [op("Add", op("Mul", x, cos), op("Mul", turned, sin)) for x, turned in pairs])


def _norms_ahead(node: ir.Node) -> None:
    """The operator applies an RMS norm to each head of q and of k, before it rotates."""
    editor = Editor(node)
    weights = _given(node, Q_NORM, K_NORM)
    if len(weights) < 2 or (tensor := ir.convenience.get_const_tensor(weights[0])) is None:
        return
    heads = [node.attributes.get_int(name, 0) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    operands = _given(node, 0, 1, 2)
    if len(operands) == 1:
        widths = editor.constant(np.array(heads) * tensor.size)
        operands = list(
            editor.insert(ir.node("Split", [operands[0], widths], {"axis": -1}, num_outputs=3)).outputs
        )
    shared = node.attributes.get_float("qk_norm_epsilon", DEFAULT_NORM_EPSILON)
    for place, (side, weight) in enumerate(zip("qk", weights, strict=True)):
        split = editor.op("Reshape", operands[place], [0, 0, heads[place], tensor.size])
        epsilon = node.attributes.get_float(f"{side}_norm_epsilon", shared)
        normed = editor.op("SimplifiedLayerNormalization", split, weight, axis=-1, epsilon=epsilon)
        operands[place] = editor.op("Reshape", normed, [0, 0, heads[place] * tensor.size])
    for place, value in (*enumerate(operands), (Q_NORM, None), (K_NORM, None)):
        node.replace_input_with(place, value)


def _projecting_attention(node: ir.Node) -> None:
    editor = Editor(node)
    (x, matrix) = _given(node, 0, 1)
    op = editor.op
    heads = node.attributes.get_int("num_heads", 1)
    if (tensor := ir.convenience.get_const_tensor(matrix)) is None:
        return
    widths = list(node.attributes.get_ints("qkv_hidden_sizes") or [tensor.shape.numpy()[1] // 3] * 3)
    packed = op("MatMul", x, matrix)
    for bias in _given(node, 2):
        packed = op("Add", packed, bias)
    split = ir.node("Split", [packed, editor.constant(np.array(widths))], {"axis": -1}, num_outputs=3)
    q, k, v = editor.insert(split).outputs
    rotated = node.attributes.get_int("rotary_embedding_dim") or widths[0] // heads
    positions = op("Unsqueeze", op("Range", 0, op("Squeeze", editor.length(x, 1)), 1), [1])
    angles = op(
        "Mul", op("Cast", positions, to=FLOAT), ladder(BUILT_IN_THETA, rotated // 2).astype(np.float32)
    )
    tables = [op("Cast", op(each, angles), to=tensor.dtype) for each in ("Cos", "Sin")]
    rotation = {"num_heads": heads, "rotary_embedding_dim": rotated}
    start = editor.constant(np.array([0]))
    q, k = (runtime_node(editor, "RotaryEmbedding", [value, start, *tables], rotation)[0] for value in (q, k))
    attributes = attributes_of(node, "num_heads", "scale", "unidirectional", "mask_filter_value")
    inputs = [q, k, v, None, input_at(node, 3), input_at(node, 5)]
    substitute(node.outputs[0], runtime_node(editor, "MultiHeadAttention", inputs, attributes)[0])


def _sparse(node: ir.Node) -> None:
    """It is GroupQueryAttention with a mask of blocks, which its indices give in CSR form."""
    editor = Editor(node)
    (q, past_key, past_value, starts, columns, total, lengths) = _given(node, 0, *range(3, 9))
    stored = [ir.convenience.get_const_tensor(value) for value in (starts, columns)]
    arrays = [tensor.numpy() for tensor in stored if tensor is not None and not is_absent(tensor)]
    if len(arrays) < 2:
        return
    op = editor.op
    heads = node.attributes.get_int("num_heads", 1)
    count = arrays[0].shape[1] - 1
    blocks = np.full((heads, count, count), HIDDEN, np.float32)
    for head in range(heads):
        own_starts, own_columns = (array[head % len(array)] for array in arrays)
        blocks[head, np.repeat(np.arange(count), np.diff(own_starts)), own_columns[: own_starts[-1]]] = 0
    bias = None
    if np.tril(blocks).any():
        end = op("Squeeze", op("Cast", total, to=INT64))
        size = node.attributes.get_int("sparse_block_size", 1)
        first = op("Sub", end, op("Squeeze", editor.length(q, 1)))
        rows = op("Gather", blocks[None], op("Div", op("Range", first, end, 1), size), axis=2)
        bias = op(
            "Cast",
            op("Gather", rows, op("Div", op("Range", 0, end, 1), size), axis=3),
            to=past_key.dtype or FLOAT,
        )
    last = op("Sub", lengths, np.array(1, np.int32))
    inputs = [
        *node.inputs[:3],
        past_key,
        past_value,
        last,
        total,
        input_at(node, 9),
        input_at(node, 10),
        None,
        bias,
    ]
    attributes = attributes_of(node, "num_heads", "kv_num_heads", "scale", "do_rotary", "rotary_interleaved")
    replace_outputs(node, runtime_node(editor, "GroupQueryAttention", inputs, attributes, outputs=3))
