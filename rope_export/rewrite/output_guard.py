"""Repeats a file's range guard at its outputs, where its NaN would be lost on the way there.

The range guard is what makes a lookup table give an error or NaN for a position that it does not have.
"""

import numpy as np
import onnx_ir as ir

from rope_export.core.targets import Target
from rope_export.detect.tables.quantizers import activation_quantizers
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.interface.signature import Role
from rope_export.onnx_files.metadata import recorded_last_position
from rope_export.onnx_files.nodes import input_at, operator, scalar_of
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.rewrite.rewiring import redirect

GUARD = "rope_export.one_or_nan"


class GuardOutputs(Rewrite):
    """Multiplies each output by 1, or by NaN if a position is out of range.

    Where a runtime checks no bounds, the lookups give NaN past their range. A quantizer turns that into a
    number, so in a quantized file the NaN must come after the last one. So does WebGPU's Softmax.
    Qualcomm's NPU has no NaN, and checks the bounds of a Gather only if its table is not quantized.
    """

    work = "Guarding the outputs"

    def __init__(self, workspace: Workspace, target: Target) -> None:
        super().__init__(workspace)
        self._target = target

    def rewrite(self, model: ir.Model) -> None:
        graph = model.graph
        last = recorded_last_position(model)
        loses_nan = not self._target.keeps_nan or any(activation_quantizers(graph))
        if last is None or not loses_nan:
            return
        if any(node.outputs[0].name == GUARD for node in graph):
            return

        tests = [node.outputs[0] for node in graph if _tests_range(node, last + 1)]
        results = {info.name for info in self.file.signature.outputs if info.role == Role.OUTPUT}
        outputs = [output for output in graph.outputs if output.name in results and _is_float(output)]
        if not tests or not outputs:
            return

        editor = Editor(graph[-1], after=True)
        guard = _one_or_nan(editor, tests)
        guard.name = GUARD
        for output in outputs:
            factor = guard if output.dtype == ir.DataType.FLOAT else editor.op("Cast", guard, to=output.dtype)
            _multiply_output(output, editor.op("Mul", output, factor))
        self.observed.changed.append(
            f"the outputs got a guard that gives an error or NaN past position {last:,}"
        )


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _tests_range(node: ir.Node, count: int) -> bool:
    """Tell whether the node is the lookups' own test, (position + count) // count == 1."""
    if operator(node) != "Equal" or node.inputs[0] is None or scalar_of(input_at(node, 1)) != 1:
        return False
    quotient = node.inputs[0].producer()
    return quotient is not None and operator(quotient) == "Div" and scalar_of(quotient.inputs[1]) == count


def _one_or_nan(editor: Editor, tests: list[ir.Value]) -> ir.Value:
    """Return 1 if all the tests hold, and NaN otherwise.

    It uses only what the lookups use too, since NPU compilers fail on a Cast of a condition.
    """
    rows = []
    for is_inside in tests:
        # Index 3 is out of bounds: an error, or 0 if Gather fills, clamps or wraps.
        index = editor.op("Where", is_inside, np.array(0, np.int32), np.array(3, np.int32))
        present = editor.op("Gather", np.array([[1], [0]], np.float32), index)
        rows.append(editor.op("Reshape", present, [1, -1]))
    present = rows[0] if len(rows) == 1 else editor.op("Concat", *rows, axis=1)
    least = editor.op("ReduceMin", present, keepdims=1)
    # Qualcomm's compiler would take x / x for 1, and drop the Gather.
    square = editor.op("Mul", least, least)
    return editor.op("Reshape", editor.op("Div", least, square), [1])


def _multiply_output(output: ir.Value, product: ir.Value) -> None:
    """Make `product` the graph's output. Nodes that read the output keep its plain value."""
    uses = list(output.uses())
    substitute(output, product)
    redirect(uses, output)
