"""Finds the positions behind a rotation's tables, and reads off each pair's axis and frequency."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import FP32
from rope_export.core.errors import RunError
from rope_export.core.float64 import ANGLE_ROUNDINGS, angles_of, phasors_of
from rope_export.core.rope import Kind, Rope
from rope_export.core.schedules import Fixed, frozen
from rope_export.detect.rotation import NotRopeError, RotationPattern
from rope_export.onnx_files.dataflow import SHAPE_READERS, upstream, value_inputs
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.reading import OpenModel
from rope_export.runtimes.cutting import Cut, Values

KINDS: dict[int, Kind] = {1: "sequence", 2: "axial", 3: "mrope"}
# Powers of two, by which fp32 multiplies exactly. Each step refines the last one's estimate.
TEXT_STEPS = (1, 16, 256, 4096, 65536)
IMAGE_STEPS = (1, 16, 256, 8192)
FRACTIONAL_STEPS = (2**-8, 2**-4, 1, 16)
# Beyond the first, these inputs say where elements go, not what they are.
ARRANGING = ("Reshape", "Expand", "Slice", "Split", "Unsqueeze", "Squeeze", "Tile")


@dataclass(frozen=True)
class FittedRope:
    rope: Rope
    positions: ir.Value
    axes_last: bool
    integer: bool

    def coordinates(self, values: Values, rows: int) -> np.ndarray:
        """`[axes, batch or 1, tokens]`."""
        positions, count = values[self.positions].astype(np.float64), self.rope.axis_count
        by_axis = positions.reshape(-1, count).T if self.axes_last else positions
        return by_axis.reshape(count, -1, rows)

    def phasors(self, values: Values, rows: int) -> np.ndarray:
        return phasors_of(self.rope, angles_of(self.rope, self.coordinates(values, rows), 1))


def table_cone(tables: tuple[ir.Value, ...]) -> list[ir.Value]:
    """The values that the tables are made from, back to the graph's inputs and to shapes."""
    nodes = upstream(tables, inputs_of=value_inputs)
    inputs = (value for node in nodes for value in value_inputs(node) if value.is_graph_input())
    return list(dict.fromkeys([*inputs, *(value for node in nodes for value in node.outputs if value.name)]))


def fit_rope(source: OpenModel, rotation: RotationPattern, probes: list[Values]) -> FittedRope | None:
    """None if no value of the graph acts as the positions of a RoPE with fixed frequencies."""
    tables = tuple({columns.table: None for columns in (*rotation.cos, *rotation.sin)})
    cone = [value for value in table_cone(tables) if value not in tables]
    first = probes[0]
    batch, rows, _ = rotation.phasors(first).shape
    # Integers nearest the tables come first, past any offset. Then fractions, before any factor.
    integers = [value for value in reversed(cone) if first[value].dtype.kind == "i"]
    for positions in integers + [value for value in cone if first[value].dtype == np.float32]:
        for count, axes_last in _arrangements(first[positions], batch, rows):
            if _alone_decides(positions, tables):
                try:
                    fitted = _fit(source, rotation, tables, positions, count, axes_last, first)
                except (RunError, NotRopeError):
                    continue
                if all(_reproduces(fitted, rotation, values) for values in probes):
                    return fitted
    return None


def _arrangements(positions: np.ndarray, batch: int, rows: int) -> Iterator[tuple[int, bool]]:
    shape = [length for length in positions.shape if length > 1]
    for count in KINDS:
        for axes_last in (False, True)[: min(count, 2)]:
            for token_shape in ([batch, rows], [rows])[: min(batch, 2)]:
                wanted = [*token_shape, count] if axes_last else [count, *token_shape]
                if shape == [length for length in wanted if length > 1]:
                    yield count, axes_last


def _alone_decides(positions: ir.Value, tables: tuple[ir.Value, ...]) -> bool:
    """Dynamic and longrope also read the length, and would pass for fixed on either side of a threshold."""

    def elements(node: ir.Node) -> list[ir.Value]:
        inputs = value_inputs(node)
        if operator(node) == "ScatterND":
            return inputs[::2]
        return inputs[
            : 0 if operator(node) == "ConstantOfShape" else 1 if operator(node) in ARRANGING else None
        ]

    nodes = upstream(tables, [positions], elements)
    read = {value for node in nodes for value in elements(node)}
    others = any(value.is_graph_input() for value in read - {positions})
    sized = any(operator(node) in (*SHAPE_READERS, "If", "ReduceMax") for node in nodes)
    return positions in read and not others and not sized


def _fit(
    source: OpenModel,
    rotation: RotationPattern,
    tables: tuple[ir.Value, ...],
    positions: ir.Value,
    count: int,
    axes_last: bool,
    seen: Values,
) -> FittedRope:
    shapes = (
        node.outputs[0]
        for node in upstream(tables, [positions], value_inputs)
        if operator(node) in SHAPE_READERS
    )
    given = {value: seen[value] for value in (positions, *shapes)}
    given |= {value: seen[value] for value in table_cone(tables) if value.is_graph_input()}
    cut, example = Cut(source, given, tables), seen[positions]
    integer = example.dtype.kind == "i"
    steps = FRACTIONAL_STEPS if not integer else IMAGE_STEPS if count == 2 else TEXT_STEPS

    def respond(by_axis: np.ndarray) -> Values:
        array = (by_axis.T if axes_last else by_axis).reshape(example.shape).astype(example.dtype)
        return cut.run(given | {positions: array})[0] | {positions: array}

    estimates = np.zeros((count, rotation.layout.pairs))
    for axis, step in ((axis, step) for axis in range(count) for step in steps):
        on_one_axis = np.outer(np.arange(count) == axis, np.full(example.size // count, step))
        phasors = rotation.phasors(respond(on_one_axis))[0, 0]
        estimates[axis] += np.angle(phasors * np.exp(-1j * estimates[axis] * step)) / step
    axes = np.abs(estimates).argmax(axis=0)
    frequencies = estimates[axes, np.arange(len(axes))].astype(np.float32).astype(np.float64)
    amplitude = float(np.abs(rotation.phasors(respond(np.zeros((count, example.size // count))))).mean())
    if not np.isfinite([*frequencies, amplitude]).all() or not frequencies.any():
        raise NotRopeError
    rope = Rope(KINDS[count], Fixed(frozen(frequencies)), tuple(axes.tolist()), rotation.layout, amplitude)
    fitted, random = FittedRope(rope, positions, axes_last, integer), np.random.default_rng(0)
    for reach in (*steps[1:], *[steps[-1]] * 4):
        if not _reproduces(
            fitted, rotation, respond(random.uniform(0, 2 * reach, (count, example.size // count)))
        ):
            raise NotRopeError
    return fitted


def _reproduces(fitted: FittedRope, rotation: RotationPattern, values: Values) -> bool:
    actual = rotation.phasors(values)
    rope, rows = fitted.rope, actual.shape[1]
    if values[fitted.positions].size not in (rope.axis_count * rows, rope.axis_count * rows * len(actual)):
        return False
    radians = np.abs(angles_of(rope, fitted.coordinates(values, rows), 1).radians)
    budget = rope.amplitude * (ANGLE_ROUNDINGS * FP32.roundoff * radians + 12 * rotation.unit)
    return bool((np.abs(actual - fitted.phasors(values, rows)) <= budget).all())
