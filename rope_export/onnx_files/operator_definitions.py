"""Spells out, from their specifications, the operators of onnxruntime that have no kernel for the CPU.

The result is a copy for reading and for probes. It is never written.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from rope_export.core.schedules import ladder
from rope_export.onnx_files.editing import (
    Editor,
    needed_values,
    remove_unused,
    replace_outputs,
    runtime_node,
    substitute,
)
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
# The bias on the scores of a block that is not attended to.
HIDDEN = -1e4
# The inputs of com.microsoft's Attention that follow x and the packed matrix of q, k and v.
ATTENTION_BIAS = 2
ATTENTION_MASK = 3
ATTENTION_PAST = 4
ATTENTION_SCORE_BIAS = 5
# The inputs of SparseAttention that take the rotary tables.
SPARSE_COS = 9
SPARSE_SIN = 10


def as_specified(model: ir.Model) -> ir.Model:
    """Return a copy with those operators spelt out, or the model itself if it has none.

    An operator that is not understood stays as it is.
    """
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
    """Return the function that spells a node out, or None if the node is to stay."""
    name = operator(node)
    if name == GROUP_QUERY_ATTENTION and input_at(node, Q_NORM):
        return _spell_norms
    # After a past, its kernel gives all the new tokens one position, and its specification is silent.
    if (
        name == "com.microsoft:Attention"
        and node.attributes.get_int("do_rotary")
        and not input_at(node, ATTENTION_PAST)
    ):
        return _spell_projecting_attention
    if name == "com.microsoft:GemmaRotaryEmbedding":
        return _spell_gemma_rotation
    if name == SPARSE_ATTENTION:
        return _spell_sparse_attention
    return None


def attributes_of(node: ir.Node, *names: str) -> dict[str, Any]:
    """Return the values of those of the named attributes that the node has."""
    return {name: node.attributes[name].value for name in names if name in node.attributes}


def _given(node: ir.Node, *indices: int) -> list[ir.Value]:
    """Return the inputs at these indices, without any that are left out."""
    inputs = [input_at(node, index) for index in indices]
    return [value for value in inputs if value]


def _split_qkv(editor: Editor, packed: ir.Value, widths: np.ndarray) -> list[ir.Value]:
    split = ir.node("Split", [packed, editor.constant(widths)], {"axis": -1}, num_outputs=3)
    return list(editor.insert(split).outputs)


def _spell_gemma_rotation(node: ir.Node) -> None:
    op = Editor(node).op
    angles, q, q_turned, k, k_turned = _given(node, *range(5))

    def table(function: str) -> ir.Value:
        in_fp16 = op("Cast", op(function, angles), to=ir.DataType.FLOAT16)
        return op("Unsqueeze", in_fp16, [1])

    cos = table("Cos")
    sin = table("Sin")
    q_rotated = op("Add", op("Mul", q, cos), op("Mul", q_turned, sin))
    k_rotated = op("Add", op("Mul", k, cos), op("Mul", k_turned, sin))
    replace_outputs(node, [q_rotated, k_rotated])


def _spell_norms(node: ir.Node) -> None:
    """Move out of GroupQueryAttention the RMS norm that it gives each head of q and k before rotating."""
    editor = Editor(node)
    weights = _given(node, Q_NORM, K_NORM)
    if len(weights) < 2:
        return
    q_weight = ir.convenience.get_const_tensor(weights[0])
    if q_weight is None:
        return

    head_size = q_weight.size
    heads = [node.attributes.get_int(name, 0) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    qkv = _given(node, 0, 1, 2)
    if len(qkv) == 1:
        qkv = _split_qkv(editor, qkv[0], np.array(heads) * head_size)

    shared_epsilon = node.attributes.get_float("qk_norm_epsilon", DEFAULT_NORM_EPSILON)
    for index, (side, weight) in enumerate(zip("qk", weights, strict=True)):
        by_head = editor.op("Reshape", qkv[index], [0, 0, heads[index], head_size])
        epsilon = node.attributes.get_float(f"{side}_norm_epsilon", shared_epsilon)
        normed = editor.op("SimplifiedLayerNormalization", by_head, weight, axis=-1, epsilon=epsilon)
        qkv[index] = editor.op("Reshape", normed, [0, 0, heads[index] * head_size])

    for index, value in enumerate(qkv):
        node.replace_input_with(index, value)
    node.replace_input_with(Q_NORM, None)
    node.replace_input_with(K_NORM, None)


def _spell_projecting_attention(node: ir.Node) -> None:
    """Replace com.microsoft's Attention with a projection, two rotations and MultiHeadAttention."""
    editor = Editor(node)
    x, matrix = _given(node, 0, 1)
    heads = node.attributes.get_int("num_heads", 1)
    weights = ir.convenience.get_const_tensor(matrix)
    if weights is None:
        return

    widths = list(node.attributes.get_ints("qkv_hidden_sizes") or [weights.shape.numpy()[1] // 3] * 3)
    packed = editor.op("MatMul", x, matrix)
    if bias := input_at(node, ATTENTION_BIAS):
        packed = editor.op("Add", packed, bias)
    q, k, v = _split_qkv(editor, packed, np.array(widths))

    rotary_dim = node.attributes.get_int("rotary_embedding_dim") or widths[0] // heads
    tables = _built_in_tables(editor, x, rotary_dim, weights.dtype)
    rotation = {"num_heads": heads, "rotary_embedding_dim": rotary_dim}
    start = editor.constant(np.array([0]))
    q = runtime_node(editor, "RotaryEmbedding", [q, start, *tables], rotation)[0]
    k = runtime_node(editor, "RotaryEmbedding", [k, start, *tables], rotation)[0]

    attributes = attributes_of(node, "num_heads", "scale", "unidirectional", "mask_filter_value")
    inputs = [q, k, v, None, input_at(node, ATTENTION_MASK), input_at(node, ATTENTION_SCORE_BIAS)]
    substitute(node.outputs[0], runtime_node(editor, "MultiHeadAttention", inputs, attributes)[0])


def _built_in_tables(editor: Editor, x: ir.Value, rotary_dim: int, dtype: ir.DataType) -> list[ir.Value]:
    """Add nodes that give the kernel's cos and sin for the tokens of `x`, counted from 0."""
    op = editor.op
    tokens = op("Squeeze", editor.length(x, 1))
    positions = op("Unsqueeze", op("Range", 0, tokens, 1), [1])
    frequencies = ladder(BUILT_IN_THETA, rotary_dim // 2).astype(np.float32)
    angles = op("Mul", op("Cast", positions, to=FLOAT), frequencies)
    return [op("Cast", op(function, angles), to=dtype) for function in ("Cos", "Sin")]


def _spell_sparse_attention(node: ir.Node) -> None:
    """Replace SparseAttention with GroupQueryAttention and a bias that hides the same blocks."""
    editor = Editor(node)
    q, past_key, past_value, row_starts, columns, total, lengths = _given(node, 0, *range(3, 9))
    stored = [ir.convenience.get_const_tensor(value) for value in (row_starts, columns)]
    layout = [tensor.numpy() for tensor in stored if tensor is not None and not is_absent(tensor)]
    if len(layout) < 2:
        return

    blocks = _block_bias(layout[0], layout[1], node.attributes.get_int("num_heads", 1))
    bias = None
    # Causal attention hides the blocks above the diagonal anyway.
    if np.tril(blocks).any():
        block_size = node.attributes.get_int("sparse_block_size", 1)
        token_bias = _token_bias(editor, blocks, block_size, q, total)
        bias = editor.op("Cast", token_bias, to=past_key.dtype or FLOAT)

    last_index = editor.op("Sub", lengths, np.array(1, np.int32))
    cos = input_at(node, SPARSE_COS)
    sin = input_at(node, SPARSE_SIN)
    inputs = [*node.inputs[:3], past_key, past_value, last_index, total, cos, sin, None, bias]
    attributes = attributes_of(node, "num_heads", "kv_num_heads", "scale", "do_rotary", "rotary_interleaved")
    replace_outputs(node, runtime_node(editor, "GroupQueryAttention", inputs, attributes, outputs=3))


def _block_bias(row_starts: np.ndarray, columns: np.ndarray, heads: int) -> np.ndarray:
    """Return the bias of each block, as `[heads, query blocks, key blocks]`.

    The two arrays list the blocks that are attended to, in CSR form. The heads take their layouts in turn.
    """
    count = row_starts.shape[1] - 1
    blocks = np.full((heads, count, count), HIDDEN, np.float32)
    for head in range(heads):
        head_starts = row_starts[head % len(row_starts)]
        head_columns = columns[head % len(columns)]
        rows = np.repeat(np.arange(count), np.diff(head_starts))
        blocks[head, rows, head_columns[: head_starts[-1]]] = 0
    return blocks


def _token_bias(
    editor: Editor, blocks: np.ndarray, block_size: int, q: ir.Value, total: ir.Value
) -> ir.Value:
    """Add nodes that give each pair of a query and a key the bias of its block."""
    op = editor.op
    end = op("Squeeze", op("Cast", total, to=INT64))
    first_query = op("Sub", end, op("Squeeze", editor.length(q, 1)))
    query_blocks = op("Div", op("Range", first_query, end, 1), block_size)
    rows = op("Gather", blocks[None], query_blocks, axis=2)
    key_blocks = op("Div", op("Range", 0, end, 1), block_size)
    return op("Gather", rows, key_blocks, axis=3)
