"""Moves a fused rotation ahead of the Transpose that puts the heads first.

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
        dynamic_axes = self._dynamic_axes()
        transposes = {}
        for node in model.graph:
            if transpose := _transpose_before(node):
                transposes[node] = transpose
        if not transposes or not dynamic_axes <= VARIED:
            return

        probes = self.workspace.probes()
        moves = []
        for node, transpose in transposes.items():
            with suppress(UnknownError):  # What is not known stays as it is.
                # These are axes 1 and 3 of `[batch, heads, tokens, head_dim]`.
                head_sizes = {probe.shape(transpose.outputs[0])[1::2] for probe in probes}
                if len(head_sizes) == 1:
                    moves.append((node, transpose, head_sizes.pop()))

        for node, transpose, (heads, head_dim) in moves:
            _move(node, transpose, heads, head_dim)
        if moves:
            self.observed.changed.append(f"{counted(len(moves), 'rotation')} moved ahead of a Transpose")

    def _dynamic_axes(self) -> set[str]:
        names = set()
        for info in self.file.signature.inputs:
            for axis, length in zip(info.axes, info.shape, strict=False):
                if length is None:
                    names.add(axis)
        return names


def _transpose_before(node: ir.Node) -> ir.Node | None:
    """Return the Transpose that puts a fused rotation's heads first, if nothing else needs its elements."""
    x = node.inputs[0] if operator(node) == ONNX_ROTARY else None
    if x is None or x.is_graph_output():
        return None
    transpose = x.producer()
    if transpose is None or operator(transpose) != "Transpose":
        return None
    if not all(consumer is node or operator(consumer) == "Shape" for consumer in x.consumers()):
        return None
    return transpose if list(transpose.attributes.get_ints("perm", ())) == HEADS_FIRST else None


def _move(node: ir.Node, transpose: ir.Node, heads: int, head_dim: int) -> None:
    """Rotate the Transpose's input as `[batch, tokens, heads * head_dim]`, and transpose the result."""
    [x] = filter(None, transpose.inputs)

    # The other readers are Shape nodes. They now measure x, so that the old Transpose can go.
    for reader in [consumer for consumer in transpose.outputs[0].consumers() if consumer is not node]:
        axes = HEADS_FIRST[reader.attributes.get_int("start") : reader.attributes.get_int("end")]
        editor = Editor(reader)
        substitute(reader.outputs[0], editor.op("Gather", editor.op("Shape", x), np.array(axes, np.int64)))

    editor = Editor(node)
    attributes: dict[str, Any] = {**node.attributes, "num_heads": heads}
    packed = editor.op("Reshape", x, [0, 0, heads * head_dim])
    [y] = editor.insert(ir.node(node.op_type, [packed, *node.inputs[1:]], attributes)).outputs
    y = editor.op("Reshape", y, [0, 0, heads, head_dim])
    substitute(node.outputs[0], editor.op("Transpose", y, perm=HEADS_FIRST))
