"""What follows from fixed sizes alone becomes a constant: shapes, masks, and a grid's tables."""

from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from rope_export.core.scenarios import Step
from rope_export.onnx_files.dataflow import SHAPE_READERS, TRIGONOMETRY, upstream, value_inputs
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import fed_inputs, operator
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.runtimes.weightless.evaluator import UnknownError

FOLDED = (*SHAPE_READERS, *TRIGONOMETRY, "Range", "ConstantOfShape", "If")
MAX_CONSTANT_ELEMENTS = 2**24


class FixSizes(Rewrite):
    work = "Fixing the sizes"

    def __init__(self, workspace: Workspace, step: Step) -> None:
        super().__init__(workspace)
        self._step = step

    def rewrite(self, model: ir.Model) -> None:
        feeder = self.file.feeder
        feeds = feeder.feeds(self._step)
        for value in fed_inputs(model):
            if value.shape != ir.Shape(shape := list(feeds[str(value.name)].shape)):
                value.shape = ir.Shape(shape)
                self.observed.changed.append(f"{value.name}: its shape was fixed at {shape}")
        self.file.feeder = replace(feeder, signature=feeder.signature.fixed_at(self._step.size, feeds))


class FoldConstants(Rewrite):
    work = "Folding constants"

    def rewrite(self, model: ir.Model) -> None:
        probe = self.workspace.probes()[0]
        graph = model.graph
        flow = probe.flow
        foldable = _foldable(model, flow.varying)
        live = upstream(graph.outputs, foldable)
        seen = {}
        shapes = {}
        for value in dict.fromkeys(
            value for node in live for value in node.inputs if value and value in foldable
        ):
            with suppress(UnknownError):  # What is not known stays as it is.
                seen[value] = probe.value(value)
        for output in (value for value in graph.outputs if value not in flow.sized_by_data):
            with suppress(UnknownError):  # What is not known stays as it is.
                shapes[output] = probe.shape(output)
        folded = [value for value, array in seen.items() if array.size <= MAX_CONSTANT_ELEMENTS]
        for value in folded:
            producer = value.producer()
            assert producer is not None
            substitute(value, Editor(producer).constant(seen[value]))
        for output, shape in shapes.items():
            output.shape = ir.Shape(shape)
        if folded:
            self.observed.changed.append(f"{len(folded)} values that follow from the sizes became constants")


def _foldable(model: ir.Model, varying: set[ir.Value]) -> set[ir.Value]:
    """Not what is made from weights, which keep their names and stay as they are."""
    weights = {value for value in model.graph.initializers.values() if _is_weight(value)}
    foldable: set[ir.Value] = set()
    for node in model.graph:
        inputs = value_inputs(node)
        if not varying.isdisjoint(node.outputs):
            continue
        if operator(node) not in TRIGONOMETRY and not weights.isdisjoint(inputs):
            weights.update(node.outputs)
        elif operator(node) in FOLDED or not foldable.isdisjoint(inputs):
            foldable.update(value for value in node.outputs if not value.is_graph_output())
    return foldable


def _is_weight(value: ir.Value) -> bool:
    tensor = value.const_value
    return tensor is not None and tensor.dtype.is_floating_point() and tensor.size > 1
