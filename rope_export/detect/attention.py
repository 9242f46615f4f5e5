"""A graph's attention layers, and the rotations that q, k and v go through on their way there."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from rope_export.core.findings import node_name
from rope_export.detect import fused
from rope_export.detect.regions import SUMS
from rope_export.detect.rotations import Rotation
from rope_export.onnx_files.dataflow import TRIGONOMETRY, Flow, value_inputs
from rope_export.onnx_files.nodes import input_at, operator, subgraphs

PRODUCTS = re.compile(r"MatMul|Gemm|Einsum|Conv|MoE")
FUSED_ATTENTION = re.compile(r"(?<!Linear)Attention$")
# These take the hidden state and their own weights, and no q, k or v.
PROJECTING = re.compile(r"com\.microsoft:(|Q|Packed|DecoderMaskedSelf)Attention")
SOFTMAX = re.compile(r"Softmax|^Exp$")
LOOKUPS = ("Gather", "com.microsoft:GatherBlockQuantized")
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
    # The inputs of the cache that it holds, and whether those went through a rotation too.
    pasts: frozenset[ir.Value] = frozenset()
    rotates_past: bool = False

    def after(self, rotation: Rotation) -> "History":
        twice, is_cached = bool(self.rotations), bool(self.pasts)
        return History(self.rotations | {rotation}, twice=twice, pasts=self.pasts, rotates_past=is_cached)


@dataclass(frozen=True)
class Operand:
    value: ir.Value
    channel_axis: int


@dataclass(frozen=True)
class Attention:
    node: ir.Node
    # The attention layers before it. Heads that are computed one by one share it.
    layer: int
    q: History
    k: History
    v: History = History()
    # The q and k of each product that adds to the scores, where their channels' axes are known.
    products: tuple[tuple[Operand, Operand], ...] = ()
    values: tuple[ir.Value, ...] = ()
    # What it returns for the next step's keys.
    presents: tuple[History, ...] = ()


class AttentionFinder:
    def __init__(
        self,
        flow: Flow,
        rotations: Sequence[Rotation],
        look_alikes: Mapping[ir.Node, str],
        pasts: Mapping[ir.Value, ir.Value | None],
    ) -> None:
        """`pasts` gives the output that continues each, or None for a state that has no tokens."""
        self._flow, self._look_alikes, self._presents = flow, look_alikes, pasts
        self._ending_at = {each.region.y: each for each in rotations if each.region}
        self._inside = {each.node: each for each in rotations if not each.region}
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
        for node in self._flow.order:
            depth = max((depths.get(value, 0) for value in value_inputs(node)), default=0)
            if found := self._content(node) and self._attention(node, depth):
                yield self._with_presents(found)
            depths |= dict.fromkeys(node.outputs, depth + bool(found))

    def _with_presents(self, attention: Attention) -> Attention:
        """A rotation that serves the cache alone is one of k's too."""
        k = attention.k
        presents = tuple(self.history(self._presents[past]) for past in k.pasts)
        # A part of a larger tensor shares its present with other layers, or with q.
        if attention.products and not any(each.value in self._selected for _, each in attention.products):
            k = replace(k, rotations=k.rotations.union(*(each.rotations for each in presents)))
        return replace(attention, k=k, presents=presents)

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
            return replace(_joined(branches), unrotated=any(each.unrotated for each in branches))
        if name in SELECTIONS or not self._selected.isdisjoint(content):
            self._selected.add(value)
        parts = [self.history(each) for each in content]
        history = _joined(parts)
        if name in SUMS and history.rotations and any(each.unrotated for each in parts):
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
        if name in TRIGONOMETRY or (name in LOOKUPS and node.inputs[1] in content):
            return f"{node_name(node)}: its positions depend on the tokens"
        others = self._others(node)
        is_table = (name.endswith("Mul") or PRODUCTS.search(name)) and any(map(self._may_be_table, others))
        is_unknown = subgraphs(node) or re.search("rotary|rope", name, re.IGNORECASE)
        return (
            f"{node_name(node)}: this {node.op_type} node is no rotation that is known here"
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
            q, k, v = (input_at(node, at) for at in range(3))
            if not (q and k and v) or PROJECTING.fullmatch(operator(node)):
                return Attention(node, layer, *self._sides(node))
            return Attention(node, layer, *self._sides(node), ((Operand(q, -1), Operand(k, -1)),), (v,))
        if not SOFTMAX.search(node.op_type) or not (scores := self._products_behind(node)):
            return None
        sides = (_joined([self.history(self._content(each)[side]) for each in scores]) for side in (0, 1))
        values, products = tuple(self._mixed_by(node)), tuple(filter(None, map(self._operands, scores)))
        return Attention(
            node,
            layer,
            next(sides),
            next(sides),
            _joined([self._values(each) for each in values]),
            products if len(products) == len(scores) else (),
            values,
        )

    def _operands(self, product: ir.Node) -> tuple[Operand, Operand] | None:
        q, k = self._content(product)[:2]
        flags = {name for name, each in product.attributes.items() if name.startswith("trans") and each.value}
        if "MatMul" in product.op_type and flags <= {"transB"}:
            return Operand(q, -1), Operand(k, -1 if flags else -2)
        terms = re.split(r",|->", product.attributes.get_string("equation", "").replace(" ", ""))
        summed = set(terms[0]) - set(terms[-1])
        if len(terms) != 3 or len(summed) != 1 or (letter := summed.pop()) not in terms[1]:
            return None
        q_axis, k_axis = (term.index(letter) - len(term) for term in terms[:2])
        return Operand(q, q_axis), Operand(k, k_axis)

    def _sides(self, node: ir.Node) -> tuple[History, History, History]:
        if PROJECTING.fullmatch(operator(node)):
            q = k = History(unrotated=True)
        else:
            q, k = self.history(node.inputs[0]), self.history(input_at(node, 1) or node.inputs[0])
        if rotation := self._inside.get(node):
            q, k = (each.after(rotation) for each in (q, k))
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
        products, pending, seen = [], self._content(softmax), set[ir.Node]()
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
            for node in weights.consumers() if weights else ():
                if PRODUCTS.search(node.op_type):
                    yield from (value for value in self._content(node)[:2] if value is not weights)
                elif weights in self._content(node):
                    pending += node.outputs


def _joined(histories: Sequence[History]) -> History:
    """Such as the rotated and the plain part of a head, or the past and the new keys."""
    rotations = frozenset().union(*(each.rotations for each in histories))
    return History(
        rotations,
        unrotated=any(each.unrotated for each in histories)
        and not any(each.rotations and not each.unrotated for each in histories),
        twice=any(each.twice for each in histories),
        doubt=next((each.doubt for each in histories if each.doubt), ""),
        pasts=frozenset().union(*(each.pasts for each in histories)),
        rotates_past=any(each.rotates_past for each in histories),
    )
