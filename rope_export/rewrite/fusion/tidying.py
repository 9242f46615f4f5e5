"""Removes the nodes that do nothing or repeat others. Exporters write them anew for each layer."""

import onnx_ir as ir
from onnx_ir.passes import common

from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.precision import element_types
from rope_export.rewrite.base import Rewrite, Workspace

# Before this IR version, an initializer must be an input too.
FIRST_IR_WITH_FREE_INITIALIZERS = 4
# Equal constants of up to this many elements become one.
LARGEST_MERGED = 256
TIDIED = "nodes that did nothing or repeated others were removed, and constants became initializers"


class Tidy(Rewrite):
    work = "Removing repeated nodes"

    def __init__(self, workspace: Workspace, is_last: bool) -> None:
        """The last one turns Constant nodes into initializers."""
        super().__init__(workspace)
        self._is_last = is_last

    def rewrite(self, model: ir.Model) -> None:
        before = len(model.graph)
        _bypass_idle_casts(model)
        common.CommonSubexpressionEliminationPass(LARGEST_MERGED)(model)
        if self._is_last and model.ir_version >= FIRST_IR_WITH_FREE_INITIALIZERS:
            common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        if len(model.graph) < before and TIDIED not in self.observed.changed:
            self.observed.changed.append(TIDIED)


def _bypass_idle_casts(model: ir.Model) -> None:
    types = element_types(model)
    for node in model.graph:
        source = input_at(node, 0)
        is_idle_cast = (
            operator(node) == "Cast" and source and types.get(source) == node.attributes.get_int("to")
        )
        if (
            source
            and (is_idle_cast or operator(node) == "Identity")
            and not node.outputs[0].is_graph_output()
        ):
            node.outputs[0].replace_all_uses_with(source)
            model.graph.remove(node, safe=True)
