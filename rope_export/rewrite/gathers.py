"""A GatherND with constant indices, as transformers' masks have, becomes a Reshape or a Gather."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite
from rope_export.runtimes.partial import UnknownError


class SimplifyGathers(Rewrite):
    """For fixed sizes. Qualcomm's compiler leaves such a node to the CPU."""

    work = "Replacing GatherND"

    def rewrite(self, model: ir.Model) -> None:
        nodes = [
            node
            for node in model.graph
            if operator(node) == "GatherND" and not node.attributes.get_int("batch_dims")
        ]
        found = []
        for probe in self.workspace.probes()[:1] if nodes else ():
            for node in nodes:
                data, indices = node.inputs
                if (
                    data
                    and indices
                    and indices not in probe.flow.varying
                    and data not in probe.flow.sized_by_data
                ):
                    with suppress(UnknownError):
                        found.append((node, data, probe.shape(data), probe.value(indices)))
        for node, data, shape, places in found:
            editor, depth = Editor(node), places.shape[-1]
            rows = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), shape[:depth], mode="wrap")
            if not np.array_equal(rows.ravel(), np.arange(np.prod(shape[:depth]))):
                flat = editor.op("Reshape", data, [-1, *shape[depth:]])
                data = editor.op("Gather", flat, rows.ravel().astype(np.int32))
            substitute(
                node.outputs[0], editor.op("Reshape", data, np.array([*rows.shape, *shape[depth:]], np.int64))
            )
        if found:
            self.report.changed.append(f"{counted(len(found), 'GatherND node')} became Reshape or Gather")
