"""Finds the value inside a graph that acts as the positions of a rotation's tables."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.core.float64 import Angles, angles_of, phasors_of
from rope_export.core.rope import Kind, Rope
from rope_export.core.schedules import Fixed, frozen
from rope_export.detect.sites import Detection, RopeSite
from rope_export.detect.tables.fitting import Allowance, fit
from rope_export.detect.tables.table import cone, cone_inputs
from rope_export.onnx_files.dataflow import SHAPE_READERS, upstream, value_inputs
from rope_export.onnx_files.nodes import operator
from rope_export.runtimes.weightless.evaluator import Evaluation

KINDS: dict[int, Kind] = {1: "sequence", 2: "axial", 3: "mrope"}
# Powers of two, by which fp32 multiplies exactly.
TEXT_STEPS = (1, 16, 256, 4096, 65536)
IMAGE_STEPS = (1, 16, 256, 8192)
FRACTIONAL_STEPS = (2**-8, 2**-4, 1, 16)
# Beyond the first, these inputs say where elements go, not what they are.
ARRANGING = ("Reshape", "Expand", "Slice", "Split", "Unsqueeze", "Squeeze", "Tile")


@dataclass(frozen=True)
class InnerPositions:
    rope: Rope
    value: ir.Value
    axes_last: bool
    integer: bool
    # That of `value`, where there are several tokens.
    token_axis: int = 0

    def coordinates(self, evaluation: Evaluation, rows: int) -> np.ndarray:
        """`[axes, batch or 1, tokens]`."""
        positions = evaluation.value(self.value).astype(np.float64)
        count = self.rope.axis_count
        by_axis = positions.reshape(-1, count).T if self.axes_last else positions
        return by_axis.reshape(count, -1, rows)

    def angles(self, evaluation: Evaluation, rows: int) -> Angles:
        return angles_of(self.rope, self.coordinates(evaluation, rows), 1)


def find_inner_positions(found: Detection, site: RopeSite) -> InnerPositions | None:
    """None if no value of the graph acts as the positions of a RoPE with fixed frequencies."""
    probes = list(filter(site.runs_in, found.probes))
    if not probes or site.pattern.layout is None:
        return None
    first = probes[0]
    tables = [value for table in site.tables for value in table.sources]
    values = [
        *cone_inputs(site.tables),
        *(value for node in cone(site.tables) for value in node.outputs if value.name),
    ]
    try:
        batch, rows, _ = site.phasors(first)[0].shape
        types = {value: first.type(value) for value in values if value.graph is found.evaluator.model.graph}
    except RunError:
        return None
    # Integers nearest the tables come first, past any offset. Then fractions, before any factor.
    integers = [
        value for value in reversed(types) if types[value].dtype in (ir.DataType.INT64, ir.DataType.INT32)
    ]
    for value in integers + [value for value in types if types[value].dtype == ir.DataType.FLOAT]:
        for count, axes_last in _arrangements(types[value].shape or (), batch, rows):
            try:
                inner = (
                    _fitted(found, site, first, value, count, axes_last)
                    if _alone_decides(value, tables)
                    else None
                )
                if inner and all(_reproduces(inner, site, probe) for probe in probes):
                    shape = types[value].shape or ()
                    return replace(inner, token_axis=shape.index(rows) if rows in shape else 0)
            except RunError:
                continue
    return None


def _arrangements(shape: tuple[int | None, ...], batch: int, rows: int) -> Iterator[tuple[int, bool]]:
    long = [length for length in shape if length != 1]
    for count in KINDS:
        for axes_last in (False, True)[: min(count, 2)]:
            for token_shape in ([batch, rows], [rows])[: min(batch, 2)]:
                wanted = [*token_shape, count] if axes_last else [count, *token_shape]
                if long == [length for length in wanted if length > 1]:
                    yield count, axes_last


def _alone_decides(positions: ir.Value, tables: list[ir.Value]) -> bool:
    """Dynamic and longrope also read the length, and would pass for fixed on either side of a threshold."""

    def elements(node: ir.Node) -> list[ir.Value]:
        inputs = value_inputs(node)
        name = operator(node)
        if name == "ScatterND":
            return inputs[::2]
        return [] if name == "ConstantOfShape" else inputs[:1] if name in ARRANGING else inputs

    nodes = upstream(tables, [positions], elements)
    read = {*tables, *(value for node in nodes for value in elements(node))}
    others = any(value.is_graph_input() for value in read - {positions})
    sized = any(operator(node) in (*SHAPE_READERS, "If", "ReduceMax") for node in nodes)
    return positions in read and not others and not sized


def _fitted(
    found: Detection, site: RopeSite, probe: Evaluation, value: ir.Value, count: int, axes_last: bool
) -> InnerPositions | None:
    example = probe.value(value)
    layout = site.pattern.layout
    integer = example.dtype.kind == "i"
    tokens = example.size // count
    steps = FRACTIONAL_STEPS if not integer else IMAGE_STEPS if count == 2 else TEXT_STEPS

    def at(by_axis: np.ndarray) -> Evaluation:
        array = (by_axis.T if axes_last else by_axis).reshape(example.shape).astype(example.dtype)
        return found.evaluator.at(probe.step, {value: array})

    points = np.array([np.zeros(count), *(step * axis for axis in np.eye(count) for step in steps)])
    phasors = np.array([site.phasors(at(np.outer(point, np.ones(tokens))))[0][0, 0] for point in points])
    measured = fit(points.T, phasors, Allowance())
    if measured is None or not measured.frequencies.any() or layout is None:
        return None
    schedule = Fixed(frozen(measured.frequencies.astype(np.float32).astype(np.float64)))
    rope = Rope(
        KINDS[count], schedule, tuple(measured.axes.tolist()), layout, float(np.abs(phasors[0]).mean())
    )
    inner = InnerPositions(rope, value, axes_last, integer)
    random = np.random.default_rng(0)
    trials = (at(random.uniform(0, 2 * reach, (count, tokens))) for reach in (*steps[1:], *[steps[-1]] * 4))
    return inner if all(_reproduces(inner, site, trial) for trial in trials) else None


def _reproduces(inner: InnerPositions, site: RopeSite, evaluation: Evaluation) -> bool:
    actual, second = site.phasors(evaluation)
    rope = inner.rope
    rows = actual.shape[1]
    if evaluation.value(inner.value).size not in (
        rope.axis_count * rows,
        rope.axis_count * rows * len(actual),
    ):
        return False
    angles = inner.angles(evaluation, rows)
    budget = 2 * site.allowance(evaluation).budget(angles, rope.amplitude)
    return all(
        (np.abs(array - phasors_of(rope, angles)) <= budget).all()
        for array in (actual, second)
        if array is not None
    )
