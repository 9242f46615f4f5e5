"""Takes Shape nodes off the values that a fusion removes, so that nothing keeps those values alive.

Each axis of such a value is fixed, or is a multiple of the batch, of the tokens or of the keys. Layers that
agree in one of these share the nodes that read it, and so come to share their masks too.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import onnx_ir as ir

from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.rewrite.fusion.base import CannotFuseError, Lengths, axis_lengths, fixed_length
from rope_export.rewrite.fusion.heads import HeadOrder, HeadTensor
from rope_export.runtimes.weightless.evaluator import Evaluation


@dataclass(frozen=True)
class Span:
    """A length that is the sum of some axes of values that stay in the graph."""

    # Spans that agree at every probe, the far one too, share a key.
    key: Hashable
    lengths: Lengths
    axes: tuple[tuple[ir.Value, int], ...]

    @classmethod
    def batch_of(cls, heads: HeadTensor) -> "Span":
        return cls(("batch", heads.batch), heads.batch, ((heads.value, 0),))

    @classmethod
    def tokens_of(cls, heads: HeadTensor) -> "Span":
        # A cache may be cut to a window in one layer and not in the next, so its length is not shared.
        is_shared = heads.placement.order < HeadOrder.HEADS_FIRST
        key = "tokens", heads.tokens, None if is_shared else heads.value
        return cls(key, heads.tokens, ((heads.value, heads.token_axis),))


# An axis is a number of times a span, or that number alone.
Axis = tuple[int, Span | None]
# The axes that each Shape node gives.
ShapePlan = dict[ir.Node, list[Axis]]


def plan_shapes(values: Iterable[ir.Value], spans: Sequence[Span], probes: Sequence[Evaluation]) -> ShapePlan:
    """Return what each Shape node on the values gives, in the spans. Raises CannotFuseError."""
    plan = {}
    for value in values:
        for node in value.consumers():
            if operator(node) == "Shape":
                axes = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
                plan[node] = [_axis(lengths, spans) for lengths in axis_lengths(value, probes)[axes]]
    return plan


def _axis(lengths: Lengths, spans: Sequence[Span]) -> Axis:
    if (fixed := fixed_length(lengths)) is not None:
        return fixed, None
    for span in spans:
        multiple = lengths[0] // span.lengths[0]
        if tuple(multiple * length for length in span.lengths) == lengths:
            return multiple, span
    raise CannotFuseError("other nodes read a shape inside it that does not follow from its inputs")


class ShapeWriter:
    """Adds the nodes that read spans, once for each."""

    def __init__(self) -> None:
        self._written: dict[Hashable, ir.Value] = {}

    def apply(self, plan: ShapePlan, graph: ir.Graph) -> None:
        """Replace the Shape nodes, the first in the graph first, so that no later value feeds an earlier."""
        for node in [node for node in graph if node in plan]:
            editor = Editor(node)
            parts = [self._axis(editor, axis) for axis in plan[node]]
            # Tidying removes the Identity. The Shape's name cannot pass to a value that others share.
            joined = editor.op("Identity", *parts) if len(parts) == 1 else editor.op("Concat", *parts, axis=0)
            substitute(node.outputs[0], joined)

    def length(self, editor: Editor, span: Span) -> ir.Value:
        """Return the span as a tensor of shape `[1]`."""
        if span.key not in self._written:
            parts = [editor.op("Shape", value, start=axis, end=axis + 1) for value, axis in span.axes]
            self._written[span.key] = reduce(partial(editor.op, "Add"), parts)
        return self._written[span.key]

    def _axis(self, editor: Editor, axis: Axis) -> ir.Value | list[int]:
        multiple, span = axis
        if span is None:
            return [multiple]
        length = self.length(editor, span)
        return length if multiple == 1 else editor.op("Mul", length, [multiple])
