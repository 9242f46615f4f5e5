"""RotaryEmbedding does not broadcast, so tables of batch 1 are expanded to the batch of its input."""

import onnx_ir as ir

from rope_export.core.dtypes import Arrays
from rope_export.core.findings import node_name
from rope_export.detect.regions import FUSED
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.reading import OpenModel
from rope_export.rewrite.log import Log
from rope_export.runtimes.cutting import watch


def broadcast_tables(source: OpenModel, runs: list[Arrays], log: Log) -> None:
    """In order, since a node that fails at a larger batch hides those after it."""
    wide = max(runs, key=lambda feeds: sum(array.shape[0] for array in feeds.values() if array.ndim))
    nodes = [n for n in source.model.graph if n.op_type == FUSED and n.domain == "" and not any(n.inputs[3:])]
    expanded: dict[ir.Value, ir.Value] = {}
    sound: set[ir.Value] = set()
    for node in nodes:
        x, *tables = filter(None, node.inputs)
        if unseen := [table for table in tables if table not in expanded and table not in sound]:
            [(_, shapes)] = watch(source, [wide], [], [x, *unseen])
            sound.update(
                table for table in unseen if shapes[table][0] == shapes[x][0] or shapes[table][0] != 1
            )
            editor = Editor(node)
            for table in (table for table in unseen if table not in sound):
                expanded[table] = editor.op(
                    "Expand", table, editor.op("Concat", editor.length(x, 0), [1, 1], axis=0)
                )
        if any(table in expanded for table in tables):
            for index, table in enumerate(tables, 1):
                node.replace_input_with(index, expanded.get(table, table))
            log.changed.append(f"{node_name(node)}: tables of batch 1 were broadcast")
