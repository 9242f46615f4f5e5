"""A fused rotation moves ahead of the Transpose that puts the heads first.

onnxruntime's kernel loops over the heads innermost, so it reads in order only where they lie side by side.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.detect.rotations.fused import ONNX_ROTARY
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite
from rope_export.runtimes.weightless.evaluator import UnknownError

HEADS_FIRST = [0, 2, 1, 3]
# The probes vary these. Any other dynamic axis might be the number of heads.
VARIED = {"batch", "tokens", "past", "total", "height", "width"}


class RotateBeforeTransposing(Rewrite):
    work = "Moving rotations"

    def rewrite(self, model: ir.Model) -> None:
        dynamic = {
            axis
            for info in self.file.signature.inputs
            for axis, length in zip(info.axes, info.shape, strict=False)
            if length is None
        }
        pairs = [(node, before) for node in model.graph if (before := _transpose_before(node))]
        probes = self.workspace.probes() if pairs and dynamic <= VARIED else []
        found = []
        for node, transpose in pairs:
            with suppress(UnknownError):  # What is not known stays as it is.
                if len(sizes := {probe.shape(transpose.outputs[0])[1::2] for probe in probes}) == 1:
                    found.append((node, transpose, sizes.pop()))
        for node, transpose, (heads, head_dim) in found:
            _move(node, transpose, heads, head_dim)
        if found:
            self.observed.changed.append(f"{counted(len(found), 'rotation')} moved ahead of a Transpose")


def _transpose_before(node: ir.Node) -> ir.Node | None:
    """If nothing else needs its elements."""
    x = node.inputs[0] if operator(node) == ONNX_ROTARY else None
    if (
        x is None
        or (before := x.producer()) is None
        or operator(before) != "Transpose"
        or x.is_graph_output()
    ):
        return None
    is_alone = all(consumer is node or operator(consumer) == "Shape" for consumer in x.consumers())
    return before if is_alone and list(before.attributes.get_ints("perm", ())) == HEADS_FIRST else None


def _move(node: ir.Node, before: ir.Node, heads: int, head_dim: int) -> None:
    [x] = filter(None, before.inputs)
    editor = Editor(node)
    for reader in [consumer for consumer in before.outputs[0].consumers() if consumer is not node]:
        axes = HEADS_FIRST[reader.attributes.get_int("start") : reader.attributes.get_int("end")]
        own = Editor(reader)
        substitute(reader.outputs[0], own.op("Gather", own.op("Shape", x), np.array(axes, np.int64)))
    attributes: dict[str, Any] = {**node.attributes, "num_heads": heads}
    packed = editor.op("Reshape", x, [0, 0, heads * head_dim])
    [y] = editor.insert(ir.node(node.op_type, [packed, *node.inputs[1:]], attributes)).outputs
    y = editor.op("Reshape", y, [0, 0, heads, head_dim])
    substitute(node.outputs[0], editor.op("Transpose", y, perm=HEADS_FIRST))
