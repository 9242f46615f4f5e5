"""Which values are the same in every run, whatever the inputs and their sizes."""

import onnx_ir as ir

from rope_export.onnx_files.dataflow import SHAPE_READERS
from rope_export.rules.interface import read_by
from rope_export.rules.structure import RANDOM_OPERATORS


def certain_values(graph: ir.Graph) -> set[ir.Value]:
    """Constants, ranks, and axes whose length the file declares, with whatever follows from those alone."""
    certain = set(graph.initializers.values())
    for node in graph:
        source = node.inputs[0] if node.inputs else None
        if node.op_type in SHAPE_READERS and source is not None:
            known = (
                _is_shape(source)
                or source in certain
                or (source.shape is not None and source.shape.is_static())
            )
        else:
            outer = (value for value in read_by(node) if value.graph is graph)
            known = node.op_type not in RANDOM_OPERATORS and certain.issuperset(outer)
        if known or _reads_fixed_axis(node):
            certain.update(node.outputs)
    return certain


def _is_shape(value: ir.Value) -> bool:
    """Its length is then a rank."""
    node = value.producer()
    return node is not None and node.op_type == "Shape"


def _reads_fixed_axis(node: ir.Node) -> bool:
    if node.op_type != "Gather" or not node.inputs[0] or not node.inputs[1] or not _is_shape(node.inputs[0]):
        return False
    shape, axes = node.inputs[0].producer(), ir.convenience.get_const_tensor(node.inputs[1])
    measured = shape.inputs[0].shape if shape and shape.inputs[0] and not shape.attributes else None
    if axes is None or measured is None:
        return False
    return all(
        abs(axis + 0.5) < len(measured) and measured.is_static(axis) for axis in axes.numpy().ravel().tolist()
    )
