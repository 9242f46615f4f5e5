"""Converts a model from opset 18 down to 16 or 17. ONNX's own converter has no adapter for Split.

Only the operators below change form. If another one needs opset 18, the checker reports it.
"""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator

LAYER_NORM_OPSET = 17


def lower_opset(model: ir.Model, opset: int) -> None:
    """Convert the model to this opset in place, unless its own is no newer."""
    if model.opset_imports[""] <= opset:
        return
    for node in list(model.graph.all_nodes()):
        node.version = None
        if operator(node) == "Split":
            _spell_out_split(node)
        elif operator(node).startswith("Reduce") and operator(node) != "ReduceSum":
            _move_axes_to_attribute(node)
        elif operator(node) == "LayerNormalization" and opset < LAYER_NORM_OPSET:
            _spell_out_layer_norm(node)
    model.opset_imports[""] = opset
    common.RemoveUnusedNodesPass()(model)


def _spell_out_split(node: ir.Node) -> None:
    """Replace `num_outputs`, which came with opset 18, by the sizes of the parts."""
    count = node.attributes.get_int("num_outputs")
    whole = node.inputs[0]
    if not count or whole is None:
        return
    # With neither the attribute nor sizes, an older Split makes equal parts.
    del node.attributes["num_outputs"]
    size = None if whole.shape is None else whole.shape[node.attributes.get_int("axis", 0)]
    if isinstance(size, int):
        part_size = math.ceil(size / count)
        last_size = size - part_size * (count - 1)
        part_sizes = np.array([part_size] * (count - 1) + [last_size])
        node.resize_inputs(2)
        node.replace_input_with(1, Editor(node).constant(part_sizes))


def _move_axes_to_attribute(node: ir.Node) -> None:
    if not node.attributes.get_int("noop_with_empty_axes", 0):
        node.attributes.pop("noop_with_empty_axes", None)
    axes = node.inputs[1] if len(node.inputs) > 1 else None
    if axes is None:
        return
    values = ir.convenience.get_const_tensor(axes)
    if values is not None:
        node.attributes["axes"] = ir.AttrInt64s("axes", values.numpy().tolist())
        node.resize_inputs(1)


def _spell_out_layer_norm(node: ir.Node) -> None:
    x, scale, *bias = filter(None, node.inputs)
    axis = node.attributes.get_int("axis", -1)
    editor = Editor(node)
    if axis >= 0 or scale.dtype is None:
        return

    axes = list(range(axis, 0))
    epsilon = np.array(node.attributes.get_float("epsilon", 1e-5), scale.dtype.numpy())
    centred = editor.op("Sub", x, editor.op("ReduceMean", x, axes=axes))
    variance = editor.op("ReduceMean", editor.op("Mul", centred, centred), axes=axes)
    deviation = editor.op("Sqrt", editor.op("Add", variance, epsilon))
    result = editor.op("Mul", editor.op("Div", centred, deviation), scale)
    if bias:
        result = editor.op("Add", result, *bias)
    substitute(node.outputs[0], result)
