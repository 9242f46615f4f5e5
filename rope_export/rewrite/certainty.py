"""Which values are the same in every run, whatever the inputs and their sizes."""

import onnx
import onnx_ir as ir

from rope_export.onnx_files.dataflow import SHAPE_READERS
from rope_export.onnx_files.nodes import RANDOM_OPERATORS, read_by
from rope_export.onnx_files.reading import copy_of

Shapes = dict[str | None, ir.Shape | None]


def certain_values(model: ir.Model) -> set[ir.Value]:
    """Constants, ranks, and axes that the inputs' shapes fix, with whatever follows from those alone."""
    graph, shapes = model.graph, _inferred_shapes(model)
    certain = {value for value in graph.initializers.values() if not value.is_graph_input()}
    for node in graph:
        source = node.inputs[0] if node.inputs else None
        if node.op_type in SHAPE_READERS and source is not None:
            shape = shapes.get(source.name)
            known = _is_shape(source) or source in certain or (shape is not None and shape.is_static())
        else:
            outer = (value for value in read_by(node) if value.graph is graph)
            known = node.op_type not in RANDOM_OPERATORS and certain.issuperset(outer)
        if known or _reads_fixed_axis(node, shapes):
            certain.update(node.outputs)
    return certain


def _inferred_shapes(model: ir.Model) -> Shapes:
    """Not those that the file declares, which go stale when someone makes its inputs dynamic by hand."""
    bare = copy_of(model)
    for value in (value for node in bare.graph.all_nodes() for value in node.outputs):
        value.shape = None
    inferred = ir.from_proto(onnx.shape_inference.infer_shapes(ir.to_proto(bare), data_prop=True))
    return {name: value.shape for name, value in ir.convenience.create_value_mapping(inferred.graph).items()}


def _is_shape(value: ir.Value) -> bool:
    """Its length is then a rank."""
    node = value.producer()
    return node is not None and node.op_type == "Shape"


def _reads_fixed_axis(node: ir.Node, shapes: Shapes) -> bool:
    if node.op_type != "Gather" or not node.inputs[0] or not node.inputs[1] or not _is_shape(node.inputs[0]):
        return False
    shape, axes = node.inputs[0].producer(), ir.convenience.get_const_tensor(node.inputs[1])
    measured = (
        shapes.get(shape.inputs[0].name) if shape and shape.inputs[0] and not shape.attributes else None
    )
    if axes is None or measured is None:
        return False
    return all(
        abs(axis + 0.5) < len(measured) and measured.is_static(axis) for axis in axes.numpy().ravel().tolist()
    )
