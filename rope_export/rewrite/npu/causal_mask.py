"""Folds a mask's constant part into its fill, since RKNN 2.5.0 never ends on two masks made with And."""

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite


class FoldCausalMasks(Rewrite):
    """Turns Where(And(causal, real), a, b) into Where(real, Where(causal, a, b), b)."""

    work = "Folding the causal mask"

    def rewrite(self, model: ir.Model) -> None:
        count = 0
        for node in list(model.graph):
            if operator(node) == "Where" and _fold(node):
                count += 1
        if count:
            self.observed.changed.append(
                f"the causal part of {counted(count, 'mask')} became a constant fill"
            )


def _fold(where: ir.Node) -> bool:
    """Replace the Where if half of its condition and both of its choices are constants. Tell whether so."""
    both = where.inputs[0].producer() if where.inputs[0] else None
    if both is None or operator(both) != "And":
        return False
    for fixed, real in (both.inputs, both.inputs[::-1]):
        causal, kept, masked = map(_constant, (fixed, *where.inputs[1:]))
        if real and causal is not None and kept is not None and masked is not None:
            fill = np.where(causal, kept, masked)
            substitute(where.outputs[0], Editor(where).op("Where", real, fill, masked))
            return True
    return False


def _constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
