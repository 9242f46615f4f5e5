"""Replaces Tile by Concat where its repeats are few and known, and by Expand where they follow from sizes."""

import numpy as np
import onnx_ir as ir

from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite
from rope_export.rewrite.static_values import certain_values
from rope_export.verdict.findings import node_name

# Concat joins at most this many copies along an axis.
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
        probed = {
            value: probe.value(value)
            for value in tiles.values()
            if value.graph is model.graph and value not in varying
        }

        for node, repeats in tiles.items():
            constant = None if repeats in varying else ir.convenience.get_const_tensor(repeats)
            if constant is not None:
                self._replace(node, constant.numpy(), is_certain=True)
            elif repeats in probed:
                self._replace(node, probed[repeats], is_certain=repeats in certain)
            else:
                reason = "are data" if repeats in varying else "are computed inside a subgraph"
                self.observed.left_alone.append(f"{node_name(node)}: this Tile's repeats {reason}")

    def _replace(self, node: ir.Node, counts: np.ndarray, is_certain: bool) -> None:
        """Replace a Tile. `counts` is its repeats at the probe, and in every run if `is_certain`."""
        editor = Editor(node)
        # An earlier Tile's replacement may have become this one's input.
        x, repeats = node.inputs
        assert x is not None and repeats is not None
        if is_certain and ((counts >= 1) & (counts <= MAX_COPIES)).all():
            result = _concatenated(editor, x, counts)
            form = "Concat"
        else:
            result = _expanded(editor, x, repeats, len(counts))
            form = "Expand"

        self.observed.changed.append(f"{node_name(node)}: a Tile became {form}")
        substitute(node.outputs[0], result)
        assert node.graph is not None
        node.graph.remove(node, safe=True)


def _concatenated(editor: Editor, x: ir.Value, counts: np.ndarray) -> ir.Value:
    repeated_axes = np.flatnonzero(counts > 1).tolist()
    if not repeated_axes:
        return editor.op("Identity", x)
    for axis in repeated_axes:
        copies = [x] * int(counts[axis])
        x = editor.op("Concat", *copies, axis=axis)
    return x


def _expanded(editor: Editor, x: ir.Value, repeats: ir.Value, rank: int) -> ir.Value:
    """Tile x by giving each axis a new one before it, which is expanded and then merged into it."""
    shape = editor.op("Shape", x)
    ones = np.ones(rank, np.int64)
    alternating = np.arange(2 * rank).reshape(2, rank).T.ravel()

    def interleaved(first: ir.Value | np.ndarray, second: ir.Value | np.ndarray) -> ir.Value:
        return editor.op("Gather", editor.op("Concat", first, second, axis=0), alternating)

    spaced = editor.op("Reshape", x, interleaved(ones, shape))
    copies = editor.op("Expand", spaced, interleaved(repeats, ones))
    return editor.op("Reshape", copies, editor.op("Mul", shape, repeats))
