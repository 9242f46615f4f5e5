"""An excerpt that attends with only some queries, so that a long prompt has few scores."""

from typing import Any

import numpy as np
import onnx_ir as ir

from rope_export.detect.attention.cuts import Cut, Slot
from rope_export.detect.attention.scores import score_nodes, weight_nodes
from rope_export.detect.attention.search import Attention
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.operator_groups import QUANTIZERS
from rope_export.runtimes.weightless.evaluator import Evaluation
from rope_export.verification.attention.excerpt import Excerpt

# Each row of their result comes from the same row of their inputs.
BY_ELEMENT = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Clip", "Tanh", "Where", "IsNaN", "Cast", "Identity")
MASK_INPUT = 3
QUERY_AXIS = -2
# The keys of the two extra inputs: the queries that are kept, and for each token its place among those.
ROWS = "rows"
PLACES = "places"


def row_slots(cut: Cut, probe: Evaluation) -> tuple[list[Slot], ir.Node] | None:
    """Return the inputs that have a row for each query, and the node whose result has the kept rows.

    Return None unless it is plain that the rows do not depend on each other.
    """
    if len(cut.attentions) != 1:
        return None
    [attention] = cut.attentions
    if operator(attention.node) == "Attention":
        return _row_slots_of_operator(attention.node)
    return _row_slots_around_softmax(cut, attention, probe)


def _row_slots_of_operator(node: ir.Node) -> tuple[list[Slot], ir.Node] | None:
    # An operator that makes its own mask counts the rows, so none may be left out.
    for name, attribute in node.attributes.items():
        if ("causal" in name or "window" in name) and attribute.value not in (0, -1):
            return None
    return [(node, index) for index in (0, MASK_INPUT) if input_at(node, index)], node


def _row_slots_around_softmax(
    cut: Cut, attention: Attention, probe: Evaluation
) -> tuple[list[Slot], ir.Node] | None:
    """Accept only a MatMul, a Softmax on the last axis and a MatMul, with elementwise nodes between them."""
    softmax = attention.node
    between = [*score_nodes(cut, attention), *weight_nodes(cut, attention)]
    values = set(attention.values)
    mixing = [node for node in cut.nodes if not values.isdisjoint(node.inputs) and operator(node) == "MatMul"]
    product_operators = [operator(product) for product in attention.products]
    if operator(softmax) != "Softmax" or product_operators != ["MatMul"] or len(mixing) != 1:
        return None
    if any(operator(node) not in (*BY_ELEMENT, *QUANTIZERS) for node in between):
        return None

    # These values will have only the kept rows, so nothing else may read them.
    thinned = {node.outputs[0] for node in (*attention.products, softmax, *between)}
    rank = len(probe.type(softmax.outputs[0]).shape or ())
    is_last_axis = softmax.attributes.get_int("axis", -1) in (-1, rank - 1)
    readers = {node for node in cut.nodes if not thinned.isdisjoint(node.inputs)}
    if not readers <= {softmax, *between, *mixing} or not is_last_axis or mixing[0].inputs[0] not in thinned:
        return None

    slots = [(attention.products[0], 0)]
    for node in between:
        for index, value in enumerate(node.inputs):
            if value and value not in thinned and len(probe.type(value).shape or ()) > 1:
                slots.append((node, index))
    return slots, mixing[0]


class FewQueries(Excerpt):
    """Only the kept queries' rows of its result are right."""

    def __init__(self, slots: list[Slot], mixing_node: ir.Node, *arguments: Any) -> None:
        self._slots = slots
        self._mixing_node = mixing_node
        super().__init__(*arguments)

    def _input(self, node: ir.Node, index: int) -> str:
        whole = super()._input(node, index)
        if (node, index) not in self._slots:
            return whole
        # A mask may have one row for all queries.
        length = self._op("Gather", self._op("Shape", whole), self._constant(np.array([QUERY_AXIS])))
        rows = self._op("Mod", self._index(ROWS), length)
        return self._op("Gather", whole, rows, axis=QUERY_AXIS)

    def _copy(self, node: ir.Node) -> None:
        super()._copy(node)
        if node is self._mixing_node:
            result = node.outputs[0]
            # The nodes that follow expect a row for every token again.
            kept_rows = self._names[result]
            self._names[result] = self._op("Gather", kept_rows, self._index(PLACES), axis=QUERY_AXIS)

    def _index(self, key: str) -> str:
        return self._names.get(key) or self._new_input(key, ir.DataType.INT64)
