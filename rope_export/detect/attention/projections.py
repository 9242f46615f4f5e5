"""Where a model's learned matrices are applied. An attention layer lies between such projections."""

from dataclasses import dataclass

import onnx_ir as ir

from rope_export.detect.attention.search import PRODUCTS
from rope_export.detect.rotations.regions import MAX_PERMUTED, is_permutation
from rope_export.onnx_files.dataflow import SHAPE_READERS, upstream, value_inputs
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
        return 1 if "Conv" in self.node.op_type else -1


class Projections:
    """Its methods raise RunError if a shape that they need is not known."""

    def __init__(self, probe: Evaluation, is_grid: bool) -> None:
        self._probe = probe
        self._flow = probe.flow
        self._is_grid = is_grid
        self._behind: dict[ir.Value, ir.Node | None] = {}

    def giving(self, value: ir.Value) -> Projection | None:
        """Return the projection whose result this is, if it is one."""
        node = self._node_behind(value)
        if node is None:
            return None
        finishing = upstream([value], {*node.outputs, self.operand_of(node)}, self._projected_inputs)
        added = (each for step in finishing if operator(step) == "Add" for each in value_inputs(step))
        biases = tuple(each for each in added if each not in self._flow.dependent)
        return Projection(node, self.operand_of(node), value, biases)

    def _projected_inputs(self, node: ir.Node) -> list[ir.Value]:
        return (
            []
            if self.is_projection(node)
            else [value for value in value_inputs(node) if value in self._flow.content]
        )

    def is_projection(self, node: ir.Node) -> bool:
        operands = [value for value in value_inputs(node) if value in self._flow.dependent]
        if not operands or operands[0] not in self._flow.content:
            return False
        if operator(node) in ROW_LOOKUPS:
            return operands == [node.inputs[1]]
        if not PRODUCTS.search(node.op_type):
            return False
        # A dynamic quantizer gives a scale and a zero point beside the integers.
        activations = {
            operand.producer() if _is_rounded_as_it_runs(operand) else operand for operand in operands
        }
        matrices = [value for value in value_inputs(node) if value not in operands]
        return len(activations) == 1 and bool(matrices) and not self._acts_on_heads(operands[0], matrices[0])

    def operand_of(self, projection: ir.Node) -> ir.Value:
        """Look through the quantizer that an integer product needs, and through any that is undone."""
        value = next(each for each in value_inputs(projection) if each in self._flow.content)
        if (node := value.producer()) and node.op_type.endswith("QuantizeLinear") and node.inputs[0]:
            value = node.inputs[0]
        while earlier := _before_rounding(value):
            value = earlier
        return value

    def _acts_on_heads(self, operand: ir.Value, matrix: ir.Value) -> bool:
        """A small square matrix may swap the channels of each pair, or turn q and k alike."""
        shape = self._probe.shape(matrix)
        if len(shape) < 2 or not 1 < shape[-1] == shape[-2] <= MAX_PERMUTED:
            return False
        if self._is_grid:
            return len(shape) == 2 and is_permutation(matrix)
        return len(self._probe.type(operand).shape or ()) >= RANK_WITH_HEADS

    def _node_behind(self, value: ir.Value | None) -> ir.Node | None:
        if value is None:
            return None
        if value not in self._behind:
            node = value.producer()
            self._behind[value] = node and (node if self.is_projection(node) else self._continued_by(node))
        return self._behind[value]

    def _continued_by(self, node: ir.Node) -> ir.Node | None:
        """Return the projection that this node only finishes, as a bias or a dequantization does.

        Whatever is taken in here is never run. So it may only be what other weights could stand for, and no
        plain factor, which belongs to the scale of the scores.
        """
        name = operator(node)
        content = [value for value in value_inputs(node) if value in self._flow.content]
        if not content or name not in ("Add", "Mul", "Cast", *QUANTIZERS) or not _has_one_reader(content[0]):
            return None
        if node.op_type == "DequantizeLinear" and (producer := content[0].producer()):
            is_undone = self.is_projection(producer) and _undoes(node, producer)
            return producer if is_undone else self._node_behind(_before_rounding(node.outputs[0]))
        if name == "Cast":
            is_float = ir.DataType(node.attributes.get_int("to", 0)).is_floating_point()
            return self._node_behind(content[0]) if is_float else None
        if name in QUANTIZERS:
            return None
        if len(content) == 1:
            [other] = (value for value in value_inputs(node) if value not in content)
            projection = self._node_behind(content[0]) if other not in self._flow.dependent else None
            return projection if projection and self._suits(projection, content[0], other, name) else None
        if name == "Add":
            # An adapter adds a second, scaled projection of the same input.
            first, second = (self._node_behind(_unscaled(value, self._flow.content)) for value in content)
            return first if first and second and self._adapts(first, second) else None
        if any(_is_rounded_as_it_runs(value) for factor in content for value in _operands_of(factor)):
            return self._node_behind(content[0]) or self._node_behind(content[1])
        return None

    def _suits(self, projection: ir.Node, scaled: ir.Value, constant: ir.Value, name: str) -> bool:
        """A bias has a number for each channel. So has the scale of weights that were stored as integers."""
        is_vector = sum(length > 1 for length in self._probe.shape(constant)) == 1
        if name == "Add":
            return is_vector
        matrix = projection.inputs[1]
        if "Integer" in projection.op_type:
            # Its scales come in one product, which is no constant where the input is quantized as it runs.
            is_static = not any(map(_is_rounded_as_it_runs, value_inputs(projection)))
            return is_static and operator(scaled.producer()) == "Cast"
        return is_vector and operator(matrix.producer() if matrix else None) == "Cast"

    def _adapts(self, first: ir.Node, second: ir.Node) -> bool:
        for base, adapter in ((first, second), (second, first)):
            narrowing = self._node_behind(self.operand_of(adapter))
            if narrowing and self.operand_of(narrowing) is self.operand_of(base):
                return True
        return False


def _before_rounding(value: ir.Value) -> ir.Value | None:
    """Return the floats that a DequantizeLinear gives back, if it undoes its QuantizeLinear."""
    node = value.producer()
    rounding = (
        node.inputs[0].producer() if node and node.op_type == "DequantizeLinear" and node.inputs[0] else None
    )
    if (
        node is None
        or rounding is None
        or rounding.op_type != "QuantizeLinear"
        or not _undoes(node, rounding)
    ):
        return None
    return rounding.inputs[0]


def _undoes(dequantizer: ir.Node, quantizer: ir.Node) -> bool:
    """A quantized operator ends with the scale and the zero point of its result, as QuantizeLinear does."""
    own = dequantizer.inputs[1:]
    tensors = [
        [ir.convenience.get_const_tensor(value) if value else None for value in side]
        for side in (own, quantizer.inputs[-len(own) :])
    ]
    return all(
        first is not None
        and second is not None
        and not is_absent(first)
        and first.tobytes() == second.tobytes()
        for first, second in zip(*tensors, strict=False)
    )


def _has_one_reader(value: ir.Value) -> bool:
    return sum(operator(node) not in SHAPE_READERS for node, _ in value.uses()) == 1


def _is_rounded_as_it_runs(value: ir.Value) -> bool:
    return operator(value.producer()) == "DynamicQuantizeLinear"


def _operands_of(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    return value_inputs(node) if node else []


def _unscaled(value: ir.Value, content: set[ir.Value]) -> ir.Value:
    factors = [each for each in _operands_of(value) if each in content]
    return factors[0] if operator(value.producer()) == "Mul" and len(factors) == 1 else value
