"""Reads what a layer's loose nodes do between the product of q and k and the product with v."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Literal

import ml_dtypes
import numpy as np
import onnx_ir as ir

from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.nodes import operator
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
from rope_export.rewrite.fusion.heads import FLOAT_TYPES, SAME_MEMORY, scaling
from rope_export.runtimes.weightless.evaluator import Evaluation

# Softmax gives exactly 0 to a score this far down, so a mask that fills it in may as well add it.
HIDDEN = -1e4
MaskKind = Literal["add", "subtract", "keep where", "hide where"]


@dataclass(frozen=True)
class MaskTerm:
    """One step that masks the scores: `value` is added to them, or says where they are hidden."""

    kind: MaskKind
    value: ir.Value
    dtype: ir.DataType
    # The lengths of its axes, which broadcast to `[batch, heads, queries, keys]`.
    axes: Sequence[Lengths]


@dataclass
class Scores:
    """What is done to the scores and to the weights. The scale comes first, then the cap, then the mask."""

    scale: float = 1.0
    softcap: float | None = None
    masks: list[MaskTerm] = field(default_factory=list)
    # Whether the layer sees to it that a query with no keys gives no NaN.
    is_kept_finite: bool = False
    # The values from the scores to the weights, which a fusion leaves unused.
    passed: list[ir.Value] = field(default_factory=list)


class ScoreReader:
    """Its methods raise CannotFuseError, or RunError if a shape is not known."""

    def __init__(self, probes: Sequence[Evaluation]) -> None:
        self._probes = probes
        self._scores = Scores()

    def read(self, product: ir.Node, softmax: ir.Node) -> tuple[Scores, ir.Node]:
        """Return what is done to the product's result, and the MatMul that then mixes v."""
        scores = self._scores
        value = product.outputs[0]
        while (node := self._next(value)) is not softmax:
            if not self._only_regroups(node):
                self._read_step(node, value)
            value = node.outputs[0]

        last_axis = len(self._probes[0].shape(value)) - 1
        if operator(softmax) != "Softmax" or softmax.attributes.get_int("axis", -1) not in (-1, last_axis):
            raise CannotFuseError("its softmax is not one node over the keys")

        value = softmax.outputs[0]
        while True:
            value = self._past_nan_guard(value)
            node = self._next(value)
            if operator(node) == "MatMul" and node.inputs[0] is value:
                return scores, node
            if not self._only_regroups(node):
                raise CannotFuseError(f"a {node.op_type} node acts on its attention weights")
            value = node.outputs[0]

    def _next(self, value: ir.Value) -> ir.Node:
        node = only_reader(value)
        if node is None:
            raise CannotFuseError("its scores or its attention weights are read more than once")
        self._scores.passed.append(value)
        return node

    def _only_regroups(self, node: ir.Node) -> bool:
        """Tell whether the node leaves each query's row of keys as it is, and in its order."""
        source = node.inputs[0]
        if operator(node) not in (*SAME_MEMORY, "Expand") or source is None:
            return False
        result = node.outputs[0]
        for probe in self._probes:
            if probe.shape(source)[-1:] != probe.shape(result)[-1:]:
                return False
            if probe.type(source).size != probe.type(result).size:
                return False
        return type_of(result, self._probes) in FLOAT_TYPES

    def _read_step(self, node: ir.Node, value: ir.Value) -> None:
        scores = self._scores
        name = operator(node)
        if name == "Concat":
            raise CannotFuseError("its softmax takes more than the scores of the keys, such as sinks")
        if self._probes[0].shape(node.outputs[0]) != self._probes[0].shape(value):
            raise CannotFuseError(f"a {node.op_type} node changes the shape of its scores")

        if not scores.masks and (factor := scaling(node, value, self._probes)):
            # In `cap * tanh(scores / cap)`, the factor outside undoes the one inside.
            scores.scale *= factor
            scores.softcap = scores.softcap and scores.softcap * factor
        elif name == "Tanh" and not scores.masks and scores.softcap is None:
            scores.softcap = 1.0
        elif name == "Add":
            self._add_mask("add", other_input(node, value), value)
        elif name == "Sub" and node.inputs[0] is value:
            self._add_mask("subtract", other_input(node, value), value)
        elif name == "Where" and node.inputs[0] and any(map(self._hides, node.inputs[1:])):
            self._add_mask("keep where" if node.inputs[1] is value else "hide where", node.inputs[0], value)
        elif name == "Max" and len(node.inputs) == 2 and self._hides(other_input(node, value)):
            scores.is_kept_finite = True
        else:
            raise CannotFuseError(f"a {node.op_type} node acts on its scores")

    def _hides(self, value: ir.Value | None) -> bool:
        number = fixed_number(value, self._probes) if value else None
        return number is not None and number <= HIDDEN

    def _add_mask(self, kind: MaskKind, mask: ir.Value, scores: ir.Value) -> None:
        axes = axis_lengths(mask, self._probes)
        is_shared_by_heads = all(fixed_length(lengths) == 1 for lengths in axes[:-2])
        has_kernels_axes = len(self._probes[0].shape(scores)) == 4
        is_by_query = self._probes[0].shape(scores)[-2:] == self._probes[0].shape(self._scores.passed[0])[-2:]
        if mask is scores or len(axes) > 4 or not is_by_query or not (is_shared_by_heads or has_kernels_axes):
            raise CannotFuseError("its mask is not one of batch, heads, queries and keys")
        self._scores.masks.append(MaskTerm(kind, mask, type_of(mask, self._probes), axes))

    def _past_nan_guard(self, weights: ir.Value) -> ir.Value:
        """Return the result of PyTorch's Where(IsNaN(p), 0, p) on the weights, or else the weights."""
        nodes = {operator(node): node for node in weights.consumers() if operator(node) != "Shape"}
        if nodes.keys() != {"IsNaN", "Where"} or weights.is_graph_output():
            return weights
        condition, fill, kept = nodes["Where"].inputs
        is_guard = condition is nodes["IsNaN"].outputs[0] and kept is weights
        if not is_guard or fill is None or fixed_number(fill, self._probes) != 0:
            return weights
        self._scores.is_kept_finite = True
        self._scores.passed.append(weights)
        return nodes["Where"].outputs[0]


def mask_as_bias(editor: Editor, scores: Scores, dtype: ir.DataType) -> ir.Value:
    """Add the nodes that join the terms of a mask into one tensor, to be added to the scores."""
    lowest = np.array(ml_dtypes.finfo(dtype.numpy()).min, dtype.numpy())
    zero = np.zeros((), dtype.numpy())
    parts = []
    for term in scores.masks:
        if term.kind == "keep where":
            parts.append(editor.op("Where", term.value, zero, lowest))
        elif term.kind == "hide where":
            parts.append(editor.op("Where", term.value, lowest, zero))
        else:
            addend = cast(editor, term.value, term.dtype, dtype)
            parts.append(addend if term.kind == "add" else editor.op("Neg", addend))
    bias = reduce(partial(editor.op, "Add"), parts)

    # A row that is all -inf gives NaN in some kernels. A sum or a narrower type may overflow to that.
    is_narrowed = any(term.dtype.is_floating_point() and term.dtype != dtype for term in scores.masks)
    if scores.is_kept_finite or is_narrowed or len(parts) > 1:
        return editor.op("Max", bias, lowest)
    return bias
