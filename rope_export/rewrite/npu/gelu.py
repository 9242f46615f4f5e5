"""Replaces Gelu's spelling with Erf by the Gelu operator, on a target that has Gelu but not Erf."""

import math

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator, scalar_of
from rope_export.onnx_files.precision import element_types
from rope_export.rewrite.base import Rewrite

GELU_OPSET = 20
# The relative error of a constant that may be in fp16.
ROUNDING = 2**-10


class FuseGelu(Rewrite):
    work = "Replacing Erf"

    def rewrite(self, model: ir.Model) -> None:
        if not any(map(_spelled_out, model.graph.all_nodes())):
            return
        if model.opset_imports[""] < GELU_OPSET:
            self.workspace.raise_opset(GELU_OPSET)

        matches = {}
        for node in model.graph.all_nodes():
            if match := _spelled_out(node):
                matches[node] = match
        types = element_types(model)

        for node, (x, factor) in matches.items():
            editor = Editor(node)
            result = editor.op("Gelu", x)
            if factor != 1:
                dtype = types.get(x, ir.DataType.FLOAT).numpy()
                result = editor.op("Mul", result, np.array(factor, dtype))
            substitute(node.outputs[0], result)
        self.observed.changed.append(f"{counted(len(matches), 'Erf node')} became Gelu")


def _spelled_out(node: ir.Node) -> tuple[ir.Value, float] | None:
    """Return x and c, if the node gives c Gelu(x): a product of x, of 1 + erf(x / sqrt 2), and of numbers."""
    if operator(node) != "Mul":
        return None
    sides = [_unscaled(value) for value in node.inputs if value]
    for (x, x_factor), (total, total_factor) in (sides, sides[::-1]):
        if _is_one_plus_erf(total, x):
            # Gelu is half of that product.
            return x, 2 * x_factor * total_factor
    return None


def _is_one_plus_erf(total: ir.Value, x: ir.Value) -> bool:
    """Tell whether `total` is 1 + erf(x / sqrt 2)."""
    add = total.producer()
    if add is None or operator(add) != "Add":
        return False
    for value, one in (add.inputs, add.inputs[::-1]):
        erf = value.producer() if value and scalar_of(one) == 1 else None
        if erf and operator(erf) == "Erf" and erf.inputs[0]:
            source, scale = _unscaled(erf.inputs[0])
            if source is x and math.isclose(scale, 0.5**0.5, rel_tol=ROUNDING):
                return True
    return False


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """Return what the value is a constant multiple of, and that constant."""
    node = value.producer()
    if node is None or operator(node) not in ("Mul", "Div"):
        return value, 1.0
    first = node.inputs[0]
    second = node.inputs[1]
    if first is None or second is None:
        return value, 1.0

    if operator(node) == "Div":
        if divisor := scalar_of(second):
            return first, 1 / divisor
    elif factor := scalar_of(second):
        return first, factor
    elif factor := scalar_of(first):
        return second, factor
    return value, 1.0
