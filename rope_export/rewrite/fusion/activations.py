"""Makes each SiLU one of onnxruntime's QuickGelu nodes.

GELUs are left as they are: onnxruntime joins them with their biases itself when it loads a graph.
"""

import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.onnx_files.editing import Editor, replace_outputs, runtime_node
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.precision import element_types
from rope_export.rewrite.base import Rewrite
from rope_export.rewrite.fusion.base import KERNEL_TYPES, only_reader, other_input


class FuseSilu(Rewrite):
    work = "Fusing activations"

    def rewrite(self, model: ir.Model) -> None:
        types = element_types(model)
        count = 0
        for sigmoid in [node for node in model.graph if operator(node) == "Sigmoid"]:
            [x] = filter(None, sigmoid.inputs)
            product = only_reader(sigmoid.outputs[0])
            if product is None or operator(product) != "Mul" or types.get(x) not in KERNEL_TYPES:
                continue
            if other_input(product, sigmoid.outputs[0]) is x:
                # QuickGelu is x * sigmoid(alpha * x).
                replace_outputs(product, runtime_node(Editor(product), "QuickGelu", [x], {"alpha": 1.0}))
                count += 1
        if count:
            self.observed.changed.append(f"{counted(count, 'SiLU')} became one node each")
