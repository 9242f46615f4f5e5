"""How finely a file computes each output, from the types along the paths that lead to it."""

import re
from collections import Counter
from dataclasses import astuple, dataclass

import onnx_ir as ir

from rope_export.core.dtypes import FP32, roundoff
from rope_export.onnx_files.dataflow import downstream, in_order, value_inputs
from rope_export.onnx_files.functions import as_it_runs
from rope_export.onnx_files.interface.signature import CONTENT, Role, Signature
from rope_export.onnx_files.nodes import all_nodes, input_at, operator, subgraphs
from rope_export.onnx_files.operator_groups import HALF_TYPES

CASTS = ("Cast", "CastLike", "Identity")
MOVES = (
    *CASTS, "Transpose", "Reshape", "Flatten", "Unsqueeze", "Squeeze", "Slice", "Split", "Concat", "Gather",
    "GatherElements", "GatherND", "Expand", "Tile", "Pad",
)  # fmt: skip
# A constant that is only added, such as a mask, says nothing about the arithmetic.
SUMS = ("Add", "Sub", "Where")
NOT_FLOAT = re.compile(
    r"Equal|(Less|Greater)(OrEqual)?|Is(NaN|Inf)|Arg(Max|Min)|Non(Zero|MaxSuppression)|QuantizeLinear|QLinear.*|QGemm|Multinomial"
)
WITH_INDICES = ("TopK", "MaxPool", "Unique", "Dropout")
# In either domain.
QUANTIZED = re.compile(r"[Qq]uantize|Integer|NBits|Bnb4|^Q(Linear|MoE|Gemm|Attention)")


# Unless an attribute says otherwise.
PACKS_4_BITS = re.compile(r"NBits|Bnb4|BlockQuantized|QMoE")


@dataclass(frozen=True)
class Precision:
    """Unit roundoffs: of the narrowest type that activations pass through, and that constants are kept in."""

    arithmetic: float = FP32.roundoff
    weights: float = FP32.roundoff
    # Constants that are picked by position or computed, which RoPE's tables are.
    tables: float = FP32.roundoff

    def __or__(self, other: "Precision") -> "Precision":
        return Precision(*map(max, astuple(self), astuple(other)))


def quantized_outputs(model: ir.Model) -> set[str]:
    """Those with a quantized step or weight on the way to them."""
    model = as_it_runs(model)
    steps = (node for node in model.graph.all_nodes() if QUANTIZED.search(node.op_type))
    reached = downstream(model.graph, (value for node in steps for value in node.outputs))
    return {str(value.name) for value in model.graph.outputs if value in reached}


def quantized_weight_type(model: ir.Model) -> str | None:
    """Name the type that most of the quantized matrices' elements have, such as "int4"."""
    elements = Counter[str]()
    for node in (each for each in all_nodes(model) if QUANTIZED.search(each.op_type)):
        for value in filter(None, node.inputs[:4]):
            # An embedding's rows may be gathered before they are dequantized.
            while (source := value.producer()) and operator(source) in MOVES and source.inputs[0]:
                value = source.inputs[0]
            tensor = ir.convenience.get_const_tensor(value)
            # bitsandbytes stores its matrices flat.
            if tensor is None or (len(tensor.shape) < 2 and "Bnb4" not in node.op_type):
                continue
            if node.op_type == "QuantizeLinear" and value is node.inputs[0]:
                elements[_type_name(_quantized_type(node))] += tensor.size
            elif tensor.dtype not in (*HALF_TYPES, ir.DataType.FLOAT):
                packed = node.attributes.get_int("bits") or node.attributes.get_int("expert_weight_bits")
                bits = packed or (4 if PACKS_4_BITS.search(node.op_type) else tensor.dtype.bitwidth)
                elements[_type_name(tensor.dtype, bits)] += tensor.size * tensor.dtype.bitwidth // bits
    return max(elements, key=elements.__getitem__, default=None)


def _quantized_type(quantizer: ir.Node) -> ir.DataType:
    zero_point = input_at(quantizer, 2)
    tensor = ir.convenience.get_const_tensor(zero_point) if zero_point else None
    stated = quantizer.attributes.get_int("output_dtype") or ir.DataType.UINT8
    return ir.DataType(stated) if tensor is None else tensor.dtype


def _type_name(dtype: ir.DataType, bits: int | None = None) -> str:
    return f"{'fp' if dtype.is_floating_point() else 'int'}{bits or dtype.bitwidth}"


def output_precisions(model: ir.Model, signature: Signature) -> dict[str, Precision]:
    """An output's own last rounding is not counted: the budget adds that once."""
    model = as_it_runs(model)
    walk = _Walk()
    roles = {info.name: info.role for info in signature.inputs if not info.says_where}
    for value in model.graph.inputs:
        if (role := roles.get(str(value.name))) in (*CONTENT, Role.PAST):
            # Both sides get the same rounded content. A past was rounded by the file alone.
            walk.activations[value] = Precision(_unit(value.dtype)) if role == Role.PAST else Precision()
    walk.visit(model.graph)
    return {str(value.name): walk.activations.get(value, Precision()) for value in model.graph.outputs}


def computes_in_fp16(model: ir.Model) -> bool:
    """And does not only store weights so."""
    types = element_types(model := as_it_runs(model))
    nodes = (node for node in model.graph.all_nodes() if operator(node) not in (*MOVES, "Constant"))
    return any(types.get(value) == ir.DataType.FLOAT16 for node in nodes for value in node.outputs)


def element_types(model: ir.Model) -> dict[ir.Value, ir.DataType]:
    """Of every float, in a model with no functions. onnx's own inference stops at onnxruntime's operators."""
    types: dict[ir.Value, ir.DataType] = {}
    for graph in model.graphs():
        types |= {
            value: value.dtype for value in (*graph.inputs, *graph.initializers.values()) if value.dtype
        }
    for node in in_order(model.graph):
        # The last input of CastLike gives the type, and Pow keeps that of its first.
        inputs = {"CastLike": node.inputs[1:], "Pow": node.inputs[:1]}.get(node.op_type) or value_inputs(node)
        floats = [
            types[value] for value in inputs if value and value in types and types[value].is_floating_point()
        ]
        for value in node.outputs:
            if dtype := value.dtype or _own_type(node, value, floats):
                types[value] = dtype
    return types


def _own_type(node: ir.Node, value: ir.Value, floats: list[ir.DataType]) -> ir.DataType | None:
    name = node.op_type
    if name in ("Cast", "Constant", "ConstantOfShape"):
        tensor = (
            ir.convenience.get_const_tensor(value)
            if name == "Constant"
            else node.attributes.get_tensor("value")
        )
        return tensor.dtype if tensor is not None else ir.DataType(node.attributes.get_int("to", 1))
    if name == "DynamicQuantizeLinear":
        return floats[0] if floats and value.index() == 1 else None
    if NOT_FLOAT.fullmatch(name) or (name in WITH_INDICES and value.index()):
        return None
    return floats[0] if floats else None


def _unit(dtype: ir.DataType | None) -> float:
    return roundoff(dtype.numpy()) if dtype is not None and dtype in HALF_TYPES else FP32.roundoff


def _is_vector(value: ir.Value) -> bool:
    node = value.producer()
    source = node.inputs[0] if node and operator(node) in CASTS else None
    return _is_vector(source) if source else value.shape is not None and len(value.shape) <= 1


class _Walk:
    def __init__(self) -> None:
        self.activations: dict[ir.Value, Precision] = {}
        self._types: dict[ir.Value, ir.DataType | None] = {}
        # For values that no content decides: the roundoff of the type that they were held in.
        self._stored: dict[ir.Value, float] = {}

    def visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs(node):
                self.visit(body)
            inputs = value_inputs(node)
            dtype = self._result_type(node, inputs)
            self._types |= {value: value.dtype or dtype for value in node.outputs}
            if any(value in self.activations for value in inputs):
                self.activations |= dict.fromkeys(node.outputs, self._precision(node, inputs))
            elif operator(node) in (*MOVES, "Mul", "Neg", "Where", "If"):
                # Not through Sin and Cos: the rounding of an angle is never excused.
                self._stored |= dict.fromkeys(node.outputs, max(map(self._storage, inputs), default=0))

    def _type(self, value: ir.Value) -> ir.DataType | None:
        return self._types.get(value) or value.dtype

    def _storage(self, value: ir.Value) -> float:
        return max(self._stored.get(value, 0), _unit(self._type(value)))

    def _result_type(self, node: ir.Node, inputs: list[ir.Value]) -> ir.DataType | None:
        if operator(node) == "Cast":
            return ir.DataType(node.attributes.get_int("to", 1))
        if operator(node) == "Constant":
            tensor = ir.convenience.get_const_tensor(node.outputs[0])
            return tensor.dtype if tensor else None
        operands = [node.inputs[-1]] if operator(node) == "CastLike" else inputs
        types = (self._type(value) for value in operands if value is not None)
        return next((dtype for dtype in types if dtype and dtype.is_floating_point()), None)

    def _precision(self, node: ir.Node, inputs: list[ir.Value]) -> Precision:
        name = operator(node)
        precision = Precision()
        for value in inputs:
            if value in self.activations:
                precision |= self.activations[value]
                if value.producer():
                    precision |= Precision(_unit(self._type(value)))
            elif name not in SUMS:
                # A weight is a matrix of a product or a lookup, or a vector that scales the channels.
                is_table = (
                    name.endswith(("Mul", "RotaryEmbedding", "GroupQueryAttention"))
                    and "Mat" not in name
                    and not _is_vector(value)
                )
                unit = self._storage(value)
                precision |= Precision(tables=unit) if is_table else Precision(weights=unit)
        if name not in MOVES and not subgraphs(node):
            precision |= Precision(_unit(self._types[node.outputs[0]]))
        return precision
