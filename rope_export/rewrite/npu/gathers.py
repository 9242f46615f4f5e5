"""Replaces moves of elements that an NPU's compiler stumbles over by a Reshape or a plain Gather."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite
from rope_export.runtimes.weightless.evaluator import UnknownError


class SimplifyGathers(Rewrite):
    """Replaces GatherND, at fixed sizes.

    Qualcomm's compiler leaves the GatherND of transformers' masks to the CPU.
    """

    work = "Replacing GatherND"

    def rewrite(self, model: ir.Model) -> None:
        nodes = [
            node
            for node in model.graph
            if operator(node) == "GatherND" and not node.attributes.get_int("batch_dims")
        ]
        if not nodes:
            return

        probe = self.workspace.probes()[0]
        gathers = []
        for node in nodes:
            data, indices = node.inputs
            if not data or not indices or indices in probe.flow.varying or data in probe.flow.sized_by_data:
                continue
            with suppress(UnknownError):  # What is not known stays as it is.
                gathers.append((node, data, probe.shape(data), probe.value(indices)))

        for node, data, shape, coordinates in gathers:
            _replace_gather_nd(node, data, shape, coordinates)
        if gathers:
            self.observed.changed.append(f"{counted(len(gathers), 'GatherND node')} became Reshape or Gather")


def _replace_gather_nd(
    node: ir.Node, data: ir.Value, shape: tuple[int, ...], coordinates: np.ndarray
) -> None:
    """Merge the indexed axes into one and gather its rows, or only reshape if all are taken in order."""
    editor = Editor(node)
    depth = coordinates.shape[-1]
    indexed_shape = shape[:depth]
    row_shape = shape[depth:]
    rows = np.ravel_multi_index(tuple(np.moveaxis(coordinates, -1, 0)), indexed_shape, mode="wrap")

    if not np.array_equal(rows.ravel(), np.arange(np.prod(indexed_shape))):
        flat = editor.op("Reshape", data, [-1, *row_shape])
        data = editor.op("Gather", flat, rows.ravel().astype(np.int32))
    substitute(node.outputs[0], editor.op("Reshape", data, np.array([*rows.shape, *row_shape], np.int64)))


class GatherLoneHeads(Rewrite):
    """Replaces the Expand that repeats a model's only key and value head, at fixed sizes.

    RKNN 2.3.2 fails on it.
    """

    work = "Replacing Expand"

    def rewrite(self, model: ir.Model) -> None:
        nodes = [node for node in model.graph if operator(node) == "Expand"]
        if not nodes:
            return

        probe = self.workspace.probes()[0]
        repeats = []
        for node in nodes:
            x = node.inputs[0]
            y = node.outputs[0]
            if not x or x not in probe.flow.content or y in probe.flow.sized_by_data:
                continue
            with suppress(UnknownError):  # What is not known stays as it is.
                if _repeats_lone_head(probe.shape(x), probe.shape(y)):
                    repeats.append((node, x, probe.shape(y)))

        for node, x, shape in repeats:
            batch, _, copies, tokens, channels = shape
            editor = Editor(node)
            head = editor.op("Reshape", x, [batch, 1, tokens, channels])
            heads = editor.op("Gather", head, np.zeros(copies, np.int32), axis=1)
            substitute(node.outputs[0], editor.op("Reshape", heads, list(shape)))
        if repeats:
            self.observed.changed.append(f"{counted(len(repeats), 'Expand node')} became Gather")


def _repeats_lone_head(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    """Tell whether an Expand between these shapes is transformers' repeat_kv, on a single key head."""
    if len(after) != 5:
        return False
    batch, key_heads, copies, tokens, channels = after
    return key_heads == 1 and copies != 1 and before == (batch, 1, 1, tokens, channels)
