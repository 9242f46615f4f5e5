"""Norms and masks in forms that stay within the range of fp16."""

import math

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.core.targets import Target
from rope_export.detect.attention.search import FUSED_ATTENTION, PRODUCTS
from rope_export.onnx_files.dataflow import upstream, value_inputs
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import input_at, operator, scalar_of
from rope_export.onnx_files.precision import element_types
from rope_export.rewrite.base import Rewrite, Workspace

# Softmax gives exactly 0 there, and two masks can still be added to a score.
MASKED = 3e4
# The least that a row is divided by, so that it is a normal number.
SMALLEST_DIVISOR = 2**-12
# Of its largest magnitude. Qualcomm's NPU gives 0 for a divisor above 16,384, whose inverse is subnormal.
SHARE = 1 / 4


class _InFp16(Rewrite):
    def __init__(self, workspace: Workspace, target: Target) -> None:
        super().__init__(workspace)
        self._target = target

    def _narrow_values(self, model: ir.Model) -> dict[ir.Value, np.dtype]:
        """Those that the target's devices hold in fp16, with their types in the file."""
        is_all = self._target.runs_in_fp16
        kinds = (ir.DataType.FLOAT16, ir.DataType.FLOAT) if is_all else (ir.DataType.FLOAT16,)
        return {value: dtype.numpy() for value, dtype in element_types(model).items() if dtype in kinds}


class ScaleNorms(_InFp16):
    """sqrt(mean(x^2) + eps) becomes m sqrt(mean((x / m)^2) + eps / m^2), with m of the row's own size.

    A square overflows from 256 on, and the first tokens of a language model hold thousands.
    """

    work = "Rescaling the norms"

    def rewrite(self, model: ir.Model) -> None:
        types = self._narrow_values(model)
        count = 0
        for root in list(model.graph.all_nodes()):
            power = {"Sqrt": 0.5, "Pow": scalar_of(input_at(root, 1))}.get(operator(root))
            if power in (0.5, -0.5) and (found := _mean_square(root.inputs[0])) and found[0] in types:
                self._rescale(root, power > 0, *found, types[found[0]])
                count += 1
        if count:
            self.observed.changed.append(f"{counted(count, 'norm')} no longer square large values")

    def _rescale(
        self, root: ir.Node, is_root: bool, x: ir.Value, mean: ir.Node, epsilon: float, dtype: np.dtype
    ) -> None:
        editor = Editor(root)
        axes = list(filter(None, mean.inputs[1:]))
        size = (
            editor.op("Abs", x)
            if self._target.has("Abs")
            else editor.op("Max", x, editor.op("Mul", x, np.array(-1, dtype)))
        )
        floor = np.array(max(math.sqrt(epsilon), SMALLEST_DIVISOR), dtype)
        largest = editor.op(
            "Mul", editor.op("ReduceMax", size, *axes, **mean.attributes), np.array(SHARE, dtype)
        )
        largest = editor.op("Max", largest, floor)
        scaled = editor.op("Div", x, largest)
        rest = editor.op("Div", np.array(math.sqrt(epsilon), dtype), largest)
        squares = editor.op("ReduceMean", editor.op("Mul", scaled, scaled), *axes, **mean.attributes)
        result = editor.op(
            "Mul", editor.op("Sqrt", editor.op("Add", squares, editor.op("Mul", rest, rest))), largest
        )
        # Qualcomm's compiler gets Reciprocal wrong once it is quantized.
        for node in (
            consumer for consumer in root.outputs[0].consumers() if operator(consumer) == "Reciprocal"
        ):
            substitute(node.outputs[0], Editor(node).op("Div", np.array(1, dtype), root.outputs[0]))
        substitute(root.outputs[0], result if is_root else editor.op("Div", np.array(1, dtype), result))


def _mean_square(total: ir.Value | None) -> tuple[ir.Value, ir.Node, float] | None:
    """x, its ReduceMean and epsilon, if this is mean(x^2) + epsilon."""
    add = total.producer() if total else None
    if add and operator(add) == "Add":
        for value, other in (add.inputs, add.inputs[::-1]):
            mean = value.producer() if value else None
            epsilon = scalar_of(other)
            if not (
                mean and operator(mean) == "ReduceMean" and epsilon and mean.attributes.get_int("keepdims", 1)
            ):
                continue
            square = mean.inputs[0].producer() if mean.inputs[0] else None
            if square and epsilon > 0 and (x := square.inputs[0]):
                name = operator(square)
                second = input_at(square, 1)
                if (name == "Mul" and second is x) or (name == "Pow" and scalar_of(second) == 2):
                    return x, mean, epsilon
    return None


class BoundMasks(_InFp16):
    """The least float becomes -inf in fp16, and a row of padding then gives NaN, which spreads to all."""

    work = "Bounding the masks"

    def rewrite(self, model: ir.Model) -> None:
        types = self._narrow_values(model)
        bounded = dict[ir.Value, ir.Value | None]()
        users = [node for node in model.graph.all_nodes() if _scores_or_mask(node) in types]
        sources = filter(None, map(_scores_or_mask, users))
        nodes = upstream(sources, inputs_of=lambda node: [] if _is_product(node) else value_inputs(node))
        count = 0
        for node in (*(node for node in nodes if not _is_product(node)), *users):
            if operator(node) == "ConstantOfShape" and (
                tensor := _bounded(node.attributes.get_tensor("value"))
            ):
                node.attributes["value"] = ir.AttrTensor("value", tensor)
                count = count + 1
            for at, value in enumerate(node.inputs):
                if value is None or (node in users and value is not _scores_or_mask(node)):
                    continue
                if value not in bounded:
                    bounded[value] = _bounded_copy(value, model.graph)
                if copy := bounded[value]:
                    node.replace_input_with(at, copy)
                    count += 1
        if count:
            for node in users:
                _drop_nan_guard(node)
            self.observed.changed.append(f"the attention mask adds {-MASKED:g}, which is finite in fp16")


def _is_product(node: ir.Node) -> bool:
    return bool(PRODUCTS.search(node.op_type) or FUSED_ATTENTION.search(node.op_type))


def _scores_or_mask(node: ir.Node) -> ir.Value | None:
    if operator(node) in ("Attention", "com.microsoft:MultiHeadAttention"):
        return input_at(node, 3 if operator(node) == "Attention" else 5)
    return node.inputs[0] if operator(node) == "Softmax" else None


def _bounded(tensor: ir.TensorProtocol | None) -> ir.TensorProtocol | None:
    if (
        tensor is None
        or not tensor.dtype.is_floating_point()
        or not (np.abs(tensor.numpy()) > 2 * MASKED).any()
    ):
        return None
    return ir.tensor(tensor.numpy().clip(-MASKED, MASKED))


def _bounded_copy(value: ir.Value, graph: ir.Graph) -> ir.Value | None:
    """Other nodes may need the constant as it is."""
    tensor = None if value.is_graph_input() else _bounded(ir.convenience.get_const_tensor(value))
    return None if tensor is None else Editor(graph[0]).constant(tensor.numpy())


def _drop_nan_guard(softmax: ir.Node) -> None:
    """PyTorch's Where(IsNaN(p), 0, p) is for rows that are all -inf, and NPUs lack IsNaN."""
    weights = softmax.outputs[0]
    for node in weights.consumers():
        test = node.inputs[0].producer() if operator(node) == "Where" and node.inputs[0] else None
        is_guard = test and operator(test) == "IsNaN" and test.inputs[0] is weights is node.inputs[2]
        if is_guard and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(weights)
