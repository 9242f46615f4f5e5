"""Infers the shapes of a node's results from those of its inputs.

ONNX does that for the standard operators, and the rules in this module for those of onnxruntime.
"""

import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from rope_export.core.errors import RunError, summary
from rope_export.onnx_files.nodes import operator
from rope_export.runtimes.weightless.operators import bare_proto, form_of

Shape = tuple[int | None, ...]
# ONNX infers no shape for these before this opset, though they did not change in it.
FIRST_INFERRED = {"GreaterOrEqual": 16, "LessOrEqual": 16}


class TensorType(NamedTuple):
    dtype: int = ir.DataType.UNDEFINED
    # None where even the rank is not known.
    shape: Shape | None = None

    @property
    def is_known(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def size(self) -> int:
        return math.prod(length or 0 for length in self.shape or ())


class ShapeError(RunError):
    """The graph does not take inputs of these shapes."""


class ShapeInference:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = dict(opsets)
        # Each form gets a number, which is quicker to hash.
        self._number_by_node: dict[ir.Node, int] = {}
        self._number_by_form: dict[Hashable, int] = {}
        # A model's layers ask the same questions.
        self._answers: dict[Hashable, list[TensorType]] = {}

    def infer(
        self, node: ir.Node, types: Sequence[TensorType | None], data: Mapping[int, np.ndarray]
    ) -> list[TensorType]:
        """Return a type for each output of a node, with gaps for what is not known.

        Args:
            node: The node.
            types: The type of each input, or None for one that is left out.
            data: By their indices, the inputs whose elements decide a shape, where they are known.

        Raises:
            ShapeError: The node does not take inputs of these shapes.
        """
        if node not in self._number_by_node:
            number = self._number_by_form.setdefault(form_of(node), len(self._number_by_form))
            self._number_by_node[node] = number

        data_key = tuple((index, array.shape, array.tobytes()) for index, array in data.items())
        key = self._number_by_node[node], tuple(types), data_key
        if key not in self._answers:
            if node.domain or not onnx.defs.has(node.op_type, self._opsets[""]):
                results = _by_rule(node, types)
            else:
                results = self._by_onnx(node, types, data)
            unknown = [TensorType()] * (len(node.outputs) - len(results))
            self._answers[key] = results[: len(node.outputs)] + unknown
        return self._answers[key]

    def _by_onnx(
        self, node: ir.Node, types: Sequence[TensorType | None], data: Mapping[int, np.ndarray]
    ) -> list[TensorType]:
        if any(given and not given.dtype for given in types):
            return []
        if node.op_type == "Range":
            # onnxruntime takes a list of one number for a bound.
            types = [given._replace(shape=()) if given and given.shape == (1,) else given for given in types]
            data = {index: array.reshape(()) if array.size == 1 else array for index, array in data.items()}

        opset = max(self._opsets[""], FIRST_INFERRED.get(node.op_type, 0))
        try:
            results = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, opset),
                bare_proto(node),
                {
                    f"i{index}": helper.make_tensor_type_proto(*given)
                    for index, given in enumerate(types)
                    if given
                },
                {f"i{index}": numpy_helper.from_array(array) for index, array in data.items()},
                opset_imports=[helper.make_opsetid("", opset)],
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
            raise ShapeError(f"{operator(node)} {node.name or ''}: {summary(error)}") from error
        return [_from_proto(results.get(f"o{index}")) for index in range(len(node.outputs))]


def _from_proto(proto: onnx.TypeProto | None) -> TensorType:
    if proto is None or not proto.tensor_type.HasField("shape"):
        return TensorType(proto.tensor_type.elem_type if proto else 0)
    shape = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in proto.tensor_type.shape.dim)
    return TensorType(proto.tensor_type.elem_type, shape)


def _by_rule(node: ir.Node, types: Sequence[TensorType | None]) -> list[TensorType]:
    """Infer the results of an operator that ONNX does not define. Return none if no rule applies."""
    rule = RULES.get(node.op_type)
    if rule is None and LIKE_FIRST.search(node.op_type):
        rule = _like_first
    if rule is None or not types:
        return []

    input_types = [given or TensorType() for given in types]
    first_shape = input_types[0].shape
    # Only a quantizer may take a scalar.
    if first_shape is None or (first_shape == () and rule is not _quantized):
        return []
    return rule(node, input_types)


def _like_first(node: ir.Node, types: list[TensorType]) -> list[TensorType]:
    """Give every result the type of the first input.

    A norm's second and third results are statistics, whose shapes no one reads.
    """
    return [types[0]] * len(node.outputs)


def _quantized(node: ir.Node, types: list[TensorType]) -> list[TensorType]:
    """Keep the shape. The type is that of DequantizeLinear's scale, or of QuantizeLinear's last input."""
    dtype = types[1].dtype if node.op_type == "DequantizeLinear" else types[-1].dtype
    return [TensorType(dtype, types[0].shape)]


def _product(node: ir.Node, types: list[TensorType]) -> list[TensorType]:
    left_shape = types[0].shape or ()
    weight_shape = types[1].shape or (None, None)
    column_axis = -2 if node.attributes.get_int("transB") else -1
    columns = node.attributes.get_int("N") or weight_shape[column_axis]
    dtype = types[2].dtype if node.op_type == "MatMulIntegerToFloat" else types[0].dtype
    if node.attributes.get_int("transA"):
        return []
    return [TensorType(dtype, (*left_shape[:-1], columns))]


def _block_lookup(node: ir.Node, types: list[TensorType]) -> list[TensorType]:
    """Infer the result of GatherBlockQuantized, whose inputs are a packed table, indices and scales."""
    stored_width = (types[0].shape or ())[-1]
    per_element = 8 // node.attributes.get_int("bits", 4) if types[0].dtype == ir.DataType.UINT8 else 1
    width = None if stored_width is None else stored_width * per_element
    index_shape = types[1].shape or ()
    return [TensorType(types[2].dtype, (*index_shape, width))]


def _attention(node: ir.Node, types: list[TensorType]) -> list[TensorType]:
    """Infer the attention's result, the present keys and the present values."""
    query = types[0]
    batch, tokens, width, *_ = (*(query.shape or ()), None, None)
    heads = node.attributes.get_int("num_heads") or 1
    kv_heads = node.attributes.get_int("kv_num_heads", heads)

    # With no separate k and v, the first input holds all three.
    is_packed = len(types) < 2 or types[1].shape is None
    input_heads = heads + 2 * kv_heads if is_packed else heads
    head_size = width // input_heads if width else width
    result_width = None if head_size is None else heads * head_size

    present = TensorType(query.dtype, (batch, kv_heads, None, head_size))
    return [TensorType(query.dtype, (batch, tokens, result_width)), present, present]


def _linear_attention(node: ir.Node, types: list[TensorType]) -> list[TensorType]:
    """Infer the result, which is as wide as v unless q has more heads, and the present state."""
    if len(types) < 4 or node.attributes.get_int("q_num_heads", 0) > node.attributes.get_int(
        "kv_num_heads", 0
    ):
        return []
    return [types[2], types[3]]


# The operators whose result has the shape of their first input.
LIKE_FIRST = re.compile(r"Normalization|Gelu|RotaryEmbedding|MoE$|Softmax|^BiasAdd$|^QLinearSigmoid$")
RULES: dict[str, Callable[[ir.Node, list[TensorType]], list[TensorType]]] = {
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantized),
    **dict.fromkeys(
        ("MatMulNBits", "MatMulBnb4", "FusedMatMul", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"),
        _product,
    ),
    **dict.fromkeys(("GroupQueryAttention", "MultiHeadAttention"), _attention),
    "LinearAttention": _linear_attention,
    "GatherBlockQuantized": _block_lookup,
}
