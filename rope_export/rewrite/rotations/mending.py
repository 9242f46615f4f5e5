"""Replaces a wrong RoPE by the model's. The weights stay as they are.

A fused operator is mended in place where that is enough (`fused_operators`). Any other rotation is replaced
whole (`plain_rotations`).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from rope_export.core.rope import Rope
from rope_export.core.targets import Target
from rope_export.detect.rotations.search import Rotation
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.rewrite.rotations.fused_operators import OperatorMender, is_mended_in_place, stop_rotating
from rope_export.rewrite.rotations.missing_rotation import idle_rotation, place_for_rotation
from rope_export.rewrite.rotations.plain_rotations import PlainMender, group_by_tables, remove_rotation
from rope_export.rewrite.rotations.positions import CannotMendError, Positions
from rope_export.rewrite.rotations.replacing import Place, Replacer, Tracer
from rope_export.runtimes.weightless.evaluator import Evaluation
from rope_export.verdict.findings import node_name


@dataclass(frozen=True)
class Repair:
    """Some rotations of the file, and the RoPE that they must have."""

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
    # Why the repair cannot be made, if that is known already.
    obstacle: str = ""


class MendRope(Rewrite):
    """Makes each repair, or reports why it cannot be made."""

    work = "Replacing the RoPE"

    def __init__(
        self,
        workspace: Workspace,
        repairs: Sequence[Repair],
        target: Target,
        max_position: int | None,
        tracer: Tracer,
    ) -> None:
        super().__init__(workspace)
        # Later rewrites fix the sizes, and fuse.
        plain = replace(target, static=False, fused=False, opset=workspace.file.model.opset_imports[""])
        self._replacer = Replacer(workspace.file, plain, max_position, tracer)
        self._repairs = repairs
        # For each new stored table, the name of the one whose place it takes.
        self._former_names: dict[ir.Value, str | None] = {}

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        result = super().call(model)
        # The old tables are gone by now, unless something else reads them, so their names may be free.
        for table, name in self._former_names.items():
            if not name or not table.is_initializer():
                continue
            if name not in ir.convenience.create_value_mapping(model.graph):
                table.name = name
        NameFixPass()(model)
        return result

    def rewrite(self, model: ir.Model) -> None:
        repairs = [self._with_room_to_rotate(repair) for repair in self._repairs]

        # Types and sizes are read before any repair changes the graph.
        probes = self.workspace.probes()
        places = _places_of(repairs, probes)
        positions = Positions(model, self.file.signature)
        operators = OperatorMender(self._replacer, positions, _nodes_of(repairs), probes, self._former_names)
        plain = PlainMender(self._replacer, positions)

        for repair in repairs:
            try:
                _mend(repair, places, operators, plain)
            except CannotMendError as error:
                self.observed.left_alone.append(f"{repair.where}: the RoPE cannot be replaced, since {error}")
            else:
                self.observed.changed.append(_describe_change(repair))

    def _with_room_to_rotate(self, repair: Repair) -> Repair:
        """Give each q and k that has no rotation an idle one, which is then replaced like any other."""
        if not repair.operands or repair.rope is None:
            return repair
        layout = repair.rope.layout
        probes = self.workspace.probes()
        try:
            arrangements = dict(place_for_rotation(operand, layout, probes) for operand in repair.operands)
        except CannotMendError as error:
            return replace(repair, obstacle=str(error))
        rotations = [idle_rotation(x, arrangement, layout) for x, arrangement in arrangements.items()]
        return replace(repair, rotations=rotations)


def _places_of(repairs: Sequence[Repair], probes: Sequence[Evaluation]) -> dict[ir.Node, Place]:
    places = {}
    for repair in repairs:
        for rotation in repair.rotations:
            if rotation.core:
                places[rotation.core.node] = Place.of(rotation.core, probes)
    return places


def _nodes_of(repairs: Sequence[Repair]) -> list[ir.Node]:
    nodes: list[ir.Node] = []
    for repair in repairs:
        nodes.extend(rotation.node for rotation in repair.rotations)
        nodes.extend(repair.attentions)
    return nodes


def _mend(
    repair: Repair, places: dict[ir.Node, Place], operators: OperatorMender, plain: PlainMender
) -> None:
    """Make one repair, or raise CannotMendError."""
    if repair.obstacle:
        raise CannotMendError(repair.obstacle)
    rope = repair.rope

    in_place = [
        rotation.node
        for rotation in repair.rotations
        if is_mended_in_place(rotation, rope, repair.count, repair.keeps_tables)
    ]
    others = [rotation for rotation in repair.rotations if rotation.node not in in_place]
    for rotation in others:
        if rotation.core is None:
            raise CannotMendError(f"rope-export cannot rebuild the layout of {node_name(rotation.node)}")
    replaced = [places[rotation.node] for rotation in others]

    if rope is None:
        for node in in_place:
            stop_rotating(node)
        for place in replaced:
            remove_rotation(place)
        return

    # Grouping may refuse the repair, so it comes before any change.
    groups = group_by_tables(replaced, rope)
    for node in (*in_place, *repair.attentions):
        operators.mend(
            node, rope, repair.count, keeps_tables=repair.keeps_tables, keeps_positions=repair.keeps_positions
        )
    for group in groups:
        plain.mend(group, rope, repair.count)


def _describe_change(repair: Repair) -> str:
    if repair.fault:
        return f"{repair.where} got the model's RoPE. The fault was: {repair.fault}"
    return f"{repair.where} got lookup tables, with both sets of frequencies"
