"""Opset 18 down to 16 or 17. ONNX's own converter has no adapter for Split.

Only the operators below change form. If another one needs opset 18, the checker reports it.
"""

import math

import onnx_ir as ir
from onnx_ir.passes import common


def lower_opset(model: ir.Model, opset: int) -> None:
    if model.opset_imports[""] <= opset:
        return
    for node in list(model.graph.all_nodes()):
        node.version = None
        if node.op_type == "Split":
            _spell_out_split(node)
        elif node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            _move_axes_to_attribute(node)
    model.opset_imports[""] = opset
    common.RemoveUnusedNodesPass()(model)


def _spell_out_split(node: ir.Node) -> None:
    count, whole = node.attributes.get_int("num_outputs"), node.inputs[0]
    if not count or whole is None or whole.shape is None or node.graph is None:
        return
    size = whole.shape[node.attributes.get_int("axis", 0)]
    if isinstance(size, int):
        step = math.ceil(size / count)
        sizes = ir.tensor([step] * (count - 1) + [size - step * (count - 1)])
        constant = ir.node("Constant", [], {"value": sizes})
        node.graph.insert_before(node, constant)
        del node.attributes["num_outputs"]
        node.resize_inputs(2)
        node.replace_input_with(1, constant.outputs[0])


def _move_axes_to_attribute(node: ir.Node) -> None:
    if not node.attributes.get_int("noop_with_empty_axes", 0):
        node.attributes.pop("noop_with_empty_axes", None)
    axes = node.inputs[1] if len(node.inputs) > 1 else None
    if axes is not None and (values := ir.convenience.get_const_tensor(axes)) is not None:
        node.attributes["axes"] = ir.AttrInt64s("axes", values.numpy().tolist())
        node.resize_inputs(1)
