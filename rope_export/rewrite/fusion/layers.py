"""Reads an attention layer into the parts that one Attention node takes: q, k, v, a cache and a mask."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from rope_export.detect.attention.search import Attention
from rope_export.onnx_files.dataflow import operands, upstream
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.rewrite.fusion.base import KERNEL_TYPES, CannotFuseError, Lengths, axis_lengths, type_of
from rope_export.rewrite.fusion.heads import HeadOrder, HeadShape, HeadTensor, HeadTracer
from rope_export.rewrite.fusion.scores import MaskKind, MaskTerm, ScoreReader, Scores
from rope_export.rewrite.fusion.shapes import ShapePlan, Span, plan_shapes
from rope_export.runtimes.weightless.evaluator import Evaluation

# The places of the standard Attention's inputs. The past values follow the past keys.
MASK_INPUT = 3
PAST_INPUT = 4
TOKEN_AXIS = 2


@dataclass(frozen=True)
class CacheJoin:
    """The Concat that puts new keys or values after the past ones."""

    past: ir.Value
    present: HeadTensor
    new: HeadTensor


@dataclass(frozen=True)
class LayerParts:
    """Everything that is known of a layer before the graph changes."""

    # The last node that is replaced.
    node: ir.Node
    q: HeadTensor
    k: HeadTensor
    v: HeadTensor
    result: HeadTensor
    scores: Scores
    dtype: ir.DataType
    # For the keys and for the values, if the new node is to take over the cache.
    joins: tuple[CacheJoin, ...] = ()
    is_causal: bool = False
    # What the Shape nodes inside it are to become.
    shapes: ShapePlan = field(default_factory=dict)

    @property
    def new_keys_and_values(self) -> list[HeadTensor]:
        return [join.new for join in self.joins] or [self.k, self.v]

    @property
    def order(self) -> HeadOrder:
        """The order of the new node's operands. Transposing a whole cache would cost more than it saves."""
        operands = self.new_keys_and_values
        holds_cache = any(
            heads.placement.order >= HeadOrder.HEADS_FIRST and heads.tokens != self.q.tokens
            for heads in operands
        )
        return HeadOrder.HEADS_FIRST if holds_cache else HeadOrder.PACKED

    @property
    def key_span(self) -> Span:
        return _total_span(self.joins[0]) if self.joins else Span.tokens_of(self.k)


class LayerReader:
    """Its methods raise CannotFuseError, or RunError if a shape is not known."""

    def __init__(self, probes: Sequence[Evaluation]) -> None:
        self._probes = probes
        self._flow = probes[0].flow
        self._tracer = HeadTracer(probes)

    def read(self, attention: Attention) -> LayerParts:
        if attention.node.graph in self._flow.owners:
            raise CannotFuseError("it stands inside a subgraph")
        is_loose = operator(attention.node) != "Attention"
        layer = self._of_loose_nodes(attention) if is_loose else self._of_operator(attention.node)

        if layer.dtype not in KERNEL_TYPES:
            raise CannotFuseError(f"no kernel for the CPU takes {layer.dtype.name}")
        if layer.k.placement.count != layer.v.placement.count:
            raise CannotFuseError("its keys and its values have different numbers of heads")
        if layer.q.placement.count != layer.result.placement.count:
            raise CannotFuseError("it repeats the heads of q")
        scores = layer.scores
        if scores.scale * layer.q.factor * layer.k.factor <= 0 or (scores.softcap or 1) < 0:
            raise CannotFuseError("its scale is negative")

        # With a causal mask of its own, an operator would count its queries from the end of a past.
        if not layer.is_causal:
            joined = replace(layer, joins=self._joins(layer))
            joined = replace(joined, shapes=self._shapes(joined))
            if not self._needs_its_presents(joined):
                return joined
        return replace(layer, shapes=self._shapes(layer))

    def _of_loose_nodes(self, attention: Attention) -> LayerParts:
        if [operator(product) for product in attention.products] != ["MatMul"]:
            raise CannotFuseError("its scores are not one MatMul of q and k")
        [product] = attention.products
        scores, mixing = ScoreReader(self._probes).read(product, attention.node)
        q, k = filter(None, product.inputs)
        _, v = filter(None, mixing.inputs)
        batch = self._batch(product, attention.node, mixing)

        tracer = self._tracer
        q_shapes = self._head_shapes(q, product, batch)
        result_shapes = self._head_shapes(mixing.outputs[0], mixing, batch)
        if [shape[:3] for shape in q_shapes] != [shape[:3] for shape in result_shapes]:
            raise CannotFuseError("its result has other heads or tokens than q")
        k_shapes = [(*shape[:2], shape[3], shape[2]) for shape in self._head_shapes(k, product, batch)]
        return LayerParts(
            mixing,
            tracer.source(q, q_shapes, HeadOrder.HEADS_FIRST, may_scale=True),
            tracer.source(k, k_shapes, HeadOrder.TOKENS_LAST, may_scale=True),
            tracer.source(v, self._head_shapes(v, mixing, batch), HeadOrder.HEADS_FIRST),
            tracer.destination(mixing.outputs[0], result_shapes),
            scores,
            type_of(q, self._probes),
        )

    def _batch(self, *nodes: ir.Node) -> Lengths:
        """Return the batch of a layer's scores. Some spellings join it with the heads for the products."""
        for node in nodes:
            axes = axis_lengths(node.outputs[0], self._probes)
            if len(axes) >= 4:
                return axes[0]
        return tuple(probe.step.size.batch for probe in self._probes)

    def _head_shapes(self, operand: ir.Value, product: ir.Node, batch: Lengths) -> list[HeadShape]:
        """Return the batch, the heads and the last two axes of a product's operand, at each probe."""
        shapes = []
        for probe, batch_length in zip(self._probes, batch, strict=True):
            shape = probe.shape(operand)
            matrices = np.arange(math.prod(shape[:-2]))
            # A product may broadcast its operand, which must come to the same as repeating each head.
            used = np.broadcast_to(matrices.reshape(shape[:-2]), probe.shape(product.outputs[0])[:-2])
            is_repeated = np.array_equal(used.ravel(), matrices.repeat(used.size // matrices.size))
            if len(shape) < 3 or matrices.size % batch_length or not is_repeated:
                raise CannotFuseError("its products do not have a matrix for each sample and each head")
            shapes.append((batch_length, matrices.size // batch_length, *shape[-2:]))
        return shapes

    def _of_operator(self, node: ir.Node) -> LayerParts:
        """Read an Attention node that has its heads first and takes no cache."""
        q, k, v = filter(None, node.inputs[:MASK_INPUT])
        probes = self._probes

        def traced(operand: ir.Value) -> HeadTensor:
            return self._tracer.source(
                operand, [probe.shape(operand) for probe in probes], HeadOrder.HEADS_FIRST
            )

        scale = node.attributes.get_float("scale") or probes[0].shape(q)[-1] ** -0.5
        scores = Scores(scale, node.attributes.get_float("softcap") or None)
        if mask := input_at(node, MASK_INPUT):
            dtype = type_of(mask, probes)
            kind: MaskKind = "keep where" if dtype == ir.DataType.BOOL else "add"
            scores.masks.append(MaskTerm(kind, mask, dtype, axis_lengths(mask, probes)))

        y = node.outputs[0]
        result = self._tracer.destination(y, [probe.shape(y) for probe in probes])
        is_causal = bool(node.attributes.get_int("is_causal"))
        dtype = type_of(q, probes)
        return LayerParts(node, traced(q), traced(k), traced(v), result, scores, dtype, is_causal=is_causal)

    def _joins(self, layer: LayerParts) -> tuple[CacheJoin, ...]:
        """Return the joins of the keys and of the values, or none unless the operator can make both."""
        key_join = self._join(layer.k, layer)
        value_join = self._join(layer.v, layer)
        if key_join is None or value_join is None or key_join.past is value_join.past:
            return ()
        return key_join, value_join

    def _join(self, present: HeadTensor, layer: LayerParts) -> CacheJoin | None:
        node = present.value.producer()
        if node is None or operator(node) != "Concat" or len(node.inputs) != 2:
            return None
        past, new = filter(None, node.inputs)
        is_on_tokens = node.attributes.get_int("axis", 0) % 4 == TOKEN_AXIS
        if (
            present.placement.order is not HeadOrder.HEADS_FIRST
            or not is_on_tokens
            or present.dtype != layer.dtype
        ):
            return None
        # Cross-attention adds no keys once it has a past.
        if not _uncast(past).is_graph_input() or any(0 in probe.shape(new) for probe in self._probes):
            return None
        heads = self._tracer.source(new, [probe.shape(new) for probe in self._probes], HeadOrder.HEADS_FIRST)
        if heads.tokens != layer.q.tokens or heads.placement.count != present.placement.count:
            return None
        return CacheJoin(past, present, heads)

    def _shapes(self, layer: LayerParts) -> ShapePlan:
        """Plan each Shape node on spans that come before it in the graph."""
        probes = self._probes
        plan = ShapePlan()
        for heads in (layer.q, *layer.new_keys_and_values):
            plan |= plan_shapes(heads.passed, (Span.batch_of(heads), Span.tokens_of(heads)), probes)
        for join in layer.joins:
            values = join.present.value, *join.present.passed
            plan |= plan_shapes(values, (Span.batch_of(join.new), _total_span(join)), probes)
        spans = Span.batch_of(layer.q), Span.tokens_of(layer.q), layer.key_span
        return plan | plan_shapes((*layer.scores.passed, *layer.result.passed), spans, probes)

    def _needs_its_presents(self, layer: LayerParts) -> bool:
        """Tell whether its operands are made from its presents, as where an earlier layer fills the cache."""
        joining = [node for join in layer.joins if (node := join.present.value.producer())]
        order = self._flow.order
        first = min(map(order.__getitem__, joining), default=len(order))

        def later_inputs(node: ir.Node) -> list[ir.Value]:
            return [] if order[node] < first or node in layer.shapes else operands(node)

        needed = [heads.value for heads in (layer.q, *layer.new_keys_and_values)]
        needed += [term.value for term in layer.scores.masks]
        return not set(joining).isdisjoint(upstream(needed, inputs_of=later_inputs))


def _uncast(value: ir.Value) -> ir.Value:
    node = value.producer()
    return _uncast(node.inputs[0]) if node and operator(node) == "Cast" and node.inputs[0] else value


def _total_span(join: CacheJoin) -> Span:
    """Return the number of keys. Pasts whose axes have one name have one length."""
    past = _uncast(join.past)
    declared = past.shape[TOKEN_AXIS] if past.shape else None
    is_named = isinstance(declared, int) or (declared is not None and declared.value is not None)
    key = "keys", join.present.tokens, str(declared) if is_named else past
    return Span(key, join.present.tokens, ((past, TOKEN_AXIS), (join.new.value, join.new.token_axis)))
