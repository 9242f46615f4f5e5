"""Follows q, k, v and attention's result through the nodes that only rearrange them.

No spelling is matched. The elements are numbered, the nodes are run on those numbers, and the numbers that
come out show how the heads lay before. A *way* is those nodes in order, each with the output that leads on.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import onnx_ir as ir

from rope_export.detect.rotations.regions import content_inputs
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.rewrite.fusion.base import (
    CannotFuseError,
    Lengths,
    axis_lengths,
    cast,
    fixed_length,
    fixed_number,
    only_reader,
    other_input,
    type_of,
)
from rope_export.runtimes.weightless.evaluator import Evaluation
from rope_export.runtimes.weightless.operators import form_of

HEADS_FIRST = [0, 2, 1, 3]
# These keep each element at its place in memory.
SAME_MEMORY = ("Reshape", "Flatten", "Unsqueeze", "Squeeze", "Identity", "Cast")
REARRANGEMENTS = (*SAME_MEMORY, "Transpose", "Expand", "Tile")
SELECTIONS = ("Slice", "Split", "Gather")
SLICE_AXES_INPUT = 3
# In the shape that Reshape takes, this leaves an axis as long as it was.
KEEP_LENGTH = 0
FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# `[batch, heads, tokens, head_dim]`, at one probe.
HeadShape = tuple[int, ...]


class HeadOrder(IntEnum):
    """How a tensor holds its heads. The lowest is the nearest to a projection."""

    # `[batch, tokens, columns]`
    PACKED = 0
    # `[batch, tokens, heads, head_dim]`
    TOKENS_FIRST = 1
    # `[batch, heads, tokens, head_dim]`
    HEADS_FIRST = 2
    # `[batch, heads, head_dim, tokens]`, as a product takes k
    TOKENS_LAST = 3


@dataclass(frozen=True)
class Placement:
    """Where the heads lie in a tensor."""

    order: HeadOrder
    # Heads that are repeated later count once.
    count: int
    size: int
    # Of a packed tensor: the first head's column, the columns from one head to the next, and all its columns.
    start: int = 0
    stride: int = 0
    columns: int = 0

    def shape(self, batch: int, tokens: int) -> tuple[int, ...]:
        """Return the shape of the tensor."""
        return {
            HeadOrder.PACKED: (batch, tokens, self.columns),
            HeadOrder.TOKENS_FIRST: (batch, tokens, self.count, self.size),
            HeadOrder.HEADS_FIRST: (batch, self.count, tokens, self.size),
            HeadOrder.TOKENS_LAST: (batch, self.count, self.size, tokens),
        }[self.order]


@dataclass(frozen=True)
class HeadTensor:
    """The tensor in which an operand's heads lie, before or after the nodes that rearrange them."""

    value: ir.Value
    placement: Placement
    dtype: ir.DataType
    batch: Lengths
    tokens: Lengths
    # The values on the way between this one and the operand, which a fusion leaves unused.
    passed: tuple[ir.Value, ...] = ()
    # What the heads are multiplied by on that way.
    factor: float = 1.0

    @property
    def token_axis(self) -> int:
        return {HeadOrder.HEADS_FIRST: 2, HeadOrder.TOKENS_LAST: 3}.get(self.placement.order, 1)

    def ordered(self, editor: Editor, order: HeadOrder, dtype: ir.DataType) -> ir.Value:
        """Add the nodes that give these heads alone, in that order and type."""
        value, own_order = self._selected(editor)
        value = cast(editor, value, self.dtype, dtype)
        return rearranged(editor, value, own_order, order, self.placement)

    def _selected(self, editor: Editor) -> tuple[ir.Value, HeadOrder]:
        """Cut the heads out of a packed tensor that holds others too."""
        placement = self.placement
        start = placement.start
        width = placement.count * placement.size
        if placement.order is not HeadOrder.PACKED or width == placement.columns:
            return self.value, placement.order
        if placement.stride == placement.size:
            return editor.op("Slice", self.value, [start], [start + width], [2]), HeadOrder.PACKED
        groups = editor.op(
            "Reshape", self.value, [KEEP_LENGTH, KEEP_LENGTH, placement.count, placement.stride]
        )
        return editor.op("Slice", groups, [start], [start + placement.size], [3]), HeadOrder.TOKENS_FIRST

    def replace_by(self, editor: Editor, value: ir.Value, order: HeadOrder, dtype: ir.DataType) -> None:
        """Put a new value, which has that order and type, in the place of these heads."""
        value = rearranged(editor, value, order, self.placement.order, self.placement)
        substitute(self.value, cast(editor, value, dtype, self.dtype))


def rearranged(
    editor: Editor, value: ir.Value, own: HeadOrder, wanted: HeadOrder, placement: Placement
) -> ir.Value:
    """Add the nodes that take heads from one order to another."""
    if own is HeadOrder.TOKENS_LAST:
        value = editor.op("Transpose", value, perm=[0, 1, 3, 2])
        own = HeadOrder.HEADS_FIRST
    if own is wanted:
        return value
    if own is HeadOrder.PACKED:
        value = editor.op("Reshape", value, [KEEP_LENGTH, KEEP_LENGTH, placement.count, placement.size])
    if HeadOrder.HEADS_FIRST in (own, wanted):
        value = editor.op("Transpose", value, perm=HEADS_FIRST)
    if wanted is HeadOrder.PACKED:
        value = editor.op("Reshape", value, [KEEP_LENGTH, KEEP_LENGTH, placement.count * placement.size])
    return value


class HeadTracer:
    """Its methods raise CannotFuseError, or RunError if a shape is not known."""

    def __init__(self, probes: Sequence[Evaluation]) -> None:
        self._probes = probes
        # A model's layers ask the same questions.
        self._answers: dict[Hashable, Placement | None] = {}

    def source(
        self, operand: ir.Value, shapes: Sequence[HeadShape], order: HeadOrder, may_scale: bool = False
    ) -> HeadTensor:
        """Return the tensor nearest to its projection that holds an operand's heads.

        Args:
            operand: What a product or an operator takes.
            shapes: Its batch, heads, tokens and head size at each probe.
            order: The order that its elements have in memory.
            may_scale: Whether to pass the nodes that multiply it by a number.
        """
        candidates = []
        value = operand
        way: list[tuple[ir.Node, ir.Value]] = []
        factor = 1.0
        while True:
            if placement := self._placement_before(value, way, shapes, order):
                passed = tuple(result for _, result in way)
                candidates.append(
                    replace(self._heads(value, placement, shapes), passed=passed, factor=factor)
                )
            step = self._step_back(value, may_scale)
            if step is None:
                break
            node, earlier, step_factor = step
            way.insert(0, (node, value))
            value = earlier
            factor *= step_factor
        return _best(reversed(candidates))

    def destination(self, result: ir.Value, shapes: Sequence[HeadShape]) -> HeadTensor:
        """Return the tensor nearest to the output projection that holds a result's heads and nothing else."""
        candidates = []
        value = result
        way: list[tuple[ir.Node, ir.Value]] = []
        while True:
            placement = self._placement_after(value, way, shapes)
            if placement and placement.order is not HeadOrder.TOKENS_LAST:
                passed = (result, *(later for _, later in way))[:-1]
                candidates.append(replace(self._heads(value, placement, shapes), passed=passed))
            node = only_reader(value)
            if node is None or not self._rearranges(node) or node.inputs[0] is not value:
                break
            value = node.outputs[0]
            way.append((node, value))
        return _best(reversed(candidates))

    def _heads(self, value: ir.Value, placement: Placement, shapes: Sequence[HeadShape]) -> HeadTensor:
        batch, _, tokens, _ = zip(*shapes, strict=True)
        return HeadTensor(value, placement, type_of(value, self._probes), batch, tokens)

    def _step_back(self, value: ir.Value, may_scale: bool) -> tuple[ir.Node, ir.Value, float] | None:
        """Return the node that only moves or scales elements to give a value, its input and its factor."""
        node = value.producer()
        if node is None or node.graph is not value.graph or not node.inputs or node.inputs[0] is None:
            return None
        if self._rearranges(node) or self._selects(node):
            return node, node.inputs[0], 1.0
        content = content_inputs(node, self._probes[0].flow)
        if may_scale and len(content) == 1 and (factor := scaling(node, content[0], self._probes)):
            return node, content[0], factor
        return None

    def _rearranges(self, node: ir.Node) -> bool:
        if operator(node) == "Cast":
            types = (type_of(value, self._probes) for value in (*node.inputs, *node.outputs) if value)
            return all(dtype in FLOAT_TYPES for dtype in types)
        # A tensor may be repeated by joining it with itself.
        return operator(node) in REARRANGEMENTS or (operator(node) == "Concat" and len(set(node.inputs)) == 1)

    def _selects(self, node: ir.Node) -> bool:
        """Tell whether the node takes a fixed part of one fixed axis.

        Any other might keep every token at the probes, and only a window of them later.
        """
        source = node.inputs[0]
        if operator(node) not in SELECTIONS or source is None:
            return False
        flow = self._probes[0].flow
        if any(value in flow.from_elements for value in node.inputs[1:]):
            return False
        axis = node.attributes.get_int("axis", 0)
        if operator(node) == "Slice":
            axes = input_at(node, SLICE_AXES_INPUT)
            if axes is None or self._probes[0].type(axes).size != 1:
                return False
            axis = int(self._probes[0].value(axes).item())
        return fixed_length(axis_lengths(source, self._probes)[axis]) is not None

    def _placement_before(
        self,
        value: ir.Value,
        way: Sequence[tuple[ir.Node, ir.Value]],
        shapes: Sequence[HeadShape],
        order: HeadOrder,
    ) -> Placement | None:
        def place(probe: Evaluation, shape: HeadShape) -> Placement | None:
            numbers = _numbered(probe.shape(value))
            return _placement(numbers, _as_heads(_moved(numbers, way, probe), shape, order))

        return self._agreed(place, ("before", order), value, way, shapes)

    def _placement_after(
        self, value: ir.Value, way: Sequence[tuple[ir.Node, ir.Value]], shapes: Sequence[HeadShape]
    ) -> Placement | None:
        def place(probe: Evaluation, shape: HeadShape) -> Placement | None:
            numbers = _numbered(shape)
            first = way[0][0].inputs[0] if way else value
            assert first is not None
            moved = _moved(numbers.reshape(probe.shape(first)), way, probe)
            return _placement(moved, numbers) if moved.size == numbers.size else None

        return self._agreed(place, "after", value, way, shapes)

    def _agreed(
        self,
        place: Callable[[Evaluation, HeadShape], Placement | None],
        question: Hashable,
        value: ir.Value,
        way: Sequence[tuple[ir.Node, ir.Value]],
        shapes: Sequence[HeadShape],
    ) -> Placement | None:
        """Return the placement that `place` finds at each small probe, if the far one's shape fits it."""
        pairs = list(zip(self._probes, shapes, strict=True))
        placements = set()
        for probe, shape in pairs[:-1] or pairs:
            if len(probe.shape(value)) not in (3, 4):
                return None
            steps = tuple(_step_key(node, result, probe) for node, result in way)
            key = question, probe.shape(value), shape, steps
            if key not in self._answers:
                self._answers[key] = place(probe, shape)
            placements.add(self._answers[key])

        placement = placements.pop()
        if placements or placement is None or len({shape[1::2] for shape in shapes}) > 1:
            return None
        far, (batch, _, tokens, _) = pairs[-1]
        return placement if far.shape(value) == placement.shape(batch, tokens) else None


def scaling(node: ir.Node, value: ir.Value, probes: Sequence[Evaluation]) -> float | None:
    """Return the fixed number that the node multiplies a value by, if that is all it does."""
    is_division = operator(node) == "Div" and node.inputs[0] is value
    if operator(node) != "Mul" and not is_division:
        return None
    number = fixed_number(other_input(node, value), probes)
    if not number or probes[0].shape(node.outputs[0]) != probes[0].shape(value):
        return None
    return 1 / number if is_division else number


def _best(candidates: Iterable[HeadTensor]) -> HeadTensor:
    """Return the first of the candidates that have the fewest heads and the lowest order."""
    best = min(candidates, key=lambda heads: (heads.placement.count, heads.placement.order), default=None)
    if best is None:
        raise CannotFuseError("its batch, heads and tokens are never in an order that a kernel takes")
    return best


def _numbered(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _step_key(node: ir.Node, result: ir.Value, probe: Evaluation) -> Hashable:
    """Return a key that is equal for nodes that move the elements of equal shapes alike."""
    bounds = node.inputs[1:] if operator(node) in SELECTIONS else ()
    numbers = tuple(probe.value(value).tobytes() for value in bounds if value)
    source = node.inputs[0] if operator(node) in (*REARRANGEMENTS, *SELECTIONS) else None
    return form_of(node), result.index(), source and probe.shape(source), probe.shape(result), numbers


def _moved(numbers: np.ndarray, way: Sequence[tuple[ir.Node, ir.Value]], probe: Evaluation) -> np.ndarray:
    """Take the elements' numbers through the nodes. Those that scale them leave them as they are."""
    for node, result in way:
        if operator(node) in SAME_MEMORY:
            numbers = numbers.reshape(probe.shape(result))
        elif operator(node) == "Concat":
            numbers = probe.apply(node, [numbers] * len(node.inputs))[0]
        elif operator(node) == "Expand":
            numbers = np.broadcast_to(numbers, probe.shape(result))
        elif operator(node) in (*REARRANGEMENTS, *SELECTIONS):
            others = [probe.value(value) if value else None for value in node.inputs[1:]]
            numbers = probe.apply(node, [numbers, *others])[result.index() or 0]
    return numbers


def _as_heads(array: np.ndarray, shape: HeadShape, order: HeadOrder) -> np.ndarray:
    """Return an operand as `[batch, heads, tokens, head_dim]`."""
    batch, heads, tokens, size = shape
    if order is HeadOrder.TOKENS_LAST:
        return array.reshape(batch, heads, size, tokens).swapaxes(2, 3)
    if order is HeadOrder.HEADS_FIRST:
        return array.reshape(shape)
    return array.reshape(batch, tokens, heads, size).swapaxes(1, 2)


def _placement(tensor: np.ndarray, heads: np.ndarray) -> Placement | None:
    """Return where `heads` lie in the tensor, if that is a known order. Both hold the elements' numbers.

    If a projection gives q, k and v side by side, k's heads lie packed in it, from q's width on.
    """
    batch, all_heads, tokens, size = heads.shape
    count = len(np.unique(heads[0, :, 0, 0]))
    distinct = heads[:, :: all_heads // count]
    if not np.array_equal(distinct.repeat(all_heads // count, axis=1), heads):
        return None

    if tensor.ndim == 4:
        as_heads = {
            HeadOrder.TOKENS_FIRST: tensor.swapaxes(1, 2),
            HeadOrder.HEADS_FIRST: tensor,
            HeadOrder.TOKENS_LAST: tensor.swapaxes(2, 3),
        }
        orders = (order for order, array in as_heads.items() if np.array_equal(array, distinct))
        return next((Placement(order, count, size) for order in orders), None)

    columns = tensor.shape[-1]
    starts = np.flatnonzero(np.isin(tensor[0, 0], distinct[0, :, 0, 0]))
    if tensor.shape[:2] != (batch, tokens) or len(starts) != count:
        return None
    start = int(starts[0])
    stride = int(starts[1]) - start if count > 1 else size
    is_run = stride == size and start + count * size <= columns
    if not is_run and (count * stride != columns or start + size > stride):
        return None
    picked = start + stride * np.arange(count)[:, None] + np.arange(size)
    if not np.array_equal(tensor[..., picked].swapaxes(1, 2), distinct):
        return None
    return Placement(HeadOrder.PACKED, count, size, start, stride, columns)
