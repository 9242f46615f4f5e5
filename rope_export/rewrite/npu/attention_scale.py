"""Moves attention's scale from the scores onto q and k, as in PyTorch's own export of its attention function.

pnnx makes ncnn's SDPA layer of that spelling, and leaves any other as separate layers.
"""

import math

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator, scalar_of
from rope_export.onnx_files.precision import element_types
from rope_export.rewrite.base import Rewrite


class ScaleQueriesAndKeys(Rewrite):
    work = "Moving the scale of attention"

    def rewrite(self, model: ir.Model) -> None:
        types = element_types(model)
        count = 0
        for product in list(model.graph):
            scaling = _scaling_of(product)
            if scaling is None:
                continue
            node, scale = scaling
            root = np.array(math.sqrt(scale), types.get(node.outputs[0], ir.DataType.FLOAT).numpy())
            editor = Editor(node)
            q, transposed_k = (editor.op("Mul", factor, root) for factor in filter(None, product.inputs))
            substitute(node.outputs[0], editor.op("MatMul", q, transposed_k))
            count += 1
        if count:
            self.observed.changed.append(
                f"the scale of {counted(count, 'attention layer')} moved onto q and k"
            )


def _scaling_of(product: ir.Node) -> tuple[ir.Node, float] | None:
    """Return the node that scales a product of q and k on its way to a softmax, and the scale."""
    readers = product.successors()
    if operator(product) != "MatMul" or len(readers) != 1 or product.outputs[0].is_graph_output():
        return None
    [node] = readers
    if operator(node) not in ("Mul", "Div") or node.inputs[0] is not product.outputs[0]:
        return None
    number = scalar_of(node.inputs[1])
    # A mask may be added first.
    later = [*node.successors(), *(after for reader in node.successors() for after in reader.successors())]
    if number is None or number <= 0 or "Softmax" not in map(operator, later):
        return None
    return node, number if operator(node) == "Mul" else 1 / number
