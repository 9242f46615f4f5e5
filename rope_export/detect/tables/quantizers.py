"""Finds the quantizers among the nodes that make a site's tables, and whether their ranges hold those."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from rope_export.detect.rotations.regions import MOVES, VIEWS
from rope_export.detect.tables.table import Table, cone
from rope_export.onnx_files.dataflow import TRIGONOMETRY, upstream, value_inputs
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.operator_groups import QUANTIZERS
from rope_export.runtimes.weightless.evaluator import Evaluation

# A range may fall short of the amplitude by one step of 7 bits.
SHORTFALL = 2**-7


@dataclass(frozen=True)
class Quantization:
    """The scale and the zero point with which a whole tensor is quantized."""

    domain: str
    scale: np.floating
    zero_point: np.integer

    @classmethod
    def of(cls, node: ir.Node | None) -> Self | None:
        """Return those of a quantizer or a dequantizer, if it has one constant scale and an integer type."""
        if node is None or operator(node) not in QUANTIZERS:
            return None
        scale = _constant_input(node, 1)
        zero_point = _constant_input(node, 2)
        if scale is None or scale.size != 1:
            return None
        if zero_point is None:
            return cls(node.domain, scale.numpy().flat[0], np.uint8(0))
        if zero_point.numpy().dtype.kind not in "iu":
            return None
        return cls(node.domain, scale.numpy().flat[0], zero_point.numpy().flat[0])

    @property
    def ends(self) -> tuple[float, float]:
        """The numbers that the smallest and the largest integer stand for."""
        limits = np.iinfo(type(self.zero_point))
        zero = int(self.zero_point)
        return (limits.min - zero) * float(self.scale), (limits.max - zero) * float(self.scale)

    @property
    def bound(self) -> float:
        return max(map(abs, self.ends))

    def rounded(self, values: np.ndarray) -> np.ndarray:
        """Return what QuantizeLinear and then DequantizeLinear make of the values."""
        step = float(self.scale)
        return np.clip(np.rint(values / step) * step, min(self.ends), max(self.ends))

    def holds(self, bound: float) -> bool:
        """Tell whether the range covers -bound to bound, or falls only just short."""
        low, high = self.ends
        return min(-low, high) >= bound * (1 - SHORTFALL)

    def symmetric(self, bound: float) -> Self:
        """Return a quantization of the same types whose range is -bound to bound."""
        float_type = type(self.scale)
        integer_type = type(self.zero_point)
        limits = np.iinfo(integer_type)
        zero = (limits.min + limits.max + 1) // 2
        scale = bound / (limits.max - zero)
        return type(self)(self.domain, float_type(scale), integer_type(zero))


def _constant_input(node: ir.Node, index: int) -> ir.TensorProtocol | None:
    value = input_at(node, index)
    return ir.convenience.get_const_tensor(value) if value else None


def activation_quantizers(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    return (node for node in nodes if node.op_type == "QuantizeLinear" and Quantization.of(node))


def angle_nodes(tables: Iterable[Table]) -> list[ir.Node]:
    """Return the nodes that make the positions, the frequencies and their products."""
    angles = [node.inputs[0] for node in cone(tables) if operator(node) in TRIGONOMETRY]
    return upstream(filter(None, angles), inputs_of=value_inputs)


def has_quantized_frequencies(tables: Iterable[Table]) -> bool:
    return bool(_stored_integers(angle_nodes(tables)))


def joins_8_bit_lookups(tables: Iterable[Table]) -> bool:
    """Tell whether a table is made from several stored tensors of 8 bits or fewer.

    Their roundings add up to more than one step of the finished table.
    """
    for table in tables:
        narrow = [tensor for tensor in _stored_integers(cone([table])) if tensor.dtype.itemsize <= 1]
        if len(narrow) > 1:
            return True
    return False


def _stored_integers(nodes: Iterable[ir.Node]) -> list[ir.TensorProtocol]:
    """Return the stored tensors, other than scalars, that these nodes dequantize."""
    values = [node.inputs[0] for node in nodes if node.op_type == "DequantizeLinear"]
    tensors = [value.const_value for value in values if value]
    return [tensor for tensor in tensors if tensor is not None and tensor.size > 1]


def amplitude_bound(tables: list[Table], evaluation: Evaluation) -> float:
    """Return a bound on cos and sin at any position: the largest constant that goes into them, or 1."""
    angles = set(angle_nodes(tables))
    dependent = evaluation.flow.dependent
    bound = 1.0
    for node in cone(tables):
        if (
            node in angles
            or node.outputs[0] not in dependent
            or operator(node) in (*QUANTIZERS, *TRIGONOMETRY)
        ):
            continue
        for value in value_inputs(node):
            if value in dependent:
                continue
            constant = evaluation.value(value)
            if constant.dtype.kind == "f":
                bound = max(bound, float(np.abs(constant).max(initial=0)))
    return bound


def moved_from(node: ir.Node) -> list[ir.Value]:
    """Return the inputs whose elements the node only moves."""
    name = operator(node)
    if name in MOVES:
        return list(filter(None, node.inputs[MOVES[name]]))
    if name in VIEWS:
        return list(filter(None, node.inputs[:1]))
    return []


def too_narrow(tables: list[Table], evaluation: Evaluation) -> ir.Node | None:
    """Return a quantizer of the tables whose range is what some positions gave, and not what all can."""
    angles = set(angle_nodes(tables))
    dependent = evaluation.flow.dependent
    nodes = [
        quantizer
        for quantizer in activation_quantizers(cone(tables))
        if quantizer not in angles and quantizer.outputs[0] in dependent
    ]
    if not nodes:
        return None

    bound = amplitude_bound(tables, evaluation)
    for node in nodes:
        quantization = Quantization.of(node)
        earlier = _earlier_quantizations(node)
        # A quantizer that only repeats the one before it clips nothing more.
        if quantization and not quantization.holds(bound) and earlier != {quantization}:
            return node
    return None


def _earlier_quantizations(quantizer: ir.Node) -> set[Quantization | None]:
    """Return how the tensors that were just moved into the quantizer's input had been quantized."""
    producer = quantizer.inputs[0].producer() if quantizer.inputs[0] else None
    if producer is None:
        return set()
    return {Quantization.of(value.producer()) for value in moved_from(producer)}
