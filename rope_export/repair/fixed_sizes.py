"""What follows from fixed sizes alone becomes a constant: shapes, masks, and a grid's tables."""

import numpy as np
import onnx_ir as ir

from rope_export.onnx_files.cutting import watch
from rope_export.onnx_files.dataflow import SHAPE_READERS, TRIGONOMETRY, Flow, upstream, value_inputs
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.feeding import Feeder, Probe
from rope_export.onnx_files.reading import OpenModel
from rope_export.repair.log import Log
from rope_export.rules.structure import RANDOM_OPERATORS
from rope_export.sizes import Size

FOLDED = (*SHAPE_READERS, *TRIGONOMETRY, "Range", "ConstantOfShape", "If")
# After one of these, a shape depends on the inputs' elements.
SIZED_BY_DATA = ("NonZero", "Unique", "Compress", "NonMaxSuppression", *RANDOM_OPERATORS)
MAX_CONSTANT_ELEMENTS = 2**24


def fix_sizes(source: OpenModel, size: Size, log: Log) -> None:
    for value, shape in Feeder(source.model).shapes(size).items():
        if value.shape != ir.Shape(shape):
            value.shape = ir.Shape(shape)
            log.changed.append(f"{value.name}: its shape was fixed at {shape}")


def fold_constants(source: OpenModel, log: Log) -> None:
    graph, feeder = source.model.graph, Feeder(source.model)
    foldable = _foldable(source.model)
    live = upstream(graph.outputs, foldable)
    frontier = {
        value: None for node in live for value in node.inputs if value is not None and value in foldable
    }
    runs = [feeder.feeds(Probe(feeder.sizes()[0], seed), seed) for seed in range(2)]
    (first, shapes), (second, other_shapes) = watch(source, runs, frontier, graph.outputs)
    same = [
        v for v in frontier if first[v].size <= MAX_CONSTANT_ELEMENTS and np.array_equal(first[v], second[v])
    ]
    for value in same:
        producer = value.producer()
        assert producer is not None
        substitute(value, Editor(producer).constant(first[value]))
    for output, shape in shapes.items():
        if np.array_equal(shape, other_shapes[output]):
            output.shape = ir.Shape(shape.tolist())
    if same:
        log.changed.append(f"{len(same)} values that follow from the sizes became constants")


def _foldable(model: ir.Model) -> set[ir.Value]:
    """Not what is made from weights, which keep their names and stay as they are."""
    held_back = Flow(model).varying
    weights = {value for value in model.graph.initializers.values() if _is_weight(value)}
    foldable: set[ir.Value] = set()
    if any(node.op_type in SIZED_BY_DATA for node in model.graph):
        return foldable
    for node in model.graph:
        inputs = value_inputs(node)
        if not held_back.isdisjoint(node.outputs):
            continue
        if node.op_type not in TRIGONOMETRY and not weights.isdisjoint(inputs):
            weights.update(node.outputs)
        elif node.op_type in FOLDED or not foldable.isdisjoint(inputs):
            foldable.update(value for value in node.outputs if not value.is_graph_output())
    return foldable


def _is_weight(value: ir.Value) -> bool:
    tensor = value.const_value
    return tensor is not None and tensor.dtype.is_floating_point() and tensor.size > 1
