"""Does ahead of time what only weights decide: scales go into a matrix, and matrices of one input are joined.

A new weight is computed when the file is written, so that a large model is never in memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import FP16
from rope_export.core.sizes import counted
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.operator_groups import MULTI_HEAD_ATTENTION
from rope_export.rewrite.base import Rewrite
from rope_export.rewrite.fusion.base import KERNEL_TYPES, only_reader, other_input


@dataclass(frozen=True)
class _Linear:
    """x times a stored matrix, and perhaps plus a stored vector. Nothing else reads those two."""

    product: ir.Node
    matrix: ir.Value
    bias: ir.Value | None
    result: ir.Value

    @classmethod
    def giving(cls, result: ir.Value) -> Self | None:
        node = result.producer()
        bias = None
        if node is not None and operator(node) == "Add":
            bias = next((value for value in node.inputs if _is_own_weight(value, rank=1)), None)
            unbiased = other_input(node, bias) if bias else None
            node = unbiased.producer() if unbiased and unbiased.consumers() == (node,) else None
        if node is None or operator(node) != "MatMul" or node.outputs[0].is_graph_output():
            return None
        matrix = node.inputs[1]
        if matrix is None or not _is_own_weight(matrix, rank=2):
            return None
        if bias and _tensor(bias).shape[0] != _tensor(matrix).shape[1]:
            return None
        return cls(node, matrix, bias, result)

    @property
    def width(self) -> int:
        return _tensor(self.matrix).shape.numpy()[1]


def _is_own_weight(value: ir.Value | None, rank: int) -> bool:
    if value is None or not value.is_initializer() or value.is_graph_input() or value.is_graph_output():
        return False
    tensor = _tensor(value)
    # Equal vectors are often stored once. A copy of one costs little.
    is_shared_matrix = rank > 1 and len(value.uses()) > 1
    return len(tensor.shape) == rank and tensor.dtype in KERNEL_TYPES and not is_shared_matrix


def _tensor(value: ir.Value) -> ir.TensorProtocol:
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None
    return tensor


def _derived(
    like: ir.Value, suffix: str, shape: Sequence[int], compute: Callable[[], np.ndarray]
) -> ir.Value:
    """Add a weight of the same type as `like`, which is named after it."""
    graph = like.graph
    assert graph is not None
    dtype = _tensor(like).dtype
    name = f"{like.name}.{suffix}"
    while name in graph.initializers:
        name += "_"
    tensor = ir.LazyTensor(
        lambda: ir.tensor(compute().astype(dtype.numpy())), dtype, ir.Shape(shape), name=name
    )
    value = ir.val(name, dtype, list(shape), const_value=tensor)
    graph.register_initializer(value)
    return value


class FoldScales(Rewrite):
    """Folds a layer scale, which has a number for each channel, into its residual branch's last projection.

    Other scales stay, since `check` could not tell them from a fault once they are in the weights.
    """

    work = "Folding scales"

    def rewrite(self, model: ir.Model) -> None:
        count = 0
        for node in list(model.graph):
            if operator(node) == "Mul" and operator(only_reader(node.outputs[0])) == "Add":
                count += any(_fold(node, scale) for scale in node.inputs if scale)
        if count:
            self.observed.changed.append(f"{counted(count, 'scale')} went into the weights")


def _fold(node: ir.Node, scale: ir.Value) -> bool:
    """Fold one input of a Mul into the projection that gives its other, if it can be. Tell whether it was."""
    scaled = other_input(node, scale)
    tensor = None if scale.is_graph_input() else ir.convenience.get_const_tensor(scale)
    linear = _Linear.giving(scaled)
    if tensor is None or linear is None or scaled.consumers() != (node,) or scaled.is_graph_output():
        return False
    if tensor.shape.numpy() != (linear.width,):
        return False
    factors = tensor.numpy().astype(np.float32)
    weights = [value for value in (linear.matrix, linear.bias) if value]
    if not _survives_scaling(_tensor(linear.matrix), factors):
        return False

    def times_factors(weight: ir.Value) -> ir.Value:
        stored = _tensor(weight)
        return _derived(weight, "scaled", stored.shape.numpy(), lambda: stored.numpy() * factors)

    matrix, *bias = map(times_factors, weights)
    substitute(node.outputs[0], _projected(Editor(node), linear, matrix, bias))
    return True


def _survives_scaling(matrix: ir.TensorProtocol, factors: np.ndarray) -> bool:
    """Tell whether each scaled column is as exact in the matrix's type. In fp16 small scales underflow."""
    if matrix.dtype != ir.DataType.FLOAT16:
        return True
    exact = matrix.numpy() * factors
    with np.errstate(over="ignore"):
        errors = np.linalg.norm(exact.astype(np.float16) - exact, axis=0)
    return bool((errors <= FP16.roundoff * np.linalg.norm(exact, axis=0)).all())


def _projected(editor: Editor, linear: _Linear, matrix: ir.Value, bias: Sequence[ir.Value]) -> ir.Value:
    """Add the projection of the same input by other weights. `bias` has one value or none."""
    x = linear.product.inputs[0]
    assert x is not None
    product = editor.op("MatMul", x, matrix)
    return editor.op("Add", product, *bias) if bias else product


class FoldValueBiases(Rewrite):
    """Moves the bias of v into the output projection. It passes through, as weights add up to 1."""

    work = "Folding biases"

    def rewrite(self, model: ir.Model) -> None:
        count = sum(_fold_value_bias(node) for node in list(model.graph) if _is_plain_attention(node))
        if count:
            self.observed.changed.append(
                f"the bias of v went into the next weights in {counted(count, 'layer')}"
            )


def _is_plain_attention(node: ir.Node) -> bool:
    """Tell whether it is packed attention with no grouped heads, no cache and no mask."""
    heads = node.attributes.get_int("q_num_heads")
    is_packed = operator(node) == "Attention" and heads and heads == node.attributes.get_int("kv_num_heads")
    is_plain = not any(node.inputs[3:]) and len(node.outputs) == 1
    return bool(is_packed or operator(node) == MULTI_HEAD_ATTENTION) and is_plain


def _fold_value_bias(attention: ir.Node) -> bool:
    v = input_at(attention, 2)
    product = only_reader(attention.outputs[0])
    addition = only_reader(product.outputs[0]) if product else None
    values = _Linear.giving(v) if v else None
    output = _Linear.giving(addition.outputs[0]) if addition else None
    if not (addition and values and values.bias and output and output.bias) or output.product is not product:
        return False
    value_bias, matrix, output_bias = map(_tensor, (values.bias, output.matrix, output.bias))

    def joined_bias() -> np.ndarray:
        return output_bias.numpy() + value_bias.numpy().astype(np.float64) @ matrix.numpy()

    bias = _derived(output.bias, "with_v", [output.width], joined_bias)
    attention.replace_input_with(2, values.product.outputs[0])
    substitute(output.result, Editor(addition).op("Add", output.product.outputs[0], bias))
    return True


def join_projections(editor: Editor, results: Sequence[ir.Value]) -> ir.Value | None:
    """Add one projection that gives these side by side, if they are plain projections of one input."""
    linears = [linear for linear in map(_Linear.giving, results) if linear]
    if len(linears) != len(results) or len({linear.product.inputs[0] for linear in linears}) != 1:
        return None
    if not all(map(only_reader, results)):
        return None
    first = linears[0]
    matrices = [_tensor(linear.matrix) for linear in linears]
    width = sum(linear.width for linear in linears)
    rows = matrices[0].shape.numpy()[0]
    matrix = _derived(
        first.matrix, "qkv", [rows, width], lambda: np.hstack([part.numpy() for part in matrices])
    )

    if not any(linear.bias for linear in linears):
        return _projected(editor, first, matrix, [])
    biases = [_tensor(linear.bias).numpy() if linear.bias else np.zeros(linear.width) for linear in linears]
    bias = _derived(first.matrix, "qkv_bias", [width], partial(np.hstack, biases))
    return _projected(editor, first, matrix, [bias])
