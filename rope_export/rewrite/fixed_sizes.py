"""Fixes a file's sizes, and makes constants of what follows from them: shapes, masks, a grid's tables."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from rope_export.core.scenarios import Step
from rope_export.onnx_files.dataflow import SHAPE_READERS, TRIGONOMETRY, upstream, value_inputs
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import fed_inputs, operator
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.runtimes.weightless.evaluator import Evaluation, UnknownError

# Folding starts at these operators, and goes on to whatever is computed from them.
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
            shape = list(feeds[str(value.name)].shape)
            if value.shape != ir.Shape(shape):
                value.shape = ir.Shape(shape)
                self.observed.changed.append(f"{value.name}: its shape was fixed at {shape}")
        self.file.feeder = replace(feeder, signature=feeder.signature.fixed_at(self._step.size, feeds))


class FoldConstants(Rewrite):
    work = "Folding constants"

    def rewrite(self, model: ir.Model) -> None:
        probe = self.workspace.probes()[0]
        # The probe is of the graph as it is, so both are read before anything changes.
        constants = _constants(model, probe)
        shapes = _output_shapes(model, probe)

        for value, array in constants.items():
            producer = value.producer()
            assert producer is not None
            substitute(value, Editor(producer).constant(array))
        for output, shape in shapes.items():
            output.shape = ir.Shape(shape)
        if constants:
            self.observed.changed.append(
                f"{len(constants)} values that follow from the sizes became constants"
            )


def _constants(model: ir.Model, probe: Evaluation) -> dict[ir.Value, np.ndarray]:
    """Return the foldable values that the rest of the graph reads, with their elements."""
    foldable = _foldable(model, probe.flow.varying)
    read: list[ir.Value] = []
    for node in upstream(model.graph.outputs, stop=foldable):
        read.extend(value for value in node.inputs if value and value in foldable)

    arrays = {}
    for value in dict.fromkeys(read):
        with suppress(UnknownError):  # What is not known stays as it is.
            arrays[value] = probe.value(value)
    return {value: array for value, array in arrays.items() if array.size <= MAX_CONSTANT_ELEMENTS}


def _output_shapes(model: ir.Model, probe: Evaluation) -> dict[ir.Value, tuple[int, ...]]:
    shapes = {}
    for output in model.graph.outputs:
        if output not in probe.flow.sized_by_data:
            with suppress(UnknownError):  # What is not known stays as it is.
                shapes[output] = probe.shape(output)
    return shapes


def _foldable(model: ir.Model, varying: set[ir.Value]) -> set[ir.Value]:
    """Return the values that follow from the sizes alone.

    What is made from weights is left out, since they keep their names and stay as they are.
    """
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
