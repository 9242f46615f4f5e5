"""The range guard of a quantized file, repeated in floats at its outputs."""

import numpy as np
import onnx_ir as ir

from rope_export.detect.tables.quantizers import activation_quantizers
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.interface.signature import Role
from rope_export.onnx_files.metadata import recorded_last_position
from rope_export.onnx_files.nodes import input_at, operator, scalar_of
from rope_export.rewrite.base import Rewrite

GUARD = "rope_export.one_or_nan"


class GuardOutputs(Rewrite):
    """Multiplies each output by 1, or by NaN if a position is out of range.

    Where a runtime checks no bounds, the lookups give NaN past their range. A quantizer turns that into a
    number, so in a quantized file the NaN must come after the last one. Qualcomm's NPU has no NaN, and
    checks the bounds of a Gather only if its table is not quantized.
    """

    work = "Guarding the outputs"

    def rewrite(self, model: ir.Model) -> None:
        graph = model.graph
        last = recorded_last_position(model)
        if last is None or not any(activation_quantizers(graph)):
            return
        if any(node.outputs[0].name == GUARD for node in graph):
            return
        tests = [node.outputs[0] for node in graph if _tests_range(node, last + 1)]
        results = {info.name for info in self.file.signature.outputs if info.role == Role.OUTPUT}
        outputs = [v for v in graph.outputs if v.name in results and v.dtype and v.dtype.is_floating_point()]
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


def is_guard(node: ir.Node) -> bool:
    """Tell whether the node multiplies by some x / (x * x) where x is 0 or 1, and so by 1 or NaN."""
    factor = node.inputs[1] if operator(node) == "Mul" else None
    quotient = factor.producer() if factor else None
    while quotient and operator(quotient) in ("Cast", "Reshape") and (source := quotient.inputs[0]):
        quotient = source.producer()
    if quotient is None or operator(quotient) != "Div":
        return False
    flag, divisor = quotient.inputs
    square = divisor.producer() if divisor else None
    is_square = square is not None and operator(square) == "Mul" and list(square.inputs) == [flag, flag]
    return is_square and _is_zero_or_one(flag)


def _is_zero_or_one(value: ir.Value | None) -> bool:
    if value is None or value.is_graph_input():
        return False
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return bool(np.isin(tensor.numpy(), (0, 1)).all())
    node = value.producer()
    if node is None or operator(node) not in ("Concat", "Gather", "ReduceMin", "Reshape"):
        return False
    return all(map(_is_zero_or_one, node.inputs if operator(node) == "Concat" else node.inputs[:1]))


def _tests_range(node: ir.Node, count: int) -> bool:
    """Tell whether the node is the lookups' own test, (position + count) // count == 1."""
    if operator(node) != "Equal" or node.inputs[0] is None or scalar_of(input_at(node, 1)) != 1:
        return False
    quotient = node.inputs[0].producer()
    return quotient is not None and operator(quotient) == "Div" and scalar_of(quotient.inputs[1]) == count


def _one_or_nan(editor: Editor, tests: list[ir.Value]) -> ir.Value:
    """Use only what the lookups use too, since NPU compilers fail on a Cast of a condition."""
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
    """Nodes that read the output keep its plain value."""
    readers = list(output.uses())
    substitute(output, product)
    for node, index in readers:
        node.replace_input_with(index, output)
