"""Rotations that were found are rebuilt for the target: as the fused operator, or on lookups for an NPU."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir

from rope_export.core import codes
from rope_export.core.errors import RunError
from rope_export.core.findings import finding, node_name
from rope_export.core.targets import Target
from rope_export.core.workers import Worker
from rope_export.detect.rotation import RotationPattern, TableColumns
from rope_export.detect.sites import Detection, RopeSite, describe, detect_rope
from rope_export.graphs.plan import default_max_position, require_expressible
from rope_export.onnx_files.dataflow import TRIGONOMETRY, upstream, value_inputs
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.metadata import VALID_RANGE, position_range
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.reading import OLDEST_OPSET
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.rewrite.opset import raise_opset
from rope_export.rules.target import target_findings
from rope_export.runtimes.cutting import watch

# Traces one of the functions in `pieces`, given its name and arguments.
Tracer = Callable[..., bytes]
Tables = tuple[ir.Value, ir.Value]
OUR_FAULT = "Nothing was written. Use --target portable, and report this to rope-export with the file."


def trace_piece(name: str, *arguments: object) -> bytes:
    from rope_export.rewrite import pieces

    return getattr(pieces, name)(*arguments)


def tracer_elsewhere(stack: ExitStack) -> Tracer:
    """In a process that is started when first needed, so that torch's memory is free again afterwards."""
    worker = cache(lambda: stack.enter_context(Worker()))
    return lambda *arguments: worker().call(trace_piece, *arguments)


class DescribeRope(Rewrite):
    work = "The search for RoPE"

    def rewrite(self, model: ir.Model) -> None:
        self.report.ropes = [describe(site) for site in self._detected().sites]

    def _detected(self) -> Detection:
        return detect_rope(self.source, self.workspace.feeder.signature, self.workspace.feeds)


class RebuildRotations(DescribeRope):
    def __init__(
        self, workspace: Workspace, target: Target, max_position: int | None, tracer: Tracer
    ) -> None:
        super().__init__(workspace)
        self._model, self._target, self._max_position = workspace.source.model, target, max_position
        self._trace = cache(tracer)

    def rewrite(self, model: ir.Model) -> None:
        self._found = self._detected()
        self.report.ropes = self.report.ropes or [describe(site) for site in self._found.sites]
        opset = self._target.opset if self._target.fused else OLDEST_OPSET
        if self._found.sites and model.opset_imports[""] < opset:
            self.report.changed.append(f"the opset went from {model.opset_imports['']} to {opset}")
            raise_opset(model, opset)
            self._found = self._detected()
        self._faulty = {each.node for each in target_findings(model, self._target)}
        names = [[(region.x.name, region.y.name) for region in site.regions] for site in self._found.sites]
        changes = len(self.report.changed)
        looked_up = [self._rebuild(site) for site in self._found.sites]
        self.report.left_alone += self._found.left_alone
        for name in self._broken(names, looked_up) if len(self.report.changed) > changes else ():
            found = finding(
                codes.MISMATCH, f"The rebuilt rotation {name} gives other numbers.", remedy=OUR_FAULT
            )
            self.report.add_finding(self.workspace.subject, found)

    def _broken(self, names: list[list[tuple[str | None, str | None]]], looked_up: list[bool]) -> list[str]:
        """A model's outputs may hardly depend on RoPE, so each site's first and last rotation is checked."""
        found, values = self._found, ir.convenience.create_value_mapping(self._model.graph)
        ends = [[(values[str(x)], values[str(y)]) for x, y in (pairs[0], pairs[-1])] for pairs in names]
        try:
            results = watch(
                self.source, found.feeds, [value for pairs in ends for pair in pairs for value in pair]
            )
        except RunError:
            return [str(pairs[0][1].name) for pairs in ends]
        broken = []
        for site, pairs, exact in zip(found.sites, ends, looked_up, strict=True):
            for (before, _), (after, _) in zip(found.probes, results, strict=True):
                phasors = site.rotation.phasors(before)
                if exact and site.fitted:
                    phasors = site.fitted.phasors(before, phasors.shape[1])
                broken += [
                    str(y.name) for x, y in pairs if not site.rotation.holds(after[x], after[y], phasors)
                ]
        return list(dict.fromkeys(broken))

    def _rebuild(self, site: RopeSite) -> bool:
        """Whether the site now takes its tables from lookups."""
        target, first = self._target, site.regions[0]
        tables = upstream(first.tables, inputs_of=value_inputs)
        looks_up = not target.computes_angles and any(operator(node) in TRIGONOMETRY for node in tables)
        if looks_up and not (site.fitted and site.fitted.integer):
            self.report.left_alone.append(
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
        form = f"{form}, on lookup tables" if looks_up else form
        self.report.changed.append(f"{len(regions)} rotations became {form}")
        return looks_up

    def _lookups(self, editor: Editor, site: RopeSite, target: Target) -> Tables:
        assert site.fitted is not None
        fitted, seen = site.fitted, self._found.probes[0][0]
        rope, rows = fitted.rope, site.rotation.phasors(seen).shape[1]
        last = default_max_position(rope) if self._max_position is None else self._max_position
        require_expressible(rope, target, last)
        count, batch, _ = fitted.coordinates(seen, rows).shape
        positions = fitted.positions
        if count > 1 and fitted.axes_last != (rope.kind == "axial"):
            flat = editor.op("Reshape", positions, [-1, count] if fitted.axes_last else [count, -1])
            positions = editor.op("Transpose", flat)
        shape = {"sequence": (batch, rows), "mrope": (3, batch, rows), "axial": (batch * rows, 2)}[rope.kind]
        types = seen[fitted.positions].dtype, site.rotation.dtype
        piece = self._trace("lookup_piece", rope, target, last, shape, *types)
        cos, sin = editor.splice(piece, [editor.op("Reshape", positions, list(shape))])
        self._model.metadata_props[VALID_RANGE] = json.dumps(position_range(last))
        return editor.op("Reshape", cos, [batch, rows, -1]), editor.op("Reshape", sin, [batch, rows, -1])


def _editor_before(value: ir.Value) -> Editor:
    producer = value.producer()
    assert producer is not None
    return Editor(producer)


def _own_tables(editor: Editor, rotation: RotationPattern, fused: bool) -> Tables:
    """The file's own cos and sin, as `[batch or 1, rows, columns]`. They keep whatever logic they have."""
    layout = rotation.layout
    pairs = np.arange(layout.pairs) if fused else layout.column_pairs

    def laid_out(columns: TableColumns, signs: np.ndarray | int) -> ir.Value:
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


def _fitted(editor: Editor, tables: Tables, x: ir.Value, rotation: RotationPattern, fused: bool) -> Tables:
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


def _canonical(editor: Editor, x: ir.Value, rotation: RotationPattern) -> ir.Value:
    order, missing = rotation.reordering
    x = x if order == sorted(order) else editor.op("Transpose", x, perm=order)
    return editor.op("Unsqueeze", x, missing) if missing else x


def _restored(editor: Editor, y: ir.Value, rotation: RotationPattern) -> ir.Value:
    order, missing = rotation.reordering
    y = editor.op("Squeeze", y, missing) if missing else y
    return y if order == sorted(order) else editor.op("Transpose", y, perm=np.argsort(order).tolist())
