"""Rebuilds a file's rotations for the target: as the fused operator, or on lookup tables for an NPU."""

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import Dims
from rope_export.core.errors import RunError
from rope_export.core.sizes import counted
from rope_export.core.targets import Target
from rope_export.detect.description import describe
from rope_export.detect.rotations.patterns import Entries
from rope_export.detect.rotations.search import Rotation
from rope_export.detect.sites import Detection, RopeSite, detect_rope
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.nodes import input_at
from rope_export.onnx_files.reading import OLDEST_OPSET
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.rewrite.rotations.rebuilding_plan import Group, LookupPositions, Planner, rotations_of
from rope_export.rewrite.rotations.replacing import Replacer, Tables, Tracer
from rope_export.verdict import codes
from rope_export.verdict.findings import finding
from rope_export.verdict.outcomes import BUILT, Failed

OUR_FAULT = "Nothing was written. Use --target portable, and report this to rope-export with the file."


class DescribeRope(Rewrite):
    """Describes the file's RoPE for the report, and changes nothing."""

    work = "The search for RoPE"

    def rewrite(self, model: ir.Model) -> None:
        _detect_and_describe(self.workspace)


class RebuildRotations(Rewrite):
    """Rebuilds the rotations that the planner chooses, and checks that they give the same numbers."""

    work = DescribeRope.work

    def __init__(
        self, workspace: Workspace, target: Target, max_position: int | None, tracer: Tracer
    ) -> None:
        super().__init__(workspace)
        self._target = target
        self._replacer = Replacer(workspace.file, target, max_position, tracer)

    def rewrite(self, model: ir.Model) -> None:
        opset = self._target.opset if self._target.fused else OLDEST_OPSET
        groups, left_alone = self._plan()
        if groups and model.opset_imports[""] < opset:
            self.workspace.raise_opset(opset)
            groups, left_alone = self._plan()
        self.observed.left_alone += left_alone
        if not groups:
            return

        # Outputs may hardly depend on RoPE, so each group's first and last rotation is read again.
        # A result is found by its name, which passes to the value that replaces it.
        samples = []
        for group in groups:
            for place in (group.places[0], group.places[-1]):
                samples.append((group, str(place.region.y.name)))

        for group in groups:
            self._rebuild(group)

        for name in self._broken(samples):
            message = f"The rebuilt rotation {name} gives other numbers."
            self.observed.outcomes.append(Failed(BUILT, finding(codes.MISMATCH, message, remedy=OUR_FAULT)))

    def _plan(self) -> tuple[list[Group], list[str]]:
        """Return what is to be rebuilt, and the reasons for what is not."""
        planner = Planner(self.workspace, self._target, _detect_and_describe(self.workspace))
        groups = planner.groups()
        return groups, planner.left_alone

    def _rebuild(self, group: Group) -> None:
        pattern = group.site.pattern
        target = group.target
        editor = group.places[0].editor()
        assert pattern.layout is not None
        tables = self._lookups(editor, group) if group.positions else _own_tables(editor, group)
        self._replacer.replace_all(group.places, tables, pattern.layout, target, pattern.has_prefix)

        form = "one RotaryEmbedding node each" if target.fused else f"operators that {target.name} has"
        if group.positions:
            form += ", on lookup tables"
        self.observed.changed.append(f"{counted(len(group.places), 'rotation')} became {form}")

    def _lookups(self, editor: Editor, group: Group) -> Tables:
        """Return cos and sin from new lookup tables, at the file's own positions."""
        source = group.positions
        assert source is not None
        rope = source.inner.rope
        positions, shape = self._position_ids(editor, source)
        dtype = group.places[0].dtype
        cos, sin = self._replacer.look_up(editor, rope, group.target, positions, (shape, source.dtype), dtype)

        columns = rope.layout.pairs if group.target.fused else rope.layout.width
        cos = self._reshape_around_tokens(editor, source, cos, [-1], [columns])
        sin = self._reshape_around_tokens(editor, source, sin, [-1], [columns])
        return cos, sin

    def _position_ids(self, editor: Editor, source: LookupPositions) -> tuple[ir.Value, Dims]:
        """Return the file's positions laid out as `export`'s position_ids, and their shape."""
        inner = source.inner
        axis_count, batch, rows = source.shape
        is_axial = inner.rope.kind == "axial"
        is_static = self.file.signature.static

        positions = inner.value
        # An axial RoPE takes a token's coordinates on the last axis, and M-RoPE on the first.
        if axis_count > 1 and inner.axes_last != is_axial:
            flat = editor.op("Reshape", positions, [-1, axis_count] if inner.axes_last else [axis_count, -1])
            positions = editor.op("Transpose", flat)

        if is_axial:
            return editor.op("Reshape", positions, [-1, 2]), (batch * rows if is_static else "tokens", 2)
        shape: Dims = (batch, rows) if is_static else ("batch", "tokens")
        if inner.rope.kind == "mrope":
            return self._reshape_around_tokens(editor, source, positions, [3, -1], []), (3, *shape)
        return self._reshape_around_tokens(editor, source, positions, [-1], []), shape

    def _reshape_around_tokens(
        self, editor: Editor, source: LookupPositions, value: ir.Value, before: list[int], after: list[int]
    ) -> ir.Value:
        """Reshape a value to `[*before, tokens, *after]`."""
        _, _, rows = source.shape
        if self.file.signature.static or rows == 1:
            return editor.op("Reshape", value, [*before, rows, *after])
        tokens = editor.length(source.inner.value, source.inner.token_axis)
        parts: list[ir.Value | list[int]] = [before, tokens]
        if after:
            parts.append(after)
        return editor.op("Reshape", value, editor.op("Concat", *parts, axis=0))

    def _broken(self, samples: list[tuple[Group, str]]) -> list[str]:
        """Return the names of the sampled results whose rotation does not do what its group's did."""
        detection = detect_rope(self.file.model, self.file.feeder)
        values = ir.convenience.create_value_mapping(self.file.model.graph)
        rotation_at: dict[ir.Node, Rotation] = {}
        for rotation in rotations_of(detection):
            if rotation.region:
                rotation_at.update(dict.fromkeys(rotation.region.nodes, rotation))

        broken = []
        for group, name in samples:
            core = _core_behind(values[name], rotation_at)
            try:
                is_right = core is not None and _rotates_as_planned(core, group, detection)
            except RunError:
                is_right = False
            if not is_right and name not in broken:
                broken.append(name)
        return broken


def _core_behind(result: ir.Value, rotation_at: dict[ir.Node, Rotation]) -> Rotation | None:
    """Follow first inputs back from a value, and return the core of the first rotation on the way."""
    node = result.producer()
    while node is not None:
        if node in rotation_at:
            return rotation_at[node].core
        source = input_at(node, 0)
        node = source.producer() if source else None
    return None


def _rotates_as_planned(core: Rotation, group: Group, detection: Detection) -> bool:
    """Tell whether a rebuilt rotation pairs the same channels, and turns them as the group must."""
    before = group.site.pattern
    site = RopeSite(core.pattern, core.tables)
    if (core.pattern.read, core.pattern.write) != (before.read, before.write):
        return False

    for probe, planned in zip(detection.probes, group.phasors, strict=True):
        # The new tables may have rows for prefix tokens, which must leave those unrotated.
        prefix = site.phasors(probe)[0].shape[1] - planned.shape[1]
        wanted = np.pad(planned, ((0, 0), (max(prefix, 0), 0), (0, 0)), constant_values=1)
        tolerance = 2 * site.allowance(probe).floor(float(np.abs(wanted).max()))
        if prefix < 0:
            return False
        for phasor in site.phasors(probe):
            if phasor is not None and not np.allclose(phasor, wanted, rtol=0, atol=tolerance):
                return False
    return True


def _own_tables(editor: Editor, group: Group) -> Tables:
    """Return the file's own cos and sin, rearranged as needed. They keep whatever logic they have."""
    pattern = group.site.pattern
    layout = pattern.layout
    assert layout is not None
    if group.target.fused:
        pairs = np.arange(layout.pairs)
        sin_signs: np.ndarray | int = 1
    else:
        pairs = layout.column_pairs
        sin_signs = layout.column_signs
    cos = _pick_columns(editor, group, pattern.cos[0], pairs, 1)
    sin = _pick_columns(editor, group, pattern.sin[0], pairs, sin_signs)
    return cos, sin


def _pick_columns(
    editor: Editor, group: Group, entries: Entries, pairs: np.ndarray, signs: np.ndarray | int
) -> ir.Value:
    """Return a table that has a column for each of `pairs`, taken from the file's tables.

    `entries` gives each pair's column and factor. It counts the columns of all the tables, side by side.
    """
    columns = np.array(entries.columns)[pairs]
    factors = np.array(entries.factors)[pairs] * signs

    # Only the tables that hold those columns are joined.
    starts = np.cumsum([0, *(form.width for form in group.site.pattern.forms)])
    first, last = np.searchsorted(starts, [columns.min(), columns.max()], "right") - 1
    parts = [_as_rows(editor, group, index) for index in range(first, last + 1)]
    table = parts[0] if len(parts) == 1 else editor.op("Concat", *parts, axis=2)
    columns = columns - starts[first]

    if np.array_equal(columns, np.arange(len(columns))):
        # Gather would copy one element at a time.
        table = editor.op("Slice", table, [0], [len(columns)], [2])
    else:
        table = editor.op("Gather", table, columns, axis=2)

    if (factors == 1).all():
        return table
    return editor.op("Mul", table, factors.astype(group.places[0].dtype.numpy()))


def _as_rows(editor: Editor, group: Group, index: int) -> ir.Value:
    """Return one of the file's tables as `[batch or 1, rows, columns]`."""
    pattern = group.site.pattern
    table = group.site.tables[index].value
    width = pattern.forms[index].width
    if "batch" not in pattern.rows:
        return editor.op("Reshape", table, [1, -1, width])
    batch = editor.length(group.places[0].canonical_x(editor), 0)
    return editor.op("Reshape", table, editor.op("Concat", batch, [-1, width], axis=0))


def _detect_and_describe(workspace: Workspace) -> Detection:
    """Find the file's RoPE. The report describes the first that is found, which is the original's."""
    detection = detect_rope(workspace.file.model, workspace.file.feeder)
    if not workspace.observed.ropes:
        workspace.observed.ropes = [describe(detection, site) for site in detection.sites]
    return detection
