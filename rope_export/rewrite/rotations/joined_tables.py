"""Longrope's short and long table, joined in one, as genai's builder writes them for WebGPU and TensorRT-RTX.

Those providers are told where the long table starts, and read from there once a sequence is longer than the
short one. The graph does not say so. It is read, run and mended as a copy that makes the choice itself.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from rope_export.core.errors import UnsupportedError
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.detect.rotations import fused
from rope_export.onnx_files.editing import Editor, needed_values, remove_unused
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION
from rope_export.runtimes.weightless.evaluator import PartialEvaluator

SLOTS = fused.SLOTS[GROUP_QUERY_ATTENTION]
TO_THE_END = np.iinfo(np.int64).max


def with_table_chosen(file: OnnxFile, long_start: int) -> OnnxFile:
    """Return a copy that computes on any provider what the file does on one that is given `long_start`.

    Raises:
        UnsupportedError: Another operator than GroupQueryAttention looks up the tables.
    """
    copy = file.clone()
    if any(operator(node) in fused.ROTARY_OPERATORS for node in copy.model.graph.all_nodes()):
        raise UnsupportedError(
            "Its genai_config.json joins two tables, and how a provider reads those outside "
            "GroupQueryAttention is not known.",
            "Check a build of the model for the CPU.",
        )
    chosen: dict[tuple[ir.Value, ir.Value | None], ir.Value] = {}
    for node in _rotating_attentions(copy):
        total = node.inputs[fused.TOTAL_LENGTH]
        assert total is not None
        for slot, table in zip((SLOTS.cos, SLOTS.sin), fused.caches(node), strict=True):
            if (table, total) not in chosen:
                chosen[table, total] = _rows_in_use(Editor(node), table, total, long_start)
            node.replace_input_with(slot, chosen[table, total])
    NameFixPass()(copy.model)
    return copy


def _rows_in_use(editor: Editor, table: ir.Value, total: ir.Value, long_start: int) -> ir.Value:
    op = editor.op
    length = op("Reshape", op("Cast", total, to=ir.DataType.INT64), [1])
    start = op("Where", op("Greater", length, long_start), [long_start], [0])
    return op("Slice", table, start, [TO_THE_END], [0])


def with_tables_joined(file: OnnxFile, long_start: int, count: int) -> OnnxFile:
    """Return a copy that stores its tables for `long_start` tokens and for `count`, one after the other.

    Raises:
        RunError: The tables cannot be computed at those lengths.
    """
    copy = file.clone()
    graph = copy.model.graph
    needed = needed_values(graph)
    evaluator = PartialEvaluator(copy.model, copy.feeder)
    one_token = copy.signature.fitted(Size(1))
    short = evaluator.at(Step(one_token, past=long_start - 1))
    long = evaluator.at(Step(one_token, past=max(count - 1, long_start)))

    nodes = _rotating_attentions(copy)
    tables = dict.fromkeys(table for node in nodes for table in fused.caches(node))
    joined = {table: np.concatenate([short.value(table)[:long_start], long.value(table)]) for table in tables}
    for number, (table, rows) in enumerate(joined.items()):
        tensor = ir.tensor(rows, name=f"rope_export.joined.{len(graph.initializers)}.{number}")
        stored = ir.val(tensor.name, tensor.dtype, list(rows.shape), const_value=tensor)
        graph.register_initializer(stored)
        table.replace_all_uses_with(stored)
    remove_unused(graph, needed)
    return copy


def _rotating_attentions(file: OnnxFile) -> list[ir.Node]:
    attentions = (node for node in file.model.graph if operator(node) == GROUP_QUERY_ATTENTION)
    return [node for node in attentions if fused.rotates_inside(node)]
