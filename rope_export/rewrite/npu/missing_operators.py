"""For fixed sizes: operators that a target lacks become others that give the very same elements."""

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


class LowerOperators(Rewrite):
    work = "Replacing operators that the target lacks"

    def __init__(self, workspace: Workspace, target: Target) -> None:
        super().__init__(workspace)
        self._target = target

    def rewrite(self, model: ir.Model) -> None:
        target = self._target
        probe = self.workspace.probes()[0]
        lowerings: dict[str, tuple[Callable[[ir.Node, Evaluation], Replacement], str]] = {}
        if not target.has("Neg"):
            lowerings["Neg"] = _as_product, "became Mul"
        if not target.strided_slice:
            lowerings["Slice"] = _as_gather, "with a step became Gather"
        if target.max_rank:
            lowerings["Transpose"] = partial(_in_fewer_axes, target.max_rank), "lost axes"
        found = []
        for node in [each for each in model.graph if operator(each) in lowerings]:
            with suppress(UnknownError):  # What is not known stays as it is.
                lower, _ = lowerings[operator(node)]
                if node.outputs[0] not in probe.flow.sized_by_data and (pair := lower(node, probe)):
                    found.append((*pair, operator(node)))
        # Only now, since the probe is of the graph as it was.
        for old, new, _ in found:
            substitute(old, new)
        for name, count in Counter(name for *_, name in found).items():
            self.observed.changed.append(f"{counted(count, f'{name} node')} {lowerings[name][1]}")


def _as_product(node: ir.Node, probe: Evaluation) -> Replacement:
    [x] = filter(None, node.inputs)
    return node.outputs[0], Editor(node).op("Mul", x, np.array(-1, ir.DataType(probe.type(x).dtype).numpy()))


def _as_gather(node: ir.Node, probe: Evaluation) -> Replacement:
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
    for start, end, axis, step in np.stack([starts, ends, axes % len(shape), steps], 1)[..., None]:
        [places] = probe.apply(node, [np.arange(shape[axis[0]]), start, end, 0 * axis, step])
        x = editor.op("Gather", x, places, axis=int(axis[0]))
    return node.outputs[0], x


def _in_fewer_axes(max_rank: int, node: ir.Node, probe: Evaluation) -> Replacement:
    """Between two Reshapes, as where an image is cut into patches or windows."""
    x = node.inputs[0]
    order = list(node.attributes.get_ints("perm") or ())
    readers = node.successors()
    before = x.producer() if x else None
    if len(order) <= max_rank or [operator(each) for each in (before, *readers)] != ["Reshape"] * 2:
        return None
    assert x is not None and before is not None and before.inputs[0] is not None
    shape = probe.shape(x)
    result = readers[0].outputs[0]
    final = list(probe.shape(result))
    editor = Editor(node)
    x = before.inputs[0]
    order = [axis for axis in order if shape[axis] > 1]
    axes = sorted(order)
    if len(axes) <= max_rank:
        x = editor.op("Reshape", x, [shape[axis] for axis in axes] or [1])
        x = editor.op("Transpose", x, perm=[axes.index(axis) for axis in order] or [0])
        axes = order
    for place, axis in enumerate(order):
        if (at := axes.index(axis)) > place:
            groups = axes[:place], axes[place:at], [axis], axes[at + 1 :]
            x = editor.op("Reshape", x, [math.prod(shape[each] for each in group) for group in groups])
            x = editor.op("Transpose", x, perm=[0, 2, 1, 3])
            axes = [*groups[0], axis, *groups[1], *groups[3]]
    return result, editor.op("Reshape", x, final)
