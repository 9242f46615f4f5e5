"""Mends a fused operator, such as RotaryEmbedding or GroupQueryAttention, by new inputs and attributes."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from rope_export.core.layouts import Layout
from rope_export.core.rope import Rope
from rope_export.detect.probes import probe_that_runs
from rope_export.detect.rotations import fused
from rope_export.detect.rotations.search import Rotation
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION
from rope_export.rewrite.rewiring import set_input
from rope_export.rewrite.rotations.positions import POSITION_TYPE, Positions
from rope_export.rewrite.rotations.replacing import Replacer, Tables
from rope_export.runtimes.weightless.evaluator import Evaluation

# Past this many entries, a table is made by lookups at each step instead of being stored.
MAX_STORED = 2**26


class OperatorMender:
    """Gives fused operators the model's tables, positions and pairing. Equal tables are made only once."""

    def __init__(
        self,
        replacer: Replacer,
        positions: Positions,
        nodes: Iterable[ir.Node],
        probes: Sequence[Evaluation],
        former_names: dict[ir.Value, str | None],
    ) -> None:
        """Read the operators' types and tables, before the graph changes.

        Args:
            replacer: Makes lookup tables.
            positions: Makes the right positions.
            nodes: The nodes that may be mended later. Those that are not fused operators are ignored.
            probes: Evaluations of the graph as it is now.
            former_names: Receives each new stored table, with the name of the one that it replaces.
        """
        self._replacer = replacer
        self._positions = positions
        self._former_names = former_names
        self._types = {
            node: ir.DataType(probe_that_runs(node, probes).type(node.inputs[0]).dtype)
            for node in nodes
            if operator(node) in fused.SLOTS and node.inputs[0]
        }
        self._former_rows = {node: _stored_rows(node) for node in self._types}
        self._stored: dict[Hashable, Tables] = {}
        self._looked_up: dict[Hashable, Tables] = {}

    def mend(self, node: ir.Node, rope: Rope, count: int, keeps_tables: bool, keeps_positions: bool) -> None:
        """Make the operator apply `rope` at `count` positions, keeping the inputs that are right."""
        slots = fused.SLOTS[operator(node)]
        inputs = {} if keeps_positions else self._position_inputs(node, rope)

        if not keeps_tables:
            if _can_be_stored(rope, count):
                # A table is never made shorter than it was.
                tables = self._stored_tables(node, rope, max(count, self._former_rows[node]))
            else:
                total = inputs.get(fused.TOTAL_LENGTH, node.inputs[fused.TOTAL_LENGTH])
                assert total is not None
                tables = self._tables_up_to(total, node, rope, count)
            inputs[slots.cos], inputs[slots.sin] = tables

        for slot, value in inputs.items():
            set_input(node, slot, value)
        _set_attributes(node, rope.layout, keeps_tables)

    def _position_inputs(self, node: ir.Node, rope: Rope) -> dict[int, ir.Value]:
        """Return new values, by their slot, for the inputs that give the operator its positions."""
        slots = fused.SLOTS[operator(node)]
        inputs: dict[int, ir.Value] = {}
        if operator(node) == GROUP_QUERY_ATTENTION:
            inputs[fused.LAST_INDEX], inputs[fused.TOTAL_LENGTH] = self._positions.lengths
        if input_at(node, slots.positions):
            editor = Editor(node)
            x = node.inputs[0]
            assert x is not None
            batch = editor.op("Concat", editor.length(x, 0), [1], axis=0)
            inputs[slots.positions] = editor.op("Expand", self._positions.for_rope(rope), batch)
        return inputs

    def _stored_tables(self, node: ir.Node, rope: Rope, rows: int) -> Tables:
        """Return cos and sin as initializers. They are made in float64, and rounded once."""
        dtype = self._types[node]
        key = rope.schedule, rope.amplitude, dtype, rows
        if key not in self._stored:
            slots = fused.SLOTS[operator(node)]
            angles = np.outer(np.arange(rows), rope.schedule.at(1))
            cos = self._store("cos", rope.amplitude * np.cos(angles), dtype, input_at(node, slots.cos))
            sin = self._store("sin", rope.amplitude * np.sin(angles), dtype, input_at(node, slots.sin))
            self._stored[key] = cos, sin
        return self._stored[key]

    def _store(self, kind: str, array: np.ndarray, dtype: ir.DataType, former: ir.Value | None) -> ir.Value:
        """Add an initializer that is to take the place of `former`."""
        graph = self._replacer.file.model.graph
        name = f"rope_export.{kind}.{len(graph.initializers)}"
        table = ir.val(name, dtype, list(array.shape), const_value=ir.tensor(array.astype(dtype.numpy())))
        graph.register_initializer(table)
        self._former_names[table] = former.name if former else None
        return table

    def _tables_up_to(self, total: ir.Value, node: ir.Node, rope: Rope, count: int) -> Tables:
        """Return tables with a row for each position below `total`, and the frequencies of that length."""
        dtype = self._types[node]
        key = rope, total, node.graph, dtype
        if key not in self._looked_up:
            editor = Editor(node)
            length = editor.op("Squeeze", editor.op("Cast", total, to=ir.DataType.INT64))
            positions = editor.op("Unsqueeze", editor.op("Range", 0, length, 1), [0])
            positions_type = (1, "tokens"), POSITION_TYPE
            target = replace(self._replacer.target, fused=True)
            cos, sin = self._replacer.look_up(editor, rope, target, positions, positions_type, dtype, count)
            self._looked_up[key] = editor.op("Squeeze", cos, [0]), editor.op("Squeeze", sin, [0])
        return self._looked_up[key]


def is_mended_in_place(rotation: Rotation, rope: Rope | None, count: int, keeps_tables: bool) -> bool:
    """Tell whether the rotation is a fused operator that new attributes and tables can make right.

    Args:
        rotation: The file's rotation.
        rope: The RoPE that it must have, or None if it must not rotate.
        count: The positions that its tables must have.
        keeps_tables: Whether its tables are right already.
    """
    name = operator(rotation.node)
    if name == GROUP_QUERY_ATTENTION:
        return True
    if rope is None or name not in fused.ROTARY_OPERATORS or rope.layout.pairing not in ("half", "adjacent"):
        return False

    is_alone = (
        rotation.region is not None
        and len(rotation.region.nodes) == 1
        and rotation.pattern.head_dim == rope.layout.head_dim
    )
    operator_axes = 3 if name == fused.MULTIMODAL_ROTARY else 1
    looks_up = bool(fused.position_inputs(rotation.node)) and rope.axis_count == operator_axes
    return is_alone and (keeps_tables or (looks_up and _can_be_stored(rope, count)))


def stop_rotating(attention: ir.Node) -> None:
    """Turn off a GroupQueryAttention's rotation, and take away its tables and positions."""
    slots = fused.SLOTS[GROUP_QUERY_ATTENTION]
    attention.attributes["do_rotary"] = ir.AttrInt64("do_rotary", 0)
    for slot in (slots.cos, slots.sin, slots.positions):
        if slot < len(attention.inputs):
            attention.replace_input_with(slot, None)


def _set_attributes(node: ir.Node, layout: Layout, keeps_tables: bool) -> None:
    attributes = {fused.SLOTS[operator(node)].interleaved: int(layout.pairing != "half")}
    if operator(node) == GROUP_QUERY_ATTENTION:
        attributes["do_rotary"] = 1
    elif not keeps_tables:
        is_partial = layout.width < layout.head_dim
        if is_partial or node.attributes.get_int("rotary_embedding_dim"):
            attributes["rotary_embedding_dim"] = layout.width
    node.attributes.update({name: ir.AttrInt64(name, value) for name, value in attributes.items()})


def _stored_rows(node: ir.Node) -> int:
    """Return the number of rows in the operator's tables, or 0 if they are not constants."""
    cache = input_at(node, fused.SLOTS[operator(node)].cos)
    tensor = ir.convenience.get_const_tensor(cache) if cache else None
    return 0 if tensor is None else tensor.shape.numpy()[0]


def _can_be_stored(rope: Rope, count: int) -> bool:
    """Tell whether one set of frequencies serves all the positions, in a table that is small enough."""
    threshold = rope.schedule.threshold
    if threshold and threshold < count:
        return False
    return count * rope.layout.pairs <= MAX_STORED
