"""Puts one of `export`'s rotations in the place of a region."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RequestError
from rope_export.core.layouts import Layout
from rope_export.core.targets import Target
from rope_export.detect.rotations.regions import Region
from rope_export.detect.rotations.search import Rotation
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.runtimes.weightless.evaluator import Evaluation
from rope_export.system.workers import Worker, WorkerLostError

# Traces one of the functions in `traced_subgraphs`, given its name and arguments.
Tracer = Callable[..., bytes]
# cos and sin, each `[batch or 1, rows, columns]`.
Tables = tuple[ir.Value, ir.Value]


def trace_piece(name: str, *arguments: object) -> bytes:
    from rope_export.rewrite.rotations import traced_subgraphs

    return getattr(traced_subgraphs, name)(*arguments)


def tracer_elsewhere(stack: ExitStack) -> Tracer:
    """In a process that is started when first needed, so that torch's memory is free again afterwards."""
    worker = cache(lambda: stack.enter_context(Worker()))

    def trace(*arguments: Any) -> bytes:
        try:
            return worker().call(trace_piece, *arguments)
        except WorkerLostError as error:
            raise RequestError(
                f"The exporter was lost. {error}", "Check the machine's free memory."
            ) from error

    return cache(trace)


@dataclass(frozen=True)
class Place:
    """A rotation's core, with its types as they were before the graph was changed."""

    core: Rotation
    region: Region
    # That of the rotation, of x and of y.
    dtype: ir.DataType
    x_type: ir.DataType
    y_type: ir.DataType

    @classmethod
    def of(cls, core: Rotation, probes: Sequence[Evaluation]) -> "Place":
        assert core.region is not None
        probe = next((each for each in probes if each.runs(core.node)), probes[0])
        values = core.tables[0].value, core.region.x, core.region.y
        return cls(core, core.region, *(ir.DataType(probe.type(value).dtype) for value in values))

    def editor(self) -> Editor:
        producer = self.region.y.producer()
        assert producer is not None
        return Editor(producer)

    def canonical_x(self, editor: Editor) -> ir.Value:
        """`[batch, heads, tokens, head_dim]`."""
        x, (order, missing) = self.region.x, self._reordering
        x = x if self.x_type == self.dtype else editor.op("Cast", x, to=self.dtype)
        if self._packed:
            x = editor.op("Reshape", x, [*[0] * (len(order) - 2), -1, self.core.pattern.head_dim])
        x = x if order == sorted(order) else editor.op("Transpose", x, perm=order)
        return editor.op("Unsqueeze", x, missing) if missing else x

    def replace(self, piece: bytes, tables: Tables) -> None:
        editor, (order, missing) = self.editor(), self._reordering
        [y] = editor.splice(piece, [self.canonical_x(editor), *tables])
        y = editor.op("Squeeze", y, missing) if missing else y
        y = y if order == sorted(order) else editor.op("Transpose", y, perm=np.argsort(order).tolist())
        y = editor.op("Reshape", y, [*[0] * (len(order) - 2), -1]) if self._packed else y
        substitute(self.region.y, y if self.y_type == self.dtype else editor.op("Cast", y, to=self.y_type))

    @property
    def _packed(self) -> bool:
        return bool(self.core.pattern.arrangement and self.core.pattern.arrangement.packed)

    @property
    def _reordering(self) -> tuple[list[int], list[int]]:
        """The permutation that puts x's axes in order, and the places of those that it lacks."""
        assert self.core.pattern.arrangement is not None
        axes = self.core.pattern.arrangement.axes
        present = [axis for axis in axes if axis is not None]
        return [*present, len(present)], [place for place, axis in enumerate(axes) if axis is None]


def replace_rotations(
    places: Sequence[Place], tables: Tables, layout: Layout, target: Target, tracer: Tracer, has_prefix: bool
) -> None:
    """All share the tables, which get rows of angle 0 for prefix tokens, and the fused operator's whole
    batch.
    """
    editor, dtype = places[0].editor(), places[0].dtype.numpy()
    x = places[0].canonical_x(editor)

    def fitted(table: ir.Value, at_zero: int) -> ir.Value:
        if has_prefix:
            prefix = editor.op("Sub", editor.length(x, 2), editor.length(table, 1))
            shape = editor.op("Concat", editor.length(table, 0), prefix, editor.length(table, 2), axis=0)
            table = editor.op("Concat", editor.op("Expand", np.array(at_zero, dtype), shape), table, axis=1)
        if target.fused:
            table = editor.op("Expand", table, editor.op("Concat", editor.length(x, 0), [1, 1], axis=0))
        return table

    piece, both = (
        tracer("rotation_piece", layout, target, dtype),
        (fitted(tables[0], 1), fitted(tables[1], 0)),
    )
    for place in places:
        place.replace(piece, both)
