"""A graph's attention layers, and the rotations that q, k and v go through on their way there."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from rope_export.detect.rotations import fused
from rope_export.detect.rotations.regions import SUMS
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
MAX_SCORE_NODES = 64
SELECTIONS = ("Split", "Slice", "Gather")


@dataclass(frozen=True)
class History:
    """What was done to q, k or v since it was projected."""

    rotations: frozenset[Rotation] = frozenset()
    # Whether it was projected in this file at all, and then went without a rotation.
    unrotated: bool = False
    twice: bool = False
    # A step that may be a rotation and could not be read.
    doubt: str = ""
    # The inputs of the cache that it holds.
    pasts: frozenset[ir.Value] = frozenset()

    def after(self, rotation: Rotation) -> "History":
        return History(self.rotations | {rotation}, twice=bool(self.rotations), pasts=self.pasts)


@dataclass(frozen=True)
class Attention:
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
    def __init__(
        self,
        flow: Flow,
        rotations: Sequence[Rotation],
        look_alikes: Mapping[ir.Node, str],
        pasts: Mapping[ir.Value, ir.Value | None],
    ) -> None:
        """`pasts` gives the output that continues each, or None for a state that has no tokens."""
        self._flow = flow
        self._look_alikes = look_alikes
        self._presents = pasts
        self._ending_at = {rotation.region.y: rotation for rotation in rotations if rotation.region}
        self._inside = {rotation.node: rotation for rotation in rotations if not rotation.region}
        self._histories = {past: History(pasts=frozenset([past] if pasts[past] else [])) for past in pasts}
        # Whether a value is a part of another, which may have been rotated as a whole or only in other parts.
        self._selected = set[ir.Value]()
        # The scales and zero points of dynamic quantizers follow from the content, but hold no element of it.
        self._scales = set[ir.Value]()
        for node in flow.order:
            if content := self._content(node):
                self._histories |= {value: self._after(node, value, content) for value in node.outputs}
            else:
                self._scales.update(node.outputs if self._scales.intersection(node.inputs) else ())
            if operator(node) == "DynamicQuantizeLinear":
                self._scales.update(node.outputs[1:])

    def history(self, value: ir.Value | None) -> History:
        if value is None or value not in self._flow.content:
            return History()
        return self._histories.get(value, History(unrotated=True))

    def attentions(self) -> Iterator[Attention]:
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
            found = self._attention(node, depth) if content else None
            if found:
                is_cross = not origin_of(found.queries) <= origin_of(found.keys)
                yield replace(self._with_presents(found), is_cross=is_cross)
                depth += not is_cross
            depths |= dict.fromkeys(node.outputs, depth)

    def _with_presents(self, attention: Attention) -> Attention:
        """A rotation that serves the cache alone is one of k's too."""
        k = attention.k
        # A part of a larger tensor shares its present with other layers, or with q.
        if attention.keys == attention.queries or not self._selected.isdisjoint(attention.keys):
            return attention
        presents = (self.history(self._presents[past]) for past in k.pasts)
        rotations = k.rotations.union(*(history.rotations for history in presents))
        return replace(attention, k=replace(k, rotations=rotations))

    def _content(self, node: ir.Node) -> list[ir.Value]:
        return [v for v in value_inputs(node) if v in self._flow.content and v not in self._scales]

    def _after(self, node: ir.Node, value: ir.Value, content: list[ir.Value]) -> History:
        name = operator(node)
        if (rotation := self._ending_at.get(value)) and rotation.region:
            return self.history(rotation.region.x).after(rotation)
        if FUSED_ATTENTION.search(name) and value.index() == 1:
            return self._sides(node)[1]
        if FUSED_ATTENTION.search(name) or (
            PRODUCTS.search(name) and not self._is_like_rotation(node, content)
        ):
            return History(unrotated=True)
        if name == "If":
            branches = [self.history(body.outputs[value.index() or 0]) for body in subgraphs(node)]
            return replace(_joined(branches), unrotated=any(branch.unrotated for branch in branches))
        if name in SELECTIONS or not self._selected.isdisjoint(content):
            self._selected.add(value)
        parts = [self.history(each) for each in content]
        history = _joined(parts)
        if name in SUMS and history.rotations and any(part.unrotated for part in parts):
            return replace(history, unrotated=True, doubt=f"{node_name(node)}: it adds to a rotated tensor")
        return replace(history, doubt=history.doubt or self._doubt(node, content))

    def _is_like_rotation(self, node: ir.Node, content: list[ir.Value]) -> bool:
        """A product with something that follows the positions, and so is no weight."""
        return len(content) == 1 and any(value in self._flow.dependent for value in self._others(node))

    def _others(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in value_inputs(node) if value not in self._flow.content]

    def _doubt(self, node: ir.Node, content: list[ir.Value]) -> str:
        name = operator(node)
        if node in self._look_alikes:
            return f"{node_name(node)}: {self._look_alikes[node].rstrip('.')}"
        if name in TRIGONOMETRY or (name in ROW_LOOKUPS and node.inputs[1] in content):
            return f"{node_name(node)}: its positions depend on the tokens"
        others = self._others(node)
        is_table = (name.endswith("Mul") or PRODUCTS.search(name)) and any(map(self._may_be_table, others))
        is_unknown = subgraphs(node) or re.search("rotary|rope", name, re.IGNORECASE)
        return (
            f"could not recognise the rotation at {node_name(node)}"
            if is_table or is_unknown
            else ""
        )

    def _may_be_table(self, value: ir.Value) -> bool:
        """A scale is one number or one vector, even where it is computed from a shape."""
        if value.shape is not None:
            return sum(dim != 1 for dim in value.shape) > (value not in self._flow.dependent)
        node = value.producer()
        if node and operator(node) == "Mul":
            return any(self._may_be_table(each) for each in node.inputs if each)
        return value in self._flow.from_elements or (
            node is not None and operator(node) not in ("Sqrt", "Constant", "Cast", "Div")
        )

    def _attention(self, node: ir.Node, layer: int) -> Attention | None:
        if FUSED_ATTENTION.search(operator(node)):
            packed = node.inputs[0]
            assert packed is not None
            # v may be packed with k, and k with q.
            key = None if PROJECTING.fullmatch(operator(node)) else input_at(node, 1)
            value = key and input_at(node, 2)
            operands = (packed,), (key or packed,), (value or key or packed,)
            return Attention(node, layer, *self._sides(node), *operands)
        if not SOFTMAX.search(node.op_type) or not (products := self._products_behind(node)):
            return None
        queries, keys = (tuple(self._content(product)[side] for product in products) for side in (0, 1))
        values = tuple(self._mixed_by(node))
        return Attention(
            node,
            layer,
            _joined([self.history(query) for query in queries]),
            _joined([self.history(each) for each in keys]),
            _joined([self._values(each) for each in values]),
            queries,
            keys,
            values,
            tuple(products),
        )

    def _sides(self, node: ir.Node) -> tuple[History, History, History]:
        if PROJECTING.fullmatch(operator(node)):
            q = k = History(unrotated=True)
        else:
            q = self.history(node.inputs[0])
            k = self.history(input_at(node, 1) or node.inputs[0])
        if rotation := self._inside.get(node):
            q, k = (history.after(rotation) for history in (q, k))
        elif fused.rotates_inside(node):
            reason = self._look_alikes.get(node, f"the rotation inside {operator(node)} is not read").rstrip(
                "."
            )
            q = k = History(unrotated=True, doubt=f"{node_name(node)}: {reason}")
        return q, k, self._values(input_at(node, 2))

    def _values(self, value: ir.Value | None) -> History:
        return History() if value in self._selected else self.history(value)

    def _products_behind(self, softmax: ir.Node) -> list[ir.Node]:
        """The scores may come in parts: for the past and for new tokens, or for each part of a head."""
        products = []
        pending = self._content(softmax)
        seen = set[ir.Node]()
        while pending and len(seen) < MAX_SCORE_NODES:
            node = pending.pop().producer()
            if (
                node is None
                or node in seen
                or SOFTMAX.search(node.op_type)
                or FUSED_ATTENTION.search(node.op_type)
            ):
                continue
            seen.add(node)
            if not PRODUCTS.search(node.op_type):
                pending += self._content(node)
            elif len(self._content(node)) >= 2:
                products.append(node)
        return products

    def _mixed_by(self, softmax: ir.Node) -> Iterator[ir.Value]:
        pending = list(softmax.outputs)
        for _ in range(MAX_SCORE_NODES):
            weights = pending.pop() if pending else None
            if weights and weights.graph and (owner := self._flow.owners.get(weights.graph)):
                pairs = zip(weights.graph.outputs, owner.outputs, strict=False)
                pending += [outer for inner, outer in pairs if inner is weights]
            if weights:
                for node in weights.consumers():
                    if PRODUCTS.search(node.op_type):
                        yield from (value for value in self._content(node)[:2] if value is not weights)
                    elif weights in self._content(node):
                        pending += node.outputs


def _joined(histories: Sequence[History]) -> History:
    """Such as the rotated and the plain part of a head, or the past and the new keys."""
    rotations = frozenset().union(*(history.rotations for history in histories))
    return History(
        rotations,
        unrotated=any(history.unrotated for history in histories)
        and not any(history.rotations and not history.unrotated for history in histories),
        twice=any(history.twice for history in histories),
        doubt=next((history.doubt for history in histories if history.doubt), ""),
        pasts=frozenset().union(*(history.pasts for history in histories)),
    )
