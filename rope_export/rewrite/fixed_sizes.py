"""What follows from fixed sizes alone becomes a constant: shapes, masks, and a grid's tables."""

import onnx_ir as ir

from rope_export.core.sizes import Size
from rope_export.onnx_files.dataflow import SHAPE_READERS, TRIGONOMETRY, Flow, upstream, value_inputs
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.feeding import Feeder, Probe
from rope_export.onnx_files.reading import OpenModel
from rope_export.rewrite.log import Log
from rope_export.runtimes.cutting import watch

FOLDED = (*SHAPE_READERS, *TRIGONOMETRY, "Range", "ConstantOfShape", "If")
MAX_CONSTANT_ELEMENTS = 2**24


def fix_sizes(source: OpenModel, size: Size, log: Log) -> None:
    for value, shape in Feeder(source.model).shapes(size).items():
        if value.shape != ir.Shape(shape):
            value.shape = ir.Shape(shape)
            log.changed.append(f"{value.name}: its shape was fixed at {shape}")


def fold_constants(source: OpenModel, log: Log) -> None:
    graph, feeder = source.model.graph, Feeder(source.model)
    flow = Flow(source.model)
    foldable = _foldable(source.model, flow.varying)
    live = upstream(graph.outputs, foldable)
    frontier = {
        value: None for node in live for value in node.inputs if value is not None and value in foldable
    }
    sized = [value for value in graph.outputs if value not in flow.sized_by_data]
    if not frontier and not sized:
        return
    [(seen, shapes)] = watch(source, [feeder.feeds(Probe(feeder.sizes()[0]))], frontier, sized)
    folded = [value for value in frontier if seen[value].size <= MAX_CONSTANT_ELEMENTS]
    for value in folded:
        producer = value.producer()
        assert producer is not None
        substitute(value, Editor(producer).constant(seen[value]))
    for output, shape in shapes.items():
        output.shape = ir.Shape(shape.tolist())
    if folded:
        log.changed.append(f"{len(folded)} values that follow from the sizes became constants")


def _foldable(model: ir.Model, varying: set[ir.Value]) -> set[ir.Value]:
    """Not what is made from weights, which keep their names and stay as they are."""
    weights = {value for value in model.graph.initializers.values() if _is_weight(value)}
    foldable: set[ir.Value] = set()
    for node in model.graph:
        inputs = value_inputs(node)
        if not varying.isdisjoint(node.outputs):
            continue
        if node.op_type not in TRIGONOMETRY and not weights.isdisjoint(inputs):
            weights.update(node.outputs)
        elif node.op_type in FOLDED or not foldable.isdisjoint(inputs):
            foldable.update(value for value in node.outputs if not value.is_graph_output())
    return foldable


def _is_weight(value: ir.Value) -> bool:
    tensor = value.const_value
    return tensor is not None and tensor.dtype.is_floating_point() and tensor.size > 1
