"""Finds the value inside a graph that acts as the positions of a rotation's tables.

Each candidate is overridden with chosen numbers. It is accepted if the tables then follow it with fixed
frequencies.
"""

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

# The kind of RoPE for each number of position axes.
KINDS: dict[int, Kind] = {1: "sequence", 2: "axial", 3: "mrope"}
# The frequencies are measured at these positions. They are powers of two, by which fp32 multiplies exactly.
TEXT_STEPS = (1, 16, 256, 4096, 65536)
IMAGE_STEPS = (1, 16, 256, 8192)
FRACTIONAL_STEPS = (2**-8, 2**-4, 1, 16)
# A fit is tried on random positions around each step but the first, and this many more times at the last.
EXTRA_TRIALS = 4
# Beyond the first, these inputs say where elements go, not what they are.
ARRANGING = ("Reshape", "Expand", "Slice", "Split", "Unsqueeze", "Squeeze", "Tile")


@dataclass(frozen=True)
class InnerPositions:
    """A value of the graph that holds the positions, and the RoPE that the tables make of it."""

    rope: Rope
    value: ir.Value
    # Whether `value` is `[..., tokens, axes]`, and not `[axes, ..., tokens]`.
    axes_last: bool
    integer: bool
    # The axis of `value` that counts the tokens, where there are several.
    token_axis: int = 0

    def coordinates(self, evaluation: Evaluation, rows: int) -> np.ndarray:
        """Return the positions as `[axes, batch or 1, tokens]`."""
        positions = evaluation.value(self.value).astype(np.float64)
        count = self.rope.axis_count
        by_axis = positions.reshape(-1, count).T if self.axes_last else positions
        return by_axis.reshape(count, -1, rows)

    def angles(self, evaluation: Evaluation, rows: int) -> Angles:
        return angles_of(self.rope, self.coordinates(evaluation, rows), 1)


def find_inner_positions(detection: Detection, site: RopeSite) -> InnerPositions | None:
    """Return the value that acts as the positions of a RoPE with fixed frequencies, if the graph has one."""
    probes = list(filter(site.runs_in, detection.probes))
    if not probes or site.pattern.layout is None:
        return None
    first = probes[0]
    sources = [value for table in site.tables for value in table.sources]
    values = cone_inputs(site.tables)
    for node in cone(site.tables):
        values += [value for value in node.outputs if value.name]
    main_graph = detection.evaluator.model.graph
    try:
        phasors, _ = site.phasors(first)
        types = {value: first.type(value) for value in values if value.graph is main_graph}
    except RunError:
        return None
    batch, rows, _ = phasors.shape

    # Integers nearest the tables come first, past any offset. Then come fractions, before any factor.
    integers = [
        value for value in reversed(types) if types[value].dtype in (ir.DataType.INT64, ir.DataType.INT32)
    ]
    fractions = [value for value in types if types[value].dtype == ir.DataType.FLOAT]
    for value in integers + fractions:
        shape = types[value].shape or ()
        for axis_count, axes_last in _arrangements(shape, batch, rows):
            try:
                if not _alone_decides(value, sources):
                    continue
                inner = _fitted(detection, site, first, value, axis_count, axes_last)
                if inner and all(_reproduces(inner, site, probe) for probe in probes):
                    return replace(inner, token_axis=shape.index(rows) if rows in shape else 0)
            except RunError:
                continue
    return None


def _arrangements(shape: tuple[int | None, ...], batch: int, rows: int) -> Iterator[tuple[int, bool]]:
    """Yield each way to read a shape as positions: the number of axes, and whether those come last."""
    long_lengths = [length for length in shape if length != 1]
    token_shapes = [[batch, rows], [rows]] if batch > 1 else [[batch, rows]]
    for axis_count in KINDS:
        placements = (False, True) if axis_count > 1 else (False,)
        for axes_last in placements:
            for token_shape in token_shapes:
                wanted = [*token_shape, axis_count] if axes_last else [axis_count, *token_shape]
                if long_lengths == [length for length in wanted if length > 1]:
                    yield axis_count, axes_last


def _alone_decides(positions: ir.Value, tables: list[ir.Value]) -> bool:
    """Tell whether the entries of the tables depend on these positions, and on no other input or size.

    Dynamic and longrope also read the length, and would pass for fixed on either side of a threshold.
    """
    nodes = upstream(tables, [positions], _element_inputs)
    read = set(tables)
    for node in nodes:
        read.update(_element_inputs(node))
    reads_other_input = any(value.is_graph_input() for value in read - {positions})
    reads_size = any(operator(node) in (*SHAPE_READERS, "If", "ReduceMax") for node in nodes)
    return positions in read and not reads_other_input and not reads_size


def _element_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that say what the elements of the result are, and not only where they go."""
    inputs = value_inputs(node)
    name = operator(node)
    if name == "ScatterND":
        # These are the data and the updates, without the indices between them.
        return inputs[::2]
    if name == "ConstantOfShape":
        return []
    return inputs[:1] if name in ARRANGING else inputs


def _fitted(
    detection: Detection, site: RopeSite, probe: Evaluation, value: ir.Value, axis_count: int, axes_last: bool
) -> InnerPositions | None:
    """Put chosen positions in the value's place, and return the RoPE that the tables then follow, if any."""
    example = probe.value(value)
    layout = site.pattern.layout
    is_integer = example.dtype.kind == "i"
    tokens = example.size // axis_count
    steps = _steps(is_integer, axis_count)

    def with_positions(by_axis: np.ndarray) -> Evaluation:
        arranged = by_axis.T if axes_last else by_axis
        array = arranged.reshape(example.shape).astype(example.dtype)
        return detection.evaluator.at(probe.step, {value: array})

    def phasors_at(point: np.ndarray) -> np.ndarray:
        every_token_there = np.outer(point, np.ones(tokens))
        phasors, _ = site.phasors(with_positions(every_token_there))
        return phasors[0, 0]

    # The frequencies are measured at the origin, and at each step along each axis.
    points = [np.zeros(axis_count)]
    for direction in np.eye(axis_count):
        points += [step * direction for step in steps]
    phasors = np.array([phasors_at(point) for point in points])
    measured = fit(np.array(points).T, phasors, Allowance())
    if measured is None or not measured.frequencies.any() or layout is None:
        return None

    schedule = Fixed(frozen(measured.frequencies.astype(np.float32).astype(np.float64)))
    amplitude = float(np.abs(phasors[0]).mean())
    rope = Rope(KINDS[axis_count], schedule, tuple(measured.axes.tolist()), layout, amplitude)
    inner = InnerPositions(rope, value, axes_last, is_integer)

    random = np.random.default_rng(0)
    for reach in steps[1:] + steps[-1:] * EXTRA_TRIALS:
        trial = with_positions(random.uniform(0, 2 * reach, (axis_count, tokens)))
        if not _reproduces(inner, site, trial):
            return None
    return inner


def _steps(is_integer: bool, axis_count: int) -> tuple[float, ...]:
    if not is_integer:
        return FRACTIONAL_STEPS
    return IMAGE_STEPS if axis_count == 2 else TEXT_STEPS


def _reproduces(inner: InnerPositions, site: RopeSite, evaluation: Evaluation) -> bool:
    """Tell whether the inner positions and their RoPE give the site's tables in this evaluation."""
    first, second = site.phasors(evaluation)
    rope = inner.rope
    batch, rows, _ = first.shape
    size_of_one_sequence = rope.axis_count * rows
    if evaluation.value(inner.value).size not in (size_of_one_sequence, batch * size_of_one_sequence):
        return False

    angles = inner.angles(evaluation, rows)
    budget = 2 * site.allowance(evaluation).budget(angles, rope.amplitude)
    expected = phasors_of(rope, angles)
    return all(
        (np.abs(actual - expected) <= budget).all() for actual in (first, second) if actual is not None
    )
