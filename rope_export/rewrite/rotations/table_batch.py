"""The fused operators do not broadcast, so tables and positions of batch 1 are expanded to their input's
batch.
"""

import onnx_ir as ir

from rope_export.detect.rotations.fused import ONNX_ROTARY, RUNTIME_ROTARY, caches, position_inputs
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite
from rope_export.verdict.findings import node_name


class BroadcastTables(Rewrite):
    work = "Broadcasting RotaryEmbedding's tables"

    def rewrite(self, model: ir.Model) -> None:
        nodes = [node for node in model.graph if operator(node) in (ONNX_ROTARY, RUNTIME_ROTARY)]
        if not nodes:
            return
        probe = self.workspace.probes()[0]
        narrow = {}
        for node in nodes:
            assert node.inputs[0] is not None
            # A lone position is the offset of every row.
            shapes = {value: probe.shape(value) for value in position_inputs(node) or caches(node)}
            if probe.shape(node.inputs[0])[0] > 1:
                narrow[node] = {
                    value: len(shape) for value, shape in shapes.items() if len(shape) > 1 and shape[0] == 1
                }
        expanded: dict[ir.Value, ir.Value] = {}
        for node, ranks in narrow.items():
            editor = Editor(node)
            x = node.inputs[0]
            assert x is not None
            for value in (value for value in ranks if value not in expanded):
                shape = editor.op("Concat", editor.length(x, 0), [1] * (ranks[value] - 1), axis=0)
                expanded[value] = editor.op("Expand", value, shape)
            for index, given in enumerate(node.inputs):
                if given is not None and given in ranks:
                    node.replace_input_with(index, expanded[given])
            if ranks:
                what = "positions" if position_inputs(node) else "tables"
                self.observed.changed.append(f"{node_name(node)}: {what} of batch 1 were broadcast")
