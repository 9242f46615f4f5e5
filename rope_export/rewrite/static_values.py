"""Finds the values that are certain: the same in every run, whatever the inputs and their sizes."""

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from rope_export.graphs.quiet import quiet_exporter
from rope_export.onnx_files.dataflow import SHAPE_READERS
from rope_export.onnx_files.nodes import operator, read_by
from rope_export.onnx_files.operator_groups import RANDOM_OPERATORS

Shapes = dict[str | None, ir.Shape | None]


def certain_values(model: ir.Model) -> set[ir.Value]:
    """Return the constants, ranks and axes that the inputs' shapes fix, and whatever follows from those."""
    graph = model.graph
    shapes = _inferred_shapes(model)
    certain = {value for value in graph.initializers.values() if not value.is_graph_input()}
    for node in graph:
        source = node.inputs[0] if node.inputs else None
        if operator(node) in SHAPE_READERS and source is not None:
            shape = shapes.get(source.name)
            known = _is_shape(source) or source in certain or (shape is not None and shape.is_static())
        else:
            outer = (value for value in read_by(node) if value.graph is graph)
            known = operator(node) not in RANDOM_OPERATORS and certain.issuperset(outer)
        if known or _reads_fixed_axis(node, shapes):
            certain.update(node.outputs)
    return certain


def _inferred_shapes(model: ir.Model) -> Shapes:
    """Infer each value's shape anew. Declared shapes go stale when inputs are made dynamic by hand."""
    bare = model.clone()
    for node in bare.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    with quiet_exporter():
        ShapeInferencePass(check_type=False, strict_mode=False)(bare)
    return {name: value.shape for name, value in ir.convenience.create_value_mapping(bare.graph).items()}


def _is_shape(value: ir.Value) -> bool:
    """Tell whether a Shape node gives the value, whose length is then a rank."""
    node = value.producer()
    return node is not None and operator(node) == "Shape"


def _reads_fixed_axis(node: ir.Node, shapes: Shapes) -> bool:
    """Tell whether the node is Gather(Shape(x), axes), for axes of x whose lengths are fixed."""
    if operator(node) != "Gather" or not node.inputs[0] or not node.inputs[1]:
        return False
    shape_node = node.inputs[0].producer()
    if shape_node is None or operator(shape_node) != "Shape":
        return False

    axes = ir.convenience.get_const_tensor(node.inputs[1])
    x = shape_node.inputs[0]
    # With `start` or `end`, a Shape gives only some of the axes.
    if axes is None or x is None or shape_node.attributes:
        return False
    shape = shapes.get(x.name)
    if shape is None:
        return False
    rank = len(shape)
    return all(-rank <= axis < rank and shape.is_static(axis) for axis in axes.numpy().ravel().tolist())
