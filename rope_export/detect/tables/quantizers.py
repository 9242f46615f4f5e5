"""The Q/DQ pairs among the nodes that make a site's tables, and whether their ranges can hold those."""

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
    """Of a whole tensor."""

    domain: str
    scale: np.floating
    zero_point: np.integer

    @classmethod
    def of(cls, node: ir.Node | None) -> Self | None:
        if node is None or operator(node) not in QUANTIZERS:
            return None
        given = (input_at(node, at) for at in (1, 2))
        scale, zero = (ir.convenience.get_const_tensor(value) if value else None for value in given)
        if scale is None or scale.size != 1 or (zero is not None and zero.numpy().dtype.kind not in "iu"):
            return None
        return cls(node.domain, scale.numpy().flat[0], np.uint8(0) if zero is None else zero.numpy().flat[0])

    @property
    def ends(self) -> tuple[float, float]:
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
        return min(-self.ends[0], self.ends[1]) >= bound * (1 - SHORTFALL)

    def symmetric(self, bound: float) -> Self:
        limits = np.iinfo(type(self.zero_point))
        zero = (limits.min + limits.max + 1) // 2
        return type(self)(
            self.domain, type(self.scale)(bound / (limits.max - zero)), type(self.zero_point)(zero)
        )


def activation_quantizers(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    return (node for node in nodes if node.op_type == "QuantizeLinear" and Quantization.of(node))


def angle_nodes(tables: Iterable[Table]) -> list[ir.Node]:
    """Those that make the positions, the frequencies and their products."""
    angles = [node.inputs[0] for node in cone(tables) if operator(node) in TRIGONOMETRY]
    return upstream(filter(None, angles), inputs_of=value_inputs)


def has_quantized_frequencies(tables: Iterable[Table]) -> bool:
    return bool([*_stored_whole_numbers(angle_nodes(tables))])


def joins_8_bit_lookups(tables: Iterable[Table]) -> bool:
    """Their roundings add up to more than one step of the finished table."""
    return any(
        sum(number.dtype.itemsize <= 1 for number in _stored_whole_numbers(cone([table]))) > 1
        for table in tables
    )


def _stored_whole_numbers(nodes: Iterable[ir.Node]) -> Iterator[ir.TensorProtocol]:
    stored = (node.inputs[0] for node in nodes if node.op_type == "DequantizeLinear")
    return (each for value in stored if value and (each := value.const_value) is not None and each.size > 1)


def amplitude_bound(tables: list[Table], evaluation: Evaluation) -> float:
    """No entry of cos or sin is larger, at any position: the largest number that goes into them, or 1."""
    angles = set(angle_nodes(tables))
    flow = evaluation.flow
    nodes = [node for node in cone(tables) if node not in angles and node.outputs[0] in flow.dependent]
    operands = (
        value
        for node in nodes
        if operator(node) not in (*QUANTIZERS, *TRIGONOMETRY)
        for value in value_inputs(node)
    )
    arrays = (evaluation.value(value) for value in operands if value not in flow.dependent)
    return max([1.0, *(float(np.abs(array).max(initial=0)) for array in arrays if array.dtype.kind == "f")])


def moved_from(node: ir.Node) -> list[ir.Value]:
    """The inputs whose elements the node only moves."""
    name = operator(node)
    return list(filter(None, node.inputs[MOVES.get(name, slice(1 if name in VIEWS else 0))]))


def too_narrow(tables: list[Table], evaluation: Evaluation) -> ir.Node | None:
    """A quantizer whose range is what some positions gave, and not what all can."""
    angles = set(angle_nodes(tables))
    dependent = evaluation.flow.dependent
    nodes = [
        quantizer
        for quantizer in activation_quantizers(cone(tables))
        if quantizer not in angles and quantizer.outputs[0] in dependent
    ]
    bound = amplitude_bound(tables, evaluation) if nodes else 1.0
    for node in nodes:
        own = Quantization.of(node)
        producer = node.inputs[0].producer() if node.inputs[0] else None
        before = {Quantization.of(value.producer()) for value in moved_from(producer)} if producer else set()
        if own and not own.holds(bound) and before != {own}:
            return node
    return None
