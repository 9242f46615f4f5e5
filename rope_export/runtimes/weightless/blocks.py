"""Computes a large value block by block, so that the values behind it are never held whole.

A block is a range along one axis. It is followed back through the operators that treat each index of that
axis by itself. Any other value is computed whole and then cut, so the blocks always make up the whole value.
"""

import math

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.onnx_files.nodes import operator
from rope_export.runtimes.weightless.evaluator import Evaluation

# These broadcast their inputs, and work on each element by itself.
ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Neg", "Cos", "Sin", "Cast", "Where", "Identity")
RESHAPING = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
# A value with no more elements, such as the positions, is computed whole.
SMALL_ELEMENTS = 2**22
# A longer way back than this is not followed, since each node takes a level of recursion.
MOST_NODES = 64

# For each input of a node, the axis that the block cuts, or None if the input is needed whole.
InputAxes = list[int | None]


class Blocks:
    """Gives blocks of the values of one evaluation. Its methods raise RunError, as the evaluation's do."""

    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation
        # An evaluation drops its large values, and these are needed for every block.
        self._whole: dict[ir.Value, np.ndarray] = {}

    def of(self, value: ir.Value, axis: int, block: slice) -> np.ndarray:
        """Return the indices `block` of the value's `axis`."""
        return self._block_of(value, axis, block, known={}, depth=0)

    def _block_of(
        self,
        value: ir.Value,
        axis: int,
        block: slice,
        known: dict[tuple[ir.Value, int], np.ndarray],
        depth: int,
    ) -> np.ndarray:
        if (value, axis) in known:
            return known[value, axis]
        node = value.producer()
        input_axes = self._input_axes(value, axis) if depth < MOST_NODES else None
        if node is None or input_axes is None:
            return self._whole_of(value)[(slice(None),) * axis + (block,)]

        inputs = []
        for operand, input_axis in zip(filter(None, node.inputs), input_axes, strict=False):
            if input_axis is None:
                inputs.append(self._whole_of(operand))
            else:
                inputs.append(self._block_of(operand, input_axis, block, known, depth + 1))

        if operator(node) in RESHAPING:
            shape = list(self._evaluation.shape(value))
            shape[axis] = -1
            known[value, axis] = inputs[0].reshape(shape)
        else:
            known[value, axis] = self._evaluation.apply(node, [*inputs])[0]
        return known[value, axis]

    def _whole_of(self, value: ir.Value) -> np.ndarray:
        if value not in self._whole:
            array = self._evaluation.value(value)
            # The blocks are cut by the shapes, and one that the file declares may be stale.
            if array.shape != self._evaluation.shape(value):
                raise RunError(f"{value.name} has another shape than the file declares.")
            self._whole[value] = array
        return self._whole[value]

    def _input_axes(self, value: ir.Value, axis: int) -> InputAxes | None:
        """Return how a block of the value cuts its node's inputs, or None if it must be computed whole."""
        node = value.producer()
        evaluation = self._evaluation
        shape = evaluation.shape(value)
        if node is None or None in node.inputs or math.prod(shape) <= SMALL_ELEMENTS:
            return None
        name = operator(node)
        input_shapes = [evaluation.shape(operand) for operand in filter(None, node.inputs)]
        from_the_end = len(shape) - axis

        if name in ELEMENTWISE:
            return [_broadcast_axis(input_shape, from_the_end) for input_shape in input_shapes]
        if name == "Concat" and node.attributes.get_int("axis", 0) % len(shape) != axis:
            return [axis] * len(input_shapes)
        if name == "Transpose":
            order = node.attributes.get_ints("perm") or range(len(shape))[::-1]
            return [order[axis]]
        if name == "MatMul" and from_the_end <= 2 and min(map(len, input_shapes)) >= 2:
            # The rows of a product are those of its first factor, and the columns those of its second.
            first, second = input_shapes
            return [len(first) - 2, None] if from_the_end == 2 else [None, len(second) - 1]
        if name == "Einsum" and _equation(node) == "i,j->ij":
            return [0, None] if axis == 0 else [None, 0]
        if name in RESHAPING:
            input_axis = _axis_before_reshaping(input_shapes[0], shape, axis)
            return None if input_axis is None else [input_axis]
        return None


def _broadcast_axis(shape: tuple[int, ...], from_the_end: int) -> int | None:
    """Return the axis of an operand that lies this far from the end, or None if it is broadcast there."""
    axis = len(shape) - from_the_end
    return axis if axis >= 0 and shape[axis] > 1 else None


def _axis_before_reshaping(before: tuple[int, ...], after: tuple[int, ...], axis: int) -> int | None:
    """Return the axis of `before` that becomes `axis` of `after`, or None if that is split or merged."""
    for candidate, length in enumerate(before):
        if length == after[axis] and math.prod(before[:candidate]) == math.prod(after[:axis]):
            return candidate
    return None


def _equation(einsum: ir.Node) -> str:
    return einsum.attributes.get_string("equation", "").replace(" ", "")
