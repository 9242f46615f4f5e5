"""Finds the boundaries of a cut: the lengths at which its behaviour may change, such as a window's end.

Each constant that the cut sets against a size or a position gives one. The number on the other side is
evaluated at a short and a longer step, and extrapolated to the length at which it reaches the constant.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.detect.attention.cuts import Cut, Slot
from rope_export.detect.rotations import fused
from rope_export.onnx_files.dataflow import TRIGONOMETRY
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.runtimes.weightless.evaluator import Evaluation, PartialEvaluator, UnknownError

COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
# With these, a constant is in the units of the other operand.
ARITHMETIC = (*COMPARISONS, "Min", "Max", "Clip", "Mod", "Div", "Add", "Sub", "Sum", "BitwiseAnd", "Range")
# With these, it counts along an axis of the first input. Each has the inputs that do so.
INDEXING = {"Slice": (1, 2), "Trilu": (1,), "Pad": (1,), "Split": (1,), "TopK": (1,)}
LOOKUPS = ("Gather", "GatherElements", "GatherND", "ScatterND", "ScatterElements")
WINDOW_ATTRIBUTES = ("local_window_size", "left_window_size", "right_window_size", "sparse_block_size")
# The largest whole number up to which each narrow type holds them all.
EXACT_UP_TO = {
    ir.DataType.INT8: 127,
    ir.DataType.UINT8: 255,
    ir.DataType.INT16: 2**15 - 1,
    ir.DataType.UINT16: 2**16 - 1,
    ir.DataType.FLOAT16: 2048,
    ir.DataType.BFLOAT16: 256,
}
# Growth is measured from a short step to one that is this much longer.
SHORT = 3
LONGER = 64
# A constant with more distinct numbers than this is taken for a stored range.
FEW_NUMBERS = 16
# Outside a comparison, 0 and 1 are plain arithmetic and mark no length.
SMALLEST_LENGTH = 2
LARGEST_LENGTH = 2**62


class Route(Enum):
    """A way to make a number in the graph grow."""

    POSITIONS = auto()
    PAST = auto()
    PROMPT = auto()


@dataclass(frozen=True)
class Boundary:
    # The length at which each route reaches it. On a grid that is a side.
    lengths: tuple[tuple[Route, int], ...]
    # Whether only that very length may differ, and whether the behaviour repeats with that period.
    is_point: bool = False
    repeats: bool = False
    # The constant that it comes from.
    slot: Slot | None = None

    @classmethod
    def of_sequence(cls, length: int) -> "Boundary":
        return cls(((Route.PAST, length), (Route.PROMPT, length)))


class Growth(NamedTuple):
    """How a number grows along a route: its value at the short step, and its gain for each unit of length."""

    start: float
    slope: float


class BoundaryFinder:
    """Finds the boundaries of cuts. Its methods raise RunError if a number cannot be evaluated."""

    def __init__(self, evaluator: PartialEvaluator, count: int) -> None:
        """Prepare a short step, and a longer one on each route, within the first `count` positions."""
        self._flow = evaluator.flow
        signature = evaluator.feeder.signature
        is_grid = signature.two_dimensional
        size = signature.fitted(Size(SHORT**2, (SHORT, SHORT)) if is_grid else Size(SHORT))
        past = signature.least_past
        start = Step(size, past=past)
        self._start = evaluator.at(start)

        room = min(count, signature.capacity or count) - size.longest_side
        extra = min(LONGER, room)
        # Each route has a longer step, and the length that this adds. The cheapest route comes first.
        longer: dict[Route, tuple[Evaluation, int]] = {}
        if signature.takes_positions:
            shift = min(LONGER, count - size.longest_side)
            shifted = replace(start, positions=start.positions_on(3) + shift)
            longer[Route.POSITIONS] = evaluator.at(shifted), shifted.length - start.length
        if signature.decodes and not signature.needs_full_past:
            longer[Route.PAST] = evaluator.at(replace(start, past=max(extra, 0))), extra
        side = size.longest_side + extra
        prompt = signature.fitted(Size(side * SHORT, (side, SHORT)) if is_grid else Size(side))
        longer[Route.PROMPT] = (
            evaluator.at(replace(start, size=prompt)),
            prompt.longest_side - size.longest_side,
        )
        self._longer = {route: (probe, added) for route, (probe, added) in longer.items() if added > 0}

        # A grid can grow along its other side too.
        wider = signature.fitted(Size(side * SHORT, (SHORT, side)))
        self._wider = evaluator.at(replace(start, size=wider)) if is_grid else None

    def boundaries(self, cut: Cut, swept: Collection[ir.Value]) -> list[Boundary]:
        """Return the boundaries of a cut that some route reaches.

        Args:
            cut: The layer.
            swept: The tables that were compared at every position, whose own constants need no trial.
        """
        boundaries = []
        for node in cut.behind(cut.outputs, swept):
            boundaries += [boundary for boundary in self._of_node(node) if boundary.lengths]
        return boundaries

    def table_routes(self, cut: Cut, swept: Collection[ir.Value], inside: Collection[ir.Node]) -> set[Route]:
        """Return the cheapest route through each table that was not swept. Any of its rows may be wrong.

        Args:
            cut: The layer.
            swept: The tables that were compared at every position.
            inside: The fused operators whose own lookups were compared at every position.
        """
        routes = set()
        for node in cut.behind(cut.outputs, swept):
            is_fused_rotation = fused.rotates_inside(node) or operator(node) in fused.ROTARY_OPERATORS
            if is_fused_rotation and node not in inside:
                routes.add(self._fused_route(node))
            for index in self._table_indices(node):
                if route := self._cheapest_route(index):
                    routes.add(route)
        return routes

    def _fused_route(self, node: ir.Node) -> Route:
        """Return the cheapest route through the tables of a fused operator."""
        slots = fused.SLOTS.get(operator(node))
        positions = input_at(node, slots.positions) if slots else None
        if positions is None:
            return Route.PAST
        return self._cheapest_route(positions) or Route.PAST

    def _cheapest_route(self, value: ir.Value) -> Route | None:
        return next(iter(self._growth(value)), None)

    def _table_indices(self, node: ir.Node) -> list[ir.Value]:
        """Return the inputs that choose which rows of a table the node computes or looks up."""
        name = operator(node)
        flow = self._flow
        if name in TRIGONOMETRY:
            return [value for value in node.inputs if value and value not in flow.content]
        if name in ("Slice", *LOOKUPS) and node.inputs[0] not in flow.dependent:
            return [value for value in node.inputs if value in flow.dependent and value not in flow.content]
        return []

    def _of_node(self, node: ir.Node) -> Iterator[Boundary]:
        """Yield the boundaries that one node sets, by a window, a narrow type or a constant operand."""
        name = operator(node)
        flow = self._flow
        for attribute in WINDOW_ATTRIBUTES:
            window = node.attributes.get_int(attribute, 0)
            if window > 0:
                yield Boundary.of_sequence(window)

        # These inputs follow the sizes or the positions.
        variables = [value for value in node.inputs if value in flow.dependent and value not in flow.content]
        if name == "Cast" and variables:
            limit = EXACT_UP_TO.get(ir.DataType(node.attributes.get_int("to", 0)))
            if limit:
                yield self._where_it_reaches(limit, self._growth(variables[0]))

        constants = [
            index for index, value in enumerate(node.inputs) if value and value not in flow.dependent
        ]
        if name in ARITHMETIC and variables and node.outputs[0] not in flow.content:
            yield from self._of_arithmetic(node, variables[0], constants)
        elif (name in INDEXING or name in LOOKUPS) and node.inputs[0] in flow.dependent:
            yield from self._of_indexing(node, constants)

    def _of_arithmetic(self, node: ir.Node, variable: ir.Value, constants: list[int]) -> Iterator[Boundary]:
        """Yield where the variable reaches each number in the inputs at the indices `constants`."""
        name = operator(node)
        least = 0 if name in COMPARISONS else SMALLEST_LENGTH
        for index in constants:
            for number in self._numbers(node, index, least):
                boundary = self._where_it_reaches(number, self._growth(variable))
                yield replace(boundary, is_point=name == "Equal", repeats=name == "Mod", slot=(node, index))

    def _of_indexing(self, node: ir.Node, constants: list[int]) -> Iterator[Boundary]:
        """Yield where the indexed axis reaches each number in the inputs at the indices `constants`."""
        counting_inputs = INDEXING.get(operator(node), (1,))
        for index in set(constants) & set(counting_inputs):
            for number in self._numbers(node, index, SMALLEST_LENGTH):
                boundary = self._where_it_reaches(number, self._axis_growth(node))
                yield replace(boundary, slot=(node, index))

    def _numbers(self, node: ir.Node, index: int, least: int) -> list[float]:
        """Return the distinct magnitudes in a constant input that are positive and at least `least`."""
        value = node.inputs[index]
        assert value is not None
        array = np.abs(self._start.value(value).astype(np.float64)).ravel()
        numbers = np.unique(array[np.isfinite(array)])
        if len(numbers) > FEW_NUMBERS:
            # Of a stored range, only the end is a boundary.
            numbers = numbers[-1:]
        return [number for number in numbers.tolist() if number >= least and number > 0]

    def _where_it_reaches(self, number: float, growths: dict[Route, Growth]) -> Boundary:
        """Return the length on each route at which a growing number reaches `number`."""
        short_length = self._start.step.length
        lengths = []
        for route, growth in growths.items():
            length = short_length + (number - growth.start) / growth.slope
            lengths.append((route, math.ceil(min(length, LARGEST_LENGTH))))
        return Boundary(tuple(lengths))

    def _growth(self, value: ir.Value) -> dict[Route, Growth]:
        """Return the growth of the value's largest element, for each route on which it grows."""
        # In a shape, a fixed axis may be longer at first than the one that grows.
        is_shape = operator(value.producer()) in ("Shape", "Concat") and len(self._start.shape(value)) == 1

        def largest(evaluation: Evaluation) -> np.ndarray:
            numbers = np.abs(evaluation.value(value).astype(np.float64))
            if is_shape and numbers.shape == self._start.shape(value):
                return numbers
            return numbers.max(initial=0)

        return self._growth_of(largest)

    def _axis_growth(self, node: ir.Node) -> dict[Route, Growth]:
        """Return the growth of the axes along which the node counts, for each route on which one grows."""
        data = node.inputs[0]
        assert data is not None
        axes = self._indexed_axes(node)

        def lengths(evaluation: Evaluation) -> np.ndarray:
            # Only the length of a cache is ever left open by the inference.
            shape = evaluation.type(data).shape or (None,)
            known = np.array([evaluation.step.total if length is None else length for length in shape], float)
            return known[axes] if axes and len(shape) > 1 else known

        return self._growth_of(lengths)

    def _indexed_axes(self, node: ir.Node) -> list[int] | None:
        """Return the axes along which the node counts, or None if it may be any."""
        if operator(node) in ("Gather", "Split"):
            return [node.attributes.get_int("axis", 0)]
        axes = input_at(node, 3) if operator(node) == "Slice" else None
        return self._start.value(axes).tolist() if axes else None

    def _growth_of(self, measure: Callable[[Evaluation], np.ndarray]) -> dict[Route, Growth]:
        """Return, for each route on which any measured number grows, the growth of the fastest."""
        growths = {}
        starts = np.atleast_1d(measure(self._start))
        for route, (evaluation, added) in self._longer.items():
            probes = [evaluation]
            if self._wider and route is Route.PROMPT:
                probes.append(self._wider)
            try:
                ends = np.max([np.atleast_1d(measure(probe)) for probe in probes], axis=0)
            except UnknownError:
                raise
            except RunError:  # The file does not take this route, as where it cuts its tables to the length.
                continue

            # A mask may hold infinities, whose difference is no growth.
            with np.errstate(invalid="ignore"):
                slopes = (ends - starts) / added
            if np.isfinite(slopes).all() and slopes.max(initial=0) > 0:
                growths[route] = Growth(float(starts[slopes.argmax()]), float(slopes.max()))
        return growths
