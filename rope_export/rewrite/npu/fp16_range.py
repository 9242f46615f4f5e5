"""Rewrites norms and masks in forms that stay within the range of fp16."""

import math

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.core.targets import Target
from rope_export.detect.attention.search import FUSED_ATTENTION, PRODUCTS
from rope_export.onnx_files.dataflow import upstream, value_inputs
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.precision import element_types
from rope_export.rewrite.attention_settings import MASK_AND_PAST
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.rewrite.mean_squares import MeanSquare, exponent_of, mean_square_of

# A mask subtracts this. Softmax gives exactly 0 there, and two masks can still be added to a score.
MASKED = 3e4
# The least that a row is divided by, so that it is a normal number.
SMALLEST_DIVISOR = 2**-12
# A row is divided by this share of its largest magnitude.
# Qualcomm's NPU gives 0 for a divisor above 16,384, whose inverse is subnormal.
DIVISOR_SHARE = 1 / 4


class _InFp16(Rewrite):
    """A rewrite of only those values that are in fp16 on the target."""

    def __init__(self, workspace: Workspace, target: Target) -> None:
        super().__init__(workspace)
        self._target = target

    def _narrow_values(self, model: ir.Model) -> dict[ir.Value, np.dtype]:
        """Return the values that the target's devices hold in fp16, with their types in the file."""
        kinds = [ir.DataType.FLOAT16]
        if self._target.runs_in_fp16:
            kinds.append(ir.DataType.FLOAT)
        return {value: dtype.numpy() for value, dtype in element_types(model).items() if dtype in kinds}


class ScaleNorms(_InFp16):
    """Turns sqrt(mean(x^2) + eps) into m sqrt(mean((x / m)^2) + eps / m^2), with m of the row's own size.

    A square overflows from 256 on, and the first tokens of a language model hold thousands.
    """

    work = "Rescaling the norms"

    def rewrite(self, model: ir.Model) -> None:
        types = self._narrow_values(model)
        count = 0
        for root in list(model.graph.all_nodes()):
            power = exponent_of(root)
            if power not in (0.5, -0.5):
                continue
            norm = mean_square_of(root.inputs[0])
            if norm and norm.x in types:
                self._rescale(root, norm, types[norm.x], is_inverse=power == -0.5)
                count += 1
        if count:
            self.observed.changed.append(f"{counted(count, 'norm')} no longer square large values")

    def _rescale(self, root: ir.Node, norm: MeanSquare, dtype: np.dtype, is_inverse: bool) -> None:
        """Replace the node that takes the norm's root, or the inverse of that."""
        op = Editor(root).op
        x = norm.x
        axes = list(filter(None, norm.mean.inputs[1:]))
        root_of_epsilon = math.sqrt(norm.epsilon)

        if self._target.has("Abs"):
            magnitudes = op("Abs", x)
        else:
            negated = op("Mul", x, np.array(-1, dtype))
            magnitudes = op("Max", x, negated)
        largest = op("ReduceMax", magnitudes, *axes, **norm.mean.attributes)
        divisor = op("Mul", largest, np.array(DIVISOR_SHARE, dtype))
        divisor = op("Max", divisor, np.array(max(root_of_epsilon, SMALLEST_DIVISOR), dtype))

        scaled = op("Div", x, divisor)
        scaled_root_of_epsilon = op("Div", np.array(root_of_epsilon, dtype), divisor)
        mean_square = op("ReduceMean", op("Mul", scaled, scaled), *axes, **norm.mean.attributes)
        scaled_epsilon = op("Mul", scaled_root_of_epsilon, scaled_root_of_epsilon)
        scaled_root = op("Sqrt", op("Add", mean_square, scaled_epsilon))
        result = op("Mul", scaled_root, divisor)

        # Qualcomm's compiler gets Reciprocal wrong once it is quantized.
        for node in root.outputs[0].consumers():
            if operator(node) == "Reciprocal":
                substitute(node.outputs[0], Editor(node).op("Div", np.array(1, dtype), root.outputs[0]))
        if is_inverse:
            result = op("Div", np.array(1, dtype), result)
        substitute(root.outputs[0], result)


class BoundMasks(_InFp16):
    """Clips the huge constants in attention masks to `MASKED`.

    The least float becomes -inf in fp16, and a row of padding then gives NaN, which spreads to all.
    """

    work = "Bounding the masks"

    def rewrite(self, model: ir.Model) -> None:
        types = self._narrow_values(model)
        attentions = [node for node in model.graph.all_nodes() if _scores_or_mask(node) in types]

        # For each value that has been looked at: its bounded copy, or None if it needs none.
        copies: dict[ir.Value, ir.Value | None] = {}
        count = 0
        for node in (*_mask_nodes(attentions), *attentions):
            if operator(node) == "ConstantOfShape":
                fill = _bounded(node.attributes.get_tensor("value"))
                if fill is not None:
                    node.attributes["value"] = ir.AttrTensor("value", fill)
                    count += 1
            for index, value in enumerate(node.inputs):
                if value is None or (node in attentions and value is not _scores_or_mask(node)):
                    continue
                if value not in copies:
                    copies[value] = _bounded_copy(value, model.graph)
                if copy := copies[value]:
                    node.replace_input_with(index, copy)
                    count += 1

        if count:
            for node in attentions:
                _drop_nan_guard(node)
            self.observed.changed.append(f"the attention mask adds {-MASKED:g}, which is finite in fp16")


def _mask_nodes(attentions: list[ir.Node]) -> list[ir.Node]:
    """Return the nodes that make the scores or masks, back to the matrix products and without them."""
    sources = filter(None, map(_scores_or_mask, attentions))
    nodes = upstream(sources, inputs_of=lambda node: [] if _is_product(node) else value_inputs(node))
    return [node for node in nodes if not _is_product(node)]


def _is_product(node: ir.Node) -> bool:
    return bool(PRODUCTS.search(node.op_type) or FUSED_ATTENTION.search(node.op_type))


def _scores_or_mask(node: ir.Node) -> ir.Value | None:
    """Return a Softmax's masked scores, or a fused attention's mask."""
    if operator(node) in MASK_AND_PAST:
        mask_slot, _ = MASK_AND_PAST[operator(node)]
        return input_at(node, mask_slot)
    return node.inputs[0] if operator(node) == "Softmax" else None


def _bounded(tensor: ir.TensorProtocol | None) -> ir.TensorProtocol | None:
    """Return the tensor clipped to `MASKED`, or None if it has no float far past that."""
    if tensor is None or not tensor.dtype.is_floating_point():
        return None
    if not (np.abs(tensor.numpy()) > 2 * MASKED).any():
        return None
    return ir.tensor(tensor.numpy().clip(-MASKED, MASKED))


def _bounded_copy(value: ir.Value, graph: ir.Graph) -> ir.Value | None:
    """Return a bounded copy of a constant that needs one. Other nodes may need the constant as it is."""
    tensor = None if value.is_graph_input() else _bounded(ir.convenience.get_const_tensor(value))
    return None if tensor is None else Editor(graph[0]).constant(tensor.numpy())


def _drop_nan_guard(softmax: ir.Node) -> None:
    """Bypass PyTorch's Where(IsNaN(p), 0, p). It is for rows that are all -inf, and NPUs lack IsNaN."""
    weights = softmax.outputs[0]
    for node in weights.consumers():
        test = node.inputs[0].producer() if operator(node) == "Where" and node.inputs[0] else None
        if test is None or operator(test) != "IsNaN":
            continue
        is_guard = test.inputs[0] is weights and node.inputs[2] is weights
        if is_guard and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(weights)
