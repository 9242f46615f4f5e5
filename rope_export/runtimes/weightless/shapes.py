"""The shapes of a node's results from those of its inputs: by ONNX's inference, or by a rule of our own."""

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
        self._forms: dict[ir.Node, int] = {}
        self._numbers: dict[Hashable, int] = {}
        # A model's layers ask the same questions.
        self._answers: dict[Hashable, list[TensorType]] = {}

    def infer(
        self, node: ir.Node, types: Sequence[TensorType | None], data: Mapping[int, np.ndarray]
    ) -> list[TensorType]:
        """`data` has those inputs whose elements decide a shape, where they are known."""
        if node not in self._forms:
            self._forms[node] = self._numbers.setdefault(form_of(node), len(self._numbers))
        key = self._forms[node], tuple(types), tuple((at, x.shape, x.tobytes()) for at, x in data.items())
        if key not in self._answers:
            results = self._inferred(node, types, data)
            self._answers[key] = [*results, *[TensorType()] * len(node.outputs)][: len(node.outputs)]
        return self._answers[key]

    def _inferred(
        self, node: ir.Node, types: Sequence[TensorType | None], data: Mapping[int, np.ndarray]
    ) -> list[TensorType]:
        given = [kind or TensorType() for kind in types]
        if node.domain or not onnx.defs.has(node.op_type, self._opsets[""]):
            rule = RULES.get(node.op_type, _like_first if LIKE_FIRST.search(node.op_type) else None)
            is_shaped = given and (given[0].shape or (rule is _quantized and given[0].shape == ()))
            return rule(node, given) if rule and is_shaped else []
        if any(kind and not kind.dtype for kind in types):
            return []
        if node.op_type == "Range":
            # onnxruntime takes a list of one number for a bound.
            types = [kind._replace(shape=()) if kind and kind.shape == (1,) else kind for kind in types]
            data = {at: array.reshape(()) if array.size == 1 else array for at, array in data.items()}
        opset = max(self._opsets[""], FIRST_INFERRED.get(node.op_type, 0))
        try:
            results = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, opset),
                bare_proto(node),
                {f"i{at}": helper.make_tensor_type_proto(*kind) for at, kind in enumerate(types) if kind},
                {f"i{at}": numpy_helper.from_array(array) for at, array in data.items()},
                opset_imports=[helper.make_opsetid("", opset)],
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
            raise ShapeError(f"{operator(node)} {node.name or ''}: {summary(error)}") from error
        return [_from_proto(results.get(f"o{index}")) for index in range(len(node.outputs))]


def _from_proto(proto: onnx.TypeProto | None) -> TensorType:
    if proto is None or not proto.tensor_type.HasField("shape"):
        return TensorType(proto.tensor_type.elem_type if proto else 0)
    dims = proto.tensor_type.shape.dim
    return TensorType(
        proto.tensor_type.elem_type, tuple(d.dim_value if d.HasField("dim_value") else None for d in dims)
    )


def _like_first(node: ir.Node, types: list[TensorType]) -> list[TensorType]:
    """A norm's second and third results are statistics, which no one reads the shape of."""
    return [types[0]] * len(node.outputs)


def _quantized(node: ir.Node, types: list[TensorType]) -> list[TensorType]:
    typed = types[1] if node.op_type == "DequantizeLinear" else types[-1]
    return [TensorType(typed.dtype, types[0].shape)]


def _product(node: ir.Node, types: list[TensorType]) -> list[TensorType]:
    rows = types[0].shape or ()
    weights = types[1].shape or (None, None)
    columns = node.attributes.get_int("N") or weights[-2 if node.attributes.get_int("transB") else -1]
    dtype = types[2].dtype if node.op_type == "MatMulIntegerToFloat" else types[0].dtype
    return [] if node.attributes.get_int("transA") else [TensorType(dtype, (*rows[:-1], columns))]


def _block_lookup(node: ir.Node, types: list[TensorType]) -> list[TensorType]:
    width = (types[0].shape or ())[-1]
    packed = 8 // node.attributes.get_int("bits", 4) if types[0].dtype == ir.DataType.UINT8 else 1
    return [TensorType(types[2].dtype, (*(types[1].shape or ()), width and width * packed))]


def _attention(node: ir.Node, types: list[TensorType]) -> list[TensorType]:
    batch, tokens, width, *_ = (*(types[0].shape or ()), None, None)
    heads = node.attributes.get_int("num_heads") or 1
    kv_heads = node.attributes.get_int("kv_num_heads", heads)
    is_packed = len(types) < 2 or types[1].shape is None
    head = width and width // (heads + 2 * kv_heads if is_packed else heads)
    present = TensorType(types[0].dtype, (batch, kv_heads, None, head))
    return [TensorType(types[0].dtype, (batch, tokens, head and heads * head)), present, present]


LIKE_FIRST = re.compile(r"Normalization|Gelu|RotaryEmbedding|MoE$|Softmax|^BiasAdd$|^QLinearSigmoid$")
RULES: dict[str, Callable[[ir.Node, list[TensorType]], list[TensorType]]] = {
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantized),
    **dict.fromkeys(
        ("MatMulNBits", "MatMulBnb4", "FusedMatMul", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"),
        _product,
    ),
    **dict.fromkeys(("GroupQueryAttention", "MultiHeadAttention"), _attention),
    "GatherBlockQuantized": _block_lookup,
}
