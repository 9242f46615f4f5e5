"""Joins class and register tokens to each other first: RKNN 2.3.2 fails on a Concat of several constants."""

from itertools import groupby

import onnx_ir as ir

from rope_export.onnx_files.dataflow import downstream, operands
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite


class GroupConstants(Rewrite):
    work = "Grouping constants"

    def rewrite(self, model: ir.Model) -> None:
        dependent = downstream(model.graph, model.graph.inputs, operands)
        concats = [
            node for node in model.graph if operator(node) == "Concat" and node.outputs[0] in dependent
        ]
        for node in concats:
            if joined := _regroup(node, dependent):
                dependent.add(joined)
                self.observed.changed.append(f"{joined.name}: its constant parts are joined first")


def _regroup(node: ir.Node, dependent: set[ir.Value]) -> ir.Value | None:
    """Join each run of constant inputs in a Concat of its own. Return the new result, if there is one.

    `dependent` is the values that depend on the graph's inputs.
    """
    editor = Editor(node)
    inputs = [value for value in node.inputs if value]
    parts = []
    for is_dependent, neighbours in groupby(inputs, key=lambda value: value in dependent):
        run = list(neighbours)
        if is_dependent or len(run) == 1:
            parts.extend(run)
        else:
            parts.append(editor.op("Concat", *run, **node.attributes))
    if len(parts) == len(inputs):
        return None

    joined = editor.op("Concat", *parts, **node.attributes)
    substitute(node.outputs[0], joined)
    return joined
