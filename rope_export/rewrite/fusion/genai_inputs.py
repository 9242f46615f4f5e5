"""Makes a decoder's inputs safe for GroupQueryAttention, which counts each sample's tokens itself.

No input may seem to be heeded and be ignored, since the numbers would look plausible.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from rope_export.onnx_files.editing import Editor, needed_values, substitute
from rope_export.onnx_files.interface.signature import CONTENT, Role
from rope_export.onnx_files.metadata import PADDING, RIGHT_ONLY
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION
from rope_export.onnx_files.precision import element_types
from rope_export.rewrite.base import Rewrite
from rope_export.rewrite.fusion.kernels import real_tokens
from rope_export.rewrite.fusion.layers import TOKEN_AXIS
from rope_export.rewrite.fusion.masks import padding_input
from rope_export.rewrite.rewiring import editor_after, redirect

GROWING_CACHE = (
    "Some layers append to their cache, so it cannot be one shared buffer. "
    "Set past_present_share_buffer to false in genai_config.json."
)
# onnxruntime's error quotes the name of the node that refuses a mask.
GUARD_NAME = "only_a_prompt_may_be_padded_and_only_on_the_right"
# Row 0 lets a sample through. Row 3 is an error, or else 0, whether a runtime fills, clamps or wraps.
GUARD_TABLE = (1, 0)
OUT_OF_BOUNDS_ROW = 3


class AdaptInputs(Rewrite):
    work = "Guarding the padding"

    def rewrite(self, model: ir.Model) -> None:
        nodes = [node for node in model.graph if operator(node) == GROUP_QUERY_ATTENTION]
        padding = padding_input(self.file)
        if not shares_cache(self.file):
            self.observed.notes.append(GROWING_CACHE)
        if not nodes or padding is None or self.file.signature.refuses_left_padding:
            return
        inputs = {value.name: value for value in model.graph.inputs}
        signature = self.file.signature
        content = next(info for info in signature.having(*CONTENT) if "tokens" in info.axes)
        pasts = [inputs[entry.past] for entry in signature.cache if entry.past and entry.axis is not None]

        editor = Editor(model.graph[0])
        axis = content.axes.index("tokens")
        tokens = editor.op("Shape", inputs[content.name], start=axis, end=axis + 1)
        mask = _Mask(editor, real_tokens(editor, padding), tokens)
        _count_pasts_in_mask(pasts, nodes, mask)
        if signature.counts_positions:
            self._drop_positions(model, inputs, mask)
        # From the first layer's result, a NaN reaches every later layer and the logits.
        result = nodes[0].outputs[0]
        after, uses = editor_after(result)
        factor = editor.op("Reshape", mask.one_or_nan(element_types(model)[result]), [-1, 1, 1])
        redirect(uses, after.op("Mul", result, factor))

        model.metadata_props[PADDING] = RIGHT_ONLY
        self._update_signature(refuses_left_padding=True)
        self.observed.changed.append("a batch that is padded on the left now gives an error, or NaN")

    def _drop_positions(self, model: ir.Model, inputs: Mapping[str | None, ir.Value], mask: "_Mask") -> None:
        """Remove the input of positions. Any node that still reads it gets those that the operator counts."""
        signature = self.file.signature
        needed = needed_values(model.graph)
        for info in signature.having(Role.POSITIONS):
            value = inputs[info.name]
            if info.axes != ("batch", "tokens"):
                continue
            if value in needed:
                value.replace_all_uses_with(mask.positions(ir.DataType.from_numpy(info.dtype)))
            model.graph.inputs.remove(value)
            self._update_signature(inputs=tuple(other for other in signature.inputs if other is not info))
            self.observed.changed.append(f"{info.name} is no longer an input, since the tokens are counted")

    def _update_signature(self, **changes: Any) -> None:
        self.file.feeder = replace(self.file.feeder, signature=replace(self.file.signature, **changes))


def _count_pasts_in_mask(pasts: Sequence[ir.Value], attentions: Sequence[ir.Node], mask: "_Mask") -> None:
    """Make whatever reads the length of a past take it from the mask, since a shared buffer is longer."""
    for past in pasts:
        if set(attentions).isdisjoint(past.consumers()):
            continue
        for node in [node for node in past.consumers() if operator(node) == "Shape"]:
            editor = Editor(node)
            batch_and_heads = editor.op("Shape", past, end=TOKEN_AXIS)
            head_dim = editor.op("Shape", past, start=TOKEN_AXIS + 1)
            shape = editor.op("Concat", batch_and_heads, mask.past_length(), head_dim, axis=0)
            axes = np.arange(4)[node.attributes.get_int("start") : node.attributes.get_int("end")]
            substitute(node.outputs[0], editor.op("Gather", shape, axes))


@dataclass(frozen=True)
class _Mask:
    """Adds nodes that follow from the mask. None mixes a length with its elements, as a GPU would copy it."""

    editor: Editor
    # `[batch, past + tokens]` in int32, with 1 for a real token.
    real: ir.Value
    # The number of new tokens, as a tensor of shape `[1]`.
    tokens: ir.Value

    def past_length(self) -> ir.Value:
        return self.editor.op("Sub", self.editor.op("Shape", self.real, start=1), self.tokens)

    def positions(self, dtype: ir.DataType) -> ir.Value:
        op = self.editor.op
        counts = self._of_new_tokens(op("CumSum", self.real, 1))
        return op("Cast", op("Sub", counts, np.array(1, np.int32)), to=dtype)

    def one_or_nan(self, dtype: ir.DataType) -> ir.Value:
        """Return 1 for each sample whose mask a count of its tokens can stand for, and else an error or NaN.

        Its first token must be real, no real token may follow padding in this step, and only a prompt may end
        with padding. Zeros among the earlier tokens are taken for the end of such a prompt.
        """
        op = self.editor.op
        one = np.array(1, np.int32)
        new = self._of_new_tokens(self.real)
        new_padding = op("Sub", one, new)
        after_padding = op("Mul", new, op("CumSum", new_padding, 1))
        earlier_count = op("Sub", op("ReduceSum", self.real, [1]), op("ReduceSum", new, [1]))
        after_prompt = op("Mul", new_padding, earlier_count)
        first_is_padding = op("Sub", one, op("Slice", self.real, [0], [1], [1]))
        faults = op("ReduceSum", op("Max", after_padding, after_prompt, first_is_padding), [1], keepdims=0)

        row = op("Where", op("Equal", faults, np.array(0, np.int32)), 0, OUT_OF_BOUNDS_ROW)
        table = self.editor.constant(np.array(GUARD_TABLE, dtype.numpy()))
        [one_or_zero] = self.editor.insert(ir.node("Gather", [table, row], name=GUARD_NAME)).outputs
        return op("Div", one_or_zero, one_or_zero)

    def _of_new_tokens(self, value: ir.Value) -> ir.Value:
        op = self.editor.op
        return op("Slice", value, self.past_length(), [np.iinfo(np.int64).max], [1])


def shares_cache(file: OnnxFile) -> bool:
    """Tell whether each past and its present can be one buffer, as only GroupQueryAttention reads them."""
    names = {entry.past for entry in file.signature.cache}
    pasts = [value for value in file.model.graph.inputs if value.name in names]
    readers = {operator(node) for past in pasts for node in past.consumers()}
    return readers - {"Shape"} == {GROUP_QUERY_ATTENTION}
