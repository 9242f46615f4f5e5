"""Quantizes the weights of matrix products with onnxruntime's quantizer. The RoPE stays in floats."""

from unittest import mock

import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.detect.sites import detect_rope
from rope_export.onnx_files.dataflow import Flow
from rope_export.onnx_files.editing import Editor, runtime_node, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import INT8_ARITHMETIC, RUNTIME_DOMAIN
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.system.stages import progress

BITS = {"int4": 4, "int8": 8}
# This many weights share a scale, as in genai's builder.
BLOCK_SIZE = 32


class QuantizeWeights(Rewrite):
    work = "Quantizing the weights"

    def __init__(self, workspace: Workspace, type_name: str) -> None:
        super().__init__(workspace)
        self._type_name = type_name

    def rewrite(self, model: ir.Model) -> None:
        content = Flow(model, self.file.signature).content
        rotations = (
            rotation for site in detect_rope(model, self.file.feeder).sites for rotation in site.rotations
        )
        in_rotations = {node for rotation in rotations if rotation.region for node in rotation.region.nodes}
        products = [
            node
            for node in model.graph
            if operator(node) == "MatMul" and node.inputs[0] in content and node not in in_rotations
        ]
        count = 0
        for number, node in enumerate(products, start=1):
            with progress("matrix", number, len(products)):
                if matrix := _matrix_of(node.inputs[1]):
                    self._replace(node, matrix)
                    count += 1
        if count:
            self.observed.changed.append(
                f"the weights of {counted(count, 'product')} became {self._type_name}"
            )

    def _replace(self, node: ir.Node, matrix: ir.TensorProtocol) -> None:
        graph = self.file.model.graph
        quantized = _quantized_product(matrix, BITS[self._type_name])
        inputs = [node.inputs[0]]
        for stored in filter(None, quantized.inputs[1:]):
            assert stored.const_value is not None
            name = f"{node.outputs[0].name}.{stored.name}"
            tensor = ir.tensor(stored.const_value.numpy(), name=name)
            initializer = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
            graph.register_initializer(initializer)
            inputs.append(initializer)
        [result] = runtime_node(Editor(node), quantized.op_type, inputs, dict(quantized.attributes))
        substitute(node.outputs[0], result)


def _matrix_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the stored matrix behind a value. A tied head reads the embeddings transposed."""
    node = value.producer() if value else None
    if node and operator(node) == "Transpose" and list(node.attributes.get_ints("perm") or [1, 0]) == [1, 0]:
        matrix = _matrix_of(node.inputs[0])
        return matrix and ir.tensor(matrix.numpy().T.copy())
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return tensor if tensor is not None and len(tensor.shape) == 2 else None


def _quantized_product(matrix: ir.TensorProtocol, bits: int) -> ir.Node:
    """Return the quantizer's node for one product. It would hold a whole model's weights in memory twice."""
    # On import, it would make every logger in the process print.
    with mock.patch("logging.basicConfig"):
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    x = ir.val("x", matrix.dtype, ["rows", matrix.shape.numpy()[0]])
    weight = ir.val("weight", const_value=ir.tensor(matrix.numpy(), name="weight"))
    product = ir.node("MatMul", [x, weight], name="product")
    graph = ir.Graph(
        [x],
        product.outputs,
        nodes=[product],
        initializers=[weight],
        opset_imports={"": 21, RUNTIME_DOMAIN: 1},
    )
    quantizer = MatMulNBitsQuantizer(
        ir.to_proto(ir.Model(graph, ir_version=10)),
        bits=bits,
        block_size=BLOCK_SIZE,
        # That is the choice of genai's builder for int4, and several times as fast on a CPU.
        accuracy_level=INT8_ARITHMETIC if bits == BITS["int4"] else None,
    )
    quantizer.process()
    [node] = ir.serde.deserialize_model(quantizer.model.model).graph
    return node
