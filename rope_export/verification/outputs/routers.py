"""The choices of a mixture of experts inside a file, made visible as further outputs."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import Arrays
from rope_export.onnx_files.dataflow import Flow
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.precision import MOVES
from rope_export.onnx_files.writing import write_draft

FUSED_EXPERTS = ("com.microsoft:MoE", "com.microsoft:QMoE")
PREFIX = "rope_export.route"


def with_routes_shown(file: OnnxFile, path: Path) -> Path | None:
    """A copy at `path` that differs only in those outputs, or None if the file routes nothing."""
    if not any(operator(node) in ("TopK", "ArgMax", *FUSED_EXPERTS) for node in file.model.graph):
        return None
    model = file.model.clone()
    content = Flow(model, file.signature).content
    for index, node in enumerate(list(model.graph)):
        if operator(node) == "TopK" and node.outputs[1] in content and not _sorts_choices(node):
            shown = Editor(node, after=True).op("Identity", node.outputs[1])
        elif operator(node) == "ArgMax" and node.outputs[0] in content:
            shown = Editor(node, after=True).op("Reshape", node.outputs[0], [-1, 1])
        elif operator(node) in FUSED_EXPERTS and node.inputs[1]:
            editor = Editor(node)
            count = editor.constant(np.array([node.attributes.get_int("k", 1)]))
            shown = editor.insert(ir.node("TopK", [node.inputs[1], count], num_outputs=2)).outputs[1]
        else:
            continue
        shown.name = f"{PREFIX}{index}"
        shown.dtype = ir.DataType.INT64
        model.graph.outputs.append(shown)
    return write_draft(file.with_model(model), path).path


def _sorts_choices(node: ir.Node) -> bool:
    """Experts that are run in groups have their tokens sorted, which is a TopK of all that it is given."""
    source = node.inputs[0]
    while source and (earlier := source.producer()) and operator(earlier) in MOVES:
        source = earlier.inputs[0]
    return source is not None and operator(source.producer()) == "TopK" and source.index() == 1


def routes_in(outputs: Arrays) -> list[np.ndarray]:
    return [array for name, array in outputs.items() if name.startswith(PREFIX)]
