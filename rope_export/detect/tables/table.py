"""A rotation's tables: what they are made from, how finely they are kept, and when two are the same."""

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

EXACT = (*VIEWS, *MOVES, "Neg", "If")
# Those of three lookups that are joined. More roundings than this are no way to keep a table.
MAX_ROUNDINGS = 16
# That of 7 bits, as a share of the amplitude. A coarser table is not excused.
MAX_QUANTIZATION_ERROR = 2**-7


@dataclass(frozen=True)
class Table:
    value: ir.Value
    # The fused operator that picks its rows, if any does.
    lookup: ir.Node | None = None

    @property
    def sources(self) -> list[ir.Value]:
        return [self.value, *(fused.position_inputs(self.lookup) if self.lookup else ())]

    def array(self, evaluation: Evaluation) -> np.ndarray:
        whole = evaluation.value(self.value)
        return fused.rows(self.lookup, whole, evaluation) if self.lookup else whole

    def shape(self, evaluation: Evaluation) -> tuple[int, ...]:
        whole = evaluation.shape(self.value)
        return (*fused.positions(self.lookup, evaluation).shape[-2:], whole[-1]) if self.lookup else whole


def fused_tables(node: ir.Node) -> tuple[Table, Table]:
    cos, sin = (Table(cache, node if fused.position_inputs(node) else None) for cache in fused.caches(node))
    return cos, sin


def unexpanded(value: ir.Value) -> ir.Value:
    """Rows that are only repeated, as for each head, need not be made."""
    node = value.producer()
    return unexpanded(node.inputs[0]) if node and operator(node) == "Expand" and node.inputs[0] else value


def cone(tables: Iterable[Table]) -> list[ir.Node]:
    """The nodes that make the tables, back to the graph's inputs and to shapes."""
    return upstream((value for table in tables for value in table.sources), inputs_of=value_inputs)


def cone_inputs(tables: Sequence[Table]) -> list[ir.Value]:
    read = [*(value for table in tables for value in table.sources)]
    read += [value for node in cone(tables) for value in value_inputs(node)]
    return [value for value in dict.fromkeys(read) if value.is_graph_input() and not value.is_initializer()]


def storage_error(table: Table, evaluation: Evaluation) -> tuple[float, float]:
    """Relative and absolute: what the roundings and quantization steps after Sin and Cos can cost."""

    def elements(node: ir.Node) -> list[ir.Value]:
        name = operator(node)
        inputs = [] if name in TRIGONOMETRY else value_inputs(node)
        return list(filter(None, node.inputs[MOVES[name]])) if name in MOVES else inputs

    nodes = upstream([table.value], inputs_of=elements)
    rounded = {table.value, *(value for node in nodes for value in elements(node))}
    units = []
    steps = [0.0]
    for value in rounded:
        node = value.producer()
        if node is None or operator(node) not in EXACT or operator(node) in ("Cast", "CastLike"):
            dtype = _dtype(value, evaluation)
            unit = roundoff(dtype.numpy()) if dtype in HALF_TYPE_NAMES else FP32.roundoff
            if dtype.is_floating_point():
                units += [unit] * (2 if operator(node) in TRIGONOMETRY else 1)
        elif node.op_type == "DequantizeLinear" and node.inputs[1]:
            steps.append(float(np.abs(evaluation.value(node.inputs[1])).max()) / 2)
    relative = min(sum(units), MAX_ROUNDINGS * max(units, default=0))
    return relative, min(sum(steps), MAX_QUANTIZATION_ERROR)


def narrow_angles(nodes: Iterable[ir.Node], evaluation: Evaluation) -> tuple[str, ir.Node] | None:
    """The type and the node, if positions or angles are rounded on their way to these Sin or Cos nodes."""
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
    """Equal for tables that are computed alike from equal numbers, such as each layer's own copy."""

    def __init__(self, probes: Sequence[Evaluation]) -> None:
        self._probes = probes
        self._numbers = dict[Hashable, int]()
        self._of_value: dict[ir.Value, int] = {}

    def of(self, table: Table) -> Hashable:
        for node in upstream(table.sources, self._of_value, value_inputs):
            inputs = tuple(map(self._number, value_inputs(node)))
            for index, value in enumerate(node.outputs):
                key = (
                    self._leaf(value)
                    if not inputs
                    else (node if subgraphs(node) else form_of(node), inputs, index)
                )
                self._of_value[value] = self._numbers.setdefault(key, len(self._numbers))
        lookup = table.lookup
        counting = lookup and (
            operator(lookup),
            *(str(lookup.attributes.get(f"mrope_{key}")) for key in ("section", "layout")),
        )
        return counting, tuple(map(self._number, table.sources))

    def _number(self, value: ir.Value) -> int:
        if value not in self._of_value:
            self._of_value[value] = self._numbers.setdefault(self._leaf(value), len(self._numbers))
        return self._of_value[value]

    def _leaf(self, value: ir.Value) -> Hashable:
        """A constant by its bytes, and a shape by what it is at each probe."""
        if value.is_graph_input():
            return value
        probes = self._probes if operator(value.producer()) in SHAPE_READERS else self._probes[:1]
        arrays = [_value_or_none(probe, value) for probe in probes]
        if arrays[0] is None:
            return value
        return tuple(
            None if a is None else (a.dtype, a.shape, hashlib.sha1(a.tobytes()).digest()) for a in arrays
        )


def _value_or_none(evaluation: Evaluation, value: ir.Value) -> np.ndarray | None:
    # A value that is unknown at the first probe equals no other. A later probe may lie past the file's end.
    with suppress(RunError, RequestError):
        return evaluation.value(value)
    return None
