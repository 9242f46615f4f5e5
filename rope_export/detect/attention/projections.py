"""Finds the projections of a graph: the places where a model's learned matrices are applied.

An attention layer lies between such projections. Each takes in the nodes that finish it, such as a bias, a
dequantization or an adapter.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from rope_export.detect.attention.search import PRODUCTS
from rope_export.detect.rotations.regions import MAX_PERMUTED, content_inputs, is_permutation
from rope_export.onnx_files.dataflow import SHAPE_READERS, Flow, upstream, value_inputs
from rope_export.onnx_files.external_data import is_absent
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import QUANTIZERS, ROW_LOOKUPS
from rope_export.runtimes.weightless.evaluator import Evaluation

# The axes of q, k or v once they are split into heads.
RANK_WITH_HEADS = 4


@dataclass(frozen=True)
class Projection:
    node: ir.Node
    # What is projected, before any quantizer.
    operand: ir.Value
    # After the bias, and after the scales of quantized weights.
    result: ir.Value
    biases: tuple[ir.Value, ...] = ()

    @property
    def channel_axis(self) -> int:
        return channel_axis_of(self.node)


def channel_axis_of(projection: ir.Node) -> int:
    """Return the axis that holds the channels of a projection's operand and result."""
    return 1 if "Conv" in projection.op_type else -1


class Projections:
    """Recognises projections. Its methods raise RunError if a shape that they need is not known."""

    def __init__(self, probe: Evaluation, is_grid: bool) -> None:
        self._probe = probe
        self._flow = probe.flow
        self._is_grid = is_grid
        self._behind: dict[ir.Value, ir.Node | None] = {}

    def with_result(self, value: ir.Value) -> Projection | None:
        """Return the projection whose result this is, if it is one."""
        node = self._node_behind(value)
        if node is None:
            return None

        operand = self.operand_of(node)
        biases = []
        for step in upstream([value], {*node.outputs, operand}, self._projected_inputs):
            if operator(step) == "Add":
                biases += [addend for addend in value_inputs(step) if addend not in self._flow.dependent]
        return Projection(node, operand, value, tuple(biases))

    def _projected_inputs(self, node: ir.Node) -> list[ir.Value]:
        return [] if self.is_projection(node) else content_inputs(node, self._flow)

    def is_projection(self, node: ir.Node) -> bool:
        """Tell whether the node multiplies one activation by a learned matrix, or looks up an embedding."""
        operands = [value for value in value_inputs(node) if value in self._flow.dependent]
        if not operands or operands[0] not in self._flow.content:
            return False
        if operator(node) in ROW_LOOKUPS:
            return operands == [node.inputs[1]]
        if not PRODUCTS.search(node.op_type):
            return False

        # A dynamic quantizer gives a scale and a zero point beside the integers.
        activations = {
            operand.producer() if _is_dynamically_quantized(operand) else operand for operand in operands
        }
        matrices = [value for value in value_inputs(node) if value not in operands]
        return len(activations) == 1 and bool(matrices) and not self._acts_on_heads(operands[0], matrices[0])

    def operand_of(self, projection: ir.Node) -> ir.Value:
        """Return what is projected, before an integer product's quantizer and any that is undone."""
        value = content_inputs(projection, self._flow)[0]
        node = value.producer()
        if node and node.op_type.endswith("QuantizeLinear") and node.inputs[0]:
            value = node.inputs[0]
        while earlier := _before_rounding(value):
            value = earlier
        return value

    def _acts_on_heads(self, operand: ir.Value, matrix: ir.Value) -> bool:
        """Tell whether the matrix is a small square one that acts within each head, and so is no projection.

        Such a matrix may swap the channels of each pair, or turn q and k alike.
        """
        shape = self._probe.shape(matrix)
        if len(shape) < 2 or not 1 < shape[-1] == shape[-2] <= MAX_PERMUTED:
            return False
        if self._is_grid:
            return len(shape) == 2 and is_permutation(matrix)
        return len(self._probe.type(operand).shape or ()) >= RANK_WITH_HEADS

    def _node_behind(self, value: ir.Value | None) -> ir.Node | None:
        """Return the product or lookup of the projection that gives this value, if one does."""
        if value is None:
            return None
        if value not in self._behind:
            node = value.producer()
            if node is not None and not self.is_projection(node):
                node = self._continued_by(node)
            self._behind[value] = node
        return self._behind[value]

    def _continued_by(self, node: ir.Node) -> ir.Node | None:
        """Return the projection that this node only finishes, as a bias or a dequantization does.

        Whatever is taken in here is never run. So it may only be what other weights could stand for, and no
        plain factor, which belongs to the scale of the scores.
        """
        name = operator(node)
        content = content_inputs(node, self._flow)
        if not content or name not in ("Add", "Mul", "Cast", *QUANTIZERS) or not _has_one_reader(content[0]):
            return None

        producer = content[0].producer()
        if node.op_type == "DequantizeLinear" and producer:
            if self.is_projection(producer) and _undoes(node, producer):
                return producer
            return self._node_behind(_before_rounding(node.outputs[0]))
        if name == "Cast":
            is_float = ir.DataType(node.attributes.get_int("to", 0)).is_floating_point()
            return self._node_behind(content[0]) if is_float else None
        if name in QUANTIZERS:
            return None
        if len(content) == 1:
            return self._finished_by_constant(node, content[0])
        if name == "Add":
            return self._finished_by_adapter(content)

        # What is left is a Mul of two activations, one of which may be a dynamic quantizer's scale.
        if any(_is_dynamically_quantized(value) for factor in content for value in _operands_of(factor)):
            return self._node_behind(content[0]) or self._node_behind(content[1])
        return None

    def _finished_by_constant(self, node: ir.Node, projected: ir.Value) -> ir.Node | None:
        """Return the projection to which this Add or Mul applies a bias or the scale of its weights."""
        [constant] = (value for value in value_inputs(node) if value is not projected)
        if constant in self._flow.dependent:
            return None
        projection = self._node_behind(projected)
        if projection and self._is_bias_or_scale(projection, projected, constant, operator(node)):
            return projection
        return None

    def _finished_by_adapter(self, addends: list[ir.Value]) -> ir.Node | None:
        """Return the first addend's projection, if the sum adds a second, scaled one of the same input."""
        first, second = (self._node_behind(_unscaled(value, self._flow)) for value in addends)
        if first and second and self._are_base_and_adapter(first, second):
            return first
        return None

    def _is_bias_or_scale(self, projection: ir.Node, scaled: ir.Value, constant: ir.Value, name: str) -> bool:
        """Tell whether the constant that an Add or a Mul applies belongs to the projection.

        A bias has a number for each channel. So has the scale of weights that were stored as integers.
        """
        is_vector = sum(length > 1 for length in self._probe.shape(constant)) == 1
        if name == "Add":
            return is_vector
        matrix = projection.inputs[1]
        if "Integer" in projection.op_type:
            # Its scales come in one product, which is no constant where the input is quantized as it runs.
            is_static = not any(map(_is_dynamically_quantized, value_inputs(projection)))
            return is_static and operator(scaled.producer()) == "Cast"
        return is_vector and operator(matrix.producer() if matrix else None) == "Cast"

    def _are_base_and_adapter(self, first: ir.Node, second: ir.Node) -> bool:
        """Tell whether either projection ends a low-rank pair that reads the other's input."""
        for base, adapter in ((first, second), (second, first)):
            narrowing = self._node_behind(self.operand_of(adapter))
            if narrowing and self.operand_of(narrowing) is self.operand_of(base):
                return True
        return False


def _before_rounding(value: ir.Value) -> ir.Value | None:
    """Return the floats that a DequantizeLinear gives back, if it undoes its QuantizeLinear."""
    dequantizer = value.producer()
    if dequantizer is None or dequantizer.op_type != "DequantizeLinear" or dequantizer.inputs[0] is None:
        return None
    quantizer = dequantizer.inputs[0].producer()
    if quantizer is None or quantizer.op_type != "QuantizeLinear" or not _undoes(dequantizer, quantizer):
        return None
    return quantizer.inputs[0]


def _undoes(dequantizer: ir.Node, quantizer: ir.Node) -> bool:
    """Tell whether the two nodes use the same scale and zero point."""
    parameters = dequantizer.inputs[1:]
    # A quantized operator ends with the scale and the zero point of its result, as QuantizeLinear does.
    quantizer_parameters = quantizer.inputs[-len(parameters) :]
    for first, second in zip(_tensors_of(parameters), _tensors_of(quantizer_parameters), strict=False):
        if first is None or second is None or is_absent(first) or first.tobytes() != second.tobytes():
            return False
    return True


def _tensors_of(values: Sequence[ir.Value | None]) -> list[ir.TensorProtocol | None]:
    return [ir.convenience.get_const_tensor(value) if value else None for value in values]


def _has_one_reader(value: ir.Value) -> bool:
    return sum(operator(node) not in SHAPE_READERS for node, _ in value.uses()) == 1


def _is_dynamically_quantized(value: ir.Value) -> bool:
    return operator(value.producer()) == "DynamicQuantizeLinear"


def _operands_of(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    return value_inputs(node) if node else []


def _unscaled(value: ir.Value, flow: Flow) -> ir.Value:
    """Return the activation that a Mul only scales to give this value, or else the value itself."""
    node = value.producer()
    if node is None or operator(node) != "Mul":
        return value
    factors = content_inputs(node, flow)
    return factors[0] if len(factors) == 1 else value
