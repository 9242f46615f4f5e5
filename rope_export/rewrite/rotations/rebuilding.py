"""Rotations that were found are rebuilt for the target: as the fused operator, or on lookups for an NPU."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import Dims
from rope_export.core.errors import RunError
from rope_export.core.float64 import phasors_of
from rope_export.core.sizes import counted
from rope_export.core.targets import Target
from rope_export.detect.description import describe
from rope_export.detect.rotations.fused import ONNX_ROTARY
from rope_export.detect.rotations.patterns import Entries
from rope_export.detect.rotations.search import Rotation
from rope_export.detect.sites import Detection, RopeSite, detect_rope
from rope_export.detect.tables.inner_positions import InnerPositions, find_inner_positions
from rope_export.detect.tables.table import cone
from rope_export.onnx_files.dataflow import TRIGONOMETRY
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import QUANTIZERS
from rope_export.onnx_files.reading import OLDEST_OPSET
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.rewrite.rotations.replacing import Place, ReplaceRotations, Tables
from rope_export.rules.target import target_findings
from rope_export.verdict import codes
from rope_export.verdict.findings import finding, node_name
from rope_export.verdict.outcomes import BUILT, Failed

OUR_FAULT = "Nothing was written. Use --target portable, and report this to rope-export with the file."


@dataclass(frozen=True)
class _Group:
    """Rotations that read the very same tables, and what is to become of them."""

    site: RopeSite
    places: list[Place]
    target: Target
    # With the shape and type that it has, if the tables are to be looked up from it.
    positions: tuple[InnerPositions, tuple[int, ...], np.dtype] | None
    # What they must give at each probe.
    phasors: list[np.ndarray]


class DescribeRope(Rewrite):
    work = "The search for RoPE"

    def rewrite(self, model: ir.Model) -> None:
        _detect_and_describe(self.workspace)


class RebuildRotations(ReplaceRotations):
    work = DescribeRope.work

    def rewrite(self, model: ir.Model) -> None:
        opset = self._target.opset if self._target.fused else OLDEST_OPSET
        groups = self._groups()
        if groups and model.opset_imports[""] < opset:
            self.workspace.raise_opset(opset)
            groups = self._groups()
        self.observed.left_alone += self._left_alone
        names = [[place.region.y.name for place in (each.places[0], each.places[-1])] for each in groups]
        for group in groups:
            self._rebuild(group)
        if groups:
            for name in self._broken(groups, names):
                message = f"The rebuilt rotation {name} gives other numbers."
                self.observed.outcomes.append(
                    Failed(BUILT, finding(codes.MISMATCH, message, remedy=OUR_FAULT))
                )

    def _groups(self) -> list[_Group]:
        found = _detect_and_describe(self.workspace)
        self._faulty = {each.node for each in target_findings(self.file.model, self._target)}
        self._left_alone = list(found.left_alone)
        return [group for site in self._sites(found) if (group := self._planned(found, site))]

    def _sites(self, found: Detection) -> list[RopeSite]:
        sites: dict[Hashable, RopeSite] = {}
        for rotation in (each for site in found.sites for each in site.rotations if not _is_final(each)):
            if reason := _obstacle(rotation, self.file.model):
                if self._is_wanted(rotation):
                    self._left_alone.append(f"{node_name(rotation.node)}: {reason}")
            elif core := rotation.core:
                key = replace(core.pattern, arrangement=None), core.tables
                sites.setdefault(key, RopeSite(core.pattern, core.tables)).rotations.append(core)
        return list(sites.values())

    def _is_wanted(self, rotation: Rotation) -> bool:
        is_fused = operator(rotation.node) == ONNX_ROTARY
        is_faulty = rotation.region is not None and not self._faulty.isdisjoint(
            map(node_name, rotation.region.nodes)
        )
        return is_faulty or (self._target.fused and not is_fused) or self._needs_lookups(rotation)

    def _needs_lookups(self, rotation: Rotation) -> bool:
        return (self._target.wants_lookups or self.workspace.quantized_angles) and any(
            operator(node) in TRIGONOMETRY for node in cone(rotation.tables)
        )

    def _planned(self, found: Detection, site: RopeSite) -> _Group | None:
        target = self._target
        first = site.rotations[0]
        probes = found.probes
        if not any(map(self._is_wanted, site.rotations)):
            return None
        if site.is_skewed(probes):
            self._left_alone.append(f"{first.name}: the two channels of a pair rotate by different angles")
            return None
        phasors = [site.phasors(probe)[0] for probe in probes]
        inner = find_inner_positions(found, site) if self._needs_lookups(first) else None
        positions = None
        if inner and inner.integer:
            rows = [phasor.shape[1] for phasor in phasors]
            phasors = [phasors_of(inner.rope, inner.angles(*each)) for each in zip(probes, rows, strict=True)]
            positions = inner, inner.coordinates(probes[0], rows[0]).shape, probes[0].value(inner.value).dtype
        elif self._needs_lookups(first) and not (inner and target.computes_angles):
            self._left_alone.append(
                f"{first.name}: its Sin and Cos stay, since they do not come from whole positions and "
                "fixed frequencies. `rope-export backbone` can export the model up to its threshold"
            )
        is_fused = operator(first.node) == ONNX_ROTARY
        cores = [
            core
            for core in site.rotations
            if positions
            or (target.fused and not is_fused)
            or (core.region and not self._faulty.isdisjoint(map(node_name, core.region.nodes)))
        ]
        fused = target.fused or (is_fused and target.has(ONNX_ROTARY) and not target.max_opset)
        target = replace(target, fused=fused, opset=self.file.model.opset_imports[""])
        return (
            _Group(site, [Place.of(core, probes) for core in cores], target, positions, phasors)
            if cores
            else None
        )

    def _rebuild(self, group: _Group) -> None:
        pattern = group.site.pattern
        target = group.target
        editor = group.places[0].editor()
        assert pattern.layout is not None
        tables = self._lookups(editor, group) if group.positions else _own_tables(editor, group)
        self.replace_all(group.places, tables, pattern.layout, target, pattern.has_prefix)
        form = "one RotaryEmbedding node each" if target.fused else f"operators that {target.name} has"
        form = f"{form}, on lookup tables" if group.positions else form
        self.observed.changed.append(f"{counted(len(group.places), 'rotation')} became {form}")

    def _lookups(self, editor: Editor, group: _Group) -> Tables:
        assert group.positions is not None
        inner, (count, batch, rows), index_type = group.positions
        rope = inner.rope
        positions = inner.value
        is_static = self.file.signature.static

        def reshaped(value: ir.Value, before: list[int], after: list[int]) -> ir.Value:
            """With the tokens in between."""
            if is_static or rows == 1:
                return editor.op("Reshape", value, [*before, rows, *after])
            length = editor.length(inner.value, inner.token_axis)
            return editor.op(
                "Reshape", value, editor.op("Concat", before, length, *([after] if after else []), axis=0)
            )

        if count > 1 and inner.axes_last != (rope.kind == "axial"):
            flat = editor.op("Reshape", positions, [-1, count] if inner.axes_last else [count, -1])
            positions = editor.op("Transpose", flat)
        shape: Dims = (batch, rows) if is_static else ("batch", "tokens")
        if rope.kind == "axial":
            shape = (batch * rows if is_static else "tokens", 2)
            positions = editor.op("Reshape", positions, [-1, 2])
        elif rope.kind == "mrope":
            shape = (3, *shape)
            positions = reshaped(positions, [3, -1], [])
        else:
            positions = reshaped(positions, [-1], [])
        tables = self.look_up(
            editor, rope, group.target, positions, (shape, index_type), group.places[0].dtype
        )
        columns = rope.layout.pairs if group.target.fused else rope.layout.width
        cos, sin = (reshaped(table, [-1], [columns]) for table in tables)
        return cos, sin

    def _broken(self, groups: list[_Group], names: list[list[str | None]]) -> list[str]:
        """Outputs may hardly depend on RoPE, so each group's first and last rotation is read again."""
        found = detect_rope(self.file.model, self.file.feeder)
        values = ir.convenience.create_value_mapping(self.file.model.graph)
        holding = {
            node: rotation
            for site in found.sites
            for rotation in site.rotations
            if rotation.region
            for node in rotation.region.nodes
        }
        broken = []
        for group, name in (
            (group, str(name)) for group, own in zip(groups, names, strict=True) for name in own
        ):
            node = values[name].producer()
            while node and node not in holding and node.inputs and node.inputs[0]:
                node = node.inputs[0].producer()
            core = holding[node].core if node in holding else None
            try:
                if not (core and _gives(core, group, found)):
                    broken.append(name)
            except RunError:
                broken.append(name)
        return list(dict.fromkeys(broken))


def _is_final(rotation: Rotation) -> bool:
    """onnxruntime's own operators, and one that looks its rows up, are as fused as they can be."""
    return rotation.region is None or any(table.lookup for table in rotation.tables)


def _obstacle(rotation: Rotation, model: ir.Model) -> str | None:
    core = rotation.core
    if core is None or core.region is None or any(form.order for form in core.pattern.forms):
        return "its channels or axes are laid out in a way that is not rebuilt"
    if core.pattern.rows not in ((), ("batch",), ("tokens",), ("batch", "tokens")):
        return "its tables are laid out in a way that is not rebuilt"
    if any(operator(node) in QUANTIZERS for node in core.region.nodes):
        return "it is quantized"
    if rotation.node.graph is not model.graph:
        return "it stands inside a subgraph"
    return (reader := core.region.outside_reader()) and f"its intermediate value {reader}"


def _gives(core: Rotation, group: _Group, found: Detection) -> bool:
    before = group.site.pattern
    site = RopeSite(core.pattern, core.tables)
    if (core.pattern.read, core.pattern.write) != (before.read, before.write):
        return False
    for probe, wanted in zip(found.probes, group.phasors, strict=True):
        prefix = site.phasors(probe)[0].shape[1] - wanted.shape[1]
        wanted = np.pad(wanted, ((0, 0), (max(prefix, 0), 0), (0, 0)), constant_values=1)
        tolerance = 2 * site.allowance(probe).floor(float(np.abs(wanted).max()))
        if prefix < 0 or not all(
            phasor is None or np.allclose(phasor, wanted, 0, tolerance) for phasor in site.phasors(probe)
        ):
            return False
    return True


def _own_tables(editor: Editor, group: _Group) -> Tables:
    """The file's own cos and sin. They keep whatever logic they have."""
    pattern = group.site.pattern
    place = group.places[0]
    fused = group.target.fused
    assert pattern.layout is not None
    pairs = np.arange(pattern.layout.pairs) if fused else pattern.layout.column_pairs
    starts = np.cumsum([0, *(form.width for form in pattern.forms)])

    def as_rows(index: int) -> ir.Value:
        table = group.site.tables[index].value
        width = pattern.forms[index].width
        if "batch" not in pattern.rows:
            return editor.op("Reshape", table, [1, -1, width])
        return editor.op(
            "Reshape",
            table,
            editor.op("Concat", editor.length(place.canonical_x(editor), 0), [-1, width], axis=0),
        )

    def laid_out(entries: Entries, signs: np.ndarray | int) -> ir.Value:
        columns = np.array(entries.columns)[pairs]
        factors = np.array(entries.factors)[pairs] * signs
        first, last = np.searchsorted(starts, [columns.min(), columns.max()], "right") - 1
        parts = [as_rows(index) for index in range(first, last + 1)]
        columns = columns - starts[first]
        table = parts[0] if len(parts) == 1 else editor.op("Concat", *parts, axis=2)
        if np.array_equal(columns, np.arange(len(columns))):
            # Gather would copy one element at a time.
            table = editor.op("Slice", table, [0], [len(columns)], [2])
        else:
            table = editor.op("Gather", table, columns, axis=2)
        return table if (factors == 1).all() else editor.op("Mul", table, factors.astype(place.dtype.numpy()))

    return laid_out(pattern.cos[0], 1), laid_out(pattern.sin[0], 1 if fused else pattern.layout.column_signs)


def _detect_and_describe(workspace: Workspace) -> Detection:
    """Find the file's RoPE. The report describes the first that is found, which is the original's."""
    found = detect_rope(workspace.file.model, workspace.file.feeder)
    if not workspace.observed.ropes:
        workspace.observed.ropes = [describe(found, site) for site in found.sites]
    return found
