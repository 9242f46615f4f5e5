"""Puts one of `export`'s rotations, and its tables, in the place of a file's own.

`mending` does that for a wrong RoPE, and `rebuilding` for a right one that the target cannot take.
A piece is a small serialized model, traced from one of `export`'s torch modules.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from rope_export.core.dtypes import Dims
from rope_export.core.errors import RequestError
from rope_export.core.layouts import Layout
from rope_export.core.position_range import PositionRange
from rope_export.core.rope import Rope
from rope_export.core.targets import Target
from rope_export.detect.probes import probe_that_runs
from rope_export.detect.rotations.regions import Region
from rope_export.detect.rotations.search import Rotation
from rope_export.graphs.plan import require_expressible
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.metadata import record_last_position
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.runtimes.weightless.evaluator import Evaluation
from rope_export.system.workers import Worker, WorkerLostError

# Traces one of the functions in `traced_subgraphs`, given its name and arguments.
Tracer = Callable[..., bytes]
# cos and sin, each `[batch or 1, rows, columns]`.
Tables = tuple[ir.Value, ir.Value]
# In the shape that Reshape takes, this leaves an axis as long as it was.
KEEP_LENGTH = 0


def trace_piece(name: str, *arguments: object) -> bytes:
    """Call the function of that name in `traced_subgraphs`, in this process."""
    from rope_export.rewrite.rotations import traced_subgraphs

    return getattr(traced_subgraphs, name)(*arguments)


def tracer_elsewhere(stack: ExitStack) -> Tracer:
    """Return a tracer that works in another process, so that torch's memory is free again afterwards.

    The process starts when it is first needed, and ends with `stack`.
    """
    worker = cache(lambda: stack.enter_context(Worker()))

    def trace(*arguments: Any) -> bytes:
        if "torch" in sys.modules:
            # Its memory is taken already, and another process would import it again.
            return trace_piece(*arguments)
        try:
            return worker().call(trace_piece, *arguments)
        except WorkerLostError as error:
            raise RequestError(
                f"Tracing the new RoPE failed. {error}", "Check the machine's free memory."
            ) from error

    return cache(trace)


@dataclass(frozen=True)
class Place:
    """A rotation that is to be replaced, with its types as they were before the graph was changed.

    Its region is the nodes that lead from its input x to its result y.
    """

    core: Rotation
    region: Region
    # The type in which the rotation is computed, and those of x and of y.
    dtype: ir.DataType
    x_type: ir.DataType
    y_type: ir.DataType

    @classmethod
    def of(cls, core: Rotation, probes: Sequence[Evaluation]) -> "Place":
        assert core.region is not None
        probe = probe_that_runs(core.node, probes)
        values = core.tables[0].value, core.region.x, core.region.y
        dtype, x_type, y_type = (ir.DataType(probe.type(value).dtype) for value in values)
        return cls(core, core.region, dtype, x_type, y_type)

    def editor(self) -> Editor:
        """Return an editor that adds nodes just before the rotation's last one."""
        producer = self.region.y.producer()
        assert producer is not None
        return Editor(producer)

    def canonical_x(self, editor: Editor) -> ir.Value:
        """Return x as `[batch, heads, tokens, head_dim]`, in the type of the rotation."""
        x = self.region.x
        order, missing = self._reordering
        if self.x_type != self.dtype:
            x = editor.op("Cast", x, to=self.dtype)
        if self._packed:
            leading_axes = [KEEP_LENGTH] * (len(order) - 2)
            x = editor.op("Reshape", x, [*leading_axes, -1, self.core.pattern.head_dim])
        if order != sorted(order):
            x = editor.op("Transpose", x, perm=order)
        if missing:
            x = editor.op("Unsqueeze", x, missing)
        return x

    def replace(self, piece: bytes, tables: Tables) -> None:
        """Put a traced rotation in this one's place."""
        editor = self.editor()
        [y] = editor.splice(piece, [self.canonical_x(editor), *tables])
        substitute(self.region.y, self._as_in_file(editor, y))

    def _as_in_file(self, editor: Editor, y: ir.Value) -> ir.Value:
        """Undo `canonical_x` on the result."""
        order, missing = self._reordering
        if missing:
            y = editor.op("Squeeze", y, missing)
        if order != sorted(order):
            y = editor.op("Transpose", y, perm=np.argsort(order).tolist())
        if self._packed:
            leading_axes = [KEEP_LENGTH] * (len(order) - 2)
            y = editor.op("Reshape", y, [*leading_axes, -1])
        if self.y_type != self.dtype:
            y = editor.op("Cast", y, to=self.y_type)
        return y

    @property
    def _packed(self) -> bool:
        """Whether x has its heads and their channels on one axis."""
        return bool(self.core.pattern.arrangement and self.core.pattern.arrangement.packed)

    @property
    def _reordering(self) -> tuple[list[int], list[int]]:
        """The permutation that puts x's axes in order, and the places of those that it lacks."""
        assert self.core.pattern.arrangement is not None
        axes = self.core.pattern.arrangement.axes
        present = [axis for axis in axes if axis is not None]
        return [*present, len(present)], [place for place, axis in enumerate(axes) if axis is None]


class Replacer:
    """Adds tables and rotations to a file. Its caller chooses the rotations and their positions."""

    def __init__(self, file: OnnxFile, target: Target, max_position: int | None, tracer: Tracer) -> None:
        self.file = file
        self.target = target
        self._max_position = max_position
        self._trace = tracer

    def look_up(
        self,
        editor: Editor,
        rope: Rope,
        target: Target,
        positions: ir.Value,
        positions_type: tuple[Dims, np.dtype],
        dtype: ir.DataType,
        at_least: int = 0,
    ) -> list[ir.Value]:
        """Add lookup tables with `at_least` so many positions, and return the cos and sin of `positions`.

        Args:
            editor: Where the nodes go.
            rope: The RoPE that the tables are for.
            target: Decides the form of the lookups, and the columns of the tables.
            positions: The positions to look up.
            positions_type: Their shape and their integer type.
            dtype: The type of the tables.
            at_least: A number of positions that the graph is known to need.
        """
        last = self._last_position(rope, at_least)
        subgraph = self._trace("lookup_piece", rope, target, last, *positions_type, dtype.numpy())
        return editor.splice(subgraph, [positions])

    def tables_of_grid(
        self, editor: Editor, rope: Rope, target: Target, grid: ir.Value, dtype: ir.DataType, at_least: int
    ) -> list[ir.Value]:
        """Add the nodes that make cos and sin for each patch from a grid's height and width."""
        last = self._last_position(rope, at_least)
        return editor.splice(self._trace("grid_piece", rope, target, last, dtype.numpy()), [grid])

    def replace_all(
        self, places: Sequence[Place], tables: Tables, layout: Layout, target: Target, has_prefix: bool
    ) -> None:
        """Replace rotations that share their tables by the target's form of the rotation.

        With `has_prefix`, x may start with tokens that the tables have no rows for, such as a class token.
        """
        editor = places[0].editor()
        dtype = places[0].dtype.numpy()
        x = places[0].canonical_x(editor)

        def fitted(table: ir.Value, at_angle_zero: int) -> ir.Value:
            if has_prefix:
                # Prefix tokens get rows that leave them as they are. Both tables have the same shape.
                cos, _ = tables
                prefix = editor.op("Sub", editor.length(x, 2), editor.length(cos, 1))
                shape = editor.op("Concat", editor.length(cos, 0), prefix, editor.length(cos, 2), axis=0)
                rows = editor.op("Expand", np.array(at_angle_zero, dtype), shape)
                table = editor.op("Concat", rows, table, axis=1)
            if target.fused:
                # RotaryEmbedding does not broadcast its tables over the batch.
                batch = editor.op("Concat", editor.length(x, 0), [1, 1], axis=0)
                table = editor.op("Expand", table, batch)
            return table

        if target.fused and layout.pairing in ("half", "adjacent"):
            subgraph = _rotary_operator(layout)
        else:
            subgraph = self._trace("rotation_piece", layout, target, dtype)
        cos = fitted(tables[0], at_angle_zero=1)
        sin = fitted(tables[1], at_angle_zero=0)
        for place in places:
            place.replace(subgraph, (cos, sin))

    def _last_position(self, rope: Rope, at_least: int) -> int:
        """Return the last position of new tables, and record it in the file's metadata."""
        last = PositionRange.to_build(rope, self.target, self._max_position, at_least).last
        if rope.integer_positions:
            require_expressible(rope, self.target, last)
            record_last_position(self.file.model, last)
        return last


def _rotary_operator(layout: Layout) -> bytes:
    """Return a piece of one RotaryEmbedding node, which takes no torch to make."""
    # 0 stands for the whole head.
    width = layout.width if layout.width < layout.head_dim else 0
    inputs = ["x", "cos", "sin"]
    is_adjacent = int(layout.pairing == "adjacent")
    node = helper.make_node(
        "RotaryEmbedding", inputs, ["y"], interleaved=is_adjacent, rotary_embedding_dim=width
    )
    values = [onnx.ValueInfoProto(name=name) for name in (*inputs, "y")]
    return helper.make_model(
        helper.make_graph([node], "rotation", values[:-1], values[-1:])
    ).SerializeToString()
