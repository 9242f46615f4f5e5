"""Makes the choices of a mixture of experts inside a file visible as extra outputs.

A *route* is the experts that one router chose for each token.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from rope_export.backbones.reference.routing import Offer
from rope_export.core.dtypes import Arrays
from rope_export.onnx_files.dataflow import Flow
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.precision import MOVES
from rope_export.onnx_files.writing import write_draft

FUSED_EXPERTS = ("com.microsoft:MoE", "com.microsoft:QMoE")
PREFIX = "rope_export.route"
UNORDERED = ".unordered"


def with_routes_shown(file: OnnxFile, path: Path) -> Path | None:
    """Write a copy that also returns its routes, and return its path, or None if the file routes nothing."""
    if not any(operator(node) in ("TopK", "ArgMax", *FUSED_EXPERTS) for node in file.model.graph):
        return None

    model = file.model.clone()
    content = Flow(model, file.signature).content
    for index, node in enumerate(list(model.graph)):
        if operator(node) == "TopK" and node.outputs[1] in content and not _sorts_choices(node):
            route = Editor(node, after=True).op("Identity", node.outputs[1])
        elif operator(node) == "ArgMax" and node.outputs[0] in content:
            route = Editor(node, after=True).op("Reshape", node.outputs[0], [-1, 1])
        elif operator(node) in FUSED_EXPERTS and node.inputs[1]:
            # The operator keeps its choice to itself, so that is made again from the router's scores.
            editor = Editor(node)
            experts_per_token = editor.constant(np.array([node.attributes.get_int("k", 1)]))
            top_k = editor.insert(ir.node("TopK", [node.inputs[1], experts_per_token], num_outputs=2))
            route = top_k.outputs[1]
        else:
            continue
        route.name = f"{PREFIX}{index}" + ("" if node.attributes.get_int("sorted", 1) else UNORDERED)
        route.dtype = ir.DataType.INT64
        model.graph.outputs.append(route)
    return write_draft(file.with_model(model), path).path


def _sorts_choices(node: ir.Node) -> bool:
    """Tell whether this TopK reads the indices of another.

    Experts that are run in groups have their tokens sorted, which is a TopK of all that it is given.
    """
    source = node.inputs[0]
    while source:
        producer = source.producer()
        if producer is None or operator(producer) not in MOVES:
            return operator(producer) == "TopK" and source.index() == 1
        source = producer.inputs[0]
    return False


def routes_in(outputs: Arrays) -> list[Offer]:
    """Return the routes among the outputs of a copy that `with_routes_shown` wrote."""
    return [
        Offer(array, not name.endswith(UNORDERED))
        for name, array in outputs.items()
        if name.startswith(PREFIX)
    ]
