"""Replaces an If whose condition is the same in every run by the branch that it takes."""

import onnx_ir as ir

from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite
from rope_export.rewrite.static_values import certain_values
from rope_export.verdict.findings import node_name


class FoldBranches(Rewrite):
    work = "Folding If nodes"

    def rewrite(self, model: ir.Model) -> None:
        folded = set[ir.Node]()
        # A branch may hold another If, or decide the rank that a later one tests.
        while remaining := [node for node in model.graph if operator(node) == "If" and node not in folded]:
            branches = self._taken_branches(model, remaining)
            if not branches:
                break
            for node, taken in branches.items():
                _inline(node, taken)
                self.observed.changed.append(f"{node_name(node)}: an If whose condition is known was folded")
                folded.add(node)

        for node in remaining:
            self.observed.left_alone.append(f"{node_name(node)}: this If's condition depends on the inputs")

    def _taken_branches(self, model: ir.Model, nodes: list[ir.Node]) -> dict[ir.Node, str]:
        """Return the name of the branch that each If takes, for those whose condition is certain."""
        certain = certain_values(model)
        conditions = {node: node.inputs[0] for node in nodes if node.inputs[0] and node.inputs[0] in certain}
        if not conditions:
            return {}
        probe = self.workspace.probes()[0]
        return {
            node: "then_branch" if probe.value(condition).all() else "else_branch"
            for node, condition in conditions.items()
        }


def _inline(node: ir.Node, taken: str) -> None:
    """Move the nodes of one branch out in front of the If, and let their results replace its own."""
    branch = node.attributes[taken].as_graph()
    editor = Editor(node)
    results = list(branch.outputs)
    branch.outputs.clear()

    for value in list(branch.initializers.values()):
        assert value.const_value is not None
        constant = editor.constant(value.const_value.numpy())
        value.replace_all_uses_with(constant)
        results = [constant if result is value else result for result in results]

    for inner in list(branch):
        branch.remove(inner)
        # Names need only be unique within a branch.
        inner.name = None
        for value in inner.outputs:
            value.name = None
        editor.insert(inner)

    for old, new in zip(node.outputs, results, strict=True):
        substitute(old, editor.op("Identity", new))
