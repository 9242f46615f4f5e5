"""A quantized file's float twin: the same graph, with its quantizers taken out.

Quantization moves the outputs so far that they cannot tell a right file from a wrong one. The twin can be
held to the budget of a float file, once the caller has put the model's own weights into it.
The content is whatever depends on the tokens, pixels or activations, and not just on sizes or positions.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from rope_export.detect.probes import probes
from rope_export.detect.tables.quantizers import Quantization
from rope_export.onnx_files.dataflow import SHAPE_READERS
from rope_export.onnx_files.editing import Editor, needed_values, remove_unused, substitute
from rope_export.onnx_files.functions import as_it_runs
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.nodes import input_at, operator, readers
from rope_export.onnx_files.operator_groups import QUANTIZED_OPERATORS
from rope_export.onnx_files.precision import QUANTIZED
from rope_export.onnx_files.quantized_tensors import Dequantized, dequantized, dequantized_blocks
from rope_export.runtimes.weightless.evaluator import PartialEvaluator
from rope_export.verdict.findings import node_name

# These only move the elements of their first input, so they take floats as well as integers.
MOVES = ("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Gather", "Expand")
WEIGHTED = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Gather")
FUSED_PRODUCT_INPUTS = {
    "DynamicQuantizeMatMul": ("A", "B", "b_scale", "b_zero_point", "bias"),
    "MatMulIntegerToFloat": ("A", "B", "a_scale", "b_scale", "a_zero_point", "b_zero_point", "bias"),
}


class NoTwinError(Exception):
    """The file is quantized in a form that is not known here."""


@dataclass(frozen=True)
class QuantizedConstant:
    """A constant that the file holds as integers. `load` reads it."""

    name: str
    # The twin's initializer that stands for it. The caller gives that its tensor.
    placeholder: ir.Value
    load: Callable[[], Dequantized]


@dataclass(frozen=True)
class Rounding:
    """A quantizer of activations that was taken out."""

    name: str
    # The twin's value that it would have rounded.
    floats: ir.Value
    quantization: Quantization


class FloatTwin:
    """A copy of a quantized model that computes in floats.

    Building one raises NoTwinError, or RunError if a constant cannot be computed.
    """

    def __init__(self, model: ir.Model, feeder: Feeder) -> None:
        self.model = as_it_runs(model).clone()
        self.constants: list[QuantizedConstant] = []
        self.roundings: list[Rounding] = []
        # Whether the file rounds values that it computes to ranges that were fixed in advance.
        self.has_calibrated_ranges = False
        # Whether it rounds values that follow from the positions, such as RoPE's tables.
        self.quantizes_tables = False
        self._probe = probes(PartialEvaluator(self.model, feeder))[0]
        # A small step that the file takes.
        self.step = self._probe.step
        self._flow = self._probe.flow
        self._on_content = set(self._flow.content)
        # The quantizers that have been bypassed already.
        self._done = set[ir.Node]()

        self._take_out_quantizers()

    def is_weight(self, constant: QuantizedConstant) -> bool:
        """Tell whether it is a matrix that is applied to the content, and not a table, a bias or a scale."""
        shape = constant.placeholder.shape or ()
        uses = readers(constant.placeholder, ("Identity", "Transpose", "Reshape", "Cast"))
        is_applied = any(
            operator(node) in WEIGHTED and not self._on_content.isdisjoint(node.inputs) for node, _ in uses
        )
        long_axes = [length for length in shape if length != 1]
        return is_applied and len(long_axes) > 1

    def _take_out_quantizers(self) -> None:
        needed = {graph: needed_values(graph) for graph in self.model.graphs()}
        for node in self._nodes(*QUANTIZED_OPERATORS):
            self._expand(node)

        replacements = {
            "QuantizeLinear": self._skip_rounding,
            "DequantizeLinear": self._dequantize,
            "MatMulNBits": self._blockwise_product,
            "GatherBlockQuantized": self._blockwise_lookup,
            "MatMulInteger": self._integer_product,
            "ConvInteger": self._integer_product,
            "DynamicQuantizeMatMul": self._fused_integer_product,
            "MatMulIntegerToFloat": self._fused_integer_product,
        }
        for op_type, replace_node in replacements.items():
            for node in self._nodes(op_type):
                if node not in self._done:
                    replace_node(node)

        for graph, values in reversed(needed.items()):
            remove_unused(graph, values)
        for node in self.model.graph.all_nodes():
            if QUANTIZED.search(node.op_type):
                raise _unknown_form(node)
        NameFixPass()(self.model)

    def _nodes(self, *op_types: str) -> list[ir.Node]:
        return [node for node in self.model.graph.all_nodes() if node.op_type in op_types]

    def _optional_array(self, node: ir.Node, index: int) -> np.ndarray | None:
        """Return an input that is a constant, or None if it is left out."""
        value = input_at(node, index)
        if value is None:
            return None
        if value in self._flow.dependent:
            raise _unknown_form(node)
        return self._probe.value(value)

    def _required_array(self, node: ir.Node, index: int) -> np.ndarray:
        array = self._optional_array(node, index)
        if array is None:
            raise _unknown_form(node)
        return array

    def _add_constant(
        self,
        stored: ir.Value | None,
        shape: tuple[int, ...],
        scale: np.ndarray,
        load: Callable[[], Dequantized],
    ) -> ir.Value:
        """Add a float initializer, which has the type of the scale."""
        dtype = ir.DataType.from_numpy(scale.dtype)
        name = f"rope_export.dequantized.{len(self.constants)}"
        tensor = ir.LazyTensor(lambda: ir.tensor(load().values.astype(scale.dtype)), dtype, ir.Shape(shape))
        placeholder = ir.val(name, dtype, list(shape), const_value=tensor)
        self.model.graph.register_initializer(placeholder)
        stored_name = stored.name if stored else None
        self.constants.append(QuantizedConstant(str(stored_name), placeholder, load))
        return placeholder

    def _replace(self, old: ir.Value, new: ir.Value) -> None:
        if old in self._on_content:
            self._on_content.add(new)
        substitute(old, new)

    def _expand(self, node: ir.Node) -> None:
        """Write the operator as its float form between DequantizeLinear and QuantizeLinear nodes."""
        editor = Editor(node)
        *operands, scale, zero_point = node.inputs
        floats = []
        # Each operand is three inputs: its integers, its scale and its zero point.
        for start in range(0, len(operands), 3):
            [operand] = editor.insert(ir.node("DequantizeLinear", operands[start : start + 3])).outputs
            floats.append(operand)
            if operands[start] in self._on_content:
                self._on_content.add(operand)

        result = editor.op(node.op_type.removeprefix("QLinear"), *floats)
        if node.outputs[0] in self._on_content:
            self._on_content.add(result)
        quantized = editor.insert(ir.node("QuantizeLinear", [result, scale, zero_point]))
        self._replace(node.outputs[0], quantized.outputs[0])
        node.resize_inputs(0)

    def _skip_rounding(self, node: ir.Node) -> None:
        """Let the floats through a QuantizeLinear, and through each DequantizeLinear that undoes it."""
        x = node.inputs[0]
        scale = self._required_array(node, 1)
        zero_point = self._optional_array(node, 2)
        assert x is not None
        if x not in self._flow.dependent and x not in self._on_content:
            # A constant that is quantized as the file loads is read like one that is stored so.
            return

        quantization = Quantization.of(node)
        self.has_calibrated_ranges = True
        if x not in self._on_content:
            self.quantizes_tables = True

        for reader in list(self._dequantizers_of(node.outputs[0])):
            if not self._undoes(reader, scale, zero_point):
                raise NoTwinError(
                    f"{node_name(reader)} has another scale or zero point than {node_name(node)}"
                )
            self._pass_on(reader, "Identity")

        # A quantizer whose range starts at 0 may have taken the place of a Relu.
        floats = self._pass_on(node, "Relu" if _range_starts_at_zero(zero_point) else "Identity")
        if quantization and x in self._on_content:
            self.roundings.append(Rounding(node_name(node), floats, quantization))
        node.resize_inputs(0)

    def _undoes(self, dequantizer: ir.Node, scale: np.ndarray, zero_point: np.ndarray | None) -> bool:
        """Tell whether a DequantizeLinear has this scale and zero point."""
        if not np.array_equal(self._required_array(dequantizer, 1), scale):
            return False
        return np.array_equal(_or_zero(self._optional_array(dequantizer, 2)), _or_zero(zero_point))

    def _dequantizers_of(self, integers: ir.Value) -> Iterator[ir.Node]:
        """Follow the integers through the nodes that only move them, whose results are then floats too."""
        if integers.is_graph_output():
            raise NoTwinError(f"the output {integers.name} is quantized")
        integers.type = None
        for node, index in integers.uses():
            if index == 0 and node.op_type == "DequantizeLinear":
                yield node
            elif index == 0 and operator(node) in (*MOVES, "Split"):
                for output in node.outputs:
                    yield from self._dequantizers_of(output)
            elif operator(node) not in SHAPE_READERS:
                raise _unknown_form(node)

    def _pass_on(self, node: ir.Node, op_type: str) -> ir.Value:
        """Replace a quantizer by an `op_type` node on its first input, and return the result."""
        assert node.inputs[0] is not None
        floats = Editor(node).op(op_type, node.inputs[0])
        self._replace(node.outputs[0], floats)
        self._done.add(node)
        return floats

    def _dequantize(self, node: ir.Node) -> None:
        """Replace the constant behind a DequantizeLinear. An embedding's rows may be gathered first."""
        stored, moves = self._before_moves(node.inputs[0])
        scale = self._required_array(node, 1)
        if stored is None or stored in self._flow.dependent or (moves and scale.size > 1):
            raise _unknown_form(node)

        integers = self._probe.value(stored)
        axis = node.attributes.get_int("axis", 1)
        block_size = node.attributes.get_int("block_size", 0)
        load = partial(dequantized, integers, scale, self._optional_array(node, 2), axis, block_size)
        editor = Editor(node)
        floats = self._add_constant(stored, integers.shape, scale, load)
        for move in reversed(moves):
            [floats] = editor.insert(
                ir.node(move.op_type, [floats, *move.inputs[1:]], move.attributes)
            ).outputs
        self._replace(node.outputs[0], editor.op("Identity", floats))

    def _before_moves(self, value: ir.Value | None) -> tuple[ir.Value | None, list[ir.Node]]:
        """Follow a value back through moves that depend on the inputs. Return its source, and those moves."""
        moves = []
        while value is not None and value in self._flow.dependent:
            move = value.producer()
            if move is None or operator(move) not in MOVES:
                break
            moves.append(move)
            value = move.inputs[0]
        return value, moves

    def _blockwise_product(self, node: ir.Node) -> None:
        """Replace a MatMulNBits by a MatMul."""
        attributes = node.attributes
        scales = self._required_array(node, 2)
        width = attributes.get_int("K", 0)
        rows = attributes.get_int("N", 0)
        bits = attributes.get_int("bits", 4)
        block_size = attributes.get_int("block_size", 0)
        packed = self._required_array(node, 1)
        group_indices = input_at(node, 4)
        if group_indices or attributes.get_int("weight_prepacked") or not packed.size:
            raise _unknown_form(node)

        packed_rows = packed.reshape(rows, -1)
        zero_points = self._optional_array(node, 3)

        def load() -> Dequantized:
            matrix = dequantized_blocks(packed_rows, scales, zero_points, width, bits, block_size)
            return matrix.rearranged(np.transpose)

        weight = self._add_constant(node.inputs[1], (width, rows), scales, load)
        self._replace_by_product(node, node.inputs[0], weight, bias=input_at(node, 5))

    def _blockwise_lookup(self, node: ir.Node) -> None:
        """Replace a GatherBlockQuantized by a Gather."""
        attributes = node.attributes
        data = self._required_array(node, 0)
        scales = self._required_array(node, 2)
        axis = attributes.get_int("quantize_axis", 1)
        block_size = attributes.get_int("block_size", 128)
        shape = data.shape
        zero_points = self._optional_array(node, 3)

        if data.dtype != np.uint8:
            load = partial(dequantized, data, scales, zero_points, axis, block_size or shape[axis])
        elif data.ndim == 2 and axis % 2 == 1:
            # Each byte along the last axis packs several numbers.
            bits = attributes.get_int("bits", 4)
            shape = len(data), shape[1] * 8 // bits
            load = partial(dequantized_blocks, data, scales, zero_points, shape[1], bits, block_size)
        else:
            raise _unknown_form(node)

        table = self._add_constant(node.inputs[0], shape, scales, load)
        indices = node.inputs[1]
        assert indices is not None
        rows = Editor(node).op("Gather", table, indices, axis=attributes.get_int("gather_axis", 0))
        self._replace(node.outputs[0], rows)

    def _integer_product(self, node: ir.Node) -> None:
        """Replace a MatMulInteger or ConvInteger, with the scaling after it, by its float form.

        Dynamic quantization writes Mul(Cast(MatMulInteger(a, b)), Mul(a's scale, b's scale)).
        """
        scaling = _only_reader(_only_reader(node, "Cast"), "Mul")
        factor = input_at(scaling, 1)
        both_scales = factor.producer() if factor else None
        if both_scales is None or operator(both_scales) != "Mul":
            raise _unknown_form(node)

        x = self._unrounded(node, node.inputs[0], both_scales.inputs[0], input_at(node, 2))
        if node.inputs[1] in self._flow.dependent:
            weight = self._unrounded(node, node.inputs[1], both_scales.inputs[1], input_at(node, 3))
        else:
            weight = self._integer_weight(
                node, self._required_array(both_scales, 1), self._optional_array(node, 3)
            )
        product = ir.node(node.op_type.removesuffix("Integer"), [x, weight], node.attributes)
        self._replace(scaling.outputs[0], Editor(scaling).insert(product).outputs[0])

    def _fused_integer_product(self, node: ir.Node) -> None:
        """Replace a DynamicQuantizeMatMul or MatMulIntegerToFloat by a MatMul."""
        slot = FUSED_PRODUCT_INPUTS[node.op_type].index
        x = node.inputs[0]
        if node.op_type == "MatMulIntegerToFloat":
            x = self._unrounded(node, x, node.inputs[slot("a_scale")], input_at(node, slot("a_zero_point")))
        scale = self._required_array(node, slot("b_scale"))
        zero_point = self._optional_array(node, slot("b_zero_point"))
        weight = self._integer_weight(node, scale, zero_point)
        self._replace_by_product(node, x, weight, input_at(node, slot("bias")))

    def _integer_weight(self, node: ir.Node, scale: np.ndarray, zero_point: np.ndarray | None) -> ir.Value:
        integers = self._required_array(node, 1)
        axis = 0 if "Conv" in node.op_type else -1
        load = partial(dequantized, integers, scale, zero_point, axis)
        return self._add_constant(node.inputs[1], integers.shape, scale, load)

    def _unrounded(self, node: ir.Node, *results: ir.Value | None) -> ir.Value:
        """Return the input of the DynamicQuantizeLinear that gave these integers, scale and zero point."""
        source = results[0].producer() if results[0] else None
        if source is None or operator(source) != "DynamicQuantizeLinear" or tuple(source.outputs) != results:
            raise _unknown_form(node)
        assert source.inputs[0] is not None
        if source.inputs[0] not in self._on_content:
            self.quantizes_tables = True
        return source.inputs[0]

    def _replace_by_product(
        self, node: ir.Node, x: ir.Value | None, weight: ir.Value, bias: ir.Value | None
    ) -> None:
        assert x is not None
        editor = Editor(node)
        product = editor.op("MatMul", x, weight)
        self._replace(node.outputs[0], product if bias is None else editor.op("Add", product, bias))


def _only_reader(node: ir.Node, op_type: str) -> ir.Node:
    """Return the one node that reads this one's result. It must be an `op_type` that takes it first."""
    result = node.outputs[0]
    consumers = result.consumers()
    if len(consumers) != 1 or operator(consumers[0]) != op_type or consumers[0].inputs[0] is not result:
        raise _unknown_form(node)
    return consumers[0]


def _range_starts_at_zero(zero_point: np.ndarray | None) -> bool:
    """Tell whether the zero point is the least integer of its type. One that is left out is a uint8 0."""
    if zero_point is None:
        return True
    if zero_point.dtype.kind not in "iu":
        return False
    return bool(np.all(_or_zero(zero_point) == np.iinfo(zero_point.dtype).min))


def _or_zero(zero_point: np.ndarray | None) -> np.ndarray:
    """Return a zero point as flat floats. One that is left out, or all zeros, becomes a single 0."""
    if zero_point is None or not zero_point.any():
        return np.zeros(1)
    return zero_point.astype(np.float64).ravel()


def _unknown_form(node: ir.Node) -> NoTwinError:
    return NoTwinError(
        f"the {node.op_type} node {node_name(node)} has a quantization that rope-export cannot read"
    )
