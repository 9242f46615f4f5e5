"""Lets each Attention node make its own mask where it can, and picks onnxruntime's faster operator for it.

MultiHeadAttention never holds all the scores of a layer with no mask, and takes padding as one row of keys.
It has no grouped heads. GroupQueryAttention has, but takes no left padding, so it is for `genai` alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.core.targets import Target
from rope_export.onnx_files.dataflow import upstream
from rope_export.onnx_files.editing import Editor, runtime_node, substitute
from rope_export.onnx_files.nodes import fed_inputs, input_at, operator, read_by
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.rewrite.fusion.attention import PLAIN_ATTRIBUTES, attentions_in
from rope_export.rewrite.fusion.base import is_read, type_of, varied_probes
from rope_export.rewrite.fusion.layers import MASK_INPUT, PAST_INPUT
from rope_export.rewrite.fusion.masks import MaskReader, Visibility, padding_input
from rope_export.rewrite.npu.fp16_range import MASKED
from rope_export.runtimes.weightless.evaluator import Evaluation


@dataclass(frozen=True)
class PackedAttention:
    """A standard Attention node on packed q, k and v."""

    node: ir.Node
    layer: int
    heads: int
    key_heads: int
    head_dim: int
    value_dim: int
    dtype: ir.DataType
    # None if its mask follows no simple rule.
    visibility: Visibility | None

    @property
    def operands(self) -> list[ir.Value]:
        return list(filter(None, self.node.inputs[:MASK_INPUT]))

    @property
    def has_cache(self) -> bool:
        return input_at(self.node, PAST_INPUT) is not None

    @property
    def scale(self) -> float:
        return self.node.attributes.get_float("scale") or self.head_dim**-0.5

    @property
    def softcap(self) -> float:
        return self.node.attributes.get_float("softcap", 0.0)


def packed_attentions(file: OnnxFile, probes: Sequence[Evaluation]) -> Iterator[PackedAttention]:
    """Yield the main graph's packed Attention nodes that give nothing but their result and their cache."""
    masks = MaskReader(file, probes)
    for attention in attentions_in(probes[0].flow):
        node = attention.node
        heads = node.attributes.get_int("q_num_heads")
        key_heads = node.attributes.get_int("kv_num_heads")
        if operator(node) != "Attention" or node.graph is not file.model.graph or not heads or not key_heads:
            continue
        results = 3 if input_at(node, PAST_INPUT) else 1
        has_extras = any(node.inputs[PAST_INPUT + 2 :]) or any(map(is_read, node.outputs[results:]))
        if has_extras or not node.attributes.keys() <= {*PLAIN_ATTRIBUTES, "q_num_heads", "kv_num_heads"}:
            continue
        q, _, v = filter(None, node.inputs[:MASK_INPUT])
        if len(probes[0].shape(q)) != 3:
            continue
        yield PackedAttention(
            node,
            attention.layer,
            heads,
            key_heads,
            head_dim=probes[0].shape(q)[-1] // heads,
            value_dim=probes[0].shape(v)[-1] // key_heads,
            dtype=type_of(q, probes),
            visibility=masks.visibility(node),
        )


class ChooseKernels(Rewrite):
    work = "Choosing attention kernels"

    def __init__(self, workspace: Workspace, target: Target) -> None:
        super().__init__(workspace)
        self._target = target

    def rewrite(self, model: ir.Model) -> None:
        if not any(operator(node) == "Attention" for node in model.graph):
            return
        multi_head = 0
        unmasked = 0
        attentions = list(packed_attentions(self.file, varied_probes(self.file)))
        if self._would_orphan_an_input(attentions):
            return
        for attention in attentions:
            if self._target.runtime_operators and _suits_multi_head(attention):
                self._to_multi_head(attention)
                multi_head += 1
            else:
                unmasked += _drop_mask(attention)
        if multi_head:
            self.observed.changed.append(
                f"{counted(multi_head, 'attention layer')} became MultiHeadAttention"
            )
        if unmasked:
            self.observed.changed.append(f"{counted(unmasked, 'attention layer')} now make their own mask")

    def _would_orphan_an_input(self, attentions: Sequence[PackedAttention]) -> bool:
        """Tell whether only the masks read some input, as for its shape. Every input must be read."""
        graph = self.file.model.graph
        masks = {mask for attention in attentions if (mask := input_at(attention.node, MASK_INPUT))}
        read = {value for node in upstream(graph.outputs, stop=masks) for value in read_by(node)} - masks
        if any(attention.visibility and attention.visibility.hides_padding for attention in attentions):
            read.update(filter(None, [padding_input(self.file)]))
        return not read.issuperset(value for value in fed_inputs(self.file.model) if value.uses())

    def _to_multi_head(self, attention: PackedAttention) -> None:
        visibility = attention.visibility
        assert visibility is not None
        editor = Editor(attention.node)
        inputs: list[ir.Value | None] = [*attention.operands]
        attributes: dict[str, Any] = {"num_heads": attention.heads, "scale": attention.scale}
        if visibility.is_causal:
            attributes["unidirectional"] = 1
        if visibility.hides_padding and (padding := padding_input(self.file)):
            inputs += [None, real_tokens(editor, padding)]
            attributes["mask_filter_value"] = -MASKED
        [result] = runtime_node(editor, "MultiHeadAttention", inputs, attributes)
        substitute(attention.node.outputs[0], result)


def real_tokens(editor: Editor, padding: ir.Value) -> ir.Value:
    """Return the mask input as onnxruntime's operators take it: 1 or 0, in int32."""
    return editor.op("Cast", editor.op("Cast", padding, to=ir.DataType.BOOL), to=ir.DataType.INT32)


def _suits_multi_head(attention: PackedAttention) -> bool:
    visibility = attention.visibility
    if visibility is None or visibility.window or attention.has_cache or attention.softcap:
        return False
    return attention.heads == attention.key_heads and attention.head_dim == attention.value_dim


def _drop_mask(attention: PackedAttention) -> bool:
    """Take away a mask that hides nothing, or only the future. Tell whether there was one."""
    node = attention.node
    visibility = attention.visibility
    if input_at(node, MASK_INPUT) is None or not visibility or visibility.window or visibility.hides_padding:
        return False
    node.replace_input_with(MASK_INPUT, None)
    node.attributes["is_causal"] = ir.AttrInt64("is_causal", int(visibility.is_causal))
    return True
