"""Replaces operators that a target lacks by others that give the very same elements, at fixed sizes."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.core.targets import Target
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.runtimes.weightless.evaluator import Evaluation, UnknownError

# A value, and the one that is to take its place.
Replacement = tuple[ir.Value, ir.Value] | None
# A function that builds a node's replacement, and the report's words for that.
Lowering = tuple[Callable[[ir.Node, Evaluation], Replacement], str]


class LowerOperators(Rewrite):
    work = "Replacing operators that the target lacks"

    def __init__(self, workspace: Workspace, target: Target) -> None:
        super().__init__(workspace)
        self._target = target

    def rewrite(self, model: ir.Model) -> None:
        probe = self.workspace.probes()[0]
        lowerings = _lowerings_for(self._target)

        replacements = []
        counts = Counter[str]()
        for node in list(model.graph):
            name = operator(node)
            if name not in lowerings or node.outputs[0] in probe.flow.sized_by_data:
                continue
            lower, _ = lowerings[name]
            with suppress(UnknownError):  # What is not known stays as it is.
                if replacement := lower(node, probe):
                    replacements.append(replacement)
                    counts[name] += 1

        # The new values take over only now, since the probe is of the graph as it was.
        for old, new in replacements:
            substitute(old, new)
        for name, count in counts.items():
            _, change = lowerings[name]
            self.observed.changed.append(f"{counted(count, f'{name} node')} {change}")


def _lowerings_for(target: Target) -> dict[str, Lowering]:
    lowerings: dict[str, Lowering] = {}
    if not target.has("Neg"):
        lowerings["Neg"] = _as_product, "became Mul"
    if not target.strided_slice:
        lowerings["Slice"] = _as_gather, "with a step became Gather"
    if target.max_rank:
        lowerings["Transpose"] = partial(_in_fewer_axes, target.max_rank), "lost axes"
    return lowerings


def _as_product(node: ir.Node, probe: Evaluation) -> Replacement:
    """Write a Neg as a product with -1."""
    [x] = filter(None, node.inputs)
    dtype = ir.DataType(probe.type(x).dtype).numpy()
    return node.outputs[0], Editor(node).op("Mul", x, np.array(-1, dtype))


def _as_gather(node: ir.Node, probe: Evaluation) -> Replacement:
    """Write a Slice that has steps as one Gather for each of its axes."""
    # The steps are the fifth input.
    if len(node.inputs) < 5 or None in node.inputs:
        return None
    x, *bounds = filter(None, node.inputs)
    if not probe.flow.varying.isdisjoint(bounds):
        return None
    starts, ends, axes, steps = map(probe.value, bounds)
    if (steps == 1).all():
        return None

    editor = Editor(node)
    shape = probe.shape(x)
    # Each bound is an array of one element, as Slice takes it.
    bounds_by_axis = np.stack([starts, ends, axes % len(shape), steps], 1)[..., None]
    for start, end, axis, step in bounds_by_axis:
        # The same Slice, applied to the axis's indices, says which of them it keeps.
        [kept] = probe.apply(node, [np.arange(shape[axis[0]]), start, end, np.zeros_like(axis), step])
        x = editor.op("Gather", x, kept, axis=int(axis[0]))
    return node.outputs[0], x


def _in_fewer_axes(max_rank: int, node: ir.Node, probe: Evaluation) -> Replacement:
    """Write Reshape, Transpose, Reshape with fewer axes, if the Transpose has more than `max_rank`.

    An image is cut into patches or windows in that way.
    """
    x = node.inputs[0]
    order = list(node.attributes.get_ints("perm") or ())
    readers = node.successors()
    before = x.producer() if x else None
    is_between_reshapes = (
        operator(before) == "Reshape" and len(readers) == 1 and operator(readers[0]) == "Reshape"
    )
    if len(order) <= max_rank or not is_between_reshapes:
        return None
    assert x is not None and before is not None and before.inputs[0] is not None

    shape = probe.shape(x)
    result = readers[0].outputs[0]
    result_shape = list(probe.shape(result))
    editor = Editor(node)
    # Axes of length 1 do not affect the order of the elements.
    order = [axis for axis in order if shape[axis] > 1]
    if len(order) <= max_rank:
        moved = _transpose_at_once(editor, before.inputs[0], shape, order)
    else:
        moved = _transpose_axis_by_axis(editor, before.inputs[0], shape, order)
    return result, editor.op("Reshape", moved, result_shape)


def _transpose_at_once(editor: Editor, x: ir.Value, shape: tuple[int, ...], order: list[int]) -> ir.Value:
    """Put x's elements in that order of the axes of `shape`, leaving out the axes that it does not name."""
    axes = sorted(order)
    x = editor.op("Reshape", x, [shape[axis] for axis in axes] or [1])
    return editor.op("Transpose", x, perm=[axes.index(axis) for axis in order] or [0])


def _transpose_axis_by_axis(
    editor: Editor, x: ir.Value, shape: tuple[int, ...], order: list[int]
) -> ir.Value:
    """Do what `_transpose_at_once` does, by moving one axis forward at a time in a Transpose of rank 4."""
    axes = sorted(order)
    for place, axis in enumerate(order):
        current = axes.index(axis)
        if current > place:
            settled = axes[:place]
            overtaken = axes[place:current]
            rest = axes[current + 1 :]
            groups = settled, overtaken, [axis], rest
            x = editor.op("Reshape", x, [math.prod(shape[member] for member in group) for group in groups])
            x = editor.op("Transpose", x, perm=[0, 2, 1, 3])
            axes = [*settled, axis, *overtaken, *rest]
    return x
