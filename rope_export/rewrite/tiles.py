"""Tile becomes Concat where its repeats are few and known, and Expand where they follow from sizes."""

import numpy as np
import onnx_ir as ir

from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite
from rope_export.rewrite.static_values import certain_values
from rope_export.verdict.findings import node_name

MAX_COPIES = 16


class ReplaceTiles(Rewrite):
    work = "Replacing Tile nodes"

    def rewrite(self, model: ir.Model) -> None:
        tiles = {
            node: node.inputs[1]
            for node in model.graph.all_nodes()
            if operator(node) == "Tile" and node.inputs[1]
        }
        if not tiles:
            return
        probe = self.workspace.probes()[0]
        certain = certain_values(model)
        varying = probe.flow.varying
        seen = {
            value: probe.value(value)
            for value in tiles.values()
            if value.graph is model.graph and value not in varying
        }
        for node, repeats in tiles.items():
            constant = None if repeats in varying else ir.convenience.get_const_tensor(repeats)
            if repeats not in seen and constant is None:
                reason = "are data" if repeats in varying else "are computed inside a subgraph"
                self.observed.left_alone.append(f"{node_name(node)}: this Tile's repeats {reason}")
                continue
            counts = seen[repeats] if constant is None else constant.numpy()
            # An earlier Tile's replacement may have become this one's input.
            editor = Editor(node)
            (x, current) = node.inputs
            assert x is not None and current is not None
            few = (repeats in certain or constant is not None) and (
                (counts >= 1) & (counts <= MAX_COPIES)
            ).all()
            result = _concatenated(editor, x, counts) if few else _expanded(editor, x, current, len(counts))
            self.observed.changed.append(f"{node_name(node)}: a Tile became {'Concat' if few else 'Expand'}")
            substitute(node.outputs[0], result)
            assert node.graph is not None
            node.graph.remove(node, safe=True)


def _concatenated(editor: Editor, x: ir.Value, counts: np.ndarray) -> ir.Value:
    for axis in np.flatnonzero(counts > 1).tolist():
        x = editor.op("Concat", *[x] * int(counts[axis]), axis=axis)
    return x if (counts > 1).any() else editor.op("Identity", x)


def _expanded(editor: Editor, x: ir.Value, repeats: ir.Value, rank: int) -> ir.Value:
    """Each axis gets a new one before it, which is expanded and then merged into it."""
    shape = editor.op("Shape", x)
    ones = np.ones(rank, np.int64)
    alternating = np.arange(2 * rank).reshape(2, rank).T.ravel()
    spaced = editor.op(
        "Reshape", x, editor.op("Gather", editor.op("Concat", ones, shape, axis=0), alternating)
    )
    copies = editor.op("Gather", editor.op("Concat", repeats, ones, axis=0), alternating)
    return editor.op("Reshape", editor.op("Expand", spaced, copies), editor.op("Mul", shape, repeats))
