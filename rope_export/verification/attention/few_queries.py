"""An excerpt that attends with only some queries, so that a long prompt has few scores."""

from typing import Any

import numpy as np
import onnx_ir as ir

from rope_export.detect.attention.cuts import Cut, Slot
from rope_export.detect.attention.scores import score_nodes, weight_nodes
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.operator_groups import QUANTIZERS
from rope_export.runtimes.weightless.evaluator import Evaluation
from rope_export.verification.attention.excerpt import Excerpt

# Each row of their result comes from the same row of their inputs.
BY_ELEMENT = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Clip", "Tanh", "Where", "IsNaN", "Cast", "Identity")
ATTENTION_MASK = 3
QUERY_AXIS = -2
# The keys of the two further inputs: the queries that are kept, and for each token its place among those.
ROWS = "rows"
PLACES = "places"


def row_slots(cut: Cut, probe: Evaluation) -> tuple[list[Slot], ir.Node] | None:
    """Return the inputs that have a row for each query, and the node whose result has the kept rows.

    Return None unless it is plain that the rows do not depend on each other.
    """
    if len(cut.attentions) != 1:
        return None
    [attention] = cut.attentions
    node = attention.node
    if operator(node) == "Attention":
        counts_rows = any(
            attribute.value not in (0, -1)
            for name, attribute in node.attributes.items()
            if "causal" in name or "window" in name
        )
        slots = [(node, at) for at in (0, ATTENTION_MASK) if input_at(node, at)]
        return None if counts_rows else (slots, node)
    between = [*score_nodes(cut, attention), *weight_nodes(cut, attention)]
    mixing = [
        each
        for each in cut.nodes
        if not set(attention.values).isdisjoint(each.inputs) and operator(each) == "MatMul"
    ]
    is_plain = operator(node) == "Softmax" and [operator(product) for product in attention.products] == [
        "MatMul"
    ]
    if (
        not is_plain
        or len(mixing) != 1
        or any(operator(each) not in (*BY_ELEMENT, *QUANTIZERS) for each in between)
    ):
        return None
    thinned = {each.outputs[0] for each in (*attention.products, node, *between)}
    rank = len(probe.type(node.outputs[0]).shape or ())
    is_last_axis = node.attributes.get_int("axis", -1) in (-1, rank - 1)
    readers = {each for each in cut.nodes if not thinned.isdisjoint(each.inputs)}
    if not readers <= {node, *between, *mixing} or not is_last_axis or mixing[0].inputs[0] not in thinned:
        return None
    others = [
        (each, at)
        for each in between
        for at, value in enumerate(each.inputs)
        if value and value not in thinned and len(probe.type(value).shape or ()) > 1
    ]
    return [(attention.products[0], 0), *others], mixing[0]


class FewQueries(Excerpt):
    """Only the kept queries' rows of its result are right."""

    def __init__(self, slots: list[Slot], last: ir.Node, *arguments: Any) -> None:
        self._slots = slots
        self._last = last
        super().__init__(*arguments)

    def _input(self, node: ir.Node, index: int) -> str:
        whole = super()._input(node, index)
        if (node, index) not in self._slots:
            return whole
        # A mask may have one row for all queries.
        length = self._op("Gather", self._op("Shape", whole), self._constant(np.array([QUERY_AXIS])))
        return self._op("Gather", whole, self._op("Mod", self._index(ROWS), length), axis=QUERY_AXIS)

    def _copy(self, node: ir.Node) -> None:
        super()._copy(node)
        if node is self._last:
            result = node.outputs[0]
            self._names[result] = self._op(
                "Gather", self._names[result], self._index(PLACES), axis=QUERY_AXIS
            )

    def _index(self, key: str) -> str:
        return self._names.get(key) or self._fed(key, ir.DataType.INT64)
