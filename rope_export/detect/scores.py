"""What a layer's nodes say about its scores. This names causes and guides repairs, and decides no verdict."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from rope_export.detect.attention import Attention
from rope_export.detect.cuts import Cut
from rope_export.detect.quantizers import Quantization
from rope_export.onnx_files.nodes import operator, readers
from rope_export.runtimes.partial import Evaluation


@dataclass(frozen=True)
class Setting:
    """A number in which a layer differs from the model's. None stands for no cap, or no window."""

    name: Literal["scale", "softcap", "window"]
    own: float | None
    wanted: float | None


def score_nodes(cut: Cut, attention: Attention) -> list[ir.Node]:
    """Return the nodes between the products of q and k and the softmax, in order."""
    products = [each.outputs[0] for each in attention.products]
    nodes = cut.behind(filter(None, attention.node.inputs), products) if products else []
    return [node for node in nodes if node.outputs[0] in cut.flow.content]


def soft_cap(cut: Cut, probe: Evaluation) -> float | None:
    attention = cut.attentions[0]
    if not attention.products:
        return attention.node.attributes.get_float("softcap") or None
    for tanh in (node for node in score_nodes(cut, attention) if operator(node) == "Tanh"):
        for node, index in readers(tanh.outputs[0], ("Cast", "Identity")):
            factor = node.inputs[1 - index] if operator(node) in ("Mul", "Div") else None
            if factor is not None and factor not in cut.flow.dependent:
                number = float(probe.value(factor).flat[0])
                return number if operator(node) == "Mul" else 1 / number
        return 1.0
    return None


def score_quantizers(cut: Cut) -> Iterator[tuple[ir.Node, Quantization]]:
    for attention in cut.attentions:
        for node in score_nodes(cut, attention):
            if node.op_type == "QuantizeLinear" and (quantization := Quantization.of(node)):
                yield node, quantization
