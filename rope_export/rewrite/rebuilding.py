"""Rotations that were found are rebuilt for the target: as the fused operator, or on lookups for an NPU."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir

from rope_export.core.findings import node_name
from rope_export.core.targets import Target
from rope_export.detect.rotation import Columns, Rotation
from rope_export.detect.sites import Site, Survey
from rope_export.graphs.plan import default_max_position, require_expressible
from rope_export.onnx_files.dataflow import TRIGONOMETRY, upstream, value_inputs
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.metadata import VALID_RANGE, position_range
from rope_export.rewrite.log import Log
from rope_export.rules.target import target_findings

# Traces one of the functions in `pieces`, given its name and arguments.
Tracer = Callable[..., bytes]
Tables = tuple[ir.Value, ir.Value]


class Rebuilder:
    def __init__(
        self, model: ir.Model, found: Survey, target: Target, max_position: int | None, tracer: Tracer
    ) -> None:
        self._model, self._found, self._target, self._max_position = model, found, target, max_position
        self._trace = cache(tracer)
        self._faulty = {each.node for each in target_findings(model, target)}

    def rebuild(self, site: Site, log: Log) -> bool:
        """Whether the site now takes its tables from lookups."""
        target, first = self._target, site.regions[0]
        tables = upstream(first.tables, inputs_of=value_inputs)
        looks_up = not target.computes_angles and any(node.op_type in TRIGONOMETRY for node in tables)
        if looks_up and not (site.schedule and site.schedule.integer):
            log.left_alone.append(
                f"{first.y.name}: its Sin and Cos stay, since they do not come from whole positions and "
                "fixed frequencies. `rope-export backbone` can export the model up to its threshold"
            )
            looks_up = False
        fused = target.fused or (first.is_fused and target.has("RotaryEmbedding") and not target.max_opset)
        regions = [
            region
            for region in site.regions
            if looks_up or (fused and not region.is_fused) or self._faulty & set(map(node_name, region.nodes))
        ]
        if not regions:
            return False
        target = replace(target, fused=fused, opset=self._model.opset_imports[""])
        rotation, start = site.rotation, _editor_before(regions[0].y)
        x = _canonical(start, regions[0].x, rotation)
        cos, sin = self._lookups(start, site, target) if looks_up else _own_tables(start, rotation, fused)
        cos, sin = _fitted(start, (cos, sin), x, rotation, fused)
        piece = self._trace("rotation_piece", rotation.layout, target, rotation.dtype)
        for region in regions:
            editor = _editor_before(region.y)
            [rotated] = editor.splice(piece, [_canonical(editor, region.x, rotation), cos, sin])
            substitute(region.y, _restored(editor, rotated, rotation))
        form = "one RotaryEmbedding node each" if fused else f"operators that {target.name} has"
        log.changed.append(f"{len(regions)} rotations became {form}" + ", on lookup tables" * looks_up)
        return looks_up

    def _lookups(self, editor: Editor, site: Site, target: Target) -> Tables:
        assert site.schedule is not None
        schedule, seen = site.schedule, self._found.sightings[0][0]
        rope, rows = schedule.rope, site.rotation.phasors(seen).shape[1]
        last = default_max_position(rope) if self._max_position is None else self._max_position
        require_expressible(rope, target, last)
        count, batch, _ = schedule.coordinates(seen, rows).shape
        positions = schedule.positions
        if count > 1 and schedule.axes_last != (rope.kind == "axial"):
            flat = editor.op("Reshape", positions, [-1, count] if schedule.axes_last else [count, -1])
            positions = editor.op("Transpose", flat)
        shape = {"sequence": (batch, rows), "mrope": (3, batch, rows), "axial": (batch * rows, 2)}[rope.kind]
        types = seen[schedule.positions].dtype, site.rotation.dtype
        piece = self._trace("lookup_piece", rope, target, last, shape, *types)
        cos, sin = editor.splice(piece, [editor.op("Reshape", positions, list(shape))])
        self._model.metadata_props[VALID_RANGE] = json.dumps(position_range(last))
        return editor.op("Reshape", cos, [batch, rows, -1]), editor.op("Reshape", sin, [batch, rows, -1])


def _editor_before(value: ir.Value) -> Editor:
    producer = value.producer()
    assert producer is not None
    return Editor(producer)


def _own_tables(editor: Editor, rotation: Rotation, fused: bool) -> Tables:
    """The file's own cos and sin, as `[batch or 1, rows, columns]`. They keep whatever logic they have."""
    layout = rotation.layout
    pairs = np.arange(layout.pairs) if fused else layout.column_pairs

    def laid_out(columns: Columns, signs: np.ndarray | int) -> ir.Value:
        table = columns.table
        rows = [1] if rotation.token_axis is None else editor.length(table, rotation.token_axis)
        table = editor.op("Reshape", table, editor.op("Concat", [-1], rows, [columns.width], axis=0))
        indices, factors = np.array(columns.indices)[pairs], np.array(columns.signs)[pairs] * signs
        if np.array_equal(indices, np.arange(len(indices))):
            # Gather would copy one element at a time.
            table = editor.op("Slice", table, [0], [len(indices)], [2])
        else:
            table = editor.op("Gather", table, indices, axis=2)
        return table if (factors == 1).all() else editor.op("Mul", table, factors.astype(rotation.dtype))

    return laid_out(rotation.cos[0], 1), laid_out(rotation.sin[0], 1 if fused else layout.column_signs)


def _fitted(editor: Editor, tables: Tables, x: ir.Value, rotation: Rotation, fused: bool) -> Tables:
    """With rows of angle 0 for prefix tokens, and with x's whole batch for the fused operator."""

    def fit(table: ir.Value, at_zero: int) -> ir.Value:
        if rotation.has_prefix:
            prefix = editor.op("Sub", editor.length(x, 2), editor.length(table, 1))
            shape = editor.op("Concat", editor.length(table, 0), prefix, editor.length(table, 2), axis=0)
            table = editor.op(
                "Concat", editor.op("Expand", np.array(at_zero, rotation.dtype), shape), table, axis=1
            )
        if fused:
            table = editor.op("Expand", table, editor.op("Concat", editor.length(x, 0), [1, 1], axis=0))
        return table

    return fit(tables[0], 1), fit(tables[1], 0)


def _canonical(editor: Editor, x: ir.Value, rotation: Rotation) -> ir.Value:
    order, missing = rotation.reordering
    x = x if order == sorted(order) else editor.op("Transpose", x, perm=order)
    return editor.op("Unsqueeze", x, missing) if missing else x


def _restored(editor: Editor, y: ir.Value, rotation: Rotation) -> ir.Value:
    order, missing = rotation.reordering
    y = editor.op("Squeeze", y, missing) if missing else y
    return y if order == sorted(order) else editor.op("Transpose", y, perm=np.argsort(order).tolist())
