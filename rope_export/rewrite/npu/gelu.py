"""Gelu for its spelling with Erf, on a target that has only the first."""

import math

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator, scalar_of
from rope_export.onnx_files.precision import element_types
from rope_export.rewrite.base import Rewrite

GELU_OPSET = 20
# Of a constant that may be in fp16.
ROUNDING = 2**-10


class FuseGelu(Rewrite):
    work = "Replacing Erf"

    def rewrite(self, model: ir.Model) -> None:
        if not any(map(_spelled_out, model.graph.all_nodes())):
            return
        if model.opset_imports[""] < GELU_OPSET:
            self.workspace.raise_opset(GELU_OPSET)
        found = [(node, each) for node in model.graph.all_nodes() if (each := _spelled_out(node))]
        types = element_types(model)
        for node, (x, factor) in found:
            editor = Editor(node)
            gelu = editor.op("Gelu", x)
            dtype = types.get(x, ir.DataType.FLOAT).numpy()
            substitute(
                node.outputs[0], gelu if factor == 1 else editor.op("Mul", gelu, np.array(factor, dtype))
            )
        self.observed.changed.append(f"{counted(len(found), 'Erf node')} became Gelu")


def _spelled_out(node: ir.Node) -> tuple[ir.Value, float] | None:
    """x and c, if the node gives c Gelu(x): a product of x, of 1 + erf(x / sqrt 2), and of numbers."""
    if operator(node) != "Mul":
        return None
    sides = [_unscaled(value) for value in node.inputs if value]
    for (x, a), (total, b) in (sides, sides[::-1]):
        add = total.producer()
        if add and operator(add) == "Add":
            for value, one in (add.inputs, add.inputs[::-1]):
                erf = value.producer() if value and scalar_of(one) == 1 else None
                if erf and operator(erf) == "Erf" and erf.inputs[0]:
                    source, scale = _unscaled(erf.inputs[0])
                    if source is x and math.isclose(scale, 0.5**0.5, rel_tol=ROUNDING):
                        return x, 2 * a * b
    return None


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """What it is a multiple of, and that number."""
    node = value.producer()
    if node and operator(node) in ("Mul", "Div") and (first := node.inputs[0]) and (second := node.inputs[1]):
        if number := scalar_of(second):
            return first, number if operator(node) == "Mul" else 1 / number
        if operator(node) == "Mul" and (number := scalar_of(first)):
            return second, number
    return value, 1.0
