"""Expands tables and positions of batch 1 to the whole batch, since the fused operators do not broadcast."""

import onnx_ir as ir

from rope_export.detect.rotations.fused import ONNX_ROTARY, RUNTIME_ROTARY, caches, position_inputs
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite
from rope_export.runtimes.weightless.evaluator import Evaluation
from rope_export.verdict.findings import node_name


class BroadcastTables(Rewrite):
    work = "Broadcasting RotaryEmbedding's tables"

    def rewrite(self, model: ir.Model) -> None:
        nodes = [node for node in model.graph if operator(node) in (ONNX_ROTARY, RUNTIME_ROTARY)]
        if not nodes:
            return
        probe = self.workspace.probes()[0]
        narrow = {node: _inputs_of_batch_one(node, probe) for node in nodes}

        expanded: dict[ir.Value, ir.Value] = {}
        for node, ranks in narrow.items():
            if ranks:
                _expand_inputs(node, ranks, expanded)
                what = "positions" if position_inputs(node) else "tables"
                self.observed.changed.append(f"{node_name(node)}: {what} of batch 1 were broadcast")


def _inputs_of_batch_one(node: ir.Node, probe: Evaluation) -> dict[ir.Value, int]:
    """Return the positions or tables that have batch 1 where x has more, each with its rank."""
    x = node.inputs[0]
    assert x is not None
    shapes = {value: probe.shape(value) for value in position_inputs(node) or caches(node)}
    if probe.shape(x)[0] <= 1:
        return {}
    # A lone position, of rank 1 or less, is the offset of every row.
    return {value: len(shape) for value, shape in shapes.items() if len(shape) > 1 and shape[0] == 1}


def _expand_inputs(node: ir.Node, ranks: dict[ir.Value, int], expanded: dict[ir.Value, ir.Value]) -> None:
    """Expand those inputs to x's batch. `expanded` keeps the results, for other nodes to share."""
    editor = Editor(node)
    x = node.inputs[0]
    assert x is not None
    for value, rank in ranks.items():
        if value not in expanded:
            shape = editor.op("Concat", editor.length(x, 0), [1] * (rank - 1), axis=0)
            expanded[value] = editor.op("Expand", value, shape)

    for index, given in enumerate(node.inputs):
        if given is not None and given in ranks:
            node.replace_input_with(index, expanded[given])
