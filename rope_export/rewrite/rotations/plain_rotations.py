"""Mends rotations by replacing them whole, with the model's tables and `export`'s form of the rotation."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import onnx_ir as ir

from rope_export.core.rope import POSITION_DIMS, Rope
from rope_export.core.targets import Target
from rope_export.detect.rotations.fused import ONNX_ROTARY
from rope_export.onnx_files.editing import substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.rotations.positions import POSITION_TYPE, CannotMendError, Positions
from rope_export.rewrite.rotations.replacing import Place, Replacer, Tables


class PlainMender:
    """Replaces rotations, on positions that are built anew. Equal tables are made only once."""

    def __init__(self, replacer: Replacer, positions: Positions) -> None:
        self._replacer = replacer
        self._positions = positions
        self._tables: dict[Hashable, Tables] = {}

    def mend(self, group: Sequence[Place], rope: Rope, count: int) -> None:
        """Make a group from `group_by_tables` apply `rope`, with tables of at least `count` positions."""
        first = group[0]
        target = replace(self._replacer.target, fused=operator(first.core.node) == ONNX_ROTARY)
        # The file may have cut the rotated channels out of the head before it rotates them.
        layout = replace(rope.layout, head_dim=first.core.pattern.head_dim)
        rope = replace(rope, layout=layout)

        key = rope, target.fused, first.dtype
        if key not in self._tables:
            self._tables[key] = self._make_tables(rope, target, first.dtype, count)
        self._replacer.replace_all(group, self._tables[key], layout, target, has_prefix=rope.kind == "grid")

    def _make_tables(self, rope: Rope, target: Target, dtype: ir.DataType, count: int) -> Tables:
        replacer = self._replacer
        editor = self._positions.editor
        if rope.kind == "grid" or (rope.kind == "axial" and not replacer.file.signature.takes_positions):
            cos, sin = replacer.tables_of_grid(editor, rope, target, self._positions.grid, dtype, count)
        else:
            positions = self._positions.for_rope(rope)
            positions_type = POSITION_DIMS[rope.kind], POSITION_TYPE
            cos, sin = replacer.look_up(editor, rope, target, positions, positions_type, dtype, count)

        if rope.two_dimensional:
            # An image's tables have no axis for the batch yet.
            return editor.op("Unsqueeze", cos, [0]), editor.op("Unsqueeze", sin, [0])
        return cos, sin


def group_by_tables(places: Sequence[Place], rope: Rope) -> list[list[Place]]:
    """Group the rotations that can share their tables and their form.

    Raises:
        CannotMendError: One of them takes neither the model's whole head nor just its rotated channels.
    """
    groups: dict[Hashable, list[Place]] = {}
    for place in places:
        head_dim = place.core.pattern.head_dim
        if head_dim not in (rope.layout.head_dim, rope.layout.width):
            raise CannotMendError("it rotates a part of the head that is not the model's")
        key = head_dim, place.dtype, operator(place.core.node), place.core.node.graph
        groups.setdefault(key, []).append(place)
    return list(groups.values())


def remove_rotation(place: Place) -> None:
    """Pass the rotation's input on unrotated, in the type of its result."""
    substitute(place.region.y, place.editor().op("Cast", place.region.x, to=place.y_type))
