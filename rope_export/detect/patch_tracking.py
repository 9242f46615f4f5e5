"""Follows each patch of an image through a graph, without its weights.

Each element of the input is labelled with its patch. An operator that moves elements moves the labels too,
and any other keeps them in place. Where the elements of several patches meet, as in attention's scores, the
labels are lost, and the residual stream carries them on.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.onnx_files.dataflow import upstream, value_inputs
from rope_export.onnx_files.nodes import operator
from rope_export.runtimes.weightless.evaluator import Evaluation

# The label of an element that comes from no patch, such as one of a class token.
NO_PATCH = -1
# Of each operator that only moves elements: the inputs that it takes them from.
MOVED_INPUTS = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"), slice(1)),
    **dict.fromkeys(("Slice", "Split", "Gather", "GatherElements", "GatherND", "SpaceToDepth"), slice(1)),
    **dict.fromkeys(("ScatterND", "ScatterElements"), slice(0, None, 2)),
    "Concat": slice(None),
}
CONVOLUTIONS = ("Conv", "ConvInteger", "QLinearConv")


def patches_at(
    targets: Iterable[ir.Value], source: ir.Value, labels: np.ndarray, evaluation: Evaluation
) -> dict[ir.Value, np.ndarray]:
    """Return the patches that each target holds, in its order. A target whose labels are lost is left out.

    Args:
        targets: The values to look at.
        source: The input that holds the patches.
        labels: The patch of each of its elements. They are broadcast to its shape.
        evaluation: The graph at the size of that input.
    """
    targets = list(targets)
    known = {source: _collapsed(labels)}
    for node in upstream(targets, inputs_of=value_inputs):
        if known.keys().isdisjoint(value_inputs(node)):
            continue
        # The labels are lost where a shape is not known, or they do not fit it.
        with suppress(RunError, ValueError):
            follow = _moved if operator(node) in MOVED_INPUTS else _kept
            known |= follow(node, known, evaluation)
    return {value: known[value][known[value] != NO_PATCH] for value in targets if value in known}


def _moved(
    node: ir.Node, known: Mapping[ir.Value, np.ndarray], evaluation: Evaluation
) -> dict[ir.Value, np.ndarray]:
    moved = range(len(node.inputs))[MOVED_INPUTS[operator(node)]]
    inputs: list[np.ndarray | None] = []
    for index, value in enumerate(node.inputs):
        if value is None or index not in moved:
            inputs.append(evaluation.value(value) if value else None)
        elif value in known or value not in evaluation.flow.content:
            labels = known.get(value, np.array(NO_PATCH, np.int32))
            inputs.append(np.broadcast_to(labels, evaluation.shape(value)))
        else:
            return {}
    return dict(zip(node.outputs, map(_collapsed, evaluation.apply(node, inputs)), strict=False))


def _kept(
    node: ir.Node, known: Mapping[ir.Value, np.ndarray], evaluation: Evaluation
) -> dict[ir.Value, np.ndarray]:
    first, *others = (known[value] for value in value_inputs(node) if value in known)
    if any((first != other).any() for other in others):
        return {}
    if node.op_type in CONVOLUTIONS:
        first = _strided(first, node, evaluation.shape(node.outputs[0]))

    results = {}
    for output in node.outputs:
        with suppress(RunError, ValueError):  # An output such as a quantizer's scale has no labels.
            shape = evaluation.shape(output)
            # A reduction may drop the last axes, and broadcasting may add first ones.
            labels = first.reshape(first.shape[: len(shape)])
            results[output] = _collapsed(np.broadcast_to(labels, shape))
    return results


def _strided(labels: np.ndarray, convolution: ir.Node, shape: tuple[int, ...]) -> np.ndarray:
    """Return the label at which each window of a convolution starts."""
    strides = convolution.attributes.get_ints("strides") or [1] * (len(shape) - 2)
    steps = (slice(0, length * stride, stride) for length, stride in zip(shape[2:], strides, strict=True))
    return labels[(slice(None), slice(None), *steps)]


def _collapsed(labels: np.ndarray) -> np.ndarray:
    """Shorten to one entry each axis along which the labels do not change."""
    for axis in reversed(range(labels.ndim)):
        first = labels.take([0], axis) if labels.shape[axis] else labels
        if (labels == first).all():
            labels = first
    return labels
