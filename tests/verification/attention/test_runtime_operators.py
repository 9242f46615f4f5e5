"""onnxruntime's own operators, each as one layer of a Llama. Some have no kernel for the CPU."""

import numpy as np
import onnx
import pytest
from nets import Nodes
from onnx import helper
from small_models import folder_of
from support import codes_of

from rope_export import check

pytestmark = pytest.mark.quick

HEADS = 4
HEAD_DIM = 16
WIDTH = 64
CONTEXT = 128
BLOCK = 16
FREQUENCIES = 1e4 ** (-np.arange(8) / 8)
ANGLES = np.outer(np.arange(CONTEXT), FREQUENCIES)
TABLES = np.cos(ANGLES), np.sin(ANGLES)
RUNTIME = {"domain": "com.microsoft"}
GROUPED = {"num_heads": HEADS, "kv_num_heads": HEADS, "do_rotary": 1, **RUNTIME}
PASTS, PRESENTS = ([f"{name}.0.{kind}" for kind in ("key", "value")] for name in ("past", "present"))
INT32 = onnx.TensorProto.INT32
INT64 = onnx.TensorProto.INT64
FLOAT = 1
HALF = 10


def matrix(columns=WIDTH):
    return np.random.default_rng(columns).standard_normal((WIDTH, columns))


def lengths(g):
    totals = g.Cast(g.ReduceSum("attention_mask", [1], keepdims=0), to=INT32)
    return totals, g.Cast(g.Gather(g.Shape("attention_mask"), 1), to=INT32)


def grouped_with_positions(g, x, wrong):
    totals, total = lengths(g)
    positions = g.Mod("position_ids", 100) if wrong else "position_ids"
    inputs = g.MatMul(x, matrix(3 * WIDTH)), "", "", *PASTS, g.Sub(totals, np.int32(1)), total, *TABLES
    return g.GroupQueryAttention(*inputs, positions, outputs=["mixed", *PRESENTS], **GROUPED)


def grouped_with_norms(g, x, wrong):
    totals, total = lengths(g)
    inputs = g.MatMul(x, matrix(3 * WIDTH)), "", "", *PASTS, g.Sub(totals, np.int32(1)), total, *TABLES
    norms = np.linspace(0.5, 1.5, HEAD_DIM), np.linspace(2, 1, HEAD_DIM)
    epsilon = 1e-2 if wrong else 1e-6
    return g.GroupQueryAttention(
        *inputs, *[""] * 5, *norms, outputs=["mixed", *PRESENTS], qk_norm_epsilon=epsilon, **GROUPED
    )


def sparse(g, x, wrong):
    blocks = np.tri(CONTEXT // BLOCK, dtype=bool)
    blocks[5, 2] = not wrong
    starts = np.pad(blocks.sum(axis=1).cumsum(), (1, 0))[None].astype(np.int32)
    columns = np.nonzero(blocks)[1][None].astype(np.int32)
    (totals, total) = lengths(g)
    inputs = g.MatMul(x, matrix(3 * WIDTH)), "", "", *PASTS, starts, columns, total, totals, *TABLES
    return g.SparseAttention(*inputs, outputs=["mixed", *PRESENTS], sparse_block_size=BLOCK, **GROUPED)


def paged(g, x, wrong):
    inputs = g.MatMul(x, matrix(3 * WIDTH)), "", "", *PASTS, "ends", "past_lengths", "blocks", *TABLES
    window = 50 if wrong else -1
    return g.PagedAttention(*inputs, outputs=["mixed", *PRESENTS], local_window_size=window, **GROUPED)


def projecting(g, x, wrong):
    mask = g.Cast("attention_mask", to=INT32)
    scale = 0.3 if wrong else 0.25
    settings = {"num_heads": HEADS, "do_rotary": 1, "unidirectional": 1, "scale": scale, **RUNTIME}
    return g.Attention(x, matrix(3 * WIDTH), np.zeros(3 * WIDTH), mask, **settings)


def multi_head(g, q, k, v, **more):
    mask = g.Cast("attention_mask", to=INT32)
    return g.MultiHeadAttention(q, k, v, "", mask, num_heads=HEADS, unidirectional=1, **RUNTIME, **more)


def multimodal(g, x, wrong):
    settings = {"num_heads": HEADS, "mrope_section": [2, 3, 3], "scale": 1.1 if wrong else 1.0, **RUNTIME}
    q, k, v = (g.MatMul(x, matrix()) for _ in range(3))
    return multi_head(
        g, *(g.MRotaryEmbedding(each, "position_ids", *TABLES, **settings) for each in (q, k)), v
    )


def gemma(g, x, wrong):
    def heads():
        split = g.Reshape(g.Cast(g.MatMul(x, matrix()), to=HALF), [0, 0, HEADS, HEAD_DIM])
        whole = g.Transpose(split, perm=[0, 2, 1, 3])
        first = g.Slice(whole, [0], [8], [3])
        second = g.Slice(whole, [8], [16], [3])
        return whole, g.Concat(second if wrong else g.Neg(second), first, axis=3)

    angles = g.Mul(g.Unsqueeze(g.Cast("position_ids", to=FLOAT), [2]), np.tile(FREQUENCIES, 2))
    g.GemmaRotaryEmbedding(angles, *heads(), *heads(), outputs=["q", "k"], **RUNTIME)
    q, k = (g.Reshape(g.Transpose(g.Cast(each, to=FLOAT), perm=[0, 2, 1, 3]), [0, 0, WIDTH]) for each in "qk")
    return multi_head(g, q, k, g.MatMul(x, matrix()))


MROPE = {"model_type": "qwen2_vl_text", "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
# Each with the settings of its model, and the finding for its wrong form.
LAYERS = {
    grouped_with_positions: ({}, "rope-positions"),
    grouped_with_norms: ({"model_type": "qwen3", "head_dim": HEAD_DIM}, "attention-scores"),
    sparse: ({}, "attention-mask"),
    paged: ({}, "attention-mask"),
    projecting: ({}, "attention-scores"),
    multimodal: (MROPE, "attention-scores"),
    gemma: ({}, "rope-pairing"),
}


def one_layer(layer, wrong, path):
    g = Nodes(stored=[])
    tokens = ["tokens"] if layer is paged else ["batch", "tokens"]
    g.MatMul(layer(g, g.Gather(matrix(), "input_ids"), wrong), matrix(), outputs=["logits"])
    past, present = (["batch", HEADS, axis, HEAD_DIM] for axis in ("past", "total"))
    if layer in (sparse, paged):
        past = present = (
            ["batch", HEADS, CONTEXT, HEAD_DIM] if layer is sparse else ["n", BLOCK, HEADS, HEAD_DIM]
        )
    inputs = {
        "input_ids": (INT64, tokens),
        "attention_mask": (INT64, ["batch", "total"]),
        "position_ids": (INT64, [3, *tokens] if layer is multimodal else tokens),
        "ends": (INT32, ["ends"]),
        "past_lengths": (INT32, ["batch"]),
        "blocks": (INT32, ["batch", "blocks"]),
        **dict.fromkeys(PASTS, (FLOAT, past)),
    }
    outputs = {"logits": (FLOAT, [*tokens, WIDTH]), **dict.fromkeys(PRESENTS, (FLOAT, present))}
    used = {name for node in g.nodes for name in (*node.input, *node.output)}
    declared = (
        [helper.make_tensor_value_info(name, *kind) for name, kind in each.items() if name in used]
        for each in (inputs, outputs)
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(g.nodes, "g", *declared, g.stored)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.__name__)
def test_a_right_layer_passes_and_a_wrong_one_fails(layer, tmp_path):
    settings, code = LAYERS[layer]
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": HEADS, "max_position_embeddings": CONTEXT}
    options = {"against": folder_of("llama", tmp_path, **sizes | settings), "target": "onnxruntime"}
    right = check(one_layer(layer, False, tmp_path / "m.onnx"), rope_only=True, **options)
    assert (right.passed, right.checked) == (True, ["rules", "rope", "attention"]), right.findings
    assert code in codes_of(check(one_layer(layer, True, tmp_path / "m.onnx"), rope_only=True, **options))
