"""A mask's constant part is folded into its fill: RKNN 2.5.0 never ends on two masks made with And."""

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite


class FoldCausalMasks(Rewrite):
    """Where(And(causal, real), a, b) is Where(real, Where(causal, a, b), b)."""

    work = "Folding the causal mask"

    def rewrite(self, model: ir.Model) -> None:
        count = 0
        for node in [each for each in model.graph if operator(each) == "Where"]:
            both = node.inputs[0].producer() if node.inputs[0] else None
            if both and operator(both) == "And":
                for fixed, real in (both.inputs, both.inputs[::-1]):
                    causal, kept, masked = map(_constant, (fixed, *node.inputs[1:]))
                    if real and causal is not None and kept is not None and masked is not None:
                        fill = np.where(causal, kept, masked)
                        substitute(node.outputs[0], Editor(node).op("Where", real, fill, masked))
                        count += 1
                        break
        if count:
            self.observed.changed.append(
                f"the causal part of {counted(count, 'mask')} became a constant fill"
            )


def _constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
