"""Class and register tokens are joined to each other first: RKNN 2.3.2 fails on a Concat of several
constants.
"""

from itertools import groupby

import onnx_ir as ir

from rope_export.onnx_files.dataflow import downstream, operands
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite


class GroupConstants(Rewrite):
    work = "Grouping constants"

    def rewrite(self, model: ir.Model) -> None:
        dependent = downstream(model.graph, model.graph.inputs, operands)
        for node in [
            each for each in model.graph if operator(each) == "Concat" and each.outputs[0] in dependent
        ]:
            runs = [
                (key, list(run)) for key, run in groupby(filter(None, node.inputs), dependent.__contains__)
            ]
            if any(not is_dependent and len(run) > 1 for is_dependent, run in runs):
                editor = Editor(node)
                parts = []
                for is_dependent, run in runs:
                    parts += (
                        run
                        if is_dependent or len(run) == 1
                        else [editor.op("Concat", *run, **node.attributes)]
                    )
                substitute(node.outputs[0], joined := editor.op("Concat", *parts, **node.attributes))
                dependent.add(joined)
                self.observed.changed.append(f"{joined.name}: its constant parts are joined first")
