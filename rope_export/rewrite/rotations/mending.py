"""A wrong RoPE is replaced by the model's. The weights stay as they are."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from rope_export.core.rope import POSITION_DIMS, Rope
from rope_export.core.targets import Target
from rope_export.detect.probes import probe_that_runs
from rope_export.detect.rotations import fused
from rope_export.detect.rotations.search import Rotation
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION
from rope_export.rewrite.base import Workspace
from rope_export.rewrite.rotations.missing_rotation import idle_rotation, place_for_rotation
from rope_export.rewrite.rotations.positions import CannotMendError, Positions
from rope_export.rewrite.rotations.replacing import Place, ReplaceRotations, Tables, Tracer
from rope_export.verdict.findings import node_name

# Past this many entries, a table is made by lookups at each step instead of being stored.
MAX_STORED = 2**26
INT64 = np.dtype(np.int64)


@dataclass(frozen=True)
class Repair:
    # For the report: such as "layers 0 to 31", and what is wrong there, if anything is.
    where: str
    fault: str
    rotations: Sequence[Rotation]
    # None takes the rotations out.
    rope: Rope | None
    # The positions that the tables must have.
    count: int = 0
    # What is right as it is.
    keeps_tables: bool = False
    keeps_positions: bool = True
    # GroupQueryAttention nodes that do not rotate yet.
    attentions: Sequence[ir.Node] = ()
    # The q and k of other layers that do not.
    operands: Sequence[ir.Value] = ()
    obstacle: str = ""


class MendRope(ReplaceRotations):
    work = "Replacing the RoPE"

    def __init__(
        self,
        workspace: Workspace,
        repairs: Sequence[Repair],
        target: Target,
        max_position: int | None,
        tracer: Tracer,
    ) -> None:
        # Later rewrites fix the sizes, and fuse.
        plain = replace(target, static=False, fused=False, opset=workspace.file.model.opset_imports[""])
        super().__init__(workspace, plain, max_position, tracer)
        self._repairs = repairs
        self._made: dict[Hashable, Tables] = {}
        self._former_names: dict[ir.Value, str | None] = {}

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        result = super().call(model)
        for value, name in self._former_names.items():
            if (
                name
                and value.is_initializer()
                and name not in ir.convenience.create_value_mapping(model.graph)
            ):
                value.name = name
        NameFixPass()(model)
        return result

    def rewrite(self, model: ir.Model) -> None:
        self._repairs = [self._with_room_to_rotate(each) for each in self._repairs]
        probes = self.workspace.probes()
        cores = [rotation.core for repair in self._repairs for rotation in repair.rotations if rotation.core]
        self._places = {core.node: Place.of(core, probes) for core in cores}
        nodes = [
            node
            for repair in self._repairs
            for node in (*(rotation.node for rotation in repair.rotations), *repair.attentions)
        ]
        self._types = {
            node: ir.DataType(probe_that_runs(node, probes).type(node.inputs[0]).dtype)
            for node in nodes
            if operator(node) in fused.SLOTS and node.inputs[0]
        }
        self._rows = {node: _stored_rows(node) for node in self._types}
        self._positions = Positions(model, self.file.signature)
        for repair in self._repairs:
            try:
                self._mend(repair)
                self.observed.changed.append(
                    f"{repair.where} got the model's RoPE. The fault was: {repair.fault}"
                    if repair.fault
                    else f"{repair.where} got lookup tables, with both sets of frequencies"
                )
            except CannotMendError as error:
                self.observed.left_alone.append(f"{repair.where}: the RoPE cannot be replaced, since {error}")

    def _with_room_to_rotate(self, repair: Repair) -> Repair:
        if not repair.operands or repair.rope is None:
            return repair
        layout = repair.rope.layout
        probes = self.workspace.probes()
        try:
            places = dict(place_for_rotation(operand, layout, probes) for operand in repair.operands)
        except CannotMendError as error:
            return replace(repair, obstacle=str(error))
        return replace(repair, rotations=[idle_rotation(*each, layout) for each in places.items()])

    def _mend(self, repair: Repair) -> None:
        rope = repair.rope
        if repair.obstacle:
            raise CannotMendError(repair.obstacle)
        in_place = [rotation.node for rotation in repair.rotations if _is_mended_in_place(rotation, repair)]
        others = [rotation for rotation in repair.rotations if rotation.node not in in_place]
        if stuck := next((rotation for rotation in others if rotation.core is None), None):
            raise CannotMendError(f"{node_name(stuck.node)} is laid out in a way that is not rebuilt")
        places = [self._places[rotation.node] for rotation in others]
        if rope is None:
            for node in in_place:
                node.attributes["do_rotary"] = ir.AttrInt64("do_rotary", 0)
                for slot in range(fused.SLOTS[GROUP_QUERY_ATTENTION].cos, min(len(node.inputs), 10)):
                    node.replace_input_with(slot, None)
            for place in places:
                substitute(place.region.y, place.editor().op("Cast", place.region.x, to=place.y_type))
            return
        groups: dict[Hashable, list[Place]] = {}
        for place in places:
            pattern = place.core.pattern
            if pattern.head_dim not in (rope.layout.head_dim, rope.layout.width):
                raise CannotMendError("it rotates a part of the head that is not the model's")
            groups.setdefault(
                (pattern.head_dim, place.dtype, operator(place.core.node), place.core.node.graph), []
            ).append(place)
        for node in (*in_place, *repair.attentions):
            self._mend_operator(node, rope, repair)
        for group in groups.values():
            target = replace(self._target, fused=operator(group[0].core.node) == fused.ONNX_ROTARY)
            own = replace(rope, layout=replace(rope.layout, head_dim=group[0].core.pattern.head_dim))
            tables = self._tables(own, target, group[0].dtype, repair.count)
            self.replace_all(group, tables, own.layout, target, has_prefix=rope.kind == "grid")

    def _mend_operator(self, node: ir.Node, rope: Rope, repair: Repair) -> None:
        slots = fused.SLOTS[operator(node)]
        layout = rope.layout
        is_attention = operator(node) == GROUP_QUERY_ATTENTION
        inputs: dict[int, ir.Value] = {}
        if not repair.keeps_positions and is_attention:
            inputs[fused.LAST_INDEX], inputs[fused.TOTAL_LENGTH] = self._positions.lengths
        if not repair.keeps_positions and input_at(node, slots.positions):
            editor = Editor(node)
            x = node.inputs[0]
            assert x is not None
            batch = editor.op("Concat", editor.length(x, 0), [1], axis=0)
            inputs[slots.positions] = editor.op("Expand", self._positions.for_rope(rope), batch)
        if not repair.keeps_tables and _can_be_stored(rope, repair.count):
            inputs[slots.cos], inputs[slots.sin] = self._stored(
                node, rope, max(repair.count, self._rows[node])
            )
        elif not repair.keeps_tables:
            total = inputs.get(fused.TOTAL_LENGTH, node.inputs[fused.TOTAL_LENGTH])
            assert total is not None
            inputs[slots.cos], inputs[slots.sin] = self._up_to(total, node, rope, repair.count)
        node.resize_inputs(max(len(node.inputs), *(slot + 1 for slot in inputs), 0))
        for slot, value in inputs.items():
            node.replace_input_with(slot, value)
        attributes = {slots.interleaved: int(layout.pairing != "half")}
        if is_attention:
            attributes["do_rotary"] = 1
        elif not repair.keeps_tables and (
            layout.width < layout.head_dim or node.attributes.get_int("rotary_embedding_dim")
        ):
            attributes["rotary_embedding_dim"] = layout.width
        node.attributes.update({name: ir.AttrInt64(name, value) for name, value in attributes.items()})

    def _once(self, key: Hashable, make: Callable[[], Sequence[ir.Value]]) -> Tables:
        if key not in self._made:
            cos, sin = make()
            self._made[key] = cos, sin
        return self._made[key]

    def _stored(self, node: ir.Node, rope: Rope, rows: int) -> Tables:
        """Made in float64, and rounded once."""
        dtype = self._types[node]
        graph = self.file.model.graph
        slots = fused.SLOTS[operator(node)]

        def make() -> list[ir.Value]:
            angles = np.outer(np.arange(rows), rope.schedule.at(1))
            values = []
            for function, slot in ((np.cos, slots.cos), (np.sin, slots.sin)):
                name = f"rope_export.{function.__name__}.{len(graph.initializers)}"
                tensor = ir.tensor((rope.amplitude * function(angles)).astype(dtype.numpy()))
                values.append(value := ir.val(name, dtype, list(angles.shape), const_value=tensor))
                graph.register_initializer(value)
                self._former_names[value] = former.name if (former := input_at(node, slot)) else None
            return values

        return self._once((rope.schedule, rope.amplitude, dtype, rows), make)

    def _up_to(self, total: ir.Value, node: ir.Node, rope: Rope, count: int) -> Tables:
        """Return tables with a row for each position below `total`, and the frequencies of that length."""
        dtype = self._types[node]

        def make() -> list[ir.Value]:
            editor = Editor(node)
            length = editor.op("Squeeze", editor.op("Cast", total, to=ir.DataType.INT64))
            positions = editor.op("Unsqueeze", editor.op("Range", 0, length, 1), [0])
            target = replace(self._target, fused=True)
            tables = self.look_up(editor, rope, target, positions, ((1, "tokens"), INT64), dtype, count)
            return [editor.op("Squeeze", table, [0]) for table in tables]

        return self._once((rope, total, node.graph, dtype), make)

    def _tables(self, rope: Rope, target: Target, dtype: ir.DataType, count: int) -> Tables:
        """Return the model's tables, on positions that are built anew from the file's inputs."""
        editor = self._positions.editor

        def make() -> list[ir.Value]:
            if rope.kind == "grid" or (rope.kind == "axial" and not self.file.signature.takes_positions):
                tables = self.tables_of_grid(editor, rope, target, self._positions.grid, dtype, count)
            else:
                positions = self._positions.for_rope(rope)
                positions_type = POSITION_DIMS[rope.kind], INT64
                tables = self.look_up(editor, rope, target, positions, positions_type, dtype, count)
            if rope.two_dimensional:
                return [editor.op("Unsqueeze", table, [0]) for table in tables]
            return tables

        return self._once((rope, target.fused, dtype), make)


def _stored_rows(node: ir.Node) -> int:
    """A table is never made shorter than it was."""
    cache = input_at(node, fused.SLOTS[operator(node)].cos)
    tensor = ir.convenience.get_const_tensor(cache) if cache else None
    return 0 if tensor is None else tensor.shape.numpy()[0]


def _can_be_stored(rope: Rope, count: int) -> bool:
    return (rope.schedule.threshold or count) >= count and count * rope.layout.pairs <= MAX_STORED


def _is_mended_in_place(rotation: Rotation, repair: Repair) -> bool:
    """Whether new attributes and stored tables make a fused operator right."""
    name = operator(rotation.node)
    rope = repair.rope
    if name == GROUP_QUERY_ATTENTION:
        return True
    if rope is None or name not in fused.ROTARY_OPERATORS or rope.layout.pairing not in ("half", "adjacent"):
        return False
    is_alone = (
        rotation.region is not None
        and len(rotation.region.nodes) == 1
        and rotation.pattern.head_dim == rope.layout.head_dim
    )
    looks_up = bool(fused.position_inputs(rotation.node)) and rope.axis_count == (
        3 if name == fused.MULTIMODAL_ROTARY else 1
    )
    return is_alone and (repair.keeps_tables or (looks_up and _can_be_stored(rope, repair.count)))
