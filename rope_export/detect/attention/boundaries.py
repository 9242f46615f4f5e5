"""The lengths at which a cut may change: each constant that it sets against a size or a position."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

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
FEW_NUMBERS = 16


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


class BoundaryFinder:
    """Its methods raise RunError if a number that they need cannot be evaluated."""

    def __init__(self, evaluator: PartialEvaluator, count: int) -> None:
        self._flow = evaluator.flow
        signature = evaluator.feeder.signature
        self._is_grid = signature.two_dimensional
        size = signature.fitted(Size(SHORT**2, (SHORT, SHORT)) if self._is_grid else Size(SHORT))
        start = Step(size, past=(signature.fixed("past") or 0) if signature.needs_full_past else 0)
        self._start = evaluator.at(start)
        more = min(LONGER, min(count, signature.capacity or count) - size.longest_side)
        self._longer: dict[Route, tuple[Evaluation, int]] = {}
        if signature.takes_positions:
            shifted = replace(start, positions=start.positions_on(3) + min(LONGER, count - size.longest_side))
            self._longer[Route.POSITIONS] = evaluator.at(shifted), shifted.length - start.length
        if signature.decodes and not signature.needs_full_past:
            self._longer[Route.PAST] = evaluator.at(replace(start, past=max(more, 0))), more
        side = size.longest_side + more
        longer = signature.fitted(Size(side * SHORT, (side, SHORT)) if self._is_grid else Size(side))
        self._longer[Route.PROMPT] = (
            evaluator.at(replace(start, size=longer)),
            longer.longest_side - size.longest_side,
        )
        self._longer = {route: each for route, each in self._longer.items() if each[1] > 0}
        wider = signature.fitted(Size(side * SHORT, (SHORT, side)))
        self._wider = evaluator.at(replace(start, size=wider)) if self._is_grid else None

    def boundaries(self, cut: Cut, swept: Collection[ir.Value]) -> list[Boundary]:
        """`swept` are the tables that were compared at every position, whose own constants need no trial."""
        found = (boundary for node in cut.behind(cut.outputs, swept) for boundary in self._of_node(node))
        return [boundary for boundary in found if boundary.lengths]

    def table_routes(self, cut: Cut, swept: Collection[ir.Value], inside: Collection[ir.Node]) -> set[Route]:
        """Return the cheapest route through each table that was not swept. Any of its rows may be wrong."""
        routes = set()
        for node in cut.behind(cut.outputs, swept):
            if (
                fused.rotates_inside(node) or operator(node) in fused.ROTARY_OPERATORS
            ) and node not in inside:
                positions = (
                    input_at(node, fused.SLOTS[operator(node)].positions)
                    if operator(node) in fused.SLOTS
                    else None
                )
                growth = self._growth(positions) if positions else {}
                routes.add(next(iter(growth), Route.PAST))
            for index in self._table_indices(node):
                routes.update(list(self._growth(index))[:1])
        return routes

    def _table_indices(self, node: ir.Node) -> list[ir.Value]:
        name = operator(node)
        flow = self._flow
        if name in TRIGONOMETRY:
            return [value for value in node.inputs if value and value not in flow.content]
        if name in ("Slice", *LOOKUPS) and node.inputs[0] not in flow.dependent:
            return [value for value in node.inputs if value in flow.dependent and value not in flow.content]
        return []

    def _of_node(self, node: ir.Node) -> Iterator[Boundary]:
        name = operator(node)
        flow = self._flow
        for attribute in WINDOW_ATTRIBUTES:
            if (window := node.attributes.get_int(attribute, 0)) > 0:
                yield Boundary.of_sequence(window)
        numbers = [value for value in node.inputs if value in flow.dependent and value not in flow.content]
        constants = [at for at, value in enumerate(node.inputs) if value and value not in flow.dependent]
        if (
            name == "Cast"
            and numbers
            and (limit := EXACT_UP_TO.get(ir.DataType(node.attributes.get_int("to", 0))))
        ):
            yield self._where_it_reaches(limit, self._growth(numbers[0]))
        if name in ARITHMETIC and numbers and node.outputs[0] not in flow.content:
            for at in constants:
                for number in self._numbers(node, at, least=0 if name in COMPARISONS else 2):
                    boundary = self._where_it_reaches(number, self._growth(numbers[0]))
                    yield replace(boundary, is_point=name == "Equal", repeats=name == "Mod", slot=(node, at))
        elif (name in INDEXING or name in LOOKUPS) and node.inputs[0] in flow.dependent:
            for at in set(constants) & set(INDEXING.get(name, (1,))):
                for number in self._numbers(node, at, least=2):
                    yield replace(self._where_it_reaches(number, self._axis_growth(node)), slot=(node, at))

    def _numbers(self, node: ir.Node, index: int, least: int) -> list[float]:
        value = node.inputs[index]
        assert value is not None
        array = np.abs(self._start.value(value).astype(np.float64)).ravel()
        numbers = np.unique(array[np.isfinite(array)])
        # Of a stored range, only the end is a boundary.
        numbers = numbers if len(numbers) <= FEW_NUMBERS else numbers[-1:]
        return [each for each in numbers.tolist() if each >= least and each > 0]

    def _where_it_reaches(self, number: float, growth: dict[Route, tuple[float, float]]) -> Boundary:
        start = self._start.step.length
        lengths = {route: start + (number - first) / slope for route, (first, slope) in growth.items()}
        return Boundary(tuple((route, math.ceil(min(each, 2**62))) for route, each in lengths.items()))

    def _growth(self, value: ir.Value) -> dict[Route, tuple[float, float]]:
        """For each route on which the value's largest element grows: where that starts, and its slope."""
        # In a shape, a fixed axis may be longer at first than the one that grows.
        is_shape = operator(value.producer()) in ("Shape", "Concat") and len(self._start.shape(value)) == 1

        def largest(evaluation: Evaluation) -> np.ndarray:
            numbers = np.abs(evaluation.value(value).astype(np.float64))
            is_same = is_shape and numbers.shape == self._start.shape(value)
            return numbers if is_same else numbers.max(initial=0)

        return self._growth_of(largest)

    def _axis_growth(self, node: ir.Node) -> dict[Route, tuple[float, float]]:
        """The same for the longest of the axes along which the node counts."""
        data = node.inputs[0]
        axes = input_at(node, 3) if operator(node) == "Slice" else None
        assert data is not None
        chosen = [node.attributes.get_int("axis", 0)] if operator(node) in ("Gather", "Split") else None
        chosen = self._start.value(axes).tolist() if axes else chosen

        def lengths(evaluation: Evaluation) -> np.ndarray:
            # Only the length of a cache is ever left open by the inference.
            shape = evaluation.type(data).shape or (None,)
            known = np.array([evaluation.step.total if each is None else each for each in shape], float)
            return known[chosen] if chosen and len(shape) > 1 else known

        return self._growth_of(lengths)

    def _growth_of(self, measure: Callable[[Evaluation], np.ndarray]) -> dict[Route, tuple[float, float]]:
        growth = {}
        first = np.atleast_1d(measure(self._start))
        for route, (evaluation, more) in self._longer.items():
            others = [self._wider] if self._wider and route is Route.PROMPT else []
            try:
                slopes = (
                    np.max([np.atleast_1d(measure(probe)) for probe in (evaluation, *others)], axis=0) - first
                ) / more
            except UnknownError:
                raise
            except RunError:  # The file does not take this route, as where it cuts its tables to the length.
                continue
            if np.isfinite(slopes).all() and slopes.max(initial=0) > 0:
                growth[route] = float(first[slopes.argmax()]), float(slopes.max())
        return growth
