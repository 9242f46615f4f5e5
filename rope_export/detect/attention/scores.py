"""What a layer's nodes say about its scores. This names causes and guides repairs."""

from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from rope_export.detect.attention.cuts import Cut
from rope_export.detect.attention.search import PRODUCTS, Attention
from rope_export.detect.tables.quantizers import Quantization
from rope_export.onnx_files.dataflow import value_inputs
from rope_export.onnx_files.nodes import operator, readers
from rope_export.runtimes.weightless.evaluator import Evaluation

# A score that is off by 1 changes a weight by a factor of e, and few weights are above an eighth.
COARSEST_SCORE_STEP = 2.0
COARSEST_WEIGHT_STEP = 0.125


@dataclass(frozen=True)
class Setting:
    """A number in which a layer differs from the model's. None stands for no cap, or no window."""

    name: Literal["scale", "softcap", "window"]
    own: float | None
    wanted: float | None


def score_nodes(cut: Cut, attention: Attention) -> list[ir.Node]:
    """Return the nodes between the products of q and k and the softmax, in order."""
    products = [product.outputs[0] for product in attention.products]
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


def weight_nodes(cut: Cut, attention: Attention) -> list[ir.Node]:
    """Return the nodes between the softmax and the product with v, in order."""
    reached = set(attention.node.outputs if attention.products else ())
    nodes = []
    for node in cut.nodes:
        if not reached.isdisjoint(value_inputs(node)) and not PRODUCTS.search(node.op_type):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes


def erasing_quantizer(cut: Cut, scale: float) -> tuple[ir.Node, float] | None:
    """Return a quantizer that leaves nothing of the scores or the weights, with its step."""
    for attention in cut.attentions:
        scores = score_nodes(cut, attention)
        last_scaling = max(
            (at for at, node in enumerate(scores) if operator(node) in ("Mul", "Div")), default=-1
        )
        limits = {
            node: COARSEST_SCORE_STEP / (1 if at > last_scaling else min(scale, 1))
            for at, node in enumerate(scores)
        }
        limits |= dict.fromkeys(weight_nodes(cut, attention), COARSEST_WEIGHT_STEP)
        for node, limit in limits.items():
            quantization = Quantization.of(node) if node.op_type == "QuantizeLinear" else None
            if quantization and quantization.scale > limit:
                return node, float(quantization.scale)
    return None
