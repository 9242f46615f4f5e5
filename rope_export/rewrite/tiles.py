"""Tile becomes Concat where its repeats are few and known, and Expand where they follow from sizes."""

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import Arrays
from rope_export.core.findings import node_name
from rope_export.onnx_files.dataflow import Flow
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.reading import OpenModel
from rope_export.rewrite.certainty import certain_values
from rope_export.rewrite.log import Log
from rope_export.runtimes.cutting import watch

MAX_COPIES = 16


def replace_tiles(source: OpenModel, runs: list[Arrays], log: Log) -> None:
    graph, varying = source.model.graph, Flow(source.model).varying
    tiles = {}
    for node in (node for node in graph if node.op_type == "Tile"):
        x, repeats = node.inputs
        assert x is not None and repeats is not None
        if repeats in varying:
            log.left_alone.append(f"{node_name(node)}: this Tile's repeats are data")
        else:
            tiles[node] = x, repeats
    if not tiles:
        return
    certain = certain_values(source.model)
    [(seen, _)] = watch(source, runs[:1], (repeats for _, repeats in tiles.values()))
    for node, (_, repeats) in tiles.items():
        # An earlier Tile's replacement may have become this one's input.
        editor, counts, (x, current) = Editor(node), seen[repeats], node.inputs
        assert x is not None and current is not None
        joined = repeats in certain and ((counts >= 1) & (counts <= MAX_COPIES)).all()
        result = _concatenated(editor, x, counts) if joined else _expanded(editor, x, current, len(counts))
        substitute(node.outputs[0], result)
        log.changed.append(f"{node_name(node)}: a Tile became {'Concat' if joined else 'Expand'}")


def _concatenated(editor: Editor, x: ir.Value, counts: np.ndarray) -> ir.Value:
    for axis in np.flatnonzero(counts > 1).tolist():
        x = editor.op("Concat", *[x] * int(counts[axis]), axis=axis)
    return x if (counts > 1).any() else editor.op("Identity", x)


def _expanded(editor: Editor, x: ir.Value, repeats: ir.Value, rank: int) -> ir.Value:
    """Each axis gets a new one before it, which is expanded and then merged into it."""
    shape, ones = editor.op("Shape", x), np.ones(rank, np.int64)
    alternating = np.arange(2 * rank).reshape(2, rank).T.ravel()
    spaced = editor.op(
        "Reshape", x, editor.op("Gather", editor.op("Concat", ones, shape, axis=0), alternating)
    )
    copies = editor.op("Gather", editor.op("Concat", repeats, ones, axis=0), alternating)
    return editor.op("Reshape", editor.op("Expand", spaced, copies), editor.op("Mul", shape, repeats))
