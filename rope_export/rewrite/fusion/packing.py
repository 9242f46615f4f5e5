"""Moves a fused rotation ahead of the nodes that split its input into heads.

onnxruntime's kernel loops over the heads innermost, so it reads in order only where they lie side by side.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.detect.rotations.fused import ONNX_ROTARY
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite
from rope_export.rewrite.fusion.base import CannotFuseError, type_of, varied_probes
from rope_export.rewrite.fusion.heads import HeadOrder, HeadTensor, HeadTracer, rearranged
from rope_export.rewrite.fusion.shapes import ShapePlan, ShapeWriter, Span, plan_shapes
from rope_export.runtimes.weightless.evaluator import Evaluation, UnknownError


class PackRotations(Rewrite):
    work = "Moving rotations"

    def rewrite(self, model: ir.Model) -> None:
        rotations = [node for node in model.graph if operator(node) == ONNX_ROTARY]
        if not rotations:
            return
        probes = varied_probes(self.file)
        tracer = HeadTracer(probes)
        moves: dict[ir.Node, HeadTensor] = {}
        shapes = ShapePlan()
        for node in rotations:
            with suppress(CannotFuseError, UnknownError):  # The rotation is as right where it stands.
                heads = _earlier_input(node, tracer, probes)
                spans = Span.batch_of(heads), Span.tokens_of(heads)
                shapes |= plan_shapes(heads.passed, spans, probes)
                moves[node] = heads

        types = {node: type_of(node.outputs[0], probes) for node in moves}

        ShapeWriter().apply(shapes, model.graph)
        for node, heads in moves.items():
            _move(node, heads, types[node])
        if moves:
            self.observed.changed.append(f"{counted(len(moves), 'rotation')} moved ahead of a Transpose")


def _earlier_input(node: ir.Node, tracer: HeadTracer, probes: Sequence[Evaluation]) -> HeadTensor:
    """Return the tensor with the tokens first that a rotation's input is made from."""
    x = node.inputs[0]
    assert x is not None
    if len(probes[0].shape(x)) != 4:
        raise CannotFuseError("it is packed already")
    shapes = [probe.shape(x) for probe in probes]
    heads = tracer.source(x, shapes, HeadOrder.HEADS_FIRST)
    if heads.placement.order >= HeadOrder.HEADS_FIRST or heads.placement.count != shapes[0][1]:
        raise CannotFuseError("its heads come first from the start")
    return heads


def _move(node: ir.Node, heads: HeadTensor, dtype: ir.DataType) -> None:
    editor = Editor(node)
    packed = heads.ordered(editor, HeadOrder.PACKED, dtype)
    attributes: dict[str, Any] = {**node.attributes, "num_heads": heads.placement.count}
    [y] = editor.insert(ir.node(node.op_type, [packed, *node.inputs[1:]], attributes)).outputs
    substitute(
        node.outputs[0], rearranged(editor, y, HeadOrder.PACKED, HeadOrder.HEADS_FIRST, heads.placement)
    )
