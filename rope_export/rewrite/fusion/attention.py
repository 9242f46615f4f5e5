"""Replaces each attention layer by one standard Attention node, on packed q, k and v.

The node gets the file's own mask, so it sees the same keys at every length.
"""

import math
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from rope_export.core.dtypes import FP16
from rope_export.core.errors import RunError
from rope_export.core.sizes import counted
from rope_export.detect.attention.search import FUSED_ATTENTION, Attention, AttentionFinder
from rope_export.onnx_files.dataflow import Flow
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.fusion.base import CannotFuseError, OpsetRewrite, Reasons, is_read, varied_probes
from rope_export.rewrite.fusion.heads import HeadOrder
from rope_export.rewrite.fusion.layers import PAST_INPUT, LayerParts, LayerReader
from rope_export.rewrite.fusion.scores import mask_as_bias
from rope_export.rewrite.fusion.shapes import ShapeWriter, Span

PLAIN_ATTRIBUTES = {"scale", "softcap", "is_causal", "qk_matmul_output_mode", "softmax_precision"}


class FuseAttention(OpsetRewrite[list[LayerParts]]):
    work = "Fusing attention"

    def plan(self) -> list[LayerParts]:
        nodes = self.file.model.graph.all_nodes()
        if not any(operator(node) in ("Softmax", "Attention") and _is_loose(node) for node in nodes):
            return []
        probes = varied_probes(self.file)
        reader = LayerReader(probes)
        layers = []
        reasons = Reasons()
        filled = set[ir.Value]()
        for attention in attentions_in(probes[0].flow):
            if not _is_loose(attention.node):
                continue
            try:
                layer = reader.read(attention)
                if not self.target.standard_attention and not _is_plain(layer):
                    raise CannotFuseError(f"{self.target.name} has no one kernel for such a layer")
            except (CannotFuseError, RunError) as error:
                reasons.add(attention.layer, error)
                continue
            if operator(layer.node) == "Attention" and layer.order is HeadOrder.HEADS_FIRST:
                continue
            # Heads that are computed side by side may share a cache. The first of them fills it.
            if not filled.isdisjoint(join.present.value for join in layer.joins):
                layer = replace(layer, joins=())
            filled.update(join.present.value for join in layer.joins)
            layers.append(layer)
        self.left_alone = reasons.lines("attention was not fused")
        return layers

    def apply(self, plan: list[LayerParts]) -> None:
        graph = self.file.model.graph
        writer = ShapeWriter()
        writer.apply({node: axes for layer in plan for node, axes in layer.shapes.items()}, graph)
        presents: dict[ir.Value, ir.Value] = {}
        for layer in plan:
            presents |= _fuse(layer, writer)
        # This comes last, since a later layer may read an earlier one's cache.
        for old, new in presents.items():
            substitute(old, new)
        # A present now comes from a later node than the Concat that it replaces.
        graph.sort()
        self.workspace.has_fused_attention = True
        self.observed.changed.append(f"{counted(len(plan), 'attention layer')} became one node each")


def attentions_in(flow: Flow) -> list[Attention]:
    """Return the graph's attention layers, without looking for their rotations."""
    return list(AttentionFinder(flow, rotations=(), look_alikes={}, pasts={}).attentions())


def _is_loose(node: ir.Node) -> bool:
    """Tell whether the layer has nodes around its softmax or its Attention that one node could take in."""
    if operator(node) != "Attention":
        return not FUSED_ATTENTION.search(operator(node))
    is_packed = "q_num_heads" in node.attributes
    is_plain = node.attributes.keys() <= PLAIN_ATTRIBUTES and not any(node.inputs[PAST_INPUT:])
    has_one_result = not any(map(is_read, node.outputs[1:]))
    return not is_packed and is_plain and has_one_result


def _is_plain(layer: LayerParts) -> bool:
    """Tell whether every token attends to every other, in fp32, and in heads that q, k and v have alike.

    From 32 tokens on, WebGPU's MultiHeadAttention in fp16 was seen to be off by several percent.
    """
    shapes = {
        (heads.placement.count, heads.placement.size) for heads in (layer.q, *layer.new_keys_and_values)
    }
    is_fp32 = layer.dtype == ir.DataType.FLOAT
    has_extras = layer.scores.masks or layer.scores.softcap or layer.joins or layer.is_causal
    return len(shapes) == 1 and layer.order is HeadOrder.PACKED and is_fp32 and not has_extras


def _fuse(layer: LayerParts, writer: ShapeWriter) -> dict[ir.Value, ir.Value]:
    """Put the node in, and return the new value for each present."""
    editor = Editor(layer.node)
    scores = layer.scores
    order = layer.order
    inputs: list[ir.Value | None] = [
        heads.ordered(editor, order, layer.dtype) for heads in (layer.q, *layer.new_keys_and_values)
    ]
    if scores.masks or layer.joins:
        inputs.append(_mask(editor, layer, writer) if scores.masks else None)
    inputs += [join.past for join in layer.joins]

    attributes: dict[str, Any] = {"scale": _scale(layer)}
    if scores.softcap:
        attributes["softcap"] = scores.softcap
    if layer.is_causal:
        attributes["is_causal"] = 1
    if order is HeadOrder.PACKED:
        attributes["q_num_heads"] = layer.q.placement.count
        attributes["kv_num_heads"] = layer.k.placement.count

    node = editor.insert(ir.node("Attention", inputs, attributes, num_outputs=1 + len(layer.joins)))
    result, *presents = node.outputs
    layer.result.replace_by(editor, result, order, layer.dtype)
    return {join.present.value: present for join, present in zip(layer.joins, presents, strict=True)}


def _scale(layer: LayerParts) -> float:
    """Return the layer's whole scale. The usual one loses the rounding that it had as an fp16 constant."""
    scale = layer.scores.scale * layer.q.factor * layer.k.factor
    usual = layer.q.placement.size**-0.5
    is_rounded = layer.dtype == ir.DataType.FLOAT16 and math.isclose(scale, usual, rel_tol=2 * FP16.roundoff)
    return usual if is_rounded else scale


def _mask(editor: Editor, layer: LayerParts, writer: ShapeWriter) -> ir.Value:
    """Return the mask with four axes. onnxruntime broadcasts it over the batch and the heads only."""
    terms = layer.scores.masks
    bias = mask_as_bias(editor, layer.scores, layer.dtype)
    rank = max(len(term.axes) for term in terms)
    has_queries = any(term.axes[-2:-1] == [layer.q.tokens] for term in terms)
    has_keys = any(term.axes[-1:] == [layer.key_span.lengths] for term in terms)
    if rank == 4 and has_queries and has_keys:
        return bias
    queries = writer.length(editor, Span.tokens_of(layer.q))
    keys = writer.length(editor, layer.key_span)
    return editor.op("Expand", bias, editor.op("Concat", [1, 1], queries, keys, axis=0))
