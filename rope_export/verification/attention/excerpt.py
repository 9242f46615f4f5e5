"""Makes an excerpt: a cut as a small model of its own, which onnxruntime runs in fp32 and without quantizers.

The file's constants keep their rounding. Its activations lose theirs, so that a small fault still shows.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RunError
from rope_export.core.layer_probes import expansion_columns
from rope_export.detect.attention.cuts import Cut, Slot
from rope_export.detect.attention.scores import score_nodes
from rope_export.onnx_files.nodes import input_at, operator, subgraphs
from rope_export.onnx_files.operator_groups import (
    GROUP_QUERY_ATTENTION,
    HALF_TYPES,
    QUANTIZED_OPERATORS,
    QUANTIZERS,
)
from rope_export.runtimes.fp16_emulation import OVERFLOW
from rope_export.runtimes.ort import FrugalSession
from rope_export.runtimes.weightless.evaluator import Evaluation
from rope_export.verdict.findings import node_name

FLOAT = ir.DataType.FLOAT
BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "softmax_precision", "stash_type")
# GroupQueryAttention can quantize its own cache, with these attributes and with scales at these inputs.
CACHE_QUANTIZATION = ("k_quant_type", "v_quant_type", "kv_cache_bit_width")
CACHE_SCALES = (12, 13)
# Larger constants, such as tables, are fed without a copy.
LARGEST_EMBEDDED = 1024
FIRST_IR_WITHOUT_LISTED_CONSTANTS = 4
# What an input of the excerpt stands for: a value, one use of a constant, or something of its own.
Key = ir.Value | Slot | str


def widened(array: np.ndarray) -> np.ndarray:
    """Return an array of 16-bit floats in fp32, and any other as it is."""
    return array.astype(np.float32) if ir.DataType.from_numpy(array.dtype) in HALF_TYPES else array


class Excerpt:
    """Building or running one raises RunError."""

    def __init__(
        self,
        cut: Cut,
        probe: Evaluation,
        opsets: Mapping[str, int],
        ir_version: int,
        weights: Collection[Slot],
    ) -> None:
        """Build the model and its session.

        Args:
            cut: The nodes to copy.
            probe: A small step at which the cut runs. It gives the types and the constants.
            opsets: The file's opset imports.
            ir_version: The file's IR version.
            weights: The uses of constants that each run gives a value for.
        """
        self._cut = cut
        self._probe = probe
        self._weights = weights
        self._names: dict[Key, str] = {}
        self._input_types: dict[str, int] = {}
        self._constants: Arrays = {}
        self._count = 0
        # What each run must be given, beside the sources and the weights.
        self.graph_inputs: list[ir.Value] = []
        self.outside_shapes: list[ir.Value] = []
        self._emitted: list[onnx.NodeProto] = []

        bodies = {body for node in cut.nodes for body in subgraphs(node)}
        graph = self._graph([node for node in cut.nodes if node.graph not in bodies], cut.outputs)
        self._outputs = [output.name for output in graph.output]
        self._declare_inputs(graph)

        versions = {"com.microsoft": 1} | dict(opsets)
        imports = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        ir_version = max(ir_version, FIRST_IR_WITHOUT_LISTED_CONSTANTS)
        model = helper.make_model(graph, opset_imports=imports, ir_version=ir_version)
        self._session = FrugalSession(model.SerializeToString())

    def _declare_inputs(self, graph: onnx.GraphProto) -> None:
        """Embed the small constants in the graph, and list all that is fed as its inputs."""
        for name, array in list(self._constants.items()):
            if array.size <= LARGEST_EMBEDDED:
                graph.initializer.append(numpy_helper.from_array(self._constants.pop(name), name))
            else:
                self._input_types[name] = ir.DataType.from_numpy(array.dtype)
        for name, dtype in self._input_types.items():
            graph.input.append(helper.make_tensor_value_info(name, dtype, None))

    def run(self, given: Mapping[Key, np.ndarray]) -> list[np.ndarray]:
        """Return the cut's outputs. Whatever the excerpt does not read of `given` is ignored."""
        feeds = dict(self._constants)
        for key, array in given.items():
            name = self._names.get(key)
            if name in self._input_types:
                feeds[name] = array.astype(ir.DataType(self._input_types[name]).numpy(), copy=False)
        results = self._session.run(feeds)
        return [results[name] for name in self._outputs]

    def _graph(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> onnx.GraphProto:
        outer = self._emitted
        self._emitted = []
        for node in nodes:
            self._emit(node)
        results = [onnx.ValueInfoProto(name=self._op("Identity", self._name(output))) for output in outputs]
        graph = helper.make_graph(self._emitted, self._fresh_name(), [], results)
        self._emitted = outer
        return graph

    def _emit(self, node: ir.Node) -> None:
        """Add the nodes that stand for this one in the excerpt."""
        cut = self._cut
        name = operator(node)
        result = node.outputs[0]
        is_content = result in cut.flow.content
        expansion = next((projection for projection in cut.expansions if projection.result is result), None)
        if expansion:
            axis = expansion.channel_axis
            widths = (self._probe.shape(value)[axis] for value in (expansion.operand, result))
            columns = self._constant(expansion_columns(*widths))
            self._names[result] = self._op("Gather", self._name(expansion.operand), columns, axis=axis)
        elif cut.reads_shape_from_outside(node):
            self.outside_shapes.append(result)
            self._new_input(result, ir.DataType.INT64)
        elif name in ("Cast", "CastLike"):
            self._cast(node, keeps_rounding=not is_content)
        elif name in QUANTIZERS and is_content:
            self._names[result] = self._unrounded(node)
        elif name == "DynamicQuantizeLinear":
            unrounded = self._input(node, 0)
            scale = self._constant(np.float32(1))
            zero_point = self._constant(np.float32(0))
            self._names.update(zip(node.outputs, (unrounded, scale, zero_point), strict=False))
        elif name == "MatMulInteger":
            self._names[result] = self._op("MatMul", self._input(node, 0), self._input(node, 1))
        elif node.op_type in QUANTIZED_OPERATORS:
            # Each operand has three inputs. The result's scale and zero point come last.
            result_scale = len(node.inputs) - 2
            operands = [self._dequantized(node, start) for start in range(0, result_scale, 3)]
            float_result = self._op(node.op_type.removeprefix("QLinear"), *operands)
            self._names[result] = self._op("Div", float_result, self._input(node, result_scale))
        else:
            self._copy(node)

    def _cast(self, node: ir.Node, keeps_rounding: bool) -> None:
        """Copy a cast. One to 16-bit floats ends in fp32, and rounds only if `keeps_rounding`."""
        like = input_at(node, 1)
        to = self._probe.type(like).dtype if like else node.attributes.get_int("to", 0)
        result = self._input(node, 0)
        if to not in HALF_TYPES or keeps_rounding:
            result = self._op("Cast", result, to=int(to))
        elif to == ir.DataType.FLOAT16 and self._acts_on_scores(node):
            result = self._overflowing(self._op("Cast", result, to=int(FLOAT)))

        if to in HALF_TYPES:
            result = self._op("Cast", result, to=int(FLOAT))
        self._names[node.outputs[0]] = result

    def _acts_on_scores(self, node: ir.Node) -> bool:
        return any(node in score_nodes(self._cut, attention) for attention in self._cut.attentions)

    def _overflowing(self, scores: str) -> str:
        """Make the scores infinite where they do not fit fp16.

        That happens to such a mask in the file too, and a row of nothing else then gives NaN.
        """
        fits = self._op("Less", self._op("Abs", scores), self._constant(np.float32(OVERFLOW)))
        infinite = self._op("Mul", scores, self._constant(np.float32(np.inf)))
        return self._op("Where", fits, scores, infinite)

    def _unrounded(self, node: ir.Node) -> str:
        """Keep a quantizer's scale and drop its rounding, so that a scale which is not undone still shows."""
        x = node.inputs[0]
        scale_value = input_at(node, 1)
        assert x is not None and scale_value is not None
        if node.attributes.get_int("block_size"):
            raise RunError(f"{node_name(node)} quantizes an activation in blocks.")
        result = self._input(node, 0)
        scale = self._input(node, 1)
        if self._probe.type(scale_value).size > 1:
            rank = len(self._probe.type(x).shape or ())
            scaled_axis = node.attributes.get_int("axis", 1) % max(rank, 1)
            shape = [-1 if axis == scaled_axis else 1 for axis in range(rank)]
            scale = self._op("Reshape", scale, self._constant(np.array(shape)))
        if node.op_type == "QuantizeLinear":
            return self._op("Div", result, scale)

        producer = x.producer()
        if producer and producer.op_type == "QuantizeLinear":
            shift = self._zero_point(producer) - self._zero_point(node)
            result = self._op("Add", result, self._constant(np.float32(shift)))
        return self._op("Mul", result, scale)

    def _zero_point(self, node: ir.Node) -> float:
        value = input_at(node, 2)
        return 0.0 if value is None else float(self._probe.value(value).astype(np.float32).flat[0])

    def _dequantized(self, node: ir.Node, start: int) -> str:
        """Return the floats of the operand whose integers, scale and zero point begin at input `start`."""
        integers, scale, zero_point = (self._input(node, start + offset) for offset in range(3))
        if node.inputs[start] in self._cut.flow.content:
            return self._op("Mul", integers, scale)
        return self._op("DequantizeLinear", integers, scale, zero_point)

    def _copy(self, node: ir.Node) -> None:
        left_out = CACHE_SCALES if operator(node) == GROUP_QUERY_ATTENTION else ()
        inputs = ["" if index in left_out else self._input(node, index) for index in range(len(node.inputs))]
        attributes = list(self._attributes(node))
        # onnxruntime computes an optional output only if it has a name.
        outputs = [self._fresh_name() if output.name else "" for output in node.outputs]
        self._names.update(zip(node.outputs, outputs, strict=True))
        proto = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
        proto.attribute.extend(attributes)
        self._emitted.append(proto)

    def _attributes(self, node: ir.Node) -> Iterator[onnx.AttributeProto]:
        """Yield the node's attributes, with fp32 for 16-bit floats, and none that quantizes a cache."""
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.GRAPH:
                yield helper.make_attribute(name, self._body(attribute.as_graph()))
            elif attribute.type == ir.AttributeType.TENSOR:
                yield helper.make_attribute(name, numpy_helper.from_array(widened(attribute.value.numpy())))
            elif name in TYPE_ATTRIBUTES and attribute.value in HALF_TYPES:
                yield helper.make_attribute(name, int(FLOAT))
            elif name not in CACHE_QUANTIZATION:
                yield ir.serde.serialize_attribute(attribute)

    def _body(self, body: ir.Graph) -> onnx.GraphProto:
        self._names.update({value: self._fresh_name() for value in body.inputs})
        graph = self._graph([node for node in self._cut.nodes if node.graph is body], body.outputs)
        for value in body.inputs:
            dtype = FLOAT if value.dtype in HALF_TYPES else value.dtype
            graph.input.append(helper.make_tensor_value_info(self._names[value], dtype or 0, None))
        return graph

    def _input(self, node: ir.Node, index: int) -> str:
        value = input_at(node, index)
        if (node, index) in self._weights:
            return self._new_input((node, index), FLOAT)
        return "" if value is None else self._name(value)

    def _name(self, value: ir.Value) -> str:
        """Return the value's name in the excerpt. One that is not computed there is fed, or is a constant."""
        value = self._cut.resolved(value)
        if value in self._names:
            return self._names[value]
        if value in self._cut.starts:
            is_double = self._probe.type(value).dtype == ir.DataType.DOUBLE
            return self._new_input(value, ir.DataType.DOUBLE if is_double else FLOAT)
        if value.is_graph_input() and not value.is_initializer():
            self.graph_inputs.append(value)
            is_quantized = value.dtype in BYTES and value in self._cut.flow.content
            if is_quantized or value.dtype in HALF_TYPES:
                return self._new_input(value, FLOAT)
            return self._new_input(value, value.dtype or FLOAT)
        self._names[value] = self._constant(widened(self._probe.value(value)))
        return self._names[value]

    def _new_input(self, key: Key, dtype: int) -> str:
        name = self._fresh_name()
        self._names[key] = name
        self._input_types[name] = dtype
        return name

    def _constant(self, array: np.ndarray | np.generic) -> str:
        name = self._fresh_name()
        self._constants[name] = np.asarray(array)
        return name

    def _op(self, op_type: str, *inputs: str, **attributes: int) -> str:
        name = self._fresh_name()
        self._emitted.append(helper.make_node(op_type, inputs, [name], **attributes))  # type: ignore[arg-type]
        return name

    def _fresh_name(self) -> str:
        self._count += 1
        return f"v{self._count}"
