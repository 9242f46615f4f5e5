"""RotaryEmbedding does not broadcast, so tables of batch 1 are expanded to the batch of its input."""

import onnx_ir as ir

from rope_export.core.findings import node_name
from rope_export.detect.probes import candidate_feeds
from rope_export.detect.regions import FUSED
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite
from rope_export.runtimes.cutting import watch


class BroadcastTables(Rewrite):
    work = "Broadcasting RotaryEmbedding's tables"

    def rewrite(self, model: ir.Model) -> None:
        """In order, since a node that fails at a larger batch hides those after it."""
        nodes = [node for node in model.graph if operator(node) == FUSED and not any(node.inputs[3:])]
        if not nodes:
            return
        # Not among the inputs that the file runs on, since it may be just this that stops it.
        first = self.workspace.feeder.signature.inputs[0].name
        wide = max(candidate_feeds(self.workspace.feeder), key=lambda feeds: feeds[first].shape[:1] == (2,))
        expanded: dict[ir.Value, ir.Value] = {}
        sound: set[ir.Value] = set()
        for node in nodes:
            x, *tables = filter(None, node.inputs)
            if unseen := [table for table in tables if table not in expanded and table not in sound]:
                [(_, shapes)] = watch(self.source, [wide], [], [x, *unseen])
                sound.update(
                    each for each in unseen if shapes[each][0] == shapes[x][0] or shapes[each][0] != 1
                )
                editor = Editor(node)
                for table in (table for table in unseen if table not in sound):
                    shape = editor.op("Concat", editor.length(x, 0), [1, 1], axis=0)
                    expanded[table] = editor.op("Expand", table, shape)
            if any(table in expanded for table in tables):
                for index, table in enumerate(tables, 1):
                    node.replace_input_with(index, expanded.get(table, table))
                self.report.changed.append(f"{node_name(node)}: tables of batch 1 were broadcast")
