"""How finely a file computes each output, from the types along the paths that lead to it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass

import onnx_ir as ir

from rope_export.core.dtypes import FP32, roundoff
from rope_export.onnx_files.dataflow import downstream, in_order, value_inputs
from rope_export.onnx_files.functions import as_it_runs
from rope_export.onnx_files.interface.signature import CONTENT, Role, Signature
from rope_export.onnx_files.nodes import all_nodes, input_at, operator, subgraphs
from rope_export.onnx_files.operator_groups import HALF_TYPES

CASTS = ("Cast", "CastLike", "Identity")
# These move elements, and do no arithmetic on them.
MOVES = (
    *CASTS, "Transpose", "Reshape", "Flatten", "Unsqueeze", "Squeeze", "Slice", "Split", "Concat", "Gather",
    "GatherElements", "GatherND", "Expand", "Tile", "Pad",
)  # fmt: skip
# A constant that is only added, such as a mask, says nothing about the arithmetic.
SUMS = ("Add", "Sub", "Where")
# These give no floats, whatever they take.
NOT_FLOAT = re.compile(
    r"Equal|(Less|Greater)(OrEqual)?|Is(NaN|Inf)|Arg(Max|Min)|Non(Zero|MaxSuppression)|QuantizeLinear|QLinear.*|QGemm|Multinomial"
)
# Only the first output of these has the type of their input.
WITH_INDICES = ("TopK", "MaxPool", "Unique", "Dropout")
# The quantized operators, in either domain.
QUANTIZED = re.compile(r"[Qq]uantize|Integer|NBits|Bnb4|^Q(Linear|MoE|Gemm|Attention)")
# These pack numbers of 4 bits, unless an attribute says otherwise.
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
    """Return the names of the outputs that have a quantized step or weight on the way to them."""
    model = as_it_runs(model)
    steps = (node for node in model.graph.all_nodes() if QUANTIZED.search(node.op_type))
    reached = downstream(model.graph, (value for node in steps for value in node.outputs))
    return {str(value.name) for value in model.graph.outputs if value in reached}


def quantized_weight_type(model: ir.Model) -> str | None:
    """Name the type that most of the quantized matrices' elements have, such as "int4"."""
    elements = Counter[str]()
    for node in all_nodes(model):
        if QUANTIZED.search(node.op_type):
            for type_name, count in _quantized_matrices(node):
                elements[type_name] += count
    return max(elements, key=elements.__getitem__, default=None)


def _quantized_matrices(node: ir.Node) -> Iterator[tuple[str, int]]:
    """Yield the type and the number of elements of each constant matrix of a quantized operator."""
    for operand in filter(None, node.inputs[:4]):
        # An embedding's rows may be gathered before they are dequantized.
        value = _before_moves(operand)
        tensor = ir.convenience.get_const_tensor(value)
        # bitsandbytes stores its matrices flat.
        if tensor is None or (len(tensor.shape) < 2 and "Bnb4" not in node.op_type):
            continue
        if node.op_type == "QuantizeLinear" and value is node.inputs[0]:
            yield _type_name(_quantized_type(node)), tensor.size
        elif tensor.dtype not in (*HALF_TYPES, ir.DataType.FLOAT):
            bits = _bits_per_weight(node, tensor.dtype)
            yield _type_name(tensor.dtype, bits), tensor.size * tensor.dtype.bitwidth // bits


def _before_moves(value: ir.Value) -> ir.Value:
    node = value.producer()
    while node and operator(node) in MOVES and node.inputs[0]:
        value = node.inputs[0]
        node = value.producer()
    return value


def _bits_per_weight(node: ir.Node, stored: ir.DataType) -> int:
    stated = node.attributes.get_int("bits") or node.attributes.get_int("expert_weight_bits")
    if stated:
        return stated
    return 4 if PACKS_4_BITS.search(node.op_type) else stored.bitwidth


def _quantized_type(quantizer: ir.Node) -> ir.DataType:
    zero_point = input_at(quantizer, 2)
    tensor = ir.convenience.get_const_tensor(zero_point) if zero_point else None
    stated = quantizer.attributes.get_int("output_dtype") or ir.DataType.UINT8
    return ir.DataType(stated) if tensor is None else tensor.dtype


def _type_name(dtype: ir.DataType, bits: int | None = None) -> str:
    return f"{'fp' if dtype.is_floating_point() else 'int'}{bits or dtype.bitwidth}"


def output_precisions(model: ir.Model, signature: Signature) -> dict[str, Precision]:
    """Return the precision of each output, by its name.

    An output's own last rounding is not counted: the error budget adds that once.
    """
    model = as_it_runs(model)
    walk = _PrecisionWalk()
    roles = {info.name: info.role for info in signature.inputs if not info.says_where}
    for value in model.graph.inputs:
        role = roles.get(str(value.name))
        # Both sides of a comparison get the same rounded content. A past was rounded by the file alone.
        if role in CONTENT:
            walk.activations[value] = Precision()
        elif role == Role.PAST:
            walk.activations[value] = Precision(_unit(value.dtype))

    walk.visit(model.graph)
    return {str(value.name): walk.activations.get(value, Precision()) for value in model.graph.outputs}


def computes_in_fp16(model: ir.Model) -> bool:
    """Tell whether a model does arithmetic in fp16, and does not only store weights so."""
    model = as_it_runs(model)
    types = element_types(model)
    nodes = (node for node in model.graph.all_nodes() if operator(node) not in (*MOVES, "Constant"))
    return any(types.get(value) == ir.DataType.FLOAT16 for node in nodes for value in node.outputs)


def element_types(model: ir.Model) -> dict[ir.Value, ir.DataType]:
    """Return the type of every float value, and of some others, in a model with no functions.

    onnx's own inference will not do, since it stops at onnxruntime's operators.
    """
    types: dict[ir.Value, ir.DataType] = {}
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values()):
            if value.dtype:
                types[value] = value.dtype

    for node in in_order(model.graph):
        known = [types[value] for value in _typing_inputs(node) if value and value in types]
        floats = [dtype for dtype in known if dtype.is_floating_point()]
        for value in node.outputs:
            dtype = value.dtype or _output_type(node, value, floats)
            if dtype:
                types[value] = dtype
    return types


def _typing_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    """Return the inputs that decide a node's float type."""
    # The last input of CastLike gives the type, and Pow keeps that of its first.
    special_cases = {"CastLike": node.inputs[1:], "Pow": node.inputs[:1]}
    return special_cases.get(node.op_type) or value_inputs(node)


def _output_type(node: ir.Node, value: ir.Value, floats: list[ir.DataType]) -> ir.DataType | None:
    """Infer the type of an output that declares none. `floats` has the types of the node's float inputs."""
    name = node.op_type
    if name in ("Cast", "Constant", "ConstantOfShape"):
        if name == "Constant":
            tensor = ir.convenience.get_const_tensor(value)
        else:
            tensor = node.attributes.get_tensor("value")
        return tensor.dtype if tensor is not None else _cast_target(node)
    if name == "DynamicQuantizeLinear":
        # Only its second output, the scale, is a float.
        return floats[0] if floats and value.index() == 1 else None
    if NOT_FLOAT.fullmatch(name) or (name in WITH_INDICES and value.index()):
        return None
    return floats[0] if floats else None


def _cast_target(node: ir.Node) -> ir.DataType:
    return ir.DataType(node.attributes.get_int("to", ir.DataType.FLOAT))


def _unit(dtype: ir.DataType | None) -> float:
    """Return the unit roundoff of fp16 or bf16, and that of fp32 for any other type."""
    return roundoff(dtype.numpy()) if dtype is not None and dtype in HALF_TYPES else FP32.roundoff


def _is_vector(value: ir.Value) -> bool:
    node = value.producer()
    if node and operator(node) in CASTS and node.inputs[0]:
        return _is_vector(node.inputs[0])
    return value.shape is not None and len(value.shape) <= 1


def _is_table(constant: ir.Value, reader: str) -> bool:
    """Tell whether the operator `reader` uses a constant as a table, and not as a weight.

    A weight is a matrix of a product or a lookup, or a vector that scales the channels.
    """
    multiplies_elements = (
        reader.endswith(("Mul", "RotaryEmbedding", "GroupQueryAttention")) and "Mat" not in reader
    )
    return multiplies_elements and not _is_vector(constant)


class _PrecisionWalk:
    """Carries the precision of the values in `activations` forward to all that are computed from them."""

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
                # Sin and Cos do not pass it on, since the rounding of an angle is never excused.
                coarsest = max(map(self._storage, inputs), default=0)
                self._stored |= dict.fromkeys(node.outputs, coarsest)

    def _type(self, value: ir.Value) -> ir.DataType | None:
        return self._types.get(value) or value.dtype

    def _storage(self, value: ir.Value) -> float:
        """Return the roundoff of the coarsest type that a constant has been held in."""
        return max(self._stored.get(value, 0), _unit(self._type(value)))

    def _result_type(self, node: ir.Node, inputs: list[ir.Value]) -> ir.DataType | None:
        if operator(node) == "Cast":
            return _cast_target(node)
        if operator(node) == "Constant":
            tensor = ir.convenience.get_const_tensor(node.outputs[0])
            return tensor.dtype if tensor else None
        operands = [node.inputs[-1]] if operator(node) == "CastLike" else inputs
        types = (self._type(value) for value in operands if value is not None)
        for dtype in types:
            if dtype and dtype.is_floating_point():
                return dtype
        return None

    def _precision(self, node: ir.Node, inputs: list[ir.Value]) -> Precision:
        """Return the precision of the outputs of a node that reads an activation."""
        name = operator(node)
        precision = Precision()
        for value in inputs:
            if value in self.activations:
                precision |= self.activations[value]
                if value.producer():
                    precision |= Precision(_unit(self._type(value)))
            elif name not in SUMS:
                unit = self._storage(value)
                precision |= Precision(tables=unit) if _is_table(value, name) else Precision(weights=unit)
        if name not in MOVES and not subgraphs(node):
            precision |= Precision(_unit(self._types[node.outputs[0]]))
        return precision
