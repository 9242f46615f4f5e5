"""Which values are the same in every run, whatever the inputs and their sizes."""

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from rope_export.graphs.quiet import quiet_exporter
from rope_export.onnx_files.dataflow import SHAPE_READERS
from rope_export.onnx_files.nodes import operator, read_by
from rope_export.onnx_files.operator_groups import RANDOM_OPERATORS

Shapes = dict[str | None, ir.Shape | None]


def certain_values(model: ir.Model) -> set[ir.Value]:
    """Constants, ranks, and axes that the inputs' shapes fix, with whatever follows from those alone."""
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
    """Not those that the file declares, which go stale when someone makes its inputs dynamic by hand."""
    bare = model.clone()
    for value in (value for node in bare.graph.all_nodes() for value in node.outputs):
        value.shape = None
    with quiet_exporter():
        ShapeInferencePass(check_type=False, strict_mode=False)(bare)
    return {name: value.shape for name, value in ir.convenience.create_value_mapping(bare.graph).items()}


def _is_shape(value: ir.Value) -> bool:
    """Its length is then a rank."""
    node = value.producer()
    return node is not None and operator(node) == "Shape"


def _reads_fixed_axis(node: ir.Node, shapes: Shapes) -> bool:
    if (
        operator(node) != "Gather"
        or not node.inputs[0]
        or not node.inputs[1]
        or not _is_shape(node.inputs[0])
    ):
        return False
    shape = node.inputs[0].producer()
    axes = ir.convenience.get_const_tensor(node.inputs[1])
    measured = (
        shapes.get(shape.inputs[0].name) if shape and shape.inputs[0] and not shape.attributes else None
    )
    if axes is None or measured is None:
        return False
    return all(
        abs(axis + 0.5) < len(measured) and measured.is_static(axis) for axis in axes.numpy().ravel().tolist()
    )
