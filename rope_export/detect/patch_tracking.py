"""Follows each patch of an image through a graph, without its weights.

Each element of the input is labelled with its patch. An operator that moves elements moves the labels too,
and one that works on each token by itself keeps them in place. At any other, such as attention, the labels
are lost, and the residual stream carries them on.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.onnx_files.dataflow import upstream, value_inputs
from rope_export.runtimes.weightless.evaluator import Evaluation

Labels = dict[ir.Value, np.ndarray]
# The label of an element that comes from no patch, as in a class token, and of one that comes from several.
NO_PATCH = -1
MIXED = -2
# Of each operator that only moves elements: the inputs that it takes them from.
MOVED_INPUTS = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"), slice(1)),
    **dict.fromkeys(("Slice", "Split", "Gather", "GatherElements", "GatherND", "SpaceToDepth"), slice(1)),
    **dict.fromkeys(("ScatterND", "ScatterElements"), slice(0, None, 2)),
    "Concat": slice(None),
}
IN_PLACE = re.compile(
    r"(QLinear)?(Add|Sub|Mul|Div|Sigmoid)|Pow|Neg|Sqrt|Reciprocal|Erf|Tanh|Relu|Clip|Where|Swish|\w*Gelu|"
    r"Cast(Like)?|Identity|Dropout|\w*uantizeLinear|\w*Normalization|RotaryEmbedding"
)
# These sum over the last axis of their first input.
PRODUCTS = re.compile(r"\w*MatMul\w*|Q?Gemm")
CONVOLUTIONS = ("Conv", "ConvInteger", "QLinearConv")


def patches_at(
    targets: Iterable[ir.Value], source: ir.Value, labels: np.ndarray, evaluation: Evaluation
) -> Labels:
    """Return the label of each token of each target. A target whose labels are lost is left out.

    Args:
        targets: The values to look at.
        source: The input that holds the patches.
        labels: The patch of each of its elements. They are broadcast to its shape.
        evaluation: The graph at the size of that input.
    """
    targets = list(targets)
    known = {source: _collapsed(labels)}
    for node in upstream(targets, inputs_of=value_inputs):
        if not known.keys().isdisjoint(value_inputs(node)):
            # The labels are lost where a shape is not known, or they do not fit it.
            with suppress(RunError, ValueError):
                known |= _outputs_of(node, known, evaluation)
    return {value: known[value].ravel() for value in targets if value in known}


def _outputs_of(node: ir.Node, known: Labels, evaluation: Evaluation) -> Labels:
    """Return the labels of a node's outputs. Those that are lost are left out."""
    if node.op_type in MOVED_INPUTS or node.op_type == "Pad":
        return _moved(node, known, evaluation)

    first, *others = (known[value] for value in value_inputs(node) if value in known)
    is_on_the_left = node.inputs[0] in known and not others and not node.attributes.get_int("transA")
    if IN_PLACE.fullmatch(node.op_type) and all((first == other).all() for other in others):
        labels = first
    elif PRODUCTS.fullmatch(node.op_type) and is_on_the_left:
        labels = _summed(first, [first.ndim - 1])
    elif node.op_type in CONVOLUTIONS and is_on_the_left:
        labels = _strided(_summed(first, [1]), node, evaluation.shape(node.outputs[0]))
    elif node.op_type == "Einsum" and not others:
        labels = _contracted(node, known)
    else:
        return {}

    results = {}
    for output in node.outputs:
        with suppress(RunError, ValueError):  # An output such as a quantizer's scale has no labels.
            results[output] = _collapsed(np.broadcast_to(labels, evaluation.shape(output)))
    return results


def _moved(node: ir.Node, known: Mapping[ir.Value, np.ndarray], evaluation: Evaluation) -> Labels:
    """Run the operator on the labels in the place of the elements that it moves."""
    moved = range(len(node.inputs))[MOVED_INPUTS.get(node.op_type, slice(1))]
    inputs: list[np.ndarray | None] = []
    for index, value in enumerate(node.inputs):
        if value is None or index not in moved:
            inputs.append(evaluation.value(value) if value else None)
        elif value in known:
            inputs.append(np.broadcast_to(known[value], evaluation.shape(value)))
        elif value in evaluation.flow.content:
            # It comes from the image, and its labels were lost.
            return {}
        else:
            inputs.append(np.full(evaluation.shape(value), NO_PATCH, np.int32))
    if node.op_type == "Pad":
        return {node.outputs[0]: _collapsed(_padded(*inputs))}
    return dict(zip(node.outputs, map(_collapsed, evaluation.apply(node, inputs)), strict=False))


def _padded(labels: Any, pads: Any, _fill: Any = None, axes: Any = None) -> np.ndarray:
    """Apply a Pad, which crops where its amounts are negative."""
    axes = range(labels.ndim) if axes is None else axes
    for axis, (before, after) in zip(axes, pads.reshape(2, -1).T, strict=True):
        places = np.arange(-before, labels.shape[axis] + after)
        is_inside = (places >= 0) & (places < labels.shape[axis])
        along_last = np.moveaxis(labels.take(places, axis, mode="clip"), axis, -1)
        labels = np.moveaxis(np.where(is_inside, along_last, NO_PATCH), -1, axis)
    return labels


def _summed(labels: np.ndarray, axes: list[int]) -> np.ndarray:
    """Return the labels of sums over these axes, which stay at length 1. Padding adds nothing to a sum."""
    highest = labels.max(tuple(axes), keepdims=True)
    is_one_patch = ((labels == highest) | (labels == NO_PATCH)).all(tuple(axes), keepdims=True)
    return np.where(is_one_patch, highest, MIXED)


def _strided(labels: np.ndarray, convolution: ir.Node, shape: tuple[int, ...]) -> np.ndarray:
    """Return the label at which each window of a convolution starts."""
    strides = convolution.attributes.get_ints("strides") or [1] * (len(shape) - 2)
    steps = (slice(0, length * stride, stride) for length, stride in zip(shape[2:], strides, strict=True))
    return labels[(slice(None), slice(None), *steps)]


def _contracted(einsum: ir.Node, known: Labels) -> np.ndarray:
    """Return the labels of an Einsum with one labelled operand. Raises ValueError for a short form."""
    operands, result = einsum.attributes["equation"].as_string().replace(" ", "").split("->")
    [(letters, labels)] = (
        (letters, known[value])
        for letters, value in zip(operands.split(","), einsum.inputs, strict=True)
        if value in known
    )
    summed = [axis for axis, letter in enumerate(letters) if letter not in result]
    kept = "".join(letter for letter in result if letter in letters)
    labels = np.einsum(f"{letters}->{kept}", _summed(labels, summed))
    return np.expand_dims(labels, [axis for axis, letter in enumerate(result) if letter not in letters])


def _collapsed(labels: np.ndarray) -> np.ndarray:
    """Shorten to one entry each axis along which the labels do not change."""
    for axis in reversed(range(labels.ndim)):
        first = labels.take([0], axis) if labels.shape[axis] else labels
        if (labels == first).all():
            labels = first
    return labels
