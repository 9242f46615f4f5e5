"""Describes a rotation's tables: what they are made from, how finely they are kept, and when two are equal.

A table is a value that holds cos or sin. Its cone is the nodes that compute it.
"""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import FP32, roundoff
from rope_export.core.errors import RequestError, RunError
from rope_export.detect.rotations import fused
from rope_export.detect.rotations.regions import MOVES, VIEWS
from rope_export.onnx_files.dataflow import SHAPE_READERS, TRIGONOMETRY, upstream, value_inputs
from rope_export.onnx_files.nodes import operator, subgraphs
from rope_export.onnx_files.operator_groups import HALF_TYPE_NAMES, QUANTIZERS
from rope_export.runtimes.weightless.evaluator import Evaluation
from rope_export.runtimes.weightless.operators import form_of

# These add no rounding error, apart from the casts and the dequantizers among them.
EXACT = (*VIEWS, *MOVES, "Neg", "If")
# Three lookups that are joined have this many roundings. More are no way to keep a table.
MAX_ROUNDINGS = 16
# This is the error of 7 bits, as a share of the amplitude. A coarser table is not excused.
MAX_QUANTIZATION_ERROR = 2**-7


@dataclass(frozen=True)
class Table:
    value: ir.Value
    # The fused operator that picks its rows, if any does.
    lookup: ir.Node | None = None

    @property
    def sources(self) -> list[ir.Value]:
        """The stored or computed table, and the inputs that pick its rows."""
        if self.lookup is None:
            return [self.value]
        return [self.value, *fused.position_inputs(self.lookup)]

    def array(self, evaluation: Evaluation) -> np.ndarray:
        """Return the rows that the rotation reads in this evaluation."""
        whole = evaluation.value(self.value)
        return fused.rows(self.lookup, whole, evaluation) if self.lookup else whole

    def shape(self, evaluation: Evaluation) -> tuple[int, ...]:
        """Return the shape of `array`, without computing the table."""
        whole = evaluation.shape(self.value)
        if self.lookup is None:
            return whole
        batch_and_tokens = fused.positions(self.lookup, evaluation).shape[-2:]
        return (*batch_and_tokens, whole[-1])


def fused_tables(node: ir.Node) -> tuple[Table, Table]:
    """Return the cos and the sin table of a fused operator."""
    cos, sin = fused.caches(node)
    lookup = node if fused.position_inputs(node) else None
    return Table(cos, lookup), Table(sin, lookup)


def unexpanded(value: ir.Value) -> ir.Value:
    """Return the value before any Expand. Rows that are only repeated, as for each head, need not be made."""
    node = value.producer()
    if node and operator(node) == "Expand" and node.inputs[0]:
        return unexpanded(node.inputs[0])
    return value


def cone(tables: Iterable[Table]) -> list[ir.Node]:
    """Return the nodes that make the tables, back to the graph's inputs and to shapes."""
    return upstream((value for table in tables for value in table.sources), inputs_of=value_inputs)


def cone_inputs(tables: Sequence[Table]) -> list[ir.Value]:
    """Return the inputs of the graph whose elements the tables depend on."""
    read = [value for table in tables for value in table.sources]
    read += [value for node in cone(tables) for value in value_inputs(node)]
    return [value for value in dict.fromkeys(read) if value.is_graph_input() and not value.is_initializer()]


def storage_error(table: Table, evaluation: Evaluation) -> tuple[float, float]:
    """Return the relative and the absolute error of the roundings and quantization after Sin and Cos."""
    values = {table.value}
    for step in upstream([table.value], inputs_of=_inputs_after_angles):
        values.update(_inputs_after_angles(step))

    roundoffs = []
    half_steps = [0.0]
    for value in values:
        node = value.producer()
        name = operator(node)
        if node is None or name not in EXACT or name in ("Cast", "CastLike"):
            dtype = _dtype(value, evaluation)
            unit = roundoff(dtype.numpy()) if dtype in HALF_TYPE_NAMES else FP32.roundoff
            if dtype.is_floating_point():
                roundings = 2 if name in TRIGONOMETRY else 1
                roundoffs += [unit] * roundings
        elif node.op_type == "DequantizeLinear" and node.inputs[1]:
            scale = evaluation.value(node.inputs[1])
            half_steps.append(float(np.abs(scale).max()) / 2)

    relative = min(sum(roundoffs), MAX_ROUNDINGS * max(roundoffs, default=0))
    absolute = min(sum(half_steps), MAX_QUANTIZATION_ERROR)
    return relative, absolute


def _inputs_after_angles(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that hold entries of a table, and not angles or indices."""
    name = operator(node)
    if name in TRIGONOMETRY:
        return []
    if name in MOVES:
        return list(filter(None, node.inputs[MOVES[name]]))
    return value_inputs(node)


def narrow_angles(nodes: Iterable[ir.Node], evaluation: Evaluation) -> tuple[str, ir.Node] | None:
    """Return the type and the node that round positions or angles on their way to these Sin or Cos nodes.

    The type is "quantized", or the name of a type of half precision. The result is None if no node does.
    """
    angles = [node.inputs[0] for node in nodes if operator(node) in TRIGONOMETRY and node.inputs[0]]
    for node in upstream(angles, inputs_of=value_inputs):
        if node.outputs[0] in evaluation.flow.dependent and operator(node) not in SHAPE_READERS:
            if operator(node) in QUANTIZERS:
                return "quantized", node
            if name := HALF_TYPE_NAMES.get(_dtype(node.outputs[0], evaluation)):
                return name, node
    return None


def _dtype(value: ir.Value, evaluation: Evaluation) -> ir.DataType:
    # A type that stays unknown earns the tables no allowance, so giving up makes the comparison stricter.
    with suppress(RunError):
        return ir.DataType(evaluation.type(value).dtype)
    return value.dtype or ir.DataType.UNDEFINED


class Fingerprints:
    """Gives equal keys to tables that are computed alike from equal numbers, such as each layer's copy."""

    def __init__(self, probes: Sequence[Evaluation]) -> None:
        self._probes = probes
        # Each distinct way to compute a value gets a number, and so does each value that is computed so.
        self._numbers = dict[Hashable, int]()
        self._of_value: dict[ir.Value, int] = {}

    def of(self, table: Table) -> Hashable:
        for node in upstream(table.sources, stop=self._of_value, inputs_of=value_inputs):
            inputs = tuple(map(self._number, value_inputs(node)))
            for index, value in enumerate(node.outputs):
                if not inputs:
                    key = self._leaf(value)
                elif subgraphs(node):
                    key = node, inputs, index
                else:
                    key = form_of(node), inputs, index
                self._of_value[value] = self._number_for(key)

        lookup_key = None
        if table.lookup:
            attributes = table.lookup.attributes
            sections = str(attributes.get("mrope_section"))
            layout = str(attributes.get("mrope_layout"))
            lookup_key = operator(table.lookup), sections, layout
        return lookup_key, tuple(map(self._number, table.sources))

    def _number_for(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _number(self, value: ir.Value) -> int:
        if value not in self._of_value:
            self._of_value[value] = self._number_for(self._leaf(value))
        return self._of_value[value]

    def _leaf(self, value: ir.Value) -> Hashable:
        """Return a key for a value with no inputs: a constant's bytes, or what a shape is at each probe."""
        if value.is_graph_input():
            return value
        probes = self._probes if operator(value.producer()) in SHAPE_READERS else self._probes[:1]
        arrays = [_value_or_none(probe, value) for probe in probes]
        if arrays[0] is None:
            return value
        return tuple(None if array is None else _digest(array) for array in arrays)


def _digest(array: np.ndarray) -> Hashable:
    return array.dtype, array.shape, hashlib.sha1(array.tobytes()).digest()


def _value_or_none(evaluation: Evaluation, value: ir.Value) -> np.ndarray | None:
    # A value that is unknown at the first probe equals no other. A later probe may lie past the file's end.
    with suppress(RunError, RequestError):
        return evaluation.value(value)
    return None
