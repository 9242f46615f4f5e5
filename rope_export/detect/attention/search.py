"""Finds a graph's attention layers, and the rotations that q, k and v go through on their way there.

The history of a value is what was done to it since its last projection. Content is whatever depends on the
elements of tokens, pixels or activations.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from rope_export.detect.rotations import fused
from rope_export.detect.rotations.regions import SUMS, content_inputs
from rope_export.detect.rotations.search import Rotation
from rope_export.onnx_files.dataflow import TRIGONOMETRY, Flow, value_inputs
from rope_export.onnx_files.nodes import input_at, operator, subgraphs
from rope_export.onnx_files.operator_groups import ROW_LOOKUPS
from rope_export.verdict.findings import node_name

PRODUCTS = re.compile(r"MatMul|Gemm|Einsum|Conv|MoE")
FUSED_ATTENTION = re.compile(r"(?<!Linear)Attention$")
# These take the hidden state and their own weights, and no q, k or v.
PROJECTING = re.compile(r"com\.microsoft:(|Q|Packed|DecoderMaskedSelf)Attention")
SOFTMAX = re.compile(r"Softmax|^Exp$")
# A fused attention operator returns the cached keys at this index.
PRESENT_KEY = 1
# The search from a softmax to the products on either side of it gives up after this many steps.
MAX_SCORE_NODES = 64
SELECTIONS = ("Split", "Slice", "Gather")


@dataclass(frozen=True)
class History:
    """What was done to q, k or v since it was projected."""

    rotations: frozenset[Rotation] = frozenset()
    # Whether it was projected in this file at all, and then went without a rotation.
    unrotated: bool = False
    # Whether it was rotated more than once.
    twice: bool = False
    # This describes a step that may be a rotation and could not be read.
    doubt: str = ""
    # The inputs of the cache that it holds.
    pasts: frozenset[ir.Value] = frozenset()

    def after(self, rotation: Rotation) -> "History":
        return History(self.rotations | {rotation}, twice=bool(self.rotations), pasts=self.pasts)


@dataclass(frozen=True)
class Attention:
    """One attention computation, with the histories of its q, k and v."""

    # The softmax, or the operator that holds the whole of it.
    node: ir.Node
    # The self-attention layers before it. Heads that are computed one by one share it.
    layer: int
    q: History
    k: History
    v: History = History()
    # The operands of the products. With packed inputs, one value may be all three.
    queries: tuple[ir.Value, ...] = ()
    keys: tuple[ir.Value, ...] = ()
    values: tuple[ir.Value, ...] = ()
    # The products that add up to the scores. A fused operator has none.
    products: tuple[ir.Node, ...] = ()
    # Whether its keys come from another input than its queries, such as an encoder's states.
    is_cross: bool = False


class AttentionFinder:
    """Works out the history of every content value, and finds the attention layers from those."""

    def __init__(
        self,
        flow: Flow,
        rotations: Sequence[Rotation],
        look_alikes: Mapping[ir.Node, str],
        pasts: Mapping[ir.Value, ir.Value | None],
    ) -> None:
        """Follow the graph once, and record the histories.

        Args:
            flow: What each value of the graph depends on.
            rotations: The rotations that were found in the graph.
            look_alikes: The nodes that resemble a rotation, each with the reason that it is none.
            pasts: For each cache input, the output that continues it, or None for a state that has no tokens.
        """
        self._flow = flow
        self._look_alikes = look_alikes
        self._presents = pasts
        self._ending_at = {rotation.region.y: rotation for rotation in rotations if rotation.region}
        self._inside = {rotation.node: rotation for rotation in rotations if not rotation.region}
        self._histories = {
            past: History(pasts=frozenset([past])) if present else History()
            for past, present in pasts.items()
        }
        # Each of these is a part of another value, which may be rotated as a whole or only in other parts.
        self._selected = set[ir.Value]()
        # The scales and zero points of dynamic quantizers follow from the content, but hold no element of it.
        self._scales = set[ir.Value]()

        for node in flow.order:
            if content := self._content(node):
                self._histories |= {
                    value: self._history_after(node, value, content) for value in node.outputs
                }
            elif not self._scales.isdisjoint(node.inputs):
                self._scales.update(node.outputs)
            if operator(node) == "DynamicQuantizeLinear":
                self._scales.update(node.outputs[1:])

    def history(self, value: ir.Value | None) -> History:
        if value is None or value not in self._flow.content:
            return History()
        return self._histories.get(value, History(unrotated=True))

    def attentions(self) -> Iterator[Attention]:
        """Yield every self-attention and cross-attention, in the order of the graph."""
        # The number of self-attention layers that each value has been through.
        depths: dict[ir.Value, int] = {}
        # The inputs that each value is made from, apart from the cache.
        origins: dict[ir.Value, frozenset[ir.Value]] = {}

        def origin_of(values: Sequence[ir.Value]) -> frozenset[ir.Value]:
            inputs = (value for value in values if value.is_graph_input() and value not in self._presents)
            return frozenset(inputs).union(*(origins.get(value, ()) for value in values))

        for node in self._flow.order:
            content = self._content(node)
            depth = max((depths.get(value, 0) for value in value_inputs(node)), default=0)
            origins |= dict.fromkeys(node.outputs, origin_of(content))

            attention = self._attention_at(node, depth) if content else None
            if attention:
                is_cross = not origin_of(attention.queries).issubset(origin_of(attention.keys))
                yield replace(self._with_presents(attention), is_cross=is_cross)
                if not is_cross:
                    depth += 1
            depths |= dict.fromkeys(node.outputs, depth)

    def _with_presents(self, attention: Attention) -> Attention:
        """Return the attention with any rotation that serves the cache alone counted among k's."""
        k = attention.k
        # A part of a larger tensor shares its present with other layers, or with q.
        if attention.keys == attention.queries or not self._selected.isdisjoint(attention.keys):
            return attention
        presents = (self.history(self._presents[past]) for past in k.pasts)
        rotations = k.rotations.union(*(history.rotations for history in presents))
        return replace(attention, k=replace(k, rotations=rotations))

    def _content(self, node: ir.Node) -> list[ir.Value]:
        """Return the node's content inputs, less the scales of dynamic quantizers."""
        return [value for value in content_inputs(node, self._flow) if value not in self._scales]

    def _history_after(self, node: ir.Node, output: ir.Value, content: list[ir.Value]) -> History:
        """Return the history of one output of a node, and note whether it is a part of another value."""
        name = operator(node)
        rotation = self._ending_at.get(output)
        if rotation and rotation.region:
            return self.history(rotation.region.x).after(rotation)
        if FUSED_ATTENTION.search(name):
            if output.index() == PRESENT_KEY:
                _, k, _ = self._fused_histories(node)
                return k
            return History(unrotated=True)
        if PRODUCTS.search(name) and not self._is_like_rotation(node, content):
            return History(unrotated=True)
        if name == "If":
            branches = [self.history(body.outputs[output.index() or 0]) for body in subgraphs(node)]
            return replace(_joined(branches), unrotated=any(branch.unrotated for branch in branches))

        if name in SELECTIONS or not self._selected.isdisjoint(content):
            self._selected.add(output)
        parts = [self.history(value) for value in content]
        history = _joined(parts)
        if name in SUMS and history.rotations and any(part.unrotated for part in parts):
            return replace(history, unrotated=True, doubt=f"{node_name(node)}: it adds to a rotated tensor")
        return replace(history, doubt=history.doubt or self._unreadable_reason(node, content))

    def _is_like_rotation(self, node: ir.Node, content: list[ir.Value]) -> bool:
        """Tell whether a product's other operand follows the positions, and so is no weight."""
        return len(content) == 1 and any(value in self._flow.dependent for value in self._other_inputs(node))

    def _other_inputs(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in value_inputs(node) if value not in self._flow.content]

    def _unreadable_reason(self, node: ir.Node, content: list[ir.Value]) -> str:
        """Return why the node may be a rotation that could not be read, or "" if it is plainly none."""
        name = operator(node)
        if node in self._look_alikes:
            return f"{node_name(node)}: {self._look_alikes[node].rstrip('.')}"
        if name in TRIGONOMETRY or (name in ROW_LOOKUPS and node.inputs[1] in content):
            return f"{node_name(node)}: its positions depend on the tokens"

        is_product = name.endswith("Mul") or PRODUCTS.search(name)
        uses_table = is_product and any(map(self._may_be_table, self._other_inputs(node)))
        is_opaque = subgraphs(node) or re.search("rotary|rope", name, re.IGNORECASE)
        if uses_table or is_opaque:
            return f"could not recognise the rotation at {node_name(node)}"
        return ""

    def _may_be_table(self, value: ir.Value) -> bool:
        """Tell whether a factor may be a cos or sin table, and not a scale.

        A scale is one number or one vector, even where it is computed from a shape.
        """
        if value.shape is not None:
            long_axes = sum(length != 1 for length in value.shape)
            axes_of_a_scale = 0 if value in self._flow.dependent else 1
            return long_axes > axes_of_a_scale

        node = value.producer()
        if node and operator(node) == "Mul":
            return any(self._may_be_table(factor) for factor in node.inputs if factor)
        if value in self._flow.from_elements:
            return True
        return node is not None and operator(node) not in ("Sqrt", "Constant", "Cast", "Div")

    def _attention_at(self, node: ir.Node, layer: int) -> Attention | None:
        """Return the attention whose fused operator or softmax this node is, if there is one."""
        if FUSED_ATTENTION.search(operator(node)):
            return self._fused_attention(node, layer)
        if not SOFTMAX.search(node.op_type):
            return None
        products = self._products_behind(node)
        if not products:
            return None

        queries = tuple(self._content(product)[0] for product in products)
        keys = tuple(self._content(product)[1] for product in products)
        values = tuple(self._mixed_by(node))
        q = _joined([self.history(query) for query in queries])
        k = _joined([self.history(key) for key in keys])
        v = _joined([self._history_of_v(value) for value in values])
        return Attention(node, layer, q, k, v, queries, keys, values, tuple(products))

    def _fused_attention(self, node: ir.Node, layer: int) -> Attention:
        query = node.inputs[0]
        assert query is not None
        # v may be packed with k, and k with q.
        separate_key = None if PROJECTING.fullmatch(operator(node)) else input_at(node, 1)
        separate_value = input_at(node, 2) if separate_key else None
        key = separate_key or query
        value = separate_value or key
        q, k, v = self._fused_histories(node)
        return Attention(node, layer, q, k, v, (query,), (key,), (value,))

    def _fused_histories(self, node: ir.Node) -> tuple[History, History, History]:
        """Return the histories of a fused operator's q, k and v, with any rotation that it does itself."""
        if PROJECTING.fullmatch(operator(node)):
            q = k = History(unrotated=True)
        else:
            q = self.history(node.inputs[0])
            k = self.history(input_at(node, 1) or node.inputs[0])

        if rotation := self._inside.get(node):
            q = q.after(rotation)
            k = k.after(rotation)
        elif fused.rotates_inside(node):
            reason = self._look_alikes.get(node, f"the rotation inside {operator(node)} is not read")
            q = k = History(unrotated=True, doubt=f"{node_name(node)}: {reason.rstrip('.')}")
        return q, k, self._history_of_v(input_at(node, 2))

    def _history_of_v(self, value: ir.Value | None) -> History:
        """Return v's history, or none if v is cut from a tensor whose rotations may be those of q and k."""
        return History() if value in self._selected else self.history(value)

    def _products_behind(self, softmax: ir.Node) -> list[ir.Node]:
        """Return the products of q and k that feed a softmax.

        The scores may come in parts: for the past and for new tokens, or for each part of a head.
        """
        products = []
        pending = self._content(softmax)
        seen = set[ir.Node]()
        while pending and len(seen) < MAX_SCORE_NODES:
            node = pending.pop().producer()
            if node is None or node in seen:
                continue
            if SOFTMAX.search(node.op_type) or FUSED_ATTENTION.search(node.op_type):
                continue

            seen.add(node)
            if not PRODUCTS.search(node.op_type):
                pending += self._content(node)
            elif len(self._content(node)) >= 2:
                products.append(node)
        return products

    def _mixed_by(self, softmax: ir.Node) -> Iterator[ir.Value]:
        """Yield the tensors that the softmax's weights are multiplied with, which are v."""
        pending = list(softmax.outputs)
        for _ in range(MAX_SCORE_NODES):
            if not pending:
                return
            weights = pending.pop()
            pending += [result for _, result in exits_from_subgraph(weights, self._flow)]
            for node in weights.consumers():
                if PRODUCTS.search(node.op_type):
                    yield from (value for value in self._content(node)[:2] if value is not weights)
                elif weights in self._content(node):
                    pending += node.outputs


def exits_from_subgraph(value: ir.Value, flow: Flow) -> Iterator[tuple[ir.Node, ir.Value]]:
    """If a subgraph returns the value, yield the node around it, such as an If, and that node's output."""
    if value.graph is None or value.graph not in flow.owners:
        return
    owner = flow.owners[value.graph]
    for inner, outer in zip(value.graph.outputs, owner.outputs, strict=False):
        if inner is value:
            yield owner, outer


def _joined(histories: Sequence[History]) -> History:
    """Return the history of a tensor that is made of parts.

    Examples are the rotated and the plain part of a head, or the past and the new keys.
    """
    has_unrotated_part = any(history.unrotated for history in histories)
    has_rotated_part = any(history.rotations and not history.unrotated for history in histories)
    doubts = [history.doubt for history in histories if history.doubt]
    return History(
        rotations=frozenset().union(*(history.rotations for history in histories)),
        unrotated=has_unrotated_part and not has_rotated_part,
        twice=any(history.twice for history in histories),
        doubt=doubts[0] if doubts else "",
        pasts=frozenset().union(*(history.pasts for history in histories)),
    )
