"""Moves of elements that an NPU's compiler stumbles over become a Reshape or a plain Gather."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite
from rope_export.runtimes.weightless.evaluator import UnknownError


class SimplifyGathers(Rewrite):
    """For fixed sizes. Qualcomm's compiler leaves the GatherND of transformers' masks to the CPU."""

    work = "Replacing GatherND"

    def rewrite(self, model: ir.Model) -> None:
        nodes = [
            node
            for node in model.graph
            if operator(node) == "GatherND" and not node.attributes.get_int("batch_dims")
        ]
        found = []
        if nodes:
            for probe in self.workspace.probes()[:1]:
                for node in nodes:
                    data, indices = node.inputs
                    if (
                        data
                        and indices
                        and indices not in probe.flow.varying
                        and data not in probe.flow.sized_by_data
                    ):
                        with suppress(UnknownError):  # What is not known stays as it is.
                            found.append((node, data, probe.shape(data), probe.value(indices)))
        for node, data, shape, places in found:
            editor = Editor(node)
            depth = places.shape[-1]
            rows = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), shape[:depth], mode="wrap")
            if not np.array_equal(rows.ravel(), np.arange(np.prod(shape[:depth]))):
                flat = editor.op("Reshape", data, [-1, *shape[depth:]])
                data = editor.op("Gather", flat, rows.ravel().astype(np.int32))
            substitute(
                node.outputs[0], editor.op("Reshape", data, np.array([*rows.shape, *shape[depth:]], np.int64))
            )
        if found:
            self.observed.changed.append(f"{counted(len(found), 'GatherND node')} became Reshape or Gather")


class GatherLoneHeads(Rewrite):
    """For fixed sizes. RKNN 2.3.2 fails on the Expand that repeats a model's only key and value head."""

    work = "Replacing Expand"

    def rewrite(self, model: ir.Model) -> None:
        nodes = [node for node in model.graph if operator(node) == "Expand"]
        found = []
        if nodes:
            for probe in self.workspace.probes()[:1]:
                for node in nodes:
                    x = node.inputs[0]
                    y = node.outputs[0]
                    if x and x in probe.flow.content and y not in probe.flow.sized_by_data:
                        with suppress(UnknownError):  # What is not known stays as it is.
                            found.append((node, x, probe.shape(x), probe.shape(y)))
        found = [each for each in found if _repeats_lone_head(*each[2:])]
        for node, x, (batch, *_, tokens, channels), shape in found:
            editor = Editor(node)
            head = editor.op("Reshape", x, [batch, 1, tokens, channels])
            heads = editor.op("Gather", head, np.zeros(shape[2], np.int32), axis=1)
            substitute(node.outputs[0], editor.op("Reshape", heads, list(shape)))
        if found:
            self.observed.changed.append(f"{counted(len(found), 'Expand node')} became Gather")


def _repeats_lone_head(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    """As transformers' repeat_kv does, on `[batch, key heads, 1, tokens, channels]`."""
    return (
        len(before) == len(after) == 5
        and before[1:3] == (1, 1)
        and before == (*after[:2], 1, *after[3:]) != after
    )
